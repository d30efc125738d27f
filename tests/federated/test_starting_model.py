"""Whose weights a job starts from, and which weights a site never gives as a start."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from sedna_like import Checkpoints, simulate
from sedna_like.errors import EstimatorError, InputError, SednaLikeError
from tests.support.jobs import Adder, Job, finish, rows


@pytest.fixture
def pretrained(tmp_path):
    save_file({"00000": np.full(3, 7, "f4")}, tmp_path / "pretrained.safetensors")
    return {"fine_tune_from": tmp_path / "pretrained.safetensors"}


def test_the_site_with_fine_tune_from_gives_the_start(job, pretrained):
    finish(job.aggregator(), job.worker("a"), job.worker("b", settings=pretrained))
    assert job.checkpoints.load(0).weights[0].tolist() == [7, 7, 7]
    resumed = job.aggregator(rounds=3), job.worker("a"), job.worker("b", settings=pretrained)
    assert finish(*resumed).weights[0].tolist() == [10, 10, 10]


def test_a_fine_tune_from_that_comes_too_late_is_refused(job, pretrained):
    finish(job.aggregator(workers=1), job.worker("a"))
    aggregator = job.aggregator(workers=1, rounds=3)
    with pytest.raises(InputError, match="other weights than this site's fine_tune_from"):
        job.worker("a", settings=pretrained).result()
    finish(aggregator, job.worker("a"))


def test_a_masked_site_gives_no_loaded_model_but_may_start_from_it(job, pretrained):
    def start(**settings):
        aggregator = job.aggregator(workers=3, secure_aggregation=True, **settings)
        return aggregator, job.worker("a"), job.worker("b"), job.worker("c", settings=pretrained)

    running = start()
    for each in running:
        with pytest.raises(SednaLikeError, match="initial_model"):
            each.result()
    assert running[-1].future.exception().exit_code == 2
    assert not list(job.store.glob("job/objects/*"))
    assert finish(*start(initial_model=pretrained["fine_tune_from"])).weights[0][0] == 9


def test_a_masked_site_gives_no_estimator_that_an_earlier_job_has_trained(job, tmp_path):
    earlier = Job(tmp_path / "earlier")
    trained = finish(earlier.worker("a"), earlier.aggregator(workers=1))
    aggregator = job.aggregator(workers=3, secure_aggregation=True)
    finish(aggregator, job.worker("a", trained), job.worker("b"), job.worker("c"))
    assert job.checkpoints.load(0).weights[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize("has_started", [False, True])
def test_a_worker_does_not_join_the_next_job_at_the_same_address(job, tmp_path, has_started):
    def end(checkpoint):
        if checkpoint.round == 2:
            raise RuntimeError("The study was cancelled.")

    other = {"workers": 1, "store": tmp_path / "other"}
    if has_started:
        finish(job.aggregator(rounds=1, **other), job.worker("a"))
    worker = job.worker("a", Adder([np.full(3, 7, "f4")]))
    with pytest.raises(EstimatorError):
        job.aggregator(workers=1, rounds=9, after_round=end).result()
    aggregator = job.aggregator(**other)
    with pytest.raises(InputError, match="has worked for another job of this name"):
        worker.result()
    finish(aggregator, job.worker("a"))
    assert Checkpoints(other["store"], "job").load().weights[0].tolist() == [2, 2, 2]


def keras_model(*layers):
    import keras

    model = keras.Sequential([keras.Input((1,)), *layers, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


@pytest.mark.slow
def test_a_masked_site_gives_no_keras_model_that_was_fitted_or_adapted(tmp_path):
    import keras

    def adapted():
        (scaling := keras.layers.Normalization()).adapt(rows(9, 63)[0])
        return keras_model(scaling)

    options = {"store": tmp_path, "secure_aggregation": True, "rounds": 1, "processes": 1}
    with pytest.raises(SednaLikeError, match="was adapted to data"):
        simulate(adapted, [rows(4)] * 3, job="adapted", **options)
    (fitted := keras_model()).fit(*rows(4, 1), verbose=0)
    with pytest.raises(SednaLikeError, match="loaded or trained before the job"):
        simulate(fitted, [rows(4)] * 3, job="fitted", **options)
    assert not list(tmp_path.glob("*/objects/*"))
    assert simulate(keras_model(), [rows(4)] * 3, job="fresh", **options).round == 1


@pytest.mark.slow
@pytest.mark.parametrize("change", ["train", "load", "set_weights", "fit and compile"])
def test_a_masked_site_gives_no_weights_that_were_changed_before_the_job(job, tmp_path, change):
    import torch

    from sedna_like import TorchEstimator

    class Line(TorchEstimator):
        def build(self):
            return torch.nn.Linear(1, 1)

        def loss(self, outputs, targets):
            return (outputs[:, 0] - targets) ** 2

    fresh, own, data = Line, Line(), (np.ones((4, 1), "f4"), np.ones(4, "f4"))
    if change == "train":
        own.train(data)
    elif change == "load":
        Line().save(tmp_path / "own.pt")
        own.load(tmp_path / "own.pt")
    elif change == "set_weights":
        own.set_weights([tensor + 1 for tensor in own.get_weights()])
    else:
        fresh, own = keras_model, keras_model()
        own.fit(*data, verbose=0)
        own.compile("sgd", "mse")
    aggregator = job.aggregator(workers=3, rounds=1, secure_aggregation=True)
    sites = {"a": own, "b": fresh, "c": fresh}
    finish(aggregator, *(job.worker(name, each, data) for name, each in sites.items()))
    assert list(job.checkpoints.load(0).workers) == ["b"]
