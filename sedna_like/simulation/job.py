"""`simulate()`, which runs an aggregator and all of its workers on this machine."""

import asyncio
import gc
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from sedna_like.analyses.base import Analysis, is_analysis
from sedna_like.data.source import DataSource, as_source, without_sample_weights
from sedna_like.errors import InputError, JobError
from sedna_like.federated.aggregator import Aggregator, listening
from sedna_like.federated.cloud.analysis import analysis_with, with_analysis
from sedna_like.federated.logic.rounds import (
    ClosedRound,
    Phase,
    TaskKind,
    check_round_size,
    format_reasons,
)
from sedna_like.federated.logic.state import JobState
from sedna_like.federated.masking.keys import UNSIGNED_WARNING
from sedna_like.monitoring import progress_bar, show_progress
from sedna_like.settings.checks import check_count
from sedna_like.settings.peers import WorkerSettings, for_training
from sedna_like.settings.policy import SMALLEST_GROUP, PolicySettings, SitePolicy
from sedna_like.simulation.baselines import check_comparable, with_baselines
from sedna_like.simulation.fingerprint import check_stored_job, check_unverified_job, fingerprint
from sedna_like.simulation.processes import run_in_process
from sedna_like.simulation.streams import MemoryDialer
from sedna_like.simulation.workers import SimulatedWorker, WorkerGroup, quiet_workers, workers_of
from sedna_like.storage.checkpoints import Checkpoint
from sedna_like.storage.store import FolderStore, open_store
from sedna_like.transport.endpoints import allow_connections
from sedna_like.transport.loop import first_of, run_blocking

MAX_PROCESSES = 256
LEAVING_SECONDS = 3.0
"""How long a failed simulation waits for a worker that has left it to raise its own error."""
WATCH_SECONDS = 0.25
NETWORK_SETTINGS = ("listen", "tls_dir", "insecure")
_DECIDED = {*NETWORK_SETTINGS, "metrics_listen", "job", "aggregator", "name"}
# Workers take turns on a process, so a deadline would make the result depend on its speed.
NO_DEADLINE_SECONDS = 365 * 86_400
_AFTER_A_FAILURE = "Fix the cause, and run it again."


def simulate(
    estimator: Any,
    train_data: list[Any] | Mapping[Any, Any],
    valid_data: Any = None,
    *,
    processes: int = 1,
    backend: str | None = None,
    output: str | Path | None = None,
    state_dir: str | Path | None = None,
    worker_settings: Mapping[str, Any] | None = None,
    baselines: bool = False,
    **settings: Any,
) -> Checkpoint:
    """Run a whole federated job on this machine, and return the checkpoint of its last round.

    There is one simulated worker for each data set in `train_data`. If the job is already in the
    store, it resumes from the last stored round, or raises `InputError` if the data, the estimator
    or the settings have changed. If a site fails in a round, `JobError` is raised, unless `quorum`
    says how many sites are enough.

    Args:
        estimator: An estimator class, an instance, a function that makes one, a compiled Keras
            model, a backend, or "file.py:Name". A list or a dict gives each worker its own. An
            instance is copied, so it stays as it is. An analysis, such as `Regression()`, can take
            the estimator's place, and its result is then the checkpoint's `table`.
        train_data: The workers' training data sets, as a list or as a dict keyed by worker name.
        valid_data: The workers' validation data sets, given like `train_data`, or a single data
            set, which the first worker evaluates. In a dict, a name that `train_data` lacks is a
            site that only evaluates.
        processes: How many processes share the workers. With 1, they run in this one.
        backend: The ML framework backend, by name or as "file.py:Name". By default, the one that
            supports the estimator.
        output: Where to save the final model.
        state_dir: The folder in which workers keep their unshared layers and optimiser state, for a
            resumed job. By default, the path of `store` with "-state" appended.
        worker_settings: Keywords of `EdgeWorker` for every worker, such as `min_count`. In string
            values, {site} stands for the worker's name.
        baselines: For comparison, also train a model on each site alone and one on all rows pooled,
            for the same number of rounds. Their metrics are in the result's `baselines`, and in the
            report.
        settings: The keywords of `Aggregator`, such as `job`, `rounds` and `hyperparameters`,
            except `listen`, `tls_dir` and `insecure`. `workers` is the number of sites,
            and rounds have no deadline unless `round_timeout` is given.
    """
    check_count(processes, "processes", 1, MAX_PROCESSES)
    if is_analysis(estimator) or settings.get("analysis") is not None:
        estimator = _analysis_of(estimator, settings)
        settings |= {"analysis": estimator, "hyperparameters": None}
    workers = workers_of(estimator, train_data, valid_data, output)
    aggregator = with_analysis(_aggregator_of(settings, len(train_data), len(workers)))
    if baselines and aggregator.analysis:
        raise InputError("An analysis equals that of the pooled rows. Leave out baselines.")
    if baselines:
        check_comparable(workers)
    if processes > 1 and (allowed := allow_connections(len(workers))) < len(workers):
        raise InputError(
            f"The system's limit of open files allows {allowed:,} workers, and these are "
            f"{len(workers):,}. Use processes=1, or raise the limit that `ulimit -Hn` shows."
        )
    shared = dict(worker_settings or {})
    _check_names(shared, "worker_settings", WorkerSettings, _DECIDED)
    show_progress()
    inputs = fingerprint(aggregator, workers, {"backend": backend} | shared)
    why_unverified = check_stored_job(aggregator, inputs)
    state = state_dir, _state_dir_beside(aggregator.store)
    is_masked = aggregator.secure_aggregation
    disclosing = _disclosing(workers, shared, baselines) if is_masked else frozenset()
    if aggregator.analysis and sum(worker.trains for worker in workers) < SMALLEST_GROUP:
        shared = _with_disclosed_statistics(shared)
    # An analysis turns masks on by itself, and a simulation has no certificates to sign them.
    unwanted = [UNSIGNED_WARNING] * bool(aggregator.analysis)
    with quiet_workers(*unwanted), progress_bar(f"Simulating '{aggregator.job}'") as show:
        groups = [
            WorkerGroup(
                aggregator.job, backend, *state, shared, disclosing, workers[first::processes]
            )
            for first in range(min(processes, len(workers)))
        ]
        last = run_blocking(partial(_run, aggregator, inputs, why_unverified, groups, show))
    return with_baselines(last, aggregator, workers, backend) if baselines else last


def _analysis_of(estimator: Any, settings: Mapping[str, Any]) -> Analysis:
    """Return the analysis that is given either in the estimator's place or as `analysis`."""
    if estimator is not None and settings.get("analysis") is not None:
        raise InputError("Give an estimator or an analysis, but not both.")
    given = settings["analysis"] if estimator is None else estimator
    return analysis_with(given, settings.get("hyperparameters"))


def _with_disclosed_statistics(shared: dict[str, Any]) -> dict[str, Any]:
    """Return the workers' settings for an analysis of too few sites for masks."""
    policy = PolicySettings(**{key: shared[key] for key in {"withhold", "disclose"} & {*shared}})
    if "statistics" in policy.withhold:
        return shared
    return shared | {"disclose": (*policy.disclose, "statistics")}


def _disclosing(
    workers: list[SimulatedWorker], shared: Mapping[str, Any], has_baselines: bool
) -> frozenset[str]:
    """Return the workers of a masked simulation whose own metrics must be seen for it to work.

    They are the evaluating workers, if baselines compare the models at each site, or if too few
    have enough rows for a masked sum under the `shared` settings. A single other worker joins them,
    since no sum could hide its training metrics.
    """
    limits = PolicySettings(**{key: shared[key] for key in {"min_count", "min_peers"} & {*shared}})
    valid = {each.name: each.valid_data for each in workers if each.valid_data is not None}
    floor = SitePolicy(limits).floor
    sources = (without_sample_weights(as_source(data)) for data in valid.values())
    too_small = sum(isinstance(rows, DataSource) and len(rows) < floor for rows in sources)
    if len(valid) - too_small > limits.min_peers and not has_baselines:
        return frozenset()
    everyone, evaluators = frozenset(each.name for each in workers), frozenset(valid)
    return everyone if len(everyone - evaluators) == 1 else evaluators


def _state_dir_beside(store: str | Path) -> Path | None:
    """Return the default folder for simulated workers' state: the store's path plus "-state".

    Return None if the checkpoint store is in S3. The folder is outside the store because a store
    may be shared, and so must not hold a site's private state.
    """
    opened = open_store(store)
    return Path(f"{opened.root.resolve()}-state") if isinstance(opened, FolderStore) else None


def _aggregator_of(settings: dict[str, Any], parts: int, workers: int) -> Aggregator:
    _check_names(settings, "simulate()", Aggregator, NETWORK_SETTINGS)
    if settings.get("workers", parts) not in (parts, workers):
        raise InputError(
            f"workers is {settings['workers']!r}, but train_data has {parts} parts. "
            "Leave workers out: each part gets one."
        )
    defaults = {"listen": "127.0.0.1:0", "round_timeout": NO_DEADLINE_SECONDS}
    keywords: dict[str, Any] = defaults | settings | {"workers": workers}
    return Aggregator(**keywords)


def _check_names(given: Iterable[str], owner: str, kind: Any, decided: Iterable[str]) -> None:
    known = {field.name for field in fields(kind)} - set(decided)
    if unknown := sorted(set(given) - known):
        raise InputError(
            f"{owner} has no setting {unknown[0]!r}. Choose from {', '.join(sorted(known))}."
        )


async def _run(
    aggregator: Aggregator,
    inputs: dict[str, str],
    why_unverified: str | None,
    groups: list[WorkerGroup],
    show: Callable[..., None],
    caller: Executor,
) -> Checkpoint:
    """Run a simulation's aggregator and workers, and return the checkpoint of the last round.

    If the aggregator or a worker raises an error, the others are cancelled and it is re-raised.
    """
    # A job that was finished already need not wait for stragglers: there are none.
    async with listening(aggregator, caller, lingers=False) as (address, coordinator, service):
        # A deployed job would wait for more sites that train, but none can join a simulation.
        trainers = sum(worker.trains for group in groups for worker in group.workers)
        check_round_size(for_training(coordinator.state.settings, trainers))
        if why_unverified:
            check_unverified_job(why_unverified, coordinator.state)
        coordinator.simulation_inputs = inputs
        if aggregator.quorum is None:
            coordinator.check_round = partial(_check_no_site_failed, aggregator)
        if len(groups) == 1:
            work = await groups[0].work(
                MemoryDialer(str(address), service.handlers["Join"]), caller
            )
        else:
            work = [run_in_process(group, address, len(groups)) for group in groups]
        job = asyncio.create_task(first_of(coordinator.run(), _watch(coordinator.state, show)))
        tasks = [job, *map(asyncio.create_task, work)]
        try:
            with _sparing_collections(coordinator.state):
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
            if job in done and isinstance(job.exception(), JobError):
                # A worker says goodbye before it raises, and its own error has the whole cause.
                done, _ = await asyncio.wait(
                    tasks[1:], timeout=LEAVING_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
            for task in filter(done.__contains__, tasks):
                task.result()
            return job.result()
        finally:
            # The coordinator first, or it would close a round without the workers that leave.
            for batch in (tasks[:1], tasks[1:]):
                for task in batch:
                    task.cancel()
                await asyncio.gather(*batch, return_exceptions=True)


def _check_no_site_failed(job: Aggregator, closed: ClosedRound) -> None:
    """Raise `JobError` if any simulated site failed or timed out in the round that has just ended.

    The error stops the simulation before that round is stored.
    """
    # Buffered rounds leave out stale updates by design.
    failed = closed.rejected | ({} if job.buffer_size else closed.absent)
    # A site that gives no starting weights yields to the next, and the job loses none of its rows.
    if failed and closed.kind != TaskKind.INITIALIZE:
        work = "The evaluation of round" if closed.kind == TaskKind.EVALUATE else "Round"
        raise JobError(
            f"The simulation cannot go on. {work} {closed.number} would leave out sites that "
            f"failed{format_reasons(failed)}. {_AFTER_A_FAILURE} To study a job that goes "
            "on without some sites, give quorum."
        )


async def _watch(state: JobState, show: Callable[..., None]) -> Checkpoint:
    """Poll a simulated job, and raise `JobError` once too few workers are left for its quorum.

    A deployed job would wait for more workers instead, but none can join a simulation. `show`
    updates the progress bar.
    """
    while True:
        await asyncio.sleep(WATCH_SECONDS)
        if stored := state.stored_round:
            title = f"Round {stored} of {state.last_round} is done"
            show(description=title, completed=stored, total=state.last_round)
        if state.is_hopeless(now := time.monotonic()):
            summary = state.status(now).summary
            raise JobError(f"The simulation cannot go on. {summary} {_AFTER_A_FAILURE}")


@contextmanager
def _sparing_collections(state: JobState) -> Iterator[None]:
    """Keep Python's garbage collector from visiting the workers' objects again and again.

    Each worker has hundreds, which last until the job ends. So whatever survives a full collection
    while workers join or leave is hidden from later ones, until the `with` block ends.
    """

    def freeze(step: str, details: dict[str, int]) -> None:
        is_full = step == "stop" and details["generation"] == 2
        if is_full and state.phase in (Phase.JOINING, Phase.RELEASING):
            gc.freeze()

    with ExitStack() as stack:
        if not gc.get_freeze_count():  # What the user has frozen must stay so.
            stack.callback(gc.unfreeze)
            gc.callbacks.append(freeze)
            stack.callback(gc.callbacks.remove, freeze)
        yield
