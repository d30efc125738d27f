"""The edge side of a job."""

from dataclasses import dataclass
from typing import Any

from sedna_like.backend.selection import Configured
from sedna_like.backend.settings import BackendSettings
from sedna_like.federated.edge.participation import Participation
from sedna_like.federated.edge.site import Site
from sedna_like.monitoring import show_progress
from sedna_like.settings import WorkerSettings
from sedna_like.transport.loop import run_blocking


@dataclass(frozen=True)
class EdgeWorker(BackendSettings, WorkerSettings):
    """Trains an estimator on this site's data, which never leaves the site.

    The keywords are the settings of `sedna-like worker --help`.
    """

    estimator: Any
    """A class, an instance, a function that makes one, a compiled Keras model, or a backend."""

    def __post_init__(self) -> None:
        WorkerSettings.__post_init__(self)
        BackendSettings.__post_init__(self)

    def run(self, train_data: Any, valid_data: Any = None, **hyperparameters: Any) -> Any:
        """Block until the job has ended, and return the estimator with the final global model."""
        show_progress()
        site = Site(Configured(self.estimator, self), self, train_data, valid_data, hyperparameters)
        run_blocking(lambda caller: Participation(self, site, caller).run())
        return site.backend.estimator
