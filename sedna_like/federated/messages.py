"""Conversions between the protocol's messages and the job's own types."""

from typing import TypeVar

import msgspec

from sedna_like.data import Schema
from sedna_like.data.schema.description import Description
from sedna_like.errors import InputError, printable
from sedna_like.federated.logic.rounds import TaskKind
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.layout import AdaptedLayer, Layout, Role, TensorSpec, check_tensor_count

TASK_KINDS = {
    TaskKind.INITIALIZE: pb.Task.INITIALIZE,
    TaskKind.EVALUATE: pb.Task.EVALUATE,
    TaskKind.TRAIN: pb.Task.TRAIN,
    TaskKind.FINISH: pb.Task.FINISH,
}

Json = TypeVar("Json", Description, Schema)


def from_json(content: bytes, kind: type[Json]) -> Json:
    try:
        return msgspec.json.decode(content or b"{}", type=kind)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"The {kind.__name__} is malformed: {printable(str(error))}.") from error


def layout_message(layout: Layout) -> pb.Ready:
    """Return the `Ready` message with which a worker tells the aggregator its model's layout."""
    return pb.Ready(
        layout=[pb.Tensor(**vars(tensor)) for tensor in layout.tensors],
        framework=layout.framework,
        adapted=[pb.AdaptedLayer(**vars(layer)) for layer in layout.adapted or ()],
    )


def layout_from(ready: pb.Ready) -> Layout:
    """Return the layout in a worker's `Ready` message. Raise `InputError` if it is malformed."""
    check_tensor_count(len(ready.layout))
    try:
        specs = [TensorSpec(tuple(t.shape), t.dtype, Role(t.role), t.name) for t in ready.layout]
    except ValueError as error:
        raise InputError(f"The layout is malformed: {printable(str(error))}.") from error
    adapted = tuple(AdaptedLayer(layer.name, layer.digest) for layer in ready.adapted)
    return Layout(tuple(specs), ready.framework, adapted)
