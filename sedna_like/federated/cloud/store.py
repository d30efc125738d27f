"""The aggregator's use of the job's store: committing rounds, pruning them, and resuming."""

import asyncio
import logging
import queue
from collections.abc import Awaitable, Callable, Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from sedna_like.data import Schema
from sedna_like.data.schema.encoding import differing_parts, stored_schema
from sedna_like.durable import is_full
from sedna_like.errors import DamagedError, InputError, JobError, SednaLikeError, UnavailableError
from sedna_like.federated.cloud.analysis import check_same_analysis
from sedna_like.federated.cloud.progress import AggregatorMetrics
from sedna_like.federated.cloud.user_code import UserCode
from sedna_like.retry import retry
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.storage.records import EvaluationRecord, Manifest, StoredObject
from sedna_like.storage.round_store import RoundStore, new_key
from sedna_like.storage.store import open_store
from sedna_like.strategies.strategy import Floats, fresh_state
from sedna_like.transport.loop import in_background
from sedna_like.weights.layout import Layout, difference
from sedna_like.weights.packing import Bytes, ModelPacking, PackedModel, Packing, Payload

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServerState:
    """The aggregator's state after a round: the global model, manifest and strategy state."""

    manifest: Manifest
    schema: Schema
    model: PackedModel
    slots: Floats
    """The strategy's state, such as FedAdam's moments. It is all zeros in round 0."""
    change: Payload | None = None
    """The compressed difference from the previous model, for workers to download. Not stored."""

    def new_objects(self) -> Iterator[tuple[StoredObject, Packing, Bytes]]:
        """Yield the weights and strategy state that must be written before a round's manifest."""
        manifest, model = self.manifest, self.model
        yield manifest.changing, model.packings.changing, model.changing.data
        # Frozen tensors are stored once, in round 0. Later manifests refer to that object.
        if manifest.frozen and manifest.round == 0:
            yield manifest.frozen, model.packings.frozen, model.frozen.data
        if manifest.strategy_state:
            yield manifest.strategy_state, Packing(Layout.of([self.slots])), bytes_of(self.slots)


def bytes_of(tensor: Floats) -> Bytes:
    return tensor.reshape(-1).view(np.uint8)


T = TypeVar("T")

# At the start, a store that does not answer is more likely a typing mistake than an outage.
START_PATIENCE_SECONDS = 10.0


class RetryingStore:
    """Reads and writes a job's stored rounds on a background thread, and retries during outages.

    It gives up on a call after `give_up_after` seconds.
    """

    def __init__(self, settings: AggregatorSettings, metrics: AggregatorMetrics) -> None:
        self.rounds = RoundStore(open_store(settings.store), settings.job)
        self._give_up_after = settings.give_up_after
        self._metrics = metrics

    async def check_writable(self) -> None:
        patience = min(START_PATIENCE_SECONDS, self._give_up_after)
        await retry(lambda: self._attempt(self._check_unless_full), patience)

    async def read(self, function: Callable[..., T], *args: Any) -> T:
        return await retry(lambda: self._attempt(function, *args), self._give_up_after)

    async def write(self, function: Callable[..., None], *args: Any) -> None:
        """Call a function that writes to the store, retrying on outages and on denied access.

        Denied access is treated as temporary, since the store was writable at the start.
        """
        await self.read(_as_retryable, function, *args)

    async def with_timeout(self, call: Awaitable[T]) -> T:
        """Await a call to the store with a time limit, since a hung network mount has none."""
        seconds = max(self._give_up_after, START_PATIENCE_SECONDS)
        try:
            async with asyncio.timeout(seconds):
                return await call
        except TimeoutError:
            raise JobError(
                f"{self.rounds.url()} has not answered for {seconds:g} s. Check the store, and "
                "start the same command again to resume."
            ) from None

    def _check_unless_full(self) -> None:
        """Raise an error if the job's store is not writable, but only log a warning if it is full.

        A full store is not fatal, because later writes wait for space to be freed.
        """
        try:
            self.rounds.check_writable()
        except UnavailableError as error:
            if not is_full(error):
                raise
            logger.warning("%s Make room, or give --keep-last.", error)

    async def _attempt(self, function: Callable[..., T], *args: Any) -> T:
        try:
            result = await self.with_timeout(in_background(function, *args))
        except UnavailableError:
            self._metrics.store_failures.inc()
            self._metrics.store_failing.set(1)
            raise
        self._metrics.store_failing.set(0)
        return result


def _as_retryable(write: Callable[..., None], *args: Any) -> None:
    try:
        write(*args)
    except InputError as error:
        raise UnavailableError(str(error)) from error


_SMALLEST_STREAMED_BYTES = 8 * 2**20


class ModelStream:
    """Writes a large model to the store piece by piece, while the rest is still being computed.

    Readers ignore the object until a manifest names it.
    """

    def __init__(self, store: RoundStore, round: int, generation: int, packing: Packing) -> None:
        self.generation = generation
        self.key = new_key(round, generation)
        self._store = store
        self._packing = packing
        self._loop = asyncio.get_running_loop()
        self._parts: queue.SimpleQueue[memoryview | None] = queue.SimpleQueue()
        self._writing: asyncio.Task[None] | None = None
        self._is_wanted = packing.size >= _SMALLEST_STREAMED_BYTES

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._parts.put(None)
        if failure and self._writing:
            self._writing.cancel()

    def append(self, part: memoryview) -> None:
        """Queue the next bytes of the model for writing to the store. Any thread may call this."""
        self._parts.put(part)
        if self._is_wanted:
            self._is_wanted = False
            self._loop.call_soon_threadsafe(self._start)

    async def is_stored(self) -> bool:
        """Wait for the model's background write to the store, and return whether it succeeded.

        Return false if no write was started, as for a model that is too small to be streamed.
        """
        if self._writing is None:
            return False
        try:
            await self._writing
        except SednaLikeError:
            return False
        return True

    def _start(self) -> None:
        parts = iter(self._parts.get, None)
        self._writing = asyncio.create_task(
            in_background(self._store.put, self.key, self._packing, parts)
        )


class RoundWriter:
    """Writes each round's model, manifest and evaluation to the store, retrying through outages.

    Args:
        generations: For each round in the store at start-up, its latest generation: the number of
            times that it has been redone. This is never refreshed, so that two aggregators on one
            job try to write the same manifest, and one of them fails.
        resumed: The manifest of the round that the job resumes from, or None for a new job. Unused
            files that a crash left behind for that round are deleted.
    """

    def __init__(
        self,
        store: RetryingStore,
        keep_last: int | None,
        generations: Mapping[int, int],
        resumed: Manifest | None,
    ) -> None:
        self._store = store
        self._rounds = store.rounds
        self._keep_last = keep_last
        self._generations = generations
        self._unswept: list[Manifest] | None = [resumed] if resumed else []
        """The rounds for which a crash may have left unused files, or None once cleaned up."""
        self._pruning: asyncio.Task[None] | None = None

    def stream(self, round: int, packing: Packing) -> ModelStream:
        return ModelStream(self._rounds, round, self._generations.get(round, -1) + 1, packing)

    async def commit(self, state: ServerState, stream: ModelStream) -> None:
        is_stored = await self._store.with_timeout(stream.is_stored())
        await self._store.write(self._write, state, {stream.key} if is_stored else set())

    async def record(self, manifest: Manifest, evaluation: EvaluationRecord) -> None:
        await self._store.write(self._rounds.record, manifest, evaluation)

    async def start_pruning(self, manifest: Manifest, kept: Container[object]) -> None:
        """Start deleting, in the background, old models and objects that a crash left unused."""
        await self.pruned()
        if self._unswept is not None or self._keep_last:
            self._pruning = asyncio.create_task(in_background(self._prune, manifest, kept))

    async def pruned(self) -> None:
        if self._pruning:
            await self._pruning

    def _write(self, state: ServerState, written: set[str]) -> None:
        """Write a round's weights and strategy state to the store, and then its manifest.

        `written` collects the keys of the objects that have been stored. A retry skips them,
        because a manifest that names them may exist even though its write seemed to fail.
        """
        objects = list(state.new_objects())
        for stored, packing, data in objects:
            if stored.key not in written:
                self._rounds.put(stored.key, packing, [data.data])
                written.add(stored.key)
        try:
            self._rounds.commit(state.manifest)
        except JobError:
            with suppress(SednaLikeError):
                for stored, _, _ in objects:
                    self._rounds.delete(stored.key)
            raise

    def _prune(self, manifest: Manifest, kept: Container[object]) -> None:
        oldest = manifest.round - self._keep_last + 1 if self._keep_last else 0
        try:
            self._rounds.prune(
                [*(self._unswept or ()), manifest],
                keeps=lambda round: round >= oldest or round in kept,
            )
            if self._unswept is not None:
                self._rounds.clear_drafts()
                self._unswept = None
        except SednaLikeError as error:
            logger.warning("Pruning is put off until the next round. %s", error)


def read_last_state(
    store: RoundStore, generations: Mapping[int, int], settings: AggregatorSettings, code: UserCode
) -> ServerState | None:
    """Load the newest stored round that is not damaged, or return None for a new job."""
    if not generations:
        return None
    if code.initial_model:
        with suppress(DamagedError):
            start = store.manifest(0, generations.get(0, 0))
            _check_started_from(start, code, store.url())
    for round in sorted(generations, reverse=True):
        try:
            return _read_state(store, store.manifest(round, generations[round]), settings, code)
        except DamagedError as error:
            logger.warning("%s Looking for an earlier round to resume from.", error)
    raise DamagedError(
        f"No round in {store.url()} is intact. Restore it from a backup, or start "
        "a new job with another --job or --store."
    )


def read_evaluation(store: RoundStore, manifest: Manifest) -> tuple[bool, EvaluationRecord | None]:
    """Read a round's stored evaluation results, and return (whether they exist, the results).

    The results are None if they are missing or damaged.
    """
    try:
        record = store.evaluation(manifest)
    except DamagedError as error:
        logger.warning("%s", error)
        return True, None
    return record is not None, record


def check_declared(declared: Schema, stored: Schema, url: str) -> None:
    if parts := differing_parts(declared, stored):
        raise InputError(
            f"{url} was started with other {parts} than schema has. Leave out schema, or start a "
            "new job with another --job or --store."
        )


def _read_state(
    store: RoundStore, manifest: Manifest, settings: AggregatorSettings, code: UserCode
) -> ServerState:
    check_same_analysis(manifest, settings, store.url())
    if difference := _strategy_difference(manifest, code):
        raise InputError(
            f"{store.url()} was trained with {difference}. Give "
            "the same strategy, or start a new job from this one's model, with another --job "
            f"or --store, and --initial-model {store.url()}."
        )
    if manifest.round and not settings.rounds:
        raise InputError(
            f"{store.url()} has trained up to round {manifest.round}, so it cannot be a job with 0 "
            "rounds. To validate a model, start a new job with another --job or --store."
        )
    if manifest.settings.get("secure_aggregation") and not settings.secure_aggregation:
        raise InputError(
            f"{store.url()} was run with secure_aggregation, on which its sites rely. Give it "
            "again, or start a new job with another --job or --store."
        )
    budget = manifest.settings.get("site_epsilon"), manifest.settings.get("site_delta")
    if budget != (settings.site_epsilon, settings.site_delta):
        stored = "with site_epsilon {:g} and site_delta {:g}".format(*budget) if all(budget) else ""
        raise InputError(
            f"{store.url()} was started {stored or 'without site_epsilon'}, and a budget is for a "
            "whole job. Keep to that, or start a new job with another --job or --store."
        )
    model = store.model(manifest)
    slots = fresh_state(code.strategy, model.packings.changing)
    if manifest.round and slots.size:
        stored_slots = store.payload(manifest.strategy_state, Packing(Layout.of([slots])))
        slots = stored_slots.data.view(np.float64).reshape(slots.shape)
    return ServerState(manifest, _schema_of(manifest, settings, store.url()), model, slots)


def _strategy_difference(manifest: Manifest, code: UserCode) -> str | None:
    if manifest.strategy != code.strategy_name:
        return f"{manifest.strategy}, not {code.strategy_name}"
    stored, given = manifest.strategy_settings, code.strategy_settings
    # A setting that only one side has was added or dropped by another release.
    changed = [name for name in given if stored.get(name, given[name]) != given[name]]
    return f"{manifest.strategy}, but with another {' and '.join(changed)}" if changed else None


def _schema_of(manifest: Manifest, settings: AggregatorSettings, url: str) -> Schema:
    schema = stored_schema(manifest.schema, manifest.round)
    remedy = "or start a new job with another --job or --store"
    if settings.classes and tuple(settings.classes) != schema.classes:
        raise InputError(f"{url} was started with other classes. Leave out classes, {remedy}.")
    if settings.standardize and not schema.mean:
        raise InputError(f"{url} was started without standardize. Leave it out, {remedy}.")
    return schema


def _check_started_from(start: Manifest, code: UserCode, url: str) -> None:
    """Raise unless a stored job's round 0 has the same weights as `initial_model`."""
    assert code.initial_model is not None
    initial = code.initial_weights(start.layout)
    problem = difference(initial, start.layout.stored.tensors, "the job's model")
    problem = problem or code.initial_model.frozen_difference(start.layout)
    if problem is None:
        model = PackedModel.of(ModelPacking(start.layout), initial)
        digests = [model.changing.digest, model.frozen.digest]
        if all(stored.digest in digests for stored in start.objects):
            return
    raise InputError(
        f"{url} holds a job that started from another model than initial_model: "
        f"{problem or 'the weights differ'}. Start a new job with another --job or "
        "--store, or leave out initial_model to resume this one."
    )
