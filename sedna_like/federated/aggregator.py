"""The cloud side of a job."""

import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sedna_like.catalog.references import open_model
from sedna_like.data import Schema
from sedna_like.data.schema.agreement import read_declaration
from sedna_like.data.schema.encoding import with_classes
from sedna_like.errors import InputError, printable
from sedna_like.federated.cloud.coordinator import Coordinator
from sedna_like.federated.cloud.service import FederationService
from sedna_like.federated.cloud.user_code import UserCode
from sedna_like.monitoring import serving_metrics, show_progress
from sedna_like.settings.address import Address
from sedna_like.settings.peers import AggregatorSettings, Feature, check_compatible
from sedna_like.storage.checkpoints import Checkpoint
from sedna_like.strategies import Strategy
from sedna_like.transport.certificates import jobs_of
from sedna_like.transport.endpoints import Listener
from sedna_like.transport.loop import in_background, run_blocking
from sedna_like.weights.layout import Array

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Aggregator(AggregatorSettings):
    """Runs a job's rounds, and stores each before any worker sees it.

    The keywords are also the flags of `sedna-like aggregator`. Constructing it opens no
    connection. Run again with the same store and job, it goes on from the last stored round.
    """

    strategy: str | Strategy = "fedavg"  # type: ignore[assignment]
    """How updates are combined: a `Strategy`, a name such as "fedadam", or "file.py:Name"."""
    initial_model: str | Path | Checkpoint | Sequence[Array] | None = field(  # type: ignore[assignment]
        default=None, repr=False
    )
    """The starting model: a list of arrays, a `Checkpoint`, a model's file, another job as
    STORE/JOB[@ROUND], or a stored model as MODELS/NAME[@VERSION]. By default, the weights of the
    first worker by name."""
    schema: str | Path | Schema | None = None  # type: ignore[assignment]
    """The job's columns, categories, classes and scaling: a `Schema`, a .toml file, or a model's
    file or STORE/JOB that has them. By default those of `initial_model`, else the sites'."""
    hyperparameters: str | Mapping[str, Any] | Callable[[int], Mapping[str, Any]] | None = None  # type: ignore[assignment]
    """For the workers' `train`, overriding their own: a dict, or a function of the round."""
    after_round: str | Callable[[Checkpoint], object] | None = None  # type: ignore[assignment]
    """Called with each round's `Checkpoint` once it is evaluated, on the thread of `run()`."""

    def run(self) -> Checkpoint:
        """Block until the job has ended, and return its last round. Any thread may call this."""
        show_progress()

        async def run_job(caller: Executor) -> Checkpoint:
            async with listening(self, caller) as (_, coordinator):
                return await coordinator.run()

        return run_blocking(run_job)


@asynccontextmanager
async def listening(
    job: Aggregator, caller: Executor, *, lingers: bool = True
) -> AsyncIterator[tuple[Address, Coordinator]]:
    """Check all that can be checked before training, and then let workers in.

    With `lingers`, a job that is finished already serves its model for `lost_after`.
    """
    listener = Listener(job.listen, job.tls_dir, job.insecure)
    if listener.certificate and (jobs := jobs_of(listener.certificate)) and job.job not in jobs:
        logger.warning(
            "The certificate in %s is for job '%s', whose workers cannot join '%s'. Check --job.",
            job.tls_dir,
            printable(", ".join(jobs)),
            job.job,
        )
    code = await in_background(
        UserCode, job.strategy, job.initial_model, job.hyperparameters, job.after_round
    )
    check_compatible(features := _features_of(job, code))
    # The settings check the size of a round against the strategy, once they hold the object.
    job = replace(job, strategy=code.strategy)
    coordinator = Coordinator(job, code, caller, await in_background(_declared_schema, job, code))
    async with AsyncExitStack() as stack:
        stack.callback(coordinator.receiver.close)
        expiry = listener.certificate_expires_at
        stack.enter_context(
            serving_metrics(coordinator.metrics.registry, job.metrics_listen, expiry)
        )
        await coordinator.resume(lingers=lingers)
        service = FederationService(coordinator, listener, features)
        address = await stack.enter_async_context(service.serving())
        try:
            yield address, coordinator
        except InputError as error:
            # Workers wait out any other end, because the job can be resumed.
            if coordinator.state.stored_round is None:
                await coordinator.dismiss_workers(f"The aggregator has stopped: {error}")
            raise


def _declared_schema(job: Aggregator, code: UserCode) -> Schema:
    """Return the parts of the schema that are not the sites' to decide."""
    schema = code.initial_schema if job.schema is None else _given_schema(job.schema)
    if job.standardize and job.schema is None and schema.columns and not schema.mean:
        logger.warning("initial_model was trained without standardize, so its inputs will change.")
    return with_classes(schema, tuple(job.classes))


def _given_schema(setting: str | Path | Schema) -> Schema:
    """Return the schema that the setting `schema` is, declares in TOML, or takes from a model."""
    if isinstance(setting, Schema):
        return setting
    if str(setting).lower().endswith(".toml"):
        return read_declaration(str(setting))
    if (schema := open_model(setting).schema) == Schema():
        raise InputError(
            f"schema is {setting!r}, where there is none. Give a .toml file, a job as STORE/JOB, "
            "or a model's file with its record FILE.json beside it."
        )
    return schema


def _features_of(job: AggregatorSettings, code: UserCode) -> set[Feature]:
    in_use = {
        Feature.SECURE_AGGREGATION: job.secure_aggregation,
        Feature.SITE_PRIVACY: job.site_epsilon,
        Feature.ASYNCHRONOUS: job.buffer_size,
        Feature.COMPRESSION: job.compression,
    }
    return code.features | {feature for feature, setting in in_use.items() if setting}
