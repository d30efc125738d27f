"""Read the models that a job has stored."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from sedna_like.settings.checks import check_name
from sedna_like.storage.locations import open_store
from sedna_like.storage.records import EvaluationRecord, Manifest
from sedna_like.storage.round_store import RoundStore
from sedna_like.storage.rounds import (
    loadable_manifests,
    read_round,
    readable_baselines,
    readable_evaluation,
)
from sedna_like.storage.sites import means_of_sites, site_metrics, worst_sites_in
from sedna_like.weights.layout import Array
from sedna_like.weights.packing import PackedModel


@dataclass(frozen=True, eq=False, kw_only=True)
class Checkpoint:
    """The global model after one round, and who made it."""

    round: int
    """The round's number. Round 0 is the starting model."""
    weights: list[Array] = field(repr=False)
    """NumPy arrays, in the order of the estimator's `get_weights()`."""
    workers: dict[str, int]
    """The samples of each worker whose update counted."""
    rejected: dict[str, str]
    """The reason for each worker whose update did not."""
    train_metrics: dict[str, float]
    """What the workers' `train` reported, over all their rows. `recall/0` is one class's value."""
    eval_metrics: dict[str, float]
    """The same for `evaluate` on this model. Empty if no worker has evaluated it."""
    site_train_metrics: dict[str, dict[str, float]] = field(default_factory=dict, repr=False)
    """Each worker's own `train_metrics`."""
    site_eval_metrics: dict[str, dict[str, float]] = field(default_factory=dict, repr=False)
    """Each worker's own `eval_metrics`, less those that its rows leave undefined."""
    worst_sites: dict[str, str] = field(default_factory=dict)
    """The worker with the worst value of each of `eval_metrics`, where that is known."""
    eval_means_of_sites: tuple[str, ...] = ()
    """Those of `eval_metrics` that are not pooled, but means of the workers' bare numbers."""
    baselines: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict, repr=False)
    """From `simulate(baselines=True)`, each site's metrics: `baselines["alone"][site]`, and the
    same for "federated" and "pooled"."""
    _schema: dict[str, Any] = field(default_factory=dict, repr=False)


class Checkpoints:
    """The stored rounds of a job, which may still be running. This only reads.

    Args:
        store: The aggregator's `store`: a folder, file:// or s3://bucket/prefix.
        job: The job's name.
    """

    def __init__(self, store: str | Path, job: str) -> None:
        check_name(job, "job")
        self._round_store = RoundStore(open_store(store), job)

    def rounds(self) -> list[int]:
        """List the rounds whose model is still stored, ascending."""
        return [manifest.round for manifest in loadable_manifests(self._round_store)]

    def load(self, round: int | Literal["best"] | None = None) -> Checkpoint:
        """Return a round, having checked its bytes against their digest.

        Args:
            round: Its number, or "best" by the job's `best_metric`. By default, the last.

        Raises:
            InputError: There is no such round.
            DamagedError: Its model was pruned, or is not as it was written.
        """
        manifest, model = read_round(self._round_store, round)
        stored = checkpoint_of(manifest, model, readable_evaluation(self._round_store, manifest))
        return replace(stored, baselines=readable_baselines(self._round_store, manifest))


def checkpoint_of(
    manifest: Manifest, model: PackedModel, evaluation: EvaluationRecord | None
) -> Checkpoint:
    return Checkpoint(
        round=manifest.round,
        weights=model.weights(),
        workers=manifest.samples,
        rejected=manifest.rejected,
        _schema=manifest.schema,
        train_metrics=manifest.metrics,
        eval_metrics=evaluation.metrics if evaluation else {},
        site_train_metrics=site_metrics(manifest),
        site_eval_metrics=site_metrics(evaluation),
        worst_sites=worst_sites_in(manifest, evaluation),
        eval_means_of_sites=means_of_sites(evaluation),
    )
