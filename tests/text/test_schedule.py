"""The mean of the sites' products BA is the product of the factors that the job stores."""

from collections import defaultdict

import numpy as np
import pytest

from sedna_like import Checkpoints, SednaLikeError, simulate
from sedna_like.backend.torch.text import TextEstimator
from sedna_like.federated.edge.trainer import LocalTrainer
from tests.support.jobs import finish
from tests.support.text_models import MOODS, reviews

pytestmark = pytest.mark.slow

SITES = {
    "north": reviews(40, 0, (8, 1, 1)),
    "south": reviews(24, 1, (1, 8, 1)),
    "west": reviews(56, 2, (1, 1, 8)),
}


def run(estimator, store, worker_settings=None, **settings):
    defaults = {"rounds": 4, "classes": tuple(MOODS)}
    defaults["hyperparameters"] = lambda _: {"learning_rate": 0.02, "batch_size": 8}
    return simulate(
        estimator,
        SITES,
        job="job",
        store=store,
        worker_settings=worker_settings,
        **defaults | settings,
    )


def products(tensors):
    return {
        name: tensors[name.replace("lora_A", "lora_B")].astype(float) @ factor.astype(float)
        for name, factor in tensors.items()
        if "lora_A" in name
    }


@pytest.fixture
def trained(monkeypatch):
    """By round, each site's row count and its products BA after training."""
    rounds, train = defaultdict(list), LocalTrainer._train

    def recording(self, key, request):
        done = train(self, key, request)
        parameters = self.backend.estimator.model.named_parameters()
        own = products({name: each.detach().numpy() for name, each in parameters})
        rounds[key.round].append((done.result.samples, own))
        return done

    monkeypatch.setattr(LocalTrainer, "_train", recording)
    return rounds


def worst_error(trained, store):
    """Return the largest relative error of any layer's stored product, in any round."""
    errors, checkpoints = [], Checkpoints(store, "job")
    for round, sites in trained.items():
        checkpoint = checkpoints.load(round)
        for name, stored in products(
            dict(zip(checkpoint.names, checkpoint.weights, strict=True))
        ).items():
            rows, own = zip(*((count, each[name]) for count, each in sites), strict=True)
            mean = np.average(own, axis=0, weights=rows)
            errors.append(np.linalg.norm(stored - mean) / np.linalg.norm(mean))
    return max(errors)


def changed_in(round, store):
    before, after = (Checkpoints(store, "job").load(each) for each in (round - 1, round))
    parts = ("lora_A", "lora_B", "classifier")
    tensors = zip(after.names, before.weights, after.weights, strict=True)
    return {p for name, old, new in tensors for p in parts if p in name and (old != new).any()}


def assert_alternates(store):
    for round, factor in enumerate(["lora_B", "lora_A"] * 2, 1):
        assert changed_in(round, store) == {factor, "classifier"}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"sample_size": 2},
        {"secure_aggregation": True, "secure_range": 1},
        {"strategy": "fedprox"},
    ],
    ids=["plain", "sampled", "masked", "fedprox"],
)
def test_the_mean_is_exact(mood, trained, tmp_path, settings):
    run(mood, tmp_path, **settings)
    assert worst_error(trained, tmp_path) < 1e-5
    assert_alternates(tmp_path)


def test_averaging_both_factors_at_once_is_not(mood, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(TextEstimator, "_resting", lambda *_: [])
    run(mood, tmp_path)
    assert worst_error(trained, tmp_path) > 0.05


def test_a_language_model_is_exact_too(writer, trained, tmp_path):
    run(writer, tmp_path)
    assert worst_error(trained, tmp_path) < 1e-5


def test_weight_decay_carried_moments_and_a_restart_change_nothing(mood, trained, tmp_path):
    class Decaying(mood):
        keep_optimizer = True

        def build_optimizer(self, parameters):
            import torch

            return torch.optim.AdamW(parameters, weight_decay=0.5)

    run(Decaying, tmp_path / "resumed", rounds=1)
    resumed = run(Decaying, tmp_path / "resumed")
    assert worst_error(trained, tmp_path / "resumed") < 1e-5
    assert_alternates(tmp_path / "resumed")
    assert all(map(np.array_equal, resumed.weights, run(Decaying, tmp_path / "calm").weights))


@pytest.mark.parametrize("compression", ["float16", "int8", "strong"])
def test_compression_leaves_the_resting_factor_alone(mood, tmp_path, compression):
    run(mood, tmp_path, compression=compression)
    assert_alternates(tmp_path)


@pytest.mark.parametrize("kind", ["mood", "writer"])
def test_with_epsilon_the_resting_factor_gets_no_noise(kind, request, trained, tmp_path):
    private = {"epsilon": 8, "delta": 1e-4, "ledger": str(tmp_path / "{site}.ledger")}
    run(request.getfixturevalue(kind), tmp_path, private, rounds=2)
    assert worst_error(trained, tmp_path) < 1e-5
    assert [changed_in(n, tmp_path) - {"classifier"} for n in (1, 2)] == [{"lora_B"}, {"lora_A"}]


def test_the_mean_is_exact_over_sockets_and_through_a_relay(any_job, mood, trained):
    aggregator = any_job.aggregator(workers=3, rounds=2)
    workers = [any_job.worker(name, mood, data, learning_rate=0.02) for name, data in SITES.items()]
    finish(aggregator, *workers)
    assert worst_error(trained, any_job.store) < 1e-5


def test_a_trainer_of_the_users_own_follows_the_schedule(mood, trained, tmp_path):
    class OwnLoop(mood):
        def train(self, data, learning_rate, batch_size):
            for each in self.model.parameters():
                if each.requires_grad:
                    each.detach().add_(learning_rate * len(data))

    run(OwnLoop, tmp_path)
    assert worst_error(trained, tmp_path) < 1e-5
    assert_alternates(tmp_path)


def test_a_loop_that_changes_the_resting_factor_is_refused(mood, tmp_path):
    class Careless(mood):
        def train(self, data, learning_rate, batch_size):
            for name, each in self.model.named_parameters():
                each.detach().add_(float("lora_" in name))

    with pytest.raises(SednaLikeError, match="factor that rests"):
        run(Careless, tmp_path)


@pytest.mark.parametrize("settings", [{"strategy": "fedadam"}, {"buffer_size": 2}])
def test_a_job_that_would_move_the_resting_factor_is_refused(mood, tmp_path, settings):
    with pytest.raises(SednaLikeError, match="Leave out buffer_size"):
        run(mood, tmp_path, **settings)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_the_refusal_passes_through_a_relay(any_job, mood):
    aggregator = any_job.aggregator(workers=1, strategy="fedavgm", give_up_after=3)
    with pytest.raises(SednaLikeError, match="Leave out buffer_size"):
        any_job.worker("north", mood, SITES["north"]).result()
    with pytest.raises(SednaLikeError):
        aggregator.result()
