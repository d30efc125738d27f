"""Conversions between the protocol's messages and the job's own types."""

from collections.abc import Sequence
from typing import TypeVar

import msgspec

from sedna_like.data import Schema
from sedna_like.data.schema.description import Description
from sedna_like.errors import InputError, printable
from sedna_like.federated.logic.rounds import TaskKind
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.layout import Layout, Role, TensorSpec, check_tensor_count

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
    return pb.Ready(
        layout=[pb.Tensor(shape=t.shape, dtype=t.dtype, role=t.role) for t in layout.tensors],
        framework=layout.framework,
    )


def layout_from(tensors: Sequence[pb.Tensor], framework: str = "") -> Layout:
    check_tensor_count(len(tensors))
    try:
        specs = tuple(TensorSpec(tuple(t.shape), t.dtype, Role(t.role)) for t in tensors)
    except ValueError as error:
        raise InputError(f"The layout is malformed: {printable(str(error))}.") from error
    return Layout(specs, framework)
