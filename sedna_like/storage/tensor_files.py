"""Payloads as safetensors files.

A payload already is a safetensors body, so only the header is written here: the library would copy
the whole model twice to produce the same file.
"""

import json

import numpy as np
import safetensors

from sedna_like.errors import DamagedError
from sedna_like.weights.layout import DTYPES, Array
from sedna_like.weights.packing import Bytes, Packing, Payload

_ALIGNMENT = 64


def _dtype_code(name: str) -> str:
    for word, code in (("bfloat", "BF"), ("float", "F"), ("uint", "U"), ("int", "I")):
        if name.startswith(word):
            return code + name.removeprefix(word)
    return "BOOL"


def header_of(packing: Packing) -> bytes:
    """Return what precedes the payload. Each tensor is named by its position in the model."""
    entries = {
        f"{position:05d}": {
            "dtype": _dtype_code(place.dtype.name),
            "shape": packing.layout.tensors[position].shape,
            "data_offsets": (place.offset, place.offset + place.nbytes),
        }
        for position, place in packing.places.items()
    }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def payload_of(content: Bytes | None, packing: Packing, digest: str, url: str) -> Payload:
    """Return the payload of a stored file, having checked every byte of it."""
    if content is None:
        raise DamagedError(f"{url} is missing: it was pruned or deleted.")
    header = header_of(packing)
    payload = Payload.of(content[len(header) :])
    intact = content[: len(header)].tobytes() == header and len(payload.data) == packing.size
    if not intact or payload.digest != digest:
        raise DamagedError(f"{url} is damaged: it does not match its manifest's digest and layout.")
    return payload


def parse_tensors(content: bytes) -> dict[str, Array]:
    """Like safetensors.numpy.load, which cannot read bfloat16."""
    names = {_dtype_code(name): name for name in DTYPES}
    return {
        name: np.frombuffer(found["data"], DTYPES[names[found["dtype"]]]).reshape(found["shape"])
        for name, found in safetensors.deserialize(content)  # type: ignore[no-untyped-call]
    }
