"""Validate a model file for the model store, and write a stored version out as a file."""

import logging
import zipfile
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import safetensors

from sedna_like.backend.export import import_tensorflow_formats
from sedna_like.backend.runtimes import OnnxModel
from sedna_like.catalog.model_files import FOLDER_FORMATS, SUFFIXES, unzip
from sedna_like.catalog.references import StoredModel, open_model
from sedna_like.catalog.versions import ModelVersion
from sedna_like.data import Schema
from sedna_like.durable import drafted
from sedna_like.errors import InputError, cause_of
from sedna_like.models.formats import RAW_ROW_FORMATS
from sedna_like.storage.records import encode

logger = logging.getLogger(__name__)


def read_checked(source: str | Path, schema: Schema | None) -> StoredModel:
    """Read a model that is to be stored, and refuse it if it is damaged or of an unknown format."""
    stored = open_model(source, schema=schema)
    if stored.format is None or not stored.content:
        raise InputError(
            f"{source} is not a model that can be stored. Give a SavedModel's or an adapter's "
            f"folder, or a file of {', '.join(SUFFIXES.values())}. For a job's round, use "
            "`sedna-like export`."
        )
    if not stored.has_record:
        _check_whole(stored, stored.format)
        if schema is None:
            logger.warning(
                "There is no %s.json, so this version has no class names, and takes its rows "
                "unscaled.",
                source,
            )
    return stored


def check_destination(path: Path, format: str) -> None:
    if format in FOLDER_FORMATS:
        if path.exists():
            raise InputError(f"{path} exists. Give the name of a new folder.")
    elif path.suffix.lower() != (suffix := SUFFIXES.get(format, ".json")):
        raise InputError(f"Cannot write a {format} model as {path}. End the name in {suffix}.")


def write(version: ModelVersion, content: bytes, path: Path) -> None:
    """Write a model version's file to `path`, and its metadata to `path`.json.

    If either write fails, any files that already exist at those two paths are left unchanged.
    """
    check_destination(path, version.format)
    try:
        with drafted(path) as draft:
            if version.format in FOLDER_FORMATS:
                unzip(content, draft, str(version))
            else:
                draft.write_bytes(content)
            Path(f"{draft}.json").write_bytes(encode(version))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Check the path.") from error


def describe_written(version: ModelVersion, path: str) -> str:
    """Return the message that tells the user where a model version was written.

    It also says if the file expects inputs that are already scaled and encoded.
    """
    text = f"Wrote {version} to {path}, and its record to {Path(path)}.json."
    if version.schema.mean or version.schema.categories:
        text += " The file takes rows that are scaled and encoded as the record's schema says."
        if version.format in RAW_ROW_FORMATS:
            text += " For one that does this itself, export with --raw-rows."
    return text


def _check_whole(stored: StoredModel, format: str) -> None:
    """Raise if a model file is damaged, by parsing it with its format's library. Nothing is run."""
    library, check = _CHECKS[format]
    if find_spec(library) is None:
        logger.warning("%s is not checked for damage: %s is not installed.", stored.title, library)
        return
    with stored.as_file() as path:
        try:
            check(path)
        except Exception as error:
            raise InputError(
                f"{stored.title} is damaged, or is not in the format {format} "
                f"({cause_of(error, 200)}). Nothing is stored. Copy or save it again."
            ) from error


def _check_keras(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        archive.getinfo("config.json")
        if member := archive.testzip():
            raise ValueError(f"{member} does not match its checksum")


_CHECKS: dict[str, tuple[str, Callable[[Path], object]]] = {
    "keras": ("zipfile", _check_keras),
    "safetensors": ("safetensors", lambda path: safetensors.safe_open(path, "numpy")),
    "peft": (
        "safetensors",
        lambda path: safetensors.safe_open(path / "adapter_model.safetensors", "numpy"),
    ),
    "litert": (
        "ai_edge_litert",
        lambda path: import_module("ai_edge_litert.interpreter").Interpreter(str(path)),
    ),
    "onnx": ("onnxruntime", lambda path: OnnxModel(path.read_bytes(), "it")),
    "saved_model": ("tensorflow", lambda path: import_tensorflow_formats().parse_saved_model(path)),
}
