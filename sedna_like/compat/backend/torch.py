"""Sedna's backend for PyTorch."""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

from sedna_like import backend
from sedna_like.backend.protocol import has_own
from sedna_like.backend.selection import needs_torch_backend
from sedna_like.compat.backend.base import BackendBase
from sedna_like.data import Schema

__all__ = ["TorchBackend"]


class TorchBackend(BackendBase, backend.TorchBackend):
    """The Sedna-compatible backend that runs a PyTorch estimator.

    If the estimator holds a `torch.nn.Module`, it need not define `get_weights` itself.
    """

    framework = "pytorch"

    @cached_property
    def device(self) -> str:
        """The PyTorch device: "cuda" if it is available and the settings allow it, else "cpu"."""
        # Sedna's estimators know only these two.
        return "cuda" if super().device == "cuda" else "cpu"

    def construct(self, recipe: Any, schema: Schema, seed: int) -> Any:
        # An estimator of Sedna's chooses its device itself.
        kind = backend.TorchBackend if needs_torch_backend(recipe) else backend.BackendBase
        return kind.construct(self, recipe, schema, seed)

    def _extension_for(self, estimator: Any, *, is_named: bool) -> str:
        if needs_torch_backend(estimator) and not has_own(estimator, "save"):
            return ".safetensors"
        return super()._extension_for(estimator, is_named=is_named)

    def _seeded(self, seed: int | None) -> AbstractContextManager[None]:
        # A script sets its own seeds, and must go on getting the results that they give.
        return nullcontext()
