"""Receive, buffer and validate workers' updates and evaluations, and record them in the round."""

import logging
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice

from sedna_like.durable import is_full
from sedna_like.errors import InputError, UnavailableError, printable
from sedna_like.federated.cloud.combiner import Combiner
from sedna_like.federated.cloud.progress import AggregatorMetrics, Rejection
from sedna_like.federated.cloud.staging import Staging, Upload
from sedna_like.federated.logic.rounds import Task, TaskKind
from sedna_like.federated.logic.state import JobState
from sedna_like.federated.messages import site_record_from
from sedna_like.federated.results import (
    MAX_SAMPLES,
    decode_statistics,
    finite_metrics,
    result_problem,
)
from sedna_like.retry import Backoff
from sedna_like.storage.records import Contribution, Spent
from sedna_like.transport.chunks import INLINE_BYTES, Chunk, checked_data
from sedna_like.transport.loop import in_background
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.codec import Codec
from sedna_like.weights.layout import Layout
from sedna_like.weights.packing import Packing

logger = logging.getLogger(__name__)

MAX_SITES_LISTED = 100
"""How many rejected sites, and how many absent ones, a relay may name in one answer."""

# The rejections that a retry by the worker might fix.
_RETRYABLE = (Rejection.CHECKSUM, Rejection.ESTIMATOR, Rejection.STAGING)


@dataclass
class Sender:
    """The name, certificate and current upload of the worker at the other end of a connection."""

    name: str
    identity: str | None
    """The fingerprint of the worker's TLS certificate, or None without TLS."""
    is_relay: bool = False
    pending: tuple[pb.Offer, Upload] | None = None
    """The upload that the worker is still sending in chunks, as (the `Offer` message that announced
    it, its buffer). It is None if no upload is in progress."""


class UpdateReceiver:
    """Receives and checks every worker's updates and evaluations, and keeps the uploads.

    `offer` and `chunk` return the message to send back to the worker, if there is one.
    """

    def __init__(self, state: JobState, combiner: Combiner, metrics: AggregatorMetrics) -> None:
        self._state = state
        self._combiner = combiner
        self._metrics = metrics
        self.needs_roles = False
        """Whether the job's strategy must know which tensors are trainable."""
        self.roles_assumed = False
        """Whether any worker has joined without saying which of its tensors are trainable."""
        self._staging = Staging()
        self._codecs: dict[tuple[Packing, bool], Codec] = {}

    def uploads(self) -> dict[str, Upload]:
        """Return the buffered uploads by worker name. They are valid until `free_uploads`."""
        return self._staging.uploads()

    def free_uploads(self) -> None:
        """Free the uploads of closed rounds. Those that an open round still wants are kept."""
        self._staging.keep_only(self._state.wants_update_of)

    def close(self) -> None:
        self._staging.close()

    def layout(self, sender: Sender, layout: Layout, ready: pb.Ready) -> None:
        """Record the tensor layout of a joining worker's model.

        Raise `InputError` if the strategy must know which tensors are trainable, and the worker
        does not say.
        """
        if ready.roles_assumed:
            self._check_assumed_roles(sender)
            self.roles_assumed = True
        record = None if sender.is_relay else site_record_from(ready.site_record)
        self._state.offer_layout(sender.name, layout, ready.has_loaded_model, record)

    async def offer(self, sender: Sender, offer: pb.Offer) -> pb.AggregatorMessage | None:
        sender.pending = None
        if offer.samples:
            self._state.withdraw_provisional(sender.name, offer.round)
        task, size, data = self._task_of(sender, offer), offer.payload.size, offer.payload.data
        if task is None:
            return self._stale(sender, offer.round)
        if problem := result_problem(offer.samples, offer.metrics):
            return self._reject(sender, task, Rejection.INVALID, problem)
        if not self._combiner.expects_weights(task, offer):
            return self._accept(sender, task, offer, None)
        codec = self._codec_of(task, sender)
        if not codec.allows_size(size) or len(data) not in (0, size):
            problem = f"it has {size} bytes, but the job's model has {codec.size}"
            return self._reject(sender, task, Rejection.INVALID, problem)
        try:
            upload = self._staging.open(sender.name, codec, size, offer.payload.digest)
        except OSError as error:
            return self._reject(sender, task, *_staging_failure(error))
        if len(data) == size:
            upload.restart()
        elif not upload.is_whole:
            sender.pending = offer, upload
            return pb.AggregatorMessage(proceed=pb.Proceed(offset=upload.received))
        return await self._stage(sender, offer, upload, data)

    async def chunk(self, sender: Sender, chunk: Chunk) -> pb.AggregatorMessage | None:
        if sender.pending is None:
            return None  # sent before the worker saw its verdict
        offer, upload = sender.pending
        if self._task_of(sender, offer) is None:
            return self._stale(sender, offer.round)
        data = checked_data(chunk, upload.received, upload.size)
        return await self._stage(sender, offer, upload, data)

    def evaluation(self, sender: Sender, result: pb.Evaluation) -> None:
        if (task := self._task_of(sender, result)) is None:
            return
        if sender.is_relay and result.sites.has_no_evaluators:
            self._state.excuse(sender.name, task)
            return
        try:
            if problem := result_problem(result.samples, result.metrics):
                raise InputError(problem)
            reply = self._combiner.step_reply(sender.name, task, result)
        except InputError as error:
            self._reject_evaluation(sender, task, str(error))
            return
        answer = self._answer_in(sender, task, result)
        self._state.accept(sender.name, task, answer, time.monotonic(), reply)

    def failure(self, sender: Sender, failure: pb.Failure) -> None:
        task = self._task_of(sender, failure)
        if task and task.kind == TaskKind.EVALUATE:
            self._reject_evaluation(sender, task, printable(failure.reason))
        elif task:
            if sender.is_relay:
                self._state.note_provisional(sender.name, task)
            self._reject(sender, task, Rejection.ESTIMATOR, printable(failure.reason))

    def _answer_in(
        self, sender: Sender, task: Task, report: pb.Offer | pb.Evaluation
    ) -> Contribution:
        """Extract the sample count and metrics from a worker's training or evaluation `report`.

        If the sender is a relay (an intermediate aggregator), also record which of its sites were
        rejected or did not answer.
        """
        sites, metric_samples = {}, {}
        if sender.is_relay:
            rejected, absent = _reasons(report.sites.rejected), _reasons(report.sites.absent)
            self._state.note_left_out(sender.name, task, rejected, absent)
            if not report.samples:
                self._state.note_provisional(sender.name, task)
            metric = (self._state.settings.best_metric or "").partition(":")[2]
            sites = {printable(each.name, 80): _score(each, metric) for each in report.sites.scores}
            metric_samples = {
                printable(name): count
                for name, count in sorted(report.sites.metric_samples.items())
                if name in report.metrics and 0 < count < report.samples
            }
        statistics = decode_statistics(report.statistics, report.metrics)
        # A ratio of too few rows comes without a value. It is pooled, and never shown by itself.
        unvalued = {name: 0.0 for name, each in statistics.items() if each.is_below_floor}
        metrics = finite_metrics(report.metrics) | unvalued
        return Contribution(
            samples=report.samples,
            metrics=metrics,
            statistics=statistics,
            identity=sender.identity,
            sites=sites,
            metric_samples=metric_samples,
            means_of_sites=tuple(sorted(metrics.keys() - statistics)) if sender.is_relay else (),
        )

    def _check_assumed_roles(self, sender: Sender) -> None:
        """Refuse or warn about a worker that does not say which of its tensors are trainable.

        A new job whose strategy is a server optimiser, such as FedAdam, refuses it. The optimiser
        would also update non-trainable tensors, and could make a moving variance negative.
        """
        # A stored job has recorded its roles, and a worker that gave others would not fit it.
        if self.needs_roles and self._state.stored_round is None:
            raise InputError(
                "its estimator has no weight_roles(). The job's strategy is a server optimiser, "
                "which must know which tensors to step: it can make a statistic, such as a moving "
                "variance, negative. Define weight_roles() to return 'trainable' or 'statistic' "
                "for each tensor of get_weights(), or use fedavg."
            )
        settings = self._state.settings
        if self.needs_roles or settings.compression == "strong" or settings.buffer_size:
            logger.warning(
                "The estimator of '%s' has no weight_roles(), so all its float tensors count as "
                "trainable. If any are statistics, such as a moving variance, define it.",
                sender.name,
            )

    async def _stage(
        self, sender: Sender, offer: pb.Offer, upload: Upload, data: bytes | memoryview
    ) -> pb.AggregatorMessage | None:
        self._metrics.received.inc(len(data))
        try:
            await self._append(sender, offer, upload, data)
            if not upload.is_whole:
                return None
            is_small = upload.codec.size <= INLINE_BYTES
            failure = _check(upload) if is_small else await in_background(_check, upload)
        except OSError as error:
            failure = _staging_failure(error)
        # During the check, the round may have closed or the worker begun again elsewhere.
        task = self._task_of(sender, offer)
        if task is None or not self._staging.holds(sender.name, upload):
            return self._stale(sender, offer.round)
        if failure:
            upload.restart()
            return self._reject(sender, task, *failure)
        return self._accept(sender, task, offer, upload)

    async def _append(
        self, sender: Sender, offer: pb.Offer, upload: Upload, data: bytes | memoryview
    ) -> None:
        """Append received bytes to the buffer of a worker's upload.

        If the disk is full, retry for up to `give_up_after` seconds, as long as the round still
        needs this upload.
        """
        backoff = None
        while True:
            try:
                return await upload.append(data)
            except OSError as error:
                backoff = backoff or Backoff(self._state.settings.give_up_after)
                if not is_full(error) or not await _has_waited(backoff, sender, error):
                    raise
                # If this upload was discarded meanwhile, another may be using its space.
                is_held = self._staging.holds(sender.name, upload)
                if not (is_held and self._task_of(sender, offer)):
                    raise

    def _task_of(
        self, sender: Sender, answer: pb.Offer | pb.Evaluation | pb.Failure
    ) -> Task | None:
        """Return the open task to which a worker's message is the answer, or None if it is late."""
        is_failed_evaluation = isinstance(answer, pb.Failure) and answer.kind == pb.Task.EVALUATE
        is_evaluation = is_failed_evaluation or isinstance(answer, pb.Evaluation)
        kinds = [TaskKind.EVALUATE] if is_evaluation else [TaskKind.INITIALIZE, TaskKind.TRAIN]
        task = self._state.open_task(sender.name, answer.round, *kinds)
        return None if task and task.step and task.step.number != answer.step else task

    def _codec_of(self, task: Task, sender: Sender) -> Codec:
        """Return the codec that decodes a worker's upload for a task.

        Codecs are cached, since a resumed upload is recognised by the identity of its codec.
        """
        is_start, packings = task.kind == TaskKind.INITIALIZE, self._state.packings
        packing = packings.whole if is_start else packings.changing
        if (key := (packing, sender.is_relay)) not in self._codecs:
            self._codecs[key] = (
                Codec(packing)
                if is_start
                else self._combiner.codec(packing, from_relay=sender.is_relay)
            )
        return self._codecs[key]

    def _stale(self, sender: Sender, round: int) -> pb.AggregatorMessage:
        self._metrics.rejected.labels(Rejection.STALE).inc()
        logger.warning("Round %d is not waiting for an update from '%s'.", round, sender.name)
        return _verdict(sender, f"round {round} has closed without it, or has its answer")

    def _accept(
        self, sender: Sender, task: Task, offer: pb.Offer, upload: Upload | None
    ) -> pb.AggregatorMessage:
        try:
            reply = self._combiner.step_reply(sender.name, task, offer)
        except InputError as error:
            return self._reject(sender, task, Rejection.INVALID, str(error))
        answer = replace(
            self._answer_in(sender, task, offer),
            digest=upload.digest if upload else None,
            uploaded_bytes=upload.size if upload else 0,
            base=task.model_round if task.kind == TaskKind.TRAIN else None,
            privacy=_privacy_in(offer),
        )
        self._state.accept(sender.name, task, answer, time.monotonic(), reply)
        if task.kind == TaskKind.TRAIN and not (task.step and task.step.number):
            epsilon = answer.privacy.epsilon if answer.privacy else 0
            self._state.note_saved(sender.name, offer.state_round, epsilon)
            self._metrics.accepted.inc()
        return _verdict(sender, "")

    def _reject(
        self, sender: Sender, task: Task, kind: Rejection, reason: str
    ) -> pb.AggregatorMessage:
        logger.warning("Round %d rejects the update of '%s': %s", task.round, sender.name, reason)
        # A relay has asked its failed sites again already.
        may_pass = kind in _RETRYABLE and not (sender.is_relay and kind == Rejection.ESTIMATOR)
        self._state.reject(sender.name, task, reason, retryable=may_pass)
        self._metrics.rejected.labels(kind).inc()
        return _verdict(sender, reason)

    def _reject_evaluation(self, sender: Sender, task: Task, reason: str) -> None:
        logger.warning("'%s' did not evaluate round %d: %s", sender.name, task.round, reason)
        self._state.reject(sender.name, task, reason)


def _reasons(by_site: Mapping[str, str]) -> dict[str, str]:
    listed = islice(sorted(by_site.items()), MAX_SITES_LISTED)
    return {printable(site, 80): printable(reason) for site, reason in listed}


def _score(score: pb.SiteScore, metric: str) -> Contribution:
    """Convert one site's evaluation score, as forwarded by a relay, into a record to store.

    The record has the site's sample count, and its value of `metric`, which is the metric by which
    the job chooses its best round.
    """
    given = {metric: score.value} if score.HasField("value") else {}
    defined = finite_metrics(given)
    samples = min(max(score.samples, 0), MAX_SAMPLES)
    return Contribution(samples, defined, undefined=tuple(given.keys() - defined.keys()))


def _privacy_in(offer: pb.Offer) -> Spent | None:
    is_usable = 0 <= offer.epsilon < math.inf and 0 < offer.delta < math.inf
    return Spent(offer.epsilon, offer.delta) if is_usable else None


def _check(upload: Upload) -> tuple[Rejection, str] | None:
    if not upload.matches_digest():
        return Rejection.CHECKSUM, "its bytes do not match their digest"
    problem = upload.codec.check(upload.read, upload.size)
    return (Rejection.NOT_FINITE, problem) if problem else None


async def _has_waited(backoff: Backoff, sender: Sender, error: OSError) -> bool:
    problem = f"The update of '{sender.name}' is held up: {_staging_failure(error)[1]}."
    try:
        await backoff.wait(UnavailableError(problem))
    except UnavailableError:
        return False
    return True


def _staging_failure(error: OSError) -> tuple[Rejection, str]:
    return Rejection.STAGING, f"the aggregator could not stage it in TMPDIR ({error.strerror})"


def _verdict(sender: Sender, rejection: str) -> pb.AggregatorMessage:
    sender.pending = None
    return pb.AggregatorMessage(verdict=pb.Verdict(rejection=rejection))
