"""Time every feature beside what a user would pick instead, and print one table, worst ratio first.

    make bench-wide [ONLY="loading photos"]
    PYTHONPATH=. python benchmarks/wide/run.py [MODULE ...]

Each module in this folder has a function `cases()`, which yields `(name, size, ours, peer, unit)`.
The unit is "s" or "MB", so lower is better. Modules run one at a time, each in a new process.
BENCH_SCALE=0.05 in the environment shrinks the large inputs, for a quick trial.
"""

import compileall
import multiprocessing
import runpy
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

MODULES = {
    path.stem: path
    for path in sorted(Path(__file__).resolve().parent.glob("[!_]*.py"))
    if path.stem != "run"
}


def rows_of(path):
    """Print a module's rows as they come. Return them, and whether the module has finished."""
    rows = []
    try:
        for row in runpy.run_path(str(path))["cases"]():
            print(line_of(*row), file=sys.stderr, flush=True)
            rows.append(row)
    except (Exception, SystemExit):
        traceback.print_exc()
        return rows, False
    return rows, True


def line_of(name, size, ours, peer, unit):
    return f"| {name} | {size} | {shown(ours, unit)} | {shown(peer, unit)} | {ours / peer:.2f} |"


def shown(figure, unit):
    if unit == "s" and figure < 0.1:
        figure, unit = figure * 1000, "ms"
    return f"{figure:,.0f} {unit}" if figure >= 100 else f"{figure:.3g} {unit}"


def main(names):
    if unknown := [name for name in names if name not in MODULES]:
        sys.exit(f"There is no module {', '.join(unknown)}. Choose from {', '.join(MODULES)}.")
    # As pip does for the peers. With PYTHONDONTWRITEBYTECODE, each start would compile ours anew.
    compileall.compile_dir(Path(__file__).resolve().parents[2] / "sedna_like", quiet=1)
    rows, failed = [], []
    for name in names or MODULES:
        began = time.monotonic()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                more, has_finished = process.submit(rows_of, MODULES[name]).result()
            except BrokenProcessPool:  # The system has killed it, as for lack of memory.
                more, has_finished = [], False
        rows += more
        failed += [] if has_finished else [name]
        print(f"{name} took {time.monotonic() - began:.0f} s.", file=sys.stderr, flush=True)
    print("| Case | Size | Ours | Peer | Ratio |\n|---|---|---|---|---|")
    for row in sorted(rows, key=lambda row: row[2] / row[3], reverse=True):
        print(line_of(*row))
    if failed:
        sys.exit(f"These modules failed, so the table lacks rows: {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
