"""A site's folder with a small table, and jobs for it."""

import json

import numpy as np

from sedna_like.cli.app import run
from sedna_like.hub.job import Code, Job
from sedna_like.site import review
from sedna_like.site.folder import Decision, SiteFolder
from tests.support.waiting import wait_until

LINE = """\
import numpy as np


class Line:
    def __init__(self):
        self.weight = np.zeros(2, "f4")

    def get_weights(self):
        return [self.weight]

    def set_weights(self, weights):
        [self.weight] = weights

    def train(self, data, rate=0.1):
        x, y = data
        self.weight = (self.weight - rate * x.T @ (x @ self.weight - y) / len(x)).astype("f4")
"""
SECRET = "987650"
"""The start of every value in the column `id`, which the site ignores."""


def write_site(folder, top='hub = "127.0.0.1:1"\nname = "north"', data="", seed=0):
    """Write a site whose data set `heart` has the columns id, age, pulse and ill."""
    folder.mkdir(parents=True, exist_ok=True)
    x = np.random.default_rng(seed).normal(size=(40 + 7 * seed, 2))
    rows = (f"{SECRET}{i},{a:.3f},{b:.3f},{int(a > b)}\n" for i, (a, b) in enumerate(x))
    (folder / "heart.csv").write_text("id,age,pulse,ill\n" + "".join(rows))
    table = f'[data.heart]\ntrain_data = "heart.csv"\nignore = ["id"]\n{data}\n'
    (folder / "site.toml").write_text(f"{top}\n\n{table}")
    return Site(folder)


def job_of(name="risk", source=LINE, **parts):
    defaults = {
        "data": "heart",
        "sites": ("north", "south", "west"),
        "estimator": Code(name="Line", source=source),
        "reading": {"label": "ill"},
        "settings": {"rounds": 2},
    }
    return Job(format_version=1, name=name, **defaults | parts)


def marking(marker):
    """Return an estimator's source that adds a line to the file `marker` when it is imported."""
    return f"import os\nprint(os.getpid(), file=open({str(marker)!r}, 'a'), flush=True)\n{LINE}"


class Site(SiteFolder):
    def receive(self, job):
        """Take in a job as the service does, for a test that needs no hub."""
        self.keep(job)
        with self.deciding() as decisions:
            decisions[job.name] = Decision(digest=job.digest, data=job.data)

    def command(self, *words):
        """Run a command under `sedna-like site` in this process, and return its exit status."""
        return run(["site", *words, "--folder", str(self.path)])

    def state(self, name):
        decision = self.decisions().get(name)
        return decision and decision.state

    def wait_for(self, name, state):
        wait_until(lambda: self.state(name) == state, f"job '{name}' to be {state}")
        return self.decisions()[name]

    def accept(self, name):
        wait_until(lambda: self.state(name), f"job '{name}' to arrive")
        review.show(self, name, write=lambda _: None)
        review.approve(self, name)

    def audited(self, job=None):
        """Return the lines of the site's audit log, or of a job's."""
        path = (self.job_folder(job) if job else self.path) / "audit.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()]
