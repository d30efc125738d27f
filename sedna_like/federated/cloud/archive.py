"""The aggregator's side of the store: resume from it, and commit to it through outages."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from sedna_like.data import Schema
from sedna_like.data.schema.encoding import stored_schema
from sedna_like.errors import DamagedError, InputError, JobError, SednaLikeError, UnavailableError
from sedna_like.federated.cloud.draft import Draft
from sedna_like.federated.cloud.metrics import AggregatorMetrics
from sedna_like.federated.cloud.plan import Plan
from sedna_like.federated.cloud.snapshot import Snapshot, bytes_of, packing_of
from sedna_like.retry import retry
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.storage.journal import Journal
from sedna_like.storage.locations import open_store
from sedna_like.storage.records import EvaluationRecord, Manifest
from sedna_like.storage.rounds import Best, find_best
from sedna_like.strategies.catalogue import describe_strategy
from sedna_like.strategies.reduction import fresh_state
from sedna_like.transport.loop import in_background
from sedna_like.weights.layout import Array, Layout
from sedna_like.weights.packing import PackedModel, Packing, Packings

logger = logging.getLogger(__name__)
T = TypeVar("T")

# At the start, a store that does not answer is more likely a typing mistake than an outage.
START_PATIENCE_SECONDS = 10.0


class Archive:
    def __init__(self, settings: AggregatorSettings, metrics: AggregatorMetrics) -> None:
        self.journal = Journal(open_store(settings.store), settings.job)
        self._settings = settings
        self._metrics = metrics
        self._generations: dict[int, int] = {}
        self._unswept: list[Manifest] | None = []
        """Rounds that an earlier crash may have left orphans of. None once those are gone."""
        self._pruning: asyncio.Task[None] | None = None

    async def resume(self, plan: Plan) -> Snapshot | None:
        """Check the store, and return the job's last intact round if it has any."""
        patience = min(START_PATIENCE_SECONDS, self._settings.give_up_after)
        await retry(lambda: self._attempt(self.journal.check_writable), patience)
        self._generations = await self._patiently(self.journal.generations)
        if self._generations and plan.initial is not None:
            with suppress(DamagedError):
                await self._patiently(self._check_started_from, plan.initial)
        for round in reversed(self._generations):
            try:
                snapshot = await self._patiently(self._read, round, plan)
            except DamagedError as error:
                logger.warning("%s Looking for an earlier round to resume from.", error)
            else:
                self._unswept = [snapshot.manifest]
                return snapshot
        if self._generations:
            raise DamagedError(
                f"No round in {self.journal.url()} is intact. Restore it from a backup, or start "
                "a new job with another --job or --store."
            )
        return None

    async def evaluation(self, manifest: Manifest) -> tuple[bool, EvaluationRecord | None]:
        """Return whether the round has an evaluation record, and the record if it is intact."""
        try:
            record = await self._patiently(self.journal.evaluation, manifest)
        except DamagedError as error:
            logger.warning("%s", error)
            return True, None
        return record is not None, record

    async def best(self, goal: str, last: int) -> Best:
        return await self._patiently(find_best, self.journal, goal, last)

    def draft(self, round: int, packing: Packing) -> Draft:
        # From the listing at the start, so that two aggregators race for the same manifest.
        return Draft(self.journal, round, self._generations.get(round, -1) + 1, packing)

    async def commit(self, snapshot: Snapshot, draft: Draft) -> None:
        with self._metrics.checkpoint_seconds.time():
            is_stored = await self._within_limit(draft.is_stored())
            await self._patiently(
                _mendable, self._write, snapshot, draft.key if is_stored else None
            )

    async def record(self, manifest: Manifest, evaluation: EvaluationRecord) -> None:
        await self._patiently(_mendable, self.journal.record, manifest, evaluation)

    async def start_pruning(self, manifest: Manifest, best: int | None) -> None:
        """Prune beside the next round. Without keep_last, that is needed only once, for orphans."""
        await self.pruned()
        if self._unswept is not None or self._settings.keep_last:
            self._pruning = asyncio.create_task(in_background(self._prune, manifest, best))

    async def pruned(self) -> None:
        if self._pruning:
            await self._pruning

    def _read(self, round: int, plan: Plan) -> Snapshot:
        manifest = self.journal.manifest(round, self._generations[round])
        if manifest.strategy != (strategy := describe_strategy(plan.strategy)):
            raise InputError(
                f"{self.journal.url()} was trained with {manifest.strategy}, not {strategy}. Give "
                "the same strategy, or start a new job from this one's model, with another --job "
                f"or --store, and --initial-model {self.journal.url()}."
            )
        model = self.journal.model(manifest)
        state = fresh_state(plan.strategy, model.packings.changing)
        if round and state.size:
            stored = self.journal.strategy_state(manifest, packing_of(state))
            state = stored.data.view(np.float64).reshape(state.shape)
        return Snapshot(manifest, model, state, self._schema_of(manifest))

    def _schema_of(self, manifest: Manifest) -> Schema:
        schema = stored_schema(manifest.schema, manifest.round)
        classes, standardize = tuple(self._settings.classes), self._settings.standardize
        remedy = "or start a new job with another --job or --store"
        if classes and classes != schema.classes:
            raise InputError(
                f"{self.journal.url()} was started with other classes. Leave out classes, {remedy}."
            )
        if standardize and not schema.mean:
            raise InputError(
                f"{self.journal.url()} was started without standardize. Leave it out, {remedy}."
            )
        return schema

    def _check_started_from(self, initial: list[Array]) -> None:
        start = self.journal.manifest(0, self._generations.get(0, 0))
        difference = Layout.of(initial).difference(start.layout, "the job's model", roles=False)
        if difference is None:
            model = PackedModel.of(Packings(start.layout), initial)
            digests = [model.changing.digest, model.frozen.digest]
            if all(stored.digest in digests for stored in start.objects):
                return
        raise InputError(
            f"{self.journal.url()} holds a job that started from another model than initial_model: "
            f"{difference or 'the weights differ'}. Start a new job with another --job or "
            "--store, or leave out initial_model to resume this one."
        )

    def _write(self, snapshot: Snapshot, stored_key: str | None) -> None:
        manifest, model, state = snapshot.manifest, snapshot.model, snapshot.strategy_state
        objects = [(manifest.changing, model.packings.changing, model.changing.data)]
        if manifest.frozen and manifest.round == 0:
            objects.append((manifest.frozen, model.packings.frozen, model.frozen.data))
        if manifest.strategy_state:
            objects.append((manifest.strategy_state, packing_of(state), bytes_of(state)))
        for stored, packing, data in objects:
            if stored.key != stored_key:
                self.journal.put(stored.key, packing, [data.data])
        try:
            self.journal.commit(manifest)
        except JobError:
            with suppress(SednaLikeError):
                for stored, _, _ in objects:
                    self.journal.delete(stored.key)
            raise

    def _prune(self, manifest: Manifest, best: int | None) -> None:
        oldest = manifest.round - self._settings.keep_last + 1 if self._settings.keep_last else 0
        try:
            self.journal.prune(
                [*(self._unswept or ()), manifest],
                keeps=lambda round: round >= oldest or round == best,
            )
            if self._unswept is not None:
                self.journal.clear_drafts()
                self._unswept = None
        except SednaLikeError as error:
            logger.warning("Pruning is put off until the next round. %s", error)

    async def _patiently(self, function: Callable[..., T], *args: Any) -> T:
        return await retry(lambda: self._attempt(function, *args), self._settings.give_up_after)

    async def _attempt(self, function: Callable[..., T], *args: Any) -> T:
        try:
            result = await self._within_limit(in_background(function, *args))
        except UnavailableError:
            self._metrics.store_failures.inc()
            self._metrics.store_failing.set(1)
            raise
        self._metrics.store_failing.set(0)
        return result

    async def _within_limit(self, call: Awaitable[T]) -> T:
        """A folder on a hung network mount has no timeout of its own."""
        seconds = max(self._settings.give_up_after, START_PATIENCE_SECONDS)
        try:
            return await asyncio.wait_for(call, seconds)
        except TimeoutError:
            raise JobError(
                f"{self.journal.url()} has not answered for {seconds:g} s. Check the store, and "
                "start the same command again to resume."
            ) from None


def _mendable(write: Callable[..., None], *args: Any) -> None:
    """The store passed its check at the start, so even a refusal is an outage to wait out."""
    try:
        write(*args)
    except InputError as error:
        raise UnavailableError(str(error)) from error
