"""The relay, which acts as the aggregator of a group of sites, and as one worker of the job.

It applies the aggregator's own round rules to its sites. It differs only in that the aggregator
decides which rounds open, and that a closed round is sent on instead of being stored.
"""

import asyncio
import logging
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import msgspec

from sedna_like.data import Schema
from sedna_like.errors import InputError, JobError, UnavailableError
from sedna_like.federated.cloud.combiner import Combiner
from sedna_like.federated.cloud.connection import PublishedModel
from sedna_like.federated.cloud.receiver import MAX_SITES_LISTED
from sedna_like.federated.cloud.service import FederationService, RoundServer
from sedna_like.federated.edge.connection import AggregatorConnection, ModelFetcher
from sedna_like.federated.logic.relayed import RelayState
from sedna_like.federated.logic.rounds import ClosedRound, Task, TaskKind
from sedna_like.federated.messages import (
    TASK_KINDS,
    from_json,
    layout_from,
    layout_message,
    query_from,
    vote_messages,
)
from sedna_like.federated.queries import Answer, ColumnQuery, DescriptionQuery
from sedna_like.federated.results import MAX_SAMPLES, encode_statistics, pool_results
from sedna_like.federated.worker import FINAL_PATIENCE_SECONDS, Session, worker_name
from sedna_like.metrics.statistics import MAX_METRICS
from sedna_like.monitoring import serving_metrics
from sedna_like.settings.peers import (
    MAX_ROUNDS,
    AggregatorSettings,
    Feature,
    RelaySettings,
    WorkerSettings,
)
from sedna_like.settings.policy import SitePolicy
from sedna_like.strategies import FedAvg
from sedna_like.strategies.strategy import Reduction, fresh_state
from sedna_like.transport.endpoints import Listener
from sedna_like.transport.loop import first_of, in_background, run_blocking
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.codec import codec_for
from sedna_like.weights.packing import PackedModel, Payload

logger = logging.getLogger(__name__)

_KINDS = {sent: kind for kind, sent in TASK_KINDS.items()}


def run_relay(settings: RelaySettings) -> None:
    """Run a relay: an intermediate aggregator between a group of sites and the job's aggregator.

    Block until those sites have the job's final model.
    """
    shared = {name: getattr(settings, name) for name in ("job", "give_up_after", "insecure")}
    own = ("listen", "workers", "quorum", "round_timeout", "lost_after")
    as_aggregator = AggregatorSettings(
        rounds=MAX_ROUNDS, **shared, **{name: getattr(settings, name) for name in own}
    )
    as_worker = WorkerSettings(
        aggregator=settings.aggregator,
        name=worker_name(settings.name, settings.tls_dir),
        tls_dir=settings.tls_dir,
        # What a relay passes on has been filtered by its sites already.
        min_count=1,
        disclose=("errors",),
        **shared,
    )
    listener = Listener(settings.listen, settings.listen_tls_dir, settings.insecure)

    async def run(_: object) -> None:
        relay, expiry = _Relay(as_aggregator), listener.certificate_expires_at
        with (
            closing(relay.receiver),
            serving_metrics(relay.metrics.registry, settings.metrics_listen, expiry),
        ):
            async with FederationService(relay, listener, {Feature.RELAY}).serving():
                await _Uplink(as_worker, relay).run()

    run_blocking(run)


class _Reply(NamedTuple):
    """A relay's reply to one of the aggregator's tasks."""

    message: pb.WorkerMessage
    payload: Payload | None = None


class _RoleChangedError(Exception):
    """Ends a relay's connection, so that its next greeting says anew whether it only evaluates."""


class _Relay(RoundServer):
    """Has a relay's sites do the aggregator's tasks, and combines their answers into one reply."""

    state: RelayState

    def __init__(self, settings: AggregatorSettings) -> None:
        super().__init__(RelayState(settings, time.monotonic()), Combiner(settings, FedAvg()))
        self.outbox: asyncio.Queue[_Reply] = asyncio.Queue()
        self._tasks: dict[TaskKind, pb.Task] = {}
        """The task messages, such as to train or to evaluate, that this relay has received from the
        aggregator for the current global model. They are keyed by the kind of task."""
        self._replies: dict[TaskKind, _Reply] = {}
        """The relay's replies to its current tasks, kept to resend if the aggregator asks again."""
        self.greeted_as_evaluator = False
        """Whether the relay's last greeting has told the aggregator that it only evaluates."""
        self._gathered, self._advanced = asyncio.Event(), asyncio.Event()
        self._combining = asyncio.Lock()
        """A lock held while the sites' uploads are read, so that no new round frees them."""

    async def run(self) -> None:
        """Close the relay's rounds as they become due, until its sites have the final model."""
        state = self.state
        while not state.is_over(now := time.monotonic()):
            async with self._combining:
                closed = await self._close_due_round(now)
            self._advanced.set()
            if not closed:
                await self._wait(now)

    async def watch_role(self) -> None:
        """Raise `_RoleChangedError` once the relay's sites no longer fit its last greeting."""
        while True:
            self._check_role()
            self._advanced.clear()
            await self._advanced.wait()

    def _check_role(self) -> None:
        if self.state.only_evaluates != self.greeted_as_evaluator:
            raise _RoleChangedError

    async def answer(self, asked: pb.Query) -> Answer:
        """Forward the aggregator's data query to the relay's sites, and combine their answers."""
        if not isinstance(query := query_from(asked), DescriptionQuery | ColumnQuery):
            raise InputError("A relay cannot take part in a job with secure aggregation.")
        if self.state.schema is not None:
            await self._start_again()
        step = self.state.gather(query)
        await self._until_gathered()
        return step.answer

    async def prepare(self, welcome: pb.Welcome) -> pb.Ready:
        """Set the relay up with the data schema and settings in the aggregator's `Welcome` message.

        Return the `Ready` reply, which describes the tensors of the model that its sites train.
        If the job has not chosen its model yet, the reply lists the sites' different models.
        """
        state, terms, publisher = self.state, welcome.relay_terms, self._publisher
        schema, required = from_json(welcome.schema, Schema), [*welcome.required_hyperparameters]
        layout = layout_from(terms.layout) if terms.HasField("layout") else None
        if (
            state.schema is not None and (state.schema, publisher.required) != (schema, required)
        ) or (state.has_layout and state.packings.layout != layout):
            await self._start_again()
        publisher.required, self.receiver.needs_roles = required, terms.needs_roles
        publisher.job_id, publisher.mixes_rounds = welcome.job_id, welcome.mixes_rounds
        state.declares_categories = welcome.declares_categories
        state.settings = replace(
            state.settings,
            seed=terms.seed,
            rounds=max(terms.rounds, 1),  # 0 would need the aggregator's initial_model.
            best_metric=terms.best_metric or None,
            patience=terms.patience or None,
        )
        if not state.has_layout:
            is_resuming = state.schema is None and layout is not None
            step = state.admit_sites(schema, layout, time.monotonic())
            if not is_resuming:
                await self._until_gathered()
            if layout is None:
                return pb.Ready(votes=vote_messages(step.layouts))
        ready = layout_message(state.packings.layout)
        ready.roles_assumed = self.receiver.roles_assumed
        ready.has_loaded_model = state.has_loaded_model
        return ready

    async def take(self, task: pb.Task, model: PackedModel | None) -> None:
        """Accept a task from the aggregator, and start a round in which the relay's sites do it.

        If the relay has received the same task before, only resend its reply, if it has one yet.
        `model` is the task's global model, or None to keep the one that the relay already has.
        """
        kind = _KINDS[task.kind]
        async with self._combining:
            earlier = self._tasks.get(kind)
            if earlier and _inputs_of(earlier) == _inputs_of(task):
                if reply := self._replies.get(kind):
                    self.outbox.put_nowait(reply)
                return
            if earlier and earlier.round >= task.round:
                # The aggregator redoes a round. No answer to its first attempt may count.
                self._drop_connections()
            wanted, latest = Task(kind, task.round), self._publisher.latest
            held = latest and (latest.round, latest.model.changing.digest)
            is_new_model = held != (wanted.model_round, task.changing.digest)
            if is_new_model or TaskKind.FINISH in (kind, *self._tasks):
                self._abandon_rounds()
            self._tasks[kind] = task
            self._replies.pop(kind, None)
            if model is not None:
                self._publish(task, wanted.model_round, model)
            self.state.open(wanted, time.monotonic(), is_final=task.final)

    def _publish(self, task: pb.Task, round: int, model: PackedModel) -> None:
        # Only a training task has hyperparameters, and an evaluation may arrive after it.
        packed = self._tasks.get(TaskKind.TRAIN, task).hyperparameters
        hyperparameters = msgspec.msgpack.decode(packed) if packed else {}
        self._publisher.start_digest = task.start_digest
        self._publisher.publish(PublishedModel(task.job_id, round, model), hyperparameters)
        self.metrics.round.set(round)
        self.metrics.round_started.set_to_current_time()

    def _abandon_rounds(self) -> None:
        self.state.abandon_rounds()
        self.receiver.free_uploads()
        self._tasks, self._replies = {}, {}

    async def _until_gathered(self) -> None:
        self._gathered.clear()
        await self._gathered.wait()
        self._check_role()  # What sites that only evaluate have said must not count as a vote.

    async def _start_again(self) -> None:
        """Disconnect the relay's sites and discard its rounds, so that the sites join from scratch.

        This is needed when the job's schema, model layout or required hyperparameters change.
        """
        async with self._combining:
            self._drop_connections()
            self._abandon_rounds()
            self.state.forget_sites(time.monotonic())

    async def _close_due_round(self, now: float) -> bool:
        """Send the aggregator the result of a relay round that has closed or has too few sites.

        Return whether a round has ended, in which case the caller should check again at once.
        """
        try:
            closed = self._advance(now)
        except (InputError, JobError) as error:
            if not self.state.is_asking_for_weights:
                raise
            self.state.abandon_rounds()
            self._fail(TaskKind.INITIALIZE, str(error))
            return True
        if closed is None:
            if TaskKind.TRAIN not in self._replies and (stuck := self.state.stuck_training):
                # The round stays open. If it closes in time after all, its update is sent too.
                if stuck.has_only_empty_answers():
                    self._send(TaskKind.TRAIN, pb.WorkerMessage(offer=pb.Offer(round=stuck.number)))
                else:
                    self._fail(TaskKind.TRAIN, stuck.summary(stuck.missing(now)))
        elif closed.kind == TaskKind.EVALUATE:
            self._send(closed.kind, pb.WorkerMessage(evaluation=self._evaluation(closed)))
        elif closed.kind == TaskKind.TRAIN:
            self._send(
                closed.kind, pb.WorkerMessage(offer=_offer(closed)), await self._mean(closed)
            )
            self._progress.left_out(closed.absent | closed.rejected, closed.answers)
        elif closed.answers:
            (name,), whole = closed.answers, self.state.packings.whole
            weights = await in_background(self.receiver.uploads()[name].tensors)
            self._send(closed.kind, pb.WorkerMessage(offer=pb.Offer()), whole.pack(weights))
        else:
            self._gathered.set()
        return closed is not None

    def _send(
        self, kind: TaskKind, message: pb.WorkerMessage, payload: Payload | None = None
    ) -> None:
        self._replies[kind] = _Reply(message, payload)
        self.outbox.put_nowait(self._replies[kind])

    def _fail(self, kind: TaskKind, reason: str) -> None:
        task = self._tasks[kind]
        failure = pb.Failure(kind=task.kind, round=task.round, reason=reason)
        self._send(kind, pb.WorkerMessage(failure=failure))

    async def _mean(self, closed: ClosedRound) -> Payload:
        """Return the sample-weighted mean of a relay's sites' updates, to upload as one update.

        The mean is encoded with the compression that the aggregator's task specifies.
        """
        task, base = self._tasks[closed.kind], self._publisher.rounds[closed.number - 1]
        uploads, models = self.receiver.uploads(), {base.round: base.model}
        _, updates, is_unchanged = await self._combiner.combine(closed, uploads, models)
        if is_unchanged:
            # A mean of equal weights could still differ from them by rounding.
            updates = {"": next(iter(updates.values()))._replace(samples=1)}
        packing, data, strategy = self.state.packings.changing, base.model.changing.data, FedAvg()
        mean = Reduction(packing, data, updates, fresh_state(strategy, packing)).combined(strategy)
        codec = codec_for(task.compression, packing, task.compression_step, from_relay=True)
        return await in_background(codec.encode_blocks, mean, data, task.seed)

    def _evaluation(self, closed: ClosedRound) -> pb.Evaluation:
        evaluation = pb.Evaluation(round=closed.number)
        _add_results(evaluation, closed)
        evaluation.sites.has_no_evaluators = closed.is_empty
        # The aggregator compares rounds site by site, so that no site's absence can decide.
        if metric := (self.state.settings.best_metric or "").partition(":")[2]:
            for name, answer in self._combiner.record_fields(closed)["participants"].items():
                value = float("nan") if metric in answer.undefined else answer.metrics.get(metric)
                evaluation.sites.scores.add(name=name, samples=answer.samples, value=value)
        return evaluation


def _inputs_of(task: pb.Task) -> tuple[object, ...]:
    """Return the fields of a task message that determine its result, such as its model and seed.

    A relay compares them to detect that the aggregator has sent the same task twice.
    """
    return (
        task.round,
        task.changing.digest,
        task.hyperparameters,
        task.seed,
        task.compression,
        task.compression_step,
    )


def _offer(closed: ClosedRound) -> pb.Offer:
    offer = pb.Offer(round=closed.number)
    _add_results(offer, closed)
    spent = [each.privacy for each in closed.answers.values() if each.samples]
    if all(spent):  # A relay reports the privacy of its least protected site.
        offer.epsilon = max(each.epsilon for each in spent if each)
        offer.delta = max(each.delta for each in spent if each)
    return offer


def _add_results(report: pb.Offer | pb.Evaluation, closed: ClosedRound) -> None:
    """Write the results of a relay's `closed` round into its `report` to the aggregator.

    They are the total sample count and combined metrics of its sites, and the names of the sites
    that were rejected or did not answer.
    """
    result = pool_results(closed.answers[name] for name in sorted(closed.answers))
    # One site's absurd count or metrics must not get the relay's whole report rejected.
    report.samples = min(result.samples, MAX_SAMPLES)
    sites_with = Counter(name for answer in closed.answers.values() for name in answer.metrics)
    kept = sorted(result.metrics, key=lambda name: -sites_with[name])[:MAX_METRICS]
    report.metrics.update({name: result.metrics[name] for name in kept})
    for name in result.metric_samples.keys() & kept:
        report.sites.metric_samples[name] = min(result.metric_samples[name], MAX_SAMPLES)
    report.statistics = encode_statistics(result)
    report.sites.rejected.update(islice(closed.rejected.items(), MAX_SITES_LISTED))
    report.sites.absent.update(islice(closed.absent.items(), MAX_SITES_LISTED))


class _Uplink(Session):
    """A relay's session with the aggregator. Unlike a worker, it works on several tasks at once."""

    def __init__(self, settings: WorkerSettings, relay: _Relay) -> None:
        super().__init__(settings, SitePolicy(settings))
        self._relay = relay
        self._fetcher = ModelFetcher(self._metrics)
        self._requesting = asyncio.Lock()
        """A lock held during a download or an upload, since a connection allows one at a time."""
        self._last_task = pb.Task()
        self._rules: asyncio.Task[None]

    async def run(self) -> None:
        """Stay connected to the aggregator until this relay's sites have the final model."""
        logger.info("Relay '%s' sends: %s.", self._settings.name, self._sends)
        self._rules = asyncio.create_task(self._relay.run())
        try:
            while not self._rules.done():
                try:
                    await self._connect()
                except _RoleChangedError:
                    continue
                except UnavailableError as error:
                    await first_of(self._back_off(error), self._until_ended())
                except JobError as error:
                    if not self._rules.done():  # The job itself has failed, and not this relay.
                        await self._relay.dismiss_workers(str(error))
                    raise
            self._rules.result()
        finally:
            self._rules.cancel()

    async def _until_ended(self) -> None:
        await asyncio.shield(self._rules)

    async def _back_off(self, error: UnavailableError) -> None:
        is_final, patience = self._last_task.final, self._settings.give_up_after
        self._backoff.give_up_after = (
            min(patience, FINAL_PATIENCE_SECONDS) if is_final else patience
        )
        try:
            await self._backoff.wait(error)
        except UnavailableError as last:
            if not is_final:
                raise JobError(f"{last} Start the relay again once it is back.") from error
            final = pb.Task(kind=pb.Task.FINISH, round=self._relay.state.last_round, final=True)
            if self._last_task.kind != final.kind:
                await self._relay.take(final, None)
            await self._until_ended()

    async def _work(self, connection: AggregatorConnection) -> None:
        relay = self._relay
        relay.greeted_as_evaluator = relay.state.only_evaluates
        await first_of(self._converse(connection), self._until_ended(), relay.watch_role())

    async def _converse(self, connection: AggregatorConnection) -> None:
        relay = self._relay
        # The aggregator asks again for every reply that it still wants.
        relay.outbox = asyncio.Queue()
        relay.recorder.repeat()
        # It cannot be known yet whether any site evaluates, so the relay says so in each round.
        hello = self._hello(is_relay=True, job_id=relay.job_id, evaluates=True)
        hello.only_evaluates = relay.greeted_as_evaluator
        ready = await relay.prepare(await connection.greet(hello, relay.answer))
        await self._say_ready(connection, ready)
        if ready.votes:
            ready = await relay.prepare(await connection.next_welcome())
            await connection.send(pb.WorkerMessage(ready=ready))
        await first_of(self._take_tasks(connection), self._send_replies(connection))

    async def _take_tasks(self, connection: AggregatorConnection) -> None:
        while True:
            task, model = await connection.next_task(), None
            if task.kind not in _KINDS:
                raise InputError("A relay cannot take part in a job with secure aggregation.")
            if task.kind != pb.Task.INITIALIZE:
                async with self._requesting:
                    model = await self._fetcher.fetch(task, self._relay.state.packings, connection)
                if model is None:
                    continue
            await self._relay.take(task, model)
            self._last_task = task

    async def _send_replies(self, connection: AggregatorConnection) -> None:
        while True:
            message, payload = await self._relay.outbox.get()
            for name, site in self._relay.recorder.take_news():
                record = pb.RelayedRecord(name=name, site_record=msgspec.json.encode(site))
                await connection.send(pb.WorkerMessage(relayed_record=record))
            if not message.HasField("offer"):
                await connection.send(message, JobError(message.failure.reason))
                continue
            offer = message.offer
            async with self._requesting:
                rejection = await connection.upload(message, payload)
            if rejection:
                logger.warning("Round %d rejected the relay's update: %s.", offer.round, rejection)
            elif offer.round:
                logger.info("Round %d: sent the mean of %d samples.", offer.round, offer.samples)
