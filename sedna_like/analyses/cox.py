"""`Cox`: proportional hazards regression, stratified by site.

Cox, "Regression models and life-tables", 1972. Ties are handled as in Efron, "The efficiency of
Cox's likelihood function for censored data", 1977.
"""

from dataclasses import dataclass

import numpy as np

from sedna_like.analyses import groups
from sedna_like.analyses.fitted import times_and_events
from sedna_like.analyses.moments import Moments
from sedna_like.analyses.newton import Derivatives, NewtonFit
from sedna_like.data import Schema
from sedna_like.errors import InputError
from sedna_like.weights.layout import Array

_SHIFT = 100
"""A risk set's hazards are scaled by e to a multiple of this, so that their sum fits a float."""


@dataclass(frozen=True, kw_only=True)
class Cox(NewtonFit):
    """Fits hazard ratios. The label is the time, and the event as 1, or 0 if the row is censored.

    Each site has a baseline hazard of its own, so rows are compared only within a site, and no time
    leaves it. The table is that of `Regression` without an intercept, and `exp(coef)` is a hazard
    ratio. The model predicts a risk score: the log hazard, up to a constant.
    """

    labels = ("time", "event")
    _has_intercept = False
    _constant = "constant within each site"

    def _outcome(self, y: Array) -> Array:
        return times_and_events(y)[1].astype(np.float64)

    def _start(self, schema: Schema, found: Moments, min_count: int) -> tuple[str, list[float]]:
        if not (events := round(found.mean[-1] * found.count[-1])):
            raise InputError("There are no events: every row is censored. Check the event column.")
        groups.check_enough(events, "events", min_count)
        return "cox", []

    def _derivatives(self, x: Array, y: Array, coefficients: Array) -> Derivatives:
        order = np.argsort(-y[:, 0], kind="stable")
        x, (times, is_event) = x[order] - x.mean(axis=0), times_and_events(y[order])
        # With the latest time first, the rows at risk at a time are all those up to its last.
        last, events = np.searchsorted(-times, -times, "right") - 1, np.flatnonzero(is_event)
        scores = x @ coefficients
        shifts = np.rint(np.maximum.accumulate(scores)[last] / _SHIFT) * _SHIFT
        hazards, last = np.exp(scores - shifts), last[events]
        weighted = np.c_[hazards, x * hazards[:, None]]
        _, starts, tie, sizes = np.unique(last, True, True, True)
        # The k-th of d tied events has k/d of their hazards taken out of its risk set.
        shares = (np.arange(len(events)) - starts[tie]) / sizes[tie]
        tied = np.add.reduceat(weighted[events], starts)[tie]
        sums = _running_sums(weighted, shifts)[last] - shares[:, None] * tied
        totals, means = sums[:, 0], sums[:, 1:] / sums[:, :1]
        # Summing each row's part in all risk sets first avoids a matrix for each event.
        parts = _running_sums(np.bincount(last, 1 / totals, len(x))[::-1], -shifts[::-1])[::-1]
        parts[events] -= np.bincount(tie, shares / totals)[tie]
        return Derivatives(
            2 * (np.log(totals) - (scores - shifts)[events]).sum(),
            (x[events] - means).sum(axis=0),
            (x.T * (hazards * parts)) @ x - means.T @ means,
        )


def _running_sums(values: Array, shifts: Array) -> Array:
    """Return the cumulative sums of `values`. Each row is in units of e to its rising shift."""
    sums = values.astype(np.float64)
    starts = np.unique(shifts, return_index=True)[1]
    for start, end in zip(starts, [*starts[1:], len(sums)], strict=True):
        if start:
            sums[start] += sums[start - 1] * np.exp(shifts[start - 1] - shifts[start])
        sums[start:end] = sums[start:end].cumsum(axis=0)
    return sums
