"""Ask the cloud's model, and stop asking while that is of no use."""

import asyncio
import logging
import math
import time

from sedna_like.data import Schema
from sedna_like.errors import InputError, SednaLikeError, UnavailableError
from sedna_like.inference.batching import OverloadError
from sedna_like.inference.connection import LateError
from sedna_like.inference.link import Answers, CloudLink
from sedna_like.inference.messages import RefusedError, fingerprints
from sedna_like.inference.tables import are_frames
from sedna_like.retry import Backoff
from sedna_like.transport.endpoints import Dialer
from sedna_like.transport.loop import in_background, run_blocking
from sedna_like.transport.v1 import inference_pb2 as pb
from sedna_like.weights.layout import Array

logger = logging.getLogger(__name__)

PROBE_SECONDS = 15.0
"""The least that a probe may take. With the longest back-off, it stays under 30 s."""
PROBE_ROUND_TRIPS = 5
"""A probe may have to dial, and each round trip of that may take up the timeout."""
REFUSED_PROBE_SECONDS = 10.0
"""A cloud that turns this edge away needs a person, so it is asked less often."""
LONGEST_PAUSE_SECONDS = 600.0


class UploadBudget:
    """Keeps an edge from sending, again and again, more than can arrive within its timeout.

    One late call may be an outage. From the second in a row, only half as many bytes go at once,
    during a pause that grows fourfold each time.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._late_bytes = 0
        self._pause = 0.0
        self._until = 0.0

    def allowed_bytes(self) -> int | None:
        return self._late_bytes // 2 if time.monotonic() < self._until else None

    def note_late(self, size: int) -> None:
        self._late_bytes, self._until = size, time.monotonic() + self._pause
        self._pause = min(4 * (self._pause or self._timeout), LONGEST_PAUSE_SECONDS)

    def note_answered(self, size: int) -> None:
        if size >= self._late_bytes:
            self._pause = self._until = 0.0


class CloudModel:
    """The cloud's model, behind a circuit breaker.

    After one call has failed, none is made until a probe in the background has got through.
    """

    def __init__(
        self, dialer: Dialer, timeout: float, while_down: str = "The edge answers alone."
    ) -> None:
        self._while_down = while_down
        self._patience = max(PROBE_SECONDS, PROBE_ROUND_TRIPS * timeout)
        self._link = CloudLink(dialer, self._patience)
        self._connection = self._link.connection
        self._timeout = timeout
        self._budget = UploadBudget(timeout)
        self._recovery: asyncio.Task[None] | None = None
        self._backoff = Backoff(math.inf)
        self._latest: tuple[Schema, pb.Device | None] = Schema(), None
        """Of the latest call. A probe speaks for it, as the edge's model may have been swapped."""

    @property
    def is_up(self) -> bool:
        return self._recovery is None and not self._connection.is_closed

    def predict(
        self, rows: Array, schema: Schema, device: pb.Device | None = None
    ) -> Answers | None:
        """Return the answers within the timeout, or None while the cloud is away.

        On a link that is too slow for all the rows, they are the answers to the first ones.
        """
        self._latest = schema, device
        if not self.is_up:
            return None
        deadline, size = time.monotonic() + self._timeout, 0
        try:
            if are_frames(rows, schema):
                self._link.schema(self._timeout)
            # Asking for the cloud's image size counts against the timeout. Resizing does not.
            began = time.monotonic()
            rows, head = self._link.prepared(rows, schema, self._timeout)
            deadline += time.monotonic() - began
            head.MergeFrom(pb.PredictRequest(device=device))
            rows = self._within_budget(rows)
            size = rows.nbytes
            answers = self._link.predict(rows, head, lambda: deadline - time.monotonic())
        except (RefusedError, OverloadError):
            # Only these rows are turned down, and at once. The next may fare better.
            raise
        except SednaLikeError as error:
            cause = error
            run_blocking(lambda _: self._start_recovery(cause, size))
            if isinstance(error, InputError):
                raise
            return None
        self._budget.note_answered(size)
        # Not after a mere probe: a model that is always too slow would be waited for at once again.
        self._backoff.reset()
        return answers

    def close(self) -> None:
        self._connection.close()
        run_blocking(lambda _: self._stop_recovery())

    def _within_budget(self, rows: Array) -> Array:
        if (allowed := self._budget.allowed_bytes()) is None:
            return rows
        if rows[:1].nbytes > allowed:
            raise RefusedError(
                f"Rows of {rows[:1].nbytes:,} bytes keep missing the timeout of {self._timeout:g} "
                "s, and are held back for a while. Raise timeout, or send smaller rows."
            )
        return rows[: allowed // rows[:1].nbytes]

    async def _start_recovery(self, error: SednaLikeError, size: int) -> None:
        # Closing fails the calls that are under way, which must not start to probe for ever.
        if self.is_up:
            if size and isinstance(error, LateError):
                self._budget.note_late(size)
            self._recovery = asyncio.create_task(self._recover(error))

    async def _stop_recovery(self) -> None:
        if self._recovery:
            self._recovery.cancel()
            self._recovery = None

    async def _recover(self, error: SednaLikeError) -> None:
        while True:
            await self._backoff.wait(UnavailableError(f"{error} {self._while_down}"))
            if isinstance(error, InputError):
                await asyncio.sleep(REFUSED_PROBE_SECONDS)
            else:
                # The connection may sit on a dead link, or be full of rows that nobody awaits.
                await in_background(self._connection.hang_up)
            schema, device = self._latest
            head = pb.PredictRequest(device=device, **fingerprints(schema))
            head.pixel_range = 0  # Frames of uint8 suit any.
            try:
                await in_background(self._link.probe, head, self._patience)
            except SednaLikeError as next_error:
                error = next_error
            else:
                logger.info("%s answers again.", self._connection.name)
                self._recovery = None
                return
