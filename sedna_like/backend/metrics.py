"""The metrics in what a user's estimator returns."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from sedna_like.errors import InputError


def metrics_of(result: Any, method: str) -> dict[str, float]:
    """Keep the finite scalars of what `method` returned. Of a history list, the last counts."""
    result = getattr(result, "history", result)
    if not isinstance(result, Mapping | None):
        raise InputError(
            f"{method}() returned a {type(result).__name__}. Return a dict of metrics."
        )
    scalars = {str(name): _scalar(value) for name, value in (result or {}).items()}
    return {name: value for name, value in scalars.items() if math.isfinite(value)}


def _scalar(value: Any) -> float:
    if isinstance(value, list) and value:
        value = value[-1]
    try:
        return float(value) if np.ndim(value) == 0 and not isinstance(value, str) else math.nan
    except (TypeError, ValueError):
        return math.nan
