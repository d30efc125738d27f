"""Turn training data into batches of tensors, on a PyTorch module's device and in its dtype."""

import copy
import inspect
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import Dataset, IterableDataset, default_collate

from sedna_like.data.images import explaining_channel_order
from sedna_like.data.names import listed
from sedna_like.data.rows import Rows
from sedna_like.errors import SetupError
from sedna_like.weights.layout import DTYPES, Array

Collate = Callable[[list[Any]], Any]

_WIDENED = (torch.int8, torch.int16, torch.int32, torch.uint16, torch.uint32, torch.uint64)
LABEL_KEYS = ("label", "labels", "target", "targets", "y")


class TorchRows(Rows):
    """Indexable training data for a PyTorch module, made from arrays, tensors or a `Dataset`."""

    @classmethod
    def of(cls, data: Any) -> Any:
        if isinstance(data, Dataset):
            return data if isinstance(data, IterableDataset) else DatasetRows(data)
        return super().of(data)

    def indexable(self, part: Any) -> Any:
        return part if torch.is_tensor(part) else super().indexable(part)


class DatasetRows(Rows):
    """The items of a map-style `Dataset`, which are collated into a batch as they are taken."""

    def __init__(self, dataset: Any, collate: Collate = default_collate) -> None:
        self._dataset, self._count, self._collate = dataset, len(dataset), collate

    def take(self, rows: Any) -> Any:
        if take_all := getattr(self._dataset, "__getitems__", None):
            return self._collate(take_all(rows.tolist()))
        return self._collate([self._dataset[row] for row in rows.tolist()])


class Feeder:
    """Moves batches to a module's device, casts their floats to its dtype, and calls it on them."""

    def __init__(self, module: Any) -> None:
        self._module = module
        tensors = [*module.parameters(), *module.buffers()]
        dtypes = (tensor.dtype.to_real() for tensor in tensors)
        floats = (dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1)
        self._dtype = next(floats, torch.get_default_dtype())
        self.device = tensors[0].device if tensors else torch.device("cpu")

    def unpack(self, batch: Any) -> Sequence[Any]:
        """Split a batch into inputs, targets and sample weights, on the PyTorch model's device.

        The targets and the sample weights are None if the batch has none. Float targets are never
        rounded to the model's dtype.
        """
        if isinstance(batch, Mapping):
            batch = self._split(batch)
        elif isinstance(batch, PackedSequence) or not isinstance(batch, tuple | list):
            batch = (batch,)
        if not 1 <= len(batch) <= 3:
            raise SetupError(
                f"A batch has {len(batch)} parts. Give (x, y) or (x, y, sample_weight), with "
                "several inputs as a tuple or a dict in x, or arrange them so in collate(rows)."
            )
        inputs, target, weights = (*batch, None, None)[:3]
        return (
            map_tensors(self._placed, inputs),
            map_tensors(partial(self._placed, is_label=True), target),
            map_tensors(self._placed, weights),
        )

    def call(self, inputs: Any) -> Any:
        if isinstance(inputs, tuple | list) and not isinstance(inputs, PackedSequence):
            return self._module(*inputs)
        if isinstance(inputs, Mapping):
            return self._module(**inputs)
        with explaining_channel_order(inputs):
            return self._module(inputs)

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        with suppress(ValueError):  # A traced module has no signature.
            module = getattr(self._module, "_orig_mod", self._module)
            return inspect.signature(module.forward).parameters
        return {}

    def _split(self, batch: Mapping[str, Any]) -> tuple[Any, Any, Any]:
        """Divide a batch that is one dict into inputs, target and sample weights, by its keys."""
        labels = [key for key in batch if key in LABEL_KEYS]
        rest = [key for key in batch if key not in (*labels, "sample_weight")]
        takes_any = any(each.kind == each.VAR_KEYWORD for each in self._parameters.values())
        inputs = {
            key: part
            for key, part in batch.items()
            if key in self._parameters or (takes_any and key in rest)
        }
        if inputs.keys() & rest:
            labels = labels or [key for key in rest if key not in inputs]
        elif len(rest) == 1:
            inputs = batch[rest[0]]
        else:
            raise SetupError(
                "A batch is a dict whose keys do not tell the inputs from the target. Name the "
                f"inputs as forward() does and the target as one of {listed(LABEL_KEYS)}, or "
                "define collate(rows) to return (x, y).",
                private=f"The keys are {listed(map(str, batch))}.",
            )
        target = batch[labels[0]] if len(labels) == 1 else {key: batch[key] for key in labels}
        return inputs, target if labels else None, batch.get("sample_weight")

    def _placed(self, part: Any, *, is_label: bool = False) -> Any:
        if isinstance(part, PackedSequence):  # Its batch sizes must stay on the CPU.
            return part.to(self.device)._replace(data=self._placed(part.data, is_label=is_label))
        if not isinstance(part, torch.Tensor):
            array = np.asarray(part.toarray() if hasattr(part, "toarray") else part)
            if array.dtype.kind in "OSU":
                raise SetupError(
                    "The data holds text or objects, which are no tensors. Give numbers, or define "
                    "collate(rows) to make them. A worker numbers the text labels of a DataSource "
                    "or an (x, y) pair."
                )
            part = as_tensor(array)
        wanted = dtype = part.dtype
        if dtype in _WIDENED or (is_label and dtype == torch.uint8):
            wanted = torch.int64  # Losses take class numbers only as int64.
        elif dtype.is_floating_point:
            wanted = torch.promote_types(dtype, self._dtype) if is_label else self._dtype
            if wanted == torch.float64 and self.device.type == "mps":
                wanted = torch.float32
        return (
            part if (wanted, self.device) == (dtype, part.device) else part.to(self.device, wanted)
        )


def map_tensors(function: Callable[..., Any], parts: Any, *others: Any) -> Any:
    """Map `function` over the tensors and arrays in nested containers and objects.

    Unlike `structures.mapped`, it keeps each container's class, so that `output.logits` still
    works. A `PackedSequence` is passed whole. `others` have the structure of `parts`, and their
    tensors are passed as further arguments.
    """
    if isinstance(parts, torch.Tensor | PackedSequence):
        return function(parts, *others)
    if parts is None:
        return None
    if isinstance(parts, list | tuple):
        items = [map_tensors(function, *group) for group in zip(parts, *others, strict=True)]
        return getattr(parts, "_make", type(parts))(items)
    if isinstance(parts, Mapping):
        result = copy.copy(parts) if isinstance(parts, MutableMapping) else {}
        for key, part in parts.items():
            result[key] = map_tensors(function, part, *(other[key] for other in others))
        return result
    if hasattr(parts, "shape"):
        return function(parts, *others)
    if is_dataclass(parts):
        names = [name for name in parts.__dataclass_fields__ if hasattr(parts, name)]
    else:
        attributes = {} if callable(parts) else getattr(parts, "__dict__", {})
        names = [name for name, part in attributes.items() if _is_tensor(part)]
    changed = copy.copy(parts) if names else parts
    for name in names:
        value = map_tensors(function, *(getattr(each, name) for each in (parts, *others)))
        object.__setattr__(changed, name, value)  # A dataclass may be frozen.
    return changed


def _is_tensor(part: Any) -> bool:
    """Return whether `part` is a tensor, or a list or tuple with one."""
    return any(map(torch.is_tensor, part if isinstance(part, list | tuple) else [part]))


def tensors_in(parts: Any) -> list[Any]:
    """List the tensors, arrays and packed sequences in nested containers and objects."""
    if isinstance(parts, torch.Tensor):
        return [parts]
    found: list[Any] = []

    def note(part: Any) -> Any:
        found.append(part)
        return part

    map_tensors(note, parts)
    return found


def on_cpu(part: Any) -> Any:
    """Detach a tensor and move it to the CPU, casting bfloat16 to float32 for NumPy."""
    if isinstance(part, PackedSequence):
        return part.cpu()._replace(data=on_cpu(part.data))
    if not torch.is_tensor(part):
        return part
    return part.detach().cpu().float() if part.dtype == torch.bfloat16 else part.detach().cpu()


def joined(batches: Sequence[Any], rows: Sequence[int] | None = None) -> Any:
    """Concatenate batches of PyTorch tensors on the CPU.

    `rows` has each batch's number of rows. With it, tensors that have time first are joined along
    their second axis, and one whose single row was squeezed gets that axis back.
    """

    def join(*parts: Any) -> Any:
        if not torch.is_tensor(parts[0]):
            if len(parts) > 1 and isinstance(parts[0], PackedSequence):
                raise SetupError("The model returns a PackedSequence. Pad it in forward().")
            return parts[0]
        dimensions = max(1, *(part.ndim for part in parts))
        padded = [part if part.ndim == dimensions else part[None] for part in parts]
        sizes = [[part.shape[axis] for part in padded] for axis in range(min(dimensions, 2))]
        return on_cpu(torch.cat(padded, sizes.index(rows) if rows in sizes else 0))

    return map_tensors(join, *batches)


def count_rows(inputs: Any, target: Any = None) -> int:
    """Count the rows of a batch that the user has made.

    They lie on the inputs' first axis, unless there is one label for each index of the second.
    """
    first = inputs if torch.is_tensor(inputs) else next(iter(tensors_in(inputs)), None)
    if isinstance(first, PackedSequence):
        return int(first.batch_sizes[0])
    if first is None or not first.ndim:
        return len(inputs) if first is None else 1
    if torch.is_tensor(target) and target.ndim == 1 and target.shape == first.shape[1:2]:
        return len(target)
    return int(first.shape[0])


def as_array(tensor: Any, *, copy: bool = True) -> Array:
    """Copy a PyTorch tensor from any device into a NumPy array in C order.

    Without `copy`, a tensor on the CPU may share its memory and its strides with the array.
    """
    own = tensor.detach().to("cpu", copy=copy, memory_format=torch.contiguous_format)
    # PyTorch and NumPy each have a bfloat16, but know nothing of the other's.
    if own.dtype == torch.bfloat16:
        return np.asarray(own.view(torch.int16).numpy()).view(DTYPES["bfloat16"])
    return np.asarray(own.numpy())


def as_tensor(array: Array) -> Any:
    """Convert a NumPy array to a PyTorch tensor, which shares its memory if possible."""
    if not (array.flags.carray and array.dtype.isnative):
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    if array.dtype.kind == "V" and array.dtype == DTYPES["bfloat16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
