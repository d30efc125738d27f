"""Choose the bins of `BoostedTrees` from all sites' rows together, with about as many in each."""

from collections.abc import Generator
from typing import Any

import msgspec
import numpy as np

from sedna_like.analyses.base import SiteRows
from sedna_like.analyses.forest import as_float32
from sedna_like.analyses.ranks import Ranks, count_below, refine
from sedna_like.weights.layout import Array

GRIDS, _PARTS = 6, 16
"""Six divisions into 16 parts tell all float32 values between two powers of two apart."""
INTERVALS_PER_BIN = 4
_POWERS = np.ldexp(1.0, np.arange(-126, 128))
EDGES = np.r_[-_POWERS[::-1], 0, _POWERS]
"""The first grid, which fits columns of any unit and skew: 0, and each power of two either way."""


class SurveyRequest(msgspec.Struct, frozen=True, tag="survey"):
    """A request for the rows below each of `EDGES`, in each input and last in the label.

    It also asks how many labels are 0, 1 and so on, for each class, or for two if none is named.
    """

    def zeros(self, inputs: int, classes: int) -> tuple[Array, Array]:
        return np.zeros((inputs + 1, len(EDGES)), np.uint32), np.zeros(max(classes, 2), np.uint32)

    def sums(self, rows: SiteRows) -> tuple[Array, Array]:
        below = [count_below(as_float32(column), EDGES) for column in (*rows.x.T, rows.y[:, 0])]
        labels = range(max(len(rows.schema.classes), 2))
        return np.array(below), np.array([(rows.y == label).sum() for label in labels])


def find_cuts(below: Array, bins: int, min_count: int) -> Generator[Any, Any, list[list[float]]]:
    """Return where each input's bins begin, given its rows `below` each of `EDGES`.

    Only intervals with many rows are divided, so a cut is a point of a grid, and no rare value.
    """
    columns = [Ranks(EDGES, own) for own in below]

    def choose(index: int) -> Array:
        column = columns[index]
        many = max(column.below[-1] / (INTERVALS_PER_BIN * bins), min_count)
        return np.flatnonzero(np.diff(column.below) > many)

    yield from refine(columns, choose, parts=_PARTS, grids=GRIDS)
    return [_cuts(column, bins, min_count) for column in columns]


def _cuts(column: Ranks, bins: int, min_count: int) -> list[float]:
    """Join a column's intervals into at most `bins` bins, of at least `min_count` rows each."""
    counts = np.diff(column.below)
    lows, counts = column.edges[:-1][counts > 0], counts[counts > 0]
    # A value that many rows share needs only one bin, which leaves more for the others.
    share = counts.sum() / bins
    while (is_light := counts <= share).any() and (room := bins - (~is_light).sum()) > 0:
        if (smaller := counts[is_light].sum() / room) >= share:
            break
        share = smaller
    weights = np.minimum(counts, share)
    numbers = (np.cumsum(weights) - weights / 2) * bins // max(weights.sum(), 1)
    cuts, last, before = [], 0, np.cumsum(counts)
    for index in np.flatnonzero(np.diff(numbers)):
        if min(before[index] - last, before[-1] - before[index]) >= min_count:
            cuts.append(float(np.float32(lows[index + 1])))
            last = before[index]
    return cuts
