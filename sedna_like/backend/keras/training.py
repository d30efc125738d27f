"""What training one compiled model keeps between calls: its traces and its first state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import keras
import numpy as np
from keras.src.backend.common import global_state

from sedna_like.backend.keras.batches import rows_in
from sedna_like.backend.keras.optimizers import Optimizers
from sedna_like.backend.keras.proximal import ProximalTerm
from sedna_like.backend.keras.replicas import ReplicatedSteps
from sedna_like.backend.keras.steps import Steps
from sedna_like.backend.keras.variables import (
    assign,
    normalizations,
    optimizer_variables,
    optimizers_of,
    seed_variables,
    stateful_layers,
)

_GLOBAL_GENERATOR = "global_seed_generator"


class Training:
    """The traced steps and the first state of one compiled model."""

    def __init__(self, model: Any, earlier: "Training | None") -> None:
        self._model = model
        self._normalizations = normalizations(model)
        optimizer_variables(model)
        self._traced_with = self._ingredients()
        self._seeds = seed_variables(model)
        self._stateful = stateful_layers(model)
        is_replicated = model.distribute_strategy.num_replicas_in_sync > 1
        self._kind: type[Steps] = ReplicatedSteps if is_replicated else Steps
        self._plain_steps = self._kind(model, model.train_step)
        self.test_steps = self._kind(model, model.test_step)
        self.optimizers: Optimizers = Optimizers(model, earlier.optimizers if earlier else None)
        with model.distribute_strategy.scope():
            self._spare_generator = keras.random.SeedGenerator(0)

    def is_current(self) -> bool:
        """False once the model has been compiled again, a layer frozen or a constant replaced."""
        return list(map(id, self._ingredients())) == list(map(id, self._traced_with))

    def train_steps(self, proximal_mu: float) -> Steps:
        # A trace of its own, so that plain training pays neither time nor memory for the term.
        if proximal_mu == 0:
            return self._plain_steps
        self._proximal_term.anchor(proximal_mu)
        return self._proximal_steps

    def settle_loss_scale(self, steps: Steps, take_batch: Callable[[], Any]) -> None:
        if self.optimizers.scales and (batch := take_batch()) is not None and rows_in(batch):
            # The tries must not depend on the noise that an earlier round has left either.
            self.reseed(np.random.default_rng(0))
            self.optimizers.settle_loss_scale(lambda: steps.epoch([batch], 1))
            self._reset_states()

    @contextmanager
    def from_scratch(self) -> Iterator[None]:
        """Shut out the state of earlier calls that Keras keeps outside the model's variables."""
        self._reset_states()
        # What draws from keras.random without a seed uses the thread's generator.
        before = global_state.get_global_attribute(_GLOBAL_GENERATOR)
        global_state.set_global_attribute(_GLOBAL_GENERATOR, self._spare_generator)
        try:
            yield
        finally:
            global_state.set_global_attribute(_GLOBAL_GENERATOR, before)

    def reseed(self, randomness: np.random.Generator) -> None:
        spare = self._spare_generator.state
        spare.assign(np.array([randomness.spawn(1)[0].integers(2**31), 0], spare.dtype))
        seeds = [np.array([randomness.integers(2**31), 0], v.dtype) for v in self._seeds]
        assign(self._seeds, seeds)

    def _reset_states(self) -> None:
        for layer in self._stateful:
            layer.reset_state()

    def _ingredients(self) -> list[Any]:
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
