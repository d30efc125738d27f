"""What an eager `tf.Module` does for the estimator that is it, or holds it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from sedna_like.backend.tensorflow.checkpoints import restore_objects
from sedna_like.data import DataSource
from sedna_like.weights.layout import Array, Role


class ModuleDefaults:
    suffixes = (".ckpt",)

    def __init__(self, module: Any) -> None:
        self._module = module

    def predict(self, data: Any) -> Any:
        outputs = self._module(data.x if isinstance(data, DataSource) else data)
        return tf.nest.map_structure(np.asarray, outputs)

    def get_weights(self) -> list[Array]:
        return [variable.numpy() for variable in self._module.variables]

    def set_weights(self, weights: Sequence[Array]) -> None:
        for variable, value in zip(self._module.variables, weights, strict=True):
            variable.assign(value)

    def weight_roles(self) -> list[str]:
        return [Role.TRAINABLE if v.trainable else Role.STATISTIC for v in self._module.variables]

    def save(self, path: str) -> None:
        tf.train.Checkpoint(model=self._module).write(path)

    def load(self, path: str) -> None:
        restore_objects(self._module, self._module.variables, path, whole=True)

    def load_weights(self, path: str) -> None:
        restore_objects(self._module, self._module.variables, path, whole=False)
