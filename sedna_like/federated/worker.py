"""The worker, which runs at a site: it joins a job, and stays connected until the job has ended."""

import asyncio
import logging
import secrets
import socket
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import grpc
import msgspec

from sedna_like.analyses.base import Analysis, create_analysis, is_analysis
from sedna_like.backend.selection import Configured
from sedna_like.data import Schema
from sedna_like.errors import (
    EstimatorError,
    InputError,
    JobError,
    SetupError,
    UnavailableError,
    printable,
)
from sedna_like.federated.edge.analysis import AnalysisTrainer
from sedna_like.federated.edge.connection import AggregatorConnection, ModelFetcher, WorkerMetrics
from sedna_like.federated.edge.outbound import STOPPED, OutboundFilter
from sedna_like.federated.edge.outbound_table import outbound_summary, outbound_table
from sedna_like.federated.edge.site_data import SiteData
from sedna_like.federated.edge.site_record import identify
from sedna_like.federated.edge.tasks import TaskRunner
from sedna_like.federated.edge.terms import Terms
from sedna_like.federated.edge.trainer import LocalTrainer
from sedna_like.federated.masking.worker import Masker, QueryMasker
from sedna_like.federated.messages import from_json, layout_from, layout_message, query_from
from sedna_like.federated.queries import AnalysisQuery, Answer, ColumnQuery, MaskedQuery, SumsQuery
from sedna_like.loading import load_object
from sedna_like.monitoring import serving_metrics, show_progress
from sedna_like.privacy.ledger import LedgerError
from sedna_like.retry import Backoff
from sedna_like.settings.backend import BackendSettings, chosen_settings
from sedna_like.settings.checks import with_absolute_paths
from sedna_like.settings.peers import WorkerSettings
from sedna_like.settings.policy import SitePolicy, demands_masking
from sedna_like.transport.credentials import worker_name_in
from sedna_like.transport.endpoints import Dialer
from sedna_like.transport.loop import first_of, run_blocking
from sedna_like.transport.v1 import federation_pb2 as pb

logger = logging.getLogger(__name__)

GOODBYE_SECONDS = 2.0
# A worker that has the final model waits less long, since only its last evaluation can be lost.
FINAL_PATIENCE_SECONDS = 60.0
_SUMMED = ("metrics", "statistics")
"""The kinds of information of which a worker says, as it joins, whether it discloses or withholds
them. The aggregator needs that to tell which sites can be in a masked sum."""


@dataclass(frozen=True)
class EdgeWorker(BackendSettings, WorkerSettings):
    """Trains an estimator on this site's data, which never leaves the site.

    The keywords are also the flags of `sedna-like worker`. Constructing it opens no connection.
    """

    estimator: Any
    """The model to train, as an estimator: an object with methods such as `train`. Give its class,
    an instance, a function that makes one, a compiled Keras model, a backend that wraps one, or
    "file.py:Name". An analysis, such as `Regression()`, can take its place."""

    def __post_init__(self) -> None:
        WorkerSettings.__post_init__(self)
        BackendSettings.__post_init__(self)

    def run(self, train_data: Any = None, valid_data: Any = None, **hyperparameters: Any) -> Any:
        """Block until the job has ended, and return the estimator with the final global model.

        The data is a `DataSource`, an `(x, y)` pair, or anything that the estimator takes. With
        `valid_data`, this site evaluates every round's global model, and with `valid_data` alone it
        does nothing else. The estimator's `train` gets those `hyperparameters` that it names.
        """
        return self._run(train_data, valid_data, hyperparameters)

    def _run(
        self,
        train_data: Any,
        valid_data: Any,
        hyperparameters: dict[str, Any],
        approved: Terms | None = None,
    ) -> Any:
        """Do as `run` does. With the `approved` terms of a hub's job, refuse all other requests."""
        show_progress()
        # dataclasses.replace is not used, because it would call a subclass's constructor.
        given = with_absolute_paths(self, WorkerSettings)
        given["name"] = worker_name(self.name, self.tls_dir)
        named = WorkerSettings(**given)
        estimator = (
            load_object(self.estimator) if isinstance(self.estimator, str) else self.estimator
        )
        trainer: LocalTrainer
        if is_analysis(estimator):
            if for_models := chosen_settings(self):
                raise SetupError(f"An analysis takes no {min(for_models)}. Leave it out.")
            estimator = create_analysis(self.estimator, hyperparameters)
            trainer = AnalysisTrainer(estimator, named, train_data, valid_data)
        else:
            configured = Configured(estimator, self)
            trainer = LocalTrainer(configured, named, train_data, valid_data, hyperparameters)
            trainer.code = identify(self.estimator)
        run_blocking(lambda caller: WorkerSession(named, trainer, caller, approved).run())
        return estimator if is_analysis(estimator) else trainer.backend.estimator


def worker_name(name: str | None, tls_dir: str | Path | None) -> str:
    """Return the worker's name: the given one, or its certificate's, or the host's."""
    # The certificate is read even if there is a name, so that an aggregator's is refused here.
    default = worker_name_in(tls_dir) if tls_dir else socket.gethostname()[:63]
    return name or default


class Session:
    """The base class for a worker's or relay's link to the aggregator: connect, join and leave.

    A worker gives its `data`, and whether it `evaluates`. A relay has no data of its own. The
    workers of a simulation share one `dialer` and one set of `metrics`.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        policy: SitePolicy,
        data: SiteData | None = None,
        *,
        evaluates: bool = True,
        analysis: Analysis | None = None,
        dialer: Dialer | None = None,
        metrics: WorkerMetrics | None = None,
    ) -> None:
        self._settings = settings
        self._dialer = dialer or Dialer(settings.aggregator, settings.tls_dir, settings.insecure)
        table = outbound_table(policy, data, evaluates=evaluates, analysis=analysis)
        self._outbound, self._sends = OutboundFilter(policy, table), outbound_summary(table)
        self._metrics = metrics or WorkerMetrics()
        self._instance = secrets.token_hex(8)
        self._backoff = Backoff(settings.give_up_after)
        self._has_joined = False

    async def _work(self, connection: AggregatorConnection) -> None:
        """Join the job on a new connection, and do its tasks until it has ended."""
        raise NotImplementedError

    async def _connect(self) -> None:
        async with self._dialer.dial(self._backoff.give_up_after) as channel:
            label = f"Job '{self._settings.job}'"
            connection = AggregatorConnection(channel, self._outbound, label, self._metrics)
            work = asyncio.create_task(
                first_of(self._work_and_leave(connection), connection.listen(), connection.report())
            )
            try:
                # Shielded, because cancelling a read would end the stream before the goodbye.
                await asyncio.shield(work)
            except grpc.aio.AioRpcError as error:
                raise self._dialer.explain(error, has_met=self._has_joined) from error
            except asyncio.CancelledError:
                await self._leave(connection, STOPPED)
                raise
            finally:
                work.cancel()
                await asyncio.gather(work, return_exceptions=True)
                self._metrics.connected.set(0)
                if connection.was_useful():
                    self._backoff.reset()

    async def _work_and_leave(self, connection: AggregatorConnection) -> None:
        try:
            await self._work(connection)
        except (EstimatorError, InputError, JobError, LedgerError) as error:
            await self._leave(connection, str(error), error)
            raise
        await self._leave(connection, "")

    async def _leave(
        self, connection: AggregatorConnection, reason: str, cause: Exception | None = None
    ) -> None:
        with suppress(TimeoutError, grpc.aio.AioRpcError):
            async with asyncio.timeout(GOODBYE_SECONDS):
                await connection.leave(printable(reason), cause)

    def _hello(self, **fields: Any) -> pb.Hello:
        settings = self._settings
        return pb.Hello(job=settings.job, name=settings.name, instance=self._instance, **fields)

    async def _say_ready(self, connection: AggregatorConnection, ready: pb.Ready) -> None:
        await connection.send(pb.WorkerMessage(ready=ready))
        self._has_joined = True
        logger.info("Worker '%s' has joined job '%s'.", self._settings.name, self._settings.job)


class WorkerSession(Session):
    """Connects to the aggregator, joins the job and runs its tasks, and reconnects as needed.

    `run` is a coroutine, so that one process can hold many workers.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        trainer: LocalTrainer,
        executor: Executor,
        approved: Terms | None = None,
        *,
        dialer: Dialer | None = None,
        tasks: TaskRunner | None = None,
    ) -> None:
        self._analyst = trainer if isinstance(trainer, AnalysisTrainer) else None
        analysis = self._analyst.analysis if self._analyst else None
        self._tasks = tasks or TaskRunner(
            settings, trainer, executor, ModelFetcher(WorkerMetrics())
        )
        super().__init__(
            *(settings, trainer.policy, trainer.data),
            evaluates=trainer.evaluates,
            analysis=analysis,
            dialer=dialer,
            metrics=self._tasks.metrics,
        )
        self._trainer = trainer
        self._requires_masking = demands_masking(settings)
        self._terms: tuple[Schema, list[str], bool, pb.Ready] | None = None
        self._record = b""
        self._approved = self._tasks.approved = approved
        if approved and trainer.budget:
            trainer.budget.share = approved.epsilon

    async def run(self) -> None:
        """Join the job and do its tasks, until this worker has loaded the final global model."""
        trainer = self._trainer
        logger.info("Worker '%s' sends: %s.", self._settings.name, self._sends)
        expiry = self._dialer.certificate_expires_at
        with ExitStack() as stack:
            if budget := trainer.budget:
                stack.enter_context(budget.held(trainer.data.rows))
                self._metrics.epsilon.set_function(lambda: budget.ledger.record.epsilon)
            listen = self._settings.metrics_listen
            stack.enter_context(serving_metrics(self._metrics.registry, listen, expiry))
            while not self._tasks.finished:
                try:
                    await self._connect()
                except UnavailableError as error:
                    if not self._tasks.finished:
                        await self._back_off(error)
                except JobError as error:
                    # If the job failed for lack of this site's weights, the remedy is the site's.
                    if self._tasks.start_refusal:
                        raise self._tasks.start_refusal from error
                    raise
            # If the estimator was still training when the job ended, wait for it now.
            await self._tasks.finish()

    async def _back_off(self, error: UnavailableError) -> None:
        tasks, patience = self._tasks, self._settings.give_up_after
        if tasks.final:
            patience = min(patience, FINAL_PATIENCE_SECONDS)
        self._backoff.give_up_after = patience
        try:
            await self._backoff.wait(error)
        except UnavailableError as last:
            if tasks.final is None:
                held = "no round" if tasks.held_round is None else f"round {tasks.held_round}"
                raise JobError(
                    f"{last} Worker '{self._settings.name}' has {held} of the model. "
                    "Start it again once the aggregator is back."
                ).shared() from error
            await tasks.finish()

    @cached_property
    def _query_masker(self) -> QueryMasker:
        return QueryMasker(self._settings, self._trainer.answer)

    async def _answer(self, asked: pb.Query) -> Answer:
        self._tasks.check_job("")  # Only a job without an initial model sends queries.
        if self._approved:
            self._approved.check_query(asked)
        query, policy = query_from(asked), self._trainer.policy
        if self._analyst:
            return await self._tasks.call(self._analyst.answer_query, query)
        if isinstance(query, AnalysisQuery | SumsQuery):
            raise SetupError("The aggregator asks for an analysis, but this site has named none.")
        if isinstance(query, ColumnQuery) and "statistics" in policy.masked_only:
            raise SetupError("The aggregator asks for unmasked statistics. Tell the job's owner.")
        # A member that added only zeros would make the others' group smaller than it looks.
        if isinstance(query, MaskedQuery) and "statistics" in policy.withheld:
            raise SetupError("The aggregator asks for statistics, which this site withholds.")
        answerer = self._query_masker if isinstance(query, MaskedQuery) else self._trainer
        return await self._tasks.call(answerer.answer, query)

    def _check_masking(self, welcome: pb.Welcome) -> None:
        if welcome.is_masked:
            self._trainer.policy.enter_masked_job()
            self._tasks.masker = self._tasks.masker or Masker(self._settings, self._trainer)
            # An update that was masked must not be asked for again in the clear.
            self._requires_masking = True
        elif self._requires_masking:
            raise SetupError("The job does not use secure aggregation, which this site requires.")

    async def _work(self, connection: AggregatorConnection) -> None:
        await self._join(connection)
        while not self._tasks.finished:
            task = await connection.next_task()
            if self._approved:
                self._approved.check_task(task)
            await self._tasks.perform(task, connection)

    async def _join(self, connection: AggregatorConnection) -> None:
        settings, trainer = self._settings, self._trainer
        withheld = trainer.policy.withheld | (
            {"metrics"} if trainer.data.has_few_valid_rows else set()
        )
        welcome = await connection.greet(
            self._hello(
                requires_masking=self._requires_masking,
                job_id=self._tasks.job_id,
                evaluates=trainer.evaluates,
                only_evaluates=not trainer.trains,
                disclosed=[kind for kind in _SUMMED if kind in settings.disclose],
                withheld=[kind for kind in _SUMMED if kind in withheld],
                min_peers=settings.min_peers,
                data_description=msgspec.json.encode(trainer.description),
                analysis=self._analyst and msgspec.json.encode(self._analyst.terms),
            ),
            self._answer,
        )
        self._tasks.check_job(welcome.job_id)
        if self._approved:
            self._approved.check_welcome(welcome)
        self._check_masking(welcome)
        schema = from_json(welcome.schema, Schema)
        if welcome.declares_categories:
            trainer.data.check_declared(schema)
        required = list(welcome.required_hyperparameters)
        trainer.frozen_in_job = set(welcome.frozen_positions)
        if self._analyst and welcome.HasField("result_layout"):
            self._analyst.result_layout = layout_from(welcome.result_layout)
        # Skip preparing after a mere reconnection, when the trainer may still be busy with a round.
        if (terms := (schema, required, welcome.is_masked, welcome.result_layout)) != self._terms:
            await self._tasks.call(trainer.prepare, schema, welcome.seed, required)
            self._record = msgspec.json.encode(await self._tasks.call(trainer.record))
            self._terms = terms
        if welcome.mixes_rounds:
            trainer.check_mixed_rounds()
        ready = layout_message(trainer.packings.layout)
        ready.site_record = self._record
        ready.roles_assumed = trainer.roles_assumed
        ready.has_loaded_model = trainer.has_loaded_model
        await self._say_ready(connection, ready)
