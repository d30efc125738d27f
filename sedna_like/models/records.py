"""The JSON records of a model store, and the references that name them."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, NamedTuple

import msgspec
import xxhash

from sedna_like.errors import DamagedError, InputError
from sedna_like.settings import check_name
from sedna_like.weights.layout import MAX_MODEL_BYTES

FORMAT_VERSION = 1
LATEST = "latest"


class Reference(NamedTuple):
    name: str
    label: str
    """A version's number, an alias, or "latest"."""

    @classmethod
    def parse(cls, text: object) -> "Reference":
        """Read NAME, NAME@NUMBER or NAME@ALIAS. A `ModelVersion` names itself."""
        name, at, label = str(text).partition("@")
        check_name(name, "model")
        if at:
            check_name(label, "version or alias")
        return cls(name, label or LATEST)

    @property
    def is_alias(self) -> bool:
        return self.label != LATEST and not self.label.isdecimal()

    def __str__(self) -> str:
        return f"{self.name}@{self.label}"


def check_alias(alias: str) -> None:
    check_name(alias, "model's alias")
    if not Reference("", alias).is_alias:
        raise InputError(
            f"'{alias}' cannot be an alias, because it names a version already. "
            "Choose a word such as production."
        )


@dataclass(frozen=True, kw_only=True)
class ModelVersion:
    """One version of a model. It exists exactly when this record does, and never changes."""

    format_version: int = FORMAT_VERSION
    name: str
    number: int
    format: str
    """keras, saved_model, litert, safetensors, or custom for an estimator's own."""
    # The pattern keeps an edited record from pointing outside its model.
    file: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{1,64}\Z")]
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_MODEL_BYTES)]
    digest: str
    """XXH3-128 of the file."""
    created_at: datetime
    estimator: str | None
    """The name of the class that must be given to run it, if the file alone is not enough."""
    schema: dict[str, Any]
    metrics: dict[str, float]
    origin: dict[str, Any]

    def check(self, content: bytes) -> None:
        if digest_of(content) != self.digest:
            raise DamagedError(
                f"The file of {self} does not match its digest. Restore it, or use another version."
            )

    def __str__(self) -> str:
        return f"{self.name}@{self.number}"


@dataclass(frozen=True, kw_only=True)
class Move:
    """One move of an alias. The alias points where its last move says."""

    format_version: int = FORMAT_VERSION
    number: int
    version: int
    moved_at: datetime
    undo: int | None
    """The earlier move that a rollback restores."""


def digest_of(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)
