"""Boosted trees on links of 10 Mbit/s and 100 ms, beside XGBoost's own federated mode.

    make .tools/xgboost/installed
    PYTHONPATH=. python benchmarks/analyses/trees_links.py [TREES]

Each keeps its defaults, but for the number of trees. The time runs from when the last site has
dialled until all have ended, and so includes finding the bins. XGBoost's server listens on every
interface, so everything runs in a network namespace that has only loopback.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from workload import COLUMNS, SITES, table

from sedna_like.cli.output import print_table
from tests.support.processes import COMMAND, ROOT, Process
from tests.support.relay import Relay
from tests.support.waiting import free_address, is_listening, wait_until

ROWS, TREES = 100_000, 15
LINK = {"bytes_per_second": 1.25e6, "delay": 0.05}
Command = list[object]


def measure(
    server: Callable[[str], Command], site: Callable[[str, int], Command], **environment: str
) -> tuple[float, float]:
    """Run a job with each site behind a link of its own. Return its seconds, and a link's MB."""
    address = free_address()
    with ExitStack() as stack:

        def start(command: Command) -> Process:
            process = Process(command, env={"OPENBLAS_NUM_THREADS": "1"} | environment)
            stack.callback(process.kill)
            return process

        serving = start(server(address))
        wait_until(lambda: is_listening(address) or serving.popen.poll() is not None)
        links = [stack.enter_context(Relay(address, **LINK)) for _ in range(SITES)]
        sites = [start(site(link.address, index)) for index, link in enumerate(links)]
        wait_until(lambda: all(link.connections for link in links))
        began = time.monotonic()
        for each in sites:
            each.wait(timeout=3600)
        carried = np.mean([sum(link.carried.values()) for link in links])
        return time.monotonic() - began, carried / 1e6


def compare(folder: Path, trees: int) -> None:
    x, y = table(ROWS)
    for index in range(SITES):
        np.savez(folder / f"{index}.npz", x=x[index::SITES], y=y[index::SITES])
    job = "--job=bench", "--analysis=trees", f"--param=trees={trees}"
    names = ",".join(f"x{index}" for index in range(COLUMNS))

    def aggregator(address: str) -> Command:
        given = f"--listen={address}", f"--store={folder}", f"--workers={SITES}"
        return [*COMMAND, "aggregator", *job, *given]

    def worker(address: str, index: int) -> Command:
        given = f"--aggregator={address}", f"--name=site-{index}", f"--state-dir={folder}/{index}"
        data = f"--train-data={folder}/{index}.npz", f"--column-names={names}"
        return [*COMMAND, "worker", *job, *given, *data]

    ours = measure(aggregator, worker)
    script = [sys.executable, Path(__file__).with_name("with_xgboost.py")]
    theirs = measure(
        lambda address: [*script, "server", address, SITES],
        lambda address, i: [*script, "site", address, SITES, i, folder / f"{i}.npz", trees],
        PYTHONPATH=str(ROOT / ".tools/xgboost"),
    )
    print_table(
        (f"{trees} trees", "Seconds", "MB on a link", "Seconds a tree", "MB a tree"),
        [
            (name, *(f"{number:.2f}" for number in (*both, *np.divide(both, trees))))
            for name, both in (("sedna_like", ours), ("XGBoost", theirs))
        ],
    )
    print(f"{theirs[0] / ours[0]:.1f}x sooner, in {ours[1] / theirs[1]:.0%} of the bytes.")


if __name__ == "__main__":
    if not os.environ.get("IN_NAMESPACE"):
        inside = ["sh", "-c", 'ip link set lo up && IN_NAMESPACE=1 exec "$@"', "sh", sys.executable]
        sys.exit(subprocess.call(["unshare", "--map-root-user", "--net", *inside, *sys.argv]))
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("XGBoost's server would listen on a real network. Unset IN_NAMESPACE.")
    with tempfile.TemporaryDirectory() as name:
        compare(Path(name), int(sys.argv[1]) if sys.argv[1:] else TREES)
