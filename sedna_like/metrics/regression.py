"""Metrics of numbers: means, totals, RMSE and R². Each result carries sums that sites can add."""

import math
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from sedna_like.errors import SetupError
from sedna_like.metrics.arrays import (
    Numbers,
    by_class,
    class_axis_of,
    is_weighted,
    misfit,
    numbers_of,
    row_count,
    weights_of,
    without_single_axes,
)
from sedna_like.metrics.formulas import FORMULAS, Floats
from sedna_like.metrics.moments import split_moments
from sedna_like.metrics.statistics import Metric, Statistics


def mean(values: ArrayLike, *, sample_weight: ArrayLike | None = None) -> float:
    """Return the mean of a value that each row has, such as its loss or its absolute error.

    A row may have a value for each pixel or step. A value with a `sample_weight` of 0 is left out,
    even if it is NaN. The mean of no rows is NaN.
    """
    return _summed("mean", numbers_of(values, "values"), sample_weight)


def total(values: ArrayLike, *, sample_weight: ArrayLike | None = None) -> float:
    """Return the sum of per-row `values`, as a metric that the job adds up over all sites.

    For example, a value of 1 for each false alarm and 0 for other rows counts the false alarms.
    """
    return _summed("total", numbers_of(values, "values"), sample_weight)


def rmse(labels: ArrayLike, outputs: ArrayLike, *, sample_weight: ArrayLike | None = None) -> float:
    """Return the root of the mean squared error, over all outputs."""
    with np.errstate(all="ignore"):
        errors = np.subtract(*_paired(labels, outputs), dtype=np.float64)
        return _summed("root_mean", np.square(errors, out=errors), sample_weight)


def r2(
    labels: ArrayLike,
    outputs: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    average: Literal["macro", "weighted"] = "macro",
    class_axis: int | None = None,
) -> float:
    """Return R², the share of the labels' variance that the outputs explain.

    Several targets count equally, or with `average="weighted"` by their labels' variance.
    `class_axis` is the axis of the targets, which images and sequences of several channels need.
    """
    if average not in ("macro", "weighted"):
        raise SetupError(f"average is {average!r}. Give macro or weighted.")
    true, predicted = _paired(labels, outputs)
    axis = class_axis_of(true, predicted, class_axis)
    weights = weights_of(sample_weight, true.shape, axis)
    rows = len(true) if true.size else 0
    true, predicted = (by_class(part, axis) for part in (true, predicted))
    if weights is not None:
        counts = weights > 0
        rows = row_count(counts)
        if not counts.all():
            true, predicted, weights = true[:, counts], predicted[:, counts], weights[counts]
        weights = weights.ravel()
    with np.errstate(all="ignore"):
        table = [_r2_sums(*target, weights) for target in zip(true, predicted, strict=True)]
    options = {"average": average, "rows": rows, "is_weighted": is_weighted(weights)}
    return Metric.of(Statistics.of("split_r2", np.transpose(table), **options))


def _r2_sums(true: Numbers, predicted: Numbers, weights: Floats | None) -> list[float]:
    """Return one target's column of the statistics of R²."""

    def summed(*factors: Floats) -> float:
        # Unlike a dot product, this gives the same bits with any number of threads.
        factors += () if weights is None else (weights,)
        return float(np.einsum(",".join("i" * len(factors)) + "->", *factors))

    labels = true.astype(np.float64).ravel()
    errors = labels - predicted.ravel()
    weight = labels.size if weights is None else float(weights.sum())
    centre = summed(labels) / weight if weight else 0.0
    labels -= centre
    if labels.size and labels[0] == labels[-1] and (labels == labels[0]).all():
        # The mean of equal labels is rounded, which would leave them with a variance.
        centre, labels = float(true.flat[0]), np.zeros_like(labels)
    moments = split_moments(centre, weight, summed(labels), summed(labels, labels))
    return [*moments, summed(errors, errors), labels.size]


def _paired(labels: ArrayLike, outputs: ArrayLike) -> tuple[Numbers, Numbers]:
    """Return labels and outputs in one shape. They may differ in axes of length 1."""
    true, predicted = numbers_of(labels, "labels"), numbers_of(outputs, "outputs")
    if without_single_axes(true.shape) != without_single_axes(predicted.shape):
        raise misfit(true, predicted)
    shape = max(true.shape, predicted.shape, key=len)
    return true.reshape(shape), predicted.reshape(shape)


def _summed(formula: str, values: Numbers, sample_weight: ArrayLike | None) -> Metric:
    """Compute the total, the mean or the root of the mean of `values`, as `formula` says."""
    weights = weights_of(sample_weight, values.shape)
    values = values.reshape(len(values), math.prod(values.shape[1:]))
    with np.errstate(all="ignore"):
        if weights is None:
            sums = [values.sum(dtype=np.float64), values.size]
            rows = len(values) if values.size else 0
        else:
            counts = weights > 0
            sums = [np.einsum("ij,ij->", values, weights), weights.sum()]
            if np.isnan(sums[0]):  # Padding may hold anything, and 0 times NaN is NaN.
                sums[0] = np.einsum("ij,ij->", np.where(counts, values, 0), weights)
            rows = row_count(counts)
    table = np.reshape(sums[: FORMULAS[formula].moments], (-1, 1))
    return Metric.of(Statistics.of(formula, table, rows=rows, is_weighted=is_weighted(weights)))
