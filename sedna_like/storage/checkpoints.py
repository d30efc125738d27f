"""Read what a job has stored."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from sedna_like.errors import DamagedError, InputError
from sedna_like.settings import check_name
from sedna_like.storage.best import Best
from sedna_like.storage.journal import Journal
from sedna_like.storage.locations import open_store
from sedna_like.storage.records import EvaluationRecord, Manifest
from sedna_like.weights.layout import Array
from sedna_like.weights.packing import PackedModel

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False, kw_only=True)
class Checkpoint:
    """The global model after one round. Round 0 is the starting model."""

    round: int
    weights: list[Array] = field(repr=False)
    workers: dict[str, int]
    """The samples of each worker whose update counted."""
    rejected: dict[str, str]
    """The reason for each worker whose update did not."""
    train_metrics: dict[str, float]
    eval_metrics: dict[str, float]
    """Empty if no worker has evaluated this model."""


def checkpoint_of(
    manifest: Manifest, model: PackedModel, evaluation: EvaluationRecord | None
) -> Checkpoint:
    return Checkpoint(
        round=manifest.round,
        weights=model.weights(),
        workers=manifest.samples,
        rejected=manifest.rejected,
        train_metrics=manifest.metrics,
        eval_metrics=evaluation.metrics if evaluation else {},
    )


class Checkpoints:
    """The rounds of `job` in `store`: a folder, file:// or s3://bucket/prefix."""

    def __init__(self, store: str | Path, job: str) -> None:
        check_name(job, "job")
        self._journal = Journal(open_store(store), job)

    def rounds(self) -> list[int]:
        """List the rounds whose model is still stored, ascending."""
        return [manifest.round for manifest in loadable_manifests(self._journal)]

    def load(self, round: int | Literal["best"] | None = None) -> Checkpoint:
        """Return a round: by default the last, or the "best" by the job's `best_metric`.

        Raises `DamagedError` unless its bytes are intact.
        """
        while True:
            manifest = find_manifest(self._journal, round)
            try:
                model = self._journal.model(manifest)
                return checkpoint_of(manifest, model, readable_evaluation(self._journal, manifest))
            except DamagedError:
                # A running job may have pruned it since, in favour of a newer last or best.
                if find_manifest(self._journal, round) == manifest:
                    raise


def no_rounds(journal: Journal) -> InputError:
    return InputError(
        f"There are no rounds in {journal.url()}. Check the store and the job's name."
    )


def find_manifest(journal: Journal, round: int | Literal["best"] | None) -> Manifest:
    generations = journal.generations()
    if not generations:
        raise no_rounds(journal)
    last = max(generations)
    wanted = last if round is None else round
    if wanted == "best":
        goal = journal.manifest(last, generations[last]).settings.get("best_metric")
        best = find_best(journal, str(goal), last).round if goal else None
        if best is None:
            raise InputError(
                f"{journal.url()} has no best round. Give the aggregator a best_metric that the "
                "workers' evaluations report."
            )
        wanted = best
    if wanted not in generations:
        raise InputError(f"There is no round {round!r} in {journal.url()}. The last is {last}.")
    return journal.manifest(wanted, generations[wanted])


def find_best(journal: Journal, goal: str, last: int) -> Best:
    best = Best(goal)
    for manifest in loadable_manifests(journal):
        if manifest.round <= last and (evaluation := readable_evaluation(journal, manifest)):
            best.consider(manifest.round, evaluation.metrics)
    return best


def loadable_manifests(journal: Journal) -> list[Manifest]:
    manifests = list(readable_manifests(journal))
    present = journal.object_keys()
    return [m for m in manifests if all(stored.key in present for stored in m.objects)]


def readable_manifests(journal: Journal) -> Iterator[Manifest]:
    for round, generation in journal.generations().items():
        try:
            yield journal.manifest(round, generation)
        except DamagedError as error:
            logger.warning("%s", error)


def readable_evaluation(journal: Journal, manifest: Manifest) -> EvaluationRecord | None:
    """Damaged metrics are no reason to withhold a model that is intact."""
    try:
        return journal.evaluation(manifest)
    except DamagedError as error:
        logger.warning("%s", error)
        return None
