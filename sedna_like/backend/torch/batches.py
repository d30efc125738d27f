"""Turn training data into batches of tensors, on a PyTorch module's device and in its dtype."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from sedna_like.backend.structures import leaves, mapped
from sedna_like.data.rows import Rows
from sedna_like.errors import SetupError
from sedna_like.weights.layout import DTYPES, Array

_WIDENED = (torch.int8, torch.int16, torch.int32)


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

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._count = dataset, len(dataset)

    def take(self, rows: Any) -> Any:
        return default_collate([self._dataset[row] for row in rows.tolist()])


def batches_of(data: Any, size: int, *, shuffle: bool = False, pairs: bool = False) -> Any:
    """Return an iterable over the batches of one epoch of `data`.

    Each batch has up to `size` rows, unless `data` is batched already. If `pairs` is true, a last
    batch of one row is merged into the previous batch, since BatchNorm needs at least two rows.
    """
    if isinstance(data, IterableDataset):
        return DataLoader(data, size)
    if not isinstance(data, Rows):
        # A loader's own generator would otherwise go on from wherever the process last left it.
        for owner in (data, getattr(data, "sampler", None)):
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                generator.manual_seed(int(torch.randint(2**62, ())))
        return data
    count = len(data)
    order = torch.randperm(count).numpy() if shuffle else np.arange(count)
    starts = range(size, count - 1 if pairs else count, size)
    return map(data.take, np.split(order, starts) if count else ())


class Feeder:
    """Moves batches to a module's device, casts their floats to its dtype, and calls it on them."""

    def __init__(self, module: Any) -> None:
        self._module = module
        tensors = [*module.parameters(), *module.buffers()]
        floats = (tensor.dtype for tensor in tensors if tensor.is_floating_point())
        self._dtype = next(floats, torch.get_default_dtype())
        self.device = tensors[0].device if tensors else torch.device("cpu")

    def unpack(self, batch: Any) -> Sequence[Any]:
        """Split a batch into inputs, targets and sample weights, on the PyTorch model's device.

        The targets and the sample weights are None if the batch has none.
        """
        parts = mapped(self._placed, batch if isinstance(batch, tuple | list) else (batch,))
        if not 1 <= len(parts) <= 3:
            raise SetupError(
                f"A batch has {len(parts)} parts. Give (x, y) or (x, y, sample_weight), with "
                "several inputs as a tuple or a dict in x."
            )
        return (*parts, None, None)[:3]

    def call(self, inputs: Any) -> Any:
        if isinstance(inputs, tuple | list):
            return self._module(*inputs)
        return self._module(**inputs) if isinstance(inputs, dict) else self._module(inputs)

    def _placed(self, part: Any) -> Any:
        if not isinstance(part, torch.Tensor):
            if not hasattr(part, "shape"):
                return part
            array = np.asarray(part.toarray() if hasattr(part, "toarray") else part)
            if array.dtype.kind in "OSU":
                raise SetupError(
                    "The data holds text or objects, which are no tensors. Give numbers. A worker "
                    "numbers the text labels of a DataSource or an (x, y) pair."
                )
            part = as_tensor(array)
        dtype = part.dtype
        # Losses take class numbers only as int64.
        wanted = (
            self._dtype if dtype.is_floating_point else torch.int64 if dtype in _WIDENED else dtype
        )
        return (
            part if (wanted, self.device) == (dtype, part.device) else part.to(self.device, wanted)
        )


def joined(batches: Sequence[Any]) -> Any:
    """Concatenate batches of PyTorch tensors on the CPU, casting bfloat16 to float32 for NumPy."""

    def join(*parts: Any) -> Any:
        if not torch.is_tensor(parts[0]):
            return parts[0]
        whole = torch.cat(parts) if parts[0].ndim else torch.stack(parts)
        return whole.cpu().float() if whole.dtype == torch.bfloat16 else whole.cpu()

    return mapped(join, *batches)


def count_rows(inputs: Any) -> int:
    first = inputs if isinstance(inputs, torch.Tensor) else leaves(inputs)[0]
    return int(first.shape[0] if hasattr(first, "shape") else len(inputs))


def as_array(tensor: Any) -> Array:
    """Copy a PyTorch tensor from any device into a NumPy array in C order."""
    copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    # PyTorch and NumPy each have a bfloat16, but know nothing of the other's.
    if copy.dtype == torch.bfloat16:
        return np.asarray(copy.view(torch.int16).numpy()).view(DTYPES["bfloat16"])
    return np.asarray(copy.numpy())


def as_tensor(array: Array) -> Any:
    """Convert a NumPy array to a PyTorch tensor, which shares its memory if possible."""
    if not (array.flags.carray and array.dtype.isnative):
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    if array.dtype.kind == "V" and array.dtype == DTYPES["bfloat16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
