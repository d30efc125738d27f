import itertools
import json
import sys

import numpy as np
import pandas as pd
import pytest

from sedna_like import DataSource
from sedna_like.catalog.references import StoredModel
from sedna_like.cli.app import run
from sedna_like.data import Schema
from sedna_like.errors import InputError
from sedna_like.inference import LiveModel
from sedna_like.models import ModelStore, export
from sedna_like.models.comparison import sample_rows
from tests.support import linear_models
from tests.support.jobs import Job, finish
from tests.support.keras_models import X, estimator_class
from tests.support.linear_models import Softmax
from tests.support.processes import ROOT

PETS = np.array(["cat", "dog"])[(X[:, 0] > 0).astype(int)]


def test_the_last_the_best_or_a_given_round(job, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    data = X[:, :2].astype(float), PETS
    aggregator = job.aggregator(workers=1, rounds=3, best_metric="max:loss")
    finish(aggregator, job.worker("a", Softmax, data, data))
    flags = f"export --job job --store {job.store} --estimator {linear_models.__file__}:Softmax"
    np.savez("rows.npz", x=data[0])
    flags += " --data rows.npz"
    for round, wanted in (("last", None), ("best", "best"), ("2", 2)):
        assert run(f"{flags} --round {round} --output m.safetensors".split()) == 0
        model, checkpoint = (
            ModelStore("models").get("job", estimator=Softmax),
            job.checkpoints.load(wanted),
        )
        np.testing.assert_array_equal(model.estimator.weight, checkpoint.weights[0])
        assert model.version.origin["round"] == checkpoint.round
        assert model.version.metrics == checkpoint.eval_metrics
    record = json.loads((tmp_path / "m.safetensors.json").read_text())
    assert record["schema"]["classes"] == ["cat", "dog"]
    for more, message in (
        ("--round 9", "no round 9"),
        ("--format litert", "Give --format safetensors"),
        ("--format keras --quantize dynamic", "only for the format litert"),
        ("--format litert --output m.keras", "End the name in .tflite"),
        ("--model job@1", "either --job"),
    ):
        assert run(f"{flags} {more}".split()) == 2
        assert message in capsys.readouterr().err
    assert len(ModelStore("models").versions("job")) == 3


def test_a_table_is_read_by_the_model_s_columns_and_the_scaling_is_pointed_out(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    schema = Schema(columns=("a", "b"), mean=(1.0, 2.0), deviation=(3.0, 4.0))
    ModelStore("models").put("m", Softmax(), schema=schema)
    (tmp_path / "rows.csv").write_text("note,b,a\n,1,2\nfine,3,4\n")
    flags = f"--estimator {linear_models.__file__}:Softmax --data rows.csv --output m.safetensors"
    assert run(f"export --model m --name new {flags}".split()) == 0
    output = capsys.readouterr().out
    assert "in the store 'models'" in output
    assert "m.safetensors.json. The file takes rows that are scaled" in output


@pytest.mark.parametrize(
    "data",
    [
        pd.DataFrame({"b": [2], "a": [1]}),
        {"b": [2], "a": [1]},
        [{"b": 2, "a": 1}],
        [[1, 2]],
        ([[1, 2]], [0]),
    ],
)
def test_typical_rows_are_matched_by_name_in_any_form(data):
    assert sample_rows(data, Schema(columns=("a", "b"))).tolist() == [[1, 2]]


@pytest.mark.parametrize("data", [[[1, 2]], ([[1, 2]], [0]), pd.DataFrame({"b": [1], "a": [2]})])
def test_typical_rows_stay_as_they_are_without_a_schema(data):
    assert sample_rows(data, Schema()).tolist() == [[1, 2]]


def test_a_model_that_only_predicts_is_not_converted(tmp_path):
    ModelStore(tmp_path).put("m", StoredModel("litert", b"never loaded", Schema()))
    with pytest.raises(InputError, match="litert, which cannot be converted"):
        export(model="m", models=tmp_path, name="other")


def test_one_row_that_differs_keeps_an_export_from_being_published(tmp_path):
    class Noisy(Softmax):
        calls = itertools.count()

        def predict(self, data):
            outputs = np.ones((len(data), 2))
            outputs[-1] += 0.01 * next(self.calls)
            return outputs

    store, rows = ModelStore(tmp_path), np.zeros((100, 2))
    store.put("m", Noisy())
    with pytest.raises(InputError, match="its outputs differ"):
        export(Noisy, model="m", models=tmp_path, name="new", format="safetensors", data=rows)
    assert store.names() == ["m"]


def classifier(classes=2):
    import keras

    hidden = [keras.layers.Dense(64, "relu"), keras.layers.Dropout(0.1), keras.layers.Dense(256)]
    model = keras.Sequential([keras.Input((4,)), *hidden, keras.layers.Dense(classes, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A finished job's place, and the estimator that holds its last model."""
    job = Job(tmp_path_factory.mktemp("store"))
    aggregator = job.aggregator(workers=1, rounds=1, standardize=True)
    data = DataSource(X, PETS, columns=tuple("abcd"))
    estimator = finish(job.worker("a", estimator_class(classifier), data, epochs=5), aggregator)
    return {"job": job.name, "store": job.store}, estimator


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"format": "keras"}, 1e-5),
        ({"format": "saved_model"}, 1e-5),
        ({"format": "litert"}, 1e-5),
        ({"quantize": "dynamic"}, 0.02),
        ({"quantize": "int8", "data": X}, 0.1),
    ],
    ids=["keras", "saved_model", "litert", "dynamic", "int8"],
)
def test_an_export_runs_without_its_estimator(trained, tmp_path, options, error):
    place, estimator = trained
    version = export(type(estimator), models=tmp_path, **place, **options)
    model = ModelStore(tmp_path).get(version)
    assert model.schema.classes == ("cat", "dog")
    expected = estimator.predict((X - X.mean(axis=0)) / X.std(axis=0))
    for count in (len(X), 1, 7):
        np.testing.assert_allclose(model.predict(X[:count]), expected[:count], atol=error)
    if "quantize" in options:
        assert version.size < estimator.model.count_params() * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "predict",
    [
        lambda self, data: self.model.predict_on_batch(data / 255),
        lambda self, data: self.model.predict_on_batch(data * 0.98),
        lambda self, data: self.model.predict_on_batch(data.clip(-10, 10)),
        lambda self, data: self.model.predict_on_batch(data).argmax(axis=1),
    ],
    ids=["scaling", "slight scaling", "clipping", "argmax"],
)
def test_what_predict_adds_cannot_vanish(trained, tmp_path, predict):
    place, _ = trained
    own, store = estimator_class(classifier, predict=predict), ModelStore(tmp_path)
    with pytest.raises(InputError, match="does more than run its model"):
        export(own, models=tmp_path, quantize="dynamic", **place)
    assert store.names() == []
    whole = store.get(export(own, models=tmp_path, format="safetensors", **place), estimator=own)
    version = store.put("put", whole.estimator)
    with pytest.raises(InputError, match="does not run without its estimator"):
        store.get(version)
    np.testing.assert_array_equal(store.get(version, estimator=own).predict(X), whole.predict(X))


@pytest.mark.slow
def test_other_refusals(trained, tmp_path):
    place, estimator = trained
    with pytest.raises(InputError, match="does not fit"):
        export(estimator_class(lambda: classifier(3)), models=tmp_path, **place)
    with pytest.raises(InputError, match="where 1e-06 is allowed"):
        export(type(estimator), models=tmp_path, quantize="int8", data=X, tolerance=1e-6, **place)
    assert ModelStore(tmp_path).names() == []


@pytest.mark.slow
def test_a_stored_recurrent_model_is_converted(tmp_path):
    import keras

    model = keras.Sequential([keras.Input((2, 2)), keras.layers.LSTM(3)])
    model.compile("adam", "mse")
    store, rows = ModelStore(tmp_path), X.reshape(-1, 2, 2)
    store.put("lstm", model)
    options = {"model": "lstm", "models": tmp_path, "name": "edge", "format": "litert"}
    export(**options)
    np.testing.assert_allclose(store.get("edge").predict(rows), model(rows), atol=1e-5)


@pytest.mark.slow
def test_a_litert_model_is_tried_before_its_first_request(trained, tmp_path, caplog):
    place, estimator = trained
    store = ModelStore(tmp_path)
    export(type(estimator), models=tmp_path, format="litert", alias="production", **place)
    with LiveModel("job@production", models=tmp_path) as live:
        for bad in (classifier(3), StoredModel("litert", b"no model", Schema())):
            store.put("job", bad, schema=estimator.schema, alias="production")
            live.refresh()
        with pytest.raises(InputError, match="takes rows of"):
            live.predict(X[:, :3])
        assert live.predict(X).shape == (len(X), 2)
    assert "have the shape (3,)" in caplog.text
    assert "LiteRT cannot run job@3" in caplog.text


@pytest.mark.slow
def test_a_device_imports_only_what_its_requirements_install(trained, tmp_path, start):
    place, estimator = trained
    export(type(estimator), models=tmp_path, format="litert", **place)
    requirements = ROOT / "deploy/requirements-edge.txt"
    device = start(sys.executable, "-c", _DEVICE, requirements, tmp_path)
    assert "['edge']" in device.wait()


_DEVICE = """
import importlib.metadata as metadata, pathlib, sys
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

def listed(path):
    for line in path.read_text().splitlines():
        if line.startswith("-r "):
            yield from listed(path.with_name(line[3:]))
        elif not line.startswith("#"):
            yield Requirement(line)

wanted = list(listed(pathlib.Path(sys.argv[1])))
installed = {"sedna-like"}
while wanted:
    each = wanted.pop()
    name = canonicalize_name(each.name)
    if name not in installed and (not each.marker or each.marker.evaluate({"extra": ""})):
        installed.add(name)
        assert each.specifier.contains(metadata.version(name)), each
        wanted += map(Requirement, metadata.requires(name) or [])
absent = {
    module
    for module, owners in metadata.packages_distributions().items()
    if not installed & set(map(canonicalize_name, owners))
}
assert "tensorflow" in absent

class Absent:
    def find_spec(self, name, *_):
        if name in absent:
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, Absent())

from sedna_like.cli.app import run
from sedna_like.incremental import HardExamples
from sedna_like.inference import JointInference, LiveModel

edge = JointInference(LiveModel("job", models=sys.argv[2]), on_hard=HardExamples("hard.db").add)
print(edge.predict([[1, 2, 3, 4]]).source)
assert run(["incremental", "take", "hard.db", "hard.npz"]) == 0
"""
