"""Keep the inputs that a model was unsure of (hard examples) on disk, and export them to label."""

import io
import os
import re
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from sedna_like.catalog.versions import OutputKind
from sedna_like.data import ImageFormat, Schema
from sedna_like.data.images import as_frames, picture_of, resized
from sedna_like.errors import InputError, UnavailableError
from sedna_like.loading import import_extra
from sedna_like.models.outputs import Classes
from sedna_like.settings.checks import check_count
from sedna_like.storage.records import check_version
from sedna_like.storage.store import FolderStore
from sedna_like.weights.layout import Array

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"SLHE")
"""The SQLite `application_id` that marks a database file as one written by `HardExamples`."""
FEWEST_FRAMES = 32
"""The number of full-size images that the database of uncertain inputs should have room for.

An image larger than the database's `max_bytes` divided by this number is scaled down to the model's
input size before it is stored.
"""

UNSORTED = "unsorted"
"""The name of the fallback subfolder when hard examples are exported as images, by class.

An image goes there if its predicted class is unknown, or cannot be used as a folder name.
"""
_OWNER_ONLY = 0o600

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


@dataclass(frozen=True, kw_only=True)
class _Details:
    """The metadata of a stored hard example: its time, model version, id and predicted class.

    Every field has a default, because a file may hold examples without metadata.
    """

    time: datetime | None = None
    version: int = 0
    id: str = ""
    guess: str = ""
    """The name of the class that the model predicted for the example, or "" if unknown."""
    images: ImageFormat | None = None


class _Example(NamedTuple):
    """A stored hard example: the input row, the model's output for it, and its metadata."""

    x: Array
    output: Array
    details: _Details


class HardExamples:
    """An SQLite file of the newest inputs that a model was unsure of, kept for labelling.

    Several threads and processes may use one file.

    Args:
        path: The file. If it does not exist, it is created for its owner alone.
        max_bytes: The size of the file at which the oldest examples are deleted to make room.
    """

    def __init__(self, path: str | Path, *, max_bytes: int = 64 * 2**20) -> None:
        check_count(max_bytes, "max_bytes", 2**16, 2**50)
        self._path = Path(path).expanduser().absolute()
        self._max_bytes = max_bytes
        self._using = threading.Lock()
        with self._explained():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            # SQLite gives its -wal and -shm files the permissions of the database.
            with suppress(FileExistsError):
                self._path.touch(_OWNER_ONLY, exist_ok=False)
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
        _output_kind: OutputKind = OutputKind.SCORES,
    ) -> None:
        """Store inputs that a model was unsure of, with the model's outputs and the current time.

        This method can be passed to `JointInference` as its `on_hard` callback.

        Args:
            rows: The inputs, as an array of numbers or text. If `schema` describes images, they may
                also be the paths of image files.
            outputs: The model's output for each row.
            ids: The caller's own id for each row, which is stored as text.
            version: The version number of the model that was unsure of the rows.
            schema: That model's data schema. If it describes images, `take` can export the rows as
                PNG files, in a folder for each predicted class.
        """
        schema, now = schema or Schema(), datetime.now(UTC)
        frames = as_frames(rows) if schema.images else None
        format = None if frames is None else schema.images
        try:
            outputs = np.asarray(outputs)
            # Only the edge, which has the model, can tell whether a single 0.3 is a logit.
            numbers = Classes(schema.classes, _output_kind).numbers(outputs)
            guesses = [(*schema.classes, "")[number] for number in numbers]
            names = [""] * len(outputs) if ids is None else map(str, ids)
            examples = []
            for x, output, guess, name in zip(
                np.asarray(rows) if frames is None else frames, outputs, guesses, names, strict=True
            ):
                details = _Details(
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
        """Export the stored examples to files for labelling, delete them, and return their number.

        If there are no examples, nothing is written. Only the current user can read the new files.
        If the process is killed, no example is lost, but some may be both exported and still
        stored.

        Args:
            path: A new .npz file, which gets the arrays `x`, `output`, `time`, `version` and `id`.
                Examples that differ from the oldest in shape or data type stay for the next call.
                For images, `path` may be a folder, which gets one file CLASS/NAME.png each, by
                predicted class.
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
        """Return the number of hard examples in the database."""
        with self._transaction() as database:
            return int(database.execute("SELECT count(*) FROM examples").fetchone()[0])

    def close(self) -> None:
        """Close the SQLite database. The stored examples stay in its file."""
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
        check_version(version, FORMAT_VERSION, str(self._path))
        self._database.executescript(_SETTINGS if owner else _SETTINGS + _CREATION)
        # An existing file may lack the column `details`.
        with self._database as database:
            if not database.execute(_HAS_DETAILS).fetchone()[0]:
                database.execute("BEGIN IMMEDIATE")
                if not database.execute(_HAS_DETAILS).fetchone()[0]:
                    database.execute("ALTER TABLE examples ADD COLUMN details BLOB")

    def _pixels(self, frame: Any, format: ImageFormat) -> Array:
        """Convert an input image to the pixel array that is saved in the database for labelling.

        An image that would fill too much of the database is scaled down to the model's input size.
        """
        if not isinstance(frame, np.ndarray):
            picture = picture_of(frame, format)
            is_plain = picture.mode in ("L", "RGB") or picture.mode.startswith("I;16")
            frame = np.asarray(picture if is_plain else picture.convert("RGBA").convert("RGB"))
        is_large = frame.nbytes > self._max_bytes // FEWEST_FRAMES
        pixels: Array = resized(frame[np.newaxis], format)[0] if is_large else frame
        return pixels

    def _examples(self) -> Iterator[tuple[int, _Example]]:
        """Yield each stored example with its id in the database, oldest first."""
        with self._transaction() as database:
            stored = database.execute(
                "SELECT id, x, output, details FROM examples ORDER BY id DESC"
            ).fetchall()
        # Each is let go once it is read, since a device has little more memory than this takes.
        while stored:
            number, x, output, details = stored.pop()
            known = msgspec.json.decode(details or b"{}", type=_Details)
            yield number, _Example(_loaded(x), _loaded(output), known)

    def _write_npz(self, target: Path) -> list[int]:
        ids: list[int] = []
        alike: list[_Example] = []
        for number, example in self._examples():
            if not ids or _form(example) == _form(alike[0]):
                ids.append(number)
                alike.append(example)
        if ids and not FolderStore(target.parent, is_private=True).create(
            target.name, _as_npz(alike)
        ):
            raise InputError(f"{target} has just been written by something else. Name another.")
        return ids

    def _write_images(self, target: Path) -> list[int]:
        ids, others, folder = [], 0, FolderStore(target, is_private=True)
        for number, example in self._examples():
            if format := example.details.images:
                # A file of this name is this example, from a `take` that was killed.
                folder.create(*_as_png(example, number, format))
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


def _as_npz(examples: list[_Example]) -> bytes:
    """Stack hard examples of the same shape into arrays, and return them as .npz file content.

    The list `examples` is emptied along the way, to save memory.
    """
    x, output, details = zip(*examples, strict=True)
    examples.clear()
    x, content = np.stack(x), io.BytesIO()  # type: ignore[assignment]
    times = [each.time and each.time.astimezone(UTC).replace(tzinfo=None) for each in details]
    np.savez(
        content,
        x=x,
        output=np.stack(output),
        time=np.array(times, "datetime64[ms]"),
        version=[each.version for each in details],
        id=[each.id for each in details],
    )
    return content.getvalue()


def _as_png(example: _Example, number: int, format: ImageFormat) -> tuple[str, bytes]:
    """Encode a hard example's image as a PNG file, and return (relative path, file content).

    The example's time, model version and id go into the file's name and its PNG metadata.
    """
    details, content = example.details, io.BytesIO()
    time = f"{details.time:%Y%m%dT%H%M%S.%f}Z" if details.time else ""
    notes = import_extra("PIL.PngImagePlugin", "images").PngInfo()
    for key, value in {"time": time, "version": details.version, "id": details.id}.items():
        notes.add_text(key, str(value))
    picture_of(example.x, format).save(content, "PNG", pnginfo=notes)
    safe_id = re.sub(r"\W", "_", details.id)[:40]
    name = "-".join(filter(None, [time, f"v{details.version}", safe_id, str(number)]))
    return f"{_folder_for(details.guess)}/{name}.png", content.getvalue()


def _folder_for(guess: str) -> str:
    """Return the name of the subfolder to which images of the predicted class `guess` are exported.

    It is the class name if that is a safe file name, or else `UNSORTED`.
    """
    is_plain = re.fullmatch(r'[^./\\:*?"<>|\0-\x1f][^/\\:*?"<>|\0-\x1f]{0,59}', guess)
    return guess if is_plain else UNSORTED


def _form(example: _Example) -> object:
    """Return a key that is equal for hard examples that can be stacked into the same arrays.

    The key holds the shapes of the input and the output, whether each is text, and an image's
    dtype.
    """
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
