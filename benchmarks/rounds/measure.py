"""Run one workload on one system, as real processes."""

import json
import re
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from workload import Workload

from tests.support.processes import ROOT, Process
from tests.support.waiting import free_address, is_listening, wait_until

SCRIPTS = {
    "sedna_like": (sys.executable, "with_sedna_like.py"),
    "Flower": (ROOT / ".tools/flower/bin/python", "with_flower.py"),
    "Flower, SecAgg+": (ROOT / ".tools/flower/bin/python", "with_flower_secagg.py"),
    "raw TCP": (sys.executable, "with_raw_tcp.py"),
}
_QUIET = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}


@dataclass(frozen=True)
class Measurement:
    seconds: list[float]
    """Of each round but the first."""
    peak_bytes: int
    """The server's resident memory."""
    server_cpu: float
    upload_bytes: int
    worker_bytes: int = 0
    """The most by which a sedna_like worker's memory has grown since before it built its model."""


def measure(system: str, load: Workload, environment: Mapping[str, str] = {}) -> Measurement:
    python, script = SCRIPTS[system]
    address = free_address()
    # In the checkout, because /tmp is often memory, where a checkpoint would cost nothing.
    with tempfile.TemporaryDirectory(dir=ROOT / ".tools") as folder, ExitStack() as stack:
        described = json.dumps(asdict(replace(load, store=load.store or folder)))

        def start(role: object) -> Process:
            command = [python, Path(__file__).with_name(script), address, described, role]
            process = Process(command, env=_QUIET | dict(environment))
            stack.callback(process.kill)
            return process

        server = start("server")
        wait_until(lambda: is_listening(address) or server.popen.poll() is not None)
        workers = [start(first) for first in range(0, load.workers, load.workers_per_process)]
        deadline = time.monotonic() + 900
        while server.popen.poll() is None and time.monotonic() < deadline:
            time.sleep(0.2)
            for worker in workers if system == "sedna_like" else ():
                assert not worker.popen.poll(), worker.output  # The server would wait for it.
        (line,) = (text for text in server.wait().splitlines() if text.startswith("{"))
        outputs = "".join(worker.wait() for worker in workers if system == "sedna_like")
        grown = max(map(int, re.findall(r"Grew by (\d+) bytes", outputs)), default=0)
        return Measurement(**json.loads(line), worker_bytes=grown)
