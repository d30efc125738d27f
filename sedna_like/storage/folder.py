"""A store in a folder."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from sedna_like.durable import DRAFT_PREFIX, write_file
from sedna_like.errors import InputError, UnavailableError
from sedna_like.weights.packing import Bytes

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
    """A `Store` whose keys are paths below a folder."""

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()

    def put(self, key: str, parts: Iterable[bytes | memoryview], size: int | None = None) -> None:
        with self._explained():
            write_file(self.root / key, parts)

    def create(self, key: str, content: bytes) -> bool:
        path = self.root / key
        with self._explained():
            try:
                write_file(path, [content], overwrite=False)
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
    """Say whether this is a link to a folder on the way to it, which a walk would never leave."""
    return folder.is_symlink() and folder.resolve() in map(Path.resolve, folder.parents)


def _raise_unless_absent(error: OSError) -> None:
    """os.walk would pass over a folder that it cannot read, and its files would go missing."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error
