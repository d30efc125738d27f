"""The aggregator's main loop: ask the state what is due, store it, and only then announce it."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace

from sedna_like.data import Schema
from sedna_like.errors import DamagedError, blamed_on
from sedna_like.federated.cloud.aggregation import Aggregation, evaluation_record
from sedna_like.federated.cloud.connection import Connections, PublishedModel, Publisher
from sedna_like.federated.cloud.progress import TICK_SECONDS, AggregatorMetrics, ProgressReporter
from sedna_like.federated.cloud.receiver import UpdateReceiver
from sedna_like.federated.cloud.site_privacy import SitePrivacy, without_sites_data
from sedna_like.federated.cloud.store import (
    RetryingStore,
    RoundWriter,
    ServerState,
    check_declared,
    read_evaluation,
    read_last_state,
)
from sedna_like.federated.cloud.user_code import UserCode
from sedna_like.federated.logic.bootstrap import InitialModel
from sedna_like.federated.logic.rounds import ClosedRound, TaskKind
from sedna_like.federated.logic.state import JobState
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.storage.best import BestRound, find_best
from sedna_like.storage.checkpoints import Checkpoint, checkpoint_of
from sedna_like.storage.records import EvaluationRecord
from sedna_like.storage.round_store import RosterWriter, read_roster
from sedna_like.strategies.sampling import seed_for
from sedna_like.transport.loop import in_background
from sedna_like.weights.layout import Layout

logger = logging.getLogger(__name__)


class RoundServer:
    """A job's state with its workers' connections, which it keeps told of their tasks."""

    def __init__(self, state: JobState, publisher: Publisher, *, needs_roles: bool = False) -> None:
        self.state = state
        self.metrics = AggregatorMetrics()
        self.receiver = UpdateReceiver(state, self.metrics, needs_roles=needs_roles)
        self.connections = Connections(state, publisher, self.receiver, self.metrics)
        self._publisher = publisher
        self._progress = ProgressReporter(
            state, self.metrics, self.connections.notify_all, time.monotonic()
        )
        self._changed = asyncio.Event()
        state.on_change = self._changed.set

    @property
    def job_id(self) -> str:
        """The job's random id, which is empty until its first model has been published."""
        return self._publisher.latest.job_id if self._publisher.latest else ""

    def _advance(self, now: float) -> ClosedRound | None:
        self._changed.clear()
        closed = self.state.advance(now)
        self.metrics.enter(self.state.phase)
        self.connections.wake(self.state.take_newly_tasked())
        return closed

    async def _wait(self, now: float, until: float = 0) -> None:
        """Wait for an event from a worker, or a deadline."""
        self._progress.waiting(now)
        times = (self.state.next_deadline(now), until, now + TICK_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(min(due - now for due in times if due and due > now)):
                await self._changed.wait()


class Coordinator(RoundServer):
    """Runs one job's rounds. Call `resume`, and then `run`. The hook runs on `caller`."""

    def __init__(
        self, settings: AggregatorSettings, code: UserCode, caller: Executor, declared: Schema
    ) -> None:
        now, initial = time.monotonic(), None
        if code.initial_weights:
            initial = InitialModel(Layout.of(code.initial_weights), code.initial_schema.classes)
        state = JobState(settings, now, initial, declared)
        seed = seed_for(settings.seed, 0, "")
        publisher = Publisher(state, seed, code.required_hyperparameters, code.clip_norm)
        is_inexact = code.has_slots or settings.compression == "strong" or settings.buffer_size
        super().__init__(state, publisher, needs_roles=bool(is_inexact))
        self.metrics.rounds.set(settings.rounds)
        self.simulation_inputs: dict[str, str] = {}
        """The digests of a simulation's inputs, which are stored in each round's manifest."""
        self.check_round: Callable[[ClosedRound], None] = lambda _: None
        """Called with each closed round before it is stored. A simulation raises from it."""
        self._states: dict[int, ServerState] = {}
        """The last stored round, and the earlier ones that open tasks need."""
        self._settings = settings
        self._code = code
        self._declared = declared
        self._caller = caller
        self._store = RetryingStore(settings, self.metrics)
        self._writer: RoundWriter
        self._rosters = RosterWriter()
        self._privacy: SitePrivacy | None = None
        self._best = BestRound(settings.best_metric or "")
        self._evaluation: EvaluationRecord | None = None
        self._hooked_round: int | None = None
        self._serve_until = 0.0

    async def resume(self, *, lingers: bool) -> None:
        """Check the store, and take up where it left off if it holds this job."""
        store, rounds, settings = self._store, self._store.rounds, self._settings
        await store.check_writable()
        generations = await store.read(rounds.generations)
        last = await store.read(read_last_state, rounds, generations, settings, self._code)
        resumed = last.manifest if last else None
        if settings.site_epsilon:
            self._privacy = await in_background(SitePrivacy, settings, self._code.clip_norm)
            await self._privacy.resume(store, resumed)
        self._writer = RoundWriter(store, settings.keep_last, generations, resumed)
        if last is None:
            return
        if settings.schema is not None:
            check_declared(self._declared, last.schema, rounds.url())
        round = last.manifest.round
        evaluated, evaluation = await store.read(read_evaluation, rounds, last.manifest)
        if self._best.goal:
            self._best = await store.read(find_best, rounds, self._best.goal, round)
        enrolled, now = await store.read(read_roster, rounds, last.manifest), time.monotonic()
        self.state.resume(last.schema, last.model.packings, enrolled, now)
        with suppress(DamagedError):
            start = await store.read(rounds.manifest, 0, generations.get(0, 0))
            self._publisher.start_digest = start.changing.digest
        await self._announce(last, evaluated=evaluated)
        if evaluation:
            self._take_evaluation(evaluation)
        if round < self.state.last_round or self.state.is_evaluating:
            logger.info("Resuming after round %d.", round)
            if settings.keep_last:
                # Not only after the next commit, for which a full store has no room.
                await self._writer.start_pruning(last.manifest, self._candidates())
                await store.with_timeout(self._writer.pruned())
        elif lingers:
            seconds = settings.lost_after
            logger.info("The job is finished already. Serving its model for %g s.", seconds)
            self._serve_until = now + seconds

    async def run(self) -> Checkpoint:
        while True:
            now = time.monotonic()
            if closed := self._advance(now):
                self.check_round(closed)
            if closed and closed.kind == TaskKind.EVALUATE:
                await self._store_evaluation(closed)
                continue
            if not self.state.is_evaluating:
                await self._call_hook()
            if closed:
                await self._store_round(closed)
            elif self.state.is_over(now) and now >= self._serve_until:
                await self._writer.pruned()
                return self._checkpoint()
            else:
                await self._wait(now, self._serve_until)

    async def _store_round(self, closed: ClosedRound) -> None:
        state, previous = self.state, self._states.get(closed.number - 1)
        assert state.schema is not None
        with self._writer.stream(closed.number, state.packings.changing) as stream:
            aggregation = Aggregation(
                closed=closed,
                uploads=self.receiver.uploads(),
                bases=self._states,
                stream=stream,
                code=self._code,
                settings=self._settings,
                schema=state.schema,
                packings=state.packings,
                enrolled=state.enrolments(),
                hyperparameters=self._publisher.hyperparameters,
            )
            latest = await self._reduce(aggregation, previous)
        if self._privacy:
            manifest = replace(latest.manifest, site_privacy=self._privacy.budget.spent)
            latest = replace(latest, manifest=without_sites_data(manifest))
        manifest = replace(latest.manifest, simulation_inputs=self.simulation_inputs)
        latest = replace(latest, manifest=self._rosters.shortened(manifest))
        del aggregation, previous  # their memory is not needed through an outage of the store
        self.receiver.free_uploads()
        state.begin_storing()
        self.metrics.enter(state.phase)
        with self.metrics.checkpoint_seconds.time():
            await self._writer.commit(latest, stream)
        self._progress.round_stored(latest.manifest, self._store.rounds.url(), time.monotonic())
        await self._writer.start_pruning(latest.manifest, self._candidates())
        await self._announce(latest, evaluated=False)

    async def _reduce(self, aggregation: Aggregation, previous: ServerState | None) -> ServerState:
        if previous is None:
            return await in_background(aggregation.first_state)
        if self._privacy is None:
            return await in_background(aggregation.next_state, previous)
        round, updates = aggregation.closed.number, aggregation.updates(previous)
        mean = await self._privacy.mean_of(round, previous.model, updates, self._store)
        return await in_background(aggregation.stepped, previous, {"": mean}, self._code.unclipped)

    async def _announce(self, latest: ServerState, *, evaluated: bool) -> None:
        round, hyperparameters = latest.manifest.round, {}
        if round < self.state.last_round:
            hyperparameters = await self._code.hyperparameters(round + 1)
        self._code.drop_initial_weights()
        self._evaluation = None
        donors = tuple(latest.manifest.participants) if round == 0 else ()
        published = PublishedModel(
            latest.manifest.job_id, round, latest.model, latest.change, donors
        )
        self._publisher.publish(published, hyperparameters)
        self._states = {each: self._states.get(each, latest) for each in self._publisher.rounds}
        self.metrics.round.set(round)
        self.metrics.round_started.set_to_current_time()
        may_stop = self._is_out_of_patience(round)
        self.state.announce(round, time.monotonic(), evaluated=evaluated, may_stop=may_stop)

    async def _store_evaluation(self, closed: ClosedRound) -> None:
        record = evaluation_record(closed)
        if self._privacy:
            record = without_sites_data(record)
        await self._writer.record(self._states[closed.number].manifest, record)
        self._progress.evaluated(record)
        self._take_evaluation(record)

    def _take_evaluation(self, record: EvaluationRecord) -> None:
        self._evaluation = record if record.round == self.state.stored_round else None
        self.metrics.show_model("evaluation", record)
        best = self._best
        if best.goal and (obstacle := best.consider(record)):
            logger.warning(
                "Round %d cannot be the best by best_metric: %s.", record.round, obstacle
            )
        if self._is_out_of_patience(record.round) and self._has_rounds_left():
            logger.info(
                "Stopping early: %s has not improved since round %s.", best.metric, best.round
            )
            self.state.stop_after(record.round)

    def _has_rounds_left(self) -> bool:
        return (self.state.stored_round or 0) < self.state.last_round

    def _candidates(self) -> set[int | None]:
        """Return the rounds that are the best, or may turn out to be."""
        return {self._best.round, self.state.round_in_evaluation}

    def _is_out_of_patience(self, round: int) -> bool:
        patience = self._settings.patience
        return patience is not None and self._best.rounds_without_gain(round) >= patience

    async def _call_hook(self) -> None:
        hook, round = self._code.after_round, self.state.stored_round
        if hook and round != self._hooked_round:
            self._hooked_round = round
            checkpoint = self._checkpoint()
            # A copy: the arrays themselves are being sent to the workers.
            checkpoint = replace(checkpoint, weights=[array.copy() for array in checkpoint.weights])
            await asyncio.wrap_future(
                self._caller.submit(blamed_on("after_round")(hook), checkpoint)
            )

    def _checkpoint(self) -> Checkpoint:
        latest = self._states[max(self._states)]
        return checkpoint_of(latest.manifest, latest.model, self._evaluation)
