"""The rules of a masked round of training or evaluation: its groups, their steps and dropouts."""

from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from itertools import count
from typing import NamedTuple

from sedna_like.federated.logic.roster import Arrival, Roster
from sedna_like.federated.logic.rounds import (
    ClosedRound,
    Evaluation,
    Round,
    Step,
    StepReply,
    Task,
    TrainingRound,
    format_reasons,
    round_size,
)
from sedna_like.federated.masking import split_into_groups
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.settings.policy import SMALLEST_GROUP
from sedna_like.storage.records import Contribution

Names = tuple[str, ...]


class Stage(IntEnum):
    """The steps that a worker goes through in a secure aggregation round, in order."""

    SIGN = auto()
    """The first step of secure aggregation: each worker trains or evaluates, and sends its
    signed sample count and public key, but no weights or metrics yet."""
    MASK = auto()
    """The second step of secure aggregation: each worker uploads its update and metrics, hidden by
    random masks that it shares with the other workers in its group."""
    CONFIRM = auto()
    """The third step of secure aggregation: each worker sends an empty reply, to confirm that it is
    still connected before any member of its group reveals a key."""
    UNMASK = auto()
    """The last step of secure aggregation: each worker reveals the key of the random mask that it
    alone added, so that the aggregator can remove that mask from the sum of the updates."""


class Revealed(NamedTuple):
    """What one member of a finished group has sent, apart from its weights."""

    statement: bytes
    metric_sums: bytes
    self_key: bytes


@dataclass(frozen=True)
class ClosedMaskedRound(ClosedRound):
    """The outcome of a secure aggregation round, with what is needed to unmask each group's sum."""

    groups: tuple[dict[str, Revealed], ...]


@dataclass
class _Group:
    """A set of workers whose masks cancel in their sum, with their replies to its current step."""

    names: Names
    step: Step
    deadline: float
    answers: dict[str, bytes] = field(default_factory=dict)

    @property
    def is_answered(self) -> bool:
        return len(self.answers) == len(self.names)


class _MaskedSteps(Round):
    """A round in which the aggregator learns only the sums of groups of answers.

    Each worker first trains or evaluates, and sends a "statement": its signed public key and sample
    count. The round then splits the workers into groups, and takes each group through the remaining
    steps of `Stage`. If a member drops out, the rest of its group mask their answers again.

    A worker that may have revealed its mask's key is "sealed" to its group: it can join no other in
    this round, since two sums that differ by one member would reveal that member's answer. If the
    groups together have too few members, the round collects statements again. No worker has to
    train again.
    """

    def __init__(
        self, number: int, roster: Roster, settings: AggregatorSettings, now: float
    ) -> None:
        super().__init__(number, roster, settings, now)
        self._statements: dict[str, bytes] = {}
        self._metric_sums: dict[str, bytes] = {}
        self._seals: dict[str, Names] = {}
        self._groups: list[_Group] = []
        self._group_of: dict[str, _Group] = {}
        self._refused: dict[str, set[str]] = {}
        """For each worker that has refused to join a secure aggregation group, the names of the
        members of the groups that it refused. The refusing worker is asked again once a worker
        outside that set has trained, since it may accept a group with a new member."""
        self._steps = count(1)

    def accept(self, name: str, answer: Contribution, now: float, reply: StepReply) -> None:
        """Record a worker's reply to the current masking step."""
        answers = self.responses.answers
        if group := self._group_of.get(name):
            group.answers[name] = reply.content
            if group.step.stage == Stage.MASK:
                self._metric_sums[name] = reply.content
            if answer.uploaded_bytes:
                answers[name] = replace(answers[name], uploaded_bytes=answer.uploaded_bytes)
            return
        self._statements[name] = reply.content
        # A site with min_peers refuses a group that is too small, but may take one with a newcomer.
        for refuser, offered in self._refused.items():
            if name not in offered:
                offered.add(name)
                self.responses.forgive(refuser)
                self.newly_tasked.add(refuser)
        if reply.sealed_to:
            self._seals[name] = reply.sealed_to
        super().accept(name, answer, now, reply)

    def task_for(self, name: str) -> Task | None:
        if not self._groups:
            task = super().task_for(name)
            return task and task._replace(step=Step(Stage.SIGN))
        group = self._group_of.get(name)
        if group is None or name in group.answers or self._has_declined(name):
            return None
        return Task(self.kind, self.number, step=group.step)

    def advance(self, now: float) -> bool:
        self._withdraw_dropouts(now)
        if self._lacks_members():
            if self._groups:
                self._set_groups([])
                self.newly_tasked |= self.responses.unanswered()
            if not self._collect_statements(now):
                return False
            self._set_groups([self._group(names, Stage.MASK, now) for names in self._plan()])
        if not all(group.is_answered for group in self._groups):
            return False
        stage = min((group.step.stage for group in self._groups), default=Stage.UNMASK)
        if stage == Stage.UNMASK:
            return True
        # Revealing a key commits a worker to its group, so wait until every member is connected.
        if all(map(self._roster.is_connected, self._group_of)):
            self._begin(Stage(stage + 1), now)
        return False

    def deadlines(self) -> list[float]:
        return super().deadlines() + [group.deadline for group in self._groups]

    def missing(self, now: float) -> dict[str, str]:
        if not self._groups:
            return super().missing(now)
        return {
            name: "masking" if self._roster.is_connected(name) else "disconnected"
            for name, group in self._group_of.items()
            if name not in group.answers or not self._roster.is_connected(name)
        }

    def close(self, now: float) -> ClosedRound:
        closed, left_out = super().close(now), self._left_out()
        return ClosedMaskedRound(
            closed.kind,
            closed.number,
            closed.opened_at,
            answers={name: each for name, each in closed.answers.items() if name not in left_out},
            rejected=closed.rejected,
            absent=closed.absent | left_out,
            groups=tuple(map(self._revealed, self._groups)),
        )

    def _lacks_members(self) -> bool:
        """Return whether the groups are not enough, so that statements must be collected."""
        raise NotImplementedError

    def _left_out(self) -> dict[str, str]:
        """Return the workers whose answers are of no use, being in no group, with the reason."""
        raise NotImplementedError

    def _collect_statements(self, now: float) -> bool:
        """Wait for statements as a plain round waits for answers. Return whether that is over."""
        return super().advance(now)

    def _has_declined(self, name: str) -> bool:
        """Return whether a member has failed a step, or has come back unable to do this task."""
        return name in self.responses.rejected or name not in self.responses.asked

    def _withdraw(self, name: str) -> None:
        """Discard the answer of a member that has dropped out of its group."""
        del self.responses.answers[name]

    def _revealed(self, group: _Group) -> dict[str, Revealed]:
        return {
            name: Revealed(self._statements[name], self._metric_sums[name], group.answers[name])
            for name in group.names
        }

    def _stated(self) -> list[str]:
        answers = self.responses.answers.items()
        return sorted(name for name, each in answers if each.samples and self._statements[name])

    def _ungrouped(self) -> list[str]:
        return [name for name in self._stated() if name not in self._group_of]

    def _plan(self) -> list[Names]:
        """Divide the workers that have sent statements into groups for secure aggregation.

        A group that workers have already committed to is kept if all its members are present. The
        workers that have not committed to any group are divided into new groups.
        """
        free, groups = set(self._stated()), []
        for names in sorted(set(self._seals.values())):
            if free.issuperset(names) and all(self._seals.get(n, names) == names for n in names):
                groups.append(names)
                free.difference_update(names)
        unsealed = sorted(free - self._seals.keys())
        return groups + (split_into_groups(unsealed) if len(unsealed) >= SMALLEST_GROUP else [])

    def _withdraw_dropouts(self, now: float) -> None:
        responses, dropouts = self.responses, set()
        for name, group in self._group_of.items():
            has_answered = name in group.answers
            if has_answered and group.step.stage == Stage.UNMASK:
                continue
            is_late = now >= group.deadline and not has_answered
            if is_late or self._has_declined(name) or self._roster.absence(name, now):
                dropouts.add(name)
            if name in responses.rejected:
                self._refused.setdefault(name, set()).update(group.names)
        if not dropouts:
            return
        groups = [group for group in self._groups if dropouts.isdisjoint(group.names)]
        for group in self._groups:
            rest = tuple(name for name in group.names if name not in dropouts)
            is_free = self._seals.keys().isdisjoint(rest)
            if is_free and SMALLEST_GROUP <= len(rest) < len(group.names):
                groups.append(self._group(rest, Stage.MASK, now))
        for name in dropouts:
            self._withdraw(name)
        self.newly_tasked |= responses.unanswered()
        self._set_groups(groups)

    def _begin(self, stage: Stage, now: float) -> None:
        behind = [group.names for group in self._groups if group.step.stage < stage]
        ahead = [group for group in self._groups if group.step.stage >= stage]
        self._set_groups(ahead + [self._group(names, stage, now) for names in behind])
        if stage == Stage.UNMASK:
            self._seals |= {name: group.names for name, group in self._group_of.items()}

    def _group(self, names: Names, stage: Stage, now: float) -> _Group:
        members = () if stage == Stage.CONFIRM else tuple(map(self._statements.__getitem__, names))
        self.newly_tasked.update(names)
        step = Step(stage, next(self._steps), members)
        return _Group(names, step, now + self._settings.round_timeout)

    def _set_groups(self, groups: list[_Group]) -> None:
        self._groups = groups
        self._group_of = {name: group for group in groups for name in group.names}


class MaskedRound(_MaskedSteps, TrainingRound):
    """A round of training under secure aggregation. Its groups together must reach the quorum."""

    _stranded: frozenset[str] = frozenset()
    """The workers that have trained in this round, but cannot be put in a secure aggregation group.
    Either they have committed to a group that has since lost a member, or too few uncommitted
    workers are left to form a new group."""

    def advance(self, now: float) -> bool:
        return super().advance(now) or (not self._groups and self._is_forfeit(now))

    def summary(self, missing: dict[str, str]) -> str:
        if self._groups:
            return f"Round {self.number} is trained. Waiting for workers{format_reasons(missing)}."
        return super().summary(missing | dict.fromkeys(self._stranded, "its group is incomplete"))

    def _lacks_members(self) -> bool:
        return len(self._group_of) < self._quorum()

    def _left_out(self) -> dict[str, str]:
        return dict.fromkeys(self._ungrouped(), "its group was incomplete")

    def _counted(self) -> int:
        return super()._counted() - len(self._stranded)

    def _collect_statements(self, now: float) -> bool:
        # A restarted aggregator may not have sampled every member of the committed groups.
        self._ask(self._roster.members.keys() & set().union(*set(self._seals.values())))
        self._stranded = frozenset()
        if self._seals and self.responses.is_settled(now):
            self._stranded = frozenset(self._stated()).difference(*self._plan())
        return super()._collect_statements(now)

    def _is_forfeit(self, now: float) -> bool:
        """Return whether to abandon this secure aggregation round, and store the model unchanged.

        A worker that has committed to a group can join no other in the round. So if that group
        loses a member, some trained workers may be left without a group. The round is abandoned if
        that is still so at its deadline, unless the job's quorum requires every worker.
        """
        settings = self._settings
        needs_all = settings.quorum == round_size(settings, self._roster.evaluating_places)
        return bool(self._stranded) and now >= self.responses.deadline and not needs_all


class MaskedEvaluation(_MaskedSteps, Evaluation):
    """An evaluation under secure aggregation. If no group can be formed, it closes without sums."""

    def admit(self, name: str, arrival: Arrival) -> None:
        # A worker does not save its metrics. If they come out differently now, so do its keys.
        if arrival != Arrival.RECONNECTED and not self._groups:
            self.responses.answers.pop(name, None)
        super().admit(name, arrival)

    def is_complete(self) -> bool:
        if not self._groups:
            return super().is_complete() and not self._plan()
        return all(each.is_answered and each.step.stage == Stage.UNMASK for each in self._groups)

    def _lacks_members(self) -> bool:
        return not self._groups or self._is_short()

    def _withdraw(self, name: str) -> None:
        responses = self.responses
        if name in responses.rejected and responses.answers[name].metrics:
            # The site refuses the group, as for its min_peers, but what it has disclosed counts.
            del responses.rejected[name]
            self._statements[name] = b""
        else:
            super()._withdraw(name)

    def _left_out(self) -> dict[str, str]:
        hidden = [name for name in self._ungrouped() if not self.responses.answers[name].metrics]
        return dict.fromkeys(hidden, "too few other sites gave metrics to hide its own among")
