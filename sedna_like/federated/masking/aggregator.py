"""The aggregator's part of secure aggregation: the rules of a masked round, and unmasking sums."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from functools import partial
from itertools import count

from sedna_like.errors import InputError
from sedna_like.federated.cloud.combiner import Combined, Combiner, are_unchanged
from sedna_like.federated.cloud.staging import Upload
from sedna_like.federated.logic.roster import Roster
from sedna_like.federated.logic.rounds import (
    ClosedRound,
    Step,
    StepReply,
    Task,
    TrainingRound,
    format_reasons,
    quorum_of,
)
from sedna_like.federated.masking import MAX_STATEMENT_BYTES, split_into_groups
from sedna_like.federated.masking.keys import KEY_BYTES
from sedna_like.federated.masking.ring import Ring
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.settings.policy import LARGEST_GROUP, SMALLEST_GROUP
from sedna_like.storage.records import Contribution
from sedna_like.strategies import Strategy
from sedna_like.strategies.strategy import WeightedUpdate
from sedna_like.transport.loop import in_background
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.packing import PackedModel, Packing

logger = logging.getLogger(__name__)

Names = tuple[str, ...]


class Stage(IntEnum):
    """The steps that a worker goes through in a secure aggregation round, in order."""

    SIGN = auto()
    """The first step of secure aggregation: each worker trains, and sends its signed sample count
    and public key, but no weights yet."""
    MASK = auto()
    """The second step of secure aggregation: each worker uploads its update, hidden by random masks
    that it shares with the other workers in its group."""
    CONFIRM = auto()
    """The third step of secure aggregation: each worker sends an empty reply, to confirm that it is
    still connected before any member of its group reveals a key."""
    UNMASK = auto()
    """The last step of secure aggregation: each worker reveals the key of the random mask that it
    alone added, so that the aggregator can remove that mask from the sum of the updates."""


@dataclass(frozen=True)
class ClosedMaskedRound(ClosedRound):
    """The outcome of a secure aggregation round, with the keys that unmask each group's sum."""

    self_keys: tuple[dict[str, bytes], ...]
    """For each secure aggregation group, the key that removes each member's own mask, by name."""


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


class MaskedRound(TrainingRound):
    """A training round in which the aggregator learns only the sums of groups of updates.

    Each worker first trains, and sends a "statement": its signed public key and sample count. The
    round then splits the workers into groups, and takes each group through the remaining steps of
    `Stage`. If a member drops out, the rest of its group mask their updates again without it.

    A worker that may have revealed its mask's key is "sealed" to its group: it can join no other in
    this round, since two sums that differ by one member would reveal that member's update. If the
    groups together have fewer members than the quorum, the round collects statements again. No
    worker has to train again.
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
        """The workers that have trained in this round, but cannot be put in a secure aggregation
        group. Either they have committed to a group that has since lost a member, or too few
        uncommitted workers are left to form a new group."""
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
        if group is None or name in group.answers or name in self.responses.rejected:
            return None
        return Task(self.kind, self.number, step=group.step)

    def advance(self, now: float) -> bool:
        self._withdraw_dropouts(now)
        if len(self._group_of) < self._quorum():
            if self._groups:
                self._set_groups([])
                self.newly_tasked |= self.responses.unanswered()
            if not self._collect_statements(now):
                return self._is_forfeit(now)
            self._set_groups([self._group(names, Stage.MASK, now) for names in self._plan()])
        if not all(group.is_answered for group in self._groups):
            return False
        stage = min(group.step.stage for group in self._groups)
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

    def summary(self, missing: dict[str, str]) -> str:
        if self._groups:
            return f"Round {self.number} is trained. Waiting for workers{format_reasons(missing)}."
        return super().summary(missing | dict.fromkeys(self._stranded, "its group is incomplete"))

    def close(self, now: float) -> ClosedRound:
        closed = super().close(now)
        unused = {n for n, each in closed.answers.items() if each.samples} - self._group_of.keys()
        return ClosedMaskedRound(
            closed.kind,
            closed.number,
            closed.opened_at,
            answers={name: each for name, each in closed.answers.items() if name not in unused},
            rejected=closed.rejected,
            absent=closed.absent | dict.fromkeys(sorted(unused), "its group was incomplete"),
            self_keys=tuple(group.answers for group in self._groups),
        )

    def _counted(self) -> int:
        return super()._counted() - len(self._stranded)

    def _quorum(self) -> int:
        return quorum_of(self._settings, len(self.responses.answers) - super()._counted())

    def _collect_statements(self, now: float) -> bool:
        # A restarted aggregator may not have sampled every member of the committed groups.
        self._ask(self._roster.members.keys() & set().union(*set(self._seals.values())))
        self._stranded = set()
        if self._seals and self.responses.is_settled(now):
            self._stranded = set(self._stated()).difference(*self._plan())
        return super().advance(now)

    def _is_forfeit(self, now: float) -> bool:
        """Return whether to abandon this secure aggregation round, and store the model unchanged.

        A worker that has committed to a group can join no other in the round. So if that group
        loses a member, some trained workers may be left without a group. The round is abandoned if
        that is still so at its deadline, unless the job's quorum requires every worker.
        """
        settings = self._settings
        needs_all = settings.quorum == (settings.sample_size or settings.workers)
        return bool(self._stranded) and now >= self.responses.deadline and not needs_all

    def _stated(self) -> list[str]:
        return sorted(name for name, answer in self.responses.answers.items() if answer.samples)

    def _plan(self) -> list[Names]:
        """Divide the workers that have trained into groups for secure aggregation.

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
        step = Step(stage, next(self._steps), members)
        return _Group(names, step, now + self._settings.round_timeout)

    def _set_groups(self, groups: list[_Group]) -> None:
        self._groups = groups
        self._group_of = {name: group for group in groups for name in group.names}


_KINDS = {
    Stage.SIGN: pb.Task.TRAIN_MASKED,
    Stage.MASK: pb.Task.MASK,
    Stage.CONFIRM: pb.Task.CONFIRM,
    Stage.UNMASK: pb.Task.UNMASK,
}
_CORRUPTED = "its group's sum was corrupted, or too few other sums were intact"


class MaskedCombiner(Combiner):
    """Unmasks secure aggregation uploads, and gives the strategy only each group's mean update.

    The aggregator cannot clip updates that it cannot read, so it has the workers apply `clip_norm`
    themselves, and `strategy` must not clip again.
    """

    round_kind = MaskedRound

    def __init__(self, settings: AggregatorSettings, strategy: Strategy, clip_norm: float) -> None:
        super().__init__(settings, strategy)
        self._clip_norm = clip_norm

    def codec(self, packing: Packing, *, from_relay: bool = False) -> Ring:
        return Ring(packing, self.settings.secure_range)

    def add_step(self, message: pb.Task, task: Task) -> None:
        if step := task.step:
            message.kind, masking = _KINDS[Stage(step.stage)], message.masking
            masking.range, masking.clip_norm = self.settings.secure_range, self._clip_norm
            masking.step = step.number
            masking.members.extend(map(pb.Statement.FromString, step.members))

    def step_reply(self, name: str, task: Task, offer: pb.Offer) -> StepReply:
        answer, stage = offer.masking, task.step and task.step.stage
        if stage == Stage.UNMASK and len(answer.self_key) != KEY_BYTES:
            raise InputError(f"its key has {len(answer.self_key)} bytes, not {KEY_BYTES}")
        if stage != Stage.SIGN or not offer.samples:
            return StepReply(answer.self_key)
        # Only the form is checked here. The group's other members check the signature.
        stated, sealed = answer.statement, list(answer.sealed_to)
        is_own = (stated.name, stated.samples) == (name, offer.samples)
        if (
            not is_own
            or len(stated.public_key) != KEY_BYTES
            or answer.ByteSize() > MAX_STATEMENT_BYTES
        ):
            raise InputError("its statement is malformed")
        is_group = SMALLEST_GROUP <= len(sealed) <= LARGEST_GROUP and sealed == sorted(set(sealed))
        if sealed and not (is_group and name in sealed):
            raise InputError("its seal is malformed")
        return StepReply(stated.SerializeToString(), tuple(sealed))

    def expects_weights(self, task: Task, offer: pb.Offer) -> bool:
        return task.step is None or task.step.stage == Stage.MASK

    async def combine(
        self, closed: ClosedRound, uploads: Mapping[str, Upload], models: Mapping[int, PackedModel]
    ) -> Combined:
        assert isinstance(closed, ClosedMaskedRound)
        base = models[closed.number - 1]
        recorded, means = await in_background(self._unmask, closed, uploads, base)
        return Combined(recorded, means, await are_unchanged([(m, base) for m in means.values()]))

    def _unmask(
        self, closed: ClosedMaskedRound, uploads: Mapping[str, Upload], base: PackedModel
    ) -> tuple[ClosedRound, dict[str, WeightedUpdate]]:
        """Unmask each secure aggregation group's sum, and compute the group's mean update.

        Return the round's outcome and the means. In the outcome, the members of a group whose sum
        fails its checksum are marked as rejected. If the rest are fewer than the quorum, all are
        rejected.
        """
        ring, means, counted = self.codec(base.packings.changing), {}, set[str]()
        for keys in closed.self_keys:
            total = ring.unmasked_sum([uploads[name].read for name in keys], keys.values())
            if total is None:
                # Nobody looks for the culprit: the sums of subsets would give updates away.
                logger.warning("Round %d: the sum of %s is corrupted.", closed.number, sorted(keys))
                continue
            samples = sum(closed.answers[name].samples for name in keys)
            means[min(keys)] = WeightedUpdate(
                samples, partial(ring.mean, total, base.changing.data)
            )
            counted.update(keys)
        trained = {name for name, answer in closed.answers.items() if answer.samples}
        if len(counted) < quorum_of(self.settings, len(closed.answers) - len(trained)):
            logger.warning(
                "Round %d has too few sums, and leaves the model as it is.", closed.number
            )
            means, counted = {}, set()
        dropped = dict.fromkeys(sorted(trained - counted), _CORRUPTED)
        answers = {name: each for name, each in closed.answers.items() if name not in dropped}
        return replace(closed, answers=answers, rejected=closed.rejected | dropped), means
