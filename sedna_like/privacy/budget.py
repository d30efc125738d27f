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
    """The rows, batch size and epochs of a DP-SGD round, and the rounds left to budget for."""

    rows: int
    batch_size: int
    epochs: int
    rounds: int


@dataclass(frozen=True)
class Attempt:
    """One try at training a round with DP-SGD, with the privacy ledger account that pays for it."""

    steps: DpSgd
    account: Account
    inputs: str
    """The digest of a round's training inputs and DP-SGD settings, which seeds its noise."""
    paid_outputs: str | None = None
    """The digest of the update that this DP-SGD round gave when it was charged before, with the
    same inputs and noise. It is None for an attempt with new noise."""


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
        """Hold the privacy ledger's lock while the worker runs, and validate delta for `rows`."""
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
        """Yield the DP-SGD runs to try for a round: a free replay if paid for, then new noise.

        Args:
            inputs: A digest of all that the round is trained from.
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

        A repeat is free, because the same update tells nothing new. If it came out differently it
        must be dropped: it has the same noise on other gradients, so the noise could be subtracted.
        """
        outputs = sha256_of([update, *chain.from_iterable(sorted(carried.items()))])
        if attempt.paid_outputs is not None:
            return outputs == attempt.paid_outputs
        self.ledger.charge(attempt.account, Charge(attempt.inputs, outputs))
        return True

    def _charges_for(self, plan: Plan, inputs: str) -> tuple[str, list[Charge]]:
        """Return the digest that seeds a round's noise, and the ledger's charges that have it."""
        planned = sha256_of(
            [inputs, plan.sampling_rate, plan.steps_per_round, plan.noise_multiplier]
        )
        return planned, [charge for charge in self.ledger.charges() if charge.inputs == planned]

    def _account_with_room(self, account: Account | None, size: RoundSize) -> Account:
        """Return the job's privacy account if its plan has a round left, or else plan a new one.

        Raise `BudgetExhaustedError` if the site's epsilon does not cover another round.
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
