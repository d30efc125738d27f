"""Divide rows into groups by a text column, and choose which cells of a table to hide."""

from collections.abc import Mapping
from itertools import accumulate

import numpy as np

from sedna_like.analyses.base import SiteRows
from sedna_like.data import Schema
from sedna_like.data.names import key_of, listed
from sedna_like.errors import InputError, SetupError
from sedna_like.weights.layout import Array

ALL = "all"


def places_of(schema: Schema) -> dict[str, range]:
    """Return the places that each of a schema's columns has among its inputs."""
    widths = [len(schema.categories.get(name, "1")) for name in schema.columns]
    ends = zip(schema.columns, widths, accumulate(widths), strict=True)
    return {name: range(end - width, end) for name, width, end in ends}


def values_of(schema: Schema, column: str | None) -> dict[str, int]:
    """Return the place among the inputs of each value of a text column, but the empty one."""
    if column is None:
        return {}
    name = next((each for each in schema.categories if key_of(each) == key_of(str(column))), None)
    if name is None:
        raise SetupError(
            f"by is {listed([str(column)])}, which is not among the text columns "
            f"({listed(schema.categories) or 'there are none'}). If it holds numbers that stand "
            "for groups, name it in `categories`."
        )
    pairs = zip(schema.categories[name], places_of(schema)[name], strict=True)
    return {value: place for value, place in pairs if value}


def groups_of(schema: Schema, by: str | None) -> dict[str, int]:
    """Return the groups that `by` makes, as `values_of` does."""
    if ALL in (groups := values_of(schema, by)):
        raise SetupError(f"A value of {by} is '{ALL}', which stands for all rows. Rename it.")
    return groups


def members(rows: SiteRows, groups: Mapping[str, int]) -> list[Array]:
    """Return which rows are in each group, and last which are in `ALL`."""
    return [*(rows.x[:, place] == 1 for place in groups.values()), np.ones(len(rows.x), bool)]


def check_enough(count: int, things: str, min_count: int) -> None:
    if count < min_count:
        raise InputError(
            f"The sites together have fewer {things} than the largest min_count, {min_count}, so "
            "no result may be shown. Add data or sites."
        )


def is_small(counts: Array, min_count: int) -> Array:
    return (counts > 0) & (counts < min_count)


def hidden_parts(counts: Array, min_count: int) -> Array:
    """Return which parts of a known total to hide: the small ones, and enough others.

    What is hidden has at least `min_count` rows together, since subtraction reveals that sum.
    """
    is_hidden = is_small(counts, min_count)
    if is_small(counts[is_hidden].sum(), min_count) and (counts >= min_count).any():
        is_hidden[np.where(counts >= min_count, counts, np.inf).argmin()] = True
    return is_hidden


def hidden_cells(counts: Array, min_count: int) -> Array:
    """Return which cells to hide in `counts`, which has a row per group and a last row for `ALL`.

    Rows that are in no group form one more, which subtraction reveals. Small groups are hidden
    whole, and so are rare values. Any other small cell is hidden in a rectangle, each of whose
    rows and columns sums to at least `min_count`. So the margins leave each cell in it open by at
    least that many rows.
    """
    cells = np.vstack([counts[:-1], counts[-1] - counts[:-1].sum(axis=0)])
    groups, values = (hidden_parts(cells.sum(axis=axis), min_count) for axis in (1, 0))
    # The hidden groups count as one from here on, and so do the hidden values.
    row_of, column_of = (np.where(each, len(each), range(len(each))) for each in (groups, values))
    joined = np.zeros((len(groups) + 1, len(values) + 1), np.int64)
    np.add.at(joined, np.ix_(row_of, column_of), cells)
    rows, columns = (np.array(is_small(joined, min_count).any(axis=axis)) for axis in (1, 0))
    while _widen(joined, rows, columns, min_count) or _widen(joined.T, columns, rows, min_count):
        pass
    is_hidden = np.outer(rows[row_of], columns[column_of]) | groups[:, None] | values
    return np.vstack([is_hidden[:-1], values])


def _widen(cells: Array, rows: Array, columns: Array, min_count: int) -> bool:
    """Add to `columns` if one of `rows` has too few in them. Return whether that was needed."""
    for row in cells[rows]:
        if row[columns].sum() < min_count and (is_open := (row > 0) & ~columns).any():
            columns[np.where(is_open, row, np.inf).argmin()] = True
            return True
    return False
