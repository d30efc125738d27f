"""Check a PyTorch model's export, and find the lengths that an ONNX file can leave open."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from sedna_like.backend import BackendBase
from sedna_like.backend.estimator import PREDICTION_BATCH_SIZE
from sedna_like.backend.export.named_tensors import Axis, named_inputs, named_outputs
from sedna_like.backend.structures import leaves, mapped
from sedna_like.backend.torch.onnx import OnnxConverter, without_tf32
from sedna_like.catalog.references import StoredModel
from sedna_like.data.names import listed
from sedna_like.errors import InputError, blamed_on
from sedna_like.models.comparison import check_outputs
from sedna_like.models.formats import load_backend
from sedna_like.models.model import Model, as_outputs
from sedna_like.weights.layout import Array

logger = logging.getLogger(__name__)

_TRIAL_ROWS = 3
_UNSTORED_STATE = (
    "The model depends on values that are not in its state_dict, so they were not stored: random "
    "ones from when it is built, or ones that change in training. Keep them with "
    "register_buffer(name, tensor), and train again."
)


def export_to_onnx(
    model: Model, rows: Any, tolerance: float, keep_output: str | None
) -> tuple[StoredModel, BackendBase, float]:
    """Convert a model to ONNX, and check it on `rows` and on other batch sizes and lengths.

    Return the file, a backend that runs it, and its outputs' relative difference from the model's.
    If the file cannot be shown to agree at other lengths, it takes only those of `rows`.
    """
    converter, few = OnnxConverter(model.estimator.model, rows), _rows_of(rows, slice(_TRIAL_ROWS))
    with blamed_on("The estimator", "in predict"):
        names = list(converter.run(_rows_of(rows, [0, -1])))
    kept = {index: name for index, name in enumerate(names) if keep_output in (None, name)}
    if keep_output is not None and not kept:
        raise InputError(
            f"The model has no output {listed([keep_output])}. "
            f"Give one of {listed(names)} as --keep-output."
        )

    def expected_for(batch: Any) -> list[Array]:
        outputs = _outputs(model.backend, batch)
        return [outputs[index] for index in kept] if len(outputs) == len(names) else outputs

    typical = _typical_cases(rows, expected_for)

    def attempt(groups: list[set[Axis]], tries_one: bool) -> tuple[StoredModel, BackendBase, float]:
        content = converter.convert(kept, set().union(*groups), tries_one)
        artifact = StoredModel("onnx", content, model.schema, title="the export")
        exported, cases = load_backend(artifact), list(typical)
        for oddity, batch in _odd_batches(few, groups):
            if not _takes(exported.predict, batch):
                continue
            if not _takes(converter.run, batch):
                raise InputError(
                    f"The export is not published: it answers for {oddity}, which the model "
                    "refuses. Give --format safetensors."
                )
            with blamed_on("The estimator", f"in predict, for {oddity}"):
                expected = expected_for(batch)
            # Such as the logarithm of -1, or the deviation of a single value.
            if all(np.isfinite(part).all() for part in expected):
                cases.append((batch, expected))
        difference = check_outputs(cases, expected_for, partial(_outputs, exported), tolerance)
        return artifact, exported, difference

    problem = None
    if groups := _open_axes(converter.run, few):
        for tries_one in (True, False):
            try:
                return attempt(groups, tries_one)
            except InputError as error:
                problem = error
    result = attempt([], False)
    if problem:
        logger.warning(
            "The model takes other lengths, but its export will refuse all but those of the data. "
            "A trial with open lengths ended in: %s",
            problem,
        )
    return result


def check_built_alike(model: Model, again: Model, rows: Any, tolerance: float) -> None:
    """Raise unless two builds of a PyTorch estimator, with the same weights, predict the same."""
    rows = _rows_of(rows, slice(PREDICTION_BATCH_SIZE))
    with blamed_on("The estimator", "in predict"):
        cases = [(rows, _outputs(model.backend, rows))]
    predictors = partial(_outputs, model.backend), partial(_outputs, again.backend)
    check_outputs(cases, *predictors, tolerance, _UNSTORED_STATE)


def _typical_cases(
    rows: Any, predict: Callable[[Any], list[Array]]
) -> list[tuple[Any, list[Array]]]:
    """Return all of `rows` in batches, and then batches of 1 and 3, each with its outputs."""
    # The estimator runs each in one piece, so an output need not have the rows on its first axis.
    count, size = len(leaves(rows)[0]), PREDICTION_BATCH_SIZE
    batches = [_rows_of(rows, slice(start, start + size)) for start in range(0, count, size)]
    with blamed_on("The estimator", "in predict"):
        cases = [(batch, predict(batch)) for batch in batches]
    for batch in (_rows_of(rows, [0]), _rows_of(rows, [0, -1, 0])):
        with suppress(Exception):  # The export may answer a single row where the model cannot.
            cases.append((batch, predict(batch)))
    return cases


def _outputs(backend: BackendBase, rows: Any) -> list[Array]:
    """Return a model's outputs in order as float arrays, without their axes of length 1.

    A model that ends in `squeeze()` drops the axis of a single row, which its export keeps.
    """
    with without_tf32():
        result = backend.predict(mapped(np.copy, rows))
    if backend.methods.predict.is_own and isinstance(result, list | tuple | dict):
        result = as_outputs(result, backend)
    try:
        parts = [np.asarray(part, np.float64) for part in named_outputs(result).values()]
    except (TypeError, ValueError):
        return []
    return [np.atleast_1d(part.squeeze()) for part in parts]


def _takes(predict: Callable[[Any], Any], rows: Any) -> bool:
    try:
        predict(rows)
    except Exception:
        return False
    return True


def _rows_of(rows: Any, chosen: Any) -> Any:
    return mapped(lambda part: part[chosen], rows)


def _open_axes(predict: Callable[[Any], Any], rows: Any) -> list[set[Axis]]:
    """Return the groups of axes that the model takes at half or at twice their length in `rows`.

    Each axis is tried alone. Axes of equal length are also tried together, since tokens and their
    mask, or the sides of a square image, can only change together.
    """
    groups: dict[object, set[Axis]] = defaultdict(set)
    for index, part in enumerate(named_inputs(rows).values()):
        for axis, length in enumerate(part.shape):
            if axis and length > 1:
                for key in ((index, axis, length), (axis, length), length):
                    groups[key].add((index, axis))

    def is_open(group: set[Axis]) -> bool:
        length = _length_of(rows, group)
        # Not 1, which a layer of a fixed size may take by broadcasting.
        others = {length // 2, 2 * length} - {1}
        return any(_takes(predict, _resized(rows, group, other)) for other in sorted(others))

    distinct = sorted({tuple(sorted(group)) for group in groups.values()})
    return list(filter(is_open, map(set, distinct)))


def _odd_batches(rows: Any, groups: list[set[Axis]]) -> Iterator[tuple[str, Any]]:
    """Yield batches that a model may refuse or treat apart, each after what is odd about it."""
    for axes in groups:
        length = _length_of(rows, axes)
        for other in sorted({1, 2, 3, length // 2, length - 1, length + 1, 2 * length} - {length}):
            yield f"the length {other}", _resized(rows, axes, other)
    for index, part in enumerate(leaves(rows)):
        if part.dtype.kind == "i":
            batch = mapped(np.copy, rows)
            leaves(batch)[index].flat[0] = -1
            yield "the number -1", batch


def _length_of(rows: Any, axes: Collection[Axis]) -> int:
    index, axis = min(axes)
    return int(list(named_inputs(rows).values())[index].shape[axis])


def _resized(rows: Any, axes: Collection[Axis], length: int) -> Any:
    """Return `rows` with the given `axes` cut, or extended by repeating them, to `length`."""
    parts = list(named_inputs(rows).values())
    for index, axis in axes:
        parts[index] = parts[index].take(range(length), axis, mode="wrap")
    remaining = iter(parts)
    return mapped(lambda _: next(remaining), rows)
