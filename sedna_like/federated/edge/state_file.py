"""A worker's last round, and the file in `state_dir` in which it outlives the process."""

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.numpy
import xxhash
from safetensors import SafetensorError, safe_open

from sedna_like.errors import DamagedError
from sedna_like.storage import versioned
from sedna_like.storage.tensor_files import parse_tensors
from sedna_like.weights.layout import Array
from sedna_like.weights.packing import Payload

logger = logging.getLogger(__name__)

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
class TrainedRound:
    assignment: Assignment
    report: Report
    update: Payload | None = None
    carried: dict[str, Array] = field(default_factory=dict)
    """The estimator's state after that round."""


@dataclass(frozen=True, kw_only=True)
class _Record:
    format_version: int = 1
    assignment: Assignment
    report: Report


class StateFile:
    """One safetensors file, replaced atomically, so that the update and the state always match."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> TrainedRound | None:
        if not self.path.exists():
            return None
        try:
            return self._parse()
        except (OSError, SafetensorError, KeyError, DamagedError) as error:
            logger.warning("%s is damaged (%s). Going on without it.", self.path, error)
            return None

    def write(self, trained: TrainedRound) -> None:
        tensors = {_CARRIED + name: array for name, array in trained.carried.items()}
        if trained.update is not None:
            tensors[_UPDATE] = trained.update.data
        record = versioned.encode(_Record(assignment=trained.assignment, report=trained.report))
        metadata = {"record": record.decode(), "digest": _digest(record, tensors)}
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

    def _parse(self) -> TrainedRound:
        with safe_open(self.path, "numpy") as file:
            metadata = file.metadata() or {}
        content = metadata["record"].encode()
        record = versioned.decode(content, _Record, str(self.path))
        tensors = parse_tensors(self.path.read_bytes())
        if _digest(content, tensors) != metadata["digest"]:
            raise DamagedError("it does not match its digest")
        update = Payload.of(tensors.pop(_UPDATE)) if _UPDATE in tensors else None
        carried = {name.removeprefix(_CARRIED): array for name, array in tensors.items()}
        return TrainedRound(record.assignment, record.report, update, carried)


def _digest(record: bytes, tensors: dict[str, Array]) -> str:
    digest = xxhash.xxh3_128(record)
    for name, array in sorted(tensors.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode())
        digest.update(array.reshape(-1).view("uint8").data)
    return digest.hexdigest()
