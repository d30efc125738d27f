"""Made-up patients of four hospitals, and a small estimator, for the manual's guides.

In the west, the third column has the opposite effect to the one that it has elsewhere.
"""

import numpy as np

from sedna_like import Estimator, metrics

EFFECTS = {"north": (2, -1, 1), "south": (2, -1, 1), "east": (2, -1, 1), "west": (1, -1, -2)}


def patients(seed, effects, rows=300):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 3)).astype("float32")
    return x, (x @ effects + random.logistic(size=rows) > 0).astype(int)


train = {site: patients(seed, EFFECTS[site]) for seed, site in enumerate(EFFECTS)}
valid = {site: patients(seed, EFFECTS[site]) for seed, site in enumerate(EFFECTS, 10)}


class Logistic(Estimator):
    """A logistic regression that takes one gradient step in each round."""

    def __init__(self):
        self.slopes = np.zeros(3)

    def get_weights(self):
        return [self.slopes]

    def set_weights(self, weights):
        (self.slopes,) = weights

    def train(self, data):
        self.slopes = self.slopes + 2 * (data.y - self.predict(data.x)) @ data.x / len(data)

    def predict(self, x):
        return 1 / (1 + np.exp(-x @ self.slopes))

    def evaluate(self, data):
        return {"auc": metrics.roc_auc(data.y, self.predict(data.x))}
