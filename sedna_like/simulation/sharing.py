"""Give each simulated worker its own estimator. Keras estimators share one compiled model."""

import copy
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

from sedna_like import backend
from sedna_like.backend.protocol import is_unbuilt
from sedna_like.data import Schema
from sedna_like.errors import InputError
from sedna_like.federated.edge.trainer import LocalTrainer
from sedna_like.loading import load_object
from sedna_like.settings.peers import WorkerSettings
from sedna_like.weights.layout import LOCAL, Array


class EstimatorFactory:
    """Makes the estimator for each of the simulated workers that run in one process.

    The first worker's estimator is built as in a real deployment. If it is a `KerasEstimator`,
    later workers get copies that share its Keras model and traced TensorFlow functions. Sharing is
    safe because each worker loads the weights and its own optimiser state before every use.
    """

    def __init__(self, given: Any) -> None:
        self._given = given
        self._untrained: Any = None
        self._shared: list[Any] = []
        self._first_state: dict[str, Array] = {}
        self._first_weights: list[Array] = []

    def next_recipe(self) -> Any:
        """Return the next simulated worker's estimator, or a class or function that builds it.

        If the user gave an estimator instance, or an earlier worker has built a Keras estimator
        that can be shared, the result is a copy of that estimator.
        """
        if self._untrained is not None:
            twin = _copy_of(self._untrained, self._shared)
            if self._first_state:
                # A worker that joins late must not start from another's optimiser.
                twin.set_state({name: value.copy() for name, value in self._first_state.items()})
            if self._first_weights:
                # Nor from another's local tensors.
                twin.set_weights(self._first_weights)
            return twin
        given = load_object(self._given) if isinstance(self._given, str) else self._given
        return given if is_unbuilt(given) else _copy_of(given, [])

    def share(self, built: backend.BackendBase) -> None:
        """Keep the first built `KerasEstimator`, so later workers can reuse its compiled model."""
        if self._untrained is not None or "keras" not in sys.modules:
            return
        estimator = built.estimator
        # A backend that the user has set up may hold more than its estimator.
        if (
            not isinstance(self._given, backend.BackendBase)
            and isinstance(estimator, backend.KerasEstimator)
            and estimator.model.built
        ):
            self._shared, self._first_state = _compiled_parts(estimator), built.get_state()
            self._untrained = _copy_of(estimator, self._shared)
            if LOCAL in (built.weight_roles() or ()):
                self._first_weights = built.get_weights()


class SimulatedTrainer(LocalTrainer):
    """The trainer of a simulated worker, which gets its estimator from an `EstimatorFactory`."""

    is_simulated = True

    def __init__(
        self,
        factory: EstimatorFactory,
        settings: WorkerSettings,
        train_data: Any,
        valid_data: Any,
        simulation_folder: Path | None,
    ) -> None:
        super().__init__(None, settings, train_data, valid_data, {}, simulation_folder)
        self._factory = factory

    def recipe(self) -> Any:
        return self._factory.next_recipe()

    def build(self, schema: Schema, seed: int) -> None:
        super().build(schema, seed)
        self._factory.share(self.backend)


def _compiled_parts(estimator: Any) -> list[Any]:
    # The properties of KerasEstimator itself are its model and what it has traced for it.
    kept = [
        getattr(estimator, name)
        for name, member in vars(backend.KerasEstimator).items()
        if isinstance(member, property | cached_property)
    ]
    model = estimator.model
    return [*kept, model.optimizer, *model._flatten_layers(), *model.variables]


def _copy_of(estimator: Any, shared: list[Any]) -> Any:
    try:
        return copy.deepcopy(estimator, {id(part): part for part in shared})
    except Exception as error:
        raise InputError(
            f"Cannot copy the {type(estimator).__name__} for each worker: {error}. "
            "Give its class, or a function that makes it."
        ) from error
