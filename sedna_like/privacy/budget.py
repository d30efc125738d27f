"""A site's privacy budget: it plans a job, and charges each round before the update may leave."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from sedna_like.privacy.accounting import rounded_up
from sedna_like.privacy.dpsgd import Plan
from sedna_like.privacy.ledger import Account, BudgetExhaustedError, Charge, Ledger, LedgerError
from sedna_like.privacy.randomness import SecretRandom, sha256_of

logger = logging.getLogger(__name__)
T = TypeVar("T")

# A finished job leaves a crumb, since its noise is rounded up. A plan for that would be all noise.
_LEAST_USEFUL_SHARE = 0.01


@dataclass(frozen=True)
class RecordLevelBudget:
    """Lets one job spend what is left of `epsilon` in a ledger that is held."""

    ledger: Ledger
    job: str
    epsilon: float
    delta: float

    def spend(
        self,
        inputs: str,
        plan_within: Callable[[float], Plan],
        train: Callable[[Plan, SecretRandom], T],
        outputs_of: Callable[[T], str],
    ) -> T:
        """Train a round, and return the result once the ledger on disk covers it.

        Args:
            inputs: A digest of all that the round is trained from.
            plan_within: Makes a plan for the rest of the job, given the epsilon that is left.
            train: Trains the round afresh each time that it is called.
            outputs_of: Gives a digest of all that `train` has produced.
        """
        ledger, account = self.ledger, self.ledger.account_of(self.job)
        if account:
            planned, earlier = self._attempts(account.plan, inputs)
            if earlier:
                # To repeat an update tells nothing new. Any other result has the same noise on
                # other gradients, which could be subtracted away, so it is dropped.
                result = train(account.plan, ledger.random(planned, len(earlier) - 1))
                if outputs_of(result) == earlier[-1].outputs:
                    return result
                logger.warning("A round came out differently this time, so it is charged again.")
        account = self._with_room(account, plan_within)
        planned, earlier = self._attempts(account.plan, inputs)
        result = train(account.plan, ledger.random(planned, len(earlier)))
        ledger.charge(account, Charge(planned, outputs_of(result)))
        return result

    def _attempts(self, plan: Plan, inputs: str) -> tuple[str, list[Charge]]:
        """Return the digest that keys a round's noise, and every job's charges with that digest."""
        planned = sha256_of(
            [inputs, plan.sampling_rate, plan.steps_per_round, plan.noise_multiplier]
        )
        return planned, [charge for charge in self.ledger.charges() if charge.inputs == planned]

    def _with_room(self, account: Account | None, plan_within: Callable[[float], Plan]) -> Account:
        """Return an account that can pay for one more round."""
        if account and len(account.charges) < account.plan.rounds:
            if account.plan.delta > self.delta:
                raise LedgerError(
                    f"Job '{self.job}' was planned with delta {account.plan.delta:g}, so it cannot "
                    f"keep to {self.delta:g}. Give that delta again, or use a new job."
                )
            left = self.epsilon - self.ledger.epsilon_beside(account)
            if account.plan.epsilon_after(len(account.charges) + 1) > left:
                raise self._exhausted()
            return account
        left = self.epsilon - self.ledger.record.epsilon
        if left < _LEAST_USEFUL_SHARE * self.epsilon:
            raise self._exhausted()
        plan = plan_within(left)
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
        return Account(self.job, plan)

    def _exhausted(self) -> BudgetExhaustedError:
        return BudgetExhaustedError(
            f"The privacy budget does not cover another round: the ledger {self.ledger.path} has "
            f"spent epsilon {rounded_up(self.ledger.record.epsilon)} of {self.epsilon:g}. "
            "Only this site can allow more, with a larger epsilon."
        )
