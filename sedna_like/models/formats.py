"""Save an estimator in one of the model store's formats, and load a stored model to run it."""

import sys
import tempfile
from collections.abc import Sequence
from copy import copy
from pathlib import Path
from typing import Any

from sedna_like.analyses.fitted import LinearModel
from sedna_like.analyses.forest import Forest
from sedna_like.backend import BackendBase
from sedna_like.backend.export import converter, import_tensorflow_formats
from sedna_like.backend.export.named_tensors import from_records
from sedna_like.backend.protocol import has_own, is_unbuilt
from sedna_like.backend.runtimes import LiteRTModel, OnnxModel
from sedna_like.backend.structures import mapped
from sedna_like.backend.tensors import MisfitError, Tensor, with_own_base
from sedna_like.backend.torch.text import TextEstimator, estimator_of_adapter
from sedna_like.catalog import model_files
from sedna_like.catalog.model_files import FOLDER_FORMATS, SUFFIXES
from sedna_like.catalog.references import NamedWeights, StoredModel, parse_weights
from sedna_like.data import Schema
from sedna_like.errors import EstimatorError, InputError, blamed_on, printable
from sedna_like.models.comparison import trial_rows
from sedna_like.models.model import Model, as_model, built, declared_inputs
from sedna_like.settings.peers import seed_for
from sedna_like.weights.layout import LOCAL, difference

_ANALYSIS_MODELS: dict[str, type[LinearModel | Forest]] = {"linear": LinearModel, "xgboost": Forest}
PREDICTION_FORMATS = ("litert", "onnx", "saved_model", *_ANALYSIS_MODELS)
"""The inference-only model formats, which can be neither trained nor converted."""
RAW_ROW_FORMATS = ("keras", "saved_model", "litert")
"""The export formats that can have the input scaling and category encoding built in."""


def save_model(estimator: Any) -> StoredModel:
    """Serialise a trained estimator for the model store, in the format that preserves the most."""
    if isinstance(estimator, StoredModel):
        return estimator
    if is_unbuilt(estimator):
        raise InputError(
            f"{estimator!r} only makes a model, and holds nothing trained. Give an instance."
        )
    model = as_model(estimator)
    estimator, formats = model.estimator, formats_in_use()
    for name, kind in _ANALYSIS_MODELS.items():
        if isinstance(estimator, kind):
            content = estimator.file(model.schema.inputs)
            return StoredModel(name, content, model.schema, output_kind=model._output_kind)
    if formats and (format := formats.format_for(estimator)):
        return save_as(model, format, needs_estimator=_needs_estimator(estimator, format))
    if isinstance(estimator, TextEstimator) and not has_own(estimator, "save"):
        return save_as(model, "peft", needs_estimator=_needs_estimator(estimator, "peft"))
    saves_by_name = model.backend.methods.names_safetensors and not has_own(estimator, "save")
    is_custom = hasattr(estimator, "save") and hasattr(estimator, "load") and not saves_by_name
    return save_as(model, "custom" if is_custom else "safetensors")


def formats_in_use() -> Any:
    """Import and return the module that handles Keras and TensorFlow model formats.

    Return None if this process has not imported Keras, to avoid loading TensorFlow needlessly.
    """
    return import_tensorflow_formats() if "keras" in sys.modules else None


def _needs_estimator(estimator: Any, format: str | None) -> bool:
    """Return whether a model saved in `format` needs the estimator's class to predict correctly."""
    if isinstance(estimator, TextEstimator) and format in ("peft", None):
        return not estimator._is_whole_in_adapter()
    formats = formats_in_use()
    return not (format == "keras" and formats and formats.is_whole_in_keras_file(estimator))


def name_of(estimator: Any) -> str:
    """Return the estimator's class name, or that of the plain model which it wraps."""
    return type(getattr(estimator, "_given", estimator)).__name__


def save_as(model: Model, format: str, *, needs_estimator: bool = True) -> StoredModel:
    with tempfile.TemporaryDirectory() as folder, blamed_on("The estimator", "while it was saved"):
        path = Path(folder, model_files.file_name(format))
        model.backend.save(path)
        root = path if format == "peft" else path.parent
        content = model_files.zipped(root) if format in FOLDER_FORMATS else path.read_bytes()
    name = name_of(model.estimator) if needs_estimator else None
    return StoredModel(format, content, model.schema, name)


def write_record(saved: str, estimator: Any, schema: Schema, seed: int = 0) -> None:
    """Write the JSON metadata file that goes beside the model file `saved`.

    It holds the schema, and the name of the estimator's class if the model cannot run without it.
    """
    is_needed = _needs_estimator(estimator, model_files.format_named_by(saved))
    model_files.write_record(saved, name_of(estimator) if is_needed else None, schema, seed)


def read_weights(stored: StoredModel) -> NamedWeights:
    """Return a stored model's weights without an estimator, and without importing a framework."""
    if stored.format != "keras" or stored.estimator:
        return stored.weights()
    return parse_weights(weights_file(stored), stored.title)


def weights_file(stored: StoredModel) -> bytes:
    """Return a .keras or .safetensors file's weights as the bytes of a .safetensors file."""
    if stored.format != "keras" or stored.estimator:
        stored.weights()  # It raises for any other format.
        return stored.content
    with stored.as_file() as path:
        try:
            return converter.extract_weights(path)
        except InputError as error:
            raise InputError(f"The weights of {stored.title} cannot be read: {error}") from error


def load_model(stored: StoredModel, estimator: Any = None, rows: Any = None) -> Model:
    """Load a stored model of any format, and return it as a `Model` that is ready to predict.

    `estimator` is needed if the file cannot run by itself. `rows` are example inputs, from which a
    model that declares no input shape creates its weights before a checkpoint is loaded.
    """
    backend = load_backend(stored, estimator, rows)
    return Model(backend, stored.schema, stored.version, stored.output_kind)


def load_backend(stored: StoredModel, estimator: Any = None, rows: Any = None) -> BackendBase:
    """Load a stored model, and return the backend that runs it.

    Args:
        estimator: The class, function or instance that the weights belong to. It is ignored for
            LiteRT, ONNX and SavedModel files, and is optional for a self-contained .keras file.
        rows: Example inputs. A model that declares no input shape creates its weights from them,
            before a job's checkpoint is loaded into it.
    """
    format, title = stored.format, stored.title
    if stored.analysis_format:
        return built(_load_analysis_model(stored), stored.schema)
    if format not in (None, *SUFFIXES, *FOLDER_FORMATS):
        raise InputError(
            f"{title} has the format '{printable(str(format), 40)}', which this release cannot "
            "run. Upgrade sedna_like."
        )
    if format in ("litert", "onnx"):
        runtime = LiteRTModel if format == "litert" else OnnxModel
        return built(runtime(stored.content, title), stored.schema)
    if format == "saved_model" or (
        format == "keras" and not stored.estimator and estimator is None
    ):
        formats = import_tensorflow_formats()
        load = formats.load_keras if format == "keras" else formats.SavedModel
        with stored.as_file() as path:
            return built(load(path, title), stored.schema)
    if format == "peft" and not stored.estimator and estimator is None:
        with stored.as_file() as path:
            estimator = estimator_of_adapter(path, stored.schema)
    backend = build_for(stored, estimator)
    if stored.checkpoint:
        _prepare_for_round(backend, stored, rows)
    try:
        with blamed_on("The estimator", "while it was loaded"):
            _fill(backend, stored)
    except (InputError, EstimatorError) as error:
        raise InputError(
            f"{title} does not fit {name_of(backend.estimator)}. "
            f"{printable(str(error)).rstrip('.')}. Give the estimator that it was saved from"
            f"{', and --data if its model declares no input' * bool(stored.checkpoint)}."
        ) from error
    return backend


def _load_analysis_model(stored: StoredModel) -> LinearModel | Forest:
    kind = _ANALYSIS_MODELS[str(stored.analysis_format)]
    if stored.checkpoint:
        return kind.of(dict(zip(stored.checkpoint.names, stored.checkpoint.weights, strict=True)))
    try:
        return kind.parse(stored.content)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{stored.title} cannot be read: {printable(str(error), 200)}. Export it again."
        ) from error


def build_for(stored: StoredModel, estimator: Any) -> BackendBase:
    """Build `estimator` with a stored model's schema, and return the backend that runs it.

    The stored weights are not loaded. If `estimator` is None, raise an error that asks for one.
    """
    if (entry := stored.checkpoint) and entry._analysis and not any(w.size for w in entry.weights):
        raise InputError(
            f"{stored.title} is the analysis {printable(entry._analysis.name, 80)}, which gives a "
            "table and no model. Print it with `sedna-like history`."
        )
    if estimator is None:
        remedy = f"Give {printable(stored.estimator or 'its class', 80)} as the estimator."
        if stored.checkpoint:
            remedy = "A round holds only weights. Give the job's --estimator."
        raise InputError(f"{stored.title} does not run without its estimator. {remedy}")
    return built(estimator, stored.schema, build_seed(stored))


def build_seed(stored: StoredModel) -> int:
    """Return the seed with which a job's sites built their model, or 0 if it is not recorded.

    It decides the random values that a model keeps outside its weights, such as a projection.
    """
    if stored.checkpoint:
        return seed_for(stored.checkpoint.settings.get("seed", 0), 0, "")
    return int(stored.origin.get("build_seed", 0))


def _prepare_for_round(backend: BackendBase, stored: StoredModel, rows: Any) -> None:
    has_network = getattr(backend.estimator, "model", None) is not None
    if rows is None and has_network and not declared_inputs(backend):
        rows = trial_rows(backend, stored.schema)
    if rows is not None and backend.methods.predict:
        # A model that declares no input gets its weights from the first rows that it sees.
        with blamed_on("The estimator", "in predict"):
            backend.predict(mapped(lambda part: part[:1], from_records(rows)))
    if LOCAL in (backend.weight_roles() or ()):
        raise InputError(
            f"{stored.title} lacks the local tensors, which stay at each site. Give a site's "
            "--output as --model instead, or store it with `sedna-like models put`."
        )


def _fill(backend: BackendBase, stored: StoredModel) -> None:
    """Load the weights of the stored model `stored` into the backend's estimator."""
    methods = backend.methods
    if problem := stored.framework_difference(methods.framework):
        raise InputError(f"{problem[0].upper()}{problem[1:]}.")
    if stored.checkpoint:
        own = backend._tensors()
        try:
            weights = with_own_base(stored.checkpoint, own, methods.layer_digests())
        except MisfitError as error:
            raise InputError(f"{error.problem[0].upper()}{error.problem[1:]}.") from error
        _set_exactly(backend, weights, own)
    elif stored.format is None:
        backend.load(stored.origin["file"])
    else:
        with stored.as_file() as path:
            if stored.format == "custom":
                with backend.scope():
                    backend.estimator.load(str(path))
                backend.has_load = True  # Otherwise its first prediction loads `fine_tune_from`.
            elif stored.format == "keras" or methods.names_safetensors:
                backend.load(path)
            else:
                methods.wrapper.build_for_file(str(path))
                _set_exactly(backend, stored.weights().arrays, backend._tensors())


def _set_exactly(backend: BackendBase, weights: Sequence[Tensor], own: Sequence[Tensor]) -> None:
    """Set an estimator's weights without casting: raise unless they are shaped as its `own`."""
    if own and (problem := difference(weights, own, "the estimator")):
        raise InputError(f"{problem[0].upper()}{problem[1:]}.")
    backend.set_weights(list(map(copy, weights)))
