"""Pack a model's tensors into one run of raw bytes, as they are sent, staged and stored."""

import ctypes
import platform
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from sedna_like.weights.layout import DTYPES, Array, Layout, Role

Bytes = NDArray[np.uint8]

_SMALLEST_REUSED_BYTES = 2**17
_MOST_IDLE_BYTES = 2**29
_M_ARENA_MAX = -8

# No lock: a finaliser can run on any thread at any moment, and a deque's ends are atomic.
_idle: deque[Bytes] = deque(maxlen=256)


@dataclass(frozen=True, eq=False)
class Payload:
    """Tensors packed as one run of bytes, with the XXH3-128 digest of those bytes."""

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
    """The location of a flat array of weights in a byte buffer of packed tensors.

    The array has `count` elements of one dtype and one role (such as trainable or frozen), and
    starts at the byte `offset`. It may cover a part of one tensor, or several neighbouring tensors.
    """

    offset: int
    count: int
    dtype: np.dtype[Any]
    role: Role

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    def view(self, data: Bytes) -> Array:
        """Return a flat NumPy view of the weights that a `Segment` locates in the bytes `data`."""
        return data[self.offset : self.offset + self.nbytes].view(self.dtype)

    def part(self, start: int, count: int) -> "Segment":
        """Return the location of a sub-range of packed weights: `count` elements from `start`."""
        return Segment(self.offset + start * self.dtype.itemsize, count, self.dtype, self.role)

    def blocks(self, length: int) -> Iterator["Segment"]:
        """Split a range of packed weights into `Segment`s of at most `length` elements each."""
        for start in range(0, self.count, length):
            yield self.part(start, min(length, self.count - start))


def counterpart(block: Segment, places: Mapping[Segment, Segment]) -> Segment:
    """Return where a slice of the uncompressed weights, `block`, lies in an encoded upload.

    `places` maps each segment (contiguous range) of the uncompressed weights, in order, to the
    segment of the upload that holds the same weights.
    """
    segment = next(each for each in places if block.offset < each.offset + each.nbytes)
    start = (block.offset - segment.offset) // block.dtype.itemsize
    return places[segment].part(start, block.count)


class Packing:
    """A map of the byte offsets at which a model's tensors lie when packed into one buffer.

    It covers only the tensors with the given `roles`, such as trainable or frozen. The dtypes with
    the most bytes come first, which aligns every tensor without padding. Tensors of the same dtype
    and role lie next to each other, so a thousand small ones are checked and averaged as one array.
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
        """Return a NumPy view of each tensor in the packed buffer `data`, by tensor index."""
        return {
            position: place.view(data).reshape(self.layout.tensors[position].shape)
            for position, place in self.places.items()
        }

    def pack(self, weights: Sequence[ArrayLike]) -> Payload:
        """Copy a model's tensors, `weights`, into one new byte buffer with a checksum.

        Only the tensors whose roles (such as trainable or frozen) the `Packing` was built for are
        copied.
        """
        data = allocate(self.size)
        for position, view in self.views(data).items():
            view[...] = np.asarray(weights[position])
        return Payload.of(data)

    def label_at(self, offset: int) -> str:
        """Return the name of the tensor at byte `offset` of the packed weights, for an error."""
        holders = (at for at, place in self.places.items() if offset < place.offset + place.nbytes)
        return self.layout.label(next(holders))


class ModelPacking:
    """Three maps of where a model's tensors lie when they are packed into a byte buffer.

    `whole` covers all tensors, `frozen` those that training never changes, and `changing` the rest.
    None of them covers the frozen tensors that each site has for itself.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.whole = Packing(layout.stored)
        self.changing = Packing(layout.stored, set(Role) - {Role.FROZEN})
        self.frozen = Packing(layout.stored, {Role.FROZEN})


@dataclass(frozen=True, eq=False)
class PackedModel:
    """A model's weights packed into two byte buffers: the frozen tensors, and all the others.

    Training never changes the frozen tensors, so their buffer is sent and stored only once.
    """

    packings: ModelPacking
    changing: Payload
    frozen: Payload

    @classmethod
    def of(cls, packings: ModelPacking, weights: Sequence[ArrayLike]) -> "PackedModel":
        return cls(packings, packings.changing.pack(weights), packings.frozen.pack(weights))

    def copy(self) -> "PackedModel":
        return PackedModel(self.packings, self.changing.copy(), self.frozen.copy())

    def weights(self) -> list[Array]:
        """Return the model's weights as a list of arrays, which share the packed bytes' memory."""
        views = self.packings.changing.views(self.changing.data)
        views |= self.packings.frozen.views(self.frozen.data)
        return [views[position] for position in range(len(views))]


def allocate(size: int) -> Bytes:
    """Return an uninitialised buffer of `size` bytes, reusing a large one that is no longer in use.

    Memory that is fresh from the kernel must be faulted in and zeroed, which costs more than
    sending it over a fast link. A buffer is reused only once no view of it is left.
    """
    if not _SMALLEST_REUSED_BYTES <= size <= _MOST_IDLE_BYTES:
        return np.empty(size, np.uint8)
    memory = _take_idle(size)
    if memory is None:
        # With room to spare, so that it can later hold the slightly longer masked form of a model.
        memory = np.empty(size + size // 50, np.uint8)
    # Made from a memoryview, this array is the base of every view, and so outlives them all.
    data = np.frombuffer(memory.data, np.uint8, size)
    weakref.finalize(data, _give_back, memory).atexit = False
    return data


def _take_idle(size: int) -> Bytes | None:
    for _ in range(len(_idle)):
        try:
            memory = _idle.pop()
        except IndexError:
            break
        if size <= len(memory) <= size + size // 20:
            return memory
        _idle.appendleft(memory)
    return None


def _give_back(memory: Bytes) -> None:
    """Put an unused byte buffer into the pool from which `allocate` reuses memory.

    If the pool then exceeds its size limit, its oldest buffers are freed.
    """
    _idle.append(memory)
    excess = sum(map(len, _idle.copy())) - _MOST_IDLE_BYTES
    with suppress(IndexError):
        while excess > 0:
            excess -= len(_idle.popleft())


def keep_heap_warm() -> None:
    """Make glibc's allocator keep freed memory for reuse, rather than return it to the kernel.

    glibc raises its threshold for returning memory to the size of the largest block freed so far,
    up to 32 MiB (see M_MMAP_THRESHOLD in mallopt(3)). Other allocators are unaffected.
    """
    np.empty(31 * 2**20, np.uint8)


def trim_heap() -> None:
    """Make glibc return the memory that it has kept for reuse to the kernel, this once."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def use_one_heap() -> None:
    """Make glibc serve all threads from one heap, to save memory. It affects the whole process.

    gRPC frees on one thread what it allocated on another. With a heap for each thread, every heap
    would grow to the size of the busiest moment.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
