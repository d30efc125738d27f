"""Locate quantiles over all sites, by counting the rows below the points of ever finer grids.

Only whole numbers are summed, so the result is the same however the rows are divided among sites.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np

from sedna_like.weights.layout import Array

_INTERVALS_PER_REQUEST = 16_000
"""As JSON, this many stay within the size of a request."""


class RanksRequest(msgspec.Struct, frozen=True, tag="ranks"):
    """A request for the number of rows below each point that divides some intervals evenly."""

    intervals: list[list[tuple[float, float]]]
    """For each column, the low and high ends of the intervals to divide."""
    parts: Annotated[int, msgspec.Meta(ge=2, le=64)]

    def points(self) -> list[Array]:
        shares = np.arange(1, self.parts) / self.parts
        ends = (np.reshape(each, (-1, 2, 1)) for each in self.intervals)
        return [(each[:, 0] + (each[:, 1] - each[:, 0]) * shares).ravel() for each in ends]

    def zeros(self, columns: int, most_intervals: int) -> Array:
        counts = list(map(len, self.intervals))
        if len(counts) != columns or not 0 < max(counts, default=0) <= most_intervals:
            raise ValueError(f"it needs at most {most_intervals} intervals for each column")
        return np.zeros(sum(counts) * (self.parts - 1), np.uint32)

    def sums(self, columns: Iterable[Array]) -> Array:
        pairs = zip(columns, self.points(), strict=True)
        return np.concatenate([count_below(*pair) for pair in pairs if len(pair[1])])


@dataclass
class Ranks:
    """What is known of one column's distribution: rising `edges`, and the rows `below` each."""

    edges: Array
    below: Array

    def interval_of(self, ranks: Array) -> Array:
        """Return the index of the last edge at or below the rows with these ranks, from 0."""
        return np.searchsorted(self.below, ranks, "right") - 1


def count_below(values: Array, points: Array) -> Array:
    """Return how many of `values` are below each of `points`. A gap is below none."""
    return np.searchsorted(np.sort(values), points)


def requests_for(intervals: int) -> int:
    """Return how many requests it takes to divide this many intervals."""
    return -(-intervals // _INTERVALS_PER_REQUEST)


def refine(
    columns: Sequence[Ranks], choose: Callable[[int], Array], *, parts: int, grids: int
) -> Generator[RanksRequest, Any, None]:
    """Add edges to `columns`, by dividing the intervals that `choose(column's index)` names."""
    for _ in range(grids):
        chosen = [
            (index, (float(column.edges[i]), float(column.edges[i + 1])))
            for index, column in enumerate(columns)
            for i in choose(index)
        ]
        for start in range(0, len(chosen), _INTERVALS_PER_REQUEST):
            request = RanksRequest([[] for _ in columns], parts)
            for index, ends in chosen[start : start + _INTERVALS_PER_REQUEST]:
                request.intervals[index].append(ends)
            below = (yield request).astype(np.int64)
            for column, points in zip(columns, request.points(), strict=True):
                own, below = np.split(below, [len(points)])
                column.edges, order = np.unique(np.r_[column.edges, points], return_index=True)
                column.below = np.r_[column.below, own][order]
