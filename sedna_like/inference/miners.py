"""Hard-example miners, which use class probabilities to find rows that a model is unsure of."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from sedna_like.errors import InputError
from sedna_like.weights.layout import Array

# A quantised softmax can pass 1 by a step or two.
_SLACK = 0.01


@dataclass(frozen=True)
class _Miner(ABC):
    """The base class of hard-example miners, which find the rows that a classifier is unsure of.

    A subclass computes a confidence or uncertainty score from each row's class probabilities, and
    compares it with `threshold`.
    """

    threshold: float | None = 0.5
    """The score, from 0 to 1, that separates confident predictions from uncertain (hard) ones."""
    _order: ClassVar[int] = 1
    """The sort direction that puts the scores of the most uncertain predictions first.

    It is 1 (ascending) if a low score means uncertain, and -1 (descending) if a high score does.
    """

    def __post_init__(self) -> None:
        if self.threshold is not None or type(self).threshold is not None:
            check_fraction(self.threshold, "threshold")

    @classmethod
    def for_budget(cls, outputs: Any, *, share: float) -> Self:
        """Return a miner whose threshold marks at most a fraction `share` of inputs as uncertain.

        The uncertain (hard) inputs are the ones that joint inference sends to the cloud's model.

        Args:
            outputs: The edge model's outputs for a sample of typical input rows. No labels are
                needed.
            share: The largest fraction of those rows that may be marked as hard, from 0 to 1.
        """
        check_fraction(share, "share")
        scores = cls._scores(_probabilities(outputs))
        if not len(scores) or np.isnan(scores).any():
            raise InputError("The outputs are empty or hold NaN. Give those of typical rows.")
        # Rounded first, or 0.29 of 100 rows would be 28.
        allowed = math.floor(round(share * len(scores), 6))
        return cls(float(np.sort(scores)[:: cls._order][min(allowed, len(scores) - 1)]))

    @staticmethod
    @abstractmethod
    def _scores(probabilities: Array) -> Array: ...


@dataclass(frozen=True)
class ConfidenceMiner(_Miner):
    """Marks a row as hard (for the cloud) if its top class probability is NaN or < `threshold`."""

    threshold: float | None = None
    """The confidence below which a row is sent to the cloud's model.

    A row's confidence is its highest class probability. The default is halfway between a uniform
    guess and certainty: 0.75 for two classes, 0.55 for ten.
    """

    def __call__(self, outputs: Any) -> NDArray[np.bool_]:
        """Return a boolean mask of the rows whose top class probability is below the threshold.

        `outputs` holds a model's class probabilities, or one sigmoid output, for each row. A row
        with NaN is marked too.
        """
        probabilities = _probabilities(outputs)
        halfway = (1 + 1 / probabilities.shape[1]) / 2
        threshold = halfway if self.threshold is None else self.threshold
        return ~(self._scores(probabilities) >= threshold)

    @staticmethod
    def _scores(probabilities: Array) -> Array:
        return np.minimum(probabilities.max(axis=1), 1)  # type: ignore[no-any-return]


class EntropyMiner(_Miner):
    """Marks a row as hard (for the cloud) if its prediction's entropy is NaN or > `threshold`.

    The entropy is -sum(p ln p) / ln(classes), which runs from 0 (certain) to 1 (a blind guess).
    """

    threshold: float
    _order = -1

    def __call__(self, outputs: Any) -> NDArray[np.bool_]:
        """Return a boolean mask of the rows whose predictions have an entropy above the threshold.

        `outputs` holds a model's class probabilities, or one sigmoid output, for each row. A row
        with NaN is marked too.
        """
        return ~(self._scores(_probabilities(outputs)) <= self.threshold)

    @staticmethod
    def _scores(probabilities: Array) -> Array:
        p = probabilities.astype(np.float64)
        # The floor makes 0 ln 0 come out as 0.
        entropy = (p * np.log(np.maximum(p, 1e-300))).sum(axis=1) / -math.log(p.shape[1])
        return np.minimum(np.maximum(entropy, 0), 1)  # type: ignore[no-any-return]


def _probabilities(outputs: Any) -> Array:
    """Convert a classifier's outputs to a (rows, classes) array of probabilities.

    A single sigmoid output p becomes the two columns 1 - p and p. Raise `InputError` if the outputs
    are not probabilities.
    """
    array = np.asarray(outputs)
    if array.dtype.kind != "f" or array.ndim not in (1, 2):
        raise _not_probabilities(f"are {array.dtype} of shape {array.shape}")
    if array.size and (array.min() < -_SLACK or array.max() > 1 + _SLACK):
        raise _not_probabilities(f"run from {array.min():.3g} to {array.max():.3g}")
    if array.ndim == 1 or array.shape[1] == 1:
        return np.column_stack([1 - array, array])
    return array


def _not_probabilities(fact: str) -> InputError:
    return InputError(
        f"The miner needs class probabilities, but the model's outputs {fact}. "
        "End the model in a softmax or a sigmoid, or give a miner of your own."
    )


def check_fraction(value: object, name: str) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise InputError(f"{name} is {value!r}. Give a number from 0 to 1.")
