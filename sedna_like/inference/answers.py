"""A model's answer to each row of a file, with the name of its class."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np

from sedna_like.data.images import Images
from sedna_like.data.readers.loading import read
from sedna_like.errors import InputError, blamed_on
from sedna_like.inference.client import InferenceClient
from sedna_like.inference.live import version_number
from sedna_like.inference.messages import as_array
from sedna_like.models import Model
from sedna_like.models.batches import BATCH_ROWS, in_batches
from sedna_like.models.classes import Classes
from sedna_like.settings.reading import ReadingSettings
from sedna_like.weights.layout import Array


class Answer(msgspec.Struct):
    """A model's output for one row, and the name of its class."""

    row: int | str
    """Its number, from 1, or an image's file."""
    class_name: str | None = msgspec.field(name="class")
    output: Any
    version: int
    """Of the model that answered, or 0 if that is not a stored model."""


def answers_for(
    file: str, model: Model | InferenceClient, reading: ReadingSettings, threshold: float | None
) -> list[Answer]:
    if reading.missing == "drop":
        raise InputError(
            "With --missing drop, the answers would not line up with the file's rows. "
            "Give mean or a number, or fill the cells in."
        )
    schema = model.schema
    # No row's answer may depend on the others, so a gap never takes this file's own mean.
    source = read(file, reading, schema, training=[])
    if isinstance(source.x, Images):
        # They are read a batch at a time.
        rows: Images | Array = schema.transform(source.x)
        names: Sequence[int | str] = source.x.locations
    else:
        rows, names = as_array(source, schema), range(1, len(source) + 1)
    if not names:
        return []
    # A client sends what it is given in one round trip, and the server takes it in parts.
    size = BATCH_ROWS if isinstance(model, Model) or isinstance(rows, Images) else len(rows)
    parts = in_batches(partial(_answered, model), rows, size)
    with blamed_on("The estimator", "in predict"):
        outputs, versions = map(np.concatenate, zip(*parts, strict=True))
    if len(outputs) != len(names):
        raise InputError(
            f"predict() returned {len(outputs)} outputs for {len(names)} rows. Return one for each."
        )
    classes: list[str | None] = [None] * len(outputs)
    if threshold is not None:
        classes = _classes_above(threshold, outputs, schema.classes)
    elif schema.classes:
        numbers = Classes.of(model.predict, schema, rows[:1], outputs).numbers(outputs)
        classes = [schema.classes[number] if number >= 0 else None for number in numbers]
    return list(map(Answer, names, classes, outputs.tolist(), versions.tolist()))


def _answered(model: Model | InferenceClient, rows: Array) -> tuple[Array, Array]:
    """Return the outputs, and the version that gave each."""
    if isinstance(model, Model):
        return model.predict(rows), np.full(len(rows), version_number(model))
    return model._ask(rows)


def _classes_above(threshold: float, outputs: Array, classes: Sequence[str]) -> list[str | None]:
    """Choose one of two classes by the second's score, or else list those above the threshold."""
    scores = outputs[:, None] if outputs.ndim == 1 else outputs
    width = max(2, scores.shape[-1])
    if scores.dtype.kind != "f" or scores.ndim != 2 or len(classes) not in (0, width):
        raise InputError("A threshold needs a model that gives class scores. Leave it out.")
    names, above = np.array(classes or range(width), str), scores.astype(np.float64) > threshold
    # Two outputs that name no classes and do not add up to 1 are two labels of their own.
    if width == 2 and (classes or scores.shape[1] == 1 or np.allclose(scores.sum(1), 1, 0.01)):
        above = np.c_[~above[:, -1], above[:, -1]]
    above[np.isnan(scores).any(axis=1)] = False
    return [", ".join(names[row]) or None for row in above]
