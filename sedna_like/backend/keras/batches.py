"""Cut data into the batches that a Keras step takes."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from sedna_like.data.source import DataSource, as_source
from sedna_like.errors import InputError


def batches_of(
    data: Any, batch_size: int, shuffler: np.random.Generator | None = None
) -> Iterator[Any]:
    """Yield one epoch. Data that is not a `DataSource` is taken to be in batches already."""
    data = as_source(data)
    if isinstance(data, np.ndarray):
        data = DataSource(data)
    if isinstance(data, keras.utils.PyDataset):
        yield from (data[index] for index in range(len(data)))
        data.on_epoch_end()
    elif isinstance(data, DataSource):
        if not isinstance(batch_size, int) or batch_size < 1:
            raise InputError(f"batch_size is {batch_size!r}. Give a whole number above 0.")
        arrays = tuple(_as_arrays(part) for part in data if part is not None)
        # fit(shuffle=True) would repeat one order in every epoch of every round.
        order = shuffler.permutation(len(data)) if shuffler else np.arange(len(data))
        for start in range(0, len(data), batch_size):
            rows = order[start : start + batch_size]
            yield keras.tree.map_structure(lambda array, rows=rows: array[rows], arrays)
    else:
        yield from data


def rows_in(batch: Any) -> int:
    return int(keras.tree.flatten(batch)[0].shape[0])


def _as_arrays(part: Any) -> Any:
    if isinstance(part, dict):
        return {name: _as_arrays(item) for name, item in part.items()}
    if isinstance(part, tuple):
        return tuple(_as_arrays(item) for item in part)
    array = np.asarray(part)
    return array.astype(keras.config.floatx(), copy=False) if array.dtype.kind == "f" else array
