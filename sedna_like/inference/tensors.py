"""Requests and responses of the Open Inference Protocol, in JSON and with binary tensors."""

import base64
import math
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np

from sedna_like.backend.export.named_tensors import as_records
from sedna_like.data import Schema
from sedna_like.data.images import resized
from sedna_like.data.names import key_of, listed
from sedna_like.errors import InputError, printable
from sedna_like.inference.messages import as_array
from sedna_like.transport.endpoints import MAX_PREDICTION_BYTES
from sedna_like.weights.layout import DTYPES, MAX_DIMENSIONS, Array

OUTPUT = "output"
MAX_JSON_BYTES = 16 * 2**20
MAX_JSON_VALUES = 2**22
"""The maximum number of values in a model output that the HTTP API returns as JSON.

JSON takes much memory to build, so a larger output must be requested as binary data.
"""

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{u.upper()}INT{bits}": f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)},
}
_DATATYPES = {name: datatype for datatype, name in _DTYPES.items()}
_TEXT_CELL_BYTES = 128
"""The bytes assumed for each element of a NumPy string array, to estimate a request's memory.

When a column of numbers is joined with text, NumPy turns each number into a string of this size.
"""

Size = Annotated[int, msgspec.Meta(ge=0)]


@dataclass(frozen=True)
class _Parameters:
    """The `parameters` object in an Open Inference Protocol request, or in one of its tensors.

    Only the fields of the protocol's binary tensor extension are read. Any others are ignored.
    """

    binary_data_size: Size | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False


@dataclass(frozen=True)
class _Input:
    """An input tensor of an Open Inference Protocol request."""

    name: str
    shape: Annotated[list[Size], msgspec.Meta(min_length=1, max_length=MAX_DIMENSIONS)]
    datatype: str
    data: list[Any] | None = None
    parameters: _Parameters | None = None


@dataclass(frozen=True)
class _Output:
    """An output tensor that an Open Inference Protocol request asks for."""

    name: str
    parameters: _Parameters | None = None


@dataclass(frozen=True)
class _Request:
    """The JSON body of an Open Inference Protocol request."""

    inputs: Annotated[list[_Input], msgspec.Meta(min_length=1)]
    id: str | None = None
    outputs: list[_Output] | None = None
    parameters: _Parameters | None = None


@dataclass(frozen=True)
class InferRequest:
    """A decoded HTTP prediction request: its input rows, its id, and whether to reply in binary."""

    rows: Array
    id: str | None
    wants_binary: bool


def read_request(body: memoryview, json_size: int, schema: Schema) -> InferRequest:
    """Parse an HTTP inference request: `json_size` bytes of JSON, and then any binary tensors."""
    try:
        request = msgspec.json.decode(body[:json_size], type=_Request)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(
            f"The request cannot be read: {printable(str(error), 200)}. Send JSON such as "
            '{"inputs": [{"name": "x", "shape": [1, 2], "datatype": "FP32", "data": [0.5, 1]}]}.'
        ) from error
    wants_binary = bool(request.parameters and request.parameters.binary_data_output)
    for output in request.outputs or ():
        if output.name != OUTPUT:
            raise InputError(f"There is no output {listed([output.name])}. Ask for '{OUTPUT}'.")
        if output.parameters and output.parameters.binary_data is not None:
            wants_binary = output.parameters.binary_data
    tensors, binary = {}, body[json_size:]
    for each in request.inputs:
        size = each.parameters.binary_data_size if each.parameters else None
        try:
            if each.name in tensors:
                raise ValueError("it is given twice")
            tensors[each.name] = _tensor(each, None if size is None else binary[:size], schema)
        except (ValueError, OverflowError, FloatingPointError) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(
                f"Cannot read the input {listed([each.name])}: {printable(str(error), 200)}. "
                "Check its shape, datatype and data."
            ) from error
        binary = binary[size or 0 :]
    return InferRequest(_rows(tensors, schema), request.id, wants_binary)


def write_response(head: dict[str, Any], output: Array, as_binary: bool) -> tuple[bytes, bytes]:
    """Encode a model's output as an Open Inference Protocol response: (JSON, binary tensor data).

    The JSON includes the fields in `head`, such as the model's name. Unless `as_binary` is true,
    the output's values are in the JSON, and the binary part is empty.
    """
    tensor, binary = description_of(OUTPUT, output), b""
    if not as_binary:
        if output.size > MAX_JSON_VALUES:
            raise InputError(
                f"The output has {output.size:,} values, but JSON is limited to "
                f"{MAX_JSON_VALUES:,}. Send fewer rows, or set the parameter binary_data_output."
            )
        tensor["data"] = output.ravel().tolist()
    else:
        if output.dtype.kind == "U":
            texts = map(str.encode, output.ravel().tolist())
            binary = b"".join(len(text).to_bytes(4, "little") + text for text in texts)
        else:
            binary = np.asarray(output, DTYPES[output.dtype.name]).tobytes()
        tensor["parameters"] = {"binary_data_size": len(binary)}
    return msgspec.json.encode(head | {"outputs": [tensor]}), binary


def description_of(name: str, tensor: Array) -> dict[str, Any]:
    datatype = "BYTES" if tensor.dtype.kind == "U" else _DATATYPES.get(tensor.dtype.name)
    if datatype is None:
        raise InputError(f"The protocol has no datatype for {tensor.dtype}. Return real numbers.")
    return {"name": name, "datatype": datatype, "shape": list(tensor.shape)}


def _tensor(given: _Input, binary: memoryview | None, schema: Schema) -> Array:
    count = math.prod(given.shape)
    if not count:
        raise ValueError("it is empty")
    if given.datatype != "BYTES" and given.datatype not in _DTYPES:
        raise ValueError(f"its datatype is none of BYTES, {', '.join(_DTYPES)}")
    if given.datatype == "BYTES":
        items = _json_values(given, {str}).tolist() if binary is None else _split(binary, count)
        values = _images(items, schema) if schema.images else _texts(items)
    elif binary is None:
        numbers = _json_values(given, {bool, int, float})
        with np.errstate(over="raise"):
            values = numbers.astype(DTYPES[_DTYPES[given.datatype]])
        if values.dtype.kind in "biu" and (values != numbers).any():
            raise ValueError(f"it holds numbers that are not {given.datatype}")
    else:
        values = np.frombuffer(binary, DTYPES[_DTYPES[given.datatype]])
    if len(values) != count:
        raise ValueError(f"it has {len(values)} values, but its shape has {count}")
    return values if values.ndim > 1 else values.reshape(given.shape)


def _json_values(given: _Input, kinds: set[type]) -> Array:
    values = np.array(given.data or [], object)
    if values.ndim > 1 and list(values.shape) != given.shape:
        raise ValueError(f"its data is nested as {list(values.shape)}")
    if not set(map(type, values.flat)) <= kinds:
        raise ValueError(f"its data is not all {given.datatype}, or is nested unevenly")
    return values.ravel()


def _split(binary: memoryview, count: int) -> list[bytes]:
    """Split a binary BYTES tensor into its elements, each of which follows its 4-byte length."""
    _check_size(count * _TEXT_CELL_BYTES)
    items: list[bytes] = []
    while len(binary) and len(items) <= count:
        end = 4 + int.from_bytes(binary[:4], "little")
        if end > len(binary):
            raise ValueError("its last element is cut short")
        items.append(binary[4:end].tobytes())
        binary = binary[end:]
    return items


def _texts(items: list[str] | list[bytes]) -> Array:
    _check_size(4 * len(items) * max(map(len, items), default=0))
    return np.array([item if isinstance(item, str) else item.decode() for item in items], str)


def _images(items: list[str] | list[bytes], schema: Schema) -> Array:
    """Decode the image files in an HTTP request into pixel arrays of the model's input size.

    Each item is a file's content, as bytes or as Base64 text. It is never treated as a file path.
    """
    assert schema.images
    _check_size(4 * len(items) * math.prod(schema.images.shape))
    files = [base64.b64decode(item) if isinstance(item, str) else item for item in items]
    return resized(np.fromiter(files, object, len(files)), schema.images)


def _rows(tensors: dict[str, Array], schema: Schema) -> Array:
    (name, first), *others = tensors.items()
    if not others and (first.ndim > 1 or key_of(name) not in map(key_of, schema.columns)):
        return first
    if not schema.columns:
        return _several_inputs(tensors, schema)
    if any(each.shape not in ((len(first),), (len(first), 1)) for each in tensors.values()):
        raise InputError("The columns differ in shape. Give each as [ROWS] or [ROWS, 1].")
    _check_size(len(first) * len(schema.inputs) * (_TEXT_CELL_BYTES if schema.categories else 8))
    return as_array({name: each.ravel() for name, each in tensors.items()}, schema)


def _several_inputs(tensors: dict[str, Array], schema: Schema) -> Array:
    """Join the inputs of a model that takes several into one array, which a queue can batch."""
    if schema.images or schema.mean:
        raise InputError(
            f"The request has the inputs {listed(list(tensors))}, but the model names no columns. "
            "Give one input."
        )
    records: Array = as_records(tensors)
    return records


def _check_size(size: int) -> None:
    if size > MAX_PREDICTION_BYTES:
        raise InputError(
            f"The rows would take up more than {MAX_PREDICTION_BYTES:,} bytes. Send fewer at once."
        )
