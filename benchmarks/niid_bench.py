"""Reproduce NIID-Bench's result for FedAvg on Fashion-MNIST with a Dirichlet 0.5 partition.

    apt-get install dataset-fashion-mnist
    python benchmarks/niid_bench.py

The recipe is that of Li et al., "Federated Learning on Non-IID Data Silos" (ICDE 2022), and the
data is Zalando Research's. It trains on 30 million samples. Stopped, it resumes from its store.
"""

import argparse
import gzip
import sys
from pathlib import Path

import keras
import numpy as np

from sedna_like import KerasEstimator, simulate
from sedna_like.data import partition_by_dirichlet
from sedna_like.storage.checkpoints import read_history

PUBLISHED = 0.8809  # the best of 50 rounds, in Flower's replication
TOLERANCE = 0.01
JOB = "niid-bench"


def layer(kind, units, inputs, *arguments):
    """The recipe is PyTorch's, so a layer starts and decays as it would there."""
    options = {}
    for tensor in ("kernel", "bias"):
        bound = inputs**-0.5
        options[f"{tensor}_initializer"] = keras.initializers.RandomUniform(-bound, bound)
        # Its gradient is a coupled weight decay of 1e-5.
        options[f"{tensor}_regularizer"] = keras.regularizers.L2(5e-6)
    return kind(units, *arguments, **options)


class LeNet(KerasEstimator):
    def build(self):
        layers = keras.layers
        model = keras.Sequential(
            [
                keras.Input((28, 28, 1)),
                layer(layers.Conv2D, 6, 25, 5),
                # Pooling and ReLU commute, and this order leaves ReLU a quarter of the work.
                layers.MaxPooling2D(),
                layers.ReLU(),
                layer(layers.Conv2D, 16, 150, 5),
                layers.MaxPooling2D(),
                layers.ReLU(),
                layers.Flatten(),
                layer(layers.Dense, 120, 256, "relu"),
                layer(layers.Dense, 84, 120, "relu"),
                layer(layers.Dense, 10, 84),
            ]
        )
        assert model.count_params() == 44_426
        model.compile(
            keras.optimizers.SGD(0.01, momentum=0.9),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            metrics=["accuracy"],
        )
        return model

    def train(self, train_data, *, seed):
        return super().train(train_data, epochs=10, batch_size=64, seed=seed)


def fashion_mnist(folder, split):
    def read(name, header):
        content = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    pixels = read("images-idx3", 16).reshape(-1, 28, 28, 1)
    return pixels / np.float32(255), read("labels-idx1", 8).astype(np.int32)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--store", default="checkpoints")
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--processes", type=int, default=1)
    options = parser.parse_args()
    if not options.data.is_dir():
        parser.error(f"There is no {options.data}. Install dataset-fashion-mnist, or give --data.")
    simulate(
        LeNet,
        partition_by_dirichlet(fashion_mnist(options.data, "train"), 10, alpha=0.5, min_rows=10),
        fashion_mnist(options.data, "t10k"),
        job=JOB,
        store=options.store,
        rounds=options.rounds,
        processes=options.processes,
    )
    history = read_history(options.store, JOB)
    best = max(history, key=lambda entry: entry.eval_metrics["accuracy"])
    accuracy = best.eval_metrics["accuracy"]
    print(
        f"Best test accuracy in {history[-1].round} rounds: {accuracy:.2%}, in round {best.round}. "
        f"Published: {PUBLISHED:.2%}."
    )
    sys.exit(abs(accuracy - PUBLISHED) > TOLERANCE)


if __name__ == "__main__":
    main()
