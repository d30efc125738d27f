"""Whether an export predicts what the estimator does."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from sedna_like.backend import BackendBase
from sedna_like.data import Schema
from sedna_like.data.images import Images
from sedna_like.data.source import as_source
from sedna_like.errors import InputError, blamed_on
from sedna_like.models.model import Model, declared_input, read_rows
from sedna_like.weights.layout import Array, is_float

CHECKED_ROWS = 1000
TRIAL_ROWS = 32


def sample_rows(data: Any, reading: Mapping[str, Any], schema: Schema) -> Array | None:
    """Take rows from all over the data, which is often sorted by class."""
    if data is None:
        return None
    source = read_rows(data, schema, reading) if isinstance(data, str | Path) else as_source(data)
    rows = schema.transform(source)
    if isinstance(rows, dict | tuple) or not len(rows):
        raise InputError("The data is empty, or has several inputs. Give one array of rows.")
    chosen = np.unique(np.linspace(0, len(rows) - 1, CHECKED_ROWS).astype(int))
    # Images are read on demand, so only the chosen ones are.
    return np.asarray((rows if isinstance(rows, Images) else np.asarray(rows))[chosen])


def trial_rows(model: Model) -> Array:
    """Make up rows of the shape that the model declares."""
    declared = declared_input(model)
    if declared is None:
        raise InputError(
            "The export cannot be checked, because the model does not declare one input of a fixed "
            "shape. Give typical rows as --data."
        )
    shape, dtype = (TRIAL_ROWS, *declared[0]), declared[1]
    random = np.random.default_rng(0)
    rows = random.normal(size=shape) if is_float(dtype) else random.integers(2, size=shape)
    return rows.astype(dtype)


def extreme_rows(network: BackendBase, rows: Array) -> list[Array]:
    """Return much larger rows, which show any clipping, unless the network cannot take them."""
    with suppress(Exception):
        if rows.dtype.kind == "f" and np.isfinite(network.predict(20 * rows)).all():
            return [20 * rows]
    return []


def check_agreement(
    original: BackendBase,
    exported: BackendBase,
    rows: Array,
    tolerance: float,
    remedy: str,
    *,
    on_average: bool = False,
) -> float:
    """Return the largest difference in a row's outputs, as a share of the largest output.

    That is the worst row's, or `on_average` the mean over the rows.
    """
    refused = "The export is not published"
    with blamed_on("The estimator", "in predict"):
        expected = _numbers(original.predict(rows.copy()))
    try:
        actual = _numbers(exported.predict(rows.copy()))
    except Exception as error:
        raise InputError(
            f"{refused}: it raised {type(error).__name__}: {error} {remedy}"
        ) from error
    if expected is None or actual is None:
        raise InputError(f"{refused}: the outputs are not one array of numbers. {remedy}")
    if not np.isfinite(expected).all():
        raise InputError(
            f"{refused}: the estimator's outputs are not finite. "
            "Give typical rows as --data, or export another round."
        )
    if actual.shape != expected.shape:
        raise InputError(
            f"{refused}: its outputs have the shape {actual.shape}, but the estimator's have "
            f"{expected.shape}. {remedy}"
        )
    by_row = np.abs(actual - expected).reshape(len(expected), -1).max(axis=1)
    difference = float(
        (by_row.mean() if on_average else by_row.max()) / (np.abs(expected).max() or 1)
    )
    if not difference <= tolerance:
        raise InputError(
            f"{refused}: its outputs differ from the estimator's by {difference:.2g} of the "
            f"largest, where {tolerance:g} is allowed. {remedy}"
        )
    return difference


def _numbers(output: Any) -> Array | None:
    try:
        numbers = np.atleast_1d(np.asarray(output, np.float64))
    except (TypeError, ValueError):
        return None
    return numbers if numbers.size else None
