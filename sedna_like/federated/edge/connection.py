"""The worker's end of one stream to the aggregator."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import grpc

from sedna_like.errors import InputError, JobError, UnavailableError, printable
from sedna_like.federated.edge.door import Door
from sedna_like.federated.edge.prometheus import WorkerMetrics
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
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.packing import Payload

logger = logging.getLogger(__name__)

_JOIN = "/sedna_like.v1.Federation/Join"
_LOOKS_PER_REPORT = 10


class AggregatorConnection:
    """One stream to the aggregator.

    `listen` and `report` must run beside the other methods, which make one request at a time.
    """

    def __init__(
        self, channel: grpc.aio.Channel, door: Door, label: str, metrics: WorkerMetrics
    ) -> None:
        join: Any = channel.stream_stream(_JOIN, serialize)
        self._call = join()
        self._door = door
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
        """Say whether this stream ended an outage. One that breaks at once does not."""
        lasted = self._answered_at is not None and time.monotonic() > self._answered_at + 1
        return lasted or self._moved_weights

    async def listen(self) -> None:
        """Read until the stream ends, and raise the reason, unless the worker has ended it."""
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
                    raise kind(printable(message.refusal.reason, 2000))
                case "inquiry" | "welcome" | "expired" | "proceed" | "verdict":
                    self._replies.put_nowait(message)
        raise UnavailableError("The aggregator has closed the connection.")

    def _queue(self, task: pb.Task) -> None:
        # Each task may hold a model, and they keep coming while the estimator hangs.
        while self._tasks and model_round(self._tasks[0]) < model_round(task):
            self._tasks.popleft()
        self._tasks.append(task)
        self._task_arrived.set()
        if task.kind == pb.Task.FINISH:
            self.job_ended.set()

    async def report(self) -> None:
        """Tell the aggregator what the worker is busy with. What is over at once goes unsaid."""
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
        """Send a message, through the door. `cause` is the error that it tells of."""
        try:
            async with self._writing:
                # So that the audit log has no greeting for each dial that fails.
                await self._call.wait_for_connection()
                await self._door.let_out(message, cause)
                await self._call.write(message)
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            # The stream is over, and `listen` is about to raise the true reason.
            await asyncio.Future()

    async def leave(self, reason: str, cause: Exception | None) -> None:
        """Say goodbye, and wait until the aggregator has heard it."""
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
        """Say whether a later task shows that the job has moved on from this one's model."""
        return bool(self._tasks) and model_round(self._tasks[-1]) > model_round(task)

    async def until_overtaken(self, task: pb.Task) -> None:
        while not self.is_overtaken(task):
            self._task_arrived.clear()
            await self._task_arrived.wait()

    async def greet(
        self, hello: pb.Hello, statistics: Callable[[], Awaitable[bytes]]
    ) -> pb.Welcome:
        hello.protocol_version = PROTOCOL_VERSION
        await self.send(pb.WorkerMessage(hello=hello))
        while (reply := await self._reply("inquiry", "welcome")).HasField("inquiry"):
            described = pb.Statistics(data_description=await statistics())
            await self.send(pb.WorkerMessage(statistics=described))
        return reply.welcome

    async def fetch(self, downloads: Sequence[Download]) -> bool:
        """Complete the downloads, unless the job moves on from them."""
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
        """Send an offer and its payload. Return why it was rejected, or '' if it counts."""
        size = 0 if payload is None else len(payload.data)
        with self.busy_with(pb.Progress(activity=pb.Progress.UPLOADING, size=size)):
            # Now, since later it would queue behind the weights.
            if size > FIRST_CHUNK_BYTES:
                await self._send_progress()
            rejection = await self._upload(message, payload)
        self._reported = pb.Progress()  # as the aggregator takes it after a verdict
        return rejection

    async def _upload(self, message: pb.WorkerMessage, payload: Payload | None) -> str:
        if payload is not None:
            # What rides inline cannot resume, so a link must first have carried one update.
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
    """Return the round of the global model that comes with `task`."""
    return task.round if task.kind in (pb.Task.EVALUATE, pb.Task.FINISH) else task.round - 1
