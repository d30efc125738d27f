"""What joint inference gains in accuracy, and what it costs in time and memory.

python benchmarks/joint_inference.py curve docs/joint-inference.png
python benchmarks/joint_inference.py speed
"""

import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from sedna_like.demo.smartwatch import windows
from sedna_like.inference import ConfidenceMiner, InferenceServer, JointInference, LiveModel
from sedna_like.loading import load_object
from sedna_like.models import ModelStore

MODELS = Path(__file__).resolve().parent.parent / "examples/edge_loop/model.py"
SHARES = np.linspace(0, 1, 11)
PAIRS = [(1, 2), (3, 4), (5, 6), (7, 8), (9, 10)]
CALLERS = 32


def untrained(name):
    import keras

    keras.utils.set_random_seed(0)
    return load_object(f"{MODELS}:{name}")()


def accuracies(pair):
    """Train on the other people, and route this pair's windows by confidence and at random."""
    edge, cloud = untrained("Small"), untrained("Big")
    for estimator in (edge, cloud):
        estimator.train(windows(set(range(1, 11)) - set(pair)), epochs=20, seed=0)
    x, y = windows(pair)

    def accuracy(miner):
        with JointInference(edge, cloud=address, miner=miner, timeout=60) as joint:
            return np.mean(joint.predict(x).output.argmax(axis=1) == y)

    with InferenceServer(cloud, listen="127.0.0.1:0").running() as address:
        outputs = edge.predict(x)
        confident = [accuracy(ConfidenceMiner.for_budget(outputs, share=s)) for s in SHARES[:-1]]
        confident.append(accuracy(lambda outputs: np.ones(len(outputs), bool)))
    # Random routing's expected accuracy is exactly the line between the ends.
    return confident, confident[0] + SHARES * (confident[-1] - confident[0])


def curve(picture):
    from matplotlib.figure import Figure

    runs = 100 * np.array([accuracies(pair) for pair in PAIRS])
    confident, random = runs.mean(axis=0)
    print("Sent  Confidence  Random  Least gain of a pair")
    for row in zip(SHARES, confident, random, (runs[:, 0] - runs[:, 1]).min(axis=0), strict=True):
        print("{:4.0%}  {:10.1f}  {:6.1f}  {:.1f}".format(*row))
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.plot(100 * SHARES, confident, marker="o", label="Least confident first")
    axes.plot(100 * SHARES, random, linestyle="--", color="grey", label="At random")
    axes.set(xlabel="Windows sent to the cloud (%)", ylabel="Accuracy on unseen people (%)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(picture, dpi=120)
    assert (confident > random)[1:-1].all()


def median_seconds(functions, repeats):
    """Time the functions in turns, so that a change in the machine's speed touches all alike."""
    row, seconds = windows([9]).x[:1], [[] for _ in functions]
    for _ in range(10):
        for function, own in zip(functions, seconds, strict=True):
            for _ in range(repeats // 10):
                began = time.perf_counter()
                function(row)
                own.append(time.perf_counter() - began)
    return [statistics.median(own) for own in seconds]


@contextmanager
def serving(store, *flags):
    command = [sys.executable, "-m", "sedna_like", "serve", "--listen", "127.0.0.1:0", *flags]
    command += ["--models", store, "--share", "small"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(line for line in server.stderr if "Serving on" in line).split()[-1][:-1]
        finally:
            server.terminate()


def speed():
    from sedna_like.models import export

    with tempfile.TemporaryDirectory() as store:
        ModelStore(store).put("big", untrained("Big"))
        ModelStore(store).put("keras", untrained("Small"))
        export(model="keras", models=store, name="small", format="litert")
        export(model="big", models=store, name="lite", format="litert")
        with (
            serving(store, "--model", "big") as batching,
            serving(store, "--model", "big", "--max-batch", "1") as plain,
            serving(store, "--model", "lite") as lite,
        ):
            bare = median_seconds([ModelStore(store).get(n).predict for n in ("big", "lite")], 1000)
            arguments = ["device", batching, plain, lite, *map(str, bare)]
            subprocess.run([sys.executable, __file__, *arguments], check=True)


def requests_per_second(joint):
    row, end = windows([9]).x[:1], time.perf_counter() + 2

    def call(_):
        answered = 0
        while time.perf_counter() < end:
            assert joint.predict(row).source[0] == "cloud"
            answered += 1
        return answered

    with ThreadPoolExecutor(CALLERS) as pool:
        return sum(pool.map(call, range(CALLERS))) / 2


def device(batching, plain, lite, *cloud_seconds):
    """The edge's part of `speed`, in a process that has no use for TensorFlow."""
    model = LiveModel("small", cloud=batching)
    easy, hard, unbatched, light = (
        JointInference(model, cloud=address, miner=ConfidenceMiner(threshold), timeout=30)
        for address, threshold in ((batching, 0), (batching, 1), (plain, 1), (lite, 1))
    )
    bare, joint = median_seconds([model._model.estimator.predict, easy.predict], 20_000)
    print(f"Easy row: {joint * 1e6:.0f} us, against {bare * 1e6:.0f} us for the bare edge model")
    remote = median_seconds([hard.predict, light.predict], 1000)
    for kind, whole, own in zip(("Keras", "LiteRT"), remote, cloud_seconds, strict=True):
        print(f"Hard row: {whole * 1e3:.2f} ms, against {float(own) * 1e3:.2f} ms for bare {kind}")
    rates = [[requests_per_second(each) for each in (hard, unbatched)] for _ in range(3)]
    together, apart = np.median(rates, axis=0)
    print(f"{CALLERS} callers: {together:.0f} a second, and {apart:.0f} without batching")
    # Not getrusage, whose peak includes that of the parent from which this was forked.
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    print(f"Peak memory of the edge: {int(peak) * 1024 / 1e6:.0f} MB")
    assert "tensorflow" not in sys.modules


if __name__ == "__main__":
    {"curve": curve, "speed": speed, "device": device}[sys.argv[1]](*sys.argv[2:])
