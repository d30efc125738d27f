"""Send rows to the cloud's model, and gather its answers."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from sedna_like.data import Schema
from sedna_like.data.frames import converted, resized
from sedna_like.errors import InputError, printable
from sedna_like.inference.batching import MAX_CALL_ROWS, OverloadError
from sedna_like.inference.connection import Code, Connection, Errors, UnknownMethodError
from sedna_like.inference.messages import (
    PIECE_BYTES,
    IncomingRows,
    MismatchError,
    RefusedError,
    check_sendable,
    decode_rows,
    encode_rows,
    fingerprints,
    in_pieces,
)
from sedna_like.inference.tables import are_frames
from sedna_like.transport.chunks import CHUNK_BYTES
from sedna_like.transport.endpoints import MAX_PREDICTION_BYTES, Dialer
from sedna_like.transport.v1 import inference_pb2 as pb
from sedna_like.weights.layout import Array

Timeout = Callable[[], float]
"""Gives the seconds for which the next reply may be awaited."""

_ERRORS: Errors = {
    Code.RESOURCE_EXHAUSTED: (OverloadError, "is overloaded"),
    Code.INVALID_ARGUMENT: (RefusedError, "refused"),
    Code.FAILED_PRECONDITION: (MismatchError, "refused"),
}


class Answers(NamedTuple):
    """The cloud's output for each row, and the version of the model that gave it."""

    output: Array
    version: NDArray[np.int64]


class CloudLink:
    """The calls that an edge and a client make. A batch of any size takes one round trip."""

    def __init__(self, dialer: Dialer, timeout: float) -> None:
        self.connection = Connection(dialer, timeout, _ERRORS, MAX_PREDICTION_BYTES)
        self._name = self.connection.name
        self._description: tuple[Schema, bool] | None = None
        self._can_stream = True
        self._output_bytes = CHUNK_BYTES
        """Of a row. Until a reply shows it, it is taken to be large."""

    def schema(self, timeout: float) -> Schema:
        return self._described(timeout)[0]

    def prepared(
        self, rows: Array, schema: Schema, timeout: float
    ) -> tuple[Array, pb.PredictRequest]:
        """Return the rows as they will travel, and a request that says what they mean.

        Images travel at the size of the cloud's model, so a camera's size costs the link nothing.
        """
        head = pb.PredictRequest(**fingerprints(schema))
        if schema.images and are_frames(rows, schema):
            cloud, converts_images = self._described(timeout)
            format = cloud.images or schema.images
            try:
                rows = resized(rows, replace(schema.images, shape=format.shape))
            except InputError as error:  # Such as a file that is gone. The cloud is not at fault.
                raise RefusedError(str(error)) from error
            if rows.dtype == np.uint8:
                head.pixel_range = 0
                rows = rows if cloud.images and converts_images else converted(rows, format)
        check_sendable(rows)
        return rows, head

    def predict(self, rows: Array, head: pb.PredictRequest, timeout: Timeout) -> Answers:
        # A plain call is quicker than a stream, but shows no progress.
        if self._can_stream and len(rows) > self._fitting(rows, PIECE_BYTES):
            try:
                return self._gathered(self._streamed(rows, head, timeout), len(rows))
            except UnknownMethodError:
                self._can_stream = False
        return self._gathered(self._called(rows, head, timeout), len(rows))

    def probe(self, head: pb.PredictRequest, timeout: float) -> None:
        """Wait for a turn at the model, which may be another than before."""
        self._description, self._can_stream = None, True
        self.connection.call("Predict", head, pb.PredictReply, timeout)

    def _described(self, timeout: float) -> tuple[Schema, bool]:
        if (known := self._description) is None:
            reply = self.connection.call(
                "Describe", pb.DescribeRequest(), pb.DescribeReply, timeout
            )
            try:
                schema = msgspec.json.decode(reply.schema, type=Schema)
            except msgspec.MsgspecError as error:
                raise RefusedError(
                    f"{self._name} has sent a schema that cannot be read: "
                    f"{printable(str(error))}. Install the same release on both sides."
                ) from error
            known = self._description = schema, reply.converts_images
        return known

    def _fitting(self, rows: Array, size: int) -> int:
        return min(size // max(rows[:1].nbytes, self._output_bytes), MAX_CALL_ROWS)

    def _called(
        self, rows: Array, head: pb.PredictRequest, timeout: Timeout
    ) -> Iterator[tuple[Array, int]]:
        while len(rows):
            count = max(1, self._fitting(rows, CHUNK_BYTES))
            request = _request(head, encode_rows(rows[:count]))
            reply = self.connection.call("Predict", request, pb.PredictReply, timeout())
            yield decode_rows(reply.output), reply.version
            rows = rows[count:]

    def _streamed(
        self, rows: Array, head: pb.PredictRequest, timeout: Timeout
    ) -> Iterator[tuple[Array, int]]:
        count = min(max(1, CHUNK_BYTES // rows[:1].nbytes), MAX_CALL_ROWS)
        requests = (
            _request(head, piece) if piece.shape else pb.PredictRequest(rows=piece)
            for start in range(0, len(rows), count)
            for piece in in_pieces(rows[start : start + count])
        )
        replies = self.connection.stream("PredictStream", requests, pb.PredictReply, timeout)
        incoming = None
        with closing(replies):
            for reply in filter(lambda each: each.HasField("output"), replies):
                incoming = incoming or IncomingRows(reply.output)
                if (output := incoming.add(reply.output)) is not None:
                    yield output, reply.version
                    incoming = None

    def _gathered(self, parts: Iterator[tuple[Array, int]], count: int) -> Answers:
        outputs: list[Array] = []
        versions: list[int] = []
        for output, version in parts:
            outputs.append(output)
            versions += [version] * len(output)
            self._output_bytes = output[:1].nbytes
            if len(versions) > count:
                break
        forms = {(output.shape[1:], output.dtype.kind == "U") for output in outputs}
        if len(versions) != count or len(forms) != 1:
            raise RefusedError(
                f"{self._name} gives outputs whose shape varies. Serve a model with one shape."
            )
        return Answers(np.concatenate(outputs), np.array(versions))


def _request(head: pb.PredictRequest, rows: pb.Rows) -> pb.PredictRequest:
    request = pb.PredictRequest(rows=rows)
    request.MergeFrom(head)
    return request
