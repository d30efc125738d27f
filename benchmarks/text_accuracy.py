"""Fine-tune MiniLM on three websites' reviews: pooled, federated, and with skewed labels.

    python benchmarks/text_accuracy.py FOLDER

FOLDER holds amazon.csv, imdb.csv and yelp.csv, with the columns `text` and `mood`: the Sentiment
Labelled Sentences of Kotzias et al. (2015). Each seed holds out another fifth of each file. To fit
a laptop's core, a round trains on the next `--share` of a site's rows, and not on all of them.
"""

import argparse
import tempfile
from itertools import pairwise

import numpy as np

from sedna_like import Checkpoints, DataSource, simulate
from sedna_like.data import Schema, load
from sedna_like.data.partitioners import select_rows
from sedna_like.text import TextClassifier

SITES = ("amazon", "imdb", "yelp")
POSITIVE_SHARES = (0.1, 0.5, 0.9)


class Alternating(TextClassifier):
    pretrained = "sentence-transformers/all-MiniLM-L6-v2"
    max_tokens = 48
    share = 1.0

    def train(self, data, seed, round_number, learning_rate):
        count = round(self.share * len(data))
        rows = np.arange((round_number - 1) * count, round_number * count) % len(data)
        part = data.x[rows], data.y[rows]
        return super().train(part, batch_size=16, learning_rate=learning_rate, seed=seed)


class Separate(Alternating):
    """Trains both factors in every round, so that each is averaged by itself."""

    def _resting(self, round_number):
        return []


class OnlyB(Alternating):
    """Trains B in every round, as FFA-LoRA does. That mean is exact too."""

    def _resting(self, round_number):
        return super()._resting(1)


def movements(checkpoints):
    """Return how far each round has moved the products BA of all layers, as one norm."""
    products = []
    for checkpoint in map(checkpoints.load, checkpoints.rounds()):
        tensors = dict(zip(checkpoint.names, checkpoint.weights, strict=True))
        pairs = ((tensors[n.replace("_A", "_B")], a) for n, a in tensors.items() if "lora_A" in n)
        products.append(np.concatenate([(b @ a).ravel() for b, a in pairs]))
    return [round(float(np.linalg.norm(new - old)), 2) for old, new in pairwise(products)]


def joined(parts, random):
    x, y = (np.concatenate(each) for each in zip(*parts, strict=True))
    order = random.permutation(len(x))
    return DataSource(x[order], y[order])


def skewed(pooled, random):
    """Deal all rows to three sites, of which 10%, 50% and 90% are positive."""
    shares = np.array(POSITIVE_SHARES)
    chances = np.where((pooled.y == "positive")[:, None], shares, 1 - shares) / shares.sum()
    sites = (random.random((len(pooled), 1)) > chances.cumsum(axis=1)[:, :-1]).sum(axis=1)
    return select_rows(pooled, [np.flatnonzero(sites == site) for site in range(len(shares))])


def accuracy(estimator, sites, held_out, seed, options):
    def schedule(round):
        return {"learning_rate": options.learning_rate}

    with tempfile.TemporaryDirectory() as store:
        settings = {"rounds": options.rounds, "seed": seed, "hyperparameters": schedule}
        simulate(estimator, sites, job="reviews", store=store, **settings)
        print("BA moves by", *movements(Checkpoints(store, "reviews")))
        model = estimator()
        model.schema = Schema(classes=("negative", "positive"))
        model.load(f"{store}/reviews")
    return 100 * model.evaluate(held_out)["accuracy"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--share", type=float, default=0.2)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--only", default="", help="run only the rows whose name has this")
    options = parser.parse_args()
    Alternating.share = options.share
    files = [load(f"{options.folder}/{site}.csv", text="text", label="mood") for site in SITES]
    results = {}
    for seed in options.seeds:
        random = np.random.default_rng(seed)
        shuffled = [joined([each], random) for each in files]
        splits = [select_rows(s, np.split(np.arange(len(s)), [len(s) // 5])) for s in shuffled]
        held_out, sites = joined([each[0] for each in splits], random), [each[1] for each in splits]
        pooled = joined(sites, random)
        uneven = skewed(pooled, random)
        for name, estimator, parts in (
            ("pooled", Alternating, [pooled]),
            ("three websites", Alternating, sites),
            ("skewed, alternating", Alternating, uneven),
            ("skewed, separate", Separate, uneven),
            ("skewed, only B", OnlyB, uneven),
        ):
            if options.only not in name:
                continue
            results.setdefault(name, []).append(accuracy(estimator, parts, held_out, seed, options))
            print(f"seed {seed}, {name}: {results[name][-1]:.1f}%", flush=True)
    for name, values in results.items():
        print(f"{name}: {np.mean(values):.1f}%, from {min(values):.1f} to {max(values):.1f}")


if __name__ == "__main__":
    main()
