"""Run an aggregator beside its workers, and end the job when waiting cannot help."""

import asyncio
import sys
import time
from concurrent.futures import Executor
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

from sedna_like.errors import InputError, JobError
from sedna_like.federated.aggregator import Aggregator, listening
from sedna_like.federated.cloud.driver import Driver
from sedna_like.federated.logic.state import JobState
from sedna_like.monitoring import show_progress
from sedna_like.settings import check_count
from sedna_like.simulation.crew import Crew, quiet_workers
from sedna_like.simulation.members import Parts, members_of
from sedna_like.simulation.processes import run_in_process
from sedna_like.storage import Checkpoint
from sedna_like.transport.loop import first_of, run_blocking

MAX_PROCESSES = 256
WATCH_SECONDS = 0.25
SPARE_FILES = 200
# Workers take turns on a process, so a deadline would make the result depend on its speed.
NO_DEADLINE_SECONDS = 365 * 86_400


def simulate(
    estimator: Any,
    train_data: Parts,
    valid_data: Any = None,
    *,
    processes: int = 1,
    backend: str | None = None,
    output: str | Path | None = None,
    **settings: Any,
) -> Checkpoint:
    """Run a job with one worker for each part of `train_data`, and return its last round.

    Called again with the same store and job, it goes on from the last stored round.

    Args:
        estimator: As for `EdgeWorker`, or "file.py:Name". A list or a dict gives each worker its
            own. An instance is copied, so it stays as it is.
        train_data: A list of parts, or a dict from a worker's name to its part.
        valid_data: Parts as for `train_data`, or one data set, which the first worker evaluates.
        processes: How many processes share the workers. With 1, they run in this one.
        backend: As for `EdgeWorker`.
        output: Where to save the final model.
        settings: The keywords of `Aggregator`, such as `job`, `rounds` and `hyperparameters`.
    """
    check_count(processes, "processes", 1, MAX_PROCESSES)
    members = members_of(estimator, train_data, valid_data, output)
    aggregator = _aggregator_of(settings, len(members))
    _allow_open_files(2 * len(members) + SPARE_FILES)
    crews = [
        Crew(aggregator.job, backend, members[first::processes])
        for first in range(min(processes, len(members)))
    ]
    show_progress()
    with quiet_workers():
        return run_blocking(lambda caller: _run(aggregator, crews, caller))


def _aggregator_of(settings: dict[str, Any], workers: int) -> Aggregator:
    known = {field.name for field in fields(Aggregator)} - {"listen", "tls_dir", "insecure"}
    for name in settings.keys() - known:
        raise InputError(
            f"simulate() has no setting {name!r}. Choose from {', '.join(sorted(known))}."
        )
    if settings.get("workers", workers) != workers:
        raise InputError(
            f"workers is {settings['workers']!r}, but train_data has {workers} parts. "
            "Leave workers out: each part gets one."
        )
    defaults = {"listen": "127.0.0.1:0", "workers": workers, "round_timeout": NO_DEADLINE_SECONDS}
    return Aggregator(**defaults | settings)


def _allow_open_files(count: int) -> None:
    """Each worker's connection has two ends, and a shell's usual limit is 256 or 1,024."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < count:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (count, hard))
        except (ValueError, OSError):
            raise InputError(
                f"These workers need {count:,} open files, but the system allows {hard:,}. "
                "Simulate fewer workers, or raise the limit that `ulimit -Hn` shows."
            ) from None


async def _run(aggregator: Aggregator, crews: list[Crew], caller: Executor) -> Checkpoint:
    async with listening(aggregator, caller) as (address, driver):
        if len(crews) == 1:
            work = crews[0].work(address, caller)
        else:
            work = [run_in_process(crew, address, len(crews)) for crew in crews]
        tasks = [asyncio.create_task(coroutine) for coroutine in work]
        try:
            await first_of(_drive(driver), _watch(driver._state), _all_of(tasks))
        finally:
            # Only now that the driver has stopped: it would close a round without those who leave.
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        if driver._state.release is None:
            raise _stuck(driver._state)
        return driver._checkpoint()


async def _drive(driver: Driver) -> None:
    """The workers end a simulation: once they have the final model, nobody else will come."""
    await driver.run()
    await asyncio.Future()


async def _watch(state: JobState) -> NoReturn:
    """A deployed job waits for its workers to be mended, but nobody can mend these."""
    while True:
        await asyncio.sleep(WATCH_SECONDS)
        poll = state.training
        if state.is_stuck and poll and not poll.awaited(state.roster, time.monotonic()):
            raise _stuck(state)


async def _all_of(tasks: list[asyncio.Task[None]]) -> None:
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
    for task in tasks:
        if task in done:
            task.result()


def _stuck(state: JobState) -> JobError:
    return JobError(
        f"The simulation cannot go on. {state.summary(time.monotonic())} "
        "Fix the cause, and run it again to resume."
    )
