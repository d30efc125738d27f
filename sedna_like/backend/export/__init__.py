"""Export models as .keras, SavedModel, LiteRT and ONNX. A framework is imported only on demand."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from sedna_like.errors import InputError


def import_tensorflow_formats() -> Any:
    if find_spec("tensorflow") is None:
        raise InputError(
            "Keras files and SavedModels need TensorFlow, which is not installed. "
            "Install it, or use a model from `sedna-like export --format litert`."
        )
    return import_module(f"{__name__}.tensorflow_formats")
