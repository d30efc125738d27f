"""Choose the backend for an estimator."""

import sys
from dataclasses import dataclass
from typing import Any

from sedna_like.backend.base import BackendBase
from sedna_like.backend.calling import instantiate, is_unbuilt, named
from sedna_like.backend.settings import BackendSettings, chosen_settings
from sedna_like.data import Schema
from sedna_like.errors import InputError
from sedna_like.loading import load_object

_BACKENDS = {
    "keras": "sedna_like.backend:KerasBackend",
    "tensorflow": "sedna_like.backend:TFBackend",
    "numpy": "sedna_like.backend:BackendBase",
}


@dataclass(frozen=True)
class Configured:
    """An estimator, with the settings for whichever backend is chosen for it."""

    estimator: Any
    settings: BackendSettings


def backend_named(name: str) -> type[BackendBase]:
    if name.lower() in _BACKENDS:
        name = _BACKENDS[name.lower()]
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
    settings = {}
    if isinstance(estimator, Configured):
        estimator, settings = estimator.estimator, chosen_settings(estimator.settings)
    if isinstance(estimator, BackendBase):
        if settings:
            raise InputError(
                f"{', '.join(settings)} cannot be applied to a backend that exists already. "
                f"Pass it to {type(estimator).__name__}(...) instead."
            )
        return estimator
    if name is None and is_unbuilt(estimator):
        if _takes_session(estimator):
            name = "tensorflow"
        elif "tensorflow" in sys.modules:
            # Whatever it makes, devices and seeds must be set up first. Any estimator runs there.
            name = "keras"
        else:
            # Only its result can tell whether it imports a framework.
            estimator = instantiate(estimator, schema=schema)
    if name is None:
        name = "keras" if _holds_keras_model(estimator) else "numpy"
    return backend_named(name)(estimator, **settings)


def _takes_session(recipe: Any) -> bool:
    makers = recipe, getattr(recipe, "build", None)
    return any(callable(maker) and named(maker, {"sess": None}) for maker in makers)


def _holds_keras_model(estimator: Any) -> bool:
    if "tensorflow" not in sys.modules:
        return False
    from sedna_like.backend.keras.backend import holds_model

    return holds_model(estimator)
