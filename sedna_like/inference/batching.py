"""Queue an inference server's prediction requests, and run them through the model in batches.

Requests over gRPC and HTTP share the queue, and a user's estimator is called on one thread.
"""

import asyncio
import logging
import queue
import threading
import time
from collections import deque
from typing import NamedTuple

import numpy as np

from sedna_like.backend.runtimes import LiteRTModel, OnnxModel
from sedna_like.errors import EstimatorError, InputError, SednaLikeError, blame, printable
from sedna_like.inference.live import Served, current, predict_with
from sedna_like.inference.messages import (
    MAX_CALL_ROWS,
    OutputError,
    OverloadError,
    RefusedError,
    can_travel,
)
from sedna_like.inference.prometheus import ServerMetrics
from sedna_like.inference.room import BYTES_PER_PLACE, Claim, Room
from sedna_like.models import Model
from sedna_like.settings.peers import ServerSettings
from sedna_like.transport.endpoints import MAX_PREDICTION_BYTES
from sedna_like.weights.layout import Array

logger = logging.getLogger(__name__)

MAX_BATCH_BYTES = 64 * 2**20
"""The most bytes in a batch of merged requests, and in the outputs of one call of the model."""
QUICK_SECONDS = 0.005
"""The time within which a call of an ONNX or LiteRT model counts as quick.

A quick call runs on the event loop, since the way to a thread and back can take longer than the
call itself. It may also have any number of rows, since it cannot fill much memory in that time.
"""
STALL_PENALTY = 100
"""If a call on the event loop takes ten times `QUICK_SECONDS`, calls stay on the model's thread for
this many times as long as it took. A model's time can depend on the values in its rows."""
_MOST_FORMS = 256


class BatchOutputs(NamedTuple):
    """The outputs for one prediction request, and the model that computed them."""

    output: Array
    model: Model


class _Request:
    """A queued prediction request: its input rows, and the future that receives the outputs."""

    def __init__(self, rows: Array, answer: asyncio.Future[BatchOutputs | SednaLikeError]) -> None:
        self.rows = rows
        self.answer = answer


class _Cost(NamedTuple):
    """What the model's last call on rows of one dtype and shape has shown."""

    output_bytes: int = BYTES_PER_PLACE
    """The size of one row's output. It is assumed to be large until it has been seen."""
    quick_rows: int = 0
    """How many rows a call may have to be quick."""


_UNKNOWN = _Cost()


class Batcher:
    """Merges the prediction requests that wait at an inference server into one call of the model.

    It never waits for more: a batch is whatever arrived while the last one ran. Its methods are
    called on the event loop, and only one batch runs at a time.
    """

    def __init__(self, served: Served, settings: ServerSettings, metrics: ServerMetrics) -> None:
        self.room = Room(settings.max_queue * BYTES_PER_PLACE, "bytes")
        self._served = served
        self._max_batch = settings.max_batch
        self._max_queue = settings.max_queue
        self._metrics = metrics
        self._logged_failures: set[type] = set()
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[_Request] = deque()
        self._is_busy = False
        self._measured = self.model
        self._costs: dict[tuple[object, tuple[int, ...]], _Cost] = {}
        self._on_thread_until = 0.0
        self._batches: queue.SimpleQueue[list[_Request] | None] = queue.SimpleQueue()
        metrics.queued.set_function(lambda: len(self._waiting))
        # A daemon, so that a model that hangs cannot keep the process alive.
        threading.Thread(target=self._work, name="sedna-like model", daemon=True).start()

    @property
    def model(self) -> Model:
        """The model version that currently answers requests."""
        return current(self._served)

    def count(self, error: SednaLikeError | None = None) -> None:
        """Count a prediction request as answered, refused or failed, in the Prometheus metrics.

        The first failure of each exception type is logged.
        """
        if error is None:
            self._metrics.answered.inc()
        elif isinstance(error, OverloadError):
            self._metrics.refused.inc()
        else:
            self._metrics.failed.inc()
            if type(error) not in self._logged_failures:
                self._logged_failures.add(type(error))
                logger.warning("A request failed: %s", printable(str(error)))

    def output_bytes(self, rows: Array) -> int:
        """Return the expected size of the model's output for one of `rows`."""
        return self._cost(rows).output_bytes

    async def submit(self, rows: Array, claim: Claim) -> BatchOutputs:
        """Queue input rows for the served model, and return its outputs once they are computed.

        A request with no rows waits its turn in the queue too, but the model is not called for it.
        `claim` must hold the rows already, and keeps its room while they wait.
        """
        if len(self._waiting) >= self._max_queue:
            raise OverloadError(
                f"{len(self._waiting)} requests are waiting for the model. Try again shortly."
            )
        request = _Request(rows, self._loop.create_future())
        self._waiting.append(request)
        if not self._is_busy:
            # Not at once, so that the requests which have arrived together run together.
            self._is_busy = True
            self._loop.call_soon(self._start_batch)
        claim.is_working = True
        try:
            answer = await request.answer
        except asyncio.CancelledError:
            # The caller has given up, so its place goes to one who has not.
            if request in self._waiting:
                self._waiting.remove(request)
            raise
        finally:
            claim.is_working = False
            claim.note_moved()
        if isinstance(answer, SednaLikeError):
            raise answer
        return answer

    def close(self) -> None:
        self._batches.put(None)

    def _start_batch(self) -> None:
        """Take the next batch from the queue, and run it here or hand it to the model's thread.

        The batch is the oldest request plus others whose rows have the same shape and dtype, up to
        the limits on a batch's rows and bytes.
        """
        if not self._waiting:
            self._is_busy = False
            return
        batch = [self._waiting.popleft()]
        first, count = batch[0].rows, len(batch[0].rows)
        cost = self._cost(first)
        if self._waiting and count:
            widest, others = max(first[:1].nbytes, cost.output_bytes), deque[_Request]()
            for request in self._waiting:
                rows = request.rows
                # Texts of any lengths go together, and are padded to the longest.
                same_type = rows.dtype == first.dtype or rows.dtype.kind == first.dtype.kind == "U"
                width, total = max(widest, rows[:1].nbytes), count + len(rows)
                fits = count < total <= min(self._max_batch, MAX_BATCH_BYTES // width)
                if fits and same_type and rows.shape[1:] == first.shape[1:]:
                    batch.append(request)
                    widest, count = width, total
                else:
                    others.append(request)
            self._waiting = others
        if 0 < count <= cost.quick_rows and (began := time.monotonic()) >= self._on_thread_until:
            self._deliver(batch, self._answers(batch))
            if (seconds := time.monotonic() - began) > 10 * QUICK_SECONDS:
                self._on_thread_until = began + STALL_PENALTY * seconds
        else:
            self._batches.put(batch)

    def _work(self) -> None:
        while batch := self._batches.get():
            self._loop.call_soon_threadsafe(self._deliver, batch, self._answers(batch))
            del batch  # Its rows must not stay in memory until the next one comes.

    def _deliver(self, batch: list[_Request], answers: list[BatchOutputs | SednaLikeError]) -> None:
        for request, answer in zip(batch, answers, strict=True):
            if not request.answer.done():
                request.answer.set_result(answer)
        # After the answers' own tasks, so that each has room before the model makes more.
        self._loop.call_soon(self._start_batch)

    def _answers(self, batch: list[_Request]) -> list[BatchOutputs | SednaLikeError]:
        try:
            # This copies even one request, so the model may write into what it is given.
            output, model = self._run(np.concatenate([request.rows for request in batch]))
        except BaseException as error:  # even sys.exit(), or all later requests would hang
            if len(batch) == 1:
                return [self._explained(error, batch[0].rows)]
        else:
            answers: list[BatchOutputs | SednaLikeError] = []
            for request in batch:
                # A copy, since a model may reuse its buffer, and a view would keep a whole batch.
                answers.append(BatchOutputs(output[: len(request.rows)].copy(), model))
                output = output[len(request.rows) :]
            return answers
        # Retry in halves, so that only the request at fault fails.
        half = len(batch) // 2
        return self._answers(batch[:half]) + self._answers(batch[half:])

    def _explained(self, error: BaseException, rows: Array) -> SednaLikeError:
        """Return the error for a failed request: an `InputError` if its rows are at fault.

        They are if the estimator raises `ValueError`, or if it has only answered another shape.
        """
        if isinstance(error, SednaLikeError):
            error.__cause__ = error.__context__ = None
            return error.with_traceback(None)
        blamed = blame("The estimator", "in predict", error)
        shapes = {shape for _, shape in self._costs}
        is_unlike = len(shapes) == 1 and rows.shape[1:] not in shapes
        if isinstance(error, ValueError) or (is_unlike and not isinstance(error, MemoryError)):
            return RefusedError(str(blamed))
        return EstimatorError(str(blamed))

    def _cost(self, rows: Array) -> _Cost:
        if self.model is not self._measured:
            return _UNKNOWN
        return self._costs.get(_form_of(rows), _UNKNOWN)

    def _run(self, rows: Array) -> BatchOutputs:
        model = self.model
        if not len(rows):
            return BatchOutputs(rows, model)
        if model.schema.images and rows.dtype.kind == "U":
            # They would be opened as paths on this machine.
            raise InputError("The rows are text, but the model takes images. Send their pixels.")
        outputs: list[Array] = []
        done = size = 0
        while done < len(rows):
            cost = self._cost(rows)
            most = max(self._max_batch, MAX_CALL_ROWS, cost.quick_rows)
            count = max(1, min(most, MAX_BATCH_BYTES // cost.output_bytes))
            output = self._output(model, rows[done : done + count])
            done, size = done + len(output), size + output.nbytes
            if outputs and output.shape[1:] != outputs[0].shape[1:]:
                raise OutputError("The outputs' shape varies. Serve a model with one shape.")
            if size * len(rows) > MAX_PREDICTION_BYTES * done:
                raise InputError(
                    f"The outputs would have more than {MAX_PREDICTION_BYTES:,} bytes. "
                    "Send fewer rows at once."
                )
            outputs.append(output if done == len(rows) else output.copy())
        return BatchOutputs(np.concatenate(outputs) if outputs[1:] else outputs[0], model)

    def _output(self, model: Model, rows: Array) -> Array:
        self._metrics.batch_rows.observe(len(rows))
        began = time.perf_counter()
        try:
            output = predict_with(self._served, model, rows)
        finally:
            seconds = time.perf_counter() - began
            self._metrics.model_seconds.observe(seconds)
        if output.shape[:1] != rows.shape[:1] or not can_travel(output):
            raise OutputError(
                f"predict() returned {output.dtype} of shape {output.shape} for {len(rows)} rows. "
                "Return an array of numbers or text, with one row for each."
            )
        if model is not self._measured or len(self._costs) > _MOST_FORMS:
            self._costs, self._measured = {}, model
        # A user's own code may hang or depend on its thread, and the time for text on its length.
        is_steady = isinstance(model.estimator, OnnxModel | LiteRTModel) and rows.dtype.kind != "U"
        quick_rows = int(len(rows) * QUICK_SECONDS / max(seconds, 1e-6)) if is_steady else 0
        cost = _Cost(output.nbytes // len(rows) or 1, quick_rows)
        self._costs[_form_of(rows)] = cost
        return output


def _form_of(rows: Array) -> tuple[object, tuple[int, ...]]:
    """Return a row's type and shape. The shapes of a model's several inputs are in their dtype."""
    return rows.dtype if rows.dtype.names else rows.dtype.kind, rows.shape[1:]
