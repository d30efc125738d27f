"""Check that tensors fit a model, before any of them is put in."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sedna_like.errors import InputError
from sedna_like.weights.layout import DTYPES, Array, is_float

Form = tuple[tuple[int, ...], np.dtype[Any]]
"""A tensor's shape and dtype."""


class MisfitError(InputError):
    def __init__(self, problem: str) -> None:
        super().__init__(
            f"The weights do not fit: {problem}. Give those of a model with the same layers."
        )
        self.problem = problem


def forms_of(weights: Iterable[Array]) -> list[Form]:
    return [(tensor.shape, tensor.dtype) for tensor in weights]


def fitted(weights: Sequence[Any], forms: Sequence[Form]) -> list[Array]:
    """Return arrays or nested lists as arrays of these forms. One that has its form is no copy."""
    if len(weights) != len(forms):
        raise MisfitError(f"there are {len(weights)} tensors, but the model has {len(forms)}")
    return [
        _fitted(tensor, form, f"tensor {position}")
        for position, (tensor, form) in enumerate(zip(weights, forms, strict=True))
    ]


def _fitted(tensor: Any, form: Form, name: str) -> Array:
    shape, dtype = form
    try:
        array = np.asarray(tensor)
    except ValueError:
        raise MisfitError(f"{name} has rows of different lengths") from None
    if array.shape != shape:
        raise MisfitError(f"{name} has shape {array.shape}, but the model's has {shape}")
    if array.dtype == dtype:
        return array
    if array.dtype.name not in DTYPES:
        raise MisfitError(f"{name} has dtype {array.dtype}, but the model's has {dtype}")
    with np.errstate(over="ignore", invalid="ignore"):
        cast = array.astype(dtype)
    kept = np.isfinite(cast) == np.isfinite(array) if is_float(dtype.name) else cast == array
    if not kept.all():
        raise MisfitError(f"{name} has values that the model's {dtype} cannot hold")
    return cast
