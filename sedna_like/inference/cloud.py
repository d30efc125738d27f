"""Ask the cloud's model, and stop asking while it is away."""

import asyncio
import logging
import math
import threading
import time
from typing import cast

import grpc
import numpy as np

from sedna_like.data import Schema
from sedna_like.errors import SednaLikeError, UnavailableError, printable
from sedna_like.inference.messages import SERVICE, decode_rows, encode_rows, fingerprints
from sedna_like.retry import Backoff
from sedna_like.transport.chunks import CHUNK_BYTES, serialize
from sedna_like.transport.endpoints import Dialer
from sedna_like.transport.loop import in_background, run_blocking
from sedna_like.transport.v1 import inference_pb2 as pb
from sedna_like.weights.layout import Array

logger = logging.getLogger(__name__)

PROBE_SECONDS = 15.0
"""Long enough for a handshake on a poor link. With the longest back-off, it stays under 30 s."""
MAX_REQUEST_ROWS = 256

# With these, a live cloud turns one request down at once. The next may fare better.
_REFUSALS = (
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.FAILED_PRECONDITION,
)


class RefusedError(UnavailableError):
    """The cloud is there, but has not answered these rows."""


class CloudModel:
    """After one call has failed, none is made until a probe in the background has got through."""

    def __init__(self, dialer: Dialer, timeout: float) -> None:
        self._dialer = dialer
        self._timeout = timeout
        self._channel: grpc.Channel | None = None
        self._dialling = threading.Lock()
        self._recovery: asyncio.Task[None] | None = None
        self._backoff = Backoff(math.inf)
        self._closed = False

    @property
    def is_up(self) -> bool:
        return self._recovery is None and not self._closed

    def predict(self, rows: Array, schema: Schema, output_bytes: int = 0) -> Array | None:
        """Return the outputs within the timeout, or None while the cloud is away.

        `output_bytes` is about the size of them all, since an answer must fit in a message too.
        """
        if not self.is_up:
            return None
        deadline = time.monotonic() + self._timeout
        fitting = CHUNK_BYTES * len(rows) // max(1, rows.nbytes, output_bytes)
        step = min(MAX_REQUEST_ROWS, max(1, fitting))
        outputs = []
        for start in range(0, len(rows), step):
            part = encode_rows(rows[start : start + step])
            request = pb.PredictRequest(rows=part, **fingerprints(schema))
            reply = self._ask(request, deadline - time.monotonic())
            if reply is None:
                return None
            outputs.append(decode_rows(reply.output))
        if len({output.shape[1:] for output in outputs}) > 1:
            raise RefusedError("The cloud's outputs have changed their shape within one batch.")
        return np.concatenate(outputs)

    def close(self) -> None:
        self._closed = True
        run_blocking(lambda _: self._stop_recovery())
        self._hang_up()

    def _ask(self, request: pb.PredictRequest, timeout: float) -> pb.PredictReply | None:
        try:
            reply = self._call(request, timeout)
        except RefusedError:
            raise
        except SednaLikeError as error:
            cause = error
            run_blocking(lambda _: self._start_recovery(cause))
            return None
        # Not after a mere probe: a model that is always too slow would be waited for at once again.
        self._backoff.reset()
        return reply

    async def _start_recovery(self, error: SednaLikeError) -> None:
        # Closing fails the calls that are under way, which must not start to probe for ever.
        if self.is_up:
            self._recovery = asyncio.create_task(self._recover(error))

    async def _stop_recovery(self) -> None:
        if self._recovery:
            self._recovery.cancel()
            self._recovery = None

    async def _recover(self, error: SednaLikeError) -> None:
        while True:
            await self._backoff.wait(UnavailableError(f"{error} The edge answers alone."))
            try:
                await in_background(self._probe)
            except SednaLikeError as next_error:
                error = next_error
            else:
                logger.info("The cloud at %s answers again.", self._dialer.address)
                self._recovery = None
                return

    def _probe(self) -> None:
        # A new channel dials at once, where the old one may sit on a dead link or a back-off.
        self._hang_up()
        self._call(pb.PredictRequest(), PROBE_SECONDS)

    def _call(self, request: pb.PredictRequest, timeout: float) -> pb.PredictReply:
        cloud = f"The cloud at {self._dialer.address}"
        with self._dialling:
            if self._closed:
                raise UnavailableError(f"{cloud} is no longer asked.")
            if self._channel is None:
                self._channel = self._dialer.open_blocking()
                self._predict = self._channel.unary_unary(
                    f"/{SERVICE}/Predict", serialize, pb.PredictReply.FromString
                )
            predict = self._predict
        try:
            return predict(request, timeout=timeout)
        except ValueError as error:  # another thread has just closed the channel
            raise UnavailableError(f"{cloud} is being dialled again.") from error
        except grpc.RpcError as error:
            if error.code() in _REFUSALS:
                said = printable(error.details() or "")
                raise RefusedError(f"{cloud} refused: {said}") from error
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise UnavailableError(f"{cloud} has not answered in time.") from error
            raise self._dialer.explain(cast(grpc.aio.AioRpcError, error)) from error

    def _hang_up(self) -> None:
        with self._dialling:
            channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()
