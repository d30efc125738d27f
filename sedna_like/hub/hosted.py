"""One job at a hub: its stored state, and its aggregator while workers need one."""

import asyncio
import logging
import re
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, NoReturn, TypeVar

from sedna_like.errors import SednaLikeError, UnavailableError, printable
from sedna_like.federated.aggregator import Coordinator, coordinator_for
from sedna_like.federated.logic.rounds import Phase
from sedna_like.hub.job import Job, ModelFile
from sedna_like.hub.store import HubStore, JobEvent
from sedna_like.hub.submission import aggregator_of
from sedna_like.hub.view import State
from sedna_like.settings.peers import Feature, HubSettings
from sedna_like.storage.job_record import RecordEntry
from sedna_like.storage.records import Manifest
from sedna_like.storage.round_store import RoundStore, unless_damaged
from sedna_like.transport.loop import in_background

logger = logging.getLogger(__name__)
T = TypeVar("T")

STORE_SECONDS = 60.0
"""How long the hub waits for the store to take or give one of its own records."""
HALT_SECONDS = 10.0

current_job: ContextVar[str] = ContextVar("current_job", default="")
"""The name of the job that the running task works for, which the log puts before each line."""


async def from_store(function: Callable[..., T], *args: Any) -> T:
    """Call a blocking function that uses the store. Raise `UnavailableError` if it hangs."""
    try:
        async with asyncio.timeout(STORE_SECONDS):
            return await in_background(function, *args)
    except TimeoutError:
        raise UnavailableError(
            f"The hub's store has not answered for {STORE_SECONDS:g} s."
        ) from None


@dataclass(frozen=True)
class Context:
    """What all jobs of a hub share."""

    settings: HubSettings
    store: HubStore
    caller: Executor
    on_change: Callable[["HostedJob"], None]


class Run:
    """One life of a job's aggregator, from a worker's arrival to the job's end or pause."""

    def __init__(self) -> None:
        self.task: asyncio.Task[None]
        self.coordinator: Coordinator | None = None
        """None until the job has been resumed from the store."""
        self.features: set[Feature] = set()
        self.started = asyncio.Event()
        self.closed = asyncio.Event()


class _HaltedError(Exception):
    """Ends an aggregator's loop before it stores another round."""


class HostedJob:
    """A job at a hub. Each change of its state is stored before anyone is told of it.

    Its aggregator exists only from the arrival of a worker, so a job that has ended, or that waits
    for approval, costs almost nothing and has no clock that could run out.
    """

    def __init__(self, context: Context, event: JobEvent, job: Job | None = None) -> None:
        self.event = event
        self.name, self.sites = event.job.name, frozenset(event.job.sites)
        self.run: Run | None = None
        self.lock = asyncio.Lock()
        """Held while the job's state changes."""
        self.arrivals: list[str] = []
        """The sites whose workers are waiting for the aggregator to start."""
        self._context = context
        self._job = job
        self._round = event.round

    @property
    def state(self) -> State:
        return self.event.state

    @property
    def is_open(self) -> bool:
        return self.state in ("waiting", "running")

    @property
    def coordinator(self) -> Coordinator | None:
        return self.run.coordinator if self.run else None

    @property
    def round(self) -> int | None:
        """The last stored round, or None."""
        return self.coordinator.state.stored_round if self.coordinator else self._round

    async def content(self) -> Job:
        job = self._job or await from_store(self._context.store.job, self.event.job.digest)
        self._job = job if self.is_open else None
        return job

    async def recover(self) -> None:
        """Read what an open job has done since its last event. A failure costs only this job."""
        try:
            await self.content()
            if self.state == "running" and await self._read_progress():
                await self.change("finished")
        except UnavailableError:
            raise
        except Exception as error:
            await self.fail(error)

    async def change(self, state: State, reason: str = "") -> None:
        event = replace(
            self.event,
            number=self.event.number + 1,
            state=state,
            at=datetime.now(UTC),
            reason=reason,
            round=self.round,
        )
        self._announce(await from_store(self._context.store.add_event, event))

    async def fail(self, error: Exception) -> None:
        """Mark the job as failed, even if that cannot be stored. A restart then tries it again."""
        is_known = isinstance(error, SednaLikeError)
        text = str(error) if is_known else f"The hub has a fault: {error!r}. Its log has more."
        reason = printable(re.sub("(?<=[Ss])tart the same command", "ubmit the job", text), 2000)
        logger.error(
            "Job '%s' has failed. %s", self.name, reason, exc_info=None if is_known else error
        )
        try:
            await self.change("failed", reason)
        except SednaLikeError as unstored:
            logger.warning("The failure of job '%s' is not stored. %s", self.name, unstored)
            self._announce(replace(self.event, state="failed", reason=reason, round=self.round))

    async def interrupt(self, state: State, reason: str = "") -> None:
        """Stop or pause the job, and release its workers. The caller holds `lock`."""
        run, farewell = self.run, ""
        try:
            if run:
                await _halt(run)
            has_finished = await self._read_progress(ends=state == "stopped")
            await self.change("finished" if has_finished else state, "" if has_finished else reason)
            if self.state == "stopped":
                farewell = f"Job '{self.name}' has been stopped by the hub's admin."
            elif self.state == "waiting":
                farewell = f"Job '{self.name}' has too few sites left, and waits for approvals."
        finally:
            if run:
                await self._close(run, farewell)

    def start(self) -> Run:
        """Return the job's running aggregator, and start one if needed. The caller holds `lock`."""
        if self.run is None:
            self.run = Run()
            self.run.task = asyncio.create_task(self._host(self.run))
        return self.run

    async def _host(self, run: Run) -> None:
        current_job.set(self.name)
        failure = None
        try:
            await self._aggregate(run)
        except _HaltedError:
            return
        except Exception as error:
            failure = error
        async with self.lock:
            if self.state == "running" and failure is None:
                try:
                    await self.change("finished")
                except SednaLikeError as error:
                    failure = error
            if failure and self.state == "running":
                await self.fail(failure)
            elif failure:
                logger.warning("The final model cannot be served. %s", failure)
            # The cause stays here, since it may name the hub's paths or quote another site.
            farewell = f"Job '{self.name}' has failed at the hub, whose admin can see why."
            await self._close(run, farewell if failure else "")

    async def _aggregate(self, run: Run) -> None:
        context, job, model = self._context, await self.content(), b""
        if isinstance(job.initial_model, ModelFile):
            model = await in_background(context.store.model, job.initial_model.sha256)
        aggregator = await in_background(aggregator_of, job, context.settings, model)
        coordinator, run.features = await coordinator_for(aggregator, context.caller)
        try:
            await coordinator.resume(lingers=self.state == "finished")
            run.coordinator = coordinator
            run.started.set()
            await coordinator.run()
        finally:
            coordinator.receiver.close()

    async def _close(self, run: Run, farewell: str) -> None:
        """End the workers' connections. Without a `farewell`, they connect again."""
        self._round, self.run = self.round, None
        if run.coordinator and farewell:
            await run.coordinator.dismiss_workers(farewell)
        run.closed.set()
        run.started.set()

    async def _read_progress(self, *, ends: bool = False) -> bool:
        """Read the job's last round, and return whether its record says that it has finished.

        With `ends`, a record that does not say so gets the end "stopped".
        """
        rounds = self._context.store.rounds(self.name)
        if (last := await from_store(_last_manifest, rounds)) is None:
            return False
        self._round, log = last.round, await from_store(rounds.record_log, last)
        has_finished = log.status in ("finished", "stopped early")
        if ends and not has_finished:
            entry = RecordEntry(
                job_id=last.job_id, round=last.round, generation=last.generation, ended="stopped"
            )
            await from_store(rounds.add_to_record, entry)
        return has_finished

    def _announce(self, event: JobEvent) -> None:
        self.event = event
        if not self.is_open:
            self._job = None
        logger.info("Job '%s' is now %s.", self.name, event.state)
        self._context.on_change(self)


async def _halt(run: Run) -> None:
    """End an aggregator's loop, and let it finish any round that it is storing."""

    def refuse(_: object) -> NoReturn:
        raise _HaltedError

    if coordinator := run.coordinator:
        coordinator.check_round = refuse
        with suppress(TimeoutError):
            async with asyncio.timeout(HALT_SECONDS):
                while coordinator.state.phase in (Phase.REDUCING, Phase.STORING):
                    if (await asyncio.wait([run.task], timeout=0.01))[0]:
                        break
    run.task.cancel()
    await asyncio.wait([run.task])


def _last_manifest(rounds: RoundStore) -> Manifest | None:
    places = reversed(rounds.generations().items())
    return next(filter(None, (unless_damaged(rounds.manifest, *place) for place in places)), None)
