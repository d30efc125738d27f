"""Run a group of simulated workers in a child process.

`multiprocessing` would fork gRPC's and TensorFlow's threads, or else run the user's script again.
So a fresh interpreter gets the group from cloudpickle, which also carries what a notebook or
`__main__` defines. These pickles cross only the pipes between a simulation and its own children.
"""

import asyncio
import os
import pickle
import sys
import threading
import time
import traceback
from concurrent.futures import Executor
from contextlib import suppress
from typing import NoReturn

import cloudpickle  # type: ignore[import-untyped]

from sedna_like.errors import InputError, JobError, SednaLikeError
from sedna_like.monitoring import show_progress
from sedna_like.settings.address import Address
from sedna_like.simulation.workers import WorkerGroup, quiet_workers
from sedna_like.transport.endpoints import Dialer
from sedna_like.transport.loop import in_background, run_blocking

_THREAD_SETTINGS = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS")
_REMEDY = "Give a class or a function, with data in arrays, or use processes=1."


class ChildTraceback(Exception):
    """An exception that carries, as text, the traceback of an error in a child process.

    Text is used because the original exception's class may not be importable in the parent process.
    """


async def run_in_process(group: WorkerGroup, aggregator: Address, processes: int) -> None:
    """Run a group of simulated workers in a child process, and re-raise any error from it.

    The machine's cores are divided among `processes` such children.
    """
    try:
        pickled = await in_background(cloudpickle.dumps, (group, aggregator))
    except Exception as error:
        raise InputError(
            f"Cannot send the estimator and its data to another process: {error}. {_REMEDY}"
        ) from error
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=_environment(processes),
        # Ctrl-C is for the parent, which stops the aggregator before any worker.
        start_new_session=True,
    )
    assert child.stdin and child.stdout
    try:
        child.stdin.write(pickled)
        del pickled
        failure = await child.stdout.read()
        await child.wait()
    finally:
        if child.returncode is None:
            with suppress(ProcessLookupError):
                child.kill()
        await child.wait()
    if failure:
        raised, cause = pickle.loads(failure)
        raise raised from (ChildTraceback(cause) if cause else None)
    if child.returncode:
        raise JobError(
            f"The process of worker '{group.workers[0].name}' ended with status "
            f"{child.returncode}. If memory ran out, use fewer processes. Run the simulation again "
            "to resume."
        )


def _environment(processes: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    threads = dict.fromkeys(_THREAD_SETTINGS, str(max(1, cores // processes)))
    return threads | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(p or "." for p in sys.path)}


def serve() -> NoReturn:
    """Run simulated workers in a child process, as its entry point, and then exit.

    The pickled workers are read from stdin. A `SednaLikeError` is pickled to stdout, for the
    parent.
    """
    outcome = os.fdopen(os.dup(1), "wb")
    # What an estimator prints must not mix with the outcome.
    os.dup2(2, 1)
    show_progress()
    failure = b""
    try:
        _run_group()
    except SednaLikeError as error:
        cause = traceback.format_exception(error.__cause__) if error.__cause__ else ()
        failure = pickle.dumps((error, "".join(("\n", *cause)).rstrip()))
    sys.stdout.flush()
    outcome.write(failure)
    outcome.flush()
    # Tearing TensorFlow down takes a second, and nothing here is left to save.
    os._exit(0)


def _run_group() -> None:
    try:
        group, aggregator = pickle.load(sys.stdin.buffer)
    except Exception as error:
        raise InputError(
            f"Cannot rebuild the estimator and its data in another process: {error}. {_REMEDY}"
        ) from error
    threading.Thread(target=_end_with_parent, daemon=True).start()

    async def work(caller: Executor) -> None:
        await asyncio.gather(*await group.work(Dialer(str(aggregator), None, False), caller))

    with quiet_workers():
        run_blocking(work)


def _end_with_parent() -> None:
    """Block until the parent process has gone, and then exit this child process.

    It waits for stdin, a pipe from the parent, which closes even if the parent is killed.
    """
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        # There, loading SciPy's libraries would wait for good behind a pending read of stdin.
        with suppress(OSError):
            while True:
                _winapi.PeekNamedPipe(msvcrt.get_osfhandle(0))
                time.sleep(0.5)
    else:
        os.read(0, 1)
    os._exit(1)
