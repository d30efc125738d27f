"""Present metrics to a reader: the worst site, values with intervals, and a table by class."""

import re
from collections.abc import Mapping, Sequence

from sedna_like.errors import printable
from sedna_like.metrics.formulas import FORMULAS
from sedna_like.metrics.intervals import Interval
from sedna_like.metrics.statistics import Statistics, class_of

_LOWER_IS_BETTER = re.compile(
    r"loss|error|entropy|divergence|hinge|perplexity|(?<![a-z])(r?ms|ma|map|msl)e(?![a-z])"
)
_HIGHER_IS_BETTER = re.compile(
    r"accuracy|precision|recall|sensitivity|specificity|concordance"
    r"|(?<![a-z])(acc|auc|f1|r2|iou|dice)(?![a-z])"
)


def worst_sites(
    values: Mapping[str, Mapping[str, float]],
    intervals: Mapping[str, Mapping[str, Interval]],
    goal: str,
) -> dict[str, str]:
    """Map each metric to the site that is clearly the worst in it, if there is such a site.

    That site's whole confidence interval is worse than the interval of every other site that has a
    value. Any smaller difference could be chance, as could one between values without intervals.

    Args:
        values: Each site's metrics, by site.
        intervals: The intervals of those metrics that have one, by site.
        goal: The job's `best_metric`, which may say that a lower value is better.
    """
    worst = {}
    for name in sorted({name for own in intervals.values() for name in own}):
        # A site without an interval could be anywhere.
        ends = {s: intervals[s].get(name, (0, 1)) for s, own in values.items() if name in own}
        if goal == f"min:{name}":
            ends = {site: (-high, -low) for site, (low, high) in ends.items()}
        ranked = sorted(ends, key=ends.__getitem__)
        if len(ranked) > 1 and ends[ranked[0]][1] < ends[ranked[1]][0]:
            worst[name] = ranked[0]
    return worst


def with_interval(value: float, interval: Interval | None) -> str:
    """Format a metric's value, as "0.812 (0.774 to 0.851)" if it has a confidence interval."""
    return f"{value:.3f} ({interval[0]:.3f} to {interval[1]:.3f})" if interval else f"{value:.4g}"


def direction(name: str, statistics: Mapping[str, Statistics], goal: str = "") -> int:
    """Return 1 if a higher value of a metric is better, -1 if lower is, or 0 if unknown."""
    whole = re.sub(r"/\d+\Z", "", name)
    if goal in (f"max:{name}", f"min:{name}"):
        return 1 if goal.startswith("max:") else -1
    if whole in statistics and statistics[whole].formula != "mean":
        formula = FORMULAS.get(statistics[whole].formula)
        return formula.direction if formula else 0
    if _LOWER_IS_BETTER.search(whole.lower()):
        return -1
    return 1 if _HIGHER_IS_BETTER.search(whole.lower()) else 0


def by_class(
    metrics: Mapping[str, float], classes: Sequence[str], intervals: Mapping[str, Interval] = {}
) -> list[list[str]]:
    """Lay out per-class metrics as a table of strings: a header, then one row for each class."""
    columns: dict[str, dict[int, str]] = {}
    for name, value in metrics.items():
        if split := class_of(name, metrics):
            columns.setdefault(split[0], {})[split[1]] = with_interval(value, intervals.get(name))
    rows = [["Class", *map(printable, columns)]]
    for index in sorted({index for column in columns.values() for index in column}):
        label = printable(classes[index]) if index < len(classes) else str(index)
        rows.append([label, *(column.get(index, "") for column in columns.values())])
    return rows


def class_names(count: int, classes: Sequence[str]) -> list[str]:
    """Return a display name for each of `count` classes.

    These are the names in `classes` if it has exactly `count`, and otherwise the class numbers.
    """
    return [
        printable(str(name), 32) for name in (classes if len(classes) == count else range(count))
    ]
