"""Four clinics train together, and then each trains alone for comparison."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path

from sedna_like.backend import KerasBackend
from sedna_like.demo.model import Exercise
from sedna_like.demo.smartwatch import SITES, UNSEEN_SUBJECTS, windows
from sedna_like.errors import InputError
from sedna_like.federated.aggregator import Aggregator, listening
from sedna_like.federated.edge.participation import Participation
from sedna_like.federated.edge.site import Site
from sedna_like.settings import WorkerSettings
from sedna_like.storage import Checkpoint, Checkpoints
from sedna_like.transport.loop import run_blocking

JOB = "demo"
ROUNDS = 10
EPOCHS = 2


def finished_job(store: str | Path) -> Checkpoint | None:
    checkpoints = Checkpoints(store, JOB)
    if ROUNDS not in checkpoints.rounds():
        return None
    last = checkpoints.load(ROUNDS)
    if last.workers.keys() - SITES.keys():
        raise InputError(f"{store} holds another job named '{JOB}'. Give another --store.")
    return last if last.eval_metrics else None


def train_together(store: str | Path, after_round: Callable[[Checkpoint], object]) -> Checkpoint:
    """Run an aggregator and four workers in this process, over loopback gRPC."""
    aggregator = Aggregator(
        job=JOB,
        store=store,
        listen="127.0.0.1:0",
        rounds=ROUNDS,
        workers=len(SITES),
        after_round=after_round,
    )
    unseen = windows(UNSEEN_SUBJECTS)

    async def run_all(caller: Executor) -> Checkpoint:
        async with listening(aggregator, caller) as (address, driver), asyncio.TaskGroup() as group:
            for name, subjects in SITES.items():
                settings = WorkerSettings(job=JOB, aggregator=str(address), name=name)
                site = Site(Exercise, settings, windows(subjects), unseen, {"epochs": EPOCHS})
                group.create_task(Participation(settings, site, caller).run())
            return await driver.run()

    try:
        return run_blocking(run_all)
    except ExceptionGroup as group:
        raise group.exceptions[0] from group.exceptions[0].__cause__


def accuracies_alone() -> dict[str, float]:
    """Train each site by itself for as many epochs, and test it on the same unseen people."""
    backend, unseen = KerasBackend(Exercise), windows(UNSEEN_SUBJECTS)
    start = backend.get_weights()
    accuracies = {}
    for name, subjects in SITES.items():
        backend.set_weights(start)
        backend.train(windows(subjects), epochs=ROUNDS * EPOCHS, seed=0)
        accuracies[name] = float(backend.evaluate(unseen)["accuracy"])
    return accuracies
