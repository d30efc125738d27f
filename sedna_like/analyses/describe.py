"""`Describe`: the counts, means, deviations and quartiles that make up a study's Table 1."""

from collections.abc import Generator
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context
from typing import Any

import msgspec
import numpy as np

from sedna_like.analyses import groups, moments
from sedna_like.analyses.base import Analysis, Result, SiteRows
from sedna_like.analyses.moments import Moments, MomentsRequest
from sedna_like.analyses.ranks import Ranks, RanksRequest, refine, requests_for
from sedna_like.data import Schema
from sedna_like.weights.layout import Array

STATISTICS = ("count", "missing", "mean", "std", "q25", "median", "q75")
_QUARTILES = np.array([0.25, 0.5, 0.75])
_GRIDS, _PARTS = 4, 64


class CountsRequest(msgspec.Struct, frozen=True, tag="counts"):
    """A request for the rows in each group that have each text value, or any number, and in all."""


@dataclass(frozen=True, kw_only=True)
class Describe(Analysis):
    """Summarises each column over all sites' rows. It takes gaps, and no label.

    The table has a row for each column, and one such as `arm=left` for each text value, whose
    `mean` is its share. Its columns are `count`, `missing`, `mean`, `std`, `q25`, `median` and
    `q75`. A cell is NaN if it would reveal fewer rows than the largest `min_count`.
    """

    by: str | None = None
    """A text column. Its values, and `all`, become the outer level of the table's index."""

    Request = CountsRequest | MomentsRequest | RanksRequest
    takes_gaps = True
    summed = "each column's counts, sum and squares, and the rows below the points of four grids"

    def max_queries(self, schema: Schema) -> int:
        columns = (len(groups.groups_of(schema, self.by)) + 1) * len(_numbers(schema))
        return 1 + moments.QUERIES + _GRIDS * requests_for(2 * len(_QUARTILES) * columns)

    def zeros(self, request: Any, schema: Schema) -> Array:
        count = len(groups.groups_of(schema, self.by)) + 1
        if isinstance(request, CountsRequest):
            return np.zeros((count, len(schema.inputs) + 1), np.int64)
        columns = count * len(_numbers(schema))
        if isinstance(request, RanksRequest):
            return request.zeros(columns, 2 * len(_QUARTILES))
        return MomentsRequest.zeros(request, columns)

    def sums(self, rows: SiteRows, request: Any) -> Any:
        members = groups.members(rows, groups.groups_of(rows.schema, self.by))
        numbers = _numbers(rows.schema)
        if isinstance(request, CountsRequest):
            is_counted = rows.x == 1
            is_counted[:, numbers] = ~np.isnan(rows.x[:, numbers])
            return np.array([[*is_counted[each].sum(axis=0), each.sum()] for each in members])
        return request.sums(rows.x[each, place] for each in members for place in numbers)

    def steps(self, schema: Schema, min_count: int) -> Generator[Any, Any, Result]:
        import pandas as pd

        names, numbers = [*groups.groups_of(schema, self.by), groups.ALL], _numbers(schema)
        counts = yield CountsRequest()
        sizes = counts[:, -1]
        groups.check_enough(sizes[-1], "rows", min_count)
        found = yield from moments.moments(len(numbers), min_count, len(names))
        quartiles = yield from _quartiles(found, min_count)
        table: dict[str, Array] = {}
        for column, places in groups.places_of(schema).items():
            own = table[column] = np.full((len(names), len(STATISTICS)), np.nan)
            values = groups.values_of(schema, column) if column in schema.categories else {}
            cells = counts[:, list(values.values()) if column in schema.categories else places]
            present = cells.sum(axis=1)
            cells = np.c_[cells, sizes - present]
            cells = np.where(groups.hidden_cells(cells, min_count), np.nan, cells)
            own[:, 0], own[:, 1] = sizes - cells[:, -1], cells[:, -1]
            for value, count in zip(values, cells.T, strict=False):
                table[f"{column}={value}"] = entry = np.full_like(own, np.nan)
                entry[:, 0], entry[:, 2] = count, count / np.where(present, own[:, 0], np.nan)
            if column not in schema.categories:
                each = slice(numbers.index(places[0]), None, len(numbers))
                own[:, 2:] = np.c_[_mean_and_std(found, each, min_count), quartiles[each]]
        whole = np.stack(list(table.values()), axis=1)
        whole[groups.hidden_cells(sizes[:, None], min_count)[:, 0]] = np.nan
        index = pd.MultiIndex.from_product([names, list(table)], names=[self.by, "column"])
        frame = pd.DataFrame(np.concatenate(whole), index, list(STATISTICS))
        return Result(frame.droplevel(0) if self.by is None else frame)


def _numbers(schema: Schema) -> list[int]:
    """Return the places of the columns of numbers among the inputs."""
    places = groups.places_of(schema)
    return [places[name][0] for name in schema.columns if name not in schema.categories]


def _mean_and_std(found: Moments, each: slice, min_count: int) -> Array:
    """Return one column's mean and deviation in each group, with NaN where they must be hidden."""
    count = found.count[each]
    behind = found.sides[each] if found.is_flag[each][-1] else count[:, None]
    is_shown = (count > 0) & ~groups.hidden_cells(behind, min_count).any(axis=1)
    std = np.sqrt(found.squares[each] / np.where(count > 1, count - 1, np.nan))
    return np.where(is_shown[:, None], np.c_[found.mean[each], std], np.nan)


def _quartiles(found: Moments, min_count: int) -> Generator[Any, Any, Array]:
    """Find each column's quartiles, between the two rows that NumPy's `quantile` takes.

    A quartile needs `min_count` rows on each side. Each row is located to a 32nd of a deviation,
    and more finely only while more than `min_count` rows share its interval.
    """
    count = found.count[:, None]
    positions = np.maximum(count - 1, 0) * _QUARTILES
    is_shown = np.ceil(count * np.minimum(_QUARTILES, 1 - _QUARTILES)) >= min_count
    wanted = np.stack([np.floor(positions), np.ceil(positions)], axis=-1)
    std = np.sqrt(found.squares / np.maximum(found.count, 1))
    # No such row is two deviations from the mean. Powers of two put whole numbers on the grid.
    reach = np.ldexp(1.0, np.frexp(4 * std)[1]) * (std > 0)
    low = np.where(
        std > 0, (found.mean - 2 * std) // np.where(std > 0, reach, 1) * reach, found.mean
    )
    columns = [
        Ranks(np.array([start, start + 2 * width]), np.array([0, rows]))
        for start, width, rows in zip(low, reach, found.count, strict=True)
    ]

    def choose(index: int) -> Array:
        column = columns[index]
        holding = np.unique(column.interval_of(wanted[index][is_shown[index]]))
        holding = holding[column.edges[holding] < column.edges[-1]]
        widths, rows = np.diff(column.edges)[holding], np.diff(column.below)[holding]
        chosen: Array = holding[(widths > std[index] / 32) | (rows > min_count)]
        return chosen

    yield from refine(columns, choose, parts=_PARTS, grids=_GRIDS)
    ends = [
        _roundest(*column.edges[place : place + 2])
        for column, ranks in zip(columns, wanted, strict=True)
        for place in column.interval_of(ranks).flat
    ]
    lower, upper = np.moveaxis(np.reshape(ends, wanted.shape), -1, 0)
    return np.where(is_shown, lower + (upper - lower) * (positions % 1), np.nan)


def _roundest(low: float, high: float = -np.inf) -> float:
    """Return the number with the fewest digits that is at least `low`, and below `high`."""
    rounded = (float(Context(digits, ROUND_CEILING).create_decimal(low)) for digits in range(1, 16))
    return next((number for number in rounded if number < high), low)
