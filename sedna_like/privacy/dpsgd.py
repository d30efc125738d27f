"""DP-SGD: Abadi et al., "Deep Learning with Differential Privacy", 2016.

The sampling and the noise are here. A backend supplies only clipped gradients and its optimiser.
"""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np

from sedna_like.errors import InputError, cause_of
from sedna_like.privacy.accounting import epsilon_of, noise_for
from sedna_like.privacy.randomness import SecretRandom
from sedna_like.weights.layout import Array

logger = logging.getLogger(__name__)

SumClippedGradients = Callable[[Array, Array], Sequence[Array]]

_ROWS_TRIED_AT_ONCE = 256
_NON_FINITE_REMEDY = (
    "Look for missing or huge values in the data, and for a division by 0, a root or a logarithm "
    "in the model and its loss."
)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The DP-SGD settings that decide a job's epsilon at one site, fixed before its first step."""

    sampling_rate: float
    steps_per_round: int
    rounds: int
    noise_multiplier: float
    delta: float

    @classmethod
    def within(
        cls, epsilon: float, delta: float, *, rows: int, batch_size: int, epochs: int, rounds: int
    ) -> Self:
        """Return the DP-SGD plan with the least noise that costs at most `epsilon` in total."""
        rate, steps = sampling_for(rows, batch_size, epochs)
        return cls(
            sampling_rate=rate,
            steps_per_round=steps,
            rounds=rounds,
            noise_multiplier=noise_for(epsilon, rate, steps * rounds, delta),
            delta=delta,
        )

    @classmethod
    def without_steps(cls, delta: float) -> Self:
        """Return a placeholder DP-SGD plan with zero rounds and steps, which allows no training."""
        return cls(
            sampling_rate=0.0, steps_per_round=0, rounds=0, noise_multiplier=0.0, delta=delta
        )

    def epsilon_after(self, rounds: int) -> float:
        steps = rounds * self.steps_per_round
        return epsilon_of(self.noise_multiplier, self.sampling_rate, steps, self.delta)


def sampling_for(rows: int, batch_size: int, epochs: int) -> tuple[float, int]:
    """Return DP-SGD's probability of sampling each row in a step, and its steps per round."""
    batch_size = min(batch_size, rows)
    return batch_size / rows, math.ceil(epochs * rows / batch_size)


def in_pieces(rows: Array, seeds: Array, most_rows: int) -> Iterator[tuple[Array, Array]]:
    """Split a sample of rows and their seeds into the fewest, about equal, pieces that fit."""
    pieces = math.ceil(len(rows) / most_rows)
    for piece in range(pieces):
        yield rows[piece::pieces], seeds[piece::pieces]


@dataclass(frozen=True)
class DpSgd:
    """One round of DP-SGD: it samples rows, adds noise to their clipped gradients, and steps."""

    plan: Plan
    rows: int
    """The number of training rows at the site. DP-SGD treats it as public."""
    usable_rows: int
    """The number of the site's rows that DP-SGD can sample, which excludes rows of classes that the
    job lacks. Unlike `rows`, this number must not be revealed to the aggregator."""
    clip: float
    """The clipping norm: the largest Euclidean norm of one row's gradient, over all tensors."""
    random: SecretRandom
    charge: Callable[[], object] = lambda: None
    """Records the round's cost in the privacy ledger. `run` calls it before it reads any row."""
    _non_finite: list[int] = field(default_factory=list, init=False)

    def count_non_finite(self, rows: int) -> None:
        """Note, for the site's own log, that a sum has left out so many gradients as not finite."""
        self._non_finite.append(rows)

    def run(self, clipped_sum: SumClippedGradients, apply: Callable[[list[Array]], object]) -> None:
        """Run one round's DP-SGD steps: sample rows, add noise to their gradients, and apply them.

        A row for which `clipped_sum` raises adds nothing, whatever the exception. To refuse a round
        at no cost, raise before calling this method, or when `clipped_sum` is first called, which
        is without rows.

        Args:
            clipped_sum: A function that takes row indices, possibly none, and a seed for each row's
                random layers. It returns the sum of those rows' gradients, as one array per
                trainable tensor. Each row's gradient must be clipped to the norm `clip`, or be zero
                if it is not finite, and must depend on no other row. The function tells
                `count_non_finite` of those that are not finite, and must not change the model.
            apply: A function that takes one optimiser step with the noised gradients.
        """
        plan = self.plan
        deviation = plan.noise_multiplier * self.clip
        # Divide by the expected batch size, since the actual one shows whether a row was taken.
        expected_rows = plan.sampling_rate * self.rows
        row_sums = _RowSums(clipped_sum)
        self.charge()
        for _ in range(plan.steps_per_round):
            taken = self.random.sample(self.usable_rows, plan.sampling_rate)
            gradients = []
            seeds = self.random.seeds(len(taken))
            for total in row_sums.of(taken, seeds):
                noise = deviation * self.random.normal(total.size).reshape(total.shape)
                # Rounded only after the addition, so that the low bits do not show the sum.
                gradients.append(np.asarray((total + noise) / expected_rows, total.dtype))
            apply(gradients)
        if failures := row_sums.failures:
            logger.warning(
                "The model raised for %d rows, so it has not learnt from them. For row %d: %s.",
                *(len(failures), *min(failures.items())),
            )
        self._warn_of_non_finite()

    def _warn_of_non_finite(self) -> None:
        if count := sum(self._non_finite):
            logger.warning(
                "%d gradients of single rows are not finite, so the model learns nothing from "
                "them. %s",
                *(count, _NON_FINITE_REMEDY),
            )


class DryRun(DpSgd):
    """A trial of DP-SGD that computes every training row's gradient, but does not update the model.

    It raises `InputError` if the model fails on a row, for example because the row's label exceeds
    the model's number of outputs, or if no row has a finite gradient.
    """

    def __init__(self, rows: int, clip: float) -> None:
        super().__init__(Plan.without_steps(0.0), rows, rows, clip, SecretRandom(bytes(32)))

    def run(self, clipped_sum: SumClippedGradients, apply: Callable[[list[Array]], object]) -> None:
        row_sums = _RowSums(clipped_sum)
        for start in range(0, self.rows, _ROWS_TRIED_AT_ONCE):
            rows = np.arange(start, min(start + _ROWS_TRIED_AT_ONCE, self.rows))
            row_sums.of(rows, self.random.seeds(len(rows)))
            if row_sums.refusal:
                raise row_sums.refusal
            if row_sums.failures:
                row, cause = min(row_sums.failures.items())
                raise InputError(
                    f"the model fails on row {row} (counting from 0), and would learn nothing from "
                    f"such rows: {cause}. Check that the labels match the model's outputs. "
                    "Classes are numbered from 0."
                )
        if 0 < self.rows == sum(self._non_finite):
            raise InputError(
                "no row has a finite gradient, so the model would learn only noise. "
                + _NON_FINITE_REMEDY
            )
        self._warn_of_non_finite()


class _RowSums:
    """Sums rows' clipped gradients, and skips each row for which the model raises an exception.

    Failing the round instead would leak data: the aggregator could choose weights or
    hyperparameters that make one particular row raise, to test for that row.
    """

    def __init__(self, clipped_sum: SumClippedGradients) -> None:
        self._clipped_sum = clipped_sum
        # The backend gets no empty sample later, since an error would then show that it was empty.
        empty = clipped_sum(np.empty(0, np.intp), np.empty(0, np.int32))
        self._zeros = [np.zeros(each.shape, each.dtype) for each in empty]
        self.failures: dict[int, str] = {}
        """The cause of the error of each row that was skipped, by the row's number."""
        self.refusal: InputError | None = None
        """The first of sedna_like's own errors that a row has raised. It names its remedy."""

    def of(self, rows: Array, seeds: Array) -> Sequence[Array]:
        if not len(rows):
            return self._zeros
        try:
            return self._clipped_sum(rows, seeds)
        except (Exception, SystemExit) as error:
            if isinstance(error, InputError):
                self.refusal = self.refusal or error
            if len(rows) == 1:
                self.failures[int(rows[0])] = cause_of(error)
                return self._zeros
        halves = [self.of(rows[half::2], seeds[half::2]) for half in (0, 1)]
        return [first + second for first, second in zip(*halves, strict=True)]


class PrivateTraining(Protocol):
    """What a backend supplies for DP-SGD: a built estimator together with its site's rows."""

    @property
    def rows(self) -> int: ...

    def content(self) -> Iterable[Array]:
        """Yield the inputs, targets and sample weights of the site's training rows.

        Their hash goes into the seed of the DP-SGD noise, so that different data gets different
        noise.
        """

    def train(self, steps: DpSgd, hyperparameters: Mapping[str, Any]) -> None:
        """Train the model for one round with DP-SGD, by calling `steps.run`.

        An implementation must not use the training rows in any other way, or the privacy guarantee
        fails. Nothing is charged for an error that is raised before `steps.run`, so such an error
        must depend on no row. `hyperparameters` are the round's usual ones, without `batch_size`,
        `epochs` and `seed`.
        """
