"""Take in one worker's answers: stage them, check them, and tell the state which count."""

import logging
import time
from functools import partial

from sedna_like.errors import printable
from sedna_like.federated.cloud.faults import Fault, FaultKind, fault_of, staging_fault
from sedna_like.federated.cloud.hub import Hub
from sedna_like.federated.cloud.staging import Upload
from sedna_like.federated.logic.orders import Duty
from sedna_like.federated.messages import finite_metrics, report_problem
from sedna_like.storage.records import Contribution
from sedna_like.transport.chunks import INLINE_BYTES, Chunk, checked_data
from sedna_like.transport.loop import in_background
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.packing import Packing

logger = logging.getLogger(__name__)


class Intake:
    """Each method that takes part in an upload returns the reply that is due, if any."""

    def __init__(self, hub: Hub, name: str, identity: str | None) -> None:
        self._hub = hub
        self._name = name
        self._identity = identity
        self._pending: tuple[pb.Offer, Upload] | None = None

    async def offer(self, offer: pb.Offer) -> pb.AggregatorMessage | None:
        self._pending = None
        if not self._is_wanted(offer):
            return self._unwanted(offer)
        if problem := report_problem(offer.samples, offer.metrics):
            return self._reject(offer.round, Fault(FaultKind.INVALID, problem))
        if offer.round and not offer.samples:
            return self._accept(offer, None)
        packing = self._packing_for(offer.round)
        data = offer.payload.data
        if offer.payload.size != packing.size or len(data) not in (0, packing.size):
            problem = f"it has {offer.payload.size} bytes, but the job's model has {packing.size}"
            return self._reject(offer.round, Fault(FaultKind.INVALID, problem))
        try:
            upload = self._hub.staging.open(self._name, packing, offer.payload.digest)
        except OSError as error:
            return self._reject(offer.round, staging_fault(error))
        if len(data) == packing.size:
            upload.received = 0
        elif not upload.is_whole:
            self._pending = offer, upload
            return pb.AggregatorMessage(proceed=pb.Proceed(offset=upload.received))
        return await self._stage(offer, upload, data)

    async def chunk(self, chunk: Chunk) -> pb.AggregatorMessage | None:
        if self._pending is None:
            return None  # sent before the worker saw its verdict
        offer, upload = self._pending
        if not self._is_wanted(offer):
            return self._unwanted(offer)
        data = checked_data(chunk, upload.received, upload.packing.size)
        return await self._stage(offer, upload, data)

    def evaluation(self, report: pb.Evaluation) -> None:
        if poll := self._hub.state.open_poll(Duty.EVALUATE, report.round, self._name):
            if problem := report_problem(report.samples, report.metrics):
                self._reject_evaluation(report.round, problem)
                return
            metrics = finite_metrics(report.metrics)
            seconds = time.monotonic() - poll.opened_at
            poll.answers[self._name] = Contribution(
                report.samples, metrics, identity=self._identity, seconds=round(seconds, 3)
            )
            self._hub.changed.set()

    def failure(self, failure: pb.Failure) -> None:
        if failure.kind == pb.Task.EVALUATE:
            self._reject_evaluation(failure.round, printable(failure.reason))
        else:
            self._reject(failure.round, Fault(FaultKind.ESTIMATOR, printable(failure.reason)))

    async def _stage(
        self, offer: pb.Offer, upload: Upload, data: bytes | memoryview
    ) -> pb.AggregatorMessage | None:
        self._hub.metrics.received.inc(len(data))
        try:
            await upload.append(data)
            if not upload.is_whole:
                return None
            check = partial(fault_of, upload, compressed=self._is_compressed(offer.round))
            fault = check() if upload.packing.size <= INLINE_BYTES else await in_background(check)
        except OSError as error:
            fault = staging_fault(error)
        # During the check, the round may have closed or the worker begun again elsewhere.
        if not self._is_wanted(offer) or self._hub.staging.uploads.get(self._name) is not upload:
            return self._unwanted(offer)
        if fault:
            upload.received = 0
            return self._reject(offer.round, fault)
        return self._accept(offer, upload)

    def _packing_for(self, round: int) -> Packing:
        if round == 0:
            return self._hub.packings.whole
        compressor = self._hub.compressor
        return compressor.packing if compressor else self._hub.packings.changing

    def _is_compressed(self, round: int) -> bool:
        return round > 0 and self._hub.compressor is not None

    def _is_wanted(self, offer: pb.Offer) -> bool:
        return self._hub.state.open_poll(Duty.TRAIN, offer.round, self._name) is not None

    def _unwanted(self, offer: pb.Offer) -> pb.AggregatorMessage:
        self._hub.metrics.rejected.labels(FaultKind.STALE).inc()
        logger.warning("Round %d is not waiting for an update from '%s'.", offer.round, self._name)
        return self._verdict(f"round {offer.round} has closed without it, or has its answer")

    def _accept(self, offer: pb.Offer, upload: Upload | None) -> pb.AggregatorMessage:
        poll = self._hub.state.training
        assert poll is not None
        poll.answers[self._name] = Contribution(
            samples=offer.samples,
            metrics=finite_metrics(offer.metrics),
            digest=upload.digest if upload else None,
            identity=self._identity,
            uploaded_bytes=upload.received if upload else 0,
            seconds=round(time.monotonic() - poll.opened_at, 3),
        )
        if offer.round:
            self._hub.metrics.accepted.inc()
        self._hub.changed.set()
        return self._verdict("")

    def _reject(self, round: int, fault: Fault) -> pb.AggregatorMessage:
        kind, reason = fault
        if poll := self._hub.state.open_poll(Duty.TRAIN, round, self._name):
            logger.warning("Round %d rejects the update of '%s': %s", round, self._name, reason)
            poll.reject(self._name, reason, may_recover=kind.may_recover)
            self._hub.metrics.rejected.labels(kind).inc()
            self._hub.changed.set()
        return self._verdict(reason)

    def _reject_evaluation(self, round: int, reason: str) -> None:
        if poll := self._hub.state.open_poll(Duty.EVALUATE, round, self._name):
            logger.warning("'%s' did not evaluate round %d: %s", self._name, round, reason)
            poll.reject(self._name, reason, may_recover=False)
            self._hub.changed.set()

    def _verdict(self, rejection: str) -> pb.AggregatorMessage:
        self._pending = None
        return pb.AggregatorMessage(verdict=pb.Verdict(rejection=rejection))
