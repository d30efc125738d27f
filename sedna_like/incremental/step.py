"""One step of incremental learning: fine-tune a stored model, and promote it if it is better."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from sedna_like.backend.protocol import read_result
from sedna_like.catalog.aliases import Alias, Move
from sedna_like.catalog.references import StoredModel, find_version
from sedna_like.catalog.versions import digest_of
from sedna_like.data import DataSource, Schema
from sedna_like.errors import InputError, blamed_on, printable
from sedna_like.incremental.samples import (
    Digests,
    check_same_columns,
    count_new,
    data_sets,
    digests_of,
    for_training_and_validation,
    rows_of,
)
from sedna_like.metrics.statistics import with_class_values
from sedna_like.models import Model, ModelStore, ModelVersion
from sedna_like.models.comparison import sample_rows
from sedna_like.models.formats import PREDICTION_FORMATS, load_model, save_as
from sedna_like.models.gate import Gate
from sedna_like.models.outputs import Classes, classify, is_one_hot
from sedna_like.models.profiles import with_profile
from sedna_like.models.scoring import joined, score
from sedna_like.monitoring import show_progress
from sedna_like.settings.checks import check_count, check_goal
from sedna_like.settings.peers import DEFAULT_MODELS
from sedna_like.settings.reading import ReadingSettings
from sedna_like.storage.records import decode
from sedna_like.storage.store import Store
from sedna_like.weights.layout import PYTORCH, Array, Role, is_finite

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The result of `retrain`: whether the fine-tuned model was promoted, and its metrics."""

    status: Literal["waiting", "promoted", "rejected", "overtaken"]
    """How a retraining ended.

    "promoted": the fine-tuned model is better, and the alias (such as production) now points at it.
    "rejected": it is not better, or fails a requirement. "overtaken": it is better, but someone
    moved the alias meanwhile, so that is left alone. "waiting": too few rows were new to train on.
    """
    new_samples: int
    """The number of labelled rows that have arrived since the model was last retrained."""
    base: int
    """The version number of the model that was in use, from which the retraining starts."""
    candidate: int | None = None
    """The version number of the stored fine-tuned model, or None if nothing was trained."""
    base_metrics: dict[str, float] = field(default_factory=dict)
    """The metrics of the model before fine-tuning, on the held-out validation rows."""
    candidate_metrics: dict[str, float] = field(default_factory=dict)
    """The metrics of the fine-tuned model, on the held-out validation rows."""
    unmet: tuple[str, ...] = ()
    """A message for each requirement that the fine-tuned model failed, causing its rejection.

    The requirements are the conditions given to `retrain` as `require`, and that no class is
    forgotten. A class is forgotten if the model gets right under half of the class's rows that the
    old model got right.
    """


@dataclass(frozen=True, kw_only=True)
class _Attempt:
    """The record of one retraining: the version it began from, and whether the result is better.

    It is stored in the model store, as the `origin` metadata of the fine-tuned model's version.
    """

    format_version: int = 1
    retrained_for: str
    """The alias, such as "production", that is to point at the fine-tuned model if it is better."""
    base: int
    better: bool
    base_metrics: dict[str, float]
    new_samples: int
    move: int
    """The number of the latest change to a model's alias at the time when retraining began.

    An alias such as "production" numbers each change of the version that it points at. If there has
    been a later change, the fine-tuned model is not promoted, even if it is better.
    """
    rows: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    """The id of a stored file that lists the rows of new data that this retraining has seen.

    The file is MODEL_NAME/rows/ID in the model store, and holds a hash of each row as a
    little-endian uint64. The id is the digest of the file's content.
    """
    unmet: tuple[str, ...] = ()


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
    """Fine-tune a stored model, store the result, and point the alias at it if it is better.

    The call may be killed at any point and run again, because the fine-tuned model is stored in one
    step with its verdict and a record of the rows that it saw. Each data argument is an (x, y)
    pair, a `DataSource`, a file or a folder of files.

    Args:
        model: The model alias to improve, as NAME@ALIAS, or as MODELS/NAME@ALIAS where MODELS is
            the model store's location.
        new_data: Labelled data to which rows are added over time.
        models: The model store: a folder, file:// or s3://bucket/prefix.
        estimator: The estimator class to load the weights into. A Keras file needs none.
        old_data: Earlier data to mix in, so that the model does not forget it.
        valid_data: The data on which the old and the new model are compared. By default, a fifth of
            the new data. Rows that equal a validation row are left out of training.
        metric: The metric of `evaluate` by which the models are compared, such as max:accuracy or
            min:loss.
        min_gain: The margin by which the new model must beat the old one on `metric`.
        require: Further conditions for the new model, such as "accuracy>=0.9" or "recall/*>=base",
            where base is the old model's value. The new model is also rejected if it gets right
            under half of a class's rows that the old model got right, unless a condition sets a
            limit on that class's recall.
        min_samples: Do nothing until this many new rows have arrived since the last retraining.
        hyperparameters: Keywords for the estimator's `train`.
        reading: The keywords with which `sedna_like.data.load` reads files, such as `label`.
    """
    show_progress()
    place, reference = find_version(model, models) or (None, None)
    if not (place and reference and reference.is_alias):
        raise InputError(
            f"{model} is no alias that could be moved. Write NAME@ALIAS. To give a file or a round "
            "one, use `sedna-like models put` or `sedna-like export` with --alias."
        )
    check_goal(metric, "metric")
    check_count(min_samples, "min_samples", 0, 10**12)
    if not isinstance(min_gain, Real) or not 0 <= min_gain < math.inf:
        raise InputError(f"min_gain is {min_gain!r}. Give a number that is 0 or more.")
    (name, label), gate, store = reference, Gate(require), ModelStore(place)
    store.resolve(str(reference))
    objects, alias = store._store, Alias(store._store, name, label)
    move = alias.last_move()
    assert move is not None
    candidate, attempt = _last_attempt(store.versions(name), label) or (None, None)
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
    count = count_new(digests, _read_seen(objects, name, attempt))
    if count < min_samples:
        return Outcome(status="waiting", new_samples=count, base=base.number)

    old, valid = (data_sets(each, settings, schema) for each in (old_data, valid_data))
    for what, given, found in (("old", old_data, old), ("validation", valid_data, valid)):
        if given is not None and not found:
            raise InputError(f"The {what} data has no rows. Give some, or leave it out.")
    check_same_columns([*sources, *old, *valid])
    training, held_out = for_training_and_validation(new, digests, old, valid)
    store._check_store(name)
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
    classes, found_before = _rows_found(current, held_out)
    artifact = _fine_tuned(current, base, training, hyperparameters or {})
    # Evaluate exactly what would be served: the model as it is reloaded from its bytes.
    artifact = replace(artifact, title="The candidate", output_kind=base.output_kind)
    reloaded = load_model(artifact, estimator)
    after = _evaluate(reloaded, held_out)
    gain = (after.get(deciding, math.nan) - before[deciding]) * (1 if direction == "max" else -1)
    # A metric that has gone missing was not finite.
    is_sound = before.keys() <= after.keys() and _has_finite_weights(reloaded)
    scores = _scores(reloaded, held_out, gate) if is_sound else {}
    unmet = gate.unmet(bounds, scores, schema.classes)
    if is_sound:
        artifact = with_profile(artifact, reloaded, training, sample_rows(training, Schema()))
        lost = classes.lost(found_before, _rows_found(reloaded, held_out)[1])
        unmet += [
            printable(
                f"class {classes.names[n]} keeps {kept} of the {had} rows that its base got right"
            )
            for n, (had, kept) in lost.items()
            if f"recall/{n}" not in gate.names(bounds, schema.classes)
        ]
    attempt = _Attempt(
        retrained_for=label,
        base=base.number,
        better=is_sound and gain > min_gain and not unmet,
        unmet=tuple(unmet),
        base_metrics=before,
        new_samples=count,
        move=move.number,
        rows=_write_seen(objects, name, digests),
    )
    candidate = store.put(name, artifact, metrics=after, origin=asdict(attempt))
    return _conclude(alias, move, candidate, attempt)


def _rows_found(model: Model, data: DataSource) -> tuple[Classes, Array]:
    """Run a classifier on labelled data, to find which rows of each class it predicts correctly.

    Return the model's classes, and an array that holds for each row the class index if the
    prediction is correct, or else -1.
    """
    classes, numbers = classify(model, data.x, data.y)
    labels = data.y.argmax(axis=-1) if is_one_hot(data.y) else data.y
    if not classes.names or labels.size != len(numbers):
        return classes, np.full(len(numbers), -1)
    return classes, np.where(numbers == labels.ravel(), numbers, -1)


def _fine_tuned(
    model: Model, base: ModelVersion, data: DataSource, hyperparameters: Mapping[str, Any]
) -> StoredModel:
    if unused := model.backend.methods.unused(hyperparameters):
        raise InputError(f"train() does not take {', '.join(unused)}. Check the spelling.")
    logger.info("Fine-tuning %s on %d rows.", base, len(data))
    # Mixed here, because an estimator that does not shuffle would end on the old rows alone.
    order = np.random.default_rng(base.number).permutation(len(data))
    seed = {"seed": base.number} if model.backend.methods.train.takes("seed") else {}
    with blamed_on("The estimator", "in train"):
        model.backend.train(rows_of(data, order), **{**seed, **hyperparameters})
    return save_as(model, base.format, needs_estimator=base.estimator is not None)


def _evaluate(model: Model, data: DataSource) -> dict[str, float]:
    with blamed_on("The estimator", "in evaluate"):
        returned = model.backend.evaluate(data)
        metrics = with_class_values(*read_result(returned, "evaluate", model.backend))
    metrics.pop("num_samples", None)
    return metrics


def _scores(model: Model, data: DataSource, gate: Gate) -> dict[str, float]:
    return score(model.backend, data, model.schema.classes, model._output_kind) if gate else {}


def _has_finite_weights(model: Model) -> bool:
    """Return whether none of a model's weights is NaN or infinite.

    Metrics alone could miss this, since an output of NaN would be scored as predicting class 0.
    """
    with blamed_on("The estimator", "in get_weights"):
        try:
            weights = model.backend.get_weights()
        except InputError:  # An estimator with its own save() and load() need not give any.
            return True
        is_pytorch = model.backend.methods.framework == PYTORCH
        roles = (is_pytorch and model.backend.weight_roles()) or [""] * len(weights)
    # A frozen buffer, such as a causal mask, may be infinite on purpose.
    return all(role == Role.FROZEN or is_finite(w) for w, role in zip(weights, roles, strict=True))


def _last_attempt(versions: list[ModelVersion], alias: str) -> tuple[ModelVersion, _Attempt] | None:
    for version in reversed(versions):
        if version.origin.get("retrained_for") == alias:
            origin, subject = msgspec.json.encode(version.origin), f"The origin of {version}"
            return version, decode(origin, _Attempt, subject)
    return None


def _write_seen(store: Store, name: str, digests: Digests) -> str:
    content = np.sort(digests).tobytes()
    store.create(f"{name}/rows/{digest_of(content)}", content)
    return digest_of(content)


def _read_seen(store: Store, name: str, attempt: _Attempt | None) -> Digests:
    """Load the hashes of the data rows that the previous retraining used, to tell which are new.

    `attempt` is that retraining's record. Return an empty array if it is None, or if the file of
    hashes is missing or damaged.
    """
    stored = store.read(f"{name}/rows/{attempt.rows}") if attempt else None
    if attempt is None or stored is None or digest_of(stored.tobytes()) != attempt.rows:
        return np.empty(0, "<u8")
    return stored.view("<u8")


def _conclude(alias: Alias, move: Move, candidate: ModelVersion, attempt: _Attempt) -> Outcome:
    """Promote a fine-tuned model if it beat the old one, and return the retraining's `Outcome`.

    Promoting points `alias` at `candidate`. It is skipped if the alias was moved during retraining.
    """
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
