"""Convert a SavedModel to LiteRT, or extract a .keras file's weights, in a child process.

The LiteRT converter can crash its process. Reading the weights of a .keras file needs TensorFlow,
which an aggregator must not import.
"""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from sedna_like.backend.export import import_tensorflow_formats
from sedna_like.backend.selection import build_backend
from sedna_like.data import Schema
from sedna_like.errors import InputError, cause_of, printable

SAVED_MODEL = "saved_model"
CALIBRATION = "calibration.npz"
"""The name of the file of sample inputs that calibrates int8 quantisation. The file holds the names
of the model's inputs, followed by one array of sample rows for each input."""
SHAPES = "shapes.json"
"""The name of the file that gives the shape of a typical row for each of the model's inputs."""
RESULT = "model.tflite"
_WEIGHTS = "weights.safetensors"
_PROBLEM = "problem.txt"


def convert_in_child(folder: Path, quantize: str | None) -> None:
    """Convert the SavedModel in `folder` to LiteRT in a child process, which may safely crash.

    A failure raises an `InputError` that holds only the cause, for the caller to explain.
    """
    _run_child(folder, quantize or "")


def extract_weights(keras_file: Path) -> bytes:
    """Return the weights of a .keras file as the bytes of a .safetensors file.

    `keras_file` must be named model.keras. It should be in a temporary folder, because this
    function writes the weights file into the same folder.
    """
    folder = keras_file.parent
    # A process that has Keras may also have registered the layers that the file needs.
    _save_weights(folder) if "keras" in sys.modules else _run_child(folder, _WEIGHTS)
    return (folder / _WEIGHTS).read_bytes()


def _save_weights(folder: Path) -> None:
    formats = import_tensorflow_formats()
    build_backend(formats.load_keras(folder / "model.keras", "it"), None, Schema()).save(
        folder / _WEIGHTS
    )


def _run_child(folder: Path, task: str) -> None:
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__, str(folder), task],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        check=False,
    )
    if (folder / _PROBLEM).exists():
        raise InputError((folder / _PROBLEM).read_text("utf-8"))
    if child.returncode < 0:
        raise InputError(f"the converter crashed ({signal.strsignal(-child.returncode)})")
    if child.returncode:
        last_line = child.stderr.strip().rpartition("\n")[2]
        raise InputError(f"the converter exited with {child.returncode}: {printable(last_line)}")


def convert(folder: Path, quantize: str | None) -> None:
    """Convert the SavedModel in `folder` to a .tflite file there.

    Only LiteRT's built-in operations are used, since an edge device has no TensorFlow.
    """
    import numpy as np
    import tensorflow as tf

    converter = tf.lite.TFLiteConverter.from_saved_model(
        str(folder / SAVED_MODEL), ["serving_default"]
    )
    if quantize:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if quantize == "int8":
        names, *inputs = np.load(folder / CALIBRATION).values()
        converter.representative_dataset = lambda: (
            {str(name): part[row : row + 1] for name, part in zip(names, inputs, strict=True)}
            for row in range(len(inputs[0]))
        )
    shapes = json.loads((folder / SHAPES).read_text("utf-8"))
    (folder / RESULT).write_bytes(_with_default_shapes(converter.convert(), shapes))


def _with_default_shapes(content: bytes, shapes: dict[str, list[int]]) -> bytearray:
    """Return a .tflite file whose inputs have the given `shapes` until they are resized.

    The converter gives an open length the default 1, with which a convolution cannot even be
    prepared. The length stays open, since that is recorded in the tensor's shape signature.
    """
    from tensorflow.lite.python.schema_py_generated import Model

    edited = bytearray(content)
    model = Model.GetRootAs(edited)
    signature = model.SignatureDefs(0)
    graph = model.Subgraphs(signature.SubgraphIndex())
    for end in map(signature.Inputs, range(signature.InputsLength())):
        # The array is a view of `edited`.
        graph.Tensors(end.TensorIndex()).ShapeAsNumpy()[1:] = shapes[end.Name().decode()]
    return edited


if __name__ == "__main__":
    try:
        if sys.argv[2] == _WEIGHTS:
            _save_weights(Path(sys.argv[1]))
        else:
            convert(Path(sys.argv[1]), sys.argv[2])
    except Exception as error:
        Path(sys.argv[1], _PROBLEM).write_text(cause_of(error), "utf-8")
