import json
import math

import msgspec
import numpy as np
import pytest

from sedna_like import metrics
from sedna_like.errors import InputError
from sedna_like.federated.results import Result, own_value
from sedna_like.metrics.statistics import Statistics, with_class_values
from sedna_like.settings.policy import PolicySettings, SitePolicy

Y, P = np.array([0, 0, 1, 1, 1]), np.array([0.1, 0.6, 0.4, 0.7, 0.9])


def test_values_that_can_be_checked_by_hand():
    assert metrics.accuracy(Y, P) == 3 / 5
    assert metrics.precision(Y, P, threshold=0.3) == 3 / 4
    assert metrics.recall(Y, P[:, None]) == 2 / 3
    assert metrics.iou(Y, P) == 2 / 4
    assert metrics.dice(Y, P) == 4 / 6
    assert metrics.roc_auc(Y, P) == pytest.approx(5 / 6)
    assert metrics.total(Y, sample_weight=[1, 1, 1, 2, 3]) == 6
    assert metrics.rmse([0, 0], [[1], [7]]) == 5
    assert json.dumps(metrics.mean([1, 2], sample_weight=[3, 1])) == "1.25"


def skewed_rows(seed, classes):
    """Sorted by class and cut at random, so that most sites lack some classes, and one is empty."""
    dice = np.random.default_rng(seed)
    labels = np.sort(dice.choice(classes, 600, p=dice.dirichlet([3] * classes)))
    scores = np.exp(dice.normal(size=(600, classes)) + 1.5 * np.eye(classes)[labels])
    sites = np.split(np.arange(600), [0, *np.sort(dice.choice(600, 4))])
    return labels, scores / scores.sum(axis=1, keepdims=True), dice.exponential(size=600), sites


def test_the_scores_of_a_rare_class_are_told_apart():
    assert metrics.roc_auc([0, 0, 1], [1e-5, 2e-5, 3e-5]) == 1


def test_each_pixel_counts_and_a_class_that_never_occurs_does_not_count():
    masks = np.array([[[0, 1], [1, 1]], [[0, 0], [0, 0]]])
    outputs = np.eye(3)[np.zeros_like(masks)]
    assert metrics.iou(masks, outputs) == (5 / 8 + 0) / 2
    assert metrics.iou(masks, outputs, sample_weight=[0, 1]) == 1


def test_a_diverged_model_has_no_value():
    for metric in metrics.accuracy, metrics.recall, metrics.roc_auc, metrics.rmse, metrics.r2:
        assert math.isnan(metric(Y, P * np.nan))


@pytest.mark.parametrize(
    ("labels", "outputs"),
    [
        ((3, 1, 4, 4), (3, 1, 4, 4)),
        ((3, 4, 4), (3, 1, 4, 4)),
        ((3, 4, 4, 1), (3, 4, 4, 1)),
        ((3, 4, 4), (3, 4, 4, 1)),
        ((3, 1, 2, 2, 4), (3, 1, 2, 2, 4)),
        ((3, 16), (3, 1, 16)),
    ],
)
def test_a_mask_of_one_channel_needs_no_class_axis(labels, outputs):
    true, scores = np.arange(48) < 20, np.where(np.arange(48) < 10, 0.9, 0.1)
    assert metrics.iou(true.reshape(labels), scores.reshape(outputs)) == 1 / 2


@pytest.mark.parametrize("axis", [1, 2, 3])
def test_class_numbers_and_one_hot_labels_show_which_axis_has_the_classes(axis):
    true = np.arange(40).reshape(2, 4, 5) % 3
    one_hot = np.moveaxis(np.eye(3)[true], -1, axis)
    for labels in true, np.expand_dims(true, axis), one_hot:
        assert metrics.dice(labels, one_hot).statistics.class_rows == (2, 2, 2)
        assert metrics.accuracy(labels, one_hot) == 1


@pytest.mark.parametrize(
    ("labels", "outputs"),
    [((2, 3), (2, 3, 3)), ((2, 4, 5), (2, 4, 5)), ((2, 3, 4, 5), (2, 3, 4, 5)), ((2, 1, 5),) * 2],
)
def test_a_shape_with_two_readings_is_refused(labels, outputs):
    labels, outputs = np.ones(labels), np.ones(outputs)
    with pytest.raises(InputError, match="class_axis=1"):
        metrics.iou(labels, outputs, threshold=0.5)
    assert metrics.iou(labels, outputs, threshold=0.5, class_axis=1) > 0


def test_one_hot_labels_of_a_single_step_are_not_taken_for_a_mask():
    labels = np.eye(3)[np.zeros((2, 1, 4), int)]
    with pytest.raises(InputError, match="class_axis"):
        metrics.iou(labels, labels)


def test_unknown_labels_are_left_out_one_by_one():
    labels, scores = [[1, -1], [0, 1], [-1, -1], [1, 0]], [[1, 1], [1, 1], [0, 1], [1, 0]]
    options = {"threshold": 0.5, "ignore_index": -1}
    assert metrics.precision(labels, scores, **options).statistics.by_class().tolist() == [2 / 3, 1]
    assert metrics.accuracy(labels, scores, **options) == 2 / 3


def test_accuracy_over_a_vocabulary_leaves_out_padding():
    assert (
        metrics.accuracy([[7, 150, -100], [9, -100, -100]], np.eye(200)[[[7, 8, 0]] * 2]) == 1 / 3
    )


def test_no_rows_give_no_value_and_add_nothing():
    for metric in metrics.accuracy, metrics.dice, metrics.roc_auc, metrics.rmse, metrics.r2:
        nothing = metric([], []), metric(Y, P, sample_weight=0 * Y)
        assert all(map(math.isnan, (*nothing, metrics.pool(nothing))))
        assert metrics.pool([*nothing, metric(Y, P)]) == metric(Y, P)
    assert math.isnan(metrics.mean([]))
    assert metrics.total([]) == 0


@pytest.mark.parametrize("label", [0, 1e-25, 0.1, 1e9 + 0.1, 1e30 / 3, 1e100])
@pytest.mark.parametrize("average", ["macro", "weighted"])
def test_equal_labels_have_no_variance_however_they_are_divided(label, average):
    dice = np.random.default_rng(0)
    for outputs, expected in (label, 1), (2 * label + 1, 0):
        parts = [
            metrics.r2([label] * n, [outputs] * n, sample_weight=dice.random(n), average=average)
            for n in (3, 7, 11)
        ]
        assert metrics.pool(parts) == expected


def test_the_statistics_of_r2_that_earlier_releases_stored_keep_their_value():
    stored = b'{"formula":"r2","shape":[5,1],"sums":[3.0,6.0,14.0,0.5,3.0]}'
    statistics = msgspec.json.decode(stored, type=Statistics)
    assert statistics.is_valid()
    assert statistics.value() == metrics.r2([1, 2, 3], [1.5, 2, 2.5]) == 0.75


def sent(metric, **settings):
    """What a site of 20 rows sends of one metric."""
    result = Result(20, {"m": float(metric)}, {"m": metric.statistics})
    return result.permitted_by(SitePolicy(PolicySettings(**settings)))


@pytest.mark.parametrize("patients", [2, 3])
def test_all_pixels_and_steps_of_a_patient_are_one_row(patients):
    is_real = np.arange(20) < patients
    masks = np.ones((20, 8, 8), int) * is_real[:, None, None]
    padded, scores = np.where(masks, 1, -100), np.full((20, 1, 8, 8), 0.9)
    for metric in (
        metrics.accuracy(padded, scores),
        metrics.roc_auc(padded, scores),
        metrics.mean(scores, sample_weight=masks),
        metrics.rmse(masks, scores, sample_weight=is_real),
        metrics.r2(masks, scores, sample_weight=masks),
    ):
        assert bool(sent(metric).metrics) == (patients == 3)
    assert math.isnan(own_value(sent(metrics.recall(masks, scores)), "m")) == (patients == 2)
    result = sent(metrics.dice(masks, np.eye(2)[masks]))
    assert ("m/1" in with_class_values(result.metrics, result.statistics)) == (patients == 3)


def test_one_patient_with_several_labels_is_one_row():
    labels = np.zeros((20, 4))
    labels[0] = 1
    assert math.isnan(own_value(sent(metrics.recall(labels, labels, threshold=0.5)), "m"))


def test_a_class_of_one_patient_is_small_however_many_pixels_it_has():
    masks = np.zeros((20, 8, 8, 1))
    masks[0] = 1
    everywhere = metrics.precision(masks, np.ones_like(masks))
    assert metrics.pool([everywhere] * 2).statistics.has_class_below(3)
    assert not metrics.pool([everywhere] * 3).statistics.has_class_below(3)
    assert not sent(everywhere).statistics["m"].true_rows
    assert not sent(everywhere, min_count=3).statistics


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bfloat16", "float16", "float32", "float64"])
def test_tensors_are_taken_as_a_training_loop_has_them(precision):
    import torch

    scores = torch.tensor(P, dtype=getattr(torch, precision), requires_grad=True)
    labels = torch.tensor(Y)
    assert metrics.dice(labels.bool(), scores, sample_weight=labels >= 0) == 4 / 6
    assert metrics.rmse(labels, scores) == pytest.approx(metrics.rmse(Y, P), rel=0.01)
    assert metrics.mean(list(scores)) == pytest.approx(P.mean(), rel=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.recall(Y, P[:3]), r"shape \(5, 1\), but the outputs have \(3, 1\)"),
        (lambda: metrics.recall([0, 2], [0, 1]), "from 0 to 1.*a score for each class"),
        (lambda: metrics.recall([0, 255], [0, 1]), "ignore_index"),
        (lambda: metrics.recall([0, 0.5], [0, 1]), "whole numbers"),
        (lambda: metrics.recall([[1, 1]], [[1, 1]]), "several labels or none.*threshold"),
        (lambda: metrics.accuracy([[0, 0]], [[1, 0]]), "several labels or none.*threshold"),
        (lambda: metrics.recall([[0, 1]], [[0, 1]], ignore_index=0), "as class numbers"),
        (lambda: metrics.recall(Y, P, class_axis=0), "other than the first"),
        (lambda: metrics.r2(*np.ones((2, 3, 4, 5))), "class_axis=1"),
        (lambda: metrics.rmse(np.ones((3, 2)), np.ones(3)), "but the outputs have"),
        (lambda: metrics.mean(np.ma.masked_equal(Y, 0)), "mask would be lost"),
        (lambda: metrics.mean(Y, sample_weight=P * np.inf), "finite"),
        (lambda: metrics.mean(Y, sample_weight=[1]), "for each row"),
        (lambda: metrics.recall(["a"], [0.5]), "labels are not an array of numbers"),
        (lambda: metrics.recall(Y, 4 * P), "Give probabilities, or a threshold"),
        (lambda: metrics.roc_auc(Y, -P), "sigmoid"),
        (lambda: metrics.recall(Y, P, average="mean"), "macro, weighted or micro"),
        (lambda: metrics.r2(Y, P, average="micro"), "macro or weighted"),
        (lambda: metrics.mean(Y, sample_weight=-P), "0 or more"),
        (lambda: metrics.pool([metrics.recall(Y, P), metrics.precision(Y, P)]), "same function"),
        (lambda: metrics.pool([metrics.mean(Y), 0.5]), "same function"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises(InputError, match=message):
        call()
