"""Network addresses written as HOST:PORT, and the HTTP proxy through which to reach them."""

import ipaddress
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from sedna_like.errors import InputError

DEFAULT_ADDRESS = "127.0.0.1:7363"

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]*)\]|(?P<host>[\w.-]+)):(?P<port>[0-9]{1,5})")


class Address(NamedTuple):
    """A host and a port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str, setting: str = "address") -> "Address":
        match = _ADDRESS.fullmatch(str(text))
        if not match or int(match["port"]) > 65535:
            raise InputError(
                f"{setting} is {text!r}, which is not an address. "
                f"Write HOST:PORT, such as {DEFAULT_ADDRESS}."
            )
        # A pod listens on [$(POD_IP)], which KubeEdge can leave empty.
        return cls(match["ipv6"] or match["host"] or "0.0.0.0", int(match["port"]))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Proxy:
    """An HTTP proxy through which connections are made: its address and its URL."""

    address: Address
    url: str = field(repr=False)
    """The proxy's full URL. It may hold a password, so it is never shown."""


def proxy_for(target: Address) -> Proxy | None:
    """Return the proxy that HTTPS_PROXY and NO_PROXY select for `target`, or None.

    gRPC could find it too, but it misses HTTPS_PROXY when that is written in capitals.
    """
    from urllib import request  # Late, because every command imports this module.

    variables = request.getproxies_environment()
    if target.is_loopback or "https" not in variables or _is_exempt(target, variables):
        return None
    text = variables["https"].strip()
    with suppress(ValueError):
        parts = urlsplit(text if "://" in text else f"http://{text}")
        # After an unescaped '/', '?' or '#' in a password, its start would pass for the port.
        has_rest = parts.path.strip("/") or parts.query or parts.fragment
        if parts.scheme == "http" and parts.hostname and not has_rest:
            address = Address(parts.hostname, parts.port or 80)
            login = quote(unquote(f"{parts.username}:{parts.password or ''}"), safe=":")
            return Proxy(
                address, f"http://{login}@{address}" if parts.username else f"http://{address}"
            )
    raise InputError(
        "HTTPS_PROXY is not the URL of an HTTP proxy. Write http://HOST:PORT or "
        "http://USER:PASSWORD@HOST:PORT, with a password's punctuation percent-encoded."
    )


def _is_exempt(target: Address, variables: dict[str, str]) -> bool:
    from urllib import request

    # urllib knows names and domains, but not the networks that clusters list.
    for entry in variables.get("no", "").split(","):
        with suppress(ValueError):
            if ipaddress.ip_address(target.host) in ipaddress.ip_network(entry.strip(), False):
                return True
    return bool(request.proxy_bypass_environment(str(target), variables))  # type: ignore[attr-defined]
