"""Faults and odd sites, with which a job through a relay must end as the flat job does."""

import threading

import numpy as np
import pytest

from sedna_like.catalog.references import open_model
from sedna_like.data import DataSource
from sedna_like.errors import InputError
from tests.federated.test_relays import relay
from tests.support.jobs import Adder, Job, finish, rows
from tests.support.relay import Relay
from tests.support.waiting import PATIENCE_SECONDS, is_listening, wait_until

flat_and_relayed = pytest.mark.parametrize("is_relayed", [False, True], ids=["flat", "relayed"])


def table(value, label="ok", columns=("age",)):
    x = np.full((4, len(columns)), float(value)) + np.arange(4)[:, None]
    return DataSource(x, np.array([label] * 4), columns=list(columns))


@flat_and_relayed
def test_a_site_of_an_earlier_job_tells_a_new_job_nothing(tmp_path, is_relayed):
    old, new = Job(tmp_path / "old"), Job(tmp_path / "new")
    aggregator = new.aggregator(workers=1, rounds=1, standardize=True)
    below = relay(new, "plant", 1)[1] if is_relayed else new

    class Moved(Adder):
        def train(self, data):
            link.target = below.address
            link.cut()

    first = old.aggregator(workers=1, lost_after=1, give_up_after=1)
    with Relay(old.address) as link:
        stale = old.worker("old", Moved, table(1000, "secret"), None, {"aggregator": link.address})
        with pytest.raises(InputError, match="another job"):
            stale.result()
    schema = open_model(finish(aggregator, below.worker("new", data=table(0)))).schema
    assert (schema.classes, schema.mean) == (("ok",), (1.5,))
    assert first.future.exception(PATIENCE_SECONDS)


@pytest.mark.slow
def test_hyperparameters_outlast_restarts_of_the_relay_and_the_aggregator(job, command, caplog):
    class Failing(Adder):
        def train(self, data, step=1):
            raise ValueError

    below, shared = Job(job.store), ("--job=job", "--workers=1")
    flags = f"--store={job.store}", f"--listen={job.address}", "--rounds=1", "--param=step=10"
    first = command("aggregator", *shared, *flags)
    flags = "--name=plant", f"--aggregator={job.address}", f"--listen={below.address}"
    process = command("relay", *shared, *flags)
    assert below.worker("a", Failing).future.exception(PATIENCE_SECONDS)
    process.kill()
    started, _ = relay(job, "plant", 1, listen=below.address, lost_after=1)
    first.wait_for_line("unknown site")
    first.kill()
    # The relay has the training task, and only now is it asked to evaluate round 0.
    aggregator = job.aggregator(workers=1, rounds=1, hyperparameters={"step": 10})
    wait_until(lambda: "rejects the update of 'plant'" in caplog.text)
    assert finish(aggregator, started, below.worker("b")).weights[0][0] == 10


@flat_and_relayed
def test_a_site_without_a_metric_adds_no_weight_to_it(job, is_relayed):
    class Scoring(Adder):
        def evaluate(self, data):
            losses = {1000: [np.nan] * 3, 10: [5, 1, 3], 100: [5, 4, 3]}[len(data)]
            return {"loss": losses[int(self.weights[0][0])]}

    aggregator = job.aggregator(workers=3 - is_relayed, best_metric="min:loss")
    below = relay(job, "plant", 2)[1] if is_relayed else job
    sites = (below, "a", 1000), (below, "b", 10), (job, "f", 100)
    finish(aggregator, *(at.worker(name, Scoring, valid=rows(n)) for at, name, n in sites))
    assert job.checkpoints.load(1).eval_metrics == {"loss": pytest.approx(410 / 110)}
    assert job.checkpoints.load("best").round == 2


@pytest.mark.parametrize("report", [{}, {"num_samples": 0}], ids=["failed", "empty"])
def test_an_update_that_recovers_while_the_uplink_is_down_counts(job, caplog, report):
    class Useless(Adder):
        def train(self, data):
            self.weights[0] += 0 if report else np.nan
            return report

    aggregator = job.aggregator(workers=1, rounds=1, give_up_after=30)
    with Relay(job.address) as link:
        started, below = relay(job, "plant", 1, aggregator=link.address)
        useless = below.worker("a", Useless)
        wait_until(lambda: "plant (rejected" in caplog.text or "plant (no samples" in caplog.text)
        link.target = None
        link.cut()
        recovered = below.worker("b")
        wait_until(lambda: "'b' has trained" in caplog.text)
        link.target = job.address
        assert finish(aggregator, started, useless, recovered).weights[0][0] == 1


@flat_and_relayed
def test_an_empty_site_stays_through_a_round_that_outlasts_give_up_after(job, is_relayed):
    release = threading.Event()

    class Empty(Adder):
        def train(self, data):
            return {"num_samples": 0}

    class Hanging(Adder):
        def train(self, data):
            assert release.wait(PATIENCE_SECONDS)

    aggregator = job.aggregator(workers=3, quorum=1, rounds=1, round_timeout=6)
    wait_until(lambda: is_listening(job.address))
    below = relay(job, "plant", 1, give_up_after=3)[1] if is_relayed else job
    wait_until(lambda: is_listening(below.address))
    empty = below.worker("empty", Empty, settings={"give_up_after": 3})
    others = job.worker("a"), job.worker("b", Hanging)
    assert empty.result().weights[0][0] == 1
    release.set()
    finish(aggregator, *others)


def odd_model():
    return Adder([np.zeros(5, np.float32)])


def with_plant(job, is_relayed, direct, relayed, **settings):
    """Start a one-round job for so many sites. Return it, and the job as its plant sees it."""
    settings |= {"quorum": 1, "rounds": 1}
    if not is_relayed:
        return job.aggregator(workers=direct + relayed, round_timeout=3, **settings), job
    aggregator = job.aggregator(workers=direct + 1, round_timeout=6, **settings)
    return aggregator, relay(job, "plant", relayed, quorum=1, round_timeout=3)[1]


def assert_refused(sites, match):
    for site in sites:
        with pytest.raises(InputError, match=match):
            site.result()


@flat_and_relayed
def test_a_fit_site_takes_part_although_most_of_its_plant_has_another_model(job, is_relayed):
    aggregator, below = with_plant(job, is_relayed, 2, 3)
    fit = job.worker("a"), job.worker("b"), below.worker("d", step=4)
    assert_refused([below.worker(name, odd_model) for name in "xy"], r"has shape \(5,\)")
    assert finish(aggregator, *fit).weights[0].tolist() == [2, 2, 2]


@flat_and_relayed
def test_a_fit_site_is_in_the_schema_although_most_of_its_plant_has_other_columns(job, is_relayed):
    aggregator, below = with_plant(job, is_relayed, 2, 3, standardize=True)
    fit = [job.worker(name, data=table(0)) for name in "ab"]
    fit.append(below.worker("d", data=table(30, "rare")))
    odd = [below.worker(name, data=table(1000, "odd", ("age", "junk"))) for name in "xy"]
    assert_refused(odd, "has the columns 'junk'")
    last = finish(aggregator, *fit)
    schema = open_model(last).schema
    assert (schema.classes, schema.mean, sum(last.workers.values())) == (
        ("ok", "rare"),
        (11.5,),
        12,
    )


@flat_and_relayed
@pytest.mark.parametrize(
    "odd", [{"estimator": odd_model}, {"data": table(0, columns=["junk"])}], ids=["model", "data"]
)
def test_the_sites_of_a_plant_outvote_one_odd_worker(job, is_relayed, odd):
    aggregator, below = with_plant(job, is_relayed, 1, 2)
    fit = [below.worker(name, data=table(0)) for name in "bc"]
    assert_refused([job.worker("a", **{"data": table(0)} | odd)], "cannot join")
    last = finish(aggregator, *fit)
    assert (last.weights[0].shape, open_model(last).schema.columns) == ((3,), ("age",))


@flat_and_relayed
def test_the_first_site_by_name_orders_the_columns(job, is_relayed):
    aggregator, below = with_plant(job, is_relayed, 1, 1)
    first = below.worker("a", data=table(0, columns=["weight", "age"]))
    last = finish(aggregator, first, job.worker("b", data=table(0, columns=["age", "weight"])))
    assert open_model(last).schema.columns == ("weight", "age")


def test_a_plant_without_a_fit_site_adds_nothing_and_its_sites_hear_why(job):
    aggregator = job.aggregator(workers=3, quorum=2, rounds=1, round_timeout=3, standardize=True)
    _, below = relay(job, "plant", 1, give_up_after=5)
    fit = [job.worker(name, data=table(0)) for name in "ab"]
    assert_refused([below.worker("x", data=table(1000, columns=["junk"]))], "lacks the job's")
    assert open_model(finish(aggregator, *fit)).schema.mean == (1.5,)


def test_a_relay_stays_while_the_job_waits_for_its_other_workers(job):
    aggregator = job.aggregator(workers=3, quorum=2, rounds=1, round_timeout=5)
    wait_until(lambda: is_listening(job.address))
    started, below = relay(job, "plant", 1, give_up_after=2)
    assert finish(started, aggregator, below.worker("a"), job.worker("b")) is None
