"""The `Store` interface, the store in a folder, and how a path or URL is opened as a store."""

import errno
import logging
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol
from urllib.parse import urlsplit

import numpy as np

from sedna_like.durable import DRAFT_PREFIX, is_full, write_file
from sedna_like.errors import InputError, SednaLikeError, SetupError, UnavailableError
from sedna_like.weights.packing import Bytes

logger = logging.getLogger(__name__)

_BROKEN_URL = re.compile(r"s3:|[a-z]{2,}:[/\\]", re.IGNORECASE)
_LASTING = {
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOTDIR,
    errno.EEXIST,
    errno.ENOTSUP,
    errno.ENAMETOOLONG,
    errno.ELOOP,
}
"""The errno values of file system errors that a retry would not fix, such as a denied access."""


class Store(Protocol):
    """The interface of an object store, such as a folder or an S3 bucket, with '/'-separated keys.

    A write that has returned is durable. Every method raises `UnavailableError` for a temporary
    failure (down, hung, full), and `InputError` for a permanent one (no bucket, access denied).
    """

    def put(self, key: str, parts: Iterable[bytes | memoryview], size: int | None = None) -> None:
        """Write the concatenated `parts` as the object under `key`, atomically.

        Readers see either the whole new object or the previous one. If the total `size` in bytes is
        given, the parts can be streamed as the iterable produces them.
        """

    def create(self, key: str, content: bytes) -> bool:
        """Write a small object under `key` atomically, unless that key already exists.

        Return whether the stored object equals `content`, whoever wrote it. So it is safe to repeat
        a call that succeeded but whose reply was lost.
        """

    def read(self, key: str) -> Bytes | None:
        """Return the bytes stored under `key`, or None if there is no such object."""

    def keys(self, folder: str) -> list[str]:
        """Return the keys directly inside `folder`, sorted."""

    def folders(self) -> list[str]:
        """Return the names of the store's top-level folders, sorted."""

    def walk(self, folder: str) -> list[str]:
        """Return the keys at any depth inside `folder`, sorted."""

    def delete(self, key: str) -> None:
        """Remove an object, if it exists."""

    def url(self, key: str = "") -> str:
        """Return the full file path or s3:// URL of the object that is stored under `key`."""


def check_conditional_writes(store: Store, folder: str, *, needs_delete: bool = True) -> None:
    """Raise unless the store supports create-if-absent, which keeps two writers from colliding.

    The check creates a small test object, tries to create it again, and deletes it. If
    `needs_delete` is False, it is no error when the store's credentials do not allow the deletion.
    """
    key = f"{folder}/probe-{secrets.token_hex(8)}.draft"
    store.create(key, b"first")
    is_overwritten = store.create(key, b"second")
    with suppress(*() if needs_delete else (InputError,)):
        store.delete(key)
    if is_overwritten:
        raise InputError(
            f"{store.url()} ignores conditional writes (If-None-Match), as Google Cloud Storage "
            "does, so two writers could overwrite each other's rounds or versions. Use a folder, "
            "or a server that honours them, such as Amazon S3 or MinIO."
        )


def folders_with(store: Store, part: str, key: re.Pattern[str]) -> list[str]:
    """List a store's top-level folders whose subfolder `part` has a key that matches `key`.

    `key` is a regular expression. This finds the names of the jobs in a checkpoint store, or of the
    models in a model store.
    """
    found = []
    for name in store.folders():
        # The store's folder or bucket may also hold folders that this user may not read.
        with suppress(InputError):
            if any(map(key.search, store.keys(f"{name}/{part}"))):
                found.append(name)
    return found


def open_store(location: str | Path) -> Store:
    """Return the store at a folder, file:// or s3://. Nothing is contacted or created yet."""
    scheme, separator, rest = str(location).partition("://")
    if not separator:
        return FolderStore(_as_path(location))
    if scheme == "file" and urlsplit(str(location)).netloc in ("", "localhost"):
        from urllib.request import url2pathname  # It is slow to import.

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
    """Raise `SetupError` if no file can be written at the output path or URL `location`.

    A full disk is only logged as a warning. `flag` is the setting's name, for the message.
    """
    store, _ = split_location(location)
    probe = f"{DRAFT_PREFIX}probe"
    try:
        store.put(probe, [b""])
        store.delete(probe)
    except SednaLikeError as error:
        if not is_full(error):
            raise SetupError(f"{flag} cannot be written. {error}") from error
        logger.warning("The disk of %s is full. %s", flag, error)


def _as_path(location: str | Path) -> Path:
    # pathlib turns s3://x into s3:/x, and the rounds would stay on the local disk unnoticed.
    if match := _BROKEN_URL.match(str(location)):
        raise InputError(
            f"The location starts with '{match[0]}', like a URL that has lost a slash. "
            "Write s3://bucket/prefix, in Python as a str and not as a Path."
        )
    return Path(location).expanduser()


class FolderStore:
    """A `Store` whose keys are paths below a folder.

    With `is_private`, only their owner can read the files and folders that it creates.
    """

    def __init__(self, root: Path, *, is_private: bool = False) -> None:
        self.root = root.absolute()
        self._mode = 0o600 if is_private else 0o666

    def put(self, key: str, parts: Iterable[bytes | memoryview], size: int | None = None) -> None:
        with self._explained():
            write_file(self.root / key, parts, mode=self._mode)

    def create(self, key: str, content: bytes) -> bool:
        path = self.root / key
        with self._explained():
            try:
                write_file(path, [content], overwrite=False, mode=self._mode)
            except FileExistsError:
                if not path.is_file():
                    raise
                return path.read_bytes() == content
            return True

    def read(self, key: str) -> Bytes | None:
        with self._explained():
            try:
                return np.fromfile(self.root / key, np.uint8)
            except (FileNotFoundError, IsADirectoryError):
                return None

    def keys(self, folder: str) -> list[str]:
        names = self._names_in(folder, os.DirEntry.is_file)
        return [f"{folder}/{name}" for name in names] if folder else names

    def folders(self) -> list[str]:
        return self._names_in("", os.DirEntry.is_dir)

    def walk(self, folder: str) -> list[str]:
        with self._explained():
            found = os.walk(self.root / folder, onerror=_raise_unless_absent, followlinks=True)
            paths = []
            for parent, folders, names in found:
                folders[:] = [name for name in folders if not _leads_back(Path(parent, name))]
                paths += [Path(parent, name) for name in names]
        keys = (path.relative_to(self.root).as_posix() for path in paths)
        return sorted(key for key in keys if DRAFT_PREFIX not in key)

    def delete(self, key: str) -> None:
        with self._explained():
            (self.root / key).unlink(missing_ok=True)

    def url(self, key: str = "") -> str:
        return str(self.root / key)

    def _names_in(self, folder: str, wanted: Callable[[os.DirEntry[str]], bool]) -> list[str]:
        with self._explained():
            try:
                with os.scandir(self.root / folder) as entries:
                    names = (entry.name for entry in entries if wanted(entry))
                    return sorted(name for name in names if not name.startswith(DRAFT_PREFIX))
            except FileNotFoundError:
                return []

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = f"Cannot use the folder {self.root}: {error.strerror or error}."
            if error.errno in _LASTING:
                raise InputError(
                    f"{problem} Give a folder that this user can write, on a file system with "
                    "hard links."
                ) from error
            raise UnavailableError(f"{problem} Check its disk and free space.") from error


def _leads_back(folder: Path) -> bool:
    """Return whether `folder` is a link to one of its own parents, which a walk would loop in."""
    return folder.is_symlink() and folder.resolve() in map(Path.resolve, folder.parents)


def _raise_unless_absent(error: OSError) -> None:
    """Raise the error of an unreadable folder, which os.walk would otherwise skip silently."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error
