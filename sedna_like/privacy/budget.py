"""A site's record-level privacy budget: plan a job's noise, and charge each round to the ledger."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

from sedna_like.privacy.accounting import check_delta_below, rounded_up
from sedna_like.privacy.dpsgd import DpSgd, Plan
from sedna_like.privacy.ledger import Account, BudgetExhaustedError, Charge, Ledger, LedgerError
from sedna_like.privacy.randomness import sha256_of
from sedna_like.settings.peers import WorkerSettings
from sedna_like.storage.records import Spent
from sedna_like.weights.layout import Array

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


@dataclass(frozen=True)
class Attempt:
    """One DP-SGD training run for a round, and the privacy ledger account to charge it to.

    A round needs a second attempt if a replay of an earlier run gives a different update.
    """

    steps: DpSgd
    account: Account
    inputs: str
    """A digest of the data, model and DP-SGD settings that this run trains from. The run's noise is
    derived from it and from the privacy ledger's secret."""
    paid_outputs: str | None = None
    """The hash of the update that this DP-SGD run must reproduce in order to cost no privacy
    budget. It is set if the run replays, with the same inputs and noise, an earlier run that the
    privacy ledger was charged for. It is None if the run draws new noise and must be charged."""


class RecordLevelBudget:
    """A site's DP-SGD budget for one job: plans the noise, and charges rounds to the ledger.

    To train a round, run each of its `attempts` until `settle` returns true.
    """

    def __init__(self, settings: WorkerSettings) -> None:
        assert settings.ledger and settings.epsilon and settings.delta
        self.ledger = Ledger(settings.ledger)
        self._job, self._epsilon, self._delta = settings.job, settings.epsilon, settings.delta
        self.clip = float(settings.gradient_clip)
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

    def attempts(self, inputs: str, size: RoundSize, usable_rows: int) -> Iterator[Attempt]:
        """Yield the DP-SGD runs to try for a round, in order, until `settle` accepts one.

        If the privacy ledger was already charged for the same inputs, the first run replays that
        training with the same noise, at no cost. The last run draws new noise, and is charged.

        Args:
            inputs: A digest of the data, model and settings that the round is trained from.
            usable_rows: How many of the site's rows the estimator can train on.
        """
        if account := self.ledger.account_of(self._job):
            planned, earlier = self._charges_for(account.plan, inputs)
            if earlier:
                random = self.ledger.random(planned, len(earlier) - 1)
                steps = DpSgd(account.plan, size.rows, usable_rows, self.clip, random)
                yield Attempt(steps, account, planned, earlier[-1].outputs)
                logger.warning("A round came out differently this time, so it is charged again.")
        account = self._account_with_room(account, size)
        planned, earlier = self._charges_for(account.plan, inputs)
        random = self.ledger.random(planned, len(earlier))
        steps = DpSgd(account.plan, size.rows, usable_rows, self.clip, random)
        yield Attempt(steps, account, planned)

    def settle(self, attempt: Attempt, update: Array, carried: Mapping[str, Array]) -> bool:
        """Charge a DP-SGD run to the privacy ledger, and return whether its update may be sent.

        A replay of an already charged run is free if it gives the same update, which reveals
        nothing new. If its update differs, it must not be sent: both updates have the same noise,
        which subtracting one from the other would cancel.
        """
        outputs = sha256_of([update, *chain.from_iterable(sorted(carried.items()))])
        if attempt.paid_outputs is not None:
            return outputs == attempt.paid_outputs
        self.ledger.charge(attempt.account, Charge(attempt.inputs, outputs))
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
            left = self._epsilon - self.ledger.epsilon_beside(account)
            if account.plan.epsilon_after(len(account.charges) + 1) > left:
                raise self._exhausted()
            return account
        left = self._epsilon - self.ledger.record.epsilon
        if left < _LEAST_USEFUL_SHARE * self._epsilon:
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
            "Only this site can allow more, with a larger epsilon."
        )
