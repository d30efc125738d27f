"""What a strategy is given, and what it returns."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Block:
    """The same short run of float weights from every worker. Its arrays are reused afterwards."""

    values: Floats
    """One row for each worker, in the order of their names."""
    samples: Floats
    """Each worker's sample count, above 0."""


@runtime_checkable
class Strategy(Protocol):
    """Combines a round's updates block by block, so memory does not grow with the workers."""

    def combine(self, block: Block) -> Floats:
        """Return the new global weights for one block."""
