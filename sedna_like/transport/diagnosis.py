"""Turn the error of a failed gRPC call into a message with its cause and a remedy.

gRPC gives most connection failures one status code, so only the error's text tells them apart. Each
cause has a test against real sockets, which fails if a release of gRPC changes that text.
"""

import re

import grpc

from sedna_like.errors import InputError, SednaLikeError, UnavailableError, printable
from sedna_like.settings.address import Address
from sedna_like.transport.credentials import Credentials

_CLOSED = "Socket closed|reset by peer|Broken pipe|Stream removed|End of TCP"


def is_rejection(error: grpc.aio.AioRpcError) -> bool:
    """Say whether a gRPC error shows that the server hung up right after the TLS handshake.

    A client sees only this when its certificate is rejected, but a broken link can look the same.
    """
    details = error.details() or ""
    closed_early = "failed to connect" in details and re.search(_CLOSED, details)
    return bool(closed_early) and "handshake" not in details.lower()


def diagnose(
    error: grpc.aio.AioRpcError,
    address: Address,
    proxy: Address | None,
    credentials: Credentials | None,
    *,
    has_met: bool = False,
) -> SednaLikeError:
    """Return the error to show for a failed call: `UnavailableError` if a retry may help.

    `has_met` means that this client has reached the right server at this address before. A wrong
    certificate there is then taken to be temporary.
    """
    details = error.details() or error.code().name
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return InputError(
            f"The server at {address} is of another kind, or does not speak this version of the "
            "protocol. Check the address: an aggregator and `serve` each answer only their own "
            "clients. Install the same release on both sides."
        )
    if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
        return InputError(f"A message to or from {address} is too large: {printable(details)}.")
    if error.code() == grpc.StatusCode.PERMISSION_DENIED:
        return InputError(printable(details, 2000))
    if credentials:
        if expired := credentials.expiry_error():
            return expired
        if fault := _certificate_fault(details, address, credentials):
            kind = UnavailableError if has_met else InputError
            return kind(f"The certificate of the server at {address} {fault}")
    route = f"{address} through the proxy {proxy}" if proxy else address
    cause = _passing_cause(details, address, proxy, credentials)
    return UnavailableError(f"Cannot reach {route}: {cause}.")


def _certificate_fault(details: str, address: Address, credentials: Credentials) -> str | None:
    if "Hostname Verification" in details:
        return (
            f"is not for the host name '{address.host}'. Dial a name that it holds, or add this "
            f"one with `sedna-like certs renew --host {address.host}`."
        )
    if "CERTIFICATE_VERIFY_FAILED" not in details or "not yet valid" in details:
        return None
    if "has expired" in details:
        return (
            "has expired. Renew it with `sedna-like certs renew`, or correct this machine's clock."
        )
    if "purpose" in details:
        return "is not a server's certificate. Check the address."
    return (
        f"is from another authority than {credentials.folder / 'ca.crt'}. Use a folder from the "
        "same `sedna-like certs` as the server's, and have any proxy pass TLS through unopened."
    )


def _passing_cause(
    details: str, address: Address, proxy: Address | None, credentials: Credentials | None
) -> str:
    if answer := re.search(r"proxy returned response code (\d+)", details):
        if answer[1] == "407":
            return "the proxy wants a valid user and password (407). Check HTTPS_PROXY"
        return f"the proxy answered {answer[1]}. It must allow CONNECT to port {address.port}"
    if re.search("errors resolving|DNS resolution failed|address lookup failed", details):
        return (
            f"DNS cannot resolve '{(proxy or address).host}'. If other programs can, as with a "
            "VPN or a NetBIOS name, set GRPC_DNS_RESOLVER=native"
        )
    if re.search("Internal error from Core|RST_STREAM|status: 413", details):
        return (
            "the stream was reset. If a proxy such as nginx is on the way, lift its limit on a "
            "request's body (client_max_body_size 0)"
        )
    if "refused" in details:
        return "the proxy refused the connection" if proxy else "the connection was refused"
    if re.search("ping timeout|keepalive|watchdog|timed out|timeout|deadline", details, re.I):
        return "the link is silent"
    if "not yet valid" in details:
        # Worth waiting for: after a power cut, a device's clock is wrong until it finds the time.
        return "its TLS certificate is not valid yet. Check this machine's clock"
    if "WRONG_VERSION_NUMBER" in details:
        return "it does not answer in TLS. Give --tls-dir to both sides, or to neither"
    if credentials and "handshake" in details.lower():
        return "the TLS handshake broke off"
    if re.search(_CLOSED, details):
        if "failed to connect" not in details:
            return "the link was cut"
        if credentials:
            return (
                "it closed the connection after the TLS handshake. If this lasts, it does not "
                f"accept {credentials.folder / 'tls.crt'}: check its ca.crt and its clock"
            )
        return "it closed the connection at once. If it uses TLS, give --tls-dir"
    return printable(details)
