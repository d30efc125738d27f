import fcntl
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from sedna_like import Checkpoints, simulate
from sedna_like.errors import JobError
from tests.support.jobs import Adder, rows
from tests.support.processes import ROOT
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

# No `if __name__ == "__main__"`, and with -c there is no file to import, as in a notebook.
SCRIPT = """
import fcntl, os, threading
import numpy as np
from sedna_like import simulate

class Model:
    weights = [np.zeros(1)]
    def get_weights(self): return self.weights
    def set_weights(self, weights): self.weights = weights
    def train(self, data, round_number):
        print("a line from the estimator")
        if round_number == 2 and os.environ.get("HANG"):
            with open("held") as file:
                fcntl.flock(file, fcntl.LOCK_SH)
                print("hanging", os.getpid(), flush=True)
                threading.Event().wait()
        self.weights = [self.weights[0] + data.x.mean()]
        return {"pid": os.getpid()}

parts = [(np.full(1, value), None) for value in (1, 2, 3, 6)]
print("result", simulate(Model, parts, job="job", rounds=3, processes=2).weights[0])
"""


def is_unlocked(path):
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_script_leaves_no_process_behind_and_resumes(start, tmp_path, how):
    (tmp_path / "held").touch()
    stopped = start(sys.executable, "-c", SCRIPT, env={"HANG": "1"})
    wait_until(lambda: stopped.output.count("hanging") == 2, "both processes")
    stopped.popen.send_signal(how)
    stopped.wait(-how)
    wait_until(lambda: is_unlocked(tmp_path / "held"), "the processes to end")
    assert Checkpoints(tmp_path / "checkpoints", "job").rounds() == [0, 1]
    output = start(sys.executable, "-c", SCRIPT).wait()
    assert "result [9.]" in output
    assert output.count("a line from the estimator") == 8


def test_a_process_that_dies_ends_the_job(tmp_path):
    class Dying(Adder):
        def train(self, data):
            os._exit(9)

    with pytest.raises(JobError, match="'worker-2' ended with status 9"):
        simulate([Adder, Dying, Adder], [rows(1)] * 3, job="job", store=tmp_path, processes=3)
    assert Checkpoints(tmp_path, "job").rounds() == [0]


def test_a_terminal_shows_how_many_rounds_are_done(tmp_path):
    program = """
import sys
from sedna_like import simulate
from tests.support.jobs import Adder, rows
hold = lambda checkpoint: checkpoint.round == 1 and sys.stdin.read()
simulate(Adder, [rows(20)], job="j", store=sys.argv[1], rounds=4, after_round=hold)
"""
    screen, terminal = os.openpty()
    command, environment = [sys.executable, "-c", program, tmp_path], os.environ | {"TERM": "xterm"}
    streams = {"stdin": subprocess.PIPE, "stderr": terminal}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **streams) as process:
        os.close(terminal)
        shown = b""
        while not (b"Round 1 of 4 is done" in shown and b"25%" in shown):
            shown += os.read(screen, 4096)
        process.stdin.close()
        with suppress(OSError):  # Linux ends a terminal's output with an error.
            while os.read(screen, 4096):
                pass
    os.close(screen)
    assert process.returncode == 0
