"""Real processes, with their output."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.waiting import PATIENCE_SECONDS, wait_until

ROOT = Path(__file__).resolve().parents[2]
COMMAND = [sys.executable, "-m", "sedna_like"]


class Process:
    def __init__(self, arguments, cwd=None, env=None):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.popen = subprocess.Popen(
            [str(argument) for argument in arguments],
            cwd=cwd,
            env=os.environ | {"PATH": path} | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def wait(self, expected=0, timeout=PATIENCE_SECONDS):
        """Wait for the end, check the exit status, and return the output."""
        try:
            status = self.popen.wait(timeout)
        except subprocess.TimeoutExpired:
            status = "none"
        assert status == expected, f"Exit status {status}, after this output:\n{self.output}"
        return self.output

    def wait_for_line(self, text):
        wait_until(lambda: text in self.output or self.popen.poll() is not None, repr(text))
        assert text in self.output, self.output

    def kill(self):
        if self.popen.poll() is None:
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()
