"""Reduce a round's updates to the next global model, block by block: sum, and then step."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import xxhash

from sedna_like.errors import JobError, blamed_on
from sedna_like.strategies.strategy import Block, Floats, Strategy, needs_each_update, weighted_mean
from sedna_like.weights.codec import Reader
from sedna_like.weights.layout import LARGEST_VALUE, Array, Role
from sedna_like.weights.packing import Bytes, Packing, Payload, Segment, allocate

logger = logging.getLogger(__name__)

# With few workers a block fits the CPU's cache. With many, it is still long enough to read.
_ELEMENTS_PER_BLOCK = 2**17
_SHORTEST_BLOCK = 2**10
_EMITTED_BYTES = 2**21
_OUTSIZED = 2.0**63
"""The square of a larger weight is about to overflow float32, so no site could train on."""


class WeightedUpdate(NamedTuple):
    """One term of a round's weighted sum: a worker's update, or the sum of several."""

    samples: int
    read: Reader
    """Gives any block of its weights."""


Summand = WeightedUpdate


def weighted_sum(updates: Sequence[WeightedUpdate]) -> WeightedUpdate:
    """Add `updates` in order, as they are read: floats to a float64 mean, integers to a maximum."""
    samples = np.array([update.samples for update in updates], np.float64)
    scratch = np.empty((len(updates), block_length(len(updates))))

    def read(place: Segment) -> Array:
        if place.role == Role.INTEGER:
            return reduce(np.maximum, (update.read(place) for update in updates))
        return weighted_mean(_fill(scratch, updates, place), samples)

    return WeightedUpdate(sum(update.samples for update in updates), read)


def block_length(updates: int) -> int:
    """Return the most weights that may be read at once from a `weighted_sum` of so many."""
    return max(_SHORTEST_BLOCK, _ELEMENTS_PER_BLOCK // updates)


class _SummedBlock(Block):
    """A block whose one row is the mean already. Weighting it again would round it again."""

    def mean(self) -> Floats:
        row: Floats = self.values[0]
        return row


def rebased(update: WeightedUpdate, base: Bytes, newest: Bytes, staleness: int) -> WeightedUpdate:
    """Move an update that was trained from `base` to the model that is `staleness` rounds newer.

    A trainable weight w becomes newest + (w - base) / sqrt(1 + staleness). Statistics stay as they
    are, since a stale change could make a variance negative. Integers never fall.
    """
    if not staleness:
        return update

    def read(place: Segment) -> Array:
        values = update.read(place)
        if place.role == Role.INTEGER:
            values = np.maximum(values, place.view(newest))
        elif place.role == Role.TRAINABLE:
            values = np.subtract(values, place.view(base), dtype=np.float64)
            values /= np.sqrt(1 + staleness)
            values += place.view(newest)
        return values

    return update._replace(read=read)


def fresh_state(strategy: Strategy, packing: Packing) -> Floats:
    """Return a row for each of the strategy's slots, with a column for each float weight."""
    floats = sum(segment.count for segment in packing.segments if segment.role != Role.INTEGER)
    return np.zeros((strategy.slots, floats))


class Reduction:
    """One round's updates. Iterating gives the blocks of float weights, as often as needed."""

    def __init__(
        self, packing: Packing, base: Bytes, updates: Mapping[str, WeightedUpdate], state: Floats
    ) -> None:
        self.packing = packing
        self._base = base
        # In name order: float addition is not associative, and a resumed job must match.
        self._names = sorted(updates)
        self.updates = [updates[name] for name in self._names]
        self._outsized: set[str] = set()
        self._state = state
        self._length = block_length(len(updates))
        self._sum = weighted_sum(self.updates)

    def __iter__(self) -> Iterator[Block]:
        return (block for _, block in self._blocks(summed=False) if block)

    def apply(
        self, strategy: Strategy, emit: Callable[[memoryview], object] = lambda _: None
    ) -> Payload:
        """Combine floats by `strategy`, which advances the state. Integers take the maximum.

        `emit` is given the result piece by piece, as soon as each is final.
        """
        data, emitted, digest = allocate(self.packing.size), 0, xxhash.xxh3_128()
        has_overflowed = False
        for place, combined in self.combined(strategy):
            result = place.view(data)
            with np.errstate(over="ignore"):
                result[:] = combined
            if not np.isfinite(result).all():
                result[:], has_overflowed = _saturated(combined, result, strategy), True
            end = place.offset + place.nbytes
            if end - emitted >= _EMITTED_BYTES or end == len(data):
                digest.update(data[emitted:end].data)
                emit(data[emitted:end].data)
                emitted = end
        if has_overflowed:
            logger.warning(
                "Some weights have outgrown their type, and are held at its limit. The job has "
                "diverged: lower the learning rate, or give clip_norm."
            )
        return Payload(data, digest.hexdigest())

    def combined(self, strategy: Strategy) -> Iterator[tuple[Segment, Array]]:
        """Yield the place and the new values of each block, before floats are rounded."""
        with blamed_on(f"The strategy {type(strategy).__name__}"):
            surveyed = strategy.survey(self)
            for place, block in self._blocks(summed=not needs_each_update(strategy)):
                if block is None:
                    yield place, self._sum.read(place)
                else:
                    yield place, np.reshape(surveyed.combine(block), place.count)

    def _blocks(self, *, summed: bool) -> Iterator[tuple[Segment, Block | None]]:
        """Walk the payload in order. Integers have no `Block`."""
        rows = [self._sum] if summed else self.updates
        samples = np.array([row.samples for row in rows], np.float64)
        scratch = np.empty((len(rows) + 1, self._length))
        kind = _SummedBlock if summed else Block
        column = 0
        for segment in self.packing.segments:
            for place in segment.blocks(self._length):
                if place.role == Role.INTEGER:
                    yield place, None
                    continue
                values = self._mean(place)[None] if summed else _fill(scratch[1:], rows, place)
                base = scratch[0, : place.count]
                base[:] = place.view(self._base)
                state = self._state[:, column : column + place.count]
                column += place.count
                yield place, kind(values, samples, base, place.role == Role.TRAINABLE, state)

    def _mean(self, place: Segment) -> Array:
        """Return the weighted mean, less any outsized values where other workers gave sane ones."""
        mean = self._sum.read(place)
        if place.role != Role.TRAINABLE or -_OUTSIZED < mean.min() <= mean.max() < _OUTSIZED:
            return mean
        values = _fill(np.empty((len(self.updates), place.count)), self.updates, place)
        is_sane = np.abs(values) < _OUTSIZED
        mended = (np.abs(mean) >= _OUTSIZED) & is_sane.any(axis=0)
        shares = is_sane[:, mended] * np.array([[float(each.samples)] for each in self.updates])
        mean[mended] = (shares * values[:, mended]).sum(axis=0) / shares.sum(axis=0)
        for name, row in zip(self._names, is_sane, strict=True):
            if not row[mended].all() and name not in self._outsized:
                self._outsized.add(name)
                logger.warning(
                    "The update of '%s' has weights beyond %.0e, which the mean leaves out. Check "
                    "that site, and bound what one update can do with clip_norm.",
                    name,
                    _OUTSIZED,
                )
        return mean


def _saturated(combined: Array, result: Array, strategy: Strategy) -> Array:
    """Hold a step at the largest value of its type: every restart would overflow alike."""
    if not np.isfinite(combined).all():
        raise JobError(
            f"{type(strategy).__name__} gave NaN or infinity from finite updates, so the "
            "round was not stored. Check the strategy and its parameters."
        )
    largest = LARGEST_VALUE[result.dtype.name]
    return combined.clip(-largest, largest)


def _fill(scratch: Floats, updates: Sequence[WeightedUpdate], place: Segment) -> Floats:
    values = scratch[:, : place.count]
    for row, update in zip(values, updates, strict=True):
        row[:] = update.read(place)
    return values
