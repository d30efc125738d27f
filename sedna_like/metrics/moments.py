"""Sums of labels and of their squares that keep the labels' variance, however large their mean is.

A variance is the difference of two such sums. For labels of 1e9 ± 1, a float has rounded all of it
away. Sites cannot subtract a common mean first, since they know none, and their statistics must add
up element by element, also under masks. So each sum is split into parts at fixed powers of two,
like the digits of a long number. A part uses 32 of a float's 53 bits, so the parts of two million
sites or batches add up without rounding.
"""

import math
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

_UNITS = [Fraction(2) ** power for power in range(160, -65, -32)]
PARTS = len(_UNITS) + 1
"""The numbers into which a sum is split: a multiple of each unit, and the remainder."""


def split_moments(centre: float, weight: float, first: float, second: float) -> list[float]:
    """Return the parts of the total weight, of the labels' sum and of the sum of their squares.

    `first` and `second` are the sums of the labels' differences from `centre` and of their squares,
    which are accurate if `centre` is near the labels' mean.
    """
    try:
        c, w, s1, s2 = map(Fraction, (centre, weight, first, second))
        return [
            part for each in (w, s1 + c * w, s2 + c * (2 * s1 + c * w)) for part in _split(each)
        ]
    except (OverflowError, ValueError):  # A label is infinite or NaN, or its square is.
        return [math.nan] * 3 * PARTS


def _split(number: Fraction) -> list[float]:
    parts = []
    for unit in _UNITS:
        parts.append(float(round(number / unit) * unit))
        number -= Fraction(parts[-1])
    return [*parts, float(number)]


def split_variation(table: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the labels' sum of squared differences from their mean, for each column of `table`.

    A column starts with what `split_moments` returns, added up over any sites.
    """
    columns = table[: 3 * PARTS].T.reshape(-1, 3, PARTS).tolist()
    return np.array([_variation(*column) for column in columns])


def _variation(weights: list[float], labels: list[float], squares: list[float]) -> float:
    try:
        w, s1, s2 = (sum(map(Fraction, filter(None, each))) for each in (weights, labels, squares))
        spread, mean = float(s2 - s1 * s1 / w), float(s1 / w)
        # Only the highest part and the remainders are rounded. What they leave is no variance.
        rounded = squares[0] + min(float(s2), float(_UNITS[-1]) * (1 + mean * mean))
    except (ArithmeticError, ValueError):  # There are no rows, or the sums are not finite.
        return 0.0
    return spread if spread > 1e-14 * rounded else 0.0
