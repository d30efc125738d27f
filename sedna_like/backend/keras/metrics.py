"""Read the raw totals behind Keras metrics, such as confusion counts or summed losses.

A job adds up these totals over all sites, to compute each metric exactly for their combined data.
"""

from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from keras import metrics
from msgspec.structs import replace

from sedna_like.backend.keras.variables import overrides
from sedna_like.metrics.formulas import Counts, Floats
from sedna_like.metrics.statistics import MAX_LISTED_CLASSES, Metric, Statistics

_COUNTS = {
    metrics.TruePositives: "true_positives",
    metrics.FalsePositives: "false_positives",
    metrics.FalseNegatives: "false_negatives",
    metrics.TrueNegatives: "true_negatives",
}
_CONSTRAINED = {
    metrics.PrecisionAtRecall: "precision_at_recall",
    metrics.RecallAtPrecision: "recall_at_precision",
    metrics.SensitivityAtSpecificity: "recall_at_specificity",
    metrics.SpecificityAtSensitivity: "specificity_at_recall",
}
_LOGGING_METHODS = ("train_step", "test_step", "compute_metrics", "get_metrics_result")
_SIDES = {"minoring": -1.0, "interpolation": 0.0, "majoring": 1.0}
_RESULT_NAMES: WeakKeyDictionary[Any, list[str]] = WeakKeyDictionary()


def logged_metrics(model: Any, logs: Mapping[str, Any]) -> dict[str, Any]:
    """Return an epoch's metric values, given the `logs` that its last Keras step returned.

    Tensors become numbers or arrays. Where possible, the value of one of the model's metrics
    becomes a `Metric`, which also holds the sums needed to pool it across sites.
    """
    values = {name: np.asarray(value) for name, value in logs.items()}
    plain = {name: value if value.ndim else value.item() for name, value in values.items()}
    # A step of the user's may log some other number under the name of one of the model's metrics.
    is_custom = any(overrides(model, name) for name in _LOGGING_METHODS)
    return with_statistics(model, plain, verify=is_custom)


def with_statistics(model: Any, logs: Mapping[str, Any], *, verify: bool) -> dict[str, Any]:
    """Return a copy of Keras `logs` with each metric's value converted to a `Metric` if possible.

    A `Metric` is a number that also holds the raw totals it was computed from, such as confusion
    counts, so that it can be pooled across sites. With `verify`, a logged value is converted only
    if it equals the current result of the model's Keras metric of that name, since a custom step
    may log something else under the name.
    """
    result = dict(logs)
    for name, metric in _named_metrics(model):
        if name not in logs or isinstance(value := logs[name], Metric):
            continue
        if (statistics := _statistics(metric)) is None:
            continue
        if verify and not _is_result_of(metric, value):
            # A history of `fit` has a value for each epoch, and the metric holds the last.
            if not (isinstance(value, list) and value and _is_result_of(metric, value[-1])):
                continue
            value = value[-1]
        statistics = replace(statistics, is_weighted=_may_be_weighted(model, metric))
        # A site's rows count in the pool even where Keras can make no number of them alone.
        is_number = np.size(value) == 1 and np.isfinite(value).all()
        result[name] = Metric.of(statistics, np.asarray(value).item() if is_number else None)
    return result


def _may_be_weighted(model: Any, metric: Any) -> bool:
    """Say whether a metric can get sample weights, since it does not record whether it has.

    Only those in `compile(metrics=...)` never do.
    """
    by_output = getattr(getattr(model, "_compile_metrics", None), "_flat_metrics", ())
    return not any(metric is each for listed in by_output if listed for each in listed.metrics)


def _is_result_of(metric: Any, value: Any) -> bool:
    try:
        return np.array_equal(value, metric.result(), equal_nan=True)
    except TypeError:
        return False


def _named_metrics(model: Any) -> Iterator[tuple[str, Any]]:
    compiled: Any = getattr(model, "_compile_metrics", None)
    for metric in model.metrics:
        if metric is not compiled:
            yield metric.name, metric
        elif metric.built:
            # Keras adds the output's name and "weighted", and tells these only with the results.
            if metric not in _RESULT_NAMES:
                _RESULT_NAMES[metric] = list(metric.result())
            yield from zip(_RESULT_NAMES[metric], metric.metrics, strict=False)


def _statistics(metric: Any) -> Statistics | None:
    """Return the raw totals that a built-in Keras metric has accumulated, such as confusion counts.

    They can be added up over all sites to compute the metric exactly. Return None for a metric
    whose formula this package does not know.
    """

    def is_a(kind: Any) -> bool:
        """Return whether the Keras metric is of the class `kind`, with `result` not overridden."""
        return isinstance(metric, kind) and type(metric).result is kind.result

    if not getattr(metric, "_built", True):
        return None
    if is_a(metrics.Mean) or is_a(metrics.RootMeanSquaredError):
        formula = "mean" if is_a(metrics.Mean) else "root_mean"
        return Statistics.of(formula, _read(metric, "total", "count"))
    if is_a(metrics.Sum):
        return Statistics.of("total", _read(metric, "total"))
    if is_a(metrics.R2Score):
        return _r2(metric)
    for kind, formula in _COUNTS.items():
        if is_a(kind):
            (count,) = _read(metric, "accumulator")
            cells = (count * (name == formula) for name in Counts._fields)
            return Statistics.of(formula, _at_one_threshold(*cells))
    for kind, formula in _CONSTRAINED.items():
        if is_a(kind):
            return Statistics.of(formula, _histogram(metric), parameter=float(metric.value))
    for kind, formula in ((metrics.Precision, "precision"), (metrics.Recall, "recall")):
        if is_a(kind):
            return _by_class(formula, _at_one_threshold(*_read(metric, *Counts._fields)))
    if is_a(metrics.FBetaScore):
        table = _at_one_threshold(*_read(metric, *Counts._fields))
        options = {"parameter": float(metric.beta), "is_multi_label": metric.threshold is not None}
        if metric.average == "weighted":
            return Statistics.of("f_score", table, average="weighted", **options)
        return _by_class("f_score", table, **options)
    if is_a(metrics.AUC) and metric.curve.name in ("ROC", "PR"):
        formula, side = f"{metric.curve.name.lower()}_auc", _SIDES[metric.summation_method.value]
        weights = metric.label_weights if metric.multi_label else None
        return _by_class(formula, _histogram(metric), weights, parameter=side)
    return _iou(metric) if is_a(metrics.IoU) else None


def _by_class(formula: str, table: Floats, weights: Any = None, **options: Any) -> Statistics:
    """Return the `Statistics` of a metric that is averaged over classes, such as macro F1.

    `Statistics` hold the raw counts that are added up over all sites to compute a metric exactly.
    `formula` names the metric, `table` has the counts for each class, and `weights` has each
    class's weight in the average. As in Keras, the average includes classes that have no rows.
    """
    weights = np.ones(table.shape[-1]) if weights is None else np.asarray(weights, np.float64)
    return Statistics.of(formula, table, class_weights=tuple(weights.tolist()), **options)


def _r2(metric: Any) -> Statistics:
    moments = _read(metric, "count", "sum", "squared_sum", "total_mse", "num_samples")
    weight, labels, squares = moments[:3]
    # Single precision leaves labels that are all equal with a variance of rounding errors.
    least = np.divide(labels * labels, weight, np.zeros_like(weight), where=weight > 0)
    moments[2] = np.where(np.isclose(squares, least, rtol=1e-7, atol=0), least, squares)
    average = "weighted" if metric.class_aggregation == "variance_weighted_average" else "macro"
    return Statistics.of("r2", moments, average=average, parameter=float(metric.num_regressors))


def _iou(metric: Any) -> Statistics:
    (table,) = _read(metric, "total_cm")
    if len(table) > MAX_LISTED_CLASSES:
        table = _at_one_threshold(*(cells[0] for cells in Counts.of(table)))
    return _by_class("iou", table, np.isin(range(metric.num_classes), metric.target_class_ids))


def _at_one_threshold(*counts: Floats) -> Floats:
    hits, false_alarms, misses, rejections = counts
    return np.array([[rejections, false_alarms], [misses, hits]])


def _histogram(metric: Any) -> Floats:
    """Return histograms of the predicted scores of negative and of positive rows.

    They are computed from the confusion counts that a Keras AUC metric keeps at each threshold.
    """
    counts = Counts(*(part.reshape(len(part), -1) for part in _read(metric, *Counts._fields)))
    above = np.array([counts.false_positives, counts.true_positives])
    lowest = np.array([counts.true_negatives[:1], counts.false_negatives[:1]])
    bins: Floats = np.concatenate([lowest, np.diff(-above, axis=1, append=0)], axis=1)
    return np.where(bins > 0, bins, 0)


def _read(metric: Any, *names: str) -> list[Floats]:
    """Return the values of a Keras metric's state variables `names`, as arrays of one shape.

    A variable that the metric does not have is read as zeros.
    """
    values = (getattr(metric, name).numpy() if hasattr(metric, name) else 0 for name in names)
    return list(np.broadcast_arrays(*(np.atleast_1d(v).astype(np.float64) for v in values)))
