"""Find the weights of a PyTorch module, and tell those that training changes from the constants."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from sedna_like.backend.tensors import Form, LiveTensor
from sedna_like.backend.torch.batches import as_array, as_tensor
from sedna_like.errors import SetupError
from sedna_like.weights.layout import DTYPES, Array


class Weight(NamedTuple):
    """One distinct tensor of a module's `state_dict`, with its keys. A tied one has several."""

    tensor: Any
    keys: list[str]

    @property
    def name(self) -> str:
        return plain_key(self.keys[0])

    def form(self) -> Form:
        view = _portable(self.tensor)
        return Form(tuple(view.shape), DTYPES[str(view.dtype).removeprefix("torch.")], self.name)

    def read(self) -> Array:
        return as_array(_portable(self.tensor))

    def live(self) -> LiveTensor:
        return LiveTensor(*self.form(), lambda: as_array(_portable(self.tensor), copy=False))

    def write(self, array: Array) -> None:
        view = _portable(self.tensor)
        if view.shape != array.shape:
            raise SetupError(
                f"{self.name!r} has changed its shape since the model was built. Call the model "
                "once where it is built, on made-up rows."
            )
        view.copy_(as_tensor(array))


def make_writable(tensor: Any) -> None:
    """Give an expanded or lazily conjugated tensor memory of its own, which can be written."""
    if tensor.is_conj() or (0 in tensor.stride() and not tensor.is_contiguous()):
        tensor.data = tensor.resolve_conj().contiguous()


class SharedMemory:
    """One copy of the weights for many modules of the same form, which are used in turn."""

    def __init__(self) -> None:
        self._tensors: dict[object, Any] = {}

    def adopt(self, weight: Weight, *, if_equal: bool) -> None:
        """Make a weight use the memory of the first one with its key and form, and free its own.

        A tensor that has views is left alone, since they would no longer follow it. With
        `if_equal`, so is one whose bytes differ from the first's.
        """
        own = weight.tensor
        if type(own.data) is not torch.Tensor or _may_have_views(own):
            return
        form = weight.keys[0], own.shape, own.stride(), own.dtype, own.device
        first = self._tensors.setdefault(form, own.detach())
        if not if_equal or np.array_equal(_bytes_of(own), _bytes_of(first)):
            own.data = first


def _may_have_views(tensor: Any) -> bool:
    """Say whether a tensor's memory has more users than a new tensor's, or that cannot be told."""

    def users(each: Any) -> int:
        storage = each.untyped_storage()
        return int(torch._C._storage_Use_Count(storage._cdata))

    new = torch.empty(1)
    try:  # The count is private to PyTorch, so it is trusted only if it notices a view.
        return not users(tensor) == users(new) < users(new[:])
    except (AttributeError, TypeError):
        return True


def _bytes_of(tensor: Any) -> Any:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


def _portable(tensor: Any) -> Any:
    """View a tensor in a dtype that jobs know: complex numbers as pairs, and float8 as bytes."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.detach())
    is_float8 = tensor.is_floating_point() and tensor.element_size() == 1
    return tensor.detach().view(torch.uint8) if is_float8 else tensor.detach()


def plain_key(key: str) -> str:
    """Return a key of a `state_dict` without the parts that `torch.compile` adds to it."""
    return key.replace("_orig_mod.", "")


def is_weight(value: Any) -> bool:
    """Return whether a job can share an entry of a `state_dict`, which must be a dense tensor."""
    return torch.is_tensor(value) and value.layout == torch.strided and not value.is_quantized


def weights_of(module: Any) -> list[Weight]:
    """Return the distinct dense tensors of a module's `state_dict`, in its order."""
    found: dict[int, Weight] = {}
    for key, tensor in module.state_dict(keep_vars=True).items():
        if torch.nn.parameter.is_lazy(tensor):
            raise SetupError(
                f"{key!r} has no shape until its lazy layer has run. Call the model once where "
                "it is built."
            )
        if is_weight(tensor):
            make_writable(tensor)
            found.setdefault(id(tensor), Weight(tensor, [])).keys.append(key)
    return list(found.values())


def frozen_parts(module: Any) -> Iterator[Any]:
    """Yield the largest parts of a module whose parameters all have `requires_grad=False`."""
    if {parameter.requires_grad for parameter in module.parameters()} == {False}:
        yield module
    else:
        for child in module.children():
            yield from frozen_parts(child)


def copies_in(module: Any) -> set[int]:
    """Return the ids of the tensors with which a new module follows its own trainable parameters.

    An EMA copy, a momentum encoder and a target network have no `requires_grad`, like a frozen
    base, and yet training changes them. Such a part is known by a parameter that starts as an exact
    copy of a trainable one, or by "ema" as a word of its name.
    """
    named = [(k, p) for k, p in module.named_parameters() if not torch.nn.parameter.is_lazy(p)]
    trainable = defaultdict(list)
    for key, parameter in named:
        if parameter.requires_grad:
            trainable[parameter.shape, parameter.dtype].append((key, parameter))

    def is_copy(key: str, parameter: Any) -> bool:
        if re.search(r"(^|[._])ema($|[._])", key):
            return True
        # The layers of a stack may start as copies of each other, as in nn.Transformer, and
        # unrelated layers start with the same constant, as LayerNorm and PReLU do.
        return any(
            _stack_of(key) != _stack_of(other)
            and torch.equal(parameter, original)
            and not torch.equal(parameter, parameter.round())
            and parameter.min() != parameter.max()
            for other, original in trainable[parameter.shape, parameter.dtype]
            if is_weight(original) and original.is_floating_point()
        )

    found = {id(p) for key, p in named if not p.requires_grad and is_weight(p) and is_copy(key, p)}
    for part in frozen_parts(module) if found else ():
        if any(id(parameter) in found for parameter in part.parameters()):
            found |= {id(tensor) for tensor in (*part.parameters(), *part.buffers())}
    return found


def _stack_of(key: str) -> str:
    """Return a key without the positions of its layers in any `ModuleList` or `Sequential`."""
    return re.sub(r"\b\d+\.", "", key)
