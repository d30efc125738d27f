"""Predict each row of a file with a stored or a served model, for `sedna-like predict`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np

from sedna_like.data.images import Images
from sedna_like.data.readers.loading import read
from sedna_like.errors import InputError, blamed_on
from sedna_like.inference.client import InferenceClient
from sedna_like.inference.live import predict_with, version_number
from sedna_like.inference.messages import as_array
from sedna_like.models import Model
from sedna_like.models.model import BATCH_ROWS, in_batches
from sedna_like.models.outputs import Classes
from sedna_like.settings.reading import ReadingSettings
from sedna_like.weights.layout import Array


class Answer(msgspec.Struct):
    """One row of `sedna-like predict`'s result: the model's output and the predicted class name."""

    row: int | str
    """The input row's number in its file, counted from 1, or the path of the input image."""
    class_name: str | None = msgspec.field(name="class")
    output: Any
    version: int
    """The version number of the model that predicted, or 0 if it is not from the model store."""


def answers_for(
    file: str, model: Model | InferenceClient, reading: ReadingSettings, threshold: float | None
) -> list[Answer]:
    if reading.missing == "drop":
        raise InputError(
            "With --missing drop, the answers would not line up with the file's rows. "
            "Give mean or a number, or fill the cells in."
        )
    schema = model.schema
    source = read(file, reading, schema, keeps_rows=True)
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
    if threshold is not None or schema.classes:
        known = Classes.of(model.predict, schema, rows[:1], outputs, model._output_kind)
        classes = known.names_for(outputs, threshold)
    return list(map(Answer, names, classes, outputs.tolist(), versions.tolist()))


def _answered(model: Model | InferenceClient, rows: Array) -> tuple[Array, Array]:
    """Run a local or a served model on `rows`, and return (outputs, model version for each row)."""
    if isinstance(model, Model):
        return predict_with(model, model, rows), np.full(len(rows), version_number(model))
    return model._ask(rows)
