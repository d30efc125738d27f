"""200 simulated Keras workers against a bare training loop over the same shards. Needs Linux.

    python benchmarks/simulation.py

Each contender runs in a fresh process. The bare loop calls the same traced training steps, which
are faster than `fit`, so the difference is the protocol, the aggregator and the store.
"""

import json
import logging
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from sedna_like import simulate
from sedna_like.data import partition_evenly
from sedna_like.loading import load_object

ESTIMATOR = "keras_round:Cnn"
WORKERS = 200
ROWS = 60_000
ROUNDS = 4
CONTENDERS = {"Bare loop": 0, "One process": 1, "Two processes": 2}


def bare_loop(shards, after_round):
    estimator = load_object(ESTIMATOR)()
    weights = estimator.get_weights()
    for _ in range(ROUNDS):
        mean = [np.zeros_like(tensor) for tensor in weights]
        for shard in shards:
            estimator.set_weights(weights)
            estimator.train(shard)
            for total, tensor in zip(mean, estimator.get_weights(), strict=True):
                total += tensor * (len(shard) / ROWS)
        weights = mean
        after_round(None)


def peak_bytes():
    """Add up the peak resident memory of this process and of its children."""
    total = 0
    for path in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            status = path.read_text()
            if re.search(rf"^P?Pid:\s*{os.getpid()}$", status, re.MULTILINE):
                total += sum(1024 * int(kib) for kib in re.findall(r"VmHWM:\s*(\d+)", status))
    return total


def measure(processes):
    logging.getLogger("sedna_like").setLevel(logging.WARNING)
    randomness = np.random.default_rng(0)
    data = randomness.random((ROWS, 28, 28, 1), np.float32), randomness.integers(10, size=ROWS)
    shards, ends, peaks = partition_evenly(data, WORKERS), [], []

    def after_round(checkpoint):
        ends.append(time.perf_counter())
        # After the last round, the children are ending.
        if checkpoint is None or checkpoint.round < ROUNDS:
            peaks.append(peak_bytes())

    began = time.perf_counter()
    if processes:
        with tempfile.TemporaryDirectory() as store:
            settings = {"job": "many", "store": store, "rounds": ROUNDS, "after_round": after_round}
            last = simulate(ESTIMATOR, shards, processes=processes, **settings)
        assert len(last.workers) == WORKERS
    else:
        bare_loop(shards, after_round)
    return {
        "whole": time.perf_counter() - began,
        # The first round traces the model.
        "round": statistics.median(np.diff(ends[-ROUNDS:])),
        "bytes": max(*peaks, peak_bytes()),
    }


def compare():
    results = {
        name: json.loads(subprocess.check_output([sys.executable, __file__, str(processes)]))
        for name, processes in CONTENDERS.items()
    }
    bare = results["Bare loop"]
    for name, result in results.items():
        whole, round = (
            f"{result[k]:.1f} s ({result[k] / bare[k]:.2f}x)" for k in ("whole", "round")
        )
        print(f"{name}: {whole} in all, {round} a round, {result['bytes'] / 1e9:.2f} GB")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(int(sys.argv[1]))))
    else:
        compare()
