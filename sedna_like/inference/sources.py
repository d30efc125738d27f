"""Where a live model's versions come from: the model store, or a server that shares it."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import grpc

from sedna_like.errors import DamagedError, InputError, UnavailableError
from sedna_like.inference.connection import Code, Connection, Errors, LateError
from sedna_like.inference.messages import SERVICE
from sedna_like.models import ModelStore
from sedna_like.models.aliases import Alias
from sedna_like.models.records import ModelVersion, Reference, digest_of
from sedna_like.storage.versioned import decode
from sedna_like.transport.chunks import BrokenTransferError, Download, checked_data, serialize
from sedna_like.transport.endpoints import MAX_MESSAGE_BYTES, Dialer
from sedna_like.transport.loop import run_blocking
from sedna_like.transport.v1 import inference_pb2 as pb

_ERRORS: Errors = {
    Code.FAILED_PRECONDITION: (InputError, "says"),
    Code.DATA_LOSS: (DamagedError, "says"),
    Code.ABORTED: (UnavailableError, "says"),
}


class ResolvedVersion(NamedTuple):
    """The version that a reference names now."""

    version: ModelVersion
    is_rollback: bool
    """The version that the device serves has been rolled back, however long ago."""


def look_up(store: ModelStore, reference: str, serving: int) -> ResolvedVersion:
    """Resolve a reference for a device that serves this version, or 0 for none."""
    version, parsed = store.resolve(reference), Reference.parse(reference)
    if parsed.is_alias and serving not in (0, version.number):
        with suppress(DamagedError):
            return ResolvedVersion(version, Alias(store._store, *parsed).has_rolled_back(serving))
    return ResolvedVersion(version, False)


class StoredModels:
    """A model store that the device reads itself."""

    def __init__(self, location: str | Path) -> None:
        self._store = ModelStore(location)

    def look_up(self, reference: str, device: pb.Device) -> ResolvedVersion:
        return look_up(self._store, reference, device.version)

    def read(self, version: ModelVersion) -> bytes:
        return self._store.read(version)

    def hang_up(self) -> None:
        pass


class SharedModels:
    """The models that a server shares, so that a device needs no key to the store.

    Polls share one connection, and a record travels only when it has changed. A download that was
    cut goes on where it stopped.
    """

    def __init__(self, dialer: Dialer, timeout: float) -> None:
        self._dialer = dialer
        self._timeout = timeout
        self._connection = Connection(dialer, timeout, _ERRORS, MAX_MESSAGE_BYTES)
        self._record = b""
        self._download: Download | None = None

    def look_up(self, reference: str, device: pb.Device) -> ResolvedVersion:
        known = digest_of(self._record) if self._record else ""
        request = pb.ResolveRequest(reference=reference, device=device, known_record=known)
        try:
            reply = self._connection.call("ResolveModel", request, pb.ResolveReply, self._timeout)
        except LateError:
            self.hang_up()
            raise
        self._record = reply.record or self._record
        version = decode(self._record, ModelVersion, f"The cloud's record of {reference}")
        return ResolvedVersion(version, reply.rolled_back)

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

    def hang_up(self) -> None:
        self._connection.hang_up()

    async def _fetch(self, version: ModelVersion, download: Download) -> None:
        """It has no deadline: keep-alives end it if the link falls silent."""
        request = pb.FetchModelRequest(reference=str(version), offset=download.received)
        try:
            async with self._dialer.dial(self._timeout) as channel:
                call = channel.unary_stream(
                    f"/{SERVICE}/FetchModel", serialize, pb.FetchModelReply.FromString
                )
                async for reply in call(request):
                    download.append(checked_data(reply.chunk, download.received, download.size))
        except grpc.aio.AioRpcError as error:
            raise self._connection.explained(error) from error
        if download.received < download.size:
            raise BrokenTransferError(f"The download of {version} ended early.")
