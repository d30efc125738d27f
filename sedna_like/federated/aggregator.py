"""The aggregator and its main loop: close a round, store its model, then send that to workers."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import msgspec

from sedna_like.analyses.base import Analysis
from sedna_like.data import Schema
from sedna_like.errors import DamagedError, InputError, JobError, blamed_on, printable
from sedna_like.federated.cloud.analysis import Centre, with_analysis
from sedna_like.federated.cloud.combiner import Combined, Combiner, NoisedCombiner
from sedna_like.federated.cloud.connection import PublishedModel
from sedna_like.federated.cloud.service import FederationService, RoundServer
from sedna_like.federated.cloud.store import (
    ModelStream,
    RetryingStore,
    RoundWriter,
    ServerState,
    bytes_of,
    check_declared,
    read_evaluation,
    read_last_state,
)
from sedna_like.federated.cloud.user_code import UserCode
from sedna_like.federated.edge.site_record import own_versions
from sedna_like.federated.logic.rounds import (
    ClosedRound,
    TaskKind,
    check_round_size,
    format_reasons,
)
from sedna_like.federated.logic.state import JobState
from sedna_like.federated.masking.aggregator import MaskedCombiner
from sedna_like.monitoring import serving_metrics, show_progress
from sedna_like.settings.address import Address
from sedna_like.settings.peers import AggregatorSettings, Feature, check_compatible
from sedna_like.storage.best import BestRound, find_best
from sedna_like.storage.checkpoints import Checkpoint, checkpoint_of
from sedna_like.storage.job_record import RecordEntry, RecordLog
from sedna_like.storage.records import EvaluationRecord, Manifest, StoredObject
from sedna_like.storage.round_store import RosterWriter, new_object, read_roster
from sedna_like.strategies import Strategy
from sedna_like.strategies.strategy import fresh_state
from sedna_like.transport.certificates import jobs_of
from sedna_like.transport.endpoints import Listener
from sedna_like.transport.loop import in_background, run_blocking
from sedna_like.weights.layout import Array
from sedna_like.weights.packing import PackedModel, Payload

logger = logging.getLogger(__name__)

_AUDITED_SETTINGS = (
    *("rounds", "workers", "quorum", "round_timeout", "lost_after", "forget_after", "seed"),
    *("sample_size", "best_metric", "patience", "keep_last", "compression", "compression_step"),
    *("buffer_size", "max_staleness", "secure_aggregation", "secure_range"),
    *("site_epsilon", "site_delta"),
)
"""The names of the aggregator settings that are recorded in each round's manifest."""


@dataclass(frozen=True, kw_only=True)
class Aggregator(AggregatorSettings):
    """Runs a job's rounds, and stores each before any worker sees it.

    The keywords are also the flags of `sedna-like aggregator`. Constructing it opens no
    connection. Run again with the same store and job, it goes on from the last stored round.
    """

    strategy: str | Strategy = "fedavg"  # type: ignore[assignment]
    """How updates are combined: a `Strategy`, a name such as "fedadam", or "file.py:Name"."""
    analysis: str | Analysis | None = None  # type: ignore[assignment]
    """An analysis to compute in place of training: an `Analysis` such as `Regression()`, or its
    name with its settings as `hyperparameters`. Every worker must be given the same."""
    initial_model: str | Path | Checkpoint | Sequence[Array] | None = field(  # type: ignore[assignment]
        default=None, repr=False
    )
    """The weights that the job starts from. Give a list of arrays, a `Checkpoint`, a model's file,
    another job as STORE/JOB[@ROUND] (its store and its name), or a model in a model store as
    MODELS/NAME[@VERSION]. By default, the worker whose name sorts first supplies its weights."""
    schema: str | Path | Schema | None = None  # type: ignore[assignment]
    """The job's data schema: its columns, categories, classes and scaling. Give a `Schema`, a .toml
    file, or a saved model to copy it from: a model's file, or another job as STORE/JOB (its store
    and its name). By default it comes from `initial_model`, or else from the sites' data."""
    hyperparameters: str | Mapping[str, Any] | Callable[[int], Mapping[str, Any]] | None = None  # type: ignore[assignment]
    """The hyperparameters to pass to every worker's `train`, which override the worker's own. Give
    a dict, or a function that takes the round number and returns a dict."""
    after_round: str | Callable[[Checkpoint], object] | None = None  # type: ignore[assignment]
    """A callback that gets each round's `Checkpoint`, once the workers have evaluated that round's
    model. It runs on the thread that called `run()`."""

    def run(self) -> Checkpoint:
        """Block until the job has ended, and return its last round. Any thread may call this."""
        show_progress()

        async def run_job(caller: Executor) -> Checkpoint:
            async with listening(self, caller) as (_, coordinator, _):
                return await coordinator.run()

        return run_blocking(run_job)


@asynccontextmanager
async def listening(
    job: Aggregator, caller: Executor, *, lingers: bool = True
) -> AsyncIterator[tuple[Address, "Coordinator", FederationService]]:
    """Check a job's settings, resume it from its store, and start listening for workers.

    This context manager yields the listening address, the `Coordinator`, which the caller then
    runs, and the service that answers workers. If `lingers` is true and the stored job has already
    finished, the coordinator keeps serving the final model for `lost_after` seconds.
    """
    listener = Listener(job.listen, job.tls_dir, job.insecure)
    if listener.certificate and (jobs := jobs_of(listener.certificate)) and job.job not in jobs:
        logger.warning(
            "The certificate in %s is for job '%s', whose workers cannot join '%s'. Check --job.",
            job.tls_dir,
            printable(", ".join(jobs)),
            job.job,
        )
    coordinator, features = await coordinator_for(job, caller)
    async with AsyncExitStack() as stack:
        stack.callback(coordinator.receiver.close)
        expiry = listener.certificate_expires_at
        stack.enter_context(
            serving_metrics(coordinator.metrics.registry, job.metrics_listen, expiry)
        )
        await coordinator.resume(lingers=lingers)
        service = FederationService(coordinator, listener, features)
        address = await stack.enter_async_context(service.serving())
        try:
            yield address, coordinator, service
        except InputError as error:
            # After any other failure the job can be resumed, so the workers keep waiting.
            if coordinator.state.stored_round is None:
                await coordinator.dismiss_workers(f"The aggregator has stopped: {error}")
            raise


async def coordinator_for(job: Aggregator, caller: Executor) -> tuple["Coordinator", set[Feature]]:
    """Check a job's settings, and return its coordinator and its features. Nothing is stored."""
    job = await in_background(with_analysis, job)
    code = await in_background(
        UserCode, job.strategy, job.initial_model, job.hyperparameters, job.after_round
    )
    check_compatible(features := code.features_of(job))
    # A round's quorum depends on the strategy object, and the settings may hold only its name.
    job = job if job.analysis else replace(job, strategy=code.strategy)
    check_round_size(job)
    declared = await in_background(code.declared_schema, job)
    return Coordinator(job, code, caller, declared), features


def _combiner_for(settings: AggregatorSettings, code: UserCode) -> Combiner:
    if settings.secure_aggregation:
        return MaskedCombiner(settings, code.unclipped, code.clip_norm)
    if settings.site_epsilon:
        return NoisedCombiner(settings, code.unclipped, code.clip_norm)
    return Combiner(settings, code.strategy)


def _no_score_error(reasons: Mapping[str, str]) -> JobError:
    return JobError(
        f"No site has evaluated the model{format_reasons(reasons)}. Fix the cause, and start the "
        "same command again."
    )


class Coordinator(RoundServer):
    """The aggregator's main loop, which runs and stores a job's rounds. Call `resume`, then `run`.

    The user's `after_round` function is called on the executor `caller`.
    """

    def __init__(
        self, settings: AggregatorSettings, code: UserCode, caller: Executor, declared: Schema
    ) -> None:
        combiner = _combiner_for(settings, code)
        kinds = combiner.round_kind, combiner.evaluation_kind
        state = JobState(settings, time.monotonic(), code.initial_model, declared, *kinds)
        super().__init__(state, combiner)
        self.receiver.needs_roles = code.has_slots
        self._publisher.required = code.required_hyperparameters
        self._publisher.mixes_rounds = code.has_slots or settings.buffer_size is not None
        self.metrics.rounds.set(settings.rounds)
        self.simulation_inputs: dict[str, str] = {}
        """Digests of what a simulated job was run with, such as its data and estimator. They are
        stored in each round's manifest, so that a resumed simulation can detect a change."""
        self.check_round: Callable[[ClosedRound], None] = lambda _: None
        """A callback that gets each finished round before it is stored, and may raise to stop the
        job. A simulation uses it to stop when one of its sites has failed."""
        self._states: dict[int, ServerState] = {}
        """The aggregator's model and strategy state, by round number: for the last stored round,
        and for older rounds whose models unfinished tasks still need."""
        self._settings = settings
        self._code = code
        self._declared = declared
        self._caller = caller
        self._store = RetryingStore(settings, self.metrics)
        self._writer: RoundWriter
        self._rosters = RosterWriter()
        self._record_entries: tuple[RecordEntry, ...] = ()
        self._best = BestRound(settings.best_metric or "")
        self._evaluation: EvaluationRecord | None = None
        self._unhooked: dict[int, tuple[Manifest, EvaluationRecord | None]] = {}
        """The stored rounds that `after_round` has yet to get, each with its evaluation."""
        self._serve_until = 0.0
        self._centre = Centre(state.analysis) if state.analysis else None

    async def resume(self, *, lingers: bool) -> None:
        """Check that the store can be written, and load the job's last round if it has one."""
        store, rounds, settings = self._store, self._store.rounds, self._settings
        await store.check_writable()
        generations = await store.read(rounds.generations)
        last = await store.read(read_last_state, rounds, generations, settings, self._code)
        resumed = last.manifest if last else None
        await self._combiner.resume(store, resumed)
        self._writer = RoundWriter(store, settings.keep_last, generations, resumed)
        if last is None:
            return
        if settings.schema is not None:
            check_declared(self._declared, last.schema, rounds.url())
        round = last.manifest.round
        entries = (await store.read(rounds.record_log, last.manifest)).entries
        # Later rounds are damaged and will be redone, so their sites must be recorded anew.
        self._record_entries = tuple(
            entry for entry in entries if entry.round <= round or entry.round not in generations
        )
        self.recorder.restore(site for entry in self._record_entries for site in entry.sites)
        evaluated, evaluation = await store.read(read_evaluation, rounds, last.manifest)
        if self._best.goal:
            self._best = await store.read(find_best, rounds, self._best.goal, round)
        enrolled, now = await store.read(read_roster, rounds, last.manifest), time.monotonic()
        has_same_size = last.manifest.settings.get("workers") == settings.workers
        places = last.manifest.evaluating_places if has_same_size else None
        self.state.resume(last.schema, last.model.packings, enrolled, now, places)
        with suppress(DamagedError):
            start = await store.read(rounds.manifest, 0, generations.get(0, 0))
            self._publisher.start_digest = start.changing.digest
        await self._announce(last, evaluated=evaluated)
        if evaluation:
            self._take_evaluation(evaluation)
        if round < self.state.last_round or self.state.is_evaluating:
            logger.info("Resuming after round %d.", round)
            if settings.keep_last:
                # Prune now, since a full store would have no room for the next round.
                await self._writer.start_pruning(last.manifest, self._rounds_to_keep())
                await store.with_timeout(self._writer.pruned())
        elif lingers:
            seconds = settings.lost_after
            logger.info("The job is finished already. Serving its model for %g s.", seconds)
            self._serve_until = now + seconds

    async def run(self) -> Checkpoint:
        """Run rounds until the workers have the final model, and return the last checkpoint."""
        while True:
            await self._record_end()
            now = time.monotonic()
            if closed := self._advance(now):
                self.check_round(closed)
            if closed and closed.kind == TaskKind.EVALUATE:
                await self._store_evaluation(closed)
                continue
            await self._call_hook()
            if closed:
                await self._store_round(closed)
            elif self._centre and self._centre.has_turn:
                await self._centre.take_turn()
            elif self.state.is_over(now) and now >= self._serve_until:
                await self._record_end()
                await self._writer.pruned()
                return self._checkpoint()
            else:
                await self._wait(now, self._serve_until)

    async def _store_round(self, closed: ClosedRound) -> None:
        state = self.state
        with self._writer.stream(closed.number, state.packings.changing) as stream:
            latest = await self._reduce(closed, stream)
        self.receiver.free_uploads()
        state.begin_storing()
        self.metrics.enter(state.phase)
        await self._record_sites(latest.manifest)
        with self.metrics.checkpoint_seconds.time():
            await self._writer.commit(latest, stream)
        self._progress.round_stored(latest.manifest, self._store.rounds.url(), time.monotonic())
        await self._writer.start_pruning(latest.manifest, self._rounds_to_keep())
        await self._announce(latest, evaluated=False)

    async def _reduce(self, closed: ClosedRound, stream: ModelStream) -> ServerState:
        """Combine a closed round's uploads into the new model, manifest and strategy state."""
        if closed.kind == TaskKind.INITIALIZE:
            return await in_background(self._first_state, closed, stream)
        models = {round: each.model for round, each in self._states.items()}
        combined = await self._combiner.combine(closed, self.receiver.uploads(), models)
        return await in_background(self._next_state, combined, stream)

    def _first_state(self, closed: ClosedRound, stream: ModelStream) -> ServerState:
        """Build the aggregator's state for round 0: the job's starting weights and their manifest.

        The weights are an analysis's result, `initial_model`, or one worker's upload. This is slow.
        """
        packings = self.state.packings
        if self._centre:
            weights = self._centre.tensors
        elif not (weights := self._code.initial_weights(packings.layout)):
            (name,) = closed.answers
            weights = self.receiver.uploads()[name].tensors()
        model = PackedModel.of(packings, weights)
        frozen = new_object(0, stream.generation, model.frozen) if model.frozen.data.size else None
        manifest = self._manifest(Combined(closed, {}), stream, model.changing, frozen, None)
        slots = fresh_state(self._code.strategy, packings.changing)
        assert self.state.schema is not None
        return ServerState(manifest, self.state.schema, model, slots)

    def _next_state(self, combined: Combined, stream: ModelStream) -> ServerState:
        """Apply the strategy to a round's updates, and return the new model and manifest.

        This is slow, so it runs off the event loop.
        """
        round = combined.closed.number
        last = self._states[round - 1]
        slots, stored_slots = last.slots, None
        changing, change = self._combiner.next_model(combined, last.model, slots, stream.append)
        if slots.size:
            stored_slots = new_object(round, stream.generation, Payload.of(bytes_of(slots)))
        manifest = self._manifest(combined, stream, changing, last.manifest.frozen, stored_slots)
        model = replace(last.model, changing=changing)
        return replace(last, manifest=manifest, model=model, change=change)

    def _manifest(
        self,
        combined: Combined,
        stream: ModelStream,
        changing: Payload,
        frozen: StoredObject | None,
        strategy_state: StoredObject | None,
    ) -> Manifest:
        closed, now = combined.closed, datetime.now(UTC)
        settings = {name: getattr(self._settings, name) for name in _AUDITED_SETTINGS}
        manifest = Manifest(
            job_id=self.job_id or secrets.token_hex(8),
            round=closed.number,
            generation=stream.generation,
            started_at=now - timedelta(seconds=time.monotonic() - closed.opened_at),
            closed_at=now,
            settings=msgspec.to_builtins(settings, enc_hook=lambda number: number.item()),
            schema=msgspec.to_builtins(self.state.schema),
            layout=self.state.packings.layout,
            changing=StoredObject(stream.key, changing.digest),
            frozen=frozen,
            strategy=self._code.strategy_name,
            strategy_settings=self._code.strategy_settings,
            strategy_state=strategy_state,
            hyperparameters=msgspec.to_builtins(self._publisher.hyperparameters, str_keys=True),
            enrolled=self.state.enrolments(),
            evaluating_places=self.state.evaluating_places,
            site_privacy=self._combiner.site_privacy,
            simulation_inputs=self.simulation_inputs,
            is_unchanged=combined.is_unchanged,
            **self._combiner.record_fields(closed),
        )
        if result := self._centre and self._centre.record:
            named = manifest.settings | {"analysis": result.name}
            manifest = replace(
                manifest, analysis=result, settings=named, hyperparameters=result.settings
            )
        return self._rosters.shortened(manifest)

    async def _announce(self, latest: ServerState, *, evaluated: bool) -> None:
        """Publish a stored round's model to the workers, and let the next round open."""
        round, hyperparameters = latest.manifest.round, {}
        if round < self.state.last_round and self._code.has_hyperparameters:
            hyperparameters = await in_background(self._code.hyperparameters_of, round + 1)
        self._code.initial_arrays = []  # Round 0 is stored, so their memory can be freed.
        self._evaluation, self._combiner.evaluating_places = None, self.state.evaluating_places
        holders = tuple(latest.manifest.participants) if round == 0 else ()
        published = PublishedModel(
            latest.manifest.job_id, round, latest.model, latest.change, holders
        )
        self._publisher.publish(published, hyperparameters)
        self._states = {each: self._states.get(each, latest) for each in self._publisher.rounds}
        if self._code.after_round:
            self._unhooked[round] = latest.manifest, None
        self.metrics.round.set(round)
        self.metrics.round_started.set_to_current_time()
        may_stop = self._is_out_of_patience(round)
        self.state.announce(round, time.monotonic(), evaluated=evaluated, may_stop=may_stop)

    async def _store_evaluation(self, closed: ClosedRound) -> None:
        if closed.is_empty:
            return
        fields = await in_background(self._combiner.record_fields, closed)  # Unmasking is slow.
        record = EvaluationRecord(round=closed.number, closed_at=datetime.now(UTC), **fields)
        if self._settings._only_validates and not record.metrics:
            # Nothing is stored, so that the job is not finished without its only result.
            silent = dict.fromkeys(closed.answers, "it has no metric, or holds them all back")
            raise _no_score_error(silent | closed.rejected | closed.absent)
        manifest = self._states[closed.number].manifest
        await self._record_sites(manifest)
        await self._writer.record(manifest, record)
        self._progress.evaluated(record)
        self._take_evaluation(record)

    async def _record_sites(self, manifest: Manifest) -> None:
        """Add the sites that have joined or changed to the job's record, ahead of their results."""
        sites, versions = self.recorder.take_news(), own_versions()
        stored = next((e.versions for e in reversed(self._record_entries) if e.versions), None)
        if sites or versions != stored:
            start = {} if self._record_entries else self._code.initial_origin
            await self._add_to_record(manifest, versions=versions, sites=sites, initial_model=start)

    async def _record_end(self) -> None:
        """Add the job's end to its record, if it has ended and the record does not say so yet."""
        if self.state.has_ended and self._record_log().status in ("not finished", "stopped"):
            if self._settings._only_validates and self._evaluation is None:
                raise _no_score_error({})
            manifest = self._states[max(self._states)].manifest
            is_early = manifest.round < self._settings.rounds
            await self._add_to_record(manifest, ended="stopped early" if is_early else "finished")

    async def _add_to_record(self, manifest: Manifest, **change: Any) -> None:
        entry = RecordEntry(
            job_id=manifest.job_id, round=manifest.round, generation=manifest.generation, **change
        )
        await self._store.write(self._store.rounds.add_to_record, entry)
        self._record_entries += (entry,)

    def _record_log(self) -> RecordLog:
        last = self._states[max(self._states)].manifest
        return RecordLog(self._record_entries, last.round, last.settings)

    def _take_evaluation(self, record: EvaluationRecord) -> None:
        """Update the best round from an evaluation, and stop the job if `patience` is used up."""
        self._evaluation = record if record.round == self.state.stored_round else None
        if record.round in self._unhooked:
            self._unhooked[record.round] = self._unhooked[record.round][0], record
        self.metrics.show_model("evaluation", record)
        best = self._best
        if best.goal and (obstacle := best.consider(record)):
            logger.warning(
                "Round %d cannot be the best by best_metric: %s.", record.round, obstacle
            )
        has_rounds_left = (self.state.stored_round or 0) < self.state.last_round
        if has_rounds_left and self._is_out_of_patience(record.round):
            logger.info(
                "Stopping early: %s has not improved since round %s.", best.metric, best.round
            )
            self.state.stop_after(record.round)

    def _rounds_to_keep(self) -> set[int | None]:
        """Return the numbers of the rounds whose stored models must survive pruning.

        They are the round with the best metric so far, the round that workers are evaluating, and
        those that `after_round` has yet to get.
        """
        return {self._best.round, self.state.round_in_evaluation, *self._unhooked}

    def _is_out_of_patience(self, round: int) -> bool:
        patience = self._settings.patience
        return patience is not None and self._best.rounds_without_gain(round) >= patience

    async def _call_hook(self) -> None:
        """Give `after_round` each stored round in order, up to the one that is being evaluated.

        A buffered job stores later rounds meanwhile. Their models wait in the store, not in memory.
        """
        hook, evaluating = self._code.after_round, self.state.round_in_evaluation
        while hook and self._unhooked and (round := min(self._unhooked)) != evaluating:
            manifest, evaluation = self._unhooked.pop(round)
            if round in self._states:
                model = self._states[round].model
            else:
                model = await self._store.read(self._store.rounds.model, manifest)
            checkpoint = checkpoint_of(manifest, model, evaluation, self._record_log())
            # The hook gets copies, because these arrays are being sent to the workers.
            checkpoint = replace(checkpoint, weights=[array.copy() for array in checkpoint.weights])
            await asyncio.wrap_future(
                self._caller.submit(blamed_on("after_round")(hook), checkpoint)
            )

    def _checkpoint(self) -> Checkpoint:
        latest = self._states[max(self._states)]
        return checkpoint_of(latest.manifest, latest.model, self._evaluation, self._record_log())
