"""List a model's inputs and outputs by name and in order, whatever structure holds them."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from sedna_like.backend.structures import numbered
from sedna_like.data.names import listed
from sedna_like.errors import InputError

Axis = tuple[int, int]
"""An axis of a model's inputs: the position of the input, and the number of the axis in it."""


def named_inputs(rows: Any) -> dict[str, Any]:
    """Return a batch's arrays by their keys, or else as "input", or "input_0", "input_1", ..."""
    if isinstance(rows, Mapping):
        return dict(rows)
    parts = rows if isinstance(rows, list | tuple) else [rows]
    names = ["input"] if len(parts) == 1 else numbered("input", len(parts))
    return dict(zip(names, parts, strict=True))


def named_outputs(result: Any) -> dict[str, Any]:
    """Return the tensors in a model's result, which may nest dicts, tuples, lists and objects.

    A tensor is named by the keys, attributes and positions that lead to it, such as "logits",
    "hidden_0" or "output_1". Anything that holds no tensor, such as None, is left out.
    """
    outputs: dict[str, Any] = {}
    is_unnamed = hasattr(result, "shape") or isinstance(result, list | tuple)
    for path, tensor in _tensors_in(result, ("output",) if is_unnamed else ()):
        name = "_".join(path)
        while name in outputs:
            name += "_"
        outputs[name] = tensor
    return outputs


def as_records(rows: Any) -> Any:
    """Join a dict or a tuple of inputs into one structured array, with a field for each input.

    Unlike a dict, it can be sliced and concatenated as any other batch of rows. Anything else is
    returned unchanged.
    """
    if not isinstance(rows, Mapping | tuple):
        return rows
    inputs = {str(name): np.asarray(part) for name, part in named_inputs(rows).items()}
    counts = {part.shape[:1] for part in inputs.values()}
    # NumPy would repeat a single row for all the others, and make up a name for an empty one.
    if len(counts) > 1 or () in counts or "" in inputs:
        raise InputError(
            f"The inputs {listed(list(inputs))} do not go together. Give each a name, and the "
            "same number of rows."
        )
    fields = [(name, part.dtype, part.shape[1:]) for name, part in sorted(inputs.items())]
    records = np.empty(len(next(iter(inputs.values()))), fields)
    for name, part in inputs.items():
        records[name] = part
    return records


def from_records(rows: Any) -> Any:
    """Split a structured array into its inputs, as a dict or a tuple. This undoes `as_records`."""
    if not (isinstance(rows, np.ndarray) and rows.dtype.names):
        return rows
    inputs = {name: np.ascontiguousarray(rows[name]) for name in rows.dtype.names}
    in_order = numbered("input", len(inputs))
    return tuple(inputs[name] for name in in_order) if inputs.keys() == set(in_order) else inputs


def _tensors_in(part: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if hasattr(part, "shape"):
        yield path, part
        return
    if isinstance(part, list | tuple):
        part = dict(enumerate(part))
    elif dataclasses.is_dataclass(part) and not isinstance(part, Mapping):
        part = {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
    elif not isinstance(part, Mapping):
        attributes = {} if callable(part) else getattr(part, "__dict__", {})
        part = {name: each for name, each in attributes.items() if not name.startswith("_")}
    for key, each in part.items():
        yield from _tensors_in(each, (*path, str(key)))
