"""An estimator may do what any script does, and that costs at most its own round."""

import asyncio
import json
import signal

import numpy as np
import pytest

from tests.support.jobs import Adder, finish, rows

SCRIPT = """
import multiprocessing, os, signal, sys, threading, time
import numpy as np
from sedna_like import interrupts
from sedna_like.federated.edge import tasks

interrupts.GRACE_SECONDS, tasks.SHORTEST_HANG_SECONDS = 0.5, 3
if os.path.isdir("elsewhere"):
    os.chdir("elsewhere")

def double(x):
    return 2 * x

class Estimator:
    def __init__(self): self.w = [np.zeros(1)]
    def get_weights(self): return self.w
    def set_weights(self, w): self.w = w
    def train(self, data, round_number):
        getattr(self, os.environ["HABIT"])(round_number)
        self.w[0] += 1

    def children(self, round):
        np.seterr(all="raise")
        for method in ["fork"] * 5 + ["spawn"] * (round == 1):
            with multiprocessing.get_context(method).Pool(2) as pool:
                assert pool.map(double, [1, 2]) == [2, 4]
        if (child := os.fork()) == 0:
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7

    def swallow(self, round):
        try:
            print("training", flush=True)
            time.sleep(3600)
        except KeyboardInterrupt:
            pass

    def own_handler(self, round):
        stopped = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stopped.set())
        print("training", flush=True)
        stopped.wait()

    def never_end(self, round):
        while True:
            self.swallow(round)

    def exit(self, round):
        threading.Thread(target=time.sleep, args=[3600]).start()
        sys.exit()
"""


@pytest.fixture
def worker(job, command, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "script.py").write_text(SCRIPT)
    np.savez(tmp_path / "data.npz", x=np.ones((1, 1)), y=np.ones(1))
    return lambda habit, *flags: command(
        *("worker", "--job", "job", "--name", "a", "--aggregator", job.address),
        *("--estimator", "script.py:Estimator", "--train-data", "data.npz", *flags),
        *("--state-dir", "state", "--output", "out.safetensors", "--outcome-file", "outcome"),
        env={"HABIT": habit},
    )


@pytest.mark.slow
def test_it_forks_spawns_and_changes_its_folder(job, worker, tmp_path):
    aggregator = job.aggregator(workers=1, rounds=4, compression="int8")
    assert "Traceback" not in worker("children").wait()
    assert aggregator.result().round == 4
    assert {"out.safetensors", "outcome", "state"} <= {path.name for path in tmp_path.iterdir()}
    assert list((tmp_path / "elsewhere").iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize("habit", ["swallow", "own_handler", "never_end"])
def test_an_interrupted_training_never_counts(job, worker, tmp_path, habit):
    aggregator, process = job.aggregator(workers=1, rounds=1), worker(habit)
    process.wait_for_line("training")
    process.popen.send_signal(signal.SIGTERM)
    assert "Stopped." in process.wait(expected=1)
    assert list((tmp_path / "state/job").iterdir()) == []
    assert finish(aggregator, job.worker("a", Adder([np.zeros(1)]), step=5)).weights[0] == 5


@pytest.mark.slow
def test_an_exit_is_a_failure_that_no_thread_outlives(job, worker, tmp_path):
    aggregator = job.aggregator(workers=1, rounds=1)
    assert "raised SystemExit in train" in worker("exit").wait(expected=1)
    assert "SystemExit" in json.loads((tmp_path / "outcome").read_text())["error"]
    finish(aggregator, job.worker("a", Adder([np.zeros(1)])))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("habit", "rounds", "seconds"), [("swallow", 1, 2), ("never_end", 1, 2), ("swallow", 9, 3)]
)
def test_a_hung_worker_gives_up_once_the_job_has_gone_on(
    job, worker, tmp_path, habit, rounds, seconds
):
    process = worker(habit, "--give-up-after", 2)
    process.wait_for_line("Waiting, and trying again")
    aggregator = job.aggregator(quorum=1, round_timeout=1, rounds=rounds)
    other = job.worker("b", Adder([np.zeros(1)]))
    assert f"has not returned {seconds} s after the job went on" in process.wait(expected=1)
    assert "has not returned" in (tmp_path / "outcome").read_text()
    finish(aggregator, other)


class Unspeakable(Exception):
    def __str__(self):
        raise RuntimeError


class Untouchable:
    def __getattr__(self, name):
        raise GeneratorExit


def raising(error):
    def misbehave():
        raise error

    return misbehave


@pytest.mark.parametrize(
    "misbehave",
    [
        *map(raising, [SystemExit, GeneratorExit, asyncio.CancelledError, BaseException]),
        *map(raising, [StopIteration, Unspeakable, ValueError("\ud800")]),
        Untouchable,
        lambda: "done",
        lambda: {"num_samples": 1e300},
    ],
)
def test_whatever_it_raises_or_returns_costs_only_that_round(job, misbehave, caplog):
    caplog.set_level("CRITICAL", "sedna_like")  # xdist cannot pass on a log with a lone surrogate

    class Odd(Adder):
        def train(self, data, round_number):
            return misbehave() if round_number == 1 else {"\ud800": 1}

        def evaluate(self, data):
            return misbehave()

    finish(job.aggregator(quorum=1), job.worker("a"), job.worker("b", Odd, valid=rows(1)))
    assert [list(job.checkpoints.load(round).rejected) for round in (1, 2)] == [["b"], []]
