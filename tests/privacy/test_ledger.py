"""The ledger, and the budget that is spent from it."""

import itertools
import os
import shutil
import stat
from contextlib import contextmanager

import numpy as np
import pytest

from sedna_like.errors import InputError
from sedna_like.privacy.budget import RecordLevelBudget, RoundSize
from sedna_like.privacy.ledger import BudgetExhaustedError, LedgerError, read_ledger
from sedna_like.settings.peers import WorkerSettings


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ledger.json"


@contextmanager
def budget_in(path, job="a", epsilon=3, delta=1e-5):
    budget = RecordLevelBudget(WorkerSettings(job=job, epsilon=epsilon, delta=delta, ledger=path))
    with budget.held(rows=9):
        yield budget


def spend(budget, inputs, gradient=0.0, rounds=3, error=None):
    """Return an update as its gradient and its noise, or raise `error` after reading the rows."""
    noises = []

    def train(steps):
        steps.run(lambda rows, seeds: [np.zeros(1)], noises.extend)
        if error:
            raise error
        return gradient, noises[-1]

    budget.spend(str(inputs), size_of(rounds), 9, train)
    return gradient, float(noises[-1][0])


def size_of(rounds):
    return RoundSize(rows=9, batch_size=9, epochs=1, rounds=rounds)


def charges_in(path):
    return sum(len(account.charges) for account in read_ledger(path).accounts)


def test_a_job_spends_its_budget_across_restarts_and_then_stops(path):
    spent = []
    for round in range(3):
        with budget_in(path) as budget:
            spend(budget, round, rounds=3 + 100 * round)  # only the first plan counts
        spent.append(read_ledger(path).epsilon)
    assert spent == sorted(set(spent)) and 2.99 < spent[-1] <= 3
    for job in "ab":
        with budget_in(path, job) as budget, pytest.raises(BudgetExhaustedError, match="of 3"):
            spend(budget, 3)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_second_job_is_calibrated_to_what_remains(path):
    with budget_in(path) as budget:
        spend(budget, 0)
    with budget_in(path, "b") as budget:
        for round in (1, 2, 3):
            spend(budget, round)
    record = read_ledger(path)
    first, second = (account.plan.noise_multiplier for account in record.accounts)
    assert second > 1.5 * first
    assert 2.99 < record.epsilon <= 3 and record.delta == 2e-5
    # The first job's plan has rounds left, but the ledger has nothing.
    with budget_in(path) as budget, pytest.raises(BudgetExhaustedError):
        spend(budget, 4)
    with budget_in(path, epsilon=5) as budget:
        spend(budget, 4)


def test_the_same_update_is_free_and_any_other_gets_new_noise_and_a_charge(path):
    with budget_in(path) as budget:
        first = spend(budget, 0)
        assert spend(budget, 0) == first and charges_in(path) == 1
        other = spend(budget, 0, gradient=1.0)
        assert other[1] != first[1] and charges_in(path) == 2


def test_a_round_is_on_disk_before_it_reads_a_row(path):
    seen = []

    def clipped_sum(rows, _):
        seen.append((len(rows), charges_in(path)))
        return [np.zeros(1)]

    with budget_in(path) as budget:
        budget.spend("0", size_of(3), 9, lambda steps: [steps.run(clipped_sum, list)])
    assert seen == [(0, 0), (9, 1)]


def test_a_round_that_fails_is_charged_and_only_the_same_failure_is_free(path):
    with budget_in(path) as budget:
        for _ in range(2):
            with pytest.raises(OverflowError):
                spend(budget, 0, error=OverflowError())
            assert charges_in(path) == 1
        spend(budget, 0)
        assert charges_in(path) == 2
        with pytest.raises(OverflowError):
            spend(budget, 0, error=OverflowError())
        assert charges_in(path) == 3


def test_a_round_that_is_refused_before_its_steps_is_free(path):
    def refuse(steps):
        raise InputError("no such learning rate")

    with budget_in(path) as budget, pytest.raises(InputError, match="no such"):
        budget.spend("0", size_of(3), 9, refuse)
    assert read_ledger(path).accounts == ()


def test_a_round_that_was_stopped_is_repeated_for_free_with_the_same_noise(path):
    with budget_in(path):
        shutil.copy(path, calm := path.with_name("calm"))
    with budget_in(calm) as budget:
        expected = spend(budget, 0)
    with budget_in(path) as budget, pytest.raises(KeyboardInterrupt):
        spend(budget, 0, error=KeyboardInterrupt())
    assert charges_in(path) == 1
    with budget_in(path) as budget:
        assert spend(budget, 0) == expected
    assert path.read_bytes() == calm.read_bytes()


def test_the_noise_follows_from_the_ledgers_secret(path):
    with budget_in(path):
        shutil.copy(path, path.with_name("copy"))
    updates = []
    for name in (path.name, "copy", "other"):
        with budget_in(path.with_name(name)) as budget:
            updates.append(spend(budget, 0))
    assert updates[0] == updates[1] != updates[2]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_at_any_step_of_a_charge_neither_undercharges_nor_reuses_noise(tmp_path):
    def killed_at(step, path, sent):
        """Spend two rounds in a process that ends at once, before or after one of these calls."""
        steps = itertools.count()

        def mortal(function):
            def call(*args, **keywords):
                if next(steps) == step:
                    os._exit(9)
                result = function(*args, **keywords)
                if next(steps) == step:
                    os._exit(9)
                return result

            return call

        if (child := os.fork()) == 0:
            try:
                for name in ("open", "fsync", "replace", "unlink", "write"):
                    setattr(os, name, mortal(getattr(os, name)))
                with budget_in(path) as budget:
                    for round in (0, 1):
                        os.write(sent, f"{spend(budget, round, rounds=4)[1]}\n".encode())
                os._exit(0)
            finally:
                os._exit(1)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    with budget_in(tmp_path / "warm") as budget:
        spend(budget, 0, rounds=4)
    counts = set()
    for step in itertools.count():
        path = tmp_path / f"{step}.json"
        with path.with_suffix(".sent").open("w+") as sent:
            status = killed_at(step, path, sent.fileno())
            sent.seek(0)
            noises = [float(line) for line in sent]
        counts.add(len(noises))
        assert (charges_in(path) if path.exists() else 0) >= len(noises)
        with budget_in(path) as budget:
            noises += [spend(budget, round, gradient=1.0, rounds=4)[1] for round in (0, 1)]
        assert charges_in(path) >= len(set(noises)) == len(noises)
        if status != 9:
            break
    assert status == 0 and step > 30 and counts == {0, 1, 2}


def test_a_charge_is_synced_with_its_folder_and_so_is_its_result(path, monkeypatch):
    synced, fsync = [], os.fsync
    with budget_in(path) as budget:
        monkeypatch.setattr(os, "fsync", lambda fd: (synced.append(os.fstat(fd).st_ino), fsync(fd)))
        spend(budget, 0)
    assert synced[1:] == [path.parent.stat().st_ino, path.stat().st_ino, path.parent.stat().st_ino]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:-20],
        lambda text: text.replace('"rounds":3', '"rounds":9'),
    ],
    ids=["empty", "cut", "edited"],
)
def test_a_damaged_ledger_stops_the_worker_and_is_left_as_it_is(path, damage):
    with budget_in(path) as budget:
        spend(budget, 0)
    path.write_text(damaged := damage(path.read_text()))
    with pytest.raises(LedgerError, match="is damaged"), budget_in(path):
        pass
    assert path.read_text() == damaged


def test_a_ledger_of_a_later_release_is_refused(path):
    path.write_text('{"format_version": 3}')
    with pytest.raises(InputError, match="Upgrade"), budget_in(path):
        pass


def test_no_update_is_returned_that_the_ledger_could_not_record(tmp_path):
    folder = tmp_path / "folder"
    with budget_in(folder / "ledger") as budget:
        folder.rename(tmp_path / "away")
        folder.touch()
        with pytest.raises(LedgerError, match="Cannot write"):
            spend(budget, 0)
    with pytest.raises(LedgerError, match="let go of"):
        spend(budget, 0)


def test_one_worker_holds_a_ledger_under_any_of_its_names(path):
    path.with_name("link").symlink_to(path)
    with budget_in(path), pytest.raises(LedgerError, match="Another worker"):  # noqa: SIM117
        with budget_in(path.with_name("link")):
            pass


def test_a_plan_is_not_carried_on_under_a_stricter_delta(tmp_path):
    with budget_in(tmp_path / "ledger") as budget:
        spend(budget, 1)
    with budget_in(tmp_path / "ledger", delta=1e-9) as budget:
        with pytest.raises(LedgerError, match="planned with delta 1e-05"):
            spend(budget, 2)
        assert len(budget.ledger.charges()) == 1
