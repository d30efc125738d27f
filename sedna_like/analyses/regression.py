"""`Regression`: linear, logistic and Poisson regression.

Nelder and Wedderburn, "Generalized linear models", 1972.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sedna_like.analyses import groups
from sedna_like.analyses.fitted import sigmoid
from sedna_like.analyses.moments import Moments
from sedna_like.analyses.newton import Derivatives, NewtonFit
from sedna_like.data import Schema
from sedna_like.data.names import listed
from sedna_like.errors import InputError, SetupError
from sedna_like.weights.layout import Array

_FAMILIES = ("gaussian", "binomial", "poisson")
_LARGEST_LOG = 100
"""The limit of a Poisson mean's logarithm, so that a step that overshoots still has finite sums."""


@dataclass(frozen=True, kw_only=True)
class Regression(NewtonFit):
    """Fits a generalised linear model, with the result that all rows in one place would give.

    The table has a row for the `intercept`, and for each input but a text column's first value.
    Its columns are `coef` in the input's own units, `se`, the `low` and `high` ends of the 95%
    interval, and `p`. The model predicts the label's mean, which for `binomial` is a probability.
    """

    family: Literal["gaussian", "binomial", "poisson"] = "gaussian"
    """`gaussian` for numbers, `binomial` for 0 and 1 or two classes, and `poisson` for counts."""

    labels = ("outcome",)
    _has_intercept = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.family not in _FAMILIES:
            raise InputError(f"family is {self.family!r}. Give one of {', '.join(_FAMILIES)}.")

    def _outcome(self, y: Array) -> Array:
        if self.family == "binomial" and not np.isin(y, (0, 1)).all():
            raise SetupError(
                "The family binomial needs a label of 0 and 1, or of two classes. If two other "
                "numbers stand for classes, name the label in `categories`."
            )
        if self.family == "poisson" and (y < 0).any():
            raise SetupError("The family poisson needs counts, but a label is below 0. Correct it.")
        return y[:, 0]

    def _start(self, schema: Schema, found: Moments, min_count: int) -> tuple[str, list[float]]:
        if schema.classes and (self.family != "binomial" or len(schema.classes) > 2):
            raise InputError(
                f"The label has the classes {listed(schema.classes)}. For two classes, set family "
                "to binomial. For more, use the analysis trees."
            )
        if "intercept" in schema.inputs:
            raise InputError("A column is called 'intercept'. Leave it out: the model has its own.")
        mean = float(found.mean[-1])
        if not found.squares[-1]:
            problem = "There are no events" if mean == 0 else "The label is constant"
            raise InputError(f"{problem}: every row has the same outcome. Check the label.")
        if found.is_flag[-1]:
            is_binary = self.family == "binomial"
            which = "with the rarer outcome" if is_binary else "on one side of the label's mean"
            groups.check_enough(found.sides[-1].min(), f"rows {which}", min_count)
        if self.family == "gaussian":
            return self.family, [mean]
        return self.family, [math.log(mean / (1 - mean) if self.family == "binomial" else mean)]

    def _derivatives(self, x: Array, y: Array, coefficients: Array) -> Derivatives:
        y, predictor = y[:, 0], x @ coefficients
        if self.family == "gaussian":
            errors = y - coefficients[0] - x[:, 1:] @ coefficients[1:]
            weights, deviances = np.ones(len(y)), errors**2
        elif self.family == "binomial":
            # This is the chance of the other outcome, which keeps its digits near certainty.
            signs = 2 * y - 1
            other = sigmoid(-signs * predictor)
            errors, weights = signs * other, other * (1 - other)
            deviances = 2 * np.logaddexp(0, -signs * predictor)
        else:
            predictor = np.minimum(predictor, _LARGEST_LOG)
            weights = np.exp(predictor)
            errors = y - weights
            deviances = 2 * (y * (np.log(np.where(y > 0, y, 1)) - predictor) - errors)
        return Derivatives(deviances.sum(), errors @ x, (x.T * weights) @ x)
