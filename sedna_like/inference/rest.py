"""The REST API of the Open Inference Protocol, which KServe calls v2.

https://github.com/kserve/open-inference-protocol
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from typing import Any, TypeVar

import numpy as np
from aiohttp import web
from aiohttp.typedefs import Handler
from cryptography import x509

from sedna_like.errors import InputError, SednaLikeError, printable
from sedna_like.inference.batching import Batcher
from sedna_like.inference.messages import PIECE_BYTES, OverloadError
from sedna_like.inference.tensors import (
    MAX_JSON_BYTES,
    OUTPUT,
    InferRequest,
    description_of,
    read_request,
    write_response,
)
from sedna_like.models import Model
from sedna_like.models.model import declared_input
from sedna_like.settings.address import Address
from sedna_like.transport.endpoints import MAX_PREDICTION_BYTES, Listener
from sedna_like.transport.loop import in_background
from sedna_like.weights.layout import Array

T = TypeVar("T")

SILENCE_SECONDS = 100.0
"""The seconds for which an HTTP prediction request's upload may stall before it is rejected.

Rejecting it frees the space that it had reserved in the server's request queue.
"""

_JSON_SIZE = "Inference-Header-Content-Length"


class RestService:
    """The inference server's HTTP API: health checks, model metadata and predictions."""

    def __init__(
        self,
        batcher: Batcher,
        listener: Listener,
        refusal_of: Callable[[x509.Certificate | None], str | None],
        farewell_seconds: float,
    ) -> None:
        self._batcher = batcher
        self._listener = listener
        self._refusal_of = refusal_of
        self._converting = asyncio.Lock()
        app = web.Application(middlewares=[self._admit_and_explain])
        app.router.add_get("/v2", self._describe_server)
        app.router.add_get("/v2/health/{state:live|ready}", self._health)
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            app.router.add_get(model, self._describe_model)
            app.router.add_get(f"{model}/ready", self._model_ready)
            app.router.add_post(f"{model}/infer", self._infer)
        # With cancellation, the place of a caller who has given up goes to one who has not.
        self._runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=farewell_seconds
        )

    async def start(self) -> Address:
        """Start the HTTP server, and return its address, with the actual port if 0 was given."""
        address, context = self._listener.address, self._listener.ssl_context()
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, *address, ssl_context=context).start()
        except OSError as error:
            await self.stop()
            raise InputError(
                f"Cannot listen on {address}: {error.strerror}. Give another --http."
            ) from error
        return Address(address.host, self._runner.addresses[0][1])

    async def stop(self) -> None:
        await self._runner.cleanup()

    @web.middleware
    async def _admit_and_explain(
        self, request: web.Request, handler: Handler
    ) -> web.StreamResponse:
        """Handle an HTTP request as middleware: refuse a bad client certificate, or run `handler`.

        A refusal, or an error from `handler`, is returned as the JSON response {"error": message}.
        """
        tls = request.get_extra_info("ssl_object")
        if tls is None and self._listener.certificate:  # The caller has hung up already.
            raise web.HTTPForbidden
        certificate = x509.load_der_x509_certificate(tls.getpeercert(True)) if tls else None
        if reason := self._refusal_of(certificate):
            return web.json_response({"error": reason}, status=403)
        try:
            return await handler(request)
        except web.HTTPError as error:
            return web.json_response({"error": error.text}, status=error.status)
        except SednaLikeError as error:
            status = {OverloadError: 503, _TooLargeError: 413}.get(type(error), 400)
            return web.json_response({"error": printable(str(error))}, status=status)

    async def _describe_server(self, _: web.Request) -> web.Response:
        version = metadata.version("sedna-like")
        return web.json_response(
            {"name": "sedna-like", "version": version, "extensions": ["binary_tensor_data"]}
        )

    async def _health(self, request: web.Request) -> web.Response:
        return web.json_response({request.match_info["state"]: True})

    async def _model_ready(self, request: web.Request) -> web.Response:
        head = _named(self._batcher.model, request)
        return web.json_response({"name": head["model_name"], "ready": True})

    async def _describe_model(self, request: web.Request) -> web.Response:
        model = self._batcher.model
        name, *versions = _named(model, request).values()
        inputs, row = _typical_row(model)
        outputs = {}
        if row is not None:
            with suppress(SednaLikeError):  # The outputs' form is only known from an answer.
                outputs[OUTPUT] = (await self._batcher.submit(row)).output
        return web.json_response(
            {
                "name": name,
                "versions": versions,
                "platform": model.version.format if model.version else "python",
                "inputs": _for_any_rows(inputs),
                "outputs": _for_any_rows(outputs),
                "parameters": {"classes": model.schema.classes},
            }
        )

    async def _infer(self, request: web.Request) -> web.Response:
        _named(self._batcher.model, request)
        with self._batcher.counted():
            parsed = await self._receive(request)
            output, model = await self._batcher.submit(parsed.rows)
            head = _named(model, request) | ({} if parsed.id is None else {"id": parsed.id})
            json, binary = await self._converted(
                output.nbytes > PIECE_BYTES, write_response, head, output, parsed.wants_binary
            )
        if not parsed.wants_binary:
            return web.Response(body=json, content_type="application/json")
        return web.Response(body=json + binary, headers={_JSON_SIZE: str(len(json))})

    async def _receive(self, request: web.Request) -> InferRequest:
        given = request.headers.get(_JSON_SIZE, "")
        if given and not (given.isdecimal() and len(given) < 20):
            raise InputError(f"{_JSON_SIZE} is {printable(given, 20)}. Give a number of bytes.")
        limit = MAX_PREDICTION_BYTES if given else MAX_JSON_BYTES
        declared = None if "Content-Encoding" in request.headers else request.content_length
        _check_size(int(given or 0), MAX_JSON_BYTES)
        _check_size(declared or 0, limit)
        with self._batcher.room_for(limit if declared is None else declared):
            body = bytearray()
            try:
                while True:
                    async with asyncio.timeout(SILENCE_SECONDS):
                        data = await request.content.readany()
                    if not data:
                        break
                    body += data
                    _check_size(len(body), limit)
            except (TimeoutError, web.RequestPayloadError) as error:
                raise InputError("The body has stalled or is damaged. Send it again.") from error
            schema = self._batcher.model.schema
            is_slow = len(body) > PIECE_BYTES or schema.images is not None
            json_size = int(given or len(body))
            return await self._converted(is_slow, read_request, memoryview(body), json_size, schema)

    async def _converted(self, is_slow: bool, convert: Callable[..., T], *arguments: Any) -> T:
        """Call `convert`, a function that decodes an HTTP request or encodes a response.

        Return its result. If the flag `is_slow` is true, the function runs on a background thread,
        and only one such call runs at a time, to limit memory use.
        """
        if not is_slow:
            return convert(*arguments)
        await self._converting.acquire()
        work = asyncio.create_task(in_background(convert, *arguments))
        # The thread runs on if the caller hangs up, so its turn lasts until it ends.
        work.add_done_callback(lambda _: self._converting.release())
        return await asyncio.shield(work)


class _TooLargeError(InputError):
    """A request's body is larger than the server accepts."""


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
