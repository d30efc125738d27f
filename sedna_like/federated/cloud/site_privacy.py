"""Site-level privacy at the aggregator: charge each sum before anything of it is stored."""

import logging
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from sedna_like.durable import write_file
from sedna_like.errors import DamagedError, InputError
from sedna_like.federated.cloud.store import RetryingStore
from sedna_like.federated.logic.state import WITHHELD
from sedna_like.privacy.accounting import check_delta_below
from sedna_like.privacy.site_level import ClippedSum, SiteLevelBudget
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.storage.records import Contribution, EvaluationRecord, Manifest
from sedna_like.strategies.reduction import WeightedUpdate
from sedna_like.transport.loop import in_background
from sedna_like.weights.packing import PackedModel

logger = logging.getLogger(__name__)
Record = TypeVar("Record", Manifest, EvaluationRecord)

_SECRET_BYTES = 32


class SitePrivacy:
    """Turns each round's updates into one noised mean. Making one blocks for a second or two."""

    def __init__(self, settings: AggregatorSettings, clip_norm: float) -> None:
        assert settings.site_epsilon and settings.site_delta
        if not clip_norm:
            raise InputError(
                "site_epsilon needs a bound on each site's change, to scale its noise to. Give "
                "--strategy-param clip_norm=NORM, or in Python Clipped(strategy, clip_norm)."
            )
        self.budget = SiteLevelBudget(settings.site_epsilon, settings.site_delta, settings.rounds)
        self._clip_norm = clip_norm
        self._workers = settings.workers
        self._sites = settings.sample_size or settings.workers
        self._secret = _secret_of(settings)
        noise = self.budget.planned_noise
        logger.info(
            "Site-level privacy: noise multiplier %g, or %.3g for each weight in a round.",
            *(noise, noise * self._clip_norm / self._sites),
        )

    async def resume(self, store: RetryingStore, last: Manifest | None) -> None:
        if last is None:  # A job that is under way cannot change its delta.
            check_delta_below(self.budget.spent.delta, "site_delta", self._workers, "sites")
        for charge in await store.read(store.rounds.charges):
            self.budget.count(charge)
        if (
            last
            and last.site_privacy
            and self.budget.spent.epsilon < 0.999 * last.site_privacy.epsilon
        ):
            raise DamagedError(
                f"{store.rounds.url('privacy')} lacks a stored round's charge, so the job cannot "
                "tell what it has spent. Restore that folder from a backup."
            )

    async def mean_of(
        self,
        round: int,
        base: PackedModel,
        updates: Mapping[str, WeightedUpdate],
        store: RetryingStore,
    ) -> WeightedUpdate:
        packing, data = base.packings.changing, base.changing.data
        total = await in_background(ClippedSum.of, packing, data, updates, self._clip_norm)
        tag = await in_background(total.tag, self._secret, round)
        if self.budget.has_charged_others(tag, updates):
            # The same noise without one of the sites would show that its change was zero.
            tag = await in_background(total.tag, self._secret, round, updates)
        charge = self.budget.charge_for(round, tag, updates)
        # First, since a model that a kill has left without a manifest can be read all the same.
        if not self.budget.has_paid_for(charge):
            await store.write(store.rounds.charge, self.budget.charges, charge)
            self.budget.count(charge)
        return await in_background(total.noised_mean, self._secret, charge, self._sites)


def without_sites_data(record: Record) -> Record:
    """Return a record that says of each site only whether it took part, and what it has spent."""
    participants = {
        name: Contribution(min(each.samples, 1), identity=each.identity, privacy=each.privacy)
        for name, each in record.participants.items()
    }
    rejected, absent = (dict.fromkeys(each, WITHHELD) for each in (record.rejected, record.absent))
    record = replace(record, participants=participants, rejected=rejected, absent=absent)
    if isinstance(record, EvaluationRecord):
        return record
    enrolled = {
        name: replace(each, farewell=each.farewell and WITHHELD)
        for name, each in record.enrolled.items()
    }
    return replace(record, enrolled=enrolled, metrics={}, statistics={})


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
