"""Write and read Keras files and SavedModels, and convert to LiteRT."""

import contextlib
import io
import json
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from sedna_like.backend.export import converter
from sedna_like.backend.keras import files
from sedna_like.backend.keras.estimator import KerasEstimator
from sedna_like.backend.keras.variables import replaced, stateful_layers
from sedna_like.backend.protocol import has_own
from sedna_like.backend.structures import (
    as_inputs,
    from_outputs,
    leaves,
    mapped,
    numbered,
    signature_name,
)
from sedna_like.errors import InputError, cause_of

CALIBRATION_ROWS = 500
_ONLY_INPUT = "args_0"
"""The name that TensorFlow gives to a SavedModel's single input."""
_EPSILON = {"float16": 2**-10, "bfloat16": 2**-7}


def keras_model_of(estimator: Any) -> Any:
    model = getattr(estimator, "model", None)
    return model if isinstance(model, keras.Model) else None


def format_for(estimator: Any) -> str | None:
    """Return "keras" or "safetensors" as the format to store an estimator's Keras model in.

    Return None if the estimator holds no Keras model, or lacks `save` or `load`.
    """
    model = keras_model_of(estimator)
    if model is None or not (hasattr(estimator, "save") and hasattr(estimator, "load")):
        return None
    if has_own(estimator, "get_weights") and not has_own(estimator, "save"):
        inside = model.get_weights()
        for tensor in estimator.get_weights():
            if not any(np.array_equal(tensor, each) for each in inside):
                return "safetensors"  # A .keras file would lose this tensor.
    return "keras"


def is_whole_in_keras_file(estimator: Any) -> bool:
    """Return whether a .keras file alone predicts as `estimator` does, with no custom `predict`."""
    return getattr(type(estimator), "predict", None) is KerasEstimator.predict


def check_exportable(estimator: Any) -> None:
    model = keras_model_of(estimator)
    if model is None or has_own(estimator, "predict"):
        return
    if type(model).call is keras.Model.call:
        raise InputError(
            f"{type(model).__name__} has no call(), so it predicts nothing and cannot be exported. "
            "Define call() as the part that is to be served, such as a GAN's generator."
        )
    for layer in stateful_layers(model):
        raise InputError(
            f"The layer {layer.name!r} is stateful, so a row's answer would depend on the batches "
            "before it. Export with an estimator that builds the same model with stateful=False."
        )


def load_keras(path: Path, title: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # about the optimiser, which is reset anyway
            try:
                model = keras.saving.load_model(path, safe_mode=True)
            except (TypeError, ValueError):
                # A loss, metric or optimiser of the user's own is not needed to predict.
                model = keras.saving.load_model(path, compile=False, safe_mode=True)
        with contextlib.suppress(ValueError):  # Rebuilt from its config, it may have other seeds.
            files.restore_seeds(model, str(path))
    except Exception as error:
        raise InputError(
            f"Keras cannot load {title}: {cause_of(error, 300)}. "
            "If it has layers of its own, give the estimator that builds it."
        ) from error
    if not model.compiled:
        model.compile()
    return model


class SavedModel:
    """Predicts with a TensorFlow SavedModel. It cannot be trained."""

    def __init__(self, folder: Path, title: str) -> None:
        try:
            self._loaded = tf.saved_model.load(str(folder))
            self._serve = self._loaded.signatures["serving_default"]
        except Exception as error:
            raise InputError(
                f"{title} is not a SavedModel with the signature serving_default: "
                f"{cause_of(error, 300)}. Export it again."
            ) from error
        self._specs = self._serve.structured_input_signature[1]
        self.inputs = list(self._specs.values())

    def predict(self, data: Any) -> Any:
        inputs = {
            name: tf.constant(np.asarray(part, self._specs[name].dtype.as_numpy_dtype))
            for name, part in as_inputs(data, self._specs).items()
        }
        return from_outputs(mapped(np.asarray, self._serve(**inputs)))


def parse_saved_model(folder: Path) -> None:
    """Raise if a SavedModel's graph or variables are damaged. Nothing in it is run."""
    from tensorflow.core.protobuf import saved_model_pb2

    if not saved_model_pb2.SavedModel.FromString(
        (folder / "saved_model.pb").read_bytes()
    ).meta_graphs:
        raise ValueError("it has no graph")
    if any(folder.glob("variables/*")):
        reader = tf.train.load_checkpoint(str(folder / "variables" / "variables"))
        for name in reader.get_variable_to_shape_map():
            reader.get_tensor(name)


@contextlib.contextmanager
def as_on_a_cpu(model: Any) -> Iterator[None]:
    """Disable cuDNN and TF32 within the block, so that a GPU exports the same model as a CPU."""
    has_tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    recurrent = [layer for layer in model._flatten_layers() if hasattr(layer, "use_cudnn")]
    try:
        with replaced(recurrent, "use_cudnn", False):
            yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(has_tf32)


def rounding_of(model: Any) -> float:
    """Return the machine epsilon of the model's coarsest mixed-precision dtype, or 0 if none."""
    dtypes = {layer.compute_dtype for layer in _in_mixed_precision(model)}
    return max((_EPSILON[dtype] for dtype in dtypes), default=0.0)


def write_saved_model(model: Any, folder: Path, rows: Any, batch_size: int | None = None) -> None:
    archive = keras.export.ExportArchive()
    archive.track(model)
    specs = _input_specs(model, rows, batch_size)
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            archive.add_endpoint("serve", lambda *args: model(*args, training=False), [specs])
            archive.write_out(str(folder), verbose=False)
    except Exception as error:
        raise InputError(
            f"The model cannot be written as a SavedModel: {cause_of(error)}. "
            "Export it as keras, or as safetensors."
        ) from error


def convert_to_litert(model: Any, rows: Any, quantize: str | None) -> bytes:
    problem: Exception
    # Recurrent layers convert only for a fixed number of rows.
    for batch_size in (None, 1):
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            # LiteRT has no arithmetic in 16-bit floats.
            with replaced(
                _in_mixed_precision(model), "_dtype_policy", keras.DTypePolicy("float32")
            ):
                write_saved_model(model, folder / converter.SAVED_MODEL, rows, batch_size)
            _write_shapes(folder / converter.SHAPES, model, rows)
            if quantize == "int8":
                _write_calibration(folder / converter.CALIBRATION, model, rows)
            try:
                converter.convert_in_child(folder, quantize)
            except InputError as error:
                problem = error
            else:
                return (folder / converter.RESULT).read_bytes()
    remedy = "Give --quantize dynamic" if quantize == "int8" else "Replace any layer that it names"
    raise InputError(
        f"The model cannot be converted to LiteRT: {problem}. "
        f"{remedy}, or export it as saved_model."
    ) from problem


def _in_mixed_precision(model: Any) -> list[Any]:
    return [each for each in model._flatten_layers() if each.dtype_policy.name.startswith("mixed_")]


def _input_specs(model: Any, rows: Any, batch_size: int | None) -> Any:
    """Return a TensorSpec for each model input: as declared, or else inferred from `rows`."""
    parts = leaves(rows)
    keys = sorted(rows) if isinstance(rows, dict) else numbered("input", len(parts))
    declared = getattr(model, "inputs", None) or [None] * len(parts)
    if isinstance(rows, dict) and {getattr(each, "name", None) for each in declared} == set(rows):
        declared = sorted(declared, key=lambda each: each.name)
    specs = []
    for name, part, tensor in zip(map(signature_name, keys), parts, declared, strict=True):
        found = {"f": keras.config.floatx(), "O": "string"}.get(part.dtype.kind, part.dtype)
        shape, dtype = (part.shape, found) if tensor is None else (tensor.shape, tensor.dtype)
        # A single input keeps the name that TensorFlow gives it, on which callers may rely.
        specs.append(tf.TensorSpec((batch_size, *shape[1:]), dtype, None if part is rows else name))
    return tf.nest.pack_sequence_as(rows, specs)


def _write_shapes(path: Path, model: Any, rows: Any) -> None:
    shapes = {
        spec.name or _ONLY_INPUT: [
            part.shape[axis] if size is None else size
            for axis, size in enumerate(spec.shape)
            if axis
        ]
        for spec, part in zip(leaves(_input_specs(model, rows, None)), leaves(rows), strict=True)
    }
    path.write_text(json.dumps(shapes), "utf-8")


def _write_calibration(path: Path, model: Any, rows: Any) -> None:
    specs, parts = leaves(_input_specs(model, rows, None)), leaves(rows)
    step = max(1, len(parts[0]) // CALIBRATION_ROWS)
    arrays = [
        part[::step].astype(str if spec.dtype == tf.string else spec.dtype.as_numpy_dtype)
        for spec, part in zip(specs, parts, strict=True)
    ]
    np.savez(path, [spec.name or _ONLY_INPUT for spec in specs], *arrays)
