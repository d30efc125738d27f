"""Retry failed operations with exponential back-off and jitter."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from sedna_like.errors import UnavailableError

logger = logging.getLogger(__name__)
T = TypeVar("T")

FIRST_DELAY_SECONDS = 0.05
LONGEST_DELAY_SECONDS = 5.0
REMINDER_SECONDS = 30.0


class Backoff:
    """An exponential back-off, which times the retries of an operation that keeps failing.

    It raises once the failures have lasted `give_up_after` seconds. It logs their cause whenever
    the cause changes, and repeats it at intervals.
    """

    def __init__(self, give_up_after: float) -> None:
        self.give_up_after = give_up_after
        # Its own generator: a user's random.seed() must not make all sites retry in step.
        self._jitter = random.Random()
        self.reset()

    def reset(self) -> None:
        """Record a success, so that the next failure starts a new outage with a short delay."""
        self._began: float | None = None
        self._delay = FIRST_DELAY_SECONDS
        self._reported = ""
        self._reported_at = 0.0

    async def wait(self, error: UnavailableError) -> None:
        """Sleep until the next attempt is due."""
        await asyncio.sleep(self.delay_after(error))

    def delay_after(self, error: UnavailableError) -> float:
        """Return the seconds until the next attempt, or raise if the outage has lasted too long."""
        now = time.monotonic()
        if self._began is None:
            self._began = now
        remaining = self._began + self.give_up_after - now
        if remaining <= 0:
            raise UnavailableError(f"{error} Gave up after {self.give_up_after:g} s.") from error
        if str(error) != self._reported or now - self._reported_at > REMINDER_SECONDS:
            logger.warning("%s Waiting, and trying again.", error)
            self._reported, self._reported_at = str(error), now
        delay = min(remaining, self._delay * self._jitter.uniform(0.5, 1))
        self._delay = min(2 * self._delay, LONGEST_DELAY_SECONDS)
        return delay


async def retry(attempt: Callable[[], Awaitable[T]], give_up_after: float) -> T:
    """Call `attempt` until it stops raising `UnavailableError`, for at most `give_up_after` s."""
    backoff = Backoff(give_up_after)
    while True:
        try:
            return await attempt()
        except UnavailableError as error:
            await backoff.wait(error)
