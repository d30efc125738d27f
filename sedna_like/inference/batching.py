"""Run the requests that wait for the model together, on one thread."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sedna_like.errors import EstimatorError, SednaLikeError, UnavailableError
from sedna_like.inference.prometheus import ServerMetrics
from sedna_like.models import Model
from sedna_like.weights.layout import Array

QUEUE_BYTES_PER_PLACE = 4 * 2**20
"""A larger request takes up several of the queue's places."""
MAX_BATCH_BYTES = 64 * 2**20
"""Requests are joined only up to this size, since joining copies them."""
MAX_CALL_ROWS = 256
"""A larger request goes through the model in parts."""


class OverloadError(UnavailableError):
    """The queue is full."""


class Answered(NamedTuple):
    """Outputs, and the model that gave them."""

    output: Array
    model: Model


@dataclass(frozen=True, eq=False)
class _Request:
    """Rows that wait for the model, and the future of their answer."""

    rows: Array
    answer: asyncio.Future[Answered]


class Batcher:
    """Joins waiting requests into one call of the model.

    It never waits for more: a batch is whatever arrived while the last one ran.
    """

    def __init__(
        self,
        predict: Callable[[Array], Answered],
        max_batch: int,
        max_queue: int,
        metrics: ServerMetrics,
    ) -> None:
        self._predict = predict
        self._max_batch = max_batch
        self._max_queue = max_queue
        self._arriving = 0
        """The places that are kept for requests on their way."""
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[_Request] = deque()
        self._changed = threading.Condition()
        self._closed = False
        metrics.queued.set_function(lambda: len(self._waiting))
        # A daemon, so that a model that hangs cannot keep the process alive.
        threading.Thread(target=self._work, name="sedna-like model", daemon=True).start()

    @contextmanager
    def room_for(self, size: int) -> Iterator[None]:
        """Keep places in the queue while so many bytes arrive, or refuse them before they do."""
        self._check_room(size)
        self._arriving += _places(size)
        try:
            yield
        finally:
            self._arriving -= _places(size)

    async def submit(self, rows: Array) -> Answered:
        """Return the model's outputs. No rows wait their turn too, and come back as they are."""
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
        """Take the oldest request, and the next of its kind while they fit."""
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

    def _answers(self, batch: list[_Request]) -> list[Answered | SednaLikeError]:
        try:
            # This copies even one request, so the model may write into what it is given.
            output, model = self._predict(np.concatenate([request.rows for request in batch]))
        except BaseException as error:  # even sys.exit(), or all later requests would hang
            if len(batch) == 1:
                other = EstimatorError(f"The estimator raised {error!r}.")
                return [error if isinstance(error, SednaLikeError) else other]
            # In halves, until whoever is at fault stands alone.
            half = len(batch) // 2
            return self._answers(batch[:half]) + self._answers(batch[half:])
        answers: list[Answered | SednaLikeError] = []
        for request in batch:
            answers.append(Answered(output[: len(request.rows)], model))
            output = output[len(request.rows) :]
        return answers


def _places(size: int) -> int:
    return max(1, -(-size // QUEUE_BYTES_PER_PLACE))


def _deliver(batch: list[_Request], answers: list[Answered | SednaLikeError]) -> None:
    for request, answer in zip(batch, answers, strict=True):
        if request.answer.done():
            continue
        if isinstance(answer, SednaLikeError):
            request.answer.set_exception(answer)
        else:
            request.answer.set_result(answer)
