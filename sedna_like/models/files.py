"""A model as a file or folder of the user's, with its record beside it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sedna_like.data import Schema
from sedna_like.errors import InputError
from sedna_like.models.formats import FOLDER_FORMATS, SUFFIXES, Artifact, artifact_of, unzip, zipped
from sedna_like.models.records import ModelVersion, digest_of
from sedna_like.storage.versioned import decode, encode


def format_named_by(path: Path) -> str | None:
    return next((name for name, suffix in SUFFIXES.items() if path.suffix.lower() == suffix), None)


def read(source: str | Path) -> Artifact:
    """Read a model's file. The record that `write` left beside it gives its schema back."""
    path = Path(source).expanduser().absolute()
    with _explained("read", path):
        path.stat()
        content = zipped(path) if path.is_dir() and any(path.iterdir()) else path.read_bytes()
        if _record_beside(path).is_file():
            record = _record_beside(path)
            version = decode(record.read_bytes(), ModelVersion, str(record))
            if version.digest != digest_of(content):
                raise InputError(
                    f"{record} describes another file than {path}, so its classes and scaling may "
                    "be wrong. Remove it, or put back the file that it came with."
                )
            return artifact_of(version, content)
    format = "saved_model" if (path / "saved_model.pb").is_file() else format_named_by(path)
    if format is None or not content:
        raise InputError(
            f"{path} is not a model that can be stored. "
            f"Give a SavedModel's folder, or a file of {', '.join(SUFFIXES.values())}."
        )
    return Artifact(format, content, Schema())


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
        path.parent.mkdir(parents=True, exist_ok=True)
        # Renamed into place, so that a program that watches the path never reads half a model.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, "draft")
            if version.format in FOLDER_FORMATS:
                unzip(content, draft, str(version))
            else:
                draft.write_bytes(content)
            draft.replace(path)
        _record_beside(path).write_bytes(encode(version))


def _record_beside(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


@contextmanager
def _explained(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot {verb} {path}: {error.strerror}. Check the path.") from error
