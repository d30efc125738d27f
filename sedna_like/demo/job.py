"""The demo's job: four clinics train together, and then each trains alone for comparison."""

from collections.abc import Callable
from pathlib import Path

from sedna_like.demo.model import Exercise
from sedna_like.demo.smartwatch import SITES, UNSEEN_SUBJECTS, windows
from sedna_like.errors import InputError
from sedna_like.simulation.job import simulate
from sedna_like.storage.checkpoints import Checkpoint, Checkpoints

JOB = "demo"
ROUNDS = 10
EPOCHS = 2


def name_of(*, is_masked: bool) -> str:
    return f"{JOB}-masked" if is_masked else JOB


def finished_job(store: str | Path, job: str) -> Checkpoint | None:
    """Return the last checkpoint of a demo job that has already run to its end, or else None.

    The job counts as ended only once its non-federated comparison models have been scored too.
    """
    checkpoints = Checkpoints(store, job)
    if ROUNDS not in checkpoints.rounds():
        return None
    last = checkpoints.load(ROUNDS)
    if last.workers.keys() - SITES.keys():
        raise InputError(f"{store} holds another job named '{job}'. Give another --store.")
    return last if last.baselines else None


def train(
    store: str | Path, after_round: Callable[[Checkpoint], object], *, is_masked: bool
) -> Checkpoint:
    return simulate(
        Exercise,
        {name: windows(subjects) for name, subjects in SITES.items()},
        windows(UNSEEN_SUBJECTS),
        job=name_of(is_masked=is_masked),
        secure_aggregation=is_masked,
        store=store,
        rounds=ROUNDS,
        hyperparameters={"epochs": EPOCHS},
        after_round=after_round,
        baselines=True,
    )
