"""An analysis's sums as integers that wrap around, so that totals are exact and masks cancel."""

from collections.abc import Iterable, Iterator

import numpy as np

from sedna_like.analyses.base import Sums
from sedna_like.errors import SetupError
from sedna_like.weights.layout import Array

# A float is an integer of 640 bits in units of 2**-300, held as 20 words of 32 bits, lowest first.
_WORDS, _WORD = 20, np.dtype("<u4")
_WORD_VALUES = np.ldexp(1.0, 32 * np.arange(_WORDS) - 300)
_LARGEST = 2.0**320
"""The limit of one site's float, which leaves room for the sum of half a million sites."""
_CHECK = np.zeros(1, np.uint64)
"""The end of every answer. If its total is not zero, the masks have not cancelled."""

MAX_ANSWER_BYTES = 2**28


class PackedSums:
    """Packs, adds and unpacks the answers to one request, given the analysis's `zeros` for it."""

    def __init__(self, zeros: Sums) -> None:
        self._is_tuple = isinstance(zeros, tuple)
        self._forms = [(part.shape, part.dtype) for part in (*_parts(zeros), _CHECK)]
        if not all(dtype == np.float64 or dtype.kind in "iu" for _, dtype in self._forms):
            raise SetupError("An analysis's zeros() must return arrays of float64 or of integers.")
        self._counts = [int(np.prod(shape)) for shape, _ in self._forms]
        self.size = sum(count * dtype.itemsize for count, dtype in self._places())
        """The number of bytes in one packed answer."""
        if self.size > MAX_ANSWER_BYTES:
            raise SetupError(
                f"One answer of the analysis would take {self.size:,} bytes, but the limit is "
                f"{MAX_ANSWER_BYTES:,}. Use fewer columns or categories, or smaller settings."
            )

    def pack(self, sums: Sums) -> bytes:
        """Return a site's `sums` as bytes. Raise `SetupError` unless they are like the zeros."""
        parts = [*_parts(sums), _CHECK]
        if [part.shape for part in parts] != [shape for shape, _ in self._forms]:
            raise SetupError("The analysis's sums() has returned other shapes than its zeros().")
        packed = []
        for part, (_, dtype) in zip(parts, self._forms, strict=True):
            if dtype.kind == "f":
                packed.append(_as_words(part.astype(np.float64).ravel()))
                continue
            with np.errstate(invalid="ignore"):
                packed.append(whole := part.astype(dtype.newbyteorder("<"), copy=False))
            if whole is not part and (whole != part).any():
                raise SetupError(f"The analysis's sums are not whole numbers that fit {dtype}.")
        return b"".join(each.tobytes() for each in packed)

    def add(self, added: Iterable[bytes | memoryview], subtracted: Iterable[bytes] = ()) -> bytes:
        """Return the total of packed answers or masks, less those that are `subtracted`."""
        # Words are added in 64 bits, and their carries are passed on once, at the end.
        totals = [
            np.zeros((count, _WORDS), np.int64) if dtype.shape else np.zeros(count, dtype)
            for count, dtype in self._places()
        ]
        for apply, contents in ((np.add, added), (np.subtract, subtracted)):
            for content in contents:
                for total, part in zip(totals, self._views(content), strict=True):
                    apply(total, part, out=total)
        return b"".join((_carried(each) if each.ndim > 1 else each).tobytes() for each in totals)

    def unpack(self, content: bytes) -> Sums | None:
        """Return a packed total as arrays like the zeros, or None if it still holds a mask."""
        *parts, check = (
            (_as_floats(part) if part.ndim > 1 else part.astype(dtype)).reshape(shape)
            for part, (shape, dtype) in zip(self._views(content), self._forms, strict=True)
        )
        if check.any():
            return None
        return tuple(parts) if self._is_tuple else parts[0]

    def _places(self) -> Iterator[tuple[int, np.dtype]]:
        for count, (_, dtype) in zip(self._counts, self._forms, strict=True):
            yield count, np.dtype((_WORD, _WORDS)) if dtype.kind == "f" else dtype.newbyteorder("<")

    def _views(self, content: bytes | memoryview) -> Iterator[Array]:
        start = 0
        for count, dtype in self._places():
            yield np.frombuffer(content, dtype, count, start)
            start += count * dtype.itemsize


def _parts(sums: Sums) -> list[Array]:
    return [np.asarray(part) for part in (sums if isinstance(sums, tuple) else [sums])]


def _as_words(numbers: Array) -> Array:
    if not (np.abs(numbers) < _LARGEST).all():
        raise SetupError(
            "A sum of the analysis is not finite, or is above 1e96. Check the data for extreme "
            "values, or change the columns' units."
        )
    # Each step is exact in float64, since it only scales by a power of two or drops bits.
    whole = np.rint(np.abs(numbers) / _WORD_VALUES[0])[:, None] * _WORD_VALUES[0]
    shifted = np.floor(whole / _WORD_VALUES)
    words = (shifted - np.floor(shifted / 2**32) * 2**32).astype(np.int64)
    return _carried(np.where(numbers[:, None] < 0, -words, words))


def _carried(words: Array) -> Array:
    """Pass each word's overflow on to the next, in place, and return the words in 32 bits."""
    for place in range(_WORDS - 1):
        words[:, place + 1] += words[:, place] >> 32
    return words.astype(_WORD)


def _as_floats(words: Array) -> Array:
    signs = np.where(words[:, -1] >> 31, -1, 1)
    magnitudes = _carried(words * signs[:, None])
    total = np.zeros(len(words))
    for place in range(_WORDS):
        total += magnitudes[:, place] * _WORD_VALUES[place]
    floats: Array = total * signs
    return floats
