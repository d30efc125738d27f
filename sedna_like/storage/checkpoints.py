"""Read what a job has stored: each round's model, metrics and audit trail."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from sedna_like.errors import DamagedError, InputError, SednaLikeError, printable
from sedna_like.metrics.intervals import CalibrationPoint, Interval, calibration, intervals
from sedna_like.metrics.reporting import worst_sites
from sedna_like.metrics.statistics import Statistics
from sedna_like.settings.checks import check_name
from sedna_like.storage.analysis_record import AnalysisRecord
from sedna_like.storage.best import follow_job
from sedna_like.storage.job_record import JobRecord, RecordLog
from sedna_like.storage.records import (
    Contribution,
    EvaluationRecord,
    Manifest,
    Spent,
    means_of_sites,
)
from sedna_like.storage.round_store import RoundStore, unless_damaged
from sedna_like.storage.store import open_store
from sedna_like.weights.layout import Array, Layout
from sedna_like.weights.packing import PackedModel

if TYPE_CHECKING:
    import pandas as pd

EACH_SITE = "each site"


class _LazyWeights:
    """The descriptor of `Checkpoint.weights`, which loads the weights on first access.

    It is set to a list of arrays, or to a function that returns one.
    """

    def __set__(self, checkpoint: object, weights: list[Array] | Callable[[], list[Array]]) -> None:
        vars(checkpoint)["weights"] = weights

    def __get__(self, checkpoint: object, _: object = None) -> list[Array]:
        if checkpoint is None:
            raise AttributeError("weights")  # This tells `dataclass` that there is no default.
        if callable(weights := vars(checkpoint)["weights"]):
            weights = vars(checkpoint)["weights"] = weights()
        return weights  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Checkpoint:
    """One round of a job: the global model after it, its metrics, and the workers who made it."""

    round: int
    """The round's number. Round 0 is the starting model."""
    weights: _LazyWeights = _LazyWeights()
    """The global model's weights: NumPy arrays, in the order of the estimator's `get_weights()`.
    Local tensors are left out, and so are frozen ones if the estimator has `upload_frozen` off."""
    workers: dict[str, int]
    """The sample count of each worker whose update was aggregated in this round, by worker name."""
    rejected: dict[str, str]
    """The workers whose updates were refused in this round, each with the reason."""
    train_metrics: dict[str, float]
    """The round's training metrics, over all workers' rows. `recall/0` is the value for class 0."""
    eval_metrics: dict[str, float]
    """This model's evaluation metrics, over all workers' rows. Empty if no worker evaluated it."""
    site_train_metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    """Each worker's own training metrics in this round, by worker name."""
    site_eval_metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    """Each worker's own evaluation metrics, by worker name, less any that are undefined there."""
    worst_sites: dict[str, str] = field(default_factory=dict)
    """The worker that is clearly the worst, for each evaluation metric that has one: its whole
    confidence interval is worse than every other worker's."""
    intervals: dict[str, Interval] = field(default_factory=dict)
    """The 95% confidence interval, as (low, high), of each of `eval_metrics` that has one: a
    proportion such as accuracy, or a ROC AUC, over rows that each count once."""
    train_means_of_sites: tuple[str, ...] = ()
    """The names of the training metrics that are only weighted means of the workers' values, and
    were not computed exactly over all their rows."""
    eval_means_of_sites: tuple[str, ...] = ()
    """The names of the evaluation metrics that are only weighted means of the workers' values, and
    were not computed exactly over all their rows."""
    baselines: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)
    """The metrics by which `simulate(baselines=True)` compares three ways to train. Read them as
    `baselines[way][site]`, where `way` is "alone" (on that site's data only), "federated", or
    "pooled" (on all sites' data in one place)."""
    absent: dict[str, str] = field(default_factory=dict)
    """The workers asked to train in this round that did not reply, each with the reason."""
    updates: dict[str, Contribution] = field(default_factory=dict)
    """Details of each aggregated update, by worker: samples, metrics, digest, bytes and time."""
    evaluations: dict[str, Contribution] = field(default_factory=dict)
    """Details of each worker's evaluation of this model, such as its samples, metrics and time."""
    statistics: dict[str, Statistics] = field(default_factory=dict)
    """The sufficient statistics from which each of the round's evaluation metrics was computed,
    such as a confusion matrix, added up over all sites. They are keyed by metric name."""
    started_at: datetime = field(default_factory=partial(datetime.now, UTC))
    """When the round began, in UTC."""
    closed_at: datetime = field(default_factory=partial(datetime.now, UTC))
    """When the round stopped taking updates, in UTC."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The aggregator's settings during the round."""
    strategy: str = ""
    """The name of the strategy that combined the updates."""
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    """The hyperparameters that the aggregator sent to the workers for this round."""
    site_privacy: Spent | None = None
    """The epsilon and delta of site-level privacy that the job has spent so far, if it uses it."""
    is_unchanged: bool = False
    """Whether every site sent back exactly the weights that it was given, so that the round trained
    nothing. Always False in a job with site-level differential privacy."""
    _analysis: AnalysisRecord | None = None
    _job_id: str = ""
    _schema: dict[str, Any] = field(default_factory=dict)
    _layout: Layout | None = None
    _record_log: RecordLog = field(default_factory=RecordLog)
    _rejected_in_evaluation: dict[str, str] = field(default_factory=dict)
    _absent_in_evaluation: dict[str, str] = field(default_factory=dict)

    @cached_property
    def record(self) -> JobRecord:
        """What the job had run by this round: the label, the inputs, each site's code, versions,
        protections and hyperparameters, and whether the job has finished."""
        return self._record_log.record_of(
            self.round, self._schema, self.settings, self.hyperparameters
        )

    @property
    def table(self) -> "pd.DataFrame | None":
        """The result of the job's analysis, or None if the job is no analysis."""
        return self._analysis.table.frame() if self._analysis else None

    @property
    def notes(self) -> dict[str, Any]:
        """The single findings that go with an analysis's `table`, such as a test's p-value."""
        return dict(self._analysis.notes) if self._analysis else {}

    @property
    def calibration(self) -> dict[str, list[CalibrationPoint]]:
        """The calibration curve behind each AUC in `eval_metrics`: up to ten groups of rows, each
        with its mean `predicted` probability, `observed` share, `interval` and `rows`."""
        return calibration(self.statistics, samples_by_metric(self.evaluations, self.statistics))

    @property
    def names(self) -> list[str]:
        """The name of each tensor in `weights`. A tensor that has no name gets its position."""
        return list((self._layout or Layout.of(self.weights)).stored.names)

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the job's classes, in the order of the model's outputs."""
        return tuple(self._schema.get("classes", ()))

    def __repr__(self) -> str:
        shown = ["round", "workers", "rejected", "train_metrics", "eval_metrics", "worst_sites"]
        shown += ["train_means_of_sites", "eval_means_of_sites"]
        return f"Checkpoint({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"


class Checkpoints:
    """Read-only access to the stored rounds of a job, which may still be running.

    Args:
        store: The aggregator's `store`: a folder, file:// or s3://bucket/prefix.
        job: The job's name.
    """

    def __init__(self, store: str | Path, job: str) -> None:
        check_name(job, "job")
        self._round_store = RoundStore(open_store(store), job)

    def rounds(self) -> list[int]:
        """List the rounds whose model is still stored, ascending."""
        return [manifest.round for manifest in self._round_store.manifests(only_loadable=True)]

    def load(self, round: int | Literal["best"] | None = None) -> Checkpoint:
        """Load a round's `Checkpoint` with its weights, and verify them against their checksum.

        Args:
            round: The round's number, or "best" for the round with the best value of the job's
                `best_metric`. By default, the last round.

        Raises:
            InputError: There is no such round.
            DamagedError: The round's weights were pruned from the store, or are corrupt.
        """
        damage = None
        for manifest in _candidates(self._round_store, round):
            try:
                model = self._round_store.model(manifest)
            except DamagedError as error:
                damage = error  # A running job may have pruned it, for a newer last or best.
            else:
                return read_checkpoint(self._round_store, manifest, model)
        raise damage or _no_best_error(self._round_store)


def read_history(store: str | Path, job: str) -> list[Checkpoint]:
    """Return every round of a job, oldest first. A round's weights are read only when used.

    Only the last evaluated round has `statistics` and `baselines`, because they can be large.
    """
    check_name(job, "job")
    round_store = RoundStore(open_store(store), job)
    rounds: list[Checkpoint] = []
    last_evaluated = log = None
    for manifest in round_store.manifests():
        log = log or _record_log(round_store, manifest)
        if rounds and rounds[0]._layout:  # Both are equal in all rounds, so one copy serves.
            manifest = replace(manifest, layout=rounds[0]._layout, schema=rounds[0]._schema)
        evaluation = unless_damaged(round_store.evaluation, manifest)
        if evaluation and evaluation.metrics:
            last_evaluated = len(rounds), manifest
        rounds.append(checkpoint_of(manifest, round_store, evaluation, log, is_brief=True))
    if not rounds:
        raise _no_rounds_error(round_store)
    if last_evaluated:
        rounds[last_evaluated[0]] = read_checkpoint(round_store, last_evaluated[1])
    return rounds


def privacy_spent(history: Iterable[Checkpoint]) -> dict[str, Spent]:
    """Return the differential privacy that a job has spent, keyed by what is protected.

    The keys are "each site" for site-level privacy, and "each row of WORKER" for record-level. A
    worker that has trained even one round without DP-SGD has no guarantee, and is left out.
    """
    spent: dict[str, Spent] = {}
    exposed: set[str] = set()
    for entry in history:
        updates = {rows_of(name): each for name, each in entry.updates.items()}
        figures = {subject: each.privacy for subject, each in updates.items()}
        figures[EACH_SITE] = entry.site_privacy
        spent |= {subject: figure for subject, figure in figures.items() if figure}
        if entry.round:
            exposed |= {s for s, each in updates.items() if each.samples and not each.privacy}
    return {subject: spent[subject] for subject in sorted(spent.keys() - exposed)}


def rows_of(worker: str) -> str:
    """Return the key under which `privacy_spent` has a worker's record-level privacy."""
    return f"each row of {worker}"


def find_round(round_store: RoundStore, round: int | None) -> Manifest:
    """Read the stored record (`Manifest`) of a job's round, or of its last if `round` is None."""
    return next(_candidates(round_store, round))


def _candidates(round_store: RoundStore, round: int | Literal["best"] | None) -> Iterator[Manifest]:
    """Return the manifest that `round` stands for, and those that replace it as the job goes on."""
    generations = round_store.generations()
    if not generations:
        raise _no_rounds_error(round_store)
    last = max(generations)
    if round is None:
        return follow_job(round_store, generations, None)
    if round == "best":
        if not (goal := round_store.manifest(last, generations[last]).settings.get("best_metric")):
            raise _no_best_error(round_store)
        return follow_job(round_store, generations, str(goal))
    if round not in generations:
        raise InputError(f"There is no round {round!r} in {round_store.url()}. The last is {last}.")
    return iter([round_store.manifest(round, generations[round])])


def read_checkpoint(
    round_store: RoundStore, manifest: Manifest, model: PackedModel | None = None
) -> Checkpoint:
    """Read a round's evaluation and baselines from the store, and return its `Checkpoint`."""
    evaluation = unless_damaged(round_store.evaluation, manifest)
    log = _record_log(round_store, manifest)
    checkpoint = checkpoint_of(manifest, model or round_store, evaluation, log)
    if baselines := unless_damaged(round_store.baselines, manifest):
        checkpoint.baselines.update(baselines.models)
    return checkpoint


def _record_log(round_store: RoundStore, known: Manifest) -> RecordLog:
    """Read a job's record up to its last intact round. `known` is any round that has been read."""
    for round, generation in reversed(round_store.generations().items()):
        if round <= known.round:
            break
        with suppress(DamagedError):
            return round_store.record_log(round_store.manifest(round, generation))
    return round_store.record_log(known)


def checkpoint_of(
    manifest: Manifest,
    model: PackedModel | RoundStore,
    evaluation: EvaluationRecord | None,
    record_log: RecordLog,
    *,
    is_brief: bool = False,
) -> Checkpoint:
    """Build the `Checkpoint` that users see from a round's stored training and evaluation records.

    `model` is the round's weights, or the store to read them from when they are first used.
    `is_brief` leaves out `Checkpoint.statistics` (confusion matrices and the like), which can be
    large.
    """
    place = manifest.round, manifest.generation
    site_values = _metrics_by_site(evaluation)
    pooled = (evaluation.statistics if evaluation else None) or {}
    evaluations = evaluation.participants if evaluation else {}
    values = evaluation.metrics if evaluation else {}
    found = intervals(pooled, samples_by_metric(evaluations, pooled))
    site_intervals = {name: evaluations[name].intervals for name in site_values}
    return Checkpoint(
        round=manifest.round,
        weights=model.weights()
        if isinstance(model, PackedModel)
        else lambda: model.model(model.manifest(*place)).weights(),
        workers=manifest.samples,
        rejected=manifest.rejected,
        train_metrics=manifest.metrics,
        eval_metrics=values,
        site_train_metrics=_metrics_by_site(manifest),
        site_eval_metrics=site_values,
        worst_sites=worst_sites(
            site_values, site_intervals, manifest.settings.get("best_metric") or ""
        ),
        # An interval would give away the value of a class that min_count holds back.
        intervals={name: ends for name, ends in found.items() if name in values},
        train_means_of_sites=means_of_sites(manifest),
        eval_means_of_sites=means_of_sites(evaluation) if evaluation else (),
        absent=manifest.absent,
        updates=manifest.participants,
        evaluations=evaluations,
        statistics={} if is_brief else pooled,
        started_at=manifest.started_at,
        closed_at=manifest.closed_at,
        settings=manifest.settings,
        strategy=manifest.strategy,
        hyperparameters=manifest.hyperparameters,
        site_privacy=manifest.site_privacy,
        is_unchanged=manifest.is_unchanged,
        _analysis=manifest.analysis,
        _job_id=manifest.job_id,
        _schema=manifest.schema,
        _layout=manifest.layout,
        _record_log=record_log,
        _rejected_in_evaluation=evaluation.rejected if evaluation else {},
        _absent_in_evaluation=evaluation.absent if evaluation else {},
    )


def _metrics_by_site(record: Manifest | EvaluationRecord | None) -> dict[str, dict[str, float]]:
    answers = sorted(record.participants.items()) if record else []
    return {name: answer.metrics for name, answer in answers if answer.samples}


def samples_by_metric(answers: dict[str, Contribution], names: Iterable[str]) -> dict[str, int]:
    """Return the number of samples at the sites that have reported each of the metrics."""
    return {
        name: sum(
            each.metric_samples.get(name, each.samples)
            for each in answers.values()
            if name in each.metrics or name in each.undefined or name in each.masked
        )
        for name in names
    }


def _no_rounds_error(round_store: RoundStore) -> InputError:
    jobs = ""
    # Credentials that are limited to one job may not be allowed to list the store.
    with suppress(SednaLikeError):
        jobs = printable(", ".join(round_store.jobs_in_store()), 200)
    remedy = (
        f"The jobs in that store are: {jobs}." if jobs else "Check the store and the job's name."
    )
    return InputError(f"There are no rounds in {round_store.url()}. {remedy}")


def _no_best_error(round_store: RoundStore) -> InputError:
    return InputError(
        f"{round_store.url()} has no best round. Give the aggregator a best_metric that the "
        "workers' evaluations report."
    )
