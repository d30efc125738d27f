"""Refuse a Keras model whose loss DP-SGD would not minimise, because it is no sum over rows.

DP-SGD takes the loss of each row alone. A loss that compares rows, such as Cox's, has nothing to
compare then, and weights that the loss divides by their own sum cancel.

If a batch's loss is a sum or a mean over its rows, then replacing some of them changes it by an
amount that does not depend on the others. That is tried on made-up rows, so the outcome shows no
real one. Privacy does not rest on this trial, which only saves the budget from being wasted.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from sedna_like.errors import SetupError
from sedna_like.weights.layout import Array

_BATCH_ROWS = 6
_MOST_CLASSES = 20
_LARGEST_WHOLE_INPUTS = (99, 9, 2)
"""The bounds that are tried for inputs such as tokens, until the model takes one."""
_ROUNDING_ERRORS = 100

Loss = Callable[[list[Any], Any, Any], list[Any]]
"""A function of trainable weights, a batch and a seed. It returns the batch's loss, and then any
terms in it that may have been computed with less precision."""


def check_loss_is_by_row(loss: Loss, weights: Sequence[Any], row: Any, output_shape: Any) -> None:
    """Raise `SetupError` if a batch's loss is found not to be a sum or a mean over its rows.

    Args:
        weights: The model's trainable weights, which are left as they are.
        row: The `TensorSpec`s of one row's inputs, and of its targets and weights if it has any.
        output_shape: The shape of the model's output, whose last axis may hold classes.
    """
    random = np.random.default_rng(0)
    # A layer that starts at zero would give all rows the same output.
    moved = [
        each.value + tf.cast(random.normal(0, _step_for(each.shape), each.shape), each.dtype)
        for each in weights
    ]
    traced = tf.function(loss, autograph=False)

    def measure(seed: int, batch: Any) -> tuple[float, float]:
        terms = traced(moved, batch, tf.constant(seed))
        values = [np.asarray(term, np.float64).sum() for term in terms]
        sizes = (_precision(t.dtype) * (1 + abs(v)) for t, v in zip(terms, values, strict=True))
        return values[0], _ROUNDING_ERRORS * max(sizes)

    classes = min((output_shape[-1] if output_shape.rank else 0) or 0, _MOST_CLASSES)
    for labels in sorted({0, 2, classes} - {1}):
        for largest in _LARGEST_WHOLE_INPUTS:
            # A model may reject made-up rows, or batches of this size. The trial then says nothing.
            is_mixed = None
            with suppress(Exception):
                is_mixed = _mixes_rows(partial(measure, labels), row, labels, largest, random)
            if is_mixed:
                raise SetupError(
                    "the loss of a batch is not the sum or the mean of its rows' own losses, and "
                    "DP-SGD takes each row alone. Use a loss and layers that compare no rows: not "
                    "a Cox, ranking or contrastive loss, or MixUp. Do not divide by a sum over the "
                    "batch: give Dice an `axis`, and give weights as class_weight or sample "
                    "weights, with a reduction other than mean_with_sample_weight."
                )
            if is_mixed is not None:
                break


def _mixes_rows(
    measure: Callable[[Any], tuple[float, float]],
    row: Any,
    labels: int,
    largest: int,
    random: np.random.Generator,
) -> bool:
    """Return whether the effect on the loss of a batch's other rows depends on its first row.

    Args:
        measure: A function that returns a batch's loss, and a bound on its rounding error.
        labels: The number of whole values that the targets take, or 0 for fractions.
        largest: The largest value of an input that is a whole number.
    """
    count = max(labels, _BATCH_ROWS) + _BATCH_ROWS - 1
    inputs = [
        keras.tree.map_structure(lambda spec: _inputs(spec, count, largest, random), row[0])
        for _ in range(2)
    ]
    rest = [
        keras.tree.map_structure(lambda spec, k=kind: _targets(spec, count, k, random), part)
        for part, kind in zip(row[1:], (labels, 0), strict=False)
    ]
    others = list(range(_BATCH_ROWS - 1))

    def loss_of(first: int, own_inputs: int, other_inputs: int) -> tuple[float, float]:
        x = keras.tree.map_structure(
            lambda *both: np.concatenate([both[own_inputs][[first]], both[other_inputs][others]]),
            *inputs,
        )
        batch = (x, *keras.tree.map_structure(lambda part: part[[first, *others]], rest))
        return measure(keras.tree.map_structure(_as_specified, batch, tuple(row)))

    effects, rounding = [], 0.0
    for first in range(len(others), count):
        (loss, error), (changed, more) = loss_of(first, 0, 0), loss_of(first, 0, 1)
        # A row that the loss ignores, as with ignore_class, only changes the divisor of its mean.
        if math.isfinite(loss - changed) and loss != loss_of(first, 1, 0)[0]:
            effects.append(loss - changed)
            rounding = max(rounding, error, more)
    return bool(effects) and max(effects) - min(effects) > rounding


def _inputs(spec: Any, count: int, largest: int, random: np.random.Generator) -> Array:
    """Make up `count` rows of one input. None holds a 0, which a mask would take for padding."""
    # Each row has a level of its own, since a mean over many values would hardly differ otherwise.
    levels = random.uniform(0.1, 1, (count, *[1] * spec.shape.rank))
    fractions = levels * random.uniform(0.1, 1, (count, *spec.shape))
    return fractions if spec.dtype.is_floating else np.ceil(largest * fractions).astype(int)


def _targets(spec: Any, count: int, labels: int, random: np.random.Generator) -> Array:
    """Make up `count` rows of targets or weights: whole numbers below `labels`, or else fractions.

    Rows with several values hold the same ones in another order. A loss that leaves out padding
    then divides by the same count in every batch.
    """
    is_single = spec.shape.num_elements() == 1
    shape = (count, *spec.shape) if is_single else tuple(spec.shape)
    if labels or not spec.dtype.is_floating:
        values = np.arange(math.prod(shape)).reshape(shape) % (labels or 2)
    else:
        values = random.uniform(0.05, 1, shape)
    return values if is_single else np.stack([np.roll(values, at, 0) for at in range(count)])


def _as_specified(values: Array, spec: Any) -> Any:
    return (
        tf.constant(values.astype(str)) if spec.dtype == tf.string else tf.cast(values, spec.dtype)
    )


def _step_for(shape: Sequence[int]) -> float:
    """Return the deviation of a change to a weight that shows in a layer's output, but is small."""
    return 0.3 / math.sqrt(max(1, math.prod(shape[:-1])))


def _precision(dtype: Any) -> float:
    """Return the spacing of a dtype's numbers near 1. Keras computes losses in float32 at best."""
    return {tf.float16: 2.0**-10, tf.bfloat16: 2.0**-7}.get(dtype, 2.0**-23)
