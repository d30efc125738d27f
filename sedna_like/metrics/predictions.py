"""Compare a classifier's scores with its labels, and count the outcomes as a metric's sums."""

from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from sedna_like.errors import SetupError
from sedna_like.metrics.arrays import (
    Flags,
    Numbers,
    by_class,
    class_axis_of,
    is_weighted,
    numbers_of,
    row_count,
    weights_of,
)
from sedna_like.metrics.formulas import RATIOS, Floats
from sedna_like.metrics.intervals import score_edges
from sedna_like.metrics.regression import mean
from sedna_like.metrics.statistics import MAX_LISTED_CLASSES, Metric, Statistics

Average = Literal["macro", "weighted", "micro"]

_MOST_BINS, _FEWEST_BINS, _BINS_IN_ALL = 500, 50, 2000


class Predictions:
    """A classifier's scores and the true labels, checked and arranged as [class, row, position].

    A position is a whole row, or one pixel or time step of it. Labels that are class numbers have a
    length of 1 on the first axis. The arguments are those of `sedna_like.metrics.accuracy`.
    """

    def __init__(
        self,
        labels: ArrayLike,
        outputs: ArrayLike,
        sample_weight: ArrayLike | None,
        class_axis: int | None,
        ignore_index: int | None,
    ) -> None:
        true, scores = numbers_of(labels, "labels"), numbers_of(outputs, "outputs")
        axis = class_axis_of(true, scores, class_axis)
        self._scores = by_class(scores, axis)
        true = true if true.ndim == scores.ndim else np.expand_dims(true, axis)
        self._labels = np.ascontiguousarray(by_class(true, axis))
        self._weights = weights_of(sample_weight, scores.shape, axis)
        self._is_numbered = len(self._labels) < len(self._scores)
        if len(self._labels) > 1 and ignore_index in (0, 1):
            raise SetupError(
                f"ignore_index is {ignore_index}, but the labels are a 0 or 1 for each class. To "
                "leave out a class's rows, give the labels as class numbers."
            )
        # Which labels count. What is ignored or has no weight may hold anything, and so may its
        # scores, since padding often does.
        self._counts: Flags = np.ones(self._labels.shape, bool)
        if ignore_index is not None:
            self._counts &= self._labels != ignore_index
        if self._weights is not None:
            self._counts &= self._weights > 0
        self._check_labels(scores.shape)
        self._positions: Flags = np.logical_or.reduce(self._counts, axis=0)
        self._rows = row_count(self._positions)
        # A model that has diverged gets no value, rather than that of always answering 0.
        self._validity = np.nan if self._any_counts(np.isnan(self._scores)) else 1.0

    def accuracy(self, threshold: float | None) -> float:
        """Return the share of correct positions, with a confusion matrix if each has one class."""
        classes, counts = len(self._scores), self._positions
        if classes > 1 and threshold is not None:
            is_wrong = (self._truth() != self._decisions(threshold)) & self._counts
            return self._share(~is_wrong.any(axis=0), counts)
        if classes == 1:
            true, predicted, classes = self._labels[0], self._decisions(threshold)[0], 2
        else:
            predicted = self._highest()
            true = self._labels[0] if self._is_numbered else self._truth().argmax(axis=0)
        if classes > MAX_LISTED_CLASSES:
            return self._share(true == predicted, counts)
        cells = true[counts].astype(np.intp) * classes + predicted[counts]
        matrix = self._histogram(cells, counts, classes**2).reshape(classes, classes)
        return self._metric("accuracy", matrix)

    def ratio(
        self, formula: str, threshold: float | None, average: Average, parameter: float = 0.0
    ) -> Metric:
        """Return one of `RATIOS`, such as recall, with each class's four counts of outcomes."""
        true, predicted = self._truth(), self._decisions(threshold) & self._counts
        outcomes = [
            [self._weight(is_true & is_predicted) for is_predicted in (~predicted, predicted)]
            for is_true in (self._counts & ~true, true)
        ]
        # Rows are counted apart from the outcomes, in which a row can weigh more than 1 or recur.
        has, gets = (np.logical_or.reduce(each, axis=2) for each in (true, predicted))
        is_behind = RATIOS[formula](has, gets)
        if average == "micro":
            has, is_behind = has.any(axis=0)[None], is_behind.any(axis=0)[None]
        return self._averaged(
            formula,
            np.array(outcomes) * self._validity,
            average,
            parameter=parameter,
            class_rows=tuple(_flags_by_class(is_behind).tolist()),
            true_rows=tuple(_flags_by_class(has).tolist()),
            is_multi_label=threshold is not None and len(has) > 1,
        )

    def curve(self, formula: str, average: Average) -> Metric:
        """Return the area under a curve, with each class's histograms of its probabilities.

        The first and last bins stay empty.
        """
        self._check_probabilities("Apply the sigmoid or the softmax first.")
        filled = min(max(_BINS_IN_ALL // len(self._scores), _FEWEST_BINS), _MOST_BINS)
        edges, bins = score_edges(filled), filled + 2
        histograms, all_counts = [], np.broadcast_to(self._counts, self._scores.shape)
        for true, scores, counts in zip(self._truth(), self._scores, all_counts, strict=True):
            cells = true[counts] * bins + 1 + np.searchsorted(edges, scores[counts])
            histograms.append(self._histogram(cells, counts, 2 * bins).reshape(2, bins))
        return self._averaged(formula, np.stack(histograms, axis=2), average)

    def _truth(self) -> Flags:
        """Mark the true classes of each position that counts."""
        wanted = np.arange(len(self._scores))[:, None, None] if self._is_numbered else 1
        truth: Flags = (self._labels == wanted) & self._counts
        return truth

    def _decisions(self, threshold: float | None) -> Flags:
        """Mark each position's predicted classes: those above `threshold`, or else the highest."""
        if threshold is None and len(self._scores) == 1:
            self._check_probabilities("Give probabilities, or a threshold.")
            threshold = 0.5
        decisions: Flags = (
            self._highest() == np.arange(len(self._scores))[:, None, None]
            if threshold is None
            else np.greater(self._scores, np.float64(threshold), order="C")
        )
        return decisions

    def _highest(self) -> Numbers:
        """Return the class with the highest score. Refuse labels for which no one class is right.

        Such labels do not switch to a threshold by themselves: a batch whose rows all happen to
        have one label would then be scored by another rule than the rest.
        """
        if not self._is_numbered and self._any_counts(self._truth().sum(axis=0) != 1):
            raise SetupError(
                "Some rows have several labels or none, so the highest score cannot be the "
                "prediction. Give a threshold, such as 0.5 for probabilities or 0 for logits. If "
                "these rows are padding, give them a sample_weight of 0. If the columns are steps "
                "and not classes, add an axis, as in outputs[..., None]."
            )
        highest: Numbers = self._scores.argmax(axis=0)
        return highest

    def _weight(self, flags: Flags) -> Floats:
        """Return the total weight of each class's flagged positions."""
        if self._weights is None:
            return _flags_by_class(flags)
        weight: Floats = np.einsum("crp,rp->c", flags, self._weights)
        return weight

    def _histogram(self, cells: Numbers, counts: Flags, size: int) -> Floats:
        """Return the weight in each of `size` cells, given each counting position's cell."""
        weights = None if self._weights is None else self._weights[counts]
        return np.bincount(cells, weights, size).astype(np.float64) * self._validity

    def _share(self, is_right: Flags, counts: Flags) -> float:
        weights = counts if self._weights is None else counts * self._weights
        return mean(is_right * self._validity, sample_weight=weights)

    def _averaged(self, formula: str, table: Floats, average: Average, **options: object) -> Metric:
        if average not in get_args(Average):
            raise SetupError(f"average is {average!r}. Give macro, weighted or micro.")
        if average == "micro":
            table, average = table.sum(axis=2, keepdims=True), "macro"
        return self._metric(formula, table, average=average, **options)

    def _metric(self, formula: str, table: Floats, **options: object) -> Metric:
        options |= {"rows": self._rows, "is_weighted": is_weighted(self._weights)}
        return Metric.of(Statistics.of(formula, table, **options))

    def _any_counts(self, flags: Flags) -> bool:
        """Say whether any of `flags` is set where a label counts."""
        return bool(flags.any() and (flags & self._counts).any())

    def _check_labels(self, shape: tuple[int, ...]) -> None:
        labels, classes = self._labels, len(self._scores) if self._is_numbered else 2
        is_wrong = (labels < 0) | (labels >= classes)
        if labels.dtype.kind == "f":
            is_wrong |= labels != np.floor(labels)
        if self._any_counts(is_wrong):
            raise SetupError(
                f"The labels must be whole numbers from 0 to {classes - 1}, for outputs of the "
                f"shape {shape}. Give a score for each class, or name the label that is to be "
                "left out as ignore_index."
            )

    def _check_probabilities(self, remedy: str) -> None:
        if self._any_counts((self._scores < -1e-6) | (self._scores > 1 + 1e-6)):
            raise SetupError(f"The outputs are not all between 0 and 1. {remedy}")


def _flags_by_class(flags: Flags) -> Floats:
    # NumPy counts a whole array many times faster than along an axis.
    return np.array([np.count_nonzero(each) for each in flags], np.float64)
