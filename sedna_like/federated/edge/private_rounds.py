"""Record-level privacy at a worker: each round is trained by DP-SGD, and charged to the ledger."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from sedna_like.backend import BackendBase
from sedna_like.backend.hyperparameters import check_training
from sedna_like.data import Schema
from sedna_like.errors import InputError
from sedna_like.federated.edge.state_file import TrainedRound
from sedna_like.federated.results import Result
from sedna_like.privacy.budget import RecordLevelBudget
from sedna_like.privacy.dpsgd import DpSgd, Plan, PrivateTraining
from sedna_like.privacy.ledger import Ledger
from sedna_like.privacy.randomness import SecretRandom, sha256_of
from sedna_like.settings.peers import WorkerSettings
from sedna_like.weights.layout import Array
from sedna_like.weights.packing import PackedModel

logger = logging.getLogger(__name__)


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
        if rows and self._delta * rows >= 1:
            logger.warning(
                "delta is %g, which with %d rows would allow giving one away. Keep it below %.1g.",
                *(self._delta, rows, 1 / rows),
            )

    def prepare(self, backend: BackendBase, data: Any, schema: Schema) -> None:
        try:
            self._training = backend._private_training(data)
        except InputError as error:
            raise InputError(f"Cannot train with epsilon: {error}") from error
        # With the schema, or a free repeat would show that no row has a class that was swapped.
        self._data_digest = sha256_of(chain([schema], self._training.content()))

    def train(
        self,
        model: PackedModel,
        carried: Mapping[str, Array],
        hyperparameters: Mapping[str, Any],
        rounds_left: int,
        attempt: Callable[[Callable[[], Result]], TrainedRound],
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

        def plan_within(epsilon: float) -> Plan:
            sizes = {"rows": rows, "batch_size": batch_size, "epochs": epochs}
            return Plan.within(epsilon, self._delta, rounds=rounds_left, **sizes)

        def train(plan: Plan, random: SecretRandom) -> TrainedRound:
            def take_steps() -> Result:
                training = self._training
                training.train(DpSgd(plan, rows, training.rows, self._clip, random), rest)
                return Result(rows, {})

            return attempt(take_steps)

        # Neither the job's id nor its seed: a job that is started again draws the same noise.
        weights = model.changing.data, model.frozen.data
        inputs = [self._data_digest, self._clip, sorted(rest.items()), *weights, *_parts(carried)]
        trained = self.budget.spend(sha256_of(inputs), plan_within, train, _outputs_of)
        spent = self.ledger.record.spent_by(self.budget.job)
        return replace(trained, result=replace(trained.result, privacy=spent))


def _outputs_of(trained: TrainedRound) -> str:
    assert trained.update is not None
    return sha256_of([trained.update.data, *_parts(trained.carried)])


def _parts(state: Mapping[str, Array]) -> list[object]:
    return list(chain.from_iterable(sorted(state.items())))
