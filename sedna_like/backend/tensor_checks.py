"""Check that tensors fit a model, before any of them is put in."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sedna_like.errors import SetupError
from sedna_like.weights.layout import DTYPES, Array, difference, is_float, tensor_label


class Form(NamedTuple):
    """A tensor's shape and dtype, and its name if the framework gives one."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    name: str = ""


class MisfitError(SetupError):
    """The given weights differ from the model's in number, shape or dtype."""

    def __init__(self, problem: str) -> None:
        super().__init__(
            f"The weights do not fit: {problem}. Give those of a model with the same layers."
        )
        self.problem = problem


def fitted(weights: Sequence[Any], forms: Sequence[Form]) -> list[Array]:
    """Return `weights` as arrays with the shapes and dtypes of `forms`, or raise `MisfitError`."""
    arrays = [_as_array(tensor, position, forms) for position, tensor in enumerate(weights)]
    if problem := difference(arrays, forms, "the model", ["shape"]):
        raise MisfitError(problem)
    return [
        _cast(array, form.dtype, tensor_label(position, form.name))
        for position, (array, form) in enumerate(zip(arrays, forms, strict=True))
    ]


def _as_array(tensor: Any, position: int, forms: Sequence[Form]) -> Array:
    try:
        return np.asarray(tensor)
    except ValueError:
        label = tensor_label(position, forms[position].name if position < len(forms) else "")
        raise MisfitError(f"{label} has rows of different lengths") from None


def _cast(array: Array, dtype: np.dtype[Any], name: str) -> Array:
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
