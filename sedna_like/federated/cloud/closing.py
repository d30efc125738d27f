"""Turn a closed poll into what is stored."""

import secrets
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from functools import partial

import msgspec

from sedna_like.federated.cloud.draft import Draft
from sedna_like.federated.cloud.hub import Hub
from sedna_like.federated.cloud.snapshot import Snapshot, bytes_of
from sedna_like.federated.logic.orders import Closed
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
from sedna_like.weights.layout import Array
from sedna_like.weights.packing import PackedModel, Payload, Segment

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
    if previous:
        model, state = _next_model(hub, previous, poll.answers, draft), previous.strategy_state
        frozen = previous.manifest.frozen
    else:
        model = _first_model(hub, poll.answers)
        state = fresh_state(hub.plan.strategy, model.packings.changing)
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


def _first_model(hub: Hub, answers: Mapping[str, Contribution]) -> PackedModel:
    packings, weights = hub.packings, hub.plan.initial
    if weights is None:
        (donated,) = (hub.staging.uploads[name] for name in answers)
        places = packings.whole.places
        tensors = enumerate(packings.layout.tensors)
        weights = [donated.read(places[index]).reshape(spec.shape) for index, spec in tensors]
    return PackedModel.of(packings, weights)


def _next_model(
    hub: Hub, previous: Snapshot, answers: Mapping[str, Contribution], draft: Draft
) -> PackedModel:
    """This advances the strategy's state in place."""
    base = previous.model.changing.data

    def reader(name: str) -> Callable[[Segment], Array]:
        read = hub.staging.uploads[name].read
        return partial(hub.compressor.expand, read, base) if hub.compressor else read

    updates = {name: Update(a.samples, reader(name)) for name, a in answers.items() if a.samples}
    reduction = Reduction(hub.packings.changing, base, updates, previous.strategy_state)
    changing = reduction.apply(hub.plan.strategy, draft.append)
    return PackedModel(hub.packings, changing, previous.model.frozen)


def _mean_metrics(answers: Mapping[str, Contribution]) -> dict[str, float]:
    return mean_metrics((answers[name].samples, answers[name].metrics) for name in sorted(answers))
