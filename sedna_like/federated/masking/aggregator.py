"""The aggregator's part of secure aggregation: exchange a round's steps, and unmask its sums."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from sedna_like.data.names import listed
from sedna_like.errors import InputError, printable
from sedna_like.federated.cloud.combiner import Combined, Combiner, are_unchanged
from sedna_like.federated.cloud.staging import Upload
from sedna_like.federated.logic.rounds import ClosedRound, StepReply, Task, TaskKind, quorum_of
from sedna_like.federated.masking import MAX_STATEMENT_BYTES
from sedna_like.federated.masking.keys import KEY_BYTES
from sedna_like.federated.masking.metric_sums import MetricLayout, StatedMetrics
from sedna_like.federated.masking.ring import Ring
from sedna_like.federated.masking.rounds import (
    ClosedMaskedRound,
    MaskedEvaluation,
    MaskedRound,
    Revealed,
    Stage,
)
from sedna_like.federated.results import Result
from sedna_like.metrics.statistics import MAX_METRICS
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.settings.policy import LARGEST_GROUP, SMALLEST_GROUP
from sedna_like.storage.records import Contribution
from sedna_like.strategies import Strategy
from sedna_like.strategies.strategy import WeightedUpdate
from sedna_like.transport.loop import in_background
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.packing import PackedModel, Packing

logger = logging.getLogger(__name__)

_CORRUPTED = "its group's sum was corrupted, or too few other sums were intact"


class MaskedCombiner(Combiner):
    """Unmasks secure aggregation uploads, and gives the strategy only each group's mean update.

    The aggregator cannot clip updates that it cannot read, so it has the workers apply `clip_norm`
    themselves, and `strategy` must not clip again.
    """

    round_kind, evaluation_kind = MaskedRound, MaskedEvaluation

    def __init__(self, settings: AggregatorSettings, strategy: Strategy, clip_norm: float) -> None:
        super().__init__(settings, strategy)
        self._clip_norm = clip_norm
        self._warned_of: set[tuple[TaskKind, str]] = set()

    def codec(self, packing: Packing, *, from_relay: bool = False) -> Ring:
        return Ring(packing, self.settings.secure_range)

    def add_step(self, message: pb.Task, task: Task) -> None:
        if step := task.step:
            masking = message.masking
            masking.stage = getattr(pb.Masking, Stage(step.stage).name)
            masking.range, masking.clip_norm = self.settings.secure_range, self._clip_norm
            masking.step = step.number
            masking.members.extend(map(pb.Statement.FromString, step.members))

    def step_reply(self, name: str, task: Task, report: pb.Offer | pb.Evaluation) -> StepReply:
        answer, stage = report.masking, task.step and task.step.stage
        if stage == Stage.UNMASK and len(answer.self_key) != KEY_BYTES:
            raise InputError(f"its key has {len(answer.self_key)} bytes, not {KEY_BYTES}")
        if stage != Stage.SIGN:
            return StepReply(answer.self_key if stage == Stage.UNMASK else answer.metric_sums)
        has_no_metrics = task.kind == TaskKind.EVALUATE and not answer.HasField("statement")
        if has_no_metrics or not report.samples:
            return StepReply()
        # Only the form is checked here. The group's other members check the signature.
        stated, sealed = answer.statement, list(answer.sealed_to)
        is_own = (stated.name, stated.samples) == (name, report.samples)
        if (
            not is_own
            or len(stated.public_key) != KEY_BYTES
            or answer.ByteSize() > MAX_STATEMENT_BYTES
        ):
            raise InputError("its statement is malformed")
        try:
            StatedMetrics.parse(stated.metric_forms)
        except ValueError:
            raise InputError("its list of metrics is malformed") from None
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

    def unmask_metrics(self, closed: ClosedRound) -> tuple[dict[str, Contribution], list[Result]]:
        answers, totals = dict(closed.answers), []
        for group in closed.groups if isinstance(closed, ClosedMaskedRound) else ():
            # A group whose weights were corrupted has been rejected, and its metrics go with them.
            if group.keys() <= answers.keys():
                totals += self._unmask_group(closed, group, answers)
        if closed.kind == TaskKind.EVALUATE and closed.absent and not totals:
            self._warn_left_out(closed, "the metrics", sorted(closed.absent))
        return answers, totals

    def _unmask_group(
        self, closed: ClosedRound, group: dict[str, Revealed], answers: dict[str, Contribution]
    ) -> list[Result]:
        """Return the total of a group's metrics, and note in `answers` which each member added."""
        stated = {
            name: StatedMetrics.parse(pb.Statement.FromString(member.statement).metric_forms)
            for name, member in group.items()
        }
        layout = MetricLayout(list(stated.values()))
        total = layout.total(
            [member.metric_sums for member in group.values()],
            [member.self_key for member in group.values()],
            samples=sum(answers[name].samples for name in group),
        )
        if total is None:
            logger.warning("Round %d: the metrics of %s are corrupted.", closed.number, list(group))
            return []
        unsummed: dict[str, list[str]] = {}
        for name, own in stated.items():
            metrics = set(map(printable, own.forms))
            summed = tuple(sorted(metrics & total.metrics.keys()))
            answers[name] = replace(answers[name], masked=summed)
            for metric in metrics.difference(summed, answers[name].metrics):
                unsummed.setdefault(metric, []).append(name)
        for metric, names in sorted(unsummed.items()):
            self._warn_left_out(closed, f"the metric '{metric}'", names)
        return [total]

    def _warn_left_out(self, closed: ClosedRound, what: str, names: list[str]) -> None:
        if (closed.kind, what) not in self._warned_of and len(self._warned_of) < MAX_METRICS:
            self._warned_of.add((closed.kind, what))
            logger.warning(
                "The %s of round %d lacks %s of %s. A masked sum needs %d sites or more that give "
                "the metric, two of which do not disclose it. A site whose own values may be seen "
                "can give --disclose metrics.",
                "evaluation" if closed.kind == TaskKind.EVALUATE else "training",
                *(closed.number, what, listed(names), SMALLEST_GROUP),
            )

    def _unmask(
        self, closed: ClosedMaskedRound, uploads: Mapping[str, Upload], base: PackedModel
    ) -> tuple[ClosedRound, dict[str, WeightedUpdate]]:
        """Unmask each secure aggregation group's sum, and compute the group's mean update.

        Return the round's outcome and the means. In the outcome, the members of a group whose sum
        fails its checksum are marked as rejected. If the rest are fewer than the quorum, all are
        rejected.
        """
        ring, means, counted = self.codec(base.packings.changing), {}, set[str]()
        for group in closed.groups:
            keys = {name: member.self_key for name, member in group.items()}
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
        empty = len(closed.answers) - len(trained)
        if len(counted) < quorum_of(self.settings, empty, self.evaluating_places):
            logger.warning(
                "Round %d has too few sums, and leaves the model as it is.", closed.number
            )
            means, counted = {}, set()
        dropped = dict.fromkeys(sorted(trained - counted), _CORRUPTED)
        answers = {name: each for name, each in closed.answers.items() if name not in dropped}
        return replace(closed, answers=answers, rejected=closed.rejected | dropped), means
