"""A model's layout: its tensors' names, shapes, dtypes and roles, and how two layouts compare."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from itertools import zip_longest
from typing import Any, Protocol, TypeVar

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from sedna_like.errors import SetupError, printable

Array = NDArray[Any]
_Item = TypeVar("_Item")

PYTORCH = "pytorch"
"""The value of `Layout.framework` that marks a model as a PyTorch module."""

MAX_TENSORS = 20_000
MAX_DIMENSIONS = 16
MAX_NAME_LENGTH = 1_000
MAX_MODEL_BYTES = 64 * 2**30
LARGEST_VALUE = {
    "float16": 65504.0,
    "bfloat16": (2 - 2**-7) * 2.0**127,
    "float32": (2 - 2**-23) * 2.0**127,
    "float64": sys.float_info.max,
}


class _Dtypes(Mapping[str, np.dtype[Any]]):
    """The dtypes that a model's tensors may have, by name. bfloat16 is imported on first use."""

    _NAMES = (
        *("float16", "bfloat16", "float32", "float64", "bool"),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    )

    def __getitem__(self, name: str) -> np.dtype[Any]:
        if name not in self._NAMES:
            raise KeyError(name)
        if name == "bfloat16":
            # This registers the name with NumPy. It takes longer than the aggregator's own imports.
            import ml_dtypes  # noqa: F401
        return np.dtype(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._NAMES)

    def __len__(self) -> int:
        return len(self._NAMES)


DTYPES = _Dtypes()


class Role(StrEnum):
    """How a job treats a tensor when it combines the workers' updates."""

    TRAINABLE = "trainable"
    """The role of an ordinary weight: averaged, then stepped by the server optimiser, if any."""
    STATISTIC = "statistic"
    """The role of a tensor such as BatchNorm's moving variance: averaged, but never stepped by a
    server optimiser."""
    INTEGER = "integer"
    """The role of an integer tensor, such as a batch counter: the largest value is kept."""
    FROZEN = "frozen"
    """The role of a tensor that training never changes, so it is sent and stored at most once."""


TOKENIZER = "the pretrained tokenizer"
"""The name under which `Layout.adapted` holds the digest of a text estimator's tokenizer."""

LOCAL = "local"
"""The role that marks a model's tensor as private to its site, so that it is never sent or
averaged. It is not a member of `Role`, because a `Layout` lists only the shared tensors."""


def is_float(dtype_name: str) -> bool:
    """Return whether a dtype is a float. It goes by the name, as bfloat16 is no `np.floating`."""
    return "float" in dtype_name


def is_finite(tensor: Array) -> bool:
    return not is_float(tensor.dtype.name) or bool(np.isfinite(tensor).all())


def tensor_digest(tensor: ArrayLike) -> str:
    """Return the XXH3-128 hash of a tensor's bytes, in C order."""
    array = np.asarray(tensor)
    flat = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1)
    return xxhash.xxh3_128_hexdigest(flat.view(np.uint8).data)


@dataclass(frozen=True)
class TensorSpec:
    """One tensor's shape, dtype, role and name."""

    shape: tuple[int, ...]
    dtype: str
    role: Role
    name: str = field(default="", compare=False)
    """The estimator's name for the tensor, such as "head.bias", or empty if it gave none. Equality
    ignores it, because Keras numbers unnamed layers differently in each build."""
    digest: str = ""
    """The `tensor_digest` of a frozen tensor that each site has for itself, as with
    `upload_frozen = False`. It is empty for a tensor that the job sends and stores."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class AdaptedLayer:
    """A layer that has learnt values from data before training, as with Keras's `adapt()`.

    Training never averages such values, so all sites must already have the same ones.
    """

    name: str = field(compare=False)
    digest: str
    """A hash of what the layer has learnt, such as its vocabulary or its mean and variance."""


@dataclass(frozen=True)
class Layout:
    """A model's structure without its values: each tensor's shape, dtype, role and name.

    Two models' weights can be averaged only if their layouts match. Tensors are matched by their
    position. Their names are for people to read.
    """

    tensors: tuple[TensorSpec, ...]
    framework: str = ""
    """The model's framework: "pytorch" for a PyTorch module, and empty for every other model."""
    adapted: tuple[AdaptedLayer, ...] | None = None
    """The model's preprocessing layers that were fitted to data, as by Keras's `adapt()`, in order.
    It is None if the layout comes from a checkpoint that did not record such layers."""

    def __post_init__(self) -> None:
        check_tensor_count(len(self.tensors))
        if self.framework not in ("", PYTORCH):
            raise SetupError(
                f"The model's framework, {printable(self.framework, 40)}, is unknown to this "
                "release. Upgrade sedna_like."
            )
        for position, tensor in enumerate(self.tensors):
            if problem := _problem_of(tensor):
                raise SetupError(f"The model's {self.label(position)} {problem}.")
        if all(tensor.digest for tensor in self.tensors):
            raise SetupError("Every tensor is frozen, so there is nothing to train. Freeze fewer.")
        if self.nbytes > MAX_MODEL_BYTES:
            raise SetupError(
                f"The model has {self.nbytes:,} bytes, but the limit is {MAX_MODEL_BYTES:,}."
            )

    @classmethod
    def of(
        cls,
        weights: Sequence[Any],
        roles: Sequence[str] | None = None,
        framework: str = "",
        *,
        names: Sequence[str] | None = None,
        adapted: Mapping[str, str] | None = None,
        upload_frozen: bool = True,
    ) -> "Layout":
        """Return the `Layout` (each tensor's shape, dtype, role and name) of a model's weights.

        Args:
            weights: The model's tensors that are shared between sites.
            roles: Each tensor's `Role`, such as trainable or frozen. By default, all floats are
                trainable.
            framework: `PYTORCH`, or empty.
            names: Each tensor's name. By default, tensors are known by their positions.
            adapted: For each layer that Keras's `adapt()` has fitted to data, a hash of the fitted
                values, by the layer's name, in the model's order.
            upload_frozen: If false, the frozen tensors are described by their digests.
        """
        if roles is None:
            roles = [Role.TRAINABLE] * len(weights)
        check_roles(roles, len(weights))
        specs = []
        for array, role, name in zip(weights, roles, names or [""] * len(weights), strict=True):
            is_counter = not is_float(array.dtype.name) and role != Role.FROZEN
            role = Role.INTEGER if is_counter else Role(role)
            digest = "" if upload_frozen or role != Role.FROZEN else tensor_digest(array)
            specs.append(TensorSpec(array.shape, array.dtype.name, role, name, digest))
        layers = tuple(AdaptedLayer(*layer) for layer in (adapted or {}).items())
        return cls(tuple(specs), framework, layers)

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @cached_property
    def stored(self) -> "Layout":
        """The layout of the tensors that a job sends and stores: those that have no digest."""
        return replace(self, tensors=tuple(self.stored_of(self.tensors))) if self.digests else self

    @cached_property
    def digests(self) -> dict[int, str]:
        """The digest of each frozen tensor that the sites have for themselves, by its position."""
        return {at: tensor.digest for at, tensor in enumerate(self.tensors) if tensor.digest}

    def stored_of(self, tensors: Sequence[_Item]) -> list[_Item]:
        """Return those of a whole model's `tensors` that a job sends and stores."""
        return [tensor for position, tensor in enumerate(tensors) if position not in self.digests]

    def completed(self, stored: Sequence[_Item], own: Sequence[_Item]) -> list[_Item]:
        """Return a whole model: a job's `stored` tensors, with the others taken from `own`."""
        rest = iter(stored)
        return [own[at] if at in self.digests else next(rest) for at in range(len(self.tensors))]

    def changed_frozen(self, own: Sequence[ArrayLike]) -> str | None:
        """Name the first of a whole model's tensors that differs from its digest, if any does."""
        changed = (at for at, digest in self.digests.items() if tensor_digest(own[at]) != digest)
        return next(map(self.label, changed), None)

    @property
    def names(self) -> list[str]:
        """Each tensor's name. A tensor without one is named by its position, as "0", "1", ..."""
        return [tensor.name or str(position) for position, tensor in enumerate(self.tensors)]

    def label(self, position: int) -> str:
        """Name the tensor at `position` for an error message, such as "tensor 'head.bias'"."""
        return tensor_label(position, self.tensors[position].name)

    def allows_infinity(self, role: str) -> bool:
        """Return whether the tensors of a `role` may hold infinity or NaN without being damaged."""
        return role == Role.FROZEN and self.framework == PYTORCH

    def difference(self, expected: "Layout", owner: str) -> str | None:
        """Describe the first way in which this layout differs from `expected`, or return None.

        `owner` is the phrase by which the description refers to the expected model.
        """
        return (
            framework_difference(self.framework, expected.framework, owner)
            or _adapted_difference(self, expected, owner)
            or _order_difference(self, expected, owner)
            or difference(self.tensors, expected.tensors, owner, ("shape", "dtype", "role"))
            or _frozen_difference(self, expected, owner)
        )


class Shaped(Protocol):
    """Anything with a shape: an array, or a description of one such as a `TensorSpec`."""

    @property
    def shape(self) -> tuple[int, ...]: ...


def tensor_label(position: int, name: str = "") -> str:
    """Return "tensor 'head.bias'" for use in a message, or "tensor 7" if it has no name."""
    return f"tensor '{printable(name, 120)}'" if name else f"tensor {position}"


def difference(
    tensors: Sequence[Shaped],
    expected: Sequence[Shaped],
    owner: str,
    aspects: Sequence[str] = ("shape", "dtype"),
) -> str | None:
    """Describe the first difference between two lists of tensors, or return None if there is none.

    `aspects` names the attributes to compare. `owner` is the phrase by which the description refers
    to the model that has the `expected` tensors.
    """
    if len(tensors) != len(expected):
        return f"it has {len(tensors)} tensors, but {owner} has {len(expected)}"
    for position, pair in enumerate(zip(tensors, expected, strict=True)):
        for aspect in aspects:
            ours, theirs = getattr(pair[0], aspect), getattr(pair[1], aspect)
            # Dtypes are also compared by name, so that their byte order makes no difference.
            if ours != theirs and getattr(ours, "name", ours) != getattr(theirs, "name", theirs):
                name = getattr(pair[0], "name", "") or getattr(pair[1], "name", "")
                label = tensor_label(position, name)
                return f"{label} has {aspect} {ours}, but {owner} has {theirs}"
    return None


def framework_difference(framework: str, expected: str, owner: str) -> str | None:
    """Explain why models of two frameworks cannot share weights. Return None if they agree."""
    if framework == expected:
        return None
    which = f"it is a PyTorch model, but {owner} is not"
    if expected == PYTORCH:
        which = f"{owner} is a PyTorch model, but it is not"
    return (
        f"{which}. PyTorch and Keras models never share weights, because PyTorch's kernels are "
        "transposed, even where the shapes agree"
    )


def _adapted_difference(layout: Layout, expected: Layout, owner: str) -> str | None:
    if layout.adapted is None or expected.adapted is None:
        return None
    for ours, theirs in zip_longest(layout.adapted, expected.adapted):
        if ours != theirs and (ours or theirs).name == TOKENIZER:
            return other_tokenizer(owner)
        if ours != theirs:
            return (
                f"the layer '{printable((ours or theirs).name, 120)}' has been adapted to other "
                f"values than in {owner}, so their weights cannot be averaged. In place of "
                "adapt(), pass the layer the same vocabulary, mean and variance, or boundaries at "
                "every site, or scale the inputs with --standardize"
            )
    return None


def other_tokenizer(owner: str) -> str:
    """Explain that a text estimator's tokenizer differs from that of `owner`."""
    return (
        f"the tokenizer gives other tokens than in {owner}. Copy the whole of the pretrained "
        "model, with its tokenizer's files, to every machine"
    )


def _frozen_difference(layout: Layout, expected: Layout, owner: str) -> str | None:
    if bool(layout.digests) != bool(expected.digests):
        has = not layout.digests
        return f"it has upload_frozen = {has}, but {owner} has {not has}"
    for position, (ours, theirs) in enumerate(zip(layout.tensors, expected.tensors, strict=True)):
        if ours.digest != theirs.digest:
            return other_base(layout.label(position), owner)
    return None


def other_base(label: str, owner: str) -> str:
    """Explain that the frozen tensor `label` differs from that of `owner`, and give the remedy."""
    return (
        f"the frozen {label} has other values than in {owner}. With upload_frozen = False, "
        "build() must load the very same pretrained weights everywhere"
    )


def _order_difference(layout: Layout, expected: Layout, owner: str) -> str | None:
    """Return a message if a PyTorch model has the expected tensor names, but in another order.

    Otherwise return None. The order can vary if a module builds its layers from a set. Keras models
    are not checked, because their automatic names differ from build to build.
    """
    ours, theirs = layout.names, expected.names
    if layout.framework != PYTORCH or ours == theirs or sorted(ours) != sorted(theirs):
        return None
    position = next(at for at, name in enumerate(ours) if name != theirs[at])
    return (
        f"its tensors are in another order: it has {layout.label(position)} where {owner} has "
        f"{expected.label(position)}"
    )


def check_roles(roles: Sequence[str], count: int) -> None:
    """Raise `InputError` unless `roles` holds one known role for each of `count` tensors."""
    if len(roles) != count or not set(roles) <= {*Role, LOCAL}:
        raise SetupError(
            f"weight_roles() gave {printable(repr(roles), 200)} for {count} tensors. "
            f"Give one of {', '.join(Role)}, {LOCAL} for each."
        )


def check_tensor_count(count: int) -> None:
    if not 0 < count <= MAX_TENSORS:
        raise SetupError(
            f"The model has {count:,} tensors, but needs 1 to {MAX_TENSORS:,}. "
            "Check what get_weights() returns."
        )


def _problem_of(tensor: TensorSpec) -> str | None:
    if len(tensor.name) > MAX_NAME_LENGTH:
        return f"has a name of more than {MAX_NAME_LENGTH:,} characters"
    if tensor.digest and (tensor.role != Role.FROZEN or len(tensor.digest) != 32):
        return "has a malformed digest"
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
