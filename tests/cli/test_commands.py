import json
import pkgutil
import re
import statistics
import sys

import numpy as np
import pytest

from sedna_like.cli import commands
from sedna_like.cli.app import run
from sedna_like.cli.flags import parse_pairs
from tests.support.images import environment, listed_in
from tests.support.jobs import finish, rows
from tests.support.waiting import free_address

NUMPY_MODEL = """
import sys
import numpy as np

class Mean:
    weights = [np.zeros(1)]
    def get_weights(self): return self.weights
    def set_weights(self, weights): self.weights = weights
    def train(self, data, scale):
        self.weights = [data.x.mean(axis=0, dtype=float) * scale]
        return {"tensorflow": "tensorflow" in sys.modules}
"""
WORKER = ["worker", "--job", "job", "--train-data"]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(NUMPY_MODEL)
    (tmp_path / "broken.py").write_text("import not_installed")
    (tmp_path / "a.csv").write_text("value,y\n1,0\n")
    np.savez(tmp_path / "b.npz", x=np.full((3, 1), 5), y=np.zeros(3))


@pytest.mark.slow
def test_a_numpy_job_runs_from_flags_and_variables_without_tensorflow(files, command):
    address = free_address()
    shared = {"SEDNA_LIKE_AGGREGATOR": address, "SEDNA_LIKE_ESTIMATOR": "model.py:Mean"}
    processes = [
        command("aggregator", "--job", "job", "--listen", address, env={"SEDNA_LIKE_ROUNDS": "1"}),
        command(*WORKER, "a.csv", "--name", "a", "--label", "y", "--param", "scale=2", env=shared),
        command(
            *WORKER,
            "b.npz",
            "--name",
            "b",
            "--column-names",
            "value",
            env=shared | {"SEDNA_LIKE_PARAM": "scale=2"},
        ),
    ]
    for process in processes:
        assert "Traceback" not in process.wait()
    _, last = json.loads(command("history", "--job", "job", "--json").wait())
    assert (last["workers"], last["train_metrics"]) == ({"a": 1, "b": 3}, {"tensorflow": 0})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["aggregator", "--job", "job", "--runds", "3"], "--runds"),
        (["aggregator", "--job", "job", "--rounds", "many"], "--rounds"),
        (["aggregator"], "--job is required"),
        (["aggregator", "--jbo", "job"], "Unknown: --jbo"),
        (["aggregator", "--job", "job", "--classes"], "--classes"),
        (["aggregator", "--job", "job", "--strategy", "best"], "Choose from: fedavg"),
        (["aggregator", "--job", "job", "--strategy-param", "a=1"], "no parameter 'a'"),
        ([*WORKER, "c.npz", "--estimator", "model.py:Mean"], "There is no data file"),
        ([*WORKER, "b.npz", "--estimator", "modle.py:Mean"], "there is no file"),
        ([*WORKER, "b.npz", "--estimator", "model.py:Man"], "It defines: Mean"),
        ([*WORKER, "b.npz", "--estimator", "no.where:Mean"], "There is no module"),
        ([*WORKER, "b.npz", "--estimator", "model.py"], "Write file.py:Name"),
        ([*WORKER, "b.npz", "--estimator", "model.py:Mean", "--param", "a"], "KEY=VALUE"),
        (["history", "--job", "job"], "There are no rounds"),
    ],
)
def test_bad_input_exits_2_without_a_traceback(files, capsys, arguments, message):
    assert run(arguments) == 2
    error = capsys.readouterr().err
    assert message in error
    assert "Traceback" not in error


def test_a_traceback_is_shown_for_the_users_code_or_on_request(files, capsys):
    assert run([*WORKER, "b.npz", "--estimator", "broken.py:Mean"]) == 2
    assert 'broken.py", line 1' in capsys.readouterr().err
    assert run(["history", "--job", "job", "--debug"]) == 2
    assert "Traceback" in capsys.readouterr().err


def test_parameters_are_literals_or_text():
    pairs = ["a=2", "b=1e-3", "c=false", "d=adam", "e=[1, 2]", "f=x=y"]
    expected = {"a": 2, "b": 0.001, "c": False, "d": "adam", "e": [1, 2], "f": "x=y"}
    assert parse_pairs(pairs, "--param") == expected


def test_history_shows_who_contributed_what(job, capsys):
    finish(job.aggregator(), job.worker("a", valid=rows(1)), job.worker("b", data=rows(3), step=5))
    assert run(["history", "--job", "job", "--store", str(job.store)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[3].startswith("2 ")
    assert lines[3].endswith("step 4* level 8* a 1, b 3")
    sites = lines.index("Site in round 2 Training Evaluation")
    assert lines[sites + 1 : sites + 4] == ["a step 1 level 8", "b step 5", ""]


def test_the_aggregator_and_the_command_never_import_tensorflow(start):
    code = (
        "import sys, sedna_like.cli; assert 'numpy' not in sys.modules;"
        "from sedna_like import Aggregator, Checkpoints, EdgeWorker, Estimator;"
        "print({'tensorflow', 'keras', 'pandas'} & set(sys.modules))"
    )
    assert start(sys.executable, "-c", code).wait() == "set()\n"


@pytest.mark.slow
def test_the_demo_beats_training_alone_and_runs_twice(command):
    first = command("demo", "--json").wait(timeout=400)
    result = json.loads(first[first.index("{") :])
    assert "Round 10 of 10" in first
    assert result["federated"] >= 0.72
    assert result["federated"] >= statistics.mean(result["alone"].values()) + 0.05
    assert f"{result['federated']:.1%}" in command("demo").wait(timeout=400).split("Federated")[1]


def test_help_lists_every_command_once_under_whoever_runs_it(capsys):
    assert run(["--help"]) == 0
    panels = re.findall(r"─ For an? (\w+)(.*?)╰", capsys.readouterr().out, re.DOTALL)
    listed = {user: re.findall(r"^│ (\w+)", panel, re.MULTILINE) for user, panel in panels}
    assert "worker" in listed["site"] and "aggregator" in listed["coordinator"]
    modules = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    assert sorted(name for names in listed.values() for name in names) == sorted(modules)


@pytest.mark.slow
def test_a_slim_install_simulates_and_names_a_library_that_it_lacks(files, start, tmp_path):
    python = environment(tmp_path / "slim", listed_in("requirements-slim.txt"))
    slim = [python, "-m", "sedna_like"]
    job = ["--job=job", "--estimator=model.py:Mean", "--param=scale=2", "--rounds=1"]
    start(*slim, "simulate", *job, "--train-data=b.npz", "--workers=2").wait()
    refusal = start(*slim, "report", "--job=job").wait(2)
    assert "This command needs that library" in refusal and "Traceback" not in refusal
