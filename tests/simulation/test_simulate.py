import asyncio
import logging
import os
import sys
import threading
import time

import numpy as np
import pytest
import safetensors.numpy

from sedna_like import Aggregator, Checkpoints, simulate
from sedna_like.errors import EstimatorError, InputError, JobError
from sedna_like.federated.logic.rounds import ClosedRound, TaskKind
from sedna_like.simulation.job import _check_no_site_failed
from tests.support.jobs import Adder, finish, rows
from tests.support.processes import ROOT


@pytest.fixture
def settings(tmp_path):
    return {"job": "simulated", "store": tmp_path / "store", "rounds": 2}


class Noisy(Adder):
    """Depends on all that a round gives it, and on its own past."""

    def train(self, data, seed):
        self.rounds_trained.append(seed)
        noise = np.random.default_rng(self.rounds_trained).normal(size=3)
        self.weights[0] += noise * data.x.mean()


class Raising(Adder):
    def train(self, data):
        raise ZeroDivisionError("no luck")


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("estimator", [Noisy, Noisy()], ids=["class", "instance"])
def test_a_simulated_job_has_the_bytes_of_a_deployed_one(job, settings, estimator, processes):
    parts = {"a": rows(1, 1.5), "b": rows(5, -2), "c": rows(2, 0.1)}
    workers = (job.worker(name, Noisy, part) for name, part in parts.items())
    deployed = finish(job.aggregator(workers=3, seed=7), *workers)
    simulated = simulate(estimator, parts, seed=7, processes=processes, **settings)
    assert simulated.weights[0].tobytes() == deployed.weights[0].tobytes()
    assert simulated.workers == {"a": 1, "b": 5, "c": 2}


def test_a_list_of_parts_gets_numbered_workers(settings):
    last = simulate(Adder, [rows(count) for count in range(1, 11)], **settings)
    assert last.workers == {f"worker-{count:02}": count for count in range(1, 11)}


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        (["St Mary's", 7], ["7", "St-Mary-s"]),
        (["a b", "a/b", "東京"], ["worker-1-a-b", "worker-2-a-b", "worker-3"]),
    ],
)
def test_any_keys_become_distinct_names(settings, keys, names):
    assert list(simulate(Adder, dict.fromkeys(keys, rows(1)), **settings).workers) == names


@pytest.mark.parametrize(
    ("valid_data", "level"),
    [(rows(1, 10), 12), ([rows(1, 10), rows(3, 2)], 6), ({"b": rows(1, 5)}, 7)],
)
def test_validation_data_is_one_set_or_parts(settings, valid_data, level):
    settings |= {"worker_settings": {"min_count": 1}}
    last = simulate(Adder, {"a": rows(1), "b": rows(1)}, valid_data, **settings)
    assert last.eval_metrics == {"level": level}


def test_a_job_is_extended_and_a_finished_one_returns_at_once(settings, tmp_path):
    simulate(Adder, [rows(1)] * 2, **settings)
    settings |= {"rounds": 3, "lost_after": 3600, "output": tmp_path / "final.safetensors"}
    for _ in range(2):
        assert simulate(Adder, [rows(1)] * 2, **settings).weights[0].tolist() == [3] * 3
        assert safetensors.numpy.load_file(settings["output"])["00000"].tolist() == [3] * 3
        settings["output"].unlink()


def test_it_runs_inside_an_event_loop_as_in_a_notebook(settings):
    async def cell():
        return simulate(Adder, [rows(1)], **settings)

    assert asyncio.run(cell()).round == 2


@pytest.mark.parametrize("failure", ["train", "evaluate", "diverge"])
def test_no_round_is_stored_without_a_site_that_failed(settings, monkeypatch, failure):
    class Unlucky(Adder):
        def train(self, data, round_number):
            if round_number == 2 and os.environ.get("FAILURE") == "train":
                raise MemoryError
            self.weights[0] += np.nan if os.environ.get("FAILURE") == "diverge" else 1

        def evaluate(self, data):
            return {"level": 1 / (os.environ.get("FAILURE") != "evaluate")}

    parts = {"a": rows(1), "b": rows(1), "unlucky": rows(9)}
    monkeypatch.setenv("FAILURE", failure)
    for _ in range(2):
        with pytest.raises(JobError, match=r"sites that failed.*unlucky"):
            simulate([Adder, Adder, Unlucky], parts, parts, **settings)
    monkeypatch.delenv("FAILURE")
    last = simulate([Adder, Adder, Unlucky], parts, parts, **settings)
    assert last.weights[0].tolist() == [2] * 3
    assert list(last.workers) == list(last.site_eval_metrics) == list(parts)


def test_a_site_that_misses_the_deadline_has_failed():
    closed = ClosedRound(TaskKind.TRAIN, 2, 0, {}, {}, {"slow": "it missed the deadline"})
    with pytest.raises(JobError, match=r"Round 2 would leave out sites that failed: slow"):
        _check_no_site_failed(Aggregator(job="job", workers=3), closed)
    _check_no_site_failed(Aggregator(job="job", workers=3, buffer_size=2), closed)


def test_with_a_quorum_a_job_outlives_a_failing_worker(settings):
    last = simulate([Adder, Adder, Raising], [rows(1)] * 3, quorum=2, **settings | {"rounds": 5})
    assert list(last.workers) == ["worker-1", "worker-2"]
    first = Checkpoints(settings["store"], settings["job"]).load(1)
    assert "no luck" in first.rejected["worker-3"]


def test_a_job_that_cannot_reach_its_quorum_ends_and_logs_one_traceback(settings, caplog):
    logger = logging.getLogger("sedna_like")
    logger.addHandler(caplog.handler)
    try:
        with pytest.raises(JobError, match="no luck"):
            simulate(Raising, [rows(1)] * 20, **settings)
    finally:
        logger.removeHandler(caplog.handler)
    assert len({id(record) for record in caplog.records if record.exc_info}) == 1


def test_a_warning_that_every_worker_has_is_logged_once(settings, tmp_path, caplog):
    class Carrying(Adder):
        def get_state(self):
            return {"momentum": np.ones(1)}

        def set_state(self, state):
            pass

    parts = [(np.zeros((6, 1)), ["cat", "Cat"] * 3)] * 3
    simulate(Carrying, parts, state_dir=tmp_path / "state", **settings)
    assert caplog.text.count("misspelt") == 1
    for file in settings["store"].rglob("0000000[12]-*.safetensors"):
        file.write_bytes(b"")
    simulate(Carrying, parts, state_dir=tmp_path / "state", **settings)
    assert caplog.text.count("Round 1 is redone") == 1


def test_a_diverged_job_ends(settings):
    class Diverging(Adder):
        def train(self, data):
            self.weights[0] += np.nan

    with pytest.raises(JobError, match=r"cannot go on.*rejected"):
        simulate(Diverging, [rows(1)] * 2, **settings)


def test_ctrl_c_stores_no_round_without_its_slower_workers(settings):
    class Interrupted(Adder):
        def train(self, data):
            if len(data) == 2:
                time.sleep(0.2)
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        simulate(Interrupted, [rows(1), rows(1), rows(1), rows(2)], **settings)
    assert Checkpoints(settings["store"], settings["job"]).rounds() == [0]


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_estimator_that_cannot_be_built_ends_the_job(settings, processes):
    with pytest.raises(EstimatorError, match="while it was built") as caught:
        simulate([Adder, lambda: 1 / 0], [rows(1)] * 2, processes=processes, **settings)
    assert "division by zero" in str(caught.value.__cause__)


def locked():
    estimator = Adder()
    estimator.lock = threading.Lock()
    return estimator


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train_data": rows(2)}, "partition_evenly"),
        ({"train_data": []}, "number of parts is 0"),
        ({"valid_data": [rows(1)]}, "a list of 1"),
        ({"estimator": {"nobody": Adder}}, "'nobody'"),
        ({"estimator": {"worker-1": Adder}}, "'worker-2' has no estimator"),
        ({"estimator": "missing.py:Model"}, "there is no file"),
        ({"estimator": locked()}, "Cannot copy the Adder"),
        ({"estimator": locked(), "processes": 2}, "Cannot send"),
        ({"estimator": [Adder, lambda: Adder([np.zeros(5)])]}, "cannot join"),
        ({"processes": 0}, "processes is 0"),
        ({"workers": 3}, "has 2 parts"),
        ({"epochs": 3}, "no setting 'epochs'"),
    ],
)
def test_bad_input_is_refused(settings, changes, message):
    arguments = {"estimator": Adder, "train_data": [rows(1)] * 2} | settings | changes
    with pytest.raises(InputError, match=message):
        simulate(**arguments)


@pytest.mark.slow
def test_more_workers_than_the_shell_allows_files(start):
    code = """
import resource
from sedna_like import simulate
from tests.support.jobs import Adder, rows
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 500))
print(len(simulate(Adder, [rows(1)] * 100, job="job", rounds=1, processes=2).workers), "trained")
print(len(simulate(Adder, [rows(1)] * 400, job="here", rounds=1).workers), "in one process")
simulate(Adder, [rows(1)] * 400, job="more", processes=2)
"""
    output = start(sys.executable, "-c", code, env={"PYTHONPATH": str(ROOT)}).wait(1)
    assert "100 trained" in output
    assert "400 in one process" in output
    assert "allows 300 workers, and these are 400" in output
