"""Turn a closed poll into what is stored."""

import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import msgspec

from sedna_like.federated.cloud.draft import Draft
from sedna_like.federated.cloud.hub import Hub
from sedna_like.federated.cloud.snapshot import Snapshot, bytes_of
from sedna_like.federated.cloud.staging import Upload
from sedna_like.federated.logic.state import Closed
from sedna_like.storage.journal import new_object
from sedna_like.storage.records import (
    Contribution,
    Enrolment,
    EvaluationRecord,
    Manifest,
    StoredObject,
)
from sedna_like.strategies.catalogue import describe_strategy
from sedna_like.strategies.reduction import Reduction, Update, fresh_state, mean_metrics
from sedna_like.strategies.strategy import Floats
from sedna_like.weights.compression import Compressor
from sedna_like.weights.layout import Array
from sedna_like.weights.packing import Bytes, PackedModel, Payload, Segment

_AUDITED_SETTINGS = (
    "rounds",
    "workers",
    "quorum",
    "round_timeout",
    "lost_after",
    "seed",
    "sample_size",
    "best_metric",
    "patience",
    "keep_last",
    "compression",
)


def close_round(hub: Hub, closed: Closed, draft: Draft, enrolled: dict[str, Enrolment]) -> Snapshot:
    """Reduce the staged updates. This is slow, and runs beside the event loop."""
    poll, previous, generation = closed.poll, hub.snapshot, draft.generation
    uploads = {name: hub.staging.uploads[name] for name, a in poll.answers.items() if a.digest}
    model, state = (
        _next_model(hub, previous, uploads, draft) if previous else _first_model(hub, uploads)
    )
    if previous:
        frozen = previous.manifest.frozen
    else:
        frozen = new_object(0, generation, model.frozen) if model.frozen.data.size else None
    # Round 0's state is all zeros, and is not stored.
    has_state = previous is not None and state.size > 0
    now = datetime.now(UTC)
    manifest = Manifest(
        job_id=previous.manifest.job_id if previous else secrets.token_hex(8),
        round=poll.round,
        generation=generation,
        started_at=now - timedelta(seconds=time.monotonic() - poll.opened_at),
        closed_at=now,
        settings=msgspec.to_builtins(
            {name: getattr(hub.settings, name) for name in _AUDITED_SETTINGS},
            enc_hook=lambda number: number.item(),
        ),
        schema=msgspec.to_builtins(hub.state.schema),
        layout=model.packings.layout,
        changing=StoredObject(draft.key, model.changing.digest),
        frozen=frozen,
        strategy=describe_strategy(hub.plan.strategy),
        strategy_state=new_object(poll.round, generation, Payload.of(bytes_of(state)))
        if has_state
        else None,
        hyperparameters=msgspec.to_builtins(hub.hyperparameters, str_keys=True),
        enrolled=enrolled,
        participants=poll.answers,
        rejected=poll.rejected,
        absent=closed.absent,
        metrics=_mean_metrics(poll.answers),
    )
    assert hub.state.schema is not None
    return Snapshot(manifest, model, state, hub.state.schema)


def close_evaluation(closed: Closed) -> EvaluationRecord:
    return EvaluationRecord(
        round=closed.poll.round,
        closed_at=datetime.now(UTC),
        participants=closed.poll.answers,
        rejected=closed.poll.rejected,
        absent=closed.absent,
        metrics=_mean_metrics(closed.poll.answers),
    )


def _first_model(hub: Hub, uploads: Mapping[str, Upload]) -> tuple[PackedModel, Floats]:
    packings, weights = hub.packings, hub.plan.initial
    if weights is None:
        (donated,) = uploads.values()
        places = packings.whole.places
        tensors = enumerate(packings.layout.tensors)
        weights = [donated.read(places[index]).reshape(spec.shape) for index, spec in tensors]
    return PackedModel.of(packings, weights), fresh_state(hub.plan.strategy, packings.changing)


def _next_model(
    hub: Hub, previous: Snapshot, uploads: Mapping[str, Upload], draft: Draft
) -> tuple[PackedModel, Floats]:
    base, state = previous.model, previous.strategy_state
    updates: Mapping[str, Update] = uploads
    if compressor := hub.compressor:
        updates = {n: _Expanded(u, compressor, base.changing.data) for n, u in uploads.items()}
    reduction = Reduction(hub.packings.changing, base.changing.data, updates, state)
    return PackedModel(
        hub.packings, reduction.apply(hub.plan.strategy, draft.append), base.frozen
    ), state


@dataclass(frozen=True)
class _Expanded:
    upload: Upload
    compressor: Compressor
    base: Bytes

    @property
    def samples(self) -> int:
        return self.upload.samples

    def read(self, block: Segment) -> Array:
        return self.compressor.expand(self.upload.read, self.base, block)


def _mean_metrics(answers: Mapping[str, Contribution]) -> dict[str, float]:
    return mean_metrics((answers[name].samples, answers[name].metrics) for name in sorted(answers))
