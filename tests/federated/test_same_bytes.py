"""What a restart finds cached or stored counts only if it came from the same inputs."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

from sedna_like.errors import InputError
from sedna_like.strategies import Clipped, FedAvg, FedAvgM, Median, Strategy
from sedna_like.strategies.registry import setting_digests
from tests.federated.test_bad_workers import Counting
from tests.support.jobs import finish, rows


class Personal(Counting):
    def train(self, data, step=1):
        self.count += step
        self.weights[0] += self.count

    def evaluate(self, data):
        return {"count": self.count}


@pytest.fixture
def run(job, tmp_path):
    def run(rounds, own=None, **settings):
        remembering = {"state_dir": tmp_path / "state"}
        worker = job.worker("a", Personal, valid=rows(1), settings=remembering, **own or {})
        last = finish(job.aggregator(workers=1, rounds=rounds, lost_after=1, **settings), worker)
        return last.weights[0][0], last.eval_metrics["count"], worker.result().count

    return run


def forget(job, round, folder="*"):
    for record in job.store.glob(f"job/{folder}/{round:08d}-*.json"):
        record.unlink()


@pytest.mark.parametrize("change", [{"hyperparameters": {"step": 10}}, {"own": {"step": 10}}])
def test_a_round_with_other_hyperparameters_is_redone_from_the_state_before_it(job, run, change):
    assert run(3) == (1 + 2 + 3, 3, 3)
    forget(job, 3)
    assert run(3, **change) == (1 + 2 + 12, 12, 12)


def test_evaluate_and_the_returned_estimator_get_the_state_of_their_model(job, run):
    run(3)
    forget(job, 3, "evaluations")
    assert run(3) == (1 + 2 + 3, 3, 3)
    forget(job, 3)
    forget(job, 2, "evaluations")
    assert run(2) == (1 + 2, 2, 2)


@dataclass(frozen=True)
class Wrap(Strategy):
    inner: object

    def combine(self, block):
        return block.mean()


class Plain(FedAvg):
    def __init__(self, inner):
        vars(self)["kept"] = inner


@pytest.mark.parametrize("holder", [Wrap, Plain, lambda inner: Clipped(Wrap(inner), 1)])
def test_every_setting_of_a_strategy_is_part_of_its_identity(holder):
    def settings():
        yield from (None, "None", "a", "b", 0.1, 0.1 + 1e-12, 2**60, 2**60 + 1, [1, 2], [2, 1])
        yield from ({"a": 1}, {"a": 2}, {"a", "b"}, np.arange(2000), np.arange(1, 2001))
        yield from (FedAvg(), Median(), FedAvgM(), FedAvgM(momentum=0.5), np.mean, np.median)
        yield from (partial(np.mean, axis=0), partial(np.mean, axis=1), object())

    first, again = ([str(setting_digests(holder(each))) for each in settings()] for _ in range(2))
    assert first == again
    assert len(set(first)) == len(first)


def test_a_job_resumes_only_with_the_same_settings(job):
    finish(job.aggregator(workers=1, strategy=Wrap("a")), job.worker("a"))
    with pytest.raises(InputError, match=r"with Wrap\(\), but with another inner"):
        job.aggregator(workers=1, rounds=3, strategy=Wrap("b")).result()
    assert (
        finish(job.aggregator(workers=1, rounds=3, strategy=Wrap("a")), job.worker("a")).round == 3
    )
