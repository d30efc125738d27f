"""A job's audit trail, round by round, without its tensors."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from sedna_like.metrics.statistics import Statistics
from sedna_like.settings.checks import check_name
from sedna_like.storage.locations import open_store
from sedna_like.storage.records import Baselines, Contribution, Metrics, Spent
from sedna_like.storage.round_store import RoundStore
from sedna_like.storage.rounds import (
    no_rounds,
    readable_baselines,
    readable_evaluation,
    readable_manifests,
)
from sedna_like.storage.sites import means_of_sites, worst_sites_in

EACH_SITE = "each site"


@dataclass(frozen=True, kw_only=True)
class RoundHistory:
    """One round's manifest and evaluation, as `history` and the report show them."""

    round: int
    started_at: datetime
    closed_at: datetime
    workers: dict[str, int]
    rejected: dict[str, str]
    absent: dict[str, str]
    train_metrics: Metrics
    eval_metrics: Metrics
    updates: dict[str, Contribution]
    evaluations: dict[str, Contribution]
    settings: dict[str, Any]
    strategy: str
    hyperparameters: dict[str, Any]
    worst_sites: dict[str, str] = field(default_factory=dict)
    train_means_of_sites: tuple[str, ...] = ()
    eval_means_of_sites: tuple[str, ...] = ()
    site_privacy: Spent | None = None
    # Only the last evaluated round has the rest, since statistics can be large.
    baselines: Baselines = field(default_factory=dict)
    classes: tuple[str, ...] = ()
    statistics: dict[str, Statistics] = field(default_factory=dict)
    """The pooled sums behind `eval_metrics`."""


def read_history(store: str | Path, job: str) -> list[RoundHistory]:
    check_name(job, "job")
    round_store = RoundStore(open_store(store), job)
    rounds: list[RoundHistory] = []
    last_evaluated = None
    for manifest in readable_manifests(round_store):
        evaluation = readable_evaluation(round_store, manifest)
        if evaluation and evaluation.metrics:
            last_evaluated = len(rounds), manifest, evaluation
        rounds.append(
            RoundHistory(
                round=manifest.round,
                started_at=manifest.started_at,
                closed_at=manifest.closed_at,
                workers=manifest.samples,
                rejected=manifest.rejected,
                absent=manifest.absent,
                train_metrics=manifest.metrics,
                eval_metrics=evaluation.metrics if evaluation else {},
                updates=manifest.participants,
                evaluations=evaluation.participants if evaluation else {},
                settings=manifest.settings,
                strategy=manifest.strategy,
                hyperparameters=manifest.hyperparameters,
                worst_sites=worst_sites_in(manifest, evaluation),
                train_means_of_sites=means_of_sites(manifest),
                eval_means_of_sites=means_of_sites(evaluation),
                site_privacy=manifest.site_privacy,
            )
        )
    if not rounds:
        raise no_rounds(round_store)
    if last_evaluated:
        index, manifest, evaluation = last_evaluated
        rounds[index] = replace(
            rounds[index],
            baselines=readable_baselines(round_store, manifest),
            classes=tuple(manifest.schema.get("classes", ())),
            statistics=evaluation.statistics or {},
        )
    return rounds


def privacy_spent(history: Iterable[RoundHistory]) -> dict[str, Spent]:
    """Return the latest figure of each kind of differential privacy, by what it protects."""
    spent: dict[str, Spent] = {}
    for entry in history:
        figures = {f"each row of {name}": each.privacy for name, each in entry.updates.items()}
        figures[EACH_SITE] = entry.site_privacy
        spent |= {subject: figure for subject, figure in figures.items() if figure}
    return dict(sorted(spent.items()))
