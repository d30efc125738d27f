"""Drive a job: ask the state what is due, store it, and only then announce it."""

import asyncio
import logging
import time
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace

from sedna_like.errors import blamed_on
from sedna_like.federated.cloud.archive import Archive
from sedna_like.federated.cloud.closing import close_evaluation, close_round
from sedna_like.federated.cloud.hub import Hub
from sedna_like.federated.cloud.progress import TICK_SECONDS, Progress
from sedna_like.federated.cloud.snapshot import Snapshot
from sedna_like.federated.logic.orders import Closed, Step
from sedna_like.storage.checkpoints import Checkpoint, checkpoint_of
from sedna_like.storage.records import EvaluationRecord
from sedna_like.storage.rounds import Best
from sedna_like.transport.chunks import Broadcast
from sedna_like.transport.loop import in_background

logger = logging.getLogger(__name__)


class Driver:
    def __init__(self, hub: Hub, archive: Archive, caller: Executor) -> None:
        self._hub = hub
        self.state = hub.state
        self._settings = hub.settings
        self._archive = archive
        self._caller = caller
        self._progress = Progress(hub, time.monotonic())
        self._best = Best(hub.settings.best_metric or "")
        self._evaluation: EvaluationRecord | None = None
        self._hooked_round: int | None = None
        self._woken_for = -1
        self._serve_until = 0.0

    async def resume(self, *, lingers: bool) -> None:
        """Take up where the store left off, if it holds this job."""
        snapshot = await self._archive.resume(self._hub.plan)
        if snapshot is None:
            return
        manifest = snapshot.manifest
        evaluated, evaluation = await self._archive.evaluation(manifest)
        if self._best.goal:
            self._best = await self._archive.best(self._best.goal, manifest.round)
        now = time.monotonic()
        self.state.resume(snapshot.schema, manifest.layout, manifest.enrolled, now)
        self._announce(snapshot, evaluated=evaluated)
        if evaluation:
            self._take_evaluation(evaluation)
        unevaluated = self.state.evaluation is not None
        if manifest.round < self.state.last_round or unevaluated:
            logger.info("Resuming after round %d.", manifest.round)
        elif lingers:
            seconds = self._settings.lost_after
            logger.info("The job is finished already. Serving its model for %g s.", seconds)
            self._serve_until = now + seconds

    async def run(self) -> Checkpoint:
        while True:
            self._hub.changed.clear()
            now = time.monotonic()
            closed = self.state.advance(now)
            self._wake_connections()
            if closed and closed.step == Step.STORE_EVALUATION:
                await self._store_evaluation(closed)
                continue
            if self.state.evaluation is None:
                await self._call_hook()
            if closed:
                await self._store_round(closed)
            elif self.state.is_over(now) and now >= self._serve_until:
                await self._archive.pruned()
                return self._checkpoint()
            else:
                await self._wait(now)

    def _wake_connections(self) -> None:
        if self._woken_for != self.state.revision:
            self._woken_for = self.state.revision
            for connection in self._hub.connections.values():
                connection.wake()

    async def _wait(self, now: float) -> None:
        self._progress.waiting(now)
        times = (self.state.next_deadline(now), self._serve_until, now + TICK_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(min(due - now for due in times if due and due > now)):
                await self._hub.changed.wait()

    async def _store_round(self, closed: Closed) -> None:
        hub, archive = self._hub, self._archive
        hub.metrics.enter("reducing")
        enrolled = self.state.roster.enrolments()
        with archive.draft(closed.poll.round, hub.packings.changing) as draft:
            snapshot = await in_background(close_round, hub, closed, draft, enrolled)
        hub.staging.clear()
        hub.metrics.enter("storing")
        await archive.commit(snapshot, draft)
        self._progress.round_stored(snapshot.manifest, archive.journal.url(), time.monotonic())
        await archive.start_pruning(snapshot.manifest, self._best.round)
        self._announce(snapshot, evaluated=False)

    def _announce(self, snapshot: Snapshot, *, evaluated: bool) -> None:
        hub, round = self._hub, snapshot.manifest.round
        hub.snapshot, hub.plan.initial, self._evaluation = snapshot, None, None
        parts = snapshot.model.changing, snapshot.model.frozen
        hub.broadcasts = {payload.digest: Broadcast(payload) for payload in parts}
        if round < self.state.last_round:
            hub.hyperparameters = hub.plan.hyperparameters(round + 1)
        hub.metrics.round.set(round)
        hub.metrics.round_started.set_to_current_time()
        may_stop = self._is_out_of_patience(round)
        self.state.announce(round, time.monotonic(), evaluated=evaluated, may_stop=may_stop)

    async def _store_evaluation(self, closed: Closed) -> None:
        assert self._hub.snapshot is not None
        self._hub.metrics.enter("storing")
        record = close_evaluation(closed)
        await self._archive.record(self._hub.snapshot.manifest, record)
        self._progress.evaluated(record)
        self._take_evaluation(record)

    def _take_evaluation(self, record: EvaluationRecord) -> None:
        self._evaluation = record
        self._hub.metrics.show_model("evaluation", record.metrics)
        best = self._best
        if best.goal and best.metric not in record.metrics:
            logger.warning(
                "Round %d's evaluation lacks best_metric %s. It has: %s.",
                record.round,
                best.metric,
                ", ".join(record.metrics) or "nothing",
            )
            return
        best.consider(record.round, record.metrics)
        if self._is_out_of_patience(record.round) and record.round < self.state.last_round:
            logger.info(
                "Stopping early: %s has not improved since round %s.", best.metric, best.round
            )
            self.state.last_round = record.round

    def _is_out_of_patience(self, round: int) -> bool:
        patience, best = self._settings.patience, self._best.round
        return patience is not None and best is not None and round - best >= patience

    async def _call_hook(self) -> None:
        hook, round = self._hub.plan.after_round, self.state.stored_round
        if hook and round != self._hooked_round:
            self._hooked_round = round
            checkpoint = self._checkpoint()
            # A copy: the arrays themselves are being sent to the workers.
            checkpoint = replace(checkpoint, weights=[array.copy() for array in checkpoint.weights])
            await asyncio.wrap_future(
                self._caller.submit(blamed_on("after_round")(hook), checkpoint)
            )

    def _checkpoint(self) -> Checkpoint:
        snapshot = self._hub.snapshot
        assert snapshot is not None
        return checkpoint_of(snapshot.manifest, snapshot.model, self._evaluation)
