"""What a job's history says about each metric and each site."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Literal, NamedTuple

from sedna_like.metrics.statistics import without_class_values
from sedna_like.storage.checkpoints import Checkpoint
from sedna_like.storage.records import Contribution, Metrics


class Metric(NamedTuple):
    """One metric of training or of evaluation."""

    stage: Literal["Evaluation", "Training"]
    name: str

    def __str__(self) -> str:
        return f"{self.stage} {self.name}"


class Participation(IntEnum):
    """How a site took part in one round."""

    NOT_ASKED = 0
    COUNTED = 1
    NO_SAMPLES = 2
    ABSENT = 3
    REJECTED = 4

    @property
    def label(self) -> str:
        if self is Participation.NOT_ASKED:
            return "Not asked, or training for a later round"
        return self.name.replace("_", " ").capitalize()


@dataclass
class SiteSummary:
    """One site's outcome in each round, its updates, and its latest metrics."""

    outcomes: dict[int, Participation] = field(default_factory=dict)
    updates: list[Contribution] = field(default_factory=list)
    staleness: list[int] = field(default_factory=list)
    """In a buffered job, how many rounds old the model was from which each update trained."""
    latest: dict[Metric, float] = field(default_factory=dict)


@dataclass(frozen=True)
class JobSummary:
    """One job's history, in the form that the report shows."""

    label: str
    history: Sequence[Checkpoint]

    @cached_property
    def trained(self) -> list[Checkpoint]:
        """The rounds that trained, which leaves out round 0, the starting model."""
        return [entry for entry in self.history if entry.round]

    @cached_property
    def values(self) -> dict[Metric, dict[int, float]]:
        """The job's value of each metric, by round. Per-class values are left out."""
        values: dict[Metric, dict[int, float]] = defaultdict(dict)
        for entry in self.history:
            stages = map(without_class_values, (entry.eval_metrics, entry.train_metrics))
            for metric, value in _staged(*stages):
                values[metric][entry.round] = value
        return dict(values)

    @cached_property
    def means_of_sites(self) -> set[Metric]:
        """The metrics that in some round were only a mean of the sites' values."""
        means = {Metric("Training", name) for e in self.history for name in e.train_means_of_sites}
        return means | {
            Metric("Evaluation", n) for e in self.history for n in e.eval_means_of_sites
        }

    def spread(self, metric: Metric) -> dict[int, list[float]]:
        """Return the sites' own values of a metric, in each round in which two or more gave one."""
        spread = {}
        for entry in self.history:
            answers = entry.evaluations if metric.stage == "Evaluation" else entry.updates
            values = [a.metrics[metric.name] for a in answers.values() if metric.name in a.metrics]
            if len(values) > 1:
                spread[entry.round] = values
        return spread

    @cached_property
    def sites(self) -> dict[str, SiteSummary]:
        sites: dict[str, SiteSummary] = defaultdict(SiteSummary)
        for entry in self.trained:
            for name, update in entry.updates.items():
                site = sites[name]
                site.updates.append(update)
                if entry.settings.get("buffer_size") and update.base is not None:
                    site.staleness.append(entry.round - 1 - update.base)
                site.outcomes[entry.round] = (
                    Participation.COUNTED if update.samples else Participation.NO_SAMPLES
                )
                site.latest.update(_staged({}, update.metrics))
            for name, evaluation in entry.evaluations.items():
                sites[name].latest.update(_staged(evaluation.metrics, {}))
            for name, outcome, _ in _left_out(entry):
                sites[name].outcomes[entry.round] = outcome
        return dict(sorted(sites.items()))

    @cached_property
    def left_out(self) -> dict[tuple[str, Participation, str], list[int]]:
        """The rounds in which each worker was rejected or absent for each reason."""
        rounds = defaultdict(list)
        for entry in self.history:
            for case in _left_out(entry):
                rounds[case].append(entry.round)
        return dict(rounds)

    @cached_property
    def seconds(self) -> dict[int, float]:
        return {e.round: (e.closed_at - e.started_at).total_seconds() for e in self.trained}

    @cached_property
    def uploaded_bytes(self) -> dict[int, float]:
        return {e.round: sum(u.uploaded_bytes for u in e.updates.values()) for e in self.trained}


def metrics_of(jobs: Iterable[JobSummary]) -> list[Metric]:
    """List the metrics, those that were reported most often first."""
    counts: Counter[Metric] = Counter()
    for job in jobs:
        counts.update({metric: len(values) for metric, values in job.values.items()})
    return sorted(counts, key=lambda metric: (-counts[metric], metric))


def _staged(evaluation: Metrics, training: Metrics) -> Iterator[tuple[Metric, float]]:
    yield from ((Metric("Evaluation", name), value) for name, value in evaluation.items())
    yield from ((Metric("Training", name), value) for name, value in training.items())


def _left_out(entry: Checkpoint) -> Iterator[tuple[str, Participation, str]]:
    cases: Mapping[Participation, dict[str, str]] = {
        Participation.REJECTED: entry.rejected,
        Participation.ABSENT: entry.absent,
    }
    for outcome, reasons in cases.items():
        yield from ((name, outcome, reason) for name, reason in reasons.items())
