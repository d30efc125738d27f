"""Choose the backend for an estimator."""

from dataclasses import dataclass
from typing import Any

from sedna_like.backend.base import BackendBase
from sedna_like.backend.signatures import instantiate, is_unbuilt
from sedna_like.backend.table import BACKENDS, BackendEntry, needs_torch_backend
from sedna_like.data import Schema
from sedna_like.errors import SetupError
from sedna_like.loading import load_object
from sedna_like.settings.backend import BackendSettings, chosen_settings


@dataclass(frozen=True)
class Configured:
    """An estimator, with the settings for whichever backend is chosen for it."""

    estimator: Any
    settings: BackendSettings


def backend_named(name: str) -> type[BackendBase]:
    if name.lower() in BACKENDS:
        name = BACKENDS[name.lower()].location
    elif ":" not in name:
        raise SetupError(
            f"There is no backend {name!r}. Choose from {', '.join(BACKENDS)}, "
            "or give your own as file.py:Name."
        )
    kind = load_object(name)
    if not (isinstance(kind, type) and issubclass(kind, BackendBase)):
        raise SetupError(f"{name} is not a backend. Derive it from BackendBase.")
    return kind


def select_backend(estimator: Any, name: str | None, schema: Schema) -> BackendBase:
    settings = {}
    if isinstance(estimator, Configured):
        estimator, settings = estimator.estimator, chosen_settings(estimator.settings)
    if isinstance(estimator, BackendBase):
        if settings:
            raise SetupError(
                f"{', '.join(settings)} cannot be applied to a backend that exists already. "
                f"Pass it to {type(estimator).__name__}(...) instead."
            )
        return estimator
    if name is not None:
        return backend_named(name)(estimator, **settings)
    if is_unbuilt(estimator) and all(entry.framework is None for entry in _candidates(estimator)):
        # Only its result can tell whether it imports a framework.
        estimator = instantiate(estimator, schema=schema)
    kinds = (backend_named(entry.location) for entry in _candidates(estimator))
    return next(kind for kind in kinds if kind.supports(estimator))(estimator, **settings)


def build_backend(
    estimator: Any, name: str | None, schema: Schema, *, seed: int = 0, data: Any = None
) -> BackendBase:
    """Choose the backend, and build the estimator in it."""
    backend = select_backend(estimator, name, schema)
    backend.build(schema, seed=seed, data=data)
    given = estimator.estimator if isinstance(estimator, Configured) else estimator
    was_guessed = name is None and is_unbuilt(given) and not needs_torch_backend(given)
    if was_guessed and needs_torch_backend(backend.estimator):
        # Only building it could tell that it is PyTorch, so it is built again, with the seed.
        backend.close()
        return build_backend(estimator, "torch", schema, seed=seed, data=data)
    return backend


def _candidates(estimator: Any) -> list[BackendEntry]:
    """List the backends worth asking. Asking one imports its framework."""
    return [entry for entry in BACKENDS.values() if entry.may_support(estimator)]
