"""A relay: an aggregator to the sites of one plant, and one worker to the tier above."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import replace
from functools import partial

from sedna_like.data import Schema
from sedna_like.data.schema.agreement import merged
from sedna_like.data.schema.description import Description
from sedna_like.errors import EstimatorError, JobError
from sedna_like.federated.cloud.combiner import Combiner
from sedna_like.federated.cloud.connection import PublishedModel
from sedna_like.federated.cloud.service import FederationService, RoundServer
from sedna_like.federated.edge.requests import JobRecord, TrainRequest, Update
from sedna_like.federated.edge.tasks import StalledError
from sedna_like.federated.logic.relayed import RelayState
from sedna_like.federated.logic.rounds import (
    ClosedRound,
    Evaluation,
    Release,
    Round,
    TrainingRound,
    format_reasons,
)
from sedna_like.federated.queries import ColumnQuery, DescriptionQuery, Sums
from sedna_like.federated.results import Result, pool_results
from sedna_like.federated.worker import WorkerSession, worker_name
from sedna_like.monitoring import serving_metrics
from sedna_like.settings.peers import (
    MAX_ROUNDS,
    AggregatorSettings,
    Feature,
    RelaySettings,
    WorkerSettings,
)
from sedna_like.settings.policy import SitePolicy
from sedna_like.storage.records import Spent
from sedna_like.strategies import FedAvg
from sedna_like.strategies.reduction import (
    Reduction,
    WeightedUpdate,
    fresh_state,
)
from sedna_like.transport.endpoints import Listener
from sedna_like.transport.loop import run_blocking
from sedna_like.weights.codec import codec_for
from sedna_like.weights.packing import ModelPacking, PackedModel, Payload, allocate


def run_relay(settings: RelaySettings) -> None:
    """Block until the job has ended, and the sites have its final model."""
    shared = {name: getattr(settings, name) for name in ("job", "give_up_after", "insecure")}
    own = ("listen", "workers", "quorum", "round_timeout", "lost_after")
    below = AggregatorSettings(
        rounds=MAX_ROUNDS, **shared, **{n: getattr(settings, n) for n in own}
    )
    name = worker_name(settings.name, settings.tls_dir)
    # What a relay passes on has been filtered by its sites already.
    shared |= {"min_count": 1, "disclose": ("errors",)}
    above = WorkerSettings(
        aggregator=settings.aggregator, name=name, tls_dir=settings.tls_dir, **shared
    )
    listener = Listener(settings.listen, settings.listen_tls_dir, settings.insecure)

    async def run(caller: Executor) -> None:
        relay = _Relay(below, SitePolicy(above))
        session = WorkerSession(above, relay, caller)
        expiry = listener.certificate_expires_at
        with (
            closing(relay.receiver),
            serving_metrics(relay.metrics.registry, settings.metrics_listen, expiry),
        ):
            async with FederationService(relay, listener, {Feature.RELAY}).serving():
                await relay.gather()
                await session.run()

    run_blocking(run)


class _Relay(RoundServer):
    """The `Trainer` of a relay. Each method blocks while the event loop has the sites do it."""

    state: RelayState
    has_loaded_model = False
    is_relay = True

    def __init__(self, settings: AggregatorSettings, policy: SitePolicy) -> None:
        state = RelayState(settings, time.monotonic(), None)
        super().__init__(state, Combiner(settings, FedAvg()))
        self.policy = policy
        self.description = Description()
        self._answers: dict[object, Description | Sums] = {}
        self.evaluates = self.roles_assumed = False
        self._loop = asyncio.get_running_loop()

    @property
    def schema(self) -> Schema | None:
        return self.state.schema

    @property
    def packings(self) -> ModelPacking:
        return self.state.packings

    async def gather(self) -> None:
        await self._until_closed(self.state.gather)
        self.description = merged(self.state.applicants())
        self.evaluates = self.state.has_evaluating_applicant()

    def answer(self, query: DescriptionQuery | ColumnQuery) -> Description | Sums:
        """Put the aggregator's query to the sites, and combine their answers."""
        if self.schema is None:
            self._run(partial(self.state.gather, query=query))
            self._answers[query] = self.state.gathering.answer
        elif query not in self._answers:
            raise JobError("The job has started again with other sites. Start the relay again.")
        return self._answers[query]

    def prepare(self, schema: Schema, seed: int, required: Sequence[str]) -> None:
        if self.schema is None:
            self._publisher.seed, self._publisher.required = seed, required
            self._run(partial(self.state.admit, schema))
            self.roles_assumed = self.receiver.roles_assumed
        elif (schema, required) != (self.schema, self._publisher.required):
            raise JobError("The job's schema or strategy has changed. Start the relay again.")

    def enter(self, job: JobRecord) -> None:
        """Do nothing, since a relay keeps no state of its own."""

    def initial_weights(self) -> Update:
        (name,) = self._run(self.state.ask_for_weights).answers
        upload, whole = self.receiver.uploads()[name], self.packings.whole
        data = allocate(whole.size)
        for segment in whole.segments:
            segment.view(data)[:] = upload.read(segment)
        return Update(Result(0, {}), Payload.of(data))

    def evaluate(self, model: PackedModel, job_id: str, round: int) -> Result:
        answers = self._round(Evaluation, round, PublishedModel(job_id, round, model)).answers
        return pool_results(answers[name] for name in sorted(answers))

    def train(self, request: TrainRequest) -> Update:
        base, packing = request.model.changing.data, self.packings.changing
        self._loop.call_soon_threadsafe(self.state.follow, request.job_seed, request.last_round)
        published = PublishedModel(request.job_id, request.round - 1, request.model)
        closed = self._round(TrainingRound, request.round, published, **request.hyperparameters)
        answers = {name: each for name, each in sorted(closed.answers.items()) if each.samples}
        result, uploads = pool_results(answers.values()), self.receiver.uploads()
        if spent := [each.privacy for each in answers.values() if each.privacy]:
            weakest = Spent(max(s.epsilon for s in spent), max(s.delta for s in spent))
            result = replace(result, privacy=weakest if len(spent) == len(answers) else None)
        updates = {
            n: WeightedUpdate(each.samples, uploads[n].weights(base)) for n, each in answers.items()
        }
        mean = Reduction(packing, base, updates, fresh_state(FedAvg(), packing)).combined(FedAvg())
        codec = codec_for(request.compression, packing, request.compression_step, from_relay=True)
        return Update(result, codec.encode_blocks(mean, base, request.seed))

    def finish(self, model: PackedModel, job_id: str, round: int) -> None:
        self._round(Release, round, PublishedModel(job_id, round, model))

    def _round(
        self,
        kind: type[Round],
        number: int,
        published: PublishedModel,
        /,
        **hyperparameters: object,
    ) -> ClosedRound:
        def open_round(now: float) -> None:
            self.receiver.free_uploads()
            self._publisher.publish(published, hyperparameters)
            self.metrics.round.set(published.round)
            self.metrics.round_started.set_to_current_time()
            self.state.open(kind, number, published.round, now)

        return self._run(open_round)

    def _run(self, open_round: Callable[[float], None]) -> ClosedRound:
        return asyncio.run_coroutine_threadsafe(self._until_closed(open_round), self._loop).result()

    async def _until_closed(self, open_round: Callable[[float], None]) -> ClosedRound:
        open_round(time.monotonic())
        try:
            while not (closed := self._advance(now := time.monotonic())):
                if reasons := self.state.abandon(now):
                    raise EstimatorError(
                        f"Too many of the relay's sites failed{format_reasons(reasons)}."
                    )
                await self._wait(now)
        except JobError as error:
            raise StalledError(str(error)) from None
        return closed
