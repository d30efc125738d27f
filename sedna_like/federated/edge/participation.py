"""A worker's part in a job, across as many connections as it takes."""

import asyncio
import logging
import secrets
from concurrent.futures import Executor
from contextlib import suppress

import grpc
import msgspec

from sedna_like.data import Schema
from sedna_like.errors import (
    EstimatorError,
    InputError,
    JobError,
    UnavailableError,
    printable,
)
from sedna_like.federated.edge.link import Link
from sedna_like.federated.edge.metrics import WorkerMetrics
from sedna_like.federated.edge.site import Site
from sedna_like.federated.edge.tasks import Tasks
from sedna_like.federated.messages import from_json, layout_message
from sedna_like.monitoring.endpoint import serving_metrics
from sedna_like.retry import Backoff
from sedna_like.settings.peers import WorkerSettings
from sedna_like.transport.endpoints import Dialer
from sedna_like.transport.loop import first_of
from sedna_like.transport.v1 import federation_pb2 as pb

logger = logging.getLogger(__name__)

GOODBYE_SECONDS = 2.0
# With the final model in hand, only an evaluation can be at stake.
FINAL_PATIENCE_SECONDS = 60.0


class Participation:
    """`run` is an asynchronous task, so that one process can hold many workers."""

    def __init__(self, settings: WorkerSettings, site: Site, executor: Executor) -> None:
        self._settings = settings
        self._site = site
        self._dialer = Dialer(settings.aggregator, settings.tls_dir, settings.insecure)
        self._metrics = WorkerMetrics()
        self._instance = secrets.token_hex(8)
        self._backoff = Backoff(settings.give_up_after)
        self._tasks = Tasks(str(settings.name), site, executor, self._metrics)
        self._terms: tuple[Schema, list[str]] | None = None

    async def run(self) -> None:
        expiry = self._dialer.certificate_expires_at
        with serving_metrics(self._metrics.registry, self._settings.metrics_listen, expiry):
            while not self._tasks.finished:
                try:
                    await self._connect()
                except UnavailableError as error:
                    if not self._tasks.finished:
                        await self._outwait(error)
            # A straggler has said goodbye first, and only now waits for its site.
            await self._tasks.finish()

    async def _outwait(self, error: UnavailableError) -> None:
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
                ) from error
            await tasks.finish()

    async def _connect(self) -> None:
        async with self._dialer.open() as channel:
            link = Link(channel, f"Job '{self._settings.job}'", self._metrics)
            work = asyncio.create_task(first_of(self._work(link), link.listen()))
            try:
                # Shielded, because cancelling a read would end the stream before the goodbye.
                await asyncio.shield(work)
            except grpc.aio.AioRpcError as error:
                raise self._dialer.explain(error) from error
            except asyncio.CancelledError:
                await self._leave(link, "it was stopped")
                raise
            finally:
                work.cancel()
                await asyncio.gather(work, return_exceptions=True)
                self._metrics.connected.set(0)
                if link.was_useful():
                    self._backoff.reset()

    async def _work(self, link: Link) -> None:
        try:
            await self._join(link)
            while not self._tasks.finished:
                await self._tasks.perform(await link.next_task(), link)
        except (EstimatorError, InputError) as error:
            await self._leave(link, str(error))
            raise
        await self._leave(link, "")

    async def _leave(self, link: Link, reason: str) -> None:
        with suppress(TimeoutError, grpc.aio.AioRpcError):
            async with asyncio.timeout(GOODBYE_SECONDS):
                await link.leave(printable(reason))

    async def _join(self, link: Link) -> None:
        settings, site = self._settings, self._site
        welcome = await link.greet(
            pb.Hello(
                job=settings.job,
                name=settings.name,
                instance=self._instance,
                evaluates=site.evaluates,
                data_description=msgspec.json.encode(site.description),
            ),
            lambda: self._tasks.on_site(site.statistics),
        )
        schema = from_json(welcome.schema, Schema)
        # Not otherwise: the site may be busy for an hour with training that began before.
        if (schema, list(welcome.required_hyperparameters)) != self._terms:
            await self._tasks.on_site(site.build, schema, welcome.seed)
            await self._tasks.on_site(site.require, welcome.required_hyperparameters)
            self._terms = schema, list(welcome.required_hyperparameters)
        ready = layout_message(site.packings.layout)
        ready.roles_assumed = site.roles_assumed
        await link.send(pb.WorkerMessage(ready=ready))
        logger.info("Worker '%s' has joined job '%s'.", settings.name, settings.job)
