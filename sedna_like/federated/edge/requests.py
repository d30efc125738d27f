"""What a worker's session passes to its trainer, and what it gets back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from sedna_like.federated.results import Result
from sedna_like.weights.packing import PackedModel, Payload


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


class Update(NamedTuple):
    """A round's metrics and new weights, ready to upload. Without samples there is no payload."""

    result: Result
    payload: Payload | None
