"""Run the aggregator's tasks: fetch the model, have the trainer work on it, and answer."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from sedna_like.durable import DiskFullError
from sedna_like.errors import EstimatorError, SednaLikeError, SetupError, printable
from sedna_like.federated.edge.connection import AggregatorConnection, model_round
from sedna_like.federated.edge.fetching import ModelFetcher
from sedna_like.federated.edge.masker import MaskedAnswer, Masker
from sedna_like.federated.edge.prometheus import WorkerMetrics
from sedna_like.federated.edge.requests import JobRecord, Trainer, TrainRequest, Update
from sedna_like.federated.edge.state import StateError
from sedna_like.federated.edge.trainer_thread import StalledError, TrainerThread
from sedna_like.federated.results import encode_statistics
from sedna_like.privacy.ledger import LedgerError
from sedna_like.settings.checks import check_name
from sedna_like.settings.peers import WorkerSettings
from sedna_like.transport.loop import first_of
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.packing import PackedModel

logger = logging.getLogger(__name__)
T = TypeVar("T")

FAILURES_BEFORE_LEAVING = 3

_TRAINING = (pb.Task.TRAIN, pb.Task.TRAIN_MASKED)
_ACTIVITIES = {
    **dict.fromkeys(_TRAINING, pb.Progress.TRAINING),
    pb.Task.EVALUATE: pb.Progress.EVALUATING,
}


class TaskRunner:
    """Runs a worker's tasks, one at a time.

    It outlives each connection, so that a cut costs no work.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        trainer: Trainer,
        executor: Executor,
        metrics: WorkerMetrics,
    ) -> None:
        self.held_round: int | None = None
        self.final: PackedModel | None = None
        """The job's last model, once it has been fetched."""
        self.finished = False
        """Whether the aggregator is needed no longer."""
        self.masker: Masker | None = None
        """Set for good once the job is known to be masked."""
        self.job_id = ""
        """The id of the job that this worker has entered. It works for no other."""
        self._name = settings.name
        self._trainer = trainer
        self._thread = TrainerThread(executor, settings)
        self._metrics = metrics
        self._fetcher = ModelFetcher(metrics)
        self._has_final = self._is_straggling = False
        self._failures = 0

    async def perform(self, task: pb.Task, connection: AggregatorConnection) -> None:
        is_start = task.kind == pb.Task.INITIALIZE
        # Once the estimator has trained, its weights must not leave as another job's start.
        if self.job_id and (is_start or task.job_id != self.job_id):
            raise SetupError(
                "The aggregator now runs another job than the one that this worker joined, under "
                "the same name. To take part in the new job, start the worker again."
            )
        if is_start:
            await self._attempt(task, connection, self._initial_weights)
            return
        if not self.job_id:
            check_name(task.job_id, "job's id")
            await self._thread.call(self._trainer.enter, _record_in(task))
            self.job_id = task.job_id
        model = await self._fetcher.fetch(task, self._trainer.packings, connection)
        if model is None:
            return
        self.held_round, self.final = model_round(task), model if task.final else None
        self._metrics.round.set(self.held_round)
        match task.kind:
            case pb.Task.EVALUATE:
                evaluate = self._trainer.evaluate
                await self._attempt(task, connection, evaluate, model, task.job_id, task.round)
            case pb.Task.TRAIN_MASKED | pb.Task.MASK | pb.Task.UNMASK if self.masker:
                await self._attempt(
                    task, connection, self.masker.answer, task, _request_of(task, model)
                )
            case pb.Task.CONFIRM:
                await self._upload(task, connection, MaskedAnswer(pb.MaskingAnswer()))
            case pb.Task.TRAIN if self.masker:
                raise SetupError(
                    "The aggregator asks for a plain update, in a job with secure aggregation. "
                    "Tell the job's owner."
                )
            case pb.Task.TRAIN:
                await self._attempt(task, connection, self._trainer.train, _request_of(task, model))
            case pb.Task.FINISH if self._is_straggling:
                # The aggregator need not wait for training that nobody wants any more.
                self.finished = True
            case pb.Task.FINISH:
                # Nor need it wait for room on this disk: the session calls `finish` again.
                with suppress(DiskFullError):
                    await self.finish(patiently=False)
                self.finished = True

    async def finish(self, *, patiently: bool = True) -> None:
        """Give the estimator the final model, unless it has it."""
        if self.final is not None and not self._has_final:
            await first_of(self._thread.until_idle(), self._thread.give_up_in_time(has_ended=True))
            call = self._thread.call_patiently if patiently else self._thread.call
            await call(self._trainer.finish, self.final, self.job_id, self.held_round)
            self.finished = self._has_final = True
            logger.info("Worker '%s' has the final model, round %d.", self._name, self.held_round)

    async def on_trainer_thread(self, function: Callable[..., T], *args: Any) -> T:
        return await self._thread.call(function, *args)

    def _initial_weights(self) -> Update:
        """They are held too: as round 0, they then need not come back."""
        update, packings = self._trainer.initial_weights(), self._trainer.packings
        assert update.payload is not None
        views = packings.whole.views(update.payload.data)
        self._fetcher.hold(PackedModel.of(packings, [views[index] for index in sorted(views)]))
        return update

    async def _attempt(
        self,
        task: pb.Task,
        connection: AggregatorConnection,
        function: Callable[..., Any],
        *args: Any,
    ) -> None:
        """Have the trainer do a task, and send its result or why there is none."""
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
            spent = self._metrics.task_seconds.labels(pb.Task.Kind.Name(task.kind).lower())
            spent.inc(time.monotonic() - began)
        if isinstance(result, Update | MaskedAnswer):
            self._failures = 0
            await self._upload(task, connection, result)
        elif result is not None:
            report = pb.Evaluation(round=task.round, samples=result.samples, metrics=result.metrics)
            report.statistics = encode_statistics(result)
            await connection.send(pb.WorkerMessage(evaluation=report))

    async def _upload(
        self, task: pb.Task, connection: AggregatorConnection, update: Update | MaskedAnswer
    ) -> None:
        result = update.result
        offer = pb.Offer(round=task.round, samples=result.samples, metrics=result.metrics)
        offer.statistics, offer.step = encode_statistics(result), task.masking.step
        if state := self._trainer.site_state:
            offer.state_round = state.saved_round
        if result.privacy:
            offer.epsilon, offer.delta = result.privacy.epsilon, result.privacy.delta
        if isinstance(update, MaskedAnswer):
            offer.masking.CopyFrom(update.masking)
        if rejection := await connection.upload(pb.WorkerMessage(offer=offer), update.payload):
            self._metrics.failures.inc()
            logger.warning(
                "Round %d rejected the update of '%s': %s.", task.round, self._name, rejection
            )
        elif task.kind in _TRAINING:
            logger.info(
                "Round %d: '%s' has trained on %d samples.", task.round, self._name, result.samples
            )

    async def _report_failure(
        self, task: pb.Task, connection: AggregatorConnection, error: SednaLikeError
    ) -> None:
        failure = pb.Failure(kind=task.kind, round=task.round, reason=printable(str(error)))
        failure.step = task.masking.step
        await connection.send(pb.WorkerMessage(failure=failure), error)
        self._metrics.failures.inc()
        self._failures += task.kind in _TRAINING
        if self._failures >= FAILURES_BEFORE_LEAVING:
            raise EstimatorError(
                f"Worker '{self._name}' is leaving after {self._failures} failures in a row. "
                f"{error}"
            ) from error.__cause__
        logger.error("Round %d: %s", task.round, error, exc_info=error.__cause__)

    async def _unless_job_ends(
        self,
        task: pb.Task,
        connection: AggregatorConnection,
        function: Callable[..., T],
        *args: Any,
    ) -> T | None:
        async def job_ended() -> None:
            await connection.job_ended.wait()
            self._is_straggling = True

        async def hung() -> None:
            await connection.until_overtaken(task)
            await self._thread.give_up_in_time()

        return await first_of(self._thread.call_patiently(function, *args), job_ended(), hung())


def _record_in(task: pb.Task) -> JobRecord:
    return JobRecord(
        job_id=task.job_id,
        start_digests=(task.start_digest, task.frozen.digest),
        state_round=task.state_round,
        spent_epsilon=task.spent_epsilon,
    )


def _request_of(task: pb.Task, model: PackedModel) -> TrainRequest:
    return TrainRequest(
        job_id=task.job_id,
        round=task.round,
        last_round=task.last_round,
        job_seed=task.job_seed,
        model=model,
        seed=task.seed,
        hyperparameters=msgspec.msgpack.decode(task.hyperparameters)
        if task.hyperparameters
        else {},
        compression=task.compression,
        compression_step=task.compression_step,
    )
