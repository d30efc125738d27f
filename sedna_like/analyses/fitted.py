"""The fitted linear model that `Regression` and `Cox` give, and the metrics of analyses' models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import msgspec
import numpy as np

from sedna_like import metrics
from sedna_like.errors import InputError, SetupError
from sedna_like.metrics.statistics import Metric, Statistics
from sedna_like.storage.records import check_version, version_of
from sedna_like.weights.layout import Array

FAMILIES = ("gaussian", "binomial", "poisson", "cox", "multinomial")
"""What a model's score stands for. Its tensors hold the family as an index into this."""


class _LinearFile(msgspec.Struct):
    """The JSON of the format `linear`. Each coefficient is paired with its input's name."""

    format_version: Literal[1]
    family: Literal["gaussian", "binomial", "poisson", "cox"]
    intercept: float
    coefficients: list[tuple[str, float]]


@dataclass(frozen=True, eq=False)
class LinearModel:
    """Predicts from an intercept and a coefficient for each input, in the inputs' own units."""

    family: str
    intercept: float
    coefficients: Array

    @classmethod
    def of(cls, tensors: Mapping[str, Array]) -> Self:
        family = FAMILIES[tensors["family"][0]]
        return cls(family, float(tensors["intercept"][0]), tensors["coefficients"])

    def tensors(self) -> dict[str, Array]:
        return {
            "family": np.array([FAMILIES.index(self.family)], np.int32),
            "intercept": np.array([self.intercept]),
            "coefficients": self.coefficients,
        }

    @classmethod
    def parse(cls, content: bytes) -> Self:
        """Read a file that `file` has written. Raise `ValueError` if it is not one."""
        check_version(version_of(content), 1, "The linear model")
        file = msgspec.json.decode(content, type=_LinearFile)
        return cls(file.family, file.intercept, np.array([value for _, value in file.coefficients]))

    def file(self, inputs: Sequence[str]) -> bytes:
        """Return the model as JSON, with each coefficient beside its input's name."""
        named = list(zip(inputs, self.coefficients.tolist(), strict=True))
        return msgspec.json.encode(_LinearFile(1, self.family, self.intercept, named))  # type: ignore[arg-type]

    def predict(self, data: Any) -> Array:
        x = as_rows(data, len(self.coefficients))
        if not np.isfinite(x).all():
            raise InputError(
                "A cell is empty or infinite, which a regression cannot take. Fill it in, or leave "
                "its row out."
            )
        return mean_of(self.family, self.intercept + (x * self.coefficients).sum(axis=1))

    def evaluate(self, data: Any) -> dict[str, float]:
        x, y = data
        return scores_of(self.family, y, self.predict(x))


def as_rows(data: Any, width: int) -> Array:
    x = np.asarray(data, np.float64)
    if x.shape[1:] != (width,):
        raise InputError(
            f"The batch has the shape {x.shape}, but the model takes rows of {width} inputs. Give "
            "an array of such rows, even for one."
        )
    return x


def sigmoid(scores: Array) -> Array:
    small = np.exp(-np.abs(scores))
    chances: Array = np.where(scores > 0, 1, small) / (1 + small)
    return chances


def mean_of(family: str, scores: Array) -> Array:
    """Turn a model's scores into its predictions, such as probabilities."""
    if family == "multinomial":
        powers = np.exp(scores - scores.max(axis=1, keepdims=True))
        # NumPy's own sum takes another order for one row, which could change the last bit.
        shares: Array = powers / sum(powers.T[:, :, None])
        return shares
    if family == "binomial":
        return sigmoid(scores)
    return np.exp(scores) if family == "poisson" else scores


def scores_of(family: str, labels: Any, outputs: Array) -> dict[str, float]:
    """Return the metrics of a model's predictions, each of which can be pooled over sites."""
    y = np.asarray(labels, np.float64)
    if family == "cox":
        return {"concordance": concordance(*times_and_events(y), outputs)}
    if y.shape[1:] not in ((), (1,)):
        raise SetupError("The model predicts one label, but several are given. Name only that one.")
    y = y.ravel()
    if family in ("gaussian", "poisson"):
        errors = {"mae": metrics.mean(abs(y - outputs)), "rmse": metrics.rmse(y, outputs)}
        return errors | {"r2": metrics.r2(y, outputs)}
    chances = np.c_[1 - outputs, outputs] if outputs.ndim == 1 else outputs
    if not np.isin(y, range(chances.shape[1])).all():
        raise SetupError("A label is not one of the model's classes. Check the label's column.")
    true = y.astype(np.intp)
    return {
        "loss": metrics.mean(-np.log(np.maximum(chances[np.arange(len(y)), true], 1e-15))),
        "accuracy": metrics.accuracy(true, outputs),
        "roc_auc": metrics.roc_auc(true, outputs),
    }


def times_and_events(y: Array) -> tuple[Array, Array]:
    """Check the labels of a survival analysis, and return the times and which are events."""
    if y.shape[1:] != (2,) or (y[:, 0] < 0).any() or not np.isin(y[:, 1], (0, 1)).all():
        raise SetupError(
            "The label must be two columns: a time of 0 or more, and then the event as 1, or 0 if "
            "the row is censored. Name them in that order, as in --label time,event."
        )
    return y[:, 0], y[:, 1] == 1


def concordance(times: Array, is_event: Array, risks: Array) -> float:
    """Return Harrell's C: the share of comparable pairs in which the earlier event has more risk.

    A tie in risk counts half. Pooled over sites, it is that share among all pairs within a site.
    """
    # An event is compared with every row of a later rank, which a censored row at its time has.
    ranks = 2 * np.unique(times, return_inverse=True)[1] + ~is_event
    levels = np.unique(risks, return_inverse=True)[1]
    pairs, agreeing = 0, 0.0
    # Each pair is counted at the highest bit in which its ranks differ.
    for bit in range(int(ranks.max(initial=0)).bit_length()):
        is_later, blocks = (ranks >> bit) % 2 == 1, (ranks >> bit + 1) * len(times)
        later, asking = np.sort((blocks + levels)[is_later]), is_event & ~is_later
        start, own = blocks[asking], (blocks + levels)[asking]
        first, lower, equal, end = np.searchsorted(later, [start, own, own + 1, start + len(times)])
        pairs += (end - first).sum()
        agreeing += ((lower + equal) / 2 - first).sum()
    rows = int(is_event.sum()) if pairs else 0
    return Metric.of(Statistics.of("mean", np.c_[[agreeing, pairs]], rows=rows))
