"""Estimators, and the backends that build and run them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sedna_like.backend.base import BackendBase
    from sedna_like.backend.estimator import Estimator
    from sedna_like.backend.keras.backend import KerasBackend
    from sedna_like.backend.keras.cloning.model import clone_and_build_model
    from sedna_like.backend.keras.cloning.resetting import (
        in_place_subclassed_model_state_restoration,
    )
    from sedna_like.backend.keras.estimator import KerasEstimator
    from sedna_like.backend.tensorflow.backend import TFBackend

__all__ = [
    "BackendBase",
    "Estimator",
    "KerasBackend",
    "KerasEstimator",
    "TFBackend",
    "clone_and_build_model",
    "in_place_subclassed_model_state_restoration",
]

# Imported on first use: a NumPy estimator never loads TensorFlow, and --help not even NumPy.
_HOMES = {
    "BackendBase": "base",
    "Estimator": "estimator",
    "KerasBackend": "keras.backend",
    "KerasEstimator": "keras.estimator",
    "TFBackend": "tensorflow.backend",
    "clone_and_build_model": "keras.cloning.model",
    "in_place_subclassed_model_state_restoration": "keras.cloning.resetting",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
