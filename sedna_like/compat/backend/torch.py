"""Sedna's backend for PyTorch, which leaves everything but the device to the estimator."""

from importlib import import_module

from sedna_like.compat.absent import explain_absent_names
from sedna_like.compat.backend.base import BackendBase

__all__ = ["TorchBackend"]
explain_absent_names(__name__)


class TorchBackend(BackendBase):
    """Calls an estimator that uses PyTorch."""

    framework = "pytorch"

    @property
    def device(self) -> str:
        """The device to use: "cuda" where it is available and wanted, or else "cpu"."""
        wanted = self.settings.use_cuda is not False
        return "cuda" if wanted and import_module("torch").cuda.is_available() else "cpu"
