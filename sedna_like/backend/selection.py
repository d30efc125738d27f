"""Choose the backend for an estimator."""

import sys
from typing import Any

from sedna_like.backend.base import BackendBase, instantiate, is_factory
from sedna_like.data import Schema
from sedna_like.errors import InputError
from sedna_like.loading import load_object

# Name: (the framework's module, the backend). The first that supports an estimator gets it.
_BACKENDS = {
    "keras": ("keras", "sedna_like.backend:KerasBackend"),
    "numpy": ("numpy", "sedna_like.backend:BackendBase"),
}


def backend_named(name: str) -> type[BackendBase]:
    if name.lower() in _BACKENDS:
        name = _BACKENDS[name.lower()][1]
    elif ":" not in name:
        raise InputError(
            f"There is no backend {name!r}. Choose from {', '.join(_BACKENDS)}, "
            "or give your own as file.py:Name."
        )
    kind = load_object(name)
    if not (isinstance(kind, type) and issubclass(kind, BackendBase)):
        raise InputError(f"{name} is not a backend. Derive it from BackendBase.")
    return kind


def select_backend(estimator: Any, name: str | None, schema: Schema) -> BackendBase:
    if isinstance(estimator, BackendBase):
        return estimator
    if name is not None:
        return backend_named(name)(estimator)
    if is_factory(estimator):
        # Only its result can tell what a function makes.
        estimator = instantiate(estimator, schema)
    # An estimator cannot be using a framework that nobody has imported.
    candidates = (backend_named(key) for key, row in _BACKENDS.items() if row[0] in sys.modules)
    return next(kind for kind in candidates if kind.supports(estimator))(estimator)
