"""An estimator for which the user writes only `build()`."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import keras
import numpy as np

from sedna_like.backend.estimator import Hyperparameters, ReadyMadeEstimator
from sedna_like.backend.keras.batches import KerasRows, count_batches, first_batch, weighted
from sedna_like.backend.keras.building import build_for, is_ready
from sedna_like.backend.keras.private import PrivateKerasTraining
from sedna_like.backend.keras.training import Training
from sedna_like.backend.keras.variables import assign, seeded
from sedna_like.backend.keras.wrapper import KerasWrapper
from sedna_like.errors import SetupError
from sedna_like.privacy.dpsgd import PrivateTraining
from sedna_like.weights.layout import Array


class KerasEstimator(ReadyMadeEstimator):
    """Trains the compiled Keras model that `build()` returns.

    Each round starts from a fresh optimiser and from seeds that follow from the round's, so its
    result depends only on the base model, the data and the seed. The model is built once and its
    steps are traced once.
    """

    _kept_training: Training | None = None

    @cached_property
    def model(self) -> Any:
        """The Keras model, built on first use."""
        if (framework := keras.config.backend()) != "tensorflow":
            raise SetupError(
                f"Keras runs on {framework} here, but KerasEstimator trains with TensorFlow. "
                "Set KERAS_BACKEND=tensorflow before Keras is imported."
            )
        model = self.build()
        if not isinstance(model, keras.Model):
            raise SetupError(
                f"{type(self).__name__}.build() returned {model!r}. Return a Keras 3 model."
            )
        return model

    def get_state(self) -> dict[str, Array]:
        """Return the optimiser's variables with `keep_optimizer`, and otherwise nothing."""
        variables = self._training.optimizers.variables if self.keep_optimizer else []
        return {f"optimizer/{index}": v.numpy() for index, v in enumerate(variables)}

    def set_state(self, state: Mapping[str, Array]) -> None:
        """Take back what `get_state` returned."""
        if not state:
            return
        # An earlier release carried only those of the compiled optimiser, which come first.
        variables = self._training.optimizers.variables[: len(state)]
        assign(variables, [state[f"optimizer/{index}"] for index in range(len(variables))])

    def _build_for(self, data: Any, seed: int = 0) -> None:
        if not is_ready(self.model):
            with seeded(seed):
                build_for(self.model, data)

    def _train(self, data: Any, hyperparameters: Hyperparameters) -> dict[str, Any]:
        build_for(self.model, data)
        training, wrapper, batch_size = self._training, self._wrapper, hyperparameters.batch_size
        data = weighted(self.model, KerasRows.of(data), hyperparameters.class_weight)
        if hyperparameters.seed is not None:
            wrapper.next_seed = hyperparameters.seed
        steps = training.train_steps(hyperparameters.proximal_mu)

        def count_steps() -> int:
            return hyperparameters.epochs * count_batches(data, batch_size)

        with (
            training.optimizers.round(hyperparameters, self.keep_optimizer, count_steps),
            training.from_scratch(),
        ):
            if not self.keep_optimizer:
                training.settle_loss_scale(steps, lambda: first_batch(data, batch_size))
            for _ in range(hyperparameters.epochs):
                randomness = np.random.default_rng(wrapper.next_seed)
                wrapper.next_seed = int(randomness.integers(2**63))
                training.reseed(randomness)
                shuffler = randomness if hyperparameters.shuffle else None
                metrics = steps.epoch(data, batch_size, shuffler)
        return metrics

    def _evaluate(self, data: Any, batch_size: int) -> dict[str, Any]:
        build_for(self.model, data)
        training = self._training
        # A layer that samples at test time too must not depend on what was trained before.
        training.reseed(np.random.default_rng(0))
        with training.from_scratch():
            return training.test_steps.epoch(KerasRows.of(data), batch_size)

    def _private_training(self, data: Any) -> PrivateTraining:
        return PrivateKerasTraining(self, data)

    @cached_property
    def _wrapper(self) -> KerasWrapper:
        return KerasWrapper(self.model, before_load=self._note_fresh_optimizer)

    @property
    def _training(self) -> Training:
        if self._kept_training is None or not self._kept_training.is_current():
            self._check_compiled()
            self._kept_training = Training(self.model, self._kept_training)
        return self._kept_training

    def _note_fresh_optimizer(self) -> None:
        if self.model.compiled:
            _ = self._training

    def _check_compiled(self) -> None:
        if not self.model.compiled:
            raise SetupError(
                f"The model {self.model.name!r} cannot be trained or evaluated, since it is not "
                "compiled. Call model.compile(...) where it is built."
            )
