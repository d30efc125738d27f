"""Write, read and run frozen TensorFlow graphs: .pb files whose variables became constants."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from sedna_like.backend.tensorflow.checkpoints import forms_of_variables
from sedna_like.backend.tensors import MisfitError, fitted
from sedna_like.data import DataSource
from sedna_like.errors import SetupError, printable
from sedna_like.weights.layout import Array

if TYPE_CHECKING:
    from sedna_like.backend.tensorflow.graphs import GraphSession

v1 = tf.compat.v1

# An operation is safe to run if TensorFlow marks it as stateless. These are the exceptions.
_STATELESS_BUT_UNSAFE = re.compile(
    "Abort|Dataset|Debug|FromTextFile|ImmutableConst|MatchingFiles|PyFunc|ReadFile|VocabRemapping"
)
_STATEFUL_BUT_SAFE = ("Assert", "If", "Random", "StatefulPartitionedCall", "TensorArray", "While")


def write(sess: Any, model: Any, weights: Sequence[Any], path: str) -> None:
    """Save the model in the TF1 session `sess` to `path`, as a frozen .pb graph.

    The file holds the operations that compute `model.outputs`, and the value of every variable in
    `weights` as a constant.
    """
    if getattr(model, "outputs", None) is None:
        raise SetupError(
            f"{type(model).__name__} cannot be saved as .pb, since its outputs are unknown. "
            "Set self.outputs to the tensor, or the list of tensors, that a prediction fetches."
        )
    definition, kept = sess.graph.as_graph_def(), [weight.op.name for weight in weights]
    for index, output in enumerate(tf.nest.flatten(model.outputs)):
        # A reader takes the nodes that nothing uses as the outputs, but one may feed another.
        node = definition.node.add(
            name=f"frozen_output_{index}", op="Identity", input=[output.name]
        )
        node.attr["T"].type = output.dtype.as_datatype_enum
        kept.append(node.name)
    constant = v1.graph_util.convert_variables_to_constants(sess, definition, kept)
    Path(path).write_bytes(constant.SerializeToString())


def read_weights(path: str, weights: Sequence[Any]) -> list[Array]:
    """Read the values of the TensorFlow variables `weights` from a frozen .pb graph file.

    Each value is taken from the constant that has the variable's name. The graph is not run.
    """
    constants = {node.name: node for node in _parse(path).node if node.op == "Const"}
    names = [weight.op.name for weight in weights]
    if missing := [name for name in names if name not in constants]:
        raise MisfitError(f"it has no constant {missing[0]!r}")
    return fitted(
        [tf.make_ndarray(constants[name].attr["value"].tensor) for name in names],
        forms_of_variables(weights),
    )


class FrozenGraph:
    """Loads a frozen .pb graph and predicts with it, for a `TFBackend` that has no estimator."""

    suffixes = (".pb",)

    def __init__(
        self, open_session: Callable[[], "GraphSession"], adopt: Callable[..., None]
    ) -> None:
        self._open_session = open_session
        self._adopt = adopt
        self._sess: Any = None
        self._inputs: list[str] = []
        self._outputs: list[str] = []

    def load(self, path: str, safe_mode: bool = True) -> None:
        definition = _parse(path)
        if safe_mode and (unsafe := _unsafe_operations(definition)):
            raise SetupError(
                f"{Path(path).name} has operations that keep state or reach outside the graph: "
                f"{printable(', '.join(unsafe), 200)}. If you trust it, pass safe_mode=False."
            )
        # Use a new graph, since an earlier model's operations would keep their names in the old.
        session = self._open_session()
        try:
            with session.graph.as_default():
                tf.import_graph_def(definition, name="")
        except BaseException:
            session.close()
            raise
        operations = session.graph.get_operations()
        self._inputs = [op.name for op in operations if op.type == "Placeholder"]
        ends = [op for op in operations if op.inputs and op.outputs]
        self._outputs = [op.name for op in ends if not any(t.consumers() for t in op.outputs)]
        self._sess = session.sess
        self._adopt(session)

    def predict(self, data: Any) -> Any:
        """Run the graph on an array, or on several inputs as a tuple in order or a dict by name."""
        if self._sess is None:
            raise SetupError("There is nothing to predict with. Load a .pb file first.")
        data = data.x if isinstance(data, DataSource) else data
        if not isinstance(data, Mapping):
            parts = data if isinstance(data, tuple) else (data,)
            if len(parts) != len(self._inputs):
                raise SetupError(
                    f"The graph has the inputs {self._inputs}. Give an array for each."
                )
            data = dict(zip(self._inputs, parts, strict=True))
        feed = {f"{name}:0": value for name, value in data.items()}
        outputs = self._sess.run([f"{name}:0" for name in self._outputs], feed)
        return outputs[0] if len(outputs) == 1 else outputs


def _parse(path: str) -> Any:
    definition = v1.GraphDef.FromString(Path(path).read_bytes())
    if not definition.node:
        raise ValueError("it holds no graph")
    return definition


def _unsafe_operations(definition: Any) -> list[str]:
    functions = definition.library.function
    nodes = [*definition.node, *(node for function in functions for node in function.node_def)]
    return sorted(filter(_is_unsafe, {node.op for node in nodes}))


def _is_unsafe(operation: str) -> bool:
    if _STATELESS_BUT_UNSAFE.search(operation):
        return True
    known = op_def_registry.get(operation)
    return bool(known and known.is_stateful and not operation.startswith(_STATEFUL_BUT_SAFE))
