"""Jobs whose workers have an epsilon."""

import json
import shutil

import numpy as np
import pytest

from sedna_like import Checkpoints, EdgeWorker, simulate
from sedna_like.cli.app import run
from sedna_like.data import DataSource, load
from sedna_like.errors import InputError
from sedna_like.privacy.accounting import noise_for
from sedna_like.privacy.ledger import BudgetExhaustedError, Ledger, LedgerError, read_ledger
from sedna_like.storage.checkpoints import read_history
from tests.privacy.test_ledger import charges_in
from tests.support.jobs import Adder, Job, finish, rows
from tests.support.private_models import BACKEND, Mean
from tests.support.waiting import free_address, wait_until

AFRESH = {"start_afresh": ["state"]}


def private(folder, epsilon=3, **more):
    ledger = folder / "{site}.ledger"
    return {"epsilon": epsilon, "delta": 1e-5, "ledger": ledger, "backend": BACKEND, **more}


def site(folder, name="a", **more):
    return private(folder, **more) | {"ledger": folder / f"{name}.ledger"}


def test_the_noise_is_that_of_the_sites_own_plan_whatever_the_aggregator_sends(job, tmp_path):
    def sent(round):
        loosening = {"epsilon": 1e9, "gradient_clip": 1e-9, "noise_multiplier": 0, "seed": 1}
        return {"batch_size": 1, "epochs": 2 if round == 1 else 500, **loosening}

    aggregator = job.aggregator(workers=1, rounds=3, hyperparameters=sent)
    settings = site(tmp_path, gradient_clip=0.5)
    last = finish(aggregator, job.worker("a", Mean, rows(10), settings=settings, batch_size=10))
    (account,) = read_ledger(tmp_path / "a.ledger").accounts
    noise = noise_for(3, 1, 6, 1e-5)
    assert (account.plan.noise_multiplier, account.plan.steps_per_round) == (noise, 2)
    assert len(account.charges) == 3 and 2.99 < account.epsilon <= 3
    assert last.weights[0].std() == pytest.approx(noise * 0.5 * 6**0.5 / 10, rel=0.05)


@pytest.mark.parametrize(
    "feature",
    [
        {"compression": "int8"},
        {"compression": "strong", "compression_step": 0.1},
        {"secure_aggregation": True},
    ],
    ids=str,
)
def test_it_goes_with(tmp_path, feature):
    parts, options = [rows(10, 1)] * 3, {"rounds": 2, "store": tmp_path / "store"}
    settings = private(tmp_path, state_dir=tmp_path / "state")
    plain = simulate(Mean, parts, job="job", **options, worker_settings=settings)
    for ledger in tmp_path.glob("*.ledger"):
        forget_charges(ledger)
    both = simulate(Mean, parts, job="both", **options, **feature, worker_settings=settings)
    deviation = noise_for(3, 1, 2, 1e-5) * (2 / 3) ** 0.5 / 10
    assert both.weights[0].std() == pytest.approx(deviation, rel=0.05)
    # The first round has the same noise, and the second has its own.
    first, again = (
        Checkpoints(options["store"], job).load(1).weights[0] for job in ("job", "both")
    )
    assert again == pytest.approx(first, abs=deviation / 5) and plain.round == 2
    spent = read_history(options["store"], "both")[-1].updates["worker-1"].privacy
    assert spent.epsilon == read_ledger(tmp_path / "worker-1.ledger").epsilon > 2.99


def forget_charges(path):
    ledger = Ledger(path)
    with ledger.held():
        ledger._write(type(ledger.record)(secret=ledger.record.secret))


def test_nothing_else_tells_of_the_rows(job, tmp_path):
    labels = np.array(["MARKER"] * 3 + ["common"] * 7)
    data = DataSource(np.arange(10.0)[:, None], labels)
    settings = site(tmp_path, audit_log=tmp_path / "audit")
    # To name one class is to ask how many rows have it.
    aggregator = job.aggregator(workers=1, classes=["common"])
    last = finish(aggregator, job.worker("a", Mean, data, data, settings=settings))
    assert (last.workers, last.train_metrics, last.eval_metrics) == ({"a": 10}, {}, {})
    lines = (tmp_path / "audit").read_text().splitlines()
    sent = "".join(line for line in lines if '"received":' not in line)
    assert not any(word in sent for word in ("MARKER", "common", "evaluat", '"metrics":'))


def test_a_site_is_told_how_to_evaluate_and_to_scale(job, tmp_path, caplog):
    data = DataSource(np.full((9, 1), 500.0), np.zeros(9), columns=("cholesterol",))
    finish(job.aggregator(workers=1), job.worker("a", Mean, data, data, settings=site(tmp_path)))
    assert "this site does not evaluate" in caplog.text
    assert "declare the scaling in its --schema" in caplog.text


def test_a_site_may_disclose_its_evaluation(job, tmp_path):
    settings = site(tmp_path, disclose=["metrics"])
    last = finish(job.aggregator(workers=1), job.worker("a", Mean, rows(9), rows(2, 7), settings))
    assert (last.train_metrics, last.eval_metrics) == ({}, {"level": 7})


def test_a_site_with_a_spent_budget_leaves_and_only_it_can_allow_more(job, tmp_path):
    finish(job.aggregator(workers=1), job.worker("a", Mean, rows(9), settings=site(tmp_path)))
    second = Job(job.store, "second")
    aggregator = second.aggregator(workers=1, seed=1, hyperparameters={"momentum": 0.5})
    with pytest.raises(BudgetExhaustedError, match="has spent epsilon 3 of 3") as caught:
        second.worker("a", Mean, rows(9), settings=site(tmp_path)).result()
    assert caught.value.exit_code == 1
    finish(aggregator, second.worker("a", Mean, rows(9), settings=site(tmp_path, epsilon=4)))
    spent = [account.epsilon for account in read_ledger(tmp_path / "a.ledger").accounts]
    assert spent == pytest.approx([3, 1], abs=0.01) and sum(spent) <= 4


def test_an_update_that_was_trained_without_noise_is_never_sent_with_epsilon(job, tmp_path):
    state = {"state_dir": tmp_path / "state"}
    finish(job.aggregator(workers=1, rounds=1), job.worker("a", Mean, rows(9), settings=state))
    (job.store / "job/rounds/00000001-000.json").unlink()
    for evaluation in job.store.glob("job/evaluations/00000001-*"):
        evaluation.unlink()
    worker = job.worker("a", Mean, rows(9), settings=site(tmp_path, **state, **AFRESH))
    assert abs(finish(job.aggregator(workers=1, rounds=1), worker).weights[0]).max() < 10


def test_state_that_was_trained_without_noise_is_not_carried_into_a_private_round(job, tmp_path):
    class Remembering(Mean):
        def train(self, data, momentum=0):
            self.momentum = self.momentum + 1_000

    state = {"state_dir": tmp_path / "state"}
    worker = job.worker("a", Remembering, rows(9), settings=state)
    finish(job.aggregator(workers=1, rounds=1), worker)
    aggregator, settings = job.aggregator(workers=1, rounds=2), site(tmp_path, **state)
    with pytest.raises(InputError, match="was trained without epsilon"):
        job.worker("a", Remembering, rows(9), settings=settings).result()
    worker = job.worker("a", Remembering, rows(9), settings=settings | AFRESH, momentum=1)
    assert abs(finish(aggregator, worker).weights[0]).max() < 10


def test_a_lost_ledger_stops_the_worker_and_what_the_job_spent_still_counts(job, tmp_path):
    def worker(**more):
        return job.worker("a", Mean, rows(9), settings=site(tmp_path, **more))

    finish(job.aggregator(workers=1), worker())
    (tmp_path / "a.ledger").unlink()
    aggregator = job.aggregator(workers=1, rounds=3)
    with pytest.raises(LedgerError, match=r"has spent epsilon 3 on the job, but the ledger .* 0,"):
        worker().result()
    with pytest.raises(BudgetExhaustedError):
        worker(start_afresh=["ledger"]).result()
    finish(aggregator, worker(epsilon=4))
    assert read_ledger(tmp_path / "a.ledger").epsilon == pytest.approx(4, abs=0.01)


def test_a_delta_that_would_allow_giving_a_row_away_is_refused(job, tmp_path):
    with pytest.raises(InputError, match=r"delta is 0\.1, which with 10 rows"):
        job.worker("a", Mean, rows(10), settings=site(tmp_path, delta=0.1)).result()


@pytest.mark.slow
def test_labels_that_the_model_has_no_output_for_are_refused_before_any_charge(tmp_path):
    from torch import nn

    from sedna_like import TorchEstimator

    class TwoClasses(TorchEstimator):
        def build(self):
            return nn.Linear(1, 2)

        def loss(self, output, target):
            return nn.functional.cross_entropy(output, target)

    data = np.ones((6, 1), "f4"), np.array([1, 1, 1, 1, 2, 1])
    settings = private(tmp_path, backend=None)
    with pytest.raises(InputError, match="fails on row 4"):
        simulate(TwoClasses, [data], job="job", store=tmp_path, worker_settings=settings)
    assert read_ledger(tmp_path / "worker-1.ledger").epsilon == 0


def test_swapping_a_class_that_no_row_has_gives_new_noise_and_is_charged(tmp_path):
    def trained(*classes):
        data, store = DataSource(np.ones((4, 1)), np.array(["cat"] * 4)), tmp_path / classes[-1]
        settings = private(tmp_path, epsilon=len(list(tmp_path.glob("*/*/rounds"))) + 1)
        options = {"job": classes[-1], "store": store, "rounds": 1, "worker_settings": settings}
        return simulate(Mean, [data], classes=classes, **options).weights[0]

    assert (trained("cat", "dog") != trained("cat", "eel")).all()
    assert len(read_ledger(tmp_path / "worker-1.ledger").accounts) == 2


def test_gaps_may_not_take_the_mean_of_other_rows(tmp_path):
    (path := tmp_path / "gaps.csv").write_text("x,y\n1,0\n,1\n5,0\n")
    options = {"job": "job", "store": tmp_path, "worker_settings": private(tmp_path)}
    with pytest.raises(InputError, match="one row changes every row that has a gap"):
        simulate(Mean, [load(path, label="y", missing="mean")], **options)
    assert simulate(Mean, [load(path, label="y", missing=0)], **options).workers == {"worker-1": 3}


def test_what_cannot_be_private_is_refused(tmp_path):
    options = {"job": "job", "store": tmp_path, "worker_settings": private(tmp_path, backend=None)}
    with pytest.raises(InputError, match=r"Cannot train with epsilon: Adder has a train\(\)"):
        simulate(Adder, [rows(3)], **options)
    table = DataSource(np.zeros((3, 1)), np.zeros(3), columns=["ward"], categories={"ward": ["x"]})
    with pytest.raises(InputError, match="withholds the values of column 'ward'"):
        simulate(Mean, [table], **options)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epsilon": None, "delta": None}, "Give epsilon and delta too"),
        ({"ledger": None}, "Give ledger too"),
        ({"epsilon": 0}, "epsilon is 0"),
        ({"epsilon": float("inf")}, "epsilon is inf"),
        ({"delta": 1}, "delta is 1"),
        ({"gradient_clip": float("nan")}, "gradient_clip is nan"),
        ({"ledger": "s3://bucket/ledger"}, "a file on this machine"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(InputError, match=message):
        EdgeWorker(Mean, job="job", **{"epsilon": 3, "delta": 1e-5, "ledger": "l"} | settings)


def test_the_budget_is_shown_by_the_commands_and_the_report(tmp_path, capsys):
    def printed(*arguments):
        assert run([str(each) for each in arguments]) == 0
        return capsys.readouterr().out

    simulate(Mean, [rows(9)], job="j", store=tmp_path, rounds=2, worker_settings=private(tmp_path))
    ledger = "--ledger", tmp_path / "worker-1.ledger"
    total = json.loads(printed("privacy", "spent", *ledger, "--json"))
    (account,) = total["jobs"]
    plan = json.loads(printed(*"privacy plan --epsilon 3 --rows 9 --rounds 2 --json".split()))  # noqa: SIM905
    assert (account["noise_multiplier"], total["epsilon"]) == (
        plan["noise_multiplier"],
        plan["epsilon"],
    )
    assert printed("privacy", "spent", *ledger).split()[-3:] == ["(total)", "3", "1e-05"]
    job = "--job", "j", "--store", tmp_path
    assert printed("privacy", "spent", *job).split()[-3:] == ["worker-1", "3", "1e-05"]
    printed("report", *job, "--output", tmp_path / "report.html")
    assert "each row of worker-1" in (tmp_path / "report.html").read_text()
    assert "epsilon 2.595 at" in printed("privacy", "plan", "--noise-multiplier", 5)
    assert run(["privacy", "plan"]) == run(["privacy", "plan", "--noise-multiplier", "0"]) == 2


@pytest.mark.slow
def test_a_job_whose_processes_are_killed_ends_with_the_same_bytes_and_charges(tmp_path, command):
    np.savez(tmp_path / "data.npz", x=np.ones((50, 1)), y=np.zeros(50))
    with Ledger(tmp_path / "calm.ledger").held():
        shutil.copy(tmp_path / "calm.ledger", tmp_path / "a.ledger")
    calm, parameters = Job(tmp_path / "calm"), {"batch_size": 50, "epochs": 100, "momentum": 0.5}
    data, settings = (np.ones((50, 1)), np.zeros(50)), site(tmp_path, "calm")
    expected = finish(
        calm.aggregator(workers=1, rounds=40),
        calm.worker("a", Mean, data, settings=settings, **parameters),
    )
    address, estimator = free_address(), BACKEND.replace("PrivateBackend", "Mean")
    flags = {
        "aggregator": ["--listen", address, "--store", "store", "--workers", 1, "--rounds", 40],
        "worker": [
            *("--aggregator", address, "--name", "a", "--state-dir", "state"),
            *("--estimator", estimator, "--backend", BACKEND, "--train-data", "data.npz"),
            *("--epsilon", 3, "--delta", 1e-5, "--ledger", "a.ledger", "--param"),
            *(f"{name}={value}" for name, value in parameters.items()),
        ],
    }
    running = {role: command(role, "--job", "job", *flags[role]) for role in flags}
    for role, charges in (("worker", 2), ("aggregator", 8), ("worker", 14)):
        wait_until(lambda least=charges: charges_in(tmp_path / "a.ledger") >= least)
        running[role].kill()
        running[role] = command(role, "--job", "job", *flags[role])
    for process in running.values():
        process.wait()
    last = Checkpoints(tmp_path / "store", "job").load()
    assert last.weights[0].tobytes() == expected.weights[0].tobytes()
    assert (tmp_path / "a.ledger").read_bytes() == (tmp_path / "calm.ledger").read_bytes()
