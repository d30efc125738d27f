"""What the workers are sent: the stored models, their changes, and the message for each task."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from sedna_like.federated.cloud.unmasking import add_masking
from sedna_like.federated.logic.rounds import Task, TaskKind
from sedna_like.federated.logic.state import JobState
from sedna_like.federated.messages import TASK_KINDS
from sedna_like.strategies.sampling import seed_for
from sedna_like.transport.chunks import Broadcast
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.packing import PackedModel, Payload

MAX_CHANGES = 256


class Change(NamedTuple):
    """What turns one round's model into the next one's."""

    base_digest: str
    payload: Payload


class PublishedModel(NamedTuple):
    """One round's global model."""

    job_id: str
    round: int
    model: PackedModel
    change: Payload | None = None
    """What leads to it from the model before."""
    holders: tuple[str, ...] = ()
    """The workers that have it without being sent it."""


class Publisher:
    """Holds the last round that is durable, and the earlier ones that open tasks need.

    Connections read it, and their tier sets it.
    """

    def __init__(
        self, state: JobState, seed: int = 0, required: Sequence[str] = (), clip_norm: float = 0
    ) -> None:
        self.seed = seed
        """For building. It is the same for all, so that it matters not who gives round 0."""
        self.required = required
        """The hyperparameters that the job's strategy depends on."""
        self.latest: PublishedModel | None = None
        self.rounds: dict[int, PublishedModel] = {}
        self.hyperparameters: dict[str, Any] = {}
        """Those of the round in progress."""
        self._state = state
        self._clip_norm = clip_norm
        self._packed: dict[int, bytes] = {}
        """The hyperparameters for training from each of `rounds`."""
        self._changes: dict[int, Change] = {}
        """By the round that each leads to. They end at the latest, and have no gap."""
        self._broadcasts: dict[str, Broadcast] = {}

    def publish(self, latest: PublishedModel, hyperparameters: dict[str, Any]) -> None:
        self._add_change(latest)
        self.latest, self.hyperparameters = latest, hyperparameters
        needed = self._state.model_rounds() & self.rounds.keys()
        self.rounds = {round: self.rounds[round] for round in needed}
        self.rounds[latest.round] = latest
        self._packed = {round: self._packed[round] for round in needed}
        self._packed[latest.round] = msgspec.msgpack.encode(hyperparameters)
        payloads = [latest.model.frozen, *(each.model.changing for each in self.rounds.values())]
        payloads += [change.payload for change in self._changes.values()]
        self._broadcasts = {payload.digest: Broadcast(payload) for payload in payloads}

    def broadcast(self, digest: str) -> Broadcast | None:
        """Return a payload, or None if the job has moved on from it."""
        return self._broadcasts.get(digest)

    def changes(self, after: int, up_to: int) -> dict[int, Change]:
        """Return the changes that are still kept, between the models of two rounds."""
        return {round: each for round, each in self._changes.items() if after < round <= up_to}

    def _add_change(self, latest: PublishedModel) -> None:
        """Keep as many as are fewer bytes than the model itself."""
        changes = self._changes
        if self.latest is None or latest.change is None:
            changes.clear()
            return
        changes[latest.round] = Change(self.latest.model.changing.digest, latest.change)
        size = sum(len(change.payload.data) for change in changes.values())
        while size > len(latest.model.changing.data) or len(changes) > MAX_CHANGES:
            size -= len(changes.pop(min(changes)).payload.data)

    def greeting(self) -> pb.AggregatorMessage:
        settings = self._state.settings
        text = f"Waiting for {settings.workers} workers to join."
        if self.latest:
            text = f"Round {self.latest.round} of {settings.rounds} is stored."
        return pb.AggregatorMessage(notice=pb.Notice(text=text))

    def message_for(self, name: str, task: Task) -> pb.AggregatorMessage:
        """Return a worker's task as a message. The connection attaches the model."""
        settings, message = self._state.settings, pb.AggregatorMessage()
        if task.kind == TaskKind.DESCRIBE:
            return pb.AggregatorMessage(inquiry=pb.Inquiry())
        if task.kind == TaskKind.BUILD:
            message.welcome.schema = msgspec.json.encode(self._state.schema)
            message.welcome.seed = self.seed
            message.welcome.required_hyperparameters.extend(self.required)
            message.welcome.is_masked = settings.secure_aggregation
            return message
        sent = message.task
        sent.kind = TASK_KINDS[task.kind]
        sent.round, sent.seed = task.round, seed_for(settings.seed, task.round, name)
        if task.kind == TaskKind.TRAIN:
            sent.hyperparameters = self._packed[task.model_round]
            sent.last_round, sent.job_seed = settings.rounds, settings.seed
            sent.compression = settings.compression or ""
            sent.compression_step = settings.compression_step if settings.compression else 0
        if task.masking:
            add_masking(sent, task.masking, settings.secure_range, self._clip_norm)
        if self.latest is not None:
            sent.job_id = self.latest.job_id
            sent.final = task.model_round >= self._state.last_round
        return message
