"""The backend for any estimator, and the base of those for a framework."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from sedna_like.backend.calling import accepted, named, takes_validation_data
from sedna_like.backend.estimator import Estimator
from sedna_like.data import Schema
from sedna_like.errors import InputError
from sedna_like.weights.layout import Array


def is_factory(estimator: Any) -> bool:
    return inspect.isroutine(estimator) or isinstance(estimator, partial)


def instantiate(estimator: Any, schema: Schema) -> Any:
    """Call a class or a factory. An instance is returned as it is."""
    if inspect.isclass(estimator) or is_factory(estimator):
        return estimator(**named(estimator, {"schema": schema}))
    return estimator


class BackendBase:
    """Builds an estimator, given as a class, a factory or an instance, and calls it."""

    def __init__(self, estimator: Any) -> None:
        self._recipe = estimator
        self._estimator: Any = None

    @classmethod
    def supports(cls, estimator: Any) -> bool:
        """Say whether this backend can run `estimator`, a class or an instance."""
        return True

    @property
    def estimator(self) -> Any:
        """The estimator, built on first use."""
        if self._estimator is None:
            self.build()
        return self._estimator

    def build(self, schema: Schema | None = None, *, seed: int = 0, data: Any = None) -> None:
        """Build the estimator for `schema`.

        `seed` decides its first weights, and `data` the input shape of a model that declares none.
        """
        schema = schema or Schema()
        self._estimator = instantiate(self._recipe, schema)
        if isinstance(self._estimator, Estimator):
            self._estimator.schema = schema

    def train(self, train_data: Any, valid_data: Any = None, **hyperparameters: Any) -> Any:
        train = self._method("train")
        keywords = accepted(train, hyperparameters)
        if takes_validation_data(train, keywords):
            return train(train_data, valid_data, **keywords)
        return train(train_data, **keywords)

    def evaluate(self, data: Any, **options: Any) -> Any:
        evaluate = self._method("evaluate")
        return evaluate(data, **named(evaluate, options))

    def predict(self, data: Any, **options: Any) -> Any:
        predict = self._method("predict")
        return predict(data, **accepted(predict, options))

    def takes(self, name: str) -> bool:
        """Say whether the estimator's `train` names this parameter. `**kwargs` does not count."""
        return bool(named(self._method("train"), {name: None}))

    def unused(self, hyperparameters: Mapping[str, Any]) -> list[str]:
        """Name the hyperparameters that neither `train` nor `evaluate` takes."""
        taken = accepted(self._method("train"), hyperparameters)
        if hasattr(self.estimator, "evaluate"):
            taken |= named(self.estimator.evaluate, hyperparameters)
        return sorted(hyperparameters.keys() - taken.keys())

    def get_weights(self) -> list[Array]:
        weights = self._method("get_weights")()
        if not isinstance(weights, list | tuple):
            raise InputError(
                f"get_weights() returned a {type(weights).__name__}. Return a list of NumPy arrays."
            )
        return [np.asarray(tensor) for tensor in weights]

    def set_weights(self, weights: Sequence[Array]) -> None:
        self._method("set_weights")(list(weights))

    def weight_roles(self) -> list[str] | None:
        """Return each tensor's role, or None if the estimator does not say."""
        roles = getattr(self.estimator, "weight_roles", None)
        return list(roles()) if roles else None

    def get_state(self) -> dict[str, Array]:
        """Return what the estimator carries between rounds, beyond its weights."""
        get_state = getattr(self.estimator, "get_state", dict)
        return {name: np.array(value, order="C") for name, value in get_state().items()}

    def set_state(self, state: Mapping[str, Array]) -> None:
        if state:
            self._method("set_state")({name: value.copy() for name, value in state.items()})

    def check_save_path(self, path: Path) -> None:
        """Raise `InputError` if `save` would refuse this name, before a job is spent on it."""
        if path.suffix != ".safetensors" and not hasattr(self.estimator, "save"):
            raise InputError(
                f"Cannot save to {path}: {type(self.estimator).__name__} has no save(path). "
                "Define it, or give a name that ends in .safetensors."
            )

    def save(self, path: str | Path) -> None:
        """Save the weights to a .safetensors file, or the model in the estimator's own format."""
        path = Path(path)
        self.check_save_path(path)
        if path.suffix != ".safetensors":
            self.estimator.save(str(path))
            return
        # safetensors would scramble an array that is not in C order.
        tensors = [np.asarray(tensor, order="C") for tensor in self.get_weights()]
        safetensors.numpy.save_file({f"{i:05d}": t for i, t in enumerate(tensors)}, path)

    def _method(self, name: str) -> Callable[..., Any]:
        method: Callable[..., Any] | None = getattr(self.estimator, name, None)
        if method is None:
            raise InputError(f"{type(self.estimator).__name__} has no {name}(). Define it.")
        return method
