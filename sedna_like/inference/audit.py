"""Have the cloud check a random share of the rows that the edge was sure of."""

import queue
import threading
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from sedna_like.inference.prometheus import EdgeMetrics
from sedna_like.weights.layout import Array

MAX_WAITING = 8
"""Batches. Further ones are not audited, so a slow link holds up nothing."""

Check = Callable[[], NDArray[np.bool_]]
"""Asks the cloud, and says for each row that it has answered whether it agrees."""


class Audit:
    """Runs checks one at a time in the background, where they delay and change no answer."""

    def __init__(self, share: float, metrics: EdgeMetrics) -> None:
        self._share = share
        self._metrics = metrics
        # Its own generator, which neither follows nor disturbs a user's seed.
        self._random = np.random.default_rng()
        self._waiting: queue.SimpleQueue[Check | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="sedna-like audit", daemon=True).start()

    def choose(self, hard: NDArray[np.bool_]) -> Array:
        """Return the positions of the easy rows to check."""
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
