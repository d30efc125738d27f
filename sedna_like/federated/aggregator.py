"""The cloud side of a job."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Executor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from sedna_like.errors import InputError, SednaLikeError
from sedna_like.federated.cloud.archive import Archive
from sedna_like.federated.cloud.driver import Driver
from sedna_like.federated.cloud.hub import Hub
from sedna_like.federated.cloud.metrics import AggregatorMetrics
from sedna_like.federated.cloud.service import FederationService
from sedna_like.federated.logic.state import JobState
from sedna_like.monitoring import serving_metrics, show_progress
from sedna_like.settings import Address, AggregatorSettings
from sedna_like.storage import Checkpoint
from sedna_like.storage.stored_weights import read_weights
from sedna_like.strategies import Strategy
from sedna_like.strategies.catalogue import create_strategy
from sedna_like.transport.endpoints import Listener
from sedna_like.transport.loop import in_background, run_blocking
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.layout import Array, Layout, is_float

logger = logging.getLogger(__name__)

FAREWELL_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class Aggregator(AggregatorSettings):
    """Runs a job's rounds, and stores each before any worker sees it.

    The keywords are those of `sedna-like aggregator --help`, and the ones below. Started again
    with the same store and job, it goes on from the last stored round.
    """

    strategy: str | Strategy = "fedavg"  # type: ignore[assignment]
    """A name, or a `Strategy`."""
    initial_model: str | Path | Checkpoint | Sequence[Array] | None = field(  # type: ignore[assignment]
        default=None, repr=False
    )
    """A location as for the command, a `Checkpoint`, or a list of arrays."""
    after_round: Callable[[Checkpoint], object] | None = None
    """Called on the thread of `run()`, once each round is stored and evaluated."""

    def run(self) -> Checkpoint:
        """Block until the job has ended, and return its last round."""
        show_progress()

        async def run_job(caller: Executor) -> Checkpoint:
            async with listening(self, caller) as (_, driver):
                return await driver.run()

        return run_blocking(run_job)


@asynccontextmanager
async def listening(job: Aggregator, caller: Executor) -> AsyncIterator[tuple[Address, Driver]]:
    """Check all that can be checked before training, and then let workers in."""
    listener = Listener(job.listen, job.tls_dir, job.insecure)
    strategy = _strategy_of(job)
    initial = await in_background(_initial_weights, job)
    metrics = AggregatorMetrics()
    metrics.rounds.set(job.rounds)
    archive = Archive(job, metrics)
    hub = Hub(JobState(job, time.monotonic(), Layout.of(initial) if initial else None), metrics)

    async def after_round(checkpoint: Checkpoint) -> None:
        assert job.after_round is not None
        # A copy: these arrays are the ones that workers are being sent.
        checkpoint = replace(checkpoint, weights=[array.copy() for array in checkpoint.weights])
        await asyncio.wrap_future(caller.submit(job.after_round, checkpoint))

    driver = Driver(hub, archive, strategy, initial, after_round if job.after_round else None)
    del initial
    async with AsyncExitStack() as stack:
        stack.callback(hub.staging.close)
        if job.metrics_listen:
            stack.enter_context(
                serving_metrics(metrics.registry, *Address.parse(job.metrics_listen))
            )
        await archive.open()
        await driver.resume()
        server, address = listener.open()
        await FederationService(hub, listener).add_to(server)
        await server.start()
        stack.push_async_callback(server.stop, None)
        logger.info("Job '%s' is listening on %s.", job.job, address)
        try:
            yield address, driver
        except InputError as error:
            # Workers outwait any other end, because the job can be resumed.
            await _dismiss_workers(hub, error)
            raise


async def _dismiss_workers(hub: Hub, error: SednaLikeError) -> None:
    refusal = pb.Refusal(reason=f"The aggregator has stopped: {error}", job_failed=True)
    for connection in hub.connections.values():
        connection.send(pb.AggregatorMessage(refusal=refusal))
    with suppress(TimeoutError):
        async with asyncio.timeout(FAREWELL_SECONDS):
            while hub.connections:
                hub.changed.clear()
                await hub.changed.wait()


def _strategy_of(job: Aggregator) -> Strategy:
    if isinstance(job.strategy, str):
        return create_strategy(job.strategy, {})
    if isinstance(job.strategy, type) or not isinstance(job.strategy, Strategy):
        raise InputError(
            f"strategy is {job.strategy!r}. Give a name, or an object with combine(block)."
        )
    return job.strategy


def _initial_weights(job: Aggregator) -> list[Array] | None:
    model = job.initial_model
    if model is None:
        return None
    if isinstance(model, str | Path):
        model = read_weights(model)
    elif isinstance(model, Checkpoint):
        model = model.weights
    elif not isinstance(model, list | tuple) or not model:
        raise InputError(
            f"initial_model is a {type(model).__name__} that gives no weights. Give a list of "
            "arrays, a Checkpoint, a .safetensors file or STORE/JOB."
        )
    weights = [np.asarray(tensor) for tensor in model]
    for position, tensor in enumerate(weights):
        if is_float(tensor.dtype.name) and not np.isfinite(tensor).all():
            raise InputError(
                f"Tensor {position} of initial_model holds NaN or infinity. Give a finite model."
            )
    return weights
