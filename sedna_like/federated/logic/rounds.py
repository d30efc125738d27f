"""The kinds of round: whom each asks to do a task, and when it closes. They do no I/O."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import ClassVar, NamedTuple

import xxhash

from sedna_like.errors import InputError
from sedna_like.federated.logic.roster import Arrival, Responses, Roster
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.settings.policy import SMALLEST_GROUP
from sedna_like.storage.records import Contribution


def format_reasons(reasons: Mapping[str, str], most: int = 8) -> str:
    """Return ': a (why), b (why)' for the end of a sentence, or nothing."""
    shown = [f"{name} ({reasons[name]})" for name in sorted(reasons)[:most]]
    if len(reasons) > most:
        shown.append(f"{len(reasons) - most} more")
    return f": {', '.join(shown)}" if shown else ""


class TaskKind(Enum):
    """What a worker can be asked to do."""

    QUERY = auto()
    """Answer a query about its data. The task's `round` is the number of the poll."""
    BUILD = auto()
    """Build its model for the job's schema, and send the layout."""
    INITIALIZE = auto()
    """Upload its own weights, as the job's initial weights."""
    EVALUATE = auto()
    TRAIN = auto()
    FINISH = auto()
    """Take the final model, and leave."""


class Step(NamedTuple):
    """One exchange with a worker, in a round that takes several, as secure aggregation does."""

    stage: int
    number: int = 0
    """The worker repeats this in its reply. It is 0 for the step in which the worker trains."""
    members: tuple[bytes, ...] = ()
    """The signed statement of each worker in the group. Only the workers read these."""


class StepReply(NamedTuple):
    """What a worker has sent in reply to a `Step`, besides any weights."""

    content: bytes = b""
    sealed_to: tuple[str, ...] = ()
    """The only group that the worker may join in this round, if it is bound to one."""


class Task(NamedTuple):
    """One thing that a worker should be doing now."""

    kind: TaskKind
    round: int = 0
    attempt: int = 0
    """Tells a task that is asked again from the one before, so that the worker answers anew."""
    step: Step | None = None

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
class JobStatus:
    """The progress of a running job: its round, its phase, and whom it is waiting for."""

    job: str
    phase: str
    round: int
    """The round in progress."""
    rounds: int
    connected: list[str]
    waiting_for: dict[str, str]
    """Who has not answered, and why."""
    summary: str
    activities: dict[str, str] = field(default_factory=dict)
    """What each busy worker says that it is doing."""


@dataclass(frozen=True)
class ClosedRound:
    """The outcome of a round that takes no more answers, and is to be stored."""

    kind: TaskKind
    number: int
    opened_at: float
    answers: dict[str, Contribution]
    rejected: dict[str, str]
    absent: dict[str, str]

    @property
    def is_empty(self) -> bool:
        """Whether the round had nobody to ask, as an evaluation has without validation data."""
        return not (self.answers or self.rejected or self.absent)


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
        """Return the task that a worker still has to do for this round, if any."""
        if not self.responses.expects(name):
            return None
        return Task(self.kind, self.number, self.responses.retries[name])

    def model_rounds(self) -> set[int]:
        """Return the numbers of the rounds whose global models this round's tasks need."""
        return {Task(self.kind, self.number).model_round}

    def accept(self, name: str, answer: Contribution, now: float, reply: StepReply) -> None:
        """Count a worker's answer to its task."""
        self.responses.accept(name, answer, now)

    def admit(self, name: str, arrival: Arrival) -> None:
        """Tell this round that a worker has joined or rejoined the job."""

    def dismiss(self, name: str) -> None:
        """Tell this round that a worker has left the job."""

    def ask_instead(self, name: str, other: str) -> None:
        """Ask the worker `name` in place of the worker `other`, if that one has been asked."""
        if other in self.responses.asked:
            self.responses.asked.remove(other)
            self._ask([name])

    def advance(self, now: float) -> bool:
        """Apply the round's rules at time `now`, and say whether it may close."""
        raise NotImplementedError

    def deadlines(self) -> list[float]:
        """Return the times at which `advance` must be called even if no worker does anything."""
        return [self.responses.deadline]

    def is_hopeless(self, now: float) -> bool:
        """Say whether only a worker that joins or restarts could let this round close."""
        return False

    def missing(self, now: float) -> dict[str, str]:
        """Return each worker that has not answered yet, with the reason."""
        return self.responses.absent(now)

    def summary(self, missing: dict[str, str]) -> str:
        """Return a sentence for the log about what this round is waiting for."""
        return f"Round {self.number} is stored. Waiting for workers{format_reasons(missing)}."

    def close(self, now: float) -> ClosedRound:
        given = self.responses
        rejected, absent = (
            given.rejected | given.rejected_sites,
            given.absent(now) | given.absent_sites,
        )
        return ClosedRound(self.kind, self.number, given.opened_at, given.answers, rejected, absent)

    def successor(self, now: float) -> "Round | None":
        """Return the next round if it inherits unfinished tasks, as a buffered round's does."""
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
    """The last step of a job, in which every worker downloads the final model."""

    kind, phase = TaskKind.FINISH, Phase.RELEASING

    def __init__(
        self, number: int, roster: Roster, settings: AggregatorSettings, now: float
    ) -> None:
        super().__init__(number, roster, settings, now)
        self._ask(roster.members)

    def task_for(self, name: str) -> Task:
        # A worker that has confirmed gets the task too, since it may have been restarted.
        return Task(self.kind, self.number)

    def admit(self, name: str, arrival: Arrival) -> None:
        self._ask([name])

    def advance(self, now: float) -> bool:
        return self.responses.is_settled_and_quiet(now)


class TrainingRound(Round):
    """A synchronous round of training, by all workers or by a sample of them.

    It closes once it has its quorum, and everyone has answered or is lost or `round_timeout` has
    passed.
    """

    kind, phase = TaskKind.TRAIN, Phase.TRAINING

    def __init__(
        self, number: int, roster: Roster, settings: AggregatorSettings, now: float
    ) -> None:
        super().__init__(number, roster, settings, now)
        self._reserves: deque[str] = deque()
        """The workers to ask next if the quorum is out of reach. Newcomers go to the end."""
        self._ask_first_workers()

    def _ask_first_workers(self) -> None:
        roster, settings = self._roster, self._settings
        if settings.sample_size is None:
            self._ask(roster.members)
            return
        # Sample from the stored roster, so that a restarted aggregator picks the same workers.
        stored = {name for name, known in roster.recorded.items() if known.farewell is None}
        for names in (stored, roster.members.keys() - stored):
            self._reserves += sample(names, len(names), settings.seed, self.number)
        self._ask_reserves(settings.sample_size)

    def admit(self, name: str, arrival: Arrival) -> None:
        if arrival == Arrival.RECONNECTED:
            return
        if name in self.responses.asked:
            self.responses.forgive(name)
        else:
            self._reserves.append(name)

    def dismiss(self, name: str) -> None:
        if self._settings.sample_size and self.responses.expects(name):
            self._ask_reserves(1)

    def advance(self, now: float) -> bool:
        """Ask more workers if the quorum is out of reach, and say whether the round may close."""
        responses, shortfall = self.responses, self._quorum() - self._counted()
        if shortfall > 0 and (self._reserves or responses.retryable):
            self._ask_more(shortfall, now)
        settled = responses.is_settled(now)
        self.is_stuck = settled and shortfall > 0
        return settled and shortfall <= 0

    def is_hopeless(self, now: float) -> bool:
        is_short = self.is_stuck and self._counted() < self._quorum()
        return is_short and not self.responses.awaited(now)

    def summary(self, missing: dict[str, str]) -> str:
        given = self.responses
        gone = self._roster.departures.items() if self.is_stuck else ()
        missing = {
            n: f"left: {each.reason}" for n, each in gone if n not in given.answers
        } | missing
        missing |= {name: f"rejected: {why}" for name, why in given.rejected.items()}
        missing |= {name: "no samples" for name, each in given.answers.items() if not each.samples}
        return (
            f"Round {self.number} has {self._counted()} updates and needs {self._quorum()}. "
            f"Missing{format_reasons(missing) or ': workers that have yet to join'}."
        )

    def has_only_empty_answers(self) -> bool:
        """Say whether every worker that was asked has answered that it has no samples."""
        return not self._counted() and 0 < len(self.responses.answers) == len(self.responses.asked)

    def _counted(self) -> int:
        return sum(answer.samples > 0 for answer in self.responses.answers.values())

    def _quorum(self) -> int:
        return quorum_of(self._settings, len(self.responses.answers) - self._counted())

    def _ask_more(self, shortfall: int, now: float) -> None:
        responses = self.responses
        is_late = now >= responses.deadline
        if not is_late and len(responses.awaited(now)) >= shortfall:
            return
        self.newly_tasked |= responses.retry()
        if self._settings.sample_size is None:
            self._ask_reserves(len(self._reserves))
        elif is_late:
            self._ask(filter(self._roster.is_connected, self._reserves))
        else:
            # Widen the sample, since a restart would only draw the same workers again.
            while self._reserves and (needed := shortfall - self._expected_answers(now)) > 0:
                self._ask_reserves(needed)

    def _expected_answers(self, now: float) -> int:
        """Count the workers that may still answer.

        With an explicit `quorum`, lost workers count too, so that a crash cannot change which
        workers are asked.
        """
        if self._settings.quorum is None:
            return len(self.responses.awaited(now))
        return sum(name in self._roster.members for name in self.responses.unanswered())

    def _ask_reserves(self, count: int) -> None:
        asked = self.responses.asked
        wanted = len(asked) + count
        while self._reserves and len(asked) < wanted:
            if (name := self._reserves.popleft()) in self._roster.members:
                self._ask([name])


def quorum_of(settings: AggregatorSettings, without_samples: int = 0) -> int:
    """Return how many updates a round needs, given how many of its workers have no samples."""
    majority = max(0, _round_size(settings) - without_samples) // 2 + 1
    return settings.quorum or max(majority, _min_updates(settings))


def _min_updates(settings: AggregatorSettings) -> int:
    """Return the fewest updates with which the job's masks and its strategy can do their work."""
    of_strategy: int = getattr(settings.strategy, "_min_updates", 1)
    return max(of_strategy, SMALLEST_GROUP if settings.secure_aggregation else 1)


def _round_size(settings: AggregatorSettings) -> int:
    return settings.buffer_size or settings.sample_size or settings.workers


def check_round_size(settings: AggregatorSettings) -> None:
    """Raise `InputError` if a round could close with fewer updates than the strategy needs."""
    if (size := settings.quorum or _round_size(settings)) < (least := _min_updates(settings)):
        raise InputError(
            f"trimmed_mean needs {least} updates or more in each round, to trim the lowest and "
            f"the highest value, but a round of this job may have {size}. Raise workers, "
            "sample_size or quorum, or use fedavg with clip_norm."
        )


def seed_for(seed: int, round: int, name: str) -> int:
    """Return the seed of the worker `name` in a round, in 31 bits, as every framework takes."""
    return xxhash.xxh3_64_intdigest(f"{seed}/{round}/{name}".encode()) >> 33


def sample(names: Iterable[str], size: int | None, seed: int, round: int) -> list[str]:
    """Choose `size` of the workers at random for a round, or all of them if `size` is None.

    Each name gets its own random rank, so a worker that joins displaces at most one of the others.
    """
    if size is None:
        return list(names)
    # Under another prefix than a worker's own seed, or the chosen would all have low seeds.
    return sorted(names, key=lambda name: (seed_for(seed, round, f"sample/{name}"), name))[:size]
