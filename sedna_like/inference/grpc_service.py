"""The inference server's gRPC service, which inference.proto describes."""

import logging
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import grpc
import msgspec
import numpy as np
from cryptography import x509
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from sedna_like.catalog.versions import Reference, digest_of
from sedna_like.errors import SednaLikeError, printable
from sedna_like.inference.batching import Batcher, BatchOutputs
from sedna_like.inference.live import look_up, version_number
from sedna_like.inference.messages import (
    OWN_VERSION,
    PIECE_BYTES,
    SERVICE,
    STATUSES,
    AdmissionError,
    IncomingRows,
    MismatchError,
    OverloadError,
    RefusedError,
    check_version,
    decode_rows,
    encode_rows,
    fingerprints,
    in_pieces,
    unscaled,
)
from sedna_like.inference.room import BYTES_PER_PLACE, Claim, Room, Turns
from sedna_like.models import Model, ModelStore, ModelVersion
from sedna_like.settings.peers import ServerSettings
from sedna_like.storage.records import encode
from sedna_like.transport.certificates import jobs_of, name_of
from sedna_like.transport.chunks import frames, serialize
from sedna_like.transport.endpoints import Listener
from sedna_like.transport.v1 import inference_pb2 as pb
from sedna_like.weights.layout import Array
from sedna_like.weights.packing import Bytes

MAX_DEVICES = 10_000
MAX_CLIENTS = 2 * MAX_DEVICES
"""How many gRPC connections may be open. A device that dials again may have two for a while."""
CALLS_ON_A_CONNECTION = 100
FEWEST_CALLS = 64
"""How many gRPC calls may be open at once, unless twice `max_queue` is more."""

Call = grpc.aio.ServicerContext[Any, Any]
Code = grpc.StatusCode
Request = TypeVar("Request", bound=Message)


class InferenceService:
    """The inference server's gRPC service, which answers prediction and model download requests."""

    def __init__(
        self, settings: ServerSettings, batcher: Batcher | None, listener: Listener
    ) -> None:
        self._settings = settings
        self._batcher = batcher
        self._listener = listener
        self._store = ModelStore(settings.models) if settings.share else None
        self._devices = Devices()
        self._files: WeakValueDictionary[str, Bytes] = WeakValueDictionary()
        """The shared files that are in memory, by their digests."""
        self._last_read: dict[str, Bytes] = {}
        self._reading, self._looking_up = Turns(1), Turns(32)
        size = settings.max_queue * BYTES_PER_PLACE
        self._room = batcher.room if batcher else Room(size, "bytes")
        # gRPC buffers a message for each open call, out of our sight, so the calls are counted.
        calls = max(2 * settings.max_queue, FEWEST_CALLS)
        self._calls = Room(calls, "calls", stall_seconds=0)
        self._ended_calls = Room(calls, "ended calls", stall_seconds=0)
        self._replies = Room(size, "bytes for plain replies")
        self._health = health.aio.HealthServicer()
        services = SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME
        self._reflection = reflection.aio.ReflectionServicer(services)

    async def add_to(self, server: grpc.aio.Server) -> None:
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_no_hang_up)
        # Each method reads its request as a stream, which is the same on the wire. gRPC would
        # otherwise buffer the request before the call is counted, and keep two more copies.
        one, many = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        services: dict[str, list[tuple[str, Any, Any]]] = {
            SERVICE: [
                ("Predict", one, self._predict),
                ("PredictStream", many, self._stream),
                ("Describe", one, self._describe),
                ("ResolveModel", one, self._resolve),
                ("FetchModel", many, self._fetch),
                ("ListDevices", one, self._list_devices),
            ],
            health.SERVICE_NAME: [
                ("Check", one, partial(_check_health, self._health.Check)),
                ("Watch", many, partial(_check_health, self._health.Watch)),
            ],
            reflection.SERVICE_NAME: [("ServerReflectionInfo", many, self._reflect)],
        }
        for service, methods in services.items():
            handlers = {
                name: kind(
                    partial(self._handle, method, name.startswith("Predict")), None, serialize
                )
                for name, kind, method in methods
            }
            server.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(service, handlers)]
            )
        await self._health.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)

    async def _handle(
        self,
        method: Callable[[Call, Claim], Awaitable[Message | None]],
        is_prediction: bool,
        _: Any,
        call: Call,
    ) -> bytes | None:
        """Handle a gRPC call: check its certificate and protocol version, and then run `method`.

        A `SednaLikeError` aborts the call with the matching gRPC status code.
        """
        call.set_trailing_metadata(OWN_VERSION)
        hang_up, status = partial(self._listener.hang_up, call), None
        counter, claim = self._batcher if is_prediction else None, Claim(self._room)
        try:
            with claim:
                certificate = self._listener.certificate_of(call)
                if reason := refusal_of(self._listener, self._settings.job, certificate):
                    raise AdmissionError(reason)
                check_version(client=call.invocation_metadata() or ())
                self._calls.give(claim, 1)
                reply = self._plain_reply(await method(call, claim), hang_up)
        except SednaLikeError as error:
            if counter and not isinstance(error, AdmissionError):
                counter.count(error)
            status = _status_of(error), printable(str(error))
        else:
            if counter:
                counter.count()
        finally:
            self._calls.take_back(claim)
        with suppress(OverloadError):  # only on Windows
            _Unread(self._ended_calls, 1, hang_up)
        if status is None:
            return reply
        try:
            return await call.abort(*status)
        except grpc.aio.InternalError:
            # gRPC cannot end a call whose first reply was interrupted. Its client would wait.
            if claim.is_evicted:
                hang_up()
            raise

    def _plain_reply(self, message: Message | None, hang_up: Callable[[], None]) -> bytes | None:
        """Serialise the only reply of a call, and hold room for a large one until it is sent.

        gRPC keeps it twice until it is read, and only a hang-up frees it. So such replies have a
        room of their own, in which only callers that have stalled make way.
        """
        if message is None:
            return None
        reply = message.SerializeToString()
        if len(reply) > 2 * PIECE_BYTES:
            _Unread(self._replies, 2 * len(reply), hang_up)
        return reply

    async def _reflect(self, call: Call, _: Claim) -> None:
        async def requests() -> AsyncIterator[reflection_pb2.ServerReflectionRequest]:
            while request := await _next(call, reflection_pb2.ServerReflectionRequest):
                yield request

        async for reply in self._reflection.ServerReflectionInfo(requests(), call):
            await call.write(reply)

    async def _describe(self, call: Call, _: Claim) -> pb.DescribeReply:
        await _only(call, pb.DescribeRequest)
        model = self._serving().model
        # The scaling is the sites' pooled statistics, and a client has no use for it.
        schema = msgspec.json.encode(unscaled(model.schema))
        return pb.DescribeReply(schema=schema, output_kind=model._output_kind)

    async def _predict(self, call: Call, claim: Claim) -> pb.PredictReply:
        batcher, request = self._serving(), await _only(call, pb.PredictRequest)
        expected = self._checked(request, call)
        rows = decode_rows(request.rows) if request.HasField("rows") else np.empty(0)
        del request  # It holds a copy of the rows.
        claim.hold(rows.nbytes)
        output, model = await _answer(batcher, rows, expected, claim)
        encoded = encode_rows(output) if len(rows) else None
        return pb.PredictReply(output=encoded, version=version_number(model))

    async def _stream(self, call: Call, claim: Claim) -> None:
        batcher = self._serving()
        while request := await _next(call, pb.PredictRequest):
            expected = self._checked(request, call)
            rows, done = await _receive(request.rows, call, claim), 0
            while done < len(rows):
                # Outputs may be far larger than their rows, and wait here for a slow link.
                count = max(1, BYTES_PER_PLACE // batcher.output_bytes(rows))
                output, model = await _answer(batcher, rows[done : done + count], expected, claim)
                claim.hold(rows.nbytes + output.nbytes)
                done, version = done + count, version_number(model)
                for piece in in_pieces(output):
                    await call.write(pb.PredictReply(output=piece, version=version))
                    claim.note_moved(len(piece.data))
                del output
                claim.hold(rows.nbytes)
            del rows, request
            claim.hold(0)

    def _checked(self, request: pb.PredictRequest, call: Call) -> dict[str, int]:
        """Check that the client's model has the served model's columns, classes and pixel range.

        The request carries hashes of these. Return the hashes, or raise `MismatchError` if they
        differ from the served model's. The calling device is also recorded as seen.
        """
        self._note_device(request, call)
        model = self._serving().model
        expected = {field: getattr(request, field) for field in fingerprints(model.schema)}
        _check_fits(model, expected)
        return expected

    def _serving(self) -> Batcher:
        if self._batcher is None:
            raise MismatchError("It serves no model. Give it --model.")
        return self._batcher

    async def _resolve(self, call: Call, claim: Claim) -> pb.ResolveReply:
        request = await _only(call, pb.ResolveRequest)
        store = self._store_sharing(request.reference)
        self._note_device(request, call)
        version, rolled_back = await self._looking_up.run(
            claim, look_up, store, request.reference, request.device.version
        )
        record = encode(version)
        record = b"" if digest_of(record) == request.known_record else record
        return pb.ResolveReply(record=record, rolled_back=rolled_back)

    async def _fetch(self, call: Call, claim: Claim) -> None:
        request = await _only(call, pb.FetchModelRequest)
        store = self._store_sharing(request.reference)
        version = await self._looking_up.run(claim, store.resolve, request.reference)
        content = await self._reading.run(claim, self._content_of, store, version)
        for frame in frames(content, request.offset):
            await call.write(frame)
            claim.note_moved()

    def _content_of(self, store: ModelStore, version: ModelVersion) -> Bytes:
        """Return a version's file. All edges come for it together, so it is read and held once."""
        if (content := self._files.get(version.digest)) is None:
            content = self._files[version.digest] = np.frombuffer(store.read(version), np.uint8)
        self._last_read[version.name] = content
        return content

    async def _list_devices(self, call: Call, _: Claim) -> pb.ListDevicesReply:
        await _only(call, pb.ListDevicesRequest)
        return self._devices.listed()

    def _note_device(self, request: pb.PredictRequest | pb.ResolveRequest, call: Call) -> None:
        if request.HasField("device"):
            certificate = self._listener.certificate_of(call)
            self._devices.note(request.device, name_of(certificate) if certificate else None)

    def _store_sharing(self, reference: str) -> ModelStore:
        """Return the model store from which an edge device may download the model in `reference`.

        Raise `AdmissionError` unless the server was started with `--share` for that model's name.
        """
        name = Reference.parse(reference).name
        if self._store is None or name not in self._settings.share:
            raise AdmissionError(
                f"The cloud does not share '{name}'. Start it with --share {name}."
            )
        return self._store


class _Unread(Claim):
    """Holds `amount` of `room` for a call that has been handled, until gRPC has sent all of it.

    gRPC keeps the call's buffers for as long as its client reads nothing. If another call needs
    the room, that client's connection is closed.
    """

    is_working = sys.platform == "win32"  # There the connection cannot be closed.

    def __init__(self, room: Room, amount: int, hang_up: Callable[[], None]) -> None:
        super().__init__(room)
        self._hang_up = hang_up
        room.give(self, amount)
        assert self._task
        self._task.add_done_callback(lambda _: room.take_back(self))

    def evict(self) -> None:
        self._hang_up()


class Devices:
    """An inference server's record of the edge devices that have contacted it.

    Beyond `MAX_DEVICES` entries, the device that has been silent for longest is dropped.
    """

    def __init__(self) -> None:
        self._seen: dict[tuple[str, str], tuple[int, float, str]] = {}

    def note(self, device: pb.Device, certified_name: str | None) -> None:
        """Record that an edge device has contacted the server, and which model version it runs.

        With TLS, the recorded name starts with the name in the device's certificate, so that one
        device cannot pose as another.
        """
        own = printable(device.name, 100)
        name = "/".join(dict.fromkeys(filter(None, (certified_name, own))))
        key = name, printable(device.model, 100)
        _, _, refusal = self._seen.pop(key, (0, 0, ""))
        if device.HasField("refusal"):
            refusal = printable(device.refusal)
        self._seen[key] = device.version, time.monotonic(), refusal
        if len(self._seen) > MAX_DEVICES:
            del self._seen[next(iter(self._seen))]

    def listed(self) -> pb.ListDevicesReply:
        reply, now = pb.ListDevicesReply(), time.monotonic()
        for (name, model), (version, seen_at, refusal) in sorted(self._seen.items()):
            reply.devices.add(
                name=name, model=model, version=version, seconds_ago=now - seen_at, refusal=refusal
            )
        return reply


def refusal_of(
    listener: Listener, job: str | None, certificate: x509.Certificate | None
) -> str | None:
    """Return an error message if a client certificate is revoked or for another job, else None."""
    if certificate is None:
        return None
    if listener.is_revoked(certificate):
        fault = "has been revoked"
    elif job is not None and job not in jobs_of(certificate):
        fault = "is for another job"
    else:
        return None
    return f"The cloud refuses this edge: its certificate {fault}. Ask for a new one."


def _is_no_hang_up(record: logging.LogRecord) -> bool:
    """Filter out the traceback that gRPC logs when a client leaves while a reply is on its way."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


def _status_of(error: SednaLikeError) -> Code:
    if isinstance(error, AdmissionError):
        return Code.PERMISSION_DENIED
    matches = (code for code, kind in STATUSES.items() if isinstance(error, kind))
    return next(matches, Code.INVALID_ARGUMENT)


async def _next(call: Call, kind: type[Request]) -> Request | None:
    """Read a call's next message, or return None if its client has sent the last."""
    message = await call.read()
    try:
        return kind.FromString(message) if isinstance(message, bytes) else None
    except DecodeError:
        raise RefusedError(f"The message is no {kind.__name__}. See inference.proto.") from None


async def _only(call: Call, kind: type[Request]) -> Request:
    return await _next(call, kind) or kind()


async def _check_health(method: Callable[..., Awaitable[Any]], call: Call, _: Claim) -> Any:
    return await method(await _only(call, health_pb2.HealthCheckRequest), call)


async def _receive(piece: pb.Rows, call: Call, claim: Claim) -> Array:
    """Read an array of input rows from a gRPC stream, starting with its first message, `piece`.

    It holds room only for what has arrived, and raises `OverloadError` if there is none.
    """
    incoming = IncomingRows(piece)
    while True:
        size = len(piece.data)
        claim.hold(incoming.received + size, incoming.size)
        claim.note_moved(size)
        if (rows := incoming.add(piece)) is not None:
            return rows
        await call.write(pb.PredictReply())
        if (request := await _next(call, pb.PredictRequest)) is None:
            # The caller has given up, which is no failure of the server's.
            await call.abort(Code.CANCELLED, "The stream has ended within a row.")
        piece = request.rows


async def _answer(
    batcher: Batcher, rows: Array, expected: dict[str, int], claim: Claim
) -> BatchOutputs:
    answered = await batcher.submit(rows, claim)
    _check_fits(answered.model, expected)  # It may have been swapped while the rows waited.
    return answered


def _check_fits(model: Model, expected: dict[str, int]) -> None:
    for field, ours in fingerprints(model.schema).items():
        if ours and expected[field] not in (0, ours):
            raise MismatchError(
                f"Its model and the caller's differ in {field}. Train both with the same."
            )
