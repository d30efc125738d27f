"""What the simulated workers of one process share, so that memory follows a round's sample.

Each has its own estimator. Keras estimators share one compiled model, PyTorch modules share the
memory of their weights, and all workers share one download of the global model.
"""

import asyncio
import copy
import sys
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

from sedna_like import backend
from sedna_like.backend.protocol import is_unbuilt
from sedna_like.data import Schema
from sedna_like.errors import InputError
from sedna_like.federated.edge.connection import (
    AggregatorConnection,
    ModelFetcher,
    WorkerMetrics,
    model_round,
)
from sedna_like.federated.edge.tasks import TaskRunner
from sedna_like.federated.edge.trainer import LocalTrainer
from sedna_like.interrupts import contained
from sedna_like.loading import load_object
from sedna_like.settings.peers import WorkerSettings
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.layout import LOCAL, PYTORCH, Array, Role
from sedna_like.weights.packing import PackedModel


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
        self._memory: Any = None
        self.has_started = False
        """Whether a worker has been given a global model, so that none is asked for its own."""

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
        """Let a worker's newly built estimator share what it can with those of the others."""
        # A backend that the user has set up may hold more than its estimator.
        if isinstance(self._given, backend.BackendBase):
            return
        if built.framework == PYTORCH:
            self._share_tensors(built)
        elif self._untrained is None and "keras" in sys.modules:
            self._keep_compiled(built)

    def _keep_compiled(self, built: backend.BackendBase) -> None:
        """Keep the first built `KerasEstimator`, so later workers can reuse its compiled model."""
        estimator = built.estimator
        if isinstance(estimator, backend.KerasEstimator) and estimator.model.built:
            self._shared, self._first_state = _compiled_parts(estimator), built.get_state()
            self._untrained = _copy_of(estimator, self._shared)
            if LOCAL in (built.weight_roles() or ()):
                self._first_weights = built.get_weights()

    def _share_tensors(self, built: backend.BackendBase) -> None:
        """Make a PyTorch module keep its weights in the memory of the first worker's module.

        That is safe because a worker writes the weights before every use. Only its starting weights
        are read without that, so until the job has its own, only equal tensors are shared.
        """
        from sedna_like.backend.torch.weights import SharedMemory, weights_of

        methods = built.methods
        # A set_weights() of the user's own may leave some tensors as they are.
        if type(built) is not backend.TorchBackend or not built._live_weights():
            return
        weights = weights_of(methods.wrapper.module)  # type: ignore[attr-defined]
        if not methods.upload_frozen:  # Then the frozen tensors are never written.
            roles = zip(weights, built.weight_roles() or (), strict=False)
            weights = [weight for weight, role in roles if role != Role.FROZEN]
        self._memory = self._memory or SharedMemory()
        for weight in weights:
            self._memory.adopt(weight, if_equal=not self.has_started)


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

    def enter(self, job_id: str, state_round: int, spent_epsilon: float) -> None:
        self._factory.has_started = True
        super().enter(job_id, state_round, spent_epsilon)

    def finish(self, model: PackedModel, round: int) -> None:
        """Save the final model if this worker has an output. Otherwise nothing would read it."""
        if self._output:
            super().finish(model, round)
        else:
            with contained("while it took the final model"):
                self._model.check_base()


class ModelCache(ModelFetcher):
    """The global model that a process's simulated workers share, so that only one downloads it."""

    def __init__(self) -> None:
        super().__init__(WorkerMetrics())
        self.turn = asyncio.Lock()
        self.users: defaultdict[int, set[SimulatedTasks]] = defaultdict(set)
        """The workers that may still hold an update, by the round of the model that it is from."""


class SimulatedTasks(TaskRunner):
    """Runs a simulated worker's tasks, and frees the updates of rounds that have closed.

    A deployed worker keeps its update until its next task, since it cannot tell sooner that the
    round has closed. Here, any other worker's task shows that.
    """

    _fetcher: ModelCache

    async def perform(self, task: pb.Task, connection: AggregatorConnection) -> None:
        await super().perform(task, connection)
        if task.kind == pb.Task.TRAIN or (self.masker and task.kind == pb.Task.EVALUATE):
            self._fetcher.users[model_round(task)].add(self)

    async def _model_for(
        self, task: pb.Task, connection: AggregatorConnection
    ) -> PackedModel | None:
        cache, round = self._fetcher, model_round(task)
        async with cache.turn:
            model = await super()._model_for(task, connection)
        if model is None:
            return None
        for earlier in [each for each in cache.users if each < round]:
            for user in cache.users.pop(earlier):
                self._executor.submit(user._free, model, round)
        return model

    def _free(self, model: PackedModel, round: int) -> None:
        self._trainer.site_state.free_update(round)
        if self.masker:
            self.masker.keep_only(model)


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
