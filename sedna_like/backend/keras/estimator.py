"""An estimator for which the user writes only `build()`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from sedna_like.backend.estimator import Estimator
from sedna_like.backend.keras.batches import batches_of, rows_in
from sedna_like.data import DataSource
from sedna_like.errors import InputError
from sedna_like.weights.layout import Array, Role, is_float


class KerasEstimator(Estimator):
    """Trains the compiled Keras model that `build()` returns.

    Each round starts from a fresh optimiser and from seeds that follow from the round's, so its
    result depends only on the base model, the data and the seed. The model is built once and its
    steps are traced once.
    """

    keep_optimizer = False
    """Carry the optimiser's state from round to round."""

    def build(self) -> Any:
        """Return a compiled Keras model. `self.schema` holds the job's columns and classes."""
        raise self._missing("build")

    @cached_property
    def model(self) -> Any:
        """The Keras model, built on first use."""
        model = self.build()
        if not isinstance(model, keras.Model) or not model.compiled:
            raise InputError(
                f"{type(self).__name__} needs a compiled Keras model, but got {model!r}. "
                "Call model.compile(...), and return the model from build()."
            )
        return model

    def train(
        self,
        train_data: Any,
        valid_data: Any = None,
        *,
        epochs: int = 1,
        batch_size: int = 32,
        learning_rate: float | None = None,
        seed: int | None = None,
    ) -> dict[str, Any]:
        """Train, and return the last epoch's metrics and its rows as `num_samples`."""
        if not isinstance(epochs, int) or epochs < 1:
            raise InputError(f"epochs is {epochs!r}. Give a whole number above 0.")
        randomness = np.random.default_rng(seed)
        self._start_round(randomness, learning_rate)
        for _ in range(epochs):
            metrics = self._run(self._train_step, batches_of(train_data, batch_size, randomness))
        return metrics

    def evaluate(self, data: Any, *, batch_size: int = 32) -> dict[str, Any]:
        return self._run(self._test_step, batches_of(data, batch_size))

    def predict(self, data: Any) -> Any:
        return self.model.predict(data.x if isinstance(data, DataSource) else data, verbose=0)

    def get_weights(self) -> list[Array]:
        return list(self.model.get_weights())

    def set_weights(self, weights: Sequence[Array]) -> None:
        self.model.set_weights(weights)

    def weight_roles(self) -> list[str]:
        return roles_of(self.model)

    def get_state(self) -> dict[str, Array]:
        variables = self._optimizer_variables if self.keep_optimizer else []
        return {f"optimizer/{index}": v.numpy() for index, v in enumerate(variables)}

    def set_state(self, state: Mapping[str, Array]) -> None:
        for index, variable in enumerate(self._optimizer_variables):
            variable.assign(state[f"optimizer/{index}"])

    def save(self, path: str) -> None:
        (self.model.save_weights if str(path).endswith(".weights.h5") else self.model.save)(path)

    def load(self, path: str) -> None:
        self.model.load_weights(path)

    @cached_property
    def _optimizer_variables(self) -> list[Any]:
        if not self.model.optimizer.built:
            self.model.optimizer.build(self.model.trainable_variables)
        return list(self.model.optimizer.variables)

    @cached_property
    def _fresh_optimizer(self) -> list[Array]:
        return [variable.numpy() for variable in self._optimizer_variables]

    @cached_property
    def _train_step(self) -> "_Step":
        return _Step(self.model.train_step)

    @cached_property
    def _test_step(self) -> "_Step":
        return _Step(self.model.test_step)

    def _start_round(self, randomness: np.random.Generator, learning_rate: float | None) -> None:
        if not self.keep_optimizer:
            for variable, fresh in zip(
                self._optimizer_variables, self._fresh_optimizer, strict=True
            ):
                variable.assign(fresh)
        if learning_rate is not None:
            self.model.optimizer.learning_rate = learning_rate
        for variable in self.model.non_trainable_variables:
            if variable.name == "seed_generator_state":
                variable.assign([randomness.integers(2**31), 0])

    def _run(self, step: "_Step", batches: Iterable[Any]) -> dict[str, Any]:
        self.model.reset_metrics()
        rows, logs = 0, {}
        for batch in batches:
            logs = step(batch)
            rows += rows_in(batch)
        return {name: value.numpy().tolist() for name, value in logs.items()} | {
            "num_samples": rows
        }


class _Step:
    """A Keras step, traced once for all batch sizes."""

    def __init__(self, step: Callable[[Any], Any]) -> None:
        self._function = tf.function(step, reduce_retracing=True)
        self._traced = False

    def __call__(self, batch: Any) -> Any:
        if not self._traced:
            self._function.get_concrete_function(tf.nest.map_structure(_any_rows, batch))
            self._traced = True
        return self._function(batch)


def _any_rows(part: Any) -> Any:
    return tf.TensorSpec((None, *part.shape[1:]), part.dtype)


def roles_of(model: Any) -> list[str]:
    """Give the role of each of `model.weights`."""
    # A frozen BatchNormalization stops updating its statistics too, so whole layers are frozen.
    frozen = {
        id(variable)
        for layer in model._flatten_layers()
        if not layer.trainable
        for variable in layer._trainable_variables + layer._non_trainable_variables
        if not variable.trainable
    }
    return [Role.FROZEN if id(v) in frozen else _changing_role(v) for v in model.weights]


def _changing_role(variable: Any) -> Role:
    if not is_float(variable.dtype):
        return Role.INTEGER
    return Role.TRAINABLE if variable.trainable else Role.STATISTIC
