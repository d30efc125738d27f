"""The served model behind its queue: what gRPC and HTTP share."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from sedna_like.errors import InputError, SednaLikeError, blamed_on, printable
from sedna_like.inference.batching import MAX_CALL_ROWS, Answered, Batcher, OverloadError
from sedna_like.inference.live import Served, current, predict_with
from sedna_like.inference.messages import can_travel
from sedna_like.inference.prometheus import ServerMetrics
from sedna_like.models import Model
from sedna_like.settings.peers import ServerSettings
from sedna_like.transport.endpoints import MAX_PREDICTION_BYTES
from sedna_like.weights.layout import Array

logger = logging.getLogger(__name__)


class Predictor:
    """Runs the requests of every protocol through one `Batcher`, and counts how they end."""

    def __init__(self, served: Served, settings: ServerSettings, metrics: ServerMetrics) -> None:
        self.batcher = Batcher(self._run, settings.max_batch, settings.max_queue, metrics)
        self._served = served
        self._call_rows = max(settings.max_batch, MAX_CALL_ROWS)
        self._metrics = metrics
        self._failures: set[type] = set()

    @property
    def model(self) -> Model:
        """The version that serves now."""
        return current(self._served)

    @contextmanager
    def counted(self) -> Iterator[None]:
        """Count a request. Of each kind of failure, only the first is logged."""
        try:
            yield
        except OverloadError:
            self._metrics.refused.inc()
            raise
        except SednaLikeError as error:
            self._metrics.failed.inc()
            if type(error) not in self._failures:
                self._failures.add(type(error))
                shown = printable(str(error))
                logger.warning("A request failed: %s", shown, exc_info=error.__cause__)
            raise
        self._metrics.answered.inc()

    def _run(self, rows: Array) -> Answered:
        model = self.model
        if not len(rows):
            return Answered(rows, model)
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
        return Answered(np.concatenate(outputs) if outputs[1:] else outputs[0], model)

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
