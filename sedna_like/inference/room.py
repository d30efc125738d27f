"""Share an inference server's memory among its requests, from their first byte to their last."""

import asyncio
import math
import time
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self, TypeVar

from sedna_like.inference.messages import PIECE_BYTES, OverloadError
from sedna_like.transport.loop import in_background

T = TypeVar("T")

BYTES_PER_PLACE = 4 * 2**20
"""The memory that an inference server's requests may hold together, for each of `max_queue`."""
STALL_SECONDS = 2.0
"""The time without a piece sent or read, after which any other request may take a caller's room."""


class Room:
    """A limited amount of something that requests hold, such as bytes of memory.

    When it runs out, a request takes the room of callers that have stalled, and then that of larger
    transfers. So no number of slow callers shuts out a prompt one, and of transfers that are alike,
    the oldest always ends.
    """

    def __init__(self, size: int, unit: str, stall_seconds: float | None = None) -> None:
        self._size = size
        self._unit = unit
        self._stall_seconds = STALL_SECONDS if stall_seconds is None else stall_seconds
        self._held: dict[Claim, int] = {}
        self.taken = 0

    def give(self, claim: "Claim", amount: int) -> None:
        """Let `claim` hold `amount` from now on, or raise `OverloadError`."""
        # One request may be larger than the whole room, and then still leaves some to the others.
        amount = min(amount, self._size - self._size // 4)
        growth = amount - self._held.get(claim, 0)
        if self.taken + growth > self._size:
            self._free(self.taken + growth - self._size, claim)
        self._held[claim] = amount
        self.taken += growth

    def take_back(self, claim: "Claim") -> None:
        self.taken -= self._held.pop(claim, 0)

    def _free(self, missing: int, newcomer: "Claim") -> None:
        stalled_at, evicted = time.monotonic() - self._stall_seconds, []
        others = [each for each in self._held if each is not newcomer and not each.is_working]
        stalled = sorted((each for each in others if each.moved_at <= stalled_at), key=_moved_at)
        larger = [e for e in others if e.moved_at > stalled_at and _rank(e) > _rank(newcomer)]
        for each in stalled + sorted(larger, key=_rank, reverse=True):
            evicted.append(each)
            if (missing := missing - self._held[each]) <= 0:
                break
        else:
            raise OverloadError(
                f"Other requests hold {self.taken:,} of the server's {self._size:,} {self._unit}. "
                "Try again shortly."
            )
        for each in evicted:
            self.take_back(each)
            each.evict()


class Claim:
    """One request's share of the server's memory, for the length of a `with` block.

    If another request takes its room, the block is cancelled, and raises `OverloadError`.
    """

    is_working = False
    """Whether the server works on the request. Its memory could then not be freed, so it stays."""
    is_evicted = False
    expected_bytes = 0
    _unreported_bytes = 0

    def __init__(self, room: Room) -> None:
        self._room = room
        self._task = asyncio.current_task()
        self.began_at = self.moved_at = time.monotonic()

    def hold(self, size: int, expected: int = 0) -> None:
        """Hold `size` bytes from now on, of the `expected` bytes that a transfer is to have."""
        self.expected_bytes = max(size, expected)
        if size > PIECE_BYTES:
            self._room.give(self, size)
        else:  # The limits on connections and calls bound these, so they are never refused.
            self._room.take_back(self)

    def note_moved(self, size: int = PIECE_BYTES) -> None:
        """Note that `size` bytes were sent or read. A trickle counts once it makes up a piece."""
        self._unreported_bytes += size
        if self._unreported_bytes >= PIECE_BYTES:
            self._unreported_bytes, self.moved_at = 0, time.monotonic()

    def evict(self) -> None:
        if self._task and not self.is_evicted:
            self.is_evicted = True
            self._task.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, _: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._room.take_back(self)
        if error is None:
            return
        # An error may be kept for long, and must not keep the request's bytes with it.
        traceback.clear_frames(trace)
        error.__cause__ = error.__context__ = None
        if self.is_evicted and self._task and not self._task.uncancel():
            raise OverloadError(
                "The server is full, and has given this request's room to a smaller or faster "
                "one. Try again shortly."
            ) from None


class Turns:
    """Runs requests' blocking work on threads, at most `count` at a time, to limit its memory."""

    def __init__(self, count: int) -> None:
        self._free = asyncio.Semaphore(count)

    async def run(self, claim: Claim, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(*arguments)`, for the request that `claim` belongs to."""
        claim.moved_at = math.inf  # It waits for the server, so its caller has not stalled.
        await self._free.acquire()
        work = asyncio.create_task(in_background(_outcome, function, arguments))
        # The thread runs on if the caller hangs up, so its turn lasts until it ends.
        work.add_done_callback(lambda _: self._free.release())
        claim.is_working = True
        outcome: T | Exception = await asyncio.shield(work)
        claim.is_working = False
        claim.note_moved()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


def _outcome(function: Callable[..., T], arguments: tuple[Any, ...]) -> T | Exception:
    """Return a function's result, or its error without the frames that hold its memory."""
    try:
        return function(*arguments)
    except Exception as error:
        error.__cause__ = error.__context__ = None
        return error.with_traceback(None)


def _moved_at(claim: Claim) -> float:
    return claim.moved_at


def _rank(claim: Claim) -> tuple[int, float]:
    return claim.expected_bytes, claim.began_at
