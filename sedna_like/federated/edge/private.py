"""Record-level privacy at a worker: pin the job's schema, try the rows, and train with DP-SGD."""

import logging
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from sedna_like.backend import BackendBase
from sedna_like.backend.estimator import Hyperparameters
from sedna_like.data import Schema
from sedna_like.data.schema.encoding import differing_parts
from sedna_like.errors import InputError
from sedna_like.federated.edge.site_data import SiteData
from sedna_like.federated.results import Result
from sedna_like.privacy.budget import RecordLevelBudget, RoundSize
from sedna_like.privacy.dpsgd import DpSgd, DryRun
from sedna_like.privacy.ledger import Ledger, LedgerError, Pin
from sedna_like.privacy.randomness import sha256_of
from sedna_like.weights.layout import Array

logger = logging.getLogger(__name__)


class SchemaChangedError(LedgerError):
    """The aggregator offers a job another schema than the one that the site's ledger has pinned."""

    shareable = (
        "The job's schema is not the one that this site was first offered under the job's name, "
        "and a site with epsilon takes only one. Start the job under a new name."
    )


def pinned_seed(ledger: Ledger, job: str, schema: Schema, seed: int) -> int:
    """Pin a job's first schema and seed in the ledger, and return the seed to build the model with.

    Call it before any row meets the schema. It raises `SchemaChangedError` for a later, different
    schema. `job` is the name that the site has configured, since the aggregator chooses a job's id.
    """
    pin = ledger.pin(job, Pin(msgspec.to_builtins(schema), seed))
    if schema != (first := msgspec.convert(pin.schema, Schema)):
        parts = differing_parts(first, schema) or differing_parts(schema, first) or "form"
        raise SchemaChangedError(
            f"The aggregator has changed the schema of job '{job}', in its {parts}. Which schemas "
            f"fit would tell of single rows, so the ledger {ledger.path} keeps the first that was "
            "offered. If this site agrees to the change, give the aggregator and the workers a "
            "new --job name. The budget that is left goes to that job."
        )
    if seed != pin.seed:
        logger.warning(
            "Job '%s' has another seed than at first. This site builds its model with the first. "
            "For other starting weights, give the job a new name.",
            job,
        )
    return pin.seed


class RoundState(NamedTuple):
    """A model at the start or the end of a round: its packed weights, and its carried state."""

    payloads: list[Array | str]
    carried: Mapping[str, Array]

    def parts(self) -> list[object]:
        """Return the arrays, with the names of the carried ones, in a fixed order for hashing."""
        return [*self.payloads, *chain.from_iterable(sorted(self.carried.items()))]


class PrivateRounds:
    """Trains a site's estimator by DP-SGD, and has each round charged to the site's budget.

    Constructing it refuses a model, labels or hyperparameters that DP-SGD cannot train with. Every
    row is tried once then, because a row that raises during the job is skipped. The caller must
    restore the model after that trial.

    Args:
        train_data: The training data that `site.conformed(schema)` has returned.
        hyperparameters: Those that the site has set itself.
    """

    def __init__(
        self,
        budget: RecordLevelBudget,
        backend: BackendBase,
        site: SiteData,
        train_data: Any,
        schema: Schema,
        hyperparameters: Mapping[str, Any],
    ) -> None:
        self._budget, self._classes = budget, schema.classes
        try:
            self._training = training = backend._private_training(train_data)
            self._usable_rows = 0 if site.has_stand_ins else training.rows
            trial = _without_planned(hyperparameters) | {"round_number": 1}
            training.train(DryRun(self._usable_rows, budget.clip), trial)
        except InputError as error:
            raise InputError(f"Cannot train with epsilon: {error}") from error
        # Count all rows: the number that fit the job's classes would reveal the class sizes.
        self._rows = site.rows or training.rows
        # Without the schema, a free repeat would show that no row has a class that was swapped.
        content = training.content() if self._usable_rows else ()
        self._data_digest = sha256_of(chain([schema], content))

    def train(
        self,
        hyperparameters: Mapping[str, Any],
        *,
        rounds: int,
        start: RoundState,
        restore: Callable[[], None],
        trained: Callable[[], RoundState],
    ) -> Result:
        """Train the estimator for one round, and return its row count and the budget spent.

        Args:
            rounds: The number of rounds that the job has left, with this one.
            start: The model that the round starts from.
            restore: A function that sets the estimator to that model.
            trained: A function that returns the estimator's model as it is now.
        """
        if not self._rows:
            return Result(0, {})
        checked = Hyperparameters.of(hyperparameters, self._classes)
        size = RoundSize(
            rows=self._rows, batch_size=checked.batch_size, epochs=checked.epochs, rounds=rounds
        )
        budget, rest = self._budget, _without_planned(hyperparameters)

        def attempt(steps: DpSgd) -> list[object]:
            restore()
            self._training.train(steps, rest)
            return trained().parts()

        # The job's id and seed are left out, so a job that is started again repeats for free.
        inputs = sha256_of([self._data_digest, budget.clip, sorted(rest.items()), *start.parts()])
        budget.spend(inputs, size, self._usable_rows, attempt)
        return Result(self._rows, {}, privacy=budget.spent)


def _without_planned(hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return the hyperparameters, except those that DP-SGD's plan and its secret noise replace."""
    planned = ("seed", "batch_size", "epochs")
    return {name: value for name, value in hyperparameters.items() if name not in planned}
