"""Where stored models are: in files at a path or in S3, or in a job's rounds."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sedna_like.errors import UnavailableError
from sedna_like.storage.folder import FolderStore
from sedna_like.storage.journal import Journal
from sedna_like.storage.locations import split_location

_SUFFIXES = (".ckpt", ".h5", ".keras", ".pb", ".safetensors")


def joined(folder: str | Path, name: str) -> str:
    return f"{str(folder).rstrip('/')}/{name}" if folder else name


def target(location: str | Path, name: str) -> str:
    """Return where to save. In a folder, that is under `name`."""
    return joined(location, name) if not location or is_folder(str(location)) else str(location)


def source(location: str | Path, name: str) -> str:
    """Return where to load from. A folder may be the model itself, as a job's is."""
    inside = target(location, name)
    return inside if exists(inside) else str(location)


def local_path(location: str) -> Path | None:
    store, name = split_location(location)
    return Path(store.url(name)) if isinstance(store, FolderStore) else None


def is_folder(location: str) -> bool:
    path = local_path(location)
    return location.endswith("/") or (path is not None and path.is_dir())


def is_file(location: str) -> bool:
    """Go by the name where there is no file yet, and ask no server."""
    return location.endswith(_SUFFIXES) or Path(location).is_file()


def exists(location: str) -> bool:
    path = local_path(location)
    return bool((path and path.exists()) or _files_of(location) or is_round(location))


def is_round(location: str) -> bool:
    """Say whether this is STORE/JOB[@ROUND]."""
    store, name = split_location(location)
    job, path = name.partition("@")[0], local_path(location)
    if path is not None and not path.with_name(job or name).is_dir():
        return False
    return bool(Journal(store, job).generations())


@contextmanager
def fetched(location: str) -> Iterator[Path]:
    """Yield a path on this machine at which the model can be read."""
    if path := local_path(location):
        yield path
        return
    store, name = split_location(location)
    with tempfile.TemporaryDirectory() as folder:
        for key in _files_of(location):
            if (content := store.read(key)) is not None:
                (Path(folder) / key).write_bytes(content.data)
        yield Path(folder) / name


@contextmanager
def published(location: str) -> Iterator[Path]:
    """Yield a path to write. What was at `location` stays until the writing has succeeded."""
    store, name = split_location(location)
    path = local_path(location)
    try:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=path and path.parent) as folder:
            yield Path(folder) / name
            # Sorted, so that a checkpoint's .index comes after its .data.
            for file in sorted(entry for entry in Path(folder).rglob("*") if entry.is_file()):
                key = file.relative_to(folder).as_posix()
                if path:
                    with file.open("rb+") as written:
                        os.fsync(written.fileno())
                    file.replace(path.parent / key)
                else:
                    store.put(key, [file.read_bytes()])
    except OSError as error:
        raise UnavailableError(
            f"Cannot save {location}: {error.strerror or error}. Check the folder and its space."
        ) from error


def _files_of(location: str) -> list[str]:
    """A name may be a prefix, as of a checkpoint's NAME.index and NAME.data-00000-of-00001."""
    store, name = split_location(location)
    return [key for key in store.keys("") if key == name or key.startswith(f"{name}.")]
