"""A site's service: it dials the hub, takes in the jobs that name the site, and runs approved ones.

It trusts nothing that the hub sends. It reads no rows, and imports no framework and no job's code.
"""

import asyncio
import hashlib
import logging
import math
import re
import shutil
import subprocess
import time
from contextlib import suppress
from importlib import metadata
from typing import Any

import grpc
import msgspec
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError

from sedna_like.errors import InputError, SednaLikeError, UnavailableError, printable
from sedna_like.hub.job import Job
from sedna_like.retry import LONGEST_DELAY_SECONDS, Backoff
from sedna_like.settings.checks import check_name
from sedna_like.site.config import in_site_terms, read_config
from sedna_like.site.data import reading_for
from sedna_like.site.folder import Decision, SiteFolder, State, is_locked, locked
from sedna_like.site.plan import plan_for
from sedna_like.site.review import describe
from sedna_like.site.workers import CHILD, Workers, jobs_to_run
from sedna_like.transport import PROTOCOL_VERSION
from sedna_like.transport.chunks import serialize
from sedna_like.transport.endpoints import Dialer
from sedna_like.transport.loop import first_of, run_blocking
from sedna_like.transport.v1 import hub_pb2 as pb

logger = logging.getLogger(__name__)

MAX_UNDECIDED_JOBS = 100
"""The most jobs that a site keeps without having looked at them, so that no hub fills its disk."""
LOOK_EVERY_SECONDS = 0.05
PATIENCE_SECONDS = 120.0

_ATTEND, _GET_JOB = "/sedna_like.v1.Hub/Attend", "/sedna_like.v1.Hub/GetJob"
_HUB_STATES = {
    pb.ListedJob.WAITING: "waiting",
    pb.ListedJob.DUE: "due",
    pb.ListedJob.FINISHED: "finished",
    pb.ListedJob.STOPPED: "stopped",
    pb.ListedJob.FAILED: "failed",
}


class SiteService:
    """The long-running process of a site. All that it must remember is in the site's folder."""

    def __init__(self, folder: SiteFolder) -> None:
        self._folder = folder
        self._config = config = read_config(folder.path)
        self._dialer = Dialer(config.hub, config.tls_dir, config.insecure)
        self._workers = Workers(folder)
        self._backoff = Backoff(math.inf)
        self._columns: dict[str, list[str]] = {}
        self._decisions: dict[str, Decision] = {}
        self._order: list[str] | None = None
        """The jobs that the hub has last listed as the site knows them, in the hub's order."""
        self._is_connected = False
        self._has_news = asyncio.Event()
        self._checked: set[str] = set()
        """The jobs that this run of the service has checked against its site.toml."""
        self._complaints: set[str] = set()

    def run(self) -> None:
        """Serve until the process is stopped, which also ends the workers."""
        if is_locked(self._folder.service_lock):
            raise InputError(
                f"Another service runs in {self._folder.path}. Stop it, or give another --folder."
            )
        with locked(self._folder.service_lock):
            self._columns = _read_columns(self._folder)
            self._decisions = self._folder.decisions()
            try:
                run_blocking(lambda _: first_of(self._stay_connected(), self._supervise()))
            finally:
                self._workers.close()

    async def _supervise(self) -> None:
        """Keep the workers in line with the decisions, which other processes change too."""
        seen: object = None
        wanted: list[str] = []
        while True:
            self._workers.reap()
            running = list(self._workers.running)
            if (now := (self._folder.version(), self._order, running)) != seen:
                seen = now
                self._refresh()
                order = [name for name in self._order or () if name in self._decisions]
                wanted = jobs_to_run(order, self._decisions, running, self._config.max_jobs)
            self._workers.run_only(wanted, may_start=self._is_connected)
            await asyncio.sleep(LOOK_EVERY_SECONDS)

    def _refresh(self) -> None:
        before, self._decisions = self._decisions, self._folder.decisions()
        for name, decision in self._decisions.items():
            old = before.get(name)
            if not old or (old.state, old.at_hub) != (decision.state, decision.at_hub):
                logger.info("Job '%s' is %s", name, describe(self._folder, name, decision))
        self._has_news.set()

    async def _stay_connected(self) -> None:
        while True:
            began = time.monotonic()
            try:
                async with self._dialer.dial(PATIENCE_SECONDS) as channel:
                    attend: Any = channel.stream_stream(_ATTEND, serialize)
                    call = attend()
                    await first_of(self._listen(call, channel), self._report(call))
            except grpc.aio.AioRpcError as failure:
                error = self._explained(failure)
            else:
                error = UnavailableError("The hub has closed the connection.")
            # A hub that hangs up at once is not dialled again at once, however well it answers.
            if self._is_connected and time.monotonic() > began + LONGEST_DELAY_SECONDS:
                self._backoff.reset()
            self._is_connected = False
            # A wrong setting is best seen at once. Later, the hub may only be between releases.
            if self._order is None and not isinstance(error, UnavailableError):
                raise error
            await self._backoff.wait(UnavailableError(in_site_terms(str(error))))

    def _explained(self, error: grpc.aio.AioRpcError) -> SednaLikeError:
        if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
            return InputError(printable(error.details() or "", 2000))
        return self._dialer.explain(error, has_met=self._order is not None)

    async def _report(self, call: Any) -> None:
        """Send the hub the site's data sets and decisions, and again whenever those change."""
        sent = None
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await call.wait_for_connection()
            while True:
                self._has_news.clear()
                if (report := self._site_report()) != sent:
                    fields = MessageToDict(report, preserving_proto_field_name=True)
                    self._folder.audit("sent", report=fields)
                    await call.write(sent := report)
                await self._has_news.wait()
        await asyncio.Future()  # The stream is over, and `_listen` is about to give the reason.

    def _site_report(self) -> pb.SiteReport:
        report = pb.SiteReport(
            protocol_version=PROTOCOL_VERSION,
            name=self._config.name,
            version=metadata.version("sedna-like"),
        )
        for name, data in self._config.data.items():
            report.data.add(
                name=name,
                columns=self._columns[name],
                has_budget=bool(data.ledger),
                only_evaluates=not data.train_data,
            )
        for name, decision in self._decisions.items():
            if not decision.is_over:
                is_running = decision.state == State.APPROVED and name in self._workers.running
                state = "RUNNING" if is_running else decision.state.name
                report.jobs.add(
                    name=name, digest=decision.digest, state=state, reason=decision.told
                )
        return report

    async def _listen(self, call: Any, channel: grpc.aio.Channel) -> None:
        while (raw := await call.read()) is not grpc.aio.EOF:
            try:
                jobs = pb.JobList.FromString(raw).jobs
            except DecodeError:
                return
            if not self._is_connected:
                name, data = self._config.name, ", ".join(self._config.data)
                logger.info("Site '%s' is connected to its hub, and offers %s.", name, data)
            listed = {each.name: each for each in jobs if self._is_sound(each)}
            self._order = [name for name in listed if name in self._decisions]
            self._follow(listed)
            self._is_connected = True
            for each in listed.values():
                if self._is_wanted(each) and not await self._receive(each, channel):
                    break
            self._order = [name for name in listed if name in self._decisions]

    def _is_sound(self, listed: pb.ListedJob) -> bool:
        """Return whether an entry of the hub's list is well formed, and is the job that it was."""
        try:
            check_name(listed.name, "job")
            if listed.state not in _HUB_STATES or not re.fullmatch("[0-9a-f]{64}", listed.digest):
                raise InputError(f"Job '{listed.name}' has a malformed state or digest.")
            known = self._decisions.get(listed.name)
            if known and known.digest != listed.digest:
                raise InputError(
                    f"Job '{listed.name}' has another digest than at first, and a job never "
                    "changes under its name. It does not run while that lasts."
                )
        except InputError as error:
            self._complain(str(error))
            return False
        return True

    def _complain(self, problem: str) -> None:
        if problem not in self._complaints and len(self._complaints) < MAX_UNDECIDED_JOBS:
            self._complaints.add(problem)
            self._folder.audit("ignored", reason=problem)
            logger.warning("The site ignores an entry of the hub's list. %s", problem)

    def _follow(self, listed: dict[str, pb.ListedJob]) -> None:
        """Record each known job's state at the hub, and act on those that have ended there."""
        folder = self._folder
        with folder.deciding() as decisions:
            for name in listed.keys() & decisions.keys():
                decision, state = decisions[name], _HUB_STATES[listed[name].state]
                if decision.at_hub == state or decision.is_over:
                    continue
                reason = printable(listed[name].reason)
                folder.audit("heard", job=name, at_hub=state, reason=reason)
                decision.at_hub = state
                if decision.state == State.APPROVED and state == "stopped":
                    folder.decide(name, decision, State.STOPPED, reason)
                elif decision.state == State.APPROVED and state in ("waiting", "failed"):
                    decision.starts = 0  # The hub has dismissed its worker.
                    # A reservation must not wait for a job that may never go on.
                    if decision.share and state == "failed":
                        reason = "It has failed at the hub, which has freed its share of epsilon."
                        folder.decide(name, decision, State.PENDING, reason)
                elif decision.is_over and decision.is_unseen:
                    if decision.data:
                        shutil.rmtree(folder.job_folder(name), ignore_errors=True)
                    decision.data, decision.reason = "", "It has ended before it was shown here."
        self._refresh()

    def _is_wanted(self, listed: pb.ListedJob) -> bool:
        """Return whether an open job is new, or was refused under another site.toml or release."""
        known = self._decisions.get(listed.name)
        is_open = listed.state in (pb.ListedJob.WAITING, pb.ListedJob.DUE)
        is_undecided = not known or known.state == State.REFUSED
        return is_open and is_undecided and listed.name not in self._checked

    async def _receive(self, listed: pb.ListedJob, channel: grpc.aio.Channel) -> bool:
        """Fetch, check and keep a job. Return false if the site has no room for it."""
        name, folder = listed.name, self._folder
        known = self._decisions.get(name)
        unseen = sum(each.is_unseen and not each.is_over for each in self._decisions.values())
        if not known and unseen >= MAX_UNDECIDED_JOBS:
            self._complain(f"{unseen} jobs await a decision, and no more are taken in until then.")
            return False
        get_job = channel.unary_unary(_GET_JOB, serialize, pb.JobContent.FromString)
        request = pb.JobRequest(protocol_version=PROTOCOL_VERSION, job=name)
        try:
            reply = await get_job(request, timeout=PATIENCE_SECONDS)
        except grpc.aio.AioRpcError as error:
            if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                raise
            self._complain(f"Job '{name}' cannot be fetched: {printable(error.details() or '')}")
            return True
        self._checked.add(name)
        job, problem = self._checked_job(listed, reply.job if reply else b"")
        with folder.deciding() as decisions:
            decision = decisions.setdefault(name, Decision(digest=listed.digest))
            if known and decision.state != State.REFUSED:
                return True
            decision.at_hub = _HUB_STATES[listed.state]
            if job:
                folder.audit("asked", job=name, digest=job.digest, content=_summary_of(job))
                folder.keep(job)
                decision.data = job.data
            if problem:
                told = problem.shareable or "The site cannot run this job. Its own log says why."
                folder.decide(name, decision, State.REFUSED, str(problem), told)
            else:
                folder.decide(name, decision, State.PENDING)
        self._refresh()
        return True

    def _checked_job(
        self, listed: pb.ListedJob, content: bytes
    ) -> tuple[Job | None, SednaLikeError | None]:
        """Return the job in `content` if it is the listed one, and why the site cannot run it."""
        try:
            if hashlib.sha256(content).hexdigest() != listed.digest:
                raise InputError("The job that the hub has sent does not have the listed digest.")
            if (job := Job.decode(content)).name != listed.name:
                raise InputError(f"The hub has sent the job '{job.name}' in its place.")
            # Some file systems would give both jobs one folder.
            if job.name.lower() in (name.lower() for name in self._decisions if name != job.name):
                raise InputError("Its name differs from another job's only in case.")
        except InputError as error:
            return None, error.shared()  # It quotes only what the hub has sent.
        try:
            data = plan_for(job, self._config, self._folder).data
            reading_for(job, data, self._columns[data.name])
        except SednaLikeError as error:
            return job, error
        return job, None


def _summary_of(job: Job) -> dict[str, Any]:
    """Return a job for the audit log, with the hash of its code in place of the code."""
    parts: dict[str, Any] = msgspec.to_builtins(job)
    if code := job.estimator:
        sha256 = hashlib.sha256(code.source.encode()).hexdigest()
        parts["estimator"] = {"name": code.name, "sha256": sha256}
    return parts


def _read_columns(folder: SiteFolder) -> dict[str, list[str]]:
    """Return each data set's offered columns. A child reads them, to keep this process small."""
    child = subprocess.run([*CHILD, folder.path], stdout=subprocess.PIPE, check=False)
    if child.returncode:
        raise InputError(
            child.stdout.decode(errors="replace").strip()
            or f"Reading the site's data has ended with the status {child.returncode}. "
            "Try each file with `sedna-like inspect`."
        )
    return msgspec.json.decode(child.stdout, type=dict[str, list[str]])
