"""What the aggregator's driver and its connections share."""

import asyncio
import time
from typing import Protocol

from sedna_like.federated.cloud.metrics import AggregatorMetrics
from sedna_like.federated.cloud.staging import Staging
from sedna_like.federated.logic.state import JobState
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.packing import PackedModel, Packings


class Connection(Protocol):
    instance: str

    def wake(self) -> None:
        """Look at the state again, for new orders."""

    def send(self, message: pb.AggregatorMessage) -> None: ...

    async def is_alive(self) -> bool: ...

    def drop(self) -> None: ...


class Hub:
    def __init__(self, state: JobState, metrics: AggregatorMetrics) -> None:
        self.state = state
        self.settings = state.settings
        self.metrics = metrics
        self.staging = Staging()
        self.connections: dict[str, Connection] = {}
        self.model: PackedModel | None = None
        """The model of the last round that is durable."""
        self.changed = asyncio.Event()
        """Set by a connection that has told the state something."""
        self._packings: Packings | None = None

    @property
    def packings(self) -> Packings:
        if self._packings is None:
            assert self.state.layout is not None
            self._packings = Packings(self.state.layout)
        return self._packings

    def greeting(self) -> str:
        if self.state.stored_round is None:
            return f"Waiting for {self.settings.workers} workers to join."
        return f"Round {self.state.stored_round} of {self.settings.rounds} is stored."

    def status(self) -> pb.Status:
        now, state = time.monotonic(), self.state
        following = 0 if state.stored_round is None else state.stored_round + 1
        return pb.Status(
            job=self.settings.job,
            phase=self.metrics.phase,
            round=min(following, self.settings.rounds),
            rounds=self.settings.rounds,
            connected=sorted(self.connections),
            waiting_for=state.waiting_for(now),
            summary=state.summary(now),
        )
