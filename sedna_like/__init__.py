"""Federated learning between edge sites and the cloud."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sedna_like.backend import Estimator, KerasEstimator
    from sedna_like.data import DataSource
    from sedna_like.errors import SednaLikeError
    from sedna_like.federated.aggregator import Aggregator
    from sedna_like.federated.worker import EdgeWorker
    from sedna_like.simulation import simulate
    from sedna_like.storage import Checkpoint, Checkpoints

__all__ = [
    "Aggregator",
    "Checkpoint",
    "Checkpoints",
    "DataSource",
    "EdgeWorker",
    "Estimator",
    "KerasEstimator",
    "SednaLikeError",
    "simulate",
]

# Imported on first use: TensorFlow takes seconds, and an aggregator never needs it.
_HOMES = {
    "Aggregator": "federated.aggregator",
    "Checkpoint": "storage",
    "Checkpoints": "storage",
    "DataSource": "data",
    "EdgeWorker": "federated.worker",
    "Estimator": "backend",
    "KerasEstimator": "backend",
    "SednaLikeError": "errors",
    "simulate": "simulation",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
