"""The state that a PyTorch estimator has beside its module's weights, and its form as arrays."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import torch

from sedna_like.backend.torch.batches import as_array, as_tensor
from sedna_like.backend.torch.weights import copies_in
from sedna_like.errors import SetupError
from sedna_like.weights.layout import Array

_OUTLINE = "outline"
_DENSE, _SPARSE, _COMPLEX = range(3)
_STATEFUL = torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler | torch.amp.GradScaler


class OutsideTensors:
    """The tensors that an estimator trains outside its module, such as a loss's class centres.

    They belong to those of its attributes that are a parameter, or a module that has trainable
    parameters or copies of such. A frozen module, such as a perceptual loss's, is left out.
    """

    def __init__(self, estimator: Any, module: Any) -> None:
        self.holder = torch.nn.Module()
        """A module that has each such attribute as a part."""
        self._inside = module
        attributes = getattr(estimator, "__dict__", {})
        inside = {id(parameter) for parameter in module.parameters()}
        parts = {name: each for name, each in attributes.items() if _parameters_of(each, inside)}
        if not parts:
            return
        everything = torch.nn.ModuleList([module, torch.nn.ParameterDict()])
        for name, part in parts.items():
            setattr(everything[1], f"outside_{name}", part)
        copies = copies_in(everything)
        for name, part in parts.items():
            if any(p.requires_grad or id(p) in copies for p in _parameters_of(part, inside)):
                setattr(self.holder, f"outside_{name}", part)

    def state_dict(self) -> dict[str, Any]:
        inside = {id(tensor) for tensor in (*self._inside.parameters(), *self._inside.buffers())}
        named = (*self.holder.named_parameters(), *self.holder.named_buffers())
        return {key: tensor for key, tensor in named if id(tensor) not in inside}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for key, tensor in self.state_dict().items():
            tensor.detach().copy_(state[key])


def _parameters_of(part: Any, excluded: set[int]) -> list[Any]:
    found = part.parameters() if isinstance(part, torch.nn.Module) else [part]
    parameters = (p for p in found if isinstance(p, torch.nn.Parameter) and id(p) not in excluded)
    return [p for p in parameters if not torch.nn.parameter.is_lazy(p)]


def stateful_attributes(estimator: Any) -> list[str]:
    """Name the attributes that hold optimisers, schedulers or gradient scalers."""
    return [
        name
        for name, value in getattr(estimator, "__dict__", {}).items()
        if any(isinstance(each, _STATEFUL) for each in members_of(name, value).values())
    ]


def members_of(name: str, value: Any) -> dict[str, Any]:
    """Return an attribute by its `name`, or else the optimisers and the like in a list or dict."""
    if not isinstance(value, list | tuple | dict):
        return {name: value}
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    return {f"{name}[{key}]": each for key, each in pairs if isinstance(each, _STATEFUL)}


def flattened(state: Any) -> dict[str, Array]:
    """Flatten nested `state_dict`s into a dict of NumPy arrays, for saving between rounds.

    There is one array for each tensor, and one of MessagePack bytes for the structure around them.
    """
    arrays: dict[str, Array] = {}

    def set_aside(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not torch.is_tensor(value):
            raise SetupError(
                f"The state of an optimiser or a scheduler holds a {type(value).__name__}, which "
                "cannot be carried between rounds. Define get_state() and set_state(state)."
            )
        if value.is_sparse:  # As it is, since coalescing would change the order of its sums.
            parts = value._indices(), value._values(), tuple(value.shape), value.is_coalesced()
            return msgspec.msgpack.Ext(_SPARSE, encoded(parts))
        if value.is_complex():
            return msgspec.msgpack.Ext(_COMPLEX, encoded(torch.view_as_real(value)))
        name = str(len(arrays))
        arrays[name] = as_array(value)
        return msgspec.msgpack.Ext(_DENSE, name.encode())

    def encoded(value: Any) -> bytes:
        return msgspec.msgpack.encode(value, enc_hook=set_aside)

    outline = encoded(state)
    return arrays | {_OUTLINE: np.frombuffer(outline, np.uint8)}


def nested(arrays: Mapping[str, Array]) -> Any:
    """Rebuild nested `state_dict`s from the arrays that `flattened` has made of them."""

    def tensor_of(kind: int, content: memoryview) -> Any:
        if kind == _DENSE:
            return as_tensor(arrays[bytes(content).decode()].copy())
        if kind == _COMPLEX:
            return torch.view_as_complex(decoded(content))
        *parts, is_coalesced = decoded(content)
        return torch.sparse_coo_tensor(*parts, is_coalesced=is_coalesced, check_invariants=True)

    def decoded(content: bytes | memoryview) -> Any:
        return msgspec.msgpack.decode(content, ext_hook=tensor_of)

    return decoded(arrays[_OUTLINE].tobytes())
