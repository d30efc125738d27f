"""The aggregator's gRPC service: who gets in."""

import asyncio
import logging
import time
from typing import Any

import grpc

from sedna_like.data.schema import Description
from sedna_like.errors import InputError, printable
from sedna_like.federated.cloud.connection import RefusedError, Stream, WorkerConnection
from sedna_like.federated.cloud.hub import Hub
from sedna_like.federated.logic.founding import Applicant
from sedna_like.federated.messages import from_json
from sedna_like.settings import MAX_WORKERS, check_name
from sedna_like.transport import PROTOCOL_VERSION
from sedna_like.transport.chunks import serialize
from sedna_like.transport.endpoints import Listener
from sedna_like.transport.v1 import federation_pb2 as pb

logger = logging.getLogger(__name__)

HELLO_SECONDS = 60.0


class FederationService:
    def __init__(self, hub: Hub, listener: Listener) -> None:
        self._hub = hub
        self._listener = listener

    async def add_to(self, server: grpc.aio.Server) -> None:
        # Not through the generated stub, whose serialiser would refuse chunks that are framed.
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Join": grpc.stream_stream_rpc_method_handler(
                self._join, pb.WorkerMessage.FromString, serialize
            ),
            "GetStatus": grpc.unary_unary_rpc_method_handler(
                self._status, pb.StatusRequest.FromString, serialize
            ),
        }
        service = pb.DESCRIPTOR.services_by_name["Federation"].full_name
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])

    async def _status(self, request: pb.StatusRequest, context: Stream) -> pb.Status:
        return self._hub.status()

    async def _join(self, requests: object, stream: Stream) -> None:
        try:
            message = await asyncio.wait_for(stream.read(), HELLO_SECONDS)
        except TimeoutError:
            return
        if message is grpc.aio.EOF:
            return
        hello = message.hello
        try:
            await self._serve(hello, stream)
        except InputError as error:
            reason = str(error)
            if not isinstance(error, RefusedError):
                name = printable(hello.name, 80)
                reason = f"Worker '{name}' cannot join job '{self._hub.settings.job}': {error}"
            logger.warning("%s", reason)
            await stream.write(pb.AggregatorMessage(refusal=pb.Refusal(reason=reason)))

    async def _serve(self, hello: pb.Hello, stream: Stream) -> None:
        hub, name = self._hub, hello.name
        self._check(hello)
        description = from_json(hello.data_description, Description)
        await self._make_way_for(hello)
        connection = hub.connections[name] = WorkerConnection(hub, stream, hello, None)
        logger.info("Worker '%s' has connected.", name)
        hub.state.connect(name, Applicant(hello.instance, hello.evaluates, description))
        hub.changed.set()
        # Even if nothing is due for hours, the worker should know that it has got through.
        connection.send(pb.AggregatorMessage(notice=pb.Notice(text=hub.greeting())))
        try:
            await connection.converse()
        finally:
            connection.drop()
            if hub.connections.get(name) is connection:
                self._disconnect(name, connection.farewell)

    def _check(self, hello: pb.Hello) -> None:
        if hello.protocol_version != PROTOCOL_VERSION:
            raise InputError(
                f"it speaks protocol version {hello.protocol_version}, but the aggregator speaks "
                f"{PROTOCOL_VERSION}. Install the same release of sedna_like on both."
            )
        check_name(hello.name, "worker")
        if hello.job != self._hub.settings.job:
            raise InputError(
                f"it asks for job '{printable(hello.job, 80)}'. Check its --job and --aggregator."
            )
        members, connections = self._hub.state.roster.members, self._hub.connections
        is_known = hello.name in members or hello.name in connections
        if not is_known and len(members) + len(self._hub.state.applicants) >= MAX_WORKERS:
            raise InputError(f"the job has reached its limit of {MAX_WORKERS:,} workers.")

    async def _make_way_for(self, hello: pb.Hello) -> None:
        """End an earlier connection under this name, unless another live worker holds it."""
        while earlier := self._hub.connections.get(hello.name):
            # After a power cut, the old connection looks open until its keep-alive runs out.
            if earlier.instance != hello.instance and await earlier.is_alive():
                raise InputError(
                    "another worker with this name is connected. Give each site its own --name."
                )
            earlier.drop()
            if self._hub.connections.get(hello.name) is earlier:
                self._disconnect(hello.name, None)

    def _disconnect(self, name: str, farewell: str | None) -> None:
        del self._hub.connections[name]
        self._hub.state.disconnect(name, time.monotonic(), farewell)
        self._hub.changed.set()
        logger.info("Worker '%s' has disconnected%s.", name, f": {farewell}" if farewell else "")
