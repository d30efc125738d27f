"""Fetch models through the cloud's server, so that an edge needs no key to the store."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from sedna_like.errors import DamagedError, InputError, SednaLikeError, UnavailableError, printable
from sedna_like.inference.messages import SERVICE
from sedna_like.models.records import ModelVersion
from sedna_like.storage.versioned import decode
from sedna_like.transport.chunks import BrokenTransferError, Download, checked_data, serialize
from sedna_like.transport.endpoints import Dialer
from sedna_like.transport.loop import run_blocking
from sedna_like.transport.v1 import inference_pb2 as pb

RESOLVE_SECONDS = 20.0

_STORE_ERRORS: dict[grpc.StatusCode, type[SednaLikeError]] = {
    grpc.StatusCode.FAILED_PRECONDITION: InputError,
    grpc.StatusCode.DATA_LOSS: DamagedError,
    grpc.StatusCode.ABORTED: UnavailableError,
}


class SharedModels:
    """The reading half of a `ModelStore`. A download that was cut goes on where it stopped."""

    def __init__(self, dialer: Dialer) -> None:
        self._dialer = dialer
        self._download: Download | None = None

    def resolve(self, reference: str) -> ModelVersion:
        reply = run_blocking(lambda _: self._resolve(reference))
        return decode(reply.record, ModelVersion, f"The cloud's record of {reference}")

    def read(self, version: ModelVersion) -> bytes:
        if self._download is None or self._download.digest != version.digest:
            self._download = Download(version.digest, version.size)
        download = self._download
        while (before := download.received) < download.size:
            try:
                run_blocking(lambda _: self._fetch(version, download))
            except UnavailableError:
                if download.received == before:
                    raise
        self._download = None
        return download.payload().data.tobytes()

    async def _resolve(self, reference: str) -> pb.ResolveReply:
        async with self._channel() as channel:
            call = channel.unary_unary(
                f"/{SERVICE}/ResolveModel", serialize, pb.ResolveReply.FromString
            )
            return await call(pb.ResolveRequest(reference=reference), timeout=RESOLVE_SECONDS)

    async def _fetch(self, version: ModelVersion, download: Download) -> None:
        request = pb.FetchModelRequest(reference=str(version), offset=download.received)
        async with self._channel() as channel:
            call = channel.unary_stream(
                f"/{SERVICE}/FetchModel", serialize, pb.FetchModelReply.FromString
            )
            async for reply in call(request):
                download.append(checked_data(reply.chunk, download.received, download.size))
        if download.received < download.size:
            raise BrokenTransferError(f"The download of {version} ended early.")

    @asynccontextmanager
    async def _channel(self) -> AsyncIterator[grpc.aio.Channel]:
        try:
            async with self._dialer.open() as channel:
                yield channel
        except grpc.aio.AioRpcError as error:
            if kind := _STORE_ERRORS.get(error.code()):
                said = printable(error.details() or "")
                raise kind(f"The cloud at {self._dialer.address} says: {said}") from error
            raise self._dialer.explain(error) from error
