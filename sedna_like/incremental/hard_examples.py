"""The newest hard examples, on the device's disk, until someone takes them for labelling."""

import io
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from sedna_like.data import ImageFormat, Schema
from sedna_like.data.frames import as_frames, picture_of, resized
from sedna_like.errors import InputError, UnavailableError
from sedna_like.incremental.labelling import Example, ExampleDetails, as_npz, as_png
from sedna_like.models.classes import Classes
from sedna_like.settings.checks import check_count
from sedna_like.storage.folder import FolderStore
from sedna_like.weights.layout import Array

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"SLHE")
"""SQLite's own mark of whose file it is."""
FEWEST_FRAMES = 32
"""Frames so large that fewer would fit in the file are kept at the model's size."""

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
_HAS_DETAILS = "SELECT count(*) FROM pragma_table_info('examples') WHERE name = 'details'"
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

    def add(
        self,
        rows: Any,
        outputs: Any,
        *,
        ids: Any = None,
        version: int = 0,
        schema: Schema | None = None,
        _is_logit: bool = False,
    ) -> None:
        """Keep `rows`, with their outputs and the time. This suits `JointInference`'s `on_hard`.

        Args:
            rows: An array of numbers or text. With the schema of images, they may be paths too.
            outputs: The answer to each.
            ids: The caller's own id for each, which is kept as text.
            version: The version of the model that found them hard.
            schema: That model's. Its images can be taken as PNG files, sorted by class.
        """
        schema, now = schema or Schema(), datetime.now(UTC)
        frames = as_frames(rows) if schema.images else None
        format = None if frames is None else schema.images
        try:
            outputs = np.asarray(outputs)
            # Only the edge, which has the model, can tell whether a single 0.3 is a logit.
            numbers = Classes(schema.classes, _is_logit).numbers(outputs)
            guesses = [(*schema.classes, "")[number] for number in numbers]
            names = [""] * len(outputs) if ids is None else map(str, ids)
            examples = []
            for x, output, guess, name in zip(
                np.asarray(rows) if frames is None else frames, outputs, guesses, names, strict=True
            ):
                details = ExampleDetails(
                    time=now, version=int(version), id=name, guess=guess, images=format
                )
                x = self._pixels(x, format) if format else x
                examples.append((_saved(x), _saved(output), msgspec.json.encode(details)))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"Cannot keep these examples: {error}. "
                "Give an array of numbers or text, and another with an output for each row."
            ) from error
        if any(sum(map(len, example)) > self._max_bytes // 2 for example in examples):
            raise InputError(f"An example would fill most of {self._path}. Raise max_bytes.")
        with self._transaction() as database:
            for example in examples:
                room = self._max_bytes - sum(map(len, example))
                while database.execute(_USED_BYTES).fetchone()[0] > room:
                    if not database.execute(_DROP_OLDEST).rowcount:
                        break
                database.execute(
                    "INSERT INTO examples (x, output, details) VALUES (?, ?, ?)", example
                )

    def take(self, path: str | Path) -> int:
        """Move the examples out for labelling, and return how many. With none, nothing is written.

        A kill loses none, but may leave them in both places.

        Args:
            path: A new .npz file, which gets the arrays `x`, `output`, `time`, `version` and `id`.
                Examples of another shape or kind than the oldest stay for the next call. Or, for
                images, a folder, which gets CLASS/NAME.png by the class that each was given.
        """
        target = Path(path).expanduser().absolute()
        is_folder = target.is_dir() or not (target.suffix or os.path.lexists(target))
        if not is_folder and (target.suffix != ".npz" or os.path.lexists(target)):
            raise InputError(
                f"Cannot write examples to {target}. Name a new file ending in .npz, or a folder."
            )
        # They are durable in their files before they leave the database, so a crash loses none.
        ids = self._write_images(target) if is_folder else self._write_npz(target)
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
        # An earlier release names its columns, so it can go on using a file that has one more.
        with self._database as database:
            if not database.execute(_HAS_DETAILS).fetchone()[0]:
                database.execute("BEGIN IMMEDIATE")
                if not database.execute(_HAS_DETAILS).fetchone()[0]:
                    database.execute("ALTER TABLE examples ADD COLUMN details BLOB")

    def _pixels(self, frame: Any, format: ImageFormat) -> Array:
        """A person labels best at the frame's own size, so it is kept if there is room."""
        if not isinstance(frame, np.ndarray):
            picture = picture_of(frame, format)
            is_plain = picture.mode in ("L", "RGB") or picture.mode.startswith("I;16")
            frame = np.asarray(picture if is_plain else picture.convert("RGBA").convert("RGB"))
        is_large = frame.nbytes > self._max_bytes // FEWEST_FRAMES
        pixels: Array = resized(frame[np.newaxis], format)[0] if is_large else frame
        return pixels

    def _examples(self) -> Iterator[tuple[int, Example]]:
        """Yield them oldest first, with their ids."""
        with self._transaction() as database:
            stored = database.execute(
                "SELECT id, x, output, details FROM examples ORDER BY id DESC"
            ).fetchall()
        # Each is let go once it is read, since a device has little more memory than this takes.
        while stored:
            number, x, output, details = stored.pop()
            known = msgspec.json.decode(details or b"{}", type=ExampleDetails)
            yield number, Example(_loaded(x), _loaded(output), known)

    def _write_npz(self, target: Path) -> list[int]:
        ids: list[int] = []
        alike: list[Example] = []
        for number, example in self._examples():
            if not ids or _form(example) == _form(alike[0]):
                ids.append(number)
                alike.append(example)
        if ids and not FolderStore(target.parent).create(target.name, as_npz(alike)):
            raise InputError(f"{target} has just been written by something else. Name another.")
        return ids

    def _write_images(self, target: Path) -> list[int]:
        ids, others, folder = [], 0, FolderStore(target)
        for number, example in self._examples():
            if format := example.details.images:
                # A file of this name is this example, from a `take` that was killed.
                folder.create(*as_png(example, number, format))
                ids.append(number)
            else:
                others += 1
        if others and not ids:
            raise InputError(
                f"The examples in {self._path} are not known to be images, so they cannot go to "
                "a folder. Name a new file ending in .npz."
            )
        return ids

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


def _form(example: Example) -> object:
    """Stacked with text, numbers would become text, and with floats, uint8 would lose its scale."""
    x, output, details = example
    kinds = x.dtype if details.images else x.dtype.kind in "SU", output.dtype.kind in "SU"
    return x.shape, output.shape, kinds


def _saved(array: Any) -> bytes:
    content = io.BytesIO()
    np.save(content, array, allow_pickle=False)
    return content.getvalue()


def _loaded(content: bytes) -> Array:
    array: Array = np.load(io.BytesIO(content), allow_pickle=False)
    return array
