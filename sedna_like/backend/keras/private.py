"""DP-SGD for a `KerasEstimator`: compute each row's gradient separately, clip it, and sum them."""

import logging
import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from sedna_like.backend.estimator import Hyperparameters
from sedna_like.backend.keras.batches import KerasRows, as_tensor, weighted
from sedna_like.backend.keras.optimizers import ProximalTerm
from sedna_like.backend.keras.steps import STATEFUL_RANDOM, operations_in
from sedna_like.backend.keras.variables import overrides, seed_variables, stateful_layers
from sedna_like.errors import SetupError
from sedna_like.privacy.dpsgd import DpSgd
from sedna_like.weights.layout import Array

_ROWS_AT_ONCE = 1024
_GRADIENT_VALUES_AT_ONCE = 2**20
_WRITING = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign")


class PrivateKerasTraining:
    """Trains a `KerasEstimator` by DP-SGD, or refuses a model or data that does not allow it."""

    def __init__(self, estimator: Any, data: Any) -> None:
        model, self._data = estimator.model, KerasRows.of(data)
        if not (isinstance(self._data, KerasRows) and self._data.are_dense):
            raise SetupError(
                "the data is in batches, or ragged, so its rows cannot be sampled one by one. Give "
                "a DataSource, or arrays as (x, y)."
            )
        if overrides(model, "train_step"):
            raise SetupError("the model has a train_step of its own. Use compute_loss instead.")
        if stateful := stateful_layers(model):
            raise _stateful_model_error(stateful[0].name)
        if model.distribute_strategy.num_replicas_in_sync > 1:
            raise SetupError("the model is spread over several devices. Train on one.")
        self._estimator = estimator
        self.rows = len(self._data)
        self._traces_for(self._data)

    def content(self) -> Iterator[Array]:
        for start in range(0, self.rows, _ROWS_AT_ONCE):
            rows = np.arange(start, min(start + _ROWS_AT_ONCE, self.rows))
            yield from keras.tree.flatten(self._data.take(rows))

    def train(self, steps: DpSgd, hyperparameters: Mapping[str, Any]) -> None:
        estimator = self._estimator
        checked = Hyperparameters.of(hyperparameters, estimator.schema.classes)
        data = weighted(estimator.model, self._data, checked.class_weight)
        traces, optimizers = self._traces_for(data), estimator._training.optimizers
        traces.proximal.anchor(checked.proximal_mu)
        with optimizers.round(
            checked, estimator.keep_optimizer, lambda: steps.plan.steps_per_round
        ):
            steps.run(partial(traces.clipped_sum, data, steps.clip), traces.apply)

    def _traces_for(self, data: KerasRows) -> "_Traces":
        training = self._estimator._training
        # Cache the traces in the training state, which simulated workers share until the model
        # changes.
        if training.private_traces is None:
            training.private_traces = _Traces(self._estimator.model, training.spare_generator)
        traces: _Traces = training.private_traces
        # Trace on an empty batch, so that a refusal reveals nothing about the rows.
        with training.from_scratch():
            traces.prepare(data.take(np.arange(0)))
        return traces


class _Traces:
    """A Keras model's `tf.function`s for DP-SGD: summing clipped gradients, and applying a step."""

    def __init__(self, model: Any, spare_generator: Any) -> None:
        self._model = model
        self._weights = model.trainable_weights
        self._seeds = [*seed_variables(model), spare_generator.state]
        self._sums: dict[str, tuple[Any, int]] = {}
        """A cache of the traced functions that sum a batch's clipped per-row gradients for DP-SGD.
        A key describes the batch's shapes and dtypes. Its value is the function, and the maximum
        number of rows to pass in one call."""
        self.proximal = ProximalTerm(model)
        specs = [tf.TensorSpec(weight.shape, weight.dtype) for weight in self._weights]
        self.apply = tf.function(self._apply, input_signature=[specs], autograph=False)

    def prepare(self, no_rows: Any) -> None:
        if (form := _form_of(no_rows)) in self._sums:
            return
        specs = tf.nest.map_structure(
            lambda part: tf.TensorSpec((None, *part.shape[1:]), as_tensor(part).dtype), no_rows
        )
        row = tf.nest.map_structure(lambda spec: tf.TensorSpec(spec.shape[1:], spec.dtype), specs)
        one = tf.function(self._gradients, autograph=False)
        one = one.get_concrete_function(row, tf.TensorSpec((), tf.int32))
        _check_operations(operations_in(one.graph))
        values = sum(
            part.shape.num_elements() or 0 for part in tf.nest.flatten(one.structured_outputs)
        )
        function = tf.function(partial(_clipped_sum, one), autograph=False).get_concrete_function(
            specs, tf.TensorSpec([None], tf.int32), tf.TensorSpec((), tf.float64)
        )
        self._sums[form] = function, min(_ROWS_AT_ONCE, 1 + _GRADIENT_VALUES_AT_ONCE // values)

    def clipped_sum(self, data: KerasRows, clip: float, rows: Array, seeds: Array) -> list[Array]:
        function, at_once = self._sums[_form_of(data.take(rows[:0]))]
        totals = [np.zeros(weight.shape, weight.dtype) for weight in self._weights]
        pieces = math.ceil(len(rows) / at_once)
        for piece in range(pieces):
            batch = data.take(rows[piece::pieces]), seeds[piece::pieces]
            sums = function(*tf.nest.map_structure(as_tensor, batch), tf.constant(clip, tf.float64))
            for total, part in zip(totals, sums, strict=True):
                total += np.asarray(part)
        return totals

    def _gradients(self, row: Any, seed: Any) -> list[tuple[Any, ...]]:
        """Return the loss gradients of one training example, with one entry per trainable weight.

        Each entry is a tuple. It holds either the gradient itself, or two vectors whose outer
        product is the gradient.
        """
        model = self._model
        batch = tf.nest.map_structure(lambda part: part[None], row)
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        values = {id(each): tf.convert_to_tensor(each) for each in model.weights}
        weights = [values[id(each)] for each in self._weights]
        state = [(each, values[id(each)]) for each in model.weights]
        for index, each in enumerate(self._seeds):
            state.append((each, tf.cast(tf.stack([seed, index << 16]), each.dtype)))
        # This scope records assignments to variables and does not carry them out.
        with keras.StatelessScope(state, collect_losses=True) as scope, tf.GradientTape() as tape:
            tape.watch(weights)
            outputs = model(x, training=True) if model._call_has_training_arg else model(x)
            loss = model._compute_loss(x, y, outputs, sample_weight, training=True)
        for each in model.weights:
            if scope.get_current_value(each) is not values[id(each)]:
                raise _stateful_model_error(each.path)
        gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
        return [_factored(_vectorisable(tf.convert_to_tensor(gradient))) for gradient in gradients]

    def _apply(self, gradients: list[Any]) -> None:
        optimizer = self._model.optimizer
        with self.proximal.applied():
            optimizer.apply([optimizer.scale_loss(each) for each in gradients], self._weights)


def _clipped_sum(gradients_of: Any, batch: Any, seeds: Any, clip: Any) -> list[Any]:
    gradients = _for_each_row(gradients_of, (batch, seeds))
    squares = tf.add_n([math.prod(map(_squared_norms, parts)) for parts in gradients])
    is_finite = tf.math.is_finite(squares)
    factors = tf.where(is_finite, clip / tf.maximum(tf.sqrt(squares), clip), 0)
    sums = []
    for parts in gradients:
        shares = tf.reshape(
            tf.cast(factors, parts[0].dtype), [-1, *[1] * (parts[0].shape.rank - 1)]
        )
        shortened = tf.math.multiply_no_nan(parts[-1], shares)
        if len(parts) == 1:
            sums.append(tf.reduce_sum(shortened, 0))
        else:
            inputs = tf.where(is_finite[:, None], parts[0], 0)
            sums.append(tf.matmul(inputs, shortened, transpose_a=True))
    return sums


def _for_each_row(function: Any, rows: Any) -> Any:
    # TensorFlow warns of each operation that it cannot vectorise.
    (logger := tf.get_logger()).addFilter(_is_no_fallback)
    try:
        return tf.vectorized_map(lambda row: function(*row), rows)
    except (TypeError, ValueError, NotImplementedError):
        # As for a recurrent layer with a mask. One row has been traced, so the model is sound.
        specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, function.structured_outputs)
        return tf.map_fn(lambda row: function(*row), rows, fn_output_signature=specs)
    finally:
        logger.removeFilter(_is_no_fallback)


def _vectorisable(gradient: Any) -> Any:
    """Rewrite the gradient of a convolution's kernel as an einsum, to speed up DP-SGD.

    TensorFlow can vectorise an einsum over the rows of a batch. The usual gradient operation,
    `Conv2DBackpropFilter`, would run once for each row and take ten times as long. Any other
    gradient is returned unchanged.
    """
    op = gradient.op
    if op.type == "AddN":  # with a regulariser's
        return tf.add_n([_vectorisable(each) for each in op.inputs])
    if op.type == "Reshape":  # of a Conv1D
        return tf.reshape(_vectorisable(op.inputs[0]), op.inputs[1])
    if op.type != "Conv2DBackpropFilter" or op.get_attr("data_format") != b"NHWC":
        return gradient
    patches, _, outputs = op.inputs
    is_known = all(each.shape.is_fully_defined() for each in (patches, outputs, gradient))
    if not is_known or patches.shape[3] != gradient.shape[2] or op.get_attr("explicit_paddings"):
        return gradient
    for axis in (2, 1):
        starts = np.arange(outputs.shape[axis]) * op.get_attr("strides")[axis]
        offsets = np.arange(gradient.shape[axis - 1]) * op.get_attr("dilations")[axis]
        margin = max(0, starts[-1] + offsets[-1] + 1 - patches.shape[axis])
        padding = np.zeros((patches.shape.rank, 2), np.int32)
        padding[axis] = margin // 2, margin - margin // 2
        patches = tf.gather(tf.pad(patches, padding), starts[:, None] + offsets, axis=axis)
    return tf.einsum("nhiwjc,nhwo->ijco", patches, outputs)


def _factored(gradient: Any) -> tuple[Any, ...]:
    """Split one example's gradient of a dense kernel into two vectors, whose outer product it is.

    The gradient's norm is then cheap to compute, as the product of the two vectors' norms
    (Goodfellow, "Efficient Per-Example Gradient Computations", 2015). Any other gradient, such as
    that of a weight which is used twice, is returned unsplit, in a tuple of one.
    """
    op = gradient.op
    if op.type == "MatMul" and op.get_attr("transpose_a") and not op.get_attr("transpose_b"):
        inputs, outputs = op.inputs
        if inputs.shape[0] == 1:
            return inputs[0], outputs[0]
    return (gradient,)


def _squared_norms(rows: Any) -> Any:
    # In float64, where the square of a float32 can neither overflow nor vanish.
    return tf.reduce_sum(tf.square(tf.cast(rows, tf.float64)), list(range(1, rows.shape.rank)))


def _form_of(no_rows: Any) -> str:
    return str(tf.nest.map_structure(lambda part: (part.shape, part.dtype.str), no_rows))


def _check_operations(kinds: set[str]) -> None:
    if any(kind.startswith(_WRITING) for kind in kinds):
        raise _stateful_model_error("a tf.Variable")
    if any(kind.startswith(STATEFUL_RANDOM) for kind in kinds):
        raise SetupError("the model draws from tf.random, which is no secret. Use keras.random.")


def _stateful_model_error(name: str) -> SetupError:
    return SetupError(
        f"the model changes {name} as it reads rows, and no noise would hide that. Freeze a "
        "BatchNormalization or use LayerNormalization, and give no layer stateful=True."
    )


def _is_no_fallback(record: logging.LogRecord) -> bool:
    return "a while_loop" not in str(record.msg)
