"""Sedna's hard-example miners, which say whether one result should go to the cloud's model.

An object detector's result is a list of boxes, each [x1, y1, x2, y2, score, label].
"""

import random
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from sedna_like.compat.common.class_factory import ClassFactory, ClassType
from sedna_like.compat.environment import parsed
from sedna_like.inference import EntropyMiner
from sedna_like.weights.layout import Array

__all__ = [
    "BaseFilter",
    "CloudOnlyFilter",
    "CrossEntropyFilter",
    "EdgeOnlyFilter",
    "IBTFilter",
    "RandomFilter",
    "ThresholdFilter",
]


class BaseFilter(ABC):
    """The base class of filters that decide whether a prediction is too uncertain (hard) to trust.

    Register a subclass as `ClassType.HEM`.
    """

    def __init__(self, **unused: Any) -> None:  # noqa: B027
        """Create a hard-example filter, accepting and ignoring any keyword arguments.

        They come from the environment variable HEM_PARAMETERS, and may be meant for another filter.
        """

    @abstractmethod
    def __call__(self, infer_result: Any = None) -> bool:
        """Return whether an inference result is uncertain (hard), and so should go to the cloud."""

    @classmethod
    def data_check(cls, data: Any) -> bool:
        """Return whether the number `data` is a valid probability, from 0 to 1 inclusive."""
        return 0 <= float(data) <= 1


@ClassFactory.register(ClassType.HEM, alias="Threshold")
class ThresholdFilter(BaseFilter):
    """Marks an object detection as hard (uncertain) if its mean box score is below `threshold`."""

    def __init__(self, threshold: float | str = 0.5, **unused: Any) -> None:
        self.threshold = parsed(threshold, float, "threshold")

    def __call__(self, infer_result: Any = None) -> bool:
        scores = _scores_of(infer_result)
        return bool(scores.size and scores.mean() < self.threshold)


@ClassFactory.register(ClassType.HEM, alias="CrossEntropy")
class CrossEntropyFilter(BaseFilter):
    """Marks a prediction as hard (uncertain) if its class probabilities have a high entropy.

    That is, if 1 + sum(p ln p) / ln(classes) is below the threshold.
    """

    def __init__(self, threshold_cross_entropy: float | str = 0.5, **unused: Any) -> None:
        threshold = parsed(threshold_cross_entropy, float, "threshold_cross_entropy")
        self._miner = EntropyMiner(min(max(1 - threshold, 0), 1))

    def __call__(self, infer_result: Any = None) -> bool:
        rows = np.atleast_2d(np.asarray(() if infer_result is None else infer_result, float))
        return bool(rows.shape[1] > 1 and _are_fractions(rows) and self._miner(rows).any())


@ClassFactory.register(ClassType.HEM, alias="IBT")
class IBTFilter(BaseFilter):
    """Marks an object detection as hard (uncertain) if too many of its boxes have low scores.

    That is, if a share of at least 1 - `threshold_img` of them score `threshold_box` or less.
    """

    def __init__(
        self, threshold_img: float | str = 0.5, threshold_box: float | str = 0.5, **unused: Any
    ) -> None:
        self.threshold_img = parsed(threshold_img, float, "threshold_img")
        self.threshold_box = parsed(threshold_box, float, "threshold_box")

    def __call__(self, infer_result: Any = None) -> bool:
        scores = _scores_of(infer_result)
        return _are_fractions(scores) and bool(
            np.mean(scores <= self.threshold_box) >= 1 - self.threshold_img
        )


@ClassFactory.register(ClassType.HEM, alias="Random")
class RandomFilter(BaseFilter):
    """Marks an inference result as hard (for the cloud) with the probability `random_ratio`."""

    def __init__(self, random_ratio: float | str = 0.3, **unused: Any) -> None:
        self.random_ratio: float = parsed(random_ratio, float, "random_ratio")

    def __call__(self, infer_result: Any = None) -> bool:
        return random.random() < self.random_ratio


@ClassFactory.register(ClassType.HEM, alias="CloudOnly")
class CloudOnlyFilter(BaseFilter):
    """Marks every inference result as hard, so that the cloud's model answers every request."""

    def __call__(self, infer_result: Any = None) -> bool:
        return True


@ClassFactory.register(ClassType.HEM, alias="EdgeOnly")
class EdgeOnlyFilter(BaseFilter):
    """Marks no inference result as hard, so that the edge's model answers every request."""

    def __call__(self, infer_result: Any = None) -> bool:
        return False


def _scores_of(boxes: Any) -> Array:
    """Return the confidence scores of an object detector's bounding boxes, as an array.

    The array is empty if any item is not a box of the form [x1, y1, x2, y2, score, ...].
    """
    if boxes is None or any(not hasattr(box, "__len__") or len(box) < 5 for box in boxes):
        return np.empty(0)
    return np.array([box[4] for box in boxes], float)


def _are_fractions(values: Array) -> bool:
    return bool(values.size and ((values >= 0) & (values <= 1)).all())
