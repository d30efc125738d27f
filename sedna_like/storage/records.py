"""The records that a job stores about its rounds, and their encoding as versioned JSON."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Any, Protocol, TypeVar

import msgspec

from sedna_like.errors import DamagedError, InputError, printable
from sedna_like.metrics.statistics import Statistics, class_of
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
    """The number of the round whose global model this update was trained from. None in records that
    the first release wrote."""
    undefined: tuple[str, ...] = ()
    """The names of the metrics that have no value (0 / 0) at this worker alone, although its rows
    count towards the value for all sites."""
    statistics: dict[str, Statistics] = field(default_factory=dict)
    """The sums behind each of this worker's metrics. They are removed before the round is stored,
    and only their total over all sites is kept."""
    privacy: Spent | None = None
    """The record-level privacy (epsilon and delta) that the worker reports as spent."""
    sites: dict[str, "Contribution"] = field(default_factory=dict)
    """If the worker is a relay (an intermediate aggregator), the evaluation result of each site
    behind it, holding only the job's `best_metric`."""
    means_of_sites: tuple[str, ...] = ()
    """If the worker is a relay, the names of its metrics that are weighted means of its sites'
    values, and not computed from their summed statistics."""


@dataclass(frozen=True)
class Enrolment:
    """The stored facts about an admitted worker, which an aggregator needs after a restart."""

    evaluates: bool
    farewell: str | None = None
    """The reason that the worker gave for leaving the job, or None. A worker that has left is not
    waited for."""
    state_round: int = 0
    """The last round in which the worker saved local state that it needs to continue, or 0."""
    epsilon: float = 0.0
    """How much of its record-level privacy budget the worker has spent on this job."""


@dataclass(frozen=True)
class RosterBase:
    """A reference to the earlier round whose manifest holds the full list of workers.

    A manifest with this reference lists only the workers whose entries have changed since that
    round. `removed` names the workers that have been dropped from the list since then.
    """

    round: int
    generation: int
    removed: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The stored record of one round: its settings, workers, metrics and the keys of its weights.

    A round exists exactly when its manifest does.
    """

    format_version: int = 3
    """The version of the manifest's JSON format. Version 2 added secure aggregation, site-level
    privacy, `roster_base` and the model's framework. Version 3 added the tensors' names, the layers
    fitted by Keras's `adapt()`, and each worker's last saved round and spent privacy budget."""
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
    a change. Empty in manifests that the first release wrote."""
    strategy_state: StoredObject | None
    hyperparameters: dict[str, Any]
    """The hyperparameters that the aggregator sent for this round."""
    enrolled: dict[str, Enrolment]
    """The workers admitted to the job, by name. If `roster_base` refers to an earlier round with
    the full list, this holds only the workers whose entries have changed since that round."""
    roster_base: RosterBase | None = None
    participants: dict[str, Contribution]
    rejected: dict[str, str]
    absent: dict[str, str]
    metrics: Metrics
    statistics: dict[str, Statistics] | None = None
    """The sums over all sites from which the round's training metrics were computed, by metric."""
    site_privacy: Spent | None = None
    """The epsilon and delta of site-level differential privacy that the job has spent so far. Each
    site spends only in the rounds that it takes part in, and this is the most that any has
    spent."""
    is_unchanged: bool = False
    """Whether the round trained nothing: every site sent back exactly the weights it was given."""
    simulation_inputs: dict[str, str] = field(default_factory=dict)
    """A hash of each argument of the `simulate()` call that trained this round, by name."""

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
    """The version of this record's JSON format. Version 2 added the rows behind each metric, and
    the values of the sites behind a relay."""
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
    """The stored record of one expense from the budget of site-level differential privacy.

    There is one for each sum of updates to which noise is added. It is stored before the model that
    results from that sum.
    """

    format_version: int = 1
    round: int
    tag: str
    """A keyed hash that identifies the sum of updates which this privacy cost is for. It reveals
    nothing without the `privacy_key`."""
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


def decode(content: bytes, kind: type[Record], url: str) -> Record:
    """Parse a stored JSON record as the dataclass `kind`. Raise if it is damaged or too new."""
    newest: int = vars(kind)["format_version"]
    try:
        version = msgspec.json.decode(content, type=_Head).format_version
        if version <= newest:
            return msgspec.json.decode(content, type=kind)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedError(f"{url} is damaged: {printable(str(error))}.") from error
    # Not damage: falling back to an earlier record would fork a newer release's work.
    raise InputError(
        f"{url} has format version {version}, but this release reads up to {newest}. "
        "Upgrade sedna_like."
    )


def read_record(store: Store, key: str, kind: type[Record]) -> Record | None:
    """Read and parse the record under `key`, or return None if there is none."""
    content = store.read(key)
    return None if content is None else decode(content.tobytes(), kind, store.url(key))
