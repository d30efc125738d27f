"""Hand data to a Keras step in the form that it takes."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from sedna_like.data.source import DataSource, as_source
from sedna_like.weights.layout import Array


class Rows:
    """A `DataSource` from which any rows can be taken as one batch."""

    def __init__(self, source: DataSource) -> None:
        self._count = len(source)
        self._parts = tuple(_indexable(part) for part in source if part is not None)

    def __len__(self) -> int:
        return self._count

    def take(self, rows: Array) -> Any:
        return keras.tree.map_structure(lambda part: _as_input(part[rows]), self._parts)


def as_rows(data: Any) -> Any:
    """Return `Rows`, unless the data is in batches already."""
    data = as_source(data)
    if isinstance(data, np.ndarray):
        data = DataSource(data)
    return Rows(data) if isinstance(data, DataSource) else data


def given_batches(data: Any) -> Iterator[Any]:
    """Yield one epoch of data that is in batches already."""
    if isinstance(data, keras.utils.PyDataset):
        data.on_epoch_begin()
        yield from (data[index] for index in range(len(data)))
        data.on_epoch_end()
    else:
        yield from data


def first_inputs(data: Any) -> Any:
    """Return a batch of inputs to build a model with, or None if there is none to spare."""
    data = as_rows(data)
    if isinstance(data, Rows):
        batch = data.take(np.arange(1)) if len(data) else None
    else:
        batch = None if isinstance(data, Iterator) else next(given_batches(data), None)
    return None if batch is None else keras.utils.unpack_x_y_sample_weight(batch)[0]


def rows_in(batch: Any) -> int:
    return int(keras.tree.flatten(batch)[0].shape[0])


def _indexable(part: Any) -> Any:
    if isinstance(part, dict):
        return {name: _indexable(item) for name, item in part.items()}
    if isinstance(part, tuple):
        return tuple(_indexable(item) for item in part)
    # What has a shape but is no array, such as images that are read on demand, stays as it is.
    return np.asarray(part) if hasattr(part, "__array__") or not hasattr(part, "shape") else part


def _as_input(part: Any) -> Array:
    array = np.asarray(part)
    return array.astype(keras.config.floatx(), copy=False) if array.dtype.kind == "f" else array
