"""DP-SGD for a `KerasEstimator`: compute each row's gradient separately, clip it, and sum them.

The model is traced for a batch of one row, with its variables as constants, and that trace is
mapped over the rows. So no row can reach another's gradient or change a variable.
"""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from sedna_like.backend.estimator import Hyperparameters
from sedna_like.backend.keras.batches import KerasRows, as_tensor, weighted
from sedna_like.backend.keras.loss_trial import check_loss_is_by_row
from sedna_like.backend.keras.optimizers import ProximalTerm
from sedna_like.backend.keras.steps import STATEFUL_RANDOM, operations_in
from sedna_like.backend.keras.variables import overrides, seed_variables, stateful_layers
from sedna_like.errors import SetupError
from sedna_like.privacy.dpsgd import DpSgd, in_pieces
from sedna_like.weights.layout import Array

_ROWS_AT_ONCE = 1024
_GRADIENT_VALUES_AT_ONCE = 2**20
_WRITING = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign")
_READING_OR_CALLING = (
    *("ReadVariableOp", "ResourceGather", "VariableShape", "VarIsInitializedOp"),
    *("LookupTableFind", "LookupTableSize", "LookupTableExport", "StatelessRandomGet"),
    *("Assert", "CheckNumerics", "Print", "CudnnRNN"),
    *("Case", "If", "While", "StatefulPartitionedCall"),
)
"""The beginnings of the names of those operations that TensorFlow marks as stateful, but that keep
nothing from one row for the next. The functions that they call are checked too."""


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
        # As in float8 training, the "gradient" of such a weight is a statistic of the rows.
        if scales := [each for each in model.trainable_weights if each.overwrite_with_gradient]:
            raise _stateful_model_error(scales[0].path)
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
        # The shape is that of the trace, since running the model on a row could raise for that row.
        output_shape = self._traces_for(self._data).output_shape
        data = weighted(estimator.model, self._data, checked.class_weight, output_shape)
        traces, optimizers = self._traces_for(data), estimator._training.optimizers
        traces.proximal.anchor(checked.proximal_mu)
        with optimizers.round(
            checked, estimator.keep_optimizer, lambda: steps.plan.steps_per_round
        ):
            steps.run(partial(traces.clipped_sum, data, steps), traces.apply)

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
        self._sums: dict[str, _ClippedSum] = {}
        """The function that sums a batch's clipped gradients, by the batch's shapes and dtypes."""
        self.output_shape: Any = None
        """The shape of the model's first output for one row, once a row has been traced."""
        self.proximal = ProximalTerm(model)
        specs = [tf.TensorSpec(weight.shape, _summed_as(weight.dtype)) for weight in self._weights]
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
        check_loss_is_by_row(self._loss, self._weights, row, self.output_shape)
        self._sums[form] = _ClippedSum(one, specs)

    def clipped_sum(self, data: KerasRows, steps: DpSgd, rows: Array, seeds: Array) -> list[Array]:
        function = self._sums[_form_of(data.take(rows[:0]))]
        totals = [np.zeros(weight.shape, _summed_as(weight.dtype)) for weight in self._weights]
        clip = tf.constant(steps.clip, tf.float64)
        for piece, own_seeds in in_pieces(rows, seeds, function.most_rows):
            batch = tf.nest.map_structure(as_tensor, data.take(piece))
            sums, non_finite = function(batch, as_tensor(own_seeds), clip)
            steps.count_non_finite(int(non_finite))
            for total, part in zip(totals, sums, strict=True):
                total += np.asarray(part)
        return totals

    def _gradients(self, row: Any, seed: Any) -> list[tuple[Any, ...]]:
        """Return the loss gradients of one training example, with one entry per trainable weight.

        Each entry is a tuple. It holds either the gradient itself, or two vectors whose outer
        product is the gradient.
        """
        batch = tf.nest.map_structure(lambda part: part[None], row)
        weights = [tf.convert_to_tensor(each.value) for each in self._weights]
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss, *_ = self._loss(weights, batch, seed)
        gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
        return [_factored(_vectorisable(_dense(gradient))) for gradient in gradients]

    def _loss(self, weights: list[Any], batch: Any, seed: Any) -> list[Any]:
        """Return a batch's training loss, and then the terms in it that the layers have added.

        `weights` stand in for the trainable weights, and `seed` decides what random layers draw.
        """
        model = self._model
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        values = dict(zip(map(id, self._weights), weights, strict=True))
        values |= {
            id(w): tf.convert_to_tensor(w.value) for w in model.weights if id(w) not in values
        }
        state = [(each, values[id(each)]) for each in model.weights]
        for index, each in enumerate(self._seeds):
            state.append((each, tf.cast(tf.stack([seed, index << 16]), each.dtype)))
        # This scope records assignments to variables and does not carry them out.
        with keras.StatelessScope(state, collect_losses=True) as scope:
            outputs = model(x, training=True) if model._call_has_training_arg else model(x)
            loss = model._compute_loss(x, y, outputs, sample_weight, training=True)
        for each in model.weights:
            if scope.get_current_value(each) is not values[id(each)]:
                raise _stateful_model_error(each.path)
        if self.output_shape is None:
            self.output_shape = keras.tree.flatten(outputs)[0].shape
        return [loss, *scope.losses]

    def _apply(self, gradients: list[Any]) -> None:
        optimizer, pairs = self._model.optimizer, zip(gradients, self._weights, strict=True)
        scaled = [optimizer.scale_loss(tf.cast(each, weight.dtype)) for each, weight in pairs]
        with self.proximal.applied():
            optimizer.apply(scaled, self._weights)


class _ClippedSum:
    """Sums a batch's clipped gradients: vectorised where that is safe and works, or in a loop.

    Args:
        gradients_of: The traced function that gives the gradients of one row, with its seed.
        specs: The `TensorSpec`s of a batch.
    """

    def __init__(self, gradients_of: Any, specs: Any) -> None:
        signature = specs, tf.TensorSpec([None], tf.int32), tf.TensorSpec((), tf.float64)
        trace = partial(tf.function, input_signature=signature, autograph=False)
        self._looped = trace(partial(_clipped_sum, partial(_looped, gradients_of)))
        self._vectorised = None
        # TensorFlow vectorises a segment sum by numbering all rows' segments in one run, without a
        # check, so a row with too large a segment id would add to the next row's result.
        if not any("Segment" in kind for kind in operations_in(gradients_of.graph)):
            # It cannot vectorise some sound models, such as a recurrent layer with a mask.
            with suppress(Exception):
                vectorised = trace(partial(_clipped_sum, partial(_vectorised, gradients_of)))
                self._vectorised = vectorised.get_concrete_function()
        parts = tf.nest.flatten(gradients_of.structured_outputs)
        values = sum(part.shape.num_elements() or 0 for part in parts)
        self.most_rows = min(_ROWS_AT_ONCE, 1 + _GRADIENT_VALUES_AT_ONCE // values)
        """The most rows to pass in one call."""

    def __call__(self, batch: Any, seeds: Any, clip: Any) -> Any:
        if self._vectorised is not None:
            # This also fails if the rows' tensors differ in shape, as those of split texts do.
            with suppress(tf.errors.OpError):
                return self._vectorised(batch, seeds, clip)
        return self._looped(batch, seeds, clip)


def _clipped_sum(gradients_of_rows: Any, batch: Any, seeds: Any, clip: Any) -> Any:
    """Return the sums of a batch's clipped gradients, and how many of those were not finite."""
    gradients = gradients_of_rows((batch, seeds))
    squares = tf.add_n([math.prod(map(_squared_norms, parts)) for parts in gradients])
    is_finite = tf.math.is_finite(squares)
    factors = tf.where(is_finite, clip / tf.maximum(tf.sqrt(squares), clip), 0)
    sums = []
    for given in gradients:
        parts = [tf.cast(part, _summed_as(part.dtype)) for part in given]
        shares = tf.reshape(
            tf.cast(factors, parts[0].dtype), [-1, *[1] * (parts[0].shape.rank - 1)]
        )
        shortened = tf.math.multiply_no_nan(parts[-1], shares)
        if len(parts) == 1:
            sums.append(tf.reduce_sum(shortened, 0))
        else:
            inputs = tf.where(is_finite[:, None], parts[0], 0)
            sums.append(tf.matmul(inputs, shortened, transpose_a=True))
    return sums, tf.math.count_nonzero(~is_finite)


def _summed_as(dtype: Any) -> str:
    """Return the dtype in which gradients are clipped, summed and noised, float32 at the least."""
    # In half precision, one row could move the rounded sum by more than the clip.
    return "float64" if tf.as_dtype(dtype) == tf.float64 else "float32"


def _vectorised(function: Any, rows: Any) -> Any:
    # TensorFlow warns of each operation that it cannot vectorise.
    (logger := tf.get_logger()).addFilter(_is_no_fallback)
    try:
        return tf.vectorized_map(lambda row: function(*row), rows)
    finally:
        logger.removeFilter(_is_no_fallback)


def _looped(function: Any, rows: Any) -> Any:
    specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, function.structured_outputs)
    return tf.map_fn(lambda row: function(*row), rows, fn_output_signature=specs)


def _dense(gradient: Any) -> Any:
    """Convert an embedding's sparse gradient to a tensor, without the usual segment sum."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    shape = tf.cast(gradient.dense_shape, gradient.indices.dtype)
    return tf.scatter_nd(gradient.indices[:, None], gradient.values, shape)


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
    for kind in sorted(kinds):
        is_stateful = getattr(op_def_registry.get(kind), "is_stateful", False)
        if "PyFunc" in kind or (is_stateful and not kind.startswith(_READING_OR_CALLING)):
            raise SetupError(
                f"the model runs the operation {kind}, which could carry something from one row to "
                "the next. Write that part with keras.ops and keras.random, or do it to the data "
                "beforehand."
            )


def _stateful_model_error(name: str) -> SetupError:
    return SetupError(
        f"the model changes {name} as it reads rows, and no noise would hide that. Freeze a "
        "BatchNormalization or use LayerNormalization, and leave out SpectralNormalization, float8 "
        "and stateful=True."
    )


def _is_no_fallback(record: logging.LogRecord) -> bool:
    return "a while_loop" not in str(record.msg)
