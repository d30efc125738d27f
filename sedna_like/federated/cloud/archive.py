"""The aggregator's side of the store: resume from it, and commit to it through outages."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

from sedna_like.errors import DamagedError, InputError, UnavailableError
from sedna_like.federated.cloud.metrics import AggregatorMetrics
from sedna_like.retry import retry
from sedna_like.settings import AggregatorSettings
from sedna_like.storage.journal import Journal
from sedna_like.storage.locations import open_store
from sedna_like.storage.records import EvaluationRecord, Manifest
from sedna_like.transport.loop import in_background
from sedna_like.weights.layout import Array, Layout
from sedna_like.weights.packing import PackedModel, Packings

logger = logging.getLogger(__name__)
T = TypeVar("T")

# At the start, a store that does not answer is more likely a typing mistake than an outage.
START_PATIENCE_SECONDS = 10.0


class Archive:
    def __init__(self, settings: AggregatorSettings, metrics: AggregatorMetrics) -> None:
        self.journal = Journal(open_store(settings.store), settings.job)
        self._give_up_after = settings.give_up_after
        self._metrics = metrics
        self._generations: dict[int, int] = {}

    async def open(self) -> None:
        patience = min(START_PATIENCE_SECONDS, self._give_up_after)
        await retry(lambda: in_background(self.journal.check_writable), patience)
        self._generations = await self._patiently(self.journal.generations)

    async def last_good_round(self) -> tuple[Manifest, PackedModel] | None:
        for round, generation in reversed(self._generations.items()):
            try:
                manifest = await self._patiently(self.journal.manifest, round, generation)
                return manifest, await self._patiently(self.journal.model, manifest)
            except DamagedError as error:
                logger.warning("%s Looking for an earlier round to resume from.", error)
        if self._generations:
            raise DamagedError(
                f"No round in {self.journal.url()} is intact. Restore it from a backup, or start "
                "a new job with another --job name."
            )
        return None

    async def check_started_from(self, initial: list[Array]) -> None:
        """Refuse to resume a job that began with another model than `initial`."""
        start = await self._patiently(self.journal.manifest, 0, self._generations.get(0, 0))
        difference = Layout.of(initial).difference(start.layout, "the job's model", roles=False)
        if difference is None:
            model = PackedModel.of(Packings(start.layout), initial)
            digests = [model.changing.digest, model.frozen.digest]
            if all(stored.digest in digests for stored in start.objects):
                return
        raise InputError(
            f"{self.journal.url()} holds a job that started from another model than initial_model: "
            f"{difference or 'the weights differ'}. Start a new job with another --job name."
        )

    async def evaluation(self, manifest: Manifest) -> tuple[bool, EvaluationRecord | None]:
        """Return whether the round has an evaluation record, and the record if it is intact."""
        try:
            record = await self._patiently(self.journal.evaluation, manifest)
        except DamagedError as error:
            logger.warning("%s", error)
            return True, None
        return record is not None, record

    def generation_for(self, round: int) -> int:
        # From the listing at the start, so that two aggregators race for the same key.
        return self._generations.get(round, -1) + 1

    async def commit(self, manifest: Manifest, model: PackedModel) -> None:
        with self._metrics.checkpoint_seconds.time():
            put, packings = self.journal.put, model.packings
            await self._patiently(put, manifest.changing, packings.changing, model.changing)
            if manifest.frozen and manifest.round == 0:
                await self._patiently(put, manifest.frozen, packings.frozen, model.frozen)
            await self._patiently(self.journal.commit, manifest)

    async def record(self, manifest: Manifest, evaluation: EvaluationRecord) -> None:
        await self._patiently(self.journal.record, manifest, evaluation)

    async def _patiently(self, function: Callable[..., T], *args: Any) -> T:
        async def attempt() -> T:
            with self._metrics.store_failures.count_exceptions(UnavailableError):
                return await in_background(function, *args)

        return await retry(attempt, self._give_up_after)
