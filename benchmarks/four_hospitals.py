"""Reproduce FLamby's results on the heart disease records of four real hospitals.

    python benchmarks/four_hospitals.py FOLDER

FOLDER holds the four processed.*.data files of the UCI Heart Disease data (Janosi, Steinbrunn,
Pfisterer and Detrano, 1988; CC BY 4.0), from https://archive.ics.uci.edu/dataset/45. The recipe
is that of Ogier du Terrail et al., "FLamby" (NeurIPS 2022). It exits with 1 if a result is further
from the published mean than the published standard deviation, or local intercepts miss 80%.
"""

import argparse
import logging
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.model_selection import train_test_split

from sedna_like import metrics, simulate
from sedna_like.strategies import FedYogi

HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
SEEDS = range(42, 47)
ROUNDS, STEPS, BATCH_ROWS, INPUTS = 15, 100, 4, 13


class Logistic:
    """Logistic regression, which starts as PyTorch's linear layer does."""

    def __init__(self, seed):
        start = np.random.default_rng(seed).uniform(-1, 1, INPUTS + 1) / INPUTS**0.5
        self.slopes, self.intercept = start[:-1], start[-1:]

    def get_weights(self):
        return [self.slopes, self.intercept]

    def set_weights(self, weights):
        self.slopes, self.intercept = weights

    def weight_roles(self):
        return ["trainable", "trainable"]

    def predict(self, x):
        return 1 / (1 + np.exp(-x @ self.slopes - self.intercept))

    def train(self, data, learning_rate, seed):
        random, batches = np.random.default_rng(seed), []
        while len(batches) < STEPS:
            order = random.permutation(len(data))
            batches += np.split(order, range(BATCH_ROWS, len(order), BATCH_ROWS))
        for rows in batches[:STEPS]:
            errors = (self.predict(data.x[rows]) - data.y[rows]) / len(rows)
            self.slopes -= learning_rate * errors @ data.x[rows]
            self.intercept -= learning_rate * errors.sum()

    def evaluate(self, data):
        return {"accuracy": metrics.accuracy(data.y, self.predict(data.x))}


class LocalIntercept(Logistic):
    """Each hospital keeps its own intercept, since their shares of ill patients differ widely."""

    def weight_roles(self):
        return ["trainable", "local"]


@dataclass(frozen=True)
class Run:
    learning_rate: float
    strategy: object = "fedavg"
    estimator: type = Logistic
    published: tuple[float, float] | None = None
    """The mean and the standard deviation of FLamby's result files, in percent."""
    at_least: float = 0


RUNS = {
    "FedAvg, rate 0.001": Run(0.001, published=(68.5, 2.8)),
    "FedYogi, rate 0.003162": Run(
        0.003162,
        FedYogi(learning_rate=0.01, variance_decay=0.999, epsilon=1e-8),
        published=(73.1, 1.3),
    ),
    "FedAvg, rate 0.01": Run(0.01),
    "FedAvg, rate 0.01, local intercepts": Run(0.01, estimator=LocalIntercept, at_least=80),
}


def read_hospital(file):
    """Return the training rows and the test rows, both scaled by the former."""
    table = np.delete(np.genfromtxt(file, delimiter=","), [10, 11, 12], axis=1)
    table = table[~np.isnan(table).any(axis=1)]
    chest_pain, ecg = table[:, [2]] == [2, 3, 4], table[:, [6]] == [1, 2]
    x, y = np.c_[np.delete(table, [2, 6, 10], axis=1), chest_pain, ecg], 1 * (table[:, 10] > 0)
    strata = y if np.bincount(y, minlength=2).min() > 2 else None
    train, test = train_test_split(range(len(y)), train_size=0.66, random_state=43, stratify=strata)
    x = (x - x[train].mean(axis=0)) / (x[train].std(axis=0, ddof=1) + 1e-9)
    return (x[train], y[train]), (x[test], y[test])


def accuracy_of(run, hospitals, seed):
    """Return the plain mean of the hospitals' test accuracies, in percent."""
    with tempfile.TemporaryDirectory() as store:
        last = simulate(
            run.estimator(seed),
            {name: train for name, (train, _) in hospitals.items()},
            {name: test for name, (_, test) in hospitals.items()},
            job="heart",
            store=store,
            rounds=ROUNDS,
            seed=seed,
            strategy=run.strategy,
            hyperparameters={"learning_rate": run.learning_rate},
        )
    return 100 * np.mean([last.site_eval_metrics[name]["accuracy"] for name in hospitals])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    files = {name: folder / f"processed.{name}.data" for name in HOSPITALS}
    if missing := [file for file in files.values() if not file.is_file()]:
        parser.error(f"There is no {missing[0]}. Get it from archive.ics.uci.edu/dataset/45.")
    logging.disable(logging.WARNING)
    hospitals = {name: read_hospital(file) for name, file in files.items()}
    for name, (train, test) in hospitals.items():
        print(f"{name}: {len(train[1])} training rows, {len(test[1])} test rows")
    misses = 0
    for name, run in RUNS.items():
        scores = [accuracy_of(run, hospitals, seed) for seed in SEEDS]
        line = f"{name}: {np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}"
        misses += np.mean(scores) < run.at_least
        if run.published:
            mean, deviation = run.published
            misses += abs(np.mean(scores) - mean) > deviation
            line += f" (published: {mean} ± {deviation})"
        print(line, flush=True)
    sys.exit(bool(misses))


if __name__ == "__main__":
    main()
