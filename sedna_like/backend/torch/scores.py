"""An epoch's loss and metrics."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from sedna_like import metrics
from sedna_like.backend.signatures import named
from sedna_like.backend.structures import mapped
from sedna_like.backend.torch.batches import joined
from sedna_like.metrics.statistics import Metric

_MOST_HELD_NUMBERS = 2**20


def default_metrics(output: Any, target: Any) -> dict[str, float]:
    are_tensors = torch.is_tensor(output) and torch.is_tensor(target)
    if not are_tensors or (output.ndim, target.ndim) != (2, 1) or target.is_floating_point():
        return {}
    scores, labels = output.numpy(), target.numpy()
    are_classes = scores.shape[1] > 1 and 0 <= labels.min() <= labels.max() < scores.shape[1]
    return {"accuracy": metrics.accuracy(labels, scores)} if are_classes else {}


class Scores:
    """Collects an epoch's batches, and pools their loss and metrics.

    Many batches are measured at once, since a metric takes as long as a small model's step.
    """

    def __init__(self, measure: Callable[..., Mapping[str, float]]) -> None:
        self._measure = measure
        self._held: list[tuple[Any, ...]] = []
        self._held_rows: list[int] = []
        self._held_numbers = 0
        self._held_shapes: object = None
        self._results: list[dict[str, float]] = []
        self._rows: list[int] = []

    def add(self, rows: int, loss: Any, output: Any, target: Any, weights: Any) -> None:
        if isinstance(output, torch.Tensor) and isinstance(target, torch.Tensor):
            output, shapes = output.detach(), (output.shape[1:], target.shape[1:])
            numbers = output.numel()
        else:
            output = mapped(lambda part: part.detach() if torch.is_tensor(part) else part, output)
            shapes, numbers = None, _MOST_HELD_NUMBERS
        if shapes != self._held_shapes or self._held_numbers >= _MOST_HELD_NUMBERS:
            self._measure_held()
        self._held.append((loss.detach(), output, target, weights))
        self._held_rows.append(rows)
        self._held_shapes, self._held_numbers = shapes, self._held_numbers + numbers

    def result(self) -> dict[str, Any]:
        self._measure_held()
        if len(self._results) == 1:
            return self._results[0] | {"num_samples": self._rows[0]}
        pooled = {}
        for name in self._results[0] if self._results else ():
            parts = [result[name] for result in self._results if name in result]
            if len(parts) < len(self._results):
                continue
            if all(isinstance(part, Metric) for part in parts):
                pooled[name] = metrics.pool(parts)
            else:
                pooled[name] = float(np.average(parts, weights=self._rows))
        return pooled | {"num_samples": sum(self._rows)}

    def _measure_held(self) -> None:
        if not self._held:
            return
        losses, output, target, weights = joined(self._held)
        loss = metrics.mean(np.repeat(losses.numpy(), self._held_rows))
        offered = named(self._measure, {"sample_weight": weights})
        self._results.append({"loss": loss, **self._measure(output, target, **offered)})
        self._rows.append(sum(self._held_rows))
        self._held, self._held_rows, self._held_numbers = [], [], 0
