"""What a release has stored opens, whole, in every later one."""

import shutil

import numpy as np
import pytest

from sedna_like import Checkpoints
from sedna_like.incremental import HardExamples, retrain
from sedna_like.inference import LiveModel
from sedna_like.models import ModelStore
from sedna_like.storage.checkpoints import read_history
from tests.compatibility.write_stores import DRIFTED, STORED, EveryRole, run_job, run_keras_job
from tests.support.linear_models import Softmax

RELEASES = sorted(folder.name for folder in STORED.iterdir())


@pytest.fixture(params=RELEASES)
def stored(request, tmp_path):
    return shutil.copytree(STORED / request.param, tmp_path / request.param)


def assert_same(weights, expected):
    for tensor, other in zip(weights, expected, strict=True):
        np.testing.assert_array_equal(tensor, other, strict=True)


def test_a_jobs_rounds_and_history(stored):
    checkpoints = Checkpoints(stored / "jobs", "job")
    last = checkpoints.load()
    assert (checkpoints.rounds(), checkpoints.load("best").round) == ([0, 1, 2], 1)
    assert [tensor.tolist() for tensor in last.weights[1:]] == [[6], 3, [[0.5, -2]]]
    assert (last.workers, last.train_metrics) == ({"a": 2, "b": 2}, {"step": 3})
    history = read_history(stored / "jobs", "job")
    assert [entry.eval_metrics["gap"] for entry in history] == [4, 1, 2]
    assert history[2].hyperparameters == {"step": 3}


def test_a_job_resumes_as_though_this_release_had_run_it_all(stored, tmp_path):
    resumed, estimator = run_job(stored, rounds=3)
    assert estimator.rounds_trained == [3]
    assert_same(resumed.weights, run_job(tmp_path / "fresh", rounds=3)[0].weights)


def test_a_job_without_names_knows_its_tensors_by_position(stored):
    assert Checkpoints(stored / "jobs", "job").load().names == ["0", "1", "2", "3"]


@pytest.mark.slow
@pytest.mark.parametrize("release", [each for each in RELEASES if each != "0.1.0"])
def test_a_job_with_names_an_adapted_layer_and_local_state_resumes(release, tmp_path):
    stored = shutil.copytree(STORED / release, tmp_path / "stored")
    before, resumed = Checkpoints(stored / "jobs", "keras").load(), run_keras_job(stored, rounds=2)
    assert before.names[-2:] == ["body/kernel", "body/bias"]
    assert (resumed.round, resumed.names) == (2, before.names)
    assert resumed.eval_metrics["loss"] < before.eval_metrics["loss"]


def test_a_worker_sends_its_stored_update_again(stored):
    expected = Checkpoints(stored / "jobs", "job").load().weights
    for record in stored.glob("jobs/job/*/00000002-000.json"):
        record.unlink()
    redone, estimator = run_job(stored, rounds=2)
    assert estimator.rounds_trained == []
    assert_same(redone.weights, expected)


def test_an_exported_round_keeps_its_schema_in_the_store_and_beside_its_file(stored):
    store = ModelStore(stored / "models")
    store.put("copy", stored / "job.safetensors")
    for reference in ("job@production", "copy"):
        model = store.get(reference, estimator=EveryRole)
        assert model.schema.classes == ("cat", "cow", "dog")
        is_from_first_release = stored.name == "0.1.0" and reference != "copy"
        assert model.version.format_version == (1 if is_from_first_release else 2)
        assert model.predict({"arm": ["right"], "age": [50]}).tolist() == [[2, 0, 1]]
        assert_same(model.estimator.weights, Checkpoints(stored / "jobs", "job").load().weights)


def test_versions_aliases_and_what_an_incremental_step_has_seen(stored):
    store = ModelStore(stored / "models")
    assert store.names() == ["job", "keras", "litert", "saved_model", "softmax"]
    assert store.aliases("softmax") == {"canary": 2, "production": 2}
    step = retrain("softmax@production", DRIFTED, models=stored / "models", estimator=Softmax)
    assert (step.status, step.new_samples) == ("waiting", 0)
    assert store.rollback("softmax").metrics == {"accuracy": 0.25}


def test_a_device_starts_from_its_cache(stored, tmp_path):
    cached = {"models": tmp_path / "away", "cache_dir": stored / "cache"}
    with LiveModel("softmax@canary", estimator=Softmax, **cached) as live:
        assert live.version.number == 2
        assert live.predict(np.array([[1.0, -1.0]])).argmax() == 1


def test_hard_examples(stored, tmp_path):
    with HardExamples(stored / "hard.sqlite") as examples:
        assert examples.take(tmp_path / "taken.npz") == 2
    with np.load(tmp_path / "taken.npz") as taken:
        assert (taken["x"].tolist(), taken["output"].tolist()) == (
            [[1, 2], [3, 4]],
            [[0.5], [0.25]],
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["keras", "saved_model", "litert"])
def test_each_format_of_model(stored, name):
    model = ModelStore(stored / "models").get(f"{name}@production")
    assert model.predict(np.float32([[1, 2]])).tolist() == [[6]]
