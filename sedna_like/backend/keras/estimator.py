"""An estimator for which the user writes only `build()`."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import Any

import keras
import numpy as np

from sedna_like.backend.estimator import Estimator
from sedna_like.backend.keras.batches import as_rows, first_inputs
from sedna_like.backend.keras.training import Training
from sedna_like.backend.keras.variables import assign, roles_of
from sedna_like.data import DataSource
from sedna_like.errors import InputError
from sedna_like.settings import check_count
from sedna_like.weights.layout import Array

_MOST = 2**31 - 1


class KerasEstimator(Estimator):
    """Trains the compiled Keras model that `build()` returns.

    Each round starts from a fresh optimiser and from seeds that follow from the round's, so its
    result depends only on the base model, the data and the seed. The model is built once and its
    steps are traced once.
    """

    keep_optimizer = False
    """Carry the optimiser's state from round to round."""

    _next_seed = 0
    _kept_training: Training | None = None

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
        proximal_mu: float = 0.0,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> dict[str, Any]:
        """Train, and return the last epoch's metrics and its rows as `num_samples`.

        `learning_rate` holds for this call only. `proximal_mu` adds FedProx's term,
        (mu / 2) * ||w - w at the start of this call||^2, to what is minimised but not to the loss
        that is reported. Without a `seed`, the randomness goes on from the last epoch's.
        """
        check_count(epochs, "epochs", 1, _MOST)
        check_count(batch_size, "batch_size", 1, _MOST)
        _check_factor(proximal_mu, "proximal_mu")
        if learning_rate is not None:
            _check_factor(learning_rate, "learning_rate")
        self._build_for(train_data)
        training, data = self._training, as_rows(train_data)
        if not self.keep_optimizer:
            training.reset_optimizer()
        if seed is not None:
            self._next_seed = seed
        steps = training.train_steps(proximal_mu)
        with training.learning_rate(learning_rate):
            for _ in range(epochs):
                randomness = np.random.default_rng(self._next_seed)
                self._next_seed = int(randomness.integers(2**63))
                training.reseed(randomness)
                metrics = steps.epoch(data, batch_size, randomness if shuffle else None)
        if metrics["num_samples"] and self.model.optimizer is not None:
            # As at the end of fit: an optimiser with use_ema puts its averages in place.
            self.model.optimizer.finalize_variable_values(self.model.trainable_weights)
        return metrics

    def evaluate(self, data: Any, *, batch_size: int = 32) -> dict[str, Any]:
        check_count(batch_size, "batch_size", 1, _MOST)
        self._build_for(data)
        training = self._training
        # A layer that samples at test time too must not depend on what was trained before.
        training.reseed(np.random.default_rng(0))
        return training.test_steps.epoch(as_rows(data), batch_size)

    def predict(self, data: Any) -> Any:
        return self.model.predict(data.x if isinstance(data, DataSource) else data, verbose=0)

    def get_weights(self) -> list[Array]:
        return list(self.model.get_weights())

    def set_weights(self, weights: Sequence[Array]) -> None:
        self.model.set_weights(weights)

    def weight_roles(self) -> list[str]:
        return roles_of(self.model)

    def get_state(self) -> dict[str, Array]:
        variables = self._training.optimizer_variables if self.keep_optimizer else []
        return {f"optimizer/{index}": v.numpy() for index, v in enumerate(variables)}

    def set_state(self, state: Mapping[str, Array]) -> None:
        variables = self._training.optimizer_variables
        assign(variables, [state[f"optimizer/{index}"] for index in range(len(variables))])

    def save(self, path: str) -> None:
        (self.model.save_weights if str(path).endswith(".weights.h5") else self.model.save)(path)

    def load(self, path: str) -> None:
        self.model.load_weights(path)

    @property
    def _training(self) -> Training:
        if self._kept_training is None or not self._kept_training.is_current():
            self._kept_training = Training(self.model)
        return self._kept_training

    def _build_for(self, data: Any) -> None:
        """Give weights to a model that declares no input shape."""
        if not self.model.built and (inputs := first_inputs(data)) is not None:
            with self.model.distribute_strategy.scope():
                self.model(inputs)


def _check_factor(value: object, name: str) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise InputError(f"{name} is {value!r}. Give a number that is 0 or more.")
