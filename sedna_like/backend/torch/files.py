"""Save a PyTorch module's `state_dict`, and load whatever file its `load_state_dict` takes."""

import pickle
from collections import OrderedDict
from collections.abc import Collection, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from sedna_like.backend.tensors import MisfitError, fitted
from sedna_like.backend.torch.weights import Weight, is_weight, make_writable, plain_key
from sedna_like.data.names import listed
from sedna_like.errors import SetupError


def save(module: Any, path: str) -> None:
    """Write a module's `state_dict`. A .safetensors file can hold only its dense tensors."""
    state, seen = {}, set()
    for key, value in module.state_dict().items():
        if is_weight(value):
            # safetensors refuses tied tensors, and torch.save would write all of a view's base.
            memory = value.untyped_storage()
            is_shared = memory.data_ptr() in seen or memory.nbytes() != value.nbytes
            seen.add(memory.data_ptr())
            value = value.to("cpu", copy=is_shared).contiguous()
        state[plain_key(key)] = value
    if path.endswith(".safetensors"):
        tensors = {key: value for key, value in state.items() if is_weight(value)}
        safetensors.torch.save_file(tensors, path, {"format": "pt"})
    else:
        torch.save(state, path)


def load(module: Any, path: str, optional: Collection[int] = ()) -> None:
    """Load a file through `load_state_dict`, whose hooks upgrade older files. Undo it on errors.

    The tensors whose ids are in `optional` keep their values if the file lacks them, or has them in
    another shape.
    """
    own = module.state_dict(keep_vars=True)
    stored = _read(path, own)
    built = {key: value for key, value in own.items() if not torch.nn.parameter.is_lazy(value)}
    given = {id(own[key]): value for key, value in stored.items() if key in own}
    misfit = None
    for key, value in built.items():
        if not is_weight(value):
            stored.setdefault(key, value)
            continue
        make_writable(value)
        # A file may have a tied tensor under only one of its keys.
        found = stored.get(key, given.get(id(value)))
        if id(value) in optional and (found is None or found.shape != value.shape):
            found = value.detach()
        if found is None:
            continue
        stored[key] = found
        if found.shape != value.shape:
            shapes = tuple(found.shape), tuple(value.shape)
            misfit = misfit or "{!r} has shape {}, but the model's has {}".format(key, *shapes)
        elif found.dtype != value.dtype and found.is_complex() == value.is_complex():
            # load_state_dict would silently turn what is too large into infinity.
            fitted([Weight(found, [key]).read()], [Weight(value, [key]).form()])
    keys, before = list(stored), {key: _copy_of(value) for key, value in built.items()}
    try:
        try:
            missing, unknown = module.load_state_dict(stored, strict=False)
        except RuntimeError as error:
            raise MisfitError(misfit or "load_state_dict refuses one of its tensors") from error
        if missing:
            raise MisfitError(f"it lacks {missing[0]!r}, and has the keys {listed(keys)}")
        if unknown:
            raise MisfitError(f"the model has no {listed(sorted(unknown))}")
    except BaseException:
        module.load_state_dict(before, strict=False)
        raise


def _copy_of(value: Any) -> Any:
    return value.detach().clone() if torch.is_tensor(value) else deepcopy(value)


def _read(path: str, own: Mapping[str, Any]) -> Any:
    """Read a `state_dict`, with its keys as the module's `own` has them, compiled or not."""
    try:
        if path.endswith(".safetensors"):
            stored = safetensors.torch.load_file(path)
        else:
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        # PyTorch's own message advises turning weights_only off.
        stored = None
    own_keys = {plain_key(key): key for key in own}
    renamed: Any = OrderedDict()
    for key, value in stored.items() if isinstance(stored, Mapping) else ():
        plain = plain_key(str(key))
        renamed[own_keys.get(plain, plain)] = value
    others = (key for key, value in renamed.items() if not torch.is_tensor(value))
    if not renamed or any(key not in own or is_weight(own[key]) for key in others):
        raise SetupError(
            f"{Path(path).name} is not a state_dict: it is damaged, or holds more than tensors, "
            "such as a whole model or a checkpoint. Write it with "
            "torch.save(model.state_dict(), path)."
        )
    # It has each layer's version, by which the hooks know an older file.
    renamed._metadata = getattr(stored, "_metadata", None)
    return renamed
