"""The conditions on which a model is promoted or exported."""

import numpy as np
import pytest

from sedna_like.cli.app import run
from sedna_like.data import Schema
from sedna_like.errors import InputError
from sedna_like.incremental import retrain
from sedna_like.models import ModelStore, export
from sedna_like.models.gate import Gate
from tests.support import linear_models
from tests.support.linear_models import Softmax

CLASSES = ("defect", "ok")
BASE = {"accuracy": 0.9, "loss": 0.3, "recall": 0.8, "recall/0": 0.6, "recall/1": 1.0}


@pytest.mark.parametrize(
    ("condition", "changed", "unmet"),
    [
        ("accuracy>=0.9", {}, []),
        ("accuracy >= .95", {}, ["accuracy is 0.9, below 0.95"]),
        ("loss<=base", {"loss": 0.4}, ["loss is 0.4, above 0.3"]),
        ("loss<=base+0.1", {"loss": 0.4}, []),
        ("recall/*>=base", {"recall/0": 0.5}, ["recall/defect is 0.5, below 0.6"]),
        ("recall/*>=base-0.1", {"recall/0": 0.5}, []),
        ("recall/ok>=base", {"recall/0": 0}, []),
        ("accuracy>=0", {"accuracy": float("nan")}, ["accuracy is nan, below 0"]),
    ],
)
def test_a_condition(condition, changed, unmet):
    assert Gate([condition]).unmet(BASE, BASE | changed, CLASSES) == unmet


def test_a_condition_that_cannot_apply_is_an_error():
    with pytest.raises(InputError, match=r"'accuracy>0.9' is not a condition"):
        Gate(["accuracy>0.9"])
    with pytest.raises(InputError, match="names 'f1', but the data gives only accuracy"):
        Gate(["f1>=0"]).check_applies(BASE, CLASSES)
    with pytest.raises(InputError, match=r"no rows of 'scratch', so recall/\* cannot be checked"):
        Gate(["recall/*>=base"]).check_applies(BASE, (*CLASSES, "scratch"))


def test_a_better_model_that_loses_a_class_is_not_promoted(tmp_path, capsys):
    """The base finds every defect, and is wrong about most parts. The candidate is the reverse."""
    x, y = np.tile([1.0, 0], (200, 1)), np.array(["defect"] * 10 + ["ok"] * 190)
    np.savez(tmp_path / "rows.npz", x=x, y=y)
    store = ModelStore(tmp_path / "models")
    store.put("m", Softmax(), schema=Schema(classes=CLASSES), alias="production")
    options = {"models": tmp_path / "models", "valid_data": (x[:100], y[:100]), "min_samples": 0}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    np.savez(tmp_path / "valid.npz", x=x[:100], y=y[:100])
    flags[1] = f"--valid-data={tmp_path / 'valid.npz'}"
    flags += [
        f"--new-data={tmp_path / 'rows.npz'}",
        f"--estimator={linear_models.__file__}:Softmax",
    ]
    assert run(["incremental", "--model=m@production", *flags, "--require=recall/*>=base"]) == 0
    assert "Not promoted: version 2's recall/defect is 0, below 1." in capsys.readouterr().out
    lost = ("class defect keeps 0 of the 10 rows that its base got right",)
    for require in ([], ["accuracy>=0.9"]):
        outcome = retrain("m@production", (x, y), estimator=Softmax, require=require, **options)
        assert (outcome.status, outcome.unmet) == ("rejected", lost)
    outcome = retrain(
        "m@production", (x, y), estimator=Softmax, require=["recall/defect>=0"], **options
    )
    assert (outcome.status, outcome.unmet) == ("promoted", ())
    assert store.resolve("m@production").profile.shares == (0, 1)


def test_a_file_of_typical_rows_is_read_with_the_given_keywords(tmp_path):
    (path := tmp_path / "rows.csv").write_bytes("Größe,b\n0,1\n2,3\n".encode("cp1252"))
    version = ModelStore(tmp_path).put("m", Softmax(), data=path, reading={"encoding": "cp1252"})
    assert version.profile.mean == (1, 2)


def test_an_export_with_typical_rows_renews_the_profile(tmp_path):
    rows = np.array([[0.0, 1], [2, 3]])
    ModelStore(tmp_path).put("m", Softmax(), data=rows)
    options = {"model": "m", "models": tmp_path, "name": "edge", "format": "safetensors"}
    assert export(Softmax, data=rows + 4, **options).profile.mean == (5, 6)


@pytest.mark.slow
def test_the_file_that_will_run_is_judged_and_has_its_own_metrics(tmp_path):
    import keras

    # One channel with a wide range, beside the faint one that shows the defect.
    layers = [keras.layers.Conv2D(2, 1, activation="relu"), keras.layers.GlobalMaxPool2D()]
    model = keras.Sequential([keras.Input((4, 4, 2)), *layers, keras.layers.Dense(2, "softmax")])
    kernel, head = np.diag([1e3, 1]).reshape(1, 1, 2, 2), np.array([[0, 0], [20.0, 0]])
    model.set_weights([kernel, np.zeros(2), head, np.array([-10.0, 0])])
    x = np.random.default_rng(0).uniform(0, [1, 0.1], (400, 4, 4, 2)).astype("f")
    x[::40, 0, 0, 1] = 0.9
    y, store = np.where(np.arange(400) % 40, "ok", "defect"), ModelStore(tmp_path)
    first = store.put("m", model, schema=Schema(classes=CLASSES), metrics={"accuracy": 1}, data=x)
    options = {"model": "m", "models": tmp_path, "name": "line", "alias": "production"}
    with pytest.raises(InputError, match=r"of the 10 rows .* to the class 'defect', it keeps 0"):
        export(quantize="int8", data=x, **options)
    with pytest.raises(InputError, match="its recall/defect is 0, below 1"):
        export(quantize="int8", data=(x, y), require=["recall/*>=base"], **options)
    with pytest.raises(InputError, match="it keeps 0"):
        export(quantize="int8", data=(x, y), require=["accuracy>=0.9"], **options)
    rare = np.concatenate([x[y == "defect"], *[x[y == "ok"]] * 25])
    with pytest.raises(InputError, match=r"of the 10 rows .* it keeps 0"):
        export(quantize="int8", data=rare, **options)
    assert store.names() == ["m"]
    few = export(quantize="int8", data=(x[:160], y[:160]), require=["accuracy>=0.9"], **options)
    assert (few.metrics["accuracy"], few.profile.shares) == (0.975, (0, 1))
    unlabelled = export(quantize="dynamic", **options)
    assert (unlabelled.metrics, unlabelled.profile) == ({}, first.profile)
