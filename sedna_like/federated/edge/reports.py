"""From what an estimator returns to a sample count and scalar metrics."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from sedna_like.data.source import DataSource
from sedna_like.errors import InputError
from sedna_like.federated.edge.memory import Report
from sedna_like.federated.messages import report_problem


def report_of(result: Any, data: Any, method: str) -> Report:
    result = getattr(result, "history", result)
    if not isinstance(result, Mapping | None):
        raise InputError(
            f"{method}() returned a {type(result).__name__}. Return a dict of metrics."
        )
    metrics = {str(name): _scalar(value) for name, value in (result or {}).items()}
    samples = metrics.pop("num_samples", len(data) if isinstance(data, DataSource) else None)
    if samples is None:
        raise InputError(
            f"The sample count of a {type(data).__name__} is unknown. Return it from {method}() "
            "as num_samples, or pass the data as an (x, y) pair."
        )
    if not float(samples).is_integer():
        raise InputError(f"{method}() returned {samples} as num_samples. Return a whole number.")
    metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
    if problem := report_problem(int(samples), metrics):
        raise InputError(f"The result of {method}() cannot be used: {problem}.")
    return Report(int(samples), metrics)


def _scalar(value: Any) -> float:
    """Return a metric as a number, or NaN if it is none. Of a history list, the last counts."""
    if isinstance(value, list) and value:
        value = value[-1]
    try:
        return float(value) if np.ndim(value) == 0 and not isinstance(value, str) else math.nan
    except (TypeError, ValueError):
        return math.nan
