"""What a model's inputs and predictions look like, and how far others have moved from that."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from sedna_like.data import Schema
from sedna_like.models.classes import classified
from sedna_like.weights.layout import Array

MAX_FEATURES = 256
POSITIONS = 64
"""An image or a series is described by this many of its pixels or steps."""
_OUTLIER = 5
"""A row counts as this many deviations at most, so that one wild reading is no drift."""


@dataclass(frozen=True, kw_only=True)
class Profile:
    """Statistics of typical rows, as the model takes them.

    A feature is a table's input, or the mean or the spread of one channel of an image or a series.
    """

    mean: tuple[float, ...]
    """Each feature's."""
    deviation: tuple[float, ...]
    """Each feature's standard deviation."""
    shares: tuple[float, ...]
    """The share of the rows that the model gave to each class. Empty if it is no classifier."""


def profile_of(predict: Callable[[Array], Any], schema: Schema, inputs: Any) -> Profile | None:
    """Describe typical inputs, as the estimator takes them, and the classes that it gives them."""
    if not isinstance(inputs, np.ndarray) or inputs.dtype.kind not in "biuf" or not inputs.size:
        return None
    features = _features(sample_positions(inputs))
    features = features[np.isfinite(features).all(axis=1)]
    if len(features) < 2:
        return None
    classes, numbers = classified(predict, schema, inputs)
    return Profile(
        mean=tuple(features.mean(axis=0).tolist()),
        deviation=tuple(features.std(axis=0).tolist()),
        shares=tuple(_shares(numbers, len(classes.names)).tolist()),
    )


def sample_positions(rows: Array) -> Array:
    """Return a copy of as much of each row as a profile looks at."""
    if rows.ndim < 3:
        return rows.copy()
    positions = rows.reshape(len(rows), -1, rows.shape[-1])
    return positions.take(_spread_over(positions.shape[1]), axis=1)


def input_drift(profile: Profile, inputs: Array) -> float:
    """Return the largest shift of a feature's mean, in standard deviations.

    The inputs are as `sample_positions` returns them.
    """
    features, mean = _features(inputs), np.array(profile.mean)
    if features.shape[1:] != mean.shape:
        return np.nan
    # A feature that was constant has no spread but rounding's.
    shifts = (features - mean) / np.maximum(profile.deviation, 1e-6 * (1 + abs(mean)))
    shifts = np.nan_to_num(shifts, nan=_OUTLIER).clip(-_OUTLIER, _OUTLIER)
    return float(abs(shifts.mean(axis=0)).max())


def prediction_drift(profile: Profile, numbers: Array) -> float:
    """Return the share of rows that would have to change class to match the profile."""
    if not profile.shares:
        return np.nan
    return float(1 - np.minimum(_shares(numbers, len(profile.shares)), profile.shares).sum())


def _features(inputs: Array) -> Array:
    numbers = inputs.astype(np.float64)
    if numbers.ndim == 3:
        numbers = np.hstack([numbers.mean(axis=1), numbers.std(axis=1)])
    numbers = numbers.reshape(len(numbers), -1)
    return numbers[:, :: -(-numbers.shape[1] // MAX_FEATURES)]


def _shares(numbers: Array, classes: int) -> Array:
    counts: Array = np.bincount(numbers[numbers >= 0], minlength=classes)[:classes]
    return counts / len(numbers)


@lru_cache(maxsize=16)
def _spread_over(count: int) -> Array:
    """Steps of the golden ratio, since even ones would all fall in a few columns of an image."""
    return np.array(np.arange(POSITIONS) * (5**0.5 - 1) / 2 % 1 * count, np.intp)
