"""What the state says is due: an `Order` for a worker, a `Closed` poll for the aggregator."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from sedna_like.federated.logic.polls import Poll
from sedna_like.storage.records import Contribution


class Duty(Enum):
    DESCRIBE = auto()
    BUILD = auto()
    DONATE = auto()
    EVALUATE = auto()
    TRAIN = auto()
    FINISH = auto()


class Order(NamedTuple):
    duty: Duty
    round: int = 0
    attempt: int = 0


class Step(Enum):
    STORE_EVALUATION = auto()
    STORE_ROUND = auto()


@dataclass(frozen=True)
class Closed:
    """A poll that takes no more answers, and is to be stored."""

    step: Step
    poll: Poll[Contribution]
    absent: dict[str, str]
