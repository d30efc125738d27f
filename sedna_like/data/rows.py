"""Take rows by number from training data, in whichever form the user gave it."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sedna_like.data.images import Images
from sedna_like.data.source import DataSource, as_source
from sedna_like.errors import InputError, SetupError


class Rows:
    """A training data set (inputs, targets, sample weights) that yields batches by row index.

    The inputs, targets and weights are converted to NumPy arrays, unless they are read on demand,
    as `Images` are. Each ML framework has a subclass that also leaves that framework's own tensors
    and data sets unconverted.
    """

    def __init__(self, x: Any, y: Any = None, sample_weight: Any = None) -> None:
        if y is None and sample_weight is not None:
            raise SetupError("The data has sample weights but no targets. Give (x, y, weights).")
        given = tuple(part for part in (x, y, sample_weight) if part is not None)
        self._count = len(DataSource(given))
        self.parts = _for_each_part(self.indexable, given)

    def __len__(self) -> int:
        return self._count

    @classmethod
    def of(cls, data: Any) -> Any:
        """Wrap training data in `Rows`, or return it unchanged if it is in batches already.

        Raises `InputError` for what would be mistaken for batches, such as a path or `[x, y]`.
        """
        data = as_source(data)
        if isinstance(data, DataSource) or (isinstance(data, tuple) and 0 < len(data) <= 3):
            return cls(*data)
        if isinstance(data, Mapping) or hasattr(data, "shape"):
            return cls(data)
        cls.check_batches(data)
        return data

    @classmethod
    def check_batches(cls, data: Any) -> None:
        """Raise `InputError` if training data cannot be iterated as batches in every epoch.

        That rules out a path, a one-shot iterator, and a list whose items are not batches.
        """
        if isinstance(data, str | Path):
            raise InputError(
                f"The data is the path {data}. Read it with sedna_like.data.load(path, label=...)."
            )
        if isinstance(data, Iterator):
            raise SetupError(
                f"The data is a {type(data).__name__}, which would be empty after one epoch. "
                "Give arrays, a list of batches, or one of your framework's data sets."
            )
        if isinstance(data, list | tuple) and len(data) != sum(map(_is_batch, data)):
            raise SetupError(
                "The data is a list, which stands for batches, but its items are not (x, y) pairs "
                "of arrays. Give inputs and targets as a tuple: (x, y), not [x, y]."
            )

    def take(self, rows: Any) -> Any:
        """Return a batch of the data set's rows at the indices `rows`.

        The batch is a tuple of the inputs, and of the targets and sample weights if there are any.
        """
        return _for_each_part(lambda part: self.rows_of(part, rows), self.parts)

    def indexable(self, part: Any) -> Any:
        """Convert a data set's inputs or targets to a form that can be indexed by row numbers.

        That is a NumPy array, except for a sparse matrix and for data that is read on demand.
        """
        if hasattr(part, "tocsr"):
            return part.tocsr()
        if hasattr(part, "iloc") and part.ndim == 2 and all(t.kind in "biuf" for t in part.dtypes):
            # A DataFrame with booleans beside numbers would give an array of objects.
            array = part.to_numpy()
            return array.astype(np.float64) if array.dtype == object else array
        is_read_on_demand = hasattr(part, "shape") and not hasattr(part, "__array__")
        return part if is_read_on_demand else np.asarray(part)

    def rows_of(self, part: Any, rows: Any) -> Any:
        """Return the rows at the indices `rows` from `part`, an array of inputs or targets.

        `part` must have been converted by `indexable`.
        """
        return part[rows]


def take_rows(data: Any, rows: Any) -> Any:
    """Return some rows of inputs or targets. Lists, DataFrames and images keep their type."""

    def take(part: Any) -> Any:
        if isinstance(part, Images):
            return part.subset(rows)
        if isinstance(part, list):
            return [part[row] for row in rows]
        return part.iloc[rows] if hasattr(part, "iloc") else np.asarray(part)[rows]

    return None if data is None else _for_each_part(take, data)


def _for_each_part(function: Callable[[Any], Any], data: Any) -> Any:
    """Apply `function` to each array in nested tuples and dicts, and keep the nesting.

    A list counts as one array of rows, and is passed to `function` whole.
    """
    if isinstance(data, Mapping):
        return {name: _for_each_part(function, part) for name, part in data.items()}
    if isinstance(data, tuple):
        return tuple(_for_each_part(function, part) for part in data)
    return function(data)


def _is_batch(item: Any) -> bool:
    """Say whether `item` looks like a batch: a dict, or up to three arrays such as (x, y)."""
    if not isinstance(item, tuple | list):
        return isinstance(item, Mapping)
    return len(item) <= 3 and not any(map(np.isscalar, item)) and _holds_array(item)


def _holds_array(part: Any) -> bool:
    if isinstance(part, tuple | list):
        return any(map(_holds_array, part))
    return not np.isscalar(part)
