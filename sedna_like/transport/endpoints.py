"""Open gRPC servers and channels, with mutual TLS and with keep-alives that suit poor links."""

import asyncio
import logging
import os
import socket
import ssl
import stat
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, cast
from urllib.parse import unquote

import grpc
from cryptography import x509

from sedna_like.errors import SednaLikeError, SetupError
from sedna_like.settings.address import Address, proxy_for
from sedna_like.transport.credentials import Credentials, Revocations
from sedna_like.transport.diagnosis import diagnose, is_rejection
from sedna_like.transport.loop import first_of

logger = logging.getLogger(__name__)


SPARE_FILES = 200
MAX_MESSAGE_BYTES = 4 * 2**20
MAX_PREDICTION_BYTES = 128 * 2**20
"""The largest request or answer of an inference server. A 4K frame of float32 has 95 MiB."""
KEEPALIVE_SECONDS = 20.0
"""The keep-alive period: a gRPC client pings the server after this many seconds of silence, and
hangs up if no answer comes within as many seconds again.

The answer to a ping queues behind any weights being sent, and gRPC hangs up on a late answer even
while bytes arrive. So a client on a live link must never need to ping: the server pings sooner, and
whoever receives a long transfer keeps reporting its progress.
"""
SLOW_LINK_PATIENCE = 5
"""How long a gRPC connection attempt may take, and how long a server waits for the reply to its
ping. It is in units of `KEEPALIVE_SECONDS`, and is generous so that slow links are not cut off."""

REJECTIONS_BELIEVED = 12
"""How many disconnections in a row, each right after the TLS handshake, make a client conclude that
the server rejects its certificate."""

_ALL_WINDOWS_BYTES = 2**25
_SMALLEST_WINDOW_BYTES = 2**20
_LARGEST_WINDOW_BYTES = 2**23
_MOST_PERIODS = 10_000  # gRPC's times are 32-bit numbers of milliseconds
_DIALLING = (grpc.ChannelConnectivity.IDLE, grpc.ChannelConnectivity.CONNECTING)


def _milliseconds(periods: float) -> int:
    return round(periods * KEEPALIVE_SECONDS * 1000)


def _shared_options(ping_after: float, patience: int, window: int) -> list[tuple[str, int]]:
    """Return the gRPC keep-alive and flow-control options that servers and clients both use.

    `ping_after` is how long a connection may be silent before a ping is sent, and `patience` is how
    long the reply may take. Both are in units of `KEEPALIVE_SECONDS`. `window` is the flow-control
    window: about how many bytes the peer can send in each round trip.
    """
    return [
        # No compression, so that a message's limit holds before it takes up memory.
        ("grpc.compression_enabled_algorithms_bitset", 1 << grpc.Compression.NoCompression),
        ("grpc.keepalive_time_ms", _milliseconds(ping_after)),
        ("grpc.keepalive_timeout_ms", _milliseconds(patience)),
        # By default a connection is kept alive, or found dead, only while it has a call.
        ("grpc.keepalive_permit_without_calls", 1),
        # These two are not in gRPC's manual, and are in milliseconds.
        ("grpc.http2.ping_timeout_ms", _milliseconds(patience)),
        ("grpc.http2.settings_timeout", _milliseconds(SLOW_LINK_PATIENCE)),
        ("grpc.http2.max_pings_without_data", 0),
        # Left to itself, gRPC pings during a transfer to size the window, and grows it until a
        # busy server buffers whole models.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", window),
    ]


def _window_of_each(clients: int) -> int:
    return min(max(_ALL_WINDOWS_BYTES // clients, _SMALLEST_WINDOW_BYTES), _LARGEST_WINDOW_BYTES)


class _Endpoint:
    """The base of `Listener` and `Dialer`: a validated address, and TLS credentials if any."""

    def __init__(
        self, address: str, tls_dir: str | Path | None, insecure: bool, *, serving: bool
    ) -> None:
        self.address = Address.parse(address)
        if not (tls_dir or self.address.is_loopback or insecure):
            raise SetupError(
                f"{self.address} is beyond this machine, where plaintext is refused. "
                "Give --tls-dir, or --insecure on a network that you trust."
            )
        self._credentials = Credentials(tls_dir, serving=serving) if tls_dir else None
        self._renewing = threading.Lock()
        self.certificate = self._credentials.certificate if self._credentials else None

    def certificate_expires_at(self) -> float | None:
        """Return when this side's certificate expires, as Unix time, or None without TLS."""
        own = self._current_credentials()
        return own.expires_at.timestamp() if own else None

    def _current_credentials(self) -> Credentials | None:
        """Return the TLS credentials, reloaded if their files have changed, or None without TLS.

        Each new connection calls this, so a renewed certificate needs no restart.
        """
        with self._renewing:
            self._credentials = self._credentials and self._credentials.renewed()
            return self._credentials


class Listener(_Endpoint):
    """A factory of gRPC servers for one address. Constructing it only validates the settings."""

    def __init__(self, address: str, tls_dir: str | Path | None, insecure: bool) -> None:
        super().__init__(address, tls_dir, insecure, serving=True)
        self._served = self._credentials
        self._port = self.address.port
        self._revocations = Revocations(self._credentials) if self._credentials else None

    def open(
        self, clients: int = 64, calls_each: int = -1, most_clients: int = 2**30, joining: int = 0
    ) -> tuple[grpc.aio.Server, Address]:
        """Create a gRPC server, with buffers for about `clients` connections, and bind its port.

        Return the server and its address, in which a port of 0 is replaced by the one chosen.
        `calls_each` limits the open calls on one connection, unless it is negative. A connection
        beyond `most_clients` is closed at once. `joining` clients may all call at the same moment.
        """
        address = self.address
        options = [
            *_shared_options(0.75, SLOW_LINK_PATIENCE, _window_of_each(clients)),
            ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
            ("grpc.max_concurrent_streams", calls_each),
            ("grpc.max_allowed_incoming_connections", most_clients),
            # By default gRPC begins to cancel calls when 1,000 wait for the event loop.
            ("grpc.server.max_pending_requests", 1000 + joining),
            ("grpc.server.max_pending_requests_hard_limit", 3000 + joining),
            # By default gRPC shares a port silently, and two aggregators would split the workers.
            ("grpc.so_reuseport", 0),
            # By default gRPC drops a client that sends keep-alives more often than every 5 minutes.
            ("grpc.http2.max_ping_strikes", 0),
        ]
        server = grpc.aio.server(options=options)
        try:
            # gRPC does not say why a bind fails, and is content with one of a name's addresses.
            family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
            socket.create_server(address, family=family).close()
            port = self._bind(server)
        except (OSError, RuntimeError) as error:
            cause = getattr(error, "strerror", "the port is in use").partition(" (while")[0]
            raise SetupError(
                f"Cannot listen on {address}: {cause}. Stop what uses it, or give another --listen."
            ) from error
        self._port = port
        return server, Address(address.host, port)

    def hang_up(self, call: grpc.aio.ServicerContext[Any, Any]) -> None:
        """Close the connection that `call` has come over. On Windows this does nothing.

        Only that makes gRPC free a call whose client reads nothing. gRPC has no way to ask for it,
        so the connection's socket is looked for among the process's open files.
        """
        host, _, port = unquote(call.peer()).partition(":")[2].rpartition(":")
        if not port:  # gRPC names no peer once the connection has ended.
            return
        wanted = host.strip("[]").partition("%")[0], port, self._port
        with suppress(OSError):
            for number in (int(path.name) for path in Path("/dev/fd").iterdir()):
                with suppress(OSError):
                    if not stat.S_ISSOCK(os.fstat(number).st_mode):
                        continue
                    # A duplicate, since gRPC may close the number and reuse it at any time.
                    with socket.socket(fileno=os.dup(number)) as link:
                        if _ends_of(link) == wanted:
                            link.shutdown(socket.SHUT_RDWR)
                            return

    def certificate_of(self, call: grpc.aio.ServicerContext[Any, Any]) -> x509.Certificate | None:
        """Return the caller's certificate, which TLS has verified, or None without TLS."""
        if self._credentials is None:
            return None
        [pem] = call.auth_context()["x509_pem_cert"]
        return x509.load_pem_x509_certificate(pem)

    def ssl_context(self) -> ssl.SSLContext | None:
        """Return an SSL context with mutual TLS for the HTTP server, or None without TLS."""
        if self._served is None:
            return None
        first = latest = _context_of(self._served)

        def renew(connection: ssl.SSLObject, *_: object) -> None:
            nonlocal latest
            if self._renewal() and self._served:
                latest = _context_of(self._served)
            connection.context = latest

        first.sni_callback = renew  # It is called in each handshake, with or without a name.
        return first

    def is_revoked(self, certificate: x509.Certificate) -> bool:
        return self._revocations is not None and certificate in self._revocations

    def _bind(self, server: grpc.aio.Server) -> int:
        if (own := self._credentials) is None:
            return server.add_insecure_port(str(self.address))
        credentials = grpc.dynamic_ssl_server_credentials(
            _configuration_of(own),
            self._renewal,  # type: ignore[arg-type]  # the stubs forget that it may return None
            require_client_authentication=True,
        )
        return server.add_secure_port(str(self.address), credentials)

    def _renewal(self) -> grpc.ServerCertificateConfiguration | None:
        """Return gRPC's certificate configuration if the certificate was renewed, or else None.

        gRPC calls this before each handshake, on a thread of its own.
        """
        own = self._current_credentials()
        if own is None or own is self._served:
            return None
        assert self._revocations is not None
        self._served, self._revocations.authorities = own, own.authorities
        return _configuration_of(own)


def _ends_of(link: socket.socket) -> tuple[str, str, int] | None:
    """Return a TCP connection's remote host and port, and its local port."""
    match link.getpeername(), link.getsockname():
        case (str(host), int(port), *_), (_, int(own_port), *_):
            return host.removeprefix("::ffff:").partition("%")[0], str(port), own_port
    return None


def _context_of(own: Credentials) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED
    # As in gRPC, any certificate in ca.crt is trusted, and not only a root.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_verify_locations(cadata=own.ca_pem.decode())
    try:
        context.load_cert_chain(own.folder / "tls.crt", own.folder / "tls.key")
    except OSError as error:
        raise SetupError(
            f"Cannot use tls.crt and tls.key in {own.folder}: {error}. Save them as plain PEM."
        ) from error
    return context


def _configuration_of(own: Credentials) -> grpc.ServerCertificateConfiguration:
    return grpc.ssl_server_certificate_configuration([(own.key_pem, own.chain_pem)], own.ca_pem)


class Dialer(_Endpoint):
    """A factory of gRPC channels to one address. Constructing it only validates the settings."""

    def __init__(self, address: str, tls_dir: str | Path | None, insecure: bool) -> None:
        super().__init__(address, tls_dir, insecure, serving=False)
        self._proxy = proxy_for(self.address)
        self._rejections = 0

    def open(self) -> grpc.aio.Channel:
        """Open an asynchronous gRPC channel to the server, which connects on its first call."""
        return cast(grpc.aio.Channel, self._open(1))

    def open_blocking(self, max_message_bytes: int, patience: float) -> grpc.Channel:
        """Open a blocking gRPC channel, on which connecting or a ping may take `patience` s."""
        periods = min(int(patience // KEEPALIVE_SECONDS) + 1, _MOST_PERIODS)
        return cast(grpc.Channel, self._open(periods, max_message_bytes, periods, api=grpc))

    @asynccontextmanager
    async def dial(self, patience: float) -> AsyncIterator[grpc.aio.Channel]:
        """Yield a gRPC channel once it has connected or failed, within about `patience` seconds.

        gRPC cannot tell a slow attempt from a dead one. So a slow attempt is kept while a fresh one
        starts beside it, and the first to finish is used.
        """
        periods = max(1, min(int(patience // KEEPALIVE_SECONDS), SLOW_LINK_PATIENCE))
        channels: list[grpc.aio.Channel] = []

        async def attempt(number: int) -> grpc.aio.Channel:
            await asyncio.sleep(number * KEEPALIVE_SECONDS)
            if number == 1:
                logger.warning("%s has not answered yet: the link is slow or silent.", self.address)
            channel: grpc.aio.Channel = self._open(periods)
            channels.append(channel)
            while (state := channel.get_state(try_to_connect=True)) in _DIALLING:
                await channel.wait_for_state_change(state)
            return channel

        try:
            winner = await first_of(*map(attempt, range(periods)))
            for channel in channels:
                if channel is not winner:
                    await channel.close()
            yield winner
        finally:
            for channel in channels:
                await channel.close()

    def _open(
        self,
        periods: int,
        limit: int = MAX_MESSAGE_BYTES,
        ping_periods: int = 1,
        api: Any = grpc.aio,
    ) -> Any:
        options: list[tuple[str, int | str]] = [
            *_shared_options(1, ping_periods, _ALL_WINDOWS_BYTES),
            ("grpc.max_receive_message_length", limit),
            # With a pool of its own, a new channel dials at once instead of joining a back-off.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_retries", 0),
            # Despite its name, this is how long an attempt to connect may take.
            ("grpc.min_reconnect_backoff_ms", _milliseconds(periods)),
            ("grpc.http_proxy", self._proxy.url) if self._proxy else ("grpc.enable_http_proxy", 0),
        ]
        target = f"dns:///{self.address}"
        if (own := self._current_credentials()) is None:
            return api.insecure_channel(target, options)
        credentials = grpc.ssl_channel_credentials(own.ca_pem, own.key_pem, own.chain_pem)
        return api.secure_channel(target, credentials, options)

    def explain(self, error: grpc.aio.AioRpcError, *, has_met: bool = False) -> SednaLikeError:
        """Convert a failed gRPC call's error to one whose message gives a cause and a remedy.

        Only an `UnavailableError` is worth another attempt.
        """
        self._rejections = self._rejections + 1 if is_rejection(error) else 0
        own = self._credentials
        # With one authority, a server that this side accepts is known to accept it in turn.
        if own and own.trusts_others and self._rejections >= REJECTIONS_BELIEVED:
            return SetupError(
                f"The server at {self.address} does not accept {own.folder / 'tls.crt'}: it has "
                f"hung up after the TLS handshake {self._rejections} times in a row. Add this "
                "certificate's authority to its ca.crt. Or correct its clock."
            )
        proxy = self._proxy.address if self._proxy else None
        return diagnose(error, self.address, proxy, self._credentials, has_met=has_met)


def allow_connections(count: int) -> int:
    """Raise the process's limit of open files to fit `count` connections, as far as allowed.

    Return how many connections fit. Each needs one file, and a shell allows only 256 or 1,024.
    """
    if sys.platform == "win32":
        return count
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + SPARE_FILES
    if soft != resource.RLIM_INFINITY and soft < wanted:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):  # macOS has a ceiling below its hard limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            soft = allowed
        return max(soft - SPARE_FILES, 0)
    return count
