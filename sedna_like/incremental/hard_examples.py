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
from sedna_like.settings import check_count
from sedna_like.storage.folder import FolderStore
from sedna_like.weights.layout import Array

FORMAT_VERSION = 1

_SETUP = f"""
    PRAGMA journal_mode = WAL;
    -- No wait for the disk on the way to an answer. A power cut may cost the last few examples.
    PRAGMA synchronous = NORMAL;
    PRAGMA wal_autocheckpoint = 64;
    PRAGMA journal_size_limit = 0;
    CREATE TABLE IF NOT EXISTS examples (id INTEGER PRIMARY KEY AUTOINCREMENT, x BLOB, output BLOB);
    PRAGMA user_version = {FORMAT_VERSION};
"""
_USED_BYTES = """
    SELECT (page_count - freelist_count) * page_size
    FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""


class HardExamples:
    """An SQLite file of at most about `max_bytes`, in which the oldest examples make way."""

    def __init__(self, path: str | Path, max_bytes: int = 64 * 2**20) -> None:
        check_count(max_bytes, "max_bytes", 2**16, 2**50)
        self._path = Path(path).expanduser().absolute()
        self._max_bytes = max_bytes
        self._using = threading.Lock()
        with self._explained():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(self._path, check_same_thread=False)
            [version] = self._database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{self._path} has format version {version}, but this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade sedna_like."
                )
            tables = {name for [name] in self._database.execute("SELECT name FROM sqlite_master")}
            if tables and "examples" not in tables:
                raise InputError(f"{self._path} is another program's database. Name another file.")
            self._database.executescript(_SETUP)

    def add(self, rows: Any, outputs: Any) -> None:
        """Keep `rows`, each with the model's output. Give this to `JointInference` as `on_hard`."""
        examples = [(_saved(x), _saved(y)) for x, y in zip(rows, outputs, strict=True)]
        if any(len(x) + len(output) > self._max_bytes // 2 for x, output in examples):
            raise InputError(f"An example would fill most of {self._path}. Raise max_bytes.")
        with self._transaction() as database:
            for example in examples:
                needed = sum(map(len, example))
                while database.execute(_USED_BYTES).fetchone()[0] + needed > self._max_bytes:
                    database.execute(
                        "DELETE FROM examples WHERE id = (SELECT min(id) FROM examples)"
                    )
                database.execute("INSERT INTO examples (x, output) VALUES (?, ?)", example)

    def take(self, path: str | Path) -> int:
        """Move the examples to a new .npz file, as the arrays `x` and `output`. Return how many.

        With none, no file is written. Any of another shape than the oldest stay for the next call.
        """
        target = Path(path).expanduser().absolute()
        if target.suffix != ".npz" or os.path.lexists(target):
            raise InputError(f"Cannot write examples to {target}. Name a new file ending in .npz.")
        with self._transaction() as database:
            stored = database.execute("SELECT id, x, output FROM examples ORDER BY id").fetchall()
        examples = [(id, _loaded(x), _loaded(output)) for id, x, output in stored]
        if not examples:
            return 0
        shapes = [(x.shape, output.shape) for _, x, output in examples]
        alike = [each for each, shape in zip(examples, shapes, strict=True) if shape == shapes[0]]
        ids, rows, outputs = zip(*alike, strict=True)
        content = io.BytesIO()
        np.savez(content, x=np.stack(rows), output=np.stack(outputs))
        # Durable in the file before they leave the database, so that a crash loses none.
        if not FolderStore(target.parent).create(target.name, content.getvalue()):
            raise InputError(f"{target} has just been written by something else. Name another.")
        with self._transaction() as database:
            database.executemany("DELETE FROM examples WHERE id = ?", zip(ids, strict=True))
        return len(ids)

    def __len__(self) -> int:
        with self._transaction() as database:
            return int(database.execute("SELECT count(*) FROM examples").fetchone()[0])

    def close(self) -> None:
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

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


def _saved(array: Any) -> bytes:
    content = io.BytesIO()
    np.save(content, array, allow_pickle=False)
    return content.getvalue()


def _loaded(content: bytes) -> Array:
    array: Array = np.load(io.BytesIO(content), allow_pickle=False)
    return array
