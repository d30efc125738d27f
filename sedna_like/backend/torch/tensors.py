"""Between PyTorch's tensors and NumPy's arrays."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import torch

from sedna_like.errors import SetupError
from sedna_like.weights.layout import DTYPES, Array

_OUTLINE = "outline"


def as_array(tensor: Any) -> Array:
    """Return a copy, in C order."""
    copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    # PyTorch and NumPy each have a bfloat16, but know nothing of the other's.
    if copy.dtype == torch.bfloat16:
        return np.asarray(copy.view(torch.int16).numpy()).view(DTYPES["bfloat16"])
    return np.asarray(copy.numpy())


def as_tensor(array: Array) -> Any:
    """Return a tensor, which shares the array's memory where PyTorch allows that."""
    if not (array.flags.carray and array.dtype.isnative):
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    if array.dtype.kind == "V" and array.dtype == DTYPES["bfloat16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def flattened(state: Any) -> dict[str, Array]:
    """Turn nested `state_dict`s into arrays: one for each tensor, and one for all else."""
    arrays: dict[str, Array] = {}

    def set_aside(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not torch.is_tensor(value):
            raise SetupError(
                f"The state of an optimiser or a scheduler holds a {type(value).__name__}, which "
                "cannot be carried between rounds. Define get_state() and set_state(state)."
            )
        name = str(len(arrays))
        arrays[name] = as_array(value)
        return msgspec.msgpack.Ext(0, name.encode())

    outline = msgspec.msgpack.encode(state, enc_hook=set_aside)
    return arrays | {_OUTLINE: np.frombuffer(outline, np.uint8)}


def nested(arrays: Mapping[str, Array]) -> Any:
    """Undo `flattened`."""
    return msgspec.msgpack.decode(
        arrays[_OUTLINE].tobytes(),
        ext_hook=lambda _, name: as_tensor(arrays[bytes(name).decode()].copy()),
    )
