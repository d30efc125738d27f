"""Tensors as one run of raw bytes: the same on the wire, in staging and in the store."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from sedna_like.weights.buffers import Bytes as Bytes
from sedna_like.weights.buffers import allocate as allocate
from sedna_like.weights.layout import DTYPES, Array, Layout, Role


@dataclass(frozen=True, eq=False)
class Payload:
    """Packed tensors, and their digest."""

    data: Bytes
    digest: str

    @classmethod
    def of(cls, data: Bytes) -> "Payload":
        return cls(data, xxhash.xxh3_128_hexdigest(data.data))

    def copy(self) -> "Payload":
        data = allocate(len(self.data))
        data[:] = self.data
        return Payload(data, self.digest)


@dataclass(frozen=True)
class Segment:
    """Neighbouring elements of one dtype and role, whichever tensors they belong to."""

    offset: int
    count: int
    dtype: np.dtype[Any]
    role: Role

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    def view(self, data: Bytes) -> Array:
        return data[self.offset : self.offset + self.nbytes].view(self.dtype)

    def blocks(self, length: int) -> Iterator["Segment"]:
        for start in range(0, self.count, length):
            offset = self.offset + start * self.dtype.itemsize
            yield Segment(offset, min(length, self.count - start), self.dtype, self.role)


def counterpart(block: Segment, places: Mapping[Segment, Segment]) -> Segment:
    """Return where a block lies in another payload. `places` has each segment's place, in order."""
    segment = next(each for each in places if block.offset < each.offset + each.nbytes)
    place, start = places[segment], (block.offset - segment.offset) // block.dtype.itemsize
    return replace(place, offset=place.offset + start * place.dtype.itemsize, count=block.count)


class Packing:
    """Where each tensor with one of `roles` lies in a payload.

    Wide dtypes come first, which aligns every tensor without padding. Tensors of one dtype and role
    are neighbours, so a thousand small ones are checked and averaged as one segment.
    """

    def __init__(self, layout: Layout, roles: Iterable[Role] = Role) -> None:
        self.layout = layout
        self.places: dict[int, Segment] = {}
        self.segments: list[Segment] = []
        self.size = 0
        wanted = set(roles)
        for position, tensor in sorted(
            enumerate(layout.tensors),
            key=lambda item: (-DTYPES[item[1].dtype].itemsize, item[1].dtype, item[1].role),
        ):
            if tensor.role in wanted:
                dtype = DTYPES[tensor.dtype]
                count = tensor.nbytes // dtype.itemsize
                self._append(position, Segment(self.size, count, dtype, tensor.role))

    def _append(self, position: int, place: Segment) -> None:
        self.places[position] = place
        self.size += place.nbytes
        last = self.segments[-1] if self.segments else None
        if last and (last.dtype, last.role) == (place.dtype, place.role):
            self.segments[-1] = replace(last, count=last.count + place.count)
        else:
            self.segments.append(place)

    def views(self, data: Bytes) -> dict[int, Array]:
        """Return the tensors in `data` by position, sharing its memory."""
        return {
            position: place.view(data).reshape(self.layout.tensors[position].shape)
            for position, place in self.places.items()
        }

    def pack(self, weights: Sequence[Array]) -> Payload:
        """Copy this packing's tensors out of a whole model's, whatever their memory order."""
        data = allocate(self.size)
        for position, view in self.views(data).items():
            view[...] = weights[position]
        return Payload.of(data)

    def label_at(self, offset: int) -> str:
        """Return how a message refers to the tensor that holds the payload's byte at `offset`."""
        holders = (at for at, place in self.places.items() if offset < place.offset + place.nbytes)
        return self.layout.label(next(holders))


class Packings:
    """The three ways in which a model travels."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.whole = Packing(layout)
        self.changing = Packing(layout, set(Role) - {Role.FROZEN})
        self.frozen = Packing(layout, {Role.FROZEN})


@dataclass(frozen=True, eq=False)
class PackedModel:
    """A model in two payloads, so that its frozen tensors travel and are stored once."""

    packings: Packings
    changing: Payload
    frozen: Payload

    @classmethod
    def of(cls, packings: Packings, weights: Sequence[Array]) -> "PackedModel":
        return cls(packings, packings.changing.pack(weights), packings.frozen.pack(weights))

    def copy(self) -> "PackedModel":
        return PackedModel(self.packings, self.changing.copy(), self.frozen.copy())

    def weights(self) -> list[Array]:
        """Return the tensors in order, sharing the payloads' memory."""
        views = self.packings.changing.views(self.changing.data)
        views |= self.packings.frozen.views(self.frozen.data)
        return [views[position] for position in range(len(views))]
