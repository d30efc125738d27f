"""Check that weights fit a model, and separate its site-local tensors from the shared ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from sedna_like.data.names import listed
from sedna_like.errors import SetupError
from sedna_like.storage.checkpoints import Checkpoint
from sedna_like.weights.layout import (
    DTYPES,
    LOCAL,
    TOKENIZER,
    Array,
    check_roles,
    difference,
    is_finite,
    is_float,
    other_base,
    other_tokenizer,
    tensor_label,
)

_Item = TypeVar("_Item")


class Form(NamedTuple):
    """A tensor's shape and dtype, and its name if the framework gives one."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    name: str = ""


@dataclass(frozen=True)
class LiveTensor:
    """A tensor inside a framework's model, whose values are read only if NumPy asks for them.

    They may share the model's memory, so copy what must outlast a change to the model. Among the
    weights that are set, a `LiveTensor` says that the model's tensor stays as it is.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    name: str
    read: Callable[[], Array]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.read(), dtype, copy=copy)


Tensor = Array | LiveTensor


class MisfitError(SetupError):
    """The given weights differ from the model's in number, shape or dtype."""

    def __init__(self, problem: str) -> None:
        super().__init__(
            f"The weights do not fit: {problem}. Give those of a model with the same layers."
        )
        self.problem = problem


def fitted(weights: Sequence[Any], forms: Sequence[Form]) -> list[Array]:
    """Check `weights` against the shapes in `forms`, and cast them to the dtypes in `forms`.

    Raises `MisfitError` if their number or a shape differs, or a value cannot be cast.
    """
    arrays = [_as_array(tensor, position, forms) for position, tensor in enumerate(weights)]
    if problem := difference(arrays, forms, "the model", ["shape"]):
        raise MisfitError(problem)
    return [
        _cast(array, form.dtype, tensor_label(position, form.name))
        for position, (array, form) in enumerate(zip(arrays, forms, strict=True))
    ]


def with_own_base(
    round: Checkpoint, own: Sequence[Tensor], layer_digests: Mapping[str, str]
) -> list[Tensor]:
    """Complete a round's weights with the frozen tensors that its job has left at the sites.

    They are taken from a model's `own` shared tensors. Raises `MisfitError` if those differ, or
    if the model's `layer_digests` show another tokenizer than the job's.
    """
    stored: list[Tensor] = [*round.weights]
    if not (layout := round._layout) or not layout.digests:
        return stored
    if problem := difference(layout.tensors, own, "the estimator"):
        raise MisfitError(problem)
    if label := layout.changed_frozen(own):
        raise MisfitError(other_base(label, "the job"))
    tokenizers = [layer.digest for layer in layout.adapted or () if layer.name == TOKENIZER]
    if tokenizers and layer_digests.get(TOKENIZER) not in (None, *tokenizers):
        raise MisfitError(other_tokenizer("the job"))
    return layout.completed(stored, own)


def _as_array(tensor: Any, position: int, forms: Sequence[Form]) -> Any:
    try:
        return tensor if isinstance(tensor, LiveTensor) else np.asarray(tensor)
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


class LocalTensors:
    """Splits a model's tensors into those that a job shares and those that stay at the site.

    The local tensors become named arrays, which a worker saves between rounds with its other state.
    """

    def __init__(
        self, roles: Sequence[str] | None, tensor_names: Sequence[str] | None = None
    ) -> None:
        self._tensor_names = dict(enumerate(tensor_names or ()))
        self._roles = roles or ()
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._infinite: set[int] | None = None
        """The local tensors that were not finite to begin with, such as a causal mask."""
        self.names = {at: f"local tensor {at}" for at, r in enumerate(self._roles) if r == LOCAL}

    def shared(self, tensors: Sequence[_Item]) -> list[_Item]:
        if self.names:
            check_roles(self._roles, len(tensors))
            if len(self.names) == len(tensors):
                raise SetupError("Every tensor is local, so there is nothing to share. Name fewer.")
        return [tensor for position, tensor in enumerate(tensors) if position not in self.names]

    def local(self, weights: Sequence[Tensor]) -> dict[str, Array]:
        """Return copies of those of a model's `weights` that are never sent to the aggregator.

        The keys are "local tensor N", where N is the index in `weights`. The shapes are remembered,
        so that `joined` can validate these tensors when it puts them back into the list of weights.
        """
        local = {name: np.array(weights[position]) for position, name in self.names.items()}
        self._shapes = {name: tensor.shape for name, tensor in local.items()}
        # The aggregator never sees local tensors, so they must be checked for NaN here.
        infinite = {position for position, name in self.names.items() if not is_finite(local[name])}
        if self._infinite is None:
            self._infinite = infinite
        if new := infinite - self._infinite:
            raise SetupError(f"The {self._label(min(new))} is not finite. Lower the learning rate.")
        return local

    def joined(self, shared: Sequence[_Item], state: Mapping[str, Array]) -> list[_Item | Array]:
        """Return the model's full list of weights, by merging shared and site-local tensors.

        `shared` holds the tensors that the job aggregates. Each local tensor is copied from the
        worker's saved `state`, and inserted at its position in the model.
        """
        weights: list[_Item | Array] = list(shared)
        for position, name in self.names.items():
            if name not in state or state[name].shape != self._shapes[name]:
                raise SetupError(
                    f"The site's stored state has no {self._label(position)} of the shape "
                    f"{self._shapes[name]}. Run the estimator as it was. Or, to start its local "
                    "tensors anew, delete this worker's file from --state-dir and give "
                    "--start-afresh state."
                )
            weights.insert(position, state[name].copy())
        return weights

    def without(self, state: Mapping[str, Array]) -> dict[str, Array]:
        """Return a worker's saved `state` with the tensors that stay at the site removed.

        What remains, such as optimiser moments, is for the estimator's `set_state`.
        """
        local = set(self.names.values())
        return {name: array for name, array in state.items() if name not in local}

    def _label(self, position: int) -> str:
        return f"local {tensor_label(position, self._tensor_names.get(position, ''))}"


def mark_local(roles: list[str], local_layers: Any, selectors: list[set[str]]) -> list[str]:
    """Return a copy of the weight tensors' `roles`, with the site-local ones set to "local".

    A tensor is local if `local_layers` contains one of its `selectors`, which are the names of the
    tensor itself, of its layer and of its layer's class.
    """
    is_sequence = isinstance(local_layers, tuple | list)
    if not is_sequence or not all(isinstance(name, str) for name in local_layers):
        raise SetupError(
            f"local_layers is {local_layers!r}. Give a tuple of names, such as ('head',)."
        )
    known = {name for each in selectors for name in each}
    if unknown := [name for name in local_layers if name not in known]:
        raise SetupError(
            f"local_layers names {listed(unknown)}, but the model has no such layer with "
            f"weights. Choose from {listed(sorted(known, key=lambda name: (len(name), name)))}."
        )
    pairs = zip(roles, selectors, strict=True)
    return [LOCAL if each & set(local_layers) else role for role, each in pairs]
