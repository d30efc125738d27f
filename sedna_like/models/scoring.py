"""Score a model on labelled rows."""

import numpy as np

from sedna_like import metrics
from sedna_like.backend import BackendBase
from sedna_like.backend.metrics import read_result
from sedna_like.data import DataSource
from sedna_like.errors import InputError, blamed_on
from sedna_like.metrics.statistics import MAX_LISTED_CLASSES, with_class_values
from sedna_like.models.batches import in_batches
from sedna_like.weights.layout import Array


def score(
    backend: BackendBase, data: DataSource, classes: int, threshold: float | None
) -> dict[str, float]:
    """Return the usual metrics of the model's outputs for `data`, which is as the model takes it.

    `classes` counts the schema's. The estimator's own metrics are added, and replace those of
    the same name. With a `threshold` they are left out, since they would not follow it.
    """
    values, statistics = read_result(_from_outputs(backend, data, classes, threshold), "evaluate")
    if threshold is None and _has_evaluate(backend):
        with blamed_on("The estimator", "in evaluate"):
            returned = backend.evaluate(data)
        own, behind = read_result(returned, "evaluate", backend)
        own.pop("num_samples", None)
        values |= own
        statistics = {name: each for name, each in statistics.items() if name not in own} | behind
    if not values:
        raise InputError(
            "The model's outputs are NaN, or are neither class scores nor numbers like the labels. "
            "Check the labels, or give an --estimator with an evaluate()."
        )
    return with_class_values(values, statistics)


def _has_evaluate(backend: BackendBase) -> bool:
    network = getattr(backend.estimator, "model", None)
    is_uncompiled = hasattr(network, "compiled") and getattr(network, "loss", None) is None
    evaluate = backend.methods.evaluate
    return bool(evaluate.is_own or (evaluate and not is_uncompiled))


def _from_outputs(
    backend: BackendBase, data: DataSource, classes: int, threshold: float | None
) -> dict[str, float]:
    """Tell classification from regression by the labels and the outputs, and score it."""
    outputs, labels = _outputs(backend, data), np.asarray(data.y)
    if outputs is None or labels.dtype.kind not in "biuf":
        return {}
    labels, outputs = (part[:, None] if part.ndim == 1 else part for part in (labels, outputs))
    are_whole = labels.min() >= 0 and not (labels % 1).any()
    if are_whole and (scores := _of_classifier(labels, outputs, classes, threshold)):
        return scores
    if threshold is not None:
        raise InputError("A threshold needs a model that gives class scores. Leave it out.")
    if classes or labels.shape != outputs.shape:
        return {}
    return {
        "mae": metrics.mean(np.abs(labels.astype(np.float64) - outputs)),
        "rmse": metrics.rmse(labels, outputs),
        "r2": metrics.r2(labels, outputs),
    }


def _outputs(backend: BackendBase, data: DataSource) -> Array | None:
    """Return the outputs, if they are one array of numbers with a row for each label."""
    if not backend.methods.predict:
        return None
    batches = in_batches(backend.predict, data.x)
    try:
        outputs: Array = np.concatenate(batches)
    except ValueError:
        return None
    are_numbers = outputs.dtype.kind in "biuf" and not np.isnan(outputs).any()
    return outputs if are_numbers and len(outputs) == len(data) else None


def _of_classifier(
    labels: Array, outputs: Array, classes: int, threshold: float | None
) -> dict[str, float]:
    """Return nothing if the outputs are not those of a classifier for these whole numbers."""
    are_scores = outputs.dtype.kind == "f"
    if not are_scores and threshold is not None:
        return {}
    if not are_scores and outputs.shape[1:] == (1,):
        count = max(classes, int(outputs.max()) + 1, int(labels.max()) + 1)
        if count > max(classes, MAX_LISTED_CLASSES):
            return {}
        outputs = outputs == np.arange(count) if count > 2 else outputs
    width, are_probabilities = outputs.shape[-1], ((outputs >= -1e-6) & (outputs <= 1 + 1e-6)).all()
    if labels.shape == outputs.shape:
        if labels.max() > 1 or not (are_probabilities or threshold is not None):
            return {}
        if width > 1 and (labels.sum(axis=-1) == 1).all():
            labels = labels.argmax(axis=-1)
        elif threshold is None:
            threshold = 0.5
    elif labels.size * width != outputs.size:
        return {}
    has_one_class = labels.shape != outputs.shape
    if has_one_class and width == 2 and threshold is not None:
        labels, outputs = labels.reshape(-1), outputs[..., 1].reshape(-1)
    scores = {
        "accuracy": metrics.accuracy(labels, outputs, threshold=threshold),
        "precision": metrics.precision(labels, outputs, threshold=threshold),
        "recall": metrics.recall(labels, outputs, threshold=threshold),
        "f1_score": metrics.f_score(labels, outputs, threshold=threshold),
    }
    if has_one_class and width > 2 and threshold is not None:
        # A row is right if its class alone is predicted. By label, answering nothing scores well.
        predicted = outputs.reshape(-1, width).astype(np.float64) > threshold
        scores["accuracy"] = metrics.mean(
            (predicted == (labels.reshape(-1, 1) == range(width))).all(1)
        )
    if are_probabilities and are_scores:
        scores["roc_auc"] = metrics.roc_auc(labels, outputs)
        scores["pr_auc"] = metrics.pr_auc(labels, outputs)
    return scores
