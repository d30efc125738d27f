"""Analyses that do known arithmetic, and tables for them."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from sedna_like import metrics
from sedna_like.analyses import Analysis


@dataclass(frozen=True)
class Ladder(Analysis):
    """Each request adds to an offset, and a site sums its rows plus all the offsets so far.

    While the file that HOLD names exists, the step that it holds does not end.
    """

    rungs: int = 3
    width: int = 1

    Request = int

    def max_queries(self, schema):
        return self.rungs

    def zeros(self, request, schema):
        if request < 0:
            raise ValueError("it is negative")
        return np.zeros(()), np.zeros(self.width, np.int32)

    def sums(self, rows, request):
        offset = sum(rows.earlier) + request
        return (rows.x[:, 0] + offset).sum(), np.full(self.width, len(rows.x))

    def steps(self, schema, min_count):
        request, means = 1, []
        for rung in range(self.rungs):
            total, counts = yield request
            assert (counts == counts[0]).all()
            means.append(total / counts[0])
            request = int(means[-1]) % 7
            hold = Path(os.environ.get("HOLD", "/nonexistent"))
            while hold.exists() and hold.read_text() == str(rung):
                hold.with_suffix(".reached").touch()
                time.sleep(0.01)
        return self.Result(pd.DataFrame({"mean": means}), {"min_count": min_count})


@dataclass(frozen=True)
class Mean(Analysis):
    """A model that predicts the mean label."""

    labels = ("outcome",)

    def max_queries(self, schema):
        return 1

    def zeros(self, request, schema):
        return np.zeros(2)

    def sums(self, rows, request):
        return np.array([rows.y.sum(), len(rows.y)])

    def steps(self, schema, min_count):
        total, count = yield []
        return self.Result(pd.DataFrame({"mean": [total / count]}), {}, {"mean": total / count})

    def evaluate(self, tensors, rows):
        return {"rmse": metrics.rmse(rows.y[:, 0], np.full(len(rows.y), tensors["mean"]))}


def table(*ages):
    return pd.DataFrame({"age": np.array(ages, float)})


SITES = {"a": table(1, 2, 3), "b": table(10, 20, 30, 40), "c": table(4, 5, 5)}
MEANS = [13.0, 19.0, 24.0]
"""The result of `Ladder()` over `SITES`, whose mean is 12. It requests 1, 6 and 5."""
