"""k-means as an analysis: sites sum their rows by nearest centre, and the centre averages them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sedna_like.analyses import Analysis


@dataclass(frozen=True)
class KMeans(Analysis):
    clusters: int = 3
    iterations: int = 20

    Request = list[list[float]]  # The centres.

    def max_queries(self, schema):
        return 1 + self.iterations

    def zeros(self, centres, schema):
        if len(centres) > self.clusters:
            raise ValueError("it has too many centres")
        return np.zeros(len(centres), np.int64), np.zeros((len(centres), len(schema.inputs)))

    def sums(self, rows, centres):
        nearest = np.argmin([((rows.x - centre) ** 2).sum(axis=1) for centre in centres], axis=0)
        members = nearest == np.arange(len(centres))[:, None]
        return members.sum(axis=1), members @ rows.x

    def steps(self, schema, min_count):
        counts, totals = yield np.zeros((1, len(schema.inputs)))
        # Start from the mean of all rows, pulled apart a little. No row is ever a centre.
        offsets = np.random.default_rng(0).normal(0, 1e-3, (self.clusters, len(schema.inputs)))
        centres = totals / counts + offsets
        for _ in range(self.iterations):
            counts, totals = yield centres
            is_large = counts >= min_count
            centres[is_large] = totals[is_large] / counts[is_large, None]
        table = pd.DataFrame(centres, columns=schema.inputs).assign(rows=counts)
        return self.Result(table[is_large].rename_axis("cluster"))
