"""One step of incremental learning: fine-tune, compare, promote."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import numpy as np

from sedna_like.backend.metrics import read_result
from sedna_like.data import DataSource, Schema
from sedna_like.errors import InputError, blamed_on, printable
from sedna_like.incremental.attempts import Attempt, last_attempt, read_seen, write_seen
from sedna_like.incremental.samples import (
    Digests,
    check_same_columns,
    count_new,
    data_sets,
    digests_of,
    rows_of,
    split,
    without,
)
from sedna_like.metrics.statistics import with_class_values
from sedna_like.models import Model, ModelStore, ModelVersion
from sedna_like.models.aliases import Alias
from sedna_like.models.comparison import sample_rows
from sedna_like.models.formats import PREDICTION_FORMATS, Artifact, load_backend, save_as
from sedna_like.models.gate import Gate
from sedna_like.models.labelled import joined
from sedna_like.models.profiles import profile_of
from sedna_like.models.records import Move, Reference
from sedna_like.models.scoring import score
from sedna_like.monitoring import show_progress
from sedna_like.settings.checks import check_count, check_goal
from sedna_like.settings.peers import DEFAULT_MODELS
from sedna_like.settings.reading import ReadingSettings
from sedna_like.storage.locations import open_store
from sedna_like.weights.layout import is_finite

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What a step has done."""

    status: Literal["waiting", "promoted", "rejected", "overtaken"]
    """With "waiting", nothing was trained. With "overtaken", the candidate is better, but the alias
    was moved meanwhile and stays where it was put."""
    new_samples: int
    """The rows that have arrived since the last candidate."""
    base: int
    """The version at which the alias pointed."""
    candidate: int | None = None
    """The version that the step has stored."""
    base_metrics: dict[str, float] = field(default_factory=dict)
    """The base's metrics on the held-out rows."""
    candidate_metrics: dict[str, float] = field(default_factory=dict)
    """The candidate's metrics on the same rows."""
    unmet: tuple[str, ...] = ()
    """How the candidate fails the conditions of `require`."""


def retrain(
    model: str,
    new_data: Any,
    *,
    models: str | Path = DEFAULT_MODELS,
    estimator: Any = None,
    old_data: Any = None,
    valid_data: Any = None,
    metric: str = "max:accuracy",
    min_gain: float = 0.0,
    require: Sequence[str] = (),
    min_samples: int = 100,
    hyperparameters: Mapping[str, Any] | None = None,
    reading: Mapping[str, Any] | None = None,
) -> Outcome:
    """Fine-tune a stored model, store the result, and move the alias to it if it is better.

    The step may be killed and repeated at any point. Storing the candidate commits it, together
    with its verdict and the rows that it saw. Each kind of data is an (x, y) pair, a `DataSource`,
    a file or a folder of files.

    Args:
        model: The alias to improve, as NAME@ALIAS.
        new_data: Labelled data that grows.
        models: The model store: a folder, file:// or s3://bucket/prefix.
        estimator: The class that the weights are for. A Keras file needs none.
        old_data: Earlier data to mix in, so that the model does not forget it.
        valid_data: Data on which both models are compared. By default, a fifth of the new.
        metric: The metric of `evaluate` that decides, such as max:accuracy or min:loss.
        min_gain: By how much more the candidate must win.
        require: Conditions that it must meet too, such as "accuracy>=0.9" or "recall/*>=base".
        min_samples: Do nothing until this many rows have arrived since the last candidate.
        hyperparameters: Keywords for the estimator's `train`.
        reading: The keywords with which `sedna_like.data.load` reads files, such as `label`.
    """
    show_progress()
    reference = Reference.parse(model)
    _check_request(reference, metric, min_gain, min_samples)
    (name, label), gate = reference, Gate(require)
    store, objects = ModelStore(models), open_store(models)
    alias = Alias(objects, name, label)
    store.resolve(model)
    move = alias.last_move()
    assert move is not None
    candidate, attempt = last_attempt(store.versions(name), label) or (None, None)
    if candidate and attempt and attempt.better and attempt.move == move.number:
        return _conclude(alias, move, candidate, attempt)

    base = store.resolve(f"{name}@{move.version}")
    if base.format in PREDICTION_FORMATS:
        raise InputError(
            f"{base} is in the format {base.format}, which cannot be trained. Retrain the model "
            "that it was exported from, and then convert that with `sedna-like export --model`."
        )
    schema, settings = base.schema, ReadingSettings.of(reading)
    sources = data_sets(new_data, settings, schema)
    if not sources:
        return Outcome(status="waiting", new_samples=0, base=base.number)
    new = joined(sources)
    digests = digests_of(new)
    count = count_new(digests, read_seen(objects, name, attempt))
    if count < min_samples:
        return Outcome(status="waiting", new_samples=count, base=base.number)

    old = data_sets(old_data, settings, schema)
    if old_data is not None and not old:
        logger.warning("The old data has no rows, so the model may forget.")
    valid = data_sets(valid_data, settings, schema)
    check_same_columns([*sources, *old, *valid])
    if valid_data is None:
        new, held_out = split(new, digests)
        # Labelled rows may have been filed among the old ones too.
        training = without(joined([new, *old]), digests_of(held_out))
    else:
        training = joined([new, *old])
        held_out = _held_out(valid, digests, digests_of(training))
    current = store.get(base, estimator=estimator)
    before = _evaluate(current, held_out)
    direction, _, deciding = metric.partition(":")
    if deciding not in before:
        raise InputError(
            f"evaluate() gives no '{deciding}' for {base}, only: {printable(', '.join(before))}. "
            "Give one of these as --metric."
        )
    bounds = _scores(current, held_out, gate)
    gate.check_applies(bounds, schema.classes)
    artifact = _fine_tuned(current, base, training, hyperparameters or {})
    # What is judged is what would be served: the model as it comes back from its bytes.
    reloaded = Model(load_backend(artifact, estimator, "The candidate"), schema)
    after = _evaluate(reloaded, held_out)
    gain = (after.get(deciding, math.nan) - before[deciding]) * (1 if direction == "max" else -1)
    # A metric that has gone missing was not finite.
    is_sound = before.keys() <= after.keys() and _has_finite_weights(reloaded)
    scores = _scores(reloaded, held_out, gate) if is_sound else {}
    unmet = tuple(gate.unmet(bounds, scores, schema.classes))
    if is_sound:
        typical = sample_rows(training, Schema())
        artifact = replace(artifact, profile=profile_of(reloaded.backend.predict, schema, typical))
    attempt = Attempt(
        retrained_for=label,
        base=base.number,
        better=is_sound and gain > min_gain and not unmet,
        unmet=unmet,
        base_metrics=before,
        new_samples=count,
        move=move.number,
        rows=write_seen(objects, name, digests),
    )
    candidate = store.put(name, artifact, metrics=after, origin=asdict(attempt))
    return _conclude(alias, move, candidate, attempt)


def _check_request(reference: Reference, metric: str, min_gain: float, min_samples: int) -> None:
    if not reference.is_alias:
        raise InputError(f"{reference} is no alias that could be moved. Write NAME@ALIAS.")
    check_goal(metric, "metric")
    if not isinstance(min_gain, Real) or not 0 <= min_gain < math.inf:
        raise InputError(f"min_gain is {min_gain!r}. Give a number that is 0 or more.")
    check_count(min_samples, "min_samples", 0, 10**12)


def _held_out(sources: list[DataSource], new: Digests, trained_on: Digests) -> DataSource:
    if not sources:
        raise InputError("The validation data has no rows. Give some, or leave it out.")
    held_out = joined(sources)
    digests = digests_of(held_out)
    if np.array_equal(np.sort(digests), np.sort(new)):
        raise InputError(
            "The validation data is the new data, on which any candidate looks better. "
            "Give other rows, or leave it out."
        )
    # Not an error, because data with few distinct rows repeats them by nature.
    if shared := np.count_nonzero(np.isin(digests, trained_on)):
        logger.warning(
            "%d of the %d validation rows are trained on too, which flatters the candidate.",
            shared,
            len(digests),
        )
    return held_out


def _fine_tuned(
    model: Model, base: ModelVersion, data: DataSource, hyperparameters: Mapping[str, Any]
) -> Artifact:
    if unused := model.backend.methods.unused(hyperparameters):
        raise InputError(f"train() does not take {', '.join(unused)}. Check the spelling.")
    logger.info("Fine-tuning %s on %d rows.", base, len(data))
    # Mixed here, because an estimator that does not shuffle would end on the old rows alone.
    order = np.random.default_rng(base.number).permutation(len(data))
    mixed = rows_of(data, order)
    seed = {"seed": base.number} if model.backend.methods.train.takes("seed") else {}
    with blamed_on("The estimator", "in train"):
        model.backend.train(mixed, **{**seed, **hyperparameters})
    return save_as(model, base.format, needs_estimator=base.estimator is not None)


def _evaluate(model: Model, data: DataSource) -> dict[str, float]:
    with blamed_on("The estimator", "in evaluate"):
        returned = model.backend.evaluate(data)
        metrics = with_class_values(*read_result(returned, "evaluate", model.backend))
    metrics.pop("num_samples", None)
    return metrics


def _scores(model: Model, data: DataSource, gate: Gate) -> dict[str, float]:
    return score(model.backend, data, len(model.schema.classes), None) if gate else {}


def _has_finite_weights(model: Model) -> bool:
    """Outputs of NaN read as class 0, and that can beat a model whose data has drifted."""
    with blamed_on("The estimator", "in get_weights"):
        try:
            weights = model.backend.get_weights()
        except InputError:  # An estimator with its own save() and load() need not give any.
            return True
    return all(map(is_finite, weights))


def _conclude(alias: Alias, move: Move, candidate: ModelVersion, attempt: Attempt) -> Outcome:
    promoted = attempt.better and alias.point_at_after(move, candidate.number)
    return Outcome(
        status="promoted" if promoted else "overtaken" if attempt.better else "rejected",
        new_samples=attempt.new_samples,
        base=attempt.base,
        candidate=candidate.number,
        base_metrics=attempt.base_metrics,
        candidate_metrics=candidate.metrics,
        unmet=attempt.unmet,
    )
