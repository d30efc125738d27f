"""Every place that takes a model takes every kind of reference."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sedna_like import Checkpoints, simulate
from sedna_like.backend import BackendBase
from sedna_like.backend.selection import build_backend
from sedna_like.catalog.references import open_model
from sedna_like.cli.app import run
from sedna_like.data import DataSource, Schema
from sedna_like.errors import InputError
from sedna_like.incremental import retrain
from sedna_like.inference import InferenceClient, InferenceServer
from sedna_like.models import ModelStore, export
from sedna_like.models.formats import load_model
from tests.support import linear_models
from tests.support.linear_models import Softmax

X = np.random.default_rng(0).normal(100, 5, (60, 2))
SITE = DataSource(X, np.where(X[:, 0] > X[:, 1], "low", "high"), columns=("a", "b"))
ESTIMATOR = f"--estimator={linear_models.__file__}:Softmax"
REFERENCES = ["out/j.safetensors", "checkpoints/j", "checkpoints/j@1", "models/j@production"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    options = {"job": "j", "store": folder / "checkpoints"}
    output = folder / "out/j.safetensors"
    simulate(Softmax, [SITE], [SITE], rounds=1, standardize=True, output=output, **options)
    export(
        Softmax,
        models=folder / "models",
        format="safetensors",
        alias="production",
        data=X,
        **options,
    )
    rows = "".join(f"{b},{a},{y}\n" for (a, b), y in zip(X, SITE.y, strict=True))
    (folder / "rows.csv").write_text(f"b,a,y\n{rows}")
    return folder


@pytest.fixture
def trained(original, tmp_path, monkeypatch):
    """The last round of a job, whose output and export are in the working folder too."""
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "copy"))
    return Checkpoints("checkpoints", "j").load()


@pytest.mark.parametrize("reference", REFERENCES)
def test_a_job_and_a_worker_start_from_it(trained, reference):
    simulate(Softmax, [SITE], job="next", rounds=1, initial_model=reference)
    start = Checkpoints("checkpoints", "next").load(0)
    assert open_model(start).schema == open_model(trained).schema
    for weights in (start.weights, BackendBase(Softmax, fine_tune_from=reference).get_weights()):
        np.testing.assert_array_equal(weights, trained.weights)


@pytest.mark.parametrize("reference", [*REFERENCES, "j", "checkpoints/j@last"])
def test_export_evaluate_predict_and_serve_agree(trained, reference, capsys):
    def output_of(*arguments):
        assert run([*arguments, "rows.csv", f"--model={reference}", ESTIMATOR, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    copy = export(Softmax, model=reference, name="copy", data=X, format="safetensors")
    expected = ModelStore("models").get(copy, estimator=Softmax).predict(X)
    accuracy = output_of("evaluate", "--label=y")["metrics"]["accuracy"]
    answers = output_of("predict")
    assert accuracy == pytest.approx(trained.eval_metrics["accuracy"])
    assert accuracy == np.mean(SITE.y == [answer["class"] for answer in answers])
    np.testing.assert_allclose([answer["output"] for answer in answers], expected, atol=1e-5)
    server = InferenceServer(Softmax, model=reference, listen="127.0.0.1:0")
    with server.running() as address, InferenceClient(address) as client:
        np.testing.assert_allclose(client.predict(X), expected, atol=1e-5)


def test_a_model_of_unscaled_columns_is_scaled_only_on_purpose(trained):
    simulate(Softmax, [DataSource(X / 100, SITE.y, columns=SITE.columns)], job="plain", rounds=1)
    options = {"job": "next", "initial_model": "checkpoints/plain", "standardize": True}
    with pytest.raises(InputError, match="trained on unscaled columns"):
        simulate(Softmax, [SITE], rounds=1, **options)
    simulate(Softmax, [SITE], rounds=1, schema="checkpoints/plain", **options)
    assert open_model("checkpoints/next").schema.mean == pytest.approx(X.mean(axis=0), rel=1e-3)
    other = DataSource(X, SITE.y, columns=("c", "d"))
    simulate(Softmax, [other], rounds=1, **options | {"job": "other"})


def test_a_copy_keeps_the_metrics_of_its_version(trained):
    assert run(["models", "put", "copy", "models/j@production"]) == 0
    copy, original = (ModelStore("models").resolve(name) for name in ("copy", "j"))
    assert copy.metrics == original.metrics == trained.eval_metrics
    assert copy.means_of_sites == original.means_of_sites


@pytest.mark.slow
def test_a_round_of_a_model_that_declares_no_input_predicts(trained):
    import keras

    def undeclared():
        model = keras.Sequential([keras.layers.Dense(2, "softmax")])
        model.compile("sgd", "sparse_categorical_crossentropy")
        return model

    last = simulate(undeclared, [SITE], job="k", rounds=1, standardize=True)
    model = load_model(open_model("checkpoints/k"), undeclared)
    np.testing.assert_array_equal(model.backend.get_weights()[0], last.weights[0])
    assert model.predict(X).shape == (60, 2)


def test_retraining_takes_an_alias_with_its_store(trained):
    outcome = retrain("models/j@production", SITE, models="elsewhere", estimator=Softmax)
    assert (outcome.status, outcome.new_samples) == ("waiting", 60)
    with pytest.raises(InputError, match="no alias that could be moved"):
        retrain("checkpoints/j", SITE, estimator=Softmax)


def test_a_name_that_is_both_a_job_and_a_model_is_not_guessed(trained):
    shutil.copytree("models/j", "checkpoints/j", dirs_exist_ok=True)
    with pytest.raises(InputError, match="could be a job's round or a stored model"):
        open_model("checkpoints/j@1")
    assert open_model("checkpoints/j@latest").origin["model"] == "j@1"


def test_a_mean_of_sites_is_marked_in_every_record_of_an_export(trained, capsys):
    copy = export(Softmax, model="j", name="copy", data=X, output="copy.safetensors")
    assert set(copy.means_of_sites) == {"accuracy", "loss"}
    record = json.loads(Path("copy.safetensors.json").read_text())
    assert record["means_of_sites"] == list(copy.means_of_sites)
    assert run(["models", "list", "copy"]) == 0
    assert "mean of sites" in " ".join(capsys.readouterr().out.split())
    measured = export(Softmax, job="j", format="safetensors", data=SITE, require=["accuracy>=0"])
    assert measured.metrics and not measured.means_of_sites


def test_a_file_without_its_record_is_refused_wherever_its_schema_counts(trained):
    shutil.copy("out/j.safetensors", "lone.safetensors")
    np.testing.assert_array_equal(load_file("lone.safetensors")["00000"], trained.weights[0])
    for attempt in (
        lambda: ModelStore("models").put("m", "lone.safetensors"),
        lambda: export(Softmax, model="lone.safetensors", name="m"),
        lambda: simulate(Softmax, [SITE], job="next", initial_model="lone.safetensors"),
    ):
        with pytest.raises(InputError, match="has lost its record"):
            attempt()
    save_file({"0": np.eye(2)}, "foreign.safetensors")
    assert ModelStore("models").put("m", "foreign.safetensors").schema == Schema()


def test_a_failed_download_keeps_the_earlier_file_and_its_record(trained, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    store = ModelStore("models")
    store.put("j", Softmax())
    monkeypatch.setattr("sedna_like.models.files.encode", full)
    with pytest.raises(InputError, match="No space left"):
        store.download("j@2", "out/j.safetensors")
    np.testing.assert_array_equal(open_model("out/j.safetensors").weights().arrays, trained.weights)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["keras", "saved_model", "litert", "onnx"])
def test_each_format_runs_with_the_mark_and_is_refused_without_its_record(
    format, tmp_path, monkeypatch
):
    if format == "onnx":
        from tests.support.torch_models import Classifier as Network
    else:
        import keras

        def Network():
            return keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")])

    monkeypatch.chdir(tmp_path)
    store, rows = ModelStore("models"), np.ones((2, 4), "f4")
    store.put("m", Network(), schema=Schema(mean=(1,) * 4, deviation=(2,) * 4))
    path = tmp_path / {"litert": "m.tflite", "saved_model": "m"}.get(format, f"m.{format}")
    export(Network, model="m", name="edge", format=format, data=rows, output=path)
    expected = store.get("m", estimator=Network).predict(rows)
    np.testing.assert_allclose(
        store.get(store.put("copy", path)).predict(rows), expected, atol=1e-5
    )
    path.with_name(f"{path.name}.json").unlink()
    with pytest.raises(InputError, match="has lost its record"):
        store.put("copy", path)


@pytest.mark.slow
def test_pytorch_and_other_models_never_start_from_each_other(tmp_path, monkeypatch):
    from tests.support.torch_models import Line

    class Plain(Softmax):
        """It has the very shapes and dtypes of `Line`."""

        def get_weights(self):
            return [np.ones((1, 1), "f4"), np.ones(1, "f4")]

        def set_weights(self, weights):
            pass

        def train(self, data):
            pass

        def predict(self, rows):
            return rows

    monkeypatch.chdir(tmp_path)
    sites = [(np.ones((4, 1), "f4"), np.ones(4, "f4"))]
    for source, other in ((Line, Plain), (Plain, Line)):
        job, file = source.__name__, f"{source.__name__}.safetensors"
        last = simulate(source, sites, job=job, rounds=1, output=file)
        ModelStore("models").put(job, file)
        for reference in (last, file, f"checkpoints/{job}", f"models/{job}"):
            with pytest.raises(InputError, match="never share weights"):
                simulate(other, sites, job="mixed", rounds=1, initial_model=reference)
        for reference in (file, f"checkpoints/{job}", f"models/{job}"):
            with pytest.raises(InputError, match=r"never share weights|it lacks 'weight'"):
                build_backend(other, None, Schema()).load(reference)
            with pytest.raises(InputError, match="never share weights"):
                export(other, model=reference, name="mixed", data=sites[0][0])


@pytest.mark.slow
def test_a_state_dict_starts_a_job_by_its_keys(tmp_path):
    from tests.support.torch_models import Classifier, Line, blobs

    file, options = tmp_path / "start.safetensors", {"store": tmp_path, "rounds": 1}
    trained = simulate(Classifier, [blobs()], job="first", output=file, **options)
    for _ in range(2):  # The second resumes it.
        simulate(Classifier, [blobs()], job="second", initial_model=file, **options)
    start = Checkpoints(tmp_path, "second").load(0)
    for ours, theirs in zip(start.weights, trained.weights, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    with pytest.raises(InputError, match="it has 'bias', 'weight', which initial_model lacks"):
        simulate(Line, [(np.ones((4, 1)), np.ones(4))], job="third", initial_model=file, **options)


@pytest.mark.slow
def test_the_aggregator_reads_a_keras_file_without_importing_keras(tmp_path):
    import keras

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.set_weights([np.array([[2.0], [3]]), np.array([4.0])])
    ModelStore(tmp_path).put("m", model)
    script = f"""
import sys
from sedna_like.federated.cloud.user_code import UserCode
code = UserCode("fedavg", {str(tmp_path / "m")!r}, None, None)
print([w.tolist() for w in code.initial_weights(code.initial_model.layout)])
print(sorted({{"keras", "tensorflow", "torch"}} & sys.modules.keys()))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.splitlines() == ["[[[2.0], [3.0]], [4.0]]", "[]"]
