"""Sedna-compatible aggregation rules, which receive every client's weights as whole arrays."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sedna_like.compat.common.class_factory import ClassFactory, ClassType
from sedna_like.strategies.strategy import weighted_mean

__all__ = ["AggClient", "BaseAggregation", "FedAvg"]


@dataclass(eq=False)
class AggClient:
    """One worker's update to aggregate: its number of training samples, and its weight arrays."""

    num_samples: int = 0
    weights: list[Any] = field(default_factory=list)


class BaseAggregation(ABC):
    """The base class of Sedna-style aggregation rules, which register as `ClassType.FL_AGG`."""

    def __init__(self) -> None:
        self.total_size = 0
        self.weights: Any = None

    @abstractmethod
    def aggregate(self, clients: Sequence[AggClient]) -> Any:
        """Combine the workers' model weights into new global weights, and return those.

        A subclass also sets `self.total_size` to the sum of the workers' sample counts.
        """


@ClassFactory.register(ClassType.FL_AGG)
class FedAvg(BaseAggregation):
    """Federated averaging: each layer's mean over the clients, weighted by their samples."""

    def aggregate(self, clients: Sequence[AggClient]) -> Any:
        """Return the mean of the clients' model weights, weighted by their sample counts.

        If the clients have no samples at all, return the result of the previous call.
        """
        self.total_size = sum(client.num_samples for client in clients)
        if self.total_size:
            samples = np.array([client.num_samples for client in clients], np.float64)
            layers = zip(*(client.weights for client in clients), strict=True)
            stacks = (np.array(layer, np.float64) for layer in layers)
            self.weights = [
                weighted_mean(stack.reshape(len(stack), -1), samples).reshape(stack.shape[1:])
                for stack in stacks
            ]
        return self.weights
