"""What every kind of round does, and the two simplest kinds: the evaluation and the release."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, IntEnum, StrEnum, auto
from typing import ClassVar, NamedTuple

from sedna_like.federated.logic.admission import Arrival
from sedna_like.federated.logic.responses import Responses, format_reasons
from sedna_like.federated.logic.roster import Roster
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.storage.records import Contribution


class TaskKind(Enum):
    """What a worker can be asked to do."""

    DESCRIBE = auto()
    """Send the statistics of its columns."""
    BUILD = auto()
    """Build its model for the job's schema, and send the layout."""
    INITIALIZE = auto()
    """Upload its own weights, as the job's initial weights."""
    EVALUATE = auto()
    TRAIN = auto()
    FINISH = auto()
    """Take the final model, and leave."""


class Stage(IntEnum):
    """What a masked round wants of a worker, in order."""

    STATE = auto()
    """Train, and send a signed statement in place of the update."""
    MASK = auto()
    CONFIRM = auto()
    UNMASK = auto()


class MaskingStep(NamedTuple):
    """One stage for one group. An answer repeats its `number`."""

    stage: Stage
    number: int = 0
    members: tuple[bytes, ...] = ()
    """The group's statements, which only the workers read."""


class Task(NamedTuple):
    """One thing that a worker should be doing now."""

    kind: TaskKind
    round: int = 0
    attempt: int = 0
    """Tells a task that is asked again from the one before, so that the worker answers anew."""
    masking: MaskingStep | None = None

    @property
    def model_round(self) -> int:
        """The round of the global model that comes with it."""
        return self.round - 1 if self.kind == TaskKind.TRAIN else self.round


class Phase(StrEnum):
    """What a job is busy with, as its status and its metrics show it."""

    JOINING = auto()
    TRAINING = auto()
    REDUCING = auto()
    STORING = auto()
    EVALUATING = auto()
    RELEASING = auto()


@dataclass(frozen=True)
class ClosedRound:
    """The outcome of a round that takes no more answers, and is to be stored."""

    kind: TaskKind
    number: int
    opened_at: float
    answers: dict[str, Contribution]
    rejected: dict[str, str]
    absent: dict[str, str]
    self_keys: tuple[dict[str, bytes], ...] = ()
    """Of a masked round: for each group, the key of each member's own mask."""


class Round:
    """The base of each kind of round: it gives some workers a task, and decides when to close."""

    kind: ClassVar[TaskKind]
    phase: ClassVar[Phase]

    def __init__(
        self, number: int, roster: Roster, settings: AggregatorSettings, now: float
    ) -> None:
        self.number = number
        self.responses = Responses(roster, now, settings.round_timeout)
        self.newly_tasked: set[str] = set()
        """The workers that have yet to be told of a change in their tasks."""
        self.is_stuck = False
        """Whether the last `advance` found too few workers to go on."""
        self._roster = roster
        self._settings = settings

    def task_for(self, name: str) -> Task | None:
        """Return what this round still wants of an admitted worker."""
        if not self.responses.expects(name):
            return None
        return Task(self.kind, self.number, self.responses.retries[name])

    def model_rounds(self) -> set[int]:
        """Return the rounds whose models its tasks need."""
        return {Task(self.kind, self.number).model_round}

    def admit(self, name: str, arrival: Arrival) -> None:
        """Take note of a worker that was admitted while this round is open."""

    def dismiss(self, name: str) -> None:
        """Take note of a worker that has left the roster while this round is open."""

    def advance(self, now: float) -> bool:
        """Apply the round's rules at time `now`, and say whether it may close."""
        raise NotImplementedError

    def deadlines(self) -> list[float]:
        """Return when the passing of time alone could change what `advance` does."""
        return [self.responses.deadline]

    def is_hopeless(self, now: float) -> bool:
        """Say whether only a worker that joins or restarts could let this round close."""
        return False

    def missing(self, now: float) -> dict[str, str]:
        """Return those whom the round is waiting for, and why."""
        return self.responses.absent(now)

    def summary(self, missing: dict[str, str]) -> str:
        """Say in a sentence what the round is waiting for. The job is waiting for `missing`."""
        return f"Round {self.number} is stored. Waiting for workers{format_reasons(missing)}."

    def close(self, now: float) -> ClosedRound:
        given = self.responses
        outcome = given.answers, given.rejected, given.absent(now)
        return ClosedRound(self.kind, self.number, given.opened_at, *outcome)

    def successor(self, now: float) -> "Round | None":
        """Return the next round, if that takes over tasks from this one as it closes."""
        return None

    def _ask(self, names: Iterable[str]) -> None:
        new = set(names) - self.responses.asked
        self.responses.asked |= new
        self.newly_tasked |= new


class Evaluation(Round):
    """Has every worker with validation data evaluate a stored round's model.

    With `patience` and an explicit `quorum`, it waits for that many answers, or for all if fewer
    workers evaluate. Otherwise a worker's restart could change where the job stops.
    """

    kind, phase = TaskKind.EVALUATE, Phase.EVALUATING

    def __init__(
        self, number: int, roster: Roster, settings: AggregatorSettings, now: float
    ) -> None:
        super().__init__(number, roster, settings, now)
        self._ask(name for name, member in roster.members.items() if member.evaluates)
        self._needed = (settings.patience and settings.quorum) or 0
        if self._needed:
            self._ask(name for name, gone in roster.departures.items() if gone.evaluates)

    def admit(self, name: str, arrival: Arrival) -> None:
        if self._roster.members[name].evaluates:
            self._ask([name])
        else:
            self.responses.asked.discard(name)

    def advance(self, now: float) -> bool:
        settled = self.responses.is_settled(now)
        self.is_stuck = settled and self._is_short()
        return settled and not self.is_stuck

    def is_hopeless(self, now: float) -> bool:
        return self.is_stuck and not self.responses.awaited(now)

    def _is_short(self) -> bool:
        given, members = self.responses, self._roster.members
        if len(given.answers) + len(given.rejected) >= self._needed:
            return False
        # One that has left is waited for only if the job cannot have its quorum without it.
        return any(name in members or len(members) < self._needed for name in given.unanswered())


class Release(Round):
    """Has every worker take the final model. Nothing is stored of it."""

    kind, phase = TaskKind.FINISH, Phase.RELEASING

    def __init__(
        self, number: int, roster: Roster, settings: AggregatorSettings, now: float
    ) -> None:
        super().__init__(number, roster, settings, now)
        self._ask(roster.members)

    def task_for(self, name: str) -> Task:
        # Also for a worker that had the model: it may have been started again.
        return Task(self.kind, self.number)

    def admit(self, name: str, arrival: Arrival) -> None:
        self._ask([name])

    def advance(self, now: float) -> bool:
        return self.responses.is_settled_and_quiet(now)
