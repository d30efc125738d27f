"""The state of a job.

Events go in through the methods. `orders_for` says what a worker should be doing now, so a worker
that reconnects needs no replay, and `advance` says what the aggregator should do next.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sedna_like.data import Schema
from sedna_like.data.schema.description import Description
from sedna_like.errors import JobError
from sedna_like.federated.logic.admission import Admission, Applicant
from sedna_like.federated.logic.founding import Founding
from sedna_like.federated.logic.orders import Closed, Duty, Order, Step
from sedna_like.federated.logic.polls import Poll, named
from sedna_like.federated.logic.roster import Member, Roster
from sedna_like.settings.peers import AggregatorSettings, quorum_of
from sedna_like.storage.records import Contribution, Enrolment
from sedna_like.strategies.sampling import sample
from sedna_like.weights.layout import Layout


class JobState:
    def __init__(self, settings: AggregatorSettings, now: float, initial: Layout | None) -> None:
        self.settings = settings
        self.roster = Roster(settings.lost_after)
        self.admission = Admission()
        self.stored_round: int | None = None
        self.last_round = settings.rounds
        """Lowered to stop early."""
        self.training: Poll[Contribution] | None = None
        """Round 0 is a poll of one donor."""
        self.evaluation: Poll[Contribution] | None = None
        self.release: Poll[None] | None = None
        self.revision = 0
        """Goes up when the orders of workers other than an event's own may have changed."""
        self.stuck_since: float | None = None
        self._founding: Founding | None = Founding(initial, settings, now)
        self._newcomers: set[str] = set()
        self._may_stop = False

    @property
    def applicants(self) -> Mapping[str, Applicant]:
        return self.admission.applicants

    @property
    def schema(self) -> Schema | None:
        return self.admission.schema

    def resume(
        self, schema: Schema, layout: Layout, enrolled: Mapping[str, Enrolment], now: float
    ) -> None:
        self.admission.schema, self.admission.layout, self._founding = schema, layout, None
        for name, known in enrolled.items():
            self.roster.members[name] = Member(
                known.evaluates, away_since=now, farewell=known.farewell
            )

    # What workers do.

    def connect(self, name: str, applicant: Applicant) -> None:
        self.admission.applicants[name] = applicant
        if member := self.roster.members.get(name):
            # It is back, and may take a while to build its model.
            member.away_since = member.farewell = None
        self._review(name)

    def give_statistics(self, name: str, described: Description) -> None:
        if (applicant := self.applicants.get(name)) and self.schema is None:
            applicant.description = replace(applicant.description, statistics=described.statistics)

    def offer_layout(self, name: str, layout: Layout) -> None:
        if name in self.applicants:
            self.applicants[name].layout = layout
            self._review(name)

    def disconnect(self, name: str, now: float, farewell: str | None = None) -> None:
        self.admission.applicants.pop(name, None)
        farewell = self.admission.refusals.pop(name, farewell)
        if member := self.roster.members.get(name):
            member.away_since, member.farewell = now, farewell

    def orders_for(self, name: str) -> list[Order]:
        if name in self.admission.refusals:
            return []
        if self.schema is None:
            applicant = self.applicants.get(name)
            asked = self._founding and applicant and self._founding.asks(applicant)
            return [Order(Duty.DESCRIBE)] if asked else []
        orders = [Order(Duty.BUILD)]
        if self.evaluation and self.open_poll(Duty.EVALUATE, self.evaluation.round, name):
            orders.append(Order(Duty.EVALUATE, self.evaluation.round))
        if self.training and self.open_poll(Duty.TRAIN, self.training.round, name):
            duty = Duty.TRAIN if self.training.round else Duty.DONATE
            orders.append(Order(duty, self.training.round, self.training.attempts[name]))
        if self.release and name not in self.applicants:
            orders.append(Order(Duty.FINISH, self.release.round))
        return orders

    def open_poll(self, duty: Duty, round: int, name: str) -> Poll[Contribution] | None:
        """Return the poll that wants this answer, or None if the answer is stale or a repeat."""
        poll = self.evaluation if duty == Duty.EVALUATE else self.training
        admitted = name not in self.applicants and name not in self.admission.refusals
        return poll if admitted and poll and poll.round == round and poll.expects(name) else None

    # What the aggregator does.

    def announce(
        self, round: int, now: float, *, evaluated: bool = False, may_stop: bool = False
    ) -> None:
        """Round `round` is durable. With `may_stop`, the next waits for this one's evaluation."""
        self.stored_round, self.stuck_since, self._may_stop = round, None, may_stop
        evaluators = [name for name, member in self.roster.members.items() if member.evaluates]
        if evaluators and not evaluated:
            self.evaluation = Poll(round, evaluators, now, self.settings.round_timeout)
        self.revision += 1

    def advance(self, now: float) -> Closed | None:
        """Apply the rules at time `now`. What is returned must be stored before the next call."""
        if self._founding is not None:
            return self._advance_founding(self._founding, now)
        self._open_next(now)
        complete = self.training is None or self._advance_training(self.training, now)
        if poll := self.evaluation:
            # While training goes on, a late evaluation costs nothing to wait for.
            if poll.unanswered() and not (complete and poll.is_settled(self.roster, now)):
                return None
            self.evaluation = None
            return Closed(Step.STORE_EVALUATION, poll, poll.absent(self.roster, now))
        if self.training and complete:
            poll, self.training = self.training, None
            return Closed(Step.STORE_ROUND, poll, poll.absent(self.roster, now))
        return None

    def is_over(self, now: float) -> bool:
        return self.release is not None and self.release.is_settled(self.roster, now)

    def next_deadline(self, now: float) -> float | None:
        """Return when the passing of time alone could next change what `advance` does."""
        timed = (self.training, self.evaluation, self.release, self._founding)
        times = [each.deadline for each in timed if each] + self.roster.loss_times()
        if self.stuck_since is not None:
            times.append(self.stuck_since + self.settings.give_up_after)
        return min((time for time in times if time > now), default=None)

    def quorum(self) -> int:
        poll = self.training
        return quorum_of(self.settings, len(poll.answers) - _counted(poll) if poll else 0)

    # What it says.

    def present(self) -> set[str]:
        connected = filter(self.roster.is_connected, self.roster.members)
        return {*connected, *self.applicants} - self.admission.refusals.keys()

    def waiting_for(self, now: float) -> dict[str, str]:
        polls: list[Poll[Any]] = [p for p in (self.release, self.evaluation, self.training) if p]
        return {name: why for poll in polls for name, why in poll.absent(self.roster, now).items()}

    def summary(self, now: float) -> str:
        """Say in a sentence what the job is waiting for."""
        missing, poll = self.waiting_for(now), self.training
        if self.stored_round is None and poll is None:
            joined = dict.fromkeys(self.present(), "connected")
            return (
                f"Waiting for {self.settings.workers} workers to join: "
                f"{len(joined)} so far{named(joined)}."
            )
        if poll is None:
            return f"Round {self.stored_round} is stored. Waiting for workers{named(missing)}."
        if poll.round == 0:
            return f"Waiting for the starting model{named(missing)}."
        missing |= {name: f"rejected: {why}" for name, why in poll.rejected.items()}
        missing |= {name: "no samples" for name, given in poll.answers.items() if not given.samples}
        return (
            f"Round {poll.round} has {_counted(poll)} updates and needs {self.quorum()}. "
            f"Missing{named(missing) or ': workers that have yet to join'}."
        )

    def _review(self, name: str) -> None:
        applicant = self.admission.review(name)
        if applicant is None:
            return
        known = self.roster.members.get(name)
        self.roster.members[name] = Member(applicant.evaluates, applicant.instance)
        if known is None:
            self._newcomers.add(name)
        elif known.instance != applicant.instance and self.training:
            self.training.forgive(name)
        if self.evaluation and applicant.evaluates:
            self.evaluation.chosen.add(name)
        elif self.evaluation:
            self.evaluation.chosen.discard(name)
        if self.release:
            self.release.chosen.add(name)

    def _advance_founding(self, founding: Founding, now: float) -> Closed | None:
        late = now >= founding.deadline
        needed = self.quorum() if late else self.settings.workers
        if self.schema is not None and not self.roster.remaining(now) and not self.applicants:
            # Nothing is stored yet, so those who come next need not match those who have gone.
            self.admission.schema = self.admission.layout = self.training = None
            self.roster.members.clear()
            founding.failed_donors.clear()
        while founding.decide(self.admission, needed):
            for name in list(self.applicants):
                self._review(name)
            self.revision += 1
        enough = self.training is not None or len(self.roster.remaining(now)) >= needed
        poll = founding.donation(self.training, self.roster, now) if enough else None
        self.revision += poll is not self.training
        if poll is None:
            self.training = None
            self._check_patience(enough or late or len(self.present()) < self.quorum(), now)
            return None
        self.stuck_since = None
        if poll.unanswered():
            self.training = poll
            return None
        self.training = self._founding = None
        return Closed(Step.STORE_ROUND, poll, {})

    def _open_next(self, now: float) -> None:
        """Start the next round or the release, unless one is open or an evaluation comes first."""
        assert self.stored_round is not None
        finished = self.stored_round >= self.last_round
        if self.training or self.release or (self.evaluation and (finished or self._may_stop)):
            return
        settings, members = self.settings, self.roster.members
        if finished:
            self.release = Poll(self.stored_round, members, now, settings.round_timeout)
        else:
            round = self.stored_round + 1
            chosen = sample(members, settings.sample_size, settings.seed, round)
            self.training = Poll(round, chosen, now, settings.round_timeout)
            self._newcomers.clear()
        self.revision += 1

    def _advance_training(self, poll: Poll[Contribution], now: float) -> bool:
        """Say whether the round can close. If it cannot reach its quorum, ask more workers."""
        shortfall = self.quorum() - _counted(poll)
        if shortfall > 0 and (self._newcomers or poll.may_recover):
            hoped_for = len(poll.awaited(self.roster, now)) if now < poll.deadline else 0
            if hoped_for < shortfall:
                poll.chosen |= self._newcomers
                poll.ask_again()
                self._newcomers.clear()
                self.revision += 1
        if shortfall > 0 and self.settings.sample_size:
            self._widen_sample(poll, shortfall, now)
        settled = poll.is_settled(self.roster, now)
        self._check_patience(settled and shortfall > 0, now)
        return settled and shortfall <= 0

    def _widen_sample(self, poll: Poll[Contribution], shortfall: int, now: float) -> None:
        """A restart would draw the same sample, so one that cannot succeed must not be final."""
        others = self.roster.members.keys() - poll.chosen
        if now >= poll.deadline:
            drawn = list(filter(self.roster.is_connected, others))
        else:
            needed = shortfall - len(poll.unanswered())
            drawn = sample(others, needed, self.settings.seed, poll.round) if needed > 0 else []
        poll.chosen.update(drawn)
        self.revision += bool(drawn)

    def _check_patience(self, stuck: bool, now: float) -> None:
        if not stuck:
            self.stuck_since = None
        elif self.stuck_since is None:
            self.stuck_since = now
        elif now >= self.stuck_since + self.settings.give_up_after:
            raise JobError(
                f"Job '{self.settings.job}' gave up after {self.settings.give_up_after:g} s. "
                f"{self.summary(now)} Start the same command again to resume."
            )


def _counted(poll: Poll[Contribution]) -> int:
    return sum(answer.samples > 0 for answer in poll.answers.values())
