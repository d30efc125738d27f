"""`TorchWrapper`, which gets, sets, saves and loads a PyTorch model's weights for an estimator."""

import pickle
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.torch
import torch

from sedna_like.backend.estimator import PREDICTION_BATCH_SIZE, check_batch_size
from sedna_like.backend.protocol import EstimatorMethods, ModelWrapper
from sedna_like.backend.structures import mapped
from sedna_like.backend.tensors import Form, MisfitError, fitted
from sedna_like.backend.torch.batches import (
    Feeder,
    TorchRows,
    as_array,
    as_tensor,
    batches_of,
    joined,
)
from sedna_like.data import DataSource
from sedna_like.data.names import listed
from sedna_like.errors import SetupError
from sedna_like.weights.layout import DTYPES, LOCAL, PYTORCH, Array, Role

_OUTLINE = "outline"
_STATEFUL = torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler | torch.amp.GradScaler


class TorchWrapper(ModelWrapper):
    """Default estimator methods for an `nn.Module`: predict, and get, set, save and load weights.

    The wrapper also gets and sets the optimiser's state, and reports each weight tensor's role.

    The weights are the tensors of the `state_dict`, in its order. Tied tensors are listed once.

    Args:
        carried: The names of further attributes of the estimator whose `state_dict` is kept between
            rounds. Optimisers and schedulers that it has when it is wrapped are always kept.
        holds_statistics: Whether training leaves the buffers of frozen layers, such as BatchNorm's
            running statistics, unchanged.
    """

    suffixes = (".safetensors", ".pt", ".pth")
    framework = PYTORCH

    def __init__(
        self, estimator: Any, carried: Sequence[str] = (), *, holds_statistics: bool = False
    ) -> None:
        self._estimator = estimator
        # Without the wrapper of `torch.compile`, which would rename every key.
        self.module = getattr(estimator.model, "_orig_mod", estimator.model)
        attributes = getattr(estimator, "__dict__", {})
        self._carried = {*carried, *(n for n, a in attributes.items() if isinstance(a, _STATEFUL))}
        self._holds_statistics = holds_statistics

    def predict(self, data: Any, *, batch_size: int = PREDICTION_BATCH_SIZE) -> Any:
        check_batch_size(batch_size)
        if isinstance(data, DataSource | tuple | list):
            data = DataSource(data.x if isinstance(data, DataSource) else data)
        rows = TorchRows.of(data)
        outputs = self.predict_batches(batches_of(rows, batch_size))
        whole = joined(outputs or self.predict_batches([rows.take([])]))
        return mapped(lambda part: part.numpy() if torch.is_tensor(part) else part, whole)

    def shows_training(self) -> bool:
        return any(parameter.grad is not None for parameter in self.module.parameters())

    def predict_batches(self, batches: Iterable[Any]) -> list[Any]:
        model = self._estimator.model
        feeder, training = Feeder(model), [layer for layer in model.modules() if layer.training]
        model.eval()
        try:
            with torch.no_grad():
                return [feeder.call(feeder.unpack(batch)[0]) for batch in batches]
        finally:
            for layer in training:
                layer.training = True

    def get_weights(self) -> list[Array]:
        return [as_array(tensor) for tensor, _ in self._weights()]

    def set_weights(self, weights: Sequence[Array]) -> None:
        for (tensor, _), array in zip(self._weights(), weights, strict=True):
            tensor.detach().copy_(as_tensor(array))

    def weight_roles(self) -> list[str]:
        layers = self.frozen_layers() if self._holds_statistics else []
        frozen = {id(buffer) for layer in layers for buffer in layer.buffers(recurse=False)}
        return [_role_of(tensor, frozen) for tensor, _ in self._weights()]

    def forms(self) -> list[Form]:
        """Return each weight tensor's shape, dtype and name, without reading its values."""
        return [_form(tensor, keys[0]) for tensor, keys in self._weights()]

    def weight_names(self) -> list[str]:
        return [keys[0] for _, keys in self._weights()]

    def selectors(self) -> list[set[str]]:
        layers = dict(self.module.named_modules(remove_duplicate=False))

        def names_of(key: str) -> Iterator[str]:
            while key:
                yield key
                # With its base classes, so that "BatchNorm" stands for all of its kinds.
                kinds = type(layers[key]).__mro__[:-2] if key in layers else ()
                yield from (kind.__name__.lstrip("_") for kind in kinds)
                key = key.rpartition(".")[0]

        return [{name for key in keys for name in names_of(key)} for _, keys in self._weights()]

    def frozen_layers(self) -> list[Any]:
        """Return the PyTorch model's frozen layers that have buffers, such as a frozen BatchNorm.

        A layer is frozen if it is, or is inside, a module whose parameters all have
        `requires_grad=False`.
        """
        return [
            layer
            for part in self.module.modules()
            if {parameter.requires_grad for parameter in part.parameters()} == {False}
            for layer in part.modules()
            if any(True for _ in layer.buffers(recurse=False))
        ]

    def local_ids(self) -> set[int]:
        roles = EstimatorMethods(self._estimator, self).roles() or ()
        pairs = zip(self._weights(), roles, strict=False)
        return {id(tensor) for (tensor, _), role in pairs if role == LOCAL}

    def get_state(self) -> dict[str, Array]:
        parts = {name: getattr(self._estimator, name) for name in sorted(self._carried)}
        return (
            _flattened({name: part.state_dict() for name, part in parts.items()}) if parts else {}
        )

    def set_state(self, state: Mapping[str, Array]) -> None:
        stored = _nested(state) if state else {}
        for name in sorted(self._carried & stored.keys()):
            getattr(self._estimator, name).load_state_dict(stored[name])

    def save(self, path: str) -> None:
        # Copies, since safetensors refuses tied tensors, and plain PyTorch wants all their keys.
        state = {key: as_tensor(as_array(tensor)) for key, tensor in self._state_dict().items()}
        if path.endswith(".safetensors"):
            safetensors.torch.save_file(state, path, {"format": "pt"})
        else:
            torch.save(state, path)

    def load(self, path: str) -> None:
        self._load(path, optional=())

    def load_weights(self, path: str) -> None:
        """Load the module's weights from a file.

        A site-local tensor keeps its value if the file lacks it or has it in another shape.
        """
        self._load(path, optional=self.local_ids())

    def _load(self, path: str, optional: Collection[int]) -> None:
        stored, arrays, expected = _read(path), [], set(self.module.state_dict())
        for tensor, keys in self._weights():
            found = next((stored[key] for key in keys if key in stored), None)
            if found is not None and found.shape == tensor.shape:
                arrays.append(as_array(found))
            elif id(tensor) in optional:
                arrays.append(as_array(tensor))
            elif found is None:
                raise MisfitError(f"it lacks {keys[0]!r}, and has the keys {listed(stored)}")
            else:
                raise MisfitError(
                    f"{keys[0]!r} has shape {tuple(found.shape)}, but the model's has "
                    f"{tuple(tensor.shape)}"
                )
        if unknown := sorted(stored.keys() - expected):
            raise MisfitError(f"the model has no {listed(unknown)}")
        self.set_weights(fitted(arrays, self.forms()))

    def _state_dict(self) -> dict[str, Any]:
        state = self.module.state_dict(keep_vars=True)
        if odd := [key for key, value in state.items() if not torch.is_tensor(value)]:
            raise SetupError(f"{listed(odd)} in the state_dict is no tensor. Make it a buffer.")
        return dict(state)

    def _weights(self) -> list[tuple[Any, list[str]]]:
        """Return each distinct tensor of the `state_dict` with its keys. A tied one has several."""
        found: dict[int, tuple[Any, list[str]]] = {}
        for key, tensor in self._state_dict().items():
            if torch.nn.parameter.is_lazy(tensor):
                raise SetupError(
                    f"{key!r} has no shape until its lazy layer has run. Call the model once where "
                    "it is built."
                )
            found.setdefault(id(tensor), (tensor, []))[1].append(key)
        return list(found.values())


def _form(tensor: Any, key: str) -> Form:
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise SetupError(f"The model's {key!r} is {name}. Use one of {', '.join(DTYPES)}.")
    return Form(tuple(tensor.shape), DTYPES[name], key)


def _role_of(tensor: Any, frozen_buffers: set[int]) -> str:
    if isinstance(tensor, torch.nn.Parameter):
        return Role.TRAINABLE if tensor.requires_grad else Role.FROZEN
    if id(tensor) in frozen_buffers:
        return Role.FROZEN
    return Role.STATISTIC if tensor.is_floating_point() else Role.INTEGER


def _read(path: str) -> Mapping[str, Any]:
    if path.endswith(".safetensors"):
        return safetensors.torch.load_file(path)
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        # PyTorch's own message advises turning weights_only off.
        stored = None
    if not (isinstance(stored, Mapping) and all(map(torch.is_tensor, stored.values()))):
        raise SetupError(
            f"{Path(path).name} is not a state_dict: it is damaged, or holds more than tensors, "
            "such as a whole model or a checkpoint. Write it with "
            "torch.save(model.state_dict(), path)."
        )
    return stored


def _flattened(state: Any) -> dict[str, Array]:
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
        name = str(len(arrays))
        arrays[name] = as_array(value)
        return msgspec.msgpack.Ext(0, name.encode())

    outline = msgspec.msgpack.encode(state, enc_hook=set_aside)
    return arrays | {_OUTLINE: np.frombuffer(outline, np.uint8)}


def _nested(arrays: Mapping[str, Array]) -> Any:
    """Rebuild the `state_dict`s of PyTorch optimisers and schedulers from a flat dict of arrays.

    This is the inverse of `_flattened`.
    """
    return msgspec.msgpack.decode(
        arrays[_OUTLINE].tobytes(),
        ext_hook=lambda _, name: as_tensor(arrays[bytes(name).decode()].copy()),
    )
