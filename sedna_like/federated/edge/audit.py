"""A site's audit log: a line of JSON for each message that it sends or receives."""

import base64
import json
import math
import os
import threading
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from sedna_like.errors import SetupError
from sedna_like.federated.queries import as_floats, unpack_sums
from sedna_like.transport.chunks import Chunk
from sedna_like.transport.loop import in_background
from sedna_like.transport.v1 import federation_pb2 as pb

_DEEPEST = 32


class AuditLog:
    """A file that only its owner can read, in which each line is synced as it is written."""

    def __init__(self, path: str | Path) -> None:
        self._path = Path(path).expanduser()
        self._writing = threading.Lock()
        self._append(b"")  # so that a log that cannot be written is found at the start

    async def record_sent(self, message: pb.WorkerMessage | Chunk) -> None:
        if isinstance(message, Chunk):
            await self._record(chunk={"offset": message.offset, "data": _size_of(message.data)})
        else:
            await self._record(**_readable(message))

    async def record_received(self, message: pb.AggregatorMessage) -> None:
        await self._record(received=_readable(message))

    async def _record(self, **entry: Any) -> None:
        await in_background(partial(self.record, **entry))

    def record(self, **entry: Any) -> None:
        """Add a line with the time and these values, and return once it is on the disk."""
        line = msgspec.json.encode({"time": datetime.now(UTC), **entry}).decode()
        if not line.isprintable():
            # JSON itself leaves some line breaks and some of a terminal's controls unescaped.
            line = "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in line)
        self._append(f"{line}\n".encode())

    def _append(self, line: bytes) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._writing, open(self._path, "ab", opener=_open_for_owner) as file:
                file.write(line)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise SetupError(
                f"Cannot write the audit log {self._path}: {error.strerror}. Nothing leaves "
                "without it. Free some space, or give another --audit-log."
            ) from error


def _open_for_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _readable(message: Message) -> dict[str, Any]:
    """Convert a protobuf message to plain values. Weights and keys become their sizes."""
    return {field.name: _readable_value(field, value) for field, value in message.ListFields()}


def _readable_value(field: FieldDescriptor, value: Any) -> Any:
    if isinstance(value, Message):
        return _readable(value)
    if isinstance(value, bytes):
        return _readable_bytes(field.name, value)
    if isinstance(value, int) and field.enum_type:
        known = field.enum_type.values_by_number.get(value)
        return known.name if known else value
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {key: _readable_value(field, each) for key, each in value.items()}
    return [_readable_value(field, each) for each in value]


def _readable_bytes(name: str, content: bytes) -> Any:
    """Decode a field of bytes by its name. If it is malformed, return it whole, as one text.

    JSON is never copied into the log as it is, since the aggregator could then forge a line.
    """
    try:
        match name:
            case "sums":
                return as_floats(unpack_sums(content))
            case "hyperparameters":
                return _as_json(msgspec.msgpack.decode(content))
            case "data_description" | "statistics" | "schema" | "metric_forms" | "site_record":
                return _as_json(msgspec.json.decode(content))
            case "analysis":
                return _as_json(msgspec.json.decode(content))
            case "request":
                return _with_readable_members(_as_json(msgspec.json.decode(content)))
    except (msgspec.MsgspecError, DecodeError, ValueError, TypeError, RecursionError):
        return {"malformed": content.decode(errors="backslashreplace")}
    return _size_of(content)


def _with_readable_members(query: Any) -> Any:
    """Return a query, with the statements of its masking group decoded if it has any."""
    if not (isinstance(query, dict) and isinstance(query.get("members"), list)):
        return query
    statements = (pb.Statement.FromString(base64.b64decode(each)) for each in query["members"])
    return query | {"members": [_readable(statement) for statement in statements]}


def _as_json(value: Any, depth: int = 0) -> Any:
    """Return a decoded value, with Python's notation in place of any part that JSON would lose."""
    if depth > _DEEPEST:
        raise ValueError("It is nested too deeply.")
    if isinstance(value, list | tuple):
        return [_as_json(each, depth + 1) for each in value]
    if isinstance(value, dict):
        named = {str(key): _as_json(each, depth + 1) for key, each in value.items()}
        return named if len(named) == len(value) else repr(value)  # as with the keys 0 and "0"
    is_finite = isinstance(value, float) and math.isfinite(value)
    return value if is_finite or isinstance(value, str | int | None) else repr(value)


def _size_of(content: bytes | memoryview) -> str:
    return f"{len(content)} bytes"
