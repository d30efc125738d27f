"""Where uploads wait for their round to close: in memory up to a budget, then on disk."""

import asyncio
import errno
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from sedna_like.weights.layout import Array
from sedna_like.weights.packing import Bytes, Packing, Segment, allocate

MEMORY_BUDGET_BYTES = 256 * 2**20
MAX_STAGED_BYTES = 2**40


class _Spill:
    """One file for all that exceeds the budget. It has no name, so not even a kill leaves it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        # One thread, so that a write left over from a closed round cannot overtake a later one.
        self._writer = ThreadPoolExecutor(1)

    async def write(self, offset: int, data: bytes | memoryview) -> None:
        await asyncio.wrap_future(self._writer.submit(self._write, offset, data))

    def _write(self, offset: int, data: bytes | memoryview) -> None:
        with self._lock:
            self._file.seek(offset)
            self._file.write(data)
            self._file.flush()  # a full disk must fail this upload, and not a later read

    def read(self, offset: int, size: int) -> Bytes:
        data = allocate(size)
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(data.data)
        return data

    def close(self) -> None:
        self._writer.shutdown(cancel_futures=True)
        with suppress(OSError):  # what a full disk has left unwritten is no longer wanted
            self._file.close()


@dataclass(frozen=True)
class _OnDisk:
    spill: _Spill
    start: int

    async def write(self, offset: int, data: bytes | memoryview) -> None:
        await self.spill.write(self.start + offset, data)

    def read(self, block: Segment) -> Array:
        return self.spill.read(self.start + block.offset, block.nbytes).view(block.dtype)


@dataclass(frozen=True)
class _InMemory:
    buffer: Bytes

    async def write(self, offset: int, data: bytes | memoryview) -> None:
        self.buffer[offset : offset + len(data)] = np.frombuffer(data, np.uint8)

    def read(self, block: Segment) -> Array:
        return block.view(self.buffer)


@dataclass
class Upload:
    """One worker's update, from its first byte until its round is reduced."""

    packing: Packing
    digest: str
    place: _InMemory | _OnDisk
    received: int = 0

    @property
    def is_whole(self) -> bool:
        return self.received == self.packing.size

    async def append(self, data: bytes | memoryview) -> None:
        offset = self.received
        await self.place.write(offset, data)
        self.received = offset + len(data)

    def read(self, block: Segment) -> Array:
        return self.place.read(block)


class Staging:
    """The uploads of one round, at most one for each worker."""

    def __init__(self) -> None:
        self.uploads: dict[str, Upload] = {}
        self._memory_used = 0
        self._spill: _Spill | None = None
        self._spill_used = 0

    def open(self, name: str, packing: Packing, digest: str) -> Upload:
        """Return the worker's upload so far if it has this digest, and otherwise a new one."""
        known = self.uploads.get(name)
        if known is None or known.packing is not packing:
            self.uploads[name] = Upload(packing, digest, self._reserve(packing.size))
        elif known.digest != digest:
            self.uploads[name] = Upload(packing, digest, known.place)
        return self.uploads[name]

    def clear(self) -> None:
        self.uploads = {}
        self._memory_used = self._spill_used = 0

    def close(self) -> None:
        self.clear()
        if self._spill:
            self._spill.close()

    def _reserve(self, size: int) -> _InMemory | _OnDisk:
        if self._memory_used + size <= MEMORY_BUDGET_BYTES:
            self._memory_used += size
            return _InMemory(allocate(size))
        if self._spill_used + size > MAX_STAGED_BYTES:
            raise OSError(errno.EDQUOT, f"a round may stage {MAX_STAGED_BYTES:,} bytes at most")
        self._spill = self._spill or _Spill()
        self._spill_used += size
        return _OnDisk(self._spill, self._spill_used - size)
