"""A job's stored records, and the versioned JSON in which every stored record is written."""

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
"""Each site's metrics for the models "alone", "federated" and "pooled"."""


@dataclass(frozen=True)
class StoredObject:
    """A manifest's reference to an object of tensors."""

    # The pattern keeps an edited manifest from pointing outside its job.
    key: Annotated[str, msgspec.Meta(pattern=r"\Aobjects/[0-9a-z][0-9a-z.-]{0,99}\Z")]
    digest: str
    """XXH3-128 of the tensors' bytes."""


@dataclass(frozen=True)
class Spent:
    """How much differential privacy a job has used up so far."""

    epsilon: float
    delta: float


@dataclass(frozen=True)
class Contribution:
    """One worker's answer in a round or an evaluation."""

    samples: int
    metrics: Metrics = field(default_factory=dict)
    digest: str | None = None
    """The digest of the worker's update, if it sent one."""
    identity: str | None = None
    """The fingerprint of the worker's certificate, under TLS."""
    uploaded_bytes: int = 0
    seconds: float = 0.0
    """The time from the start of the round until the answer was accepted."""
    base: int | None = None
    """The round whose model an update was trained from. The first release wrote none."""
    undefined: tuple[str, ...] = ()
    """The metrics that the worker's rows contribute to, but that are 0 / 0 on those rows alone."""
    statistics: dict[str, Statistics] = field(default_factory=dict)
    """Emptied before the round is stored: only the pooled statistics are kept."""
    privacy: Spent | None = None
    """The record-level privacy that the worker reports as spent."""
    sites: dict[str, "Contribution"] = field(default_factory=dict)
    """In a relay's evaluation, each of its sites' value of the job's `best_metric`."""
    means_of_sites: tuple[str, ...] = ()
    """Those of a relay's metrics that are weighted means of its sites' values, and not pooled."""


@dataclass(frozen=True)
class Enrolment:
    """What a restarted aggregator must know of a worker before it has reconnected."""

    evaluates: bool
    farewell: str | None = None
    """The reason that the worker gave for leaving, if it has left. It is then not waited for."""
    state_round: int = 0
    """The last round in which the worker saved state that it cannot go on without, or 0."""
    epsilon: float = 0.0
    """How much of its record-level privacy budget the worker has spent on this job."""


@dataclass(frozen=True)
class RosterBase:
    """Names the earlier manifest from whose roster a manifest stores only the difference."""

    round: int
    generation: int
    removed: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The record and audit trail of one round. A round exists exactly when its manifest does."""

    format_version: int = 3
    """Version 2 added masks, site-level noise, `roster_base` and the framework. Version 3 added the
    tensors' names, the adapted layers, and the state and budget that each site must still have."""
    job_id: str
    """Random, and the same in all of a job's rounds. It tells the job from another of its name."""
    round: int
    generation: int
    """0, unless the round was redone because its stored model was damaged."""
    started_at: datetime
    closed_at: datetime
    settings: dict[str, Any]
    schema: dict[str, Any]
    layout: Layout
    changing: StoredObject
    frozen: StoredObject | None
    strategy: str
    strategy_settings: dict[str, str] = field(default_factory=dict)
    """A digest of each of the strategy's settings. The first release wrote none."""
    strategy_state: StoredObject | None
    hyperparameters: dict[str, Any]
    """The hyperparameters that the aggregator sent for this round."""
    enrolled: dict[str, Enrolment]
    """The roster. With `roster_base`, only the entries that differ from that."""
    roster_base: RosterBase | None = None
    participants: dict[str, Contribution]
    rejected: dict[str, str]
    absent: dict[str, str]
    metrics: Metrics
    statistics: dict[str, Statistics] | None = None
    """The sums behind each pooled metric of training."""
    site_privacy: Spent | None = None
    """The site-level privacy spent so far by the site that has taken part most often."""
    is_unchanged: bool = False
    """Whether every site sent back exactly the weights that it was given."""
    simulation_inputs: dict[str, str] = field(default_factory=dict)
    """A digest of each input of the `simulate()` call that trained this round, by its name."""

    @property
    def samples(self) -> dict[str, int]:
        return {name: self.participants[name].samples for name in sorted(self.participants)}

    @property
    def objects(self) -> list[StoredObject]:
        return list(filter(None, (self.changing, self.frozen, self.strategy_state)))


@dataclass(frozen=True, kw_only=True)
class EvaluationRecord:
    """How a round's global model did on the sites' validation data."""

    format_version: int = 2
    """Version 2 added the rows behind each metric, and the values of the sites behind a relay."""
    round: int
    closed_at: datetime
    participants: dict[str, Contribution]
    rejected: dict[str, str]
    absent: dict[str, str]
    metrics: Metrics
    statistics: dict[str, Statistics] | None = None
    """The sums behind each pooled metric. A metric without them is a mean of the sites' values."""


@dataclass(frozen=True, kw_only=True)
class SiteCharge:
    """The privacy cost of one noised sum of updates. It is stored before the resulting model."""

    format_version: int = 1
    round: int
    tag: str
    """A keyed hash that identifies this sum, and reveals nothing without the privacy_key."""
    sites: tuple[str, ...]
    noise_multiplier: Annotated[float, msgspec.Meta(gt=0)]


@dataclass(frozen=True, kw_only=True)
class BaselinesRecord:
    """How a simulated job's model compares with those trained without federating."""

    format_version: int = 1
    round: int
    models: Baselines


def means_of_sites(record: Manifest | EvaluationRecord) -> tuple[str, ...]:
    """Name a record's metrics that are weighted means of the sites' values, and were not pooled."""
    metrics, pooled = record.metrics, record.statistics or {}
    return tuple(name for name in metrics if (class_of(name, metrics) or [name])[0] not in pooled)


class Versioned(Protocol):
    """A dataclass whose default `format_version` is the newest that this release reads."""

    @property
    def format_version(self) -> int: ...


Record = TypeVar("Record", bound=Versioned)


@dataclass(frozen=True)
class _Head:
    """The one field that every version of every record has."""

    format_version: int


def encode(record: Versioned) -> bytes:
    return msgspec.json.encode(record, order="deterministic") + b"\n"


def decode(content: bytes, kind: type[Record], url: str) -> Record:
    """Parse a record of the dataclass `kind`. Refuse one that is damaged or of a newer format."""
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
