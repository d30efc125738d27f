"""Joint inference on the edge: predict locally, and ask the cloud's model about uncertain rows."""

import inspect
import logging
import math
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sedna_like.data.images import detached, resized
from sedna_like.errors import InputError, SednaLikeError
from sedna_like.inference.breaker import CircuitBreaker
from sedna_like.inference.client import RemoteOutputs
from sedna_like.inference.drift import Audit, DriftMonitor
from sedna_like.inference.live import (
    as_served,
    current,
    device_name,
    is_refusing,
    predict_with,
    version_number,
)
from sedna_like.inference.messages import are_frames, as_array
from sedna_like.inference.miners import ConfidenceMiner, check_fraction
from sedna_like.inference.prometheus import EdgeMetrics
from sedna_like.models import Model
from sedna_like.models.outputs import Classes
from sedna_like.monitoring import serving_metrics, show_progress
from sedna_like.retry import REMINDER_SECONDS
from sedna_like.settings.address import Address
from sedna_like.settings.checks import check_seconds
from sedna_like.transport.v1 import inference_pb2 as pb
from sedna_like.weights.layout import Array

logger = logging.getLogger(__name__)

_SOURCES = np.array(["edge", "cloud"])


@dataclass(frozen=True, eq=False)
class Prediction:
    """The result of `JointInference.predict`: each row's output, and which model gave it."""

    output: Array
    """The model output for each input row of a joint inference call.

    It comes from the cloud's model for rows that the cloud answered, and otherwise from the edge's.
    """
    source: NDArray[np.str_]
    """For each row, which model gave the output: "edge" or "cloud"."""
    hard: NDArray[np.bool_]
    """For each row, whether the edge's model was unsure of it, so that it was due for the cloud.

    It is True even if the cloud failed to answer the row.
    """
    version: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    """For each input row, the version number of the edge or cloud model that gave its output.

    It is 0 if that model was not loaded from the model store.
    """


class JointInference:
    """Predicts with a small model on the edge, and asks a cloud model about uncertain (hard) rows.

    If the cloud does not answer, the edge model's prediction is used. After a timeout, the cloud is
    skipped until a health check in the background succeeds.

    Args:
        edge_estimator: The edge's model: an object with `predict`, a class that makes one, a stored
            `Model` or a `LiveModel`.
        cloud: HOST:PORT of `sedna-like serve`. Without it, no row leaves the device.
        miner: A function that takes the edge model's outputs, and returns for each row whether it
            is hard. By default, `ConfidenceMiner()`.
        timeout: Seconds for which a call waits for the cloud.
        on_hard: A callback, such as `HardExamples(...).add`, that gets the hard rows and their
            final outputs. It also gets `ids`, `version` and `schema`, if it has parameters of those
            names. If it raises, the error is logged and the predictions are still returned.
        audit: The fraction of confident rows, from 0 to 1, that is also sent to the cloud in the
            background as a spot check. The edge's predictions for them are still returned, and the
            metrics count how often the cloud disagrees.
        tls_dir: A folder with ca.crt, tls.crt and tls.key, for mutual TLS.
        insecure: Allow unencrypted connections to other machines.
        metrics_listen: HOST:PORT on which to serve Prometheus metrics.
    """

    def __init__(
        self,
        edge_estimator: Any,
        *,
        cloud: str | None = None,
        miner: Callable[[Array], Any] | None = None,
        timeout: float = 1.0,
        on_hard: Callable[..., object] | None = None,
        audit: float = 0.0,
        tls_dir: str | Path | None = None,
        insecure: bool = False,
        metrics_listen: str | None = None,
    ) -> None:
        show_progress()
        check_seconds(timeout, "timeout")
        check_fraction(audit, "audit")
        if audit and cloud is None:
            raise InputError("An audit asks the cloud. Give cloud, or leave out audit.")
        for name, function in (("miner", miner), ("on_hard", on_hard)):
            if function is not None and (isinstance(function, type) or not callable(function)):
                raise InputError(f"{name} is {function!r}. Give a function, or an instance.")
        if metrics_listen is not None:
            Address.parse(metrics_listen, "metrics_listen")
        connect = (
            None if cloud is None else partial(CircuitBreaker, cloud, timeout, tls_dir, insecure)
        )
        self._cloud = remote = connect() if connect else None
        self._edge = as_served(edge_estimator)
        self._miner = ConfidenceMiner() if miner is None else miner
        self._on_hard = on_hard
        self._details = _details_taken_by(on_hard) if on_hard else set()
        self._name = device_name(self._edge, tls_dir)
        self._monitor: DriftMonitor | None = None
        self._needs_classes = bool(audit or metrics_listen or "_output_kind" in self._details)
        self._warned_at: dict[str, float] = {}
        self._metrics = metrics = EdgeMetrics()
        metrics.cloud_up.set_function(lambda: bool(remote and remote.is_up))
        metrics.version.set_function(lambda: version_number(self._edge))
        metrics.refusing.set_function(lambda: is_refusing(self._edge))
        metrics.input_drift.set_function(lambda: self.drift)
        metrics.prediction_drift.set_function(
            lambda: self._monitor.prediction_drift() if self._monitor else math.nan
        )
        self._open = ExitStack()
        expiry = remote.certificate_expires_at if remote else None
        self._open.enter_context(serving_metrics(metrics.registry, metrics_listen, expiry))
        self._audit = Audit(audit, metrics) if audit else None
        # With a connection and a breaker of its own, a slow audit costs the hard rows nothing.
        self._auditor = connect("Audits pause.") if connect and audit else None
        for each in (remote, self._auditor, self._audit):
            if each:
                self._open.callback(each.close)

    @property
    def drift(self) -> float:
        """The shift of the last 200 input rows from the input statistics stored with the model.

        It is in standard deviations, and above 1 is worth an alert. It is NaN if the model has no
        such statistics (its `profile`), and before the 100th row.
        """
        return self._monitor.input_drift() if self._monitor else math.nan

    def predict(self, batch: Any, *, ids: Any = None) -> Prediction:
        """Predict each row with the edge's model, or with the cloud's where the edge is unsure.

        If the cloud fails, the edge's prediction is returned and nothing is raised. Many threads
        may call this at once, provided that the estimator is thread-safe.

        Args:
            batch: An array of numbers or text, unscaled, since each model applies its own scaling.
                A tabular model also takes a DataFrame or a dict, whose columns are matched by name.
                An image model takes pixel arrays of any size, file paths or Pillow images.
            ids: The caller's own id for each row, such as a serial number, to pass to `on_hard`.
        """
        model = current(self._edge)
        schema = model.schema
        rows = as_array(batch, schema)
        if ids is not None and np.shape(ids) != rows.shape[:1]:
            raise InputError(f"ids has the shape {np.shape(ids)}. Give a list of {len(rows)} ids.")
        if not len(rows):
            return Prediction(np.empty(0), _SOURCES[:0], np.empty(0, bool))
        own = resized(rows, schema.images) if schema.images and are_frames(rows, schema) else rows
        # A copy: Keras's preprocess_input, for one, scales in place what the cloud must get raw.
        output = predict_with(self._edge, model, own.copy())
        hard = self._mined(output, len(rows))
        classes = self._observe(model, own, output)
        if self._audit and classes.names and len(chosen := self._audit.choose(hard)):
            with suppress(InputError):  # A file that is gone already is not audited.
                kept = detached(rows[chosen]) if are_frames(rows, schema) else rows[chosen]
                self._audit.submit(partial(self._agrees, model, classes, kept, output[chosen]))
        version = np.array([version_number(model)]).repeat(len(rows))
        result = Prediction(output, _SOURCES[:1].repeat(len(rows)), hard, version)
        if count := int(np.count_nonzero(hard)):
            self._metrics.hard_rows.inc(count)
            result = self._with_cloud_answers(result, model, rows[hard])
            self._report(rows[hard], result, model, classes, ids)
        else:
            self._metrics.edge_rows.inc(len(rows))
        return result

    def close(self) -> None:
        """Close the cloud connection, and stop serving metrics. A `LiveModel` is left open."""
        self._open.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _mined(self, output: Array, count: int) -> NDArray[np.bool_]:
        if output.shape[:1] != (count,):
            raise InputError(
                f"The edge's predict() returned the shape {output.shape} for {count} rows. "
                "Give an array of rows, even for one, and return an output for each."
            )
        hard = np.asarray(self._miner(output))
        if hard.shape != (count,) or hard.dtype != bool:
            raise InputError(
                f"The miner returned {hard.dtype} of shape {hard.shape} for {count} rows. "
                "Return one boolean a row."
            )
        return hard

    def _observe(self, model: Model, rows: Array, output: Array) -> Classes:
        monitor = self._monitor
        if monitor is None or monitor.model is not model:
            classes = Classes(())
            if self._needs_classes:
                classes = Classes.of(model.predict, model.schema, rows, output, model._output_kind)
            if self._audit and not classes.names:
                logger.warning("The model's outputs name no classes, so no row is audited.")
            monitor = self._monitor = DriftMonitor(model, classes, self._metrics)
        monitor.observe(rows, output)
        return monitor.classes

    def _with_cloud_answers(self, own: Prediction, model: Model, hard_rows: Array) -> Prediction:
        output, places = own.output, own.hard.nonzero()[0]
        usable, answers = self._ask(self._cloud, model, hard_rows, output[places])
        places = places[usable]
        if len(places):
            output = output.astype(np.result_type(output, answers.output))
            output[places], own.version[places] = answers
            own.source[places] = "cloud"
        self._metrics.cloud_rows.inc(len(places))
        self._metrics.edge_rows.inc(len(output) - len(places))
        return Prediction(output, own.source, own.hard, own.version)

    def _agrees(self, model: Model, classes: Classes, rows: Array, own: Array) -> NDArray[np.bool_]:
        usable, answers = self._ask(self._auditor, model, rows, own)
        if not len(usable):
            return np.empty(0, bool)
        return np.array(classes.numbers(own[usable]) == classes.numbers(answers.output), bool)

    def _ask(
        self, cloud: CircuitBreaker | None, model: Model, rows: Array, own: Array
    ) -> tuple[Array, RemoteOutputs]:
        """Send rows to the cloud's model, and return (indices of the answered rows, their outputs).

        Outputs that are not finite are dropped. If the request fails, both results are empty.
        """
        stored = model.version.name if model.version else ""
        device = pb.Device(name=self._name, model=stored, version=version_number(model))
        try:
            if cloud and (answers := cloud.predict(rows, model.schema, device)):
                output, version = answers
                _check_alike(output, own[: len(output)])
                usable = _usable_rows(output).nonzero()[0]
                if len(usable) < len(output):
                    self._warn("cloud", "The cloud's output is not finite. The edge's stands.")
                return usable, RemoteOutputs(output[usable], version[usable])
        except (SednaLikeError, MemoryError) as error:
            self._warn("cloud", f"{error} The edge's answer stands.")
        return np.empty(0, np.intp), RemoteOutputs(own[:0], np.empty(0, np.int64))

    def _report(
        self, rows: Array, result: Prediction, model: Model, classes: Classes, ids: Any
    ) -> None:
        """Call the user's `on_hard` callback with the rows that the edge's model was unsure of.

        An error that the callback raises is logged, and not re-raised.
        """
        if self._on_hard is None:
            return
        details = {
            "ids": None if ids is None else np.asarray(ids, object)[result.hard],
            "version": version_number(model),
            "schema": model.schema,
            "_output_kind": classes.kind,
        }
        try:
            wanted = {name: details[name] for name in details.keys() & self._details}
            self._on_hard(rows, result.output[result.hard], **wanted)
        except Exception as error:
            self._warn("on_hard", f"on_hard raised {type(error).__name__}: {error}")

    def _warn(self, subject: str, text: str) -> None:
        now = time.monotonic()
        if now - self._warned_at.get(subject, -math.inf) > REMINDER_SECONDS:
            self._warned_at[subject] = now
            logger.warning("%s", text)


def _details_taken_by(on_hard: Callable[..., object]) -> set[str]:
    """Return the names of the extra parameters, such as `ids`, that an `on_hard` callback takes.

    Its first two parameters, which receive the rows and their outputs, are left out.
    """
    try:
        return set(list(inspect.signature(on_hard).parameters)[2:])
    except ValueError:  # some built-in functions have no signature
        return set()


def _usable_rows(output: Array) -> NDArray[np.bool_]:
    """Return a boolean mask of the rows of a model's output that contain no NaN and no +inf.

    A value of -inf is accepted, because it is a valid log-probability.
    """
    if output.dtype.kind in "biuU":
        return np.ones(len(output), bool)
    return np.array((output.reshape(len(output), -1) < math.inf).all(axis=1), bool)


def _check_alike(cloud: Array, edge: Array) -> None:
    # In one array with text, NumPy would turn every number into text too.
    mixes_text = edge.dtype != object and (cloud.dtype.kind == "U") != (edge.dtype.kind == "U")
    if cloud.shape != edge.shape or mixes_text:
        raise InputError(
            f"The cloud's outputs are {cloud.dtype} of shape {cloud.shape}, but the edge's are "
            f"{edge.dtype} of shape {edge.shape}. Serve a model for the same task."
        )
