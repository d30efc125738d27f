"""What an eager `tf.Module` does for the estimator that is it, or holds it."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from sedna_like.backend.protocol import ModelWrapper
from sedna_like.backend.tensorflow.checkpoints import restore_objects
from sedna_like.data import DataSource
from sedna_like.weights.layout import Array, Role


class ModuleWrapper(ModelWrapper):
    """The predictions, weights and files of an estimator that is or holds a `tf.Module`."""

    suffixes = (".ckpt",)

    def __init__(self, module: Any) -> None:
        self._module = module

    def predict(self, data: Any) -> Any:
        outputs = self._module(data.x if isinstance(data, DataSource) else data)
        return tf.nest.map_structure(np.asarray, outputs)

    def get_weights(self) -> list[Array]:
        return [variable.numpy() for variable in self._weights]

    def set_weights(self, weights: Sequence[Array]) -> None:
        for variable, value in zip(self._weights, weights, strict=True):
            variable.assign(value)

    def weight_roles(self) -> list[str]:
        return [Role.TRAINABLE if v.trainable else Role.STATISTIC for v in self._weights]

    def save(self, path: str) -> None:
        tf.train.Checkpoint(model=self._module).write(path)

    def load(self, path: str) -> None:
        restore_objects(self._module, self._weights, path, whole=True)

    def load_weights(self, path: str) -> None:
        restore_objects(self._module, self._weights, path, whole=False)

    @property
    def _weights(self) -> list[Any]:
        # A Keras 3 layer is no tf.Module, so `variables` passes over its weights.
        layers = self._module._flatten(predicate=lambda part: isinstance(part, keras.Layer))
        weights = [*self._module.variables, *(each for layer in layers for each in layer.weights)]
        return list({id(weight): weight for weight in weights}.values())
