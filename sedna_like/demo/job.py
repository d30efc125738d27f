"""Four clinics train together, and then each trains alone for comparison."""

from collections.abc import Callable
from pathlib import Path

from sedna_like.backend import KerasBackend
from sedna_like.demo.model import Exercise
from sedna_like.demo.smartwatch import SITES, UNSEEN_SUBJECTS, windows
from sedna_like.errors import InputError
from sedna_like.simulation.job import simulate
from sedna_like.storage.checkpoints import Checkpoint, Checkpoints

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
    return simulate(
        Exercise,
        {name: windows(subjects) for name, subjects in SITES.items()},
        windows(UNSEEN_SUBJECTS),
        job=JOB,
        store=store,
        rounds=ROUNDS,
        hyperparameters={"epochs": EPOCHS},
        after_round=after_round,
    )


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
