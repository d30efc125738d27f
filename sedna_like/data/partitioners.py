"""Divide one data set among simulated workers.

Every row lands in exactly one part, rows keep their order, and the same seed gives the same parts.
The skewed partitions are those of Li et al., "Federated Learning on Non-IID Data Silos" (2022).
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sedna_like.data.names import key_of, listed
from sedna_like.data.rows import take_rows
from sedna_like.data.source import (
    EXACT_IN_FLOAT32,
    DataSource,
    DeferredColumns,
    as_source,
    as_table,
    beside_text,
)
from sedna_like.errors import InputError
from sedna_like.settings.checks import check_count
from sedna_like.settings.peers import MAX_WORKERS
from sedna_like.weights.layout import Array

RowNumbers = NDArray[np.intp]

MAX_DRAWS = 200
MAX_CLASSES = 100_000


def partition_evenly(data: Any, parts: int, *, seed: int = 0) -> list[DataSource]:
    """Split a data set at random (IID) into parts whose sizes differ by at most one row."""
    source = _divisible(data, parts)
    return select_rows(source, np.array_split(_generator(seed).permutation(len(source)), parts))


def partition_by_dirichlet(
    data: Any, parts: int, *, alpha: float = 0.5, min_rows: int = 1, seed: int = 0
) -> list[DataSource]:
    """Split a data set into non-IID parts, dividing each class in shares from Dirichlet(`alpha`).

    A smaller `alpha` gives more skew. Classes are dealt out one after another, and a part that
    already has `len(data) / parts` rows gets none of the remaining classes. The whole split is
    drawn again until every part has at least `min_rows` rows.
    """
    source, generator = _divisible(data, parts), _generator(seed)
    if not isinstance(alpha, Real) or not 0 < alpha < math.inf:
        raise InputError(f"alpha is {alpha!r}. Give a number above 0, such as 0.5.")
    check_count(min_rows, "min_rows", 0, len(source) // parts)
    classes = [generator.permutation(rows) for rows in _rows_by_class(source)]
    owners = np.empty(len(source), np.intp)
    for _ in range(MAX_DRAWS):
        sizes = np.zeros(parts, np.intp)
        for rows in classes:
            takers = np.flatnonzero(sizes < len(source) / parts)
            shares = generator.dirichlet(np.full(len(takers), alpha, float))
            ends = (np.cumsum(shares[:-1]) * len(rows)).astype(np.intp)
            counts = np.diff(ends, prepend=0, append=len(rows))
            owners[rows] = np.repeat(takers, counts)
            sizes[takers] += counts
        if sizes.min() >= min_rows:
            return select_rows(source, _rows_by_number(owners, parts))
    raise InputError(
        f"In {MAX_DRAWS} draws with alpha {alpha:g}, one of the {parts} parts always had fewer "
        f"than {min_rows} rows. Raise alpha, or lower min_rows or the number of parts."
    )


def partition_by_labels(
    data: Any, parts: int, *, labels_each: int = 2, seed: int = 0
) -> list[DataSource]:
    """Split a data set into non-IID parts that each hold only `labels_each` classes.

    Classes are first dealt to the parts in turn, until every part has a class and every class has a
    part. Each part then gets random classes until it has `labels_each`. The rows of a class are
    divided evenly among the parts that hold it.
    """
    source, generator = _divisible(data, parts), _generator(seed)
    classes = _rows_by_class(source)
    check_count(labels_each, "labels_each", 1, len(classes))
    if parts * labels_each < len(classes):
        raise InputError(
            f"{parts} parts with {labels_each} labels each cannot hold all {len(classes)} classes. "
            "Raise labels_each or the number of parts."
        )
    holders: list[list[int]] = [[] for _ in classes]
    for part in range(parts):
        held = np.arange(part % len(classes), len(classes), parts)
        others = np.setdiff1d(np.arange(len(classes)), held)
        for label in (*held, *generator.choice(others, labels_each - len(held), replace=False)):
            holders[label].append(part)
    owners = np.empty(len(source), np.intp)
    for rows, takers in zip(classes, holders, strict=True):
        if len(rows) < len(takers):
            raise InputError(
                f"A class of {len(rows)} rows cannot be divided among {len(takers)} parts. "
                "Lower labels_each or the number of parts."
            )
        owners[generator.permutation(rows)] = np.resize(takers, len(rows))
    return select_rows(source, _rows_by_number(owners, parts))


def partition_by_column(data: Any, column: str | ArrayLike) -> dict[str, DataSource]:
    """Split a data set into one part for each value of `column`, such as each hospital.

    Return a dict that maps each value, as a string, to its part. `column` is an array with a value
    for each row, or the name of one of the data's columns, which the parts then leave out.
    """
    source = _divisible(data, 1)
    if isinstance(column, str):
        source, column = without_column(source, column)
    values = np.asarray(column)
    if values.shape != (len(source),):
        raise InputError(
            f"column has shape {values.shape}. Give one value for each of the {len(source)} rows."
        )
    keys, groups = _grouped(values)
    if len(keys) > MAX_WORKERS:
        raise InputError(
            f"The column has {len(keys):,} values, but a job has at most {MAX_WORKERS:,} workers. "
            "Choose a column that says which site a row is from."
        )
    if keys.dtype.kind == "f":
        keys = np.array([np.format_float_positional(key, trim="-") for key in keys])
    return dict(zip(map(str, keys), select_rows(source, groups), strict=True))


def _divisible(data: Any, parts: int) -> DataSource:
    source = as_source(data)
    if not isinstance(source, DataSource):
        raise InputError(
            f"Cannot partition a {type(data).__name__}. Give an (x, y) pair or a DataSource."
        )
    check_count(parts, "The number of parts", 1, MAX_WORKERS)
    if len(source) < parts:
        raise InputError(
            f"{len(source)} rows cannot fill {parts} parts. Give more data, or fewer workers."
        )
    return source


def _generator(seed: int) -> np.random.Generator:
    check_count(seed, "seed", 0, 2**63 - 1)
    return np.random.default_rng(seed)


def _rows_by_class(source: DataSource) -> list[RowNumbers]:
    y = np.asarray(() if isinstance(source.y, Mapping | tuple) else source.y)
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
        y = y.argmax(axis=1)
    if y.shape == (len(source),) and (y.dtype.kind != "f" or (y == y.round()).all()):
        classes = _grouped(y)[1]
        if len(classes) <= MAX_CLASSES:
            return classes
    raise InputError(
        f"This partition needs one of at most {MAX_CLASSES:,} classes in each row of y: a whole "
        "number, a text or a one-hot vector. Partition other data evenly, or by a column."
    )


def without_column(source: DataSource, column: str) -> tuple[DataSource, Any]:
    """Remove a column from the data. Return the remaining data, and the column's values."""
    if source.text and source.columns:
        table, values = without_column(as_table(source), column)
        return beside_text(source, lambda _: table), values
    x = source.x
    is_pandas = hasattr(x, "iloc")
    names = list(x if is_pandas or isinstance(x, Mapping) else source.columns or ())
    name = next((name for name in names if key_of(str(name)) == key_of(column)), None)
    if name is None:
        raise InputError(
            f"The data has no column {column!r}. It has: {listed(names) or 'none with a name'}. "
            "Name one of them, or give a value for each row."
        )
    if is_pandas:
        rest, values = x.drop(columns=name), x[name]
    elif isinstance(x, Mapping):
        rest, values = {key: x[key] for key in x if key != name}, x[name]
    else:
        rest, values = np.delete(x, names.index(name), axis=1), np.asarray(x)[:, names.index(name)]
    columns = source.columns and tuple(other for other in source.columns if other != name)
    values, categories = np.asarray(values), dict(source.categories)
    if name in categories:
        values = np.array(categories.pop(name))[values.astype(np.intp)]
    elif values.dtype == np.float32 and (np.abs(values) >= EXACT_IN_FLOAT32).any():
        raise InputError(
            f"The column {name!r} has numbers of {EXACT_IN_FLOAT32:,} or more, which float32 "
            "rounds, so sites could be merged. Give the sites smaller numbers, or names."
        )
    return replace(source, x=rest, columns=columns, categories=categories), values


def _grouped(values: NDArray[Any]) -> tuple[NDArray[Any], list[RowNumbers]]:
    """Return the distinct `values` in ascending order, and for each the indices of its rows."""
    keys, numbers = np.unique(
        values.astype(str) if values.dtype == object else values, return_inverse=True
    )
    return keys, _rows_by_number(numbers, len(keys))


def _rows_by_number(numbers: RowNumbers, count: int) -> list[RowNumbers]:
    ends = np.cumsum(np.bincount(numbers, minlength=count))
    return np.split(np.argsort(numbers, kind="stable"), ends[:-1])


def select_rows(source: DataSource, parts: Iterable[RowNumbers]) -> list[DataSource]:
    def unrounded(rows: RowNumbers) -> Mapping[str, Array]:
        take = partial(_rows_of, source._unrounded, len(source), rows)
        return DeferredColumns(take) if isinstance(source._unrounded, DeferredColumns) else take()

    return [
        replace(
            source,
            x=take_rows(source.x, rows),
            y=take_rows(source.y, rows),
            _unrounded=unrounded(rows),
        )
        for rows in map(np.sort, parts)
    ]


def _rows_of(columns: Mapping[str, Array], count: int, rows: RowNumbers) -> dict[str, Array]:
    return {name: cells[rows] for name, cells in columns.items() if len(cells) == count}
