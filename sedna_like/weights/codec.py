"""Update codecs: how a worker encodes its weights, and the aggregator checks and reads them."""

import pkgutil
from collections.abc import Callable
from functools import partial

import numpy as np

from sedna_like.errors import InputError, printable
from sedna_like.settings.features import CODECS
from sedna_like.weights.layout import Array, is_float
from sedna_like.weights.packing import Bytes, Packing, Payload, Segment

Reader = Callable[[Segment], Array]
"""Gives any block of an upload, which may be on disk."""
Decoder = Callable[[Bytes, Segment], Array]
"""Gives any block of the weights that one upload stands for, given their base."""

_CHECKED_ELEMENTS = 2**18


class Codec:
    """The plain codec, which sends the weights as they are, and the base of the others.

    To add one, derive from this, and name it in `settings.features.CODECS`.
    """

    def __init__(self, packing: Packing, step: float = 1.0) -> None:
        self.packing = packing
        """That of the weights."""
        self.step = step
        """The job's `compression_step`."""
        self.encoded = packing
        """That of an upload."""

    @property
    def size(self) -> int:
        """The most bytes that an upload has."""
        return self.encoded.size

    def allows_size(self, size: int) -> bool:
        return size == self.size

    def encode(self, weights: Payload, base: Bytes, seed: int) -> Payload:
        """Encode `weights`, which were trained from `base`. The same seed gives the same bytes."""
        return weights

    def check(self, read: Reader, size: int) -> str | None:
        """Say why a whole upload cannot be decoded to finite weights, or None if it can."""
        for segment in self.encoded.segments:
            for block in segment.blocks(_CHECKED_ELEMENTS) if is_float(segment.dtype.name) else ():
                if not (finite := np.isfinite(read(block))).all():
                    offset = block.offset + int(finite.argmin()) * block.dtype.itemsize
                    is_plain = self.encoded is self.packing
                    holder = self.packing.label_at(offset) if is_plain else "it"
                    return f"{holder} holds NaN or infinity"
        return None

    def decode(self, read: Reader, base: Bytes, block: Segment) -> Array:
        """Return a block of the weights, from an upload that has passed `check`."""
        return read(block)

    def decoder(self, read: Reader) -> Decoder:
        """Return `decode` for one upload. It may keep what one block shares with the next."""
        return partial(self.decode, read)


def codec_for(compression: str | None, packing: Packing, step: float = 1.0) -> Codec:
    if not compression:
        return Codec(packing)
    if compression not in CODECS:
        raise InputError(
            f"The job's compression is {printable(compression, 40)}, which this release lacks. "
            "Upgrade sedna_like."
        )
    kind: type[Codec] = pkgutil.resolve_name(CODECS[compression])
    return kind(packing, step)
