"""Mask updates and sums as fixed-point integers that wrap around, so masks cancel in a total."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from sedna_like.analyses.packed_sums import PackedSums
from sedna_like.federated.masking.keys import derive, labelled
from sedna_like.federated.queries import Sums, add_sums, unpack_sums
from sedna_like.settings.policy import LARGEST_GROUP
from sedna_like.weights.codec import Codec, Reader
from sedna_like.weights.layout import Array, Layout, Role, TensorSpec
from sedna_like.weights.packing import Bytes, Packing, Segment, allocate, counterpart

STATISTIC_RANGE = 2.0**38
"""The most that a non-trainable weight, such as a moving mean, may change in one round of secure
aggregation. The change is sent as a 64-bit fixed-point number with 24 fractional bits."""

# The values that are processed at a time. A block and its masks fit in the CPU's cache.
_BLOCK = 2**15


class Ring(Codec):
    """The secure aggregation codec: it encodes weight changes as integers, masks and sums them.

    A site sends round(share * change * scale) modulo 2^32 or 2^64, where `share` is its fraction of
    the group's samples. The scale maps the largest permitted change to a quarter of the modulus, so
    the signed sum cannot overflow. A checksum, the total of all the values, reveals a corrupted
    sum.
    """

    def __init__(self, packing: Packing, trainable_range: float) -> None:
        super().__init__(packing)
        segments = packing.segments
        specs = [
            TensorSpec((each.count,), "int32" if _is_trainable(each) else "int64", Role.INTEGER)
            for each in segments
        ]
        self.encoded = Packing(Layout((*specs, TensorSpec((1,), "int64", Role.INTEGER))))
        self._places = {segment: self.encoded.places[i] for i, segment in enumerate(segments)}
        self._total = self.encoded.places[len(segments)]
        self._range = trainable_range

    def clip_factor(self, weights: Bytes, base: Bytes, clip_norm: float) -> float:
        """Return the factor that scales a weight update down to a norm of at most `clip_norm`.

        The norm is the Euclidean norm of `weights - base` over the trainable tensors. The factor is
        1 if `clip_norm` is 0, which turns clipping off.
        """
        if not clip_norm:
            return 1.0
        changes = self._changes(weights, base)
        squares = sum(np.square(change).sum() for at, change in changes if _is_trainable(at))
        return clip_norm / max(math.sqrt(squares), clip_norm)

    def fits(self, weights: Bytes, base: Bytes, clip_factor: float) -> bool:
        """Return whether an update can be encoded as fixed-point integers for secure aggregation.

        Each value of `weights - base`, after clipping, must be finite and within the allowed range.
        """
        return all(
            np.abs(change, out=change).max() * clip_factor <= self._range
            if _is_trainable(block)
            else np.abs(change).max() <= STATISTIC_RANGE
            for block, change in self._changes(weights, base)
        )

    def integers(self, weights: Bytes, base: Bytes, clip_factor: float, share: float) -> Bytes:
        """Encode `weights - base` as fixed-point integers, ready to mask for secure aggregation.

        The difference is first clipped, and multiplied by `share`, which is the site's fraction of
        all the training samples in its group.
        """
        data = allocate(self.size)
        for block, change in self._changes(weights, base):
            change *= share * self._scale(block) * (clip_factor if _is_trainable(block) else 1)
            counterpart(block, self._places).view(data)[:] = np.rint(change, out=change)
        self._total.view(data)[:] = self._total_of(data)
        return data

    def mask(self, data: Bytes, added: Iterable[bytes], subtracted: Iterable[bytes]) -> None:
        """Mask an encoded update in place, adding or subtracting each key's AES-256-CTR stream."""
        # A counter from zero is safe, because a key masks only one upload.
        streams = [
            (apply, Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor())
            for apply, keys in ((np.add, added), (np.subtract, subtracted))
            for key in keys
        ]
        zeros, scratch = memoryview(bytes(8 * _BLOCK)), allocate(8 * _BLOCK + 16)
        for block in self._blocks():
            values, mask = block.view(data), replace(block, offset=0).view(scratch)
            for apply, stream in streams:
                stream.update_into(zeros[: block.nbytes], scratch.data)
                apply(values, mask, out=values)

    def unmasked_sum(self, uploads: Sequence[Reader], self_keys: Iterable[bytes]) -> Bytes | None:
        """Sum a group's masked uploads and remove the masks. Return None if the checksum fails."""
        data = allocate(self.size)
        for block in self._blocks():
            values = block.view(data)
            values[:] = 0
            for read in uploads:
                values += read(block)
        self.mask(data, (), self_keys)
        return data if self._total.view(data) == self._total_of(data) else None

    def mean(self, total: Bytes, base: Bytes, block: Segment) -> Array:
        """Decode one block of a group's unmasked integer sum into the group's mean weights.

        A sum cannot give the maximum that integer tensors take in other jobs. Their mean is rounded
        up instead, which is the same for flags, and for counters on which the sites agree.
        """
        values: Array = counterpart(block, self._places).view(total) / self._scale(block)
        if block.role == Role.INTEGER:
            before = block.view(base)
            change = np.ceil(values - LARGEST_GROUP / self._scale(block)).astype(np.int64)
            return (before.astype(np.int64) + change).astype(before.dtype)
        values += block.view(base)
        return values

    def _scale(self, block: Segment) -> float:
        return 2.0**30 / self._range if _is_trainable(block) else 2.0**62 / STATISTIC_RANGE

    def _changes(self, weights: Bytes, base: Bytes) -> Iterator[tuple[Segment, Array]]:
        for segment in self._places:
            for block in segment.blocks(_BLOCK):
                change = block.view(weights).astype(np.float64)
                change -= block.view(base)
                yield block, change

    def _blocks(self) -> Iterator[Segment]:
        return (block for segment in self.encoded.segments for block in segment.blocks(_BLOCK))

    def _total_of(self, data: Bytes) -> Array:
        sums = [place.view(data).sum(dtype=np.int64) for place in self._places.values()]
        total: Array = np.array(sums, np.int64).sum(keepdims=True)
        return total


def mask_sums(sums: Sums, width: int, added: Iterable[bytes], subtracted: Iterable[bytes]) -> Sums:
    """Mask integers of `width` bytes, by adding or subtracting each key's SHAKE256 stream."""

    def mask(key: bytes) -> Sums:
        stream = hashlib.shake_256(labelled("sums", key)).digest(len(sums) * width)
        return unpack_sums(stream, width)

    negated = ([-number for number in mask(key)] for key in subtracted)
    return add_sums([sums, *map(mask, added), *negated], width)


def mask_packed(
    packing: PackedSums,
    sums: bytes,
    question: bytes,
    added: Iterable[bytes],
    subtracted: Iterable[bytes],
) -> bytes:
    """Mask an analysis's packed sums, by adding or subtracting an AES-256-CTR stream for each key.

    Each `question` gets streams of its own, so it must not be answered twice with the same keys.
    """

    def mask(key: bytes) -> bytes:
        cipher = Cipher(algorithms.AES256(derive(key, "answer", question)), modes.CTR(bytes(16)))
        return cipher.encryptor().update(bytes(packing.size))

    return packing.add(chain([sums], map(mask, added)), map(mask, subtracted))


def _is_trainable(block: Segment) -> bool:
    return block.role == Role.TRAINABLE
