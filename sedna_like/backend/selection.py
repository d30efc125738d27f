"""Choose the backend for an estimator."""

import inspect
import sys
from dataclasses import dataclass
from typing import Any

from sedna_like.backend.base import BackendBase
from sedna_like.backend.protocol import has_own, instantiate, is_unbuilt, takes_session
from sedna_like.data import Schema
from sedna_like.errors import SetupError
from sedna_like.loading import load_object
from sedna_like.settings.backend import BackendSettings, chosen_settings

BACKENDS = {
    "torch": "TorchBackend",
    "tensorflow": "TFBackend",
    "keras": "KerasBackend",
    "numpy": "BackendBase",
}
"""Maps each value of the `backend` setting to the name of its class in `sedna_like.backend`."""


@dataclass(frozen=True)
class Configured:
    """A user's estimator paired with backend settings, such as whether to use a GPU.

    The settings are passed to the estimator's backend (Keras, PyTorch and so on) once it is chosen.
    """

    estimator: Any
    settings: BackendSettings


def backend_named(name: str) -> type[BackendBase]:
    if name.lower() in BACKENDS:
        name = f"{__package__}:{BACKENDS[name.lower()]}"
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
    if name is None and is_unbuilt(estimator) and _name_for(estimator) == "numpy":
        # Only building it can show whether it imports a framework.
        estimator = instantiate(estimator, schema=schema)
    return backend_named(_name_for(estimator) if name is None else name)(estimator, **settings)


def build_backend(
    estimator: Any, name: str | None, schema: Schema, *, seed: int = 0, data: Any = None
) -> BackendBase:
    """Choose the backend for an estimator, build the estimator in it, and return the backend."""
    backend = select_backend(estimator, name, schema)
    backend.build(schema, seed=seed, data=data)
    given = estimator.estimator if isinstance(estimator, Configured) else estimator
    was_guessed = name is None and is_unbuilt(given) and not needs_torch_backend(given)
    if was_guessed and needs_torch_backend(backend.estimator):
        # Only building it could tell that it is PyTorch, so it is built again, with the seed.
        backend.close()
        return build_backend(estimator, "torch", schema, seed=seed, data=data)
    return backend


def _name_for(estimator: Any) -> str:
    """Return the name of the backend that suits an estimator, without importing a framework."""
    if needs_torch_backend(estimator):
        return "torch"
    if takes_session(estimator):
        return "tensorflow"
    is_keras = "tensorflow" in sys.modules and backend_named("keras").supports(estimator)
    return "keras" if is_keras else "numpy"


def is_torch_module(model: Any) -> bool:
    """Return whether this is an `nn.Module`, without importing PyTorch."""
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def needs_torch_backend(estimator: Any) -> bool:
    """Return whether an estimator must be run by the PyTorch backend.

    That holds for a `TorchEstimator`. It also holds for an `nn.Module`, or an object with one as
    `model`, unless it has its own `get_weights` or is written only to predict.
    """
    ours = sys.modules.get(f"{__package__}.torch.estimator")
    kind = estimator if isinstance(estimator, type) else type(estimator)
    if ours and issubclass(kind, ours.TorchEstimator):
        return True
    if is_unbuilt(estimator) or "torch" not in sys.modules or has_own(estimator, "get_weights"):
        return False
    if is_torch_module(estimator):
        return not has_own(estimator, "predict")
    only_predicts = has_own(estimator, "load") and not has_own(estimator, "train")
    # Statically, since a property might build another framework's model before its seed is set.
    return not only_predicts and is_torch_module(inspect.getattr_static(estimator, "model", None))
