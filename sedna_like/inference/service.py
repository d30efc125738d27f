"""The cloud's side of the protocol."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
import msgspec
import numpy as np
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from sedna_like.errors import DamagedError, InputError, SednaLikeError, UnavailableError, printable
from sedna_like.inference.admission import refusal_of
from sedna_like.inference.batching import QUEUE_BYTES_PER_PLACE, Answered, OverloadError
from sedna_like.inference.devices import Devices
from sedna_like.inference.live import version_number
from sedna_like.inference.messages import (
    SERVICE,
    IncomingRows,
    MismatchError,
    decode_rows,
    encode_rows,
    fingerprints,
    in_pieces,
)
from sedna_like.inference.predictor import Predictor
from sedna_like.inference.sources import look_up
from sedna_like.inference.tables import unscaled
from sedna_like.models import Model, ModelStore, ModelVersion
from sedna_like.models.records import Reference, digest_of
from sedna_like.settings.peers import ServerSettings
from sedna_like.storage.versioned import encode
from sedna_like.transport.certificates import name_of
from sedna_like.transport.chunks import frames, serialize
from sedna_like.transport.endpoints import Listener
from sedna_like.transport.loop import in_background
from sedna_like.transport.v1 import inference_pb2 as pb
from sedna_like.weights.layout import Array

Call = grpc.aio.ServicerContext[Any, Any]
Code = grpc.StatusCode


class InferenceService:
    """The inference server's gRPC service: predictions, and stored models for the edges."""

    def __init__(
        self, settings: ServerSettings, predictor: Predictor | None, listener: Listener
    ) -> None:
        self._settings = settings
        self._predictor = predictor
        self._listener = listener
        self._store = ModelStore(settings.models) if settings.share else None
        self._devices = Devices()
        self._last_read: dict[str, tuple[ModelVersion, bytes]] = {}
        self._reading = asyncio.Lock()
        self._output_bytes = QUEUE_BYTES_PER_PLACE
        """Of a row. Until an output shows it, it is taken to be large."""

    async def add_to(self, server: grpc.aio.Server) -> None:
        # Not through the generated stub, whose serialiser would refuse chunks that are framed.
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            # The same on the wire as a plain call, for which gRPC would keep two more copies.
            "Predict": grpc.stream_unary_rpc_method_handler(
                self._predict, pb.PredictRequest.FromString, serialize
            ),
            "PredictStream": grpc.stream_stream_rpc_method_handler(
                self._predict_stream, pb.PredictRequest.FromString, serialize
            ),
            "Describe": grpc.unary_unary_rpc_method_handler(
                self._describe, pb.DescribeRequest.FromString, serialize
            ),
            "ResolveModel": grpc.unary_unary_rpc_method_handler(
                self._resolve, pb.ResolveRequest.FromString, serialize
            ),
            "FetchModel": grpc.unary_stream_rpc_method_handler(
                self._fetch, pb.FetchModelRequest.FromString, serialize
            ),
            "ListDevices": grpc.unary_unary_rpc_method_handler(
                self._list_devices, pb.ListDevicesRequest.FromString, serialize
            ),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
        health_service = health.aio.HealthServicer()
        await health_service.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
        services = SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME
        reflection.enable_server_reflection(services, server)

    async def _describe(self, request: pb.DescribeRequest, call: Call) -> pb.DescribeReply:
        schema = (await self._serving(call)).model.schema
        # The scaling is the sites' pooled statistics, and a client has no use for it.
        return pb.DescribeReply(schema=msgspec.json.encode(unscaled(schema)), converts_images=True)

    async def _predict(self, _: Any, call: Call) -> pb.PredictReply:
        async with self._predicting(call) as predictor:
            request = await _next_request(call) or pb.PredictRequest()
            expected = self._checked(request, predictor, call)
            rows = decode_rows(request.rows) if request.HasField("rows") else np.empty(0)
            del request  # It holds a copy of the rows.
            output, model = await _answer(predictor, rows, expected)
        encoded = encode_rows(output) if len(rows) else None
        return pb.PredictReply(output=encoded, version=version_number(model))

    async def _predict_stream(self, _: Any, call: Call) -> None:
        async with self._predicting(call) as predictor:
            while request := await _next_request(call):
                expected = self._checked(request, predictor, call)
                rows = await _receive(request.rows, predictor, call)
                while len(rows):
                    # Outputs may be far larger than their rows, and wait here for a slow link.
                    count = max(1, QUEUE_BYTES_PER_PLACE // self._output_bytes)
                    output, model = await _answer(predictor, rows[:count], expected)
                    self._output_bytes, rows = output[:1].nbytes or 1, rows[count:].copy()
                    version = version_number(model)
                    for piece in in_pieces(output):
                        await call.write(pb.PredictReply(output=piece, version=version))

    @asynccontextmanager
    async def _predicting(self, call: Call) -> AsyncIterator[Predictor]:
        """Give the predictor, and turn its errors into the call's status."""
        predictor = await self._serving(call)
        try:
            with predictor.counted():
                yield predictor
        except OverloadError as error:
            await call.abort(Code.RESOURCE_EXHAUSTED, str(error))
        except MismatchError as error:
            await call.abort(Code.FAILED_PRECONDITION, str(error))
        except SednaLikeError as error:
            await call.abort(Code.INVALID_ARGUMENT, printable(str(error)))

    def _checked(
        self, request: pb.PredictRequest, predictor: Predictor, call: Call
    ) -> dict[str, int]:
        """Return the fingerprints of the caller's schema, if they fit the model."""
        self._note(request, call)
        ours = fingerprints(predictor.model.schema)
        expected = {field: getattr(request, field) for field in ours}
        _check_fits(predictor.model, expected)
        return expected

    async def _serving(self, call: Call) -> Predictor:
        await self._admit(call)
        if self._predictor is None:
            await call.abort(Code.FAILED_PRECONDITION, "It serves no model. Give it --model.")
        return self._predictor

    async def _resolve(self, request: pb.ResolveRequest, call: Call) -> pb.ResolveReply:
        async with self._sharing(request.reference, call) as store:
            self._note(request, call)
            resolved = await in_background(
                look_up, store, request.reference, request.device.version
            )
        record = encode(resolved.version)
        record = b"" if digest_of(record) == request.known_record else record
        return pb.ResolveReply(record=record, rolled_back=resolved.is_rollback)

    async def _fetch(self, request: pb.FetchModelRequest, call: Call) -> None:
        async with self._sharing(request.reference, call) as store:
            version = await in_background(store.resolve, request.reference)
            # When an alias moves, all edges come for the same file. It is read and held once.
            async with self._reading:
                held, content = self._last_read.get(version.name, (None, b""))
                if held != version:
                    content = await in_background(store.read, version)
                    self._last_read[version.name] = version, content
        for frame in frames(np.frombuffer(content, np.uint8), request.offset):
            await call.write(frame)

    async def _list_devices(self, _: pb.ListDevicesRequest, call: Call) -> pb.ListDevicesReply:
        await self._admit(call)
        return self._devices.listed()

    def _note(self, request: pb.PredictRequest | pb.ResolveRequest, call: Call) -> None:
        if request.HasField("device"):
            certificate = self._listener.certificate_of(call)
            self._devices.note(request.device, name_of(certificate) if certificate else None)

    @asynccontextmanager
    async def _sharing(self, reference: str, call: Call) -> AsyncIterator[ModelStore]:
        """Give the store if the model is shared, and turn its errors into the call's status."""
        await self._admit(call)
        try:
            name = Reference.parse(reference).name
            if self._store is None or name not in self._settings.share:
                reason = f"The cloud does not share '{name}'. Start it with --share {name}."
                await call.abort(Code.PERMISSION_DENIED, reason)
            yield self._store
        except InputError as error:
            await call.abort(Code.FAILED_PRECONDITION, str(error))
        except DamagedError as error:
            await call.abort(Code.DATA_LOSS, str(error))
        except UnavailableError as error:
            await call.abort(Code.ABORTED, str(error))

    async def _admit(self, call: Call) -> None:
        certificate = self._listener.certificate_of(call)
        if reason := refusal_of(certificate, self._listener, self._settings.job):
            await call.abort(Code.PERMISSION_DENIED, reason)


async def _next_request(call: Call) -> pb.PredictRequest | None:
    request = await call.read()
    return request if isinstance(request, pb.PredictRequest) else None


async def _receive(piece: pb.Rows, predictor: Predictor, call: Call) -> Array:
    """Read the rows that `piece` begins, if the queue has room for them."""
    incoming = IncomingRows(piece)
    with predictor.batcher.room_for(incoming.size):
        while (rows := incoming.add(piece)) is None:
            await call.write(pb.PredictReply())
            if (request := await _next_request(call)) is None:
                # The caller has given up, which is no failure of the server's.
                await call.abort(Code.CANCELLED, "The stream has ended within a row.")
            piece = request.rows
    return rows


async def _answer(predictor: Predictor, rows: Array, expected: dict[str, int]) -> Answered:
    answered = await predictor.batcher.submit(rows)
    _check_fits(answered.model, expected)  # It may have been swapped while the rows waited.
    return answered


def _check_fits(model: Model, expected: dict[str, int]) -> None:
    for field, ours in fingerprints(model.schema).items():
        if ours and expected[field] not in (0, ours):
            raise MismatchError(
                f"Its model and the caller's differ in {field}. Train both with the same."
            )
