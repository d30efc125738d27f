"""Record-level privacy at a worker: each round is trained by DP-SGD, and charged to the ledger."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from sedna_like.backend import BackendBase
from sedna_like.backend.hyperparameters import check_training
from sedna_like.data import Schema
from sedna_like.errors import InputError
from sedna_like.federated.edge.state import TrainedRound
from sedna_like.federated.results import Result
from sedna_like.privacy.accounting import check_delta_below, rounded_up
from sedna_like.privacy.budget import RecordLevelBudget
from sedna_like.privacy.dpsgd import DpSgd, DryRun, Plan, PrivateTraining
from sedna_like.privacy.ledger import Ledger, LedgerError
from sedna_like.privacy.randomness import SecretRandom, sha256_of
from sedna_like.settings.peers import WorkerSettings
from sedna_like.storage.records import Spent
from sedna_like.weights.layout import Array
from sedna_like.weights.packing import PackedModel

Attempt = Callable[[Callable[[], Result]], TrainedRound]
"""Resets the estimator to the round's start, calls the given function, and returns the outcome."""


class PrivateRounds:
    """Trains a site's rounds within its budget. Its `ledger` must be held meanwhile.

    Args:
        rows: How many the site was given, if that is known before the estimator is built. What
            remains of them would tell an aggregator how many are of the classes that it names.
    """

    def __init__(self, settings: WorkerSettings, rows: int | None) -> None:
        assert settings.ledger and settings.epsilon and settings.delta
        self.ledger = Ledger(settings.ledger)
        self.budget = RecordLevelBudget(self.ledger, settings.job, settings.epsilon, settings.delta)
        self._delta = settings.delta
        self._clip = float(settings.gradient_clip)
        self._given_rows = rows
        self._training: PrivateTraining
        self._may_lose_ledger = "ledger" in settings.start_afresh

    @contextmanager
    def holding_ledger(self) -> Iterator[None]:
        """Lock and read the ledger for as long as the worker runs."""
        with self.ledger.held():
            # A job that is under way keeps the delta of its plan.
            if self._given_rows and not self.ledger.account_of(self.budget.job):
                check_delta_below(self._delta, "delta", self._given_rows, "rows")
            yield

    def check_spent(self, recorded: float) -> None:
        """Stop the worker if its ledger shows less than the job has `recorded` for this site.

        The ledger has then been lost or replaced, and the budget would be spent a second time.
        """
        ledger, job = self.ledger, self.budget.job
        missing = recorded - (known := ledger.record.spent_by(job).epsilon)
        if missing <= 1e-9 * recorded:
            return
        if not self._may_lose_ledger:
            raise LedgerError(
                f"This site has spent epsilon {rounded_up(recorded)} on the job, but the ledger "
                f"{ledger.path} shows {rounded_up(known)}, so it is new or out of date. Give the "
                "--ledger that the site used before, or restore it. If it is lost for good, give "
                "--start-afresh ledger, which forgets what other jobs have spent."
            )
        ledger.add_lost_spending(job, Spent(missing, self._delta))

    def prepare(self, backend: BackendBase, data: Any, schema: Schema) -> None:
        """Set the estimator up for DP-SGD, and refuse a model or rows that it cannot train."""
        try:
            self._training = backend._private_training(data)
            self._try_every_row(backend)
        except InputError as error:
            raise InputError(f"Cannot train with epsilon: {error}") from error
        # With the schema, or a free repeat would show that no row has a class that was swapped.
        self._data_digest = sha256_of(chain([schema], self._training.content()))

    def _try_every_row(self, backend: BackendBase) -> None:
        """Compute each row's gradient once, without learning from it, to find unusable labels.

        During the job, a row for which the model raises has to be skipped in silence.
        """
        weights, state = deepcopy((backend.get_weights(), backend.get_state()))
        try:
            self._training.train(DryRun(self._training.rows, self._clip), {"round_number": 1})
        finally:
            backend.set_weights(weights)
            backend.set_state(state)

    def train(
        self,
        model: PackedModel,
        carried: Mapping[str, Array],
        hyperparameters: Mapping[str, Any],
        rounds_left: int,
        attempt: Attempt,
    ) -> TrainedRound:
        """Return a round that has been charged.

        Args:
            attempt: Restores `model` and `carried`, runs the training that it is given, and
                collects all that came of it.
        """
        rows = self._given_rows or self._training.rows
        if not rows:
            return attempt(lambda: Result(0, {}))
        rest = {name: value for name, value in hyperparameters.items() if name != "seed"}
        batch_size, epochs = rest.pop("batch_size", 32), rest.pop("epochs", 1)
        check_training(epochs, batch_size, rest.get("learning_rate"), rest.get("proximal_mu", 0))

        plan_within = partial(self._plan, rows, batch_size, epochs, rounds_left)
        train = partial(self._train, attempt, rows, rest)
        # Neither the job's id nor its seed: a job that is started again draws the same noise.
        weights = model.changing.data, model.frozen.data
        inputs = [self._data_digest, self._clip, sorted(rest.items()), *weights, *_parts(carried)]
        trained = self.budget.spend(sha256_of(inputs), plan_within, train, _outputs_of)
        spent = self.ledger.record.spent_by(self.budget.job)
        return replace(trained, result=replace(trained.result, privacy=spent))

    def _plan(self, rows: int, batch_size: int, epochs: int, rounds: int, epsilon: float) -> Plan:
        check_delta_below(self._delta, "delta", rows, "rows")
        sizes = {"rows": rows, "batch_size": batch_size, "epochs": epochs, "rounds": rounds}
        return Plan.within(epsilon, self._delta, **sizes)

    def _train(
        self,
        attempt: Attempt,
        rows: int,
        hyperparameters: Mapping[str, Any],
        plan: Plan,
        random: SecretRandom,
    ) -> TrainedRound:
        steps = DpSgd(plan, rows, self._training.rows, self._clip, random)
        return attempt(partial(self._fit, steps, hyperparameters))

    def _fit(self, steps: DpSgd, hyperparameters: Mapping[str, Any]) -> Result:
        self._training.train(steps, hyperparameters)
        return Result(steps.rows, {})


def _outputs_of(trained: TrainedRound) -> str:
    assert trained.update is not None
    return sha256_of([trained.update.data, *_parts(trained.carried)])


def _parts(state: Mapping[str, Array]) -> list[object]:
    return list(chain.from_iterable(sorted(state.items())))
