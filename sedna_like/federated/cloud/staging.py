"""Where uploads wait for their round to close: in memory up to a budget, then on disk."""

import asyncio
import errno
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import xxhash

from sedna_like.weights.layout import Array, is_float
from sedna_like.weights.packing import Bytes, Packing, Segment, allocate

MEMORY_BUDGET_BYTES = 256 * 2**20
MAX_STAGED_BYTES = 2**40
_CHECK_ELEMENTS = 2**18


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


class Upload:
    """One worker's update, from its first byte until its round is reduced."""

    def __init__(self, packing: Packing, digest: str, place: Bytes | tuple[_Spill, int]) -> None:
        self.packing = packing
        self.digest = digest
        self.place = place
        self.received = 0
        self.samples = 0

    @property
    def is_whole(self) -> bool:
        return self.received == self.packing.size

    async def append(self, data: bytes | memoryview) -> None:
        offset = self.received
        if isinstance(self.place, tuple):
            spill, start = self.place
            await spill.write(start + offset, data)
        else:
            self.place[offset : offset + len(data)] = np.frombuffer(data, np.uint8)
        self.received = offset + len(data)

    def read(self, block: Segment) -> Array:
        if isinstance(self.place, tuple):
            spill, start = self.place
            return spill.read(start + block.offset, block.nbytes).view(block.dtype)
        return block.view(self.place)

    def fault(self) -> tuple[str, str] | None:
        """Check a whole upload. Return the kind of its fault and the reason, if it has one."""
        digest, first_bad = xxhash.xxh3_128(), None
        for segment in self.packing.segments:
            floats = is_float(segment.dtype.name)
            for block in segment.blocks(_CHECK_ELEMENTS):
                values = self.read(block)
                digest.update(values.view(np.uint8).data)
                if floats and first_bad is None and not (finite := np.isfinite(values)).all():
                    first_bad = block.offset + int(finite.argmin()) * block.dtype.itemsize
        if digest.hexdigest() != self.digest:
            return "checksum", "its bytes do not match their digest"
        if first_bad is not None:
            position = self.packing.position_at(first_bad)
            return "not_finite", f"tensor {position} holds NaN or infinity"
        return None


class Staging:
    """The uploads of one round, at most one for each worker."""

    def __init__(self, budget: int = MEMORY_BUDGET_BYTES) -> None:
        self.uploads: dict[str, Upload] = {}
        self._budget = budget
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

    def _reserve(self, size: int) -> Bytes | tuple[_Spill, int]:
        if self._memory_used + size <= self._budget:
            self._memory_used += size
            return allocate(size)
        if self._spill_used + size > MAX_STAGED_BYTES:
            raise OSError(errno.EDQUOT, f"a round may stage {MAX_STAGED_BYTES:,} bytes at most")
        self._spill = self._spill or _Spill()
        self._spill_used += size
        return self._spill, self._spill_used - size
