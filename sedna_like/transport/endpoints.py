"""Open gRPC servers and channels that suit poor links."""

import socket
from pathlib import Path

import grpc

from sedna_like.errors import InputError, SednaLikeError, UnavailableError, printable
from sedna_like.settings import Address

MAX_MESSAGE_BYTES = 4 * 2**20
KEEPALIVE_SECONDS = 20
"""Below the idle timeout of common proxies. A dead link is noticed within twice this."""


def _shared_options() -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.keepalive_time_ms", KEEPALIVE_SECONDS * 1000),
        ("grpc.keepalive_timeout_ms", KEEPALIVE_SECONDS * 1000),
        ("grpc.http2.ping_timeout_ms", KEEPALIVE_SECONDS * 1000),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def _check_security(address: Address, tls_dir: str | Path | None, insecure: bool) -> None:
    if tls_dir is not None:
        raise InputError("This build has no TLS. Leave out --tls-dir.")
    if not (address.is_loopback or insecure):
        raise InputError(
            f"{address} is beyond this machine, where plaintext is refused. "
            "Give --tls-dir, or --insecure on a network that you trust."
        )


class Listener:
    """Where a server will listen. Constructing it checks the settings, and opens nothing."""

    def __init__(self, address: str, tls_dir: str | Path | None, insecure: bool) -> None:
        self.address = Address.parse(address)
        _check_security(self.address, tls_dir, insecure)

    def open(self) -> tuple[grpc.aio.Server, Address]:
        """Bind a server, and return it with its address, in which a port of 0 is filled in."""
        address = self.address
        options = [
            # By default gRPC shares a port silently, and two aggregators would split the workers.
            ("grpc.so_reuseport", 0),
            ("grpc.http2.max_ping_strikes", 0),
        ]
        server = grpc.aio.server(options=_shared_options() + options)
        try:
            # gRPC does not say why a bind fails, and is content with one of a name's addresses.
            family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
            socket.create_server(address, family=family).close()
            port = server.add_insecure_port(str(address))
        except (OSError, RuntimeError) as error:
            cause = getattr(error, "strerror", "the port is in use").partition(" (while")[0]
            raise InputError(
                f"Cannot listen on {address}: {cause}. Stop what uses it, or give another --listen."
            ) from error
        return server, Address(address.host, port)


class Dialer:
    """Where a client will connect. Constructing it checks the settings, and opens nothing."""

    def __init__(self, address: str, tls_dir: str | Path | None, insecure: bool) -> None:
        self.address = Address.parse(address)
        _check_security(self.address, tls_dir, insecure)

    def open(self) -> grpc.aio.Channel:
        # With a pool of its own, a new channel dials at once instead of joining gRPC's back-off.
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_retries", 0)]
        return grpc.aio.insecure_channel(
            f"dns:///{self.address}", options=_shared_options() + options
        )

    def explain(self, error: grpc.aio.AioRpcError) -> SednaLikeError:
        """Say why a call failed. Only an `UnavailableError` is worth another attempt."""
        details = printable(error.details() or error.code().name)
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            return InputError(
                f"The server at {self.address} does not speak this version of the protocol. "
                "Check the address, and install the same release on both sides."
            )
        if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
            return InputError(f"A message to or from {self.address} is too large: {details}.")
        cause = "the connection was refused" if "onnection refused" in details else details
        return UnavailableError(f"Cannot reach the aggregator at {self.address}: {cause}.")
