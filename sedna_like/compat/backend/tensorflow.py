"""Sedna's backends for TensorFlow and Keras. Importing this imports TensorFlow."""

from typing import Any

from sedna_like.backend.keras import backend as keras_backend
from sedna_like.backend.tensorflow import backend as graph_backend
from sedna_like.catalog import model_files
from sedna_like.compat.absent import explain_absent_names
from sedna_like.compat.backend.base import BackendBase

__all__ = ["KerasBackend", "TFBackend"]
explain_absent_names(__name__)


class TFBackend(BackendBase, graph_backend.TFBackend):
    """Runs an estimator whose constructor takes `sess` in a graph of its own."""

    _extension = ".pb"


class KerasBackend(BackendBase, keras_backend.KerasBackend):
    """Runs a Keras model, or an estimator that holds one."""

    def __init__(
        self,
        estimator: Any,
        fine_tune: bool = True,
        *,
        model_name: str | None = None,
        use_npu: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(estimator, fine_tune, model_name=model_name, use_npu=use_npu, **options)
        # The first release gave a frozen graph Keras's ending too, and such files still load.
        if self.model_name != model_name and self._runs_own_session():
            as_keras = model_files.joined(self.model_save_path or ".", str(self.model_name))
            if not model_files.exists(as_keras):
                self.model_name = model_name or f"model{'_finetune_' * fine_tune}tensorflow.pb"

    def get_weights(self) -> list[Any]:
        """Return the weights as nested lists."""
        return [tensor.tolist() for tensor in super().get_weights()]

    def set_session(self) -> None:
        """Do nothing. Sedna's scripts call this, but each call enters the session anyway."""

    def _runs_own_session(self) -> bool:
        if not (hasattr(self._recipe, "save") or hasattr(self._recipe, "load")):
            return False
        held = getattr(self.estimator, "__dict__", {}).values()
        has_session = bool(graph_backend.sessions_of(self.estimator))
        return has_session and not any(hasattr(value, "get_weights") for value in held)

    def _extension_for(self, estimator: Any, *, is_named: bool) -> str:
        return ".keras"  # Keras 3 refuses Sedna's .pb, and a name without an extension.
