"""The workers of one process. They take turns on its one training thread."""

import asyncio
import logging
from collections.abc import Coroutine, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sedna_like.data.schema import encoding
from sedna_like.errors import EstimatorError
from sedna_like.federated import worker as worker_module
from sedna_like.federated.cloud import connection as cloud_connection
from sedna_like.federated.cloud import service
from sedna_like.federated.edge import connection, policy, tasks, trainer
from sedna_like.federated.masking import keys
from sedna_like.federated.worker import WorkerSession
from sedna_like.settings.address import Address
from sedna_like.settings.peers import WorkerSettings
from sedna_like.simulation.sharing import EstimatorFactory, SimulatedTrainer
from sedna_like.simulation.workers import SimulatedWorker

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerGroup:
    """The simulated workers that share one process."""

    job: str
    backend: str | None
    state_dir: str | Path | None
    default_state_dir: Path | None
    """Where workers that carry state or use masks keep it, unless `state_dir` is set."""
    settings: Mapping[str, Any]
    """More keywords for each worker, in which {site} stands for its name."""
    workers: list[SimulatedWorker]

    async def work(
        self, aggregator: Address, executor: Executor
    ) -> list[Coroutine[Any, Any, None]]:
        """Return each worker's part in the job."""
        # Not on the event loop, since making a trainer reads the user's data and backend.
        workers = await asyncio.wrap_future(executor.submit(self._trainers, aggregator))
        return [_take_part(*worker, executor) for worker in workers]

    def _trainers(self, aggregator: Address) -> list[tuple[WorkerSettings, SimulatedTrainer]]:
        factories = {id(each.estimator): EstimatorFactory(each.estimator) for each in self.workers}
        workers = []
        for worker in self.workers:
            own: dict[str, Any] = {
                "backend": self.backend,
                "output": worker.output,
                "state_dir": self.state_dir,
            }
            given = {key: _for_site(value, worker.name) for key, value in self.settings.items()}
            settings = WorkerSettings(
                job=self.job, aggregator=str(aggregator), name=worker.name, **own | given
            )
            factory = factories[id(worker.estimator)]
            data = worker.train_data, worker.valid_data, self.default_state_dir
            workers.append((settings, SimulatedTrainer(factory, settings, *data)))
        return workers


def _for_site(value: Any, name: str) -> Any:
    return str(value).replace("{site}", name) if isinstance(value, str | Path) else value


async def _take_part(
    settings: WorkerSettings, worker: SimulatedTrainer, executor: Executor
) -> None:
    try:
        await WorkerSession(settings, worker, executor).run()
    except EstimatorError as error:
        # A job outlives a worker that leaves, but not one that it needs to start or to save.
        if worker.schema is None or settings.output:
            raise
        logger.warning("%s", error)


@contextmanager
def quiet_workers() -> Iterator[None]:
    """Log progress by round rather than by worker, and a warning that all have only once."""
    seen: set[str] = set()

    def is_news(record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING or record.getMessage() in seen:
            return False
        seen.add(record.getMessage())
        return True

    modules = (
        encoding,
        cloud_connection,
        connection,
        keys,
        policy,
        service,
        worker_module,
        tasks,
        trainer,
    )
    loggers = [module.logger for module in modules]
    for each in loggers:
        each.addFilter(is_news)
    try:
        yield
    finally:
        for each in loggers:
            each.removeFilter(is_news)
