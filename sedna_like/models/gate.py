"""Conditions on metrics that a model must meet before it is promoted or exported."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sedna_like.data.names import listed
from sedna_like.errors import InputError, printable
from sedna_like.metrics.statistics import class_of, without_class_values

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?"
_CONDITION = re.compile(
    rf"(?P<metric>[^<>]*[^<>\s])\s*(?P<sign>[<>])=\s*"
    rf"(?:(?P<number>-?{_NUMBER})|base\s*(?P<margin>[-+]\s*{_NUMBER})?)"
)
_ROUNDING = 1e-9


@dataclass(frozen=True)
class _Condition:
    """One requirement on a model's metric, such as "accuracy>=0.9" or "loss<=base+0.01".

    Its bound is either a fixed number, or the baseline model's value ("base") plus a margin.
    """

    metric: str
    is_floor: bool
    bound: float
    is_relative: bool

    @classmethod
    def parse(cls, text: object) -> "_Condition":
        match = _CONDITION.fullmatch(text.strip()) if isinstance(text, str) else None
        if match is None:
            raise InputError(
                f"{listed([str(text)])} is not a condition. Write such as 'accuracy>=0.9', "
                "'loss<=base' or 'recall/*>=base-0.01', in quotes."
            )
        bound = "".join((match["number"] or match["margin"] or "0").split())
        return cls(match["metric"], match["sign"] == ">", float(bound), not match["number"])


class Gate:
    """A quality gate: conditions on metrics that a model must meet to be promoted or exported.

    Examples are "accuracy>=0.9" and "recall/*>=base", where "base" is the baseline model's value.
    """

    def __init__(self, require: Sequence[str]) -> None:
        if isinstance(require, str):
            raise InputError(f"require is {require!r}. Give a list of conditions, even for one.")
        self._conditions = [_Condition.parse(text) for text in require]

    def __bool__(self) -> bool:
        return bool(self._conditions)

    def check_applies(self, base: Mapping[str, float], classes: Sequence[str]) -> None:
        """Raise `InputError` if one of the quality gate's conditions cannot be checked.

        That is the case if it names a metric that `base`, the baseline model's metrics, lacks, or a
        class of which the data has no rows.
        """
        for condition in self._conditions:
            _names_in(condition.metric, base, classes)
            stem, _, which = condition.metric.rpartition("/")
            # A class has a recall exactly if the data has rows of it.
            unseen = [
                c for n, c in enumerate(classes) if not {f"{stem}/{n}", f"recall/{n}"} & base.keys()
            ]
            if which == "*" and unseen:
                raise InputError(
                    f"The data has no rows of {listed(unseen)}, so {printable(stem)}/* cannot be "
                    "checked. Add such rows, or write a condition for each class that it has."
                )

    def names(self, base: Mapping[str, float], classes: Sequence[str]) -> set[str]:
        """Return the names of the metrics that the quality gate's conditions refer to.

        A pattern such as "recall/*" is expanded to the per-class names, such as "recall/2", that
        occur in `base`, the baseline model's metrics.
        """
        return {name for each in self._conditions for name in _names_in(each.metric, base, classes)}

    def unmet(
        self, base: Mapping[str, float], candidate: Mapping[str, float], classes: Sequence[str]
    ) -> list[str]:
        """Return a message for each condition that the `candidate` model's metrics fail.

        `base` holds the baseline model's metrics. A metric that the candidate lacks fails.
        """
        failures = []
        for condition in self._conditions:
            for name in _names_in(condition.metric, base, classes):
                value = candidate.get(name, math.nan)
                bound = condition.bound + (base[name] if condition.is_relative else 0)
                if not (value - bound if condition.is_floor else bound - value) >= -_ROUNDING:
                    side = "below" if condition.is_floor else "above"
                    title = _title(name, base, classes)
                    failures.append(printable(f"{title} is {value:.4g}, {side} {bound:.4g}"))
        return failures


def _names_in(metric: str, measured: Mapping[str, float], classes: Sequence[str]) -> list[str]:
    """Return the keys of `measured` that the pattern `metric` selects. Raise if there are none.

    The pattern is a metric ("accuracy"), a metric of one class ("recall/cat"), or a metric of every
    class ("recall/*").
    """
    stem, _, which = metric.partition("/")
    if which == "*":
        names = [name for name in measured if (class_of(name, measured) or [None])[0] == stem]
    else:
        name = f"{stem}/{classes.index(which)}" if which in classes else metric
        names = [name] if name in measured else []
    if not names:
        raise InputError(
            f"A condition names {listed([metric])}, but the data gives only "
            f"{printable(', '.join(without_class_values(measured)))}. Name one of these. For "
            "METRIC/CLASS, the data needs rows of that class."
        )
    return names


def _title(name: str, measured: Mapping[str, float], classes: Sequence[str]) -> str:
    metric, number = class_of(name, measured) or (name, len(classes))
    return f"{metric}/{classes[number]}" if number < len(classes) else name
