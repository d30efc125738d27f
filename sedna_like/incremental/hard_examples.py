"""The newest hard examples, on the device's disk, until someone takes them for labelling."""

import io
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np

from sedna_like.errors import InputError, UnavailableError
from sedna_like.settings.checks import check_count
from sedna_like.storage.folder import FolderStore
from sedna_like.weights.layout import Array

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"SLHE")
"""SQLite's own mark of whose file it is."""

_SETTINGS = """
    PRAGMA journal_mode = WAL;
    -- No wait for the disk on the way to an answer. A power cut may cost the last few examples.
    PRAGMA synchronous = NORMAL;
    PRAGMA wal_autocheckpoint = 64;
    PRAGMA journal_size_limit = 0;
"""
# With AUTOINCREMENT no id is used twice, so `take` cannot delete an example that it has not read.
_CREATION = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS examples (id INTEGER PRIMARY KEY AUTOINCREMENT, x BLOB, output BLOB);
    PRAGMA application_id = {APPLICATION_ID};
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""
_IDENTITY = """
    SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
    FROM pragma_application_id, pragma_user_version
"""
_USED_BYTES = """
    SELECT (page_count - freelist_count) * page_size
    FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
_DROP_OLDEST = "DELETE FROM examples WHERE id = (SELECT min(id) FROM examples)"


class HardExamples:
    """Keeps the newest hard examples in an SQLite file, until they are taken for labelling.

    Several threads and processes may use one file.

    Args:
        path: The file. It is created if need be.
        max_bytes: The size at which the oldest examples make way.
    """

    def __init__(self, path: str | Path, *, max_bytes: int = 64 * 2**20) -> None:
        check_count(max_bytes, "max_bytes", 2**16, 2**50)
        self._path = Path(path).expanduser().absolute()
        self._max_bytes = max_bytes
        self._using = threading.Lock()
        with self._explained():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(self._path, check_same_thread=False)
            try:
                self._set_up()
            except BaseException:
                self._database.close()
                raise

    def add(self, rows: Any, outputs: Any) -> None:
        """Keep `rows`, each with the model's output. Give this to `JointInference` as `on_hard`."""
        try:
            pairs = zip(np.asarray(rows), np.asarray(outputs), strict=True)
            examples = [(_saved(x), _saved(output)) for x, output in pairs]
        except (TypeError, ValueError) as error:
            raise InputError(
                f"Cannot keep these examples: {error}. "
                "Give an array of numbers or text, and another with an output for each row."
            ) from error
        if any(len(x) + len(output) > self._max_bytes // 2 for x, output in examples):
            raise InputError(f"An example would fill most of {self._path}. Raise max_bytes.")
        with self._transaction() as database:
            for example in examples:
                room = self._max_bytes - sum(map(len, example))
                while database.execute(_USED_BYTES).fetchone()[0] > room:
                    if not database.execute(_DROP_OLDEST).rowcount:
                        break
                database.execute("INSERT INTO examples (x, output) VALUES (?, ?)", example)

    def take(self, path: str | Path) -> int:
        """Move the examples to a new .npz file, as the arrays `x` and `output`. Return how many.

        With none, no file is written. Any of another shape or kind than the oldest stay for the
        next call. A kill loses none, but may leave them in both places.
        """
        target = Path(path).expanduser().absolute()
        if target.suffix != ".npz" or os.path.lexists(target):
            raise InputError(f"Cannot write examples to {target}. Name a new file ending in .npz.")
        ids, content = self._packed()
        if not ids:
            return 0
        # Durable in the file before they leave the database, so that a crash loses none.
        if not FolderStore(target.parent).create(target.name, content):
            raise InputError(f"{target} has just been written by something else. Name another.")
        with self._transaction() as database:
            database.executemany("DELETE FROM examples WHERE id = ?", zip(ids, strict=True))
        return len(ids)

    def __len__(self) -> int:
        """Return how many examples are kept."""
        with self._transaction() as database:
            return int(database.execute("SELECT count(*) FROM examples").fetchone()[0])

    def close(self) -> None:
        """Close the file. The examples stay in it."""
        with self._using:
            self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _set_up(self) -> None:
        owner, version, tables = self._database.execute(_IDENTITY).fetchone()
        if owner != APPLICATION_ID and (owner or version or tables):
            raise InputError(f"{self._path} is another program's database. Name another file.")
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self._path} has format version {version}, but this release reads up to "
                f"{FORMAT_VERSION}. Upgrade sedna_like."
            )
        self._database.executescript(_SETTINGS if owner else _SETTINGS + _CREATION)

    def _packed(self) -> tuple[list[int], bytes]:
        """Return the ids of the examples that are like the oldest, and an .npz of them."""
        with self._transaction() as database:
            stored = database.execute(
                "SELECT id, x, output FROM examples ORDER BY id DESC"
            ).fetchall()
        ids: list[int] = []
        rows: list[Array] = []
        outputs: list[Array] = []
        # Each is let go once it is read, since a device has little more memory than this takes.
        while stored:
            number, *blobs = stored.pop()
            x, output = map(_loaded, blobs)
            if not ids or (_form(x), _form(output)) == (_form(rows[0]), _form(outputs[0])):
                ids.append(number)
                rows.append(x)
                outputs.append(output)
        if not ids:
            return [], b""
        x, output, content = np.stack(rows), np.stack(outputs), io.BytesIO()
        del rows, outputs
        np.savez(content, x=x, output=output)
        return ids, content.getvalue()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._using, self._explained(), self._database:
            yield self._database

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            raise UnavailableError(
                f"Cannot use {self._path}: {error}. Check the path, and its disk's free space."
            ) from error
        except sqlite3.DatabaseError as error:
            raise InputError(f"Cannot use {self._path}: {error}. Name another file.") from error


def _form(array: Array) -> tuple[tuple[int, ...], bool]:
    """Stacked with text, numbers would become text."""
    return array.shape, array.dtype.kind in "SU"


def _saved(array: Any) -> bytes:
    content = io.BytesIO()
    np.save(content, array, allow_pickle=False)
    return content.getvalue()


def _loaded(content: bytes) -> Array:
    array: Array = np.load(io.BytesIO(content), allow_pickle=False)
    return array
