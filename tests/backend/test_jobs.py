"""What an estimator means for a job: frozen bases, mixed precision, adapted layers and more."""

import json
from urllib.request import urlopen

import numpy as np
import pytest

from sedna_like import backend as backends
from sedna_like import simulate
from sedna_like.backend.selection import select_backend
from sedna_like.data import Schema
from sedna_like.errors import InputError, SednaLikeError
from tests.support.jobs import Adder, finish, rows
from tests.support.keras_models import X, Y, estimator_class, loss_of, noisy, same
from tests.support.waiting import free_address

pytestmark = pytest.mark.slow


def test_a_frozen_base_travels_and_is_stored_once(job, keras, tmp_path):
    layers = keras.layers
    pretrained = keras.Sequential(
        [keras.Input((4,)), layers.Dense(100), layers.BatchNormalization(), layers.Dense(95)]
    )
    pretrained.save(tmp_path / "base.keras")

    def build():
        base = keras.saving.load_model(tmp_path / "base.keras")
        base.trainable = False
        model = keras.Sequential([keras.Input((4,)), base, layers.Dense(5), layers.Dense(1)])
        model.compile("adam", "mse")
        return model

    last = finish(
        job.aggregator(rounds=3),
        job.worker("a", build, (X[:20], Y[:20])),
        job.worker("b", build, (X[20:], Y[20:])),
    )
    base, whole = pretrained.get_weights(), sum(tensor.nbytes for tensor in last.weights)
    assert 0.95 <= sum(tensor.nbytes for tensor in base) / whole < 0.96
    assert same(last.weights[: len(base)], base)
    assert not same(last.weights, job.checkpoints.load(0).weights)

    folder = job.store / job.name
    records = [json.loads(file.read_text()) for file in sorted(folder.rglob("*.json"))]
    manifests = [record for record in records if "layout" in record]
    assert len(manifests) == 4
    assert len({manifest["frozen"]["key"] for manifest in manifests}) == 1
    for manifest in manifests[1:]:
        assert (folder / manifest["changing"]["key"]).stat().st_size < 0.1 * whole
        for worker in "ab":
            assert 0 < manifest["participants"][worker]["uploaded_bytes"] < 0.1 * whole


def test_a_frozen_base_is_downloaded_once(job):
    address, sent = free_address(), []

    class Head(Adder):
        def __init__(self):
            super().__init__([np.ones(95_000, np.float32), np.zeros(5_000, np.float32)])

        def weight_roles(self):
            return ["frozen", "trainable"]

        def train(self, data):
            self.weights[1] += 1
            lines = urlopen(f"http://{address}/metrics").read().decode().splitlines()
            sent.extend(
                float(x.split()[1]) for x in lines if x.startswith("sedna_like_sent_bytes_t")
            )

    other = [tensor + 1 for tensor in Head().weights]  # The worker would not download its own.
    aggregator = job.aggregator(workers=1, rounds=3, metrics_listen=address, initial_model=other)
    finish(aggregator, job.worker("a", Head))
    assert sent[0] >= 400_000
    assert np.diff(sent).tolist() == [20_000, 20_000]


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_trains_in_a_job(job, keras, policy):
    def build():
        keras.config.set_dtype_policy(policy)
        try:
            return noisy(keras.optimizers.Adam(0.05))
        finally:
            keras.config.set_dtype_policy("float32")

    worker = job.worker("a", estimator_class(build), (X, Y), (X, Y), batch_size=5, epochs=4)
    last = finish(job.aggregator(workers=1, rounds=3), worker)
    model = worker.result().model
    assert model.layers[0].compute_dtype == policy.removeprefix("mixed_")
    assert hasattr(model.optimizer, "dynamic_scale") == (policy == "mixed_float16")
    assert {tensor.dtype.name for tensor in last.weights} == {"float32"}
    backend = backends.KerasBackend(worker.result())
    backend.set_weights(job.checkpoints.load(0).weights)
    assert last.eval_metrics["loss"] < loss_of(backend) / 3


def test_a_plain_class_that_holds_a_model_gets_its_weights_roles_and_seed(keras):
    class Holder:
        def __init__(self):
            self.model = noisy()

    first, second = (select_backend(Holder, None, Schema()) for _ in range(2))
    assert first.weight_roles()[4:6] == ["statistic"] * 2
    assert same(first.get_weights(), second.get_weights())


def adapted_to(keras, values):
    def build():
        scaling = keras.layers.Normalization(name="scaling")
        scaling.adapt(values)
        model = keras.Sequential([keras.Input((4,)), scaling, keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    return estimator_class(build)


def test_sites_whose_layers_are_adapted_differently_are_refused_by_name(keras, tmp_path):
    estimators = [adapted_to(keras, X), adapted_to(keras, X + 9)]
    with pytest.raises(SednaLikeError, match="'scaling' has been adapted to other values"):
        simulate(estimators, [(X, Y)] * 2, store=tmp_path, job="differ", rounds=1)
    last = simulate(estimators[0], [(X, Y)] * 2, store=tmp_path, job="agree", rounds=1)
    assert list(last.names)[-2:] == ["dense/kernel", "dense/bias"]


def test_sites_whose_scaling_constants_differ_are_refused_by_name(keras, tmp_path):
    def scaled_by(mean):
        def build():
            scaling = keras.layers.Normalization(mean=mean, variance=1.0, name="scaling")
            model = keras.Sequential([keras.Input((4,)), scaling, keras.layers.Dense(1)])
            model.compile("sgd", "mse")
            return model

        return estimator_class(build)

    options = {"store": tmp_path, "rounds": 1, "processes": 1}
    with pytest.raises(SednaLikeError, match="'scaling' has been adapted to other values"):
        simulate([scaled_by(0.0), scaled_by(9.0)], [(X, Y)] * 2, job="differ", **options)
    assert simulate([scaled_by(9.0), scaled_by(9)], [(X, Y)] * 2, job="agree", **options).round == 1


def test_a_site_with_epsilon_does_not_give_away_an_adapted_layer(keras, job, tmp_path):
    aggregator = job.aggregator(workers=1, rounds=1)
    private = {"epsilon": 1, "delta": 1e-5, "ledger": tmp_path / "ledger"}
    with pytest.raises(InputError, match="'scaling' was adapted to data"):
        job.worker("a", adapted_to(keras, X), (X, Y), settings=private).result()
    finish(aggregator, job.worker("b"))


def test_a_misspelt_hyperparameter_is_refused(job, tmp_path):
    aggregator = job.aggregator(workers=1)
    with pytest.raises(InputError, match="does not take steps"):
        job.worker("a", steps=2).result()
    finish(aggregator, job.worker("a", step=2))
    with pytest.raises(SednaLikeError, match="does not take steps"):
        simulate(Adder, [rows(5)], store=tmp_path, job="typo", hyperparameters={"steps": 2})


def test_values_for_each_validation_row_stay_at_the_site(tmp_path):
    class ByRow(Adder):
        def train(self, data, valid_data):
            return {"array": valid_data.y, "list": valid_data.y.tolist()}

    valid = np.ones((4, 1)), np.array([1.0, 2.0, 3.0, 10.0])
    last = simulate(ByRow, [rows(9)], [valid], store=tmp_path, job="j", rounds=1)
    assert last.train_metrics == {"array": 4, "list": 4}
