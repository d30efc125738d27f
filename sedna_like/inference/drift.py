"""Detect signs that the model on an edge device is getting less accurate.

The signs are drift in its inputs and predicted classes, and disagreement with the cloud's model on
a random sample of rows.
"""

import math
import queue
import threading
from collections import Counter, deque
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from sedna_like.data.images import in_pixel_range
from sedna_like.inference.prometheus import EdgeMetrics
from sedna_like.models import Model
from sedna_like.models.outputs import Classes
from sedna_like.models.profiles import (
    describes_inputs,
    features_for,
    features_of_samples,
    input_drift,
    prediction_drift,
    sample_positions,
)
from sedna_like.weights.layout import Array

RECENT_ROWS = 200
FEWEST_ROWS = 100
"""The number of input rows that must be observed before data drift is reported.

A smaller sample could appear to have drifted purely by chance.
"""
MAX_WAITING = 8
"""The maximum number of batches that wait to be spot-checked against the cloud's model.

While that many are waiting, no further edge predictions are chosen for a check.
"""

Check = Callable[[], NDArray[np.bool_]]
"""The type of a queued spot check: a function that sends some rows to the cloud's model.

It returns, for each row answered, whether the cloud predicts the same class as the edge's model.
"""


class DriftMonitor:
    """Measures how far recent inputs and predicted classes are from a model's stored statistics."""

    def __init__(self, model: Model, classes: Classes, metrics: EdgeMetrics) -> None:
        self.model = model
        self.classes = classes
        self._profile = model.version.profile if model.version else None
        self._counters = [metrics.class_rows.labels(name) for name in classes.names]
        self._is_described = describes_inputs(model.schema)
        self._rows: deque[Array] = deque(maxlen=RECENT_ROWS)
        """The recent rows: samples that the schema has yet to scale, or else their features."""
        self._numbers: deque[int] = deque(maxlen=RECENT_ROWS)

    def observe(self, rows: Array, outputs: Array) -> None:
        if self._profile and self._is_described:
            self._rows.extend(sample_positions(rows[-RECENT_ROWS:]))
        elif self._profile and rows.dtype.kind in "biuf" and rows.size:
            with np.errstate(invalid="ignore", over="ignore"):
                self._rows.extend(features_for(self._profile, rows[-RECENT_ROWS:]))
        if self._counters:
            numbers = self.classes.numbers(outputs).tolist()
            self._numbers.extend(numbers)
            for number, count in Counter(numbers).items():
                if number >= 0:
                    self._counters[number].inc(count)

    def input_drift(self) -> float:
        rows, schema = list(self._rows), self.model.schema
        if not self._profile or len(rows) < FEWEST_ROWS or len({row.shape for row in rows}) > 1:
            return math.nan
        if not self._is_described:
            return input_drift(self._profile, np.array(rows))
        if format := schema.images:
            inputs = np.array(
                [in_pixel_range(row, 255, format) if row.dtype == np.uint8 else row for row in rows]
            )
        else:
            inputs = schema.transform(np.array(rows))
        if inputs.dtype.kind not in "biuf":
            return math.nan
        return input_drift(self._profile, features_of_samples(inputs))

    def prediction_drift(self) -> float:
        numbers = list(self._numbers)
        if not self._profile or len(numbers) < FEWEST_ROWS:
            return math.nan
        return prediction_drift(self._profile, np.array(numbers))


class Audit:
    """Spot-checks the edge's confident predictions against the cloud's model, in the background."""

    def __init__(self, share: float, metrics: EdgeMetrics) -> None:
        self._share = share
        self._metrics = metrics
        # Its own generator, which neither follows nor disturbs a user's seed.
        self._random = np.random.default_rng()
        self._waiting: queue.SimpleQueue[Check | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="sedna-like audit", daemon=True).start()

    def choose(self, hard: NDArray[np.bool_]) -> Array:
        """Return the indices of randomly chosen rows to double-check with the cloud's model.

        Rows that the mask `hard` marks as uncertain are never chosen, since they go to the cloud
        anyway.
        """
        chosen = (self._random.random(len(hard)) < self._share).nonzero()[0]
        if len(chosen) and self._waiting.qsize() < MAX_WAITING:
            return chosen[~hard[chosen]]
        return chosen[:0]

    def submit(self, check: Check) -> None:
        self._waiting.put(check)

    def close(self) -> None:
        self._waiting.put(None)

    def _work(self) -> None:
        while check := self._waiting.get():
            agrees = check()
            self._metrics.agreed.inc(int(agrees.sum()))
            self._metrics.disagreed.inc(int((~agrees).sum()))
