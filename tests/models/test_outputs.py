"""What a model's outputs mean is recorded once, and every command reads them by that."""

import json

import numpy as np
import pytest

from sedna_like.cli.app import run
from sedna_like.data import Schema
from sedna_like.inference import InferenceServer
from sedna_like.models import ModelStore, export
from tests.support.linear_models import Constant, Softmax

X = np.array([[-2.0, 0], [0.2, 0], [0.4, 0], [3, 0]])
Y = np.array([0, 1, 1, 1])
TWO = Schema(classes=("well", "ill"))


class Logit(Softmax):
    evaluate = None

    def predict(self, rows):
        return rows[:, 0]


class Probability(Softmax):
    def predict(self, rows):
        return super().predict(rows)[:, 0]


class Logits(Softmax):
    def predict(self, rows):
        return -rows


class Numbered(Softmax):
    def predict(self, rows):
        return rows.argmin(axis=1)


@pytest.mark.parametrize(
    ("estimator", "schema", "data", "kind", "shares"),
    [
        (Softmax, Schema(), X, "scores", (0.75, 0.25)),
        (Probability, Schema(), X, "probability", (0.25, 0.75)),
        (Logit, TWO, X, "logit", (0.25, 0.75)),
        (Logit, Schema(), X, "values", ()),
        (Logits, Schema(), X, "values", ()),
        (Logits, Schema(), (X, Y), "scores", (0.25, 0.75)),
        (Numbered, TWO, X, "class", (0.25, 0.75)),
        (lambda: Constant(0.9, 0.8), Schema(), (X, np.ones((4, 2))), "labels", ()),
    ],
)
def test_an_export_records_the_kind(tmp_path, estimator, schema, data, kind, shares):
    ModelStore(tmp_path).put("m", estimator(), schema=schema)
    options = {"model": "m", "models": tmp_path, "name": "m", "format": "safetensors"}
    version = export(estimator, data=data, **options)
    assert (version.output_kind, version.profile.shares) == (kind, shares)


@pytest.mark.parametrize(("is_recorded", "rows"), [(True, slice(1, 3)), (False, slice(4))])
def test_evaluate_and_predict_read_a_logit_alike(tmp_path, capsys, is_recorded, rows):
    """The logits 0.2 and 0.4 both mean the second class, though they look like probabilities."""
    version = ModelStore(tmp_path).put("m", Logit(), schema=TWO, data=X if is_recorded else None)
    assert version.output_kind == ("logit" if is_recorded else None)
    labels = np.array(TWO.classes)[Y[rows]]
    np.savez(tmp_path / "rows.npz", x=X[rows], y=labels)
    flags = ["--model=m", f"--models={tmp_path}", f"--estimator={__file__}:Logit", "--json"]
    assert run(["predict", str(tmp_path / "rows.npz"), *flags]) == 0
    assert [answer["class"] for answer in json.loads(capsys.readouterr().out)] == list(labels)
    assert run(["evaluate", str(tmp_path / "rows.npz"), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["metrics"]["accuracy"] == 1


def test_a_server_tells_the_recorded_kind(tmp_path, capsys):
    """The labels show a probability, which extreme rows alone would pass off as a logit."""
    rows = np.array([[0.1, 0], [0.9, 0]])
    labels = ["well", "ill"]
    version = ModelStore(tmp_path).put("m", Logit(), schema=TWO, data=(rows, labels))
    assert version.output_kind == "probability"
    np.savez(tmp_path / "rows.npz", x=rows)
    server = InferenceServer(Logit, model="m", models=tmp_path, listen="127.0.0.1:0")
    with server.running() as address:
        assert run(["predict", str(tmp_path / "rows.npz"), f"--server={address}", "--json"]) == 0
    assert [answer["class"] for answer in json.loads(capsys.readouterr().out)] == labels
