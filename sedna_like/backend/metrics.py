"""The metrics in what a user's estimator returns."""

import logging
import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from sedna_like.backend.base import BackendBase
from sedna_like.errors import InputError, printable
from sedna_like.metrics.formulas import Floats
from sedna_like.metrics.statistics import (
    MAX_METRICS,
    MAX_SUMS,
    Metric,
    Statistics,
    named_classes,
    with_class_values,
)

logger = logging.getLogger(__name__)


def metrics_of(result: Any, method: str) -> dict[str, float]:
    """Return the finite numbers in what `method` returned, with each class's as `name/0`."""
    return with_class_values(*read_result(result, method))


def read_result(
    result: Any, method: str, backend: BackendBase | None = None, rows: int | None = None
) -> tuple[dict[str, float], dict[str, Statistics]]:
    """Return the finite numbers in what `method` returned, and the statistics behind them.

    Args:
        result: A dict, a Keras `History` or None.
        method: "train" or "evaluate".
        backend: The one that has just run `method`. Its model may hold the statistics.
        rows: How many rows `method` was given, if that is known.
    """
    returned = {} if result is None else getattr(result, "history", result)
    if not isinstance(returned, Mapping):
        raise InputError(
            f"{method}() returned a {type(returned).__name__}. Return a dict of metrics."
        )
    has_history = hasattr(result, "history") or (
        method == "train" and (backend is None or bool(backend._adapter.own("train")))
    )
    gather = backend._adapter.find("_metric_statistics") if backend else None
    # After a fit with validation data, the model's metrics hold those of the validation.
    gathered: dict[str, Statistics] = gather() if gather and "val_loss" not in returned else {}
    values: dict[str, float] = {}
    arrays: dict[str, Floats] = {}
    statistics: dict[str, Statistics] = {}
    for key, given in returned.items():
        # A name with a lone surrogate could be neither sent nor stored.
        name, behind = printable(str(key)), gathered.get(key)
        if has_history and isinstance(given, list) and given and not _explains(behind, given):
            given = given[-1]
        numbers = _numbers(given)
        if isinstance(given, Metric):
            behind = given.statistics
        if behind is not None and (isinstance(given, Metric) or _explains(behind, given)):
            statistics[name] = behind
            if numbers.size > 1 or np.isnan(numbers).any():
                # A site's rows count in the pool even where Keras can make nothing of them alone.
                numbers = np.array(statistics[name].value())
        if numbers.ndim > 1:
            _warn_once(f"{method}() returns {name} as a table, which is left out.")
        elif numbers.size > 1:
            arrays[name] = numbers
        elif numbers.size and math.isfinite(numbers.item()):
            values[name] = numbers.item()
    for name, numbers in arrays.items():
        values |= _fitting(values, _spread(name, numbers, values.get("num_samples", rows)))
    return values, _bounded({name: statistics[name] for name in statistics if name in values})


def _explains(statistics: Statistics | None, given: Any) -> bool:
    """Say whether a returned value is the model's own metric, and not another of its name."""
    if statistics is None:
        return False
    numbers = _numbers(given)
    expected = np.nan_to_num(statistics.by_class()) if numbers.size > 1 else statistics.value()
    if numbers.size != np.size(expected):
        return False
    # Keras works R² out in single precision, which loses it where labels vary little.
    return statistics.formula == "r2" or np.allclose(numbers, expected, rtol=1e-4, atol=1e-5)


def _numbers(given: Any) -> Floats:
    try:
        if np.ndim(given) == 0:
            return np.array(math.nan if isinstance(given, str) else float(given))
        return np.asarray(given).astype(np.float64, casting="safe")
    except (TypeError, ValueError):
        return np.empty(0)


def _spread(name: str, numbers: Floats, rows: float | None) -> dict[str, float]:
    """Name an array's mean and its elements. A value for each row must stay at the site."""
    finite = numbers[np.isfinite(numbers)]
    mean = {name: float((finite / finite.size).sum())} if finite.size else {}
    return mean | (named_classes(name, numbers) if len(numbers) != rows else {})


def _fitting(values: dict[str, float], more: dict[str, float]) -> dict[str, float]:
    """Keep all of an array's values if the limit allows, or else its mean, or else nothing."""
    room = MAX_METRICS - len(values)
    return more if len(more) <= room else dict(list(more.items())[: int(room > 0)])


def _bounded(statistics: dict[str, Statistics]) -> dict[str, Statistics]:
    kept, room = {}, MAX_SUMS
    for name, each in sorted(statistics.items(), key=lambda item: item[1].size):
        room -= each.size
        if room < 0:
            _warn_once(
                f"The statistics of {name} are past the limit of {MAX_SUMS:,} numbers, so it is "
                "a mean of sites. Give it fewer thresholds or classes."
            )
        elif each.is_valid():
            kept[name] = each
    return kept


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s", printable(message))
