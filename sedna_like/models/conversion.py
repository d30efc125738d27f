"""Convert a model to an export format, and check that the export predicts the same."""

import logging
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sedna_like.backend import BackendBase
from sedna_like.backend.protocol import is_unbuilt
from sedna_like.backend.selection import is_torch_module
from sedna_like.backend.torch.text import TextEstimator
from sedna_like.catalog.model_files import ANALYSIS_FORMATS, zipped
from sedna_like.catalog.references import StoredModel
from sedna_like.data import Schema
from sedna_like.errors import InputError
from sedna_like.models.comparison import check_agreement, extreme_rows
from sedna_like.models.formats import (
    build_seed,
    formats_in_use,
    load_backend,
    load_model,
    name_of,
    save_as,
    save_model,
)
from sedna_like.models.model import Model, built

logger = logging.getLogger(__name__)

FLOAT_TOLERANCE = 1e-3
QUANTIZED_TOLERANCE = 0.05
_ROUNDINGS_ALLOWED = 8
_PREDICT_ADDS = (
    "Its predict() does more than run its model, and that would be lost. Make it a layer of the "
    "model, or give --format safetensors and ship the estimator too."
)


@dataclass(frozen=True)
class ExportSource:
    """The loaded model that is to be exported, with the rows on which the export is checked."""

    model: Model
    estimator: Any
    """The estimator of the model being exported, as the user gave it: class, function or
    instance."""
    rows: Any
    """The preprocessed input rows on which the export is checked: from the user's data, or
    random."""


def converted(
    source: ExportSource,
    format: str,
    quantize: str | None,
    tolerance: float | None,
    raw_rows: bool,
    keep_output: str | None,
) -> tuple[StoredModel, BackendBase, float]:
    """Convert a model to `format`, and check that the result predicts the same.

    Return the exported file, a backend that runs it, and the relative difference between its
    outputs and the original's. The file is loaded as a user would load it, which reveals a model
    that runs only in this process.
    """
    is_text = isinstance(source.model.estimator, TextEstimator)
    has_own_format = format in ("peft", *ANALYSIS_FORMATS.values())
    if format != "safetensors" and is_text != (format == "peft"):
        raise InputError(
            f"{name_of(source.model.estimator)} cannot become {format}. The estimators of "
            "sedna_like.text, and only they, are exported as peft. Leave out --format."
        )
    if format == "onnx":
        return _from_torch(source, tolerance, keep_output)
    if keep_output is not None:
        raise InputError("keep_output is only for the format onnx. Leave it out.")
    if format != "safetensors" and not has_own_format:
        return _from_keras(source, format, quantize, tolerance, raw_rows)
    artifact = save_model(source.model) if has_own_format else save_as(source.model, format)
    limit = _limit(tolerance, FLOAT_TOLERANCE)
    exported = _load_export(artifact, source)
    return artifact, exported, check_agreement(source.model.backend, exported, source.rows, limit)


def _limit(tolerance: float | None, default: float, rounding: float = 0.0) -> float:
    """Return how far an export's outputs may differ from the original model's.

    That is the user's `tolerance` if one is given. Otherwise it is `default`, or a small multiple
    of `rounding`, the machine epsilon of the model's dtype, whichever is larger.
    """
    return max(default, _ROUNDINGS_ALLOWED * rounding) if tolerance is None else tolerance


def _load_export(artifact: StoredModel, source: ExportSource) -> BackendBase:
    estimator = source.estimator if artifact.estimator else None
    return load_backend(replace(artifact, title="the export"), estimator)


def module_of(source: ExportSource) -> Any:
    """Return the PyTorch module that the estimator holds as `model`, or None."""
    module = getattr(source.model.estimator, "model", None)
    return module if is_torch_module(module) else None


def check_reproducible(
    source: ExportSource, stored: StoredModel, format: str, tolerance: float | None
) -> None:
    """Raise if a PyTorch model's predictions depend on state that its stored weights do not hold.

    The model is built again, run once in training mode, and given the weights of `stored`. Only a
    job's round is sure to have the seed, and only ONNX holds what was drawn from it, so in any
    other case the second build gets another seed.
    """
    if (module := module_of(source)) is None or not is_unbuilt(source.estimator):
        return
    if format == "peft":  # Loading the export builds the model again, and compares the two.
        return
    from sedna_like.backend.torch.onnx import rounding_of, run_as_in_training
    from sedna_like.models.onnx_export import check_built_alike

    seed = build_seed(stored) if stored.checkpoint and format == "onnx" else build_seed(stored) + 1
    backend = built(source.estimator, stored.schema, seed)
    run_as_in_training(backend.estimator.model, source.rows)
    # A round may lack the frozen tensors, which another seed or that run may have changed.
    backend.set_weights(source.model.backend.get_weights())
    again = load_model(stored, backend, source.rows)
    limit = _limit(tolerance, FLOAT_TOLERANCE, rounding_of(module))
    check_built_alike(source.model, again, source.rows, limit)


def _from_torch(
    source: ExportSource, tolerance: float | None, keep_output: str | None
) -> tuple[StoredModel, BackendBase, float]:
    model, module = source.model, module_of(source)
    if module is None:
        raise InputError(
            f"{name_of(model.estimator)} holds no PyTorch module as `model`, so it cannot become "
            "onnx. Give another --format."
        )
    from sedna_like.backend.torch.onnx import rounding_of
    from sedna_like.models.onnx_export import export_to_onnx

    limit = _limit(tolerance, FLOAT_TOLERANCE, rounding_of(module))
    _check_predict_adds_nothing(module, source, limit)
    return export_to_onnx(model, source.rows, limit, keep_output)


def _from_keras(
    source: ExportSource, format: str, quantize: str | None, tolerance: float | None, raw_rows: bool
) -> tuple[StoredModel, BackendBase, float]:
    model, rows, formats = source.model, source.rows, formats_in_use()
    network = formats.keras_model_of(model.estimator) if formats else None
    if network is None:
        raise InputError(
            f"{name_of(model.estimator)} holds no Keras 3 model as `model`, so it cannot "
            f"become {format}. Give --format safetensors, or onnx for PyTorch."
        )
    # Checked before quantising, whose wider tolerance could hide a difference.
    strict = FLOAT_TOLERANCE if quantize else _limit(tolerance, FLOAT_TOLERANCE)
    _check_predict_adds_nothing(network, source, strict)
    default = QUANTIZED_TOLERANCE if quantize else FLOAT_TOLERANCE
    limit = _limit(tolerance, default, formats.rounding_of(network))
    original: BackendBase | Model = model.backend
    schema = model.schema
    if raw_rows:
        from sedna_like.backend.export import raw_rows as raw

        original, schema = model, raw.remaining_schema(model.schema)
        network = raw.taking_raw_rows(network, model.schema, rows.shape[1:])
        rows = raw.decoded(rows, model.schema)
    with formats.as_on_a_cpu(network):
        artifact = _written(network, schema, format, quantize, rows)
        try:
            exported = _load_export(artifact, source)
        except InputError:
            if format != "keras":
                raise
            artifact = _needing_estimator(artifact, source, raw_rows)
            exported = _load_export(artifact, source)
        difference = check_agreement(original, exported, rows, limit, on_average=bool(quantize))
    return artifact, exported, difference


def _check_predict_adds_nothing(network: Any, source: ExportSource, tolerance: float) -> None:
    """Raise if an estimator's custom `predict` differs from calling its model directly.

    `network` is that Keras model or PyTorch module. An export holds only the network, so it would
    lose any processing that `predict` does before or after it.
    """
    if not source.model.backend.methods.predict.is_own:
        return
    bare = built(network, source.model.schema)
    for rows in (source.rows, *extreme_rows(bare, source.rows)):
        check_agreement(source.model.backend, bare, rows, tolerance, _PREDICT_ADDS)


def _written(
    network: Any, schema: Schema, format: str, quantize: str | None, rows: Any
) -> StoredModel:
    if format == "keras":
        return save_as(Model(built(network, schema), schema), format, needs_estimator=False)
    if format == "litert":
        content = formats_in_use().convert_to_litert(network, rows, quantize)
        return StoredModel(format, content, schema)
    with tempfile.TemporaryDirectory() as folder:
        formats_in_use().write_saved_model(network, Path(folder), rows)
        return StoredModel(format, zipped(Path(folder)), schema)


def _needing_estimator(artifact: StoredModel, source: ExportSource, raw_rows: bool) -> StoredModel:
    """Mark the exported .keras model `artifact` as loadable only with the user's estimator class.

    This is for a model with custom code, in a subclass or a Lambda layer, which the file cannot
    hold. Log a warning, and return a copy of `artifact` that records the class's name. Raise
    instead if `raw_rows` is true, which asks for preprocessing to be built into the file.
    """
    name = name_of(source.model.estimator)
    problem = f"The model has code of its own, so its .keras file runs only with {name}"
    if raw_rows:
        raise InputError(f"{problem}, which takes encoded rows. Give --format saved_model.")
    logger.warning(
        "%s as the estimator. For a file that runs alone, give --format saved_model.", problem
    )
    return replace(artifact, estimator=name)
