"""Write analyses, an adapter, or a hub's store with a site's folder into stored_studies/."""

import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from safetensors.numpy import save_file

from sedna_like import simulate
from sedna_like.analyses import BoostedTrees, Regression
from sedna_like.hub import stop_job
from sedna_like.models import export
from sedna_like.text import TextClassifier
from tests.support.chaos_hub import ProcessFederation
from tests.support.jobs import Job, finish
from tests.support.text_models import reviews, write_base

STORED_STUDIES = Path(__file__).parent / "stored_studies"

ANALYSES = {"linear": Regression(), "xgboost": BoostedTrees(trees=2, depth=1)}

COUNTER = """\
import pathlib, time
import numpy as np


class Model:
    weights = [np.zeros(1)]

    def get_weights(self):
        return self.weights

    def set_weights(self, weights):
        self.weights = weights

    def train(self, data, round_number):
        while round_number == 3 and (pathlib.Path(__file__).parents[3] / "hold").exists():
            time.sleep(0.05)
        self.weights = [self.weights[0] + round_number]
"""
"""An estimator that adds up the rounds' numbers. A file in the site's folder holds up round 3."""


class Mood(TextClassifier):
    pretrained = "./base"
    rank = 2


def run_analysis(name, folder, sites="abc"):
    """Run one of `ANALYSES` on rows whose label is 1 + 2 * age, give or take 1."""
    job, analysis = Job(folder / "jobs", name), ANALYSES[name]
    ages = np.repeat(np.arange(10.0), 2)
    table = pd.DataFrame({"age": ages}), pd.Series(1 + 2 * ages + [-1, 1] * 10, name="dose")
    settings = {"state_dir": folder / "state"}
    workers = [job.worker(site, analysis, table, settings=settings) for site in sites]
    return finish(job.aggregator(analysis=analysis, rounds=0, workers=len(sites)), *workers)


def write_analyses(folder):
    for name in ANALYSES:
        run_analysis(name, folder)
        export(job=name, store="jobs", models="models", output=f"{name}.json")


def write_adapter(folder):
    write_base(folder / "base", "bert")
    # An adapter would otherwise name its base by an absolute path.
    with tempfile.TemporaryDirectory() as store, patch.object(Mood, "_location", "./base"):
        settings = {"rounds": 2, "hyperparameters": {"learning_rate": 0.01, "epochs": 10}}
        simulate(Mood, [reviews(200)], job="mood", store=store, **settings)
        export(Mood, job="mood", store=store, models="models", output="adapter")


def write_hub(folder):
    """Kill a hub and its site while one job runs, one is stopped and one awaits a decision."""
    with tempfile.TemporaryDirectory() as scratch:
        with ProcessFederation(Path(scratch), names=["north"]) as federation:
            site = federation.sites["north"]
            (hold := site.path / "hold").touch()
            save_file({"0": np.ones(1)}, start := f"{scratch}/start.safetensors")
            for job in ("stopped", "running"):
                federation.submit(job, COUNTER, rounds=4, initial_model=start)
                site.accept(job)
                federation.wait_until(lambda job=job: federation.last_round(job) == 2, job)
                if job == "stopped":
                    stop_job(job, **federation.admin)
                    site.wait_for(job, "stopped")
            federation.submit("waiting", COUNTER, rounds=1)
            site.wait_for("waiting", "pending")
        hold.unlink()
        made_at_each_start = shutil.ignore_patterns("*.log", "*.lock", "code")
        for part in (federation.store, site.path):
            shutil.copytree(part, folder / part.name, ignore=made_at_each_start)


if __name__ == "__main__":
    writers = {"analyses": write_analyses, "adapter": write_adapter, "hub": write_hub}
    for name in sys.argv[1:]:
        (STORED_STUDIES / name).mkdir(parents=True)
        with chdir(STORED_STUDIES / name):
            writers[name](STORED_STUDIES / name)
