"""The time to a given accuracy, with real processes: on thin links, and with slow sites.

    PYTHONPATH=. python benchmarks/slow_links/time_to_accuracy.py

It draws docs/slow-links.png. Models are scored after each run, so that scoring costs it no time.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import fashion
import numpy as np
import safetensors.numpy
from matplotlib.figure import Figure

from sedna_like import Checkpoints
from sedna_like.cli.output import print_table
from sedna_like.data import DataSource, partition_by_dirichlet, partition_evenly
from sedna_like.storage.checkpoints import read_history
from tests.support.processes import COMMAND, ROOT, Process
from tests.support.relay import Relay
from tests.support.waiting import free_address, is_listening, wait_until

HERE = Path(__file__).resolve().parent
ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
}
THIN_LINK = {"bytes_per_second": 1.25e6, "delay": 0.05}
THIN_SITES, THIN_STEPS, THIN_ROUNDS, THIN_STEP = 4, 5, 30, 4
SITES, SLOW_SITES, STEPS, ROUNDS, SECONDS, BUFFER_SIZE = 20, 4, 20, 30, 0.3, 10
SMOOTHED_ROUNDS = 3

Models = Iterator[tuple[float, list[np.ndarray]]]
"""Each round's time and weights, from round 0 on."""


@dataclass(frozen=True)
class Curve:
    """Each accuracy is the mean over the last few rounds, so that no lucky round decides."""

    seconds: np.ndarray
    accuracies: np.ndarray
    """A row for each round, and a column for each test set. The first is the official one."""

    @classmethod
    def of(cls, models: Models, *tests: tuple[np.ndarray, np.ndarray]) -> "Curve":
        table = np.array([(at, *(fashion.accuracy(w, *t) for t in tests)) for at, w in models])
        windows = np.lib.stride_tricks.sliding_window_view(table[1:, 1:], SMOOTHED_ROUNDS, axis=0)
        return cls(table[SMOOTHED_ROUNDS:, 0] - table[0, 0], windows.mean(axis=-1))

    def first_at(self, target: float) -> int | None:
        return next(iter(np.flatnonzero(self.accuracies[:, 0] >= target)), None)


@contextmanager
def job(
    sites: Sequence[DataSource],
    link: Mapping[str, float],
    server: Callable[[str, Path], list[object]],
    worker: Callable[[str, Path, int], list[object]],
) -> Iterator[Path]:
    """Run a server to its end, with each worker behind a link of its own. Give its folder."""
    with tempfile.TemporaryDirectory(dir=ROOT / ".tools") as name:
        address, folder = free_address(), Path(name)
        with ExitStack() as stack:

            def start(command: list[object]) -> Process:
                process = Process(command, HERE, ENVIRONMENT)
                stack.callback(process.kill)
                return process

            serving = start(server(address, folder))
            wait_until(lambda: is_listening(address) or serving.popen.poll() is not None)
            for index, site in enumerate(sites):
                np.savez(data := folder / f"site-{index}.npz", x=site.x, y=site.y)
                dialled = stack.enter_context(Relay(address, **link)).address if link else address
                start(worker(dialled, data, index))
            serving.wait(timeout=900)
        yield folder


def on_flower(sites: Sequence[DataSource]) -> Models:
    script = [ROOT / ".tools/flower/bin/python", "with_flower.py"]
    with job(
        sites,
        THIN_LINK,
        lambda address, folder: [*script, "server", address, folder, len(sites), THIN_ROUNDS],
        lambda address, data, index: [*script, "client", address, data, THIN_STEPS, index],
    ) as folder:
        for round in range(THIN_ROUNDS + 1):
            at, *weights = np.load(folder / f"{round}.npz").values()
            yield float(at), weights


def on_sedna_like(
    sites: Sequence[DataSource],
    estimator: type[fashion.Narrow],
    link: Mapping[str, float],
    parameters: Callable[[int], list[str]],
    *flags: str,
) -> Models:
    def aggregator(address: str, folder: Path) -> list[object]:
        # As on Flower, every site has to download the first model.
        tensors = {str(index): tensor for index, tensor in enumerate(estimator().weights)}
        safetensors.numpy.save_file(tensors, first := folder / "first.safetensors")
        given = f"--listen={address}", f"--store={folder}", f"--initial-model={first}"
        return [*COMMAND, "aggregator", "--job=bench", f"--workers={len(sites)}", *given, *flags]

    def worker(address: str, data: Path, index: int) -> list[object]:
        given = f"--aggregator={address}", f"--name={data.stem}", f"--train-data={data}"
        given += (f"--estimator=fashion.py:{estimator.__name__}",)
        return [*COMMAND, "worker", "--job=bench", *given, *parameters(index)]

    with job(sites, link, aggregator, worker) as folder:
        checkpoints = Checkpoints(folder, "bench")
        for entry in read_history(folder, "bench"):
            yield entry.closed_at.timestamp(), checkpoints.load(entry.round).weights


def thin_links() -> dict[str, Curve]:
    sites, test = partition_evenly(fashion.load("train"), THIN_SITES), fashion.load("t10k")
    flags = "--compression=strong", f"--compression-step={THIN_STEP}", f"--rounds={2 * THIN_ROUNDS}"
    ours = on_sedna_like(
        sites, fashion.Wide, THIN_LINK, lambda _: [f"--param=steps={THIN_STEPS}"], *flags
    )
    return {
        "Flower": Curve.of(on_flower(sites), test),
        "sedna_like, strong": Curve.of(ours, test),
    }


def slow_sites() -> dict[str, Curve]:
    sites = partition_by_dirichlet(fashion.load("train"), SITES)
    # A fifth of each slow site's rows are kept out of training, to be its own test set.
    held_out = [np.arange(len(site)) % 5 == 0 for site in sites[:SLOW_SITES]]
    parts = [(site.x[rows], site.y[rows]) for site, rows in zip(sites, held_out, strict=False)]
    tests = fashion.load("t10k"), tuple(map(np.concatenate, zip(*parts, strict=True)))
    for index, rows in enumerate(held_out):
        sites[index] = DataSource(sites[index].x[~rows], sites[index].y[~rows])

    def parameters(index: int) -> list[str]:
        seconds = SECONDS * (10 if index < SLOW_SITES else 1)
        return [f"--param=steps={STEPS}", f"--param=seconds={seconds}"]

    def curve(*flags: str) -> Curve:
        return Curve.of(on_sedna_like(sites, fashion.Narrow, {}, parameters, *flags), *tests)

    return {
        "synchronous": curve(f"--rounds={ROUNDS}"),
        "buffered": curve(f"--rounds={5 * ROUNDS}", f"--buffer-size={BUFFER_SIZE}"),
    }


def compare(title: str, curves: Mapping[str, Curve], axes) -> None:
    """Print and draw when each system first has the final accuracy of the first."""
    baseline = next(iter(curves.values()))
    target = baseline.accuracies[-1, 0]
    slowest, rows = baseline.seconds[baseline.first_at(target)], []
    for (name, curve), colour in zip(curves.items(), ("#8a8f98", "#1769aa"), strict=True):
        reached = ("never", "", "", "")
        if (index := curve.first_at(target)) is not None:
            seconds, scores = curve.seconds[index], _listed(curve.accuracies[index])
            reached = f"{seconds:.1f}", f"{slowest / seconds:.1f}x", str(index + SMOOTHED_ROUNDS)
            reached += (scores,)
            axes.plot(seconds, target, "o", color=colour)
        rows.append((name, *reached, _listed(curve.accuracies[-1])))
        label = f"{name}: {reached[0]} s" if index is not None else name
        axes.plot(curve.seconds, curve.accuracies[:, 0], color=colour, label=label)
    print_table((title, f"Seconds to {target:.1f}%", "Sooner", "Round", "% then", "% last"), rows)
    axes.axhline(target, color="#cfd3d9", linewidth=1, zorder=0)
    axes.set(xlabel="Seconds", xlim=0, ylim=(target - 12, target + 5))
    axes.set_title(title, fontsize=10, loc="left")
    axes.legend(title=f"Time to {target:.1f}%", loc="lower right", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)


def _listed(accuracies: np.ndarray) -> str:
    return ", on the slow sites' rows ".join(f"{accuracy:.1f}" for accuracy in accuracies)


CASES = {
    thin_links: "4 MB over 10 Mbit/s and 100 ms",
    slow_sites: f"{SLOW_SITES} of {SITES} sites ten times slower",
}

if __name__ == "__main__":
    figure = Figure(figsize=(9.6, 3.2), layout="constrained")
    figure.supylabel("Fashion-MNIST accuracy, %", fontsize=10)
    for axes, (case, title) in zip(figure.subplots(1, len(CASES)), CASES.items(), strict=True):
        if case.__name__ in (sys.argv[1:] or [case.__name__]):
            compare(title, case(), axes)
    if not sys.argv[1:]:
        figure.savefig(ROOT / "docs/slow-links.png", dpi=110)
