"""Between the protocol's messages and the job's own types, with the limits on what a peer sends."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

import msgspec

from sedna_like.data import Schema
from sedna_like.data.schema.description import Description
from sedna_like.errors import InputError, printable
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.layout import Layout, Role, TensorSpec, check_tensor_count

MAX_SAMPLES = 10**12
MAX_METRICS = 100
MAX_METRIC_NAME = 100

Json = TypeVar("Json", Description, Schema)


def from_json(content: bytes, kind: type[Json]) -> Json:
    try:
        return msgspec.json.decode(content or b"{}", type=kind)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"The {kind.__name__} is malformed: {printable(str(error))}.") from error


def layout_message(layout: Layout) -> pb.Ready:
    return pb.Ready(
        layout=[pb.Tensor(shape=t.shape, dtype=t.dtype, role=t.role) for t in layout.tensors]
    )


def layout_from(tensors: Sequence[pb.Tensor]) -> Layout:
    check_tensor_count(len(tensors))
    try:
        specs = tuple(TensorSpec(tuple(t.shape), t.dtype, Role(t.role)) for t in tensors)
    except ValueError as error:
        raise InputError(f"The layout is malformed: {printable(str(error))}.") from error
    return Layout(specs)


def report_problem(samples: int, metrics: Mapping[str, float]) -> str | None:
    """Say what is wrong with a worker's sample count or metrics."""
    if not 0 <= samples <= MAX_SAMPLES:
        return f"its sample count is {samples}, not from 0 to {MAX_SAMPLES:,}"
    if len(metrics) > MAX_METRICS:
        return f"it has {len(metrics)} metrics, but the limit is {MAX_METRICS}"
    if any(len(name) > MAX_METRIC_NAME for name in metrics):
        return f"a metric's name is longer than {MAX_METRIC_NAME} characters"
    return None


def finite_metrics(metrics: Mapping[str, float]) -> dict[str, float]:
    return {printable(name): value for name, value in metrics.items() if math.isfinite(value)}
