"""What two models must share for their weights to be averaged."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from sedna_like.errors import InputError, printable

Array = NDArray[Any]

PYTORCH = "pytorch"
"""The `framework` of a PyTorch module's layout."""

MAX_TENSORS = 20_000
MAX_DIMENSIONS = 16
MAX_MODEL_BYTES = 64 * 2**30
LARGEST_VALUE = {
    "float16": 65504.0,
    "bfloat16": (2 - 2**-7) * 2.0**127,
    "float32": (2 - 2**-23) * 2.0**127,
    "float64": sys.float_info.max,
}


class _Dtypes(Mapping[str, np.dtype[Any]]):
    """The dtypes that can travel, by name."""

    _NAMES = (
        *("float16", "bfloat16", "float32", "float64", "bool"),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    )

    def __getitem__(self, name: str) -> np.dtype[Any]:
        if name not in self._NAMES:
            raise KeyError(name)
        if name == "bfloat16":
            # Teaches NumPy the name, and takes longer to import than the whole aggregator.
            import ml_dtypes  # noqa: F401
        return np.dtype(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._NAMES)

    def __len__(self) -> int:
        return len(self._NAMES)


DTYPES = _Dtypes()


class Role(StrEnum):
    """What a job does with a tensor."""

    TRAINABLE = "trainable"
    STATISTIC = "statistic"
    """Averaged but never stepped by a server optimiser, like BatchNorm's moving variance."""
    INTEGER = "integer"
    FROZEN = "frozen"


LOCAL = "local"
"""The role of a tensor that stays at its site. It is no `Role`, since no layout may hold it."""


def is_float(dtype_name: str) -> bool:
    # By name, because bfloat16 is no np.floating.
    return "float" in dtype_name


def is_finite(tensor: Array) -> bool:
    return not is_float(tensor.dtype.name) or bool(np.isfinite(tensor).all())


@dataclass(frozen=True)
class TensorSpec:
    """One tensor's shape, dtype and role."""

    shape: tuple[int, ...]
    dtype: str
    role: Role

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class Layout:
    """Each tensor's shape, dtype and role, by position. Names differ between builds."""

    tensors: tuple[TensorSpec, ...]
    framework: str = ""
    """`PYTORCH`, or empty for every other model."""

    def __post_init__(self) -> None:
        check_tensor_count(len(self.tensors))
        if self.framework not in ("", PYTORCH):
            raise InputError(
                f"The model's framework, {printable(self.framework, 40)}, is unknown to this "
                "release. Upgrade sedna_like."
            )
        for position, tensor in enumerate(self.tensors):
            if problem := _problem_of(tensor):
                raise InputError(f"Tensor {position} {problem}.")
        if self.nbytes > MAX_MODEL_BYTES:
            raise InputError(
                f"The model has {self.nbytes:,} bytes, but the limit is {MAX_MODEL_BYTES:,}."
            )

    @classmethod
    def of(
        cls, weights: Sequence[Array], roles: Sequence[str] | None = None, framework: str = ""
    ) -> "Layout":
        """Describe `weights`. Without `roles`, floats are trainable."""
        if roles is None:
            roles = [Role.TRAINABLE] * len(weights)
        check_roles(roles, len(weights))
        specs = []
        for array, role in zip(weights, roles, strict=True):
            averaged = is_float(array.dtype.name) or role == Role.FROZEN
            specs.append(
                TensorSpec(array.shape, array.dtype.name, Role(role) if averaged else Role.INTEGER)
            )
        return cls(tuple(specs), framework)

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def difference(self, expected: "Layout", owner: str, *, roles: bool = True) -> str | None:
        """Say how this departs from the layout of `owner`. Bare weights have no `roles`."""
        if not roles:
            return difference(self.tensors, expected.tensors, owner)
        return framework_difference(self.framework, expected.framework, owner) or difference(
            self.tensors, expected.tensors, owner, ("shape", "dtype", "role")
        )


class Shaped(Protocol):
    """An array, or a description of one."""

    @property
    def shape(self) -> tuple[int, ...]: ...


def difference(
    tensors: Sequence[Shaped],
    expected: Sequence[Shaped],
    owner: str,
    aspects: Sequence[str] = ("shape", "dtype"),
) -> str | None:
    """Say how `tensors` depart from those of `owner`. Every check of a model's shapes is this."""
    if len(tensors) != len(expected):
        return f"it has {len(tensors)} tensors, but {owner} has {len(expected)}"
    for position, pair in enumerate(zip(tensors, expected, strict=True)):
        for aspect in aspects:
            ours, theirs = getattr(pair[0], aspect), getattr(pair[1], aspect)
            # By name too, so that a dtype's byte order is no difference.
            if ours != theirs and getattr(ours, "name", ours) != getattr(theirs, "name", theirs):
                return f"tensor {position} has {aspect} {ours}, but {owner} has {theirs}"
    return None


def framework_difference(framework: str, expected: str, owner: str) -> str | None:
    if framework == expected:
        return None
    which = f"it is a PyTorch model, but {owner} is not"
    if expected == PYTORCH:
        which = f"{owner} is a PyTorch model, but it is not"
    return (
        f"{which}. PyTorch and Keras models never share weights, because PyTorch's kernels are "
        "transposed, even where the shapes agree"
    )


def check_roles(roles: Sequence[str], count: int) -> None:
    if len(roles) != count or not set(roles) <= {*Role, LOCAL}:
        raise InputError(
            f"weight_roles() gave {printable(repr(roles), 200)} for {count} tensors. "
            f"Give one of {', '.join(Role)}, {LOCAL} for each."
        )


def check_tensor_count(count: int) -> None:
    if not 0 < count <= MAX_TENSORS:
        raise InputError(
            f"The model has {count:,} tensors, but needs 1 to {MAX_TENSORS:,}. "
            "Check what get_weights() returns."
        )


def _problem_of(tensor: TensorSpec) -> str | None:
    if tensor.dtype not in DTYPES:
        return f"has dtype {printable(tensor.dtype, 40)}. Use one of {', '.join(DTYPES)}"
    if len(tensor.shape) > MAX_DIMENSIONS:
        return f"has {len(tensor.shape)} dimensions, but the limit is {MAX_DIMENSIONS}"
    # An empty tensor has no bytes, yet NumPy refuses one whose other dimensions overflow.
    if min(tensor.shape, default=0) < 0 or math.prod(filter(None, tensor.shape)) > MAX_MODEL_BYTES:
        return f"has the shape {tensor.shape}, which is outside the limits"
    if tensor.role != Role.FROZEN and is_float(tensor.dtype) == (tensor.role == Role.INTEGER):
        return f"has dtype {tensor.dtype}, so its role cannot be {tensor.role}"
    return None
