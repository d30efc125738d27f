"""Server optimisers: strategies that treat a round's mean change of the weights as a gradient.

FedAvgM: Hsu et al., "Measuring the Effects of Non-Identical Data Distribution for Federated Visual
Classification", 2019. The others: Reddi et al., "Adaptive Federated Optimization", ICLR 2021; here
without bias correction, and with both moments starting at 0.
"""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from sedna_like.strategies.strategy import (
    Block,
    Floats,
    Strategy,
    check_parameter,
    takes_only_the_mean,
)


@dataclass(frozen=True, kw_only=True)
class _ServerOptimizer(Strategy):
    """The base of the strategies that apply an optimiser to the trainable weights' mean change."""

    learning_rate: float
    """The learning rate of the optimiser with which the aggregator updates the global model. It is
    separate from the learning rate with which the workers train."""
    momentum: float = 0.9
    """The server optimiser's momentum: the share of its past direction kept, from 0 to below 1."""

    def __post_init__(self) -> None:
        check_parameter(self, "learning_rate", zero=False)
        check_parameter(self, "momentum", below=1)

    @takes_only_the_mean
    def combine(self, block: Block) -> Floats:
        if not block.trainable:
            return block.mean()
        direction = self._direction(block.mean() - block.base, block.state)
        weights = self.learning_rate * direction
        weights += block.base
        return weights

    @abstractmethod
    def _direction(self, change: Floats, state: Floats) -> Floats:
        """Update `state` in place, and return the step's direction. `change` may be overwritten."""


@dataclass(frozen=True, kw_only=True)
class FedAvgM(_ServerOptimizer):
    """A strategy that applies SGD with momentum to each round's mean change of the weights.

    m = momentum * m + change; w += learning_rate * m.
    """

    learning_rate: float = 1.0
    slots = 1

    def _direction(self, change: Floats, state: Floats) -> Floats:
        velocity: Floats = state[0]
        velocity *= self.momentum
        velocity += change
        return velocity


@dataclass(frozen=True, kw_only=True)
class _Adaptive(_ServerOptimizer):
    """The base of the optimisers that scale each weight's step by the size of its past changes."""

    learning_rate: float = 0.01
    epsilon: float = 1e-3
    """A small number added to the denominator of the optimiser's step, as in Adam. It limits the
    step of a weight that hardly changes."""
    slots = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_parameter(self, "epsilon", zero=False)

    def _direction(self, change: Floats, state: Floats) -> Floats:
        mean, variance = state
        # In place, so that a block's few arrays stay in the CPU's cache.
        self._update_variance(variance, np.square(change))
        mean *= self.momentum
        change *= 1 - self.momentum
        mean += change
        denominator = np.sqrt(variance, out=change)
        denominator += self.epsilon
        direction: Floats = np.divide(mean, denominator, out=denominator)
        return direction

    @abstractmethod
    def _update_variance(self, variance: Floats, square: Floats) -> None: ...


@dataclass(frozen=True, kw_only=True)
class FedAdagrad(_Adaptive):
    """A strategy that applies Adagrad to each round's mean change: `FedAdam` with v += change^2."""

    momentum: float = 0.0

    def _update_variance(self, variance: Floats, square: Floats) -> None:
        variance += square


@dataclass(frozen=True, kw_only=True)
class FedAdam(_Adaptive):
    """A strategy that applies Adam, without bias correction, to each round's mean change.

    m = momentum * m + (1 - momentum) * change;
    v = variance_decay * v + (1 - variance_decay) * change^2;
    w += learning_rate * m / (sqrt(v) + epsilon).
    """

    variance_decay: float = 0.99
    """The decay rate of v, the running mean of squared changes (Adam's beta2), below 1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_parameter(self, "variance_decay", below=1)

    def _update_variance(self, variance: Floats, square: Floats) -> None:
        variance *= self.variance_decay
        square *= 1 - self.variance_decay
        variance += square


@dataclass(frozen=True, kw_only=True)
class FedYogi(FedAdam):
    """A strategy that applies Yogi, a variant of Adam, to each round's mean change of the weights.

    It is `FedAdam` with v -= (1 - variance_decay) * change^2 * sign(v - change^2).
    """

    def _update_variance(self, variance: Floats, square: Floats) -> None:
        variance -= (1 - self.variance_decay) * square * np.sign(variance - square)
