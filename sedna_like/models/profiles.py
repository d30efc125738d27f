"""Record a model's typical inputs and predictions, and measure how far later ones have drifted."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from sedna_like.catalog.references import StoredModel
from sedna_like.catalog.versions import Profile
from sedna_like.data import Schema
from sedna_like.data.schema.description import channels_may_come_first
from sedna_like.data.source import as_source
from sedna_like.models.comparison import sample_rows
from sedna_like.models.model import Model
from sedna_like.models.outputs import classify
from sedna_like.weights.layout import Array

MAX_FEATURES = 256
POSITIONS = 64
"""How many pixels of an image, or time steps of a series, are sampled to measure drift."""
_OUTLIER = 5
"""The limit to which an input value's z-score is clipped when input drift is measured, so that a
single outlier does not count as drift."""


def with_profile(stored: StoredModel, model: Model, data: Any, inputs: Any = None) -> StoredModel:
    """Return a copy of the stored model with a baseline for drift detection, measured on `data`.

    The copy's `profile` has the statistics of the inputs and of `model`'s predictions for them, and
    its `output_kind` says what the outputs mean. `data` should be typical inputs. `inputs` is the
    preprocessed sample of `data` that `sample_rows` returns, if the caller has it already.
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
    is_in_doubt = not describes_inputs(model.schema) and channels_may_come_first(inputs.shape)
    features = _at_both_ends(inputs) if is_in_doubt else _features(inputs)
    features = features[np.isfinite(features).all(axis=1)]
    if len(features) < 2:
        return replace(stored, profile=None, output_kind=classes.kind)
    profile = Profile(
        mean=tuple(features.mean(axis=0).tolist()),
        deviation=tuple(features.std(axis=0).tolist()),
        shares=tuple(_shares(numbers, len(classes.names)).tolist()),
        channel_counts=(inputs.shape[-1], inputs.shape[1]) if is_in_doubt else None,
    )
    return replace(stored, profile=profile, output_kind=classes.kind)


def describes_inputs(schema: Schema) -> bool:
    """Say whether `schema` has columns, a scaling or an image format, all with channels last."""
    return bool(schema.columns or schema.mean or schema.images)


def features_for(profile: Profile, inputs: Array) -> Array:
    """Return the features that `profile` describes, for each row of a batch of model inputs.

    Where the profile is of both ends, an axis whose length has changed since holds steps or pixels.
    Its features are given as the profile's means, so that they show no shift.
    """
    if inputs.ndim < 3 or not profile.channel_counts:
        return _features(inputs)
    last, first = profile.channel_counts
    if inputs.shape[-1] != last and inputs.shape[1] != first:
        return np.empty((len(inputs), 0))
    features, boundary = np.tile(profile.mean, (len(inputs), 1)), _feature_count(last)
    if inputs.shape[-1] == last:
        features[:, :boundary] = _features(inputs)
    if inputs.shape[1] == first:
        features[:, boundary:] = _features(np.moveaxis(inputs, 1, -1))
    return features


def sample_positions(rows: Array) -> Array:
    """Return a copy of the part of a batch of model inputs on which drift is measured.

    Table rows are copied whole. Of each image or time series, only a fixed sample of pixels or time
    steps is copied.
    """
    if rows.ndim < 3:
        return rows.copy()
    positions = rows.reshape(len(rows), -1, rows.shape[-1])
    return positions.take(_spread_over(positions.shape[1]), axis=1)


def features_of_samples(samples: Array) -> Array:
    """Return each row's features, for model inputs that `sample_positions` has reduced."""
    numbers = samples.astype(np.float64)
    if numbers.ndim == 3:
        numbers = np.hstack([numbers.mean(axis=1), numbers.std(axis=1)])
    numbers = numbers.reshape(len(numbers), -1)
    return numbers[:, _watched(numbers.shape[1])]


def input_drift(profile: Profile, features: Array) -> float:
    """Return how far the `features` of recent inputs have drifted from the baseline in `profile`.

    That is the largest shift of any feature's mean, in standard deviations of the baseline.
    """
    mean = np.array(profile.mean)
    if features.shape[1:] != mean.shape:
        return np.nan
    # A constant feature has a deviation near 0, so floor it at the size of rounding errors.
    shifts = (features - mean) / np.maximum(profile.deviation, 1e-6 * (1 + abs(mean)))
    shifts = np.nan_to_num(shifts, nan=_OUTLIER).clip(-_OUTLIER, _OUTLIER)
    return float(abs(shifts.mean(axis=0)).max())


def prediction_drift(profile: Profile, numbers: Array) -> float:
    """Return how far the distribution of predicted classes has drifted from the one in `profile`.

    `numbers` holds each recent row's predicted class index. The result is the total variation
    distance: the fraction of rows that would have to change class for the distributions to match.
    """
    if not profile.shares:
        return np.nan
    return float(1 - np.minimum(_shares(numbers, len(profile.shares)), profile.shares).sum())


def _features(inputs: Array) -> Array:
    """Return each row's watched columns, or the mean and deviation of its last axis's channels.

    Only the watched channels are sampled, since the last axis may be a long recording's steps.
    """
    if inputs.ndim < 3:
        return features_of_samples(inputs)
    count = inputs.shape[-1]
    watched = np.arange(2 * count)[_watched(2 * count)]
    channels, places = np.unique(watched % count, return_inverse=True)
    samples = sample_positions(inputs[..., channels] if len(channels) < count else inputs)
    numbers = samples.astype(np.float64)
    means, deviations = numbers.mean(axis=1)[:, places], numbers.std(axis=1)[:, places]
    features: Array = np.where(watched < count, means, deviations)
    return features


def _at_both_ends(inputs: Array) -> Array:
    """Return each row's features with the last axis as its channels, and then with the first.

    Neither set moves while the inputs stay alike, so the wrong one raises no false alarm.
    """
    return np.hstack([_features(inputs), _features(np.moveaxis(inputs, 1, -1))])


def _feature_count(channels: int) -> int:
    return len(range(2 * channels)[_watched(2 * channels)])


def _watched(count: int) -> slice:
    return slice(None, None, -(-count // MAX_FEATURES))


def _shares(numbers: Array, classes: int) -> Array:
    counts: Array = np.bincount(numbers[numbers >= 0], minlength=classes)[:classes]
    return counts / len(numbers)


@lru_cache(maxsize=16)
def _spread_over(count: int) -> Array:
    """Choose which of `count` pixels or time steps are sampled to measure drift.

    Return `POSITIONS` indices, always the same ones, spread evenly by steps of the golden ratio. A
    constant stride could fall on the same columns in every row of an image, and miss the rest.
    """
    return np.array(np.arange(POSITIONS) * (5**0.5 - 1) / 2 % 1 * count, np.intp)
