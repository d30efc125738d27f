"""Prepend a schema's feature scaling and category encoding to a Keras model, as standard layers."""

from dataclasses import replace
from typing import Any

import keras
import numpy as np

from sedna_like.data import Schema
from sedna_like.errors import InputError
from sedna_like.weights.layout import Array

_WHITE = 255.0


def taking_raw_rows(network: Any, schema: Schema, row_shape: tuple[int | None, ...]) -> Any:
    """Return a Keras model that scales and encodes raw rows by `schema`, then runs `network`."""
    if schema.categories:
        inputs, encoded = _by_column(schema)
    elif schema.images:
        black, white = schema.images.pixel_range
        inputs = keras.Input(row_shape)
        encoded = keras.layers.Rescaling((white - black) / _WHITE, black, dtype="float32")(inputs)
    else:
        inputs = keras.Input(row_shape)
        encoded = _scaled(inputs, schema.mean, schema.deviation)
    return keras.Model(inputs, network(encoded))


def remaining_schema(schema: Schema) -> Schema:
    """Return a copy of `schema` with its feature scaling and category encoding removed.

    The copy is the schema of an exported model that does this preprocessing in its own layers.
    """
    if not (schema.categories or schema.mean or schema.images):
        raise InputError(
            "The model's schema has no scaling, categories or images, so its file takes raw rows "
            "as it is. Leave out --raw-rows."
        )
    return replace(
        schema,
        columns=() if schema.categories else schema.columns,
        categories={},
        mean=(),
        deviation=(),
        images=schema.images and replace(schema.images, pixel_range=(0.0, _WHITE)),
    )


def decoded(rows: Array, schema: Schema) -> Any:
    """Convert preprocessed `rows` back to raw values, by undoing `schema`'s scaling and encoding.

    The raw values serve as test inputs for an exported model that has the preprocessing built in.
    """
    if schema.images:
        black, white = schema.images.pixel_range
        return ((rows - black) * (_WHITE / (white - black))).round().clip(0, _WHITE).astype("u1")
    if not schema.categories:
        return rows * np.array(schema.deviation) + schema.mean
    columns, start = {}, 0
    for index, name in enumerate(schema.columns):
        if values := schema.categories.get(name):
            columns[name] = np.array(values, object)[rows[:, start:][:, : len(values)].argmax(1)]
        else:
            columns[name] = rows[:, start].astype(np.float64)
            if schema.mean:
                columns[name] = columns[name] * schema.deviation[index] + schema.mean[index]
        start += len(values) if values else 1
    return columns


def _by_column(schema: Schema) -> tuple[dict[str, Any], Any]:
    """Build the Keras layers that preprocess a table which is given as one input per column.

    Return the `keras.Input`s by column name, and the tensor that concatenates all columns after
    one-hot encoding and scaling.
    """
    inputs, parts = {}, []
    for index, name in enumerate(schema.columns):
        values = schema.categories.get(name)
        dtype = "string" if values else "float32"
        inputs[name] = keras.Input((), dtype=dtype, name=name.replace("/", "_"))
        part = keras.ops.expand_dims(inputs[name], -1)
        if values:
            codes = keras.layers.StringLookup(vocabulary=list(values), num_oov_indices=0)(part)
            part = keras.ops.one_hot(codes[:, 0], len(values), dtype="float32")
        elif schema.mean:
            part = _scaled(part, [schema.mean[index]], [schema.deviation[index]])
        parts.append(part)
    return inputs, keras.ops.concatenate(parts, -1)


def _scaled(numbers: Any, mean: Any, deviation: Any) -> Any:
    # In two steps, so that a large mean costs no precision. Normalization floors the deviation.
    centred = keras.layers.Rescaling(1.0, [-each for each in mean], dtype="float32")(numbers)
    return keras.layers.Rescaling([1 / each for each in deviation], dtype="float32")(centred)
