"""Compare `sedna_like.data.load` with `pandas.read_csv`: time and peak memory, by file size.

python benchmarks/csv_loading.py [MEGABYTES ...]
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from sedna_like.data import load

REPEATS = 5
READERS = {"pandas": pd.read_csv, "load": lambda path: load(path, label="exercise")}


def write(path: Path, megabytes: int) -> None:
    """Twenty columns of numbers, one of text that is not ASCII, and a text label."""
    random, rows = np.random.default_rng(0), 20_000
    table = pd.DataFrame(random.normal(size=(rows, 20)).round(5)).add_prefix("sensor ")
    table["city"] = random.choice(["Köln", "Paris", "Zürich"], rows)
    table["exercise"] = random.choice(["curl", "row", "squat"], rows)
    block = table.to_csv(index=False, header=False).encode()
    with path.open("wb") as file:
        file.write(table[:0].to_csv(index=False).encode())
        for _ in range(round(megabytes * 1e6 / len(block))):
            file.write(block)


def measure(reader: str, path: str) -> None:
    started = time.perf_counter()
    READERS[reader](path)
    seconds = time.perf_counter() - started
    unit = 1 if sys.platform == "darwin" else 1024
    print(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6)


def main(sizes: list[int]) -> None:
    print("file MB  pandas s  load s  ratio  pandas peak MB  load peak MB")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for size in sizes:
            write(path, size)
            # A process for each, so that its peak memory is its own.
            commands = [[sys.executable, __file__, name, path] for name in READERS]
            runs = [[subprocess.check_output(c).split() for c in commands] for _ in range(REPEATS)]
            (theirs, their_peak), (ours, our_peak) = np.median(np.array(runs, float), axis=0)
            print(
                f"{path.stat().st_size / 1e6:7.0f} {theirs:9.2f} {ours:7.2f} {ours / theirs:6.2f} "
                f"{their_peak:15.0f} {our_peak:13.0f}"
            )


if __name__ == "__main__":
    if len(sys.argv) == 3 and sys.argv[1] in READERS:
        measure(*sys.argv[1:])
    else:
        main([int(size) for size in sys.argv[1:]] or [50, 500])
