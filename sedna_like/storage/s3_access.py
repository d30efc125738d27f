"""How an S3 store is reached: its server, the connections to it, and the keys that sign requests.

All of it comes from the environment, under the names that Amazon's own clients read.
"""

import os
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import certifi
import urllib3
from minio.credentials.credentials import Credentials
from minio.credentials.providers import (
    IamAwsProvider,
    Provider,
    StaticProvider,
    WebIdentityProvider,
)

from sedna_like.errors import InputError, UnavailableError, printable
from sedna_like.settings.address import Address, proxy_for

_ECS_AGENT = "http://169.254.170.2"
_AGENT_HOSTS = ("169.254.170.2", "169.254.170.23", "fd00:ec2::23")
"""The addresses at which ECS and EKS Pod Identity give a container its keys, without TLS."""
_INSTANCE_METADATA = "http://169.254.169.254"
_RENEW_AHEAD = timedelta(minutes=5)
_PASSING_CODES = ("Throttling", "IDPCommunicationError", "ExpiredToken")
"""Refusals of a token service that waiting can mend. The kubelet replaces an expired token."""
# Huawei OBS and Tencent COS refuse a bucket in the path, even in the request for its region.
_NEEDS_BUCKET_IN_HOST = re.compile(r"(?:obs|cos)\.([-a-z0-9]+)\.(?:myhuaweicloud|myqcloud)\.com")


def variable(*names: str) -> str | None:
    """Return the first of these environment variables that is set and not blank."""
    # A Secret that was made from a file often ends in a newline.
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)


class Server(NamedTuple):
    """An S3 server, and the way in which it is addressed."""

    host: str
    """The server's HOST[:PORT]."""
    secure: bool
    region: str | None
    style: str
    """Where a URL names the bucket: "virtual" for its host, "path", or "auto" for the client's
    choice."""

    @classmethod
    def from_environment(cls) -> "Server":
        text = variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "S3_ENDPOINT_URL")
        url = urlsplit(_server_url(text or "s3.amazonaws.com", "AWS_ENDPOINT_URL"))
        known = _NEEDS_BUCKET_IN_HOST.fullmatch(url.hostname or "")
        region = variable("AWS_REGION", "AWS_DEFAULT_REGION") or (known[1] if known else None)
        style = variable("AWS_S3_ADDRESSING_STYLE") or "auto"
        if style not in ("auto", "virtual", "path"):
            raise InputError(
                f"AWS_S3_ADDRESSING_STYLE is '{printable(style)}'. Give auto, virtual or path."
            )
        style = "virtual" if known and style == "auto" else style
        return cls(url.netloc, url.scheme == "https", region, style)

    @property
    def url(self) -> str:
        return f"{'https' if self.secure else 'http'}://{self.host}"


def _server_url(text: str, name: str) -> str:
    """Return the scheme and host in `text`, which is the value of the variable `name`."""
    with suppress(ValueError):
        url = urlsplit(text if "://" in text else f"https://{text}")
        if url.scheme in ("http", "https") and url.hostname and not url.path.strip("/"):
            return f"{url.scheme}://{url.netloc.rpartition('@')[2]}"
    raise InputError(
        f"{name} is not a server's URL. Write https://HOST[:PORT] or http://HOST[:PORT], and put "
        "the bucket in the location: s3://bucket/prefix."
    )


class Connections(urllib3.PoolManager):
    """The connections to the server at `url`. Those with TLS go through HTTPS_PROXY.

    NO_PROXY may name that server, or the host that a request dials, which for Amazon's S3 also
    holds the bucket and its region.
    """

    def __init__(self, url: str, **options: Any) -> None:
        self._through_proxy: urllib3.ProxyManager | None = None
        if url.startswith("https:"):
            # OpenSSL reads SSL_CERT_FILE by itself. Without it, Python on macOS knows no authority.
            options["ssl_context"] = context = urllib3.util.create_urllib3_context()
            context.load_default_certs()
            if not variable("SSL_CERT_FILE"):
                context.load_verify_locations(certifi.where())
            if proxy := proxy_for(_address_of(url)):
                login = urllib3.util.parse_url(proxy.url).auth
                headers = urllib3.make_headers(proxy_basic_auth=login and unquote(login))
                self._through_proxy = urllib3.ProxyManager(
                    f"http://{proxy.address}", proxy_headers=headers, **options
                )
        super().__init__(**options)

    def urlopen(self, method: str, url: str, *args: Any, **options: Any) -> Any:
        if self._through_proxy and proxy_for(_address_of(url)):
            return self._through_proxy.urlopen(method, url, *args, **options)
        return super().urlopen(method, url, *args, **options)


def _address_of(url: str) -> Address:
    parts = urlsplit(url)
    return Address(parts.hostname or "", parts.port or 443)


def find_keys(server: Server) -> Provider | None:
    """Return the first source of keys that the environment names, or None. Nothing is dialled.

    The order is fixed keys, a web identity, a container's agent, and the instance's metadata.
    """
    access_key = variable("AWS_ACCESS_KEY_ID", "ACCESS_KEY_ID")
    secret_key = variable("AWS_SECRET_ACCESS_KEY", "SECRET_ACCESS_KEY")
    if access_key and secret_key:
        return StaticProvider(
            access_key=access_key,
            secret_key=secret_key,
            session_token=variable("AWS_SESSION_TOKEN"),
        )
    if token_file := variable("AWS_WEB_IDENTITY_TOKEN_FILE"):
        url = _token_service_url(server)
        provider = partial(
            WebIdentityProvider,
            jwt_provider_func=lambda: {"access_token": Path(token_file).read_text().strip()},
            sts_endpoint=f"{url}/",
            role_arn=variable("AWS_ROLE_ARN"),
            role_session_name=variable("AWS_ROLE_SESSION_NAME") or "sedna-like",
        )
        return RenewedKeys(provider, url, "AWS_WEB_IDENTITY_TOKEN_FILE and AWS_ROLE_ARN")
    if path := variable("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"):
        url, source = f"{_ECS_AGENT}/{path.lstrip('/')}", "the task's role"
    elif full := variable(source := "AWS_CONTAINER_CREDENTIALS_FULL_URI"):
        url, address = full, _address_of(full)
        if not (url.startswith("https://") or address.is_loopback or address.host in _AGENT_HOSTS):
            raise InputError(
                f"{source} would send a token across the network without TLS. Give an https:// "
                "URL, or one on loopback or at the container agent's address."
            )
    elif (variable("AWS_EC2_METADATA_DISABLED") or "").lower() == "false":
        name, source = "AWS_EC2_METADATA_SERVICE_ENDPOINT", "the instance's role"
        url = _server_url(variable(name) or _INSTANCE_METADATA, name)
    else:
        return None
    # Always with an endpoint: without one, this provider falls back on the instance's metadata.
    return RenewedKeys(partial(IamAwsProvider, custom_endpoint=url), url, source)


def _token_service_url(server: Server) -> str:
    if given := variable("AWS_ENDPOINT_URL_STS"):
        return _server_url(given, "AWS_ENDPOINT_URL_STS")
    # Servers such as MinIO and Ceph are their own token service.
    if (given := variable("AWS_ENDPOINT_URL")) and ".amazonaws.com" not in given:
        return _server_url(given, "AWS_ENDPOINT_URL")
    region = f"{server.region}." if server.region else ""
    return f"https://sts.{region}amazonaws.com{'.cn' if region.startswith('cn-') else ''}"


class RenewedKeys(Provider):
    """Temporary keys from one of minio's providers, which are renewed well before they expire.

    The providers themselves wait until the last ten seconds, which a brief outage or a slow clock
    would miss, and their errors quote the token.

    Args:
        provider: A function that makes the provider, given its `http_client`.
        url: The service that gives the keys.
        source: What a user should check if that service refuses.
    """

    def __init__(self, provider: Callable[..., Provider], url: str, source: str) -> None:
        timeout = urllib3.Timeout(connect=5, read=15)
        self._provider = partial(provider, http_client=self)
        self._http = Connections(url, timeout=timeout, retries=False)
        self._problem = f"Cannot get keys for S3 from {_address_of(url).host}"
        self._remedy = f"Check {source}."
        self._lock = threading.Lock()
        self._keys: Credentials | None = None
        self._renew_at = datetime.min

    def retrieve(self) -> Credentials:
        with self._lock:
            now = datetime.now(UTC).replace(tzinfo=None)  # as in minio's `expiration`
            if (keys := self._keys) is None or now >= self._renew_at:
                try:
                    keys = self._keys = self._fetch()
                except (InputError, UnavailableError):
                    if keys is None or keys.is_expired():
                        raise
                left = (keys.expiration or datetime.max) - now
                self._renew_at = now + max(left - _RENEW_AHEAD, left / 2)
            return keys

    def forget(self) -> None:
        """Drop keys that the S3 server has refused, so that the next request gets new ones."""
        self._keys = None

    def urlopen(self, method: str, url: str, body: Any = None, headers: Any = None) -> Any:
        """Send a provider's request, as its HTTP client, and raise if the service refuses it."""
        headers = {name: value.strip() for name, value in (headers or {}).items()}
        if method == "POST":  # The token moves to the body, since URLs are logged.
            url, _, body = url.partition("?")
            headers["Content-Type"] = "application/x-www-form-urlencoded"
        response = self._http.urlopen(method, url, redirect=False, body=body, headers=headers)
        if (status := response.status) == 200:
            return response
        found = re.search(rb"<Code>(\w{1,60})</Code>", response.data)
        code = found[1].decode() if found else f"HTTP status {status}"
        is_passing = status >= 500 or status == 429 or code.startswith(_PASSING_CODES)
        kind = UnavailableError if is_passing else InputError
        raise kind(f"{self._problem}: it answered with {code}. {self._remedy}")

    def _fetch(self) -> Credentials:
        try:
            return self._provider().retrieve()
        except InputError:
            raise
        except urllib3.exceptions.HTTPError as error:
            said = printable(str(error.__cause__ or error), 200)
        except OSError as error:
            raise InputError(
                f"{self._problem}: cannot read {error.filename} ({error.strerror}). {self._remedy}"
            ) from None
        except (AttributeError, KeyError, SyntaxError, TypeError, ValueError):
            said = "its answer holds no keys, or the token is not text"
        raise UnavailableError(f"{self._problem}: {said}. {self._remedy}")
