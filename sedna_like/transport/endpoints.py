"""Open gRPC servers and channels that suit poor links."""

import socket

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


def open_server(address: Address) -> tuple[grpc.aio.Server, Address]:
    """Bind a server, and return it with its address, in which a port of 0 is filled in."""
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


def open_channel(address: Address) -> grpc.aio.Channel:
    # With a pool of its own, a new channel dials at once instead of joining gRPC's back-off.
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_retries", 0)]
    return grpc.aio.insecure_channel(f"dns:///{address}", options=_shared_options() + options)


def explain(error: grpc.aio.AioRpcError, address: Address) -> SednaLikeError:
    """Say why a call failed. Only an `UnavailableError` is worth another attempt."""
    details = printable(error.details() or error.code().name)
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return InputError(
            f"The server at {address} does not speak this version of sedna_like's protocol. "
            "Check the address, and install the same release on both sides."
        )
    if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
        return InputError(f"A message to or from {address} is past the size limit: {details}.")
    cause = "the connection was refused" if "onnection refused" in details else details
    return UnavailableError(f"Cannot reach the aggregator at {address}: {cause}.")
