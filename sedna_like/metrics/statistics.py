"""A metric's sufficient statistics: sums over rows, which add up from site to site."""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from sedna_like.errors import SetupError
from sedna_like.metrics.formulas import FORMULAS, RATIOS, Counts, Floats, variation

MAX_METRICS = 100
MAX_SUMS = 2**16
"""The most numbers that a worker may send with one result as its metrics' sufficient statistics,
such as confusion matrices and histograms, counted over all its metrics."""
MAX_LISTED_CLASSES = 100
"""The most classes for which a metric reports per-class values and a confusion matrix."""


class Statistics(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A metric's sufficient statistics: a table of sums, and the formula that gives its value.

    The sums of several sites can be added. They are sent and stored as JSON.
    """

    formula: str
    """The name of the metric's formula, such as "recall". It is a key of `FORMULAS`, whose entry
    computes the metric from its sufficient statistics."""
    shape: tuple[int, ...]
    sums: tuple[float, ...]
    parameter: float = 0.0
    average: Literal["macro", "weighted"] = "macro"
    """How the metric's per-class values are averaged into one: equally ("macro"), or "weighted" by
    each class's rows. For R², "weighted" weights each output by the variance of its labels."""
    class_weights: tuple[float, ...] = ()
    """The weight of each class when a metric is averaged over classes. It overrides `average`."""
    rows: int | None = None
    """How many rows of data the metric was computed on, if known. It never leaves the site."""
    class_rows: tuple[float, ...] = ()
    """For each class, the number of rows from which the class's value of the metric is computed,
    such as the rows that truly have the class, for recall. The job does not store these counts."""
    true_rows: tuple[float, ...] = ()
    """For each class, the number of rows that truly have it, if known. The sums do not tell, where
    rows have weights or many pixels. It never leaves the site."""
    is_multi_label: bool = False
    """Whether a row may have no class or several, so that `class_rows` may all count the same few
    rows. Checkpoints do not store it."""
    floor: int = 0
    """The fewest data rows from which a metric's value for one class must be computed in order to
    be shown. It protects privacy, and comes from the site's `min_count` setting. Checkpoints do not
    store it."""
    is_weighted: bool = False
    """Whether rows may have counted with a sample weight other than 0 or 1. The sums then do not
    count rows, and give no confidence interval."""

    @classmethod
    def of(cls, formula: str, table: ArrayLike, **options: Any) -> Self:
        sums = np.asarray(table, np.float64)
        return cls(formula, sums.shape, tuple(sums.ravel().tolist()), **options)

    @property
    def table(self) -> Floats:
        return np.reshape(self.sums, self.shape)

    @property
    def size(self) -> int:
        return len(self.sums) + len(self.class_weights)

    @property
    def is_histogram(self) -> bool:
        """Whether a metric's sufficient statistics are a score histogram or a confusion matrix."""
        return self.is_matrix or FORMULAS[self.formula].is_curve or self._is_by_threshold

    @property
    def _is_by_threshold(self) -> bool:
        """Whether the table has a column for each of several thresholds, and not for each class.

        The differences between such columns are a histogram of the scores. Keras's counts, and its
        precision and recall, have no other columns, and only Keras's metrics have `class_weights`.
        """
        is_keras_ratio = self.formula in ("precision", "recall") and bool(self.class_weights)
        return self.shape[-1] > 1 and (self.formula in Counts._fields or is_keras_ratio)

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2 and not FORMULAS[self.formula].moments

    def row_count(self) -> float:
        """Return how many rows of data a metric was computed on, or infinity if that is unknown.

        Keras metrics record no row count. For a Keras metric that is a mean, the total sample
        weight is returned instead.
        """
        if self.rows is not None:
            return self.rows
        return self.table[-1].min() if FORMULAS[self.formula].moments > 1 else math.inf

    def with_floor(self, floor: int) -> Self:
        """Return a copy of a metric's sufficient statistics that is fit to send to the aggregator.

        The copy omits `rows` and `true_rows`. It carries `floor`, the site's `min_count` setting,
        so that a class's value of the metric is hidden if it is computed from fewer rows than that.
        """
        class_rows = self.class_rows
        if self.formula in RATIOS and not class_rows:
            hits, false_alarms, misses, _ = (cells[0] for cells in Counts.of(self.table))
            is_behind = RATIOS[self.formula]
            behind = hits + is_behind(False, True) * false_alarms + is_behind(True, False) * misses
            class_rows = tuple(behind.tolist())
        floor = max(floor, self.floor) if class_rows and floor > 1 else self.floor
        return msgspec.structs.replace(
            self, rows=None, true_rows=(), class_rows=class_rows, floor=floor
        )

    def without_row_counts(self) -> Self:
        """Return a copy of a metric's sufficient statistics without row counts, for a checkpoint.

        The copy also omits `floor`, the privacy threshold with which those counts are compared.
        """
        return msgspec.structs.replace(
            self, rows=None, class_rows=(), true_rows=(), is_multi_label=False, floor=0
        )

    def pooling_key(self) -> Self:
        """Return what must be equal in two sites' statistics for their sums to be added."""
        return msgspec.structs.replace(self.without_row_counts(), sums=(), is_weighted=False)

    @property
    def is_below_floor(self) -> bool:
        """Whether a metric's value must be hidden for privacy, as too few data rows determine it.

        An example is a recall computed from a single positive row. `floor` is the minimum number.
        """
        may_recur = self.is_multi_label or self._is_by_threshold
        rows = max(self.class_rows, default=0) if may_recur else sum(self.class_rows)
        return 0 < rows < self.floor

    def has_class_below(self, floor: int) -> bool:
        """Say whether a metric's sufficient statistics reveal a class of fewer than `floor` rows.

        A class with no rows does not count.
        """
        if FORMULAS[self.formula].moments:
            return False
        hits, _, misses, _ = (cells[0] for cells in Counts.of(self.table))
        counts = (*self.with_floor(floor).class_rows, *self.true_rows, *(hits + misses))
        return any(0 < rows < floor for rows in counts)

    def is_valid(self) -> bool:
        """Say whether a metric's sums are finite, and have the shape that its formula needs.

        Call this on statistics that were received from another process, before using them.
        """
        formula, shape = FORMULAS.get(self.formula), self.shape
        if formula is None or len(shape) not in (2, 3) or min(shape) < 1:
            return False
        classes = shape[-1]
        if formula.moments:
            fits = shape == (formula.moments, classes)
        elif formula.is_curve:
            fits = shape == (2, max(2, shape[1]), classes)
        else:
            fits = shape in ((2, 2, classes), (classes, classes))
        return (
            fits
            and len(self.sums) == math.prod(shape)
            and len(self.class_weights) in (0, classes)
            and len(self.class_rows) in (0, classes)
            and all(map(math.isfinite, self.sums))
            and (bool(formula.moments) or min(self.sums) >= 0)
        )

    def value(self, *, undefined: float = 0.0) -> float:
        """Compute the metric's overall value from its sums, averaged over the classes.

        Args:
            undefined: The value used for a class whose formula gives 0 / 0, as recall does without
                positive rows. Keras and scikit-learn use 0. NaN leaves such classes out.
        """
        if not all(map(math.isfinite, self.sums)):
            return math.nan
        with np.errstate(all="ignore"):
            values = np.nan_to_num(self.by_class(), nan=undefined, posinf=undefined)
            weights = np.where(np.isnan(values), 0, self._weights())
            average = np.nansum(values * weights) / weights.sum()
        return float(average) if np.isfinite(average) else undefined

    def by_class(self) -> Floats:
        """Compute a metric's value for each class, with NaN where it is undefined (0 / 0)."""
        formula = FORMULAS[self.formula]
        with np.errstate(all="ignore"):
            table = self.table if formula.moments else Counts.of(self.table)
            values = formula.compute(table, self.parameter).ravel()
        return np.where(np.isfinite(values), values, np.nan)

    def _weights(self) -> Floats:
        formula = FORMULAS[self.formula]
        weights = np.array(self.class_weights or [1.0])
        if formula.moments:
            if self.average != "weighted" or self.formula not in ("r2", "split_r2"):
                return weights
            variances = variation(self.table)
            return variances if variances.any() else weights
        if not formula.direction or self.formula == "accuracy":
            return np.ones(1)
        hits, false_alarms, misses, _ = (cells[0] for cells in Counts.of(self.table))
        occurs = hits + misses + (0 if formula.is_curve else false_alarms) > 0
        if self.class_weights:
            # Keras counts a class that does not occur as 0, except in an IoU.
            return weights * occurs if self.formula == "iou" else weights
        by_average: Floats = hits + misses if self.average == "weighted" else 1.0 * occurs
        return by_average


class Metric(float):
    """A metric's value as a float that also carries its sums, so it can be pooled over sites."""

    statistics: Statistics

    @classmethod
    def of(cls, statistics: Statistics, value: float | None = None) -> Self:
        """Return the metric with these sums. It is NaN if it has no rows, unless it is a total.

        Args:
            statistics: The sums.
            value: The metric's value, if a framework has computed it already.
        """
        if not statistics.row_count() and statistics.formula != "total":
            value = math.nan
        metric = cls(statistics.value() if value is None else value)
        metric.statistics = statistics
        return metric


def pool(parts: Iterable[float]) -> float:
    """Combine a metric's results for several batches into one result for all their rows."""
    given = list(parts)
    statistics = [part.statistics for part in given if isinstance(part, Metric)]
    if not given or len(statistics) < len(given) or (whole := add_statistics(statistics)) is None:
        raise SetupError(
            "These values cannot be pooled. Give one or more results of the same function of "
            "sedna_like.metrics, with the same options and classes."
        )
    return Metric.of(whole)


def add_statistics(parts: Sequence[Statistics]) -> Statistics | None:
    """Add up one metric's sums from several sites or batches. Return None if they do not match."""
    if len({part.pooling_key() for part in parts}) != 1:
        return None
    with np.errstate(all="ignore"):
        sums = sum((np.array(part.sums) for part in parts[1:]), np.array(parts[0].sums))
    rows = [part.rows for part in parts if part.rows is not None]
    return msgspec.structs.replace(
        parts[0],
        sums=tuple(sums.tolist()),
        rows=sum(rows) if len(rows) == len(parts) else None,
        class_rows=tuple(map(sum, zip(*(part.class_rows for part in parts), strict=False))),
        true_rows=tuple(map(sum, zip(*(part.true_rows for part in parts), strict=False))),
        is_multi_label=any(part.is_multi_label for part in parts),
        floor=max(part.floor for part in parts),
        is_weighted=any(part.is_weighted for part in parts),
    )


def named_classes(name: str, values: Floats) -> dict[str, float]:
    if not 1 < len(values) <= MAX_LISTED_CLASSES:
        return {}
    listed = enumerate(values.tolist())
    return {f"{name}/{index}": value for index, value in listed if math.isfinite(value)}


def with_class_values(
    metrics: Mapping[str, float], statistics: Mapping[str, Statistics]
) -> dict[str, float]:
    """Return `metrics` plus an entry for each class of each metric, such as `recall/0`.

    The per-class values are computed from the metric's entry in `statistics`.
    """
    values = {}
    for name, value in metrics.items():
        values[name] = value
        if sums := statistics.get(name):
            is_hidden = np.array(sums.class_rows or math.inf) < sums.floor
            values |= named_classes(name, np.where(is_hidden, np.nan, sums.by_class()))
    return values


def without_class_values(metrics: Mapping[str, float]) -> dict[str, float]:
    """Return `metrics` without the per-class entries, such as `recall/2`."""
    return {name: value for name, value in metrics.items() if not class_of(name, metrics)}


def marked(text: str, is_mean: bool) -> str:
    """Append "(mean of sites)" to a metric's name or value, if `is_mean`.

    It tells the reader that the metric is an average of the sites' values, and was not computed
    exactly over all their rows.
    """
    return f"{text} (mean of sites)" if is_mean else text


def listed_values(metrics: Mapping[str, float], means_of_sites: Container[str]) -> list[str]:
    """Format each metric as a string such as "loss 0.25". Omit per-class ones, such as recall/2."""
    shown = without_class_values(metrics).items()
    return [marked(f"{name} {value:.4g}", name in means_of_sites) for name, value in shown]


def class_of(name: str, metrics: Mapping[str, float]) -> tuple[str, int] | None:
    """Split a per-class metric's name, such as `recall/2`, into ("recall", 2).

    Return None if `name` has another form, or if the part before the slash is not in `metrics`.
    """
    metric, _, index = name.rpartition("/")
    return (metric, int(index)) if metric in metrics and index.isdecimal() else None
