"""Check that an exported model gives the same predictions as the model it was exported from.

Both are run on sample inputs that the user gives, or else on random inputs.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from sedna_like.backend import BackendBase
from sedna_like.backend.export.named_tensors import from_records, named_outputs
from sedna_like.backend.structures import leaves, mapped
from sedna_like.data import DataSource, Schema
from sedna_like.data.images import Images
from sedna_like.data.names import listed
from sedna_like.data.source import as_source
from sedna_like.errors import InputError, blamed_on, cause_of
from sedna_like.models.model import Model, as_outputs, declared_inputs
from sedna_like.models.outputs import classify
from sedna_like.weights.layout import Array, is_float

CHECKED_ROWS = 1000
TRIAL_ROWS = 32
_REFUSED = "The export is not published"
_REMEDY = "Give typical rows as --data, another --format or --quantize, or a wider --tolerance."


def sample_rows(data: Any, schema: Schema, inputs: int = 1, *, whole: bool = False) -> Any:
    """Return up to 1,000 evenly spaced input rows of `data`, scaled and encoded by `schema`.

    If `whole` is true, return all rows. `inputs` is the number of inputs that the model takes. If
    it takes several, a tuple of that many arrays is read as one array per input, and not as an (x,
    y) pair.
    """
    if inputs > 1 and isinstance(data, list | tuple) and len(data) == len(leaves(data)) == inputs:
        data = DataSource(tuple(data))
    elif isinstance(data, tuple) and len(data) == 3:
        data = data[:2]
    rows = from_records(schema.transform(as_source(data)))
    parts = rows.values() if isinstance(rows, dict) else rows if isinstance(rows, tuple) else [rows]
    if not all(hasattr(part, "__getitem__") for part in parts) or not len(DataSource(rows)):
        raise InputError("The data is empty, or is in batches. Give its inputs as arrays.")
    chosen = np.unique(np.linspace(0, len(DataSource(rows)) - 1, CHECKED_ROWS).astype(int))

    def sample(part: Any) -> Array | Images:
        # Images are read on demand, so only the chosen ones are.
        if isinstance(part, Images):
            return part if whole else part[chosen]
        try:
            array = np.asarray(part) if whole else np.asarray(part)[chosen]
        except ValueError as error:
            raise InputError(
                "The rows differ in length, so they cannot be checked as one batch. Pad them to "
                "one length, or give rows that have the same length."
            ) from error
        return array.astype(object) if array.dtype.kind in "SU" else array

    if isinstance(rows, dict):
        return {name: sample(part) for name, part in rows.items()}
    return tuple(map(sample, rows)) if isinstance(rows, tuple) else sample(rows)


def trial_rows(backend: BackendBase, schema: Schema) -> Any:
    """Return random model inputs, on which to check an export when the user gives no data.

    Their shapes are the model's declared input shapes. If it declares none, the shape comes from
    the table columns or the image size in `schema`. Return None if neither gives a shape.
    """
    forms = declared_inputs(backend)
    network = getattr(backend.estimator, "model", None)
    if not forms and (schema.columns or schema.images):
        forms = [(schema.input_shape, "float32")]
    if not forms:
        return None
    random = np.random.default_rng(0)
    parts = []
    for row, dtype in forms:
        size = TRIAL_ROWS, *row
        drawn = random.normal(size=size) if is_float(dtype) else random.integers(2, size=size)
        parts.append(drawn.astype(dtype))
    if isinstance(names := getattr(network, "_inputs_struct", None), dict):
        return dict(zip(sorted(names), parts, strict=True))
    return parts[0] if len(parts) == 1 else tuple(parts)


def extreme_rows(network: BackendBase, rows: Any) -> list[Any]:
    """Return scaled-up test inputs, to reveal whether an estimator's `predict` clips values.

    The result is a list that holds one batch: the inputs `rows`, with their floats multiplied by
    20. The list is empty if `network`, the model without the estimator's `predict`, raises on that
    batch or gives outputs that are not finite.
    """
    with suppress(Exception):
        large = mapped(lambda part: 20 * part if part.dtype.kind == "f" else part, rows)
        if all(np.isfinite(part).all() for part in _outputs(network, large)):
            return [large]
    return []


def check_agreement(
    original: BackendBase | Model,
    exported: BackendBase,
    rows: Any,
    tolerance: float,
    remedy: str = _REMEDY,
    *,
    on_average: bool = False,
) -> float:
    """Raise unless an exported model's outputs on `rows` match the original's within `tolerance`.

    Return the difference between the two models' outputs, as a fraction of the largest output
    value. It is that of the worst row or, with `on_average`, the mean over the rows. If the model
    has several outputs, each is compared on its own scale, and the largest difference is used.
    """
    with blamed_on("The estimator", "in predict"):
        cases = [(rows, _outputs(original, rows))]
    predictors = partial(_outputs, original), partial(_outputs, exported)
    return check_outputs(cases, *predictors, tolerance, remedy, on_average=on_average)


def check_outputs(
    cases: Sequence[tuple[Any, list[Array]]],
    original: Callable[[Any], list[Array]],
    exported: Callable[[Any], list[Array]],
    tolerance: float,
    remedy: str = _REMEDY,
    *,
    on_average: bool = False,
) -> float:
    """Do the work of `check_agreement` for several batches, and return the largest difference.

    Each of `cases` is a batch with the outputs that `original` gave for it. An output's scale is
    never less than in the first batch, since a small batch may hold only values near zero.
    """
    worst, scales = 0.0, [np.abs(part).max(initial=0) for part in cases[0][1]]
    for rows, expected in cases:
        try:
            actual = exported(rows)
        except Exception as error:
            raise InputError(
                f"{_REFUSED}: it raised {type(error).__name__}: {cause_of(error)}. {remedy}"
            ) from error
        if not (expected and actual):
            raise InputError(f"{_REFUSED}: the outputs are not arrays of numbers. {remedy}")
        if not all(np.isfinite(part).all() for part in expected):
            raise InputError(
                f"{_REFUSED}: the estimator's outputs are not finite. "
                "Give typical rows as --data, or export another round."
            )
        if _shapes(actual) != _shapes(expected):
            raise InputError(
                f"{_REFUSED}: its outputs have the shape {_shapes(actual)}, but the estimator's "
                f"have {_shapes(expected)}. {remedy}"
            )
        difference = _difference(actual, expected, scales, on_average)
        if not difference <= tolerance:
            if _difference(original(rows), expected, scales, on_average) > tolerance:
                remedy = (
                    "The estimator's own outputs vary from call to call, as when it samples or "
                    "keeps a state. Have it do that only in training, or export it as saved_model."
                )
            raise InputError(
                f"{_REFUSED}: its outputs differ from the estimator's by {difference:.2g} of the "
                f"largest, where {tolerance:.2g} is allowed. {remedy}"
            )
        worst = max(worst, difference)
    return worst


def check_keeps_classes(original: Model, exported: Model, data: Any) -> None:
    """Raise if exporting a classifier has made it mostly stop predicting one of its classes.

    That is the case if, of the rows that the original model assigns to some class, the exported
    model assigns fewer than half to that class. All rows of `data` are run, since a sample could
    miss a rare class.
    """
    rows = sample_rows(data, original.schema, whole=True)
    classes, before = classify(original, rows)
    if not classes.names:
        return
    if exported.schema != original.schema:
        rows = sample_rows(data, exported.schema, whole=True)
    after = classify(replace(exported, _output_kind=classes.kind), rows)[1]
    for number, (had, kept) in classes.lost(before, after).items():
        raise InputError(
            f"{_REFUSED}: of the {had} rows that the estimator gives to the class "
            f"{listed([classes.names[number]])}, it keeps {kept}. Give another --quantize, or none."
        )


def _outputs(predictor: BackendBase | Model, rows: Any) -> list[Array]:
    """Return a model's outputs for `rows` as float arrays, or an empty list if not all numeric."""
    result = predictor.predict(mapped(np.copy, rows))
    if not isinstance(result, list | tuple | dict):
        result = named_outputs(result) or result
    try:
        if isinstance(predictor, BackendBase):
            result = as_outputs(result, predictor)
        parts = [np.atleast_1d(np.asarray(part, np.float64)) for part in leaves(result)]
    except (TypeError, ValueError):
        return []
    return parts if all(part.size for part in parts) else []


def _shapes(parts: list[Array]) -> str:
    return " and ".join(str(part.shape) for part in parts)


def _difference(
    actual: list[Array], expected: list[Array], scales: list[float], on_average: bool
) -> float:
    shares = []
    for ours, theirs, least in zip(actual, expected, scales, strict=True):
        by_row = np.abs(ours - theirs).reshape(len(theirs), -1).max(axis=1)
        scale = max(np.abs(theirs).max(), least) or 1
        shares.append((by_row.mean() if on_average else by_row.max()) / scale)
    return float(np.max(shares))
