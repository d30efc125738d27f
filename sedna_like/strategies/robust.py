"""Strategies that limit what a faulty or hostile worker can do to the model.

The median and the trimmed mean follow Yin et al., "Byzantine-Robust Distributed Learning: Towards
Optimal Statistical Rates", ICML 2018. Both ignore sample counts, which a bad worker could inflate.
Norm clipping follows Sun et al., "Can You Really Backdoor Federated Learning?", 2019.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from sedna_like.errors import InputError
from sedna_like.strategies.strategy import Block, Floats, Strategy, check_parameter, weighted_mean


@dataclass(frozen=True)
class Median(Strategy):
    """The median of each weight over the workers, which a minority of them cannot steer."""

    def combine(self, block: Block) -> Floats:
        return _mean_without_extremes(block.values, (len(block.values) - 1) // 2)


@dataclass(frozen=True, kw_only=True)
class TrimmedMean(Strategy):
    """The mean of each weight over the workers, without its lowest and its highest values.

    It cuts floor(fraction * workers) values from each end, and at least one unless `fraction` is 0.
    A round therefore needs three updates or more.
    """

    fraction: float = 0.2
    """The share of the workers' values that is discarded at the low end, and again at the high end,
    before each model weight is averaged. It must be below 0.5."""

    def __post_init__(self) -> None:
        check_parameter(self, "fraction", below=0.5)

    @property
    def _min_updates(self) -> int:
        return 3 if self.fraction else 1

    def combine(self, block: Block) -> Floats:
        workers = len(block.values)
        # The product is rounded first, or 0.29 * 100 would give 28.
        extremes = max(math.floor(round(self.fraction * workers, 9)), 1 if self.fraction else 0)
        return _mean_without_extremes(block.values, min(extremes, (workers - 1) // 2))


def _mean_without_extremes(values: Floats, extremes: int) -> Floats:
    middle = np.sort(values, axis=0)[extremes : len(values) - extremes]
    return weighted_mean(middle, np.ones(len(middle)))


@dataclass(frozen=True)
class Clipped(Strategy):
    """A strategy that limits the norm of each worker's change to `clip_norm`, then applies `inner`.

    change *= min(1, clip_norm / |change|), with the Euclidean norm over all trainable weights.
    """

    inner: Strategy
    clip_norm: float

    def __post_init__(self) -> None:
        check_parameter(self, "clip_norm", zero=False)
        if not isinstance(self.inner, Strategy):
            raise InputError(
                f"Clipped's inner is {self.inner!r}. Give a strategy object, such as FedAvg()."
            )

    @property
    def slots(self) -> int:
        return self.inner.slots

    @property
    def _min_updates(self) -> int:
        return self.inner._min_updates

    def hyperparameters(self) -> dict[str, object]:
        return self.inner.hyperparameters()

    def survey(self, blocks: Iterable[Block]) -> Strategy:
        trainable = (block for block in blocks if block.trainable)
        with np.errstate(over="ignore"):
            squares = sum(np.square(block.values - block.base).sum(axis=1) for block in trainable)
        factors = self.clip_norm / np.maximum(np.sqrt(squares), self.clip_norm)
        return _Scaled(self.inner.survey(_ScaledBlocks(blocks, factors)), factors)

    def combine(self, block: Block) -> Floats:
        raise InputError(
            "Clipped cannot find the norm of a whole update from one block. "
            "Call combine() on what its survey(blocks) returns."
        )


@dataclass(frozen=True, eq=False)
class _Scaled(Strategy):
    """A wrapper strategy that scales each worker's weight change by that worker's own factor.

    The strategy `inner` then aggregates the scaled updates. `Clipped` builds a `_Scaled` for each
    round, with the factors that bring the norm of each change within `clip_norm`.
    """

    inner: Strategy
    factors: Floats

    def combine(self, block: Block) -> Floats:
        return self.inner.combine(_scaled(block, self.factors))


@dataclass(frozen=True, eq=False)
class _ScaledBlocks:
    """An iterable of the workers' weights after norm clipping, one slice of the model at a time.

    Each worker's change from the global model is multiplied by that worker's entry in `factors`.
    Unlike a generator, it can be iterated more than once.
    """

    blocks: Iterable[Block]
    factors: Floats

    def __iter__(self) -> Iterator[Block]:
        return (_scaled(block, self.factors) for block in self.blocks)


def _scaled(block: Block, factors: Floats) -> Block:
    if not block.trainable:
        return block
    values = block.values.copy()
    for row, factor in zip(values, factors, strict=True):
        if factor < 1:
            row[:] = block.base + factor * (row - block.base)
    return replace(block, values=values)
