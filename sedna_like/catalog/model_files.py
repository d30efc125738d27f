"""Read and write model files and folders, locally or in S3, and their JSON metadata files."""

import io
import json
import re
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sedna_like.catalog.versions import FORMAT_VERSION, OutputKind, digest_of
from sedna_like.data.schema.encoding import Schema
from sedna_like.durable import drafted
from sedna_like.errors import DamagedError, InputError, SetupError, UnavailableError, printable
from sedna_like.storage.records import encode, read_record
from sedna_like.storage.store import FolderStore, open_store, split_location

SUFFIXES = {"keras": ".keras", "litert": ".tflite", "onnx": ".onnx", "safetensors": ".safetensors"}
FOLDER_FORMATS = ("saved_model", "peft", "custom")
"""The model formats that are folders, not single files. The model store keeps them zipped."""
ANALYSIS_FORMATS = {"regression": "linear", "cox": "linear", "trees": "xgboost"}
"""The format of the model of each analysis that has one. Such a file is JSON."""
ADAPTER_CONFIG = "adapter_config.json"
"""The file by which a folder is known to hold an adapter in peft's format."""
NEEDS_RECORD = "sedna_like-needs-its-json-record"
"""A marker string embedded in a model file to say that the model must not be used without the JSON
metadata file beside it, which holds its columns, scaling and classes."""
_UNIX = 3
_ONNX_METADATA_TAG = b"\x72"


@dataclass(frozen=True, kw_only=True)
class FileRecord:
    """The JSON metadata file beside a model file: its format, checksum, estimator and schema.

    The JSON of a `ModelVersion` can be read as this class too.
    """

    format_version: int = FORMAT_VERSION
    format: str | None
    digest: str | None
    """The checksum of the model file. It is None, as is `format`, if the file is not in one of the
    model store's formats."""
    estimator: str | None
    schema: Schema
    output_kind: OutputKind | None = None
    origin: dict[str, Any] = field(default_factory=dict)
    """Its `build_seed`, if it has one, is the seed with which the job built the estimator."""


def record_beside(location: str) -> FileRecord | None:
    """Read the JSON metadata file beside a model file, or return None if there is none."""
    store, name = split_location(location)
    record = read_record(store, f"{name}.record.json", FileRecord)
    # Under a name without an ending, NAME.json may be part of the model itself.
    with suppress(*() if Path(name).suffix else (DamagedError,)):
        record = record or read_record(store, f"{name}.json", FileRecord)
    return record


def write_record(location: str, estimator: str | None, schema: Schema, seed: int) -> None:
    """Write the JSON metadata file for a model that has just been saved at `location`.

    For a model NAME, the metadata file is NAME.json. If the estimator's own `save` has already
    written a NAME.json, it is NAME.record.json instead. If `schema` (the columns, scaling and
    classes) is not empty, a marker is also embedded in the model file, to say that the model must
    not be used without its metadata file.
    """
    store, name = split_location(location)
    format, key, digest = format_named_by(name), f"{name}.json", None
    if format and (saved := store.read(name)) is not None:
        parts = marked(format, saved.data, schema)
        if sum(map(len, parts)) != len(saved):
            store.put(name, parts)
        digest = digest_of(*parts)
    else:
        try:
            read_record(store, key, FileRecord)
        except (DamagedError, InputError):
            key = f"{name}.record.json"
    origin = {"build_seed": seed} if estimator and seed else {}
    record = FileRecord(
        format=format, digest=digest, estimator=estimator, schema=schema, origin=origin
    )
    store.put(key, [encode(record)])


def marked(format: str, content: bytes | memoryview, schema: Schema) -> list[bytes | memoryview]:
    """Return a model file's bytes with a marker added: "this model needs its JSON metadata file".

    The marker is placed where the format's runtime ignores it. If `schema` is empty, the model
    needs no metadata, and the bytes are returned unchanged. They come in parts that are to be
    joined, so that a large model need not be copied.
    """
    mark = NEEDS_RECORD.encode()
    if schema == Schema() or re.search(mark, content):
        return [content]
    if format == "safetensors" and (header := safetensors_header(content)):
        header["__metadata__"] = dict(sorted(header.get("__metadata__", {}).items()))
        header["__metadata__"][NEEDS_RECORD] = "true"
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        tensors = memoryview(content)[8 + int.from_bytes(content[:8], "little") :]
        return [len(text).to_bytes(8, "little"), text, tensors]
    if format == "keras" and zipfile.is_zipfile(file := io.BytesIO(content)):
        with zipfile.ZipFile(file, "a") as archive:
            archive.writestr(zipfile.ZipInfo(NEEDS_RECORD), b"")
        return [file.getvalue()]
    if format == "saved_model":
        # It is zipped anew, so that the folder which `download` writes has the same digest.
        with tempfile.TemporaryDirectory() as folder:
            unzip(bytes(content), Path(folder), "The SavedModel")
            Path(folder, NEEDS_RECORD).touch()
            return [zipped(Path(folder))]
    if format == "onnx":
        # A protobuf message may be appended to. This is one entry of metadata_props, with a key.
        return [content, _ONNX_METADATA_TAG, bytes([len(mark) + 2, 0x0A, len(mark)]), mark]
    # A FlatBuffer is read by offsets from its start, so bytes after its end are ignored.
    return [content, mark] if format == "litert" else [content]


def safetensors_header(content: bytes | memoryview) -> dict[str, Any]:
    """Return the JSON header of a .safetensors file, or an empty dict if it has none."""
    with suppress(ValueError, RecursionError):
        header = json.loads(bytes(content[8 : 8 + int.from_bytes(content[:8], "little")]))
        if isinstance(header, dict) and isinstance(header.get("__metadata__", {}), dict):
            return header
    return {}


def read_content(location: str, format: str | None) -> tuple[str | None, bytes]:
    """Return a model's format and its bytes. For an unknown format, return None and no bytes."""
    format = format or format_named_by(location)
    if not (format or is_folder(location)):
        return None, b""
    try:
        with fetched(location) as path:
            if (path / "saved_model.pb").is_file():
                format = "saved_model"
            elif (path / ADAPTER_CONFIG).is_file():
                format = "peft"
            if format is None:
                return None, b""
            return format, zipped(path) if path.is_dir() else path.read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read {location}: {error.strerror}. Check the path.") from error


def format_named_by(path: str | Path) -> str | None:
    """Return the model format for a path's file extension, such as "litert" for .tflite.

    Return None if the extension is not that of a known model format.
    """
    ending = Path(path).suffix.lower()
    return next((format for format, suffix in SUFFIXES.items() if suffix == ending), None)


def file_name(format: str | None) -> str:
    return f"model{SUFFIXES.get(format or '', '')}"


def joined(folder: str | Path, name: str) -> str:
    return f"{str(folder).rstrip('/')}/{name}" if folder else name


def target(location: str | Path, name: str) -> str:
    """Return where to save a model: at `location`, or under `name` if `location` is a folder.

    An adapter's folder is itself a model, which another adapter replaces.
    """
    if location and not is_folder(str(location)):
        return str(location)
    is_adapter = location and name == "model" and exists(joined(location, ADAPTER_CONFIG))
    return str(location).rstrip("/") if is_adapter else joined(location, name)


def source(location: str | Path, name: str) -> str:
    """Return the path or URL from which to load a model, given a file or folder `location`.

    If `location` is a folder that holds a model called `name`, that is `location`/`name`. Otherwise
    it is `location` itself.
    """
    inside = target(location, name)
    if not exists(inside):
        return str(location)
    # Beside other files, model.json is less likely the model named "model" than a part of it.
    if inside != str(location) and not Path(name).suffix:
        parts = {key.partition("/")[0] for key in open_store(location).walk("")}
        if name not in parts and any(not part.startswith(f"{name}.") for part in parts):
            return str(location)
    return inside


def local_path(location: str) -> Path | None:
    """Return the absolute path of a location on this machine, or None for one in S3."""
    store, name = split_location(location)
    return Path(store.url(name)) if isinstance(store, FolderStore) else None


def is_folder(location: str) -> bool:
    if location.endswith("/"):
        return True
    path = local_path(location)
    return path.is_dir() if path else bool(open_store(location).walk(""))


def exists(location: str) -> bool:
    path = local_path(location)
    return bool((path and path.exists()) or _keys_of(location))


def check_exists(location: str) -> None:
    if not exists(location):
        raise SetupError(
            f"There is no model at {location}. Give a model's file, a job as STORE/JOB[@ROUND] or "
            "a stored model as MODELS/NAME[@VERSION]."
        )


@contextmanager
def fetched(location: str) -> Iterator[Path]:
    """Yield the local path of a model, which is a temporary download if the model is in S3."""
    if path := local_path(location):
        yield path
        return
    store, name = split_location(location)
    with tempfile.TemporaryDirectory() as folder:
        for key in _keys_of(location):
            file = Path(folder, key)
            if not file.resolve().is_relative_to(Path(folder).resolve()):
                raise SetupError(f"{printable(store.url(key))} leads out of its folder. Remove it.")
            if (content := store.read(key)) is not None:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content.data)
        yield Path(folder) / name


@contextmanager
def published(location: str) -> Iterator[Path]:
    """Yield a temporary path to save to, and move the result to `location` if that succeeds."""
    store, name = split_location(location)
    path = local_path(location)
    try:
        with ExitStack() as stack:
            if path:
                draft = stack.enter_context(drafted(path))
            else:
                draft = Path(stack.enter_context(tempfile.TemporaryDirectory()), name)
            yield draft
            # Sorted, so that a checkpoint's .index comes after its .data.
            files = sorted(entry for entry in draft.parent.rglob("*") if entry.is_file())
            if not files:
                raise SetupError(
                    f"Cannot save {location}: save(path) wrote nothing. Make it write to path."
                )
            for file in () if path else files:
                store.put(file.relative_to(draft.parent).as_posix(), [file.read_bytes()])
    except OSError as error:
        raise UnavailableError(
            f"Cannot save {location}: {error.strerror or error}. Check the folder and its space."
        ) from error


def _keys_of(location: str) -> list[str]:
    """List the storage keys of the files that make up the saved model at `location`.

    For a folder, those are all the files in it. Otherwise they are the file itself and any that add
    an extension to its name, such as model.ckpt.index for model.ckpt.
    """
    store, name = split_location(location)
    files = [key for key in store.keys("") if key == name or key.startswith(f"{name}.")]
    return store.walk(name) or files


def zipped(folder: Path) -> bytes:
    """Return a folder as a zip archive whose bytes depend only on its files' names and content."""
    files = (path for path in folder.rglob("*") if path.is_file())
    names = sorted(path.relative_to(folder).as_posix() for path in files)
    if not names:
        raise SetupError("The estimator's save(path) wrote nothing there. Make it write to path.")
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name in names:
            entry = zipfile.ZipInfo(name)
            entry.create_system = _UNIX
            archive.writestr(entry, (folder / name).read_bytes())
    return content.getvalue()


def unzip(content: bytes, folder: Path, title: str) -> None:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > len(content):
                raise DamagedError(f"{title} is damaged: it unpacks to more than its own size.")
            archive.extractall(folder)
    except zipfile.BadZipFile as error:
        raise DamagedError(f"{title} is damaged: {error}.") from error
