"""Turn a model's outputs into classes, in the same way for predictions, metrics and drift."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sedna_like.backend import BackendBase
from sedna_like.backend.export.named_tensors import from_records
from sedna_like.catalog.versions import OutputKind
from sedna_like.data import Schema
from sedna_like.errors import InputError
from sedna_like.metrics.statistics import MAX_LISTED_CLASSES
from sedna_like.models.model import Model, as_outputs, in_batches
from sedna_like.weights.layout import Array

ROWS_TO_JUDGE = 5
"""The minimum number of rows that an original model must predict as a class, for that class to be
checked in a changed model, such as a quantised one. The check finds classes that the changed model
has stopped predicting, and with fewer rows that could be chance."""
_MADE_UP_ROWS = 32


@dataclass(frozen=True)
class Classes:
    """A classifier's class names, and the rule that maps its outputs to those classes."""

    names: tuple[str, ...]
    """The class names, in order of class index. Empty if the model is not a classifier."""
    kind: OutputKind = OutputKind.VALUES

    @classmethod
    def of(
        cls,
        predict: Callable[[Any], Array],
        schema: Schema,
        rows: Array,
        outputs: Array,
        recorded: OutputKind | None = None,
        labels: Array | None = None,
    ) -> "Classes":
        """Infer a model's class names, and its kind of output, such as scores or a probability.

        `outputs` are the model's outputs for the inputs `rows`. Their kind is inferred by comparing
        them with the true `labels`, where that is conclusive. Otherwise it is `recorded`, the kind
        stored with the model, or failing that it is inferred from the model's behaviour. If
        `recorded` is `LOGIT`, the labels never override it.
        """
        names = schema.classes
        # Labels cannot overrule a known logit, which may lie between 0 and 1 for a few rows.
        kind = recorded if recorded is OutputKind.LOGIT else _kind_from_labels(labels, outputs)
        kind = kind or recorded or _kind_from_outputs(predict, schema, rows, outputs)
        count = 0
        if kind is OutputKind.PROBABILITY:
            count = 2
        elif kind is OutputKind.SCORES and outputs.ndim == 2:
            count = outputs.shape[1]
        elif kind is OutputKind.CLASS and labels is not None and are_class_numbers(labels):
            count = int(labels.max()) + 1 if labels.max() < MAX_LISTED_CLASSES else 0
        return cls(names or tuple(map(str, range(count))), kind)

    def numbers(self, outputs: Array) -> NDArray[np.intp]:
        """Convert a classifier's `outputs` to each row's predicted class index.

        The index is -1 where the output is NaN or stands for none of the known classes.
        """
        count, dtype = len(self.names), outputs.dtype.kind
        if outputs.shape[1:] == (1,):
            outputs = outputs[:, 0]
        if count and dtype in "biuf" and outputs.shape[1:] == (count,):
            highest: NDArray[np.intp] = outputs.argmax(axis=1)
            if np.isnan(outputs.max()):
                highest[np.isnan(outputs).any(axis=1)] = -1
            return highest
        if outputs.ndim == 1 and dtype in "UO":
            places = {name: number for number, name in enumerate(self.names)}
            return np.array([places.get(str(text), -1) for text in outputs], np.intp)
        if outputs.ndim != 1 or dtype not in "biuf":
            return np.full(len(outputs), -1)
        if dtype != "f" or count != 2:
            return np.where(np.isin(outputs, range(count)), outputs, -1).astype(np.intp)
        if self.kind is OutputKind.LOGIT:
            return np.where(np.isnan(outputs), -1, outputs > 0)
        return np.where((outputs >= 0) & (outputs <= 1), outputs > 0.5, -1)

    def thresholded_scores(self, outputs: Array) -> Array:
        """Return the columns of a classifier's `outputs` to which a decision threshold applies.

        The result has one row per input row. If a binary classifier outputs two scores, only the
        score of the positive (second) class is returned. Otherwise all scores are.
        """
        if outputs.dtype.kind != "f":
            raise threshold_error()
        scores = as_columns(outputs)
        is_pair = self.kind is OutputKind.SCORES and scores.shape[-1] == 2
        return scores[..., 1:] if is_pair else scores

    def names_for(self, outputs: Array, threshold: float | None) -> list[str | None]:
        """Return each row's predicted class name, or None if its output matches no class.

        With a `threshold`, the names of all classes that score above it are joined by commas.
        """
        if threshold is None:
            return [self.names[number] if number >= 0 else None for number in self.numbers(outputs)]
        scores = self.thresholded_scores(outputs)
        width = max(2, scores.shape[-1])
        if scores.ndim != 2 or len(self.names) not in (0, width):
            raise threshold_error()
        above = scores.astype(np.float64) > threshold
        above = np.c_[~above, above] if scores.shape[1] == 1 else above
        above[np.isnan(as_columns(outputs)).any(axis=1)] = False
        names = np.array(self.names or range(width), str)
        return [", ".join(names[row]) or None for row in above]

    def lost(self, before: Array, after: Array) -> dict[int, tuple[int, int]]:
        """Find the classes that a changed model, such as a quantised one, mostly stops predicting.

        `before` and `after` hold each row's predicted class index, from the original and from the
        changed model. A class is lost if fewer than half of its rows in `before` have that class in
        `after` too. Classes with fewer than `ROWS_TO_JUDGE` rows are ignored. The result maps each
        lost class to its number of rows in `before`, and how many of those are unchanged.
        """
        lost = {}
        for number in np.unique(before[before >= 0]).tolist():
            is_kept = after[before == number] == number
            if len(is_kept) >= ROWS_TO_JUDGE and is_kept.mean() < 0.5:
                lost[number] = len(is_kept), int(is_kept.sum())
        return lost


def classify(
    model: Model, inputs: Array, labels: Array | None = None
) -> tuple[Classes, NDArray[np.intp]]:
    """Run a model on preprocessed `inputs`, and predict the class of each row.

    Return a `Classes`, which holds the class names, and an array with each row's predicted class
    index. The index is -1 where the output matches no class.
    """
    if (outputs := outputs_of(model.backend, inputs)) is None:
        return Classes(()), np.full(len(inputs), -1)
    schema = Schema(classes=model.schema.classes)
    classes = Classes.of(model.backend.predict, schema, inputs, outputs, model._output_kind, labels)
    return classes, classes.numbers(outputs)


def outputs_of(backend: BackendBase, inputs: Array) -> Array | None:
    """Run a model on `inputs` in batches, and return its outputs as one array.

    Return None if the outputs do not form an array with one row per input row.
    """
    batches = in_batches(lambda rows: backend.predict(from_records(rows)), inputs)
    try:
        if not all(isinstance(as_outputs(batch, backend), np.ndarray) for batch in batches):
            return None
        outputs: Array = np.concatenate(batches)
    except ValueError:
        return None
    return outputs if len(outputs) == len(inputs) else None


def threshold_error() -> InputError:
    return InputError("A threshold needs a model that gives class scores. Leave it out.")


def as_columns(array: Array) -> Array:
    """Reshape a 1-D array of shape (n,) to (n, 1), and return any other array unchanged."""
    return array[:, None] if array.ndim == 1 else array


def are_class_numbers(labels: Array) -> bool:
    return labels.dtype.kind in "biuf" and bool(labels.min() >= 0 and not (labels % 1).any())


def are_probabilities(outputs: Array) -> bool:
    return bool(((outputs >= -1e-6) & (outputs <= 1 + 1e-6)).all())


def is_one_hot(labels: Array) -> bool:
    return labels.ndim > 1 and labels.shape[-1] > 1 and bool((labels.sum(axis=-1) == 1).all())


def _kind_from_labels(labels: Array | None, outputs: Array) -> OutputKind | None:
    """Infer whether outputs are scores, probabilities or multi-label, by comparing with labels.

    Return None if the labels do not settle it.
    """
    if labels is None or not are_class_numbers(labels) or outputs.dtype.kind not in "biuf":
        return None
    labels, outputs = as_columns(labels), as_columns(outputs)
    if labels.shape != outputs.shape:
        return OutputKind.SCORES if labels.size * outputs.shape[-1] == outputs.size else None
    if labels.max() > 1 or not are_probabilities(outputs):
        return None
    if outputs.shape[1:] == (1,):
        return OutputKind.PROBABILITY if outputs.dtype.kind == "f" else None
    return OutputKind.SCORES if is_one_hot(labels) else OutputKind.LABELS


def _kind_from_outputs(
    predict: Callable[[Any], Array], schema: Schema, rows: Array, outputs: Array
) -> OutputKind:
    count, is_float = len(schema.classes), outputs.dtype.kind == "f"
    if outputs.shape[1:] not in ((), (1,)):
        add_up_to_1 = is_float and outputs.ndim == 2 and (abs(outputs.sum(axis=1) - 1) < 0.05).all()
        return OutputKind.SCORES if count or add_up_to_1 else OutputKind.VALUES
    if not is_float or count not in (0, 2):
        return OutputKind.CLASS
    if _stays_within_0_and_1(predict, schema, rows, outputs):
        return OutputKind.PROBABILITY
    return OutputKind.LOGIT if count else OutputKind.VALUES


def _stays_within_0_and_1(
    predict: Callable[[Any], Array], schema: Schema, rows: Array, outputs: Array
) -> bool:
    """Return whether a single-output model appears to output a probability, and not a logit.

    The model is run on synthetic inputs with extreme values, and its output counts as a probability
    if it stays between 0 and 1. The inputs come from a fixed seed, so the result is repeatable.
    If a model of token ids or of several inputs refuses them, its `outputs` for `rows` decide.
    """
    random = np.random.default_rng(0)
    made_up: Any
    if schema.images:
        brightness = np.linspace(0, 1, _MADE_UP_ROWS).reshape(-1, 1, 1, 1)
        made_up = 255 * np.uint8(random.random((_MADE_UP_ROWS, *schema.images.shape)) < brightness)
    else:
        made_up = np.float32(1000 * random.normal(size=(_MADE_UP_ROWS, *rows.shape[1:])))
    if rows.dtype.kind in "iu" and not schema.images:
        made_up = made_up.round()
    if schema.categories:
        made_up = {
            name: np.resize(schema.categories.get(name) or column, column.shape)
            for name, column in zip(schema.columns, np.moveaxis(made_up, -1, 0), strict=False)
        }
    try:
        with np.errstate(all="ignore"):
            outputs = np.asarray(predict(made_up))
    except Exception:  # A model need not take such rows. Most single outputs are probabilities.
        if rows.dtype.kind not in "iuV":
            return True
    return not ((outputs < -0.01) | (outputs > 1.01)).any()
