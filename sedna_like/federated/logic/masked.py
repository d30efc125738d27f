"""The masked round: workers train, and then groups of them are summed without being read."""

from dataclasses import dataclass, field, replace
from itertools import count, pairwise

from sedna_like.federated.logic.roster import Roster
from sedna_like.federated.logic.rounds import (
    ClosedRound,
    MaskingStep,
    Stage,
    Task,
    TrainingRound,
    format_reasons,
)
from sedna_like.settings.peers import AggregatorSettings, quorum_of
from sedna_like.settings.policy import LARGEST_GROUP, SMALLEST_GROUP

Names = tuple[str, ...]


@dataclass
class _Group:
    """Workers whose masks cancel in their sum, and their answers to its current step."""

    names: Names
    step: MaskingStep
    deadline: float
    answers: dict[str, bytes] = field(default_factory=dict)

    @property
    def is_answered(self) -> bool:
        return len(self.answers) == len(self.names)


class MaskedRound(TrainingRound):
    """Collects statements as a training round collects updates, and then runs each group's steps.

    A member that drops out is taken not to have answered, and its group masks again without it.
    Members that may have given their keys are sealed to their group, and can be in no other. If
    the groups fall below the quorum, the round collects statements again. Nobody trains again.
    """

    def __init__(
        self, number: int, roster: Roster, settings: AggregatorSettings, now: float
    ) -> None:
        super().__init__(number, roster, settings, now)
        self._statements: dict[str, bytes] = {}
        self._seals: dict[str, Names] = {}
        self._groups: list[_Group] = []
        self._group_of: dict[str, _Group] = {}
        self._stranded: set[str] = set()
        """Those who have stated, but for whom the seals leave no group."""
        self._refused: dict[str, set[str]] = {}
        """For each worker that has failed in a group, all with whom it has been offered one."""
        self._steps = count(1)

    def take(self, name: str, content: bytes, sealed_to: Names, uploaded_bytes: int) -> None:
        """Note the answer to a worker's open task: a statement, an upload, a word or a key."""
        if group := self._group_of.get(name):
            group.answers[name] = content
            if uploaded_bytes:
                answers = self.responses.answers
                answers[name] = replace(answers[name], uploaded_bytes=uploaded_bytes)
            return
        self._statements[name] = content
        # A site with min_peers refuses a group that is too small, but may take one with a newcomer.
        for refuser, offered in self._refused.items():
            if name not in offered:
                offered.add(name)
                self.responses.forgive(refuser)
                self.newly_tasked.add(refuser)
        if sealed_to:
            self._seals[name] = sealed_to

    def task_for(self, name: str) -> Task | None:
        if not self._groups:
            task = super().task_for(name)
            return task and task._replace(masking=MaskingStep(Stage.STATE))
        group = self._group_of.get(name)
        if group is None or name in group.answers or name in self.responses.rejected:
            return None
        return Task(self.kind, self.number, masking=group.step)

    def advance(self, now: float) -> bool:
        self._withdraw_dropouts(now)
        if len(self._group_of) < self._quorum():
            if self._groups:
                self._set_groups([])
                self.newly_tasked |= self.responses.unanswered()
            if not self._has_statements(now):
                return self._is_forfeit(now)
            self._set_groups([self._group(names, Stage.MASK, now) for names in self._plan()])
        if not all(group.is_answered for group in self._groups):
            return False
        stage = min(group.step.stage for group in self._groups)
        if stage == Stage.UNMASK:
            return True
        # Whoever gives a key is bound to its group, so nobody is asked while a member is away.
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

    def summary(self, missing: dict[str, str]) -> str:
        if self._groups:
            return f"Round {self.number} is trained. Waiting for workers{format_reasons(missing)}."
        return super().summary(missing | dict.fromkeys(self._stranded, "its group is incomplete"))

    def close(self, now: float) -> ClosedRound:
        closed = super().close(now)
        unused = {n for n, each in closed.answers.items() if each.samples} - self._group_of.keys()
        return replace(
            closed,
            answers={name: each for name, each in closed.answers.items() if name not in unused},
            absent=closed.absent | dict.fromkeys(sorted(unused), "its group was incomplete"),
            self_keys=tuple(group.answers for group in self._groups),
        )

    def _counted(self) -> int:
        return super()._counted() - len(self._stranded)

    def _quorum(self) -> int:
        return quorum_of(self._settings, len(self.responses.answers) - super()._counted())

    def _has_statements(self, now: float) -> bool:
        # A restarted aggregator may not have drawn all whom the seals name.
        self._ask(self._roster.members.keys() & set().union(*set(self._seals.values())))
        self._stranded = set()
        if self._seals and self.responses.is_settled(now):
            self._stranded = set(self._stated()).difference(*self._plan())
        return super().advance(now)

    def _is_forfeit(self, now: float) -> bool:
        """Say whether to store the model unchanged, as sealed members can be in no other sum."""
        settings = self._settings
        needs_all = settings.quorum == (settings.sample_size or settings.workers)
        return bool(self._stranded) and now >= self.responses.deadline and not needs_all

    def _stated(self) -> list[str]:
        return sorted(name for name, answer in self.responses.answers.items() if answer.samples)

    def _plan(self) -> list[Names]:
        """Rebuild each sealed group that is complete, and split the others evenly by name."""
        free, groups = set(self._stated()), []
        for names in sorted(set(self._seals.values())):
            if free.issuperset(names) and all(self._seals.get(n, names) == names for n in names):
                groups.append(names)
                free.difference_update(names)
        return groups + _split(sorted(free - self._seals.keys()))

    def _withdraw_dropouts(self, now: float) -> None:
        responses, dropouts = self.responses, set()
        for name, group in self._group_of.items():
            has_answered = name in group.answers
            if has_answered and group.step.stage == Stage.UNMASK:
                continue
            is_late = now >= group.deadline and not has_answered
            if is_late or name in responses.rejected or self._roster.absence(name, now):
                dropouts.add(name)
            if name in responses.rejected:
                self._refused.setdefault(name, set()).update(group.names)
        if not dropouts:
            return
        groups = [group for group in self._groups if dropouts.isdisjoint(group.names)]
        for group in self._groups:
            rest = tuple(name for name in group.names if name not in dropouts)
            if SMALLEST_GROUP <= len(rest) < len(group.names) and self._seals.keys().isdisjoint(
                rest
            ):
                groups.append(self._group(rest, Stage.MASK, now))
        for name in dropouts:
            del responses.answers[name]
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
        step = MaskingStep(stage, next(self._steps), members)
        return _Group(names, step, now + self._settings.round_timeout)

    def _set_groups(self, groups: list[_Group]) -> None:
        self._groups = groups
        self._group_of = {name: group for group in groups for name in group.names}


def _split(names: list[str]) -> list[Names]:
    """The larger groups come first, so that what is left of a split is split alike."""
    if len(names) < SMALLEST_GROUP:
        return []
    groups = -(-len(names) // LARGEST_GROUP)
    size, larger = divmod(len(names), groups)
    bounds = [index * size + min(index, larger) for index in range(groups + 1)]
    return [tuple(names[start:end]) for start, end in pairwise(bounds)]
