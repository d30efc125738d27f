"""200 simulated Keras workers against a bare training loop over the same shards.

    python benchmarks/simulation.py [Cnn | Mlp]

Each contender runs in a fresh process. The bare loop calls the same traced training steps, which
are faster than `fit`, so the difference is the protocol, the aggregator and the store.
"""

import json
import logging
import resource
import subprocess
import sys
import tempfile
import time

import numpy as np

from sedna_like import simulate
from sedna_like.data import partition_evenly

WORKERS = 200
ROWS = 60_000
ROUNDS = 5


def bare_loop(recipe, shards):
    estimator = recipe()
    weights = estimator.get_weights()
    for _ in range(ROUNDS):
        mean = [np.zeros_like(tensor) for tensor in weights]
        for shard in shards:
            estimator.set_weights(weights)
            estimator.train(shard)
            for total, tensor in zip(mean, estimator.get_weights(), strict=True):
                total += tensor * (len(shard) / ROWS)
        weights = mean


def measure(model, processes):
    """`processes` is 0 for the bare loop."""
    import keras_round

    logging.getLogger("sedna_like").setLevel(logging.WARNING)
    randomness = np.random.default_rng(0)
    data = randomness.random((ROWS, 28, 28, 1), np.float32), randomness.integers(10, size=ROWS)
    shards, recipe = partition_evenly(data, WORKERS), getattr(keras_round, model)
    began = time.perf_counter()
    if processes:
        with tempfile.TemporaryDirectory() as store:
            settings = {"job": "many", "store": store, "rounds": ROUNDS}
            last = simulate(recipe, shards, processes=processes, **settings)
        assert len(last.workers) == WORKERS
    else:
        bare_loop(recipe, shards)
    own, largest_child = (
        resource.getrusage(whose).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        for whose in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    return {
        "seconds": time.perf_counter() - began,
        "bytes": own + (processes * largest_child if processes > 1 else 0),
    }


def main(model="Cnn", processes=None):
    if processes is not None:
        print(json.dumps(measure(model, int(processes))))
        return
    results = [
        json.loads(subprocess.check_output([sys.executable, __file__, model, str(count)]))
        for count in range(3)
    ]
    for name, result in zip(("bare loop", "1 process", "2 processes"), results, strict=True):
        print(
            f"{model}, {name}: {result['seconds']:.1f} s, "
            f"{result['seconds'] / results[0]['seconds']:.2f}x, {result['bytes'] / 1e9:.2f} GB"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
