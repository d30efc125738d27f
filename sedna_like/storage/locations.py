"""From a path or a URL to the store that it names."""

from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from sedna_like.errors import InputError
from sedna_like.storage.folder import FolderStore
from sedna_like.storage.store import Store


def open_store(location: str | Path) -> Store:
    """Return the store at a folder, file:// or s3://. Nothing is contacted or created yet."""
    scheme, separator, rest = str(location).partition("://")
    if not separator:
        return FolderStore(Path(location).expanduser())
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
        path = Path(location).expanduser().absolute()
        return open_store(path.parent), path.name
    parent, _, name = str(location).rstrip("/").rpartition("/")
    return open_store(f"{parent}/"), name
