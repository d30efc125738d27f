"""The codec of `compression="strong"`, which quantises the weights' change and entropy-codes it.

Each trainable tensor's change is divided by a step, which is a multiple of the change's root mean
square. It is then rounded up or down at random to integer codes, so that the expected error is zero
(Mitchell et al., "Optimizing the Communication-Accuracy Trade-off in Federated Learning with
Rate-Distortion Theory", 2022).

The encoded bytes are a header followed by pages. The header holds the uncompressed statistics (such
as BatchNorm's) and integer tensors, each tensor's step, and each page's size. A page holds up to
`PAGE` codes and can be decoded by itself, so memory use does not grow with the model.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import xxhash
import zstandard

from sedna_like.errors import DamagedError
from sedna_like.weights.codec import SHORT_FLOATS, Codec, Reader, round_to
from sedna_like.weights.layout import LARGEST_VALUE, Array, Layout, Role, TensorSpec
from sedna_like.weights.packing import Bytes, Packing, Payload, Segment, counterpart

PAGE = 2**15
_LARGEST_CODE = 2**14
_FRAME_OVERHEAD_BYTES = 512
_BYTE = np.dtype(np.uint8)

# Codes hardly repeat, so Huffman coding does the work, and a short match costs more than it saves.
_ZSTD = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)
# Huffman coding spends a bit or more on each byte, and a code is often worth less. So a byte holds
# four codes, as 0 to 2 for -1 to 1, and 3 for one that is spelt out in two bytes.
_ESCAPE = 3
_FOUR_CODES = ((np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3) - 1).astype(np.int16)


@dataclass
class _Page:
    """A contiguous range of trainable weights that is compressed as one unit, a zstd frame.

    It holds at most `PAGE` weights.
    """

    place: Segment
    tensors: list[tuple[int, slice]] = field(default_factory=list)
    """The tensors that have weights in one page, which is a range of weights that is compressed as
    a unit. Each is a pair: the tensor's index in the array of quantisation step sizes, and the
    slice of the page that the tensor occupies."""

    @property
    def working_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float64 if self.place.dtype == np.float64 else np.float32)

    @property
    def most_bytes(self) -> int:
        return 3 * self.place.count + _FRAME_OVERHEAD_BYTES

    def change(self, weights: Bytes, base: Bytes) -> Array:
        new, old = self.place.view(weights), self.place.view(base)
        change: Array = np.subtract(new, old, dtype=self.working_dtype)
        return change


class StrongCodec(Codec):
    """The codec that compresses both uploads and downloads to about two bits a trainable weight.

    A larger `step` rounds more coarsely, and takes fewer bits.
    """

    encodes_downloads = True

    def __init__(self, packing: Packing, step: float = 1.0) -> None:
        super().__init__(packing, step)
        tensors = [p for p in packing.places.values() if p.role == Role.TRAINABLE and p.count]
        self._counts = np.array([tensor.count for tensor in tensors])
        self._pages = list(_pages_of(packing, tensors))
        self._page_offsets = [page.place.offset for page in self._pages]
        exact = [segment for segment in packing.segments if segment.role != Role.TRAINABLE]
        head = (
            TensorSpec((len(tensors),), "float32", Role.STATISTIC),
            TensorSpec((len(self._pages),), "uint32", Role.INTEGER),
            *(TensorSpec((each.count,), each.dtype.name, each.role) for each in exact),
        )
        self.encoded = Packing(Layout(head))
        self._steps, self._sizes, *copies = (self.encoded.places[i] for i in range(len(head)))
        self._exact = dict(zip(exact, copies, strict=True))

    @property
    def size(self) -> int:
        return self.encoded.size + sum(page.most_bytes for page in self._pages)

    def allows_size(self, size: int) -> bool:
        return self.encoded.size <= size <= self.size

    def encode(self, weights: Payload, base: Bytes, seed: int) -> Payload:
        head, frames = np.empty(self.encoded.size, np.uint8), []
        for plain, copy in self._exact.items():
            copy.view(head)[:] = plain.view(weights.data)
        randomness = np.random.PCG64(seed)
        compressor = zstandard.ZstdCompressor(compression_params=_ZSTD)
        # NaN and infinity end up in a step, where `check` finds them.
        with np.errstate(all="ignore"):
            steps = self._steps.view(head)
            steps[:] = self._choose_steps(weights.data, base)
            for page in self._pages:
                change = page.change(weights.data, base)
                for index, span in page.tensors:
                    change[span] /= steps[index]
                frames.append(_compress(_round_at_random(change, randomness), compressor))
        self._sizes.view(head)[:] = [len(frame) for frame in frames]
        return Payload.of(np.frombuffer(bytearray().join([head.data, *frames]), np.uint8))

    def rounded(self, block: Segment, values: Array, seed: int) -> Array:
        # A step is about as large as the gap between 16-bit floats, so rounding to nearest would
        # make all of a tensor's changes too large or too small.
        if block.role != Role.TRAINABLE or block.dtype.name not in SHORT_FLOATS:
            return values
        return round_to(block.dtype, values, np.random.default_rng([seed, block.offset, 1]))

    def check(self, read: Reader, size: int) -> str | None:
        if problem := super().check(read, size):
            return problem
        if self.encoded.size + read(self._sizes).sum(dtype=np.int64) != size:
            return "its pages do not add up to its size"
        decoder = _StrongDecoder(self, read)
        try:
            for number in range(len(self._pages)):
                decoder.codes(number)
        except DamagedError as error:
            return str(error)
        return None

    def decode(self, read: Reader, base: Bytes) -> Reader:
        return partial(_StrongDecoder(self, read), base)

    def encode_download(
        self, model: Payload, base: Bytes, seed: int
    ) -> tuple[Payload, Payload | None]:
        change = self.encode(model, base, seed)
        # Only the head is checked here, since decoding checks each page.
        if super().check(lambda block: block.view(change.data), len(change.data)):
            return model, None  # The job has diverged so far that a step overflows.
        return self.decode_download(change.data, base, out=model.data), change

    def decode_download(self, change: Bytes, base: Bytes, out: Bytes) -> Payload:
        if not self.allows_size(len(change)):
            raise DamagedError("its size does not fit the model")
        read = self.decode(lambda block: block.view(change), base)
        seed = xxhash.xxh3_64_intdigest(change.data)  # All who decode the change must round alike.
        for block in (*(page.place for page in self._pages), *self._exact):
            block.view(out)[:] = self.rounded(block, read(block), seed)
        return Payload.of(out)

    def _choose_steps(self, weights: Bytes, base: Bytes) -> Array:
        squares, peaks = np.zeros((2, len(self._counts)))
        for page in self._pages:
            # Not through BLAS, whose order of addition depends on the CPU.
            squared = np.square(page.change(weights, base), dtype=np.float64)
            for index, span in page.tensors:
                squares[index] += squared[span].sum()
                peaks[index] = max(peaks[index], squared[span].max())
        smallest = np.maximum(np.sqrt(peaks) / _LARGEST_CODE, np.finfo(np.float32).tiny)
        steps: Array = np.maximum(self.step * np.sqrt(squares / self._counts), smallest)
        return steps


class _StrongDecoder:
    """A decoder that returns any slice of the weights sent with `compression="strong"`.

    Those weights are compressed in independent pieces, called pages. It caches the page that it
    decompressed last.
    """

    def __init__(self, codec: StrongCodec, read: Reader) -> None:
        self._codec = codec
        self._read = read
        self._steps = read(codec._steps)
        self._sizes = read(codec._sizes).astype(np.int64)
        self._starts = codec.encoded.size + np.cumsum(self._sizes) - self._sizes
        self._last: tuple[int, Array] | None = None

    def __call__(self, base: Bytes, block: Segment) -> Array:
        if block.role == Role.TRAINABLE:
            parts = list(self._weights(base, block))
            return parts[0] if len(parts) == 1 else np.concatenate([block.view(base)[:0], *parts])
        return self._read(counterpart(block, self._codec._exact))

    def codes(self, number: int) -> Array:
        if self._last is None or self._last[0] != number:
            page, size = self._codec._pages[number], int(self._sizes[number])
            try:
                if size > page.most_bytes:
                    raise ValueError("it is too long")
                frame = self._read(Segment(int(self._starts[number]), size, _BYTE, Role.INTEGER))
                self._last = number, _decompress(frame, page.place.count)
            except (ValueError, zstandard.ZstdError) as error:
                raise DamagedError(f"its page {number} cannot be decoded: {error}") from error
        return self._last[1]

    def _weights(self, base: Bytes, block: Segment) -> Iterator[Array]:
        """Decompress the slice `block` of a model's weights, and yield it piece by piece.

        Each weight is its value in the previous model, `base`, plus its quantised integer change
        times the quantisation step. That arithmetic rounds alike on any CPU.
        """
        offset, end, width = block.offset, block.offset + block.nbytes, block.dtype.itemsize
        largest = LARGEST_VALUE[block.dtype.name]
        while offset < end:
            number = bisect_right(self._codec._page_offsets, offset) - 1
            page = self._codec._pages[number]
            start = (offset - page.place.offset) // width
            stop = min(page.place.count, start + (end - offset) // width)
            values = self.codes(number)[start:stop].astype(page.working_dtype)
            with np.errstate(over="ignore"):
                for index, span in page.tensors:
                    shared = slice(max(span.start - start, 0), max(span.stop - start, 0))
                    values[shared] *= self._steps[index]
                values += page.place.view(base)[start:stop]
            # An absurd step must not make a weight infinite.
            yield values.clip(-largest, largest, out=values)
            offset += len(values) * width


def _pages_of(packing: Packing, tensors: list[Segment]) -> Iterator[_Page]:
    starts = [tensor.offset for tensor in tensors]
    for segment in packing.segments:
        for place in segment.blocks(PAGE) if segment.role == Role.TRAINABLE else ():
            page, done = _Page(place), 0
            index = bisect_right(starts, place.offset) - 1
            while done < place.count:
                end = tensors[index].offset + tensors[index].nbytes - place.offset
                stop = min(place.count, end // place.dtype.itemsize)
                page.tensors.append((index, slice(done, stop)))
                index, done = index + 1, stop
            yield page


def _round_at_random(values: Array, randomness: np.random.PCG64) -> Array:
    # The raw stream is the same in every release of NumPy, and 16 bits of it are the cheapest.
    bits = randomness.random_raw(-(-len(values) // 4)).view(np.uint16)[: len(values)]
    values += bits * np.float32(2**-16)
    codes: Array = np.floor(values, out=values).astype(np.int16)
    return codes


def _compress(codes: Array, compressor: zstandard.ZstdCompressor) -> bytes:
    short = np.ones(-(-len(codes) // 4) * 4, np.uint8)
    short[: len(codes)] = np.minimum((codes + 1).view(np.uint16), _ESCAPE)
    # The product gathers the two low bits of each of four bytes in the top one.
    packed = (short.view(np.uint32) * np.uint32(0x01041040) >> 24).astype(np.uint8)
    long = codes[np.flatnonzero(short == _ESCAPE)]
    # With the sign in the lowest bit, the high bytes are nearly all zero.
    halves = ((long << 1) ^ (long >> 15)).view(np.uint8)
    frame = compressor.compressobj(len(packed) + len(halves))
    # A block for each part, so that each has a Huffman table of its own.
    blocks = [
        frame.compress(part.tobytes()) + frame.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
        for part in (halves[::2], halves[1::2])
    ]
    return b"".join([*blocks, frame.compress(packed.tobytes()), frame.flush()])


def _decompress(frame: Bytes, count: int) -> Array:
    packed = -(-count // 4)
    # zstd allocates what a frame declares, and refuses one that then holds anything else.
    if not packed <= zstandard.frame_content_size(frame.data) <= packed + 2 * count:
        raise ValueError("it declares a size that its weights cannot have")
    content = zstandard.ZstdDecompressor().decompress(frame.data, allow_extra_data=False)
    data = np.frombuffer(content, np.uint8)
    codes = _FOUR_CODES.view(np.uint64).take(data[-packed:]).view(np.int16)[:count]
    escapes = np.flatnonzero(codes == _ESCAPE - 1)
    if len(data) != packed + 2 * len(escapes):
        raise ValueError("its codes do not match its size")
    low, high = data[:-packed].reshape(2, -1).astype(np.uint16)
    codes[escapes] = (high << 7 | low >> 1) ^ -(low & 1)
    return codes
