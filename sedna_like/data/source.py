"""`DataSource`, a site's rows in memory, and how to find columns, numbers and labels in them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from sedna_like.errors import InputError, SetupError
from sedna_like.weights.layout import Array

EXACT_IN_FLOAT32 = 2**24
"""The size up to which float32 can represent every integer exactly."""

_NARROW = 1000
"""The ratio of a column's magnitude to its spread above which float32 may be too coarse for the
column. Values such as 1000.1 and 1000.2 differ only in the last few of float32's seven digits."""


@dataclass(frozen=True, eq=False, repr=False)
class DataSource:
    """A data set in memory: inputs `x` and targets `y`. It unpacks as `x, y = source`.

    `len()` counts the rows, which must be as many in each.
    """

    x: Any
    """The inputs: an array, a DataFrame or a list of rows, or a tuple or dict of several."""
    y: Any = None
    """The targets, as arrays, DataFrames or lists, or None. Text labels become class numbers."""
    _: KW_ONLY
    columns: tuple[str, ...] | None = None
    """The names of a table's columns, by which sites match them. A DataFrame brings its own."""
    categories: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The category values of each text column, by column name. `x` holds indices into them."""
    label_columns: tuple[str, ...] = ()
    """The names of the table's columns from which `y` was read."""
    fill_values: Mapping[str, float] = field(default_factory=dict)
    """For each column of numbers that had empty cells, the number that `load` filled them with."""
    text: tuple[str, ...] = ()
    """The names of the columns of free text. `x` is then an array of their strings, with a second
    axis if there are several. If there are other `columns` too, it is `(strings, table)`."""
    _unrounded: Mapping[str, Array] = field(default_factory=dict)
    """The float64 cells of each column that `load` has rounded to float32. Analyses use these.
    Those of a large file take no memory until then, when the file is read again."""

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


@dataclass(frozen=True, eq=False, repr=False)
class MeanFilledSource(DataSource):
    """A `DataSource` whose empty cells were filled with its own column means.

    Training with differential privacy refuses it, because those means depend on every row.
    """

    gaps: Mapping[str, Array] = field(default_factory=dict, kw_only=True)
    """For each column that had empty cells, which of the file's rows had one."""


@dataclass(frozen=True, eq=False)
class DeferredColumns(Mapping[str, Array]):
    """Columns by name, which are computed only when one is first asked for."""

    compute: Callable[[], Mapping[str, Array]]

    @cached_property
    def _columns(self) -> Mapping[str, Array]:
        return self.compute()

    def __getitem__(self, name: str) -> Array:
        return self._columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


def as_source(data: Any) -> Any:
    """Convert an `(x, y)` tuple to a `DataSource`. Return any other data unchanged."""
    if isinstance(data, tuple) and len(data) == 2 and _has_rows(data[0]):
        return DataSource(*data) if data[1] is None or _has_rows(data[1]) else data
    return data


def _is_list_of_parts(parts: Any, other: Any) -> bool:
    """Say whether `parts` is a list with one array per model input or output, not a list of rows.

    `parts` is a data set's x or y, and `other` is the other of the two, which gives the row count.
    """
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
    """Say whether a column of numbers must be kept as float64, because float32 is too coarse.

    That is so if float32 would round values in a column that exceeds 2^24, such as timestamps, or
    would make distinct values equal in a column whose values all lie close together.
    """
    if column.dtype == np.float32 or not len(column):
        return False
    low, high = float(np.fmin.reduce(column)), float(np.fmax.reduce(column))
    largest = max(-low, high)
    if largest > EXACT_IN_FLOAT32:
        return is_rounded_in_float32(column)
    if not 0 < _NARROW * (high - low) < largest:
        return False
    column = column[~np.isnan(column)]
    return len(np.unique(column.astype(np.float32))) < len(np.unique(column))


def is_rounded_in_float32(column: Array) -> bool:
    """Say whether float32 would change any number of a column. NaN does not count."""
    return column.dtype != np.float32 and any(
        (np.abs(part.astype(np.float32) - part) > 0).any() for part in (column[:100], column[100:])
    )


def is_scaled_in_float64(mean: float, deviation: float) -> bool:
    """Say whether a column with this mean and deviation must be standardised in float64.

    That is so if the mean is so large that float32 would lose the differences between the values.
    Other columns are rounded to float32 before they are standardised, so that the model gets the
    same inputs from a file as from a float32 array of the same data.
    """
    return abs(mean) > min(EXACT_IN_FLOAT32, _NARROW * deviation)


def is_frame(x: Any) -> bool:
    """Say whether `x` is a pandas DataFrame with named columns, without importing pandas."""
    return hasattr(x, "iloc") and x.ndim == 2 and all(isinstance(name, str) for name in x.columns)


def as_table(source: DataSource) -> DataSource:
    """Return a copy of a DataFrame-based `DataSource` with its text cells replaced by integers.

    Each integer is an index into the column's list of values, which is in the copy's `categories`.
    A numeric column that is named in `source.categories` is categorical too. If values are listed
    for that column, its numbers are taken as indices into them. Otherwise its numbers are taken as
    the category values themselves, such as postcodes.

    Of a table with free text beside its other columns, only the other columns are returned.
    """
    if source.text and source.columns:
        source = replace(source, x=source.x[1], text=())
    if not is_frame(source.x):
        return source
    frame, categories = source.x.copy(deep=False), {}
    for name, cells in source.x.items():
        is_numeric = cells.dtype.kind in "biuf"
        if is_numeric and source.categories.get(name):
            categories[name] = source.categories[name]
        elif name in source.categories or not is_numeric:
            # A gap makes pandas keep whole numbers as floats, and 7.0 must match another site's 7.
            texts = (cells.convert_dtypes() if is_numeric else cells).astype(str)
            frame[name], values = texts.where(cells.notna(), "").factorize(sort=True)
            categories[name] = tuple(values)
    return replace(source, x=frame, columns=tuple(frame.columns), categories=categories)


def beside_text(source: DataSource, change: Callable[[DataSource], DataSource]) -> DataSource:
    """Apply `change` to a table without its free text, and then put the text back beside it."""
    if not (source.text and source.columns):
        return change(source)
    strings, table = source.x[0], change(as_table(source))
    return replace(table, x=(strings, table.x) if table.columns else strings, text=source.text)


def without_sample_weights(data: Any) -> Any:
    """Convert an `(x, y, sample_weight)` tuple to a `DataSource` of only `x` and `y`.

    Data in any other form is returned unchanged.
    """
    if not (isinstance(data, tuple) and len(data) == 3):
        return data
    try:
        source, weights = as_source(data[:2]), np.asarray(data[2])
    except (TypeError, ValueError):
        return data
    if not isinstance(source, DataSource) or weights.shape[:1] != (len(source),):
        return data
    # If the second item is text, integers in the third may be labels, and the text an input.
    return source if weights.dtype.kind in ("f" if text_labels(source.y) else "biuf") else data


def by_column(x: Any) -> Any:
    """Turn a list of row dicts, or one such dict, into a dict of columns.

    Data in any other form is returned unchanged.
    """
    if isinstance(x, Mapping) and all(np.ndim(cell) == 0 for cell in x.values()):
        x = [x]
    if not (isinstance(x, list) and x and all(isinstance(record, Mapping) for record in x)):
        return x
    names = {name: None for record in x for name in record}
    return {name: [record.get(name) for record in x] for name in names}


def numbers_in(x: Any) -> Array | None:
    """Return a data set's inputs `x`, an array or a DataFrame, as a numeric NumPy array.

    Return None if `x` is anything else, is not all numbers, or has fewer than two axes.
    """
    if isinstance(x, np.ndarray) or hasattr(x, "iloc"):
        array = x if isinstance(x, np.ndarray) else x.infer_objects().to_numpy()
        if is_frame(x) and array.dtype == object:  # booleans or nullable columns among them
            array = x.to_numpy(np.float64, na_value=np.nan)
        if array.ndim >= 2 and array.dtype.kind in "biuf":
            return array
    return None


def text_labels(y: Any) -> list[str]:
    """Return the labels `y` as a list of strings, or an empty list if they are not text."""
    if not isinstance(y, list | np.ndarray) and not hasattr(y, "iloc"):
        return []
    first = next(iter(y.to_numpy() if hasattr(y, "iloc") else y), None)
    if not isinstance(first, str | bytes):
        return []
    labels = y if isinstance(y, list) else y.tolist()
    if isinstance(first, bytes):
        return [label.decode(errors="backslashreplace") for label in labels]
    for row, label in enumerate(labels):
        if not isinstance(label, str):
            raise InputError(
                f"The labels are text, but that of row {row} is {label!r}. Give every row a label."
            )
    return list(labels)
