"""The round classes, which decide which workers get a task and when a round closes, without I/O."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from itertools import filterfalse
from typing import ClassVar, NamedTuple

from sedna_like.errors import InputError
from sedna_like.federated.logic.roster import Arrival, Responses, Roster
from sedna_like.settings.peers import AggregatorSettings, seed_for
from sedna_like.settings.policy import SMALLEST_GROUP
from sedna_like.storage.records import Contribution


def format_reasons(reasons: Mapping[str, str], most: int = 8) -> str:
    """Format worker names and reasons as ': a (why), b (why)' for a message, or '' if none."""
    shown = [f"{name} ({reasons[name]})" for name in sorted(reasons)[:most]]
    if len(reasons) > most:
        shown.append(f"{len(reasons) - most} more")
    return f": {', '.join(shown)}" if shown else ""


class TaskKind(Enum):
    """What a worker can be asked to do."""

    QUERY = auto()
    """The task of answering the aggregator's query about the site's data. For this kind of task,
    `Task.round` holds the id of the batch of queries, and not a round number."""
    BUILD = auto()
    """The task of building the model for the job's data schema, and sending its tensor layout."""
    INITIALIZE = auto()
    """The task of uploading the worker's own weights, to become the job's initial weights."""
    EVALUATE = auto()
    TRAIN = auto()
    FINISH = auto()
    """The task of downloading the final model, and then leaving the job."""


class Step(NamedTuple):
    """One request to a worker within a multi-step round, such as a secure aggregation round."""

    stage: int
    number: int = 0
    """The id of one step in a secure aggregation round, which the worker echoes in its reply. It is
    0 for the first step, in which the worker trains."""
    members: tuple[bytes, ...] = ()
    """One signed message from each worker in a secure aggregation group, with that worker's public
    key and sample count. The aggregator forwards these unchanged to the group's workers."""


class StepReply(NamedTuple):
    """A worker's reply to one step of a secure aggregation round, apart from any weights."""

    content: bytes = b""
    sealed_to: tuple[str, ...] = ()
    """The names of the workers in the secure aggregation group that this worker has committed to.
    It may join no other group in this round. The tuple is empty if it has not committed to any."""


class Task(NamedTuple):
    """A piece of work that the aggregator assigns to a worker, such as training in a round."""

    kind: TaskKind
    round: int = 0
    attempt: int = 0
    """The task's retry count. It makes a retry differ from the original, so that it is resent."""
    step: Step | None = None

    @property
    def model_round(self) -> int:
        """The number of the round whose global model the worker needs for this task."""
        return self.round - 1 if self.kind == TaskKind.TRAIN else self.round


class Phase(StrEnum):
    """What a job is busy with, as its status and its metrics show it."""

    JOINING = auto()
    SUMMING = auto()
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
    """The number of the job's round that is in progress."""
    rounds: int
    connected: list[str]
    waiting_for: dict[str, str]
    """The workers whose answers the job is waiting for, each with the reason for the delay."""
    summary: str
    activities: dict[str, str] = field(default_factory=dict)
    """What each busy worker says that it is doing."""


@dataclass(frozen=True)
class ClosedRound:
    """A finished round, ready to be stored: the workers' answers, rejections and absences."""

    kind: TaskKind
    number: int
    opened_at: float
    answers: dict[str, Contribution]
    rejected: dict[str, str]
    absent: dict[str, str]

    @property
    def is_empty(self) -> bool:
        """Whether no worker had a task in the round, as when no site has validation data."""
        return not (self.answers or self.rejected or self.absent)


class Round:
    """The base class of all rounds: it gives some workers a task, and decides when to close."""

    kind: ClassVar[TaskKind]
    phase: ClassVar[Phase]

    def __init__(
        self, number: int, roster: Roster, settings: AggregatorSettings, now: float
    ) -> None:
        self.number = number
        self.responses = Responses(roster, now, settings.round_timeout)
        self.newly_tasked: set[str] = set()
        """The workers whose tasks have changed, and have yet to be sent to them."""
        self.is_stuck = False
        """Whether the round had too few workers to finish, when its rules were last applied."""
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
        """Record a worker's answer to its task in this round."""
        self.responses.accept(name, answer, now)

    def admit(self, name: str, arrival: Arrival) -> None:
        """Tell this round that a worker has joined or rejoined the job."""

    def dismiss(self, name: str) -> None:
        """Tell this round that a worker has left the job."""

    def ask_instead(self, name: str, other: str) -> None:
        """Give worker `name` the task that worker `other` has in this round, if `other` has one."""
        if other in self.responses.asked:
            self.responses.asked.remove(other)
            self._ask([name])

    def advance(self, now: float) -> bool:
        """Update the round's progress at time `now`, and return whether the round can finish.

        Each subclass decides when it has enough answers, and may give more workers a task.
        """
        raise NotImplementedError

    def deadlines(self) -> list[float]:
        """Return the times of this round's timeouts, at which `advance` must be called."""
        return [self.responses.deadline]

    def is_hopeless(self, now: float) -> bool:
        """Return whether this round cannot close unless a worker joins or restarts."""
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
        """Return the next round, with this round's unfinished tasks carried over into it.

        Only asynchronous rounds carry tasks over. Any other round returns None.
        """
        return None

    def _ask(self, names: Iterable[str]) -> None:
        new = set(names) - self.responses.asked
        self.responses.asked |= new
        self.newly_tasked |= new


class Evaluation(Round):
    """A round in which every worker with validation data evaluates a stored global model.

    If the job sets both `patience` (early stopping) and `quorum`, the round waits for `quorum`
    answers, or for every evaluating worker if there are fewer. Without that wait, a worker's
    restart could change the round at which the job stops.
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

    def is_complete(self) -> bool:
        """Return whether every worker has answered, so that waiting longer could add nothing."""
        return not self.responses.unanswered()

    def is_hopeless(self, now: float) -> bool:
        return self.is_stuck and not self.responses.awaited(now)

    def _is_short(self) -> bool:
        given, members = self.responses, self._roster.members
        if len(given.answers) + len(given.rejected) >= self._needed:
            return False
        # A worker that has left is waited for only if the quorum cannot be reached without it.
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
        """The queue of spare workers, who get a task if the round cannot reach its quorum. Workers
        that join during the round go to the end."""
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
        # A relay that was short of sites is asked again, since they may have recovered meanwhile.
        self.responses.withdraw(name)
        if arrival == Arrival.RECONNECTED or self._excuse_evaluator(name):
            return
        if name in self.responses.asked:
            self.responses.forgive(name)
        else:
            self._reserves.append(name)

    def _excuse_evaluator(self, name: str) -> bool:
        """Return whether a worker only evaluates. If it trained before a restart, drop its task."""
        if only_evaluates := self._roster.only_evaluates(name):
            self.dismiss(name)
            if self.responses.expects(name):
                self.responses.asked.remove(name)
        return only_evaluates

    def _ask(self, names: Iterable[str]) -> None:
        super()._ask(filterfalse(self._roster.only_evaluates, names))

    def dismiss(self, name: str) -> None:
        if self._settings.sample_size and self.responses.expects(name):
            self._ask_reserves(1)

    def advance(self, now: float) -> bool:
        """Return whether the training round has enough updates and need wait for no more.

        If it is short of its quorum, first ask spare workers to train, or failed ones to retry.
        """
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
            n: f"left: {each.reason}" for n, each in gone if each.trains and n not in given.answers
        } | missing
        missing |= {name: f"rejected: {why}" for name, why in given.rejected.items()}
        missing |= {name: "no samples" for name, each in given.answers.items() if not each.samples}
        return (
            f"Round {self.number} has {self._counted()} updates and needs {self._quorum()}. "
            f"Missing{format_reasons(missing) or ': workers that have yet to join'}."
        )

    def has_only_empty_answers(self) -> bool:
        """Say whether every worker only evaluates, or has answered that it has no samples."""
        if not self.responses.asked:
            return self._roster.evaluating_places >= self._settings.workers
        return not self._counted() and 0 < len(self.responses.answers) == len(self.responses.asked)

    def _counted(self) -> int:
        return sum(answer.samples > 0 for answer in self.responses.answers.values())

    def _quorum(self) -> int:
        empty = sum(answer.samples == 0 for answer in self.responses.answers.values())
        return quorum_of(self._settings, empty, self._roster.evaluating_places)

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
        """Count the workers that have a task in this round and may still send an update.

        If the user has set `quorum`, workers that have long been disconnected count too. A worker's
        crash then cannot change which other workers are asked to train.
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


def quorum_of(
    settings: AggregatorSettings, without_samples: int = 0, evaluating_places: int = 0
) -> int:
    """Return the quorum: the least number of updates with which a training round can close.

    It is the `quorum` setting, if that is set. Otherwise it is a majority of the round's workers,
    but no fewer than the aggregation strategy and secure aggregation need. `without_samples` is the
    number of workers that have reported no training samples, who are not counted for the majority.
    Nor are the `evaluating_places` of the job's `workers`, which sites that only evaluate hold.
    """
    majority = max(0, round_size(settings, evaluating_places) - without_samples) // 2 + 1
    return settings.quorum or max(majority, min_updates(settings))


def min_updates(settings: AggregatorSettings) -> int:
    """Return the fewest updates per round that the strategy and secure aggregation need."""
    of_strategy: int = getattr(settings.strategy, "_min_updates", 1)
    return max(of_strategy, SMALLEST_GROUP if settings.secure_aggregation else 1)


def round_size(settings: AggregatorSettings, evaluating_places: int = 0) -> int:
    """Return how many updates a round has if no worker fails."""
    trainers = max(1, settings.workers - evaluating_places)
    return min(settings.buffer_size or settings.sample_size or trainers, trainers)


def check_round_size(settings: AggregatorSettings) -> None:
    """Raise `InputError` if a round could close with fewer updates than the strategy needs."""
    if (size := settings.quorum or round_size(settings)) < (least := min_updates(settings)):
        raise InputError(
            f"trimmed_mean needs {least} updates or more in each round, to trim the lowest and "
            f"the highest value, but a round of this job may have {size}. Raise workers, "
            "sample_size or quorum, or use fedavg with clip_norm."
        )


def sample(names: Iterable[str], size: int | None, seed: int, round: int) -> list[str]:
    """Choose `size` of the workers at random for a round, or all of them if `size` is None.

    Each name gets its own random rank, so a worker that joins displaces at most one of the others.
    """
    if size is None:
        return list(names)
    # The prefix keeps ranks apart from training seeds, or all chosen workers would have low seeds.
    return sorted(names, key=lambda name: (seed_for(seed, round, f"sample/{name}"), name))[:size]
