"""The client of an inference server: predictions, shared models and the list of devices."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import grpc
import msgspec
import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from sedna_like.catalog.versions import ModelVersion, OutputKind, digest_of
from sedna_like.data import Schema
from sedna_like.errors import InputError, SednaLikeError, UnavailableError, printable
from sedna_like.inference.messages import (
    MAX_CALL_ROWS,
    OWN_VERSION,
    PIECE_BYTES,
    SERVICE,
    STATUSES,
    IncomingRows,
    RefusedError,
    as_array,
    check_version,
    decode_rows,
    encode_rows,
    in_pieces,
    prepare_request,
)
from sedna_like.settings.checks import check_seconds
from sedna_like.storage.records import decode
from sedna_like.transport.chunks import (
    CHUNK_BYTES,
    BrokenTransferError,
    Download,
    checked_data,
    serialize,
)
from sedna_like.transport.endpoints import MAX_PREDICTION_BYTES, Dialer
from sedna_like.transport.v1 import inference_pb2 as pb
from sedna_like.weights.layout import Array

Reply = TypeVar("Reply", bound=Message)
Code = grpc.StatusCode


class LateError(UnavailableError):
    """The inference server has not answered within the timeout."""


class RemoteOutputs(NamedTuple):
    """An inference server's predictions: for each input row, the output and the model's version."""

    output: Array
    version: NDArray[np.int64]


class InferenceClient:
    """A client that gets predictions from an inference server (`sedna-like serve`).

    It has no fallback model, so it raises an error if the server does not answer. It connects on
    first use, and again after a failure. Many threads may share one client.

    Args:
        server: HOST:PORT of the server.
        timeout: Seconds to wait without any response from the server. A large batch may take longer
            in total, as long as its transfer keeps progressing.
        tls_dir: A folder with ca.crt, tls.crt and tls.key, for mutual TLS.
        insecure: Allow unencrypted connections to other machines.
    """

    # gRPC's blocking calls are used, since a hop to the event loop would add to every latency.

    def __init__(
        self,
        server: str,
        *,
        timeout: float = 60.0,
        tls_dir: str | Path | None = None,
        insecure: bool = False,
    ) -> None:
        check_seconds(timeout, "timeout")
        self._dialer = Dialer(server, tls_dir, insecure)
        self._name = f"The cloud at {self._dialer.address}"
        self._timeout = timeout
        self._channel: grpc.Channel | None = None
        self._dialling = threading.Lock()
        self._is_closed = False
        self._schema: Schema | None = None
        self._output_kind: OutputKind | None = None
        self._output_bytes = CHUNK_BYTES
        """The size in bytes of the served model's output for one row, as last received.

        It decides whether a request needs a gRPC stream. Until the first reply, it is assumed
        large.
        """
        self._record = b""
        """The encoded metadata of the model version that the inference server last sent.

        Each poll for a new version sends its hash, so the server need not resend unchanged
        metadata.
        """
        self._partial: Download | None = None

    @property
    def schema(self) -> Schema:
        """The served model's schema: its input columns and classes, without its scaling statistics.

        It is fetched once and cached. If the server switches to a model whose columns or classes
        differ from these, `predict` raises an error.
        """
        return self._schema or self._describe()

    def predict(self, batch: Any) -> Array:
        """Return the served model's output for each row of `batch`.

        `batch` is an unscaled array, a DataFrame, a dict of columns, or images. Raises
        `UnavailableError` if the server is unreachable, slow or overloaded, and `InputError` if it
        refuses the rows or the client's certificate.
        """
        return self._ask(batch).output

    def close(self) -> None:
        """Close the connection. Calls that are under way fail."""
        self._is_closed = True
        self._hang_up()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _ask(self, batch: Any) -> RemoteOutputs:
        schema = self.schema
        rows = as_array(batch, schema)
        if not len(rows):
            return RemoteOutputs(np.empty(0), np.empty(0, np.int64))
        return self._predict(*prepare_request(rows, schema, schema))

    def _describe(self, seconds: float | None = None) -> Schema:
        reply = self._call("Describe", pb.DescribeRequest(), pb.DescribeReply, seconds)
        try:
            self._output_kind = msgspec.convert(reply.output_kind or None, OutputKind | None)
            self._schema = msgspec.json.decode(reply.schema, type=Schema)
        except msgspec.MsgspecError as error:
            raise RefusedError(
                f"{self._name} has sent a schema that cannot be read: "
                f"{printable(str(error))}. Install the same release on both sides."
            ) from error
        return self._schema

    def _probe(self, request: pb.PredictRequest) -> None:
        """Check that the server responds, by sending it a prediction request that has no rows.

        The client's cached schema of the served model is cleared, since the model may have changed.
        """
        self._schema = None
        self._call("Predict", request, pb.PredictReply)

    def _predict(
        self, rows: Array, head: pb.PredictRequest, seconds: float | None = None
    ) -> RemoteOutputs:
        """Send rows to the inference server, and return the model's outputs for them.

        `head` is a template request, with the device's details and the hashes of its model's
        schema. Its fields are copied into the requests that carry the rows.
        """
        size = len(rows) * max(rows[:1].nbytes, self._output_bytes)
        if len(rows) <= MAX_CALL_ROWS and size <= PIECE_BYTES:
            # A plain call is quicker than a stream, but shows no progress.
            request = _request(head, encode_rows(rows))
            reply = self._call("Predict", request, pb.PredictReply, seconds)
            parts = [(decode_rows(reply.output), reply.version)]
        else:
            parts = self._predict_stream(rows, head, seconds)
        outputs, versions = zip(*parts, strict=True) if parts else ((), ())
        counts = [len(output) for output in outputs]
        forms = {(output.shape[1:], output.dtype.kind == "U") for output in outputs}
        if sum(counts) != len(rows) or len(forms) != 1:
            raise RefusedError(
                f"{self._name} gives outputs whose shape varies. Serve a model with one shape."
            )
        self._output_bytes = outputs[-1][:1].nbytes
        return RemoteOutputs(np.concatenate(outputs), np.repeat(versions, counts))

    def _predict_stream(
        self, rows: Array, head: pb.PredictRequest, seconds: float | None
    ) -> list[tuple[Array, int]]:
        """Send a large batch of rows to the server over a gRPC stream, and collect the replies.

        Return a list of (outputs, model version number), one for each run of rows that was
        answered.
        """
        count = min(max(1, CHUNK_BYTES // rows[:1].nbytes), MAX_CALL_ROWS)
        requests = (
            _request(head, piece) if piece.shape else pb.PredictRequest(rows=piece)
            for start in range(0, len(rows), count)
            for piece in in_pieces(rows[start : start + count])
        )
        parts, incoming, awaited = [], None, len(rows)
        with self._method("stream_stream", "PredictStream", pb.PredictReply) as start:
            call = start(requests, seconds, OWN_VERSION)
            for reply in _while_progressing(call, self._timeout):
                if reply.HasField("output"):
                    incoming = incoming or IncomingRows(reply.output)
                    if (output := incoming.add(reply.output)) is not None:
                        parts.append((output, reply.version))
                        incoming, awaited = None, awaited - len(output)
                if awaited < 0:
                    raise RefusedError(f"{self._name} gives more outputs than it was sent rows.")
        check_version(server=call.trailing_metadata())
        return parts

    def _resolve(self, reference: str, device: pb.Device) -> tuple[ModelVersion, bool]:
        """Ask the server which model version a reference such as "watch@production" names.

        Return that version, and a flag that is True if the model's alias has been rolled back from
        the version that the edge device described by `device` runs now.
        """
        known = digest_of(self._record) if self._record else ""
        request = pb.ResolveRequest(reference=reference, device=device, known_record=known)
        try:
            reply = self._call("ResolveModel", request, pb.ResolveReply)
        except LateError:
            self._hang_up()  # The link may be dead, so the next poll dials again.
            raise
        self._record = reply.record or self._record
        version = decode(self._record, ModelVersion, f"The cloud's record of {reference}")
        return version, reply.rolled_back

    def _download(self, version: ModelVersion) -> bytes:
        """Download a model version's file from the server, resuming after an interruption.

        There is no deadline: keep-alives end the download if the link falls silent.
        """
        if self._partial is None or self._partial.digest != version.digest:
            self._partial = Download(version.digest, version.size)
        file = self._partial
        while (before := file.received) < file.size:
            request = pb.FetchModelRequest(reference=str(version), offset=before)
            try:
                with self._method("unary_stream", "FetchModel", pb.FetchModelReply) as start:
                    for reply in start(request, None, OWN_VERSION):
                        file.append(checked_data(reply.chunk, file.received, file.size))
                if file.received < file.size:
                    raise BrokenTransferError(f"The download of {version} ended early.")
            except UnavailableError:
                if file.received == before:
                    raise
        self._partial = None
        return file.payload().data.tobytes()

    def _call(
        self, name: str, request: Message, reply: type[Reply], seconds: float | None = None
    ) -> Reply:
        answer: Reply
        with self._method("unary_unary", name, reply) as method:
            timeout = self._timeout if seconds is None else seconds
            answer, call = method.with_call(request, timeout, OWN_VERSION)
        check_version(server=call.trailing_metadata())
        return answer

    @contextmanager
    def _method(self, kind: str, name: str, reply: type[Message]) -> Iterator[Any]:
        """Yield a callable for the inference server's gRPC method `name`, connecting if needed.

        A gRPC error inside the `with` block is re-raised as the matching `SednaLikeError`.
        """
        with self._dialling:
            if self._is_closed:
                raise InputError(f"{self._name} cannot be asked after close(). Make a new client.")
            channel = self._channel or self._dialer.open_blocking(
                MAX_PREDICTION_BYTES, self._timeout
            )
            self._channel = channel
        try:
            yield getattr(channel, kind)(f"/{SERVICE}/{name}", serialize, reply.FromString)
        except grpc.RpcError as error:
            if error.code() == Code.UNAVAILABLE and channel is self._channel:
                # The channel would fail every call for a back-off of up to two minutes.
                self._hang_up()
            raise self._explained(error) from error
        except ValueError as error:
            if isinstance(error, SednaLikeError) or channel is self._channel:
                raise
            raise UnavailableError(f"{self._name} was hung up on before a call.") from error

    def _hang_up(self) -> None:
        """Close the gRPC connection to the inference server. The next call opens a new one."""
        with self._dialling:
            channel, self._channel = self._channel, None
        if channel:
            channel.close()

    def _explained(self, error: Any) -> SednaLikeError:
        code, said = error.code(), printable(error.details() or "")
        if code == Code.DEADLINE_EXCEEDED or error.cancelled():
            return LateError(f"{self._name} has not answered in time.")
        if code == Code.CANCELLED:  # Closing a channel ends the other calls on it.
            return UnavailableError(f"{self._name} was hung up on during a call.")
        if code == Code.RESOURCE_EXHAUSTED and "larger than max" in said:
            code = Code.INVALID_ARGUMENT
        if code not in STATUSES:
            return self._dialer.explain(error)
        verb = "is overloaded" if code == Code.RESOURCE_EXHAUSTED else "refused"
        return STATUSES[code](f"{self._name} {verb}: {said}")


class Device(msgspec.Struct):
    """An edge device and the model version it runs, as last reported to an inference server."""

    name: str
    model: str
    version: int
    seconds_ago: float
    """The seconds since the edge device last contacted the inference server."""
    refusal: str
    """Why the device refused the model version that it should run, or "" if it refused none."""


def read_devices(server: str, tls_dir: str | Path | None, insecure: bool) -> list[Device]:
    """Ask an inference server for the edge devices that have contacted it, and their models."""
    with InferenceClient(server, tls_dir=tls_dir, insecure=insecure) as client:
        reply = client._call("ListDevices", pb.ListDevicesRequest(), pb.ListDevicesReply)
    return [
        Device(each.name, each.model, each.version, round(each.seconds_ago, 1), each.refusal)
        for each in reply.devices
    ]


def _request(head: pb.PredictRequest, rows: pb.Rows) -> pb.PredictRequest:
    request = pb.PredictRequest(rows=rows)
    request.MergeFrom(head)
    return request


def _while_progressing(call: Any, seconds: float) -> Iterator[pb.PredictReply]:
    """Yield the replies of a streaming gRPC call, and cancel the call if none comes for `seconds`.

    gRPC's own deadline applies only to a whole call, and not to the wait between replies.
    """
    heard = threading.Event()

    def watch() -> None:
        while not call.done() and heard.wait(seconds):
            heard.clear()
        call.cancel()

    threading.Thread(target=watch, daemon=True).start()
    try:
        for reply in call:
            heard.set()
            yield reply
    finally:
        call.cancel()
        heard.set()
