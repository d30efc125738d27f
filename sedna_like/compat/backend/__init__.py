"""Choose the ML framework's backend from the environment variable BACKEND_TYPE, as Sedna does."""

from pathlib import Path
from typing import Any

from sedna_like.compat.backend.base import BackendBase
from sedna_like.compat.backend.torch import TorchBackend
from sedna_like.compat.common.config import Context
from sedna_like.compat.common.file_ops import is_file
from sedna_like.compat.common.log import LOGGER

__all__ = ["set_backend"]


def set_backend(estimator: Any = None, config: Any = None) -> Any:
    """Return `estimator` wrapped in the Sedna-compatible backend for its ML framework.

    The backend saves and loads the model at `config`'s "model_url", or else at the location in the
    environment variable MODEL_URL.
    """
    if estimator is None:
        return None

    def setting(name: str) -> Any:
        return (config and config.get(name)) or Context.get_parameters(name.upper())

    url, name = setting("model_url"), setting("model_name")
    backend = _kind_for(estimator)(estimator, model_save_path=url, model_name=name)
    if url and Context.get_parameters("MODEL_LOAD_MODE", "file") == "file" and is_file(url):
        backend.model_save_path = url.rpartition("/")[0] or Path(url).parent
        backend.model_name = Path(url).name
    return backend


def _kind_for(estimator: Any) -> type[BackendBase]:
    name = Context.get_parameters("BACKEND_TYPE", "TENSORFLOW").upper()
    if name in ("TENSORFLOW", "KERAS"):
        from sedna_like.compat.backend.tensorflow import KerasBackend, TFBackend

        # Scripts leave TENSORFLOW in place for Keras 3 too, which cannot run in a graph.
        return TFBackend if TFBackend.supports(estimator) else KerasBackend
    if name == "TORCH":
        return TorchBackend
    if name == "MINDSPORE":
        return _MindSporeBackend
    LOGGER.warning("BACKEND_TYPE is %s, so the estimator is called without a framework.", name)
    return BackendBase


class _MindSporeBackend(BackendBase):
    """The Sedna-style backend for MindSpore, which calls the estimator with no special handling."""

    framework = "mindspore"
    _extension = ".ckpt"
