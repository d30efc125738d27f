"""Calls to the job's store that run beside the event loop, and wait out an outage."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from sedna_like.durable import is_full
from sedna_like.errors import InputError, JobError, UnavailableError
from sedna_like.federated.cloud.prometheus import AggregatorMetrics
from sedna_like.retry import retry
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.storage.locations import open_store
from sedna_like.storage.round_store import RoundStore
from sedna_like.transport.loop import in_background

logger = logging.getLogger(__name__)
T = TypeVar("T")

# At the start, a store that does not answer is more likely a typing mistake than an outage.
START_PATIENCE_SECONDS = 10.0


class RetryingStore:
    """Runs functions that use `rounds`, and retries them until `give_up_after`."""

    def __init__(self, settings: AggregatorSettings, metrics: AggregatorMetrics) -> None:
        self.rounds = RoundStore(open_store(settings.store), settings.job)
        self._give_up_after = settings.give_up_after
        self._metrics = metrics

    async def check_writable(self) -> None:
        patience = min(START_PATIENCE_SECONDS, self._give_up_after)
        await retry(lambda: self._attempt(self._check_unless_full), patience)

    async def read(self, function: Callable[..., T], *args: Any) -> T:
        return await retry(lambda: self._attempt(function, *args), self._give_up_after)

    async def write(self, function: Callable[..., None], *args: Any) -> None:
        """Like `read`, but retry a refusal too: the store has passed `check_writable`."""
        await self.read(_as_retryable, function, *args)

    async def with_timeout(self, call: Awaitable[T]) -> T:
        """Bound a call, since a folder on a hung network mount has no timeout of its own."""
        seconds = max(self._give_up_after, START_PATIENCE_SECONDS)
        try:
            return await asyncio.wait_for(call, seconds)
        except TimeoutError:
            raise JobError(
                f"{self.rounds.url()} has not answered for {seconds:g} s. Check the store, and "
                "start the same command again to resume."
            ) from None

    def _check_unless_full(self) -> None:
        """A full store is no mistake in the command. The next write waits for room."""
        try:
            self.rounds.check_writable()
        except UnavailableError as error:
            if not is_full(error):
                raise
            logger.warning("%s Make room, or give --keep-last.", error)

    async def _attempt(self, function: Callable[..., T], *args: Any) -> T:
        try:
            result = await self.with_timeout(in_background(function, *args))
        except UnavailableError:
            self._metrics.store_failures.inc()
            self._metrics.store_failing.set(1)
            raise
        self._metrics.store_failing.set(0)
        return result


def _as_retryable(write: Callable[..., None], *args: Any) -> None:
    try:
        write(*args)
    except InputError as error:
        raise UnavailableError(str(error)) from error
