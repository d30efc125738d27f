"""Simulations, asynchronous rounds, a store in S3, a regression and an incremental step.

Each is beside what a user would write or pick instead. Every measurement has a process of its own.
The argument, if there is one, scales the inputs, as 0.1 does for a quick trial.
"""

import io
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from _programs import ROOT, SCALE, folder

ROWS, COLUMNS, CLASSES, BATCH, RATE = 64, 20, 3, 32, 0.05
LARGE_WIDTH = 1570
"""The width of the two hidden layers that gives the model 10 MB."""


def table(rows, seed=0, classes=CLASSES):
    x = np.random.default_rng(seed).normal(size=(rows, COLUMNS)).astype(np.float32)
    noise = np.random.default_rng(seed + 1).gumbel(size=(rows, classes))
    return x, (x[:, :classes] + noise).argmax(1)


def shards(clients):
    return [table(ROWS, seed) for seed in range(clients)]


def network(width):
    from torch import nn

    hidden = nn.Linear(COLUMNS, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(width, CLASSES))


def torch_estimator(width):
    import torch

    from sedna_like import TorchEstimator

    class Network(TorchEstimator):
        def build(self):
            return network(width)

        def loss(self, output, target):
            return torch.nn.functional.cross_entropy(output, target)

        def build_optimizer(self, parameters):
            return torch.optim.SGD(parameters, RATE)

    return Network


def bare_epoch(model, x, y):
    import torch

    x, y, optimizer = (
        torch.from_numpy(x),
        torch.from_numpy(y),
        torch.optim.SGD(model.parameters(), RATE),
    )
    for rows in torch.randperm(len(x)).split(BATCH):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()


class Adder:
    """A NumPy model whose training takes no time, so that only the framework's is measured."""

    size = 60

    def __init__(self):
        self.weights = [np.zeros(self.size, np.float32)]

    def get_weights(self):
        return self.weights

    def set_weights(self, weights):
        self.weights = weights

    def train(self, data):
        self.weights[0] += 1


def simulated(clients, sampled, rounds, width):
    from sedna_like import simulate

    simulate(torch_estimator(width), shards(clients), job="j", rounds=rounds, sample_size=sampled)


def bare_loop(clients, sampled, rounds, width):
    data, model, random = shards(clients), network(width), np.random.default_rng(0)
    weights = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    for _ in range(rounds):
        mean = {key: tensor * 0 for key, tensor in weights.items()}
        for client in random.choice(clients, sampled, replace=False):
            model.load_state_dict(weights)
            bare_epoch(model, *data[client])
            for key, tensor in model.state_dict().items():
                mean[key].add_(tensor, alpha=1 / sampled)
        weights = mean


def joining(clients):
    """Return the time from calling `simulate` until the starting model is stored."""
    from sedna_like import simulate

    data, times, began = shards(clients), [], time.perf_counter()
    note = {"after_round": lambda _: times.append(time.perf_counter())}
    simulate(Adder, data, job="j", rounds=1, sample_size=10, **note)
    return times[0] - began


def round_time(estimator, clients, rounds, hook=lambda _: None, **settings):
    """Return the mean time from one stored round of a simulation to the next."""
    from sedna_like import simulate

    times = []
    settings["after_round"] = lambda checkpoint: (
        hook(checkpoint),
        times.append(time.perf_counter()),
    )
    simulate(estimator, shards(clients), job="j", rounds=rounds, **settings)
    return (times[-1] - times[1]) / (rounds - 1)


def buffered(clients, buffer, rounds, width):
    return round_time(torch_estimator(width), clients, rounds, buffer_size=buffer)


def bare_buffered(clients, buffer, rounds, width):
    """Return a round's time in FedBuff, with the clients taking turns on one module."""
    data, model = shards(clients), network(width)
    weights = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    bases = [(0, weights)] * clients
    bare_epoch(model, *data[0])
    began = time.perf_counter()
    for number in range(rounds):
        moved = {key: tensor.clone() for key, tensor in weights.items()}
        turn = [(number * buffer + place) % clients for place in range(buffer)]
        for client in turn:
            since, base = bases[client]
            model.load_state_dict(base)
            bare_epoch(model, *data[client])
            for key, tensor in model.state_dict().items():
                moved[key].add_(tensor - base[key], alpha=(1 + number - since) ** -0.5 / buffer)
        weights = moved
        for client in turn:
            bases[client] = number + 1, weights
    return (time.perf_counter() - began) / rounds


def on_s3(megabytes, rounds, is_ours):
    """Return a round's time with four workers and MinIO.

    The peer is a job with a folder, whose `after_round` uploads each model with MinIO's client.
    """
    from tests.support.minio_server import MinioServer

    Adder.size, server = int(megabytes * 250_000), MinioServer(Path("minio").absolute())

    def upload(checkpoint):
        content = checkpoint.weights[0].tobytes()
        where = {"bucket_name": bucket, "object_name": str(checkpoint.round)}
        server.client.put_object(data=io.BytesIO(content), length=len(content), **where)

    try:
        os.environ.update(server.environment)
        bucket = server.new_bucket()
        if is_ours:
            return round_time(Adder, 4, rounds, store=f"s3://{bucket}/store")
        return round_time(Adder, 4, rounds, upload)
    finally:
        server.process.kill()


def regression(sites, rows):
    from sedna_like import simulate
    from sedna_like.analyses import Regression
    from sedna_like.data import DataSource

    names = [f"x{number}" for number in range(COLUMNS)]
    data = [DataSource(*table(rows, 2 * seed, classes=2), columns=names) for seed in range(sites)]
    simulate(Regression(family="binomial"), data, job="j")


def pooled_regression(sites, rows):
    import statsmodels.api as sm

    data = [table(rows, 2 * seed, classes=2) for seed in range(sites)]
    x, y = map(np.concatenate, zip(*data, strict=True))
    sm.GLM(y, sm.add_constant(x.astype(np.float64)), sm.families.Binomial()).fit().summary()


def incremental_step(rows, width):
    from sedna_like.incremental import retrain
    from sedna_like.models import ModelStore

    estimator = torch_estimator(width)
    ModelStore("models").put("m", estimator(), alias="production")
    data = {"old_data": table(rows, 2), "valid_data": table(rows // 4, 4)}
    assert retrain("m@production", table(rows), estimator=estimator, **data).candidate == 2


def bare_step(rows, width):
    import torch

    torch.save(network(width).state_dict(), "1.pt")
    model, (x, y) = network(width), map(torch.from_numpy, table(rows // 4, 4))
    model.load_state_dict(torch.load("1.pt"))
    with torch.no_grad():
        before = (model(x).argmax(1) == y).sum()
    bare_epoch(model, *map(np.concatenate, zip(table(rows), table(rows, 2), strict=True)))
    with torch.no_grad():
        is_better = (model(x).argmax(1) == y).sum() > before
    torch.save(model.state_dict(), "2.pt" if is_better else "rejected.pt")


def measure(function, *arguments):
    """Call a function in a new process. Return its "s" (unless it gives its own) and peak "MB"."""
    command = [sys.executable, __file__, "--call", function.__name__, json.dumps(arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    with folder() as place:
        began = time.perf_counter()
        done = subprocess.run(
            command, cwd=place, env=environment, capture_output=True, text=True, check=False
        )
        whole = time.perf_counter() - began
    if done.returncode:
        raise RuntimeError(f"{function.__name__} has failed:\n{done.stderr}")
    seconds, megabytes = json.loads(done.stdout)
    return {"s": seconds or whole, "MB": megabytes}


def cases(scale: float = SCALE) -> Iterator[tuple[str, str, float, float, str]]:
    """Yield each case's name, its size, our figure, the peer's figure and their unit."""

    def scaled(count):
        return max(10, round(count * scale))

    def compared(ours, peer, *arguments, unit="s"):
        return measure(ours, *arguments)[unit], measure(peer, *arguments)[unit], unit

    for clients in (scaled(200), scaled(400)):
        figures = compared(simulated, bare_loop, clients, 10, 5, LARGE_WIDTH, unit="MB")
        yield "A simulation's peak, against a bare loop", f"10 of {clients} x 10 MB", *figures
    for clients, sampled in ((scaled(100), 10), (scaled(1000), scaled(50))):
        figures = compared(simulated, bare_loop, clients, sampled, 20, 32)
        yield "A PyTorch simulation, against a bare loop", f"{sampled} of {clients:,}", *figures
    many, few = scaled(5000), scaled(500)
    seconds = measure(joining, many)["s"], measure(joining, few)["s"]
    yield "Joining, against a tenth as many clients", f"{many:,} clients", *seconds, "s"
    for width, size in ((32, "7 kB"), (LARGE_WIDTH, "10 MB")):
        figures = compared(buffered, bare_buffered, 20, 5, scaled(30), width)
        yield "An asynchronous round, against a bare loop", f"5 of 20 x {size}", *figures
    for megabytes in (0.1, 50 * scale):
        seconds = (measure(on_s3, megabytes, 8, is_ours)["s"] for is_ours in (True, False))
        yield (
            "A round on S3, against a folder and an upload",
            f"{megabytes:g} MB x 4",
            *seconds,
            "s",
        )
    for rows in (1000, scaled(200_000)):
        figures = compared(regression, pooled_regression, 5, rows)
        yield "A logistic regression, against pooled statsmodels", f"5 x {rows:,} rows", *figures
    for rows in (1000, scaled(100_000)):
        figures = compared(incremental_step, bare_step, rows, 32)
        yield "An incremental step, against a bare script", f"{rows:,} new rows", *figures


if __name__ == "__main__" and sys.argv[1:2] == ["--call"]:
    result = globals()[sys.argv[2]](*json.loads(sys.argv[3]))
    # Not getrusage, whose peak may be that of the parent process.
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    print(json.dumps([result, int(peak) * 1024 / 1e6]))
elif __name__ == "__main__":
    for name, size, ours, peer, unit in cases(*map(float, sys.argv[1:])):
        print(f"{name} ({size}): {ours:.3g} {unit} against {peer:.3g}, ratio {ours / peer:.2f}")
