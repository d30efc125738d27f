"""The worker's end of the gRPC stream to the aggregator: tasks, model downloads and uploads."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import grpc
from prometheus_client import CollectorRegistry, Counter, Gauge

from sedna_like.errors import (
    DamagedError,
    InputError,
    JobError,
    SetupError,
    UnavailableError,
    printable,
)
from sedna_like.federated.edge.outbound import OutboundFilter
from sedna_like.federated.messages import answer_message
from sedna_like.federated.queries import Answer
from sedna_like.transport import PROTOCOL_VERSION
from sedna_like.transport.chunks import (
    FIRST_CHUNK_BYTES,
    INLINE_BYTES,
    BrokenTransferError,
    Chunk,
    Download,
    Meter,
    checked_data,
    describe,
    frames,
    in_words,
    parse,
    report_period,
    serialize,
)
from sedna_like.transport.loop import in_background
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.codec import Codec, codec_for
from sedna_like.weights.packing import ModelPacking, PackedModel, Payload, allocate

logger = logging.getLogger(__name__)

_JOIN = "/sedna_like.v1.Federation/Join"
_LOOKS_PER_REPORT = 10


class WorkerMetrics:
    """A worker's Prometheus metrics, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        prefix = "sedna_like_worker_"
        self.connected = Gauge(f"{prefix}connected", "1 while connected.", registry=registry)
        self.round = Gauge(f"{prefix}round", "The round of the model held.", registry=registry)
        self.task_seconds = Counter(
            f"{prefix}task_seconds", "Time spent in the estimator.", ["task"], registry=registry
        )
        self.failures = Counter(
            f"{prefix}failures", "Tasks that raised, and rejected updates.", registry=registry
        )
        self.received = Counter(f"{prefix}received_bytes", "Bytes of weights.", registry=registry)
        self.sent = Counter(f"{prefix}sent_bytes", "Bytes of weights.", registry=registry)
        self.epsilon = Gauge(f"{prefix}epsilon", "What its ledger has spent.", registry=registry)
        for task in ("train", "evaluate"):
            self.task_seconds.labels(task)


class AggregatorConnection:
    """One gRPC stream to the aggregator, over which a worker gets tasks and sends results.

    `listen` and `report` must run concurrently with the other methods, which take turns.
    """

    def __init__(
        self,
        channel: grpc.aio.Channel,
        outbound: OutboundFilter,
        label: str,
        metrics: WorkerMetrics,
    ) -> None:
        join: Any = channel.stream_stream(_JOIN, serialize)
        self._call = join()
        self._outbound = outbound
        self._label = label
        self._writing = asyncio.Lock()
        self._tasks: deque[pb.Task] = deque()
        self._task_arrived = asyncio.Event()
        self._replies: asyncio.Queue[pb.AggregatorMessage | Chunk] = asyncio.Queue()
        self.job_ended = asyncio.Event()
        self._leaving = False
        self._metrics = metrics
        self._answered_at: float | None = None
        self._moved_weights = self._has_uploaded = False
        self._activity = self._reported = pb.Progress()
        self._reported_at = 0.0
        self._has_news = asyncio.Event()

    def was_useful(self) -> bool:
        """Return whether this connection transferred any weights, or stayed up for over a second.

        If so, the worker resets the delay between its attempts to reconnect.
        """
        lasted = self._answered_at is not None and time.monotonic() > self._answered_at + 1
        return lasted or self._moved_weights

    async def listen(self) -> None:
        """Read the aggregator's messages until the stream ends, and then raise the cause.

        Nothing is raised if the worker is leaving.
        """
        try:
            await self._read()
        except (UnavailableError, grpc.aio.AioRpcError):
            if not self._leaving:
                raise
        await asyncio.Future()

    async def _read(self) -> None:
        while (raw := await self._call.read()) is not grpc.aio.EOF:
            message = parse(pb.AggregatorMessage, raw)
            if self._answered_at is None:
                self._answered_at = time.monotonic()
                self._metrics.connected.set(1)
            if isinstance(message, Chunk):
                self._replies.put_nowait(message)
                continue
            if audit_log := self._outbound.audit_log:
                await audit_log.record_received(message)
            match message.WhichOneof("kind"):
                case "task":
                    self._queue(message.task)
                case "notice":
                    logger.info("%s: %s", self._label, printable(message.notice.text, 2000))
                case "progress" if self._is_report_due():
                    logger.info("%s: %s.", self._label, in_words(message.progress))
                case "probe":
                    await self.send(pb.WorkerMessage(probe=pb.Probe()))
                case "refusal":
                    kind = JobError if message.refusal.job_failed else InputError
                    raise kind(printable(message.refusal.reason, 2000)).shared()
                case "query" | "welcome" | "expired" | "proceed" | "verdict":
                    self._replies.put_nowait(message)
        raise UnavailableError("The aggregator has closed the connection.")

    def _queue(self, task: pb.Task) -> None:
        # Drop outdated tasks. Each may hold a model, and they pile up while the estimator hangs.
        while self._tasks and model_round(self._tasks[0]) < model_round(task):
            self._tasks.popleft()
        self._tasks.append(task)
        self._task_arrived.set()
        if task.kind == pb.Task.FINISH:
            self.job_ended.set()

    async def report(self) -> None:
        """Keep sending the aggregator the worker's current activity, skipping brief activities."""
        while await self._has_news.wait():
            await asyncio.sleep(report_period() / _LOOKS_PER_REPORT)
            activity = self._activity
            is_download = activity.activity == pb.Progress.DOWNLOADING
            if not is_download:
                self._has_news.clear()
            if activity.activity != self._reported.activity:
                await self._send_progress()
            elif is_download and self._is_report_due():
                logger.info("%s: %s.", self._label, in_words(activity))
                await self._send_progress()

    @contextmanager
    def busy_with(self, activity: pb.Progress) -> Iterator[None]:
        self._activity = activity
        self._has_news.set()
        try:
            yield
        finally:
            self._activity = pb.Progress()
            self._has_news.set()

    def _is_report_due(self) -> bool:
        is_transfer = self._activity.size and self._activity.activity == self._reported.activity
        return bool(is_transfer) and time.monotonic() >= self._reported_at + report_period()

    async def _send_progress(self) -> None:
        self._reported, self._reported_at = self._activity, time.monotonic()
        await self.send(pb.WorkerMessage(progress=self._activity))

    async def send(self, message: pb.WorkerMessage | bytes, cause: Exception | None = None) -> None:
        """Send the aggregator a message, filtered by the site's privacy policy.

        `cause` is the error that the message reports, if any.
        """
        try:
            async with self._writing:
                # Wait first, so that a dial that fails leaves no entry in the audit log.
                await self._call.wait_for_connection()
                await self._outbound.let_out(message, cause)
                await self._call.write(message)
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            # The stream is over, and `listen` is about to raise the true reason.
            await asyncio.Future()

    async def leave(self, reason: str, cause: Exception | None) -> None:
        """Tell the aggregator that this worker is leaving, and wait for the stream to end."""
        self._leaving = True
        if not self._call.done():
            await self.send(pb.WorkerMessage(goodbye=pb.Goodbye(reason=reason)), cause)
            await self._call.code()

    async def next_task(self) -> pb.Task:
        while not self._tasks:
            self._task_arrived.clear()
            await self._task_arrived.wait()
        return self._tasks.popleft()

    def is_overtaken(self, task: pb.Task) -> bool:
        """Return whether `task` is outdated: a task for a later global model has arrived."""
        return bool(self._tasks) and model_round(self._tasks[-1]) > model_round(task)

    async def until_overtaken(self, task: pb.Task) -> None:
        while not self.is_overtaken(task):
            self._task_arrived.clear()
            await self._task_arrived.wait()

    async def greet(
        self, hello: pb.Hello, answer: Callable[[pb.Query], Awaitable[Answer]]
    ) -> pb.Welcome:
        """Ask to join the job, and answer the aggregator's data queries until it accepts."""
        hello.protocol_version = PROTOCOL_VERSION
        await self.send(pb.WorkerMessage(hello=hello))
        while (reply := await self._reply("query", "welcome")).HasField("query"):
            await self._send_answer(reply.query.number, await answer(reply.query))
        return reply.welcome

    async def _send_answer(self, number: int, answer: Answer) -> None:
        message = answer_message(number, answer)
        if (size := message.packed_sums.size) > FIRST_CHUNK_BYTES:
            # The aggregator repeats this until the sums are whole, so that a slow link stays up.
            progress = pb.Progress(activity=pb.Progress.UPLOADING, size=size)
            await self.send(pb.WorkerMessage(progress=progress))
        await self.send(pb.WorkerMessage(answer=message))
        if isinstance(answer, Payload) and size > INLINE_BYTES:
            # Unlike an update's, these chunks wait for no Proceed, which saves a round trip.
            for frame in frames(answer.data, 0):
                await self.send(frame)
        self._metrics.sent.inc(size)

    async def next_welcome(self) -> pb.Welcome:
        """Wait for the second `Welcome` message, which tells a relay the job's model layout."""
        return (await self._reply("welcome")).welcome

    async def fetch(self, downloads: Sequence[Download]) -> bool:
        """Finish downloading model weights. Return false if the aggregator no longer has them."""
        size, done = sum(d.size for d in downloads), sum(d.received for d in downloads)
        meter = Meter(pb.Progress.DOWNLOADING, size, done)
        with self.busy_with(meter.progress):
            for download in downloads:
                if not await self._fetch(download, meter):
                    return False
        return True

    async def _fetch(self, download: Download, meter: Meter) -> bool:
        if download.received < download.size:
            request = pb.Fetch(digest=download.digest, offset=download.received)
            await self.send(pb.WorkerMessage(fetch=request))
        while download.received < download.size:
            reply = await self._replies.get()
            if not isinstance(reply, Chunk):
                return False
            data = checked_data(reply, download.received, download.size)
            download.append(data)
            meter.add(len(data))
            self._metrics.received.inc(len(data))
            self._moved_weights = True
        return True

    async def upload(self, message: pb.WorkerMessage, payload: Payload | None) -> str:
        """Upload an update to the aggregator. Return why it was rejected, or '' if accepted."""
        size = 0 if payload is None else len(payload.data)
        with self.busy_with(pb.Progress(activity=pb.Progress.UPLOADING, size=size)):
            # Report progress first, since later the report would queue behind the weights.
            if size > FIRST_CHUNK_BYTES:
                await self._send_progress()
            rejection = await self._upload(message, payload)
        self._reported = pb.Progress()  # After a verdict, the aggregator takes us to be idle.
        return rejection

    async def _upload(self, message: pb.WorkerMessage, payload: Payload | None) -> str:
        if payload is not None:
            # A payload inside the offer cannot be resumed, so keep it small on an untried link.
            most = INLINE_BYTES if self._has_uploaded else FIRST_CHUNK_BYTES
            self._metrics.sent.inc(describe(payload, message.offer.payload, most))
        await self.send(message)
        reply = await self._reply("proceed", "verdict")
        if payload is not None and reply.HasField("proceed"):
            for frame in frames(payload.data, reply.proceed.offset):
                if not self._replies.empty():
                    break
                await self.send(frame)
                self._metrics.sent.inc(len(frame))
                self._moved_weights = True
            reply = await self._reply("verdict")
        self._moved_weights = self._has_uploaded = True
        return printable(reply.verdict.rejection)

    async def _reply(self, *kinds: str) -> pb.AggregatorMessage:
        reply = await self._replies.get()
        if isinstance(reply, Chunk) or reply.WhichOneof("kind") not in kinds:
            raise BrokenTransferError("The aggregator's reply does not fit the request.")
        return reply


def model_round(task: pb.Task) -> int:
    """Return the number of the round that produced the global model which `task` works on.

    That is the task's own round for an evaluation or the final download, or else the round before.
    """
    return task.round if task.kind in (pb.Task.EVALUATE, pb.Task.FINISH) else task.round - 1


class ModelFetcher:
    """Gets each task's global model with the least traffic: cached, as differences, or whole.

    It is kept across reconnections, so that a download resumes from its last good byte.
    """

    def __init__(self, metrics: WorkerMetrics) -> None:
        self.metrics = metrics
        self._held: dict[str, Payload] = {}
        self._downloads: dict[str, Download] = {}

    def hold(self, *parts: Payload) -> None:
        """Cache these parts of a model, in the place of all others."""
        self._held = {part.digest: part for part in parts}
        self._downloads = {}

    def holds(self, digest: str) -> bool:
        return digest in self._held

    async def fetch(
        self, task: pb.Task, packings: ModelPacking, connection: AggregatorConnection
    ) -> PackedModel | None:
        """Return a task's global model, downloaded if needed, or None if the task is outdated."""
        for part, packing in ((task.changing, packings.changing), (task.frozen, packings.frozen)):
            if part.size != packing.size:
                raise SetupError(
                    f"The aggregator offers a model of {part.size} bytes, but this worker's has "
                    f"{packing.size}. Check --aggregator."
                )
        changes = self._changes_to_apply(task)
        self._keep_for(task, changes)
        if changes and not await self._catch_up(task, changes, packings, connection):
            self._keep_for(task, ())
        if connection.is_overtaken(task):
            return None
        lacking = [part for part in (task.changing, task.frozen) if part.digest not in self._held]
        if (fetched := await self._download(lacking, connection)) is None:
            return None
        parts = self._held | {part.digest: part for part in fetched}
        model = PackedModel(packings, parts[task.changing.digest], parts[task.frozen.digest])
        self.hold(model.changing, model.frozen)
        return model

    def _changes_to_apply(self, task: pb.Task) -> Sequence[pb.Change]:
        usable = [i for i, change in enumerate(task.changes) if change.base_digest in self._held]
        if task.changing.digest in self._held or not usable:
            return ()
        return task.changes[usable[-1] :]

    def _keep_for(self, task: pb.Task, changes: Iterable[pb.Change]) -> None:
        """Free the worker's cached models and partial downloads that `task` does not need."""
        wanted = {task.changing.digest, task.frozen.digest}
        for change in changes:
            wanted |= {change.base_digest, change.payload.digest}
        self._held = {digest: each for digest, each in self._held.items() if digest in wanted}
        self._downloads = {d: each for d, each in self._downloads.items() if d in wanted}

    async def _catch_up(
        self,
        task: pb.Task,
        changes: Sequence[pb.Change],
        packings: ModelPacking,
        connection: AggregatorConnection,
    ) -> bool:
        """Update the worker's cached global model by downloading and applying weight differences.

        Return whether this produced the model that `task` needs. The differences are not downloaded
        if they are larger than that model.
        """
        references = [change.payload for change in changes]
        if sum(reference.size for reference in references) > task.changing.size:
            return False
        if (streams := await self._download(references, connection)) is None:
            return False
        base = self._held[changes[0].base_digest]
        try:
            codec = codec_for(task.compression, packings.changing)
            model = await in_background(_applied, codec, base, streams, task.changing.digest)
        except DamagedError as error:
            logger.warning("Fetching the whole model, as its change is of no use: %s.", error)
            return False
        self._held[model.digest] = model
        return True

    async def _download(
        self, references: Sequence[pb.Payload], connection: AggregatorConnection
    ) -> list[Payload] | None:
        for each in references:
            download = self._downloads.get(each.digest) or Download(each.digest, each.size)
            if download.received == 0 and len(data := each.data) == each.size:
                download.append(data)
                self.metrics.received.inc(len(data))
            self._downloads[each.digest] = download
        downloads = [self._downloads[each.digest] for each in references]
        return [each.payload() for each in downloads] if await connection.fetch(downloads) else None


def _applied(codec: Codec, base: Payload, changes: list[Payload], digest: str) -> Payload:
    model, out = base, allocate(len(base.data))
    for change in changes:
        model = codec.decode_download(change.data, model.data, out)
    if model.digest != digest:
        raise DamagedError("it does not lead to the stored model")
    return model
