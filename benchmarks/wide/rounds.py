"""A round's time with each option and beside Flower's, and a worker's peak memory.

An option's peer is a plain round. The peer of a worker's memory is the size of one model. The
argument, if there is one, scales the models, as 0.1 does for a quick trial.
"""

import statistics
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from _programs import SCALE

sys.path.append(str(Path(__file__).resolve().parents[1] / "rounds"))

from measure import measure
from workload import Workload

OURS = "sedna_like"


def cases(scale: float = SCALE) -> Iterator[tuple[str, str, float, float, str]]:
    """Yield each case's name, its size, our figure, the peer's figure and their unit."""
    # ResNet-18 has this many bytes and tensors.
    load = Workload(47 * scale, workers=4, rounds=8, tensors=122, noise=1.0)
    size, plain = f"{load.megabytes:g} MB x 4", measure(OURS, load)
    yield "A worker's peak, against one model", size, plain.worker_bytes / 1e6, load.megabytes, "MB"
    options = {
        "FedAdam": replace(load, flags=("--strategy=fedadam",)),
        "strong": replace(load, flags=("--compression=strong",)),
        "masks": replace(load, is_masked=True, has_state_dir=True),
    }
    for option, changed in options.items():
        run = measure(OURS, changed)
        seconds = statistics.median(run.seconds), statistics.median(plain.seconds)
        yield f"A round with {option}, against a plain one", size, *seconds, "s"
        peak = run.worker_bytes / 1e6
        yield f"A worker's peak with {option}, against one model", size, peak, load.megabytes, "MB"
    large = Workload(100 * scale, workers=4, rounds=5)
    ours, flower = (statistics.median(measure(each, large).seconds) for each in (OURS, "Flower"))
    yield "A round, against Flower's", f"{large.megabytes:g} MB x 4", ours, flower, "s"


if __name__ == "__main__":
    for name, size, ours, peer, unit in cases(*map(float, sys.argv[1:])):
        print(f"{name} ({size}): {ours:.3g} {unit} against {peer:.3g}, ratio {ours / peer:.2f}")
