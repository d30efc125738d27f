"""Requests and responses of the Open Inference Protocol, in JSON and with binary tensors."""

import base64
import math
import re
import struct
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, cast

import msgspec
import numpy as np

from sedna_like.backend.export.named_tensors import as_records
from sedna_like.data import Schema
from sedna_like.data.images import resized
from sedna_like.data.names import key_of, listed
from sedna_like.errors import InputError, printable
from sedna_like.inference.messages import PIECE_BYTES, OutputError, as_array, name_of_dtype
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

_SLICE_BYTES = 2**17
"""The bytes of a JSON array that are decoded at once, since Python's numbers take much memory."""
_Infinity = Literal["Infinity", "-Infinity"]
_FLOATS = msgspec.json.Decoder(list[float | bool | _Infinity | Literal["NaN"] | None])
_WHOLE_NUMBERS = msgspec.json.Decoder(list[int | float | bool | None])
_DATA_KEY = re.compile(rb'"data"\s*:\s*\[')
_NOT_NESTING = bytes(set(range(256)) - set(b"[],"))
_NOT_FINITE = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|(NaN|-?Infinity)', re.DOTALL)
"""Finds the words that some clients write for numbers, which JSON lacks, and skips any string."""

Size = Annotated[int, msgspec.Meta(ge=0)]


class _Parameters(msgspec.Struct):
    """The `parameters` object in an Open Inference Protocol request, or in one of its tensors.

    The fields of the extensions for binary tensors and classification are read, and no others.
    """

    binary_data_size: Size | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: Size = 0


class _Input(msgspec.Struct):
    """An input tensor of an Open Inference Protocol request."""

    name: str
    shape: Annotated[list[Size], msgspec.Meta(min_length=1, max_length=MAX_DIMENSIONS)]
    datatype: str
    data: msgspec.Raw = msgspec.Raw(b"[]")
    parameters: _Parameters | None = None


class _Output(msgspec.Struct):
    """An output tensor that an Open Inference Protocol request asks for."""

    name: str
    parameters: _Parameters | None = None


class Request(msgspec.Struct):
    """The JSON part of an Open Inference Protocol request. Its tensors' data is not yet decoded."""

    inputs: Annotated[list[_Input], msgspec.Meta(min_length=1)]
    id: str | None = None
    outputs: Annotated[list[_Output], msgspec.Meta(max_length=16)] | None = None
    parameters: _Parameters | None = None

    def is_quick_to_read(self, size: int, schema: Schema) -> bool:
        """Return whether the rows of a body of `size` bytes, with little JSON, take little work."""
        if size <= PIECE_BYTES and not schema.images:
            return True
        first, *others = self.inputs
        return not others and first.datatype != "BYTES" and len(first.shape) > 1

    def needs_conversion(self, output: Array) -> bool:
        """Return whether the answer is anything but the bytes of `output` as they are."""
        is_binary, top_classes = self.wishes()
        return not is_binary or bool(top_classes) or output.dtype.kind == "U"

    def wishes(self) -> tuple[bool, int]:
        """Return whether the output is wanted in binary, and how many top classes, or 0."""
        is_binary, top_classes = bool(self.parameters and self.parameters.binary_data_output), 0
        for output in self.outputs or ():
            if own := output.parameters:
                is_binary = is_binary if own.binary_data is None else own.binary_data
                top_classes = own.classification
        return is_binary, top_classes


_REQUEST = msgspec.json.Decoder(Request)


def read_json(json: memoryview) -> Request:
    """Parse the JSON part of an HTTP inference request."""
    try:
        try:
            request = _with_first_data_unread(json) or _REQUEST.decode(json)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            request = _REQUEST.decode(_in_strict_json(json))
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(
            f"The request cannot be read: {printable(str(error), 200)}. Send JSON such as "
            '{"inputs": [{"name": "x", "shape": [1, 2], "datatype": "FP32", "data": [0.5, 1]}]}.'
        ) from error
    for output in request.outputs or ():
        if output.name != OUTPUT:
            raise InputError(f"There is no output {listed([output.name])}. Ask for '{OUTPUT}'.")
    return request


def read_rows(request: Request, binary: memoryview, schema: Schema) -> Array:
    """Decode a request's inputs, whose binary tensors are in `binary`, as one array of rows.

    The inputs are taken out of `request`, since they would keep the whole body in memory.
    """
    tensors, total = {}, 0
    inputs, request.inputs = request.inputs, []
    for each in inputs:
        size = each.parameters.binary_data_size if each.parameters else None
        try:
            if each.name in tensors:
                raise ValueError("it is given twice")
            tensors[each.name] = _tensor(each, None if size is None else binary[:size], schema)
        except (ValueError, OverflowError, FloatingPointError, RecursionError) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(
                f"Cannot read the input {listed([each.name])}: {printable(str(error), 200)}. "
                "Check its shape, datatype and data."
            ) from error
        _check_size(total := total + tensors[each.name].nbytes)
        binary = binary[size or 0 :]
    rows = _rows(tensors, schema)
    is_view = len(binary.obj) > 2 * rows.nbytes + PIECE_BYTES  # type: ignore[arg-type]
    return rows.copy() if is_view else rows


def write_response(
    head: dict[str, Any], request: Request, output: Array, classes: Sequence[str]
) -> tuple[bytes, memoryview | None]:
    """Encode a model's output as an Open Inference Protocol response: (JSON, binary tensor data).

    The JSON includes the fields in `head`, such as the model's name. Unless the request asks for
    binary data, the output's values are in the JSON, and the binary part is None.
    """
    is_binary, top_classes = request.wishes()
    if top_classes:
        output = _top_classes(output, top_classes, classes)
    tensor, binary = description_of(OUTPUT, output), None
    if not is_binary:
        tensor["data"] = _json_data(output.ravel())
    else:
        if output.dtype.kind == "U":
            texts = map(str.encode, output.ravel().tolist())
            binary = memoryview(b"".join(len(text).to_bytes(4, "little") + text for text in texts))
        else:
            values = np.ascontiguousarray(output, DTYPES[name_of_dtype(output.dtype)])
            binary = values.reshape(-1).view(np.uint8).data
        tensor["parameters"] = {"binary_data_size": len(binary)}
    named = head if request.id is None else head | {"id": request.id}
    return msgspec.json.encode(named | {"outputs": [tensor]}), binary


def _json_data(values: Array) -> msgspec.Raw:
    """Encode a flat array as JSON, with null for NaN, and "Infinity" or "-Infinity" as strings.

    The protocol's clients all turn those strings into numbers, and KServe's refuses the bare words.
    """
    if values.size > MAX_JSON_VALUES:
        raise InputError(
            f"The output has {values.size:,} values, but JSON is limited to "
            f"{MAX_JSON_VALUES:,}. Send fewer rows, or set the parameter binary_data_output."
        )
    parts = []
    for start in range(0, len(values), 2**14):  # In slices, as for reading.
        part = values[start : start + 2**14]
        json = msgspec.json.encode(items := part.tolist())
        if b"null" in json and values.dtype.kind != "U":
            for place in np.isinf(part).nonzero()[0].tolist():
                items[place] = "Infinity" if items[place] > 0 else "-Infinity"
            json = msgspec.json.encode(items)
        parts.append(json[1:-1])
    return msgspec.Raw(b"[%b]" % b",".join(parts))


def _top_classes(output: Array, count: int, classes: Sequence[str]) -> Array:
    """Return each row's highest scores as "SCORE:INDEX:NAME", as in Triton's classification."""
    if output.dtype.kind == "U" or output.dtype.names or not output.size:
        raise InputError("The model does not answer with scores. Leave out `classification`.")
    scores = output.reshape(len(output), -1)
    count, longest = min(count, scores.shape[1]), max(map(len, classes), default=0)
    _check_size(16 * scores.size + len(scores) * count * (2 * _TEXT_CELL_BYTES + 4 * longest))
    is_named = len(classes) == scores.shape[1]
    best = np.argsort(-scores.astype(np.float64), axis=1, kind="stable")[:, :count]
    texts = [
        f"{row[index]!s}:{index}" + (f":{classes[index]}" if is_named else "")
        for row, indices in zip(scores, best.tolist(), strict=True)
        for index in indices
    ]
    return np.array(texts, str).reshape(best.shape)


def description_of(name: str, tensor: Array) -> dict[str, Any]:
    datatype = "BYTES" if tensor.dtype.kind == "U" else _DATATYPES.get(name_of_dtype(tensor.dtype))
    if datatype is None:
        raise OutputError(f"The protocol has no datatype for {tensor.dtype}. Return real numbers.")
    return {"name": name, "datatype": datatype, "shape": list(tensor.shape)}


def _tensor(given: _Input, binary: memoryview | None, schema: Schema) -> Array:
    count = math.prod(given.shape)
    if not count:
        raise ValueError("it is empty")
    if given.datatype != "BYTES" and given.datatype not in _DTYPES:
        raise ValueError(f"its datatype is none of BYTES, {', '.join(_DTYPES)}")
    if given.datatype == "BYTES":
        _check_size(count * _TEXT_CELL_BYTES)
        items = _json_texts(given) if binary is None else _split(binary, count)
        values = _images(items, schema) if schema.images else _texts(items)
    elif binary is None:
        parts = [_numbers(part, given.datatype) for part in _flat_slices(given, count)]
        values = np.concatenate(parts) if parts[1:] else parts[0]
    else:
        values = np.frombuffer(binary, DTYPES[_DTYPES[given.datatype]])
    if len(values) != count:
        raise ValueError(f"it has {len(values)} values, but its shape has {count}")
    return values if values.ndim > 1 else values.reshape(given.shape)


def _with_first_data_unread(json: memoryview) -> Request | None:
    """Parse a request around its first tensor's long, flat array of numbers, or else return None.

    Merely passing over that array would take the parser a third of the time that decoding it takes.
    The array is checked when it is decoded.
    """
    if len(json) <= _SLICE_BYTES or not (key := _DATA_KEY.search(json[:4096])):
        return None
    body = cast(bytes, json.obj)  # The JSON is its start, and a view cannot be searched quickly.
    start, end = key.end(), body.find(b"]", key.end(), len(json))
    # These begin a nested array, an object, a string, NaN and Infinity.
    if end < _SLICE_BYTES or any(body.find(mark, start, end) >= 0 for mark in b'[{"NI'):
        return None
    request = _REQUEST.decode(b" null ".join((json[: start - 1], json[end + 1 :])))
    if bytes(request.inputs[0].data) != b"null":  # The array belongs to something else.
        return None
    request.inputs[0].data = msgspec.Raw(json[start - 1 : end + 1])
    return request


def _in_strict_json(json: memoryview) -> bytearray:
    """Replace the bare words NaN by null, and Infinity by a string, which a JSON parser accepts."""
    strict, done = bytearray(), 0
    for found in _NOT_FINITE.finditer(json):
        if word := found[1]:
            strict += json[done : found.start()]
            strict += b"null" if word == b"NaN" else b'"%b"' % word
            done = found.end()
    strict += json[done:]
    return strict


def _flat_slices(given: _Input, count: int) -> Iterator[bytes]:
    """Split a tensor's JSON numbers, which are flat or nested as its shape, into flat arrays."""
    data = bytes(given.data)
    if not data.startswith(b"["):
        raise ValueError("its data is no array")
    if data.find(b"[", 1) > 0:
        nesting, wanted = data.translate(None, _NOT_NESTING), b""
        for length in reversed(given.shape):
            if length * (len(wanted) + 1) <= len(nesting):
                wanted = b"[%b]" % ((wanted + b",") * length)[:-1]
        if nesting != wanted or nesting.count(b",") != count - 1:
            raise ValueError("its data is nested unevenly, or otherwise than its shape")
        data = b"[%b]" % data.translate(None, b"[]")
    if len(data) <= _SLICE_BYTES:
        yield data
        return
    start = 1
    while (end := data.find(b",", start + _SLICE_BYTES)) > 0:
        yield b"[%b]" % data[start:end]
        start = end + 1
    yield b"[" + data[start:]


def _numbers(json: bytes, datatype: str) -> Array:
    """Decode a flat JSON array. A gap becomes NaN, so whole numbers with one become floats."""
    dtype, is_float = DTYPES[_DTYPES[datatype]], "F" in datatype
    try:
        items = (_FLOATS if is_float else _WHOLE_NUMBERS).decode(json)
    except msgspec.MsgspecError as error:
        raise ValueError(f"its data is not all {datatype}") from error
    if is_float:
        # This takes less than NumPy's time, but knows no gaps, and explains no overflow.
        if dtype.char in "efd":
            try:
                return np.frombuffer(struct.pack(f"<{len(items)}{dtype.char}", *items), dtype)
            except (struct.error, OverflowError):
                pass
        with np.errstate(over="raise"):
            return np.array(items, np.float64).astype(dtype)
    if b"null" in json:
        return np.array(items, np.float64)
    values = np.array(items, dtype)
    if values.tolist() != items:
        raise ValueError(f"it holds numbers that are not {datatype}")
    return values


def _json_texts(given: _Input) -> list[str]:
    """Decode a tensor's JSON strings, which are flat or nested as its shape. A gap becomes ""."""
    data = bytes(given.data)
    # An empty array or object has two bytes, and takes about a hundred once it is decoded.
    _check_size((data.count(b"[") + data.count(b"{") - 1) * _TEXT_CELL_BYTES)
    values = np.array(msgspec.json.decode(data, type=list), object)
    if values.ndim > 1 and list(values.shape) != given.shape:
        raise ValueError(f"its data is nested as {list(values.shape)}")
    texts = ["" if text is None else text for text in values.ravel()]
    if not set(map(type, texts)) <= {str}:
        raise ValueError("its data is not all BYTES, or is nested unevenly")
    return texts


def _split(binary: memoryview, count: int) -> list[bytes]:
    """Split a binary BYTES tensor into its elements, each of which follows its 4-byte length."""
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
