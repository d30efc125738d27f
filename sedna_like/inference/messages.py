"""What the inference client and server share: batches as arrays, their encoding, and errors."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, Any

import grpc
import msgspec
import numpy as np
import xxhash

from sedna_like.backend.export.named_tensors import as_records
from sedna_like.data import DataSource, Schema
from sedna_like.data.images import as_frames, converted, resized
from sedna_like.data.schema.encoding import in_order
from sedna_like.errors import DamagedError, InputError, SednaLikeError, UnavailableError, printable
from sedna_like.transport.endpoints import MAX_PREDICTION_BYTES
from sedna_like.transport.v1 import inference_pb2 as pb
from sedna_like.weights.layout import DTYPES, MAX_DIMENSIONS, Array

SERVICE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
MAX_ROW_BYTES = MAX_PREDICTION_BYTES - 1024
PIECE_BYTES = 2**16
"""The maximum bytes of array data in one message of a gRPC prediction stream.

It is small so that messages keep arriving on a slow link, which shows that the call is alive.
"""
MAX_CALL_ROWS = 256
"""The maximum number of rows that a client puts in one prediction request.

The server also passes at most this many rows to its model at once, unless `max_batch` is larger,
or the model is an exported one that answers them within milliseconds.
"""

INFERENCE_VERSION = 2
"""The version of the inference protocol. Raise it with any change that a peer must not ignore.

It is apart from the federation's, because devices are hard to upgrade.
"""
_VERSION_KEY = "sedna-like-protocol"
OWN_VERSION = ((_VERSION_KEY, str(INFERENCE_VERSION)),)
"""The gRPC metadata that holds this package's version of the inference protocol.

It is attached to every call and every response, so that each side can detect a mismatch.
"""

_TEXT = re.compile("U[1-9][0-9]{0,6}")
_MOST_INPUTS = 4096
_InputName = Annotated[str, msgspec.Meta(min_length=1)]
_Length = Annotated[int, msgspec.Meta(gt=0)]
_RowShape = Annotated[tuple[_Length, ...], msgspec.Meta(max_length=MAX_DIMENSIONS - 1)]
_FIELDS = msgspec.json.Decoder(
    Annotated[list[tuple[_InputName, str, _RowShape]], msgspec.Meta(max_length=_MOST_INPUTS)]
)


class RefusedError(InputError):
    """One prediction request was refused, such as for malformed rows. Others may still succeed."""


class OutputError(InputError):
    """A served model's outputs cannot be sent. The fault is the server's, and not its caller's."""


class MismatchError(InputError):
    """The error for a cloud model that does not match the model of the edge device that calls it.

    The two differ in their input columns, their classes or their range of pixel values.
    """


class OverloadError(UnavailableError):
    """The server has no room for a request now."""


class AdmissionError(InputError):
    """The inference server or its client rejects a call as not permitted.

    The cause is a refused certificate, a mismatch of protocol versions, or a request to download a
    model that the server does not share.
    """


STATUSES: dict[grpc.StatusCode, type[SednaLikeError]] = {
    grpc.StatusCode.RESOURCE_EXHAUSTED: OverloadError,
    grpc.StatusCode.FAILED_PRECONDITION: MismatchError,
    grpc.StatusCode.DATA_LOSS: DamagedError,
    grpc.StatusCode.ABORTED: UnavailableError,
    grpc.StatusCode.INVALID_ARGUMENT: RefusedError,
}
"""Maps a gRPC status code of the inference service to the exception class that it stands for.

Subclasses are listed before their bases, because the server uses the first class that matches.
"""

Metadata = Iterable[tuple[str, Any]]


def check_version(*, client: Metadata = OWN_VERSION, server: Metadata = OWN_VERSION) -> None:
    """Raise `AdmissionError` if the inference client's and server's protocol versions differ.

    The versions are read from gRPC metadata. A client that states no version is accepted, so that
    tools such as grpcurl work.
    """
    stated = [
        str(dict(tuple(metadata)).get(_VERSION_KEY, unstated))[:9]
        for metadata, unstated in ((client, INFERENCE_VERSION), (server, 1))
    ]
    clients, servers = (int(text) if text.isdecimal() else 0 for text in stated)
    if clients != servers:
        older = "the client" if clients < servers else "the server"
        raise AdmissionError(
            f"The inference client speaks protocol version {clients}, and the server {servers}. "
            f"Upgrade sedna_like on {older}, so that both run one release."
        )


def as_array(batch: Any, schema: Schema) -> Array:
    """Convert a batch of inputs to one unscaled array that both edge and cloud models can take.

    Named columns are put in the schema's order. They are not scaled, since each model applies its
    own scaling. A table with text columns becomes an array of text. Images stay as they were given.
    """
    if schema.categories or (schema.columns and not isinstance(batch, np.ndarray)):
        return in_order(batch, schema)
    if isinstance(batch, DataSource):
        batch = unscaled(schema).transform(batch)
    if schema.images and not schema.columns and (frames := as_frames(batch)) is not None:
        return frames
    try:
        rows = np.asarray(as_records(batch) if isinstance(batch, dict) and batch else batch)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"The batch is not an array: {error} Give rows of one shape.") from error
    if not rows.ndim:
        raise InputError(f"The batch is a {type(batch).__name__}. Give an array of rows.")
    return rows


def are_frames(rows: Array, schema: Schema) -> bool:
    """Return whether `rows` holds raw images, for a model whose `schema` says that it takes images.

    Such rows must be resized and converted to the model's image format before it is called.
    """
    takes_images = schema.images and not (schema.columns or schema.mean)
    return bool(takes_images) and (rows.ndim > 2 or (rows.ndim == 1 and rows.dtype == object))


def unscaled(schema: Schema) -> Schema:
    return replace(schema, mean=(), deviation=())


def prepare_request(
    rows: Array, schema: Schema, served: Schema, device: pb.Device | None = None
) -> tuple[Array, pb.PredictRequest]:
    """Return (rows, request header) for a prediction request from an edge device to the cloud.

    The header identifies `device`, and holds hashes of the columns and classes in `schema`, the
    edge model's schema. Images are resized to the size in `served`, the cloud model's schema, so
    that large ones waste no bandwidth.
    """
    head = pb.PredictRequest(device=device, **fingerprints(schema))
    if schema.images and are_frames(rows, schema):
        format = served.images or schema.images
        try:
            rows = resized(rows, replace(schema.images, shape=format.shape))
        except InputError as error:  # Such as a file that is gone. The cloud is not at fault.
            raise RefusedError(str(error)) from error
        if rows.dtype == np.uint8:
            head.pixel_range = 0
            rows = rows if served.images else converted(rows, format)
    elif rows.dtype == object and all(isinstance(cell, str) for cell in rows.flat):
        rows = rows.astype(str)  # `load` and pandas hold free text as objects.
    _check_sendable(rows)
    return rows, head


def can_travel(rows: Array) -> bool:
    if rows.dtype.names:
        return _record_dtype(_name_of(rows)) is not None
    return rows.dtype.kind == "U" or name_of_dtype(rows.dtype) in DTYPES


def _check_sendable(rows: Array) -> None:
    if not can_travel(rows):
        raise RefusedError(
            f"Rows of {rows.dtype} cannot travel between edge and cloud. "
            "Give an array of numbers or of str."
        )
    if not rows.size:
        raise RefusedError(f"The rows are empty, with the shape {rows.shape}. Give them values.")
    if rows[:1].nbytes > MAX_ROW_BYTES:
        raise RefusedError(
            f"A row has {rows[:1].nbytes:,} bytes, but the limit is {MAX_ROW_BYTES:,}. "
            "Scale it down, or send it as uint8."
        )


def encode_rows(rows: Array) -> pb.Rows:
    name = _name_of(rows)
    return pb.Rows(shape=rows.shape, dtype=name, data=np.asarray(rows, _dtype(name)).tobytes())


def decode_rows(message: pb.Rows) -> Array:
    """Decode a protobuf `Rows` message into a read-only NumPy array."""
    data = message.data
    dtype, shape, size = _form_of(message)
    if len(data) != size:
        raise RefusedError(f"{len(data)} bytes are not rows of {dtype} of shape {shape}.")
    return np.frombuffer(data, dtype).reshape(shape)


def in_pieces(rows: Array) -> Iterator[pb.Rows]:
    """Split an array into protobuf `Rows` messages that are small enough for a gRPC stream.

    Only the first message holds the array's shape and dtype.
    """
    name = _name_of(rows)
    data = np.ascontiguousarray(rows, _dtype(name)).reshape(-1).view(np.uint8)
    yield pb.Rows(shape=rows.shape, dtype=name, data=data[:PIECE_BYTES].tobytes())
    for start in range(PIECE_BYTES, len(data), PIECE_BYTES):
        yield pb.Rows(data=data[start : start + PIECE_BYTES].tobytes())


class IncomingRows:
    """A buffer that reassembles an array of `size` bytes from a stream of gRPC messages."""

    def __init__(self, first: pb.Rows) -> None:
        self._dtype, self._shape, self.size = _form_of(first)
        self._data = bytearray()

    @property
    def received(self) -> int:
        return len(self._data)

    def add(self, piece: pb.Rows) -> Array | None:
        """Append the bytes of one streamed gRPC message to the array that is being reassembled.

        Return the array if it is now complete, or else None.
        """
        data = piece.data
        if not 0 < len(data) <= self.size - self.received:
            total = self.received + len(data)
            raise RefusedError(f"{total} bytes are not rows of {self.size} bytes.")
        self._data += data
        is_whole = self.received == self.size
        return np.frombuffer(self._data, self._dtype).reshape(self._shape) if is_whole else None


def _name_of(rows: Array) -> str:
    if rows.dtype.names:  # Several inputs, as JSON: each one's name, dtype and shape of a row.
        fields = [(key, rows[key].dtype.name, rows.dtype[key].shape) for key in rows.dtype.names]
        return msgspec.json.encode(fields).decode()
    return f"U{rows.itemsize // 4}" if rows.dtype.kind == "U" else name_of_dtype(rows.dtype)


@lru_cache(maxsize=64)
def name_of_dtype(dtype: np.dtype[Any]) -> str:
    """Return a dtype's name. NumPy takes microseconds for that, which shows in a small request."""
    return dtype.name


def _dtype(name: str) -> np.dtype[Any] | None:
    if name.startswith("["):
        return _record_dtype(name)
    if _TEXT.fullmatch(name):
        return np.dtype(f"<{name}")
    return DTYPES.get(name)


def _record_dtype(name: str) -> np.dtype[Any] | None:
    """Return the dtype of a row of several inputs, or None if `name` describes no usable one."""
    try:
        fields = [(key, DTYPES[kind], shape) for key, kind, shape in _FIELDS.decode(name)]
        # NumPy's own sum wraps around at 32 bits, and its fields would then lie outside the row.
        size = sum(dtype.itemsize * math.prod(shape) for _, dtype, shape in fields)
        return np.dtype(fields) if size <= MAX_PREDICTION_BYTES else None
    except (msgspec.MsgspecError, KeyError, ValueError):
        return None


def _form_of(message: pb.Rows) -> tuple[np.dtype[Any], tuple[int, ...], int]:
    """Return the dtype, shape and size in bytes of the array that a `Rows` message describes."""
    dtype, shape = _dtype(message.dtype), tuple(message.shape[: MAX_DIMENSIONS + 1])
    size = math.prod(shape) * dtype.itemsize if dtype is not None else 0
    most_axes = 1 if dtype is not None and dtype.names else MAX_DIMENSIONS
    if dtype is None or not (0 < len(shape) <= most_axes and 0 < size <= MAX_PREDICTION_BYTES):
        described = printable(f"{message.dtype} of shape {shape}", 200)
        raise RefusedError(
            f"Rows of {described} cannot travel. Give numbers or text, in at most "
            f"{MAX_PREDICTION_BYTES:,} bytes."
        )
    return dtype, shape, size


def fingerprints(schema: Schema) -> dict[str, Any]:
    """Return hashes of a schema's column names, class names and pixel range, as a dict.

    The client sends them with each request, so that the server can check that its model matches.
    """
    pixel_range = tuple(map(float, schema.images.pixel_range)) if schema.images else ()
    return {
        "columns": _fingerprint(schema.columns),
        "classes": _fingerprint(schema.classes),
        "pixel_range": _fingerprint(pixel_range),
    }


@lru_cache(maxsize=16)
def _fingerprint(values: tuple[object, ...]) -> int:
    return xxhash.xxh3_64_intdigest(msgspec.json.encode(values)) if values else 0
