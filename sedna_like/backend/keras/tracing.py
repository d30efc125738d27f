"""Faults in a model's step that only its traced graph shows."""

import logging
from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from sedna_like.errors import SetupError

logger = logging.getLogger(__name__)

_BROADCASTING = {"AddV2", "Equal", "Mul", "NotEqual", "RealDiv", "SquaredDifference", "Sub"}
STATEFUL_RANDOM = ("Random", "TruncatedNormal", "Multinomial")


def check_broadcasting(graph: Any, batch: Any) -> None:
    """Refuse a step that pairs each row's target with every row's output.

    Keras lines up shapes of (n,) and (n, 1) for its own losses, but not for a user's.
    """
    labels = keras.tree.flatten(batch[1:]) if isinstance(batch, tuple | list) else []
    of_labels = _computed_from(part.op for part in labels if isinstance(part, tf.Tensor))
    of_weights = _computed_from(op for op in graph.get_operations() if op.type == "ReadVariableOp")
    for op in of_labels & of_weights:
        is_where_they_meet = any(
            each.op in of_labels and each.op not in of_weights for each in op.inputs
        )
        if op.type not in _BROADCASTING or not is_where_they_meet:
            continue
        shapes = sorted((tuple(each.shape) for each in op.inputs if each.shape.rank), key=len)
        if len(shapes) == 2 and (*shapes[0], 1) == shapes[1] and set(shapes[0]) != {1}:
            raise SetupError(
                f"A custom loss, metric or step combines targets and outputs of the shapes "
                f"{shapes[0]} and {shapes[1]}, which pairs every row with every other. Give both "
                "one shape, as with y[:, None] or keras.ops.reshape(y, keras.ops.shape(outputs))."
            )


def warn_of_unseeded_noise(graph: Any) -> bool:
    """Return whether there is any."""
    if found := any(kind.startswith(STATEFUL_RANDOM) for kind in operations_in(graph)):
        logger.warning(
            "The model draws from tf.random, whose state cannot be set, so a resumed job will not "
            "end with the same bytes. Draw from keras.random instead."
        )
    return found


def operations_in(graph: Any) -> set[str]:
    """Return the kinds of operation in a graph, and in the functions that it calls."""
    inner = (node for each in graph._functions.values() for node in each.cached_definition.node_def)
    return {op.type for op in graph.get_operations()} | {node.op for node in inner}


def _computed_from(sources: Iterable[Any]) -> set[Any]:
    found = set(sources)
    pending = list(found)
    while pending:
        users = {user for output in pending.pop().outputs for user in output.consumers()}
        # Gradients are reshaped to the shapes of everything, but take no values from them.
        pending += (new := {user for user in users - found if user.type != "Shape"})
        found |= new
    return found
