"""Present metrics to a reader: the site with the worst value, and a table of values by class."""

import re
from collections.abc import Mapping, Sequence

from sedna_like.errors import printable
from sedna_like.metrics.formulas import FORMULAS
from sedna_like.metrics.statistics import Statistics, class_of

_LOWER_IS_BETTER = re.compile(
    r"loss|error|entropy|divergence|hinge|perplexity|(?<![a-z])(r?ms|ma|map|msl)e(?![a-z])"
)
_HIGHER_IS_BETTER = re.compile(
    r"accuracy|precision|recall|sensitivity|specificity|(?<![a-z])(acc|auc|f1|r2|iou|dice)(?![a-z])"
)


def worst_sites(
    by_site: Mapping[str, Mapping[str, float]], statistics: Mapping[str, Statistics], goal: str
) -> dict[str, str]:
    """Map each metric that several sites report to the site with the worst value.

    Whether higher is better is taken from the job's `goal`, or else the metric's formula, or else
    its name. A metric is left out if none of them tells.
    """
    columns: dict[str, dict[str, float]] = {}
    for site in sorted(by_site):
        for name, value in by_site[site].items():
            columns.setdefault(name, {})[site] = value
    return {
        name: (min if way > 0 else max)(values, key=values.__getitem__)
        for name, values in sorted(columns.items())
        if len(values) > 1 and (way := direction(name, statistics, goal))
    }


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


def by_class(metrics: Mapping[str, float], classes: Sequence[str]) -> list[list[str]]:
    """Lay out per-class metrics as a table of strings: a header, then one row for each class."""
    columns: dict[str, dict[int, str]] = {}
    for name, value in metrics.items():
        if split := class_of(name, metrics):
            columns.setdefault(split[0], {})[split[1]] = f"{value:.4g}"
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
