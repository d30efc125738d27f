"""A worker's last round, and the file in `state_dir` in which it outlives the process."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import safetensors.numpy
import xxhash
from safetensors import SafetensorError, safe_open

from sedna_like.durable import DiskFullError, drafted, is_full
from sedna_like.errors import DamagedError
from sedna_like.federated.results import Result
from sedna_like.storage import versioned
from sedna_like.storage.tensor_files import parse_tensors
from sedna_like.weights.layout import Array
from sedna_like.weights.packing import Payload

logger = logging.getLogger(__name__)

_UPDATE, _CARRIED, _BEFORE = "update", "carried/", "before/"


@dataclass(frozen=True)
class UpdateKey:
    """What an update was trained from. With a matching key it need not be trained again."""

    job_id: str
    round: int
    base_digest: str
    hyperparameters_digest: str | None = None
    """None in a file of the first release, whose update is taken to match."""

    def matches(self, wanted: "UpdateKey") -> bool:
        return self in (wanted, replace(wanted, hyperparameters_digest=None))


@dataclass(frozen=True)
class TrainedRound:
    """All that one round of training has given."""

    key: UpdateKey
    result: Result
    update: Payload | None = None
    carried: dict[str, Array] = field(default_factory=dict)
    """The estimator's state after that round."""
    before: dict[str, Array] = field(default_factory=dict)
    """Its state before that round, for when the round is redone or turns out to be too many."""


@dataclass(frozen=True, kw_only=True)
class _Record:
    """The JSON in the file's metadata."""

    format_version: int = 2
    """Version 1 did not hold the estimator's state from before the round."""
    assignment: UpdateKey
    report: Result


class StateFile:
    """One safetensors file, replaced atomically, so that the update and the state always match."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> TrainedRound | None:
        self._remove_old_drafts()
        if not self.path.exists():
            return None
        try:
            return self._parse()
        except (OSError, SafetensorError, KeyError, DamagedError) as error:
            logger.warning("%s is damaged (%s). Going on without it.", self.path, error)
            return None

    def write(self, trained: TrainedRound) -> None:
        tensors = {_CARRIED + name: array for name, array in trained.carried.items()}
        tensors |= {_BEFORE + name: array for name, array in trained.before.items()}
        if trained.update is not None:
            tensors[_UPDATE] = trained.update.data
        record = versioned.encode(_Record(assignment=trained.key, report=trained.result))
        metadata = {"record": record.decode(), "digest": _digest(record, tensors)}
        try:
            with drafted(self.path) as draft:
                safetensors.numpy.save_file(tensors, draft, metadata)
        except (OSError, SafetensorError) as error:
            # An update can be trained again, but a restart would go on from the wrong state.
            if trained.carried and is_full(error):
                raise DiskFullError(
                    f"Cannot write {self.path}: its disk is full. Make room for --state-dir."
                ) from error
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
        carried, before = (
            {name.removeprefix(prefix): v for name, v in tensors.items() if name.startswith(prefix)}
            for prefix in (_CARRIED, _BEFORE)
        )
        return TrainedRound(record.assignment, record.report, update, carried, before)

    def _remove_old_drafts(self) -> None:
        """Remove what kills left under the first release, each as large as the model."""
        for draft in (self.path.with_suffix(".draft"), *self.path.parent.glob(".tmp??????")):
            with suppress(OSError):
                draft.unlink()


def _digest(record: bytes, tensors: dict[str, Array]) -> str:
    digest = xxhash.xxh3_128(record)
    for name, array in sorted(tensors.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode())
        digest.update(array.reshape(-1).view("uint8").data)
    return digest.hexdigest()
