"""A hub on a thread of this process, over mutual TLS, with sites whose decisions a test makes."""

import asyncio
import queue
import threading

import grpc

from sedna_like import CertificateFolder, Checkpoints, EdgeWorker
from sedna_like.hub import list_jobs, show_job, stop_job, submit_job
from sedna_like.hub.server import serving
from sedna_like.settings.peers import HubSettings
from sedna_like.transport import PROTOCOL_VERSION
from sedna_like.transport.endpoints import Dialer
from sedna_like.transport.loop import run_blocking
from sedna_like.transport.v1 import hub_pb2 as pb
from tests.support.jobs import Adder, Running, rows
from tests.support.waiting import free_address, wait_until

SITES = ("north", "south", "west")


class ScriptedSite:
    """A site's stream to the hub. It offers the data set "heart", and runs nothing by itself."""

    def __init__(self, address, tls_dir, name, **offer):
        offer = {"name": "heart", "columns": ["age", "Heart Rate", "ill"]} | offer
        self._head = {"protocol_version": PROTOCOL_VERSION, "name": name, "version": "1.2.3"}
        self._head["data"] = [pb.DataOffer(**offer)]
        self._decisions, self._reports = {}, queue.SimpleQueue()
        self._channel = Dialer(address, tls_dir, False).open_blocking(2**22, 15)
        self.jobs = self.error = None
        attend = self._channel.stream_stream(
            "/sedna_like.v1.Hub/Attend", pb.SiteReport.SerializeToString, pb.JobList.FromString
        )
        self._reports.put(pb.SiteReport(**self._head))
        Running(self._listen, attend(iter(self._reports.get, None)))
        wait_until(lambda: self.jobs is not None or self.error, "the hub's answer")

    def _listen(self, lists):
        try:
            for listed in lists:
                self.jobs = {job.name: job for job in listed.jobs}
        except grpc.RpcError as error:
            self.error = error

    def decide(self, job, state="approved", reason="", digest=None):
        digest = digest or wait_until(lambda: self.jobs.get(job), f"job {job}").digest
        self._decisions[job] = pb.SiteJob(
            name=job, digest=digest, state=state.upper(), reason=reason
        )
        self._reports.put(pb.SiteReport(**self._head, jobs=self._decisions.values()))

    def due(self):
        return [name for name, job in self.jobs.items() if job.state == pb.ListedJob.DUE]

    def fetch(self, job):
        get = self._channel.unary_unary("/sedna_like.v1.Hub/GetJob")
        request = pb.JobRequest(protocol_version=PROTOCOL_VERSION, job=job)
        return pb.JobContent.FromString(get(request.SerializeToString(), timeout=60)).job

    def close(self):
        self._reports.put(None)
        self._channel.close()


class Federation:
    """A hub with the admin "lead", and certificates for `SITES`. Call `start`, and then `close`."""

    def __init__(self, folder):
        self.folder, self.store, self.address = folder, folder / "store", free_address()
        self.certificates = CertificateFolder(folder / "certs")
        self.certificates.add(federation="net", workers=SITES, admins=["lead"])
        self.admin = {"hub": self.address, "tls_dir": folder / "certs/admins/lead"}
        self.sites, self._running = {}, None
        (folder / "model.py").write_text("class Risk:\n    pass\n")

    def start(self, **settings):
        own = {"store": self.store, "listen": self.address}
        hub = HubSettings(**own | {"tls_dir": self.folder / "certs/aggregator"} | settings)
        started, self._ending = threading.Event(), threading.Event()

        async def serve(caller):
            async with serving(hub, caller):
                started.set()
                await asyncio.to_thread(self._ending.wait)

        running = Running(run_blocking, serve)
        wait_until(lambda: started.is_set() or running.future.done(), "the hub")
        self._running = running if started.is_set() else running.result()
        return self

    def close(self):
        while self.sites:
            self.sites.popitem()[1].close()
        if running := self._running:
            self._running = None
            self._ending.set()
            running.result()

    def restart(self, **settings):
        self.close()
        self.start(**settings)

    def tls_dir(self, site):
        return self.folder / "certs/workers" / site

    def site(self, name, **offer):
        if name not in self.sites:
            self.sites[name] = ScriptedSite(self.address, self.tls_dir(name), name, **offer)
        return self.sites[name]

    def study(self, job="risk", **keys):
        study = {"job": job, "data": "heart", "sites": SITES[:2]}
        if "analysis" not in keys:
            study |= {"estimator": f"{self.folder}/model.py:Risk", "rounds": 2}
        return study | keys

    def submit(self, job="risk", **keys):
        return submit_job(self.study(job, **keys), **self.admin)

    def open(self, job="risk", **keys):
        """Submit a job, have all its sites approve it, and wait until it may run."""
        for name in self.submit(job, **keys).sites:
            self.site(name).decide(job)
        return self.wait_for(job, "running")

    def worker(self, name, job="risk", estimator=Adder, data=None, valid=None, **settings):
        own = {"job": job, "aggregator": self.address, "tls_dir": self.tls_dir(name)}
        worker = EdgeWorker(estimator, **own | {"min_count": 1, "give_up_after": 60} | settings)
        return Running(worker.run, rows(1) if data is None else data, valid)

    def show(self, job="risk"):
        return show_job(job, **self.admin)

    def stop(self, job="risk"):
        return stop_job(job, **self.admin)

    def list(self):
        return list_jobs(**self.admin)

    def wait_for(self, job, state):
        return wait_until(lambda: (now := self.show(job)).state == state and now, f"{job} {state}")

    def checkpoint(self, job="risk"):
        return Checkpoints(self.store, job).load()
