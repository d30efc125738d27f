"""Summarise a job's stored rounds by metric and by site, for the HTML report."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, Self

from sedna_like.metrics.reporting import with_interval
from sedna_like.metrics.statistics import marked, without_class_values
from sedna_like.storage.best import best_of, find_best
from sedna_like.storage.checkpoints import (
    Checkpoint,
    find_round,
    read_checkpoint,
    read_history,
    samples_by_metric,
)
from sedna_like.storage.records import Contribution
from sedna_like.storage.round_store import RoundStore
from sedna_like.storage.store import open_store

NOT_STORED = "not stored"


class Metric(NamedTuple):
    """Identifies a metric in the HTML report by its stage (training or evaluation) and its name."""

    stage: Literal["Evaluation", "Training"]
    name: str

    def __str__(self) -> str:
        return f"{self.stage} {self.name}"

    def answers_in(self, entry: Checkpoint) -> dict[str, Contribution]:
        """Map each site that reported this metric in the round `entry` to its `Contribution`.

        A contribution is the site's training or evaluation result, with all of its metrics. It
        lacks the value of a metric that the site has only added to a masked sum.
        """
        answers = entry.evaluations if self.stage == "Evaluation" else entry.updates
        return {s: a for s, a in answers.items() if self.name in a.metrics or self.name in a.masked}


class Participation(IntEnum):
    """A site's outcome in one round, such as counted, absent or rejected, for the HTML report."""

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
    """One site's record for the HTML report: how it took part in each round, and its updates."""

    outcomes: dict[int, Participation] = field(default_factory=dict)
    updates: list[Contribution] = field(default_factory=list)
    staleness: list[int] = field(default_factory=list)
    """The age, in rounds, of the global model from which each of the site's updates was trained.

    It is filled in only for an asynchronous job.
    """


@dataclass(frozen=True)
class JobSummary:
    """One job's history, in the form that the report shows."""

    label: str
    history: Sequence[Checkpoint]
    best: Checkpoint | None = None
    """The best round, if the job has a `best_metric` that was reported."""

    @classmethod
    def read(cls, store: str | Path, job: str) -> Self:
        """Read the job that is named `job` in `store`, or in another store if it is STORE/JOB."""
        elsewhere, slash, name = job.rstrip("/").rpartition("/")
        store = elsewhere + slash or store
        history, best = read_history(store, name), None
        if goal := history[-1].settings.get("best_metric"):
            rounds, last = RoundStore(open_store(store), name), history[-1].round
            # Not `Checkpoints.load`, which would download the weights.
            round = find_best(rounds, goal, last).round
            if max(rounds.generations()) > last:
                # The job has gone on, and may have pruned the history's best for a later one.
                round = best_of(rounds, goal, range(last + 1)).round
            if round is not None:
                best = read_checkpoint(rounds, find_round(rounds, round))
        return cls(job, history, best)

    @cached_property
    def chosen(self) -> Checkpoint:
        """The round that the report describes: the best, or else the last that was evaluated."""
        evaluated = [entry for entry in self.history if entry.eval_metrics]
        return self.best or (evaluated or self.history)[-1]

    @cached_property
    def results(self) -> dict[str, str]:
        """The chosen round's evaluation metrics as text, with their intervals.

        AUCs come first, then the others that have an interval, and then the job's `best_metric`. A
        metric that only some sites have reported says how many rows those have.
        """
        entry = self.chosen
        values = without_class_values(entry.eval_metrics)
        goal = (entry.settings.get("best_metric") or "").partition(":")[2]
        aucs = [name for name, sums in entry.statistics.items() if sums.formula == "roc_auc"]
        names = sorted(values, key=lambda n: (n not in aucs, n not in entry.intervals, n != goal))
        total, results = sum(each.samples for each in entry.evaluations.values()), {}
        for name, rows in samples_by_metric(entry.evaluations, names).items():
            text = with_interval(values[name], entry.intervals.get(name))
            share = f", on {rows:,} of {total:,} rows" if 0 < rows < total else ""
            results[name] = marked(text, name in entry.eval_means_of_sites) + share
        return results

    @property
    def stores_site_figures(self) -> bool:
        """Whether the store has each site's counts and metrics, as site-level privacy forbids."""
        return not self.history[-1].settings.get("site_epsilon")

    @cached_property
    def trained(self) -> list[Checkpoint]:
        """The checkpoints of the job's training rounds: all but round 0, the starting model."""
        return [entry for entry in self.history if entry.round]

    @cached_property
    def values(self) -> dict[Metric, dict[int, float]]:
        """Maps each metric to its value over all sites, by round number.

        Per-class metrics, such as the recall of one class, are left out.
        """
        values: dict[Metric, dict[int, float]] = defaultdict(dict)
        for entry in self.history:
            for name, value in without_class_values(entry.eval_metrics).items():
                values[Metric("Evaluation", name)][entry.round] = value
            for name, value in without_class_values(entry.train_metrics).items():
                values[Metric("Training", name)][entry.round] = value
        return dict(values)

    @cached_property
    def means_of_sites(self) -> set[Metric]:
        """The metrics that, in some round, are only an average of the values the sites reported.

        All other metrics were computed exactly, as if on all sites' rows together.
        """
        means = {Metric("Training", name) for e in self.history for name in e.train_means_of_sites}
        return means | {
            Metric("Evaluation", n) for e in self.history for n in e.eval_means_of_sites
        }

    def spread(self, metric: Metric) -> dict[int, list[float]]:
        """Map each round to the list of values that the individual sites reported for `metric`.

        Rounds in which fewer than two sites reported the metric are left out.
        """
        spread = {}
        for entry in self.history:
            answers = metric.answers_in(entry).values()
            values = [each.metrics[metric.name] for each in answers if metric.name in each.metrics]
            if len(values) > 1:
                spread[entry.round] = values
        return spread

    def latest(self, metric: Metric) -> dict[str, Contribution]:
        """Map each site to its latest training or evaluation result that includes `metric`."""
        return {site: a for entry in self.trained for site, a in metric.answers_in(entry).items()}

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
            for name in entry.evaluations:
                sites.setdefault(name, SiteSummary())
            for name, outcome, _ in _left_out(entry.rejected, entry.absent):
                sites[name].outcomes[entry.round] = outcome
        return dict(sorted(sites.items()))

    @cached_property
    def left_out(self) -> dict[tuple[str, Participation, str], list[int]]:
        """The numbers of the rounds from which each worker was left out, grouped by cause.

        Each key is (the worker's name, `REJECTED` or `ABSENT`, the reason as text).
        """
        rounds = defaultdict(list)
        for entry in self.history:
            for case in _left_out(entry.rejected, entry.absent):
                rounds[case].append(entry.round)
            unheard = _left_out(entry._rejected_in_evaluation, entry._absent_in_evaluation)
            for name, outcome, reason in unheard:
                rounds[name, outcome, f"In evaluation: {reason}"].append(entry.round)
        return dict(rounds)

    @cached_property
    def seconds(self) -> dict[int, float]:
        return {e.round: (e.closed_at - e.started_at).total_seconds() for e in self.trained}

    @cached_property
    def uploaded_bytes(self) -> dict[int, float]:
        known = self.trained if self.stores_site_figures else []
        return {e.round: sum(u.uploaded_bytes for u in e.updates.values()) for e in known}


def metrics_of(jobs: Iterable[JobSummary]) -> list[Metric]:
    """List every metric that the given training jobs recorded, the most often recorded first."""
    counts: Counter[Metric] = Counter()
    for job in jobs:
        counts.update({metric: len(values) for metric, values in job.values.items()})
    return sorted(counts, key=lambda metric: (-counts[metric], metric))


def _left_out(
    rejected: dict[str, str], absent: dict[str, str]
) -> Iterator[tuple[str, Participation, str]]:
    yield from ((name, Participation.REJECTED, why) for name, why in rejected.items())
    yield from ((name, Participation.ABSENT, why) for name, why in absent.items())
