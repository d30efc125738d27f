"""The interface between a worker's session and whatever trains for it: an estimator or a relay."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from sedna_like.data import Schema
from sedna_like.data.schema.description import Description
from sedna_like.federated.queries import ColumnQuery, DescriptionQuery, Sums
from sedna_like.federated.results import Result
from sedna_like.settings.policy import SitePolicy
from sedna_like.weights.packing import ModelPacking, PackedModel, Payload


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
    """In a masked round, the worker's own SHA-256 of all its inputs. The model's digest is not
    cryptographic, so an aggregator could otherwise make it reuse an update from another model."""
    compression_step: float = 1.0
    last_round: int = 0
    """The job's last round. A privacy budget is spread over the rounds up to it."""
    job_seed: int = 0


class Update(NamedTuple):
    """A round's metrics and new weights, ready to upload. Without samples there is no payload."""

    result: Result
    payload: Payload | None


class Trainer(Protocol):
    """Does a worker's tasks, with a site's own estimator or a relay's sites. It may block."""

    policy: SitePolicy
    description: Description
    is_relay: bool
    has_loaded_model: bool
    evaluates: bool
    roles_assumed: bool

    @property
    def schema(self) -> Schema | None: ...

    @property
    def packings(self) -> ModelPacking: ...

    def answer(self, query: DescriptionQuery | ColumnQuery) -> Description | Sums:
        """Answer the aggregator's query about the data."""

    def prepare(self, schema: Schema, seed: int, required: Sequence[str]) -> None:
        """Build the model, and check that it honours the `required` hyperparameters."""

    def enter(self, job: JobRecord) -> None:
        """Load what this site has kept for the job, and raise if any of it has been lost."""

    def initial_weights(self) -> Update: ...

    def evaluate(self, model: PackedModel, job_id: str, round: int) -> Result: ...

    def train(self, request: TrainRequest) -> Update: ...

    def finish(self, model: PackedModel, job_id: str, round: int) -> None: ...
