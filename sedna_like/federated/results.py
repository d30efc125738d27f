"""The sample counts and metrics that workers report: validate, filter and pool them."""

import math
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np

from sedna_like.errors import printable
from sedna_like.metrics.intervals import Interval, intervals
from sedna_like.metrics.statistics import (
    MAX_METRICS,
    MAX_SUMS,
    Statistics,
    add_statistics,
    with_class_values,
)
from sedna_like.settings.policy import SitePolicy
from sedna_like.storage.records import Contribution, Spent
from sedna_like.strategies.strategy import weighted_mean

MAX_SAMPLES = 10**12
MAX_METRIC_NAME = 100


@dataclass(frozen=True)
class Result:
    """The sample count and the metrics of one call to `train` or `evaluate`."""

    samples: int
    metrics: dict[str, float]
    statistics: dict[str, Statistics] = field(default_factory=dict)
    """The additive sums, such as confusion counts, from which metrics are pooled across sites. A
    metric without such sums is averaged over the sites instead."""
    privacy: Spent | None = None
    """The epsilon and delta that the job has spent at this site, if it trains with DP-SGD."""
    metric_samples: dict[str, int] = field(default_factory=dict)
    """In a result that combines several sites, the number of samples behind each metric that only
    some of them have reported. Every other metric rests on all of `samples`."""

    def permitted_by(self, policy: SitePolicy, *, in_the_clear: bool = False) -> "Result":
        """Return this result without the metrics that the site's privacy `policy` forbids sending.

        The statistics from which metrics are computed, such as confusion counts, are filtered too.
        With `in_the_clear`, what may leave only under masks is removed as well.
        """
        withheld = policy.withheld | policy.masked_only if in_the_clear else policy.withheld
        if "metrics" in withheld or not policy.allows("metrics", self.samples):
            return replace(self, metrics={}, statistics={})
        metrics, statistics = dict(self.metrics), {}
        for name, own in self.statistics.items():
            sums = own.with_floor(policy.floor)
            # A small class's counts are confusion matrix cells, and are withheld like histograms.
            shows_few = policy.has_own_floor and own.has_class_below(policy.floor)
            stays = (sums.is_histogram or shows_few) and "histograms" in withheld
            is_too_small = own.row_count() > 0 and not policy.allows("metrics", own.row_count())
            if is_too_small or (stays and sums.is_below_floor):
                del metrics[name]
            elif not stays:
                statistics[name] = sums
        return replace(self, metrics=metrics, statistics=statistics)


def result_problem(samples: int, metrics: Collection[str]) -> str | None:
    """Return an error message if a worker's sample count or metrics exceed the limits, or None."""
    if not 0 <= samples <= MAX_SAMPLES:
        return f"its sample count is {samples}, not from 0 to {MAX_SAMPLES:,}"
    if len(metrics) > MAX_METRICS:
        return f"it has {len(metrics)} metrics, but the limit is {MAX_METRICS}"
    if any(len(name) > MAX_METRIC_NAME for name in metrics):
        return f"a metric's name is longer than {MAX_METRIC_NAME} characters"
    return None


def finite_metrics(metrics: Mapping[str, float]) -> dict[str, float]:
    return {printable(name): value for name, value in metrics.items() if math.isfinite(value)}


def encode_statistics(result: Result) -> bytes:
    return msgspec.json.encode(result.statistics) if result.statistics else b""


def decode_statistics(content: bytes, metrics: Mapping[str, float]) -> dict[str, Statistics]:
    """Decode the JSON statistics, such as confusion counts, that a worker sends with its metrics.

    Return them by metric name, skipping invalid entries. An entry is kept only if its metric has a
    finite value in `metrics`, or was sent as NaN because it comes from too few rows to be shown.
    """
    kept, room = {}, MAX_SUMS
    unreadable = suppress(msgspec.MsgspecError, UnicodeDecodeError, RecursionError)
    with unreadable:
        for name, raw in msgspec.json.decode(content, type=dict[str, msgspec.Raw]).items():
            with unreadable:
                statistics = msgspec.json.decode(raw, type=Statistics)
                if name in metrics and (math.isfinite(metrics[name]) or statistics.is_below_floor):
                    room -= statistics.size
                    if room >= 0 and statistics.is_valid():
                        kept[printable(name)] = statistics
    return kept


def pool_results(results: Iterable[Result | Contribution]) -> Result:
    """Combine several sites' sample counts and metrics into one result for all their rows.

    A metric is computed from the added statistics if every site that reports it gives compatible
    ones. Otherwise it is the mean of the sites' values, weighted by their samples. The result can
    be pooled again.
    """
    given = [result for result in results if result.samples]
    samples = sum(result.samples for result in given)
    metrics, statistics, metric_samples = {}, {}, {}
    for name in sorted({name for result in given for name in result.metrics}):
        sites = [result for result in given if name in result.metrics]
        parts = [site.statistics[name] for site in sites if name in site.statistics]
        if len(parts) == len(sites) and (whole := add_statistics(parts)) and whole.is_valid():
            metrics[name], statistics[name] = whole.value(), whole
        else:
            sites = [site for site in sites if math.isfinite(own_value(site, name))]
            metrics |= mean_metrics((_samples(s, name), {name: own_value(s, name)}) for s in sites)
        if 0 < (count := sum(_samples(site, name) for site in sites)) < samples:
            metric_samples[name] = count
    return Result(samples, metrics, statistics, metric_samples=metric_samples)


def mean_metrics(reports: Iterable[tuple[int, Mapping[str, float]]]) -> dict[str, float]:
    """Average each metric over the (samples, metrics) reports that hold a finite value for it."""
    columns: dict[str, list[tuple[float, float]]] = {}
    for samples, metrics in reports:
        for name, value in metrics.items():
            if samples > 0 and math.isfinite(value):
                columns.setdefault(name, []).append((samples, value))
    tables = {name: np.array(pairs, np.float64) for name, pairs in sorted(columns.items())}
    return {name: float(weighted_mean(t[:, 1:], t[:, 0])[0]) for name, t in tables.items()}


def metrics_to_store(
    answers: Mapping[str, Contribution], masked_totals: Iterable[Result] = ()
) -> tuple[dict[str, Contribution], dict[str, float], dict[str, Statistics]]:
    """Return a round's per-site results, overall metrics and pooled statistics, for storing.

    `masked_totals` are the results of the groups of a job with secure aggregation. A value that a
    site has also disclosed is counted only there.
    """
    unmasked = (
        replace(each, metrics={n: x for n, x in each.metrics.items() if n not in each.masked})
        for _, each in sorted(answers.items())
    )
    whole = pool_results([*masked_totals, *unmasked])
    sites = {name: _without_statistics(answer) for name, answer in answers.items()}
    hidden = {name for name, sums in whole.statistics.items() if sums.is_below_floor}
    metrics = {name: value for name, value in whole.metrics.items() if name not in hidden}
    sums = {n: each.without_row_counts() for n, each in whole.statistics.items() if n in metrics}
    return sites, with_class_values(metrics, whole.statistics), sums


def _without_statistics(answer: Contribution) -> Contribution:
    own = {name: own_value(answer, name) for name in answer.metrics}
    defined = {name: value for name, value in own.items() if math.isfinite(value)}
    return replace(
        answer,
        metrics=with_class_values(defined, answer.statistics),
        undefined=tuple(sorted(own.keys() - defined.keys())),
        statistics={},
        # An answer with weights is from training, whose metrics are no estimate for new rows.
        intervals={} if answer.digest else _own_intervals(answer, defined),
    )


def _own_intervals(answer: Contribution, shown: Collection[str]) -> dict[str, Interval]:
    """Return the confidence intervals of the metrics `shown`, from a site's own sums.

    An interval tells how many rows are behind a value, and so how many are not. It is left out if
    either number, or the size of a class, is below the site's `min_count`.
    """
    statistics = {n: s for n, s in answer.statistics.items() if n in shown}
    found = intervals(statistics, {name: _samples(answer, name) for name in statistics})
    return {
        name: found[name]
        for name, sums in statistics.items()
        if name in found
        and not sums.has_class_below(sums.floor)
        and not any(0 < _samples(answer, name) - rows < sums.floor for rows in sums.class_rows)
    }


def _samples(site: Result | Contribution, name: str) -> int:
    """Return the number of samples behind one site's or relay's value of the metric `name`."""
    return site.metric_samples.get(name, site.samples)


def own_value(site: Result | Contribution, name: str) -> float:
    """Return one site's value of the metric `name`, or NaN if it has no value that may be shown.

    That is so if the metric comes from too few rows to stay private, or is undefined. For example,
    the recall of a site without positive examples is NaN, although Keras reports it as 0.
    """
    statistics = site.statistics.get(name)
    if statistics and statistics.is_below_floor:
        return math.nan
    return statistics.value(undefined=math.nan) if statistics else site.metrics[name]
