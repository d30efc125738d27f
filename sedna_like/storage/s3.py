"""The `Store` that keeps objects in an S3 bucket."""

import base64
import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, BinaryIO, cast

import numpy as np
import urllib3
from minio import Minio
from minio.error import MinioException, S3Error, ServerError

from sedna_like.errors import InputError, UnavailableError, printable
from sedna_like.storage.s3_access import Connections, RenewedKeys, Server, find_keys
from sedna_like.weights.packing import Bytes, allocate

# minio's defaults would wait half an hour for a hung server.
TIMEOUT = urllib3.Timeout(connect=10, read=30)
# Retry only the statuses by which S3 asks for that; 409 is a race between conditional writes.
# An outage is for the caller to wait out, and urllib3 would log it with the presigned URL.
RETRY = urllib3.Retry(
    total=4,
    connect=False,
    read=False,
    other=0,
    redirect=False,
    status_forcelist=(409, 429, 500, 502, 503, 504),
    backoff_factor=0.1,
    backoff_jitter=0.1,
    raise_on_status=False,
    respect_retry_after_header=False,
)
LARGEST_SINGLE_PUT_BYTES = 5 * 10**9
_READ_BYTES = 2**24
_SLICE_BYTES = 2**18
_SIGNATURE_LIFE = timedelta(hours=1)

_GIVE_KEYS = (
    "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and AWS_ENDPOINT_URL for a server other than "
    "Amazon's. Or give the pod or task a role. For an EC2 instance's own role, set "
    "AWS_EC2_METADATA_DISABLED=false."
)
_CHECK_KEYS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
_CHECK_TOKEN = "Give a fresh AWS_SESSION_TOKEN with its keys, or keys that do not expire."
_CHECK_REGION = "Set AWS_REGION to the bucket's region."
_CHECK_BUCKET = "Create the bucket, or correct its name."
_RAISE_LIMIT = (
    "An object is larger than the server, or a proxy before it, accepts. "
    "Raise its size limit, such as nginx's client_max_body_size."
)
# The errors that waiting does not fix.
_REMEDIES = {
    "NoSuchBucket": _CHECK_BUCKET,
    "InvalidBucketName": _CHECK_BUCKET,
    "InvalidAccessKeyId": _CHECK_KEYS,
    "SignatureDoesNotMatch": _CHECK_KEYS,
    "AccessDenied": f"The keys must be allowed to list, get, put and delete there. {_CHECK_KEYS}",
    "ExpiredToken": _CHECK_TOKEN,
    "InvalidToken": _CHECK_TOKEN,
    "InvalidTokenId": _CHECK_TOKEN,
    "AuthorizationHeaderMalformed": _CHECK_REGION,
    "AuthorizationQueryParametersError": _CHECK_REGION,
    "IllegalLocationConstraintException": _CHECK_REGION,
    "InvalidRegionName": f"{_CHECK_REGION} For Cloudflare R2, that is auto.",
    "PermanentRedirect": _CHECK_REGION,
    "RequestTimeTooSkewed": "Set this machine's clock.",
    "InvalidObjectState": "Restore the object from its archive.",
    "EntityTooLarge": _RAISE_LIMIT,
    "NotImplemented": "Use a server that has conditional writes (If-None-Match).",
}


class S3Store:
    """A `Store` whose keys lie below a prefix of an S3 bucket."""

    def __init__(self, bucket: str, prefix: str) -> None:
        if "@" in bucket + prefix and ":" in bucket:
            raise InputError(
                "An s3:// location cannot hold keys. Write s3://bucket/prefix, and set "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        self._bucket = bucket
        self._prefix = "".join(f"{part}/" for part in prefix.split("/") if part)
        server = Server.from_environment()
        self._endpoint = server.host
        self._needs_checksums = False
        with self._explained():
            self._keys = find_keys(server)
            if self._keys is None:
                raise InputError(f"Cannot use {self.url()} without keys. {_GIVE_KEYS}")
            self._http = Connections(server.url, timeout=TIMEOUT, retries=RETRY, maxsize=4)
            self._client = Minio(
                endpoint=server.host,
                credentials=self._keys,
                secure=server.secure,
                region=server.region,
                http_client=self._http,
            )
        if server.style == "virtual":
            self._client.enable_virtual_style_endpoint()  # type: ignore[no-untyped-call]
        elif server.style == "path":
            self._client.disable_virtual_style_endpoint()  # type: ignore[no-untyped-call]

    def put(self, key: str, parts: Iterable[bytes | memoryview], size: int | None = None) -> None:
        if size is None or self._needs_checksums:
            parts = list(parts)
            size = sum(len(part) for part in parts)
        with self._explained():
            if size <= LARGEST_SINGLE_PUT_BYTES:
                self._put_whole(key, parts, size, {})
                return
            reader = cast(BinaryIO, _PartsReader(parts))
            # S3 can fail to join the parts after answering 200, which minio takes for success.
            if not self._client.put_object(**self._named(key), data=reader, length=size).etag:
                raise UnavailableError(f"The server has not joined the parts of {self.url(key)}.")

    def create(self, key: str, content: bytes) -> bool:
        # minio has no conditional put. MinIO resets a connection that it has answered with 412.
        headers = {"If-None-Match": "*", "Connection": "close"}
        # After a broken connection or a 412, only a read shows whether this call wrote the object.
        with self._explained(), suppress(urllib3.exceptions.ProtocolError):
            if self._put_whole(key, [content], len(content), headers):
                return True
        existing = self.read(key)
        if existing is None:
            raise UnavailableError(f"The write of {self.url(key)} at {self._endpoint} broke off.")
        return existing.tobytes() == content

    def read(self, key: str) -> Bytes | None:
        with self._explained():
            try:
                response = self._client.get_object(**self._named(key))
            except S3Error as error:
                if error.code == "NoSuchKey":
                    return None
                raise
            try:
                return _body_of(response)
            finally:
                response.close()
                response.release_conn()

    def keys(self, folder: str) -> list[str]:
        return [key for key in self._list(folder, recursive=False) if not key.endswith("/")]

    def folders(self) -> list[str]:
        return sorted(key[:-1] for key in self._list("", recursive=False) if key.endswith("/"))

    def walk(self, folder: str) -> list[str]:
        return [key for key in self._list(folder, recursive=True) if not key.endswith("/")]

    def delete(self, key: str) -> None:
        with self._explained():
            self._client.remove_object(**self._named(key))

    def url(self, key: str = "") -> str:
        return f"s3://{self._bucket}/{self._prefix}{key}".rstrip("/")

    def _named(self, key: str) -> dict[str, Any]:
        return {"bucket_name": self._bucket, "object_name": self._prefix + key}

    def _list(self, folder: str, *, recursive: bool) -> list[str]:
        prefix = f"{self._prefix}{folder}/" if folder else self._prefix
        with self._explained():
            found = self._client.list_objects(
                bucket_name=self._bucket, prefix=prefix, recursive=recursive
            )
            # A console's "create folder" makes an empty object with the folder's own name.
            names = {str(item.object_name) for item in found} - {prefix}
        return sorted(name.removeprefix(self._prefix) for name in names)

    def _put_whole(
        self, key: str, parts: Iterable[bytes | memoryview], size: int, headers: dict[str, str]
    ) -> bool:
        """Upload an S3 object in one atomic PUT, and return whether it was written.

        It is not written if `headers` has If-None-Match and the key already exists.
        """
        # In slices, because the timeout applies to each as a whole.
        slices = (
            part[start : start + _SLICE_BYTES]
            for part in parts
            for start in range(0, len(part), _SLICE_BYTES)
        )
        can_repeat = isinstance(parts, list)
        if can_repeat:
            headers = headers | {"Content-MD5": _checksum(parts)}
        response = self._http.request(
            "PUT",
            self._client.presigned_put_object(**self._named(key), expires=_SIGNATURE_LIFE),
            body=cast(Iterable[bytes], list(slices) if can_repeat else slices),
            headers=headers | {"Content-Length": str(size)},
            retries=RETRY if can_repeat else False,
        )
        if response.status in (200, 412):
            return response.status == 200
        # Object Lock demands Content-MD5, which a stream cannot have, so stop streaming uploads.
        self._needs_checksums |= b"content-md5" in response.data.lower()
        if response.status == 413:
            raise InputError(f"Cannot write the {size:,} bytes of {self.url(key)}. {_RAISE_LIMIT}")
        if b"<Code>" in response.data:
            raise S3Error.fromxml(response)
        raise ServerError(f"it answered with HTTP status {response.status}", response.status)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        problem = f"Cannot use {self.url()} at {self._endpoint}"
        remedy = "Check AWS_ENDPOINT_URL, and that the server is up."
        try:
            yield
        except InputError:
            raise
        except S3Error as error:
            said = printable(f"{error.code} ({error.message})")
            remedy = _REMEDIES.get(error.code or "", "")
            if isinstance(self._keys, RenewedKeys) and remedy.endswith((_CHECK_KEYS, _CHECK_TOKEN)):
                self._keys.forget()
                if remedy == _CHECK_TOKEN:
                    raise UnavailableError(f"{problem}: {said}. The keys are renewed.") from None
                remedy = "The role must be allowed to list, get, put and delete there."
            if remedy:
                raise InputError(f"{problem}: {said}. {remedy}") from None
            raise UnavailableError(f"{problem}: {said}.") from None
        except urllib3.exceptions.HTTPError as error:
            # Only the cause is shown, since urllib3's own text can hold a presigned URL.
            fault = getattr(error, "reason", error)
            if not isinstance(fault, urllib3.exceptions.SSLError):
                cause = error.__cause__ if isinstance(error.__cause__, OSError) else None
                said = str(cause or type(error).__name__)
            elif "CERTIFICATE_VERIFY_FAILED" not in str(fault):
                said = f"TLS failed ({fault})"
                remedy = "For a server without TLS, begin AWS_ENDPOINT_URL with http://."
            else:
                raise InputError(
                    f"{problem}: its certificate is not trusted ({fault}). "
                    "For a private authority, set SSL_CERT_FILE."
                ) from None
            raise UnavailableError(f"{problem}: {said}. {remedy}") from None
        except MinioException as error:
            raise UnavailableError(f"{problem}: {printable(str(error), 200)}. {remedy}") from None
        except (SyntaxError, UnicodeDecodeError):
            raise UnavailableError(f"{problem}: its answer is not S3's XML. {remedy}") from None
        except ValueError as error:
            raise InputError(
                f"{problem}: {error}. Check the location, AWS_ENDPOINT_URL and AWS_REGION."
            ) from None


def _checksum(parts: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    for part in parts:
        digest.update(part)
    return base64.b64encode(digest.digest()).decode()


def _body_of(response: urllib3.BaseHTTPResponse) -> Bytes:
    """Read an S3 response's body as it is stored, without undoing any Content-Encoding."""
    if "Content-Length" not in response.headers:
        return np.frombuffer(bytearray(response.read(decode_content=False)), np.uint8)
    data, filled = allocate(int(response.headers["Content-Length"])), 0
    for piece in response.stream(_READ_BYTES, decode_content=False):
        data[filled : filled + len(piece)] = np.frombuffer(piece, np.uint8)
        filled += len(piece)
    return data


class _PartsReader:
    """A file-like object that reads several buffers in sequence, without joining them first."""

    def __init__(self, parts: Iterable[bytes | memoryview]) -> None:
        self._parts = deque(memoryview(part) for part in parts)

    def read(self, size: int) -> bytes:
        pieces = []
        while size and self._parts:
            part = self._parts.popleft()
            pieces.append(part[:size])
            if len(part) > size:
                self._parts.appendleft(part[size:])
            size -= len(pieces[-1])
        return b"".join(pieces)
