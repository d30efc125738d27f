"""Records as JSON that carries its format's version."""

from dataclasses import dataclass
from typing import TypeVar

import msgspec

from sedna_like.errors import DamagedError, InputError, printable

Record = TypeVar("Record")


@dataclass(frozen=True)
class _Versioned:
    format_version: int


def encode(record: object) -> bytes:
    return msgspec.json.encode(record, order="deterministic") + b"\n"


def decode(content: bytes, kind: type[Record], url: str, newest: int) -> Record:
    try:
        version = msgspec.json.decode(content, type=_Versioned).format_version
        if version > newest:
            # Not damage: falling back to an earlier record would fork a newer release's work.
            raise InputError(
                f"{url} has format version {version}, but this release reads up to {newest}. "
                "Upgrade sedna_like."
            )
        return msgspec.json.decode(content, type=kind)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedError(f"{url} is damaged: {printable(str(error))}.") from error
