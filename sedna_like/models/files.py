"""A model as a file or folder of the user's, with its record beside it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sedna_like.data import Schema
from sedna_like.durable import drafted, write_file
from sedna_like.errors import DamagedError, InputError
from sedna_like.models.formats import (
    FOLDER_FORMATS,
    RAW_ROW_FORMATS,
    SUFFIXES,
    Artifact,
    is_whole_as_keras,
    name_of,
    unzip,
    zipped,
)
from sedna_like.models.integrity import check_whole
from sedna_like.models.records import FORMAT_VERSION, ModelVersion, digest_of
from sedna_like.storage.locations import split_location
from sedna_like.storage.versioned import decode, encode

logger = logging.getLogger(__name__)


def format_named_by(path: Path) -> str | None:
    return next((name for name, suffix in SUFFIXES.items() if path.suffix.lower() == suffix), None)


@dataclass(frozen=True, kw_only=True)
class FileRecord:
    """What FILE.json says of FILE. A version's record has these fields too."""

    format_version: int = FORMAT_VERSION
    format: str | None
    digest: str | None
    """Like `format`, None for a kind of file that the model store does not take."""
    estimator: str | None
    schema: Schema

    def check_describes(self, file: str | Path, content: bytes | memoryview) -> None:
        if self.digest not in (None, digest_of(content)):
            raise InputError(
                f"{file}.json describes another file than {file}, so its classes and scaling may "
                "be wrong. Remove it, or put back the file that it came with."
            )


def read(source: str | Path, schema: Schema | None) -> Artifact:
    """Read a model's file. Unless a `schema` is given, it is that of the record beside the file."""
    path = Path(source).expanduser().absolute()
    beside, record = _record_beside(path), None
    with _explained("read", path):
        content = zipped(path) if path.is_dir() and any(path.iterdir()) else path.read_bytes()
        if beside.is_file():
            record = decode(beside.read_bytes(), FileRecord, str(beside))
    if record:
        record.check_describes(path, content)
    format = "saved_model" if (path / "saved_model.pb").is_file() else format_named_by(path)
    format = (record and record.format) or format
    if format is None or not content:
        raise InputError(
            f"{path} is not a model that can be stored. "
            f"Give a SavedModel's folder, or a file of {', '.join(SUFFIXES.values())}."
        )
    if not (record and record.digest):
        check_whole(path, format)
    if record is None and schema is None:
        logger.warning(
            "There is no %s, so this version has no class names, and takes its rows unscaled.",
            beside,
        )
    schema = schema or (record.schema if record else Schema())
    return Artifact(format, content, schema, record.estimator if record else None)


def write_record(location: str, estimator: Any, schema: Schema) -> None:
    """Describe the file, at a path or in S3, in which `estimator` has just been saved."""
    store, name = split_location(location)
    format = format_named_by(Path(name))
    content, beside = store.read(name) if format else None, f"{name}.json"
    # An estimator's own save(path) may have added .json to the path.
    if content is None and (present := store.read(beside)) is not None:
        try:
            decode(present.tobytes(), FileRecord, beside)
        except (DamagedError, InputError):
            logger.warning(
                "%s is not a model's record, so it is kept, and the classes and scaling are not "
                "written. To get them, have save(path) use another ending.",
                store.url(beside),
            )
            return
    record = FileRecord(
        format=format,
        digest=None if content is None else digest_of(content.data),
        estimator=None
        if format == "keras" and is_whole_as_keras(estimator)
        else name_of(estimator),
        schema=schema,
    )
    store.put(beside, [encode(record)])


def check_destination(path: Path, format: str) -> None:
    if format in FOLDER_FORMATS:
        if path.exists():
            raise InputError(f"{path} exists. Give the name of a new folder.")
    elif format_named_by(path) != format:
        raise InputError(
            f"Cannot write a {format} model as {path}. End the name in {SUFFIXES.get(format)}."
        )


def write(version: ModelVersion, content: bytes, path: Path) -> None:
    check_destination(path, version.format)
    with _explained("write", path):
        with drafted(path) as draft:
            if version.format in FOLDER_FORMATS:
                unzip(content, draft, str(version))
            else:
                draft.write_bytes(content)
        write_file(_record_beside(path), [encode(version)])


def describe_written(version: ModelVersion, path: str) -> str:
    """Outside this package, nothing else tells a user that raw rows would give wrong answers."""
    text = f"Wrote {version} to {path}, and its record to {_record_beside(Path(path))}."
    if version.schema.mean or version.schema.categories:
        text += " The file takes rows that are scaled and encoded as the record's schema says."
        if version.format in RAW_ROW_FORMATS:
            text += " For one that does this itself, export with --raw-rows."
    return text


def _record_beside(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


@contextmanager
def _explained(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot {verb} {path}: {error.strerror}. Check the path.") from error
