"""Time each metric beside scikit-learn's, on a million rows and on a batch of large masks.

python benchmarks/metric_speed.py

Both start from the same labels and scores, so scikit-learn's time includes choosing the highest
score and flattening the masks. A time is the best of three.
"""

import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn import metrics as reference

from sedna_like import metrics

Pair = tuple[str, Callable[[], Any], Callable[[], Any]]
COUNTED = {
    metrics.precision: reference.precision_score,
    metrics.recall: reference.recall_score,
    metrics.f_score: reference.f1_score,
    metrics.dice: reference.f1_score,
    metrics.iou: reference.jaccard_score,
}
CURVES = {
    metrics.roc_auc: reference.roc_auc_score,
    metrics.pr_auc: reference.average_precision_score,
}
ERRORS = {metrics.rmse: reference.root_mean_squared_error, metrics.r2: reference.r2_score}
random = np.random.default_rng(0)


def classification(shape: tuple[int, ...], weights: Any) -> Iterator[Pair]:
    scores, classes = random.random(shape, np.float32), shape[1]
    labels = random.integers(max(classes, 2), size=(shape[0], *shape[2:]))
    flat = {"sample_weight": None if weights is None else weights.ravel()}
    average = {"average": "macro" if classes > 1 else "binary"}

    def counted(function: Any, **options: Any) -> Any:
        predicted = scores.argmax(axis=1) if classes > 1 else scores > 0.5
        return function(labels.ravel(), predicted.ravel(), **flat, **options)

    def curve(function: Any) -> Any:
        truth = labels.reshape(-1, 1) == (range(classes) if classes > 1 else 1)
        return function(truth, np.moveaxis(scores, 1, -1).reshape(-1, classes), **flat)

    theirs = {metrics.accuracy: partial(counted, reference.accuracy_score)}
    theirs |= {ours: partial(counted, each, **average) for ours, each in COUNTED.items()}
    theirs |= {ours: partial(curve, each) for ours, each in CURVES.items()}
    for ours, each in theirs.items():
        yield ours.__name__, partial(ours, labels, scores, sample_weight=weights), each


def regression(shape: tuple[int, ...], weights: Any) -> Iterator[Pair]:
    labels, outputs = random.normal(size=(2, *shape))
    columns = [np.moveaxis(each, 1, -1).reshape(-1, shape[1]) for each in (labels, outputs)]
    flat = None if weights is None else weights.ravel()
    weights = None if weights is None else np.expand_dims(weights, 1)
    for ours, theirs in ERRORS.items():
        axis = {"class_axis": 1} if ours is metrics.r2 else {}
        yield (
            ours.__name__,
            partial(ours, labels, outputs, sample_weight=weights, **axis),
            partial(theirs, *columns, sample_weight=flat),
        )


def main() -> None:
    print("outputs, weighted, metric, milliseconds, scikit-learn's milliseconds")
    for shape in (10**6, 1), (10**6, 10), (8, 1, 512, 512), (8, 4, 512, 512):
        for weights in None, random.random((shape[0], *shape[2:])):
            for name, *both in (*classification(shape, weights), *regression(shape, weights)):
                times = (f"{1000 * min(timeit.repeat(f, number=1, repeat=3)):.1f}" for f in both)
                print("x".join(map(str, shape)), weights is not None, name, *times, sep=", ")


if __name__ == "__main__":
    main()
