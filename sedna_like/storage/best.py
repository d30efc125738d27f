"""Which round is the best, by one metric of the evaluations."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass
class Best:
    goal: str
    """max:NAME or min:NAME."""
    round: int | None = None
    value: float = 0.0

    @property
    def metric(self) -> str:
        return self.goal.partition(":")[2]

    def consider(self, round: int, metrics: Mapping[str, float]) -> None:
        """Take rounds in order. Of equals, the earliest stays the best."""
        if self.metric in metrics:
            value = metrics[self.metric]
            better = value > self.value if self.goal.startswith("max:") else value < self.value
            if self.round is None or better:
                self.round, self.value = round, value
