"""Manage Keras optimisers across rounds: resets, schedules, loss scaling and the FedProx term."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from sedna_like.backend.estimator import Hyperparameters
from sedna_like.backend.keras.variables import assign, optimizers_of, replaced
from sedna_like.errors import SetupError
from sedna_like.weights.layout import Array

_MOST_HALVINGS = 40
_NEGLIGIBLE_SHARE = 0.1


class Optimizers:
    """A Keras model's optimisers: the compiled one, and any that a custom `train_step` uses."""

    def __init__(self, model: Any, earlier: "Optimizers | None") -> None:
        self._model = model
        outer = optimizers_of(model)
        self._inner = [getattr(each, "inner_optimizer", each) for each in outer]
        self.variables = [variable for each in outer for variable in each.variables]
        self.scales = [each.dynamic_scale for each in outer if hasattr(each, "dynamic_scale")]
        known = earlier._fresh if earlier else {}
        self._fresh: dict[int, Array] = {
            id(v): known[id(v)] if id(v) in known else _compact(v.numpy()) for v in self.variables
        }
        self._scheduled = [
            each
            for each in self._inner
            if isinstance(each._learning_rate, keras.optimizers.schedules.LearningRateSchedule)
        ]
        with model.distribute_strategy.scope():
            self._earlier_steps = tf.Variable(0, dtype=tf.int64, trainable=False)

    @contextmanager
    def round(
        self, hyperparameters: Hyperparameters, is_kept: bool, count_steps: Callable[[], int]
    ) -> Iterator[None]:
        """Prepare a Keras model's optimisers for a training round, which runs in the `with` block.

        After the block, unless `is_kept` is true, any gradients left over from gradient
        accumulation are applied. If the optimiser has Keras's `use_ema` set, the weights are then
        replaced by their moving average, provided that the round had enough steps for the average
        to have moved away from the starting weights.

        Args:
            is_kept: Whether the optimisers keep their state from the last round. Otherwise they are
                reset.
            count_steps: Returns the number of batches in a round, for learning-rate schedules.
        """
        if not is_kept:
            assign(self.variables, [self._fresh[id(variable)] for variable in self.variables])
        if self._scheduled:
            earlier_rounds = 0 if is_kept else max(0, hyperparameters.round_number - 1)
            self._earlier_steps.assign(earlier_rounds * count_steps())
        averaging = [each for each in self._inner[:1] if each.use_ema]
        first_steps = [int(each._iterations.numpy()) for each in averaging]
        with ExitStack() as stack:
            if hyperparameters.learning_rate is not None:
                stack.enter_context(self._learning_rate(hyperparameters.learning_rate))
            # The optimiser's own count stays at 0, since Adam corrects its fresh moments by it.
            for each in self._scheduled:
                shifted = _Shifted(each._learning_rate, self._earlier_steps)
                stack.enter_context(replaced([each], "_learning_rate", shifted))
            yield
            for each in () if is_kept else self._inner:
                self._apply_leftover_gradients(each)
        for each, first in zip(averaging, first_steps, strict=True):
            # As in `fit`, the moving average replaces the weights. After a short round it would
            # still be mostly the round's starting point, and the job would hardly learn.
            if each.ema_momentum ** (int(each._iterations.numpy()) - first) < _NEGLIGIBLE_SHARE:
                self._model.optimizer.finalize_variable_values(self._model.trainable_weights)

    def settle_loss_scale(self, try_step: Callable[[], object]) -> None:
        """Find a mixed-precision loss scale at which gradients do not overflow, before training.

        `try_step` runs one trial training step. It is called until Keras stops lowering the scale,
        and its changes to all other variables are undone. Keras skips a batch each time it halves
        the scale, so without these trials a site with little data could have all of its batches
        skipped.
        """
        scales = self.scales
        kept = {id(scale) for scale in scales}
        others = [v for v in (*self._model.variables, *self.variables) if id(v) not in kept]
        before, first = [v.numpy() for v in others], [scale.numpy() for scale in scales]
        for _ in range(_MOST_HALVINGS):
            tried = [scale.numpy() for scale in scales]
            try_step()
            assign(others, before)
            if all(scale.numpy() >= value for scale, value in zip(scales, tried, strict=True)):
                assign(scales, tried)
                return
        # No scale worked, as for a batch with NaN. A tiny scale would only harm later batches.
        assign(scales, first)

    @contextmanager
    def _learning_rate(self, rate: float) -> Iterator[None]:
        """Set the learning rate of the Keras model's optimiser to `rate`, for a `with` block."""
        variable = self._model.optimizer.learning_rate
        if not isinstance(variable, keras.Variable):
            raise SetupError(
                f"learning_rate is {rate}, but the model's optimiser follows a schedule. "
                "Leave out one of the two."
            )
        compiled = variable.numpy()
        variable.assign(rate)
        try:
            yield
        finally:
            variable.assign(compiled)

    def _apply_leftover_gradients(self, optimizer: Any) -> None:
        """Apply the gradients that a Keras optimiser has accumulated but not yet applied.

        With `gradient_accumulation_steps`, a training round can end between two weight updates. One
        more update is made with the mean of the pending gradients, which would otherwise be lost
        when the optimiser is reset for the next round.
        """
        if not (period := optimizer.gradient_accumulation_steps):
            return
        batches = int(optimizer._iterations.numpy())
        if not (leftover := batches % period):
            return
        # Keras steps on a period's last batch, by (accumulated + gradient) / period.
        sums = optimizer._accumulated_gradients
        assign(sums, [each.numpy() * (period / leftover) for each in sums])
        optimizer._iterations.assign(batches - leftover + period - 1)
        zeros = [tf.zeros(each.shape, each.dtype) for each in sums]
        self._model.distribute_strategy.run(optimizer.apply, args=(zeros,))


class _Shifted(keras.optimizers.schedules.LearningRateSchedule):  # type: ignore[misc]
    """A learning-rate schedule that starts `steps` steps into another schedule."""

    def __init__(self, schedule: Any, steps: Any) -> None:
        self._schedule = schedule
        self._steps = steps

    def __call__(self, step: Any) -> Any:
        return self._schedule(tf.convert_to_tensor(step) + self._steps)


def _compact(value: Array) -> Array:
    """Save memory by replacing an array whose elements are all equal with a broadcast scalar.

    Any other array is returned unchanged.
    """
    if value.size and (value == value.flat[0]).all():
        return np.broadcast_to(value.flat[0], value.shape)
    return value


class ProximalTerm:
    """FedProx's penalty, (mu / 2) * ||w - anchor||^2, added as mu * (w - anchor) to each gradient.

    It wraps the optimiser's `apply`, which every `train_step` calls, custom or not. See Li et al.,
    "Federated Optimization in Heterogeneous Networks" (2020).
    """

    def __init__(self, model: Any) -> None:
        self._optimizer = model.optimizer
        self._weights = model.trainable_weights
        # The replicas' gradients are summed.
        self._replicas = model.distribute_strategy.num_replicas_in_sync
        with model.distribute_strategy.scope():
            self._mu = tf.Variable(0.0, dtype=tf.float64, trainable=False)
            self._anchors = {id(w): tf.Variable(w.numpy(), trainable=False) for w in self._weights}

    def anchor(self, mu: float) -> None:
        """Set FedProx's strength `mu`, and make the current weights the anchor of its penalty."""
        self._mu.assign(mu / self._replicas)
        for weight in self._weights:
            self._anchors[id(weight)].assign(tf.convert_to_tensor(weight))

    @contextmanager
    def applied(self) -> Iterator[None]:
        apply = self._optimizer.apply

        def apply_pulled(grads: Any, trainable_variables: Any = None) -> None:
            pairs = zip(grads, trainable_variables or self._weights, strict=True)
            apply([self._pulled(*pair) for pair in pairs], trainable_variables)

        with replaced([self._optimizer], "apply", apply_pulled):
            yield

    def _pulled(self, gradient: Any, weight: Any) -> Any:
        if gradient is None:
            return None
        distance = tf.convert_to_tensor(weight) - self._anchors[id(weight)]
        pull = self._optimizer.scale_loss(tf.cast(self._mu, distance.dtype) * distance)
        return tf.convert_to_tensor(gradient) + pull
