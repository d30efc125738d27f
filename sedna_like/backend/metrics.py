"""The metrics in what a user's estimator returns."""

import logging
import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from sedna_like.backend.base import BackendBase
from sedna_like.errors import SetupError, printable
from sedna_like.metrics.formulas import Floats
from sedna_like.metrics.statistics import (
    MAX_SUMS,
    Metric,
    Statistics,
)

logger = logging.getLogger(__name__)


def read_result(
    result: Any, method: str, backend: BackendBase | None = None, *rows: int | None
) -> tuple[dict[str, float], dict[str, Statistics]]:
    """Return the finite numbers in an estimator's result, and the statistics of each `Metric`.

    A list from `train` holds a value for each epoch, and the last one counts. Of any other array
    only the mean counts, since its elements may be those of single rows.

    Args:
        result: A dict, a Keras `History` or None.
        method: The method that returned it, "train" or "evaluate".
        backend: The one that has just run `method`. Its model may hold more statistics.
        rows: The lengths of the data that `method` was given. A list that long is not by epoch.
    """
    logs = {} if result is None else getattr(result, "history", result)
    if not isinstance(logs, Mapping):
        raise SetupError(f"{method}() returned a {type(logs).__name__}. Return a dict of metrics.")
    if backend:
        logs = backend.methods.wrapper.with_statistics(logs)
    values: dict[str, float] = {}
    statistics: dict[str, Statistics] = {}
    for key, given in logs.items():
        # A name with a lone surrogate could be neither sent nor stored.
        name = printable(str(key))
        if isinstance(given, list) and given:
            is_by_row = len(given) in (*rows, logs.get("num_samples"))
            if hasattr(result, "history") or (method == "train" and not is_by_row):
                given = given[-1]
        numbers = _numbers(given)
        if numbers.ndim > 1:
            _warn_once(f"{method}() returns {name} as a table, which is left out.")
        elif (finite := numbers[np.isfinite(numbers)]).size:
            values[name] = float((finite / finite.size).sum())
            if isinstance(given, Metric):
                statistics[name] = given.statistics
    return values, _bounded(statistics)


def _numbers(given: Any) -> Floats:
    try:
        if np.ndim(given) == 0:
            return np.array(math.nan if isinstance(given, str) else float(given))
        return np.asarray(given).astype(np.float64, casting="safe")
    except (TypeError, ValueError):
        return np.empty(0)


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
