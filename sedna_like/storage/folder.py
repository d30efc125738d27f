"""A store in a folder."""

import errno
import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from sedna_like.errors import InputError, UnavailableError
from sedna_like.weights.packing import Bytes

_SYNC_EVERY_BYTES = 2**24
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


class FolderStore:
    def __init__(self, root: Path) -> None:
        self._root = root.absolute()

    def put(self, key: str, parts: Iterable[bytes | memoryview], size: int | None = None) -> None:
        path = self._root / key
        with self._explained():
            _write(path, parts)
            _sync_folder(path.parent)

    def create(self, key: str, content: bytes) -> bool:
        path = self._root / key
        draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}.draft")
        with self._explained():
            _write(draft, [content])
            try:
                # Unlike a rename, a link never replaces what is there.
                os.link(draft, path)
            except FileExistsError:
                if path.read_bytes() != content:
                    return False
            finally:
                draft.unlink(missing_ok=True)
            _sync_folder(path.parent)
            return True

    def read(self, key: str) -> Bytes | None:
        with self._explained():
            try:
                return np.fromfile(self._root / key, np.uint8)
            except (FileNotFoundError, IsADirectoryError):
                return None

    def keys(self, folder: str) -> list[str]:
        names = self._names_in(folder, os.DirEntry.is_file)
        return [f"{folder}/{name}" for name in names] if folder else names

    def folders(self) -> list[str]:
        return self._names_in("", os.DirEntry.is_dir)

    def walk(self, folder: str) -> list[str]:
        with self._explained():
            found = os.walk(self._root / folder, onerror=_raise_unless_absent, followlinks=True)
            paths = [Path(parent, name) for parent, _, names in found for name in names]
        return sorted(path.relative_to(self._root).as_posix() for path in paths)

    def delete(self, key: str) -> None:
        with self._explained():
            (self._root / key).unlink(missing_ok=True)

    def url(self, key: str = "") -> str:
        return str(self._root / key)

    def _names_in(self, folder: str, wanted: Callable[[os.DirEntry[str]], bool]) -> list[str]:
        with self._explained():
            try:
                with os.scandir(self._root / folder) as entries:
                    return sorted(entry.name for entry in entries if wanted(entry))
            except FileNotFoundError:
                return []

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = f"Cannot use the folder {self._root}: {error.strerror or error}."
            if error.errno in _LASTING:
                raise InputError(
                    f"{problem} Give a folder that this user can write, on a file system with "
                    "hard links."
                ) from error
            raise UnavailableError(f"{problem} Check its disk and free space.") from error


def _raise_unless_absent(error: OSError) -> None:
    """os.walk would pass over a folder that it cannot read, and its files would go missing."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


def _write(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    _make_folder(path.parent)
    try:
        with path.open("wb") as file:
            synced = 0
            for part in parts:
                # The disk works on what is written while the next parts are produced.
                if file.tell() - synced >= _SYNC_EVERY_BYTES:
                    synced = _sync(file)
                file.write(part)
            _sync(file)
    except OSError:
        # On a full disk, half a file would keep the next attempt from succeeding.
        path.unlink(missing_ok=True)
        raise


def _sync(file: BinaryIO) -> int:
    file.flush()
    os.fsync(file.fileno())
    return file.tell()


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    """A new file survives a power cut only once its folder's entry does."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
