"""Fit a linear predictor by Newton's method, for `Regression` and `Cox`."""

import math
from abc import abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np

from sedna_like.analyses import groups, moments
from sedna_like.analyses.base import Analysis, Result, SiteRows
from sedna_like.analyses.distributions import t_95, t_tails
from sedna_like.analyses.fitted import LinearModel
from sedna_like.analyses.moments import Moments, MomentsRequest
from sedna_like.data import Schema
from sedna_like.data.names import listed
from sedna_like.errors import InputError
from sedna_like.weights.layout import Array

MAX_STEPS = 50
ROWS_PER_PARAMETER = 3
# A step's gain is about its squared length in standard errors.
_CONVERGED_GAIN, _FLAT_GAIN = 1e-14, 1e-8
_SINGULAR = 1e-11


class StepRequest(msgspec.Struct, frozen=True, tag="step"):
    """A request for the deviance, the gradient and the information matrix at some coefficients.

    The coefficients are those of the `inputs` with these places, less `centres` and over `scales`.
    An intercept comes first.
    """

    inputs: list[int]
    centres: list[float]
    scales: list[float]
    coefficients: list[float]


class Derivatives(NamedTuple):
    """Minus twice a log-likelihood, with the log-likelihood's gradient and negative Hessian."""

    deviance: float
    gradient: Array
    information: Array


@dataclass(frozen=True, kw_only=True)
class NewtonFit(Analysis):
    """The base of the analyses that maximise a concave likelihood of a linear predictor."""

    ridge: float = 0.0
    """A penalty on the coefficients of the standardised inputs. Half their sum of squares, times
    this, is taken from the mean log-likelihood of a row."""

    Request = MomentsRequest | StepRequest
    summed = "each input's moments, and the deviance, its gradient and the information matrix"
    _has_intercept: ClassVar[bool]
    _constant: ClassVar[str] = "constant"

    def __post_init__(self) -> None:
        if not (isinstance(self.ridge, int | float) and 0 <= self.ridge < math.inf):
            raise InputError(f"ridge is {self.ridge!r}. Give 0 or more, such as 0.01.")

    @abstractmethod
    def _outcome(self, y: Array) -> Array:
        """Check a site's labels, and return the column whose moments `_start` needs."""

    @abstractmethod
    def _start(self, schema: Schema, found: Moments, min_count: int) -> tuple[str, list[float]]:
        """Return the model's family and any starting intercept. The last column is the outcome."""

    @abstractmethod
    def _derivatives(self, x: Array, y: Array, coefficients: Array) -> Derivatives:
        """Return the derivatives over a site's rows, for the scaled inputs `x`."""

    def max_queries(self, schema: Schema) -> int:
        return moments.QUERIES + MAX_STEPS

    def zeros(self, request: Any, schema: Schema) -> Array:
        if isinstance(request, MomentsRequest):
            return request.zeros(len(schema.inputs) + 1)
        size = len(request.coefficients)
        lengths = {len(request.inputs), len(request.centres), len(request.scales)}
        if lengths != {size - self._has_intercept} or min(request.scales, default=1) <= 0:
            raise ValueError("it needs a centre, a scale and a coefficient for each input")
        if request.inputs != sorted(set(request.inputs) & set(range(len(schema.inputs)))):
            raise ValueError("its inputs are not the schema's")
        return np.zeros(1 + size + size * (size + 1) // 2)

    def sums(self, rows: SiteRows, request: Any) -> Array:
        if isinstance(request, MomentsRequest):
            return request.sums([*rows.x.T, self._outcome(rows.y)])
        if not len(rows.x):
            return self.zeros(request, rows.schema)
        x = (rows.x[:, request.inputs] - request.centres) / request.scales
        x = np.c_[np.ones((len(x), int(self._has_intercept))), x]
        deviance, gradient, matrix = self._derivatives(x, rows.y, np.array(request.coefficients))
        return np.concatenate([[deviance], gradient, matrix[np.triu_indices(len(matrix))]])

    def steps(self, schema: Schema, min_count: int) -> Generator[Any, Any, Result]:
        import pandas as pd

        found = yield from moments.moments(len(schema.inputs) + 1, min_count)
        rows, first = int(found.count[-1]), int(self._has_intercept)
        groups.check_enough(rows, "rows", min_count)
        family, start = self._start(schema, found, min_count)
        inputs, notes = self._choose_inputs(schema, found, min_count)
        names = ["intercept"] * first + [schema.inputs[place] for place in inputs]
        if not 0 < ROWS_PER_PARAMETER * len(names) <= rows:
            raise InputError(
                f"The model has {len(names)} parameters, but needs at least one, and no more than "
                f"a third of the {rows:,} rows, or it could reveal them. Choose other `features`."
            )
        centres, scales = found.mean[inputs], np.sqrt(found.squares[inputs] / rows)
        request = StepRequest(
            inputs, centres.tolist(), scales.tolist(), start + [0.0] * len(inputs)
        )
        penalty = rows * self.ridge * np.r_[[0.0] * first, np.ones(len(inputs))]
        # A gaussian's deviance is in the label's units, and that of the others has none.
        unit = found.squares[-1] / rows if family == "gaussian" else 1.0
        scaled, last = yield from self._maximise(request, penalty, unit, names)
        covariance, freedom = np.linalg.inv(last.information), math.inf
        if family == "gaussian":
            freedom = rows - len(names)
            covariance *= max(last.deviance - penalty @ scaled**2, 0) / freedom
        unscale = np.diag(np.r_[[1.0] * first, 1 / scales])
        unscale[:first, first:] = -centres / scales
        coef, se = unscale @ scaled, np.sqrt(np.diag(unscale @ covariance @ unscale.T))
        with np.errstate(all="ignore"):
            reach, p = t_95(freedom) * se, [t_tails(t, freedom) for t in coef / se]
        columns = {"coef": coef, "se": se, "low": coef - reach, "high": coef + reach, "p": p}
        places = groups.places_of(schema)
        firsts = {places[name].start for name in schema.categories if places[name]}
        listed_inputs = [name for i, name in enumerate(schema.inputs) if i not in firsts]
        table = pd.DataFrame(columns, names).reindex(names[:first] + listed_inputs)
        weights = np.zeros(len(schema.inputs))
        weights[inputs] = coef[first:]
        model = LinearModel(family, float(coef[0]) if first else 0.0, weights)
        notes = {"family": family, "rows": rows, **notes}
        return Result(table.rename_axis("input"), notes, model.tensors())

    def evaluate(self, tensors: Mapping[str, Array], rows: SiteRows) -> Mapping[str, float]:
        return LinearModel.of(tensors).evaluate((rows.x, rows.y))

    def _choose_inputs(
        self, schema: Schema, found: Moments, min_count: int
    ) -> tuple[list[int], dict[str, Any]]:
        """Return the places of the inputs that get a coefficient, and notes on the others.

        Raise `InputError` for a column that sets fewer than `min_count` rows apart. Its coefficient
        would describe those rows to every site, and without it all others would change.
        """
        is_rare = found.is_flag & groups.is_small(found.sides, min_count).any(axis=1)
        inputs, references, left_out = list[int](), [], []
        for name, places in groups.places_of(schema).items():
            is_text, column = name in schema.categories, listed([name])
            if is_text and round(found.mean[places].sum() * found.count[-1]) < found.count[-1]:
                raise InputError(
                    f"Some rows have a value of {column} that the job's schema lacks, since a site "
                    "keeps its rare values to itself. Declare all values in `schema`, join the "
                    "rare ones with others in the data, or leave the column out with `ignore`."
                )
            if rare := [schema.inputs[place] for place in places if is_rare[place]]:
                raise InputError(
                    f"Fewer rows than the largest min_count, {min_count}, are set apart by "
                    f"{listed(rare)}, so a coefficient would describe them. Join rare values with "
                    f"others in the data, or leave out {column} with `ignore`."
                )
            varying = [place for place in places if found.squares[place]]
            if not (varying or self.ridge):
                raise InputError(f"The column {column} is constant. Leave it out with `ignore`.")
            references += [schema.inputs[place] for place in varying[:is_text]]
            left_out += [schema.inputs[place] for place in places if place not in varying]
            inputs += varying[is_text:]
        notes = {"reference": references, "left_out": left_out}
        return inputs, {n: ", ".join(names) for n, names in notes.items() if names}

    def _maximise(
        self, request: StepRequest, penalty: Array, unit: float, names: Sequence[str]
    ) -> Generator[StepRequest, Any, tuple[Array, Derivatives]]:
        """Return the best coefficients and the derivatives there. A step that fails is halved."""
        point, size = np.array(request.coefficients), len(names)
        step, best, gain = np.zeros(size), None, math.inf
        for _ in range(MAX_STEPS):
            trial = point + step
            total = yield msgspec.structs.replace(request, coefficients=trial.tolist())
            matrix = np.zeros((size, size))
            matrix[np.triu_indices(size)] = total[1 + size :]
            here = Derivatives(
                total[0] + penalty @ trial**2,
                total[1 : 1 + size] - penalty * trial,
                matrix + np.triu(matrix, 1).T + np.diag(penalty),
            )
            if best is None:
                self._check_rank(here.information, names)
            elif here.deviance > best.deviance + 1e-9 * abs(best.deviance) and gain > 1e-3:
                step = step / 2
                continue
            point, best, earlier_gain = trial, here, gain
            try:
                step = np.linalg.solve(here.information, here.gradient)
            except np.linalg.LinAlgError:
                raise _separation(step, names, self._has_intercept) from None
            gain = float(step @ here.gradient) / unit
            # Near a maximum, each gain is about the square of the last. Towards infinity it is not.
            has_stalled = earlier_gain / 10 < gain < _FLAT_GAIN
            is_far = abs(step).max() > 1e-3 * math.sqrt(unit)
            if is_far and (has_stalled or gain < _CONVERGED_GAIN):
                raise _separation(step, names, self._has_intercept)
            if has_stalled or gain < _CONVERGED_GAIN:
                return point + step, here
        raise InputError(
            f"The fit has not converged in {MAX_STEPS} steps. Check the data for extreme values, "
            "or set a ridge such as 0.01."
        )

    def _check_rank(self, information: Array, names: Sequence[str]) -> None:
        values, vectors = np.linalg.eigh(information)
        flat = vectors[:, values <= _SINGULAR * max(values[-1], 1)]
        if involved := [n for n, row in zip(names, flat, strict=True) if row @ row > 1e-6]:
            problem = self._constant if len(involved) == flat.shape[1] else "collinear"
            # An input is spare if it is the last in a combination that is still flat.
            spare = list[str]()
            for name, row in zip(reversed(names), flat[::-1], strict=True):
                if row @ row > 1e-6:
                    spare.insert(0, name)
                    flat -= np.outer(flat @ row, row) / (row @ row)
            raise InputError(
                f"The inputs {listed(involved)} are {problem}, so their coefficients cannot be "
                f"told apart. Leave out {listed(spare)} with `ignore`, or set a ridge such as 0.01."
            )


def _separation(step: Array, names: Sequence[str], has_intercept: bool) -> InputError:
    sizes = abs(step[has_intercept:])
    growing = np.array(names[has_intercept:])[sizes >= 0.1 * sizes.max(initial=0)].tolist()
    return InputError(
        f"There is separation: {listed(growing)} predict the outcome of some rows perfectly, so "
        "the coefficients grow without limit. Set a ridge such as 0.01, or leave those inputs out."
    )
