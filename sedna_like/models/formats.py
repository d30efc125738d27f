"""Between an estimator and the bytes of a stored version."""

import io
import sys
import tempfile
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sedna_like.backend import BackendBase
from sedna_like.backend.export import import_tensorflow_formats
from sedna_like.backend.litert import LiteRTModel
from sedna_like.backend.onnx import OnnxModel
from sedna_like.backend.protocol import has_own
from sedna_like.backend.signatures import is_unbuilt
from sedna_like.data import Schema
from sedna_like.errors import DamagedError, EstimatorError, InputError, blamed_on, printable
from sedna_like.models.model import Model, as_model, built
from sedna_like.models.profiles import Profile
from sedna_like.models.records import ModelVersion
from sedna_like.storage.stored_weights import read_weights
from sedna_like.weights.layout import Array, difference

SUFFIXES = {"keras": ".keras", "litert": ".tflite", "onnx": ".onnx", "safetensors": ".safetensors"}
FOLDER_FORMATS = ("saved_model", "custom")
"""These are stored as a zip archive without compression."""
PREDICTION_FORMATS = ("litert", "onnx", "saved_model")
"""These can be neither trained nor converted."""
RAW_ROW_FORMATS = ("keras", "saved_model", "litert")
"""These can carry a schema's scaling and encoding."""
_UNIX = 3


@dataclass(frozen=True)
class Artifact:
    """A model as the bytes of one format, ready to be stored."""

    format: str
    content: bytes = field(repr=False)
    schema: Schema
    estimator: str | None = None
    profile: Profile | None = None


def save_model(estimator: Any) -> Artifact:
    """Have the backend that supports `estimator` save it, in the fullest format that it has."""
    if isinstance(estimator, Artifact):
        return estimator
    if is_unbuilt(estimator):
        raise InputError(
            f"{estimator!r} only makes a model, and holds nothing trained. Give an instance."
        )
    model = as_model(estimator)
    estimator = model.estimator
    if (formats := formats_in_use()) and formats.saves_as_keras(estimator):
        if formats.keeps_weights_outside_model(estimator):
            return save_as(model, "safetensors")
        return save_as(model, "keras", needs_estimator=not is_whole_as_keras(estimator))
    if model.backend.methods.names_safetensors and not has_own(estimator, "save"):
        return save_as(model, "safetensors")
    if hasattr(estimator, "save") and hasattr(estimator, "load"):
        return save_as(model, "custom")
    return save_as(model, "safetensors")


def formats_in_use() -> Any:
    """An estimator cannot be using a framework that nobody has imported."""
    return import_tensorflow_formats() if "keras" in sys.modules else None


def is_whole_as_keras(estimator: Any) -> bool:
    """Say whether the .keras file of `estimator` predicts as it does, without its class."""
    formats = formats_in_use()
    return bool(
        formats
        and hasattr(type(estimator), "predict")
        and formats.is_whole_in_keras_file(estimator)
    )


def name_of(estimator: Any) -> str:
    """Name the user's own class, and not the estimator in which a bare model has been wrapped."""
    return type(getattr(estimator, "_given", estimator)).__name__


def save_as(model: Model, format: str, *, needs_estimator: bool = True) -> Artifact:
    with tempfile.TemporaryDirectory() as folder, blamed_on("The estimator", "while it was saved"):
        path = Path(folder, _file_name(format))
        model.backend.save(path)
        content = zipped(Path(folder)) if format in FOLDER_FORMATS else path.read_bytes()
    name = name_of(model.estimator) if needs_estimator else None
    return Artifact(format, content, model.schema, name)


def load_model(version: ModelVersion, content: bytes, estimator: Any) -> Model:
    artifact = Artifact(version.format, content, version.schema, version.estimator)
    return Model(load_backend(artifact, estimator, str(version)), version.schema, version)


def load_backend(artifact: Artifact, estimator: Any, title: str) -> BackendBase:
    """Load `artifact`. The `PREDICTION_FORMATS` hold a whole model, and have no use for a class."""
    format = artifact.format
    if format not in (*SUFFIXES, *FOLDER_FORMATS):
        raise InputError(
            f"{title} has the format '{printable(format, 40)}', which this release cannot run. "
            "Upgrade sedna_like."
        )
    if runtime := {"litert": LiteRTModel, "onnx": OnnxModel}.get(format):
        return built(runtime(artifact.content, title), artifact.schema)
    if estimator is None and (artifact.estimator or format in ("safetensors", "custom")):
        raise InputError(
            f"{title} does not run without its estimator. "
            f"Give {printable(artifact.estimator or 'its class', 80)} as the estimator."
        )
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        path = folder / _file_name(format)
        if format in FOLDER_FORMATS:
            unzip(artifact.content, folder, title)
        else:
            path.write_bytes(artifact.content)
        if format == "saved_model":
            return built(import_tensorflow_formats().SavedModel(folder, title), artifact.schema)
        if estimator is None:
            return built(import_tensorflow_formats().load_keras(path, title), artifact.schema)
        backend = built(estimator, artifact.schema)
        try:
            with blamed_on("The estimator", "while it was loaded"):
                _fill(backend, path)
        except (InputError, EstimatorError) as error:
            raise InputError(
                f"{title} does not fit {name_of(backend.estimator)}. "
                f"{printable(str(error)).rstrip('.')}. Give the estimator that it was saved from."
            ) from error
        return backend


def _fill(backend: BackendBase, path: Path) -> None:
    if path.suffix == ".safetensors" and not backend.methods.names_safetensors:
        backend.methods.wrapper.build_for_file(str(path))
        fit_weights(backend, read_weights(path))
        return
    if path.suffix in (".keras", ".safetensors"):
        # The backend reads it for an estimator that only holds the model.
        backend.load(path)
        return
    # A save() may add a suffix to the path that it is given, as numpy.savez does.
    written = list(path.parent.iterdir())
    with backend.scope():
        backend.estimator.load(str(written[0] if len(written) == 1 else path))
    backend.has_load = True  # Otherwise its first prediction would load `fine_tune_from`.


def fit_weights(backend: BackendBase, weights: list[Array]) -> None:
    own = backend.get_weights()
    if own and (problem := difference(weights, own, "the estimator")):
        raise InputError(f"{problem.capitalize()}.")
    backend.set_weights([tensor.copy() for tensor in weights])


def _file_name(format: str) -> str:
    return f"model{SUFFIXES.get(format, '')}"


def zipped(folder: Path) -> bytes:
    """The same files give the same bytes, at any time and on any system."""
    files = (path for path in folder.rglob("*") if path.is_file())
    names = sorted(path.relative_to(folder).as_posix() for path in files)
    if not names:
        raise InputError("The estimator's save(path) wrote nothing there. Make it write to path.")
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
