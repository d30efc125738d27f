"""A site's record-level privacy budget: plan a job's noise, and charge each round to the ledger."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from sedna_like.privacy.accounting import check_delta_below, rounded_up
from sedna_like.privacy.dpsgd import DpSgd, Plan
from sedna_like.privacy.ledger import Account, BudgetExhaustedError, Charge, Ledger, LedgerError
from sedna_like.privacy.randomness import sha256_of
from sedna_like.settings.peers import WorkerSettings
from sedna_like.storage.records import Spent

logger = logging.getLogger(__name__)

# A finished job leaves a little epsilon, since its noise is rounded up. It is too little to use.
_LEAST_USEFUL_SHARE = 0.01


@dataclass(frozen=True, kw_only=True)
class RoundSize:
    """The sizes from which a site's DP-SGD noise is planned.

    They are its number of training rows, the batch size, the epochs per round, and the number of
    rounds that the remaining privacy budget must cover.
    """

    rows: int
    batch_size: int
    epochs: int
    rounds: int


class RecordLevelBudget:
    """A site's DP-SGD budget for one job: plans the noise, and charges rounds to the ledger."""

    def __init__(self, settings: WorkerSettings) -> None:
        assert settings.ledger and settings.epsilon and settings.delta
        self.ledger = Ledger(settings.ledger)
        self._job, self._epsilon, self._delta = settings.job, settings.epsilon, settings.delta
        self.clip = float(settings.gradient_clip)
        self.share = math.inf
        """The most epsilon that this job may spend, if that is less than all that is left."""
        self._may_lose_ledger = "ledger" in settings.start_afresh

    @property
    def spent(self) -> Spent:
        """The epsilon and delta that this job has spent at this site so far."""
        return self.ledger.record.spent_by(self._job)

    @contextmanager
    def held(self, rows: int | None) -> Iterator[None]:
        """Lock the site's privacy ledger for a `with` block, so that no other worker can use it.

        For a new job, also check that the privacy parameter delta is below 1 / `rows`, where `rows`
        is the number of training rows.
        """
        with self.ledger.held():
            # A job that is under way keeps the delta of its plan.
            if rows and not self.ledger.account_of(self._job):
                check_delta_below(self._delta, "delta", rows, "rows")
            yield

    def check_spent(self, recorded: float) -> None:
        """Raise if the site's ledger shows less epsilon spent than the aggregator has `recorded`.

        The ledger has then been lost or replaced, and the budget would be spent a second time.
        """
        missing = recorded - self.spent.epsilon
        if missing <= 1e-9 * recorded:
            return
        if not self._may_lose_ledger:
            raise LedgerError(
                f"This site has spent epsilon {rounded_up(recorded)} on the job, but the ledger "
                f"{self.ledger.path} shows {rounded_up(self.spent.epsilon)}, so it is new or out "
                "of date. Give the --ledger that the site used before, or restore it. If it is "
                "lost for good, give --start-afresh ledger, which forgets what other jobs spent."
            )
        self.ledger.add_lost_spending(self._job, Spent(missing, self._delta))

    def spend(
        self,
        inputs: str,
        size: RoundSize,
        usable_rows: int,
        train: Callable[[DpSgd], Iterable[object]],
    ) -> None:
        """Train a DP-SGD round, which is charged to the ledger before it reads a row.

        If the ledger was already charged for the same inputs, that round is replayed with the same
        noise. The replay is free if it ends as before, or if the first run never ended, since it
        then reveals nothing new. Any other result is dropped, and the round is trained with new
        noise and charged again: subtracting two updates with the same noise would cancel it.

        Args:
            inputs: A digest of the data, model and settings that the round is trained from.
            usable_rows: How many of the site's rows the estimator can train on.
            train: A function that resets the model to the round's start, trains it with the given
                steps, and returns all that the training has changed. The result of its last call
                may be sent, and an error of its last call is raised.
        """
        if account := self.ledger.account_of(self._job):
            planned, earlier = self._charges_for(account.plan, inputs)
            if earlier:
                random = self.ledger.random(planned, len(earlier) - 1)
                steps = DpSgd(account.plan, size.rows, usable_rows, self.clip, random)
                if self._attempt(train, steps, earlier[-1]):
                    return
                logger.warning("A round came out differently this time, so it is charged again.")
        account = self._account_with_room(account, size)
        planned, earlier = self._charges_for(account.plan, inputs)
        random, charge = self.ledger.random(planned, len(earlier)), Charge(planned)
        pay = partial(self.ledger.charge, account, charge)
        self._attempt(
            train, DpSgd(account.plan, size.rows, usable_rows, self.clip, random, pay), charge
        )

    def _attempt(
        self, train: Callable[[DpSgd], Iterable[object]], steps: DpSgd, charge: Charge
    ) -> bool:
        """Call `train` once, and return whether its outcome is the one that `charge` pays for.

        If so, and the outcome is an error, raise that. Once rows have been read, an error tells of
        them as an update does, so it is recorded and compared in the same way.
        """
        has_begun, failure = False, None

        def begin() -> None:
            nonlocal has_begun
            steps.charge()
            has_begun = True

        try:
            outputs = sha256_of(train(replace(steps, charge=begin)))
        except Exception as error:
            if not has_begun:
                raise
            outputs, failure = sha256_of([type(error).__name__]), error
        if not charge.outputs:
            self.ledger.record_outputs(Charge(charge.inputs, outputs))
        elif outputs != charge.outputs:
            return False
        if failure:
            raise failure
        return True

    def _charges_for(self, plan: Plan, inputs: str) -> tuple[str, list[Charge]]:
        """Hash a DP-SGD round's inputs, and find earlier runs with that hash in the privacy ledger.

        Return the hash and those runs' ledger entries. The hash covers `inputs` and the sampling
        and noise settings in `plan`, and the round's noise is derived from it.
        """
        planned = sha256_of(
            [inputs, plan.sampling_rate, plan.steps_per_round, plan.noise_multiplier]
        )
        return planned, [charge for charge in self.ledger.charges() if charge.inputs == planned]

    def _account_with_room(self, account: Account | None, size: RoundSize) -> Account:
        """Return the privacy ledger account to which the next DP-SGD round will be charged.

        That is the job's current `account`, if its plan has rounds left. Otherwise it is a new
        account, planned from the site's remaining epsilon. Raise `BudgetExhaustedError` if that
        epsilon does not cover another round.
        """
        if account and len(account.charges) < account.plan.rounds:
            if account.plan.delta > self._delta:
                raise LedgerError(
                    f"Job '{self._job}' was planned with delta {account.plan.delta:g}, so it "
                    f"cannot keep to {self._delta:g}. Give that delta again, or use a new job."
                )
            left = min(
                self._epsilon - self.ledger.epsilon_beside(account),
                self.share - (self.spent.epsilon - account.epsilon),
            )
            if account.plan.epsilon_after(len(account.charges) + 1) > left:
                raise self._exhausted()
            return account
        left = min(self._epsilon - self.ledger.record.epsilon, self.share - self.spent.epsilon)
        if left < _LEAST_USEFUL_SHARE * min(self._epsilon, self.share):
            raise self._exhausted()
        check_delta_below(self._delta, "delta", size.rows, "rows")
        plan = Plan.within(left, self._delta, **vars(size))
        logger.info(
            "Privacy plan: %d rounds of %d steps, each taking %.3g%% of the rows, with noise "
            "multiplier %g. They will spend epsilon %s at delta %g.",
            plan.rounds,
            plan.steps_per_round,
            100 * plan.sampling_rate,
            plan.noise_multiplier,
            rounded_up(plan.epsilon_after(plan.rounds)),
            plan.delta,
        )
        return Account(self._job, plan)

    def _exhausted(self) -> BudgetExhaustedError:
        return BudgetExhaustedError(
            f"The privacy budget does not cover another round: the ledger {self.ledger.path} has "
            f"spent epsilon {rounded_up(self.ledger.record.epsilon)} of {self._epsilon:g}. "
            + (f"This job's share is {self.share:g}. " if self.share < math.inf else "")
            + "Only this site can allow more, with a larger epsilon."
        )
