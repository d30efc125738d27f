"""The records that a job stores about its rounds, and their encoding as versioned JSON."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Any, Protocol, TypeVar

import msgspec

from sedna_like.errors import DamagedError, InputError, printable
from sedna_like.metrics.intervals import Interval
from sedna_like.metrics.statistics import Statistics, class_of
from sedna_like.storage.analysis_record import AnalysisRecord
from sedna_like.storage.store import Store
from sedna_like.weights.layout import Layout

Metrics = dict[str, float]
Baselines = dict[str, dict[str, Metrics]]
"""The type of a simulation's baseline metrics: by model ("alone", "federated" or "pooled"), then by
site, then by metric name."""


@dataclass(frozen=True)
class StoredObject:
    """A reference to a file of tensors in the job's store: its key and its checksum."""

    # The pattern keeps an edited manifest from pointing outside its job.
    key: Annotated[str, msgspec.Meta(pattern=r"\Aobjects/[0-9a-z][0-9a-z.-]{0,99}\Z")]
    digest: str
    """The XXH3-128 checksum of the stored tensors' bytes."""


@dataclass(frozen=True)
class Spent:
    """How much differential privacy a job has used up so far."""

    epsilon: float
    delta: float


@dataclass(frozen=True)
class Contribution:
    """The stored record of one worker's training or evaluation result in one round."""

    samples: int
    metrics: Metrics = field(default_factory=dict)
    digest: str | None = None
    """The checksum of the weights that the worker uploaded, or None if it uploaded none."""
    identity: str | None = None
    """The fingerprint of the worker's certificate, under TLS."""
    uploaded_bytes: int = 0
    seconds: float = 0.0
    """The seconds from the start of the round until the worker's result was accepted."""
    base: int | None = None
    """The number of the round whose global model a worker's update was trained from. It is None in
    records that the first release of sedna_like wrote."""
    undefined: tuple[str, ...] = ()
    """The names of the metrics that are undefined (0 / 0) on one worker's own data, as recall is
    without positive rows. The worker's rows still count towards the metric's value over all
    sites."""
    statistics: dict[str, Statistics] = field(default_factory=dict)
    """The sufficient statistics, such as a confusion matrix, of each metric that one worker
    reported, by metric name. They are removed before the round is stored, and only their total over
    all sites is kept."""
    privacy: Spent | None = None
    """The differential privacy budget (epsilon and delta) that a worker reports having spent by
    training with DP-SGD, which protects each row of its data."""
    sites: dict[str, "Contribution"] = field(default_factory=dict)
    """The evaluation result of each site behind a relay, by site name, with only the metric by
    which the job chooses its best round. A relay is an intermediate aggregator that joins the job
    as one worker. For any other worker, this is empty."""
    means_of_sites: tuple[str, ...] = ()
    """The names of a relay's metrics that are only weighted means of its sites' values, and were
    not computed exactly over all their rows. A relay is an intermediate aggregator that joins the
    job as one worker. For any other worker, this is empty."""
    metric_samples: dict[str, int] = field(default_factory=dict)
    """The number of samples behind each metric that only some of a relay's sites have reported, by
    metric name. Every other metric rests on all of `samples`."""
    masked: tuple[str, ...] = ()
    """The names of the metrics that the worker added to a sum under secure aggregation. Its own
    values of them are in `metrics` only if the site has disclosed them."""
    intervals: dict[str, Interval] = field(default_factory=dict)
    """The 95% confidence interval of each of the worker's own evaluation metrics that has one, as
    (low, high). Values for single classes have none."""


@dataclass(frozen=True)
class Enrolment:
    """The stored facts about an admitted worker, which an aggregator needs after a restart."""

    evaluates: bool
    farewell: str | None = None
    """The reason that the worker gave for leaving the job, or None. A worker that has left is not
    waited for."""
    state_round: int = 0
    """The last round in which a worker saved its local state, such as optimiser state or layers
    that stay at its site, which it must restore after a restart. It is 0 if the worker has saved
    none."""
    epsilon: float = 0.0
    """The differential privacy epsilon that a worker has spent on this job by training with DP-SGD,
    which protects each row of its data."""
    trains: bool = True
    """Whether the worker has training data. If not, it only evaluates."""


@dataclass(frozen=True)
class RosterBase:
    """A reference from a round's stored record to an earlier one that lists all the job's workers.

    To save space, a record (`Manifest`) with such a reference lists only the workers whose entries
    have changed since the earlier round. `removed` names the workers that have been dropped from
    the job since then.
    """

    round: int
    generation: int
    removed: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The stored record of one round: its settings, workers, metrics and the keys of its weights.

    A round exists exactly when its manifest does.
    """

    format_version: int = 4
    """The version of the JSON format in which a round's record is stored. Version 2 added secure
    aggregation, site-level privacy, abbreviated lists of workers (`roster_base`) and the model's
    framework. Version 3 added the tensors' names, the layers fitted by Keras's `adapt()`, and for
    each worker the round in which it last saved its local state and the privacy budget it has
    spent. Version 4 added the digests of frozen tensors that are not stored, and analyses."""
    job_id: str
    """A random id that all rounds of a job share, to tell it from another job of the same name."""
    round: int
    generation: int
    """How often this round has been redone because its stored model was damaged. Usually 0."""
    started_at: datetime
    closed_at: datetime
    settings: dict[str, Any]
    schema: dict[str, Any]
    layout: Layout
    changing: StoredObject
    frozen: StoredObject | None
    strategy: str
    strategy_settings: dict[str, str] = field(default_factory=dict)
    """A hash of each setting of the aggregation strategy, by name, so that a resumed job can notice
    a changed setting. It is empty in rounds that the first release of sedna_like stored."""
    strategy_state: StoredObject | None
    hyperparameters: dict[str, Any]
    """The hyperparameters that the aggregator sent for this round."""
    enrolled: dict[str, Enrolment]
    """The workers that had been admitted to the job by this round, by name. To save space, it may
    hold only the workers whose entries have changed since an earlier round. `roster_base` then
    refers to that round, whose record has the full list."""
    roster_base: RosterBase | None = None
    evaluating_places: int = 0
    """How many of the job's `workers` were sites that only evaluate, when the job started."""
    participants: dict[str, Contribution]
    rejected: dict[str, str]
    absent: dict[str, str]
    metrics: Metrics
    statistics: dict[str, Statistics] | None = None
    """The sufficient statistics from which each of a round's training metrics was computed, such as
    a confusion matrix, added up over all sites. They are keyed by metric name."""
    site_privacy: Spent | None = None
    """The epsilon and delta of site-level differential privacy that the job has spent so far. Each
    site spends only in the rounds that it takes part in, and this is the most that any has
    spent."""
    is_unchanged: bool = False
    """Whether the round trained nothing: every site sent back exactly the weights it was given."""
    simulation_inputs: dict[str, str] = field(default_factory=dict)
    """A hash of each argument of the `simulate()` call that trained this round, by name."""
    analysis: AnalysisRecord | None = None
    """The result of the job's analysis, if it is one. Its only round is round 0."""

    @property
    def samples(self) -> dict[str, int]:
        return {name: self.participants[name].samples for name in sorted(self.participants)}

    @property
    def objects(self) -> list[StoredObject]:
        return list(filter(None, (self.changing, self.frozen, self.strategy_state)))


@dataclass(frozen=True, kw_only=True)
class EvaluationRecord:
    """The stored results of evaluating one round's global model on the sites' validation data."""

    format_version: int = 2
    """The version of the JSON format in which a round's evaluation is stored. Version 2 added the
    results of the individual sites behind a relay (an intermediate aggregator), and each site's
    confidence intervals."""
    round: int
    closed_at: datetime
    participants: dict[str, Contribution]
    rejected: dict[str, str]
    absent: dict[str, str]
    metrics: Metrics
    statistics: dict[str, Statistics] | None = None
    """The sums over all sites from which each evaluation metric was computed, by metric. A metric
    without an entry is a weighted mean of the sites' values."""


@dataclass(frozen=True, kw_only=True)
class SiteCharge:
    """The stored record of one expense from a job's budget of site-level differential privacy.

    The aggregator writes such a record for each sum of workers' updates to which it adds noise. The
    record is stored before the model that is computed from the noisy sum.
    """

    format_version: int = 1
    round: int
    tag: str
    """A keyed hash that identifies the sum of workers' updates on which differential privacy budget
    was spent. It reveals nothing without the aggregator's secret `privacy_key`."""
    sites: tuple[str, ...]
    noise_multiplier: Annotated[float, msgspec.Meta(gt=0)]


@dataclass(frozen=True, kw_only=True)
class BaselinesRecord:
    """The stored comparison of a simulated job's model with models trained without federating."""

    format_version: int = 1
    round: int
    models: Baselines


def means_of_sites(record: Manifest | EvaluationRecord) -> tuple[str, ...]:
    """Return the names of a round's metrics that are only weighted means of the sites' values.

    The other metrics were computed exactly, from statistics summed over all sites.
    """
    metrics, pooled = record.metrics, record.statistics or {}
    return tuple(name for name in metrics if (class_of(name, metrics) or [name])[0] not in pooled)


class Versioned(Protocol):
    """The protocol of a stored record: a dataclass with a `format_version` field.

    The field's default is the newest version that this release can read.
    """

    @property
    def format_version(self) -> int: ...


Record = TypeVar("Record", bound=Versioned)


@dataclass(frozen=True)
class _Head:
    """The `format_version` of a stored JSON record, parsed first to check compatibility."""

    format_version: int


def encode(record: Versioned) -> bytes:
    return msgspec.json.encode(record, order="deterministic") + b"\n"


def version_of(content: bytes) -> int:
    """Return the `format_version` of a JSON record, whose other fields may be of any format."""
    return msgspec.json.decode(content, type=_Head).format_version


def check_version(version: int, newest: int, what: str) -> None:
    """Raise `InputError` if a later release has stored `what`."""
    # Not damage: falling back to an earlier record would fork a newer release's work.
    if version > newest:
        raise InputError(
            f"{what} has format version {version}, but this release reads up to {newest}. "
            "Upgrade sedna_like."
        )


def decode(content: bytes, kind: type[Record], url: str) -> Record:
    """Parse a stored JSON record as the dataclass `kind`. Raise if it is damaged or too new."""
    try:
        check_version(version_of(content), vars(kind)["format_version"], url)
        return msgspec.json.decode(content, type=kind)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedError(f"{url} is damaged: {printable(str(error))}.") from error


def read_record(store: Store, key: str, kind: type[Record]) -> Record | None:
    """Read the JSON object under `key` in `store` as the dataclass `kind`, or None if absent."""
    content = store.read(key)
    return None if content is None else decode(content.tobytes(), kind, store.url(key))
