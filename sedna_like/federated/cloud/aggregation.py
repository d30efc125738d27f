"""Turn a closed round into what is stored: the next server state, or an evaluation record."""

import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from sedna_like.data import Schema
from sedna_like.federated.cloud.initial_model import padded
from sedna_like.federated.cloud.staging import Upload
from sedna_like.federated.cloud.store import STRATEGY, ModelStream, ServerState, bytes_of
from sedna_like.federated.cloud.unmasking import group_means
from sedna_like.federated.cloud.user_code import UserCode
from sedna_like.federated.logic.rounds import ClosedRound
from sedna_like.federated.masking.ring import Ring
from sedna_like.federated.results import metrics_to_store
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.storage.records import (
    Enrolment,
    EvaluationRecord,
    Manifest,
    StoredObject,
)
from sedna_like.storage.round_store import new_object
from sedna_like.strategies import Strategy
from sedna_like.strategies.reduction import Reduction, WeightedUpdate, fresh_state, rebased
from sedna_like.strategies.sampling import seed_for
from sedna_like.weights.codec import codec_for
from sedna_like.weights.packing import PackedModel, Packings, Payload

_AUDITED_SETTINGS = (
    "rounds",
    "workers",
    "quorum",
    "round_timeout",
    "lost_after",
    "forget_after",
    "seed",
    "sample_size",
    "best_metric",
    "patience",
    "keep_last",
    "compression",
    "compression_step",
    "buffer_size",
    "max_staleness",
    "secure_aggregation",
    "secure_range",
    "site_epsilon",
    "site_delta",
)


@dataclass(frozen=True, kw_only=True)
class Aggregation:
    """One closed round with its uploads. Its methods are slow, and run beside the event loop."""

    closed: ClosedRound
    uploads: Mapping[str, Upload]
    bases: Mapping[int, ServerState]
    """The rounds that the updates were trained from."""
    stream: ModelStream
    code: UserCode
    settings: AggregatorSettings
    schema: Schema
    packings: Packings
    enrolled: dict[str, Enrolment]
    hyperparameters: dict[str, Any]

    def first_state(self) -> ServerState:
        """Make round 0, from `initial_model` or else from the one upload."""
        packings, weights = self.packings, self.code.initial_weights
        if weights is None:
            (upload,) = (self.uploads[name] for name in self.closed.answers)
            places, tensors = packings.whole.places, enumerate(packings.layout.tensors)
            weights = [upload.read(places[index]).reshape(spec.shape) for index, spec in tensors]
        model = PackedModel.of(packings, padded(weights, packings.layout))
        frozen = self._new_object(model.frozen) if model.frozen.data.size else None
        tensors_at_start = {STRATEGY: fresh_state(self.code.strategy, packings.changing)}
        manifest = self._manifest(secrets.token_hex(8), model, frozen)
        return ServerState(manifest, self.schema, model, tensors_at_start)

    def next_state(self, previous: ServerState) -> ServerState:
        """Reduce the updates. This advances the tensors of `previous` in place."""
        if self.settings.secure_aggregation:
            ring = Ring(self.packings.changing, self.settings.secure_range)
            base = previous.model.changing.data
            closed, means = group_means(self.closed, self.uploads, ring, base, self.settings)
            return replace(self, closed=closed).stepped(previous, means, self.code.unclipped)
        return self.stepped(previous, self.updates(previous), self.code.strategy)

    def updates(self, previous: ServerState) -> dict[str, WeightedUpdate]:
        """Return each site's plain update, as weights near those of `previous`."""
        return {
            name: self._summand(name, previous)
            for name, answer in self.closed.answers.items()
            if answer.samples
        }

    def stepped(
        self, previous: ServerState, updates: Mapping[str, WeightedUpdate], strategy: Strategy
    ) -> ServerState:
        base, slots = previous.model.changing.data, previous.tensors[STRATEGY]
        changing, change = previous.model.changing, None
        if updates:
            reduction = Reduction(self.packings.changing, base, updates, slots)
            settings = self.settings
            codec = codec_for(settings.compression, reduction.packing, settings.compression_step)
            if codec.encodes_downloads:
                seed = seed_for(settings.seed, self.closed.number, "")
                changing, change = codec.encode_download(reduction.apply(strategy), base, seed)
            else:
                changing = reduction.apply(strategy, self.stream.append)
        model = replace(previous.model, changing=changing)
        stored_slots = self._new_object(Payload.of(bytes_of(slots))) if slots.size else None
        last = previous.manifest
        manifest = self._manifest(last.job_id, model, last.frozen, stored_slots)
        return replace(previous, manifest=manifest, model=model, change=change)

    def _summand(self, name: str, previous: ServerState) -> WeightedUpdate:
        answer, newest = self.closed.answers[name], previous.model.changing.data
        assert answer.base is not None
        base = self.bases[answer.base].model.changing.data
        update = WeightedUpdate(answer.samples, self.uploads[name].weights(base))
        return rebased(update, base, newest, previous.manifest.round - answer.base)

    def _new_object(self, payload: Payload) -> StoredObject:
        return new_object(self.closed.number, self.stream.generation, payload)

    def _manifest(
        self,
        job_id: str,
        model: PackedModel,
        frozen: StoredObject | None,
        strategy_state: StoredObject | None = None,
    ) -> Manifest:
        closed, now = self.closed, datetime.now(UTC)
        participants, metrics, statistics = metrics_to_store(closed.answers)
        return Manifest(
            job_id=job_id,
            round=closed.number,
            generation=self.stream.generation,
            started_at=now - timedelta(seconds=time.monotonic() - closed.opened_at),
            closed_at=now,
            settings=msgspec.to_builtins(
                {name: getattr(self.settings, name) for name in _AUDITED_SETTINGS},
                enc_hook=lambda number: number.item(),
            ),
            schema=msgspec.to_builtins(self.schema),
            layout=self.packings.layout,
            changing=StoredObject(self.stream.key, model.changing.digest),
            frozen=frozen,
            strategy=self.code.strategy_name,
            strategy_settings=self.code.strategy_settings,
            strategy_state=strategy_state,
            hyperparameters=msgspec.to_builtins(self.hyperparameters, str_keys=True),
            enrolled=self.enrolled,
            participants=participants,
            rejected=closed.rejected,
            absent=closed.absent,
            metrics=metrics,
            statistics=statistics,
        )


def evaluation_record(closed: ClosedRound) -> EvaluationRecord:
    participants, metrics, statistics = metrics_to_store(closed.answers)
    return EvaluationRecord(
        round=closed.number,
        closed_at=datetime.now(UTC),
        participants=participants,
        rejected=closed.rejected,
        absent=closed.absent,
        metrics=metrics,
        statistics=statistics,
    )
