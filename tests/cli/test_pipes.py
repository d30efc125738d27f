"""A command whose output nobody reads any more."""

import os
import subprocess

import pytest

from tests.support.processes import COMMAND


@pytest.mark.slow
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_closed_pipe_ends_a_command_without_a_traceback(tmp_path, unbuffered):
    (tmp_path / "rows.csv").write_text("x,y\n0.5,0\n1.5,1\n")
    (tmp_path / "model.py").write_text("class Model: ...")
    flags = "--job job --estimator model.py:Model --train-data rows.csv --label y --dry-run"
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as closed:
        ended = subprocess.run(
            [*COMMAND, "worker", *flags.split()],
            cwd=tmp_path,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            stdout=closed,
            stderr=subprocess.PIPE,
            check=False,
        )
    assert (ended.returncode, ended.stderr) == (1, b"")
