"""A site with masks or epsilon does not give, as a job's start, weights that it has trained."""

from contextlib import suppress

import numpy as np
import pytest

from sedna_like.data import Schema
from sedna_like.errors import EstimatorError, SetupError
from sedna_like.federated.edge.trainer import LocalTrainer, TrainRequest
from sedna_like.settings.peers import WorkerSettings
from sedna_like.weights.packing import PackedModel
from tests.support.jobs import Adder, Job, finish, rows
from tests.support.private_models import BACKEND, Mean


class Failing(Adder):
    def train(self, data):
        super().train(data)
        raise RuntimeError("It fails after it has changed its weights.")


class Slotted:
    __slots__ = ("weights",)

    def __init__(self):
        self.weights = [np.zeros(3, np.float32)]

    get_weights, set_weights = Adder.get_weights, Adder.set_weights

    def train(self, data):
        self.weights[0] += 1


class Around:
    def __init__(self, model):
        self.model = model
        self.get_weights, self.set_weights = model.get_weights, model.set_weights

    def train(self, data):
        self.model.train(data)


def around_one_model():
    model = Adder()
    return lambda: Around(model)


def masked_trainer(estimator):
    """Return the trainer of one `run()` of a worker that has joined a masked job."""
    trainer = LocalTrainer(estimator, WorkerSettings(job="job", name="a"), rows(3), None, {})
    trainer.site_state.is_masked = True
    trainer.prepare(Schema(), 0, [])
    return trainer


@pytest.mark.parametrize("make", [Adder, Failing, Slotted, around_one_model])
def test_once_it_has_trained_no_run_gives_the_estimators_weights(make):
    first = masked_trainer(estimator := make())
    model = PackedModel.of(first.packings, [np.zeros(3, np.float32)])
    assert first.initial_weights().payload.digest == model.changing.digest
    first.enter("id", 0, 0)
    terms = {"job_id": "id", "round": 1, "seed": 0, "hyperparameters": {}, "compression": ""}
    with suppress(EstimatorError):
        first.train(TrainRequest(model=model, **terms))
    for trainer in (first, masked_trainer(estimator)):
        assert trainer.backend.get_weights()[0].tolist() == [1, 1, 1]
        with pytest.raises(SetupError, match="loaded or trained before the job"):
            trainer.initial_weights()


def test_in_a_second_run_with_epsilon_another_site_gives_the_start(job, tmp_path):
    budget = {"delta": 1e-5, "ledger": tmp_path / "ledger", "backend": BACKEND}
    own, second = Mean(), Job(tmp_path, "second")
    first = job.worker("a", own, rows(9), settings=budget | {"epsilon": 3})
    finish(job.aggregator(workers=1, rounds=1), first)
    again = second.worker("a", own, rows(9), settings=budget | {"epsilon": 6})
    finish(second.aggregator(rounds=1), again, second.worker("b", Mean))
    start = second.checkpoints.load(0)
    assert list(start.workers) == ["b"] and not start.weights[0].any()
