"""Metric functions such as accuracy. Each result carries sums that can be added across sites."""

from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sedna_like.errors import InputError, SetupError
from sedna_like.metrics.formulas import FORMULAS, RATIOS, Floats
from sedna_like.metrics.statistics import MAX_LISTED_CLASSES, Metric, Statistics

Average = Literal["macro", "weighted", "micro"]

_MOST_BINS, _FEWEST_BINS, _BINS_IN_ALL = 500, 50, 2000
_LARGEST_LOGIT = 16


def accuracy(
    labels: ArrayLike,
    outputs: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    threshold: float | None = None,
) -> float:
    """Return the share of correct predictions. The job's report gets its confusion matrix too.

    Args:
        labels: Each row's class as a number from 0, or a 0 or 1 for each class.
        outputs: A score for each class on the last axis, or the probability of class 1 of two.
        sample_weight: How much each row counts.
        threshold: A class is predicted when its score is above this. By default the highest score
            wins, and a single probability must be above 0.5.
    """
    rows = _Predictions(labels, outputs, sample_weight)
    true, predicted = rows.truth, rows.decisions(threshold)
    if true.shape[1] == 1:
        true, predicted = np.c_[~true, true], np.c_[~predicted, predicted]
    elif threshold is not None:
        return rows.mean(true == predicted)
    classes, true_class, predicted_class = true.shape[1], true.argmax(1), predicted.argmax(1)
    if classes > MAX_LISTED_CLASSES:
        return rows.mean(true_class == predicted_class)
    cells = np.bincount(true_class * classes + predicted_class, rows.weights, classes**2)
    matrix = cells.reshape(classes, classes) * rows.validity
    return Metric.of(Statistics.of("accuracy", matrix, rows=rows.count))


def precision(
    labels: ArrayLike,
    outputs: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    threshold: float | None = None,
    average: Average = "macro",
) -> float:
    """Return the precision: the share of the predictions of a class that are correct.

    The arguments are those of `accuracy`. With `average`, each class that occurs counts once
    ("macro") or by its rows ("weighted"), or all classes' counts are added first ("micro").
    """
    rows = _Predictions(labels, outputs, sample_weight)
    return rows.metric("precision", rows.decisions(threshold), 2, average)


def recall(
    labels: ArrayLike,
    outputs: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    threshold: float | None = None,
    average: Average = "macro",
) -> float:
    """Return the recall: the share of a class's rows that are predicted as that class.

    The arguments are those of `precision`.
    """
    rows = _Predictions(labels, outputs, sample_weight)
    return rows.metric("recall", rows.decisions(threshold), 2, average)


def f_score(
    labels: ArrayLike,
    outputs: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    threshold: float | None = None,
    average: Average = "macro",
    beta: float = 1.0,
) -> float:
    """Return the harmonic mean of `precision` and `recall`. Recall counts `beta` times as much."""
    rows = _Predictions(labels, outputs, sample_weight)
    return rows.metric("f_score", rows.decisions(threshold), 2, average, float(beta))


def iou(
    labels: ArrayLike,
    outputs: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    threshold: float | None = None,
    average: Average = "macro",
) -> float:
    """Return the intersection over union (Jaccard index) of a class's predicted and true rows.

    The arguments are those of `precision`.
    """
    rows = _Predictions(labels, outputs, sample_weight)
    return rows.metric("iou", rows.decisions(threshold), 2, average)


def roc_auc(
    labels: ArrayLike,
    outputs: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    average: Average = "macro",
) -> float:
    """Return the area under the ROC curve, each class against the rest, from probabilities."""
    rows = _Predictions(labels, outputs, sample_weight)
    return rows.metric("roc_auc", *rows.score_bins(), average)


def pr_auc(
    labels: ArrayLike,
    outputs: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    average: Average = "macro",
) -> float:
    """Return the area under the precision-recall curve, computed as average precision.

    As in `roc_auc`, `outputs` are probabilities, and each class is scored against the rest.
    """
    rows = _Predictions(labels, outputs, sample_weight)
    return rows.metric("average_precision", *rows.score_bins(), average)


def mean(values: ArrayLike, *, sample_weight: ArrayLike | None = None) -> float:
    """Return the mean of a value that each row has, such as its loss or its absolute error."""
    return _summed("mean", values, sample_weight)


def total(values: ArrayLike, *, sample_weight: ArrayLike | None = None) -> float:
    """Return the sum of per-row `values`, as a metric that the job adds up over all sites.

    For example, a value of 1 for each false alarm and 0 for other rows counts the false alarms.
    """
    return _summed("total", values, sample_weight)


def rmse(labels: ArrayLike, outputs: ArrayLike, *, sample_weight: ArrayLike | None = None) -> float:
    """Return the root of the mean squared error, over all outputs."""
    true, predicted = _paired(labels, outputs)
    return _summed("root_mean", (true - predicted) ** 2, sample_weight)


def r2(
    labels: ArrayLike,
    outputs: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    average: Literal["macro", "weighted"] = "macro",
) -> float:
    """Return R², the share of the labels' variance that the outputs explain.

    Several outputs count equally, or with `average="weighted"` by their labels' variance.
    """
    if average not in ("macro", "weighted"):
        raise SetupError(f"average is {average!r}. Give macro or weighted.")
    true, predicted = _paired(labels, outputs)
    weights = _weights_of(sample_weight, true.shape[:-1])[:, None]
    rows = _row_count(weights, true.shape[:-1])
    true, predicted = (part.reshape(-1, true.shape[-1]) for part in (true, predicted))
    weights = np.broadcast_to(weights, true.shape)
    terms = weights, weights * true, weights * true**2, weights * (true - predicted) ** 2
    moments = [term.sum(axis=0) for term in (*terms, weights > 0)]
    return Metric.of(Statistics.of("r2", moments, average=average, rows=rows))


class _Predictions:
    """A classifier's scores and the true labels, checked and flattened to [position, class].

    A position is a row, or one pixel or time step of a row.
    """

    def __init__(self, labels: ArrayLike, outputs: ArrayLike, sample_weight: ArrayLike | None):
        true, scores = _columns_of(labels, "labels"), _columns_of(outputs, "outputs")
        positions, width = scores.shape[:-1], scores.shape[-1]
        if true.shape not in (scores.shape, positions, (*positions, 1)):
            raise _misfit(true, scores)
        is_numbered = true.shape != scores.shape and width > 1
        classes = width if is_numbered else 2
        if not np.isin(true, np.arange(classes)).all():
            raise SetupError(
                f"The labels must be whole numbers from 0 to {classes - 1}, for outputs of the "
                f"shape {scores.shape}. Give a score for each class."
            )
        self.scores = scores.reshape(-1, width)
        self.truth: NDArray[np.bool_] = (
            true.reshape(-1, 1) == np.arange(width) if is_numbered else true.reshape(-1, width) == 1
        )
        self.weights = _weights_of(sample_weight, positions)
        self._shape = positions[0], int(np.prod(positions[1:]))
        self.count = _row_count(self.weights, positions)
        # A model that has diverged gets no value, rather than that of always answering 0.
        self.validity = np.nan if np.isnan(scores).any() else 1.0

    def decisions(self, threshold: float | None) -> NDArray[np.bool_]:
        """Convert a classifier's scores to booleans that mark each row's predicted classes.

        A class is predicted if its score is above `threshold`. Without a threshold, the class with
        the highest score is predicted, and a single probability must be above 0.5.
        """
        if threshold is not None:
            return self.scores > threshold
        if self.scores.shape[1] == 1:
            return self._probabilities("Give probabilities, or a threshold.") > 0.5
        highest: NDArray[np.bool_] = self.scores.argmax(1)[:, None] == range(self.scores.shape[1])
        return highest

    def score_bins(self) -> tuple[NDArray[np.intp], int]:
        """Sort predicted probabilities into histogram bins, for ROC and precision-recall curves.

        Return each probability's bin index, and the number of bins. The first and last bins stay
        empty.
        """
        count = min(max(_BINS_IN_ALL // self.scores.shape[1], _FEWEST_BINS), _MOST_BINS)
        # Even steps would put all the scores of a rare class into a few bins.
        reach = np.arcsinh(2 * _LARGEST_LOGIT)
        edges = 1 / (1 + np.exp(-np.sinh(np.linspace(-reach, reach, count - 1)) / 2))
        scores = self._probabilities("Apply the sigmoid or the softmax first.")
        return 1 + np.searchsorted(edges, scores), count + 2

    def mean(self, values: NDArray[np.bool_]) -> float:
        """Return the mean of one boolean per prediction, such as whether it is right, as a metric.

        Each prediction counts by its sample weight.
        """
        by_row = values.reshape(*self._shape, *values.shape[1:]) * self.validity
        return mean(by_row, sample_weight=self.weights.reshape(self._shape))

    def metric(
        self, formula: str, bins: NDArray[Any], count: int, average: Average, parameter: float = 0.0
    ) -> Metric:
        """Compute the classification metric named `formula`, such as recall, from binned scores.

        `bins` holds the index of each predicted score's bin, and `count` is the number of bins. The
        result carries a histogram that can be added across sites: for each class, how many positive
        and how many negative rows fall into each bin.
        """
        if average not in get_args(Average):
            raise SetupError(f"average is {average!r}. Give macro, weighted or micro.")
        cells = self.truth * count + bins
        histogram = np.transpose([np.bincount(each, self.weights, 2 * count) for each in cells.T])
        histogram = histogram.reshape(2, count, -1) * self.validity
        if average == "micro":
            histogram, average = histogram.sum(axis=2, keepdims=True), "macro"
        options: dict[str, Any] = {"average": average, "parameter": parameter, "rows": self.count}
        if formula in RATIOS:
            # Counted apart from the histogram, in which a row can weigh more than 1 or recur.
            is_behind = RATIOS[formula](self.truth, bins) & (self.weights > 0)[:, None]
            by_row = is_behind.reshape(*self._shape, bins.shape[1]).any(axis=1)
            by_row = by_row if histogram.shape[2] > 1 else by_row.any(axis=1, keepdims=True)
            options["class_rows"] = tuple(map(float, by_row.sum(axis=0)))
        return Metric.of(Statistics.of(formula, histogram, **options))

    def _probabilities(self, remedy: str) -> Floats:
        if ((self.scores < -1e-6) | (self.scores > 1 + 1e-6)).any():
            raise SetupError(f"The outputs are not all between 0 and 1. {remedy}")
        return self.scores


def _paired(labels: ArrayLike, outputs: ArrayLike) -> tuple[Floats, Floats]:
    true, predicted = _columns_of(labels, "labels"), _columns_of(outputs, "outputs")
    if true.shape != predicted.shape:
        raise _misfit(true, predicted)
    return true, predicted


def _summed(formula: str, values: ArrayLike, sample_weight: ArrayLike | None) -> Metric:
    """Compute the total, the mean or the root of the mean of per-row `values`, as `formula` says.

    The result carries the sums that it was computed from, so that the results of several sites can
    be combined exactly.
    """
    numbers = _columns_of(values, "values")
    weights = _weights_of(sample_weight, numbers.shape)
    moments = [[(numbers.ravel() * weights).sum()], [weights.sum()]][: FORMULAS[formula].moments]
    return Metric.of(Statistics.of(formula, moments, rows=_row_count(weights, numbers.shape)))


def _row_count(weights: Floats, shape: tuple[int, ...]) -> int:
    """Count the rows of data that have a sample weight above 0.

    `weights` is the flattened form of an array of `shape`, whose first axis is the rows. A row may
    have several weights, such as one for each pixel, and counts if any of them is above 0.
    """
    return int(weights.reshape(shape).any(axis=tuple(range(1, len(shape)))).sum())


def _columns_of(given: ArrayLike, name: str) -> Floats:
    """Convert a metric's argument to floats with at least two axes, the first for the rows."""
    try:
        array = np.atleast_1d(np.asarray(given)).astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"The metric's {name} are not an array of numbers: {error}.") from error
    return array[:, None] if array.ndim == 1 else array


def _weights_of(sample_weight: ArrayLike | None, shape: tuple[int, ...]) -> Floats:
    """Return one sample weight for each element of an array of `shape`, as a flat array."""
    if sample_weight is None:
        return np.ones(shape).ravel()
    weights = _columns_of(sample_weight, "sample weights")
    weights = weights[..., 0] if weights.shape[-1] == 1 else weights
    if weights.shape != shape[: weights.ndim] or not (weights >= 0).all():
        raise SetupError(
            f"sample_weight has the shape {weights.shape}, for rows of the shape {shape}. "
            "Give a number that is 0 or more for each row."
        )
    spread = weights.reshape(weights.shape + (1,) * (len(shape) - weights.ndim))
    return np.broadcast_to(spread, shape).ravel()


def _misfit(labels: Floats, outputs: Floats) -> SetupError:
    return SetupError(
        f"The labels have the shape {labels.shape}, but the outputs have {outputs.shape}. "
        "Give one label for each output, with classes on the last axis."
    )
