"""The workload on sedna_like, with all its checks and a durable checkpoint in every round."""

import asyncio
from concurrent.futures import Executor

import numpy as np
from workload import Workload, main, peak_bytes

from sedna_like import Checkpoints
from sedna_like.cli.app import run
from sedna_like.federated.edge.trainer import LocalTrainer
from sedna_like.federated.worker import WorkerSession
from sedna_like.settings.peers import WorkerSettings
from sedna_like.storage.checkpoints import read_history
from sedna_like.transport.loop import run_blocking


class AddOne:
    def __init__(self, weights: list[np.ndarray], noise: float = 0.0, seed: int = 0) -> None:
        self.weights = weights
        self.change: np.ndarray | int = 1
        if noise:
            self.change = np.random.default_rng(seed).normal(1, noise, len(weights[0])).astype("f4")

    def weight_roles(self) -> list[str]:
        return ["trainable"] * len(self.weights)

    def get_weights(self) -> list[np.ndarray]:
        return self.weights

    def set_weights(self, weights: list[np.ndarray]) -> None:
        self.weights = weights

    def train(self, data: None) -> dict[str, int]:
        for tensor in self.weights:
            tensor += self.change
        return {"num_samples": 1}


def tls_dir(load: Workload, name: str) -> str | None:
    return f"{load.certificates}/{name}" if load.certificates else None


def serve(address: str, load: Workload) -> None:
    flags = ["aggregator", "--job=bench", f"--store={load.store}", f"--listen={address}"]
    flags += [f"--rounds={load.rounds}", f"--workers={load.workers}", f"--quorum={load.workers}"]
    flags += [f"--tls-dir={tls_dir(load, 'aggregator')}"] if load.certificates else []
    flags += ["--secure-aggregation"] * load.is_masked
    assert run([*flags, *load.flags]) == 0
    peak = peak_bytes()
    history = read_history(load.store, "bench")[1:]
    ends = [entry.closed_at.timestamp() for entry in history]
    upload = history[-1].updates["worker-0"].uploaded_bytes
    load.report(ends, Checkpoints(load.store, "bench").load().weights, peak, upload)


def work(address: str, load: Workload, first: int) -> None:
    async def run_all(caller: Executor) -> None:
        async with asyncio.TaskGroup() as group:
            for index in range(first, first + load.workers_per_process):
                name = f"worker-{index}"
                settings = WorkerSettings(
                    job="bench",
                    aggregator=address,
                    name=name,
                    tls_dir=tls_dir(load, f"workers/{name}"),
                    state_dir=f"{load.store}/state" if load.has_state_dir else None,
                )
                estimator = AddOne(load.weights(), load.noise, index)
                site = LocalTrainer(estimator, settings, None, None, {})
                group.create_task(WorkerSession(settings, site, caller).run())

    before = peak_bytes()
    run_blocking(run_all)
    print(f"Grew by {peak_bytes() - before} bytes.")


if __name__ == "__main__":
    main(serve, work)
