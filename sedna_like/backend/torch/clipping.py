"""Clip and sum several rows' gradients, where possible without forming each row's gradient.

That is known as ghost clipping: Li et al., "Large Language Models Can Be Strong Differentially
Private Learners", 2022. The first axis of every tensor here counts the rows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

_VALUES_IN_A_BLOCK = 512
_ROUNDING_MARGIN = 2.0**-24


class Dense(NamedTuple):
    """One parameter's gradient for each row, in full, with the shape (rows, values)."""

    values: Any

    def squared_norms(self) -> Any:
        # A long sum in float32 falls short, and would let a gradient past the clip. Converting
        # every value to float64 is slow, so only short blocks are summed in float32.
        rows, count = self.values.shape
        blocks, rest = divmod(count, _VALUES_IN_A_BLOCK)
        head, tail = self.values.split([count - rest, rest], dim=1)
        parts = head.reshape(rows, blocks, _VALUES_IN_A_BLOCK), tail[:, None]
        return _wide(torch.cat([part.norm(dim=2) for part in parts], dim=1)).square().sum(1)

    def add_to(self, total: Any, scales: Any) -> None:
        total += (scales @ self.values).view(total.shape)


class Products(NamedTuple):
    """A matrix's gradient for each row, as the sum of the outer products of `left` and `right`.

    Both have the shape (rows, terms, length). A linear layer has a term for each time step.
    """

    left: Any
    right: Any

    def squared_norms(self) -> Any:
        pairs = _gram(self.left) * _gram(self.right)
        # Huge terms that cancel leave rounding errors, which the margin keeps within the clip too.
        lengths = pairs.diagonal(dim1=1, dim2=2).sqrt().sum(1)
        return pairs.sum((1, 2)) + _ROUNDING_MARGIN * lengths.square()

    def add_to(self, total: Any, scales: Any) -> None:
        total.addmm_((self.left * scales[:, None, None]).flatten(0, 1).T, self.right.flatten(0, 1))


class Lookups(NamedTuple):
    """An embedding table's gradient for each row, as the `vectors` to add at the `indices`.

    If an index occurs several times in a row, only one of its vectors is other than zero.
    """

    indices: Any
    vectors: Any

    def squared_norms(self) -> Any:
        return dense(self.vectors).squared_norms()

    def add_to(self, total: Any, scales: Any) -> None:
        scaled = self.vectors * scales[:, None, None]
        total.index_add_(0, self.indices.flatten(), scaled.flatten(0, 1))


Gradients = Dense | Products | Lookups


def dense(values: Any) -> Dense:
    return Dense(at_least_float32(values).reshape(len(values), -1))


def products(left: Any, right: Any) -> Dense | Products:
    """Return the gradients with these factors, in the form that is cheaper to clip."""
    left, right = at_least_float32(left), at_least_float32(right)
    (_, terms, height), width = left.shape, right.shape[2]
    if terms == 1 or 2 * terms * (height + width) < height * width:
        return Products(left, right)
    return dense(left.mT @ right)


def lookups(indices: Any, vectors: Any) -> Lookups:
    """Return an embedding table's gradients, after adding up each row's vectors for one index."""
    indices, vectors = indices.long().contiguous(), at_least_float32(vectors)
    ordered = indices.sort(dim=1).values
    places = torch.searchsorted(ordered, indices)[:, :, None].expand_as(vectors)
    return Lookups(ordered, vectors.new_zeros(vectors.shape).scatter_add_(1, places, vectors))


def add_clipped(totals: Sequence[Any], gradients: Sequence[Gradients], clip: float) -> int:
    """Add each row's gradient to `totals`, shortened to the norm `clip` over all parameters.

    Return the number of rows that have added nothing, because their gradient is not finite.
    """
    norms = torch.stack([each.squared_norms() for each in gradients]).sum(0).sqrt()
    # A longer gradient counts as infinite. Its scale would be a subnormal number, which can be
    # rounded up to twice its size.
    are_finite = clip / norms >= max(torch.finfo(total.dtype).tiny for total in totals)
    if not are_finite.all():
        gradients = [type(each)(*(part[are_finite] for part in each)) for each in gradients]
        norms = norms[are_finite]
    scales = clip / norms.clamp(min=clip)
    for total, each in zip(totals, gradients, strict=True):
        each.add_to(total, scales.to(total))
    return len(are_finite) - len(norms)


def at_least_float32(tensor: Any) -> Any:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _wide(tensor: Any) -> Any:
    return (tensor.cpu() if tensor.is_mps else tensor).double()  # MPS has no float64.


def _gram(vectors: Any) -> Any:
    wide = _wide(vectors)
    return wide @ wide.mT if wide.shape[1] > 1 else wide.norm(dim=2, keepdim=True).square()
