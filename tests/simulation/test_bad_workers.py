"""Two of ten workers spoil their updates, on the smartwatch recordings."""

from functools import partial

import numpy as np
import pytest

from sedna_like import simulate
from sedna_like.data import partition_evenly
from sedna_like.demo.smartwatch import UNSEEN_SUBJECTS, windows


class Softmax:
    """Sends `factor` times the change that it has learnt."""

    def __init__(self, factor=1):
        self.factor = factor
        self.matrix = np.zeros((13, 7))

    def get_weights(self):
        return [self.matrix]

    def set_weights(self, weights):
        (self.matrix,) = weights

    def train(self, data):
        learnt = self.matrix.copy()
        for _ in range(20):
            odds = np.exp((scores := data.x @ learnt) - scores.max(axis=1, keepdims=True))
            errors = odds / odds.sum(axis=1, keepdims=True) - np.eye(7)[data.y]
            learnt -= 0.5 * data.x.T @ errors / len(data)
        self.matrix += self.factor * (learnt - self.matrix)

    def evaluate(self, data):
        return {"accuracy": np.mean((data.x @ self.matrix).argmax(axis=1) == data.y)}


def features(subjects):
    x, y = windows(subjects)
    return np.hstack([x.mean(axis=1), x.std(axis=1), np.ones((len(x), 1))]), y


@pytest.fixture(scope="module")
def accuracy(tmp_path_factory):
    parts, unseen = partition_evenly(features(range(1, 9)), 10), features(UNSEEN_SUBJECTS)

    def accuracy(strategy, factor):
        estimators = [Softmax] * 8 + [partial(Softmax, factor)] * 2
        store = tmp_path_factory.mktemp("store")
        last = simulate(estimators, parts, unseen, job="job", store=store, strategy=strategy)
        assert len(last.workers) == 10
        print(f"{strategy}, factor {factor}: {last.eval_metrics['accuracy']:.1%}")
        return last.eval_metrics["accuracy"]

    return accuracy


@pytest.fixture(scope="module")
def clean(accuracy):
    clean = accuracy("fedavg", 1)
    assert clean > 0.6, "chance is one in seven"
    return clean


@pytest.mark.parametrize("factor", [100, -1, -4, -10])
def test_the_median_stays_within_three_points(accuracy, clean, factor):
    assert abs(accuracy("median", factor) - clean) <= 0.03


@pytest.mark.parametrize("factor", [100, -4, -10])
def test_fedavg_does_not(accuracy, clean, factor):
    assert accuracy("fedavg", factor) < clean - 0.03


def test_a_plain_flip_only_slows_fedavg(accuracy, clean):
    """Eight steps forward and two back leave 0.6 of a step."""
    assert clean - 0.03 < accuracy("fedavg", -1) < clean
