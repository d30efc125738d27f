"""Estimators, and the backends that build and run them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sedna_like.backend.base import BackendBase
from sedna_like.backend.estimator import Estimator

if TYPE_CHECKING:
    from sedna_like.backend.keras.backend import KerasBackend
    from sedna_like.backend.keras.estimator import KerasEstimator

__all__ = ["BackendBase", "Estimator", "KerasBackend", "KerasEstimator"]

# Imported on first use: an estimator that only needs NumPy never loads TensorFlow.
_HOMES = {"KerasBackend": "keras.backend", "KerasEstimator": "keras.estimator"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
