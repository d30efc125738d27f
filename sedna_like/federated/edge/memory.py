"""What a worker remembers of its last round, and how that outlives its process."""

import logging
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import safetensors.numpy
import xxhash
from safetensors import SafetensorError, safe_open

from sedna_like.errors import InputError
from sedna_like.storage.tensor_files import parse_tensors
from sedna_like.weights.layout import Array
from sedna_like.weights.packing import Payload

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_UPDATE, _CARRIED = "update", "carried/"


@dataclass(frozen=True)
class Report:
    samples: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Assignment:
    """Training with an equal one would be training a round twice from one base."""

    job_id: str
    round: int
    base_digest: str


@dataclass(frozen=True)
class Memory:
    assignment: Assignment
    report: Report
    update: Payload | None = None
    carried: dict[str, Array] = field(default_factory=dict)
    """The estimator's state after that round."""


class MemoryFile:
    """One safetensors file, replaced atomically, so that the update and the state always match."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> Memory | None:
        if not self.path.exists():
            return None
        try:
            return self._parse()
        except (OSError, SafetensorError, KeyError, msgspec.MsgspecError) as error:
            logger.warning("%s is damaged (%s). Going on without it.", self.path, error)
            return None

    def write(self, memory: Memory) -> None:
        tensors = {_CARRIED + name: array for name, array in memory.carried.items()}
        if memory.update is not None:
            tensors[_UPDATE] = memory.update.data
        facts = msgspec.json.encode((memory.assignment, memory.report)).decode()
        metadata = {
            "format_version": str(FORMAT_VERSION),
            "facts": facts,
            "digest": _digest(facts, tensors),
        }
        draft = self.path.with_suffix(".draft")
        try:
            safetensors.numpy.save_file(tensors, draft, metadata)
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(self.path)
        except (OSError, SafetensorError) as error:
            # The update is still in memory, and the round is worth more than this copy.
            logger.warning(
                "Cannot write %s (%s). A restart would lose this round.", self.path, error
            )

    def _parse(self) -> Memory:
        with safe_open(self.path, "numpy") as file:
            metadata = file.metadata() or {}
        if (version := metadata["format_version"]) != str(FORMAT_VERSION):
            raise InputError(
                f"{self.path} has format version {version}, but this release reads "
                f"{FORMAT_VERSION}. Upgrade sedna_like."
            )
        tensors = parse_tensors(self.path.read_bytes())
        if _digest(metadata["facts"], tensors) != metadata["digest"]:
            raise SafetensorError("it does not match its digest")
        memory = Memory(*msgspec.json.decode(metadata["facts"], type=tuple[Assignment, Report]))
        update = Payload.of(tensors.pop(_UPDATE)) if _UPDATE in tensors else None
        carried = {name.removeprefix(_CARRIED): array for name, array in tensors.items()}
        return replace(memory, update=update, carried=carried)


def _digest(facts: str, tensors: dict[str, Array]) -> str:
    digest = xxhash.xxh3_128(facts.encode())
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view("uint8").data)
    return digest.hexdigest()
