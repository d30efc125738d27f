"""What a round costs beyond training. `make bench` runs every case; or name some as arguments."""

import logging
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from chart import draw
from measure import Measurement, measure
from workload import Workload

from sedna_like.cli.output import print_table
from sedna_like.transport.certificate_folder import CertificateFolder
from tests.support.jobs import Adder, Job, finish
from tests.support.minio_server import MinioServer
from tests.support.processes import COMMAND, ROOT, Process
from tests.support.relay import DOWN, UP, Relay
from tests.support.waiting import wait_until

REPEATS = 3
LARGE, SMALL = Workload(100, 4, rounds=5), Workload(1, 8, rounds=60)
# glibc never returns freed memory, so neither side pays for page faults twice.
TUNED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34), "MALLOC_ARENA_MAX": "1"}
OURS = "sedna_like"

Entrant = tuple[str, Workload, Mapping[str, str]]


def compare(
    title: str, entrants: Mapping[str, Entrant], repeats: int = REPEATS
) -> dict[str, float]:
    """Run the entrants in turn, print their figures beside the first's, and return the medians."""
    runs: dict[str, list[Measurement]] = {name: [] for name in entrants}
    for _ in range(repeats):
        for name, entrant in entrants.items():
            runs[name].append(measure(*entrant))
    medians, rows = {}, []
    for name, measured in runs.items():
        seconds = [each for run in measured for each in run.seconds]
        low, medians[name], high = np.percentile(seconds, [10, 50, 90])
        ratio = medians[name] / next(iter(medians.values()))
        peak = max(run.peak_bytes for run in measured) / 1e6
        rows.append(
            (name, f"{medians[name]:.3g}", f"{low:.3g}-{high:.3g}", f"{ratio:.2f}", f"{peak:.0f}")
        )
    print_table((title, "Median s", "10th-90th", "Ratio", "Peak MB"), rows)
    return medians


def beside_flower() -> None:
    systems = (OURS, "Flower", "raw TCP")
    cases = {
        "100 MB x 4": {system: (system, LARGE, {}) for system in systems},
        "100 MB x 4, allocator tuned": {system: (system, LARGE, TUNED) for system in systems},
        "1 MB x 8": {system: (system, SMALL, {}) for system in systems},
    }
    draw({title: compare(title, each) for title, each in cases.items()}, ROOT / "docs/rounds.png")


def tls_and_minio() -> None:
    with tempfile.TemporaryDirectory(dir=ROOT / ".tools") as folder:
        workers = [f"worker-{index}" for index in range(LARGE.workers)]
        CertificateFolder(f"{folder}/certs").add(
            job="bench", hosts=["127.0.0.1"], workers=workers, days=1
        )
        minio = MinioServer(f"{folder}/minio")
        try:
            load = replace(LARGE, rounds=8)
            entrants = {
                "plaintext, folder": (OURS, load, {}),
                "mutual TLS": (OURS, replace(load, certificates=f"{folder}/certs"), {}),
                "MinIO": (
                    OURS,
                    replace(load, store=f"s3://{minio.new_bucket()}"),
                    minio.environment,
                ),
            }
            compare("100 MB x 4", entrants, repeats=1)
        finally:
            minio.process.kill()


def many_workers() -> None:
    entrants = {f"x {count}": (OURS, Workload(20, count, rounds=6), {}) for count in (4, 40)}
    compare("20 MB", entrants, repeats=1)
    crowd = Workload(0.1, 1000, rounds=6, workers_per_process=1000)
    compare("100 KB", {"x 1,000": (OURS, crowd, {})}, repeats=1)


def huge_model() -> None:
    compare("2.5 GB in one tensor", {"x 2": (OURS, Workload(2500, 2, 2, tensors=1), {})}, repeats=1)


def long_job() -> None:
    rows = []
    for rounds in (100, 1000):
        with tempfile.TemporaryDirectory(dir=ROOT / ".tools") as store:
            run = measure(OURS, Workload(0.1, 2, rounds, store=store))
            flags = ["--job=bench", "--rounds=1", "--lost-after=0.001", "--listen=127.0.0.1:0"]
            restarts = []
            for _ in range(REPEATS):
                began = time.perf_counter()
                Process([*COMMAND, "aggregator", "--store", store, *flags]).wait()
                restarts.append(time.perf_counter() - began)
        figures = 1000 * statistics.median(run.seconds[-99:]), run.peak_bytes / 1e6, min(restarts)
        rows.append((str(rounds), *(f"{figure:.3g}" for figure in figures)))
    print_table(("Rounds of 100 KB x 2", "ms, last 99", "Peak MB", "Restart s"), rows)


def long_link() -> None:
    """Time one download and one upload of 100 MB, from their first megabyte to their last."""
    model = [np.zeros(25_000_000, np.float32)]
    with tempfile.TemporaryDirectory(dir=ROOT / ".tools") as store:
        job = Job(store)
        with Relay(job.address, delay=0.05) as relay:
            aggregator = job.aggregator(workers=1, rounds=1, initial_model=model)
            worker = job.worker("far", Adder(model), settings={"aggregator": relay.address})
            rows = []
            for direction in (DOWN, UP):
                times = []
                for mark in (1e6, 100e6):
                    wait_until(lambda: relay.carried[direction] >= mark)  # noqa: B023
                    times.append(time.perf_counter())
                rows.append((direction, f"{99 / (times[1] - times[0]):.0f}"))
            assert finish(aggregator, worker).weights[0].min() == 1
    print_table(("100 ms round trip", "MB/s"), rows)


def masks() -> None:
    """The cost of masking is the CPU time that it adds to a round, on each side."""

    def cpu_of_a_round(load: Workload) -> tuple[np.ndarray, int]:
        before = sum(os.times()[2:4])
        run = measure(OURS, load)
        workers = (sum(os.times()[2:4]) - before - run.server_cpu) / load.workers
        return np.array([workers, run.server_cpu]) / load.rounds, run.upload_bytes

    with tempfile.TemporaryDirectory(dir=ROOT / ".tools") as folder:
        CertificateFolder(folder).add(
            job="bench", hosts=["127.0.0.1"], workers=[f"worker-{i}" for i in range(8)], days=1
        )
        plain = Workload(10, 8, rounds=6, has_state_dir=True)
        masked = replace(plain, is_masked=True)
        entrants = {
            "masked": (OURS, masked, {}),
            "masked, with mutual TLS": (OURS, replace(masked, certificates=folder), {}),
            "plain": (OURS, plain, {}),
            "Flower's SecAgg+": ("Flower, SecAgg+", plain, {}),
        }
        compare("10 MB x 8", entrants)
        (without, _), (cpu, upload) = (
            cpu_of_a_round(replace(load, rounds=40, certificates=folder))
            for load in (plain, masked)
        )
    added = [f"{1000 * seconds:.0f}" for seconds in cpu - without]
    print_table(("A worker, ms", "The aggregator, ms", "Upload, bytes"), [(*added, f"{upload:,}")])


CASES = [beside_flower, tls_and_minio, many_workers, huge_model, long_job, long_link, masks]

if __name__ == "__main__":
    logging.getLogger("sedna_like").setLevel(logging.ERROR)
    by_name = {case.__name__: case for case in CASES}
    for name in sys.argv[1:] or by_name:
        by_name[name]()
