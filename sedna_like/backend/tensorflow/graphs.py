"""Manage a TF1-style graph and session, and get, set, save and load the weights in them."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from sedna_like.backend.protocol import ModelWrapper
from sedna_like.backend.tensorflow import frozen
from sedna_like.backend.tensorflow.checkpoints import StoredCheckpoint
from sedna_like.backend.tensors import MisfitError
from sedna_like.errors import SetupError
from sedna_like.weights.layout import Array, Role

v1 = tf.compat.v1

# The classes whose variables are training state and not weights. They are listed by name,
# because v1, Keras 3 and tf_keras each have base classes of their own.
_OWNERS_OF_STATE = {
    "BaseOptimizer",
    "Generator",
    "LossScale",
    "Metric",
    "Optimizer",
    "OptimizerV2",
    "SeedGenerator",
    "_BaseOptimizer",
}
_READING_OPS = {"Identity", "ReadVariableOp", "ResourceGather", "VarIsInitializedOp"}


class GraphSession:
    """A TensorFlow graph and the session that runs it."""

    def __init__(self, config: Any, strategy: Any = None) -> None:
        self.graph = tf.Graph()
        if strategy is not None:
            config = strategy.update_config_proto(config)
            config.device_count["CPU"] = len(tf.config.list_logical_devices("CPU"))
        self.sess = v1.Session(graph=self.graph, config=config)
        self._strategy = strategy
        self._not_weights: set[str] = set()
        self._assignments: dict[str, tuple[Any, Any]] = {}
        self._closed = False

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Make the graph and the session the calling thread's defaults within the block."""
        if self._closed:
            raise SetupError("The backend has been closed. Make a new one.")
        distributed = self._strategy.scope if self._strategy else nullcontext
        with self.graph.as_default(), self.sess.as_default(), distributed():
            yield

    @contextmanager
    def building(self, seed: int) -> Iterator[None]:
        """Make this TF1 graph the default for a `with` block in which a model is built.

        After the block, the graph's lookup tables and uninitialised variables are initialised.

        Variables that optimisers, metrics and random generators create in the block are recorded,
        so that they are not counted among the model's weights.
        """
        self.graph.seed = seed
        with self.entered(), tf.variable_creator_scope(self._create_variable):
            yield
        with self.graph.as_default():
            tables = v1.tables_initializer()
            # Skip those that have a value, since the estimator may have restored a part.
            variables = v1.global_variables() + v1.local_variables()
            ready = self.sess.run([variable.is_initialized() for variable in variables])
            self.sess.run([v.initializer for v, ok in zip(variables, ready, strict=True) if not ok])
            self.sess.run(tables)

    def close(self) -> None:
        self._closed = True
        self.sess.close()

    def variables(self) -> list[Any]:
        variables = self.graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES)
        # A mirrored variable is listed beside its copies on each device.
        copies = {id(copy) for variable in variables for copy in getattr(variable, "values", ())}
        return [variable for variable in variables if id(variable) not in copies]

    def model_variables(self) -> list[Any]:
        steps = {step.name for step in self.graph.get_collection(v1.GraphKeys.GLOBAL_STEP)}
        left_out = self._not_weights | steps | {"global_step:0"}
        return [variable for variable in self.variables() if variable.name not in left_out]

    def read(self, variables: Sequence[Any]) -> list[Array]:
        return [np.asarray(value) for value in self.sess.run(list(variables))]

    def assign(self, variables: Sequence[Any], values: Sequence[Array]) -> None:
        assignments = [self.assignment(variable) for variable in variables]
        feed = {given: value for (given, _), value in zip(assignments, values, strict=True)}
        self.sess.run([operation for _, operation in assignments], feed)

    def assignment(self, variable: Any) -> tuple[Any, Any]:
        """Return a cached placeholder, and the operation that assigns it to `variable`."""
        # Feeding the initialiser's input would be wrong, since two variables may share it.
        if variable.name not in self._assignments:
            given = v1.placeholder(variable.dtype.base_dtype, variable.shape)
            self._assignments[variable.name] = given, variable.assign(given, read_value=False)
        return self._assignments[variable.name]

    def _create_variable(self, create: Callable[..., Any], **options: Any) -> Any:
        variable = create(**options)
        # The optimiser is often kept nowhere, and no collection or name marks its variables.
        if not variable.trainable and _is_called_by(_OWNERS_OF_STATE):
            self._not_weights.add(variable.name)
        return variable


class GraphWrapper(ModelWrapper):
    """Default estimator methods for a model that is built in a TF1 graph.

    They get, set, save and load the model's weights and its optimiser's state.
    """

    suffixes: tuple[str, ...] = (".ckpt", ".pb")

    def __init__(self, session: GraphSession, model: Any, weights: Sequence[Any]) -> None:
        self._session = session
        self._model = model
        self._weights = list(weights)
        self._roles = [self._role_of(variable) for variable in weights]
        names = {weight.name for weight in weights}
        self._state = [variable for variable in session.variables() if variable.name not in names]
        with session.entered():
            for variable in self._weights + self._state:
                session.assignment(variable)

    def get_weights(self) -> list[Array]:
        return self._session.read(self._weights)

    def set_weights(self, weights: Sequence[Array]) -> None:
        self._session.assign(self._weights, weights)

    def weight_roles(self) -> list[str]:
        return list(self._roles)

    def weight_names(self) -> list[str]:
        return [_key(variable) for variable in self._weights]

    def get_state(self) -> dict[str, Array]:
        return dict(zip(map(_key, self._state), self._session.read(self._state), strict=True))

    def set_state(self, state: Mapping[str, Array]) -> None:
        self._session.assign(self._state, [state[_key(variable)] for variable in self._state])

    def save(self, path: str) -> None:
        if path.endswith(".pb"):
            frozen.write(self._session.sess, self._model, self._weights, path)
            return
        variables = self._session.variables()
        values = self._session.read(variables)
        # What a Saver would write, without the operations that it adds to the graph.
        with (
            tf.Graph().as_default(),
            v1.Session(config=v1.ConfigProto(device_count={"GPU": 0})) as sess,
        ):
            given = [v1.placeholder(v.dtype.base_dtype) for v in variables]
            write = tf.raw_ops.SaveV2(
                prefix=path,
                tensor_names=[_key(variable) for variable in variables],
                shape_and_slices=[""] * len(variables),
                tensors=given,
            )
            sess.run(write, dict(zip(given, values, strict=True)))

    def load(self, path: str) -> None:
        self._load(path, self._session.variables())

    def load_weights(self, path: str) -> None:
        self._load(path, self._weights)

    def _load(self, path: str, wanted: Sequence[Any]) -> None:
        if path.endswith(".pb"):
            self.set_weights(frozen.read_weights(path, self._weights))
            return
        checkpoint = StoredCheckpoint(path)
        if checkpoint.holds_objects and isinstance(self._model, tf.Module):
            found = checkpoint.match(self._model, self._weights)
            pairs = [found[id(variable)] for variable in wanted if id(variable) in found]
        elif missing := [_key(v) for v in self._weights if not checkpoint.has(_key(v))]:
            raise MisfitError(f"it has no variable {missing[0]!r}")
        else:
            pairs = [(v, _key(v)) for v in wanted if checkpoint.has(_key(v))]
        self._session.assign([variable for variable, _ in pairs], checkpoint.values(pairs))

    def _role_of(self, variable: Any) -> str:
        if variable.trainable:
            return Role.TRAINABLE
        users = (
            set(variable.op.outputs[0].consumers())
            if isinstance(variable.op, tf.Operation)
            else None
        )
        is_only_read = users is not None and all(
            user.type in _READING_OPS for user in users - {variable.initializer}
        )
        return Role.FROZEN if is_only_read else Role.STATISTIC


def _key(variable: Any) -> str:
    return str(variable.name).removesuffix(":0")


def _is_called_by(class_names: set[str]) -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "construct":
        if any(kind.__name__ in class_names for kind in type(frame.f_locals.get("self")).__mro__):
            return True
        frame = frame.f_back
    return False
