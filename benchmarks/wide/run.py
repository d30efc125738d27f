"""Time every feature beside what a user would pick instead, and print one table, worst ratio first.

    make bench-wide [ONLY="loading photos"]
    PYTHONPATH=. python benchmarks/wide/run.py [MODULE ...]

Each module in this folder has a function `cases()`, which yields `(name, size, ours, peer, unit)`.
The unit is "s" or "MB", so lower is better. Modules run one at a time, each in a new process.
"""

import multiprocessing
import runpy
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

MODULES = {
    path.stem: path
    for path in sorted(Path(__file__).resolve().parent.glob("[!_]*.py"))
    if path.stem != "run"
}


def rows_of(path):
    rows = []
    for row in runpy.run_path(str(path))["cases"]():
        print(line_of(*row), file=sys.stderr, flush=True)
        rows.append(row)
    return rows


def line_of(name, size, ours, peer, unit):
    return f"| {name} | {size} | {shown(ours, unit)} | {shown(peer, unit)} | {ours / peer:.2f} |"


def shown(figure, unit):
    if unit == "s" and figure < 0.1:
        figure, unit = figure * 1000, "ms"
    return f"{figure:,.0f} {unit}" if figure >= 100 else f"{figure:.3g} {unit}"


def main(names):
    if unknown := [name for name in names if name not in MODULES]:
        sys.exit(f"There is no module {', '.join(unknown)}. Choose from {', '.join(MODULES)}.")
    rows, failed = [], []
    for name in names or MODULES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                rows += process.submit(rows_of, MODULES[name]).result()
            except Exception:
                traceback.print_exc()
                failed.append(name)
    print("| Case | Size | Ours | Peer | Ratio |\n|---|---|---|---|---|")
    for row in sorted(rows, key=lambda row: row[2] / row[3], reverse=True):
        print(line_of(*row))
    if failed:
        sys.exit(f"These modules failed, and are not in the table: {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
