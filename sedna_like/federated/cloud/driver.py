"""Drive a job: ask the state what is due, store it, and only then announce it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from sedna_like.data.schema import Schema
from sedna_like.federated.cloud.archive import Archive
from sedna_like.federated.cloud.hub import Hub
from sedna_like.federated.logic.state import Closed, Step
from sedna_like.storage.checkpoints import Checkpoint, checkpoint_of
from sedna_like.storage.journal import new_object
from sedna_like.storage.records import Contribution, EvaluationRecord, Manifest
from sedna_like.strategies import Strategy
from sedna_like.strategies.reduction import mean_metrics, reduce_updates
from sedna_like.transport.loop import in_background
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.layout import Array
from sedna_like.weights.packing import PackedModel

logger = logging.getLogger(__name__)

NOTICE_SECONDS = 1.0
REMINDER_SECONDS = 60.0

_AUDITED_SETTINGS = ("rounds", "workers", "quorum", "round_timeout", "lost_after", "seed")


class Driver:
    def __init__(
        self,
        hub: Hub,
        archive: Archive,
        strategy: Strategy,
        initial: list[Array] | None,
        after_round: Callable[[Checkpoint], Awaitable[None]] | None,
    ) -> None:
        self._hub = hub
        self._state = hub.state
        self._archive = archive
        self._strategy = strategy
        self._initial = initial
        self._after_round = after_round
        self._manifest: Manifest | None = None
        self._evaluation: EvaluationRecord | None = None
        self._reported_round: int | None = None
        self._serve_until = 0.0
        self._notice, self._noticed_at = "", time.monotonic()

    async def resume(self) -> None:
        """Take up where the store left off, if it holds this job."""
        found = await self._archive.last_good_round()
        if found is None:
            return
        if self._initial is not None:
            await self._archive.check_started_from(self._initial)
        manifest, model = found
        evaluated, evaluation = await self._archive.evaluation(manifest)
        now = time.monotonic()
        schema = msgspec.convert(manifest.schema, Schema)
        self._state.resume(schema, manifest.layout, manifest.enrolled, now)
        self._announce(manifest, model, evaluated=evaluated)
        self._evaluation = evaluation
        unevaluated = not evaluated and any(manifest.enrolled.values())
        if manifest.round < self._hub.settings.rounds or unevaluated:
            logger.info("Resuming after round %d.", manifest.round)
            return
        lost_after = self._hub.settings.lost_after
        logger.info("The job is finished already. Serving its model for %g s.", lost_after)
        self._serve_until = now + lost_after

    async def run(self) -> Checkpoint:
        revision = -1
        while True:
            self._hub.changed.clear()
            now = time.monotonic()
            closed = self._state.advance(now)
            if closed is not None and closed.step == Step.STORE_EVALUATION:
                await self._store_evaluation(closed)
                continue
            if self._state.evaluation is None:
                await self._report_round()
            if closed is not None:
                await self._store_round(closed)
                continue
            if self._state.is_over(now) and now >= self._serve_until:
                return self._checkpoint()
            if revision != self._state.revision:
                revision = self._state.revision
                for connection in self._hub.connections.values():
                    connection.wake()
            await self._wait(now)

    async def _wait(self, now: float) -> None:
        state, metrics = self._state, self._hub.metrics
        if state.stored_round is None:
            metrics.enter("joining")
        else:
            metrics.enter(
                "training" if state.training else "releasing" if state.release else "evaluating"
            )
        metrics.connected.set(len(self._hub.connections))
        metrics.awaited.set(state.awaited_count())
        if now >= self._noticed_at + NOTICE_SECONDS:
            self._give_notice(now)
        times = (state.next_deadline(now), self._serve_until, now + NOTICE_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(min(due - now for due in times if due and due > now)):
                await self._hub.changed.wait()

    def _give_notice(self, now: float) -> None:
        """Tell the log and the workers what the job waits for, when that is news."""
        hub, state = self._hub, self._state
        held_up = state.stored_round is None or state.is_stuck
        if not held_up and now < self._noticed_at + REMINDER_SECONDS:
            return
        summary = state.summary(now)
        if summary == self._notice and now < self._noticed_at + REMINDER_SECONDS:
            return
        self._notice, self._noticed_at = summary, now
        below_quorum = state.is_stuck and state.stored_round is not None
        logger.log(logging.WARNING if below_quorum else logging.INFO, "%s", summary)
        for connection in hub.connections.values() if held_up else ():
            connection.send(pb.AggregatorMessage(notice=pb.Notice(text=summary)))

    async def _store_round(self, closed: Closed) -> None:
        self._hub.metrics.enter("reducing")
        model = await in_background(self._next_model, closed)
        self._hub.staging.clear()
        self._hub.metrics.enter("storing")
        manifest = self._manifest_of(closed, model)
        await self._archive.commit(manifest, model)
        self._announce(manifest, model, evaluated=False)
        self._hub.metrics.show_model("train", manifest.metrics)
        if manifest.round == 0:
            source = ", ".join(manifest.participants) or "initial_model"
            logger.info(
                "Stored the starting model, from %s, in %s.", source, self._archive.journal.url()
            )
            return
        logger.info(
            "Stored round %d of %d: %d workers, %d samples%s.",
            manifest.round,
            self._hub.settings.rounds,
            len(manifest.participants),
            sum(given.samples for given in manifest.participants.values()),
            _listed(manifest.metrics),
        )

    def _next_model(self, closed: Closed) -> PackedModel:
        packings, uploads = self._hub.packings, self._hub.staging.uploads
        counted = {
            name: uploads[name] for name, given in closed.poll.answers.items() if given.digest
        }
        if (base := self._hub.model) is not None:
            changing = reduce_updates(self._strategy, packings.changing, counted)
            return PackedModel(packings, changing, base.frozen)
        if self._initial is not None:
            return PackedModel.of(packings, self._initial)
        (donated,) = counted.values()
        places = packings.whole.places
        return PackedModel.of(
            packings,
            [
                donated.read(places[i]).reshape(t.shape)
                for i, t in enumerate(packings.layout.tensors)
            ],
        )

    def _manifest_of(self, closed: Closed, model: PackedModel) -> Manifest:
        poll, settings, now = closed.poll, self._hub.settings, datetime.now(UTC)
        if self._manifest is not None:
            frozen = self._manifest.frozen
        else:
            frozen = new_object(0, model.frozen) if len(model.frozen.data) else None
        audited: dict[str, Any] = {name: getattr(settings, name) for name in _AUDITED_SETTINGS}
        return Manifest(
            round=poll.round,
            generation=self._archive.generation_for(poll.round),
            started_at=now - timedelta(seconds=time.monotonic() - poll.opened_at),
            closed_at=now,
            settings=audited | {"strategy": repr(self._strategy)},
            schema=msgspec.to_builtins(self._state.schema),
            layout=model.packings.layout,
            changing=new_object(poll.round, model.changing),
            frozen=frozen,
            enrolled={
                name: member.evaluates for name, member in self._state.roster.members.items()
            },
            participants=poll.answers,
            rejected=poll.rejected,
            absent=closed.absent,
            metrics=_mean_metrics(poll.answers),
        )

    def _announce(self, manifest: Manifest, model: PackedModel, *, evaluated: bool) -> None:
        self._manifest, self._evaluation, self._initial = manifest, None, None
        self._hub.model = model
        self._hub.metrics.round.set(manifest.round)
        self._noticed_at = time.monotonic()
        self._state.announce(manifest.round, time.monotonic(), evaluated=evaluated)

    async def _store_evaluation(self, closed: Closed) -> None:
        assert self._manifest is not None
        self._hub.metrics.enter("storing")
        record = EvaluationRecord(
            round=closed.poll.round,
            closed_at=datetime.now(UTC),
            participants=closed.poll.answers,
            rejected=closed.poll.rejected,
            absent=closed.absent,
            metrics=_mean_metrics(closed.poll.answers),
        )
        await self._archive.record(self._manifest, record)
        self._evaluation = record
        self._hub.metrics.show_model("evaluation", record.metrics)
        logger.info(
            "Evaluated round %d: %d workers%s.",
            record.round,
            len(record.participants),
            _listed(record.metrics),
        )

    async def _report_round(self) -> None:
        if self._after_round and self._manifest and self._manifest.round != self._reported_round:
            self._reported_round = self._manifest.round
            await self._after_round(self._checkpoint())

    def _checkpoint(self) -> Checkpoint:
        assert self._manifest is not None and self._hub.model is not None
        return checkpoint_of(self._manifest, self._hub.model, self._evaluation)


def _mean_metrics(answers: Mapping[str, Contribution]) -> dict[str, float]:
    return mean_metrics((answers[name].samples, answers[name].metrics) for name in sorted(answers))


def _listed(metrics: Mapping[str, float], most: int = 6) -> str:
    return "".join(f", {name} {value:.4g}" for name, value in list(metrics.items())[:most])
