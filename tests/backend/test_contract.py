"""What `KerasEstimator` and `TorchEstimator` both promise. Every test runs on each of them."""

import numpy as np
import pandas as pd
import pytest

from sedna_like import simulate
from sedna_like.backend.selection import build_backend
from sedna_like.data import DataSource, Schema
from sedna_like.errors import InputError
from sedna_like.metrics.statistics import Metric
from tests.support.keras_models import same

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).normal(size=(24, 4)).astype(np.float32)
Y = (X[:, 0] > 0).astype(np.int64)
NAMES = {
    "keras": ["dense/kernel", "dense/bias", "head/kernel", "head/bias"],
    "torch": ["base.weight", "base.bias", "head.weight", "head.bias"],
}


def keras_classifier():
    import keras

    from sedna_like import KerasEstimator

    class Classifier(KerasEstimator):
        def build(self):
            layers = [keras.layers.Dense(3), keras.layers.Dropout(0.2)]
            model = keras.Sequential(
                [keras.Input((4,)), *layers, keras.layers.Dense(2, name="head")]
            )
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            model.compile("adam", loss, metrics=["accuracy"])
            return model

    return Classifier


def torch_classifier():
    from collections import OrderedDict

    from torch import nn

    from sedna_like import TorchEstimator

    class Classifier(TorchEstimator):
        def build(self):
            layers = OrderedDict(base=nn.Linear(4, 3), drop=nn.Dropout(0.2), head=nn.Linear(3, 2))
            return nn.Sequential(layers)

        def loss(self, output, target):
            return nn.functional.cross_entropy(output, target, reduction="none")

    return Classifier


@pytest.fixture(scope="module", params=["keras", "torch"])
def framework(request):
    return request.param


@pytest.fixture(scope="module")
def kind(framework):
    return {"keras": keras_classifier, "torch": torch_classifier}[framework]()


@pytest.fixture(scope="module")
def estimator(kind):
    return built(kind).estimator


def built(kind, seed=0, **attributes):
    return build_backend(type("Own", (kind,), attributes), None, Schema(), seed=seed, data=(X, Y))


def test_the_seed_decides_the_first_weights(kind):
    first, again, other = (built(kind, seed).get_weights() for seed in (1, 1, 2))
    assert same(first, again)
    assert not same(first, other)


def test_a_round_depends_only_on_the_base_the_data_and_the_seed(estimator):
    base = estimator.get_weights()

    def trained(seed, **hyperparameters):
        estimator.set_weights(base)
        estimator.train((X, Y), batch_size=8, seed=seed, round_number=2, **hyperparameters)
        return estimator.get_weights()

    first = trained(1)
    assert not same(first, trained(2))
    assert not same(first, trained(1, proximal_mu=9))
    assert same(base, trained(1, learning_rate=0))
    assert same(base, trained(1, class_weight={0: 0, "1": 0}))
    assert same(first, trained(1))


def test_results_are_metrics_that_can_be_pooled(estimator):
    for result in (estimator.train((X, Y)), estimator.evaluate((X, Y), batch_size=5)):
        assert result.pop("num_samples") == len(X)
        assert {name: type(value) for name, value in result.items()} == {
            "loss": Metric,
            "accuracy": Metric,
        }
    assert result["accuracy"] == pytest.approx((estimator.predict(X).argmax(1) == Y).mean())


def test_every_form_of_the_data_gives_the_same_loss(estimator):
    loss = estimator.evaluate((X, Y))["loss"]
    forms = [DataSource(X, Y), (pd.DataFrame(X), list(Y)), (X, Y, None), [(X, Y)]]
    assert [estimator.evaluate(data)["loss"] for data in forms] == pytest.approx([loss] * 4)
    assert estimator.evaluate((X, Y, [2.0] * len(X)))["loss"] == pytest.approx(2 * loss)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, None, Y), "sample weights but no targets"),
        ((X, Y[1:]), "24, 23 rows"),
        ([X, Y], r"not \[x, y\]"),
        ([X[:, :2].tolist(), Y.tolist()], r"not \[x, y\]"),
        ("site.csv", "is the path"),
        (iter([]), "empty after one epoch"),
    ],
)
def test_data_that_would_be_misread_is_refused(estimator, data, message):
    for method in (estimator.train, estimator.evaluate):
        with pytest.raises(InputError, match=message):
            method(data)


@pytest.mark.parametrize("wrong", [{"epochs": 0}, {"proximal_mu": -1}, {"class_weight": [1]}])
def test_a_bad_hyperparameter_is_named(estimator, wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        estimator.train((X, Y), **wrong)


def test_tensors_have_the_same_names_in_every_build_and_errors_use_them(kind, framework):
    backend = built(kind)
    assert backend.methods.weight_names() == built(kind).methods.weight_names() == NAMES[framework]
    before = backend.get_weights()
    for target in (backend, backend.estimator):
        with pytest.raises(InputError, match=rf"{NAMES[framework][-1]}' has shape \(5,\)"):
            target.set_weights([*(tensor + 1 for tensor in before[:-1]), np.zeros(5)])
    assert same(backend.get_weights(), before)


def test_the_optimisers_state_is_carried_only_with_keep_optimizer(kind, estimator):
    assert estimator.get_state() == {}
    first, second = (built(kind, keep_optimizer=True) for _ in range(2))
    first.train((X, Y), seed=1)
    second.set_weights(first.get_weights())
    second.set_state(first.get_state())
    for backend in (first, second):
        backend.train((X, Y), seed=2)
    assert same(first.get_weights(), second.get_weights())


def test_a_saved_model_loads_and_a_damaged_one_changes_nothing(kind, estimator, tmp_path):
    other = built(kind, seed=5)
    for suffix in (other.methods.suffixes[1], ".safetensors"):
        estimator.set_weights([tensor + 1 for tensor in estimator.get_weights()])
        estimator.save(path := tmp_path / f"model{suffix}")
        other.estimator.load(path)
        path.write_bytes(path.read_bytes()[:40])
        with pytest.raises(InputError, match=path.name):
            other.estimator.load(path)
        assert same(other.get_weights(), estimator.get_weights())


def test_local_layers_stay_out_of_a_job_and_out_of_its_loaded_round(kind, framework, tmp_path):
    own_head = type("OwnHead", (kind,), {"local_layers": ("head",)})
    last = simulate(own_head, [(X, Y)], store=tmp_path, job="j", rounds=1)
    estimator = built(own_head, seed=5).estimator
    head = estimator.get_weights()[2:]
    estimator.load(tmp_path / "j")
    assert estimator.weight_roles() == ["trainable"] * 2 + ["local"] * 2
    assert same(estimator.get_weights(), [*last.weights, *head])
