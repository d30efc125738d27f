"""Why an update does not count, and the check that a whole upload must pass."""

from enum import StrEnum, auto
from typing import NamedTuple

import numpy as np
import xxhash

from sedna_like.federated.cloud.staging import Upload
from sedna_like.weights.layout import is_float

_CHECKED_ELEMENTS = 2**18


class FaultKind(StrEnum):
    CHECKSUM = auto()
    ESTIMATOR = auto()
    INVALID = auto()
    NOT_FINITE = auto()
    STAGING = auto()
    STALE = auto()

    @property
    def may_recover(self) -> bool:
        """Say whether asking the worker again could give another result."""
        return self in (FaultKind.CHECKSUM, FaultKind.ESTIMATOR, FaultKind.STAGING)


class Fault(NamedTuple):
    kind: FaultKind
    reason: str


def fault_of(upload: Upload, *, compressed: bool) -> Fault | None:
    digest, first_bad = xxhash.xxh3_128(), None
    for segment in upload.packing.segments:
        floats = is_float(segment.dtype.name)
        for block in segment.blocks(_CHECKED_ELEMENTS):
            values = upload.read(block)
            digest.update(values.view(np.uint8).data)
            if floats and first_bad is None and not (finite := np.isfinite(values)).all():
                first_bad = block.offset + int(finite.argmin()) * block.dtype.itemsize
    if digest.hexdigest() != upload.digest:
        return Fault(FaultKind.CHECKSUM, "its bytes do not match their digest")
    if first_bad is not None:
        # The tensors of a compressed upload are not the model's.
        holder = "it" if compressed else f"tensor {upload.packing.position_at(first_bad)}"
        return Fault(FaultKind.NOT_FINITE, f"{holder} holds NaN or infinity")
    return None


def staging_fault(error: OSError) -> Fault:
    reason = f"the aggregator could not stage it in TMPDIR ({error.strerror})"
    return Fault(FaultKind.STAGING, reason)
