"""A site's part of `BoostedTrees`: follow the splits, and sum whole-number histograms."""

from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from sedna_like.analyses.base import SiteRows
from sedna_like.analyses.fitted import mean_of
from sedna_like.analyses.forest import as_float32
from sedna_like.weights.layout import Array

_ROWS_AT_ONCE, _ROWS_IN_CACHE = 2**15, 2**11
_COUNT_BITS = 16
"""The low bits in which `_ROWS_AT_ONCE` rows are counted, below the sum of their Hessians."""

Family = Literal["gaussian", "binomial", "multinomial"]
Split = tuple[int, int, bool]
"""A node's input, the last of that input's bins that goes left, and whether gaps go left."""
Level = list[Split | float]
"""What becomes of each open node, in order: a split, or a leaf with its value."""


class Plan(msgspec.Struct, frozen=True):
    """What a site needs to bin its rows and to round its gradients. It is sent once."""

    family: Family
    packed_cuts: list[bytes]
    unit: Annotated[float, msgspec.Meta(gt=0)]
    """Each row's gradient and Hessian is rounded to a multiple of this."""

    @property
    def cuts(self) -> list[Array]:
        """For each input, the values at which a new bin begins. One more, the last, is for gaps."""
        return [np.frombuffer(each, "<f4") for each in self.packed_cuts]

    @property
    def starts(self) -> Array:
        """The place of each input's first bin in a histogram, and last the number of bins."""
        return np.cumsum([0, *(len(cuts) + 2 for cuts in self.cuts)])


class HistogramRequest(msgspec.Struct, frozen=True, omit_defaults=True, tag="histograms"):
    """A request for the sums of gradients, of rows and of Hessians in each bin of some nodes.

    The nodes are the roots of new trees if none is open, and otherwise the left children of the
    latest splits. A right child's histogram is the rest of its parent's.
    """

    nodes: Annotated[int, msgspec.Meta(ge=1)]
    bins: Annotated[int, msgspec.Meta(ge=1)]
    widths: Annotated[list[Literal[2, 4, 8]], msgspec.Meta(min_length=2, max_length=3)]
    """The bytes for each kind of sum. Squared error needs no Hessians, since each is 1."""
    levels: list[Level] = []
    """The levels that the trees have grown by since the last request."""
    plan: Plan | None = None

    def zeros(self) -> tuple[Array, ...]:
        kinds = zip("iuu", self.widths, strict=False)
        return tuple(np.zeros((self.nodes, self.bins), f"{kind}{width}") for kind, width in kinds)


def histograms(rows: SiteRows, request: HistogramRequest) -> tuple[Array, ...]:
    """Answer `request`, after following the levels of earlier ones that the cache has missed."""
    done, trees = rows.cache.pop("trees", (0, None))
    missed: list[Any] = [*rows.earlier[done:], request]
    for each in missed:
        if isinstance(each, HistogramRequest):
            trees = trees or _GrowingTrees(rows, each.plan)
            for level in each.levels:
                trees.grow(level)
    rows.cache["trees"] = len(rows.earlier) + 1, trees
    sums: Array = np.stack([trees.histogram(*node) for node in trees.asked()], axis=1)
    return tuple(sums[: len(request.widths)])


class _GrowingTrees:
    """A site's binned rows, their scores so far, and the rows in each node that is still open."""

    def __init__(self, rows: SiteRows, plan: Plan | None) -> None:
        if plan is None:
            raise ValueError("the first request for histograms has no plan")
        self.plan, self.starts, self.y = plan, plan.starts, rows.y[:, 0]
        self.by_input = np.empty(rows.x.shape[::-1], np.uint8)
        for bins, column, cuts in zip(self.by_input, rows.x.T, plan.cuts, strict=True):
            # NaN sorts after infinity, and so gets the last bin.
            bins[:] = np.searchsorted(
                np.append(cuts, np.float32("inf")), as_float32(column), "right"
            )
        self.by_row = np.ascontiguousarray(self.by_input.T)
        outputs = len(rows.schema.classes) if plan.family == "multinomial" else 1
        self.scores = np.zeros((outputs, len(self.y)))
        self.roots = [(output, np.arange(len(self.y))) for output in range(outputs)]
        self.open = self.roots
        self.gradients: Array | None = None

    def grow(self, level: Level) -> None:
        children = []
        for (output, rows), decision in zip(self.open, level, strict=True):
            if isinstance(decision, float):
                self.scores[output][rows] += decision
                continue
            place, last, gaps_go_left = decision
            bins = self.by_input[place].take(rows)
            is_left = bins <= last
            if gaps_go_left:
                is_left |= bins == self.starts[place + 1] - self.starts[place] - 1
            children += [(output, rows.compress(is_left)), (output, rows.compress(~is_left))]
        self.open = children or self.roots
        if not children:
            self.gradients = None

    def asked(self) -> list[tuple[int, Array]]:
        return self.open if self.open is self.roots else self.open[::2]

    def histogram(self, output: int, rows: Array) -> Array:
        """Return the sums of gradients, of rows and of Hessians in each bin, over these rows.

        One complex number carries all three. Its parts are whole and below 2**53, and so exact.
        """
        if self.gradients is None:
            self.gradients = self._gradients()
        total = np.zeros((3, self.starts[-1]), np.int64)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            sums, chosen = np.zeros(self.starts[-1], complex), rows[start : start + _ROWS_AT_ONCE]
            for first in range(0, len(chosen), _ROWS_IN_CACHE):
                part = chosen[first : first + _ROWS_IN_CACHE]
                places = self.by_row.take(part, axis=0) + self.starts[:-1]
                np.add.at(
                    sums, places.ravel(), self.gradients[output][part].repeat(places.shape[1])
                )
            hessians, counts = np.divmod(sums.imag.astype(np.int64), 2**_COUNT_BITS)
            total += sums.real.astype(np.int64), counts, hessians
        return total

    def _gradients(self) -> Array:
        family, unit = self.plan.family, self.plan.unit
        means = mean_of(family, self.scores.T).T
        targets = self.y == np.arange(len(means))[:, None] if family == "multinomial" else self.y
        gradients = np.rint((means - targets) / unit).clip(-(2**32), 2**32).astype(complex)
        gradients.imag = 1
        if family != "gaussian":
            # With several classes, XGBoost doubles the Hessian, since all their trees step at once.
            hessians = means * (1 - means) * (2 if family == "multinomial" else 1)
            gradients.imag += np.rint(hessians / unit) * 2**_COUNT_BITS
        return gradients  # type: ignore[no-any-return]
