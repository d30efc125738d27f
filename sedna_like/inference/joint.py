"""The edge's side of joint inference."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sedna_like.errors import InputError, SednaLikeError
from sedna_like.inference.cloud import CloudModel
from sedna_like.inference.live import as_served, version_number
from sedna_like.inference.messages import check_sendable
from sedna_like.inference.metrics import EdgeMetrics
from sedna_like.inference.miners import ConfidenceMiner
from sedna_like.inference.tables import as_array
from sedna_like.monitoring.endpoint import serving_metrics
from sedna_like.monitoring.logs import show_progress
from sedna_like.retry import REMINDER_SECONDS
from sedna_like.settings.address import Address
from sedna_like.settings.checks import check_seconds
from sedna_like.transport.endpoints import Dialer
from sedna_like.weights.layout import Array

logger = logging.getLogger(__name__)

_SOURCES = np.array(["edge", "cloud"])


@dataclass(frozen=True, eq=False)
class Prediction:
    """What `JointInference.predict` returns: arrays with one row for each of the batch's."""

    output: Array
    """The cloud's output where it answered, and otherwise the edge's."""
    source: NDArray[np.str_]
    """Who answered: "edge" or "cloud"."""
    hard: NDArray[np.bool_]
    """What the miner said. A hard row that the cloud did not answer has the source "edge"."""


class JointInference:
    """Answers on the edge, and sends only the hard rows to the cloud.

    The edge's answer stands whenever the cloud's does not come. After a timeout, no call waits for
    the cloud until a probe in the background has got through.

    Args:
        edge_estimator: Anything with `predict`, a class that makes it, or a stored or live model.
        cloud: HOST:PORT of `sedna-like serve`. Without it, no row leaves the device.
        miner: A function from the edge's outputs to one boolean a row. By default,
            `ConfidenceMiner()`.
        timeout: Seconds for which a call waits for the cloud.
        on_hard: Called with the hard rows and their final outputs, such as `HardExamples(...).add`.
            What it raises is logged, and costs no answer.
        tls_dir: A folder with ca.crt, tls.crt and tls.key, for mutual TLS.
        insecure: Allow plaintext beyond this machine.
        metrics_listen: HOST:PORT on which to serve Prometheus metrics.
    """

    def __init__(
        self,
        edge_estimator: Any,
        *,
        cloud: str | None = None,
        miner: Callable[[Array], Any] | None = None,
        timeout: float = 1.0,
        on_hard: Callable[[Array, Array], object] | None = None,
        tls_dir: str | Path | None = None,
        insecure: bool = False,
        metrics_listen: str | None = None,
    ) -> None:
        show_progress()
        check_seconds(timeout, "timeout")
        for name, function in (("miner", miner), ("on_hard", on_hard)):
            if function is not None and (isinstance(function, type) or not callable(function)):
                raise InputError(f"{name} is {function!r}. Give a function, or an instance.")
        if metrics_listen is not None:
            Address.parse(metrics_listen, "metrics_listen")
        dialer = None if cloud is None else Dialer(cloud, tls_dir, insecure)
        self._cloud = remote = CloudModel(dialer, timeout) if dialer else None
        self._edge = as_served(edge_estimator)
        self._miner = ConfidenceMiner() if miner is None else miner
        self._on_hard = on_hard
        self._warned_at: dict[str, float] = {}
        self._metrics = metrics = EdgeMetrics()
        metrics.cloud_up.set_function(lambda: bool(remote and remote.is_up))
        metrics.version.set_function(lambda: version_number(self._edge))
        self._open = ExitStack()
        expiry = dialer.certificate_expires_at if dialer else None
        self._open.enter_context(serving_metrics(metrics.registry, metrics_listen, expiry))
        if remote:
            self._open.callback(remote.close)

    def predict(self, batch: Any) -> Prediction:
        """Answer each row of `batch`. No fault of the cloud's makes this raise.

        `batch` is an array of numbers or text, as measured: each model applies its own scaling. For
        a model that was trained on a table it may also be a DataFrame or a dict, whose columns are
        found by name. Many threads may call this at once, if they may call the estimator.
        """
        rows = as_array(batch, self._edge.schema)
        if not len(rows):
            return Prediction(np.empty(0), _SOURCES[:0], np.empty(0, bool))
        # A copy: Keras's preprocess_input, for one, scales in place what the cloud must get raw.
        output = self._edge.predict(rows.copy())
        if output.shape[:1] != rows.shape[:1]:
            raise InputError(
                f"The edge's predict() returned the shape {output.shape} for {len(rows)} rows. "
                "Give an array of rows, even for one, and return an output for each."
            )
        hard = np.asarray(self._miner(output))
        if hard.shape != rows.shape[:1] or hard.dtype != bool:
            raise InputError(
                f"The miner returned {hard.dtype} of shape {hard.shape} for {len(rows)} rows. "
                "Return one boolean a row."
            )
        sent = 0
        if count := int(np.count_nonzero(hard)):
            self._metrics.hard_rows.inc(count)
            if (answer := self._ask_cloud(rows[hard], output[hard])) is not None:
                output = output.astype(np.result_type(output, answer))
                output[hard], sent = answer, count
                self._metrics.cloud_rows.inc(count)
            self._report(rows[hard], output[hard])
        self._metrics.edge_rows.inc(len(rows) - sent)
        source = _SOURCES[hard.astype(int)] if sent else _SOURCES[:1].repeat(len(rows))
        return Prediction(output, source, hard)

    def close(self) -> None:
        """Hang up on the cloud, and stop serving metrics. A `LiveModel` is left open."""
        self._open.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _ask_cloud(self, rows: Array, own: Array) -> Array | None:
        if self._cloud is None:
            return None
        check_sendable(rows)
        try:
            answer = self._cloud.predict(rows, self._edge.schema)
            if answer is not None:
                _check_alike(answer, own)
        except SednaLikeError as error:
            self._warn("cloud", f"{error} The edge's answer stands.")
            return None
        return answer

    def _report(self, rows: Array, output: Array) -> None:
        """A full disk is no reason to withhold an answer."""
        if self._on_hard is not None:
            try:
                self._on_hard(rows, output)
            except Exception as error:
                self._warn("on_hard", f"on_hard raised {type(error).__name__}: {error}")

    def _warn(self, subject: str, text: str) -> None:
        now = time.monotonic()
        if now - self._warned_at.get(subject, -math.inf) > REMINDER_SECONDS:
            self._warned_at[subject] = now
            logger.warning("%s", text)


def _check_alike(cloud: Array, edge: Array) -> None:
    # In one array with text, NumPy would turn every number into text too.
    mixes_text = edge.dtype != object and (cloud.dtype.kind == "U") != (edge.dtype.kind == "U")
    if cloud.shape != edge.shape or mixes_text:
        raise InputError(
            f"The cloud's outputs are {cloud.dtype} of shape {cloud.shape}, but the edge's are "
            f"{edge.dtype} of shape {edge.shape}. Serve a model for the same task."
        )
