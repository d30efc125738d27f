"""What a large roster costs an aggregator, with a sample of 100 and a tiny model.

    PYTHONPATH=. python benchmarks/many_workers.py [WORKERS...]

The aggregator is the real command. The workers are real sessions, each with its own connection,
and share one other process. After ten rounds the aggregator is killed, and all reconnect at once.
"""

import asyncio
import gc
import logging
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from sedna_like.cli.output import print_table
from sedna_like.settings.address import Address
from sedna_like.simulation.workers import WorkerGroup, workers_of
from sedna_like.storage.checkpoints import read_history
from sedna_like.transport.endpoints import allow_connections
from sedna_like.transport.loop import run_blocking
from tests.support.jobs import Adder, rows
from tests.support.processes import COMMAND, ROOT, Process
from tests.support.waiting import free_address, wait_until

SAMPLE, ROUNDS = 100, 10


def fleet(address: str, count: int) -> None:
    async def take_part(caller):
        sessions = await group.work(Address.parse(address), caller)
        print("Dialling.", flush=True)
        await asyncio.gather(*sessions)

    logging.disable(logging.WARNING)
    allow_connections(count)
    gc.disable()  # Real workers do not share a heap.
    group = WorkerGroup(
        "many", None, None, None, {}, workers_of(Adder, [rows(1)] * count, None, None)
    )
    run_blocking(take_part)


def peak_megabytes(process: Process) -> float:
    status = Path(f"/proc/{process.popen.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def measure(count: int, store: Path) -> list[float]:
    def aggregator() -> Process:
        flags = f"--workers={count}", f"--sample-size={SAMPLE}", "--rounds=1000000"
        places = f"--listen={address}", f"--store={store}"
        started.append(Process([*COMMAND, "aggregator", "--job=many", *flags, *places], ROOT))
        started[-1].wait_for_line("is listening")
        return started[-1]

    def seconds_until(condition) -> float:
        wait_until(condition)
        return time.monotonic() - began

    def has_stored(round: int) -> bool:
        return (store / f"many/rounds/{round:08d}-000.json").exists()

    address, started = free_address(), []
    try:
        first = aggregator()
        started.append(Process([sys.executable, __file__, "fleet", address, count], ROOT))
        wait_until(lambda: "Dialling" in started[1].output)
        began = time.monotonic()
        joined, done = (
            seconds_until(lambda: has_stored(0)),
            seconds_until(lambda: has_stored(ROUNDS)),
        )
        seconds_until(lambda: has_stored(3 * ROUNDS))
        memory = peak_megabytes(first)
        first.kill()
        last = read_history(store, "many")
        second, began = aggregator(), time.monotonic()
        seconds_until(lambda: time.sleep(0.1) or second.output.count("has connected") >= count)
        back = seconds_until(lambda: has_stored(len(last)))
    finally:
        for process in started:
            process.kill()
    round = statistics.median(np.diff([entry.closed_at.timestamp() for entry in last]))
    manifest = (store / f"many/rounds/{ROUNDS:08d}-000.json").stat().st_size
    return [count, joined, done, 1000 * round, manifest / 1000, back, memory]


def main(counts: list[int]) -> None:
    table = []
    for count in counts or (500, 5_000, 10_000):
        with tempfile.TemporaryDirectory() as store:
            table.append(
                [f"{value:,.1f}".removesuffix(".0") for value in measure(count, Path(store))]
            )
    header = "Workers", "Join, s", "And ten rounds, s", "A round, ms", "Manifest, kB"
    print_table((*header, "All back after a kill, s", "Aggregator, MB"), table)


if __name__ == "__main__":
    if sys.argv[1:2] == ["fleet"]:
        fleet(sys.argv[2], int(sys.argv[3]))
    else:
        main(list(map(int, sys.argv[1:])))
