"""How a job turns its workers' uploads into the updates that its strategy combines.

A job picks one combiner when it starts: the plain `Combiner`, `NoisedCombiner` for site-level
privacy, or `MaskedCombiner` for secure aggregation. A relay uses the plain one.
"""

import logging
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import ClassVar, NamedTuple, TypedDict

import numpy as np

from sedna_like.durable import write_file
from sedna_like.errors import DamagedError, InputError
from sedna_like.federated.cloud.staging import Upload
from sedna_like.federated.cloud.store import RetryingStore
from sedna_like.federated.logic.rounds import (
    ClosedRound,
    Evaluation,
    StepReply,
    Task,
    TaskKind,
    TrainingRound,
    round_size,
)
from sedna_like.federated.logic.state import WITHHELD
from sedna_like.federated.results import Result, metrics_to_store
from sedna_like.metrics.statistics import Statistics
from sedna_like.privacy.accounting import check_delta_below
from sedna_like.privacy.site_level import ClippedSum, SiteLevelBudget
from sedna_like.settings.peers import AggregatorSettings, seed_for
from sedna_like.storage.records import Contribution, Manifest, Spent
from sedna_like.strategies import Strategy
from sedna_like.strategies.strategy import Floats, Reduction, WeightedUpdate, block_length, rebased
from sedna_like.transport.loop import in_background
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.codec import Codec, codec_for
from sedna_like.weights.packing import PackedModel, Packing, Payload

logger = logging.getLogger(__name__)

_SECRET_BYTES = 32


class Combined(NamedTuple):
    """The workers' updates from a finished round, ready for the aggregation strategy."""

    closed: ClosedRound
    """The finished round's outcome to record, with any unusable update marked as rejected."""
    updates: Mapping[str, WeightedUpdate]
    """The weighted updates for the strategy to combine. If empty, the model stays unchanged."""
    is_unchanged: bool = False
    """Whether every site sent back exactly the weights that it was given."""


class RecordFields(TypedDict):
    """The per-worker outcomes and pooled metrics stored for both a round and an evaluation."""

    participants: dict[str, Contribution]
    rejected: dict[str, str]
    absent: dict[str, str]
    metrics: dict[str, float]
    statistics: dict[str, Statistics]


class Combiner:
    """Decodes workers' uploads into updates for the strategy. Subclasses add noise or masking."""

    round_kind: ClassVar[type[TrainingRound]] = TrainingRound
    """The class that the aggregator instantiates for each synchronous training round. Secure
    aggregation overrides it, since its rounds have several steps."""
    evaluation_kind: ClassVar[type[Evaluation]] = Evaluation

    def __init__(self, settings: AggregatorSettings, strategy: Strategy) -> None:
        self.settings = settings
        self.strategy = strategy
        """The aggregation strategy, such as FedAvg, that turns the updates into the next model."""
        self.evaluating_places = 0
        """How many of the job's `workers` only evaluate. It is set once the job has started."""

    @property
    def site_privacy(self) -> Spent | None:
        """The epsilon and delta that the job has spent so far under site-level privacy.

        It is None if the job does not use site-level differential privacy.
        """
        return None

    async def resume(self, store: RetryingStore, last: Manifest | None) -> None:
        """Load saved aggregation state, such as spent privacy budget, from the job's store.

        `last` is the last stored round's manifest, or None for a new job.
        """

    def codec(self, packing: Packing, *, from_relay: bool = False) -> Codec:
        """Return the codec in which a worker, or a relay, uploads its trained weights."""
        compression, step = self.settings.compression, self.settings.compression_step
        return codec_for(compression, packing, step, from_relay=from_relay)

    def add_step(self, message: pb.Task, task: Task) -> None:
        """Write the details of a secure aggregation step from `task` into the protobuf `message`.

        Do nothing if the job does not use secure aggregation.
        """

    def step_reply(self, name: str, task: Task, report: pb.Offer | pb.Evaluation) -> StepReply:
        """Extract a worker's reply to a secure aggregation step from its `report`, if any.

        Raises:
            InputError: If the reply is malformed.
        """
        return StepReply()

    def expects_weights(self, task: Task, offer: pb.Offer) -> bool:
        """Return whether a worker's answer to a task must include weights.

        A training answer that reports no samples has none.
        """
        return task.kind == TaskKind.INITIALIZE or offer.samples > 0

    async def combine(
        self, closed: ClosedRound, uploads: Mapping[str, Upload], models: Mapping[int, PackedModel]
    ) -> Combined:
        """Turn a closed round's uploads into the weighted updates that the strategy combines.

        `models` maps round numbers to the global models that the workers trained from. In an
        asynchronous job, a worker may have trained from an older model. Its change is then applied
        to the latest model instead, and discounted for its age.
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
        """Compute the next global model by applying the aggregation strategy to a round's updates.

        The strategy's state, `slots`, is updated in place. This is slow, so call it off the event
        loop. If downloads are not compressed, `emit` is called with each piece of the new model's
        bytes as soon as that piece is final.

        Returns:
            The new model's non-frozen tensors, and their compressed difference from the previous
            model `base`. The difference is None if downloads are not compressed or there are no
            updates.
        """
        if not combined.updates:
            return base.changing, None
        codec, data = self.codec(base.packings.changing), base.changing.data
        reduction = Reduction(codec.packing, data, combined.updates, slots)
        if not codec.encodes_downloads:
            return reduction.apply(self.strategy, emit), None
        seed = seed_for(self.settings.seed, combined.closed.number, "")
        model = reduction.apply(self.strategy, rounded=partial(codec.rounded, seed=seed))
        return codec.encode_download(model, data, seed)

    def unmask_metrics(self, closed: ClosedRound) -> tuple[dict[str, Contribution], list[Result]]:
        """Return a closed round's answers, and the total of the metrics of each masked group."""
        return closed.answers, []

    def record_fields(self, closed: ClosedRound) -> RecordFields:
        """Return the participants, rejections, absences and metrics to store for a closed round."""
        participants, metrics, statistics = metrics_to_store(*self.unmask_metrics(closed))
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


class NoisedCombiner(Combiner):
    """Aggregation with site-level differential privacy: one noised mean of clipped updates.

    This applies `clip_norm` itself, so `strategy` must not clip again.
    """

    def __init__(self, settings: AggregatorSettings, strategy: Strategy, clip_norm: float) -> None:
        super().__init__(settings, strategy)
        if not clip_norm:
            raise InputError(
                "site_epsilon needs a bound on each site's change, to scale its noise to. Give "
                "--strategy-param clip_norm=NORM, or in Python Clipped(strategy, clip_norm)."
            )
        self._clip_norm = clip_norm
        self._secret = _secret_of(settings)

    @property
    def _sites(self) -> int:
        return round_size(self.settings, self.evaluating_places)

    @property
    def site_privacy(self) -> Spent:
        return self._budget.spent

    async def resume(self, store: RetryingStore, last: Manifest | None) -> None:
        settings, self._store = self.settings, store
        self._budget = await in_background(
            SiteLevelBudget, settings.site_epsilon, settings.site_delta, settings.rounds
        )
        noise = self._budget.planned_noise
        logger.info(
            "Site-level privacy: noise multiplier %g, or %.3g for each weight in a round.",
            *(noise, noise * self._clip_norm / self._sites),
        )
        if last is None:  # A job that is under way cannot change its delta.
            check_delta_below(self._budget.spent.delta, "site_delta", settings.workers, "sites")
        for charge in await store.read(store.rounds.charges):
            self._budget.count(charge)
        if (
            last
            and last.site_privacy
            and self._budget.spent.epsilon < 0.999 * last.site_privacy.epsilon
        ):
            raise DamagedError(
                f"{store.rounds.url('privacy')} lacks a stored round's charge, so the job cannot "
                "tell what it has spent. Restore that folder from a backup."
            )

    async def combine(
        self, closed: ClosedRound, uploads: Mapping[str, Upload], models: Mapping[int, PackedModel]
    ) -> Combined:
        updates = (await super().combine(closed, uploads, models)).updates
        round, base, store = closed.number, models[closed.number - 1], self._store
        packing, data = base.packings.changing, base.changing.data
        total = await in_background(ClippedSum.of, packing, data, updates, self._clip_norm)
        tag = await in_background(total.tag, self._secret, round)
        if self._budget.has_charged_others(tag, updates):
            # The same noise without one of the sites would show that its change was zero.
            tag = await in_background(total.tag, self._secret, round, updates)
        charge = self._budget.charge_for(round, tag, updates)
        # The charge is stored first: a kill may leave a readable model without its manifest.
        if not self._budget.has_paid_for(charge):
            await store.write(store.rounds.charge, self._budget.charges, charge)
            self._budget.count(charge)
        mean = await in_background(total.noised_mean, self._secret, charge, self._sites)
        # Whether the sites have changed anything is not recorded, since no noise would hide it.
        return Combined(closed, {"": mean})

    def record_fields(self, closed: ClosedRound) -> RecordFields:
        """Return a round's results to store, without the details that site-level privacy protects.

        For each site, only its identity, whether it contributed and its spent privacy budget are
        kept. Pooled metrics are kept only for an evaluation.
        """
        fields = super().record_fields(closed)
        is_evaluation = closed.kind == TaskKind.EVALUATE
        return RecordFields(
            participants={
                name: Contribution(
                    min(each.samples, 1), identity=each.identity, privacy=each.privacy
                )
                for name, each in closed.answers.items()
            },
            rejected=dict.fromkeys(closed.rejected, WITHHELD),
            absent=dict.fromkeys(closed.absent, WITHHELD),
            metrics=fields["metrics"] if is_evaluation else {},
            statistics=fields["statistics"] if is_evaluation else {},
        )


def _secret_of(settings: AggregatorSettings) -> bytes:
    """Return the secret that seeds the privacy noise, creating the `privacy_key` file if needed."""
    path = Path(str(settings.privacy_key)).expanduser().resolve()
    store = Path(str(settings.store).removeprefix("file://")).expanduser().resolve()
    if path.is_relative_to(store):
        raise InputError(
            f"privacy_key is {path}, in the store, whose readers could then subtract the noise. "
            "Keep it elsewhere."
        )
    try:
        if not path.exists():
            with suppress(FileExistsError):
                new = secrets.token_hex(_SECRET_BYTES).encode()
                write_file(path, [new], overwrite=False, mode=0o600)
                logger.info("Made the privacy_key %s. Keep it secret.", path)
        secret = path.read_bytes().strip()
    except OSError as error:
        raise InputError(f"Cannot use {path} as privacy_key: {error.strerror}.") from error
    if len(secret) < _SECRET_BYTES:
        raise InputError(
            f"The privacy_key {path} has {len(secret)} bytes, and could be guessed. Give "
            f"{_SECRET_BYTES} random bytes or more, or name a new file, which is then made."
        )
    return secret
