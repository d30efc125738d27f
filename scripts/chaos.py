"""Inflict seeded faults on real jobs, and check that every round has the bytes of a calm run.

python -m scripts.chaos [FAULTS [SEED]]
"""

import os
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from sedna_like.cli.output import print_table
from tests.support import chaos
from tests.support.minio_server import MinioServer

FAULTS_PER_JOB = 25


def run_job(seed: int, folder: Path, minio: MinioServer, seconds: dict[str, list[float]]) -> int:
    if seed % 2:
        kinds, cluster = (
            chaos.ON_A_FOLDER,
            chaos.Cluster(folder, folder / "store", "Noisy", seed=seed),
        )
    else:
        store = f"s3://{minio.new_bucket()}"
        kinds, cluster = (
            chaos.ON_S3,
            chaos.Cluster(folder, store, "Carrying", seed=seed, minio=minio),
        )
    faults = chaos.ANYWHERE + kinds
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
            for process in (cluster.aggregator, *cluster.workers.values()):
                print(process.output[-1500:], file=sys.stderr)
            raise


def main(faults: int = 200, first_seed: int = 0) -> None:
    seconds: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        minio = MinioServer(Path(scratch, "minio"))
        os.environ.update(minio.environment)
        try:
            for seed in range(first_seed, first_seed + -(-faults // FAULTS_PER_JOB)):
                rounds = run_job(seed, Path(tempfile.mkdtemp(dir=scratch)), minio, seconds)
                print(f"Seed {seed}: all {rounds} rounds match the calm run.", flush=True)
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
