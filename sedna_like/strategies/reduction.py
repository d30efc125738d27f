"""Combine a round's updates into the next global model, one block of weights at a time."""

import logging
from collections.abc import Callable, Iterator, Mapping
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
"""The size from which a weight counts as absurd, because its square nearly overflows float32."""


class WeightedUpdate(NamedTuple):
    """A worker's trained weights, or the mean of several workers', with its number of samples."""

    samples: int
    read: Reader
    """A function that returns any block of its weights."""


def block_length(updates: int) -> int:
    """Return how many weights are combined at a time in a round with this many updates."""
    return max(_SHORTEST_BLOCK, _ELEMENTS_PER_BLOCK // updates)


class _SummedBlock(Block):
    """A block whose only row is already the weighted mean, so `mean` need not round it again."""

    def mean(self) -> Floats:
        row: Floats = self.values[0]
        return row


def rebased(update: WeightedUpdate, base: Bytes, newest: Bytes, staleness: int) -> WeightedUpdate:
    """Adjust a stale update, trained from `base`, to the model `newest`, `staleness` rounds later.

    A trainable weight w becomes newest + (w - base) / sqrt(1 + staleness), as in Nguyen et al.,
    "Federated Learning with Buffered Asynchronous Aggregation", AISTATS 2022. Statistics stay as
    they are, since a stale change could make a variance negative. Integers never decrease.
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
    """Return a strategy's initial state: zeros, with a row per slot and a column per weight."""
    floats = sum(segment.count for segment in packing.segments if segment.role != Role.INTEGER)
    return np.zeros((strategy.slots, floats))


class Reduction:
    """The computation of the next global model from one round's updates and the model before.

    Iterating over it yields the blocks of float weights, and can be repeated.
    """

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
        self._samples = np.array([update.samples for update in self.updates], np.float64)
        self._scratch = np.empty((len(updates), self._length))

    def __iter__(self) -> Iterator[Block]:
        return (block for _, block in self._blocks(summed=False) if block)

    def apply(
        self, strategy: Strategy, emit: Callable[[memoryview], object] = lambda _: None
    ) -> Payload:
        """Return the next global model: floats combined by `strategy`, and integers by their
        maximum.

        The strategy's state is updated in place. `emit` is called with each piece of the result as
        soon as it is final, so that storing can begin early.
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
                    yield place, reduce(np.maximum, (each.read(place) for each in self.updates))
                else:
                    yield place, np.reshape(surveyed.combine(block), place.count)

    def _blocks(self, *, summed: bool) -> Iterator[tuple[Segment, Block | None]]:
        """Yield each block of the payload with its place, in order. For integers, the block is
        None.
        """
        total = np.array([sum(update.samples for update in self.updates)], np.float64)
        kind, samples = (_SummedBlock, total) if summed else (Block, self._samples.copy())
        scratch = np.empty(self._length)
        column = 0
        for segment in self.packing.segments:
            for place in segment.blocks(self._length):
                if place.role == Role.INTEGER:
                    yield place, None
                    continue
                values = self._mean(place)[None] if summed else self._values(place)
                base = scratch[: place.count]
                base[:] = place.view(self._base)
                state = self._state[:, column : column + place.count]
                column += place.count
                yield place, kind(values, samples, base, place.role == Role.TRAINABLE, state)

    def _values(self, place: Segment) -> Floats:
        """Return a block of every update, one row each, in a buffer that the next call reuses."""
        values = self._scratch[:, : place.count]
        for row, update in zip(values, self.updates, strict=True):
            row[:] = update.read(place)
        return values

    def _mean(self, place: Segment) -> Array:
        """Return a block's weighted mean, leaving out absurdly large values if others are sane."""
        values = self._values(place)
        mean = weighted_mean(values, self._samples)
        if place.role != Role.TRAINABLE or -_OUTSIZED < mean.min() <= mean.max() < _OUTSIZED:
            return mean
        is_sane = np.abs(values) < _OUTSIZED
        mended = (np.abs(mean) >= _OUTSIZED) & is_sane.any(axis=0)
        shares = is_sane[:, mended] * self._samples[:, None]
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
    """Clip new weights to the largest value of their dtype, or raise if they are not finite.

    To stop the job instead would not help, since every restart would overflow in the same way.
    """
    if not np.isfinite(combined).all():
        raise JobError(
            f"{type(strategy).__name__} gave NaN or infinity from finite updates, so the "
            "round was not stored. Check the strategy and its parameters."
        )
    largest = LARGEST_VALUE[result.dtype.name]
    return combined.clip(-largest, largest)
