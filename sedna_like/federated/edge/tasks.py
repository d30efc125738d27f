"""Run a worker's tasks: fetch the global model, train or evaluate it, and send the result."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from sedna_like.durable import DiskFullError
from sedna_like.errors import (
    EstimatorError,
    SednaLikeError,
    SetupError,
    ShareableError,
    UnavailableError,
    printable,
)
from sedna_like.federated.edge.connection import (
    AggregatorConnection,
    ModelFetcher,
    model_round,
)
from sedna_like.federated.edge.state import StateError
from sedna_like.federated.edge.terms import Terms
from sedna_like.federated.edge.trainer import LocalTrainer, TrainRequest, Update
from sedna_like.federated.masking.worker import MaskedAnswer, Masker
from sedna_like.federated.results import Result, encode_statistics
from sedna_like.privacy.ledger import LedgerError
from sedna_like.retry import Backoff
from sedna_like.settings.checks import check_name
from sedna_like.settings.peers import WorkerSettings
from sedna_like.transport.loop import first_of, in_background
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.packing import PackedModel

logger = logging.getLogger(__name__)
T = TypeVar("T")

FAILURES_BEFORE_LEAVING = 3
SHORTEST_HANG_SECONDS = 300.0
"""The minimum time that a worker waits for its estimator to return, counted from when a task for a
later model arrives. After that, the estimator is treated as hung. If `give_up_after` is longer, it
applies instead."""

_ACTIVITIES = {pb.Task.TRAIN: pb.Progress.TRAINING, pb.Task.EVALUATE: pb.Progress.EVALUATING}


class StalledError(ShareableError, EstimatorError):
    """The error that stops a worker whose estimator has hung, or whose disk has stayed full.

    It is raised once that has lasted for at least `give_up_after` seconds.
    """


class TaskRunner:
    """Runs a worker's tasks one at a time, calling the trainer on the estimator's own thread.

    It is kept across reconnections, so that a broken connection loses no work.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        trainer: LocalTrainer,
        executor: Executor,
        fetcher: ModelFetcher,
    ) -> None:
        self.held_round: int | None = None
        self.final: PackedModel | None = None
        """The job's last model, once it has been fetched."""
        self.finished = False
        """Whether the worker has the final model, and needs nothing more from the aggregator."""
        self.masker: Masker | None = None
        """The object that masks this worker's updates for secure aggregation, or None if the job
        does not use that. Once it is set, the worker refuses to send an unmasked update."""
        self.job_id = ""
        """The id of the job that this worker has joined, or '' until a task has given it."""
        self.start_refusal: SetupError | None = None
        """The error with which this site declined to supply the job's initial weights, if any."""
        self.approved: Terms | None = None
        """The terms of a hub's job, which allow one global model for each round."""
        self._name = settings.name
        self._trainer = trainer
        self._executor = executor
        self._give_up_after = settings.give_up_after
        self._unwanted_since: float | None = None
        """The time at which the job moved on without the result of the estimator call that is still
        running, or None. It is used to detect a hung estimator."""
        self._fetcher, self.metrics = fetcher, fetcher.metrics
        self._has_final = self._is_straggling = False
        self._failures = 0

    def check_job(self, job_id: str) -> None:
        """Raise `SetupError` if this worker has already worked for a job with another id.

        `job_id` is empty for a job that has not stored its initial model yet.
        """
        if self.job_id not in ("", job_id):
            raise SetupError(
                "The aggregator now runs another job than the one that this worker joined, under "
                "the same name. To take part in the new job, start the worker again."
            )

    async def perform(self, task: pb.Task, connection: AggregatorConnection) -> None:
        is_start = task.kind == pb.Task.INITIALIZE
        # Once the estimator has trained, its weights must not leave as another job's start.
        self.check_job("" if is_start else task.job_id)
        if is_start:
            await self._attempt(task, connection, self._initial_weights)
            return
        if not self.job_id:
            check_name(task.job_id, "job's id")
            await self.call(self._trainer.enter, task.job_id, task.state_round, task.spent_epsilon)
            if task.start_digest:
                await self.call(self._trainer.check_start, (task.start_digest, task.frozen.digest))
            if task.kind == pb.Task.EVALUATE and task.final and task.round == 0:
                await self.call(self._trainer.check_evaluates_untrained)
        if (model := await self._model_for(task, connection)) is None:
            return
        if self.approved and task.kind != pb.Task.FINISH:
            await in_background(self.approved.check_model, task.job_id, model_round(task), model)
        self.held_round, self.final = model_round(task), model if task.final else None
        self.metrics.round.set(self.held_round)
        match task.kind:
            case pb.Task.TRAIN | pb.Task.EVALUATE if self.masker:
                await self._take_masked_step(self.masker, task, model, connection)
            case pb.Task.EVALUATE:
                await self._attempt(task, connection, self._trainer.evaluate, model, task.round)
            case pb.Task.TRAIN:
                await self._attempt(task, connection, self._trainer.train, _request_of(task, model))
            case pb.Task.FINISH if self._is_straggling:
                # The aggregator need not wait for training that nobody wants any more.
                self.finished = True
            case pb.Task.FINISH:
                # If the disk is full, the session says goodbye first and then tries again.
                with suppress(DiskFullError):
                    await self.finish(patiently=False)
                self.finished = True

    async def _model_for(
        self, task: pb.Task, connection: AggregatorConnection
    ) -> PackedModel | None:
        """Return a task's global model, or None if the task is outdated."""
        if not self.job_id:
            lacks_frozen = task.frozen.size and not self._fetcher.holds(task.frozen.digest)
            if lacks_frozen and (own := await self.call(self._trainer.own_frozen)):
                self._fetcher.hold(own)
            self.job_id, self.start_refusal = task.job_id, None
        return await self._fetcher.fetch(task, self._trainer.packings, connection)

    async def _take_masked_step(
        self, masker: Masker, task: pb.Task, model: PackedModel, connection: AggregatorConnection
    ) -> None:
        if not task.masking.stage:
            raise SetupError(
                "The aggregator asks for a plain update or evaluation, in a job with secure "
                "aggregation. Tell the job's owner."
            )
        if task.masking.stage == pb.Masking.CONFIRM:
            await self._send(task, connection, MaskedAnswer(pb.MaskingAnswer()))
        else:
            await self._attempt(task, connection, masker.answer, task, _request_of(task, model))

    async def finish(self, *, patiently: bool = True) -> None:
        """Load the final model into the estimator and save it, unless that has been done."""
        if self.final is not None and not self._has_final:
            idle = self.call(lambda: None)
            await first_of(idle, self._give_up_on_trainer(self._give_up_after))
            call = self._call_until_disk_has_room if patiently else self.call
            if self.masker:
                self.masker.keep_only(self.final)
            await call(self._trainer.finish, self.final, self.held_round)
            self.finished = self._has_final = True
            logger.info("Worker '%s' has the final model, round %d.", self._name, self.held_round)

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        """Run `function` on the thread reserved for the estimator, and return its result."""

        def run() -> T:
            try:
                return function(*args)
            finally:
                self._unwanted_since = None

        return await asyncio.wrap_future(self._executor.submit(run))

    async def _call_until_disk_has_room(self, function: Callable[..., T], *args: Any) -> T:
        backoff = Backoff(self._give_up_after)
        while True:
            try:
                return await self.call(function, *args)
            except DiskFullError as full:
                try:
                    await backoff.wait(full)
                except UnavailableError as last:
                    raise StalledError(str(last)) from None

    async def _give_up_on_trainer(self, patience: float) -> None:
        """Act as a watchdog for a running estimator call: raise `StalledError` after a timeout.

        The timeout is `patience` seconds, counted from when the job stopped waiting for that call's
        result.
        """
        while True:
            since = self._unwanted_since = self._unwanted_since or time.monotonic()
            if (remaining := since + patience - time.monotonic()) <= 0:
                raise StalledError(
                    f"The estimator of '{self._name}' has not returned {patience:g} s after the "
                    "job went on without it. Find out where it hangs, or raise --give-up-after if "
                    "it is only slow."
                )
            await asyncio.sleep(remaining)

    def _initial_weights(self) -> Update:
        """Return the estimator's untrained weights, to upload as the job's starting model.

        They are also cached, so that this worker need not download the same model afterwards.
        """
        update, packings = self._trainer.initial_weights(), self._trainer.packings
        assert update.payload is not None
        if packings.frozen.size:
            views = packings.whole.views(update.payload.data)
            model = PackedModel.of(packings, [views[index] for index in sorted(views)])
            self._fetcher.hold(model.changing, model.frozen)
        else:
            self._fetcher.hold(update.payload)
        return update

    async def _attempt(
        self,
        task: pb.Task,
        connection: AggregatorConnection,
        function: Callable[..., Any],
        *args: Any,
    ) -> None:
        """Call `function` to do a task, such as training, and send the result to the aggregator.

        If the task fails, report the failure instead. An error that must stop the worker is raised.
        """
        began = time.monotonic()
        try:
            with connection.busy_with(pb.Progress(activity=_ACTIVITIES.get(task.kind))):
                result = await self._unless_job_ends(task, connection, function, *args)
        except (StalledError, StateError, LedgerError):
            raise
        except SednaLikeError as error:
            await self._report_failure(task, connection, error)
            return
        finally:
            spent = self.metrics.task_seconds.labels(pb.Task.Kind.Name(task.kind).lower())
            spent.inc(time.monotonic() - began)
        if result is not None:
            answer = Update(result, None) if isinstance(result, Result) else result
            await self._send(task, connection, answer)

    async def _send(
        self, task: pb.Task, connection: AggregatorConnection, answer: Update | MaskedAnswer
    ) -> None:
        result = answer.result
        fields: dict[str, Any] = {
            "round": task.round,
            "samples": result.samples,
            "metrics": result.metrics,
            "statistics": encode_statistics(result),
            "step": task.masking.step,
            "masking": answer.masking if isinstance(answer, MaskedAnswer) else None,
        }
        if task.kind == pb.Task.EVALUATE:
            await connection.send(pb.WorkerMessage(evaluation=pb.Evaluation(**fields)))
            return
        if _is_training(task):
            self._failures = 0
        offer = pb.Offer(**fields)
        offer.state_round = self._trainer.site_state.saved_round
        if result.privacy:
            offer.epsilon, offer.delta = result.privacy.epsilon, result.privacy.delta
        if rejection := await connection.upload(pb.WorkerMessage(offer=offer), answer.payload):
            self.metrics.failures.inc()
            logger.warning(
                "Round %d rejected the update of '%s': %s.", task.round, self._name, rejection
            )
        elif _is_training(task):
            logger.info(
                "Round %d: '%s' has trained on %d samples.", task.round, self._name, result.samples
            )

    async def _report_failure(
        self, task: pb.Task, connection: AggregatorConnection, error: SednaLikeError
    ) -> None:
        failure = pb.Failure(kind=task.kind, round=task.round, reason=printable(str(error)))
        failure.step = task.masking.step
        if task.kind == pb.Task.INITIALIZE and isinstance(error, SetupError):
            self.start_refusal = error
        await connection.send(pb.WorkerMessage(failure=failure), error)
        self.metrics.failures.inc()
        self._failures += _is_training(task)
        if self._failures >= FAILURES_BEFORE_LEAVING:
            leaving = f"Worker '{self._name}' is leaving after {self._failures} failures in a row."
            told = f"{leaving} {self._trainer.policy.text_of(error)}"
            raise EstimatorError(f"{leaving} {error}").shared(told) from error.__cause__
        logger.error("Round %d: %s", task.round, error, exc_info=error.__cause__)

    async def _unless_job_ends(
        self,
        task: pb.Task,
        connection: AggregatorConnection,
        function: Callable[..., T],
        *args: Any,
    ) -> T | None:
        """Run `function` on the estimator's thread, but return None at once if the job ends."""

        async def job_ended() -> None:
            await connection.job_ended.wait()
            self._is_straggling = True

        async def hung() -> None:
            await connection.until_overtaken(task)
            await self._give_up_on_trainer(max(self._give_up_after, SHORTEST_HANG_SECONDS))

        return await first_of(self._call_until_disk_has_room(function, *args), job_ended(), hung())


def _is_training(task: pb.Task) -> bool:
    """Return whether `task` has the estimator train, unlike the later steps of a masked round."""
    return task.kind == pb.Task.TRAIN and task.masking.stage <= pb.Masking.SIGN


def _request_of(task: pb.Task, model: PackedModel) -> TrainRequest:
    return TrainRequest(
        job_id=task.job_id,
        round=task.round,
        last_round=task.last_round,
        model=model,
        seed=task.seed,
        hyperparameters=msgspec.msgpack.decode(task.hyperparameters)
        if task.hyperparameters
        else {},
        compression=task.compression,
        compression_step=task.compression_step,
    )
