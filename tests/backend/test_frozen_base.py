"""Keras and PyTorch models whose frozen base stays at the sites, from the job to an export."""

from functools import partial

import numpy as np
import pytest

from sedna_like import simulate
from sedna_like.backend.selection import build_backend
from sedna_like.catalog.references import open_model
from sedna_like.data import Schema
from sedna_like.errors import InputError
from sedna_like.federated.edge.site_model import SiteModel
from sedna_like.models.formats import load_model
from tests.support.jobs import finish

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32)
DATA = X, (X[:, 0] > 0).astype(np.int64)


def keras_estimator(shift=0.0, *, uploads=False):
    import keras

    from sedna_like.backend import KerasEstimator

    class Tuned(KerasEstimator):
        upload_frozen = uploads

        def build(self):
            bias = keras.initializers.Constant(shift)
            base = keras.layers.Dense(8, bias_initializer=bias, trainable=False, name="base")
            model = keras.Sequential([keras.Input((4,)), base, keras.layers.Dense(2, name="head")])
            model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
            return model

    return Tuned


def torch_estimator(shift=0.0, *, uploads=False):
    import torch

    from sedna_like.backend import TorchEstimator

    class Tuned(TorchEstimator):
        upload_frozen = uploads

        def build(self):
            model = torch.nn.Sequential()
            model.base = torch.nn.Linear(4, 8).requires_grad_(False)
            model.base.bias += shift
            model.head = torch.nn.Linear(8, 2)
            return model

        def loss(self, output, target):
            return torch.nn.functional.cross_entropy(output, target, reduction="none")

    return Tuned


@pytest.fixture(params=[torch_estimator, keras_estimator])
def estimator(request):
    return request.param


def simulated(kind, store, **settings):
    return simulate(
        kind, [DATA] * 2, [DATA] * 2, rounds=2, store=store, job="job", seed=3, **settings
    )


def test_a_round_holds_the_head_and_runs_only_on_the_same_base(estimator, tmp_path):
    whole = simulated(estimator(uploads=True), tmp_path / "whole")
    last = simulated(estimator(), tmp_path, baselines=True)
    assert [name[:4] for name in last.names] == ["head", "head"]
    np.testing.assert_equal(last.weights, whole.weights[2:])
    assert last.eval_metrics == whole.eval_metrics
    model = load_model(open_model(tmp_path / "job"), estimator())
    np.testing.assert_equal(model.backend.get_weights(), whole.weights)
    with pytest.raises(InputError, match=r"The frozen tensor 'base.bias' has other values"):
        load_model(open_model(tmp_path / "job"), estimator(1.0))


def test_an_export_is_whole_and_can_start_another_job(estimator, tmp_path):
    from sedna_like.models import export

    last, file = simulated(estimator(), tmp_path), tmp_path / "model.safetensors"
    where = {"store": tmp_path, "models": tmp_path / "models", "output": file}
    export(estimator(), job="job", format="safetensors", data=X, **where)
    assert len(open_model(file).weights().arrays) == 4
    again = partial(simulated, store=tmp_path / "again", initial_model=str(file))
    with pytest.raises(InputError, match="has other values than in initial_model"):
        again(estimator(1.0))
    assert again(estimator()).eval_metrics["loss"] < last.eval_metrics["loss"]


def test_a_private_site_trains_the_head_and_keeps_its_base(estimator, job, tmp_path):
    settings = {"epsilon": 8.0, "delta": 1e-5, "ledger": tmp_path / "ledger"}
    worker = job.worker("a", estimator(), DATA, settings=settings, batch_size=8)
    last, trained = finish(job.aggregator(workers=1), worker), worker.result()
    assert not np.array_equal(last.weights[0], job.checkpoints.load(0).weights[0])
    model = load_model(open_model(last), estimator())
    np.testing.assert_equal(model.backend.get_weights(), trained.get_weights())


def test_a_worker_never_copies_the_whole_model(estimator, job, monkeypatch):
    kind = estimator()
    monkeypatch.setattr(type(kind()._wrapper), "get_weights", lambda _: pytest.fail("A copy"))
    last = finish(job.aggregator(workers=1), job.worker("a", kind, DATA, DATA))
    assert last.workers == {"a": len(X)}


def test_an_estimator_shares_no_memory_with_the_models_that_a_worker_holds(estimator):
    backend = build_backend(estimator(uploads=True), None, Schema(), seed=0, data=DATA)
    site = SiteModel(backend, (), trims_heap=False)
    start = site.packed()
    before = [tensor.copy() for tensor in start.weights()]
    site.restore(start, {})
    backend.train(DATA)
    update = site.packed()
    after = [tensor.copy() for tensor in update.weights()]
    backend.train(DATA)
    np.testing.assert_equal([start.weights(), update.weights()], [before, after])
    assert not np.array_equal(before[-1], after[-1])


def test_a_loop_that_thaws_the_base_fails_its_round(job):
    class Thawing(torch_estimator()):
        def train(self, data):
            self.model.requires_grad_(True)
            return super().train(data)

    aggregator = job.aggregator(rounds=1, quorum=1)
    sites = job.worker("a", torch_estimator(), DATA), job.worker("b", Thawing, DATA)
    with pytest.raises(InputError, match=r"has changed the frozen tensor 'base.weight'"):
        sites[1].result()
    assert list(finish(aggregator, sites[0]).rejected) == ["b"]


def test_the_original_that_peft_keeps_beside_a_trained_layer_is_frozen(tmp_path):
    peft = pytest.importorskip("peft")

    class Adapted(torch_estimator()):
        def build(self):
            config = peft.LoraConfig(target_modules=["base"], modules_to_save=["head"])
            return peft.get_peft_model(super().build(), config)

    names = simulated(Adapted, tmp_path).names
    assert len(names) == 4 and all("lora_" in name or "modules_to_save" in name for name in names)
