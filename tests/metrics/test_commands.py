import json

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import f1_score

from sedna_like import DataSource, metrics, simulate
from sedna_like.cli.app import run
from sedna_like.data import Schema, load
from sedna_like.errors import InputError
from sedna_like.models import export
from sedna_like.models.model import built
from sedna_like.models.outputs import Classes
from sedna_like.models.scoring import score
from tests.report.test_page import Page
from tests.support.jobs import Adder

ESTIMATOR = "--estimator=tests.metrics.test_commands:Risk"
TABLE = "risk,state\n0.1,fine\n0.6,fine\n0.4,ill\n0.7,ill\n0.9,ill\n"


class Risk(Adder):
    """Its probability is its one column."""

    def predict(self, x):
        return np.asarray(x)[:, 0]

    def evaluate(self, data):
        scores = np.c_[1 - data.x, data.x]
        return {
            "accuracy": metrics.accuracy(data.y, scores),
            "auc": metrics.roc_auc(data.y, data.x),
            "f1": metrics.f_score(data.y, scores),
            "loss": float(len(data)),
        }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("risk")
    (folder / "rows.csv").write_text(TABLE)
    sites = {
        "a": DataSource(np.array([[0.1], [0.6]]), ["fine"] * 2, columns=["risk"]),
        "b": DataSource(np.array([[0.4], [0.7], [0.9]]), ["ill"] * 3, columns=["risk"]),
    }
    places = {"job": "j", "store": folder / "checkpoints"}
    simulate(Risk, sites, sites, rounds=1, worker_settings={"min_count": 1}, **places)
    export(Risk, models=folder / "models", format="safetensors", data=sites["a"], **places)
    return folder


@pytest.fixture
def output_of(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)

    def output_of(*arguments, status=0):
        assert run(arguments) == status
        return capsys.readouterr()[bool(status)]

    return output_of


@pytest.mark.parametrize("source", ["--job=j", "--model=j@1"])
def test_evaluate_gives_the_usual_metrics_and_the_estimators_own(output_of, source):
    arguments = "evaluate", "rows.csv", "--label=state", ESTIMATOR, source
    result = json.loads(output_of(*arguments, "--json"))
    assert (result["samples"], result["classes"]) == (5, ["fine", "ill"])
    expected = {"accuracy": 3 / 5, "recall": 2 / 3, "roc_auc": 5 / 6, "f1/0": 1 / 2, "loss": 5}
    assert {name: result["metrics"][name] for name in expected} == pytest.approx(expected)
    assert ["ill", "0.6667"] in [line.split() for line in output_of(*arguments).splitlines()]


def test_evaluate_and_predict_follow_a_threshold(output_of):
    arguments = "rows.csv", "--model=j@1", ESTIMATOR, "--threshold=0.3", "--json"
    scores = json.loads(output_of("evaluate", *arguments, "--label=state"))["metrics"]
    assert (scores["recall"], scores["precision"], "loss" in scores) == (1, 3 / 4, False)
    answers = json.loads(output_of("predict", *arguments))
    assert [answer["class"] for answer in answers] == ["fine", "ill", "ill", "ill", "ill"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--label=state", ESTIMATOR], "Give either --job"),
        (["--label=state", "--job=j"], "Give the job's --estimator"),
        (["--job=j", ESTIMATOR], "has no labels"),
        (["--job=j", ESTIMATOR, "--threshold=nan"], "Give a finite number"),
    ],
)
def test_evaluate_explains_bad_input(output_of, arguments, message):
    assert message in output_of("evaluate", "rows.csv", *arguments, status=2)


def test_history_shows_each_site_the_intervals_and_what_is_a_mean(output_of):
    text = output_of("history", "--job=j")
    assert "accuracy 0.6, auc 0.8333, f1 0.5833, loss 2.6*" in text
    assert "0.600 (0.231 to 0.882)" in text and "accuracy 0.5 (0.095 to 0.905)" in text
    assert "* A mean of the sites' values" in text
    assert any(line.startswith("b ") and "accuracy 0.6667" in line for line in text.splitlines())


def test_the_report_shows_the_intervals_the_classes_and_both_figures(output_of, folder):
    output_of("report", "--job=j")
    page = Page((folder / "report.html").read_text())
    assert ["accuracy", "0.600 (0.231 to 0.882)", "0.5 to 0.667"] in page.rows
    assert ["loss", "2.6 (mean of sites)", "2 to 3"] in page.rows
    assert ["ill", "0.667 (0.261 to 0.919)"] in page.rows
    assert {"Confusion matrix", "ROC curve", "Scores"} <= {*page.captions}


class Echo(Adder):
    def predict(self, x):
        return x

    evaluate = None


THREE = [[0.5, 0.4, 0.1], [0.1, 0.8, 0.1], [0.3, 0.3, 0.4], [0.9, 0.1, 0.0]]


@pytest.mark.parametrize(
    ("labels", "outputs", "threshold", "expected"),
    [
        ([0, 1, 2, 1], THREE, None, {"accuracy": 3 / 4, "recall/1": 1 / 2}),
        (np.eye(3)[[0, 1, 2, 1]], THREE, None, {"accuracy": 3 / 4, "roc_auc/2": 1}),
        ([0, 1, 2, 1], THREE, 0.45, {"accuracy": 2 / 4, "recall/2": 0}),
        ([0, 1], [[0.9, 0.1], [0.7, 0.3]], 0.2, {"accuracy": 1, "recall": 1}),
        (np.eye(2), [[0.9, 0.1], [0.7, 0.3]], 0.2, {"accuracy": 1, "recall": 1}),
        ([[1, 1], [0, 0]], [[0.9, 0.6], [0.7, 0.3]], None, {"precision/0": 0.5, "precision/1": 1}),
        ([0, 1, 2], [0, 2, 2], None, {"accuracy": 2 / 3, "precision/2": 1 / 2}),
        ([0, 1], [-2.0, -0.5], -1, {"accuracy": 1}),
        ([1, 3], [2.0, 6.0], None, {"mae": 2, "rmse": 5**0.5, "r2": -4}),
        ([10**9, 0], [10**9, 2], None, {"mae": 1}),
    ],
)
def test_the_labels_and_outputs_decide_the_metrics(labels, outputs, threshold, expected):
    data = DataSource(np.array(outputs), np.array(labels))
    values = score(built(Echo, Schema()), data, (), threshold=threshold)
    assert {name: values[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("outputs", "threshold", "message"),
    [([np.nan, 1], None, "are NaN"), ([1.5, 2], 0.5, "needs a model that gives class scores")],
)
def test_outputs_that_cannot_be_scored_are_refused(outputs, threshold, message):
    with pytest.raises(InputError, match=message):
        score(
            built(Echo, Schema()),
            DataSource(np.array(outputs), np.array([0.5, 1])),
            (),
            None,
            threshold,
        )


@pytest.mark.parametrize(
    ("outputs", "classes", "expected"),
    [
        (THREE, ("a", "b", "c"), ["a, b", "b", "c", "a"]),
        ([[0.6, 0.4], [0.9, 0.1], [np.nan, np.nan]], ("a", "b"), ["b", "a", None]),
        ([[0.9, 0.8], [0.1, 0.1]], (), ["0, 1", None]),
        ([0.4, 0.3], (), ["1", "0"]),
    ],
)
def test_predict_names_the_classes_above_a_threshold(outputs, classes, expected):
    outputs = np.array(outputs)
    known = Classes.of(lambda _: outputs, Schema(classes=classes), outputs, outputs)
    assert known.names_for(outputs, 0.35) == expected


MASKS = np.random.default_rng(0).integers(2, size=(6, 4, 5))
PIXEL_SCORES = np.random.default_rng(1).random(MASKS.shape)
BOTH_SCORES = np.stack([1 - PIXEL_SCORES, PIXEL_SCORES], 1)


@pytest.mark.parametrize(
    ("labels", "outputs", "average"),
    [
        (MASKS, PIXEL_SCORES, "binary"),
        (MASKS, PIXEL_SCORES[:, None], "binary"),
        (MASKS[:, None], PIXEL_SCORES[:, None], "binary"),
        (MASKS, PIXEL_SCORES[..., None], "binary"),
        (MASKS, BOTH_SCORES, "macro"),
        (MASKS[:, None], BOTH_SCORES, "macro"),
        (np.stack([1 - MASKS, MASKS], 1), BOTH_SCORES, "macro"),
        (MASKS, np.moveaxis(BOTH_SCORES, 1, -1), "macro"),
    ],
)
def test_masks_are_scored_by_pixel_wherever_their_classes_are(labels, outputs, average):
    values = score(built(Echo, Schema()), DataSource(outputs, labels), ())
    true, predicted = MASKS.ravel(), PIXEL_SCORES.ravel() > 0.5
    assert values["accuracy"] == pytest.approx(np.mean(true == predicted))
    assert values["f1_score"] == pytest.approx(f1_score(true, predicted, average=average))


def test_class_numbers_that_fit_two_axes_are_not_scored():
    with pytest.raises(InputError, match="with an evaluate"):
        score(built(Echo, Schema()), DataSource(np.ones((3, 2, 2)), MASKS[:3, 0, :2]), ())


def test_the_unlabelled_pixels_of_loaded_masks_are_left_out(tmp_path):
    Image.fromarray(np.uint8([[0, 255], [255, 255]])).save(tmp_path / "scan.png")
    Image.fromarray(np.uint8([[0, 1], [0, 255]])).save(tmp_path / "truth.png")
    (tmp_path / "pairs.txt").write_text("scan.png truth.png")
    data = load(tmp_path / "pairs.txt", image_size=(2, 2), channels=1)
    assert score(built(Echo, Schema()), data, ())["accuracy"] == pytest.approx(2 / 3)
