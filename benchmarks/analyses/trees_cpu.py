"""The CPU time of boosted trees in a simulation under masks, beside pooled XGBoost's.

    PYTHONPATH=. python benchmarks/analyses/trees_cpu.py [ROWS]

The simulation's time is that of the aggregator and all sites together. XGBoost gets one thread.
"""

import os
import sys
import tempfile

from workload import COLUMNS, SITES, table
from xgboost import XGBClassifier

from sedna_like import DataSource, simulate
from sedna_like.analyses import BoostedTrees


def cpu_seconds() -> float:
    return sum(os.times()[:4])


if __name__ == "__main__":
    x, y = table(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
    trees, names = BoostedTrees(), tuple(f"x{index}" for index in range(COLUMNS))
    sites = [DataSource(x[site::SITES], y[site::SITES], columns=names) for site in range(SITES)]
    start = cpu_seconds()
    XGBClassifier(n_estimators=trees.trees, eta=trees.learning_rate, n_jobs=1).fit(x, y)
    middle = cpu_seconds()
    with tempfile.TemporaryDirectory() as store:
        simulate(trees, sites, job="bench", store=store, processes=1)
    ours, theirs = cpu_seconds() - middle, middle - start
    print(
        f"{trees.trees} trees on {len(y):,} rows of {COLUMNS} columns: sedna_like {ours:.1f} s of "
        f"CPU, XGBoost {theirs:.1f} s, which is {ours / theirs:.1f}x."
    )
