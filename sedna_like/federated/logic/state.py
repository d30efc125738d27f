"""The state of a job.

Events go in through the methods. `orders_for` says what a worker should be doing now, so a worker
that reconnects needs no replay, and `advance` says what the aggregator should do next.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from sedna_like.data.schema import Schema, agree, mismatch
from sedna_like.errors import JobError
from sedna_like.federated.logic.founding import Applicant, choose_layout
from sedna_like.federated.logic.polls import Poll
from sedna_like.federated.logic.roster import Member, Roster
from sedna_like.settings import AggregatorSettings
from sedna_like.storage.records import Contribution
from sedna_like.weights.layout import Layout


class Duty(Enum):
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


class JobState:
    def __init__(self, settings: AggregatorSettings, now: float, initial: Layout | None) -> None:
        self.settings = settings
        self.roster = Roster(settings.lost_after)
        self.applicants: dict[str, Applicant] = {}
        self.refusals: dict[str, str] = {}
        self.schema: Schema | None = None
        self.layout: Layout | None = None
        self.stored_round: int | None = None
        self.training: Poll[Contribution] | None = None
        """Round 0 is a poll of one donor."""
        self.evaluation: Poll[Contribution] | None = None
        self.release: Poll[None] | None = None
        self.revision = 0
        """Goes up when the orders of workers other than an event's own may have changed."""
        self._initial = initial
        self._founding_deadline: float | None = now + settings.round_timeout
        self._failed_donors: dict[str, str] = {}
        self._newcomers: set[str] = set()
        self._stuck_since: float | None = None

    def resume(
        self, schema: Schema, layout: Layout, enrolled: Mapping[str, bool], now: float
    ) -> None:
        self.schema, self.layout, self._founding_deadline = schema, layout, None
        for name, evaluates in enrolled.items():
            self.roster.members[name] = Member(evaluates, away_since=now)

    # What workers do.

    def connect(self, name: str, applicant: Applicant) -> None:
        self.applicants[name] = applicant
        if member := self.roster.members.get(name):
            # It is back, and may take a while to build its model.
            member.away_since = member.farewell = None
        self._review(name)

    def offer_layout(self, name: str, layout: Layout) -> None:
        if name in self.applicants:
            self.applicants[name].layout = layout
            self._review(name)

    def disconnect(self, name: str, now: float, farewell: str | None = None) -> None:
        self.applicants.pop(name, None)
        farewell = self.refusals.pop(name, farewell)
        if member := self.roster.members.get(name):
            member.away_since, member.farewell = now, farewell

    def orders_for(self, name: str) -> list[Order]:
        if name in self.refusals or self.schema is None:
            return []
        orders = [Order(Duty.BUILD)]
        if name in self.applicants:
            return orders
        if self.evaluation and self.evaluation.expects(name):
            orders.append(Order(Duty.EVALUATE, self.evaluation.round))
        if self.training and self.training.expects(name):
            duty = Duty.TRAIN if self.training.round else Duty.DONATE
            orders.append(Order(duty, self.training.round, self.training.attempts[name]))
        if self.release:
            orders.append(Order(Duty.FINISH, self.release.round))
        return orders

    def open_poll(self, duty: Duty, round: int, name: str) -> Poll[Contribution] | None:
        """Return the poll that wants this answer, or None if the answer is stale or a repeat."""
        poll = self.evaluation if duty == Duty.EVALUATE else self.training
        return poll if poll and poll.round == round and poll.expects(name) else None

    # What the aggregator does.

    def announce(self, round: int, now: float, *, evaluated: bool = False) -> None:
        """Round `round` is durable: have it evaluated, and start the next one."""
        self.stored_round, self._stuck_since = round, None
        self._newcomers.clear()
        members, timeout = self.roster.members, self.settings.round_timeout
        if not evaluated:
            evaluators = (name for name, member in members.items() if member.evaluates)
            self.evaluation = Poll(round, evaluators, now, timeout)
        if round < self.settings.rounds:
            self.training = Poll(round + 1, members, now, timeout)
        self.revision += 1

    def advance(self, now: float) -> Closed | None:
        """Apply the rules at time `now`. What is returned must be stored before the next call."""
        if self._founding_deadline is not None:
            return self._advance_founding(now)
        complete = self.training is None or self._advance_training(self.training, now)
        if poll := self.evaluation:
            # While training goes on, a late evaluation costs nothing to wait for.
            answered = bool(poll.chosen) and not poll.unanswered()
            if not answered and not (complete and poll.is_settled(self.roster, now)):
                return None
            self.evaluation = None
            if poll.chosen:
                return Closed(Step.STORE_EVALUATION, poll, poll.absent(self.roster, now))
        if self.training and complete:
            poll, self.training = self.training, None
            return Closed(Step.STORE_ROUND, poll, poll.absent(self.roster, now))
        if self.training is None and self.release is None:
            assert self.stored_round is not None
            timeout = self.settings.round_timeout
            self.release = Poll(self.stored_round, self.roster.members, now, timeout)
            self.revision += 1
        return None

    def is_over(self, now: float) -> bool:
        return self.release is not None and self.release.is_settled(self.roster, now)

    def next_deadline(self, now: float) -> float | None:
        """Return when the passing of time alone could next change what `advance` does."""
        times = [poll.deadline for poll in (self.training, self.evaluation, self.release) if poll]
        times += self.roster.loss_times()
        if self._founding_deadline is not None:
            times.append(self._founding_deadline)
        if self._stuck_since is not None:
            times.append(self._stuck_since + self.settings.give_up_after)
        return min((time for time in times if time > now), default=None)

    def quorum(self) -> int:
        if self.settings.quorum is not None:
            return self.settings.quorum
        answers = self.training.answers.values() if self.training else ()
        without_samples = sum(not answer.samples for answer in answers)
        return max(0, self.settings.workers - without_samples) // 2 + 1

    def waiting_for(self, now: float) -> dict[str, str]:
        if self.release:
            return self.release.absent(self.roster, now)
        missing = self.evaluation.absent(self.roster, now) if self.evaluation else {}
        return missing | (self.training.absent(self.roster, now) if self.training else {})

    def awaited_count(self) -> int:
        if self.stored_round is None:
            return max(0, self.settings.workers - len(self._present()))
        poll = self.training or self.evaluation or self.release
        return len(poll.chosen) - len(poll.answers) - len(poll.rejected) if poll else 0

    @property
    def is_stuck(self) -> bool:
        return self._stuck_since is not None

    def summary(self, now: float) -> str:
        """Say in a sentence what the job is waiting for."""
        missing = self.waiting_for(now)
        if self.stored_round is None and not missing:
            joined = dict.fromkeys(self._present(), "connected")
            return (
                f"Waiting for {self.settings.workers} workers to join: "
                f"{len(joined)} so far{_named(joined)}."
            )
        if not self.training:
            return f"Waiting for {len(missing)} workers to finish{_named(missing)}."
        if self.training.round == 0:
            return f"Waiting for the starting model{_named(missing)}."
        missing |= {name: f"rejected: {why}" for name, why in self.training.rejected.items()}
        missing |= {
            n: "no samples" for n, answer in self.training.answers.items() if not answer.samples
        }
        return (
            f"Round {self.training.round} has {_counted(self.training)} updates and needs "
            f"{self.quorum()}. Missing{_named(missing) or ': workers that have yet to join'}."
        )

    # Joining.

    def _review(self, name: str) -> None:
        """Refuse or enrol an applicant, once the job knows enough to decide."""
        applicant = self.applicants[name]
        if self.schema is not None and (difference := mismatch(applicant.description, self.schema)):
            self._refuse(name, f"{difference}. Give every site the same columns and labels.")
        elif self.layout is not None and applicant.layout is not None:
            if difference := applicant.layout.difference(self.layout, "the job's model"):
                self._refuse(
                    name,
                    f"{difference}. Run the same estimator on every site, or start a new job with "
                    "another --job name.",
                )
            else:
                self._enrol(name, self.applicants.pop(name))

    def _review_all(self) -> None:
        for name in list(self.applicants):
            self._review(name)
        self.revision += 1

    def _refuse(self, name: str, reason: str) -> None:
        del self.applicants[name]
        self.refusals[name] = f"Worker '{name}' cannot join job '{self.settings.job}': {reason}"

    def _enrol(self, name: str, applicant: Applicant) -> None:
        known = self.roster.members.get(name)
        self.roster.members[name] = Member(applicant.evaluates, applicant.instance)
        if known is None:
            self._newcomers.add(name)
        elif known.instance != applicant.instance and self.training:
            self.training.forgive(name)
        if self.evaluation:
            (self.evaluation.chosen.add if applicant.evaluates else self.evaluation.chosen.discard)(
                name
            )
        if self.release:
            self.release.chosen.add(name)

    def _present(self) -> list[str]:
        connected = filter(self.roster.is_connected, self.roster.members)
        return sorted({*connected, *self.applicants} - self.refusals.keys())

    def _advance_founding(self, now: float) -> Closed | None:
        assert self._founding_deadline is not None
        late = now >= self._founding_deadline
        needed = self.quorum() if late else self.settings.workers
        if self.schema is None and len(self.applicants) >= needed:
            self.schema = agree({n: a.description for n, a in self.applicants.items()})
            self._review_all()
        offers = {n: a.layout for n, a in self.applicants.items() if a.layout is not None}
        if self.layout is None and len(offers) >= needed:
            self.layout = choose_layout(offers, self._initial)
            self._review_all()
        founders = [name for name in self.roster.members if not self.roster.absence(name, now)]
        if self.training is None and len(founders) < needed:
            self._check_patience(late or len(self._present()) < self.quorum(), now)
            return None
        self._stuck_since = None
        donation = Poll[Contribution](0, (), now, 0) if self._initial else self._donation(now)
        if donation is None:
            return None
        self.training = self._founding_deadline = None
        donation.rejected |= self._failed_donors
        return Closed(Step.STORE_ROUND, donation, {})

    def _donation(self, now: float) -> Poll[Contribution] | None:
        """Ask one worker after another, by name, until one gives a usable starting model."""
        if poll := self.training:
            if poll.answers:
                return poll
            if not poll.is_settled(self.roster, now):
                return None
            self._failed_donors |= poll.rejected | poll.absent(self.roster, now)
        donors = self.roster.members.keys() - self._failed_donors.keys()
        if not donors:
            raise JobError(
                f"No worker could give a starting model{_named(self._failed_donors)}. "
                "Fix the estimator's first weights, or give initial_model."
            )
        self.training = Poll(0, [min(donors)], now, self.settings.round_timeout)
        self.revision += 1
        return self._donation(now)

    # Rounds.

    def _advance_training(self, poll: Poll[Contribution], now: float) -> bool:
        """Say whether the round can close. If it is short of its quorum, look for more updates."""
        shortfall = self.quorum() - _counted(poll)
        if shortfall > 0 and (
            now >= poll.deadline or len(poll.awaited(self.roster, now)) < shortfall
        ):
            newcomers, self._newcomers = self._newcomers, set()
            poll.chosen |= newcomers
            if poll.ask_again() or newcomers:
                self.revision += 1
        settled = poll.is_settled(self.roster, now)
        self._check_patience(settled and shortfall > 0, now)
        return settled and shortfall <= 0

    def _check_patience(self, stuck: bool, now: float) -> None:
        if not stuck:
            self._stuck_since = None
        elif self._stuck_since is None:
            self._stuck_since = now
        elif now >= self._stuck_since + self.settings.give_up_after:
            raise JobError(
                f"Job '{self.settings.job}' gave up after {self.settings.give_up_after:g} s. "
                f"{self.summary(now)} Start the same command again to resume."
            )


def _counted(poll: Poll[Contribution]) -> int:
    return sum(answer.samples > 0 for answer in poll.answers.values())


def _named(reasons: Mapping[str, str], most: int = 8) -> str:
    shown = [f"{name} ({reasons[name]})" for name in sorted(reasons)[:most]]
    if len(reasons) > most:
        shown.append(f"{len(reasons) - most} more")
    return f": {', '.join(shown)}" if shown else ""
