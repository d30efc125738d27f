"""The workers of one process. They take turns on its one training thread."""

import logging
from collections.abc import Coroutine, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sedna_like.data.schema import encoding
from sedna_like.errors import EstimatorError
from sedna_like.federated.cloud import service
from sedna_like.federated.edge import link, memory, participation, site, tasks
from sedna_like.settings.address import Address
from sedna_like.settings.peers import WorkerSettings
from sedna_like.simulation.members import Member
from sedna_like.simulation.sharing import Prototype, SimulatedSite

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Crew:
    job: str
    backend: str | None
    state_dir: str | Path | None
    members: list[Member]

    def work(self, aggregator: Address, executor: Executor) -> list[Coroutine[Any, Any, None]]:
        """Return each worker's part in the job."""
        prototypes = {id(member.estimator): Prototype(member.estimator) for member in self.members}
        workers = []
        for member in self.members:
            settings = WorkerSettings(
                job=self.job,
                aggregator=str(aggregator),
                name=member.name,
                backend=self.backend,
                output=member.output,
                state_dir=self.state_dir,
            )
            prototype = prototypes[id(member.estimator)]
            data = member.train_data, member.valid_data
            workers.append((settings, SimulatedSite(prototype, settings, *data)))
        return [_take_part(*worker, executor) for worker in workers]


async def _take_part(settings: WorkerSettings, site: SimulatedSite, executor: Executor) -> None:
    try:
        await participation.Participation(settings, site, executor).run()
    except EstimatorError as error:
        # A job outlives a worker that leaves, but not one that it needs to start or to save.
        if site.schema is None or settings.output:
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

    modules = encoding, link, memory, participation, service, site, tasks
    loggers = [module.logger for module in modules]
    for each in loggers:
        each.addFilter(is_news)
    try:
        yield
    finally:
        for each in loggers:
            each.removeFilter(is_news)
