"""Rules that a minority of bad workers cannot steer: Yin et al., "Byzantine-Robust Distributed
Learning: Towards Optimal Statistical Rates", ICML 2018.

Both ignore sample counts, which a bad worker could inflate.
"""

import math
from dataclasses import dataclass

import numpy as np

from sedna_like.strategies.strategy import Block, Floats, Strategy, check_parameter, weighted_mean


@dataclass(frozen=True)
class Median(Strategy):
    """The median of each weight over the workers."""

    def combine(self, block: Block) -> Floats:
        return _mean_without_extremes(block.values, (len(block.values) - 1) // 2)


@dataclass(frozen=True, kw_only=True)
class TrimmedMean(Strategy):
    """The mean of each weight, without its floor(fraction * workers) lowest and highest values."""

    fraction: float = 0.2
    """The share of the workers that is cut from each end, below 0.5."""

    def __post_init__(self) -> None:
        check_parameter(self, "fraction", below=0.5)

    def combine(self, block: Block) -> Floats:
        # Rounded first, or 0.29 * 100 would give 28.
        extremes = math.floor(round(self.fraction * len(block.values), 9))
        return _mean_without_extremes(block.values, extremes)


def _mean_without_extremes(values: Floats, extremes: int) -> Floats:
    middle = np.sort(values, axis=0)[extremes : len(values) - extremes]
    return weighted_mean(middle, np.ones(len(middle)))
