"""Confidence intervals and calibration curves, from the sums behind a classifier's metrics.

Both hold only for sums that count independent rows, once each. Sums of sample weights, or of the
many pixels of one image, would give an interval that is too narrow, so they get none.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import TypeVar

import numpy as np

from sedna_like.metrics.formulas import FORMULAS, RATIOS, Counts, Floats
from sedna_like.metrics.statistics import MAX_LISTED_CLASSES, Statistics

Interval = tuple[float, float]
"""The lower and the upper end of a 95% confidence interval."""

FEWEST_ROWS_OF_A_CLASS = 10
"""An AUC has an interval only if it has this many positive rows, and as many negative ones. With
fewer, DeLong's interval misses the true value far more often than one time in twenty."""
MOST_GROUPS, FEWEST_ROWS_OF_A_GROUP = 10, 20

T = TypeVar("T")

_Z = NormalDist().inv_cdf(0.975)
_LARGEST_LOGIT = 16
_KERAS_BINS = 201
_ACCURACY = re.compile(r"(?<![a-z])acc(uracy)?(?![a-z])")


@dataclass(frozen=True)
class CalibrationPoint:
    """One point of a calibration curve: a group of rows with similar predicted probabilities."""

    predicted: float
    """The mean of the probabilities that the model gave these rows."""
    observed: float
    """The share of these rows that truly have the class."""
    interval: Interval
    """The 95% confidence interval of `observed`."""
    rows: int


def intervals(
    statistics: Mapping[str, Statistics], samples: Mapping[str, int]
) -> dict[str, Interval]:
    """Return the 95% confidence interval of each metric that has one, by the metric's name.

    A proportion gets Wilson's interval, and the area under a ROC curve gets DeLong's. An average
    over classes has none, but each class has its own, under a name such as `recall/2`.

    Args:
        statistics: The sums behind each metric of one evaluation.
        samples: For each metric, the number of rows that were evaluated.
    """
    found: dict[str, Interval] = {}
    for name, sums in _counting_rows(statistics, samples).items():
        found |= _named(name, sums, list(_class_intervals(name, sums)))
    return found


def calibration(
    statistics: Mapping[str, Statistics], samples: Mapping[str, int]
) -> dict[str, list[CalibrationPoint]]:
    """Return a calibration curve for each AUC, from its histogram of predicted probabilities.

    The arguments and the names in the result are those of `intervals`.
    """
    curves: dict[str, list[CalibrationPoint]] = {}
    for name, sums in _counting_rows(statistics, samples).items():
        if (scores := _bin_scores(sums)) is not None:
            by_class = [list(_points(each, scores)) for each in np.moveaxis(sums.table, 2, 0)]
            curves |= _named(name, sums, by_class)
    return curves


def score_edges(bins: int) -> Floats:
    """Return the probabilities between the `bins` bins into which `roc_auc` sorts its scores."""
    # Even steps would put all the scores of a rare class into a few bins.
    reach = np.arcsinh(2 * _LARGEST_LOGIT)
    edges: Floats = 1 / (1 + np.exp(-np.sinh(np.linspace(-reach, reach, bins - 1)) / 2))
    return edges


def _named(name: str, sums: Statistics, by_class: Sequence[T | None]) -> dict[str, T]:
    """Name each class's result as the class's value of the metric is named. Skip empty ones."""
    listed = enumerate(by_class if len(by_class) <= MAX_LISTED_CLASSES else ())
    named = {f"{name}/{i}" if len(by_class) > 1 else name: each for i, each in listed if each}
    if f"{name}/1" in named and _has_two_sides(sums):
        named[name] = named[f"{name}/1"]
    return named


def _counting_rows(
    statistics: Mapping[str, Statistics], samples: Mapping[str, int]
) -> dict[str, Statistics]:
    """Return those of `statistics` that have no weights, and add up to the rows evaluated."""
    plain = {n: s for n, s in statistics.items() if s.is_valid() and not s.is_weighted}
    whole = {n: s for n, s in plain.items() if not (s.table % 1).any()}
    kept = {n: s for n, s in whole.items() if samples.get(n) and np.all(_total(s) == samples[n])}
    # Keras's recall counts only the positive rows, and its precision only those predicted so. The
    # first is checked against another metric's positive rows, and the second against the first.
    single = {n: s for n, s in whole.items() if s.shape == (2, 2, 1) and s.class_weights}
    positives = [s.table[1].sum() for s in kept.values() if s.shape[2:] == (1,)]
    recalls = {
        n: s for n, s in single.items() if s.formula == "recall" and s.table[1].sum() in positives
    }
    hits = [s.sums[-1] for s in recalls.values()]
    precisions = {
        n: s for n, s in single.items() if s.formula == "precision" and s.sums[-1] in hits
    }
    return kept | recalls | precisions


def _total(sums: Statistics) -> Floats:
    """Return the weight of all that a metric has counted, for each class."""
    total: Floats = sums.table[-1] if FORMULAS[sums.formula].moments else sums.table.sum((0, 1))
    return total


def _class_intervals(name: str, sums: Statistics) -> Iterator[Interval | None]:
    if sums.formula == "mean":
        # Keras keeps an accuracy as a mean, and only its name tells that it is one of 0s and 1s.
        if _ACCURACY.search(name.lower()) and sums.shape == (2, 1) and 0 <= sums.value() <= 1:
            yield _wilson(*sums.sums)
    elif sums.formula == "accuracy" and sums.is_matrix:
        yield _wilson(sums.table.trace(), sums.table.sum())
    elif sums.formula == "roc_auc" and not sums.parameter:
        yield from (_delong(*each) for each in np.moveaxis(sums.table, 2, 0))
    elif sums.formula in RATIOS and (sums.formula != "f_score" or sums.parameter == 1):
        hits, false_alarms, misses, _ = (cells[0] for cells in Counts.of(sums.table))
        is_behind = RATIOS[sums.formula]
        rows = hits + is_behind(False, True) * false_alarms + is_behind(True, False) * misses
        for right, count in zip(hits, rows, strict=True):
            ends = _wilson(right, count) if count else None
            if ends and sums.formula == "f_score":
                # F1 is 2 J / (1 + J), and rises with the proportion J, the Jaccard index.
                ends = 2 * ends[0] / (1 + ends[0]), 2 * ends[1] / (1 + ends[1])
            yield ends


def _has_two_sides(sums: Statistics) -> bool:
    """Say whether an AUC's two classes are opposites with one curve, as after a softmax."""
    if sums.formula != "roc_auc" or sums.shape[-1] != 2:
        return False
    rows, areas = sums.table.sum(axis=1), sums.by_class()
    return bool(rows[0, 0] == rows[1, 1] and abs(areas[0] - areas[1]) < 0.001)


def _wilson(hits: float, rows: float) -> Interval:
    """Return the score interval of the proportion `hits` / `rows` (Wilson, 1927)."""
    middle = (hits + _Z**2 / 2) / (rows + _Z**2)
    return _around(middle, _Z * np.sqrt(hits * (1 - hits / rows) + _Z**2 / 4) / (rows + _Z**2))


def _delong(negatives: Floats, positives: Floats) -> Interval | None:
    """Return an AUC's interval (DeLong, DeLong and Clarke-Pearson, 1988) from two histograms.

    Scores in one bin are ties. If the classes do not overlap at all, the method estimates no
    variance, which would claim certainty, so there is no interval.
    """
    if min(negatives.sum(), positives.sum()) < FEWEST_ROWS_OF_A_CLASS:
        return None
    variance = 0.0
    for own, other in (negatives, positives), (positives, negatives):
        # The share of the other class that a row of each bin outranks. Its mean over the positive
        # rows, which come last, is the AUC.
        outranked = (np.cumsum(other) - other / 2) / other.sum()
        area = own @ outranked / own.sum()
        variance += own @ (outranked - area) ** 2 / (own.sum() - 1) / own.sum()
    return _around(area, _Z * np.sqrt(variance)) if variance > 0 else None


def _around(middle: float, reach: float) -> Interval:
    return float(max(middle - reach, 0)), float(min(middle + reach, 1))


def _bin_scores(sums: Statistics) -> Floats | None:
    """Return the probability in the middle of each bin of an AUC's histogram, if that is known."""
    if sums.formula not in ("roc_auc", "pr_auc", "average_precision") or sums.shape[1] < 4:
        return None
    bins = sums.shape[1] - 2  # The first and the last lie outside 0 to 1.
    if not sums.class_weights:
        edges = np.r_[0, score_edges(bins), 1]
    elif sums.shape[1] == _KERAS_BINS:
        edges = np.linspace(0, 1, bins + 1)
    else:
        return None  # Keras's sums do not tell where the thresholds that a user has chosen are.
    scores: Floats = np.r_[0, (edges[:-1] + edges[1:]) / 2, 1]
    return scores


def _points(histogram: Floats, scores: Floats) -> Iterator[CalibrationPoint]:
    """Join a histogram's bins into groups with about equally many rows, and yield their points."""
    rows, positives = histogram.sum(axis=0), histogram[1]
    reached, start, done = np.cumsum(rows), 0, 0.0
    size = max(reached[-1] // MOST_GROUPS, FEWEST_ROWS_OF_A_GROUP)
    while reached[-1] - done >= FEWEST_ROWS_OF_A_GROUP:
        wanted = max((done // size + 1) * size, done + FEWEST_ROWS_OF_A_GROUP)
        end = int(np.searchsorted(reached, wanted)) + 1
        if reached[-1] - rows[:end].sum() < max(size / 2, FEWEST_ROWS_OF_A_GROUP):
            end = len(rows)
        count, hits = float(rows[start:end].sum()), float(positives[start:end].sum())
        predicted = float(rows[start:end] @ scores[start:end] / count)
        yield CalibrationPoint(predicted, hits / count, _wilson(hits, count), int(count))
        start, done = end, done + count
