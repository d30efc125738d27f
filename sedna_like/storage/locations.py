"""From a path or a URL to the store that it names."""

import logging
import re
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from sedna_like.durable import DRAFT_PREFIX, is_full
from sedna_like.errors import InputError, SednaLikeError
from sedna_like.storage.folder import FolderStore
from sedna_like.storage.store import Store

logger = logging.getLogger(__name__)

_BROKEN_URL = re.compile(r"s3:|[a-z]{2,}:[/\\]", re.IGNORECASE)


def open_store(location: str | Path) -> Store:
    """Return the store at a folder, file:// or s3://. Nothing is contacted or created yet."""
    scheme, separator, rest = str(location).partition("://")
    if not separator:
        return FolderStore(_as_path(location))
    if scheme == "file" and urlsplit(str(location)).netloc in ("", "localhost"):
        return FolderStore(Path(url2pathname(urlsplit(str(location)).path)))
    if scheme == "s3":
        from sedna_like.storage.s3 import S3Store  # minio is slow to import

        bucket, _, prefix = rest.partition("/")
        return S3Store(bucket, prefix)
    raise InputError(
        f"A location that starts with {scheme}:// cannot be opened. "
        "Give a path, file:///absolute/path or s3://bucket/prefix."
    )


def split_location(location: str | Path) -> tuple[Store, str]:
    """Return the store that holds the file or folder at `location`, and its key there."""
    if "://" not in str(location):
        path = _as_path(location).absolute()
        return open_store(path.parent), path.name
    scheme, _, rest = str(location).partition("://")
    parent, _, name = rest.rstrip("/").rpartition("/")
    return open_store(f"{scheme}://{parent}/"), name


def check_writable(location: str | Path, flag: str) -> None:
    """Refuse a `flag` whose file could not be written later. A full disk may still be cleared."""
    store, _ = split_location(location)
    probe = f"{DRAFT_PREFIX}probe"
    try:
        store.put(probe, [b""])
        store.delete(probe)
    except SednaLikeError as error:
        if not is_full(error):
            raise InputError(f"{flag} cannot be written. {error}") from error
        logger.warning("The disk of %s is full. %s", flag, error)


def _as_path(location: str | Path) -> Path:
    # pathlib makes this of a URL, and the rounds would stay on the local disk unnoticed.
    if match := _BROKEN_URL.match(str(location)):
        raise InputError(
            f"The location starts with '{match[0]}', like a URL that has lost a slash. "
            "Write s3://bucket/prefix, in Python as a str and not as a Path."
        )
    return Path(location).expanduser()
