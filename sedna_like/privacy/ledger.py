"""The privacy ledger: a file that records the budget which all jobs have spent on one data set."""

import hashlib
import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from sedna_like.durable import write_file
from sedna_like.errors import DamagedError, JobError
from sedna_like.loading import import_extra
from sedna_like.privacy.dpsgd import Plan
from sedna_like.privacy.randomness import SecretRandom, derive_key
from sedna_like.storage import records
from sedna_like.storage.records import Spent

logger = logging.getLogger(__name__)


class LedgerError(JobError):
    """The privacy ledger is lost, unusable or allows no more training, so the worker must stop."""

    shareable = "The site's privacy ledger is lost, unusable or does not allow this job."


class BudgetExhaustedError(LedgerError):
    """The site has too little of its privacy budget left to train another round."""

    shareable = "The site's privacy budget is spent."


@dataclass(frozen=True)
class Charge:
    """A privacy ledger's record of one DP-SGD round: the hashes of its inputs and of its result.

    If a round is trained again and both hashes match, it costs no further privacy budget.
    """

    inputs: str
    """The SHA-256 of everything that a DP-SGD round was trained from: data, model and settings."""
    outputs: str = ""
    """The SHA-256 of a DP-SGD round's result: the trained weights, and the optimiser state and
    local layers that the site keeps for its next round, or else the type of its error. It is empty
    from the round's start until it has a result, and nothing of the round leaves meanwhile."""


@dataclass(frozen=True)
class Account:
    """One job's entry in a privacy ledger: its DP-SGD plan, charged rounds and spent epsilon."""

    job: str
    """The name of the job that this privacy ledger entry belongs to, as the site configured it. The
    job's id is not used, because the aggregator chooses that. By changing the id, it could open any
    number of ledger entries, each with its own allowance of the privacy parameter delta."""
    plan: Plan
    charges: tuple[Charge, ...] = ()
    epsilon: float = 0.0


@dataclass(frozen=True)
class Pin:
    """The first schema and seed that a site was offered for a job, which it keeps for that job.

    Whether a site can join shows whether all its rows fit the schema, and the model that is built
    with the seed. An aggregator that could change either could ask any number of such questions.
    """

    schema: dict[str, Any]
    seed: int


@dataclass(frozen=True, kw_only=True)
class LedgerRecord:
    """The content of a privacy ledger file: the noise's secret seed, and each job's spending."""

    format_version: int = 2
    """The version of the ledger's format. Version 2 added pins, and charges without outputs."""
    secret: bytes = field(repr=False)
    accounts: tuple[Account, ...] = ()
    pins: dict[str, Pin] = field(default_factory=dict)
    """Each job's schema and seed, by the name that the site has given the job."""
    checksum: str = ""

    @property
    def epsilon(self) -> float:
        return sum(account.epsilon for account in self.accounts)

    @property
    def delta(self) -> float:
        return sum(account.plan.delta for account in self.accounts)

    def spent_by(self, job: str) -> Spent:
        own = replace(self, accounts=tuple(each for each in self.accounts if each.job == job))
        return Spent(own.epsilon, own.delta)


def _checksum_of(content: bytes) -> str:
    """Return the SHA-256 of a ledger's JSON, as it is with an empty checksum."""
    # From the JSON itself, since a record that is read from an older version gains new fields.
    unsigned = msgspec.json.decode(content) | {"checksum": ""}
    return hashlib.sha256(msgspec.json.encode(unsigned) + b"\n").hexdigest()


def read_ledger(path: Path) -> LedgerRecord:
    try:
        content = path.read_bytes()
        record = records.decode(content, LedgerRecord, str(path))
        if record.checksum != _checksum_of(content):
            raise DamagedError(f"{path} is damaged: it does not match its checksum.")
    except OSError as error:
        raise LedgerError(f"Cannot read the ledger {path}: {error.strerror}.") from error
    except DamagedError as error:
        raise LedgerError(
            f"{error} Without its ledger, a site cannot tell what it has spent. Name the right "
            "file, or restore its latest copy. If it is lost for good, move the damaged file away "
            "and give --start-afresh ledger, which forgets what other jobs spent."
        ) from error
    return record


class Ledger:
    """Locks, reads and writes a privacy ledger: the file of the privacy budget a site has spent.

    Each round's cost is written to disk before that round reads a row.
    """

    def __init__(self, path: str | Path) -> None:
        # Follow links, or a write would replace one by a second ledger with a lock of its own.
        self.path = Path(path).expanduser().resolve()
        self.record: LedgerRecord
        self._is_held = False

    @contextmanager
    def held(self) -> Iterator[None]:
        """Lock and read the privacy ledger file for a `with` block, creating it if missing."""
        filelock = import_extra("filelock", "privacy")
        lock = filelock.FileLock(f"{self.path}.lock", blocking=False, thread_local=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise LedgerError(
                f"Another worker holds the ledger {self.path}. Run one job at a time on a data "
                "set, and give each data set a ledger of its own."
            ) from None
        except OSError as error:
            raise self._unwritable(error) from error
        try:
            self._is_held = True
            if self.path.exists():
                # Write it back, to test that it is writable and to flush what a kill left behind.
                self._write(read_ledger(self.path))
            else:
                self._write(LedgerRecord(secret=secrets.token_bytes(32)))
                logger.info("Started the ledger %s. Keep it secret, and for good.", self.path)
            yield
        finally:
            self._is_held = False
            lock.release()

    def account_of(self, job: str) -> Account | None:
        """Return the privacy ledger's latest spending record for a job, or None if it has none."""
        return next((each for each in reversed(self.record.accounts) if each.job == job), None)

    def charges(self) -> list[Charge]:
        return [charge for account in self.record.accounts for charge in account.charges]

    def epsilon_beside(self, account: Account | None) -> float:
        """Return the total epsilon of all the privacy ledger's entries other than `account`."""
        return sum(each.epsilon for each in self.record.accounts if each is not account)

    def random(self, inputs: str, attempt: int) -> SecretRandom:
        return SecretRandom(derive_key(self.record.secret, f"dp-sgd/{inputs}/{attempt}"))

    def charge(self, account: Account, charge: Charge) -> None:
        """Add one round's privacy cost to a job's account, and write the ledger to disk."""
        charges = (*account.charges, charge)
        epsilon = account.plan.epsilon_after(len(charges))
        others = [each for each in self.record.accounts if each is not account]
        charged = replace(account, charges=charges, epsilon=epsilon)
        self._write(replace(self.record, accounts=(*others, charged)))

    def record_outputs(self, finished: Charge) -> None:
        """Fill in the outputs of the unfinished charge that has the same inputs as `finished`."""
        unfinished = Charge(finished.inputs)
        accounts = tuple(
            replace(each, charges=tuple(finished if c == unfinished else c for c in each.charges))
            for each in self.record.accounts
        )
        self._write(replace(self.record, accounts=accounts))

    def pin(self, job: str, offered: Pin) -> Pin:
        """Return a job's pinned schema and seed. If it has none, first write `offered` to disk."""
        if job not in self.record.pins:
            self._write(replace(self.record, pins=self.record.pins | {job: offered}))
        return self.record.pins[job]

    def add_lost_spending(self, job: str, spent: Spent) -> None:
        """Record the epsilon that a job spent under a lost privacy ledger, so it still counts."""
        account = Account(job, Plan.without_steps(spent.delta), epsilon=spent.epsilon)
        self._write(replace(self.record, accounts=(account, *self.record.accounts)))

    def _write(self, record: LedgerRecord) -> None:
        if not self._is_held:
            raise LedgerError(f"The ledger {self.path} was let go of while it was still in use.")
        record = replace(record, format_version=LedgerRecord.format_version)
        record = replace(record, checksum=_checksum_of(records.encode(record)))
        try:
            write_file(self.path, [records.encode(record)], mode=0o600)
        except OSError as error:
            raise self._unwritable(error) from error
        self.record = record

    def _unwritable(self, error: OSError) -> LedgerError:
        return LedgerError(
            f"Cannot write the ledger {self.path}: {error.strerror}. No update leaves without "
            "being recorded there. Make it writable, and start the worker again."
        )
