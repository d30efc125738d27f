"""`Model`, a loaded estimator with its input preprocessing, and helpers to predict with it."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from sedna_like.backend import BackendBase
from sedna_like.backend.export.named_tensors import from_records, named_outputs
from sedna_like.backend.selection import build_backend
from sedna_like.backend.structures import from_outputs, leaves, mapped
from sedna_like.catalog.versions import ModelVersion, OutputKind
from sedna_like.data import Schema
from sedna_like.errors import InputError, blamed_on
from sedna_like.weights.layout import DTYPES

BATCH_ROWS = 256


@dataclass(frozen=True, eq=False)
class Model:
    """A model that is ready to predict, as `ModelStore.get` returns it."""

    backend: BackendBase
    """The framework backend that holds this model's estimator and runs its predictions."""
    schema: Schema
    """The model's input columns and their scaling, and the names of its output classes."""
    version: ModelVersion | None = None
    """The model store's record of the version that this model was loaded from, or None."""
    _output_kind: OutputKind | None = None

    def __post_init__(self) -> None:
        if not self.backend.methods.predict:
            raise InputError(f"{type(self.estimator).__name__} has no predict(). Define it.")

    @property
    def estimator(self) -> Any:
        """The object that holds this model's weights and computes its predictions."""
        return self.backend.estimator

    def predict(self, rows: Any) -> Any:
        """Return the model's predictions for raw input `rows`, which are not yet scaled or encoded.

        The schema's column order, categories and scaling are applied first. The result is an array,
        or a list or a dict of them for a model with several outputs.
        """
        predictor = self.backend
        if type(predictor) is BackendBase:
            # Call the estimator directly: the backend's overhead can exceed a small model's time.
            predictor.finetune()
            predictor = predictor.estimator
        inputs = from_records(self.schema.transform(rows))
        return as_outputs(predictor.predict(inputs), self.backend)


def as_outputs(result: Any, backend: BackendBase) -> Any:
    """Convert `result`, which a model's `predict` returned, to a NumPy array.

    For a model with several outputs, return a list, tuple or dict of arrays.
    """
    if isinstance(result, Mapping):
        return {name: np.asarray(part) for name, part in result.items()}
    is_object = not (hasattr(result, "shape") or isinstance(result, list | tuple))
    if is_object and (outputs := named_outputs(result)):
        return from_outputs(outputs)  # A PyTorch module's own class, read as its ONNX file is.
    if isinstance(result, list | tuple):
        # From an estimator's own predict, it may be a list of rows, which all have one shape.
        shapes = {getattr(part, "shape", None) for part in result}
        if len(shapes) > 1 or not backend.methods.predict.is_own:
            return mapped(np.asarray, result)
    return np.asarray(result)


def in_batches(predict: Callable[[Any], Any], rows: Any, size: int = BATCH_ROWS) -> list[Any]:
    """Call `predict` on a copy of each batch of `rows`, and return the list of its results."""

    def batch(part: Any, start: int) -> Any:
        if isinstance(part, dict):
            return {name: batch(column, start) for name, column in part.items()}
        return copy(part[start : start + size])

    count = len(leaves(rows)[0] if isinstance(rows, dict) else rows)
    with blamed_on("The estimator", "in predict"):
        return [predict(batch(rows, start)) for start in range(0, count, size)]


def as_model(estimator: Any) -> Model:
    """Wrap an estimator or a backend in a `Model`. A class or a factory is built first."""
    if isinstance(estimator, Model):
        return estimator
    backend = built(estimator, _schema_of(estimator))
    return Model(backend, _schema_of(backend.estimator))


def declared_inputs(backend: BackendBase) -> list[tuple[tuple[int, ...], str]]:
    """Return the shape (without the batch axis) and the dtype of each of a model's inputs.

    The list is empty unless the model declares its inputs, as with `keras.Input`, and all of them
    are numeric and have a fixed shape.
    """
    inputs = getattr(getattr(backend.estimator, "model", backend.estimator), "inputs", None)
    if not isinstance(inputs, list) or not all(hasattr(each, "dtype") for each in inputs):
        return []
    forms = [(tuple(x.shape[1:]), str(getattr(x.dtype, "name", x.dtype))) for x in inputs]
    return forms if all(None not in shape and name in DTYPES for shape, name in forms) else []


def declared_input(model: Model) -> tuple[tuple[int, ...], str] | None:
    """Return the shape (without the batch axis) and the dtype of a model's only input.

    Return None unless the model declares exactly one input, which is numeric and of a fixed shape.
    """
    forms = declared_inputs(model.backend)
    return forms[0] if len(forms) == 1 else None


def built(estimator: Any, schema: Schema, seed: int = 0) -> BackendBase:
    """Choose a backend for `estimator`, build the estimator in it, and return the backend.

    `schema` describes the model's input columns and classes. If `estimator` is itself a backend, it
    is returned unchanged.
    """
    if isinstance(estimator, BackendBase):
        return estimator
    with blamed_on("The estimator", "while it was built"):
        return build_backend(estimator, None, schema, seed=seed)


def _schema_of(estimator: Any) -> Schema:
    schema = getattr(estimator, "schema", None)
    return schema if isinstance(schema, Schema) else Schema()
