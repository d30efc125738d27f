"""The means and deviations of columns over all sites, and whether a few rows decide them."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from sedna_like.analyses.groups import hidden_cells
from sedna_like.weights.layout import Array

QUERIES = 2


class MomentsRequest(msgspec.Struct, frozen=True, tag="moments"):
    """A request for the count, sum and sum of squares of each column, less its centre.

    They are given apart for the values up to the column's cut, and for those above it.
    """

    centres: list[float]
    cuts: list[float]

    def zeros(self, columns: int) -> Array:
        if not len(self.centres) == len(self.cuts) == columns:
            raise ValueError("it needs a centre and a cut for each column")
        return np.zeros((columns, 2, 3))

    def sums(self, columns: Iterable[Array]) -> Array:
        sums = self.zeros(len(self.cuts))
        for own, values, centre, cut in zip(sums, columns, self.centres, self.cuts, strict=True):
            for side, part in enumerate((values[values <= cut], values[values > cut])):
                part -= centre
                own[side] = len(part), part.sum(), np.square(part).sum()
        return sums


@dataclass(frozen=True)
class Moments:
    """Statistics of columns over all sites' rows, without the gaps. Each has a row per column."""

    mean: Array
    squares: Array
    """The sum of squared differences from the mean. It is exactly 0 for a constant column."""
    sides: Array
    """How many rows are up to the mean, and how many are above it."""
    is_flag: Array
    """Whether all rows on one side have the same value, as in a column of 0 and 1. The mean then
    reveals the number or the total of the other rows, however few they are."""

    @property
    def count(self) -> Array:
        count: Array = self.sides.sum(axis=1)
        return count


def moments(columns: int, min_count: int, groups: int = 1) -> Generator[Any, Any, Moments]:
    """Ask for the moments of `columns` columns, in each of `groups` groups of rows in turn.

    The last group must hold all rows, and its means divide the sides in every group. The first
    request finds the means, since plain squares of numbers such as Unix times would cancel.
    The second shows them to every site, and so leaves out those that `min_count` hides.
    """
    origin = [0.0] * (columns * groups)
    count, total, _ = (yield MomentsRequest(origin, origin)).sum(axis=1).T
    by_column = count.reshape(groups, columns, 1).swapaxes(0, 1).astype(np.int64)
    is_hidden = np.ravel([hidden_cells(each, min_count)[:, 0] for each in by_column], "F") > 0
    means = np.where(is_hidden, 0, total / np.maximum(count, 1))
    cuts = np.tile(means[len(means) - columns :], groups)
    centres = np.where(is_hidden, cuts, means)
    sums = yield MomentsRequest(centres.tolist(), cuts.tolist())
    whole, sides = sums.sum(axis=1), sums[..., 0].astype(np.int64)
    mean = centres + whole[:, 1] / np.maximum(count, 1)
    return Moments(mean, _squares(whole), sides, (_squares(sums) == 0).any(axis=1))


def _squares(sums: Array) -> Array:
    """Return the squares around the mean from (count, sum, squares), or 0 for mere rounding."""
    count, total, squares = np.moveaxis(sums, -1, 0)
    left = squares - total**2 / np.maximum(count, 1)
    return np.where(left > 1e-12 * squares, left, 0.0)
