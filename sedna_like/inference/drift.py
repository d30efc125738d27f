"""Watch what one version of the edge's model is given, and what it answers."""

import math
from collections import Counter, deque

import numpy as np

from sedna_like.data.images import in_pixel_range
from sedna_like.inference.prometheus import EdgeMetrics
from sedna_like.models import Model
from sedna_like.models.classes import Classes
from sedna_like.models.profiles import input_drift, prediction_drift, sample_positions
from sedna_like.weights.layout import Array

RECENT_ROWS = 200
FEWEST_ROWS = 100
"""Fewer rows could seem to have drifted by chance."""


class DriftMonitor:
    """Keeps a little of each recent row. The statistics are computed only when they are read."""

    def __init__(self, model: Model, classes: Classes, metrics: EdgeMetrics) -> None:
        self.model = model
        self.classes = classes
        self._profile = model.version.profile if model.version else None
        self._counters = [metrics.class_rows.labels(name) for name in classes.names]
        self._rows: deque[Array] = deque(maxlen=RECENT_ROWS)
        self._numbers: deque[int] = deque(maxlen=RECENT_ROWS)

    def observe(self, rows: Array, outputs: Array) -> None:
        if self._profile:
            self._rows.extend(sample_positions(rows[-RECENT_ROWS:]))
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
        if format := schema.images:
            inputs = np.array(
                [in_pixel_range(row, 255, format) if row.dtype == np.uint8 else row for row in rows]
            )
        else:
            inputs = schema.transform(np.array(rows))
        return input_drift(self._profile, inputs) if inputs.dtype.kind in "biuf" else math.nan

    def prediction_drift(self) -> float:
        numbers = list(self._numbers)
        if not self._profile or len(numbers) < FEWEST_ROWS:
            return math.nan
        return prediction_drift(self._profile, np.array(numbers))
