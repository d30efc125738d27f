"""Turn training data into the batches that a Keras model takes, and predict in batches."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from sedna_like.backend.estimator import check_batch_size
from sedna_like.data.rows import Rows
from sedna_like.data.source import DataSource
from sedna_like.errors import SetupError
from sedna_like.weights.layout import Array

logger = logging.getLogger(__name__)


class KerasRows(Rows):
    """Training rows for a Keras model, which may hold sparse or ragged tensors."""

    @cached_property
    def are_dense(self) -> bool:
        """Whether every batch is made of plain arrays, with no sparse or ragged tensor."""
        return not any(map(_is_composite, keras.tree.flatten(self.parts)))

    @classmethod
    def check_batches(cls, data: Any) -> None:
        super().check_batches(data)
        if isinstance(data, tf.data.Dataset) and data.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise SetupError(
                "The dataset repeats for ever, so an epoch would not end. "
                "Leave out repeat(), or end it with take(STEPS)."
            )
        if isinstance(data, keras.utils.PyDataset) and data.num_batches is None:
            raise SetupError(
                "The PyDataset goes on for ever, so an epoch would not end. Give it num_batches."
            )

    def indexable(self, part: Any) -> Any:
        return part if _is_composite(part) else super().indexable(part)

    def rows_of(self, part: Any, rows: Array) -> Any:
        if isinstance(part, tf.SparseTensor):
            sizes = [1, *part.shape[1:]]
            zeros = [0] * (len(sizes) - 1)
            return tf.sparse.concat(0, [tf.sparse.slice(part, [at, *zeros], sizes) for at in rows])
        return tf.gather(part, rows) if isinstance(part, tf.RaggedTensor) else _as_input(part[rows])


@dataclass(frozen=True)
class MappedBatches:
    """An iterable that applies a function to each batch, and can be run through in every epoch."""

    batches: Any
    function: Callable[[Any], Any]

    def __iter__(self) -> Iterator[Any]:
        return map(self.function, given_batches(self.batches))

    def __len__(self) -> int:
        return len(self.batches)


def given_batches(data: Any) -> Iterator[Any]:
    """Yield the batches of one pass over `data`, which is batched already.

    `data` is a list of batches, a `tf.data.Dataset` or a Keras `PyDataset`.
    """
    if isinstance(data, keras.utils.PyDataset):
        data.on_epoch_begin()
        yield from (data[index] for index in range(data.num_batches))
        data.on_epoch_end()
    else:
        yield from data


def first_batch(data: Any, rows: int = 1) -> Any:
    """Return the first batch of the training data `data`.

    If `data` is not batched yet, that is its first `rows` rows. If it is batched but has no
    batches, return None.
    """
    if isinstance(data, Rows):
        return data.take(np.arange(min(rows, len(data))))
    return next(given_batches(data), None)


def count_batches(data: Any, batch_size: int) -> int:
    if isinstance(data, Rows):
        return math.ceil(len(data) / batch_size)
    try:
        return len(data)
    except TypeError:
        return sum(1 for _ in given_batches(data))


def weighted(
    model: Any, data: Any, class_weight: Mapping[int, float], output_shape: Any = None
) -> Any:
    """Return the data with sample weights that apply `class_weight` to each row or pixel.

    Unless the shape of the model's output is given, the model is run on the first row to find it.
    """
    if not class_weight or (batch := first_batch(data)) is None:
        return data
    x, y, _ = keras.utils.unpack_x_y_sample_weight(batch)
    if y is None or keras.tree.is_nested(y):
        raise SetupError(
            "class_weight needs data with one target. Give (x, y, sample_weight) instead."
        )
    # Class numbers have one axis fewer than the scores for them. One-hot targets have as many.
    outputs = keras.tree.flatten(model(x))[0].shape if output_shape is None else output_shape

    def with_weights(batch: Any) -> Any:
        x, y, given = keras.utils.unpack_x_y_sample_weight(batch)
        labels = np.asarray(y)
        if labels.ndim == len(outputs) - 1 and outputs[-1] == 1:
            # Otherwise Keras would drop the outputs' last axis, and average over the pixels'.
            y = labels[..., np.newaxis]
        elif labels.ndim >= max(2, len(outputs)):
            labels = labels[..., 0].round() if labels.shape[-1] == 1 else labels.argmax(axis=-1)
        weights = np.ones(labels.shape, keras.config.floatx())
        for number, weight in class_weight.items():
            weights[labels == number] = weight
        if given is not None:
            weights *= np.reshape(given, (np.shape(given) + (1,) * labels.ndim)[: labels.ndim])
        return x, y, weights

    return (
        KerasRows(*with_weights(data.parts))
        if isinstance(data, Rows)
        else MappedBatches(data, with_weights)
    )


def warn_of_reshuffling(data: Any) -> None:
    pending = [data] if isinstance(data, tf.data.Dataset) else []
    while pending:
        if getattr(stage := pending.pop(), "_reshuffle_each_iteration", False):
            logger.warning(
                "The dataset shuffles itself, with a state that cannot be set, so a resumed job "
                "will not end with the same bytes. For that, give arrays, which are shuffled by "
                "the job's seed, or shuffle with a seed and reshuffle_each_iteration=False."
            )
            return
        pending += stage._inputs()


def predictions(model: Any, data: Any, batch_size: int) -> Any:
    """Predict in batches like Keras's `model.predict`, but without its 100 ms of start-up."""
    check_batch_size(batch_size)
    inputs = data.x if isinstance(data, DataSource) else data
    if isinstance(data, DataSource) or hasattr(data, "iloc") or hasattr(data, "tocsr"):
        inputs = KerasRows(inputs).parts[0]
    if isinstance(inputs, list) and all(map(np.isscalar, keras.tree.flatten(inputs))):
        inputs = np.asarray(inputs)
    parts = keras.tree.flatten(inputs)
    are_arrays = all(isinstance(getattr(part, "dtype", None), np.dtype) for part in parts)
    if not (parts and are_arrays) or model.distribute_strategy.num_replicas_in_sync > 1:
        return model.predict(inputs, batch_size if are_arrays else None, verbose=0)
    outputs = [
        model.predict_on_batch(
            keras.tree.map_structure(lambda x, i=start: _as_input(x[i : i + batch_size]), inputs)
        )
        for start in range(0, max(1, rows_in(inputs)), batch_size)
    ]
    if len(outputs) == 1:
        return outputs[0]
    return keras.tree.map_structure(lambda *batches: np.concatenate(batches), *outputs)


def rows_in(batch: Any) -> int:
    return int(next(part for part in keras.tree.flatten(batch) if part is not None).shape[0])


def as_tensor(part: Any) -> Any:
    """Convert any kind of array, such as PyTorch's or SciPy's, to a TensorFlow tensor."""
    if part is None or isinstance(part, tf.Tensor) or _is_composite(part):
        return part
    return tf.convert_to_tensor(_as_input(part))


def _is_composite(part: Any) -> bool:
    return isinstance(part, tf.RaggedTensor | tf.SparseTensor)


def _as_input(part: Any) -> Array:
    array = np.asarray(part.toarray() if hasattr(part, "toarray") else part)
    return array.astype(keras.config.floatx(), copy=False) if array.dtype.kind == "f" else array
