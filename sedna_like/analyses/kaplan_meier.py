"""`KaplanMeier`: survival curves with their intervals, and the log-rank test.

Kaplan and Meier, "Nonparametric estimation from incomplete observations", 1958.
"""

import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import numpy as np

from sedna_like.analyses import groups
from sedna_like.analyses.base import Analysis, Result, SiteRows
from sedna_like.analyses.distributions import Z_95, chi_squared_tail
from sedna_like.analyses.fitted import times_and_events
from sedna_like.analyses.ranks import count_below
from sedna_like.data import Schema
from sedna_like.errors import InputError
from sedna_like.weights.layout import Array

if TYPE_CHECKING:
    import pandas as pd

MAX_CELLS = 100_000
_DEFAULT_CELLS = 2000
_POWERS = np.ldexp(1.0, np.arange(-40, 100))
_PATIENCE = 4
"""A step waits for enough censored rows until it has this many times `min_count` events."""


class ExtentRequest(msgspec.Struct, frozen=True, tag="extent"):
    """A request for the number of times below each power of two, and below infinity."""


class GridRequest(msgspec.Struct, frozen=True, tag="grid"):
    """A request for each group's censored rows and events, at each multiple of `step`."""

    step: Annotated[float, msgspec.Meta(gt=0)]
    cells: Annotated[int, msgspec.Meta(ge=1, le=MAX_CELLS)]


@dataclass(frozen=True, kw_only=True)
class KaplanMeier(Analysis):
    """Estimates the share of rows that survive each time. The label is the time and the event.

    The table has a row for each step of the curve, at the time at which it ends: `at_risk` at its
    start, its `events`, the `survival` after it, and the `low` and `high` ends of Greenwood's 95%
    interval on the log-log scale. Steps are joined so that none reveals fewer rows than the largest
    `min_count`.
    """

    step: float | None = None
    """Times are rounded up to a multiple of this. By default it is a power of ten, of which the
    longest time has 100 to 2,000."""
    by: str | None = None
    """A text column. Its values and `all` each get a curve, and a log-rank test compares them."""

    Request = ExtentRequest | GridRequest
    labels = ("time", "event")
    takes_gaps = True
    summed = "the events and the censored rows of each group, on a grid of times"

    def __post_init__(self) -> None:
        step = self.step
        if step is not None and not (isinstance(step, int | float) and 0 < step < math.inf):
            raise InputError(f"step is {step!r}. Give a time above 0, in the unit of the data.")

    def max_queries(self, schema: Schema) -> int:
        return 2

    def zeros(self, request: Any, schema: Schema) -> Array:
        if isinstance(request, ExtentRequest):
            return np.zeros(len(_POWERS) + 1, np.uint32)
        if self.step not in (None, request.step) or request.cells > self._most_cells:
            raise ValueError("its grid is not that of the setting step")
        return np.zeros((len(groups.groups_of(schema, self.by)) + 1, 2, request.cells), np.uint32)

    def sums(self, rows: SiteRows, request: Any) -> Array:
        times, events = times_and_events(rows.y)
        if isinstance(request, ExtentRequest):
            return count_below(times, np.r_[_POWERS, np.inf])
        # In floats, 0.07 / 0.01 is a little above 7.
        cells = np.minimum(np.ceil(times / request.step - 1e-9), request.cells - 1).astype(np.intp)
        cells += request.cells * events
        members = groups.members(rows, groups.groups_of(rows.schema, self.by))
        counts = [np.bincount(cells[each], minlength=2 * request.cells) for each in members]
        return np.reshape(counts, (len(members), 2, -1))

    def steps(self, schema: Schema, min_count: int) -> Generator[Any, Any, Result]:
        import pandas as pd

        names = [*groups.groups_of(schema, self.by), groups.ALL]
        below = yield ExtentRequest()
        longest = float(_POWERS[min(int(np.argmax(below == below[-1])), len(_POWERS) - 1)])
        step = self.step or 10.0 ** math.ceil(math.log10(longest / _DEFAULT_CELLS))
        if longest / step >= MAX_CELLS - 1:
            raise InputError(
                f"With a step of {step:g}, the grid of times would have over {MAX_CELLS:,} points. "
                f"Give a step of at least {2 * longest / MAX_CELLS:.1g}, or none."
            )
        counts = (yield GridRequest(step, math.ceil(longest / step) + 1)).astype(np.int64)
        if not counts[-1, 1].any():
            raise InputError("There are no events: every row is censored. Check the event column.")
        groups.check_enough(counts[-1, 1].sum(), "events", min_count)
        curves = {n: _curve(each, step, min_count) for n, each in zip(names, counts, strict=True)}
        notes: dict[str, float | str] = {"step": step}
        if self.by is None:
            return Result(curves[groups.ALL], notes)
        others = counts[-1] - counts[:-1].sum(axis=0)
        if groups.is_small(np.r_[counts[:-1], others[None]], min_count).any():
            # Each group has joined other steps, and the differences would undo that.
            curves[groups.ALL][["at_risk", "events"]] = np.nan
        compared = counts[:-1][counts[:-1].sum(axis=(1, 2)) >= min_count]
        return Result(pd.concat(curves, names=[self.by]), notes | _log_rank(compared))

    @property
    def _most_cells(self) -> int:
        return MAX_CELLS if self.step else _DEFAULT_CELLS + 2


def _at_risk(leaving: Array) -> Array:
    at_risk: Array = leaving[..., ::-1].cumsum(axis=-1)[..., ::-1]
    return at_risk


def _curve(counts: Array, step: float, min_count: int) -> "pd.DataFrame":
    """Return one group's table. Joining steps leaves the survival at their ends as it is."""
    import pandas as pd

    (censored, events), at_risk = counts, _at_risk(counts.sum(axis=0))
    with np.errstate(all="ignore"):
        survival = np.cumprod(1 - events / np.maximum(at_risk, 1))
        variance = np.cumsum(events / np.maximum(at_risk * (at_risk - events), 1))
        power = np.exp(Z_95 * np.sqrt(variance) / np.where(survival < 1, -np.log(survival), 1))
    steps = np.reshape(list(_joined_steps(censored, events, min_count)), (-1, 3))
    ends = steps[:, 0].astype(np.intp)
    bands = {"survival": survival, "low": survival**power, "high": survival ** (1 / power)}
    columns = {"at_risk": steps[:, 1], "events": steps[:, 2]} | {n: bands[n][ends] for n in bands}
    times = [float(f"{end * step:.15g}") for end in ends]
    return pd.DataFrame(columns, pd.Index(times, float, name="time"))


def _joined_steps(censored: Array, events: Array, min_count: int) -> Iterator[tuple[float, ...]]:
    """Yield each step's last cell, the rows at risk at its start, and its events.

    The events of a step, the rows that are censored between two counts at risk, and the rows that
    are left are each none or at least `min_count`. Where censored rows are too rare to wait for,
    the next count at risk is NaN. The curve ends where no such step is left.
    """
    left, to_censor = int(censored.sum() + events.sum()), int(censored.sum())
    at_risk, happened, unseen = float(left), 0, 0
    for cell in np.flatnonzero(censored + events).tolist():
        happened, unseen = happened + events[cell], unseen + censored[cell]
        left, to_censor = left - events[cell] - censored[cell], to_censor - censored[cell]
        if 0 < happened < min_count or 0 < left < min_count:
            continue
        if not 0 < unseen < min_count:
            yield cell, at_risk, happened
            at_risk, happened, unseen = left, 0, 0
        elif (
            left
            and happened
            and (happened >= _PATIENCE * min_count or unseen + to_censor < min_count)
        ):
            yield cell, at_risk, happened
            at_risk, happened = math.nan, 0


def _log_rank(counts: Array) -> dict[str, float]:
    """Test whether groups with these censored rows and events share one survival curve."""
    events, at_risk = counts[:, 1], _at_risk(counts.sum(axis=1))
    total, everyone = events.sum(axis=0), at_risk.sum(axis=0)
    shares = at_risk / np.maximum(everyone, 1)
    weights = total * (everyone - total) / np.maximum(everyone - 1, 1)
    covariance = np.diag(shares @ weights) - (shares * weights) @ shares.T
    if len(counts) < 2 or not (freedom := int(np.linalg.matrix_rank(covariance, rtol=1e-10))):
        return {}
    excess = events.sum(axis=1) - shares @ total
    statistic = float(excess @ np.linalg.pinv(covariance, rtol=1e-10) @ excess)
    return {"log_rank": statistic, "log_rank_p": chi_squared_tail(statistic, freedom)}
