"""Buffer workers' uploads until their round closes: in memory up to a limit, then on disk."""

import asyncio
import errno
import io
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import xxhash

from sedna_like.weights.codec import Codec, Reader
from sedna_like.weights.layout import Array
from sedna_like.weights.packing import Bytes, Segment, allocate

MEMORY_BUDGET_BYTES = 256 * 2**20
MAX_STAGED_BYTES = 2**40


class _Spill:
    """The temporary file for uploads that do not fit in memory. It vanishes even after a kill."""

    def __init__(self) -> None:
        self._file: io.FileIO | None = None
        self._lock = threading.Lock()
        # One thread, so that a write left over from a closed round cannot overtake a later one.
        self._writer = ThreadPoolExecutor(1)

    async def write(self, offset: int, data: bytes | memoryview) -> None:
        await asyncio.wrap_future(self._writer.submit(self._write, offset, data))

    def _write(self, offset: int, data: bytes | memoryview) -> None:
        with self._lock:
            # Unbuffered: a full disk must fail this write, and not a later read.
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            self._file.seek(offset)
            rest = memoryview(data)
            while rest:
                rest = rest[self._file.write(rest) :]

    def read(self, offset: int, size: int) -> Bytes:
        data = allocate(size)
        with self._lock:
            assert self._file is not None
            self._file.seek(offset)
            self._file.readinto(data.data)
        return data

    def close(self) -> None:
        self._writer.shutdown(cancel_futures=True)
        if self._file:
            self._file.close()


@dataclass(frozen=True)
class _OnDisk:
    """The region of a temporary file that stores one worker's upload."""

    spill: _Spill
    start: int

    async def write(self, offset: int, data: bytes | memoryview) -> None:
        await self.spill.write(self.start + offset, data)

    def read(self, block: Segment) -> Array:
        return self.spill.read(self.start + block.offset, block.nbytes).view(block.dtype)


@dataclass(frozen=True)
class _InMemory:
    """The memory buffer that stores one worker's upload."""

    buffer: Bytes

    async def write(self, offset: int, data: bytes | memoryview) -> None:
        self.buffer[offset : offset + len(data)] = np.frombuffer(data, np.uint8)

    def read(self, block: Segment) -> Array:
        return block.view(self.buffer)


class Upload:
    """One worker's encoded update, buffered from its first byte until its round is aggregated."""

    def __init__(self, codec: Codec, size: int, digest: str, place: _InMemory | _OnDisk) -> None:
        self.codec = codec
        self.size = size
        self.digest = digest
        self.place = place
        self.restart()

    @property
    def is_whole(self) -> bool:
        return self.received == self.size

    def restart(self) -> None:
        self.received = 0
        self._hash = xxhash.xxh3_128()

    async def append(self, data: bytes | memoryview) -> None:
        offset = self.received
        await self.place.write(offset, data)
        # A connection that is being replaced may have brought the same bytes meanwhile.
        if self.received == offset:
            self._hash.update(data)
            self.received += len(data)

    def matches_digest(self) -> bool:
        return self._hash.hexdigest() == self.digest

    def read(self, block: Segment) -> Array:
        """Return one block of a worker's upload as an array, still encoded as it was sent."""
        return self.place.read(block)

    def tensors(self) -> list[Array]:
        """Return the tensors of an upload that is not compressed, in the model's order."""
        places, specs = self.codec.packing.places, self.codec.packing.layout.tensors
        return [self.read(places[index]).reshape(spec.shape) for index, spec in enumerate(specs)]

    def weights(self, base: Bytes) -> Reader:
        """Return a function that gives any block of a worker's uploaded weights, decoded.

        `base` is the global model that the worker trained from. A compressed upload holds only the
        difference from it.
        """
        return self.codec.decode(self.read, base)


class Staging:
    """Holds each worker's current upload, partial or complete, in memory or on disk."""

    def __init__(self) -> None:
        self._uploads: dict[str, Upload] = {}
        self._memory_used = 0
        self._spill: _Spill | None = None
        self._spill_used = 0
        self._vacant: list[_OnDisk] = []

    def open(self, name: str, codec: Codec, size: int, digest: str) -> Upload:
        """Return a worker's existing upload to resume if its digest matches, or else a new one."""
        known = self._uploads.get(name)
        if known is None or known.codec is not codec:
            # Reserve the largest possible size, so that a restarted upload can reuse the space.
            self._uploads[name] = Upload(codec, size, digest, self._reserve(codec.size))
        elif (known.digest, known.size) != (digest, size):
            self._uploads[name] = Upload(codec, size, digest, known.place)
        return self._uploads[name]

    def holds(self, name: str, upload: Upload) -> bool:
        return self._uploads.get(name) is upload

    def uploads(self) -> dict[str, Upload]:
        return dict(self._uploads)

    def keep_only(self, is_wanted: Callable[[str], bool]) -> None:
        """Discard the upload of each worker for whom `is_wanted` is false, to reuse its space."""
        for name in [name for name in self._uploads if not is_wanted(name)]:
            place = self._uploads.pop(name).place
            if isinstance(place, _OnDisk):
                self._vacant.append(place)
            else:
                self._memory_used -= len(place.buffer)
        # Uploads outlast a round only while the codec, and so each buffer's size, stays the same.
        if not self._uploads:
            self._memory_used, self._spill_used, self._vacant = 0, 0, []

    def close(self) -> None:
        self._uploads.clear()
        if self._spill:
            self._spill.close()

    def _reserve(self, size: int) -> _InMemory | _OnDisk:
        if self._memory_used + size <= MEMORY_BUDGET_BYTES:
            self._memory_used += size
            return _InMemory(allocate(size))
        if self._vacant:
            return self._vacant.pop()
        if self._spill_used + size > MAX_STAGED_BYTES:
            raise OSError(errno.EDQUOT, f"a round may stage {MAX_STAGED_BYTES:,} bytes at most")
        self._spill = self._spill or _Spill()
        self._spill_used += size
        return _OnDisk(self._spill, self._spill_used - size)
