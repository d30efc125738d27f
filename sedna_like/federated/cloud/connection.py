"""The aggregator's end of each worker's stream, and the models and tasks that it sends there."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import grpc
import msgspec

from sedna_like.errors import InputError, printable
from sedna_like.federated.cloud.combiner import Combiner
from sedna_like.federated.cloud.progress import AggregatorMetrics
from sedna_like.federated.cloud.receiver import Sender, UpdateReceiver
from sedna_like.federated.logic.rounds import Task, TaskKind
from sedna_like.federated.logic.state import JobState
from sedna_like.federated.messages import (
    TASK_KINDS,
    answer_from,
    layout_from,
    layout_message,
    site_record_from,
    votes_from,
)
from sedna_like.settings.checks import check_name
from sedna_like.settings.peers import seed_for
from sedna_like.transport.chunks import (
    FIRST_CHUNK_BYTES,
    INLINE_BYTES,
    Broadcast,
    BrokenTransferError,
    Chunk,
    Download,
    Meter,
    checked_data,
    describe,
    report_period,
    serialize,
)
from sedna_like.transport.loop import first_of
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.layout import Role
from sedna_like.weights.packing import PackedModel, Payload

logger = logging.getLogger(__name__)


MAX_CHANGES = 256


class Change(NamedTuple):
    """The compressed difference between two consecutive global models."""

    base_digest: str
    payload: Payload


class PublishedModel(NamedTuple):
    """One round's global model, as the aggregator offers it to the workers for download."""

    job_id: str
    round: int
    model: PackedModel
    change: Payload | None = None
    """The compressed difference between this global model and the previous round's, which workers
    can download instead of the whole model. It is None if downloads are not compressed."""
    holders: tuple[str, ...] = ()
    """The workers that need not download this global model, because it is the job's initial model
    and they uploaded its weights."""


class Publisher:
    """Builds the workers' task messages, and holds the global models that those tasks need."""

    def __init__(self, state: JobState, combiner: Combiner) -> None:
        self.required: Sequence[str] = ()
        """The hyperparameter names that the strategy needs every worker's `train` to take."""
        self.mixes_rounds = False
        """Whether a round's model depends on updates that were trained in earlier rounds too."""
        self.latest: PublishedModel | None = None
        self.job_id = ""
        """The job's random id, which is empty until the job's initial model has been stored."""
        self.start_digest = ""
        """The digest of the job's initial weights. A worker compares it with the digest of its own
        `fine_tune_from` model, to detect that the job started from different weights."""
        self.rounds: dict[int, PublishedModel] = {}
        self.hyperparameters: dict[str, Any] = {}
        """The hyperparameters of the round in progress."""
        self._state = state
        self._combiner = combiner
        self._packed: dict[int, bytes] = {}
        """The msgpack-encoded training hyperparameters, by the round of the model to train from."""
        self._changes: dict[int, Change] = {}
        """The compressed differences between recent global models, by the round each leads to."""
        self._broadcasts: dict[str, Broadcast] = {}

    def publish(self, latest: PublishedModel, hyperparameters: dict[str, Any]) -> None:
        """Make a new global model available, and drop older ones that no open task needs."""
        self._add_change(latest)
        if latest.round == 0:
            self.start_digest = latest.model.changing.digest
        self.latest, self.job_id, self.hyperparameters = latest, latest.job_id, hyperparameters
        needed = self._state.model_rounds() & self.rounds.keys()
        self.rounds = {round: self.rounds[round] for round in needed}
        self.rounds[latest.round] = latest
        self._packed = {round: self._packed[round] for round in needed}
        self._packed[latest.round] = msgspec.msgpack.encode(hyperparameters)
        payloads = [latest.model.frozen, *(each.model.changing for each in self.rounds.values())]
        payloads += [change.payload for change in self._changes.values()]
        self._broadcasts = {payload.digest: Broadcast(payload) for payload in payloads}

    def broadcast(self, digest: str) -> Broadcast | None:
        """Return the weights with hash `digest` for workers to download, or None if not cached.

        They are part of a global model, or the compressed difference between two global models.
        """
        return self._broadcasts.get(digest)

    def changes(self, after: int, up_to: int) -> dict[int, Change]:
        """Return the cached differences that turn round `after`'s model into round `up_to`'s.

        Each is keyed by the round whose model it produces. The oldest may have been evicted.
        """
        return {round: each for round, each in self._changes.items() if after < round <= up_to}

    def _add_change(self, latest: PublishedModel) -> None:
        """Cache the compressed difference between a new global model and the previous one.

        The oldest differences are evicted while the cache is larger than one whole model, or has
        more than `MAX_CHANGES` entries.
        """
        changes = self._changes
        if self.latest is None or latest.change is None:
            changes.clear()
            return
        changes[latest.round] = Change(self.latest.model.changing.digest, latest.change)
        size = sum(len(change.payload.data) for change in changes.values())
        while size > len(latest.model.changing.data) or len(changes) > MAX_CHANGES:
            size -= len(changes.pop(min(changes)).payload.data)

    def greeting(self) -> pb.AggregatorMessage:
        settings = self._state.settings
        text = f"Waiting for {settings.workers} workers to join."
        if self.latest:
            text = f"Round {self.latest.round} of {settings.rounds} is stored."
        return pb.AggregatorMessage(notice=pb.Notice(text=text))

    def message_for(self, name: str, task: Task) -> pb.AggregatorMessage:
        """Build the protobuf message for a worker's task. The caller attaches the model."""
        settings, message = self._state.settings, pb.AggregatorMessage()
        if task.kind == TaskKind.QUERY:
            request = msgspec.json.encode(self._state.open_query(name, task.round))
            return pb.AggregatorMessage(query=pb.Query(number=task.round, request=request))
        if task.kind == TaskKind.BUILD:
            message.welcome.schema = msgspec.json.encode(self._state.schema)
            # All build with the same seed, so that it does not matter whose weights are round 0.
            message.welcome.seed = seed_for(settings.seed, 0, "")
            message.welcome.required_hyperparameters.extend(self.required)
            message.welcome.mixes_rounds = self.mixes_rounds
            message.welcome.job_id = self.job_id
            message.welcome.is_masked = settings.secure_aggregation
            message.welcome.declares_categories = self._state.declares_categories
            if settings.analysis is not None:
                message.welcome.result_layout.CopyFrom(layout_message(self._state.packings.layout))
            if self._state.has_layout:
                tensors = enumerate(self._state.packings.layout.tensors)
                frozen = (position for position, each in tensors if each.role == Role.FROZEN)
                message.welcome.frozen_positions.extend(frozen)
            return message
        sent = message.task
        sent.kind = TASK_KINDS[task.kind]
        sent.round, sent.seed = task.round, seed_for(settings.seed, task.round, name)
        sent.compression = settings.compression or ""
        sent.compression_step = settings.compression_step if settings.compression else 0
        if task.kind == TaskKind.TRAIN:
            sent.hyperparameters = self._packed[task.model_round]
            sent.last_round = settings.rounds
        self._combiner.add_step(sent, task)
        if self.latest is not None:
            sent.job_id, sent.start_digest = self.latest.job_id, self.start_digest
            sent.state_round, sent.spent_epsilon = self._state.saved_by(name)
            sent.final = task.model_round >= self._state.last_round
        return message


PROBE_SECONDS = 10.0
MAX_UNREAD_MESSAGES = 1000
REPORTS_AWAITED = 3
"""How many progress reports in a row a worker may miss while it uploads or downloads weights,
before the aggregator treats that transfer as stalled."""

Stream = grpc.aio.ServicerContext[Any, Any]


class WorkerConnection:
    """The aggregator's end of one worker's gRPC stream, which sends tasks and receives results."""

    def __init__(
        self,
        stream: Stream,
        sender: Sender,
        instance: str,
        state: JobState,
        publisher: Publisher,
        receiver: UpdateReceiver,
        metrics: AggregatorMetrics,
    ) -> None:
        self.name = sender.name
        self.instance = instance
        self.farewell: str | None = None
        self.progress = pb.Progress()
        """The worker's current activity, such as training or uploading, and its byte counts."""
        self._stream = stream
        self._sender = sender
        self._state = state
        self._publisher = publisher
        self._receiver = receiver
        self._metrics = metrics
        self._outbox: deque[pb.AggregatorMessage] = deque(maxlen=MAX_UNREAD_MESSAGES)
        self._download: tuple[str, Iterator[bytes]] | None = None
        self._tasks_sent: list[Task] = []
        self._digests_sent: set[str] = set()
        self._held_round: int | None = None
        """The round number of the newest global model that the worker is known to have, or None. It
        is inferred from the worker's last update or evaluation."""
        self._upload: Meter | None = None
        self._sums: tuple[int, Download] | None = None
        """The number of the query whose answer is arriving in chunks, and that answer."""
        self._uploading = asyncio.Event()
        # A model inside a task message cannot resume after a cut, so only small ones go there
        # until the worker has sent an update over this connection.
        self._inline_up_to = FIRST_CHUNK_BYTES
        self._wakeup = asyncio.Event()
        self._heard = asyncio.Event()
        self._dropped = asyncio.Event()

    async def converse(self) -> None:
        try:
            await first_of(self._read(), self._write(), self._report(), self._until_dropped())
        except BrokenTransferError as error:
            logger.warning("Dropping the connection of '%s', to resume: %s", self.name, error)

    def wake(self) -> None:
        """Check whether the worker has new tasks, and send them."""
        self._wakeup.set()

    def send(self, message: pb.AggregatorMessage | None) -> None:
        if message is not None:
            self._outbox.append(message)
            self.wake()

    async def is_alive(self) -> bool:
        """Probe the worker, and return whether it answers in time."""
        self._heard.clear()
        self.send(pb.AggregatorMessage(probe=pb.Probe()))
        with suppress(TimeoutError):
            async with asyncio.timeout(min(PROBE_SECONDS, self._state.settings.lost_after)):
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
            if self._upload:
                self._upload.add(len(message.data))
            if self._sums:
                number, sums = self._sums
                sums.append(checked_data(message, sums.received, sums.size))
                self._take_sums(number, sums)
            else:
                self._reply(await self._receiver.chunk(self._sender, message))
            return
        match message.WhichOneof("kind"):
            case "offer":
                self._inline_up_to = INLINE_BYTES
                self._held_round = max(message.offer.round - 1, 0)
                self._reply(await self._receiver.offer(self._sender, message.offer))
            case "progress":
                self._note(message.progress)
            case "evaluation":
                self._held_round = message.evaluation.round
                self._receiver.evaluation(self._sender, message.evaluation)
                self.wake()
            case "failure":
                self._receiver.failure(self._sender, message.failure)
                self.wake()
            case "fetch":
                self._start_download(message.fetch)
            case "answer":
                self._take_answer(message.answer)
            case "ready":
                self._take_layout(message.ready)
            case "relayed_record" if self._sender.is_relay:
                check_name(site := message.relayed_record.name, "worker")
                record = site_record_from(message.relayed_record.site_record)
                self._state.take_relayed_record(self.name, site, record)
            case "goodbye":
                self._say_goodbye(message.goodbye)

    def _take_answer(self, message: pb.Answer) -> None:
        if query := self._state.open_query(self.name, message.number):
            answer = answer_from(message, query, from_relay=self._sender.is_relay)
            if isinstance(answer, Download):
                self._take_sums(message.number, answer)
            else:
                self._state.take_answer(self.name, answer)
        else:
            self._note(pb.Progress())  # The job has moved on, as when another site reconnects.

    def _take_sums(self, number: int, sums: Download) -> None:
        """Pass an analysis's sums on if they are whole, and otherwise await their next chunk."""
        self._sums = (number, sums) if sums.received < sums.size else None
        if self._sums is None:
            self._note(pb.Progress())
            self._metrics.received.inc(sums.size)
            if self._state.open_query(self.name, number):
                self._state.take_answer(self.name, sums.payload())

    def _reply(self, reply: pb.AggregatorMessage | None) -> None:
        """Send the worker the aggregator's `reply` to an upload message, unless `reply` is None.

        Also record how many bytes of the worker's upload have arrived.
        """
        if reply is None:
            return
        self.send(reply)
        self._upload = None
        if pending := self._sender.pending:
            self._upload = Meter(pb.Progress.UPLOADING, pending[1].size, pending[1].received)
        self._note(self._upload.progress if self._upload else pb.Progress())

    def _note(self, progress: pb.Progress) -> None:
        self.progress = progress
        if progress.size:
            until = time.monotonic() + REPORTS_AWAITED * report_period()
            self._state.note_transfer(self.name, until)
        if progress.activity == pb.Progress.UPLOADING:
            self._uploading.set()
        else:
            self._uploading.clear()

    async def _report(self) -> None:
        """Send the worker regular reports of how much of its upload has arrived."""
        while await self._uploading.wait():
            await asyncio.sleep(report_period())
            if self._uploading.is_set():
                self._note(self.progress)
                self.send(pb.AggregatorMessage(progress=self.progress))

    def _take_layout(self, ready: pb.Ready) -> None:
        if self._sender.is_relay and ready.votes:
            votes = votes_from(ready.votes, lambda vote: layout_from(vote.layout))
            self._state.take_layout_votes(self.name, votes)
        else:
            self._receiver.layout(self._sender, layout_from(ready), ready)
        self.wake()

    def _say_goodbye(self, goodbye: pb.Goodbye) -> None:
        self.farewell = printable(goodbye.reason) or "it has the final model"
        if not goodbye.reason:
            self._state.confirm_final_model(self.name, time.monotonic())

    def _start_download(self, fetch: pb.Fetch) -> None:
        if broadcast := self._publisher.broadcast(fetch.digest):
            self._download = fetch.digest, broadcast.frames(fetch.offset)
            self.wake()
        else:
            self.send(pb.AggregatorMessage(expired=pb.Expired()))

    async def _write(self) -> None:
        while True:
            self._wakeup.clear()
            while (message := self._next_message()) is not None:
                message = serialize(message)  # Frees the unserialised form during a slow write.
                await self._stream.write(message)
            await self._wakeup.wait()

    def _next_message(self) -> pb.AggregatorMessage | bytes | None:
        if self._outbox:
            return self._outbox.popleft()
        if refusal := self._state.refusal_of(self.name):
            raise InputError(refusal)
        tasks = self._state.tasks_for(self.name)
        if self._sender.is_relay and self._state.has_layout:
            # A relay that was welcomed before the job had a layout is welcomed again, with it.
            tasks = [t._replace(attempt=1) if t.kind == TaskKind.BUILD else t for t in tasks]
        self._tasks_sent = [task for task in self._tasks_sent if task in tasks]
        for task in tasks:
            if task not in self._tasks_sent:
                self._tasks_sent.append(task)
                message = self._publisher.message_for(self.name, task)
                if message.HasField("task") and self._publisher.latest:
                    self._attach(task, message.task)
                elif message.HasField("welcome") and self._sender.is_relay:
                    self._add_relay_terms(message.welcome.relay_terms)
                return message
        return self._next_frame()

    def _add_relay_terms(self, terms: pb.RelayTerms) -> None:
        """Fill in the job settings that a relay needs to run rounds for its own sites."""
        state, settings = self._state, self._state.settings
        terms.seed, terms.rounds = settings.seed, settings.rounds
        terms.best_metric, terms.patience = settings.best_metric or "", settings.patience or 0
        terms.needs_roles = self._receiver.needs_roles and state.stored_round is None
        if state.has_layout:
            terms.layout.CopyFrom(layout_message(state.packings.layout))

    def _next_frame(self) -> pb.AggregatorMessage | bytes | None:
        if self._download is None:
            return None
        digest, remaining = self._download
        frame = next(remaining, None)
        if frame is not None and self._publisher.broadcast(digest):
            self._metrics.sent.inc(len(frame))
            return frame
        self._download = None
        return None if frame is None else pb.AggregatorMessage(expired=pb.Expired())

    def _attach(self, task: Task, message: pb.Task) -> None:
        """Add the size and digest of a task's global model to the task's protobuf `message`.

        Compressed differences from earlier models are listed too. Small weights or differences are
        included in the message, which saves the worker a separate download.
        """
        stored, held = self._publisher.rounds[task.model_round], self._held_round
        model, sent = stored.model, self._digests_sent
        if self.name in stored.holders:
            sent |= {model.changing.digest}
        changes = self._publisher.changes(held or 0, task.model_round)
        follows = held is not None and held + 1 in changes
        room = self._inline_up_to if follows else 0
        for base_digest, payload in changes.values():
            reference = message.changes.add(base_digest=base_digest).payload
            size = describe(payload, reference, 0 if payload.digest in sent else room)
            self._metrics.sent.inc(size)
            room -= size
        most = 0 if follows or model.changing.digest in sent else self._inline_up_to
        self._metrics.sent.inc(describe(model.changing, message.changing, most))
        describe(model.frozen, message.frozen, 0)  # The worker may have built the same itself.
        self._digests_sent = {model.changing.digest}
        self._digests_sent |= {change.payload.digest for change in changes.values()}
