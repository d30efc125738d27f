"""Site-level differential privacy: the aggregator clips each update, and adds noise to the sum."""

import logging
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from sedna_like.durable import write_file
from sedna_like.errors import DamagedError, InputError
from sedna_like.federated.cloud.combiner import Combined, Combiner, RecordFields
from sedna_like.federated.cloud.staging import Upload
from sedna_like.federated.cloud.store import RetryingStore
from sedna_like.federated.logic.rounds import ClosedRound, TaskKind
from sedna_like.federated.logic.state import WITHHELD
from sedna_like.privacy.accounting import check_delta_below
from sedna_like.privacy.site_level import ClippedSum, SiteLevelBudget
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.storage.records import Contribution, Manifest, Spent
from sedna_like.strategies import Strategy
from sedna_like.transport.loop import in_background
from sedna_like.weights.packing import PackedModel

logger = logging.getLogger(__name__)

_SECRET_BYTES = 32


class NoisedCombiner(Combiner):
    """The combiner for site-level privacy: the strategy gets one noised mean of clipped updates.

    This applies `clip_norm` itself, so `strategy` must not clip again.
    """

    def __init__(self, settings: AggregatorSettings, strategy: Strategy, clip_norm: float) -> None:
        super().__init__(settings, strategy)
        if not clip_norm:
            raise InputError(
                "site_epsilon needs a bound on each site's change, to scale its noise to. Give "
                "--strategy-param clip_norm=NORM, or in Python Clipped(strategy, clip_norm)."
            )
        self._clip_norm = clip_norm
        self._sites = settings.sample_size or settings.workers
        self._secret = _secret_of(settings)

    @property
    def site_privacy(self) -> Spent:
        return self._budget.spent

    async def resume(self, store: RetryingStore, last: Manifest | None) -> None:
        settings, self._store = self.settings, store
        self._budget = await in_background(
            SiteLevelBudget, settings.site_epsilon, settings.site_delta, settings.rounds
        )
        noise = self._budget.planned_noise
        logger.info(
            "Site-level privacy: noise multiplier %g, or %.3g for each weight in a round.",
            *(noise, noise * self._clip_norm / self._sites),
        )
        if last is None:  # A job that is under way cannot change its delta.
            check_delta_below(self._budget.spent.delta, "site_delta", settings.workers, "sites")
        for charge in await store.read(store.rounds.charges):
            self._budget.count(charge)
        if (
            last
            and last.site_privacy
            and self._budget.spent.epsilon < 0.999 * last.site_privacy.epsilon
        ):
            raise DamagedError(
                f"{store.rounds.url('privacy')} lacks a stored round's charge, so the job cannot "
                "tell what it has spent. Restore that folder from a backup."
            )

    async def combine(
        self, closed: ClosedRound, uploads: Mapping[str, Upload], models: Mapping[int, PackedModel]
    ) -> Combined:
        updates = (await super().combine(closed, uploads, models)).updates
        round, base, store = closed.number, models[closed.number - 1], self._store
        packing, data = base.packings.changing, base.changing.data
        total = await in_background(ClippedSum.of, packing, data, updates, self._clip_norm)
        tag = await in_background(total.tag, self._secret, round)
        if self._budget.has_charged_others(tag, updates):
            # The same noise without one of the sites would show that its change was zero.
            tag = await in_background(total.tag, self._secret, round, updates)
        charge = self._budget.charge_for(round, tag, updates)
        # The charge is stored first: a kill may leave a readable model without its manifest.
        if not self._budget.has_paid_for(charge):
            await store.write(store.rounds.charge, self._budget.charges, charge)
            self._budget.count(charge)
        mean = await in_background(total.noised_mean, self._secret, charge, self._sites)
        # Whether the sites have changed anything is not recorded, since no noise would hide it.
        return Combined(closed, {"": mean})

    def record_fields(self, closed: ClosedRound) -> RecordFields:
        """Record of each site only whether it took part, and how much privacy it has spent."""
        fields = super().record_fields(closed)
        is_evaluation = closed.kind == TaskKind.EVALUATE
        return RecordFields(
            participants={
                name: Contribution(
                    min(each.samples, 1), identity=each.identity, privacy=each.privacy
                )
                for name, each in closed.answers.items()
            },
            rejected=dict.fromkeys(closed.rejected, WITHHELD),
            absent=dict.fromkeys(closed.absent, WITHHELD),
            metrics=fields["metrics"] if is_evaluation else {},
            statistics=fields["statistics"] if is_evaluation else {},
        )


def _secret_of(settings: AggregatorSettings) -> bytes:
    path = Path(str(settings.privacy_key)).expanduser().resolve()
    store = Path(str(settings.store).removeprefix("file://")).expanduser().resolve()
    if path.is_relative_to(store):
        raise InputError(
            f"privacy_key is {path}, in the store, whose readers could then subtract the noise. "
            "Keep it elsewhere."
        )
    try:
        if not path.exists():
            with suppress(FileExistsError):
                new = secrets.token_hex(_SECRET_BYTES).encode()
                write_file(path, [new], overwrite=False, mode=0o600)
                logger.info("Made the privacy_key %s. Keep it secret.", path)
        secret = path.read_bytes().strip()
    except OSError as error:
        raise InputError(f"Cannot use {path} as privacy_key: {error.strerror}.") from error
    if len(secret) < _SECRET_BYTES:
        raise InputError(
            f"The privacy_key {path} has {len(secret)} bytes, and could be guessed. Give "
            f"{_SECRET_BYTES} random bytes or more, or name a new file, which is then made."
        )
    return secret
