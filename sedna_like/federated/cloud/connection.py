"""The aggregator's end of one worker's stream."""

import asyncio
import logging
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import grpc
import msgspec

from sedna_like.data.schema.description import Description
from sedna_like.errors import InputError, printable
from sedna_like.federated.cloud.hub import Hub
from sedna_like.federated.cloud.intake import Intake
from sedna_like.federated.logic.orders import Duty, Order
from sedna_like.federated.messages import from_json, layout_from
from sedna_like.strategies.sampling import seed_for
from sedna_like.transport.chunks import (
    FIRST_CHUNK_BYTES,
    INLINE_BYTES,
    BrokenTransferError,
    Chunk,
    describe,
    serialize,
)
from sedna_like.transport.loop import first_of
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.packing import PackedModel

logger = logging.getLogger(__name__)

PROBE_SECONDS = 10.0
MAX_UNREAD_MESSAGES = 1000

Stream = grpc.aio.ServicerContext[Any, Any]


class WorkerConnection:
    def __init__(self, hub: Hub, stream: Stream, hello: pb.Hello, identity: str | None) -> None:
        self.name = hello.name
        self.instance = hello.instance
        self.farewell: str | None = None
        self._hub = hub
        self._stream = stream
        self._intake = Intake(hub, hello.name, identity)
        self._outbox: deque[pb.AggregatorMessage] = deque(maxlen=MAX_UNREAD_MESSAGES)
        self._download: tuple[str, Iterator[bytes]] | None = None
        self._orders_sent: list[Order] = []
        self._digests_sent: set[str] = set()
        # What rides inline cannot resume, so a link must first have carried one model.
        self._inline_up_to = FIRST_CHUNK_BYTES
        self._wakeup = asyncio.Event()
        self._heard = asyncio.Event()
        self._dropped = asyncio.Event()

    async def converse(self) -> None:
        try:
            await first_of(self._read(), self._write(), self._until_dropped())
        except BrokenTransferError as error:
            logger.warning("Dropping the connection of '%s', to resume: %s", self.name, error)

    def wake(self) -> None:
        self._wakeup.set()

    def send(self, message: pb.AggregatorMessage | None) -> None:
        if message is not None:
            self._outbox.append(message)
            self.wake()

    async def is_alive(self) -> bool:
        self._heard.clear()
        self.send(pb.AggregatorMessage(probe=pb.Probe()))
        with suppress(TimeoutError):
            async with asyncio.timeout(min(PROBE_SECONDS, self._hub.settings.lost_after)):
                await self._heard.wait()
        return self._heard.is_set() and not self._dropped.is_set()

    def drop(self) -> None:
        self._dropped.set()
        self._heard.set()

    async def _until_dropped(self) -> None:
        await self._dropped.wait()

    async def _read(self) -> None:
        while self.farewell is None and not self._dropped.is_set():
            # Not kept in a variable: a thousand idle connections would each hold an update.
            await self._take(await self._stream.read())

    async def _take(self, message: pb.WorkerMessage | Chunk | Any) -> None:
        if message is grpc.aio.EOF or self._dropped.is_set():
            self.drop()
            return
        self._heard.set()
        if isinstance(message, Chunk):
            self.send(await self._intake.chunk(message))
            return
        match message.WhichOneof("kind"):
            case "offer":
                self._inline_up_to = INLINE_BYTES
                self.send(await self._intake.offer(message.offer))
            case "evaluation":
                self._intake.evaluation(message.evaluation)
            case "failure":
                self._intake.failure(message.failure)
            case "fetch":
                self._start_download(message.fetch)
            case "statistics":
                described = from_json(message.statistics.data_description, Description)
                self._hub.state.give_statistics(self.name, described)
                self._hub.changed.set()
            case "ready":
                self._take_layout(message.ready)
            case "goodbye":
                self._say_goodbye(message.goodbye)

    def _take_layout(self, ready: pb.Ready) -> None:
        if ready.roles_assumed and self._hub.plan.strategy.slots:
            logger.warning(
                "The estimator of '%s' has no weight_roles(), so the strategy steps all its float "
                "tensors. If any are statistics, such as a moving variance, define it.",
                self.name,
            )
        self._hub.state.offer_layout(self.name, layout_from(ready.layout))
        self._hub.changed.set()
        self.wake()

    def _say_goodbye(self, goodbye: pb.Goodbye) -> None:
        self.farewell = printable(goodbye.reason) or "it has the final model"
        if not goodbye.reason and self._hub.state.release:
            self._hub.state.release.answers[self.name] = None

    def _start_download(self, fetch: pb.Fetch) -> None:
        if broadcast := self._hub.broadcasts.get(fetch.digest):
            self._download = fetch.digest, broadcast.frames(fetch.offset)
            self.wake()
        else:
            self.send(pb.AggregatorMessage(expired=pb.Expired()))

    async def _write(self) -> None:
        while True:
            self._wakeup.clear()
            while (message := self._next_message()) is not None:
                message = serialize(message)  # or both forms would wait for a slow link
                await self._stream.write(message)
            await self._wakeup.wait()

    def _next_message(self) -> pb.AggregatorMessage | bytes | None:
        if self._outbox:
            return self._outbox.popleft()
        if refusal := self._hub.state.admission.refusals.get(self.name):
            raise InputError(refusal)
        orders = self._hub.state.orders_for(self.name)
        self._orders_sent = [order for order in self._orders_sent if order in orders]
        for order in orders:
            if order not in self._orders_sent:
                self._orders_sent.append(order)
                return self._message_for(order)
        return self._next_frame()

    def _next_frame(self) -> pb.AggregatorMessage | bytes | None:
        if self._download is None:
            return None
        digest, remaining = self._download
        frame = next(remaining, None)
        if frame is not None and digest in self._hub.broadcasts:
            self._hub.metrics.sent.inc(len(frame))
            return frame
        self._download = None
        return None if frame is None else pb.AggregatorMessage(expired=pb.Expired())

    def _message_for(self, order: Order) -> pb.AggregatorMessage:
        hub, message = self._hub, pb.AggregatorMessage()
        if order.duty == Duty.DESCRIBE:
            return pb.AggregatorMessage(inquiry=pb.Inquiry())
        if order.duty == Duty.BUILD:
            message.welcome.schema = msgspec.json.encode(hub.state.schema)
            # The same for all, so that the starting model does not depend on who gives it.
            message.welcome.seed = seed_for(hub.settings.seed, 0, "")
            message.welcome.required_hyperparameters.extend(hub.plan.strategy.hyperparameters())
            return message
        task = message.task
        task.kind = getattr(pb.Task, order.duty.name)
        task.round, task.seed = order.round, seed_for(hub.settings.seed, order.round, self.name)
        if order.duty == Duty.TRAIN:
            task.hyperparameters = msgspec.msgpack.encode(hub.hyperparameters)
            task.compression = hub.settings.compression or ""
        if hub.snapshot is not None:
            task.job_id = hub.snapshot.manifest.job_id
            task.final = hub.snapshot.manifest.round >= hub.state.last_round
            self._attach(hub.snapshot.model, task)
        return message

    def _attach(self, model: PackedModel, task: pb.Task) -> None:
        for reference, payload in ((task.changing, model.changing), (task.frozen, model.frozen)):
            most = 0 if payload.digest in self._digests_sent else self._inline_up_to
            self._hub.metrics.sent.inc(describe(payload, reference, most))
        self._digests_sent = {model.changing.digest, model.frozen.digest}
