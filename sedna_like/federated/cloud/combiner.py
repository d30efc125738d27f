"""How a job turns its workers' uploads into the updates that its strategy combines.

A job picks one combiner when it starts: the plain one here, `MaskedCombiner` for secure
aggregation, or `NoisedCombiner` for site-level privacy. A relay uses the plain one.
"""

from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple, TypedDict

import numpy as np

from sedna_like.federated.cloud.staging import Upload
from sedna_like.federated.cloud.store import RetryingStore
from sedna_like.federated.logic.rounds import (
    ClosedRound,
    StepReply,
    Task,
    TaskKind,
    TrainingRound,
    seed_for,
)
from sedna_like.federated.results import metrics_to_store
from sedna_like.metrics.statistics import Statistics
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.storage.records import Contribution, Manifest, Spent
from sedna_like.strategies import Strategy
from sedna_like.strategies.strategy import Floats, Reduction, WeightedUpdate, block_length, rebased
from sedna_like.transport.loop import in_background
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.codec import Codec, codec_for
from sedna_like.weights.packing import PackedModel, Packing, Payload


class Combined(NamedTuple):
    """A closed round's updates, ready for the strategy."""

    closed: ClosedRound
    """The round as it is to be recorded: a worker whose update proved unusable is rejected."""
    updates: Mapping[str, WeightedUpdate]
    """Empty if the model is to stay as it is."""
    is_unchanged: bool = False
    """Whether every site sent back exactly the weights that it was given."""


class RecordFields(TypedDict):
    """The fields that a manifest and an evaluation record both have: who answered, and what."""

    participants: dict[str, Contribution]
    rejected: dict[str, str]
    absent: dict[str, str]
    metrics: dict[str, float]
    statistics: dict[str, Statistics]


class Combiner:
    """The plain combiner, which passes on each worker's update. The other combiners extend it."""

    round_kind: ClassVar[type[TrainingRound]] = TrainingRound
    """The rules of a synchronous training round."""

    def __init__(self, settings: AggregatorSettings, strategy: Strategy) -> None:
        self.settings = settings
        self.strategy = strategy
        """The strategy that is to be applied to what `combine` returns."""

    @property
    def site_privacy(self) -> Spent | None:
        """The site-level privacy budget that the job has spent so far, if it has one."""
        return None

    async def resume(self, store: RetryingStore, last: Manifest | None) -> None:
        """Read whatever this combiner keeps in the job's store. `last` is None for a new job."""

    def codec(self, packing: Packing, *, from_relay: bool = False) -> Codec:
        """Return the codec in which a worker, or a relay, uploads its trained weights."""
        compression, step = self.settings.compression, self.settings.compression_step
        return codec_for(compression, packing, step, from_relay=from_relay)

    def add_step(self, message: pb.Task, task: Task) -> None:
        """Add the current step to a task's message, if this combiner's rounds take several."""

    def step_reply(self, name: str, task: Task, offer: pb.Offer) -> StepReply:
        """Return what a worker's offer replies to its task's step, if the round has steps.

        Raises:
            InputError: If the reply is malformed.
        """
        return StepReply()

    def expects_weights(self, task: Task, offer: pb.Offer) -> bool:
        """Return whether an offer must come with weights. One that reports no samples has none."""
        return task.kind == TaskKind.INITIALIZE or offer.samples > 0

    async def combine(
        self, closed: ClosedRound, uploads: Mapping[str, Upload], models: Mapping[int, PackedModel]
    ) -> Combined:
        """Turn a closed round's uploads into the updates for the strategy.

        `models` has, by round, each global model from which a worker has trained. In a buffered
        job, an update from an older model is moved to the latest one, and discounted for its age.
        """
        updates, trained, latest = {}, [], closed.number - 1
        for name, answer in closed.answers.items():
            if answer.samples:
                assert answer.base is not None
                base, newest = models[answer.base].changing.data, models[latest].changing.data
                update = WeightedUpdate(answer.samples, uploads[name].weights(base))
                updates[name] = rebased(update, base, newest, latest - answer.base)
                trained.append((update, models[answer.base]))
        return Combined(closed, updates, await are_unchanged(trained))

    def next_model(
        self,
        combined: Combined,
        base: PackedModel,
        slots: Floats,
        emit: Callable[[memoryview], None],
    ) -> tuple[Payload, Payload | None]:
        """Apply the strategy to the updates, changing its state `slots` in place. This is slow.

        Returns:
            The new model's changing tensors, and their change from `base` if the codec compresses
            downloads. If it does not, `emit` is also given each piece as soon as it is final.
        """
        if not combined.updates:
            return base.changing, None
        codec, data = self.codec(base.packings.changing), base.changing.data
        reduction = Reduction(codec.packing, data, combined.updates, slots)
        if not codec.encodes_downloads:
            return reduction.apply(self.strategy, emit), None
        seed = seed_for(self.settings.seed, combined.closed.number, "")
        return codec.encode_download(reduction.apply(self.strategy), data, seed)

    def record_fields(self, closed: ClosedRound) -> RecordFields:
        """Return what the store may record of the answers to a round or an evaluation."""
        participants, metrics, statistics = metrics_to_store(closed.answers)
        return RecordFields(
            participants=participants,
            rejected=closed.rejected,
            absent=closed.absent,
            metrics=metrics,
            statistics=statistics,
        )


async def are_unchanged(trained: list[tuple[WeightedUpdate, PackedModel]]) -> bool:
    """Return whether there are updates, and each equals the model from which it was trained."""
    matches = (
        np.array_equal(update.read(block), block.view(model.changing.data))
        for update, model in trained
        for segment in model.packings.changing.segments
        for block in segment.blocks(block_length(1))
    )
    # The first block usually differs, and then no thread is needed to compare the rest.
    return next(matches, False) and await in_background(all, matches)
