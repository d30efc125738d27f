"""Predict each row of a file with a stored or a served model, for `sedna-like predict`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sedna_like.catalog.versions import OutputKind
from sedna_like.data import DataSource, Schema
from sedna_like.data.images import Images
from sedna_like.data.readers.loading import is_table, read
from sedna_like.errors import InputError, blamed_on
from sedna_like.models import Model
from sedna_like.models.model import BATCH_ROWS, in_batches
from sedna_like.models.outputs import Classes
from sedna_like.settings.reading import ReadingSettings
from sedna_like.weights.layout import Array

if TYPE_CHECKING:
    from sedna_like.inference.client import InferenceClient

_PART_CELLS, _MOST_BATCHES = 2**18, 32
"""The limits on the inputs, and on the batches, that are answered and written together."""


class Part(NamedTuple):
    """The answers for some consecutive rows of a file. Each field has one item for each row."""

    rows: Sequence[int | str]
    classes: Sequence[str | None]
    outputs: Array
    versions: Array
    """The version number of the model that predicted, or 0 if it is not from the model store."""


@dataclass(frozen=True)
class Answers:
    """A model's answers for a file. They are computed part by part, as they are iterated."""

    model: "Model | InferenceClient"
    schema: Schema
    rows: Sequence[int | str]
    """The number of each of the file's rows, counted from 1, or the path of each image."""
    take: Callable[[int, int], Any]
    """A function that returns the inputs from one row's index up to another's."""
    threshold: float | None

    def __iter__(self) -> Iterator[Part]:
        model, schema, threshold = self.model, self.schema, self.threshold
        batches = _PART_CELLS // BATCH_ROWS // len(schema.inputs) if schema.columns else 1
        if not (isinstance(model, Model) or schema.columns or schema.images):
            batches = _MOST_BATCHES  # A client sends what it is given in one round trip.
        size, known = BATCH_ROWS * min(max(batches, 1), _MOST_BATCHES), None
        # Labels such as 0 and 1 give no class names, but the model's record says what it outputs.
        kind = model._output_kind
        has_classes = schema.classes or kind in (OutputKind.PROBABILITY, OutputKind.SCORES)
        earlier: list[Array] = []
        for start in range(0, len(self.rows), size):
            rows, inputs = self.rows[start : start + size], self.take(start, start + size)
            answered, versions = zip(*self._answered(inputs), strict=True)
            with blamed_on("The estimator", "in predict"):
                # With an empty array of the last part, which this one must fit.
                outputs = np.concatenate([*earlier, *answered])
            if len(outputs) != len(rows):
                raise InputError(
                    f"predict() returned {len(outputs)} outputs for {len(rows)} rows. "
                    "Return one for each."
                )
            earlier = [outputs[:0]]
            if not known and (threshold is not None or has_classes):
                first = (inputs.x if isinstance(inputs, DataSource) else inputs)[:1]
                known = Classes.of(model.predict, schema, first, outputs, kind)
            classes = known.names_for(outputs, threshold) if known else [None] * len(rows)
            yield Part(rows, classes, outputs, np.concatenate(versions))

    def _answered(self, inputs: Any) -> list[tuple[Array, Array]]:
        """Run the model on `inputs`. Return the outputs and each row's model version, by batch."""
        model = self.model
        if not isinstance(model, Model):
            rows = _as_array(inputs, self.schema) if isinstance(inputs, DataSource) else inputs
            return in_batches(model._ask, rows, len(rows))
        if isinstance(inputs, DataSource):
            # Encoding a table costs about the same for one batch as for many.
            inputs = self.schema.transform(inputs if inputs.categories else inputs.x)
            model = replace(model, schema=Schema())
        batches = in_batches(model.predict, inputs)
        if not all(isinstance(each, np.ndarray) for each in batches):
            raise InputError(
                "The model has several outputs, but `predict` shows one. Join them in its "
                "predict(), export one with --keep-output, or use ModelStore.get."
            )
        number = model.version.number if model.version else 0
        return [(each, np.full(each.shape[:1], number)) for each in batches]


def _as_array(source: DataSource, schema: Schema) -> Array:
    # Late, because it imports gRPC, which a local model of a table does not need.
    from sedna_like.inference.messages import as_array

    return as_array(source, schema)


@contextmanager
def answers_for(
    file: str, model: "Model | InferenceClient", reading: ReadingSettings, threshold: float | None
) -> Iterator[Answers]:
    """Read and check all rows of a file, and yield the model's `Answers` for them."""
    if reading.missing == "drop":
        raise InputError(
            "With --missing drop, the answers would not line up with the file's rows. "
            "Give mean or a number, or fill the cells in."
        )
    schema = model.schema
    if schema.columns and not reading.text and is_table(file, reading):
        from sedna_like.data.readers.pieces import table_rows  # pandas is slow to import.

        with table_rows(file, reading, schema) as (count, take):
            yield Answers(model, schema, range(1, count + 1), take, threshold)
        return
    source = read(file, reading, schema, keeps_rows=True)
    if isinstance(source.x, Images):
        # They are read a batch at a time.
        inputs: Images | Array = schema.transform(source.x)
        names: Sequence[int | str] = source.x.locations
    else:
        inputs, names = _as_array(source, schema), range(1, len(source) + 1)
    yield Answers(model, schema, names, lambda start, stop: inputs[start:stop], threshold)
