"""A worker's part in a job, across as many connections as it takes."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any, TypeVar

import grpc
import msgspec

from sedna_like.data import Schema
from sedna_like.errors import (
    EstimatorError,
    InputError,
    JobError,
    SednaLikeError,
    UnavailableError,
    printable,
)
from sedna_like.federated.edge.link import Link, model_round
from sedna_like.federated.edge.metrics import WorkerMetrics
from sedna_like.federated.edge.site import Site, Update
from sedna_like.federated.messages import from_json, layout_message
from sedna_like.retry import Backoff
from sedna_like.settings import WorkerSettings
from sedna_like.transport.chunks import Download
from sedna_like.transport.endpoints import Dialer
from sedna_like.transport.exposure import exposing
from sedna_like.transport.loop import first_of
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.packing import PackedModel

logger = logging.getLogger(__name__)
T = TypeVar("T")

FAILURES_BEFORE_LEAVING = 3
GOODBYE_SECONDS = 2.0
# With the final model in hand, only an evaluation can be at stake.
FINAL_PATIENCE_SECONDS = 60.0


class Participation:
    """`run` is an asynchronous task, so that one process can hold many workers."""

    def __init__(self, settings: WorkerSettings, site: Site, executor: Executor) -> None:
        self._settings = settings
        self._site = site
        self._executor = executor
        self._dialer = Dialer(settings.aggregator, settings.tls_dir, settings.insecure)
        self._metrics = WorkerMetrics()
        self._instance = secrets.token_hex(8)
        self._backoff = Backoff(settings.give_up_after)
        self._downloads: dict[str, Download] = {}
        self._held_round: int | None = None
        self._final: PackedModel | None = None
        self._finished = False
        self._is_straggling = False
        self._failures = 0
        self._terms: tuple[Schema, list[str]] | None = None

    async def run(self) -> None:
        expiry = self._dialer.certificate_expires_at
        with exposing(self._metrics.registry, self._settings.metrics_listen, expiry):
            while not self._finished:
                try:
                    await self._connect()
                except UnavailableError as error:
                    if not self._finished:
                        await self._outwait(error)
            if self._is_straggling and self._final:
                await self._finish(self._final)

    async def _outwait(self, error: UnavailableError) -> None:
        try:
            await self._backoff.wait(error)
        except UnavailableError as final:
            if self._final is None:
                held = "no round" if self._held_round is None else f"round {self._held_round}"
                raise JobError(
                    f"{final} Worker '{self._settings.name}' has {held} of the model. "
                    "Start it again once the aggregator is back."
                ) from error
            await self._finish(self._final)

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
            while not self._finished:
                await self._perform(await link.next_task(), link)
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
            lambda: self._on_site(site.statistics),
        )
        schema = from_json(welcome.schema, Schema)
        # Not otherwise: the site may be busy for an hour with training that began before.
        if (schema, list(welcome.required_hyperparameters)) != self._terms:
            await self._on_site(site.build, schema, welcome.seed)
            await self._on_site(site.require, welcome.required_hyperparameters)
            self._terms = schema, list(welcome.required_hyperparameters)
        ready = layout_message(site.packings.layout)
        ready.roles_assumed = site.roles_assumed
        await link.send(pb.WorkerMessage(ready=ready))
        logger.info("Worker '%s' has joined job '%s'.", settings.name, settings.job)

    async def _perform(self, task: pb.Task, link: Link) -> None:
        if task.kind == pb.Task.DONATE:
            await self._attempt(task, link, self._site.donate)
            return
        downloads = self._downloads_for(task)
        for download in downloads:
            if link.is_overtaken(task) or not await link.fetch(download):
                return
        model = PackedModel(self._site.packings, *(part.payload() for part in downloads))
        self._held_round, self._final = model_round(task), model if task.final else None
        self._metrics.round.set(self._held_round)
        patience = FINAL_PATIENCE_SECONDS if task.final else self._settings.give_up_after
        self._backoff.give_up_after = min(patience, self._settings.give_up_after)
        match task.kind:
            case pb.Task.EVALUATE:
                await self._attempt(task, link, self._site.evaluate, model)
            case pb.Task.TRAIN:
                await self._attempt(task, link, self._site.train, task, model)
            case pb.Task.FINISH if self._is_straggling:
                # The aggregator need not wait for training that nobody wants any more.
                self._finished = True
            case pb.Task.FINISH:
                await self._finish(model)

    def _downloads_for(self, task: pb.Task) -> list[Download]:
        packings, known = self._site.packings, self._downloads
        self._downloads = {}
        for part, packing in ((task.changing, packings.changing), (task.frozen, packings.frozen)):
            if part.size != packing.size:
                raise InputError(
                    f"The aggregator offers a model of {part.size} bytes, but this worker's has "
                    f"{packing.size}. Check --aggregator."
                )
            download = known.get(part.digest) or Download(part.digest, part.size)
            if download.received == 0 and len(data := part.data) == part.size:
                download.append(data)
                self._metrics.received.inc(len(data))
            self._downloads[part.digest] = download
        return [self._downloads[part.digest] for part in (task.changing, task.frozen)]

    async def _attempt(
        self, task: pb.Task, link: Link, function: Callable[..., Any], *args: Any
    ) -> None:
        """Do a task on the site, and send its result or why there is none."""
        began = time.monotonic()
        try:
            result = await self._unless_job_ends(link, function, *args)
        except (EstimatorError, InputError) as error:
            await self._report_failure(task, link, error)
            return
        finally:
            spent = self._metrics.task_seconds.labels(pb.Task.Kind.Name(task.kind).lower())
            spent.inc(time.monotonic() - began)
        if result is None:
            return
        if not isinstance(result, Update):
            evaluation = pb.Evaluation(
                round=task.round, samples=result.samples, metrics=result.metrics
            )
            await link.send(pb.WorkerMessage(evaluation=evaluation))
            return
        self._failures = 0
        report = result.report
        offer = pb.Offer(round=task.round, samples=report.samples, metrics=report.metrics)
        name = self._settings.name
        if rejection := await link.upload(pb.WorkerMessage(offer=offer), result.payload):
            self._metrics.failures.inc()
            logger.warning("Round %d rejected the update of '%s': %s.", task.round, name, rejection)
        elif task.round:
            logger.info(
                "Round %d: '%s' has trained on %d samples.", task.round, name, report.samples
            )

    async def _report_failure(self, task: pb.Task, link: Link, error: SednaLikeError) -> None:
        failure = pb.Failure(kind=task.kind, round=task.round, reason=printable(str(error)))
        await link.send(pb.WorkerMessage(failure=failure))
        self._metrics.failures.inc()
        self._failures += task.kind == pb.Task.TRAIN
        if self._failures >= FAILURES_BEFORE_LEAVING:
            raise EstimatorError(
                f"Worker '{self._settings.name}' is leaving after {self._failures} failures in a "
                f"row. {error}"
            ) from error.__cause__
        logger.error("Round %d: %s", task.round, error, exc_info=error.__cause__)

    async def _finish(self, model: PackedModel) -> None:
        await self._on_site(self._site.finish, model)
        self._finished, self._is_straggling = True, False
        logger.info(
            "Worker '%s' has the final model, round %d.", self._settings.name, self._held_round
        )

    async def _unless_job_ends(
        self, link: Link, function: Callable[..., T], *args: Any
    ) -> T | None:
        async def job_ended() -> None:
            await link.job_ended.wait()
            self._is_straggling = True

        return await first_of(self._on_site(function, *args), job_ended())

    async def _on_site(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(self._executor.submit(function, *args))
