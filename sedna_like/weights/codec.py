"""Codecs: the forms in which weights travel between a worker and the aggregator.

`codec_for` chooses a job's codec. The one for `compression="strong"` is in `strong.py`.
"""

import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sedna_like.errors import DamagedError, SetupError, printable
from sedna_like.settings.peers import CODECS
from sedna_like.weights.layout import (
    DTYPES,
    LARGEST_VALUE,
    Array,
    Layout,
    Role,
    TensorSpec,
    is_float,
)
from sedna_like.weights.packing import Bytes, Packing, Payload, Segment, allocate, counterpart

Reader = Callable[[Segment], Array]
"""The type of a function that returns the values of any slice of packed weights. The weights may be
on disk, or still compressed."""

GROUP = 256
"""How many neighbouring weights share one scale factor when an update is quantised to float16 or
int8."""

_CHECKED_ELEMENTS = 2**18
_QUANTISED_ELEMENTS = 256 * GROUP
_LARGEST_CODE = {"int8": 127, "float16": 2**15}
SHORT_FLOATS = {"float16": (11, -24), "bfloat16": (8, -133)}
"""For each float of 16 bits: its significant bits, and the exponent of its smallest value."""


class Codec:
    """The plain codec, which sends weights as they are, and the base class of all other codecs.

    An upload is made by `encode` at the worker, and read by `check` and `decode` at the aggregator.
    A codec that also compresses downloads defines `encode_download` and `decode_download`. To add a
    codec, derive from this class and list it in `settings.peers.CODECS`.
    """

    encodes_downloads: ClassVar[bool] = False
    """Whether the codec also compresses the global model that workers download. Compression changes
    the model's weights slightly, so the aggregator must store the model that `encode_download`
    returns."""

    def __init__(self, packing: Packing, step: float = 1.0) -> None:
        self.packing = packing
        """The byte layout of the model's uncompressed weights: where each tensor lies in the one
        buffer into which they are packed."""
        self.step = step
        """The rounding step of `strong` compression, as a multiple of the root mean square of each
        tensor's change. It is the job's `compression_step` setting. A larger step is more lossy."""
        self.encoded = packing
        """The byte layout of the weights as a worker uploads them. With compression, it locates
        arrays such as the quantised values and their scale factors. Without, it equals
        `packing`."""

    @property
    def size(self) -> int:
        """The most bytes that a worker's weights can take once this codec has encoded them."""
        return self.encoded.size

    def allows_size(self, size: int) -> bool:
        return size == self.size

    def encode(self, weights: Payload, base: Bytes, seed: int) -> Payload:
        """Encode a worker's `weights` for upload. `base` is the model that they were trained from.

        `seed` seeds any random rounding, so that the same arguments always give the same bytes.
        """
        return weights

    def encode_blocks(
        self, blocks: Iterable[tuple[Segment, Array]], base: Bytes, seed: int
    ) -> Payload:
        """Encode model weights for upload, given as (location, values) pairs of one slice each.

        A relay (an intermediate aggregator) uses it, since it computes the float64 mean of its
        sites' weights slice by slice.
        """
        data = allocate(self.packing.size)
        for block, values in blocks:
            block.view(data)[:] = self.rounded(block, values, seed)
        return self.encode(Payload.of(data), base, seed)

    def rounded(self, block: Segment, values: Array, seed: int) -> Array:
        """Prepare computed weights for the cast to the model's dtype, which rounds to nearest."""
        return values

    def check(self, read: Reader, size: int) -> str | None:
        """Validate a worker's uploaded weights, and return what is wrong with them, or None.

        An upload is invalid if it cannot be decoded, or if it holds NaN or infinity. A PyTorch
        model's frozen tensors may hold those, as a causal mask does, since nothing averages them.
        """
        for segment in self.encoded.segments:
            if self.packing.layout.allows_infinity(segment.role):
                continue
            for block in segment.blocks(_CHECKED_ELEMENTS) if is_float(segment.dtype.name) else ():
                if not (finite := np.isfinite(read(block))).all():
                    offset = block.offset + int(finite.argmin()) * block.dtype.itemsize
                    is_plain = self.encoded is self.packing
                    holder = self.packing.label_at(offset) if is_plain else "it"
                    return f"{holder} holds NaN or infinity"
        return None

    def decode(self, read: Reader, base: Bytes) -> Reader:
        """Return a function that gives any slice of the weights in a worker's upload, decompressed.

        `read` reads the upload's encoded bytes, which `check` must have validated. `base` is the
        global model from which the worker trained.
        """
        return read

    def encode_download(
        self, model: Payload, base: Bytes, seed: int
    ) -> tuple[Payload, Payload | None]:
        """Compress a new global `model` as its change from the previous one, `base`, for download.

        Returns:
            A pair. The first item is the model exactly as the workers will decode it, which is the
            version that the aggregator must store. It may reuse the memory of `model`. The second
            is the encoded change, or None if the workers must download the whole model.
        """
        return model, None

    def decode_download(self, change: Bytes, base: Bytes, out: Bytes) -> Payload:
        """Apply a downloaded change to the model `base`, and write the new model into `out`.

        Raises:
            DamagedError: If the change is malformed.
        """
        raise DamagedError("the job's compression has no changes to download")


def codec_for(
    compression: str | None, packing: Packing, step: float = 1.0, *, from_relay: bool = False
) -> Codec:
    """Return the `Codec` that encodes and decodes model weights for a `compression` setting.

    `from_relay` means that the weights are uploaded by a relay (an intermediate aggregator), which
    has a codec of its own when there is no compression.
    """
    if not compression:
        return _RelayCodec(packing) if from_relay else Codec(packing)
    if compression not in CODECS:
        raise SetupError(f"The job's compression, {printable(compression, 40)}, is unknown.")
    kind: type[Codec] = pkgutil.resolve_name(CODECS[compression])
    return kind(packing, step)


class _RelayCodec(Codec):
    """The codec with which a relay (an intermediate aggregator) uploads its sites' mean weights.

    It is almost lossless. A trainable weight is sent as its change from the global model, in
    float32. The change is far smaller than the weight, so its rounding error is far smaller too.
    Other floats are sent as their full value in float64, because a statistic such as BatchNorm's
    variance can end up far smaller than its change.
    """

    def __init__(self, packing: Packing) -> None:
        super().__init__(packing)
        specs = [TensorSpec((each.count,), _sent_as(each), each.role) for each in packing.segments]
        self.encoded = Packing(Layout(tuple(specs)))
        self._places = {each: self.encoded.places[i] for i, each in enumerate(packing.segments)}

    def encode_blocks(
        self, blocks: Iterable[tuple[Segment, Array]], base: Bytes, seed: int
    ) -> Payload:
        data = allocate(self.size)
        for block, values in blocks:
            sent = values - block.view(base) if _is_change(block) else values
            with np.errstate(over="ignore"):  # The aggregator rejects what is not finite.
                counterpart(block, self._places).view(data)[:] = sent
        return Payload.of(data)

    def decode(self, read: Reader, base: Bytes) -> Reader:
        def weights(block: Segment) -> Array:
            sent = read(counterpart(block, self._places))
            return sent + block.view(base).astype(np.float64) if _is_change(block) else sent

        return weights


def _is_change(segment: Segment) -> bool:
    return segment.role == Role.TRAINABLE and segment.dtype.itemsize <= 4


def _sent_as(segment: Segment) -> str:
    if segment.role == Role.INTEGER:
        return segment.dtype.name
    return "float32" if _is_change(segment) else "float64"


@dataclass(frozen=True)
class _Part:
    """The location of a contiguous range of weights, before and after it is quantised for upload.

    `plain` locates the range in the uncompressed weights. `codes` locates its quantised values in
    the upload, and `scales` their scale factors. `scales` is None if the range is sent unquantised.
    """

    plain: Segment
    codes: Segment
    scales: Segment | None


class _QuantisingCodec(Codec):
    """The base of the codecs that upload each trainable weight's change as an int8 or a float16.

    Each group of 256 changes is divided by a float32 scale of its own, and rounded up or down at
    random so that the expected error is zero (Alistarh et al., "QSGD", NeurIPS 2017). The errors
    then average out over workers and rounds, so a worker need not remember them.
    """

    dtype: ClassVar[str]

    def __init__(self, packing: Packing, step: float = 1.0) -> None:
        super().__init__(packing, step)
        dtype = self.dtype
        specs: list[TensorSpec] = []
        positions: list[tuple[int, int | None]] = []
        for segment in packing.segments:
            shrinks = segment.dtype.itemsize > DTYPES[dtype].itemsize
            if segment.role == Role.TRAINABLE and shrinks:
                positions.append((len(specs), len(specs) + 1))
                specs.append(_spec(segment.count, dtype))
                specs.append(_spec(-(-segment.count // GROUP), "float32"))
            else:
                positions.append((len(specs), None))
                specs.append(_spec(segment.count, segment.dtype.name))
        self.encoded = Packing(Layout(tuple(specs))) if specs else packing
        places = self.encoded.places
        self._parts = [
            _Part(segment, places[codes], None if scales is None else places[scales])
            for segment, (codes, scales) in zip(packing.segments, positions, strict=True)
        ]

    def encode(self, weights: Payload, base: Bytes, seed: int) -> Payload:
        update, data, randomness = weights.data, allocate(self.size), np.random.default_rng(seed)
        for part in self._parts:
            new, old, codes = part.plain.view(update), part.plain.view(base), part.codes.view(data)
            if part.scales is None:
                codes[:] = new
                continue
            for start in range(0, len(new), _QUANTISED_ELEMENTS):
                span = slice(start, start + _QUANTISED_ELEMENTS)
                # NaN and infinity end up in a scale, where the aggregator's check finds them.
                with np.errstate(all="ignore"):
                    change = new[span].astype(np.float64) - old[span]
                    scales = _quantise(change, codes[span], randomness)
                part.scales.view(data)[start // GROUP :][: len(scales)] = scales
        return Payload.of(data)

    def decode(self, read: Reader, base: Bytes) -> Reader:
        return lambda block: self._decode_block(read, base, block)

    def _decode_block(self, read: Reader, base: Bytes, block: Segment) -> Array:
        part = next(p for p in self._parts if block.offset < p.plain.offset + p.plain.nbytes)
        start = (block.offset - part.plain.offset) // block.dtype.itemsize
        codes = read(part.codes.part(start, block.count))
        if part.scales is None:
            return codes
        first, skipped = divmod(start, GROUP)
        groups = -(-(skipped + block.count) // GROUP)
        scales = read(part.scales.part(first, groups)).astype(np.float64)
        values: Array = np.repeat(scales, GROUP)[skipped : skipped + block.count] * codes
        values += block.view(base).astype(np.float64)
        # An absurd scale must not make the mean overflow, which would stop the whole job.
        largest = LARGEST_VALUE[block.dtype.name]
        return values.clip(-largest, largest, out=values)


class Float16Codec(_QuantisingCodec):
    """The codec of `compression="float16"`, whose uploads are half the size of float32 weights."""

    dtype = "float16"


class Int8Codec(_QuantisingCodec):
    """The codec of `compression="int8"`, whose uploads are about a quarter the size of float32."""

    dtype = "int8"


def _quantise(change: Array, codes: Array, randomness: np.random.Generator) -> Array:
    """Quantise the weight changes `change` to int8 or float16, writing them into the array `codes`.

    Each group of 256 changes is divided by its own scale factor, and rounded up or down at random.
    Return the scale factors.
    """
    largest = _LARGEST_CODE[codes.dtype.name]
    peaks = np.maximum.reduceat(np.abs(change), np.arange(0, len(change), GROUP))
    # Rounded up, so that no code exceeds the largest and no scale is zero.
    scales: Array = np.nextafter((peaks / largest).astype(np.float32), np.float32(np.inf))
    exact = change / np.repeat(scales, GROUP)[: len(change)]
    codes[:] = round_to(codes.dtype, exact, randomness)
    return scales


def round_to(dtype: np.dtype[Any], values: Array, randomness: np.random.Generator) -> Array:
    """Round up or down at random, without bias, to values of an integer type or a 16-bit float."""
    gap: Any = 1
    if dtype.name in SHORT_FLOATS:
        bits, smallest = SHORT_FLOATS[dtype.name]
        gap = np.ldexp(1.0, np.maximum(np.frexp(values)[1] - bits, smallest))
    rounded: Array = np.floor(values / gap + randomness.random(len(values))) * gap
    return rounded


def _spec(count: int, dtype: str) -> TensorSpec:
    return TensorSpec((count,), dtype, Role.STATISTIC if "float" in dtype else Role.INTEGER)
