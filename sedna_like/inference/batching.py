"""Queue an inference server's prediction requests, and run them through the model in batches.

Requests over gRPC and HTTP share the queue, and the model is called on one thread.
"""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sedna_like.errors import (
    EstimatorError,
    InputError,
    SednaLikeError,
    blamed_on,
    printable,
)
from sedna_like.inference.live import Served, current, predict_with
from sedna_like.inference.messages import MAX_CALL_ROWS, OverloadError, can_travel
from sedna_like.inference.prometheus import ServerMetrics
from sedna_like.models import Model
from sedna_like.settings.peers import ServerSettings
from sedna_like.transport.endpoints import MAX_PREDICTION_BYTES
from sedna_like.weights.layout import Array

logger = logging.getLogger(__name__)

QUEUE_BYTES_PER_PLACE = 4 * 2**20
"""The bytes of input rows that count as one slot in the inference server's request queue.

The queue has `max_queue` slots, and a larger request takes several.
"""
MAX_BATCH_BYTES = 64 * 2**20
"""The maximum size in bytes of a batch that is made by merging queued prediction requests.

It limits memory use, since merging copies the requests' rows.
"""


class BatchOutputs(NamedTuple):
    """The outputs for one prediction request, and the model that computed them."""

    output: Array
    model: Model


@dataclass(frozen=True, eq=False)
class _Request:
    """A queued prediction request: its input rows, and the future that receives the outputs."""

    rows: Array
    answer: asyncio.Future[BatchOutputs]


class Batcher:
    """Merges the prediction requests that wait at an inference server into one call of the model.

    It never waits for more: a batch is whatever arrived while the last one ran.
    """

    def __init__(self, served: Served, settings: ServerSettings, metrics: ServerMetrics) -> None:
        self._served = served
        self._max_batch = settings.max_batch
        self._max_queue = settings.max_queue
        self._call_rows = max(settings.max_batch, MAX_CALL_ROWS)
        self._metrics = metrics
        self._logged_failures: set[type] = set()
        self._arriving = 0
        """The slots of the prediction queue that are reserved for requests still being uploaded."""
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[_Request] = deque()
        self._changed = threading.Condition()
        self._closed = False
        metrics.queued.set_function(lambda: len(self._waiting))
        # A daemon, so that a model that hangs cannot keep the process alive.
        threading.Thread(target=self._work, name="sedna-like model", daemon=True).start()

    @property
    def model(self) -> Model:
        """The model version that currently answers requests."""
        return current(self._served)

    @contextmanager
    def counted(self) -> Iterator[None]:
        """Count the prediction request that a `with` block handles in the Prometheus metrics.

        It counts as answered, as refused if the queue is full, or as failed. The first failure of
        each exception type is logged.
        """
        try:
            yield
        except OverloadError:
            self._metrics.refused.inc()
            raise
        except SednaLikeError as error:
            self._metrics.failed.inc()
            if type(error) not in self._logged_failures:
                self._logged_failures.add(type(error))
                shown = printable(str(error))
                logger.warning("A request failed: %s", shown, exc_info=error.__cause__)
            raise
        self._metrics.answered.inc()

    @contextmanager
    def room_for(self, size: int) -> Iterator[None]:
        """Reserve space in the prediction queue while a request of `size` bytes is being uploaded.

        The reservation lasts for the `with` block. Raise `OverloadError` if the queue is too full.
        """
        self._check_room(size)
        self._arriving += _places(size)
        try:
            yield
        finally:
            self._arriving -= _places(size)

    async def submit(self, rows: Array) -> BatchOutputs:
        """Queue input rows for the served model, and return its outputs once they are computed.

        A request with no rows waits its turn in the queue too, but the model is not called for it.
        """
        request = _Request(rows, self._loop.create_future())
        self._check_room(rows.nbytes)
        with self._changed:
            self._waiting.append(request)
            self._changed.notify()
        try:
            return await request.answer
        except asyncio.CancelledError:
            # The caller has given up, so its place goes to one who has not.
            with self._changed:
                if request in self._waiting:
                    self._waiting.remove(request)
            raise

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _check_room(self, size: int) -> None:
        with self._changed:
            taken = self._arriving + sum(_places(each.rows.nbytes) for each in self._waiting)
        if taken and taken + _places(size) > self._max_queue:
            raise OverloadError(
                f"{len(self._waiting)} requests are waiting for the model, and with those on "
                f"their way they take {taken} of the queue's {self._max_queue} places."
            )

    def _work(self) -> None:
        while batch := self._next_batch():
            self._loop.call_soon_threadsafe(_deliver, batch, self._answers(batch))
            del batch  # Its rows must not stay in memory until the next one comes.

    def _next_batch(self) -> list[_Request]:
        """Wait for a prediction request, and remove the next batch of requests from the queue.

        The batch is the oldest request plus others whose rows have the same shape and dtype, up to
        the limits on a batch's rows and bytes. It is empty once the batcher is closed.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            if self._closed:
                return []
            batch = [self._waiting.popleft()]
            first = batch[0].rows
            room = min(self._max_batch, MAX_BATCH_BYTES // (first[:1].nbytes or 1)) - len(first)
            for request in list(self._waiting) if len(first) and room > 0 else ():
                rows = request.rows
                alike = (rows.dtype, rows.shape[1:]) == (first.dtype, first.shape[1:])
                if alike and 0 < len(rows) <= room:
                    self._waiting.remove(request)
                    batch.append(request)
                    room -= len(rows)
            return batch

    def _answers(self, batch: list[_Request]) -> list[BatchOutputs | SednaLikeError]:
        try:
            # This copies even one request, so the model may write into what it is given.
            output, model = self._run(np.concatenate([request.rows for request in batch]))
        except BaseException as error:  # even sys.exit(), or all later requests would hang
            if len(batch) == 1:
                other = EstimatorError(f"The estimator raised {error!r}.")
                return [error if isinstance(error, SednaLikeError) else other]
            # Retry in halves, so that only the request at fault fails.
            half = len(batch) // 2
            return self._answers(batch[:half]) + self._answers(batch[half:])
        answers: list[BatchOutputs | SednaLikeError] = []
        for request in batch:
            answers.append(BatchOutputs(output[: len(request.rows)], model))
            output = output[len(request.rows) :]
        return answers

    def _run(self, rows: Array) -> BatchOutputs:
        model = self.model
        if not len(rows):
            return BatchOutputs(rows, model)
        if model.schema.images and rows.dtype.kind == "U":
            # They would be opened as paths on this machine.
            raise InputError("The rows are text, but the model takes images. Send their pixels.")
        outputs: list[Array] = []
        for start in range(0, len(rows), self._call_rows):
            outputs.append(self._output(model, rows[start : start + self._call_rows]))
            if outputs[-1].shape[1:] != outputs[0].shape[1:]:
                raise InputError("The outputs' shape varies. Serve a model with one shape.")
            if start and len(rows) * outputs[0][:1].nbytes > MAX_PREDICTION_BYTES:
                raise InputError(
                    f"The outputs would have more than {MAX_PREDICTION_BYTES:,} bytes. "
                    "Send fewer rows at once."
                )
        return BatchOutputs(np.concatenate(outputs) if outputs[1:] else outputs[0], model)

    def _output(self, model: Model, rows: Array) -> Array:
        self._metrics.batch_rows.observe(len(rows))
        with self._metrics.model_seconds.time(), blamed_on("The estimator", "in predict"):
            # A copy, because a model may reuse its buffer while this one waits to be sent.
            output = np.array(predict_with(self._served, model, rows))
        if output.shape[:1] != rows.shape[:1] or not can_travel(output):
            raise InputError(
                f"predict() returned {output.dtype} of shape {output.shape} for {len(rows)} rows. "
                "Return an array of numbers or text, with one row for each."
            )
        return output


def _places(size: int) -> int:
    return max(1, -(-size // QUEUE_BYTES_PER_PLACE))


def _deliver(batch: list[_Request], answers: list[BatchOutputs | SednaLikeError]) -> None:
    for request, answer in zip(batch, answers, strict=True):
        if request.answer.done():
            continue
        if isinstance(answer, SednaLikeError):
            request.answer.set_exception(answer)
        else:
            request.answer.set_result(answer)
