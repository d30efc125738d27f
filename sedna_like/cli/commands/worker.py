"""The edge side of a job."""

from typing import Annotated

from sedna_like.cli.flags import Flags, Pairs, parse_pairs
from sedna_like.loading import load_object
from sedna_like.settings import WorkerSettings


def worker(
    *,
    settings: Annotated[WorkerSettings, Flags],
    estimator: str,
    train_data: str,
    valid_data: str | None = None,
    label: str | None = None,
    param: Pairs = (),
) -> None:
    """Train on this site's data, as one worker of a job.

    Args:
        estimator: The estimator, as file.py:Name or package.module:Name.
        train_data: An .npz file with the arrays x and y, or a .csv file.
        valid_data: Data on which to evaluate each round's global model.
        label: The column that holds the targets.
        param: A hyperparameter for the estimator's train(). May be repeated.
    """
    from sedna_like.data import load
    from sedna_like.federated.worker import EdgeWorker

    hyperparameters = parse_pairs(param, "--param")
    training = load(train_data, label=label)
    validation = load(valid_data, label=label) if valid_data else None
    EdgeWorker(load_object(estimator), **vars(settings)).run(
        training, validation, **hyperparameters
    )
