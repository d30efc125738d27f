"""Run two programs in turns, each as a whole process, and compare their times and peak memory."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
SCALE = float(os.environ.get("BENCH_SCALE", "1"))
"""The factor on each large input's size. 0.1 makes a quick trial."""

_ENVIRONMENT = {"PYTHONPATH": str(ROOT), "ORT_DISABLE_TELEMETRY": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}
# The peak that wait4 reports would include that of the process which started this one.
_NOTE_PEAK = """
import atexit
atexit.register(lambda: open("peak", "w").write(open("/proc/self/status").read()))
"""
_MOST_RUNS, _ENOUGH_SECONDS = 3, 3 * SCALE


def folder():
    # In the checkout, because /tmp is often memory, where a durable write would cost nothing.
    return tempfile.TemporaryDirectory(dir=ROOT / ".tools")


def command(arguments):
    """Return the program that `sedna-like` runs for these arguments."""
    return f"import sys, sedna_like.cli; sys.argv[1:] = {arguments.split()}; sedna_like.cli.main()"


def run(program, place):
    """Run Python source in the folder `place`. Return its seconds and its peak MB."""
    arguments, started = [sys.executable, "-c", _NOTE_PEAK + program], time.perf_counter()
    with Path(place, "printed").open("w") as printed:
        subprocess.run(
            arguments, cwd=place, env=os.environ | _ENVIRONMENT, stdout=printed, check=True
        )
    seconds = time.perf_counter() - started
    kibibytes = Path(place, "peak").read_text().partition("VmHWM:")[2].split()[0]
    return seconds, int(kibibytes) * 1024 / 1e6


def compared(name, size, ours, peer, place, *, with_memory=False):
    """Yield the rows for two programs. Short ones keep their best of up to three runs."""
    runs = []
    while len(runs) < _MOST_RUNS and sum(a[0] + b[0] for a, b in runs) < _ENOUGH_SECONDS:
        runs.append((run(ours, place), run(peer, place)))
    seconds, megabytes = np.min(runs, axis=0).T.tolist()
    yield name, size, *seconds, "s"
    if with_memory:
        yield f"{name}: peak memory", size, *megabytes, "MB"


def write_table(path, rows, columns):
    """Write float32 columns c0, c1 and so on, and a label y of three classes, as CSV or Parquet."""
    import pyarrow.csv
    import pyarrow.parquet

    random = np.random.default_rng(0)
    cells = {f"c{n}": random.random(rows, np.float32) - 0.5 for n in range(columns)}
    table = pyarrow.table(cells | {"y": random.integers(3, size=rows)})
    if path.suffix == ".csv":
        pyarrow.csv.write_csv(table, path)
    else:
        pyarrow.parquet.write_table(table, path, use_dictionary=False)
