"""Run exported LiteRT and ONNX models, without TensorFlow or PyTorch."""

import os
import re
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sedna_like.backend.export.named_tensors import from_records
from sedna_like.backend.structures import as_inputs, from_outputs, mapped, signature_name
from sedna_like.data.names import listed
from sedna_like.errors import InputError, cause_of, printable
from sedna_like.weights.layout import DTYPES, Array

# Otherwise ONNX Runtime may report its use to Microsoft. It reads this when it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_NUMPY_NAMES = {"float": "float32", "double": "float64"}


class Input(NamedTuple):
    """The shape and dtype of an exported model's input."""

    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]


class LiteRTModel:
    """Predicts with a .tflite file, in the LiteRT interpreter. It cannot be trained."""

    def __init__(self, content: bytes, title: str) -> None:
        try:
            from ai_edge_litert.interpreter import Interpreter  # type: ignore[import-untyped]
        except ImportError as error:
            raise InputError(
                f"{title} is a LiteRT model, but LiteRT is not installed. "
                "Install it with `pip install ai-edge-litert`, or with the extra `edge`."
            ) from error
        try:
            self._interpreter = Interpreter(model_content=content)
            self._interpreter.allocate_tensors()
        except (ValueError, RuntimeError) as error:
            raise InputError(
                f"LiteRT cannot run {title}: {printable(str(error), 300)}. Export it again."
            ) from error
        self._inputs, self._outputs = self._ends(title)
        if any(end["quantization"][0] for end in (*self._inputs.values(), *self._outputs.values())):
            raise InputError(
                f"{title} takes or gives quantised numbers. Convert it with floats at both ends."
            )
        self.inputs = [
            Input(
                tuple(None if size < 0 else int(size) for size in end["shape_signature"]),
                # LiteRT takes text as objects, where bytes would refuse all but ASCII.
                np.dtype(object if end["dtype"] is np.bytes_ else end["dtype"]),
            )
            for end in self._inputs.values()
        ]
        self._allocated = [tuple(end["shape"]) for end in self._inputs.values()]
        # An interpreter holds its tensors, so it serves one call at a time.
        self._running = threading.Lock()

    def predict(self, data: Any) -> Any:
        parts = zip(as_inputs(data, self._inputs).values(), self.inputs, strict=True)
        batch = [np.asarray(part, declared.dtype) for part, declared in parts]
        with self._running:
            if self.inputs[0].shape[0] in (None, len(batch[0])):
                return self._invoke(batch)
            rows = [
                self._invoke([part[row : row + 1] for part in batch])
                for row in range(len(batch[0]))
            ]
        return mapped(lambda *parts: np.concatenate(parts), *rows)

    def _ends(self, title: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return LiteRT's descriptions of the model's input and output tensors, each by name."""
        inputs = self._interpreter.get_input_details()
        outputs = self._interpreter.get_output_details()
        if len(inputs) == len(outputs) == 1 and not self._interpreter.get_signature_list():
            return {"input": inputs[0]}, {"output": outputs[0]}
        # Only a signature has the names: the converter shuffles the tensors themselves.
        for key in self._interpreter.get_signature_list():
            runner = self._interpreter.get_signature_runner(key)
            return runner.get_input_details(), runner.get_output_details()
        raise InputError(
            f"{title} has {len(inputs)} inputs and {len(outputs)} outputs, but no signature that "
            "names them. Convert it from a SavedModel."
        )

    def _invoke(self, batch: list[Array]) -> Any:
        if (shapes := [part.shape for part in batch]) != self._allocated:
            self._resize(shapes)
        for end, part in zip(self._inputs.values(), batch, strict=True):
            self._interpreter.set_tensor(end["index"], part)
        self._interpreter.invoke()
        read = self._interpreter.get_tensor
        return from_outputs({name: read(end["index"]) for name, end in self._outputs.items()})

    def _resize(self, shapes: list[tuple[int, ...]]) -> None:
        _check_shapes(shapes, self.inputs)
        # If this fails half-way, the next call must not take the old sizes for granted.
        self._allocated = []
        for end, shape in zip(self._inputs.values(), shapes, strict=True):
            self._interpreter.resize_tensor_input(end["index"], shape, strict=True)
        self._interpreter.allocate_tensors()
        self._allocated = shapes


ONNX_REFUSAL = "refused: "
"""The start of the name of a node that fails for bad inputs. The rest of it gives the reason."""
_FATAL = 4


class OnnxModel:
    """Predicts with an .onnx file, in ONNX Runtime. It cannot be trained.

    It never rounds or wraps a number to fit an input of whole numbers.
    """

    def __init__(self, content: bytes, title: str) -> None:
        try:
            import onnxruntime
        except ImportError as error:
            raise InputError(
                f"{title} is an ONNX model, but ONNX Runtime is not installed. "
                "Install it with `pip install onnxruntime`, or with the extra `torch`."
            ) from error
        # Not every provider: the one for Azure lets a model call a remote service.
        local = ("CUDAExecutionProvider", "CPUExecutionProvider")
        providers = [name for name in local if name in onnxruntime.get_available_providers()]
        options = onnxruntime.SessionOptions()
        # Otherwise its threads keep the other cores busy between calls, while they wait for more.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = onnxruntime.InferenceSession(content, options, providers=providers)
        except Exception as error:
            raise InputError(
                f"ONNX Runtime cannot run {title}: {printable(str(error), 300)} Export it again."
            ) from error
        self._names = [each.name for each in self._session.get_inputs()]
        self._outputs = [each.name for each in self._session.get_outputs()]
        self.inputs = [_declared(each, title) for each in self._session.get_inputs()]
        # A run that fails raises, so it need not also write its error to stderr.
        self._quiet = onnxruntime.RunOptions()
        self._quiet.log_severity_level = _FATAL

    def predict(self, data: Any) -> Any:
        data = from_records(data)
        if isinstance(data, dict) and (unknown := self._unknown_names(data)):
            raise InputError(
                f"The model has no input {listed(unknown)}, only {listed(self._names)}. "
                "Leave it out, or export the model with --data that has it."
            )
        is_only = isinstance(data, np.ndarray) and len(self._names) == 1
        named = {self._names[0]: data} if is_only else as_inputs(data, self._names)
        parts = {name: np.asarray(part) for name, part in named.items()}
        for (name, part), (_, dtype) in zip(parts.items(), self.inputs, strict=True):
            if dtype.kind in "biu" and not np.can_cast(part.dtype, dtype):
                with np.errstate(invalid="ignore"):
                    is_exact = (part.astype(dtype) == part).all()
                if not is_exact:
                    raise InputError(
                        f"The model takes {listed([name])} as {dtype}, which cannot hold all the "
                        "values given. Give whole numbers in its range, or export the model with "
                        "--data of floats."
                    )
        batch = [
            np.asarray(p, own.dtype) for p, own in zip(parts.values(), self.inputs, strict=True)
        ]
        _check_shapes([part.shape for part in batch], self.inputs)
        if self.inputs[0].shape[0] == 1:  # A file from elsewhere may be fixed to one row at a time.
            rows = zip(*(np.split(part, len(batch[0])) for part in batch), strict=True)
            outputs = map(np.concatenate, zip(*map(self._run, rows), strict=True))
        else:
            outputs = self._run(batch)
        return from_outputs(dict(zip(self._outputs, outputs, strict=True)))

    def _run(self, batch: Sequence[Array]) -> Any:
        inputs = dict(zip(self._names, batch, strict=True))
        try:
            return self._session.run(None, inputs, self._quiet)
        except Exception as error:
            if not type(error).__module__.startswith("onnxruntime"):
                raise
            if re.search("Failed to allocate memory|bad_alloc|out of memory", str(error)):
                raise MemoryError(cause_of(error, 300)) from error  # The rows are not at fault.
            named = re.search(f"Name:'{ONNX_REFUSAL}([^']*)'", str(error))
            raise InputError(
                f"The model refuses the batch: {named[1] if named else cause_of(error, 300)}. "
                "Give inputs like those that it was trained on."
            ) from error

    def _unknown_names(self, data: dict[Any, Any]) -> list[str]:
        known = set(map(signature_name, self._names))
        return [str(name) for name in data if signature_name(str(name)) not in known]


def _declared(end: Any, title: str) -> Input:
    kind = end.type.removeprefix("tensor(").removesuffix(")")
    if (dtype := _NUMPY_NAMES.get(kind, kind)) not in DTYPES or not end.shape:
        raise InputError(
            f"{title} has an input of the type {printable(end.type, 80)} and the shape "
            f"{printable(str(end.shape), 80)}. Export a model that takes rows of numbers."
        )
    return Input(tuple(n if isinstance(n, int) else None for n in end.shape), DTYPES[dtype])


def _check_shapes(shapes: list[tuple[int, ...]], inputs: list[Input]) -> None:
    for shape, (declared, _) in zip(shapes, inputs, strict=True):
        sizes = zip(declared[1:], shape[1:], strict=False)
        if len(shape) != len(declared) or any(own not in (None, n) for own, n in sizes):
            raise InputError(
                f"The batch has the shape {shape}, but the model takes rows of {declared[1:]}. "
                "Give an array of such rows, even for one."
            )
