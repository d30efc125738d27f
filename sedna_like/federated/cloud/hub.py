"""What the aggregator's driver and its connections share."""

import asyncio
import time
from functools import cached_property
from typing import Any, Protocol

from sedna_like.federated.cloud.metrics import AggregatorMetrics
from sedna_like.federated.cloud.plan import Plan
from sedna_like.federated.cloud.snapshot import Snapshot
from sedna_like.federated.cloud.staging import Staging
from sedna_like.federated.logic.state import JobState
from sedna_like.transport.chunks import Broadcast
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.compression import Compressor
from sedna_like.weights.packing import Packings


class Connection(Protocol):
    instance: str

    def wake(self) -> None:
        """Look at the state again, for new orders."""

    def send(self, message: pb.AggregatorMessage) -> None: ...

    async def is_alive(self) -> bool: ...

    def drop(self) -> None: ...


class Hub:
    def __init__(self, state: JobState, plan: Plan, metrics: AggregatorMetrics) -> None:
        self.plan = plan
        self.state = state
        self.settings = state.settings
        self.metrics = metrics
        self.staging = Staging()
        self.connections: dict[str, Connection] = {}
        self.snapshot: Snapshot | None = None
        """The last round that is durable."""
        self.broadcasts: dict[str, Broadcast] = {}
        """Its payloads, by digest."""
        self.hyperparameters: dict[str, Any] = {}
        """Those of the round in progress."""
        self.changed = asyncio.Event()
        """Set by a connection that has told the state something."""
        self._packings: Packings | None = None

    @property
    def packings(self) -> Packings:
        layout = self.state.admission.layout  # it can change until round 0 is stored
        assert layout is not None
        if self._packings is None or self._packings.layout is not layout:
            self._packings = Packings(layout)
        return self._packings

    @cached_property
    def compressor(self) -> Compressor | None:
        compression = self.settings.compression
        return Compressor(self.packings.changing, compression) if compression else None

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
            round=min(following, state.last_round),
            rounds=self.settings.rounds,
            connected=sorted(self.connections),
            waiting_for=state.waiting_for(now),
            summary=state.summary(now),
        )
