"""Record a model's typical inputs and predictions, and measure how far later ones have drifted."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from sedna_like.catalog.references import StoredModel
from sedna_like.catalog.versions import Profile
from sedna_like.data import Schema
from sedna_like.data.source import as_source
from sedna_like.models.comparison import sample_rows
from sedna_like.models.model import Model
from sedna_like.models.outputs import classify
from sedna_like.weights.layout import Array

MAX_FEATURES = 256
POSITIONS = 64
"""An image or a series is described by this many of its pixels or steps."""
_OUTLIER = 5
"""The most standard deviations that one row counts for, so that one wild reading is no drift."""


def with_profile(stored: StoredModel, model: Model, data: Any, inputs: Any = None) -> StoredModel:
    """Add the model's output kind and profile, as measured on typical `data`, to what is stored.

    `inputs` are the rows that `sample_rows` takes from `data`, if the caller has them already.
    """
    inputs = sample_rows(data, model.schema) if inputs is None else inputs
    if not isinstance(inputs, np.ndarray) or inputs.dtype.kind not in "biuf" or not inputs.size:
        return replace(stored, profile=None)
    labels = getattr(as_source(data[:2] if isinstance(data, tuple) else data), "y", None)
    if isinstance(labels, np.ndarray | list):
        labels = sample_rows(np.asarray(labels), Schema())
        if labels.dtype == object:  # Only the labels' form matters, so any numbering will do.
            labels = np.unique(labels.astype(str), return_inverse=True)[1]
    classes, numbers = classify(model, inputs, labels if isinstance(labels, np.ndarray) else None)
    features = _features(sample_positions(inputs))
    features = features[np.isfinite(features).all(axis=1)]
    if len(features) < 2:
        return replace(stored, profile=None, output_kind=classes.kind)
    profile = Profile(
        mean=tuple(features.mean(axis=0).tolist()),
        deviation=tuple(features.std(axis=0).tolist()),
        shares=tuple(_shares(numbers, len(classes.names)).tolist()),
    )
    return replace(stored, profile=profile, output_kind=classes.kind)


def sample_positions(rows: Array) -> Array:
    """Copy the part of each row that a profile uses: all of a table's, and some pixels or steps."""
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
    """Pick `POSITIONS` of `count` indices by golden-ratio steps, which miss no part of an image."""
    return np.array(np.arange(POSITIONS) * (5**0.5 - 1) / 2 % 1 * count, np.intp)
