"""Carry any input or result of a Sedna script as one row of bytes. Nothing is pickled."""

from typing import Any

import msgspec
import numpy as np

from sedna_like.errors import InputError
from sedna_like.inference.messages import decode_rows, encode_rows
from sedna_like.transport.v1 import inference_pb2 as pb
from sedna_like.weights.layout import DTYPES, Array

_ARRAY = 1


def wrap(value: Any) -> Array:
    return np.frombuffer(msgspec.msgpack.encode(value, enc_hook=_encoded), np.uint8)[None]


def unwrap(rows: Array) -> Any:
    """Arrays come out as lists, as they do from Sedna's JSON."""
    try:
        return msgspec.msgpack.decode(rows.tobytes(), ext_hook=_decoded)
    except msgspec.DecodeError as error:
        raise InputError(
            "Only one side uses sedna_like.compat. Pair its JointInference with BigModelService."
        ) from error


def _encoded(value: Any) -> Any:
    if not hasattr(value, "__array__"):
        raise InputError(
            f"A {type(value).__name__} cannot travel between edge and cloud. "
            "Use arrays, lists, dicts, numbers and text."
        )
    array = np.asarray(value)
    if array.ndim and array.size and array.dtype.name in DTYPES:
        return msgspec.msgpack.Ext(_ARRAY, encode_rows(array).SerializeToString())
    return array.tolist()


def _decoded(code: int, content: memoryview) -> Any:
    return decode_rows(pb.Rows.FromString(bytes(content))).tolist()
