"""The interface of a strategy, and the two strategies that take the plain weighted mean.

FedAvg: McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data",
AISTATS 2017. FedProx: Li et al., "Federated Optimization in Heterogeneous Networks", MLSys 2020.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Real
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from sedna_like.errors import InputError

Floats = NDArray[np.float64]
_Combine = TypeVar("_Combine", bound=Callable[..., Floats])


@dataclass(frozen=True, eq=False)
class Block:
    """One short slice of the model's float weights, as every worker of a round has trained it.

    A strategy is given the model one block at a time. The arrays are reused for the next block, so
    copy whatever you keep.
    """

    values: Floats
    """The trained weights, with one row for each worker, in the order of the workers' names."""
    samples: Floats
    """Each worker's sample count, above 0."""
    base: Floats
    """The global weights that the round started from."""
    trainable: bool
    """False for statistics such as BatchNorm's, which may be averaged but never stepped."""
    state: Floats
    """What the strategy remembers about these weights between rounds: `slots` rows, which start at
    zero. Change them in place."""

    def mean(self) -> Floats:
        """Return the mean of the workers' weights, with each worker weighted by its samples."""
        return weighted_mean(self.values, self.samples)


class Strategy(ABC):
    """The base class of the rules that combine a round's updates into the next global model.

    Derive from it, and define `combine`. It works on one block of weights at a time, so its memory
    does not grow with the number of workers. Keep what must last between rounds in `Block.state`,
    which is stored with each round, and not in the strategy's attributes.
    """

    @abstractmethod
    def combine(self, block: Block) -> Floats:
        """Return the new global weights for one block."""

    @property
    def slots(self) -> int:
        """How many numbers the strategy remembers for each weight, such as 2 for Adam's moments."""
        return 0

    @property
    def _min_updates(self) -> int:
        """The fewest updates in a round from which the strategy can compute what it promises."""
        return 1

    def survey(self, blocks: Iterable[Block]) -> "Strategy":
        """Look at all blocks of a round first, and return the strategy that then combines them.

        Override this for a rule that needs whole updates, as clipping needs their norms.
        """
        return self

    def hyperparameters(self) -> dict[str, object]:
        """Return the hyperparameters that this strategy sends to each worker's `train`.

        A worker whose `train` does not name them in its signature is refused.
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
    """How strongly a worker is held near the global model. Its `train` gets it as `proximal_mu`."""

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
    """Raise `InputError` unless the strategy's attribute `name` is a number from 0 to `below`.

    `below` itself is never allowed, and 0 only with `zero`.
    """
    value = getattr(strategy, name)
    if not isinstance(value, Real) or not 0 <= float(value) < below or not (zero or value):
        bounds = "from 0" if zero else "above 0"
        bounds += f" and below {below:g}" if below < math.inf else ""
        raise InputError(
            f"{type(strategy).__name__}'s {name} is {value!r}. Give a number {bounds}."
        )
