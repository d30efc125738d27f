"""Formulas that compute a metric for each class from a table of sums. 0 / 0 gives NaN.

The last axis of a table is the class. There are three kinds:

    moments    [sum, class]         such as the total and the weight of a mean
    histogram  [truth, bin, class]  the weight of negative and positive rows, by rising score
    matrix     [true, predicted]    a confusion matrix

A histogram with two bins holds the four counts at one threshold.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sedna_like.metrics.moments import PARTS, split_variation

Floats = NDArray[np.float64]


class Counts(NamedTuple):
    """A classifier's counts of true positives, false positives, false negatives and true negatives.

    Each is an array with a row for each decision threshold and a column for each class.
    """

    true_positives: Floats
    false_positives: Floats
    false_negatives: Floats
    true_negatives: Floats

    @classmethod
    def of(cls, table: Floats) -> "Counts":
        """Derive true and false positives and negatives from a histogram or a confusion matrix.

        A histogram of scores gives them for a threshold at each bin's edge.
        """
        if table.ndim == 2:
            hits, true, predicted = np.diag(table)[None], table.sum(axis=1), table.sum(axis=0)
            return cls(hits, predicted - hits, true - hits, table.sum() - true - predicted + hits)
        below = np.cumsum(table, axis=1)[:, :-1]
        above = np.cumsum(table[:, ::-1], axis=1)[:, -2::-1]
        return cls(above[1], above[0], below[1], below[0])

    @property
    def precision(self) -> Floats:
        return self.true_positives / (self.true_positives + self.false_positives)

    @property
    def recall(self) -> Floats:
        return self.true_positives / (self.true_positives + self.false_negatives)

    @property
    def specificity(self) -> Floats:
        return self.true_negatives / (self.true_negatives + self.false_positives)


def _f_score(counts: Counts, beta: float) -> Floats:
    hits = (1 + beta * beta) * counts.true_positives
    return hits / (hits + beta * beta * counts.false_negatives + counts.false_positives)


def _iou(counts: Counts, _: float) -> Floats:
    hits = counts.true_positives
    return hits / (hits + counts.false_positives + counts.false_negatives)


def _area(x: Floats, y: Floats, side: float) -> Floats:
    """Return the area under the curve through the points (x, y), for each class.

    With `side` 0 it uses the trapezoid rule. With -1 or 1, each interval takes the height of its
    lower or its higher end, which gives a lower or an upper bound.
    """
    heights = (y[:-1] + y[1:] + side * np.abs(np.diff(y, axis=0))) / 2
    area: Floats = (-np.diff(x, axis=0) * heights).sum(axis=0)
    return area


def _roc_auc(counts: Counts, side: float) -> Floats:
    return _area(1 - counts.specificity, counts.recall, side)


def _average_precision(counts: Counts, _: float) -> Floats:
    gains = -np.diff(counts.recall, axis=0)
    area: Floats = (gains * np.nan_to_num(counts.precision[:-1])).sum(axis=0)
    return area


def _pr_auc(counts: Counts, side: float) -> Floats:
    """Return the area under the precision-recall curve, after Davis and Goadrich (2006)."""
    if side:
        return _area(counts.recall, np.nan_to_num(counts.precision), side)
    hits, flagged = counts.true_positives, counts.true_positives + counts.false_positives
    slope = np.nan_to_num(np.diff(hits, axis=0) / np.diff(flagged, axis=0))
    growth = np.log(np.where(flagged[1:] > 0, flagged[:-1] / flagged[1:], 1))
    pieces = slope * (-np.diff(hits, axis=0) + (hits[1:] - slope * flagged[1:]) * growth)
    area: Floats = pieces.sum(axis=0) / (hits + counts.false_negatives)[0]
    return area


def _best_rate(wanted: str, constrained: str, counts: Counts, least: float) -> Floats:
    rates, limits = getattr(counts, wanted), getattr(counts, constrained)
    # In single precision, as Keras decides it: 9 of 10 meets a constraint of 0.9.
    allowed = np.nan_to_num(limits).astype(np.float32) >= np.float32(least)
    best = np.where(allowed, np.nan_to_num(rates), 0).max(axis=0)
    return np.where(np.isnan(rates + limits).all(axis=0), np.nan, best)


def _cell(name: str, counts: Counts, _: float) -> Floats:
    cell: Floats = getattr(counts, name)
    return cell


def variation(moments: Floats) -> Floats:
    """Return the denominator of R²: the labels' sum of squared differences from their mean.

    `moments` starts with the total weight, the sum of the labels and the sum of their squares.
    Keras keeps each as one number, and `sedna_like.metrics.r2` splits each into several.
    """
    if len(moments) > 3 * PARTS:
        return split_variation(moments)
    weight, labels, squares = moments[:3]
    spread: Floats = squares - labels * labels / weight
    return np.where(spread > 1e-14 * squares, spread, 0)


def _r2(moments: Floats, regressors: float) -> Floats:
    errors, rows = moments[-2:]
    unexplained = np.where((errors == 0) & (rows > 0), 0, errors / variation(moments))
    freedom = rows - regressors - 1
    explained: Floats = 1 - unexplained * np.where(freedom > 0, (rows - 1) / freedom, 1)
    return explained


@dataclass(frozen=True)
class Formula:
    """The definition of a metric, such as recall: how to compute it, and whether higher is better.

    `compute` takes the metric's sufficient statistics, such as counts of true and false positives,
    and returns the metric's value for each class.
    """

    compute: Callable[..., Floats]
    moments: int = 0
    """How many sums over the data rows a metric needs for each of the model's outputs, such as 2
    for a mean (the total and the weight). It is 0 for a classification metric, which is computed
    from counts of true and false positives and negatives."""
    is_curve: bool = False
    direction: int = 1
    """1 if a higher value of the metric is better, -1 if a lower one is, and 0 if it is unknown."""


RATIOS: dict[str, Callable[[Any, Any], Any]] = {
    "precision": lambda is_true, is_predicted: is_predicted,
    "recall": lambda is_true, is_predicted: is_true,
    "f_score": operator.or_,
    "iou": operator.or_,
}
"""The classification metrics whose value for a class is computed from only some of the rows, as
recall is from the rows that truly have the class. Each name maps to a function of (is_true,
is_predicted) that says whether a row counts towards the class's value."""

FORMULAS = {
    "total": Formula(lambda sums, _: sums[0], moments=1, direction=0),
    "mean": Formula(lambda sums, _: sums[0] / sums[1], moments=2, direction=0),
    "root_mean": Formula(lambda sums, _: np.sqrt(sums[0] / sums[1]), moments=2, direction=-1),
    "exp_mean": Formula(lambda sums, _: np.exp(sums[0] / sums[1]), moments=2, direction=-1),
    "r2": Formula(_r2, moments=5),
    "split_r2": Formula(_r2, moments=3 * PARTS + 2),
    "accuracy": Formula(lambda counts, _: counts.true_positives.sum() / np.sum(counts, 0)[:, :1]),
    **{name: Formula(partial(_cell, name), direction=0) for name in Counts._fields},
    "precision": Formula(partial(_cell, "precision")),
    "recall": Formula(partial(_cell, "recall")),
    "f_score": Formula(_f_score),
    "iou": Formula(_iou),
    "roc_auc": Formula(_roc_auc, is_curve=True),
    "pr_auc": Formula(_pr_auc, is_curve=True),
    "average_precision": Formula(_average_precision, is_curve=True),
    **{
        f"{wanted}_at_{constrained}": Formula(partial(_best_rate, wanted, constrained), 0, True)
        for other in ("precision", "specificity")
        for wanted, constrained in ((other, "recall"), ("recall", other))
    },
}
