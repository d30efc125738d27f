"""Each metric, pooled over random sites and batches, is scikit-learn's on all the rows."""

import msgspec
import numpy as np
import pytest
from sklearn import metrics as reference

from sedna_like import metrics
from sedna_like.metrics.statistics import Statistics, add_statistics

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")
ROWS = 60


class Sample:
    """Random rows of up to three further axes, with weights, padding and a division into sites."""

    def __init__(self, seed):
        self.dice = dice = np.random.default_rng(seed)
        self.shape = (ROWS, *dice.integers(1, 4, seed % 4))
        self.axis = int(dice.integers(1, len(self.shape) + 1))
        self.is_real = dice.random(self.shape) < dice.choice([0.7, 1])
        by_row = dice.exponential(size=(ROWS, *[1] * (len(self.shape) - 1)))
        self.weights = [None, by_row, dice.exponential(size=self.shape)][seed % 3]

    def padded(self, array, filling):
        """Fill the padding of an array whose classes are last, and move them to `axis`."""
        if array.shape == self.shape:
            return np.where(self.is_real, array, filling)
        return np.moveaxis(np.where(self.is_real[..., None], array, filling), -1, self.axis)

    def pooled(self, metric, *columns, weights, **options):
        def divided(rows):
            return np.split(rows, np.sort(self.dice.integers(len(rows) + 1, size=2)))

        def of_batch(rows):
            weight = None if weights is None else weights[rows]
            return metric(*(each[rows] for each in columns), sample_weight=weight, **options)

        sites = [metrics.pool(map(of_batch, divided(rows))) for rows in divided(np.arange(ROWS))]
        sent = (msgspec.json.encode(site.statistics.with_floor(1)) for site in sites)
        whole = add_statistics([msgspec.json.decode(each, type=Statistics) for each in sent])
        assert whole.is_valid()
        return whole.value()

    def expected(self, metric, *columns, **options):
        weights = np.broadcast_to(1 if self.weights is None else self.weights, self.shape)
        real = (each[self.is_real] for each in columns)
        return pytest.approx(metric(*real, sample_weight=weights[self.is_real], **options), 1e-9)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", ["binary", "numbered", "one-hot", "several"])
def test_classification(kind, seed):
    sample, classes = Sample(seed), 1 if kind == "binary" else 3 + seed % 2
    dice, shape = sample.dice, (*sample.shape, classes)
    if kind in ("binary", "several"):
        truth = dice.random(shape) < 0.4
    else:
        # Sorted, so that most sites lack some classes.
        truth = np.eye(classes, dtype=bool)[np.sort(dice.integers(classes, size=shape[:-1]), 0)]
    # Scores that differ are in different bins, so the areas must be equal too.
    scores = (dice.integers(1, 15, shape) + 5 * truth) / 20
    ignored = int(dice.choice([-100, 255]))
    labels = sample.padded(truth.argmax(-1) if kind == "numbered" else 1 * truth, ignored)
    given = labels, sample.padded(scores, np.nan)
    options = {"weights": sample.weights, "class_axis": sample.axis, "ignore_index": ignored}
    average = "binary" if kind == "binary" else ["macro", "weighted", "micro"][seed // 4]
    ours = options | ({} if kind == "binary" else {"average": average})
    threshold = {"threshold": 0.42} if kind in ("binary", "several") else {}
    decided = (truth, scores > 0.42) if threshold else (truth.argmax(-1), scores.argmax(-1))

    assert sample.pooled(metrics.accuracy, *given, **options, **threshold) == sample.expected(
        reference.accuracy_score, *decided
    )
    for metric, theirs, more in (
        (metrics.precision, reference.precision_score, {}),
        (metrics.recall, reference.recall_score, {}),
        (metrics.f_score, reference.fbeta_score, {"beta": 2}),
        (metrics.dice, reference.f1_score, {}),
        (metrics.iou, reference.jaccard_score, {}),
    ):
        expected = sample.expected(theirs, *decided, average=average, **more)
        assert sample.pooled(metric, *given, **ours, **threshold, **more) == expected, metric
    for metric, theirs in (
        (metrics.roc_auc, reference.roc_auc_score),
        (metrics.pr_auc, reference.average_precision_score),
    ):
        expected = sample.expected(theirs, truth, scores, average=ours.get("average", "macro"))
        assert sample.pooled(metric, *given, **ours) == expected, metric


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e9, 1), (-2e18, 1e9), (0, 1e-20)])
def test_regression(offset, scale, seed):
    sample = Sample(seed)
    shape = (*sample.shape, sample.dice.integers(1, 4))
    labels = offset + scale * np.sort(sample.dice.normal(size=shape), axis=0)
    outputs = labels + scale * sample.dice.normal(0, 0.5, shape)
    given = sample.padded(labels, np.nan), sample.padded(outputs, np.inf)
    weights = sample.is_real * (1 if sample.weights is None else sample.weights)

    for average, theirs in ("macro", "uniform_average"), ("weighted", "variance_weighted"):
        options = {"weights": weights, "average": average, "class_axis": sample.axis}
        expected = sample.expected(reference.r2_score, labels, outputs, multioutput=theirs)
        assert sample.pooled(metrics.r2, *given, **options) == expected
    weights = np.expand_dims(weights, sample.axis)
    errors = abs(labels - outputs) / scale
    zeros = np.zeros(shape)
    squared = sample.expected(reference.mean_squared_error, errors, zeros)
    assert (sample.pooled(metrics.rmse, *given, weights=weights) / scale) ** 2 == squared
    absolute = sample.expected(reference.mean_absolute_error, errors, zeros)
    assert sample.pooled(metrics.mean, sample.padded(errors, np.nan), weights=weights) == absolute
    summed = pytest.approx(np.sum(sample.padded(errors, 0) * weights))
    assert sample.pooled(metrics.total, sample.padded(errors, np.nan), weights=weights) == summed
