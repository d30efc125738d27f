"""Walk a round's updates block by block, and assemble the next global model."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np

from sedna_like.errors import JobError
from sedna_like.strategies.fedavg import weighted_mean
from sedna_like.strategies.strategy import Block, Strategy
from sedna_like.weights.layout import Array, Role
from sedna_like.weights.packing import Packing, Payload, Segment, allocate

# With few workers a block fits the CPU's cache. With many, it is still long enough to read.
_ELEMENTS_PER_BLOCK = 2**17
_SHORTEST_BLOCK = 2**10


class Update(Protocol):
    @property
    def samples(self) -> int: ...

    def read(self, block: Segment) -> Array: ...


def reduce_updates(strategy: Strategy, packing: Packing, updates: Mapping[str, Update]) -> Payload:
    """Combine float tensors by `strategy`, in float64. Integers and booleans take the maximum."""
    # In name order: float addition is not associative, and a resumed job must match.
    ordered = [updates[name] for name in sorted(updates)]
    samples = np.array([update.samples for update in ordered], np.float64)
    length = max(_SHORTEST_BLOCK, _ELEMENTS_PER_BLOCK // len(ordered))
    scratch = np.empty((len(ordered), length))
    data = allocate(packing.size)
    for segment in packing.segments:
        for block in segment.blocks(length):
            result = block.view(data)
            if block.role == Role.INTEGER:
                np.max([update.read(block) for update in ordered], axis=0, out=result)
                continue
            values = scratch[:, : block.count]
            for row, update in zip(values, ordered, strict=True):
                row[:] = update.read(block)
            result[:] = strategy.combine(Block(values, samples))
            if not np.isfinite(result).all():
                raise JobError(
                    f"The strategy {strategy!r} gave NaN or infinity from finite updates, so the "
                    "round was not stored. Fix the strategy or its parameters, and start again."
                )
    return Payload.of(data)


def mean_metrics(reports: Iterable[tuple[int, Mapping[str, float]]]) -> dict[str, float]:
    """Average each metric over the (samples, metrics) reports that hold a finite value for it."""
    columns: dict[str, list[tuple[float, float]]] = {}
    for samples, metrics in reports:
        for name, value in metrics.items():
            if samples > 0 and math.isfinite(value):
                columns.setdefault(name, []).append((samples, value))
    return {name: _mean_of(pairs) for name, pairs in sorted(columns.items())}


def _mean_of(pairs: Sequence[tuple[float, float]]) -> float:
    table = np.array(pairs, np.float64)
    return float(weighted_mean(table[:, 1:], table[:, 0])[0])
