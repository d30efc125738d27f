"""The workers of a simulation: making them from `simulate()`'s arguments, and running them."""

import asyncio
import logging
import re
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sedna_like.analyses.base import Analysis
from sedna_like.errors import EstimatorError, InputError, printable
from sedna_like.federated.edge.analysis import AnalysisTrainer
from sedna_like.federated.edge.site_data import is_training_site
from sedna_like.federated.edge.site_record import Code, identify
from sedna_like.federated.edge.trainer import LocalTrainer
from sedna_like.federated.worker import WorkerSession
from sedna_like.settings.address import Address
from sedna_like.settings.checks import check_count
from sedna_like.settings.peers import MAX_WORKERS, WorkerSettings
from sedna_like.settings.policy import Kind, SitePolicy
from sedna_like.simulation.sharing import (
    EstimatorFactory,
    ModelCache,
    SimulatedTasks,
    SimulatedTrainer,
)
from sedna_like.transport.endpoints import Dialer

logger = logging.getLogger(__name__)

Parts = list[Any] | Mapping[Any, Any]

_LOGGERS_OF_EACH_WORKER = tuple(
    f"sedna_like.{name}"
    for name in (
        *("data.schema", "federated.edge", "federated.worker", "federated.masking.keys"),
        *("federated.cloud.connection", "federated.cloud.service", "settings.policy"),
    )
)


@dataclass(frozen=True)
class SimulatedWorker:
    """One worker of a simulation, with its estimator and its data."""

    name: str
    estimator: Any
    train_data: Any
    valid_data: Any
    output: str | Path | None
    code: Code
    """The estimator's name and hash, taken here since its copy in another process has no file."""

    @property
    def trains(self) -> bool:
        return is_training_site(self.train_data, self.valid_data)


def workers_of(
    estimator: Any, train_data: Parts, valid_data: Any, output: str | Path | None
) -> list[SimulatedWorker]:
    """Build one `SimulatedWorker` for each data set in `train_data`, as given to `simulate()`.

    A key that only `valid_data` has gives a worker that only evaluates. Only the first worker is
    given the path `output`, so it alone saves the final model.
    """
    if not isinstance(train_data, list | Mapping):
        raise InputError(
            f"train_data is a {type(train_data).__name__}. Give a list or a dict with one part for "
            "each worker, such as sedna_like.data.partition_evenly((x, y), 10) returns."
        )
    width = len(str(len(train_data)))
    if isinstance(train_data, list):
        train_data = {f"worker-{i:0{width}}": part for i, part in enumerate(train_data, 1)}
    keys = list({**train_data, **(valid_data if isinstance(valid_data, Mapping) else {})})
    check_count(len(keys), "The number of parts", 1, MAX_WORKERS)
    names = _names_from(keys, [f"worker-{i:0{width}}" for i in range(1, len(keys) + 1)])
    parts = [train_data.get(key) for key in keys]
    estimators = _for_each(keys, estimator, "estimator") or [estimator] * len(keys)
    validation = _for_each(keys, valid_data, "valid_data") or _for_first(keys, valid_data)
    for name, given in zip(names, estimators, strict=True):
        if given is None:
            raise InputError(f"Worker '{name}' has no estimator. Give one for each part.")
    codes = {key: identify(each) for key, each in {id(e): e for e in estimators}.items()}
    identified = [codes[id(each)] for each in estimators]
    columns = (names, estimators, parts, validation, _for_first(keys, output), identified)
    return [SimulatedWorker(*row) for row in zip(*columns, strict=True)]


def _names_from(keys: Sequence[Any], numbered: list[str]) -> list[str]:
    """Turn dict keys such as "St Mary's" into valid worker names, numbered if they would clash."""
    names = [re.sub(r"[^A-Za-z0-9._-]+", "-", str(key)).lstrip("._-")[:63] for key in keys]
    if all(names) and len(set(names)) == len(names):
        return names
    return [
        f"{number}-{name}"[:63].rstrip("-") for number, name in zip(numbered, names, strict=True)
    ]


def _for_each(keys: Sequence[Any], given: Any, argument: str) -> list[Any] | None:
    """Convert a per-worker argument of `simulate()` to a list with one value for each worker.

    The list is in the order of `keys`, which identify the workers. `given` may be a list, or a dict
    with those keys. For any other type, return None.
    """
    if isinstance(given, Mapping):
        if strangers := sorted(map(repr, given.keys() - set(keys))):
            raise InputError(
                f"{argument} has the keys {printable(', '.join(strangers))}, which the data has "
                "not. Key both by worker."
            )
        return [given.get(key) for key in keys]
    if isinstance(given, list):
        if len(given) != len(keys):
            raise InputError(
                f"{argument} is a list of {len(given)}, but the data has {len(keys)} parts. "
                "Give one for each part."
            )
        return given
    return None


def _for_first(keys: Sequence[Any], value: Any) -> list[Any]:
    return [value] + [None] * (len(keys) - 1)


@dataclass(frozen=True)
class WorkerGroup:
    """The simulated workers that run in one process, and train one at a time on one thread."""

    job: str
    backend: str | None
    state_dir: str | Path | None
    simulation_folder: Path | None
    """The default folder for the state that simulated workers keep between rounds.

    That includes optimiser and secure aggregation state. It is used if `state_dir` is unset.
    """
    settings: Mapping[str, Any]
    """Keyword arguments of `WorkerSettings` that every simulated worker gets.

    In a string or a path, the text {site} is replaced by the worker's name.
    """
    disclosing: frozenset[str]
    """The names of the workers that disclose their own metrics, although the job has masks."""
    workers: list[SimulatedWorker]

    async def work(self, dialer: Dialer, executor: Executor) -> list[Coroutine[Any, Any, None]]:
        """Return a coroutine per simulated worker, which runs that worker until the job ends."""
        # Not on the event loop, since making a trainer reads the user's data and backend.
        workers = await asyncio.wrap_future(executor.submit(self._trainers, dialer.address))
        cache = ModelCache()
        return [_take_part(*worker, executor, dialer, cache) for worker in workers]

    def _trainers(self, aggregator: Address) -> list[tuple[WorkerSettings, LocalTrainer]]:
        factories = {id(each.estimator): EstimatorFactory(each.estimator) for each in self.workers}
        workers: list[tuple[WorkerSettings, LocalTrainer]] = []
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
            # All sites' data is here already, so their errors may be shown in full.
            shown: list[Kind] = ["errors"]
            shown += ["metrics", "histograms"] if worker.name in self.disclosing else []
            withheld = SitePolicy(settings).withheld
            disclose = (*settings.disclose, *(kind for kind in shown if kind not in withheld))
            settings = replace(settings, disclose=disclose)
            factory = factories[id(worker.estimator)]
            data = worker.train_data, worker.valid_data, self.simulation_folder
            trainer = (
                AnalysisTrainer(
                    worker.estimator, settings, *data, is_counted=bool(settings.state_dir)
                )
                if isinstance(worker.estimator, Analysis)
                else SimulatedTrainer(factory, settings, *data)
            )
            trainer.code = worker.code
            workers.append((settings, trainer))
        return workers


def _for_site(value: Any, name: str) -> Any:
    return str(value).replace("{site}", name) if isinstance(value, str | Path) else value


async def _take_part(
    settings: WorkerSettings,
    worker: LocalTrainer,
    executor: Executor,
    dialer: Dialer,
    cache: ModelCache,
) -> None:
    tasks = SimulatedTasks(settings, worker, executor, cache)
    try:
        await WorkerSession(settings, worker, executor, dialer=dialer, tasks=tasks).run()
    except EstimatorError as error:
        # With a quorum, a job outlives a worker that leaves, unless it needs it to start or save.
        if worker.schema is None or settings.output:
            raise
        logger.warning("%s", error)


@contextmanager
def quiet_workers(*unwanted: str) -> Iterator[None]:
    """Filter the simulated workers' logs during a `with` block.

    Messages below the level WARNING are dropped, and each distinct warning is logged only once,
    unless it is `unwanted`.
    """
    seen = set(unwanted)

    def is_news(record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING or record.getMessage() in seen:
            return False
        seen.add(record.getMessage())
        return True

    names = list(logging.root.manager.loggerDict)
    loggers = [logging.getLogger(n) for n in names if n.startswith(_LOGGERS_OF_EACH_WORKER)]
    for each in loggers:
        each.addFilter(is_news)
    try:
        yield
    finally:
        for each in loggers:
            each.removeFilter(is_news)
