"""`BoostedTrees`: gradient-boosted trees, grown level by level from whole-number histograms.

Chen and Guestrin, "XGBoost: a scalable tree boosting system", 2016.
"""

from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sedna_like.analyses import groups, tree_bins
from sedna_like.analyses.base import Analysis, Result, SiteRows, Sums
from sedna_like.analyses.forest import LARGEST, Forest, as_float32
from sedna_like.analyses.ranks import RanksRequest, requests_for
from sedna_like.analyses.tree_bins import SurveyRequest
from sedna_like.analyses.tree_sums import Family, HistogramRequest, Level, Plan, Split, histograms
from sedna_like.data import Schema
from sedna_like.errors import InputError
from sedna_like.settings.checks import check_count
from sedna_like.weights.layout import Array

_USUAL_BINS, _USUAL_INPUTS, _MOST_BINS = 64, 28, 255
_PENALTY = 1.0
"""The penalty on a leaf's squared value, which is XGBoost's default `lambda`."""
_LEAST_HESSIAN = 1.0
"""The least sum of Hessians in a leaf, which is XGBoost's default `min_child_weight`."""


@dataclass(frozen=True, kw_only=True)
class BoostedTrees(Analysis):
    """Fits gradient-boosted trees, which are the same however the rows are divided among sites.

    A label of classes, or of only 0 and 1, gives probabilities, and any other gives a regression.
    Inputs may have gaps, and each split learns which way they go. The table has each input's
    `gain`: the sum of what its splits have taken off the loss.
    """

    trees: int = 100
    """The number of trees. With more than two classes, each class gets this many."""
    depth: int = 6
    """The most splits between a tree's root and a leaf. Each level takes one exchange."""
    learning_rate: float = 0.1
    """The factor by which each leaf's value is shrunk."""
    bins: int | None = None
    """The most bins for each input. The bytes that a site sends grow in proportion. By default it
    is 64 for 28 inputs or more, and rises to 255 for fewer, at no more bytes."""
    min_leaf: int = 20
    """The fewest rows in a leaf. If the largest `min_count` is higher, that applies."""

    Request = SurveyRequest | RanksRequest | HistogramRequest
    labels = ("outcome",)
    takes_gaps = True
    summed = "histograms of each input, and of the gradients and the rows in each tree's nodes"

    def __post_init__(self) -> None:
        check_count(self.trees, "trees", 1, 10_000)
        check_count(self.depth, "depth", 1, 12)
        if self.bins is not None:
            check_count(self.bins, "bins", 2, _MOST_BINS)
        check_count(self.min_leaf, "min_leaf", 1, 10**9)
        if not (isinstance(self.learning_rate, int | float) and 0 < self.learning_rate <= 1):
            raise InputError(f"learning_rate is {self.learning_rate!r}. Give above 0, and up to 1.")

    def max_queries(self, schema: Schema) -> int:
        intervals = len(schema.inputs) * tree_bins.INTERVALS_PER_BIN * self._bins(schema)
        return 2 + tree_bins.GRIDS * requests_for(intervals) + self.trees * self.depth

    def zeros(self, request: Any, schema: Schema) -> Sums:
        inputs, classes, bins = len(schema.inputs), len(schema.classes), self._bins(schema)
        if isinstance(request, SurveyRequest):
            return request.zeros(inputs, classes)
        if isinstance(request, RanksRequest):
            return request.zeros(inputs, tree_bins.INTERVALS_PER_BIN * bins)
        most_nodes = max(classes, 1) * 2 ** max(self.depth - 2, 0)
        finest = max(map(len, request.plan.cuts), default=0) if request.plan else 0
        if request.nodes > most_nodes or request.bins > inputs * (bins + 1):
            raise ValueError("it has more nodes or bins than the settings allow")
        if finest >= bins:
            raise ValueError("an input has more bins than the settings allow")
        return HistogramRequest.zeros(request)

    def sums(self, rows: SiteRows, request: Any) -> Sums:
        if isinstance(request, SurveyRequest):
            return request.sums(rows)
        if isinstance(request, RanksRequest):
            return request.sums(map(as_float32, rows.x.T))
        return histograms(rows, request)

    def steps(self, schema: Schema, min_count: int) -> Generator[Any, Any, Result]:
        import pandas as pd

        if not schema.inputs:
            raise InputError("The trees have no input. Give the table a column beside its label.")
        below, classes = (each.astype(np.int64) for each in (yield SurveyRequest()))
        rows, min_leaf = int(below[-1, -1]), max(self.min_leaf, min_count)
        if rows < 2 * min_leaf:
            raise InputError(
                f"A split needs {2 * min_leaf:,} rows, for two leaves of min_leaf or min_count, "
                "but the sites together have fewer. Add data, or lower min_leaf."
            )
        family: Family = "gaussian" if classes.sum() < rows else "binomial"
        family = "multinomial" if len(classes) > 2 else family
        if family != "gaussian":
            if classes.max() == rows:
                raise InputError("The label is constant: all rows have one class. Check the label.")
            groups.check_enough(rows - classes.max(), "rows outside the largest class", min_count)
        cuts = yield from tree_bins.find_cuts(below[:-1], self._bins(schema), min_count)
        unit, widths = _precision(family, rows, below[-1])
        plan = Plan(family, [np.array(each, "<f4").tobytes() for each in cuts], unit)
        grower = _Grower(self, plan, widths, min_leaf)
        if family == "gaussian":
            root = (yield from grower.ask(1))[0, :, : len(cuts[0]) + 2].sum(axis=1)
            start = np.array([-root[0] * unit / rows])
        else:
            # A class's starting score must not count its rows if they are few.
            logs = np.log(np.maximum(classes, min_count))
            start = logs - logs.mean() if family == "multinomial" else np.diff(logs)
        grower.levels.append(start.tolist())
        for _ in range(self.trees):
            yield from grower.grow(len(start))
        for tree, score in zip(grower.trees, start, strict=False):
            tree.add_to_leaves(score)
        trees = list(map(vars, grower.trees))
        forest = Forest.of_trees(family, (len(cuts), len(start)), trees)
        table = pd.DataFrame({"gain": grower.gains}, pd.Index(schema.inputs, name="input"))
        return Result(table, {"family": family, "rows": rows}, forest.tensors())

    def evaluate(self, tensors: Mapping[str, Array], rows: SiteRows) -> Mapping[str, float]:
        return Forest.of(tensors).evaluate((rows.x, rows.y))

    def _bins(self, schema: Schema) -> int:
        affordable = _USUAL_BINS * _USUAL_INPUTS // max(len(schema.inputs), 1)
        return self.bins or min(max(affordable, _USUAL_BINS), _MOST_BINS)


def _precision(family: str, rows: int, labels_below: Array) -> tuple[float, list[Any]]:
    """Return the unit of gradients, and the fewest bytes that hold each kind of sum of all rows."""
    count_bytes = 2 if rows < 2**16 else 4
    if family == "gaussian":
        held = np.flatnonzero(np.diff(labels_below))
        largest = max(-tree_bins.EDGES[held[0]], tree_bins.EDGES[held[-1] + 1])
        return float(largest) / 2**31, [8, count_bytes]
    # A gradient is at most 1. It keeps 12 to 20 bits, and beyond that the sums need 8 bytes.
    bits = min(31 - rows.bit_length(), 20)
    return (2.0**-bits, [4, count_bytes, 4]) if bits >= 12 else (2.0**-20, [8, count_bytes, 8])


@dataclass
class _Tree:
    """One tree's nodes, level by level, under XGBoost's names."""

    split_indices: list[int] = field(default_factory=list)
    split_conditions: list[float] = field(default_factory=list)
    default_left: list[bool] = field(default_factory=list)
    left_children: list[int] = field(default_factory=list)
    splits: int = 0

    def add(self, value: float, split: Split | None = None) -> None:
        self.split_indices.append(split[0] if split else 0)
        self.split_conditions.append(value)
        self.default_left.append(bool(split and split[2]))
        self.left_children.append(2 * self.splits + 1 if split else -1)
        self.splits += bool(split)

    def add_to_leaves(self, score: float) -> None:
        for node in np.flatnonzero(np.array(self.left_children) < 0):
            self.split_conditions[node] += score


class _Grower:
    """The centre's part: asks for histograms, and chooses the splits and the leaves."""

    def __init__(
        self, settings: BoostedTrees, plan: Plan, widths: list[Any], min_leaf: int
    ) -> None:
        self.settings, self.plan, self.widths, self.min_leaf = settings, plan, widths, min_leaf
        self.starts, self.cuts = plan.starts, plan.cuts
        self.input_of = np.repeat(np.arange(len(plan.cuts)), np.diff(self.starts))
        self.trees: list[_Tree] = []
        self.gains = np.zeros(len(plan.cuts))
        self.levels: list[Level] = []
        """The levels that the sites have yet to hear of."""
        self.unsent: Plan | None = plan

    def ask(self, nodes: int) -> Generator[Any, Any, Array]:
        """Return the histograms of the next nodes, by node, kind of sum and bin."""
        request = HistogramRequest(nodes, len(self.input_of), self.widths, self.levels, self.unsent)
        self.levels, self.unsent = [], None
        return np.stack([each.astype(np.int64) for each in (yield request)], axis=1)

    def grow(self, outputs: int) -> Generator[Any, Any, None]:
        """Add one tree for each output. They share their exchanges."""
        self.trees += (trees := [_Tree() for _ in range(outputs)])
        nodes = list(zip(trees, (yield from self.ask(outputs)), strict=True))
        for depth in range(1, self.settings.depth + 1):
            level: Level = []
            parents = []
            for tree, histogram in nodes:
                total = histogram[:, : self.starts[1]].sum(axis=1)
                if best := self._best_split(histogram, total):
                    split, left = best
                    tree.add(float(np.append(self.cuts[split[0]], LARGEST)[split[1]]), split)
                    parents.append((tree, histogram, left, total - left))
                level.append(best[0] if best else self._leaf(tree, total))
            self.levels.append(level)
            if not parents:
                return
            if depth < self.settings.depth:
                lefts = zip(parents, (yield from self.ask(len(parents))), strict=True)
                nodes = [(t, h) for (t, whole, *_), left in lefts for h in (left, whole - left)]
        self.levels.append(
            [self._leaf(tree, each) for tree, _, *sides in parents for each in sides]
        )

    def _leaf(self, tree: _Tree, sums: Array) -> float:
        step = -sums[0] * self.plan.unit / (self._hessian(sums) + _PENALTY)
        tree.add(value := float(np.float32(self.settings.learning_rate * step)))
        return value

    def _hessian(self, sums: Array) -> Any:
        return sums[2] * self.plan.unit if len(sums) > 2 else sums[1]

    def _worth(self, sums: Array) -> Any:
        """Return twice what a leaf with these sums takes off the loss, or -inf if too small."""
        hessian = self._hessian(sums)
        is_allowed = (sums[1] >= self.min_leaf) & (hessian >= _LEAST_HESSIAN)
        return np.where(is_allowed, (sums[0] * self.plan.unit) ** 2 / (hessian + _PENALTY), -np.inf)

    def _best_split(self, histogram: Array, total: Array) -> tuple[Split, Array] | None:
        """Return a node's best split and the sums of its left side, or None if none gains."""
        if total[1] < 2 * self.min_leaf:
            return None
        # Each input's bins hold all the node's rows, so a running sum gains a total at each.
        below = histogram.cumsum(axis=1) - total[:, None] * self.input_of
        gap_bins = self.starts[1:] - 1
        gaps = histogram[:, gap_bins]
        lefts = np.stack([below, below + gaps[:, self.input_of]] if gaps.any() else [below], axis=1)
        worths = self._worth(lefts) + self._worth(total[:, None, None] - lefts)
        worths[:, gap_bins] = -np.inf
        side, best = divmod(int(worths.argmax()), worths.shape[1])
        if not worths[side, best] > (own := float(self._worth(total))) * (1 + 1e-9):
            return None
        place, left = int(self.input_of[best]), lefts[:, side, best]
        self.gains[place] += worths[side, best] - own
        # If the node has seen no gap, a later one goes with most rows.
        gaps_go_left = side == 1 if gaps[1, place] else 2 * left[1] > total[1]
        return (place, best - int(self.starts[place]), bool(gaps_go_left)), left
