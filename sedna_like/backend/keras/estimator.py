"""`KerasEstimator`, which trains a user's Keras model.

`TrainingState` caches its traced steps and its optimisers from one round to the next.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import keras
import numpy as np
from keras.src.backend.common import global_state

from sedna_like.backend.estimator import Hyperparameters, ReadyMadeEstimator
from sedna_like.backend.keras.batches import (
    KerasRows,
    count_batches,
    first_batch,
    rows_in,
    weighted,
)
from sedna_like.backend.keras.optimizers import Optimizers, ProximalTerm
from sedna_like.backend.keras.private import PrivateKerasTraining
from sedna_like.backend.keras.steps import ReplicatedSteps, Steps
from sedna_like.backend.keras.variables import (
    assign,
    build_for,
    is_ready,
    normalizations,
    optimizer_variables,
    optimizers_of,
    seed_variables,
    seeded,
    stateful_layers,
)
from sedna_like.backend.keras.wrapper import KerasWrapper
from sedna_like.errors import SetupError
from sedna_like.privacy.dpsgd import PrivateTraining
from sedna_like.weights.layout import Array

_GLOBAL_GENERATOR = "global_seed_generator"


class KerasEstimator(ReadyMadeEstimator):
    """Trains the compiled Keras model that `build()` returns.

    Each round starts from a fresh optimiser and from seeds derived from the round's seed, so its
    result depends only on the starting weights, the data and the seed. The model is built once and
    its steps are traced once.
    """

    _kept_training: "TrainingState | None" = None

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
        """Return the optimiser's variables if `keep_optimizer` is set, or else an empty dict."""
        variables = self._training.optimizers.variables if self.keep_optimizer else []
        return {f"optimizer/{index}": v.numpy() for index, v in enumerate(variables)}

    def set_state(self, state: Mapping[str, Array]) -> None:
        """Restore the optimiser's variables from what `get_state` returned."""
        if not state:
            return
        # A stored state may hold only the compiled optimiser's variables, which come first.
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
    def _training(self) -> "TrainingState":
        if self._kept_training is None or not self._kept_training.is_current():
            self._check_compiled()
            self._kept_training = TrainingState(self.model, self._kept_training)
        return self._kept_training

    def _note_fresh_optimizer(self) -> None:
        """Record the optimiser's initial state before loading a model file overwrites it.

        Each training round resets the optimiser to that recorded state.
        """
        if self.model.compiled:
            _ = self._training

    def _check_compiled(self) -> None:
        if not self.model.compiled:
            raise SetupError(
                f"The model {self.model.name!r} cannot be trained or evaluated, since it is not "
                "compiled. Call model.compile(...) where it is built."
            )


class TrainingState:
    """What a `KerasEstimator` caches for its compiled model, to reuse in every round.

    That is the `tf.function`s of the train and test steps, the optimisers, and the seed variables
    of the random layers.
    """

    def __init__(self, model: Any, earlier: "TrainingState | None") -> None:
        self._model = model
        self._normalizations = normalizations(model)
        optimizer_variables(model)
        self._traced_with = self._trace_inputs()
        self._seeds = seed_variables(model)
        self._stateful = stateful_layers(model)
        is_replicated = model.distribute_strategy.num_replicas_in_sync > 1
        self._kind: type[Steps] = ReplicatedSteps if is_replicated else Steps
        self._plain_steps = self._kind(model, model.train_step)
        self.test_steps = self._kind(model, model.test_step)
        self.optimizers: Optimizers = Optimizers(model, earlier.optimizers if earlier else None)
        self.private_traces: Any = None
        with model.distribute_strategy.scope():
            self.spare_generator = keras.random.SeedGenerator(0)

    def is_current(self) -> bool:
        """Return whether the cached `tf.function` traces still match the model.

        They go stale when, for example, the model is recompiled or a layer is frozen.
        """
        return list(map(id, self._trace_inputs())) == list(map(id, self._traced_with))

    def train_steps(self, proximal_mu: float) -> Steps:
        # FedProx is traced separately, so that plain training pays nothing for its term.
        if proximal_mu == 0:
            return self._plain_steps
        self._proximal_term.anchor(proximal_mu)
        return self._proximal_steps

    def settle_loss_scale(self, steps: Steps, take_batch: Callable[[], Any]) -> None:
        if self.optimizers.scales and (batch := take_batch()) is not None and rows_in(batch):
            # The trial steps must not depend on the random state that an earlier round has left.
            self.reseed(np.random.default_rng(0))
            self.optimizers.settle_loss_scale(lambda: steps.epoch([batch], 1))
            self._reset_states()

    @contextmanager
    def from_scratch(self) -> Iterator[None]:
        """Isolate the training or evaluation in a `with` block from state that earlier runs left.

        Stateful RNN layers are reset. Within the block, Keras's global seed generator is replaced
        by `spare_generator`, which `reseed` controls.
        """
        self._reset_states()
        # What draws from keras.random without a seed uses the thread's generator.
        before = global_state.get_global_attribute(_GLOBAL_GENERATOR)
        global_state.set_global_attribute(_GLOBAL_GENERATOR, self.spare_generator)
        try:
            yield
        finally:
            global_state.set_global_attribute(_GLOBAL_GENERATOR, before)

    def reseed(self, randomness: np.random.Generator) -> None:
        spare = self.spare_generator.state
        spare.assign(np.array([randomness.spawn(1)[0].integers(2**31), 0], spare.dtype))
        seeds = [np.array([randomness.integers(2**31), 0], v.dtype) for v in self._seeds]
        assign(self._seeds, seeds)

    def _reset_states(self) -> None:
        for layer in self._stateful:
            layer.reset_state()

    def _trace_inputs(self) -> list[Any]:
        constants = [layer.mean for layer in self._normalizations]
        model = self._model
        slots = [variable for each in optimizers_of(model) for variable in each.variables]
        return [*slots, model._compile_config, *model.trainable_variables, *constants]

    @cached_property
    def _proximal_term(self) -> ProximalTerm:
        return ProximalTerm(self._model)

    @cached_property
    def _proximal_steps(self) -> Steps:
        return self._kind(self._model, self._model.train_step, self._proximal_term.applied)
