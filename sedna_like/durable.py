"""Write local files so that a crash leaves either the whole new file or the old one.

Each write goes to a temporary file (a draft) beside its target, which is synced and then renamed.
A writer locks its draft, so an unlocked draft was left by a killed process, and is removed.
"""

import errno
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import BinaryIO

from sedna_like.errors import UnavailableError

if sys.platform != "win32":
    import fcntl

DRAFT_PREFIX = ".sedna-like-draft-"

_FOLDER_SUFFIX = ".folder"
_SYNC_EVERY_BYTES = 2**24
_REPLACE_PAUSES_SECONDS = tuple(0.01 * 2**attempt for attempt in range(10))
_CLOSED_DRAFT_SECONDS = 60
"""On Windows, the age after which a closed draft cannot be one that its writer is still moving."""
_FULL = (*map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)), "XMinioStorageFull")


class DiskFullError(UnavailableError):
    """A write failed because the disk is full. It is worth repeating once there is room."""

    shareable = "The site's disk is full."


def is_full(error: BaseException | None) -> bool:
    """Return whether `error`, or one of its causes, reports a full disk.

    It reads the message, because libraries keep the system's text and drop its error number.
    """
    return error is not None and (any(s in str(error) for s in _FULL) or is_full(error.__cause__))


def write_file(
    path: Path, parts: Iterable[bytes | memoryview], *, overwrite: bool = True, mode: int = 0o666
) -> None:
    """Write `parts` to `path` as one file, atomically, and flush it to disk.

    Without `overwrite`, raise `FileExistsError` if the file exists.
    """
    with _draft_in(path.parent, mode) as (draft, file):
        unsynced = 0
        for part in parts:
            # The disk works on what is written while the next parts are produced.
            if unsynced >= _SYNC_EVERY_BYTES:
                os.fsync(file.fileno())
                unsynced = 0
            unsynced += file.write(part)
        file.flush()
        _flush(file.fileno())
        if sys.platform == "win32":
            file.close()  # an open file cannot be moved there
        try:
            (_replace if overwrite else _link)(draft, path)
        finally:
            # Also if the file was there: its writer may have been killed just before this.
            _sync(path.parent)


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a library to save to, and then move the result to `path`.

    What the library writes beside it, such as a checkpoint's NAME.index, is moved too.
    """
    with _draft_in(path.parent, 0o666) as (draft, _):
        folder = draft.with_suffix(_FOLDER_SUFFIX)
        try:
            folder.mkdir()
            yield folder / path.name
            for entry in folder.rglob("*"):
                _sync(entry)
            _move_into(path.parent, folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _replace(source: Path, target: Path) -> None:
    """Rename `source` over `target`. Windows refuses while a scanner or a reader has one open."""
    for pause in _REPLACE_PAUSES_SECONDS if sys.platform == "win32" else ():
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    source.replace(target)


def _link(draft: Path, path: Path) -> None:
    """Give a finished temporary file its final name by a hard link, or raise if that name exists.

    Unlike a rename, a link never replaces what is there.
    """
    try:
        os.link(draft, path)
    except OSError as error:
        # How exFAT and some SMB shares say it. Callers would take these for an outage.
        if error.errno in (errno.EINVAL, errno.ENOSYS):
            raise OSError(errno.ENOTSUP, "it has no hard links") from error
        raise


def _make_folder(folder: Path, mode: int) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent, mode)
        folder.mkdir(mode, exist_ok=True)
        _sync(folder.parent)


def _move_into(target: Path, source: Path) -> None:
    # Sorted, so that a checkpoint's .index comes after its .data.
    for entry in sorted(source.iterdir()):
        if entry.is_dir() and (target / entry.name).is_dir():
            _move_into(target / entry.name, entry)
        else:
            _replace(entry, target / entry.name)
    _sync(target)


@contextmanager
def _draft_in(folder: Path, mode: int) -> Iterator[tuple[Path, BinaryIO]]:
    """Yield the path and handle of a new, locked temporary file in `folder`, and then remove it."""
    # The names of private files can reveal data, so their folders are private too.
    _make_folder(folder, 0o777 if mode & 0o077 else 0o700)
    _remove_abandoned_drafts(folder)
    while True:
        draft = folder / f"{DRAFT_PREFIX}{secrets.token_hex(8)}"
        try:
            with open(draft, "xb", opener=partial(os.open, mode=mode)) as file:
                _lock(file, wait=True)
                # Otherwise another process has taken it for abandoned, just before the lock.
                if draft.exists():
                    yield draft, file
                    return
        finally:
            with suppress(OSError):
                draft.unlink()


# Once for each folder is enough, since a new process follows every kill.
@lru_cache(maxsize=1024)
def _remove_abandoned_drafts(folder: Path) -> None:
    for draft in folder.glob(f"{DRAFT_PREFIX}*"):
        contents = draft.with_suffix(_FOLDER_SUFFIX)
        with suppress(OSError):
            if sys.platform == "win32":
                # In place of a lock: there, a file that its writer has open cannot be deleted.
                if time.time() - draft.stat().st_mtime > _CLOSED_DRAFT_SECONDS:
                    draft.unlink()
                    shutil.rmtree(contents, ignore_errors=True)
            else:
                with draft.open("r+b") as file:
                    if _lock(file, wait=False):
                        shutil.rmtree(contents, ignore_errors=True)
                        draft.unlink()


def _lock(file: BinaryIO, *, wait: bool) -> bool:
    """Lock `file` exclusively, and return whether that succeeded.

    On a system without file locks this is always False. Another process's temporary file is then
    never taken for abandoned and deleted.
    """
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            return True
    return False


def _flush(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":
        # There, fsync leaves the data in the drive's cache. Network shares lack this call.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _sync(path: Path) -> None:
    """Flush a file or a folder to disk.

    A new file survives a power cut only once the folder that lists it has been flushed too.
    """
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        _flush(descriptor)
    finally:
        os.close(descriptor)
