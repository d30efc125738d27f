"""Sedna's backends for TensorFlow and Keras. Importing this imports TensorFlow."""

from typing import Any

from sedna_like.backend.keras import backend as keras_backend
from sedna_like.backend.tensorflow import backend as graph_backend
from sedna_like.compat.absent import explain_absent_names
from sedna_like.compat.backend.base import BackendBase

__all__ = ["KerasBackend", "TFBackend"]
explain_absent_names(__name__)


class TFBackend(BackendBase, graph_backend.TFBackend):
    """Runs an estimator whose constructor takes `sess` in a graph of its own."""

    _extension = ".pb"


class KerasBackend(BackendBase, keras_backend.KerasBackend):
    """Runs a Keras model, or an estimator that holds one."""

    def get_weights(self) -> list[Any]:
        """Return the weights as nested lists."""
        return [tensor.tolist() for tensor in super().get_weights()]

    def set_session(self) -> None:
        """Nothing is left to do: every call enters the model's session, where it has one."""

    def _extension_for(self, estimator: Any, *, is_named: bool) -> str:
        return ".keras"  # Keras 3 refuses Sedna's .pb, and a name without an extension.
