"""Score a model on labelled rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sedna_like import metrics
from sedna_like.backend import BackendBase
from sedna_like.backend.export.named_tensors import from_records
from sedna_like.backend.protocol import read_result
from sedna_like.catalog.versions import OutputKind
from sedna_like.data import DataSource, Schema
from sedna_like.data.images import Images
from sedna_like.data.masks import UNLABELLED
from sedna_like.data.names import listed
from sedna_like.data.schema.encoding import conform
from sedna_like.data.source import as_source, is_frame
from sedna_like.errors import InputError, SetupError, blamed_on
from sedna_like.metrics.arrays import class_axis_of
from sedna_like.metrics.statistics import MAX_LISTED_CLASSES, with_class_values
from sedna_like.models.outputs import (
    Classes,
    are_class_numbers,
    are_probabilities,
    as_columns,
    is_one_hot,
    outputs_of,
    threshold_error,
)
from sedna_like.weights.layout import Array


def labelled(data: Any, schema: Schema, name: str = "The data") -> DataSource:
    """Preprocess labelled `data` with the scaling and the category encoding in `schema`.

    Return the inputs and labels as a `DataSource`. Raise `InputError` if `data` has no labels.
    """
    source = as_source(data)
    if not isinstance(source, DataSource) or source.y is None:
        raise InputError(f"{name} has no labels. Give x and y, or name the label's column.")
    if isinstance(source.x, Mapping | tuple) or isinstance(source.y, Mapping | tuple):
        raise InputError(f"{name} has several inputs or targets. Give one array of each.")
    if isinstance(source.x, Images) and schema.images:
        source = replace(source, x=Images(source.x.locations, schema.images))
    if schema.columns and len(source) and not (source.columns or is_frame(source.x)):
        # As for `Model.predict`, an array has the model's order. That is how `take` writes rows.
        if np.shape(source.x)[-1:] != (len(schema.columns),):
            raise InputError(
                f"{name} has the shape {np.shape(source.x)}, but the model takes rows of "
                f"{len(schema.columns)} columns. Give them in this order: {listed(schema.columns)}."
            )
        source = replace(source, columns=schema.columns)
    conformed: DataSource = conform(source, schema) if len(source) else source
    return conformed


def joined(sources: Sequence[DataSource]) -> DataSource:
    try:
        x, y = (
            np.concatenate([np.asarray(each) for each in part])
            for part in zip(*sources, strict=True)
        )
    except (ValueError, TypeError) as error:
        raise InputError(
            f"The data's rows do not go together: {error}. Give rows of one shape."
        ) from error
    return DataSource(x, y, columns=sources[0].columns)


def score(
    backend: BackendBase,
    data: DataSource,
    classes: tuple[str, ...],
    kind: OutputKind | None = None,
    threshold: float | None = None,
) -> dict[str, float]:
    """Score a model on labelled `data`, with standard classification or regression metrics.

    `data` must be scaled and encoded already, as `labelled` returns it. `classes` and `kind` are
    the class names and the output kind that were stored with the model. The metrics from the
    estimator's own `evaluate` are added, and replace standard ones of the same name. If a decision
    `threshold` is given, `evaluate` is not called, since it would ignore the threshold.
    """
    usual = _usual_metrics(backend, data, classes, kind, threshold)
    values, statistics = read_result(usual, "evaluate")
    if threshold is None and _has_evaluate(backend):
        with blamed_on("The estimator", "in evaluate"):
            returned = backend.evaluate(replace(data, x=from_records(data.x)))
        own, behind = read_result(returned, "evaluate", backend)
        own.pop("num_samples", None)
        values |= own
        statistics = {name: each for name, each in statistics.items() if name not in own} | behind
    if not values:
        raise InputError(
            "The model's outputs are NaN, or are neither class scores nor numbers like the labels. "
            "Check the labels, or give an --estimator with an evaluate(). Of a PyTorch model's "
            "several outputs, export one with --keep-output."
        )
    return with_class_values(values, statistics)


def _has_evaluate(backend: BackendBase) -> bool:
    network = getattr(backend.estimator, "model", None)
    is_uncompiled = hasattr(network, "compiled") and getattr(network, "loss", None) is None
    evaluate = backend.methods.evaluate
    return bool(evaluate.is_own or (evaluate and not is_uncompiled))


def _usual_metrics(
    backend: BackendBase,
    data: DataSource,
    names: tuple[str, ...],
    kind: OutputKind | None,
    threshold: float | None,
) -> dict[str, float]:
    """Compute a model's standard metrics on labelled `data`.

    A classifier gets accuracy, precision, recall and so on, and a regression model gets MAE, RMSE
    and R2. Return an empty dict if the outputs cannot be compared with the labels.
    """
    outputs = outputs_of(backend, data.x) if backend.methods.predict else None
    labels = np.asarray(data.y)
    if outputs is None or {labels.dtype.kind, outputs.dtype.kind} - set("biuf"):
        return {}
    if np.isnan(outputs).any():
        return {}
    labels, outputs = as_columns(labels), as_columns(outputs)
    if are_class_numbers(labels) and (arranged := _with_classes_last(labels, outputs)):
        true, scores = arranged
        first = np.asarray(data.x[:1])
        classes = Classes.of(backend.predict, Schema(classes=names), first, scores, kind, true)
        are_loaded_masks = isinstance(data.x, Images) and labels.ndim > 2
        ignored = UNLABELLED if are_loaded_masks and scores.shape[-1] <= UNLABELLED else None
        if values := _classification_metrics(true, scores, classes, threshold, ignored):
            return values
    if threshold is not None:
        raise threshold_error()
    if names or labels.shape != outputs.shape:
        return {}
    return {
        "mae": metrics.mean(np.abs(labels.astype(np.float64) - outputs)),
        "rmse": metrics.rmse(labels, outputs),
        "r2": metrics.r2(labels, outputs, class_axis=-1),
    }


def _with_classes_last(labels: Array, outputs: Array) -> tuple[Array, Array] | None:
    """Move the class axis of a mask's or a sequence's labels and outputs to the end.

    Where labels of the outputs' shape do not show that axis, each output is a decision of its own.
    Return None if class numbers fit no axis, or several.
    """
    if outputs.ndim < 3:
        return labels, outputs
    try:
        axis = class_axis_of(labels, outputs, None)
    except SetupError:
        return (labels[..., None], outputs[..., None]) if labels.shape == outputs.shape else None
    if labels.ndim == outputs.ndim:
        labels = np.moveaxis(labels, axis, -1)
    return labels, np.moveaxis(outputs, axis, -1)


def _classification_metrics(
    labels: Array, outputs: Array, classes: Classes, threshold: float | None, ignored: int | None
) -> dict[str, float]:
    """Return accuracy, precision, recall, F1 and AUCs, or {} if outputs and labels do not match.

    `ignored` is the label of pixels that have no class, if there is one.
    """
    are_scores = outputs.dtype.kind == "f"
    if labels.shape == outputs.shape and is_one_hot(labels):
        labels = labels.argmax(axis=-1)
    if threshold is not None:
        outputs = classes.thresholded_scores(outputs)
    elif classes.kind is OutputKind.LOGIT:
        outputs = (1 + np.tanh(outputs.astype(np.float64) / 2)) / 2
    elif classes.kind is OutputKind.CLASS and not are_scores:
        count = max(len(classes.names), int(outputs.max()) + 1, int(labels.max()) + 1)
        if count > max(len(classes.names), MAX_LISTED_CLASSES):
            return {}
        outputs = outputs == np.arange(count) if count > 2 else outputs
    elif classes.kind in (OutputKind.CLASS, OutputKind.VALUES):
        return {}
    width = outputs.shape[-1]
    has_one_class = labels.size != outputs.size
    if labels.size * (width if has_one_class else 1) != outputs.size:
        return {}
    if not has_one_class:
        are_binary = np.isin(labels, (0, 1, ignored or 0)).all()
        if not are_binary or (threshold is None and not are_probabilities(outputs)):
            return {}
        labels, threshold = labels.reshape(outputs.shape), 0.5 if threshold is None else threshold
    layout: dict[str, Any] = {"class_axis": -1, "ignore_index": ignored}
    options: dict[str, Any] = layout | {"threshold": threshold}
    values = {
        "accuracy": metrics.accuracy(labels, outputs, **options),
        "precision": metrics.precision(labels, outputs, **options),
        "recall": metrics.recall(labels, outputs, **options),
        "f1_score": metrics.f_score(labels, outputs, **options),
    }
    if are_scores and are_probabilities(outputs):
        values["roc_auc"] = metrics.roc_auc(labels, outputs, **layout)
        values["pr_auc"] = metrics.pr_auc(labels, outputs, **layout)
    return values
