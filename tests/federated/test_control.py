"""Strategies, sampling, schedules, early stopping and compression in whole jobs."""

import threading
from copy import deepcopy

import numpy as np
import pytest

from sedna_like import DataSource
from sedna_like.catalog.references import open_model
from sedna_like.cli.commands.history import history
from sedna_like.errors import EstimatorError, InputError
from sedna_like.storage.checkpoints import read_history
from sedna_like.strategies import Clipped, FedAdam, FedProx
from sedna_like.strategies.registry import create_strategy
from tests.support.jobs import Adder, Job, finish, rows
from tests.support.processes import ROOT
from tests.support.waiting import wait_until


class Scored(Adder):
    """Its loss is least after round 3."""

    def evaluate(self, data):
        return {"loss": abs(self.weights[0][0] - 3)}


def test_statistics_are_averaged_and_never_stepped(job, caplog):
    class WithVariance(Adder):
        def __init__(self):
            super().__init__([np.zeros(1), np.ones(1)])

        def weight_roles(self):
            return ["trainable", "statistic"]

    aggregator = job.aggregator(rounds=1, strategy=FedAdam(learning_rate=0.1))
    workers = job.worker("a", WithVariance, step=0.5), job.worker("b", WithVariance, step=1.5)
    weight, variance = finish(aggregator, *workers).weights
    assert (weight[0], variance[0]) == (pytest.approx(0.0990099), 2)
    assert "weight_roles" not in caplog.text


class WithoutRoles(Adder):
    weight_roles = None


@pytest.mark.parametrize("strategy", ["fedyogi", Clipped(FedAdam(), 1)])
def test_a_server_optimiser_refuses_a_worker_whose_roles_are_unknown(job, strategy):
    aggregator = job.aggregator(workers=1, strategy=strategy)
    with pytest.raises(InputError, match=r"'a' cannot join.*has no weight_roles\(\)"):
        job.worker("a", WithoutRoles).result()
    assert job.checkpoints.rounds() == []
    finish(aggregator, job.worker("a"))


def test_a_stored_job_resumes_with_the_roles_that_it_recorded(job):
    finish(job.aggregator(workers=1, rounds=1, strategy="fedyogi"), job.worker("a"))
    resumed = job.aggregator(workers=1, rounds=2, strategy="fedyogi")
    assert finish(resumed, job.worker("a", WithoutRoles)).round == 2


def test_a_users_strategy_resumes_with_its_state_and_no_other_may(job):
    def run(rounds, **parameters):
        name = f"{ROOT}/examples/strategy/lookahead.py:Lookahead"
        return job.aggregator(workers=1, rounds=rounds, strategy=create_strategy(name, parameters))

    assert finish(run(1), job.worker("a")).weights[0][0] == 1
    with pytest.raises(
        InputError, match=r"with Lookahead\(fraction=0.5, slots=1\), not .*--initial-model"
    ):
        run(3, fraction=0.1).result()
    assert finish(run(3), job.worker("a")).weights[0][0] == 4


def test_fedprox_refuses_an_estimator_that_cannot_honour_it(any_job):
    class Swallows(Adder):
        def train(self, data, **anything):
            raise AssertionError

    class Honours(Adder):
        def train(self, data, proximal_mu):
            return {"mu": proximal_mu}

    aggregator = any_job.aggregator(workers=1, strategy=FedProx(mu=0.25))
    with pytest.raises(InputError, match=r"proximal_mu, which Swallows\.train\(\) does not name"):
        any_job.worker("a", Swallows).result()
    assert finish(aggregator, any_job.worker("a", Honours)).train_metrics == {"mu": 0.25}


@pytest.mark.slow
def test_fedprox_with_mu_0_is_fedavg(tmp_path):
    from sedna_like.demo.model import Exercise
    from sedna_like.demo.smartwatch import windows

    def final(name, strategy):
        job = Job(tmp_path, name)
        running = (
            job.aggregator(workers=1, strategy=strategy),
            job.worker("a", Exercise, windows([1])),
        )
        return b"".join(tensor.tobytes() for tensor in finish(*running).weights)

    assert final("a", "fedavg") == final("b", FedProx(mu=0)) != final("c", FedProx(mu=1))


def test_a_sample_of_the_workers_trains_and_all_get_the_model(job):
    workers = [job.worker(name) for name in "abcde"]
    finish(job.aggregator(workers=5, rounds=6, sample_size=2), *workers)
    chosen = [tuple(entry.workers) for entry in read_history(job.store, "job")[1:]]
    assert {len(names) for names in chosen} == {2}
    assert len(set(chosen)) > 1
    assert {worker.result().weights[0][0] for worker in workers} == {6}


def test_the_aggregators_schedule_goes_before_a_workers_own_value(any_job):
    aggregator = any_job.aggregator(
        workers=1, hyperparameters=lambda round: {"step": np.int64(10) ** round}
    )
    assert finish(aggregator, any_job.worker("a", step=1)).weights[0][0] == 110
    assert read_history(any_job.store, "job")[2].hyperparameters == {"step": 100}


def test_a_fault_in_the_users_functions_is_theirs_and_loses_nothing(any_job):
    with pytest.raises(InputError, match="cannot be sent"):
        any_job.aggregator(workers=1, hyperparameters={"loss": print}).result()
    worker = any_job.worker("a")
    with pytest.raises(EstimatorError, match="after_round raised ZeroDivisionError"):
        any_job.aggregator(
            workers=1, after_round=lambda checkpoint: 1 / (checkpoint.round - 1)
        ).result()
    assert finish(any_job.aggregator(workers=1), worker).weights[0][0] == 2


def test_early_stopping_keeps_the_best_round_and_holds_after_a_restart(any_job):
    settings = {"workers": 1, "rounds": 50, "best_metric": "min:loss", "keep_last": 1}
    worker = any_job.worker("a", Scored, valid=rows(1))
    assert finish(any_job.aggregator(patience=2, **settings), worker).round == 5
    assert worker.result().rounds_trained == [1, 2, 3, 4, 5]
    assert any_job.checkpoints.rounds() == [3, 5]
    assert (
        any_job.checkpoints.load("best").round
        == open_model(f"{any_job.store}/job@best").weights().arrays[0][0]
        == 3
    )
    assert any_job.aggregator(patience=2, lost_after=0.1, **settings).result().round == 5
    extended = (
        any_job.aggregator(patience=4, **settings),
        any_job.worker("a", Scored, valid=rows(1)),
    )
    assert finish(*extended).round == 7
    assert any_job.checkpoints.rounds() == [3, 7]


def test_without_a_best_metric_there_is_no_best_round(job):
    finish(job.aggregator(workers=1), job.worker("a", valid=rows(1)))
    with pytest.raises(InputError, match="has no best round"):
        job.checkpoints.load("best")


@pytest.mark.parametrize(("compression", "shrinks_by"), [("int8", 3.9), ("float16", 1.95)])
def test_compressed_uploads_are_smaller_and_still_checked(job, compression, shrinks_by):
    start, step = np.zeros(2_000_000, np.float32), np.linspace(-1, 1, 2_000_000, dtype=np.float32)

    class Large(Adder):
        def train(self, data, scale):
            self.weights[0] += scale * step

    workers = [
        job.worker(n, Large([start.copy()]), scale=s)
        for n, s in zip("abc", (1, 3, np.nan), strict=True)
    ]
    last = finish(job.aggregator(workers=3, compression=compression), *workers)
    np.testing.assert_allclose(last.weights[0], 4 * step, atol=4 / 127)
    assert last.rejected == {"c": "it holds NaN or infinity"}
    uploaded = read_history(job.store, "job")[-1].updates["a"].uploaded_bytes
    assert start.nbytes / uploaded > shrinks_by


def test_statistics_leave_a_site_only_for_standardize_and_classes_give_the_numbering(
    tmp_path, caplog
):
    class Spy(Adder):
        def train(self, data):
            self.seen = data.x.ravel().tolist(), data.y.tolist()

    def seen(name, **settings):
        job = Job(tmp_path, name)
        sites = {"a": (1.0, "cat"), "b": (5.0, "dog")}
        workers = [
            job.worker(site, Spy, DataSource(np.array([[x]]), np.array([y]), columns=("p",)))
            for site, (x, y) in sites.items()
        ]
        finish(job.aggregator(**settings), *workers)
        return [worker.result().seen for worker in workers]

    assert seen("plain") == [([1], [0]), ([5], [1])]
    assert "mean and variance" not in caplog.text
    assert seen("scaled", standardize=True, classes=["dog", "cat"]) == [([-1], [1]), ([1], [0])]
    with pytest.raises(InputError, match="started with other classes"):
        Job(tmp_path, "scaled").aggregator(classes=["cat", "dog"]).result()


def test_a_sample_without_samples_is_widened(job):
    workers = job.worker("a", data=rows(0)), job.worker("b")
    assert finish(job.aggregator(rounds=8, sample_size=1), *workers).weights[0][0] == 8
    assert {"a": 0, "b": 1} in [entry.workers for entry in read_history(job.store, "job")]


def test_hyperparameters_arrive_as_they_were_given(any_job):
    class Spy(Adder):
        def train(self, data, class_weight, limit):
            self.seen = class_weight, limit

    given, worker = {"class_weight": {0: 1.0, 1: 5.0}, "limit": np.inf}, any_job.worker("a", Spy)
    finish(any_job.aggregator(workers=1, hyperparameters=given), worker)
    assert worker.result().seen == tuple(given.values())


def test_without_evaluators_the_hook_does_not_wait_for_the_next_round(job):
    hooked = [threading.Event() for _ in range(3)]

    class Waiting(Adder):
        def train(self, data, round_number):
            return {"hooked": hooked[round_number - 1].wait(10)}

    aggregator = job.aggregator(workers=1, after_round=lambda last: hooked[last.round].set())
    assert finish(aggregator, job.worker("a", Waiting)).train_metrics == {"hooked": 1}


@pytest.mark.parametrize("error", [SystemExit, StopIteration])
def test_no_exception_of_a_hook_hangs_the_job(job, error):
    def hook(checkpoint):
        raise error

    worker = job.worker("a")
    with pytest.raises(EstimatorError, match=error.__name__):
        job.aggregator(workers=1, after_round=hook).result()
    finish(job.aggregator(workers=1), worker)


def test_a_hook_cannot_change_the_model(job):
    def hook(checkpoint):
        checkpoint.weights[0][:] = 99

    last = finish(job.aggregator(workers=1, after_round=hook), job.worker("a"))
    assert last.weights[0].tolist() == [2, 2, 2]


def test_workers_without_samples_lower_the_default_quorum(any_job):
    empty = [any_job.worker(name, data=rows(0)) for name in "bc"]
    last = finish(any_job.aggregator(workers=3), any_job.worker("a"), *empty)
    assert (last.round, sum(last.workers.values()), last.absent) == (2, 1, {})


def test_a_round_in_which_no_site_changed_a_weight_says_so(any_job, caplog, capsys):
    start = [np.full(3, 0.1), np.full(2, 0.1, np.float32)]
    steps = {"hyperparameters": lambda round: {"step": int(round == 1)}, "initial_model": start}
    workers = [any_job.worker(n, Adder(deepcopy(start)), rows(c)) for n, c in (("a", 3), ("b", 7))]
    finish(any_job.aggregator(rounds=3, **steps), *workers)
    rounds = read_history(any_job.store, "job")
    assert [entry.is_unchanged for entry in rounds] == [False, False, True, True]
    assert caplog.text.count("no site changed any weight") == 2
    history(job="job", store=any_job.store)
    assert "No site changed any weight in these rounds: 2, 3." in capsys.readouterr().out


def test_a_site_that_misses_an_evaluation_does_not_decide_the_best_round(any_job):
    class Improving(Adder):
        def evaluate(self, data):
            round, is_hard = self.weights[0][0], data.x[0, 0] == 1
            if is_hard and round == 2:
                raise OSError("The share is away.")
            return {"loss": 9 * is_hard - round}

    aggregator = any_job.aggregator(rounds=7, best_metric="min:loss", patience=3)
    workers = [any_job.worker(n, Improving, valid=rows(1, v)) for n, v in (("a", 0), ("b", 1))]
    assert finish(aggregator, *workers).round == any_job.checkpoints.load("best").round == 7


def test_a_job_without_validation_data_stores_no_evaluation(any_job):
    finish(any_job.aggregator(workers=1), any_job.worker("a"))
    assert not list(any_job.store.glob("job/evaluations/*"))


def test_a_round_without_any_samples_waits_for_a_newcomer(any_job, caplog):
    running = any_job.aggregator(workers=1, rounds=1), any_job.worker("a", data=rows(0))
    wait_until(lambda: "has 0 updates and needs 1" in caplog.text)
    assert finish(*running, any_job.worker("b")).weights[0][0] == 1


def test_a_site_with_a_class_that_the_job_lacks_is_refused_alone(any_job):
    def labelled(label):
        return DataSource(np.zeros((2, 1)), np.array(["ok", label]), columns=("p",))

    aggregator = any_job.aggregator(classes=["ok", "scratch"])
    good = any_job.worker("a", data=labelled("scratch"))
    with pytest.raises(InputError, match="scrach"):
        any_job.worker("c", data=labelled("scrach")).result()
    last = finish(aggregator, good, any_job.worker("b", data=labelled("scratch")))
    assert sum(last.workers.values()) == 4
