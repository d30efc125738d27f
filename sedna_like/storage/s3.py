"""A store in an S3 bucket."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO, cast
from urllib.parse import urlsplit

import numpy as np
import urllib3
from minio import Minio
from minio.error import MinioException, S3Error

from sedna_like.errors import InputError, UnavailableError, printable
from sedna_like.weights.packing import Bytes, allocate

# minio's defaults would wait half an hour for a hung server. Callers do the retrying.
TIMEOUT = urllib3.Timeout(connect=10, read=30)
PART_BYTES = 16 * 2**20
LARGEST_SINGLE_PUT_BYTES = 5 * 10**9
_SLICE_BYTES = 2**18

_CHECK_KEYS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
_REMEDIES = {
    "NoSuchBucket": "Create the bucket, or correct its name.",
    "InvalidAccessKeyId": _CHECK_KEYS,
    "SignatureDoesNotMatch": _CHECK_KEYS,
    "AccessDenied": f"The keys must be allowed to list, get, put and delete there. {_CHECK_KEYS}",
    "AuthorizationHeaderMalformed": "Set AWS_REGION to the bucket's region.",
    "PermanentRedirect": "Set AWS_REGION to the bucket's region.",
    "RequestTimeTooSkewed": "Set this machine's clock.",
}


class S3Store:
    def __init__(self, bucket: str, prefix: str) -> None:
        self._bucket = bucket
        self._prefix = "".join(f"{part}/" for part in prefix.split("/") if part)
        endpoint = _variable("AWS_ENDPOINT_URL", "S3_ENDPOINT_URL") or "s3.amazonaws.com"
        url = urlsplit(endpoint if "://" in endpoint else f"https://{endpoint}")
        self._endpoint = url.netloc.rpartition("@")[2]
        # OpenSSL reads SSL_CERT_FILE by itself.
        self._http = urllib3.PoolManager(timeout=TIMEOUT, retries=False, maxsize=4)
        # Keys come from the environment alone, so no metadata service is ever asked.
        access_key = _variable("AWS_ACCESS_KEY_ID", "ACCESS_KEY_ID")
        secret_key = _variable("AWS_SECRET_ACCESS_KEY", "SECRET_ACCESS_KEY")
        if not (access_key and secret_key):
            raise InputError(
                f"Cannot use {self.url()} without keys. Set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, and AWS_ENDPOINT_URL for a server other than Amazon's."
            )
        with self._explained():
            self._client = Minio(
                endpoint=self._endpoint,
                access_key=access_key,
                secret_key=secret_key,
                session_token=_variable("AWS_SESSION_TOKEN"),
                secure=url.scheme != "http",
                region=_variable("AWS_REGION", "AWS_DEFAULT_REGION"),
                http_client=self._http,
            )

    def put(self, key: str, parts: Iterable[bytes | memoryview], size: int | None = None) -> None:
        if size is None:
            parts = list(parts)
            size = sum(len(part) for part in parts)
        with self._explained():
            if size <= LARGEST_SINGLE_PUT_BYTES:
                self._put_whole(key, parts, size, {})
            else:
                reader = cast(BinaryIO, _PartsReader(parts))
                self._client.put_object(
                    self._bucket, self._prefix + key, reader, size, part_size=PART_BYTES
                )

    def create(self, key: str, content: bytes) -> bool:
        with self._explained():
            # minio has no conditional put. MinIO resets a connection that it has answered with 412.
            if self._put_whole(
                key, [content], len(content), {"If-None-Match": "*", "Connection": "close"}
            ):
                return True
        existing = self.read(key)
        return existing is not None and existing.tobytes() == content

    def read(self, key: str) -> Bytes | None:
        with self._explained():
            try:
                response = self._client.get_object(self._bucket, self._prefix + key)
            except S3Error as error:
                if error.code == "NoSuchKey":
                    return None
                raise
            try:
                data, filled = allocate(int(response.headers["Content-Length"])), 0
                for piece in response.stream(PART_BYTES):
                    data[filled : filled + len(piece)] = np.frombuffer(piece, np.uint8)
                    filled += len(piece)
                return data
            finally:
                response.close()
                response.release_conn()

    def keys(self, folder: str) -> list[str]:
        return self._list(folder, recursive=False)

    def walk(self, folder: str) -> list[str]:
        return self._list(folder, recursive=True)

    def _list(self, folder: str, *, recursive: bool) -> list[str]:
        prefix = f"{self._prefix}{folder}/" if folder else self._prefix
        with self._explained():
            found = self._client.list_objects(self._bucket, prefix, recursive)
            names = [str(item.object_name) for item in found if not item.is_dir]
        return sorted(name.removeprefix(self._prefix) for name in names)

    def delete(self, key: str) -> None:
        with self._explained():
            self._client.remove_object(self._bucket, self._prefix + key)

    def url(self, key: str = "") -> str:
        return f"s3://{self._bucket}/{self._prefix}{key}".rstrip("/")

    def _put_whole(
        self, key: str, parts: Iterable[bytes | memoryview], size: int, headers: dict[str, str]
    ) -> bool:
        """Send one request, which leaves nothing behind if it is cut. Say if its condition held."""
        # In slices, because the timeout applies to each as a whole.
        slices = (
            part[start : start + _SLICE_BYTES]
            for part in parts
            for start in range(0, len(part), _SLICE_BYTES)
        )
        response = self._http.request(
            "PUT",
            self._client.presigned_put_object(self._bucket, self._prefix + key),
            body=cast(Iterator[bytes], slices),
            headers=headers | {"Content-Length": str(size)},
        )
        if response.status not in (200, 412):
            raise S3Error.fromxml(response)
        return response.status == 200

    @contextmanager
    def _explained(self) -> Iterator[None]:
        problem = f"Cannot use {self.url()} at {self._endpoint}"
        try:
            yield
        except S3Error as error:
            said = printable(f"{error.code} ({error.message})")
            if error.code in _REMEDIES:
                raise InputError(f"{problem}: {said}. {_REMEDIES[error.code]}") from None
            raise UnavailableError(f"{problem}: {said}.") from None
        except urllib3.exceptions.SSLError as error:
            if "CERTIFICATE_VERIFY_FAILED" not in str(error):
                raise UnavailableError(f"{problem}: TLS failed ({error}).") from None
            raise InputError(
                f"{problem}: its certificate is not trusted ({error}). "
                "For a private authority, set SSL_CERT_FILE."
            ) from None
        except (urllib3.exceptions.HTTPError, MinioException, SyntaxError) as error:
            # urllib3's own text can hold a presigned URL. SyntaxError is an answer that is not XML.
            cause = error.__cause__ if isinstance(error.__cause__, OSError) else None
            raise UnavailableError(
                f"{problem}: {cause or type(error).__name__}. "
                "Check AWS_ENDPOINT_URL, and that the server is up."
            ) from None
        except ValueError as error:
            raise InputError(f"{problem}: {error}. Write s3://bucket/prefix.") from None


def _variable(*names: str) -> str | None:
    return next((os.environ[name] for name in names if os.environ.get(name)), None)


class _PartsReader:
    """Reads several buffers as one file, without joining them."""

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
