"""Serve an aiohttp application with the TLS rules of the gRPC servers, and in bounded memory."""

import asyncio
import logging
import socket
import ssl
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import msgspec
from aiohttp import StreamReader, web
from aiohttp.streams import EMPTY_PAYLOAD
from cryptography import x509

from sedna_like.errors import InputError, printable
from sedna_like.settings.address import Address
from sedna_like.transport.endpoints import Listener, allow_connections

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 1024
_READ_BUFFER_BYTES = 2**17
"""aiohttp stops reading a body that its handler has fallen twice this many bytes behind on."""
_MAX_BYTES_AHEAD = 3 * _READ_BUFFER_BYTES
"""The bytes of headers and pipelined requests, not yet handled, after which a caller is dropped."""


def json_response(content: Any, status: int = 200) -> web.Response:
    """Return `content` as JSON. The type has no charset, with which KServe would not read it."""
    body = msgspec.json.encode(content)
    return web.Response(body=body, status=status, content_type="application/json")


def certificate_of(request: web.BaseRequest) -> x509.Certificate | None:
    """Return the caller's certificate, which TLS has verified, or None without TLS."""
    return cast(_Connection, request.protocol).certificate


class HttpServer:
    """Serves an aiohttp application at a listener's address.

    An HTTP error that a handler raises is answered as {"error": text}, and so is any other
    exception, with the status 500. Compressed bodies are not unpacked.

    Args:
        refusal_of: A function that gives the reason to refuse a caller's certificate, or None. It
            is asked for each request, so that a revocation also applies to open connections.
        connections: How many connections may be open. A further one replaces the one that has been
            silent for longest.
    """

    def __init__(
        self,
        app: web.Application,
        listener: Listener,
        refusal_of: Callable[[x509.Certificate | None], str | None],
        *,
        connections: int = MAX_CONNECTIONS,
        farewell_seconds: float = 3.0,
    ) -> None:
        # With cancellation, the place of a caller who has given up goes to one who has not.
        self._runner = web.AppRunner(
            app, handler_cancellation=True, shutdown_timeout=farewell_seconds
        )
        self._listener = listener
        self._refusal_of = refusal_of
        # Half of the files stay free for the process's gRPC connections.
        self._most_connections = max(allow_connections(2 * connections) // 2, 16)
        self._connections: set[_Connection] = set()
        self._sockets: list[socket.socket] = []
        self._accepting: list[asyncio.Task[None]] = []

    async def start(self) -> Address:
        """Start the server, and return its address, with the actual port if 0 was given."""
        (host, port), context = self._listener.address, self._listener.ssl_context()
        await self._runner.setup()
        server = self._runner.server
        assert server
        # Around the whole application, since a middleware would cost more and miss some requests.
        server.request_handler = partial(self._admit_and_explain, server.request_handler)
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            for family, _, _, _, (number, _, *scope) in dict.fromkeys(found):
                if self._sockets and not _is_own_address(family, (number, 0, *scope)):
                    continue  # such as localhost's ::1, where IPv6 is switched off
                bound = socket.create_server((number, port, *scope), family=family, backlog=1024)
                bound.setblocking(False)
                self._sockets.append(bound)
                port = bound.getsockname()[1]
        except OSError as error:
            await self.stop()
            cause = (error.strerror or "").partition(" (while")[0]
            raise InputError(
                f"Cannot listen on {self._listener.address}: {cause}. Give another --http."
            ) from error
        self._accepting = [asyncio.create_task(self._accept(s, context)) for s in self._sockets]
        return Address(host, port)

    async def stop(self) -> None:
        """Stop accepting connections, let open requests finish briefly, and close the rest."""
        for task in self._accepting:
            task.cancel()
        await asyncio.gather(*self._accepting, return_exceptions=True)
        for each in self._sockets:
            each.close()
        await self._runner.cleanup()
        for connection in list(self._connections):
            connection.drop()

    async def _accept(self, bound: socket.socket, context: ssl.SSLContext | None) -> None:
        # Not asyncio's own server, which neither counts nor limits the TLS handshakes under way.
        loop = asyncio.get_running_loop()
        while True:
            try:
                accepted, _ = await loop.sock_accept(bound)
            except OSError:  # The caller has left already, or the process is out of files.
                await asyncio.sleep(0.05)
                continue
            if len(self._connections) >= self._most_connections:
                min(self._connections, key=_Connection.claim_to_stay).drop()
            assert self._runner.server
            _Connection(self._runner.server, self._connections, accepted, context)
            await asyncio.sleep(0)  # A flood of connections must not starve the open ones.

    async def _admit_and_explain(
        self, handler: Callable[[Any], Awaitable[web.StreamResponse]], request: web.BaseRequest
    ) -> web.StreamResponse:
        connection = cast("_Connection", request.protocol)
        connection.begin(request.content)
        try:
            if reason := self._refusal_of(connection.certificate):
                raise web.HTTPForbidden(text=reason)
            return await handler(request)
        except web.HTTPError as error:
            return json_response({"error": error.text}, error.status)
        except web.HTTPException:  # a redirection
            raise
        except Exception as error:
            if connection.connected:
                said = printable(f"{request.path} failed with {error!r}")
                logger.error("The request for %s", said)
            return json_response({"error": "The server has failed. Its log says why."}, 500)
        finally:
            connection.is_handled = False


class _Connection(web.RequestHandler):
    """One caller's connection, which is a member of `connections` from its accept to its end."""

    def __init__(
        self,
        server: web.Server,
        connections: set["_Connection"],
        accepted: socket.socket,
        context: ssl.SSLContext | None,
    ) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]  # which turns it off
            auto_decompress=False,
            read_bufsize=_READ_BUFFER_BYTES,
        )
        self.certificate: x509.Certificate | None = None
        self.is_handled = False
        self._body: StreamReader = EMPTY_PAYLOAD
        self._bytes_ahead = 0
        self._heard_at = time.monotonic()
        # The base class forgets its transport on closing it, which waits for the caller to read.
        self._link: asyncio.Transport | None = None
        self._connections = connections
        connections.add(self)
        self._opening = asyncio.create_task(self._open(accepted, context))

    def begin(self, body: StreamReader) -> None:
        """Note that a handler has begun on the request whose body is `body`."""
        self._body, self.is_handled = body, True
        if not self._messages:
            self._bytes_ahead = 0

    def claim_to_stay(self) -> tuple[bool, float]:
        """Rank the connection: one that waits for its answer is dropped after any other."""
        is_served = self.is_handled and self._body.is_eof() and not self.writing_paused
        return is_served, self._heard_at

    def drop(self) -> None:
        """Close the connection at once, and discard what has not been sent."""
        self._connections.discard(self)
        if self._link:
            self._link.abort()
        else:
            self._opening.cancel()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._link = cast(asyncio.Transport, transport)
        if tls := transport.get_extra_info("ssl_object"):
            self.certificate = x509.load_der_x509_certificate(tls.getpeercert(True))
        super().connection_made(transport)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._connections.discard(self)
        self._body = EMPTY_PAYLOAD  # It refers to this connection, and would keep both in memory.
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._heard_at = time.monotonic()
        if data and self._body.is_eof():
            if self._bytes_ahead > _MAX_BYTES_AHEAD:
                return self.drop()
            self._bytes_ahead += len(data)
        return super().data_received(data)

    def resume_writing(self) -> None:
        self._heard_at = time.monotonic()
        super().resume_writing()

    def log_exception(self, *args: Any, **keywords: Any) -> None:
        """Keep a caller's malformed HTTP out of the log. It is answered with the status 400."""
        logger.debug("A request is malformed: %r", keywords.get("exc_info"))

    async def _open(self, accepted: socket.socket, context: ssl.SSLContext | None) -> None:
        try:
            with suppress(OSError):  # A failed handshake is the caller's to report.
                loop = asyncio.get_running_loop()
                await loop.connect_accepted_socket(lambda: self, accepted, ssl=context)
        finally:
            if self._link is None:
                self._connections.discard(self)


def _is_own_address(family: socket.AddressFamily, address: tuple[Any, ...]) -> bool:
    with suppress(OSError), socket.create_server(address, family=family):
        return True
    return False
