"""What a worker's session asks of its trainer, in plain types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from sedna_like.data import Schema
from sedna_like.data.schema.description import Description
from sedna_like.federated.edge.policy import SitePolicy
from sedna_like.federated.edge.private_rounds import PrivateRounds
from sedna_like.federated.edge.state import SiteState
from sedna_like.federated.results import Result
from sedna_like.weights.packing import PackedModel, Packings, Payload


@dataclass(frozen=True, kw_only=True)
class JobRecord:
    """What the aggregator has on record about a job, and about this site's earlier part in it."""

    job_id: str
    start_digests: tuple[str, str]
    """The digests of round 0's changing and frozen tensors. The first is empty if unknown."""
    state_round: int
    """The last round in which the site saved state that it cannot go on without, or 0."""
    spent_epsilon: float
    """How much of its privacy budget the site has reported spending on this job."""


@dataclass(frozen=True, kw_only=True)
class TrainRequest:
    """One round of training, as the aggregator has asked for it."""

    job_id: str
    round: int
    model: PackedModel
    seed: int
    hyperparameters: Mapping[str, Any]
    """These override the worker's own hyperparameters."""
    compression: str
    context: bytes = b""
    """In a masked round, the worker's own digest of all that it was given. The others are not
    cryptographic, so an aggregator could make it recall an update from another model."""
    compression_step: float = 1.0
    last_round: int = 0
    """The job's, up to which a privacy budget is planned."""
    job_seed: int = 0


class Update(NamedTuple):
    """What a worker uploads. A worker without samples has no payload."""

    result: Result
    payload: Payload | None


class Trainer(Protocol):
    """A site's own estimator and data, or a relay's sites. Its methods may block."""

    policy: SitePolicy
    description: Description
    private: PrivateRounds | None
    is_relay: bool
    has_loaded_model: bool
    evaluates: bool
    roles_assumed: bool

    @property
    def site_state(self) -> SiteState | None: ...

    @property
    def schema(self) -> Schema | None: ...

    @property
    def packings(self) -> Packings: ...

    def statistics(self) -> bytes:
        """Return the description with each column's statistics, as JSON."""

    def prepare(self, schema: Schema, seed: int, required: Sequence[str]) -> None:
        """Build the model, and check that it honours the `required` hyperparameters."""

    def enter(self, job: JobRecord) -> None:
        """Load what this site has kept for the job, and raise if any of it has been lost."""

    def initial_weights(self) -> Update: ...

    def evaluate(self, model: PackedModel, job_id: str, round: int) -> Result: ...

    def train(self, request: TrainRequest) -> Update: ...

    def finish(self, model: PackedModel, job_id: str, round: int) -> None: ...
