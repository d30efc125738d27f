"""A hub and three sites as real processes over mutual TLS, and the faults that can befall them."""

import os
import random
import signal
import sys
import time
from pathlib import Path

from sedna_like import CertificateFolder
from sedna_like.errors import UnavailableError
from sedna_like.hub import list_jobs, show_job, stop_job, submit_job
from sedna_like.site import review
from sedna_like.storage.round_store import RoundStore
from sedna_like.storage.store import open_store
from tests.support import chaos
from tests.support.processes import ROOT, Process
from tests.support.relay import Relay
from tests.support.sites import write_site
from tests.support.waiting import free_address, wait_until

SITES = ("north", "south", "west")
STUDIES = {
    "plain": {"strategy": "fedadam", "compression": "strong"},
    "masked": {"secure_aggregation": True, "standardize": True},
}


class ProcessFederation:
    """Every study needs every site for its quorum, so the same sites count in every round.

    `top` and `data` are further lines for each site.toml, and for its data set.
    """

    def __init__(self, folder, store=None, *, names=SITES, top="", data=""):
        self.folder, self.store = folder, store or folder / "store"
        CertificateFolder(folder / "certs").add(federation="net", workers=names, admins=["lead"])
        self.address = free_address()
        self.link = Relay(self.address)
        self.admin = {"hub": self.address, "tls_dir": folder / "certs/admins/lead"}
        top = f'hub = "{self.link.address}"\ntls_dir = "../certs/workers/{{}}"\n{top}'
        self.sites = {
            name: write_site(folder / name, top.format(name), data, seed)
            for seed, name in enumerate(names)
        }
        self.services, self.started = {}, []

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in self.started:
            process.kill()
        self.link.close()

    def start(self):
        self.start_hub()
        for name in self.sites:
            self.start_site(name)
        self.wait_for_sites()

    def start_hub(self):
        tls_dir = self.folder / "certs/aggregator"
        self.hub = self._start(
            "hub", "--store", self.store, "--listen", self.address, "--tls-dir", tls_dir
        )

    def start_site(self, name):
        self.services[name] = self._start("site", "run", "--folder", self.sites[name].path)

    def wait_for_sites(self):
        def are_online():
            try:
                return sum(s.is_online for s in list_jobs(**self.admin).sites) == len(self.sites)
            except UnavailableError:
                return False

        self.wait_until(are_online, "the sites")

    def wait_until(self, condition, what):
        def holds():
            for process in self.processes():
                assert process.popen.poll() is None, process.output[-3000:]
            for site in self.sites.values():
                failed = {n: d for n, d in site.decisions().items() if d.state == "failed"}
                assert all(name.startswith("crash") for name in failed), failed
            return condition()

        wait_until(holds, what)

    def processes(self):
        return [self.hub, *self.services.values()]

    def submit(self, job, code=None, **keys):
        """Submit a study whose estimator is `Model` in the text `code`."""
        if code:
            (file := self.folder / f"{job}.py").write_text(code)
            keys = {"estimator": f"{file}:Model", "quorum": len(self.sites)} | keys
        study = {"job": job, "data": "heart", "sites": list(self.sites), "label": "ill"}
        submit_job(study | keys, **self.admin)

    def approve(self, job):
        for site in self.sites.values():
            site.accept(job)

    def wait_for_end(self, job):
        sites = self.sites.values()
        self.wait_until(lambda: {site.state(job) for site in sites} == {"finished"}, f"job {job}")
        self.wait_until(lambda: show_job(job, **self.admin).state == "finished", f"job {job}")

    def last_round(self, job):
        return max(RoundStore(open_store(self.store), job).generations(), default=-1)

    def digests(self, job):
        rounds = RoundStore(open_store(self.store), job)
        manifests = [rounds.manifest(*key) for key in rounds.generations().items()]
        return [tuple(stored.digest for stored in manifest.objects) for manifest in manifests]

    def _start(self, *arguments):
        command = [sys.executable, "-m", chaos.SITE, *arguments]
        self.started.append(Process(command, ROOT, {"PYTHONPATH": str(ROOT)}))
        return self.started[-1]


def code_of(estimator):
    return f"from {chaos.SITE} import {estimator} as Model\n"


class HubCluster(ProcessFederation):
    """Two endless studies at once, with the methods of `chaos.Cluster` that a chaos run calls."""

    def __init__(self, folder, store, estimator, *, seed=0, minio=None):
        super().__init__(folder, store, top="max_jobs = 3")
        self.dice, self.code = random.Random(seed), code_of(estimator)

    def start(self):
        super().start()
        for job, keys in STUDIES.items():
            self.submit(job, self.code, **keys, rounds=10**6, keep_last=4, param={"pause": 0.1})
            self.approve(job)
        self.wait_for_progress()

    def wait_for_progress(self):
        targets = {job: max(1, self.last_round(job) + 2) for job in STUDIES}
        self.wait_until(lambda: all(self.last_round(j) >= r for j, r in targets.items()), targets)

    def suffer(self, fault):
        time.sleep(self.dice.uniform(0, 0.2))  # not a wait: it picks the moment within a round
        fault(self)
        self.wait_for_progress()

    def finish_and_compare(self):
        """Stop the studies, run them again calmly, and return how many rounds match."""
        for job in STUDIES:
            stop_job(job, **self.admin)
        for job, keys in STUDIES.items():
            self.submit(f"calm-{job}", self.code, **keys, rounds=self.last_round(job), keep_last=4)
            self.approve(f"calm-{job}")
        for job in STUDIES:
            self.wait_for_end(f"calm-{job}")
            shaken = self.digests(job)
            assert shaken == self.digests(f"calm-{job}"), f"The rounds of '{job}' differ."
            assert len(set(shaken)) == len(shaken)
        return sum(map(self.last_round, STUDIES))

    def any_site(self):
        return self.dice.choice(SITES)


def hub_killed(cluster):
    cluster.hub.kill()
    cluster.start_hub()


def hub_stopped(cluster):
    chaos.stop(cluster.hub, cluster, expected=0)
    cluster.start_hub()


def site_killed(cluster):
    cluster.services[name := cluster.any_site()].kill()
    cluster.start_site(name)


def site_stopped(cluster):
    chaos.stop(cluster.services[name := cluster.any_site()], cluster, expected=0)
    cluster.start_site(name)


def hub_and_site_killed(cluster):
    cluster.hub.kill()
    site_killed(cluster)
    cluster.start_hub()


def worker_of_a_site_killed(cluster):
    threads = Path(f"/proc/{cluster.services[cluster.any_site()].popen.pid}/task")
    workers = [pid for file in threads.glob("*/children") for pid in file.read_text().split()]
    os.kill(int(cluster.dice.choice(workers)), signal.SIGKILL)


def site_withdraws_and_returns(cluster):
    site, job = cluster.sites[cluster.any_site()], cluster.dice.choice(list(STUDIES))
    review.withdraw(site, job)
    time.sleep(cluster.dice.uniform(0, 1))  # not a wait: the hub may or may not have heard
    review.approve(site, job)


def third_study_crashes(cluster):
    job, name = f"crash-{len(list_jobs(**cluster.admin).jobs)}", cluster.any_site()
    cluster.submit(job, "import os\nModel = os._exit(3)\n", sites=[name], quorum=1)
    cluster.sites[name].accept(job)
    cluster.sites[name].wait_for(job, "failed")


AT_A_HUB = [
    *(hub_killed, hub_stopped, site_killed, site_stopped, hub_and_site_killed),
    *(worker_of_a_site_killed, site_withdraws_and_returns, third_study_crashes),
    *(chaos.link_cut, chaos.link_corrupts),
]
