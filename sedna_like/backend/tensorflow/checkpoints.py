"""Read TensorFlow checkpoints into NumPy arrays, and match those to a model's variables.

TensorFlow's own restore is not used, because it can fail with the model half overwritten, and it
silently skips variables that it cannot match.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from sedna_like.backend.tensors import Form, MisfitError, fitted
from sedna_like.weights.layout import Array

_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_LISTS_OF_LAYERS = ("_layers", "_operations", "layers")


def forms_of_variables(variables: Iterable[Any]) -> list[Form]:
    return [
        Form(
            tuple(v.shape),
            np.dtype(tf.as_dtype(v.dtype).as_numpy_dtype),
            getattr(v, "path", v.name),
        )
        for v in variables
    ]


def is_checkpoint(path: str) -> bool:
    return Path(path).is_dir() or path.endswith(".index") or Path(f"{path}.index").is_file()


class StoredCheckpoint:
    """A reader of one TensorFlow checkpoint, given by its prefix, its .index file or its folder."""

    def __init__(self, path: str) -> None:
        self._reader = tf.train.load_checkpoint(path.removesuffix(".index"))
        self._nodes: Sequence[Any] = ()
        if self.has(_OBJECT_GRAPH):
            self._nodes = TrackableObjectGraph.FromString(self.read(_OBJECT_GRAPH).item()).nodes

    @property
    def holds_objects(self) -> bool:
        """Whether `tf.train.Checkpoint` wrote the file, as opposed to TensorFlow 1's `Saver`."""
        return bool(self._nodes)

    def has(self, key: str) -> bool:
        return bool(self._reader.has_tensor(key))

    def read(self, key: str) -> Array:
        value = self._reader.get_tensor(key)
        return np.asarray(value, object if isinstance(value, bytes) else None)

    def values(self, pairs: Sequence[tuple[Any, str]]) -> list[Array]:
        """Read the tensor that the checkpoint holds under the key of each (variable, key) pair.

        Each tensor is cast to its variable's dtype. Raise `MisfitError` if their shapes differ.
        """
        forms = forms_of_variables(variable for variable, _ in pairs)
        return fitted([self.read(key) for _, key in pairs], forms)

    def match(self, model: Any, weights: Sequence[Any]) -> dict[int, tuple[Any, str]]:
        """Find the key under which this checkpoint stores each of a model's variables.

        Return {id(variable): (variable, key)}. The model may have been saved as the checkpoint's
        root object, or as an attribute of any name. Raises `MisfitError` if the checkpoint lacks
        one of `weights`, or has layers that the model lacks.
        """
        if not self._nodes:
            raise MisfitError("it was written by a Saver, which names a graph's variables")
        roots = [0, *(child.node_id for child in self._nodes[0].children)]
        found, passed_over = max(
            (self._walk(model, root) for root in roots),
            key=lambda walked: sum(id(weight) in walked[0] for weight in weights),
        )
        if missing := [weight for weight in weights if id(weight) not in found]:
            raise MisfitError(f"it lacks {len(missing)} of the {len(weights)} tensors")
        if extra := self._keys_below(passed_over) - {key for _, key in found.values()}:
            raise MisfitError(f"it has {len(extra)} tensors in layers that the model lacks")
        return found

    def _walk(self, model: Any, root: int) -> tuple[dict[int, tuple[Any, str]], list[int]]:
        """Match a model's variables to their keys in a `tf.train.Checkpoint` file.

        The model's tree of attributes is walked in parallel with the tree of objects saved in the
        checkpoint, starting at the saved node whose ID is `root`. Return the matches, as
        {id(variable): (variable, key)}, and the node IDs of the saved layers that the model lacks.
        """
        found, passed_over = {}, []
        seen, pending = {root}, deque([(model, root, "")])
        while pending:
            live, node_id, name = pending.popleft()
            for key in _variable_keys(self._nodes[node_id]):
                if hasattr(live, "assign"):
                    found[id(live)] = live, key
            children = tf.train.TrackableView.children(live)
            for child in self._nodes[node_id].children:
                if child.local_name not in children:
                    if name in _LISTS_OF_LAYERS or child.local_name.startswith(
                        "layer_with_weights"
                    ):
                        passed_over.append(child.node_id)
                elif child.node_id not in seen:
                    seen.add(child.node_id)
                    pending.append((children[child.local_name], child.node_id, child.local_name))
        return found, passed_over

    def _keys_below(self, node_ids: list[int]) -> set[str]:
        seen, pending = set(node_ids), list(node_ids)
        while pending:
            unseen = {child.node_id for child in self._nodes[pending.pop()].children} - seen
            seen |= unseen
            pending += unseen
        return {key for node_id in seen for key in _variable_keys(self._nodes[node_id])}


def _variable_keys(node: Any) -> list[str]:
    return [each.checkpoint_key for each in node.attributes if each.name == "VARIABLE_VALUE"]


def restore_objects(model: Any, weights: Sequence[Any], path: str, *, whole: bool) -> None:
    """Load a `tf.train.Checkpoint` file into an eager model.

    Only the variables in `weights` are restored. If `whole` is true, so are all the model's other
    variables that the checkpoint holds, such as its optimiser's.
    """
    checkpoint = StoredCheckpoint(path)
    found = checkpoint.match(model, weights)
    pairs = list(found.values()) if whole else [found[id(weight)] for weight in weights]
    for (variable, _), value in zip(pairs, checkpoint.values(pairs), strict=True):
        variable.assign(value)
