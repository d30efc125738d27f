"""Metrics under secure aggregation: what a group sums, each site's part, and the total.

Each member signs the names and shapes of its metrics. From those alone, every member and the
aggregator work out the same layout, so the aggregator cannot choose which metrics are summed.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import islice

import msgspec
from msgspec.structs import replace

from sedna_like.errors import printable
from sedna_like.federated.masking import MAX_STATEMENT_BYTES
from sedna_like.federated.masking.ring import mask_sums
from sedna_like.federated.queries import Sums, add_sums
from sedna_like.federated.results import Result, own_value, result_problem
from sedna_like.metrics.formulas import FORMULAS
from sedna_like.metrics.statistics import MAX_SUMS, Statistics
from sedna_like.settings.policy import MASKABLE, SMALLEST_GROUP, SitePolicy

NUMBER_BYTES = 32
"""The width of each masked number, which is a fixed-point integer in units of 2**-128."""
_ONE = 2**128
_LARGEST = 2.0**120  # The sum over a group then fits, too.

Form = Statistics | None
"""A metric's sufficient statistics without their sums, or None if it has only a value."""


class StatedMetrics(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a site signs about its metrics, for the other members of its group. It has no values."""

    forms: dict[str, Form] = {}
    disclosed: tuple[str, ...] = ()
    """The kinds of information that the site also sends unmasked, which can then be subtracted."""
    min_peers: int = SMALLEST_GROUP - 1

    @classmethod
    def of(cls, result: Result, policy: SitePolicy) -> "StatedMetrics":
        """List the metrics of `result` that rest on rows, are finite, and may leave the site."""
        permitted, forms = result.permitted_by(policy), dict[str, Form]()
        for name, value in sorted(permitted.metrics.items()):
            if name in result.statistics and not result.statistics[name].row_count():
                continue
            if (sums := permitted.statistics.get(name)) is None:
                if abs(value * result.samples) < _LARGEST:
                    forms[name] = None
            elif sums.is_valid() and max(map(abs, sums.sums)) < _LARGEST:
                forms[name] = replace(sums, sums=(), class_rows=())
        # Forms with thousands of class weights do not fit in a statement, so they become means.
        for name in sorted(forms, key=lambda name: -len(msgspec.json.encode(forms[name]))):
            if len(msgspec.json.encode(forms)) <= MAX_STATEMENT_BYTES // 2:
                break
            forms[name] = None
        disclosed = tuple(sorted(MASKABLE.intersection(policy.settings.disclose)))
        return cls(forms, disclosed, policy.settings.min_peers)

    @classmethod
    def parse(cls, content: bytes) -> "StatedMetrics":
        """Decode what a site has stated. Raise `ValueError` if it is malformed."""
        try:
            stated = msgspec.json.decode(content or b"{}", type=cls)
        except (msgspec.MsgspecError, RecursionError) as error:
            raise ValueError from error
        forms = filter(None, stated.forms.values())
        if result_problem(0, stated.forms) or not all(map(_is_plausible, forms)):
            raise ValueError
        return stated


class MetricLayout:
    """The metrics that one group sums, and the place of each in the vector that its members mask.

    A metric is summed only if enough members have it for each of them to be hidden. It is summed
    as sufficient statistics if those members' forms agree, and otherwise as a weighted mean.
    """

    def __init__(self, members: Sequence[StatedMetrics]) -> None:
        self.forms: dict[str, Form] = {}
        room = MAX_SUMS
        for name in sorted({name for member in members for name in member.forms}):
            holders = [member for member in members if name in member.forms]
            form = _common_form([holder.forms[name] for holder in holders])
            form = form if _length(form) <= room else None
            if _may_be_summed(form, holders):
                self.forms[name] = form
                room -= _length(form)

    def sums(self, result: Result, stated: StatedMetrics) -> Sums:
        """Return a site's part of the vector, with zeros for what it has not stated.

        The last number is the sum of the others, which reveals a corrupted total.
        """
        numbers: list[float] = []
        for name, form in self.forms.items():
            own: Sequence[float] = ()
            if name in stated.forms and form:
                own = result.statistics[name].sums + result.statistics[name].class_rows
            elif name in stated.forms and abs(value := own_value(result, name)) < math.inf:
                own = result.samples, min(max(result.samples * value, -_LARGEST), _LARGEST)
            numbers += [*own, *[0.0] * (_length(form) - len(own))]
        sums = [round(number * _ONE) for number in numbers]
        return (*sums, sum(sums))

    def total(
        self, masked: Sequence[bytes], self_keys: Iterable[bytes], samples: int
    ) -> Result | None:
        """Add the members' masked vectors, and return the group's result, or None if corrupted."""
        length = sum(map(_length, self.forms.values())) + 1
        if any(len(each) != length * NUMBER_BYTES for each in masked):
            return None
        *sums, check = mask_sums(add_sums(masked, NUMBER_BYTES), NUMBER_BYTES, (), self_keys)
        if add_sums([[sum(sums)]], NUMBER_BYTES) != (check,):
            return None
        numbers, result = (each / _ONE for each in sums), Result(samples, {})
        for stated_name, form in self.forms.items():
            name, found = printable(stated_name), tuple(islice(numbers, _length(form)))
            if form is None:
                if 1 <= found[0] <= samples:
                    result.metrics[name] = found[1] / found[0]
                    result.metric_samples[name] = int(found[0])
                continue
            table, class_rows = found[: -form.shape[-1]], found[-form.shape[-1] :]
            whole = replace(form, sums=table, class_rows=class_rows if any(class_rows) else ())
            if whole.is_valid():
                result.metrics[name], result.statistics[name] = whole.value(), whole
        return result


def _may_be_summed(form: Form, holders: Sequence[StatedMetrics]) -> bool:
    """Return whether a metric's total over the sites `holders` is needed, and hides each part.

    A single hidden part would be the total less the parts that are disclosed. That goes for the
    metric's value too, even if the histograms from which it is pooled all stay hidden.
    """
    peers = max(SMALLEST_GROUP - 1, *(holder.min_peers for holder in holders))
    in_the_sums = {"metrics", "histograms"} if form and form.is_histogram else {"metrics"}
    hidden_sums = sum(not in_the_sums.issubset(holder.disclosed) for holder in holders)
    hidden_values = sum("metrics" not in holder.disclosed for holder in holders)
    return len(holders) > peers and hidden_sums > 1 and hidden_values != 1


def _is_plausible(form: Statistics) -> bool:
    return form.formula in FORMULAS and len(form.shape) in (2, 3) and min(form.shape) > 0


def _common_form(forms: Sequence[Form]) -> Form:
    """Return the form that all `forms` share, with the highest `floor`, or None if they differ."""
    if len({form and form.pooling_key() for form in forms}) > 1 or forms[0] is None:
        return None
    common = max(filter(None, forms), key=lambda form: form.floor)
    return replace(common, is_weighted=any(form and form.is_weighted for form in forms))


def _length(form: Form) -> int:
    """Count a metric's numbers: its table and rows by class, or a weight and a weighted value."""
    return math.prod(form.shape) + form.shape[-1] if form else 2
