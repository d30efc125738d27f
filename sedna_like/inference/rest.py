"""The REST API of the Open Inference Protocol, which KServe calls v2.

https://github.com/kserve/open-inference-protocol
"""

import asyncio
import zlib
from contextlib import suppress
from importlib import metadata
from typing import Any

import numpy as np
from aiohttp import web

from sedna_like.data import Schema
from sedna_like.errors import InputError, SednaLikeError, UnavailableError, printable
from sedna_like.inference.batching import Batcher
from sedna_like.inference.messages import PIECE_BYTES, OutputError
from sedna_like.inference.room import Claim, Turns
from sedna_like.inference.tensors import (
    MAX_JSON_BYTES,
    OUTPUT,
    Request,
    description_of,
    read_json,
    read_rows,
    write_response,
)
from sedna_like.models import Model
from sedna_like.models.model import declared_input
from sedna_like.transport.endpoints import MAX_PREDICTION_BYTES
from sedna_like.transport.http_server import json_response
from sedna_like.weights.layout import Array

SILENCE_SECONDS = 100.0
"""The seconds for which a request's upload or its answer's download may stall before it is ended.

On a full server it ends much sooner, when another request needs its room.
"""

_JSON_SIZE = "Inference-Header-Content-Length"
_WRITE_BYTES = 4 * PIECE_BYTES
_EXTENSIONS = "binary_tensor_data", "classification"
_PLATFORMS = {"onnx": "onnx_onnxv1", "saved_model": "tensorflow_savedmodel"}
"""The protocol's names for those formats of a stored model for which it has one."""


class RestService:
    """The inference server's HTTP API: health checks, model metadata and predictions."""

    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher
        # Decoding a request or encoding an answer takes many times the memory of its result.
        self._converting = Turns(1)
        self.app = web.Application()
        for path in ("/v2", "/v2/"):
            self.app.router.add_get(path, self._describe_server)
        self.app.router.add_get("/v2/health/{state:live|ready}", self._health)
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            self.app.router.add_post(f"{model}/infer", self._infer)
            self.app.router.add_get(model, self._describe_model)
            self.app.router.add_get(f"{model}/ready", self._model_ready)

    async def _describe_server(self, _: web.Request) -> web.Response:
        version, extensions = metadata.version("sedna-like"), _EXTENSIONS
        return json_response({"name": "sedna-like", "version": version, "extensions": extensions})

    async def _health(self, request: web.Request) -> web.Response:
        return json_response({request.match_info["state"]: True})

    async def _model_ready(self, request: web.Request) -> web.Response:
        head = _named(self._batcher.model, request)
        return json_response({"name": head["model_name"], "ready": True})

    async def _describe_model(self, request: web.Request) -> web.Response:
        model = self._batcher.model
        name, *versions = _named(model, request).values()
        inputs, row = _typical_row(model)
        outputs = []
        if row is not None:
            # The outputs' form is only known from an answer.
            with suppress(SednaLikeError), Claim(self._batcher.room) as claim:
                claim.hold(row.nbytes)
                outputs = _for_any_rows({OUTPUT: (await self._batcher.submit(row, claim)).output})
        format = model.version.format if model.version else "python"
        return json_response(
            {
                "name": name,
                "versions": versions,
                "platform": _PLATFORMS.get(format, format),
                "inputs": _for_any_rows(inputs),
                "outputs": outputs,
                "parameters": {"classes": model.schema.classes},
            }
        )

    async def _infer(self, request: web.Request) -> web.StreamResponse:
        try:
            with Claim(self._batcher.room) as claim:
                response = await self._answer(request, claim)
        except SednaLikeError as error:
            self._batcher.count(error)
            return json_response({"error": printable(str(error))}, _status_of(error))
        self._batcher.count()
        return response

    async def _answer(self, request: web.Request, claim: Claim) -> web.StreamResponse:
        named = self._batcher.model
        head = _named(named, request)
        asked, rows = await self._receive(request, claim, named.schema)
        claim.hold(rows.nbytes + len(asked.id or ""))
        output, model = await self._batcher.submit(rows, claim)
        del rows
        claim.hold(output.nbytes + len(asked.id or ""))
        head = head if model is named else _named(model, request)
        arguments = head, asked, output, model.schema.classes
        if output.nbytes > PIECE_BYTES and asked.needs_conversion(output):
            json, binary = await self._converting.run(claim, write_response, *arguments)
        else:
            json, binary = write_response(*arguments)
        del asked, output, arguments
        if binary is None:
            headers, binary = {"Content-Type": "application/json"}, memoryview(b"")
        else:
            headers = {_JSON_SIZE: str(len(json))}
        if len(json) + len(binary) <= PIECE_BYTES:
            return web.Response(body=json + binary, headers=headers)
        claim.hold(len(json) + len(binary))
        response = web.StreamResponse(headers=headers)
        await _send(request, response, (memoryview(json), binary), claim)
        return response

    async def _receive(
        self, request: web.Request, claim: Claim, schema: Schema
    ) -> tuple[Request, Array]:
        """Read an inference request, and return what it asks for and its rows."""
        given = request.headers.get(_JSON_SIZE, "")
        if given and not (given.isdecimal() and len(given) < 20):
            raise InputError(f"{_JSON_SIZE} is {printable(given, 20)}. Give a number of bytes.")
        encoding = request.headers.get("Content-Encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise _EncodingError(f"The body is in {printable(encoding, 20)}. Use gzip or deflate.")
        json_size, limit = (int(given), MAX_PREDICTION_BYTES) if given else (None, MAX_JSON_BYTES)
        _check_size(json_size or 0, MAX_JSON_BYTES)
        body = await _read_body(request, limit, claim)
        if encoding == "identity" and len(json := body[:json_size]) <= PIECE_BYTES:
            asked, binary = read_json(json), body[len(json) :]
            if asked.is_quick_to_read(len(body), schema):
                return asked, read_rows(asked, binary, schema)
        return await self._converting.run(
            claim, _read_request, body, encoding, json_size, limit, schema
        )


class _TooLargeError(InputError):
    """A request's body is larger than the server accepts."""


class _EncodingError(InputError):
    """A request's body is compressed in a way that the server does not know."""


class _StalledError(InputError):
    """A caller has stopped sending its request, or reading its answer."""


def _status_of(error: SednaLikeError) -> int:
    if isinstance(error, UnavailableError):
        return 503
    if isinstance(error, OutputError) or not isinstance(error, InputError):
        return 500
    return {_StalledError: 408, _TooLargeError: 413, _EncodingError: 415}.get(type(error), 400)


async def _read_body(request: web.Request, limit: int, claim: Claim) -> memoryview:
    """Read a request's body, of at most `limit` bytes. It holds room only for what has arrived."""
    content = request.content
    try:
        if content.is_eof() and content.total_bytes <= PIECE_BYTES:
            return memoryview(content.read_nowait())
        declared, body = request.content_length or 0, bytearray()
        _check_size(declared, limit)
        while not content.at_eof():
            if not (data := content.read_nowait()):
                async with asyncio.timeout(SILENCE_SECONDS):
                    data = await content.readany()
            _check_size(len(body) + len(data), limit)
            claim.hold(len(body) + len(data), declared)
            claim.note_moved(len(data))
            body += data
    except TimeoutError:
        raise _StalledError("The body has stalled. Send it again.") from None
    except (web.RequestPayloadError, ConnectionError):
        raise InputError("The body is damaged or cut short. Send it again.") from None
    return memoryview(body)


def _read_request(
    body: memoryview, encoding: str, json_size: int | None, limit: int, schema: Schema
) -> tuple[Request, Array]:
    if encoding != "identity":
        # Some clients leave out the header that HTTP's "deflate" asks for.
        is_bare = encoding == "deflate" and len(body) and body[0] & 15 != zlib.DEFLATED
        unpacker = zlib.decompressobj(-zlib.MAX_WBITS if is_bare else 32 + zlib.MAX_WBITS)
        with suppress(zlib.error):
            body = memoryview(unpacker.decompress(body, limit + 1))
        _check_size(len(body), limit)
        if not unpacker.eof or unpacker.unused_data:
            raise InputError(f"The body is not one whole stream of {encoding}. Send it again.")
    json = body[:json_size]
    asked = read_json(json)
    return asked, read_rows(asked, body[len(json) :], schema)


async def _send(
    request: web.Request, response: web.StreamResponse, parts: tuple[memoryview, ...], claim: Claim
) -> None:
    """Send a large answer as fast as its caller reads it, so that it is never buffered twice."""
    response.content_length = sum(map(len, parts))
    try:
        await response.prepare(request)
        for part in parts:
            for start in range(0, len(part), _WRITE_BYTES):
                async with asyncio.timeout(SILENCE_SECONDS):
                    # A copy, since a transport that kept a view would keep the whole answer.
                    await response.write(bytes(part[start : start + _WRITE_BYTES]))
                claim.note_moved()
    except BaseException as error:
        if request.transport:  # Nothing else can follow a part of an answer.
            request.transport.abort()
        if isinstance(error, TimeoutError | ConnectionError):
            raise _StalledError("The caller has stopped reading its answer.") from None
        raise


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise _TooLargeError(
            f"The request has more than {limit:,} bytes. Send fewer rows. JSON may have "
            f"{MAX_JSON_BYTES:,} bytes, and with binary tensors a body may have "
            f"{MAX_PREDICTION_BYTES:,}."
        )


def _named(model: Model, request: web.Request) -> dict[str, str]:
    """Return the served model's name and version, as fields for an HTTP response.

    Raise HTTP 404 if the request's URL names a different model or version.
    """
    stored, path = model.version, request.match_info
    name = stored.name if stored else type(model.estimator).__name__
    version = str(stored.number) if stored else None
    if path["name"] != name or path.get("version", version) != version:
        raise web.HTTPNotFound(
            text=f"This server has only {stored or name}. Ask for /v2/models/{name}."
        )
    return {"model_name": name} | ({"model_version": version} if version else {})


def _typical_row(model: Model) -> tuple[dict[str, Array], Array | None]:
    """Make a dummy input row for a model, to describe its inputs and outputs over HTTP.

    Return the row both as a dict of named input tensors and as one array. If the model's input
    shape is unknown, return ({}, None).
    """
    schema, declared = model.schema, declared_input(model)
    if schema.images:
        row = np.zeros((1, *schema.images.shape), np.uint8)
    elif declared and len(declared[0]) != 1 and not schema.categories:
        row = np.ones((1, *declared[0]), declared[1])
    elif schema.columns:
        means = dict(zip(schema.columns, schema.mean or [1.0] * len(schema.columns), strict=True))
        cells = {name: np.array(schema.categories.get(name, [means[name]])[:1]) for name in means}
        return cells, np.column_stack(list(cells.values()))
    elif declared:
        row = np.ones((1, *declared[0]), declared[1])
    else:
        return {}, None
    return {"input": row}, row


def _for_any_rows(tensors: dict[str, Array]) -> list[dict[str, Any]]:
    return [
        description_of(name, tensor) | {"shape": [-1, *tensor.shape[1:]]}
        for name, tensor in tensors.items()
    ]
