"""Sedna's backends for TensorFlow and Keras. Importing this imports TensorFlow."""

from typing import Any

from sedna_like.backend.keras import backend as keras_backend
from sedna_like.backend.tensorflow import backend as graph_backend
from sedna_like.catalog import model_files
from sedna_like.compat.backend.base import BackendBase

__all__ = ["KerasBackend", "TFBackend"]


class TFBackend(BackendBase, graph_backend.TFBackend):
    """Runs a TensorFlow 1 estimator, whose constructor takes `sess`, in a graph of its own."""

    _extension = ".pb"


class KerasBackend(BackendBase, keras_backend.KerasBackend):
    """The Sedna-compatible backend that runs a Keras model, or an estimator that holds one."""

    def get_weights(self) -> list[Any]:
        """Return the Keras model's weight tensors, each converted to nested Python lists."""
        return [tensor.tolist() for tensor in super().get_weights()]

    def set_session(self) -> None:
        """Do nothing. This method exists only because scripts written for Sedna call it.

        The backend itself activates any TensorFlow session whenever it calls the estimator.
        """

    def _name_of_model(self, estimator: Any, given: str | None) -> str:
        name = super()._name_of_model(estimator, given)
        if name == given or not self._runs_own_session():
            return name
        # A frozen graph may already be stored under a name ending in .keras, and it still loads.
        if model_files.exists(model_files.joined(self.model_save_path or ".", name)):
            return name
        return given or f"model{'_finetune_' if self.fine_tune else ''}tensorflow.pb"

    def _runs_own_session(self) -> bool:
        if not (hasattr(self._recipe, "save") or hasattr(self._recipe, "load")):
            return False
        held = getattr(self.estimator, "__dict__", {}).values()
        has_session = bool(graph_backend.sessions_of(self.estimator))
        return has_session and not any(hasattr(value, "get_weights") for value in held)

    def _extension_for(self, estimator: Any, *, is_named: bool) -> str:
        return ".keras"  # Keras 3 refuses Sedna's .pb, and a name without an extension.
