"""Payloads in checksummed chunks, so that size is no limit and a transfer can resume."""

from collections.abc import Iterator

import xxhash
from google.protobuf.message import Message

from sedna_like.errors import UnavailableError
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.packing import Bytes, Payload

CHUNK_BYTES = 2**20
INLINE_BYTES = 2**20
"""Payloads up to this size ride inside the task or the offer, which saves a round trip."""

_CHUNK_FIELD = b"\x0a"  # field 1 of either envelope, length-delimited
_DATA_FIELD = b"\x1a"  # field 3 of a Chunk, likewise


class BrokenTransferError(UnavailableError):
    """A chunk is not the one that was due. The transfer resumes from the last good byte."""


def serialize(message: Message | bytes) -> bytes:
    """Serialise what is written to a stream. Chunks arrive here as bytes already."""
    return message if isinstance(message, bytes) else message.SerializeToString()


def describe(payload: Payload, reference: pb.Payload, *, inline: bool = True) -> int:
    """Fill in `reference`, with the bytes themselves if they are few. Return how many those are."""
    reference.size, reference.digest = len(payload.data), payload.digest
    if not inline or len(payload.data) > INLINE_BYTES:
        return 0
    reference.data = payload.data.tobytes()
    return len(payload.data)


def frames(data: Bytes, offset: int) -> Iterator[bytes]:
    """Yield `data` from `offset` on, as serialised messages that hold one Chunk each."""
    for start in range(offset, len(data), CHUNK_BYTES):
        piece = data[start : start + CHUNK_BYTES].data
        # Framed by hand, with one copy. Going through a protobuf message would make three.
        fields = pb.Chunk(offset=start, checksum=xxhash.xxh3_64_intdigest(piece))
        head = fields.SerializeToString() + _DATA_FIELD + _varint(len(piece))
        yield b"".join((_CHUNK_FIELD, _varint(len(head) + len(piece)), head, piece))


def checked_data(chunk: pb.Chunk, received: int, size: int) -> bytes:
    """Return a chunk's bytes, if they follow the `received` bytes of a payload of `size`."""
    data = chunk.data
    if chunk.offset != received or not 0 < len(data) <= size - received:
        raise BrokenTransferError(
            f"A chunk of {len(data)} bytes at {chunk.offset} does not continue a transfer that is "
            f"at {received} of {size} bytes."
        )
    if xxhash.xxh3_64_intdigest(data) != chunk.checksum:
        raise BrokenTransferError(f"The chunk at byte {received} fails its checksum.")
    return data


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])
