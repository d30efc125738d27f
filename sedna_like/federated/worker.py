"""The edge side of a job."""

import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sedna_like.backend.selection import Configured
from sedna_like.federated.edge.session import WorkerSession
from sedna_like.federated.edge.trainer import LocalTrainer
from sedna_like.monitoring import show_progress
from sedna_like.settings.backend import BackendSettings
from sedna_like.settings.paths import with_absolute_paths
from sedna_like.settings.peers import WorkerSettings
from sedna_like.transport.credentials import worker_name_in
from sedna_like.transport.loop import run_blocking


@dataclass(frozen=True)
class EdgeWorker(BackendSettings, WorkerSettings):
    """Trains an estimator on this site's data, which never leaves the site.

    The keywords are also the flags of `sedna-like worker`. Constructing it opens no connection.
    """

    estimator: Any
    """A class, an instance, a function that makes one, a compiled Keras model, or a backend."""

    def __post_init__(self) -> None:
        WorkerSettings.__post_init__(self)
        BackendSettings.__post_init__(self)

    def run(self, train_data: Any, valid_data: Any = None, **hyperparameters: Any) -> Any:
        """Block until the job has ended, and return the estimator with the final global model.

        The data is a `DataSource`, an `(x, y)` pair, or anything that the estimator takes. With
        `valid_data`, this site evaluates every round's global model. The estimator's `train` gets
        those `hyperparameters` that it names.
        """
        show_progress()
        # Not dataclasses.replace, which would call a subclass's constructor.
        given = with_absolute_paths(self, WorkerSettings)
        given["name"] = worker_name(self.name, self.tls_dir)
        named = WorkerSettings(**given)
        estimator = Configured(self.estimator, self)
        trainer = LocalTrainer(estimator, named, train_data, valid_data, hyperparameters)
        run_blocking(lambda caller: WorkerSession(named, trainer, caller).run())
        return trainer.backend.estimator


def worker_name(name: str | None, tls_dir: str | Path | None) -> str:
    """The certificate is read even beside a `name`, so that the aggregator's is refused here."""
    default = worker_name_in(tls_dir) if tls_dir else socket.gethostname()[:63]
    return name or default
