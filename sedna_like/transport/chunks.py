"""Send and receive large payloads, such as weights, as checksummed chunks, and report progress.

Chunks keep each gRPC message small, and let a broken transfer resume where it stopped.
"""

import struct
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import xxhash
from google.protobuf.message import DecodeError, Message

from sedna_like.errors import UnavailableError
from sedna_like.transport import endpoints
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.packing import Bytes, Payload, allocate

CHUNK_BYTES = 2**20
FIRST_CHUNK_BYTES = 2**16
"""The size of a transfer's first chunks. It is small, so that even a flaky link makes progress."""
INLINE_BYTES = 2**20
"""The size up to which weights are sent inside the message that announces them, and not as separate
chunks. This saves a round trip."""

_SHARED_FRAMES = 64
_ACTIVITIES = {
    pb.Progress.DOWNLOADING: "downloading",
    pb.Progress.TRAINING: "training",
    pb.Progress.EVALUATING: "evaluating",
    pb.Progress.UPLOADING: "uploading",
}

Envelope = TypeVar("Envelope", bound=Message)

# A serialised envelope that holds a Chunk, up to its data: each field's tag, and then its length or
# value. Protobuf allows a varint to be padded, so this head can have one size. Writing and reading
# it here saves four of the five copies that going through protobuf's objects would make.
_HEAD = struct.Struct("<B4s BQ BQ B4s")


class BrokenTransferError(UnavailableError):
    """A received message is damaged or out of order, so the transfer must reconnect and resume."""


class Chunk(NamedTuple):
    """One piece of a large transfer, such as a model's weights, with its offset and checksum."""

    offset: int
    checksum: int
    data: bytes | memoryview


def serialize(message: Message | bytes) -> bytes:
    """Serialise a protobuf message for a gRPC stream.

    A chunk of model weights is given as bytes that are already serialised, and is returned as it
    is.
    """
    return message if isinstance(message, bytes) else message.SerializeToString()


def parse(envelope: type[Envelope], raw: bytes) -> Envelope | Chunk:
    """Parse bytes from a gRPC stream as a protobuf message of the type `envelope`.

    A message that carries a piece of a large transfer, such as model weights, is returned as a
    `Chunk` instead, without copying its data.
    """
    if len(raw) > _HEAD.size:
        _, _, _, offset, _, checksum, _, _ = _HEAD.unpack_from(raw)
        if raw.startswith(_head(offset, checksum, len(raw) - _HEAD.size)):
            return Chunk(offset, checksum, memoryview(raw)[_HEAD.size :])
    try:
        message = envelope.FromString(raw)
    except DecodeError as error:
        raise BrokenTransferError("A message is malformed.") from error
    if message.HasField("chunk"):
        chunk: pb.Chunk = message.chunk  # type: ignore[attr-defined]
        return Chunk(chunk.offset, chunk.checksum, chunk.data)
    return message


def describe(payload: Payload, reference: pb.Payload, inline_up_to: int) -> int:
    """Write the size and checksum of packed weights, `payload`, into the gRPC message `reference`.

    If the weights take at most `inline_up_to` bytes, they are copied into the message too, and need
    not be sent as separate chunks. Return how many bytes were copied: all of them, or 0.
    """
    reference.size, reference.digest = len(payload.data), payload.digest
    if len(payload.data) > inline_up_to:
        return 0
    reference.data = payload.data.tobytes()
    return len(payload.data)


def frames(data: Bytes, offset: int) -> Iterator[bytes]:
    """Split the bytes of `data` from `offset` on into chunks, and yield each as a gRPC message.

    The messages are already serialised.
    """
    return _frames(partial(_frame, data), len(data), offset)


class Broadcast:
    """A sender of the same model weights to many workers, in chunks.

    It caches the most recently serialised chunks, so that workers who download at the same time
    share them.
    """

    def __init__(self, payload: Payload) -> None:
        self.payload = payload
        self._recent: OrderedDict[tuple[int, int], bytes] = OrderedDict()

    def frames(self, offset: int) -> Iterator[bytes]:
        return _frames(self._shared_frame, len(self.payload.data), offset)

    def _shared_frame(self, start: int, end: int) -> bytes:
        if (start, end) not in self._recent:
            if len(self._recent) >= _SHARED_FRAMES:
                self._recent.popitem(last=False)
            self._recent[start, end] = _frame(self.payload.data, start, end)
        return self._recent[start, end]


class Download:
    """A buffer for weights that arrive in chunks. It survives a reconnection, so as to resume."""

    def __init__(self, digest: str, size: int) -> None:
        self.digest = digest
        self.size = size
        self.received = 0
        self._data = allocate(size)
        self._payload: Payload | None = None

    def append(self, data: bytes | memoryview) -> None:
        self._data[self.received : self.received + len(data)] = np.frombuffer(data, np.uint8)
        self.received += len(data)

    def payload(self) -> Payload:
        if self._payload is None:
            payload = Payload.of(self._data)
            if payload.digest != self.digest:
                self.received = 0
                raise BrokenTransferError("The model does not match its digest.")
            self._payload = payload
        return self._payload


def checked_data(chunk: Chunk | pb.Chunk, received: int, size: int) -> bytes | memoryview:
    """Return a chunk's bytes, or raise if it fails its checksum or is not the next one due.

    `received` is the number of bytes that have arrived of a payload of `size` bytes.
    """
    data = chunk.data
    if chunk.offset != received or not 0 < len(data) <= size - received:
        raise BrokenTransferError(
            f"A chunk of {len(data)} bytes at {chunk.offset} does not continue a transfer that is "
            f"at {received} of {size} bytes."
        )
    if xxhash.xxh3_64_intdigest(data) != chunk.checksum:
        raise BrokenTransferError(f"The chunk at byte {received} fails its checksum.")
    return data


def _frames(frame: Callable[[int, int], bytes], size: int, offset: int) -> Iterator[bytes]:
    start = offset
    while start < size:
        length = min(max(FIRST_CHUNK_BYTES, start - offset), CHUNK_BYTES - start % CHUNK_BYTES)
        yield frame(start, min(size, start + length))
        start += length


def _frame(data: Bytes, start: int, end: int) -> bytes:
    piece = data[start:end].data
    return b"".join((_head(start, xxhash.xxh3_64_intdigest(piece), len(piece)), piece))


def _head(offset: int, checksum: int, size: int) -> bytes:
    chunk_size = _HEAD.size - 5 + size
    return _HEAD.pack(0x0A, _varint(chunk_size), 0x09, offset, 0x11, checksum, 0x1A, _varint(size))


def _varint(n: int) -> bytes:
    return bytes((n & 0x7F | 0x80, n >> 7 & 0x7F | 0x80, n >> 14 & 0x7F | 0x80, n >> 21 & 0x7F))


def report_period() -> float:
    """Return the seconds between the progress reports that the receiver of a transfer sends.

    It is shorter than the keep-alive time, so the sender never needs to ping during a transfer.
    """
    return endpoints.KEEPALIVE_SECONDS / 2


class Meter:
    """A tracker of a transfer's received bytes and rate, which it keeps in a `Progress` message."""

    def __init__(self, activity: pb.Progress.Activity, size: int, done: int) -> None:
        self.progress = pb.Progress(activity=activity, size=size, done=done)
        self._began, self._done_before = time.monotonic(), done

    def add(self, count: int) -> None:
        progress = self.progress
        progress.done += count
        if seconds := time.monotonic() - self._began:
            progress.bytes_per_second = round((progress.done - self._done_before) / seconds)


def in_words(progress: pb.Progress) -> str:
    """Describe a `Progress` message, as in 'uploading: 1.20 of 4.00 MB at 0.39 Mbit/s'."""
    text = _ACTIVITIES.get(progress.activity, "")
    if progress.size:
        text += f": {progress.done / 1e6:.2f} of {progress.size / 1e6:.2f} MB"
    if progress.bytes_per_second:
        text += f" at {progress.bytes_per_second / 125_000:.2f} Mbit/s"
    return text
