"""The task that every system is given: workers add 1 to the weights, and the server averages."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Workload:
    megabytes: float
    workers: int
    rounds: int
    tensors: int = 50
    workers_per_process: int = 1
    store: str = ""
    certificates: str = ""
    has_state_dir: bool = False
    is_masked: bool = False
    flags: tuple[str, ...] = ()
    """Further flags for sedna_like's aggregator. With any, the result is only roughly checked."""
    noise: float = 0.0
    """The standard deviation of what a worker adds. Equal changes would compress too well."""

    def weights(self) -> list[np.ndarray]:
        count = int(self.megabytes * 1e6 / 4 / self.tensors)
        return [np.full(count, index, np.float32) for index in range(self.tensors)]

    def report(
        self, round_ends: list[float], weights: list[np.ndarray], peak: int, upload: int = 0
    ) -> None:
        """Check the result, and print the server's figures for run.py."""
        assert len(round_ends) == self.rounds and len(weights) == self.tensors
        for index, tensor in enumerate(weights):
            extremes = [tensor.min(), tensor.max()]
            if self.flags or self.noise:
                assert 0 < tensor.mean() - index < 1.1 * self.rounds, (index, extremes)
            else:
                assert np.allclose(extremes, index + self.rounds, atol=0.01), (index, extremes)
        figures = {"peak_bytes": peak, "server_cpu": time.process_time(), "upload_bytes": upload}
        print(json.dumps({"seconds": np.diff(round_ends).tolist(), **figures}))


def peak_bytes() -> int:
    """Return this process's own peak. ru_maxrss would start at that of its parent."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def main(
    serve: Callable[[str, Workload], None], work: Callable[[str, Workload, int], None]
) -> None:
    address, described, role = sys.argv[1:]
    workload = Workload(**json.loads(described))
    if role == "server":
        serve(address, workload)
    else:
        work(address, workload, int(role))
