"""Site-level differential privacy: the aggregator clips each site's change and noises their sum.

After McMahan et al., "Learning Differentially Private Recurrent Language Models", 2018.
"""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from sedna_like.errors import JobError
from sedna_like.privacy.accounting import epsilon_of, noise_for, rounded_up
from sedna_like.privacy.randomness import SecretRandom, derive_key, sha256_of
from sedna_like.storage.records import SiteCharge, Spent
from sedna_like.strategies.strategy import Floats, WeightedUpdate, block_length
from sedna_like.weights.layout import Array, Role
from sedna_like.weights.packing import Bytes, Packing, Segment

logger = logging.getLogger(__name__)

_LEARNT_STATISTIC = re.compile(r"(running|moving)_(mean|var)|\.weights\.\d+$")
"""Matches the names of a normalisation layer's statistics. It also matches those of a Keras layer's
weights inside a `tf.Module`, which are only numbered, and so may be such statistics."""
_LARGEST_NOISE_FACTOR = 10
"""The limit on a round's site-level privacy noise, as a multiple of the noise planned at the job's
start. If the remaining privacy budget would need more noise, the job stops with an error."""


class SiteCharges:
    """Adds up the site-level privacy cost of a job's rounds, separately for each site.

    The job's epsilon is the largest of any site. A site's "exposure" is the sum of 1 / z^2 over the
    rounds that it took part in, where z is the round's noise multiplier. Together those rounds cost
    as much as one Gaussian release whose 1 / z^2 is that sum, even if each z depends on earlier
    rounds (Smith and Thakurta, "Fully Adaptive Composition for Gaussian Differential Privacy",
    2022).
    """

    def __init__(self, delta: float) -> None:
        self._delta = delta
        self.charges = 0
        self._exposure: dict[str, float] = defaultdict(float)
        self._noise_of: dict[str, float] = {}
        self._sites_of: dict[str, str] = {}

    @property
    def spent(self) -> Spent:
        most = max(self._exposure.values(), default=0)
        return Spent(most and epsilon_of(most**-0.5, 1, 1, self._delta), self._delta)

    def count(self, charge: SiteCharge) -> None:
        self.charges += 1
        self._noise_of[charge.tag] = charge.noise_multiplier
        self._sites_of[charge.tag] = sha256_of(charge.sites)
        for site in charge.sites:
            self._exposure[site] += charge.noise_multiplier**-2

    def has_paid_for(self, charge: SiteCharge) -> bool:
        return charge.tag in self._noise_of

    def has_charged_others(self, tag: str, sites: Iterable[str]) -> bool:
        return tag in self._sites_of and self._sites_of[tag] != sha256_of(sorted(sites))


class SiteLevelBudget(SiteCharges):
    """Chooses each round's noise, so that a job's site-level privacy cost is at most `epsilon`."""

    def __init__(self, epsilon: float, delta: float, rounds: int) -> None:
        super().__init__(delta)
        self._epsilon = epsilon
        self._rounds = rounds
        self.planned_noise = noise_for(epsilon, 1, rounds, delta)

    def charge_for(self, round: int, tag: str, sites: Iterable[str]) -> SiteCharge:
        """Choose a round's noise multiplier for site-level privacy, and return its cost record.

        The record names the round's `sites` and the multiplier. The multiplier is the one planned
        at the job's start, unless the remaining privacy budget requires more noise. That happens
        after an earlier round was redone with different updates, and so used up budget twice.
        """
        names, planned = tuple(sorted(sites)), self.planned_noise
        if tag not in self._noise_of:
            left = self._rounds / planned**2 - max(self._exposure.get(name, 0) for name in names)
            share = left / (self._rounds - round + 1)
            if share * (_LARGEST_NOISE_FACTOR * planned) ** 2 < 1:
                raise JobError(
                    f"The privacy budget does not cover round {round}: the job has spent epsilon "
                    f"{rounded_up(self.spent.epsilon)} of its site_epsilon, {self._epsilon:g}. "
                    f"End it with --rounds {round - 1}."
                )
            # Rounding alone must not change the noise.
            planned = planned if math.isclose(planned, share**-0.5) else max(planned, share**-0.5)
        noise = self._noise_of.get(tag, planned)
        return SiteCharge(round=round, tag=tag, sites=names, noise_multiplier=noise)


@dataclass(frozen=True)
class ClippedSum:
    """The sum of the sites' weight changes in a round, each clipped to `clip_norm`.

    The norm is the Euclidean norm over all of a change's float tensors, apart from the buffers
    that the job keeps constant.
    """

    packing: Packing
    base: Bytes
    clip_norm: float
    totals: dict[Segment, Floats]

    @classmethod
    def of(
        cls, packing: Packing, base: Bytes, updates: Mapping[str, WeightedUpdate], clip_norm: float
    ) -> "ClippedSum":
        floats = [segment for segment in packing.segments if segment.role != Role.INTEGER]
        totals = {segment: np.zeros(segment.count) for segment in floats}
        constants, changed = _constant_buffers(packing), set()
        # In name order: float addition is not associative, and a resumed job must match.
        for name in sorted(updates):
            with np.errstate(over="ignore", invalid="ignore"):
                changes = {segment: _change_of(updates[name], segment, base) for segment in floats}
                for position, place in constants.items():
                    # The change of an infinite value that has stayed the same is NaN.
                    if (abs(_part_of(changes, place)) > 0).any():
                        changed.add(packing.layout.label(position))
                    _part_of(changes, place)[:] = 0
                norm = math.sqrt(sum(np.square(change).sum() for change in changes.values()))
            if math.isfinite(norm):
                for segment, change in changes.items():
                    totals[segment] += change * (clip_norm / max(norm, clip_norm))
        if changed:
            logger.warning(
                "A site has changed %s, but under site-level privacy such a buffer keeps its first "
                "value. To learn it, make it trainable, or name it in local_layers.",
                min(changed),
            )
        return cls(packing, base, clip_norm, totals)

    def tag(self, secret: bytes, round: int, sites: Iterable[str] = ()) -> str:
        """Return a keyed hash that identifies this sum of updates, its round and its base model.

        A redone round with the same hash reuses its noise, and costs no further privacy budget.
        """
        parts = round, *sorted(sites), self.clip_norm, self.base, *self.totals.values()
        return derive_key(secret, f"site-tag/{sha256_of(parts)}").hex()

    def noised_mean(self, secret: bytes, charge: SiteCharge, sites: int) -> WeightedUpdate:
        """Return the new global weights, with Gaussian noise added for site-level privacy.

        They are the previous weights + (sum of the sites' clipped changes + noise) / `sites`, where
        `sites` is the number of sites to average over.
        """
        random = SecretRandom(
            derive_key(secret, f"site-noise/{charge.tag}/{charge.noise_multiplier}")
        )
        deviation = charge.noise_multiplier * self.clip_norm
        means = {
            segment: segment.view(self.base)
            + (total + deviation * random.normal(len(total))) / sites
            for segment, total in self.totals.items()
        }
        for place in _constant_buffers(self.packing).values():
            _part_of(means, place)[:] = place.view(self.base)

        def read(place: Segment) -> Array:
            # Integers can take no noise, so they stay as they are.
            return place.view(self.base) if place.role == Role.INTEGER else _part_of(means, place)

        for place in self.packing.places.values():
            # Noise must not make a variance negative.
            if place.role == Role.STATISTIC and ((before := place.view(self.base)) > 0).all():
                np.maximum(read(place), before / 2, out=read(place))
        return WeightedUpdate(1, read)


def _constant_buffers(packing: Packing) -> dict[int, Segment]:
    """Return the places of the buffers that keep their first values, by tensor index.

    They are all named tensors with the role "statistic", except a normalisation layer's running
    statistics. Most are constants, such as attention masks or an adapted scaling, which noise would
    ruin. The choice goes by name, since choosing by whether the sites have changed a buffer would
    reveal that fact without noise.
    """
    return {
        position: place
        for position, place in packing.places.items()
        if place.role == Role.STATISTIC
        and (name := packing.layout.tensors[position].name)
        and not _LEARNT_STATISTIC.search(name)
    }


def _part_of(arrays: Mapping[Segment, Floats], place: Segment) -> Floats:
    """Return a view of the values at `place`, given an array for each segment of the weights."""
    for segment, array in arrays.items():
        if 0 <= (start := place.offset - segment.offset) < segment.nbytes:
            return array[start // segment.dtype.itemsize :][: place.count]
    return np.empty(0)  # An empty tensor may lie after the last segment.


def _change_of(update: WeightedUpdate, segment: Segment, base: Bytes) -> Floats:
    blocks = [update.read(place).astype(np.float64) for place in segment.blocks(block_length(1))]
    change: Floats = np.concatenate([np.empty(0), *blocks]) - segment.view(base)
    return change
