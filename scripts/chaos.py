"""Inflict seeded faults on real jobs, and check that every round has the bytes that it should.

python -m scripts.chaos [FAULTS [SEED]]
"""

import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sedna_like.cli.output import print_table
from tests.support import chaos, chaos_hub
from tests.support.chaos_buffered import BufferedCluster
from tests.support.minio_server import MinioServer

FAULTS_PER_JOB = 25


@dataclass(frozen=True)
class Scenario:
    """A kind of job, and the faults that it can suffer. Seeds take turns among the scenarios."""

    name: str
    estimator: str
    faults: list[Callable[[Any], None]]
    on_s3: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    """Keywords of `chaos.Cluster`, such as `flags`, `worker_flags` and `names`."""
    cluster: type[chaos.Cluster | chaos_hub.HubCluster] = chaos.Cluster


SCENARIOS = [
    Scenario("S3", "Carrying", chaos.ANYWHERE + chaos.ON_S3, on_s3=True),
    Scenario("folder", "Noisy", chaos.ANYWHERE + chaos.ON_A_FOLDER),
    Scenario(
        "strong",
        "Carrying",
        chaos.ANYWHERE,
        options={"flags": ("--quorum", 3, "--compression", "strong")},
    ),
    Scenario(
        "masked",
        "Carrying",
        chaos.ANYWHERE + chaos.WITH_MASKS,
        options={"flags": ("--quorum", 3, "--secure-aggregation", *chaos.PATIENT)},
    ),
    Scenario(
        "buffered and strong",
        "Noisy",
        chaos.ANYWHERE + chaos.ON_A_FOLDER,
        options={"flags": ("--buffer-size", 2, "--compression", "strong")},
        cluster=BufferedCluster,
    ),
    Scenario("relayed", "Carrying", chaos.ANYWHERE + chaos.WITH_A_RELAY, options={"relayed": "ab"}),
    Scenario(
        "relayed and strong",
        "Noisy",
        chaos.ANYWHERE + chaos.WITH_A_RELAY + chaos.ON_A_FOLDER,
        options={"relayed": "ab", "flags": ("--quorum", 2, "--compression", "strong")},
    ),
    Scenario("hub", "Carrying", chaos_hub.AT_A_HUB, cluster=chaos_hub.HubCluster),
]


def run_job(
    scenario: Scenario, seed: int, folder: Path, minio: MinioServer, seconds: dict[str, list[float]]
) -> int:
    store = f"s3://{minio.new_bucket()}" if scenario.on_s3 else folder / "store"
    options = {"seed": seed, "minio": minio if scenario.on_s3 else None, **scenario.options}
    cluster = scenario.cluster(folder, store, scenario.estimator, **options)
    faults = cluster.dice.sample(scenario.faults, min(FAULTS_PER_JOB, len(scenario.faults)))
    faults += cluster.dice.choices(faults, k=FAULTS_PER_JOB - len(faults))
    cluster.dice.shuffle(faults)
    with cluster:
        try:
            for fault in faults:
                began = time.monotonic()
                cluster.suffer(fault)
                seconds[fault.__name__].append(time.monotonic() - began)
            return cluster.finish_and_compare()
        except AssertionError:
            for process in cluster.processes():
                print(process.output[-1500:], file=sys.stderr)
            raise


def main(faults: int = 200, first_seed: int = 0) -> None:
    seconds: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        minio = MinioServer(Path(scratch, "minio"))
        os.environ.update(minio.environment)
        try:
            for seed in range(first_seed, first_seed + -(-faults // FAULTS_PER_JOB)):
                scenario = SCENARIOS[seed % len(SCENARIOS)]
                with tempfile.TemporaryDirectory(dir=scratch) as folder:
                    rounds = run_job(scenario, seed, Path(folder), minio, seconds)
                print(f"Seed {seed}, {scenario.name}: all {rounds} rounds match.", flush=True)
        finally:
            minio.process.kill()
    print_table(
        ("Fault", "Survived", "Longest until the next round, s"),
        (
            (name.replace("_", " "), str(len(s)), f"{max(s):.1f}")
            for name, s in sorted(seconds.items())
        ),
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
