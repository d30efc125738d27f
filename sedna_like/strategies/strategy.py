"""The interface of a strategy, the plain weighted mean, and `Reduction`, which applies a strategy.

FedAvg: McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data",
AISTATS 2017. FedProx: Li et al., "Federated Optimization in Heterogeneous Networks", MLSys 2020.
"""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from numbers import Real
from typing import NamedTuple, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from sedna_like.errors import InputError, JobError, blamed_on
from sedna_like.weights.codec import Reader
from sedna_like.weights.layout import LARGEST_VALUE, Array, Role
from sedna_like.weights.packing import Bytes, Packing, Payload, Segment, allocate

logger = logging.getLogger(__name__)

# With few workers a block fits the CPU's cache. With many, it is still long enough to read.
_ELEMENTS_PER_BLOCK = 2**17
_SHORTEST_BLOCK = 2**10
_EMITTED_BYTES = 2**21
_OUTSIZED = 2.0**63
"""The absolute value at or above which a model weight in a worker's update is treated as corrupt,
and left out of the average over workers. The square of this value nearly overflows float32."""

Floats = NDArray[np.float64]
_Combine = TypeVar("_Combine", bound=Callable[..., Floats])


@dataclass(frozen=True, eq=False)
class Block:
    """One short slice of the model's float weights, as every worker of a round has trained it.

    A strategy is given the model one block at a time. The arrays are reused for the next block, so
    copy whatever you keep.
    """

    values: Floats
    """Every worker's trained weights for one slice of the model, as a matrix with one row per
    worker, sorted by the workers' names."""
    samples: Floats
    """The number of samples that each worker trained on, by which its update is weighted in an
    average. Always above 0."""
    base: Floats
    """The global model's weights at the start of the round, for the slice of the model that is
    being aggregated."""
    trainable: bool
    """Whether a slice of the model holds trainable weights. It is False for statistics such as
    BatchNorm's moving mean, which may be averaged but must never be stepped by an optimiser."""
    state: Floats
    """What an aggregation strategy keeps between rounds for one slice of the model, such as
    momentum. It is a matrix with `Strategy.slots` rows and a column for each weight, and starts as
    zeros. Change it in place."""

    def mean(self) -> Floats:
        """Average one slice of the model over all workers, weighted by their sample counts."""
        return weighted_mean(self.values, self.samples)


class Strategy(ABC):
    """The base class of the rules that combine a round's updates into the next global model.

    Derive from it, and define `combine`. It works on one block of weights at a time, so its memory
    does not grow with the number of workers. Keep what must last between rounds in `Block.state`,
    which is stored with each round, and not in the strategy's attributes.
    """

    @abstractmethod
    def combine(self, block: Block) -> Floats:
        """Combine all workers' weights for one slice of the model into that slice's new weights."""

    @property
    def slots(self) -> int:
        """How many numbers the strategy remembers for each weight, such as 2 for Adam's moments."""
        return 0

    @property
    def _min_updates(self) -> int:
        """The smallest number of worker updates that this strategy needs in a round."""
        return 1

    def survey(self, blocks: Iterable[Block]) -> "Strategy":
        """Inspect all of a round's updates before aggregation, and return the strategy to apply.

        Override this for a rule that needs whole updates, as clipping needs their norms.
        """
        return self

    def hyperparameters(self) -> dict[str, object]:
        """Return the hyperparameters that this strategy sends to each worker's `train` method.

        A worker is refused if its `train` lacks a parameter of the same name for any of them.
        """
        return {}


def takes_only_the_mean(combine: _Combine) -> _Combine:
    """Mark a strategy's `combine` method as needing only the weighted mean of the updates.

    Such a method is given a block with that mean as its only row, and so also works with secure
    aggregation and relays. A subclass that overrides the method loses the mark.
    """
    vars(combine)["takes_only_the_mean"] = True
    return combine


def needs_each_update(strategy: Strategy) -> bool:
    """Return whether a strategy must see every worker's own update, and not only their mean."""
    surveys = getattr(strategy.survey, "__func__", None) is not Strategy.survey
    return surveys or not getattr(strategy.combine, "takes_only_the_mean", False)


@dataclass(frozen=True)
class FedAvg(Strategy):
    """The mean of the workers' weights, each weighted by its samples: sum(n * w) / sum(n)."""

    @takes_only_the_mean
    def combine(self, block: Block) -> Floats:
        return block.mean()


@dataclass(frozen=True, kw_only=True)
class FedProx(FedAvg):
    """FedAvg, with each worker adding (mu / 2) * |w - w_global|^2 to its loss."""

    mu: float = 0.01
    """The weight of FedProx's proximal term, which keeps a worker near the global model. The
    worker's `train` gets it as `proximal_mu`."""

    def __post_init__(self) -> None:
        check_parameter(self, "mu")

    def hyperparameters(self) -> dict[str, object]:
        return {"proximal_mu": float(self.mu)}


def weighted_mean(rows: Floats, samples: Floats) -> Floats:
    """Return the mean of `rows` weighted by `samples`, with the same rounding on every machine."""
    # Scaling by a power of two rounds nothing, and keeps n * w from overflowing.
    total, exponent = math.frexp(samples.sum())
    # einsum adds the rows in order. BLAS would not, and a resumed job must match bit for bit.
    mean: Floats = np.einsum("i,ij->j", np.ldexp(samples, -exponent), rows)
    mean /= total
    return mean


def check_parameter(
    strategy: object, name: str, *, below: float = math.inf, zero: bool = True
) -> None:
    """Raise `InputError` unless the strategy's attribute `name` is a number in [0, `below`).

    With `zero=False`, 0 is refused too.
    """
    value = getattr(strategy, name)
    if not isinstance(value, Real) or not 0 <= float(value) < below or not (zero or value):
        bounds = "from 0" if zero else "above 0"
        bounds += f" and below {below:g}" if below < math.inf else ""
        raise InputError(
            f"{type(strategy).__name__}'s {name} is {value!r}. Give a number {bounds}."
        )


class WeightedUpdate(NamedTuple):
    """A worker's trained weights, or the mean of several workers', with its number of samples."""

    samples: int
    read: Reader
    """A function that takes the location of a slice of the model (a `Segment`), and returns a
    worker's trained weights for that slice."""


def block_length(updates: int) -> int:
    """Return how many model weights the aggregator combines at a time, to bound its memory use.

    `updates` is the number of workers' updates in the round. More updates give shorter slices.
    """
    return max(_SHORTEST_BLOCK, _ELEMENTS_PER_BLOCK // updates)


class _SummedBlock(Block):
    """A slice of the model (a `Block`) that holds only the weighted mean of the workers' weights.

    An ordinary `Block` has one row of weights for each worker. Here the mean is the only row, and
    `mean` returns it unchanged, which avoids a second rounding error.
    """

    def mean(self) -> Floats:
        row: Floats = self.values[0]
        return row


def rebased(update: WeightedUpdate, base: Bytes, newest: Bytes, staleness: int) -> WeightedUpdate:
    """Convert an update that was trained from an old global model to one for the newest model.

    `base` is the old model, which is `staleness` rounds older than `newest`. A trainable weight w
    becomes newest + (w - base) / sqrt(1 + staleness), as in Nguyen et al., "Federated Learning with
    Buffered Asynchronous Aggregation", AISTATS 2022. Statistics such as BatchNorm's stay as they
    are, since a stale change could make a variance negative. Integer tensors, such as batch
    counters, take the larger of their own value and the newest model's.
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
    """Return the all-zero state with which an aggregation strategy starts, such as its momentum.

    It has `strategy.slots` rows, and a column for each float weight in `packing`.
    """
    floats = sum(segment.count for segment in packing.segments if segment.role != Role.INTEGER)
    return np.zeros((strategy.slots, floats))


class Reduction:
    """One round's aggregation, which computes the next global model from the workers' updates.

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

    def __iter__(self) -> Iterator[Block]:
        return (block for _, block in self._blocks(summed=False) if block)

    def apply(
        self,
        strategy: Strategy,
        emit: Callable[[memoryview], object] = lambda _: None,
        rounded: Callable[[Segment, Array], Array] = lambda _, values: values,
    ) -> Payload:
        """Aggregate a round's updates, and return the next global model as packed bytes.

        Float tensors are combined by `strategy`, whose state is updated in place. Integer tensors
        take the maximum over the workers. `emit` is called with each piece of the result as soon as
        that piece is final, so that storing can begin early. `rounded` may round each slice of
        weights in its own way, before it is cast to the model's dtype.
        """
        data, emitted, digest = allocate(self.packing.size), 0, xxhash.xxh3_128()
        has_overflowed = False
        for place, combined in self.combined(strategy):
            result = place.view(data)
            with np.errstate(over="ignore"):
                result[:] = rounded(place, combined)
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
        """Aggregate the workers' updates with `strategy`, one slice of the model at a time.

        Yield each slice's location and its new global weights, not yet rounded to the model's
        dtype.
        """
        with blamed_on(f"The strategy {type(strategy).__name__}"):
            surveyed = strategy.survey(self)
            for place, block in self._blocks(summed=not needs_each_update(strategy)):
                if block is None:
                    yield place, reduce(np.maximum, (each.read(place) for each in self.updates))
                else:
                    yield place, np.reshape(surveyed.combine(block), place.count)

    def _blocks(self, *, summed: bool) -> Iterator[tuple[Segment, Block | None]]:
        """Yield each slice of the model as a pair: its location, and all workers' weights for it.

        The second item is a `Block`, or None for a slice of integer tensors. With `summed`, the
        `Block` holds only the workers' weighted mean, in place of one row for each worker.
        """
        total = np.array([sum(update.samples for update in self.updates)], np.float64)
        kind, samples = (_SummedBlock, total) if summed else (Block, self._samples.copy())
        scratch = np.empty((len(self.updates) + 1, self._length))
        column = 0
        for segment in self.packing.segments:
            for place in segment.blocks(self._length):
                if place.role == Role.INTEGER:
                    yield place, None
                    continue
                base, values = scratch[0, : place.count], scratch[1:, : place.count]
                for row, update in zip(values, self.updates, strict=True):
                    row[:] = update.read(place)
                if summed:
                    values = self._mean(place, values)[None]
                base[:] = place.view(self._base)
                state = self._state[:, column : column + place.count]
                column += place.count
                yield place, kind(values, samples, base, place.role == Role.TRAINABLE, state)

    def _mean(self, place: Segment, values: Floats) -> Array:
        """Average a slice of the model over the workers, by sample count, ignoring corrupt values.

        `values` has one row for each worker. If the mean of a trainable weight reaches 2^63 in
        magnitude, it is computed again from only the workers whose value is below that, if any is.
        """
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
    """Clip the aggregated weights to the range that the model's dtype can represent.

    Raise `JobError` if any is NaN or infinite. Weights that are merely too large are clipped, and
    do not stop the job, because a restarted job would overflow in the same way.
    """
    if not np.isfinite(combined).all():
        raise JobError(
            f"{type(strategy).__name__} gave NaN or infinity from finite updates, so the "
            "round was not stored. Check the strategy and its parameters."
        )
    largest = LARGEST_VALUE[result.dtype.name]
    return combined.clip(-largest, largest)
