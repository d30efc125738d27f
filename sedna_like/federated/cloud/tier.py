"""What an aggregator and a relay have in common: the side that faces their workers."""

import asyncio
import time
from contextlib import suppress

from sedna_like.federated.cloud.connection import Connections
from sedna_like.federated.cloud.progress import TICK_SECONDS, ProgressReporter
from sedna_like.federated.cloud.prometheus import AggregatorMetrics
from sedna_like.federated.cloud.publisher import Publisher
from sedna_like.federated.cloud.receiver import UpdateReceiver
from sedna_like.federated.logic.rounds import ClosedRound
from sedna_like.federated.logic.state import JobState


class Tier:
    """A job's state with its workers' connections, which it keeps told of their tasks."""

    def __init__(self, state: JobState, publisher: Publisher, *, needs_roles: bool = False) -> None:
        self.state = state
        self.metrics = AggregatorMetrics()
        self.receiver = UpdateReceiver(state, self.metrics, needs_roles=needs_roles)
        self.connections = Connections(state, publisher, self.receiver, self.metrics)
        self._publisher = publisher
        self._progress = ProgressReporter(state, self.metrics, self.connections, time.monotonic())
        self._changed = asyncio.Event()
        state.on_change = self._changed.set

    def _advance(self, now: float) -> ClosedRound | None:
        self._changed.clear()
        closed = self.state.advance(now)
        self.metrics.enter(self.state.phase)
        self.connections.wake(self.state.take_newly_tasked())
        return closed

    async def _wait(self, now: float, until: float = 0) -> None:
        """Wait for an event from a worker, or a deadline."""
        self._progress.waiting(now)
        times = (self.state.next_deadline(now), until, now + TICK_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(min(due - now for due in times if due and due > now)):
                await self._changed.wait()
