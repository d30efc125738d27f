import gc

import numpy as np
import pytest

from sedna_like import simulate
from sedna_like.weights.packing import Payload
from tests.support.jobs import Adder, finish, rows

pytestmark = pytest.mark.slow


def parts():
    randomness = np.random.default_rng(0)
    sizes = {"a": 40, "b": 7, "c": 70}
    return {n: (randomness.random((k, 4)), randomness.random((k, 1))) for n, k in sizes.items()}


@pytest.fixture
def stateful():
    """An estimator with each kind of state that could leak, and a count of builds and traces."""
    import keras

    from sedna_like import KerasEstimator

    events = []

    class Traced(keras.layers.Layer):
        def call(self, x, training=False):
            events.extend(["trace"] * bool(training))
            return x

    class Stateful(KerasEstimator):
        keep_optimizer = True

        def build(self):
            events.append("build")
            self.sizes = []
            layers = keras.layers
            hidden = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.3), Traced()]
            model = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(1)])
            model.compile("adam", "mse")
            return model

        def train(self, data, *, seed):
            self.sizes.append(len(data))
            return super().train(data, learning_rate=sum(self.sizes) / 1000, seed=seed)

    return Stateful, events


def as_bytes(checkpoint):
    return [tensor.tobytes() for tensor in checkpoint.weights], checkpoint.eval_metrics


def test_workers_share_one_traced_model_and_nothing_else(job, stateful):
    estimator, events = stateful
    workers = (job.worker(name, estimator, part, part) for name, part in parts().items())
    deployed = finish(job.aggregator(workers=3, rounds=3), *workers)
    builds, traces = events.count("build"), events.count("trace")
    events.clear()
    simulated = simulate(estimator, parts(), parts(), job="shared", store=job.store, rounds=3)
    assert as_bytes(simulated) == as_bytes(deployed)
    assert (builds, events.count("build")) == (3, 1)
    assert 0 < events.count("trace") <= traces / 2


def test_a_worker_that_is_built_late_starts_from_a_fresh_optimiser(stateful):
    from sedna_like.backend import KerasBackend
    from sedna_like.data import DataSource
    from sedna_like.simulation.sharing import EstimatorFactory

    prototype = EstimatorFactory(stateful[0])
    first = KerasBackend(prototype.next_recipe())
    prototype.share(first)
    fresh = first.get_state()
    first.train(DataSource(*parts()["a"]), seed=0)
    assert first.get_state()["optimizer/0"] > 0
    late = KerasBackend(prototype.next_recipe())
    assert late.estimator.model is first.estimator.model
    assert late.estimator.sizes == []
    np.testing.assert_equal(late.get_state(), fresh)


def test_a_compiled_model_stays_untrained_and_gives_the_same_bytes_on_two_processes(
    tmp_path, monkeypatch
):
    import keras

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.3), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    before = model.get_weights()
    here, apart = (
        simulate(model, parts(), job=f"on-{count}", store=tmp_path, rounds=2, processes=count)
        for count in (1, 2)
    )
    assert as_bytes(here) == as_bytes(apart)
    assert (here.weights[0] != before[0]).all()
    np.testing.assert_equal(model.get_weights(), before)


def torch_estimator(kind, modules):
    """Return an estimator with one kind of state that sharing could leak, and note its modules."""
    import torch

    from sedna_like import TorchEstimator

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.base = torch.nn.Linear(4, 8)
            self.norm = torch.nn.LayerNorm(8) if kind == "private" else torch.nn.BatchNorm1d(8)
            self.head = torch.nn.Linear(8, 1)
            self.base.requires_grad_(kind not in ("frozen", "kept frozen"))
            self.view = self.head.weight.detach()[0] if kind == "view" else torch.zeros(8)

        def forward(self, x):
            hidden = torch.nn.functional.dropout(self.norm(self.base(x)), 0.2, self.training)
            return self.head(hidden + self.view.clone())

    class Shared(TorchEstimator):
        keep_optimizer = kind == "optimiser"
        local_layers = ("head",) * (kind == "local")
        upload_frozen = kind != "kept frozen"

        def build(self):
            modules.append(Net())
            return modules[-1]

        def loss(self, output, target):
            return (output - target) ** 2

    class OwnWeights(Shared):
        def get_weights(self):
            return [self.model.base.weight.detach().numpy().copy()]

        def set_weights(self, weights):
            self.model.base.weight.data.copy_(torch.from_numpy(weights[0]))

        def weight_roles(self):
            return ["trainable"]

    return OwnWeights if kind == "own weights" else Shared


@pytest.mark.parametrize(
    ("kind", "copies", "settings"),
    [
        ("optimiser", 1, {}),
        ("local", 1, {}),
        ("frozen", 1, {"compression": "strong"}),
        ("kept frozen", 1, {}),
        ("masks", 1, {"secure_aggregation": True}),
        ("view", 4, {}),
        ("own weights", 4, {}),
    ],
)
def test_pytorch_workers_share_their_weights_memory_where_that_keeps_the_bytes(
    job, tmp_path, kind, copies, settings
):
    modules, table = [], np.random.default_rng(0).random((4, 40, 5), np.float32)
    sites = {name: (each[:, :4], each[:, 4:]) for name, each in zip("abcd", table, strict=True)}
    estimator, settings = torch_estimator(kind, modules), {"rounds": 4, "sample_size": 3} | settings
    own = {"state_dir": tmp_path / "deployed"}
    workers = (job.worker(name, estimator, part, part, own) for name, part in sites.items())
    deployed = finish(job.aggregator(workers=4, **settings), *workers)
    modules.clear()
    simulated = simulate(estimator, sites, sites, job="shared", store=job.store, **settings)
    assert as_bytes(simulated) == as_bytes(deployed)
    assert len({module.head.weight.data_ptr() for module in modules}) == copies


def test_workers_keep_starting_weights_that_differ(tmp_path):
    modules, table = [], np.random.default_rng(0).random((2, 8, 5), np.float32)

    class Unseeded(torch_estimator("plain", modules)):
        def build(self):
            super().build().head.weight.data.fill_(len(modules))
            return modules[-1]

    sites = [(each[:, :4], each[:, 4:]) for each in table]
    simulate(Unseeded, sites, job="j", store=tmp_path, rounds=1)
    assert len({module.head.weight.data_ptr() for module in modules}) == 2


@pytest.mark.parametrize("count", [None, lambda _: 1])
def test_nothing_is_shared_if_pytorch_stops_counting_views(tmp_path, monkeypatch, count):
    monkeypatch.setattr("torch._C._storage_Use_Count", count)
    modules, table = [], np.random.default_rng(0).random((2, 8, 5), np.float32)
    sites = [(each[:, :4], each[:, 4:]) for each in table]
    simulate(torch_estimator("plain", modules), sites, job="j", store=tmp_path, rounds=1)
    assert len({module.head.weight.data_ptr() for module in modules}) == 2


def test_private_pytorch_workers_train_the_shared_weights(tmp_path):
    modules, table = [], np.random.default_rng(0).random((3, 200, 5), np.float32)
    sites = [(each[:, :4], each[:, 4:]) for each in table]
    private = {"epsilon": 8, "delta": 1e-5, "ledger": tmp_path / "{site}.json"}
    estimator, job = torch_estimator("private", modules), {"job": "j", "store": tmp_path / "store"}
    starts = []
    last = simulate(
        estimator, sites, rounds=2, worker_settings=private, after_round=starts.append, **job
    )
    assert len({module.head.weight.data_ptr() for module in modules}) == 1
    assert (last.weights[0] != starts[0].weights[0]).all()


@pytest.mark.parametrize("is_masked", [False, True])
def test_memory_follows_the_sample_and_not_the_workers(tmp_path, is_masked):
    class Large(Adder):
        """Keeps no weights of its own, so that only the simulation's copies are counted."""

        def get_weights(self):
            return [np.broadcast_to(np.float32(len(self.rounds_trained)), 500_000)]

        def set_weights(self, weights):
            pass

    def count_models(_):
        buffers = (each.data for each in gc.get_objects() if type(each) is Payload)
        held.append(len({each.ctypes.data for each in buffers if each.nbytes >= 2_000_000}))

    held, sites = [], [rows(20)] * 30
    gc.collect()
    count_models(None)
    gc.disable()  # A full collection would hide the workers' objects from gc.get_objects().
    try:
        settings = {"rounds": 8, "sample_size": 3, "secure_aggregation": is_masked}
        simulate(Large, sites, sites, job="j", store=tmp_path, after_round=count_models, **settings)
    finally:
        gc.enable()
    assert 0 < max(held) - held[0] <= 12


def test_a_worker_without_output_ends_without_a_warning(tmp_path, caplog):
    simulate(Adder, [rows(20)] * 2, job="j", store=tmp_path, rounds=1)
    assert "final model" not in caplog.text


def test_a_simulation_leaves_the_garbage_collector_as_it_was(tmp_path):
    frozen, callbacks = [], list(gc.callbacks)

    def collecting():
        gc.collect()
        frozen.append(gc.get_freeze_count())
        return Adder()

    simulate(collecting, [rows(20)], job="j", store=tmp_path, rounds=1)
    assert frozen[0] > 0
    assert (gc.get_freeze_count(), gc.callbacks) == (0, callbacks)
