"""A model that is ready to predict."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sedna_like.backend import BackendBase
from sedna_like.backend.selection import select_backend
from sedna_like.data import Schema
from sedna_like.errors import InputError, blamed_on
from sedna_like.models.records import ModelVersion
from sedna_like.weights.layout import DTYPES, Array


class Model:
    """An estimator, with the schema of its data and the version that it was loaded from."""

    def __init__(
        self, backend: BackendBase, schema: Schema, version: ModelVersion | None = None
    ) -> None:
        self.backend = backend
        self.schema = schema
        self.version = version
        if not hasattr(backend.estimator, "predict"):
            raise InputError(f"{type(backend.estimator).__name__} has no predict(). Define it.")
        # The plain backend would add only a look at the signature, which outlasts a small model.
        plain = type(backend) is BackendBase
        self._predict: Callable[[Any], Any] = (backend.estimator if plain else backend).predict

    @classmethod
    def of(cls, estimator: Any) -> "Model":
        """Build a class or a factory. An instance or a backend is taken as it is."""
        if isinstance(estimator, Model):
            return estimator
        backend = built(estimator, schema_of(estimator))
        return cls(backend, schema_of(backend.estimator))

    @property
    def estimator(self) -> Any:
        return self.backend.estimator

    def predict(self, rows: Any) -> Array:
        """Return the outputs for `rows` as they were measured: the schema's scaling is applied."""
        return np.asarray(self._predict(self.prepare(rows)))

    def prepare(self, rows: Any) -> Any:
        """Return `rows` as the estimator takes them."""
        return self.schema.transform(rows)

    def declared_input(self) -> tuple[tuple[int, ...], str] | None:
        """Return the shape and dtype of a row, if the model has one input and fixes its size."""
        inputs = getattr(getattr(self.estimator, "model", self.estimator), "inputs", None)
        if not isinstance(inputs, list) or len(inputs) != 1 or not hasattr(inputs[0], "dtype"):
            return None
        shape, dtype = tuple(inputs[0].shape[1:]), inputs[0].dtype
        name = str(getattr(dtype, "name", dtype))
        return (shape, name) if None not in shape and name in DTYPES else None


def schema_of(estimator: Any) -> Schema:
    schema = getattr(estimator, "schema", None)
    return schema if isinstance(schema, Schema) else Schema()


def built(estimator: Any, schema: Schema, data: Any = None) -> BackendBase:
    """Return the backend that supports `estimator`, with the estimator built for `schema`."""
    with blamed_on("The estimator", "while it was built"):
        backend = select_backend(estimator, None, schema)
        if backend is not estimator:
            backend.build(schema, data=data)
    return backend
