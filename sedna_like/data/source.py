"""`DataSource`, a site's rows in memory, and the precision in which a table's numbers are held."""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from sedna_like.errors import SetupError
from sedna_like.weights.layout import Array

EXACT_IN_FLOAT32 = 2**24
"""Beyond this, float32 skips whole numbers."""

_NARROW = 1000
"""Numbers this many times as large as their spread differ only in float32's last four digits."""


@dataclass(frozen=True, eq=False, repr=False)
class DataSource:
    """Inputs `x` and targets `y`, row by row. It unpacks like a pair: `x, y = source`.

    `len()` counts the rows, which must be as many in each.
    """

    x: Any
    """An array, a DataFrame or a list of rows. For several inputs, a tuple or a dict of them."""
    y: Any = None
    """The targets, in the same forms. A job turns text labels into class numbers."""
    _: KW_ONLY
    columns: tuple[str, ...] | None = None
    """The names of a table's columns, by which sites match them. A DataFrame brings its own."""
    categories: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The texts of each text column. There, `x` holds the index of each row's text."""
    label_columns: tuple[str, ...] = ()
    """The names of the table's columns from which `y` was read."""
    fill_values: Mapping[str, float] = field(default_factory=dict)
    """For each column of numbers that had empty cells, the number that `load` filled them with."""

    def __post_init__(self) -> None:
        if _is_list_of_parts(self.x, self.y):
            object.__setattr__(self, "x", tuple(self.x))
        if _is_list_of_parts(self.y, self.x):
            object.__setattr__(self, "y", tuple(self.y))
        counts = _row_counts(self.x) + ([] if self.y is None else _row_counts(self.y))
        if len(set(counts)) != 1:
            raise SetupError(
                f"The inputs and targets have {', '.join(map(str, counts))} rows. "
                "Give each input one target."
            )
        if self.columns is not None:
            object.__setattr__(self, "columns", tuple(self.columns))
        shape = getattr(self.x, "shape", None)
        if self.columns and shape is not None and shape[-1] != len(self.columns):
            raise SetupError(
                f"The inputs have {shape[-1]} columns, but {len(self.columns)} are named. "
                "Give each column one name."
            )

    def __len__(self) -> int:
        return _row_counts(self.x)[0]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.x, self.y))

    def __repr__(self) -> str:
        return f"DataSource({len(self)} rows)"


class MeanFilledSource(DataSource):
    """A table whose empty cells took its own column means, which differential privacy refuses."""


def as_source(data: Any) -> Any:
    """Turn an `(x, y)` pair into a `DataSource`, and pass anything else through."""
    if isinstance(data, tuple) and len(data) == 2 and _has_rows(data[0]):
        return DataSource(*data) if data[1] is None or _has_rows(data[1]) else data
    return data


def _is_list_of_parts(parts: Any, other: Any) -> bool:
    """Say whether `parts` lists a model's several inputs or targets, and not its rows."""
    if not isinstance(parts, list) or not parts or other is None:
        return False
    rows = _row_counts(other)[0]
    return len(parts) != rows and all(getattr(part, "shape", ())[:1] == (rows,) for part in parts)


def _has_rows(part: Any) -> bool:
    # Indexing rules out a tf.data.Dataset, whose len() counts batches.
    return hasattr(part, "__getitem__") and not isinstance(part, str | bytes)


def _row_counts(part: Any) -> list[int]:
    if isinstance(part, Mapping):
        part = tuple(part.values())
    if isinstance(part, tuple):
        return [count for item in part for count in _row_counts(item)]
    try:
        return [int(part.shape[0]) if hasattr(part, "shape") else len(part)]
    except (TypeError, IndexError):
        raise SetupError(
            f"The data holds a {type(part).__name__} without rows. Give arrays or lists."
        ) from None


def needs_float64(column: Array) -> bool:
    """Say whether float32 would round a column's large numbers, or merge its close ones."""
    low, high = float(column.min()), float(column.max())
    largest = max(-low, high)
    if largest > EXACT_IN_FLOAT32:
        return bool((column.astype(np.float32) != column).any())
    if low == high or largest <= _NARROW * (high - low):
        return False
    return len(np.unique(column.astype(np.float32))) < len(np.unique(column))


def is_scaled_in_float64(mean: float, deviation: float) -> bool:
    """Say whether a column is standardised in float64, because float32 would lose its spread.

    Other columns are rounded to float32 first, so that a file and an array give the same inputs.
    """
    return abs(mean) > min(EXACT_IN_FLOAT32, _NARROW * deviation)
