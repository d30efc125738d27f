"""Write and read Keras files and SavedModels, and convert to LiteRT."""

import contextlib
import io
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from sedna_like.backend.keras.estimator import KerasEstimator
from sedna_like.errors import InputError, printable
from sedna_like.weights.layout import Array

CALIBRATION_ROWS = 500


def keras_model_of(estimator: Any) -> Any:
    model = getattr(estimator, "model", None)
    return model if isinstance(model, keras.Model) else None


def saves_as_keras(estimator: Any) -> bool:
    return keras_model_of(estimator) is not None and all(
        hasattr(estimator, method) for method in ("save", "load")
    )


def is_whole_in_keras_file(estimator: Any) -> bool:
    """Say whether `estimator` adds nothing of its own to what its Keras model predicts."""
    return type(estimator).predict is KerasEstimator.predict


def load_keras(path: Path, title: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # about the optimiser, which is reset anyway
            model = keras.saving.load_model(path, safe_mode=True)
    except Exception as error:
        raise InputError(
            f"Keras cannot load {title}: {printable(str(error), 300)}. "
            "If it has layers of its own, give the estimator that builds it."
        ) from error
    if not model.compiled:
        model.compile()
    return model


class SavedModel:
    """An estimator that only predicts."""

    def __init__(self, folder: Path, title: str) -> None:
        try:
            self._loaded = tf.saved_model.load(str(folder))
            self._serve = self._loaded.signatures["serving_default"]
            [(self._name, spec)] = self._serve.structured_input_signature[1].items()
            [self._output] = self._serve.structured_outputs
        except Exception as error:
            raise InputError(
                f"{title} is not a SavedModel that serves one input and one output: "
                f"{printable(str(error), 300)}. Export it again."
            ) from error
        self.inputs = [spec]

    def predict(self, data: Any) -> Array:
        batch = np.asarray(data, self.inputs[0].dtype.as_numpy_dtype)
        outputs = self._serve(**{self._name: tf.constant(batch)})
        return np.asarray(outputs[self._output])


def write_saved_model(model: Any, folder: Path, rows: Array) -> None:
    spec = _input_spec(model, rows)
    model.export(str(folder), format="tf_saved_model", input_signature=[spec], verbose=False)


def _input_spec(model: Any, rows: Array, batch_size: int | None = None) -> Any:
    """Describe the model's input: as it declares it, or else as `rows` show it."""
    inputs = getattr(model, "inputs", None)
    if inputs:
        return tf.TensorSpec((batch_size, *inputs[0].shape[1:]), inputs[0].dtype)
    dtype = keras.config.floatx() if rows.dtype.kind == "f" else rows.dtype
    return tf.TensorSpec((batch_size, *rows.shape[1:]), dtype)


def convert_to_litert(model: Any, rows: Array, quantize: str | None) -> bytes:
    """Convert with LiteRT's own operations only, since a device has no TensorFlow to call."""
    problem: Exception
    # Recurrent layers convert only for a fixed number of rows.
    for batch_size in (None, 1):
        try:
            return _convert(model, _input_spec(model, rows, batch_size), rows, quantize)
        except Exception as error:
            problem = error
    raise InputError(
        f"The model cannot be converted to LiteRT: {printable(str(problem), 400)}. "
        "Replace the layer that it names, or export it as saved_model."
    ) from problem


def _convert(model: Any, spec: Any, rows: Array, quantize: str | None) -> bytes:
    def calibration() -> Iterator[list[Array]]:
        for row in rows[:: max(1, len(rows) // CALIBRATION_ROWS)]:
            yield [row[np.newaxis].astype(spec.dtype.as_numpy_dtype)]

    options: dict[str, Any] = {"target_spec": {"supported_ops": [tf.lite.OpsSet.TFLITE_BUILTINS]}}
    if quantize:
        options["optimizations"] = [tf.lite.Optimize.DEFAULT]
    if quantize == "int8":
        options["representative_dataset"] = calibration
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        path = Path(folder, "model.tflite")
        model.export(str(path), format="litert", input_signature=[spec], verbose=False, **options)
        return path.read_bytes()
