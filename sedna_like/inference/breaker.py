"""A circuit breaker that keeps an edge from waiting for a cloud that is down or too slow."""

import logging
import math
import threading
import time
from pathlib import Path

from sedna_like.data import Schema
from sedna_like.errors import InputError, SednaLikeError, UnavailableError
from sedna_like.inference.client import InferenceClient, LateError, RemoteOutputs
from sedna_like.inference.messages import (
    OverloadError,
    RefusedError,
    are_frames,
    fingerprints,
    prepare_request,
)
from sedna_like.retry import Backoff
from sedna_like.transport.v1 import inference_pb2 as pb
from sedna_like.weights.layout import Array

logger = logging.getLogger(__name__)

PROBE_SECONDS = 15.0
"""The minimum timeout, in seconds, of the health check that an edge sends to a failed cloud.

With this timeout and the longest pause between retries, checks are still under 30 s apart.
"""
PROBE_ROUND_TRIPS = 5
"""The timeout of a health check of the cloud, as a multiple of the timeout of a prediction.

A health check gets longer because it must also open a new connection.
"""
REFUSED_PROBE_SECONDS = 10.0
"""The extra seconds between health checks while the cloud's server rejects this edge device.

A rejection, such as of a revoked certificate, lasts until a person fixes it.
"""
LONGEST_PAUSE_SECONDS = 600.0


class UploadBudget:
    """Limits the size of an edge's requests to the cloud when they keep timing out.

    A single timeout may be an outage, so it sets no limit. After each further consecutive timeout,
    requests are temporarily limited to half the size of the one that timed out. Each such limit
    lasts four times as long as the one before.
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


class CircuitBreaker:
    """A wrapper around `InferenceClient` that stops calling the cloud after a call has failed.

    Calls resume once a health check, which is retried in the background, succeeds.
    """

    def __init__(
        self,
        server: str,
        timeout: float,
        tls_dir: str | Path | None,
        insecure: bool,
        while_down: str = "The edge answers alone.",
    ) -> None:
        patience = max(PROBE_SECONDS, PROBE_ROUND_TRIPS * timeout)
        self._client = InferenceClient(server, timeout=patience, tls_dir=tls_dir, insecure=insecure)
        self.certificate_expires_at = self._client._dialer.certificate_expires_at
        self._while_down = while_down
        self._timeout = timeout
        self._budget = UploadBudget(timeout)
        self._recovery: threading.Thread | None = None
        self._starting = threading.Lock()
        self._closed = threading.Event()
        self._backoff = Backoff(math.inf)
        self._latest: tuple[Schema, pb.Device | None] = Schema(), None
        """The edge model's schema and the device's name and model version, from the last `predict`.

        Health checks of the cloud send these, so that they describe the model that the edge runs
        now.
        """

    @property
    def is_up(self) -> bool:
        return self._recovery is None and not self._closed.is_set()

    def predict(
        self, rows: Array, schema: Schema, device: pb.Device | None = None
    ) -> RemoteOutputs | None:
        """Return the cloud model's outputs, or None if the cloud is down or misses the timeout.

        On a link that is too slow for all the rows, only the first rows are sent and answered.
        """
        self._latest = schema, device
        if not self.is_up:
            return None
        client, began, size = self._client, time.monotonic(), 0
        try:
            # Asking for the cloud's image size counts against the timeout. Resizing does not.
            served = schema
            if are_frames(rows, schema):
                served = client._schema or client._describe(self._timeout)
            remaining = self._timeout - (time.monotonic() - began)
            rows, head = prepare_request(rows, schema, served, device)
            rows = self._within_budget(rows)
            size = rows.nbytes
            answers = client._predict(rows, head, remaining)
        except (RefusedError, OverloadError):
            # Only these rows are turned down, and at once. The next may fare better.
            raise
        except SednaLikeError as error:
            self._start_recovery(error, size)
            if isinstance(error, InputError):
                raise
            return None
        self._budget.note_answered(size)
        # Not after a probe, or a model that is always too slow would be asked again at once.
        self._backoff.reset()
        return answers

    def close(self) -> None:
        self._closed.set()
        self._client.close()

    def _within_budget(self, rows: Array) -> Array:
        if (allowed := self._budget.allowed_bytes()) is None:
            return rows
        if rows[:1].nbytes > allowed:
            raise RefusedError(
                f"Rows of {rows[:1].nbytes:,} bytes keep missing the timeout of {self._timeout:g} "
                "s, and are held back for a while. Raise timeout, or send smaller rows."
            )
        return rows[: allowed // rows[:1].nbytes]

    def _start_recovery(self, error: SednaLikeError, size: int) -> None:
        with self._starting:
            if self.is_up:
                if size and isinstance(error, LateError):
                    self._budget.note_late(size)
                self._recovery = threading.Thread(target=self._recover, args=[error], daemon=True)
                self._recovery.start()

    def _recover(self, error: SednaLikeError) -> None:
        while not self._closed.is_set():
            pause = self._backoff.delay_after(UnavailableError(f"{error} {self._while_down}"))
            is_refused = isinstance(error, InputError)
            self._closed.wait(pause + REFUSED_PROBE_SECONDS * is_refused)
            if not is_refused:
                # The connection may sit on a dead link, or be full of rows that nobody awaits.
                self._client._hang_up()
            schema, device = self._latest
            head = pb.PredictRequest(device=device, **fingerprints(schema))
            head.pixel_range = 0  # Frames of uint8 suit any pixel range.
            try:
                self._client._probe(head)
            except SednaLikeError as next_error:
                error = next_error
            else:
                logger.info("%s answers again.", self._client._name)
                self._recovery = None
                return
