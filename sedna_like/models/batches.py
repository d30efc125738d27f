"""Run a model on more rows than it should get at once."""

from collections.abc import Callable
from copy import copy
from typing import Any

from sedna_like.backend.structures import leaves
from sedna_like.errors import blamed_on

BATCH_ROWS = 256


def in_batches(predict: Callable[[Any], Any], rows: Any, size: int = BATCH_ROWS) -> list[Any]:
    """Return what `predict` gives for each batch. It gets a copy, which it may scale in place."""

    def batch(part: Any, start: int) -> Any:
        if isinstance(part, dict):
            return {name: batch(column, start) for name, column in part.items()}
        return copy(part[start : start + size])

    count = len(leaves(rows)[0] if isinstance(rows, dict) else rows)
    with blamed_on("The estimator", "in predict"):
        return [predict(batch(rows, start)) for start in range(0, count, size)]
