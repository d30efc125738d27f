"""The backend for Keras 3."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras

from sedna_like.backend.base import BackendBase
from sedna_like.backend.keras.estimator import KerasEstimator
from sedna_like.backend.keras.variables import roles_of
from sedna_like.data import Schema
from sedna_like.errors import InputError

_building = threading.Lock()


class KerasBackend(BackendBase):
    """Runs a `KerasEstimator`, a compiled model, or an estimator that holds one as `model`."""

    @classmethod
    def supports(cls, estimator: Any) -> bool:
        kind = estimator if isinstance(estimator, type) else type(estimator)
        return issubclass(kind, KerasEstimator | keras.Model) or _holds_model(estimator)

    def build(self, schema: Schema | None = None, *, seed: int = 0, data: Any = None) -> None:
        with _seeded(seed):
            super().build(schema)
            if isinstance(self._estimator, keras.Model):
                self._estimator = _Compiled(self._estimator)
            if isinstance(self._estimator, KerasEstimator):
                _ = self._estimator.model
                if data is not None:
                    self._estimator._build_for(data)

    def weight_roles(self) -> list[str] | None:
        roles = super().weight_roles()
        if roles is None and _holds_model(self.estimator):
            model = self.estimator.model
            if [w.shape for w in self.get_weights()] == [tuple(v.shape) for v in model.weights]:
                return roles_of(model)
        return roles

    def check_save_path(self, path: Path) -> None:
        super().check_save_path(path)
        saves_itself = getattr(type(self.estimator), "save", None) is not KerasEstimator.save
        if not saves_itself and path.suffix not in (".keras", ".h5", ".safetensors"):
            raise InputError(
                f"Cannot save a Keras model as {path}. "
                "End the name in .keras, .weights.h5 or .safetensors."
            )


class _Compiled(KerasEstimator):
    def __init__(self, model: Any) -> None:
        self._given = model

    def build(self) -> Any:
        return self._given


def _holds_model(estimator: Any) -> bool:
    return isinstance(getattr(estimator, "model", None), keras.Model)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Keras's initialisers draw their seeds from `random`, which the whole process shares."""
    with _building:
        before = random.getstate()
        random.seed(seed)
        try:
            yield
        finally:
            random.setstate(before)
