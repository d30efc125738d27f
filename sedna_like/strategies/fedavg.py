"""FedAvg: McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized
Data", AISTATS 2017."""

import math
from dataclasses import dataclass

import numpy as np

from sedna_like.strategies.strategy import Block, Floats


@dataclass(frozen=True)
class FedAvg:
    """The mean of the workers' weights, each counted by its samples: sum(n * w) / sum(n)."""

    def combine(self, block: Block) -> Floats:
        return weighted_mean(block.values, block.samples)


def weighted_mean(rows: Floats, samples: Floats) -> Floats:
    # Scaling by a power of two rounds nothing, and keeps n * w from overflowing.
    total, exponent = math.frexp(samples.sum())
    # einsum adds the rows in order. BLAS would not, and a resumed job must match bit for bit.
    mean: Floats = np.einsum("i,ij->j", np.ldexp(samples, -exponent), rows)
    mean /= total
    return mean
