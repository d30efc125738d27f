"""Jobs whose sites reach the aggregator through relays."""

import threading

import ml_dtypes
import numpy as np
import pytest

from sedna_like import metrics
from sedna_like.catalog.references import open_model
from sedna_like.cli.commands.history import history
from sedna_like.data import DataSource, Schema
from sedna_like.errors import InputError, JobError
from sedna_like.federated.relay import run_relay
from sedna_like.federated.results import MAX_SAMPLES
from sedna_like.metrics.statistics import MAX_METRICS
from sedna_like.report.page import write_report
from sedna_like.settings.peers import RelaySettings
from sedna_like.storage.checkpoints import read_history
from tests.support.jobs import Adder, Job, Running, finish, rows
from tests.support.private_models import BACKEND, Mean
from tests.support.relay import DOWN, UP, Relay
from tests.support.waiting import PATIENCE_SECONDS, is_listening, wait_until

PLANTS = {"east": "abc", "west": "de"}


class Drifting:
    """Its update follows from its seed, its rows and the model."""

    def __init__(self):
        trainable = np.ones(500, np.float32), np.ones(7, ml_dtypes.bfloat16), np.ones(3)
        self.weights = [*trainable, np.ones(2, np.float32), np.zeros(1, int), np.ones(4)]

    def get_weights(self):
        return self.weights

    def set_weights(self, weights):
        self.weights = weights

    def weight_roles(self):
        return ["trainable"] * 3 + ["statistic", "integer", "frozen"]

    def train(self, data, seed, rate, proximal_mu=0):
        random = np.random.default_rng(seed)
        for tensor in self.weights[:3]:
            tensor += (rate * (random.normal(size=tensor.shape) + data.x.mean())).astype(
                tensor.dtype
            )
        self.weights[3] *= np.float32(1e-4 * len(data))
        self.weights[4] += len(data)
        return {"rows": len(data)}

    def evaluate(self, data):
        return {"auc": metrics.roc_auc(data.y == 0, 1 / (1 + np.exp(-data.x[:, 0])))}


def table(name):
    """Each site has a class and a ward of its own."""
    random, count = np.random.default_rng(ord(name)), 7 * (ord(name) - 95)
    x = np.c_[random.normal(ord(name), 2, count), np.zeros(count)]
    y = random.choice(["a", name], count)
    return DataSource(x, y, columns=["age", "ward"], categories={"ward": [f"ward-{name}"]})


def relay(job, name, workers, **settings):
    """Start a relay. Return it, and the job as its sites see it."""
    below = Job(job.store, job.name)
    addresses = {"aggregator": job.address, "listen": below.address, "give_up_after": 60}
    given = RelaySettings(job=job.name, name=name, workers=workers, **addresses | settings)
    return Running(run_relay, given), below


def run(job, plants, **settings):
    defaults = {"rounds": 3, "standardize": True, "seed": 5, "hyperparameters": {"rate": 1e-2}}
    running = [job.aggregator(workers=len(plants), **defaults | settings)]
    for plant, sites in plants.items():
        below = job
        if sites != plant:
            started, below = relay(job, plant, len(sites))
            running.append(started)
        running += [below.worker(name, Drifting, table(name), table(name)) for name in sites]
    last = finish(*running)
    for tensor, held in zip(last.weights, running[-1].result().weights, strict=True):
        assert tensor.tobytes() == held.tobytes()
    return last


@pytest.mark.parametrize("strategy", ["fedavg", "fedadam", "fedprox"])
def test_it_equals_the_flat_job(tmp_path, strategy):
    flat = run(Job(tmp_path, "flat"), {name: name for name in "abcdef"}, strategy=strategy)
    tiered = run(Job(tmp_path, "tiered"), {"f": "f", **PLANTS}, strategy=strategy)
    for expected, actual in zip(flat.weights, tiered.weights, strict=True):
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=2e-7)
    assert tiered.workers == {"east": 63, "west": 77, "f": 49}
    assert tiered.eval_metrics == pytest.approx(flat.eval_metrics)
    assert tiered.train_metrics == pytest.approx(flat.train_metrics)
    assert "auc" not in tiered.eval_means_of_sites
    ours, theirs = open_model(tiered).schema, open_model(flat).schema
    assert (ours.classes, ours.categories) == (theirs.classes, theirs.categories)
    assert ours.mean + ours.deviation == pytest.approx(theirs.mean + theirs.deviation, rel=1e-12)


def test_a_relays_mean_of_its_sites_is_marked(tmp_path, capsys):
    last = run(Job(tmp_path, "job"), {"f": "f", "west": "de"}, rounds=1)
    assert (last.updates["west"].means_of_sites, last.updates["f"].means_of_sites) == (
        ("rows",),
        (),
    )
    assert last.evaluations["west"].means_of_sites == ()
    history(job="job", store=str(tmp_path))
    by_site = capsys.readouterr().out.partition("Site in round 1")[2]
    assert ("rows 38.82*" in by_site, by_site.count("*")) == (True, 1)
    write_report(tmp_path, "job", output=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert ">38.82 (mean of sites)<" in page
    assert ">49<" in page


@pytest.mark.parametrize("compression", ["int8", "strong"])
def test_it_goes_with_compression(tmp_path, compression):
    plain = run(Job(tmp_path, "plain"), PLANTS).weights[0]
    compressed = run(Job(tmp_path, "compressed"), PLANTS, compression=compression).weights[0]
    assert 0 < (compressed - plain).std() < (plain - 1).std()
    assert read_history(tmp_path, "compressed")[-1].updates["east"].uploaded_bytes < 1000


def test_the_uplink_carries_one_model_each_way_for_all_sites(job):
    size, rounds = 2_000_000, 3
    aggregator = job.aggregator(workers=1, rounds=rounds, initial_model=[np.zeros(size // 4, "f")])
    with Relay(job.address) as uplink:
        started, below = relay(job, "plant", 6, aggregator=uplink.address)
        sites = [
            below.worker(n, Adder([np.zeros(size // 4, "f")]), valid=rows(1)) for n in "abcdef"
        ]
        assert finish(aggregator, started, *sites).weights[0][0] == rounds
    assert uplink.carried[UP] == pytest.approx(rounds * size, rel=0.01)
    assert uplink.carried[DOWN] == pytest.approx((rounds + 1) * size, rel=0.01)


@pytest.mark.parametrize(
    "settings", [{"strategy": "median"}, {"secure_aggregation": True}, {"buffer_size": 2}], ids=str
)
def test_a_job_that_needs_each_site_refuses_a_relay(job, settings):
    aggregator = job.aggregator(workers=3, give_up_after=2, **settings)
    started, below = relay(job, "plant", 1)
    below.worker("a", settings={"give_up_after": 1})
    with pytest.raises(InputError, match=r"cannot have both .*a relay"):
        started.result()
    assert aggregator.future.exception()


def test_sites_that_fail_cost_the_relay_its_round(job):
    class Failing(Adder):
        def train(self, data, round_number):
            self.weights[0] += np.nan if round_number == 1 else 1

    aggregator = job.aggregator(quorum=1)
    started, below = relay(job, "plant", 1)
    finish(aggregator, started, job.worker("a"), below.worker("b", Failing))
    assert "b (rejected: tensor 0 holds NaN" in job.checkpoints.load(1).rejected["plant"]
    assert job.checkpoints.load(2).workers == {"a": 1, "plant": 1}


def test_a_relay_stays_however_often_its_sites_fall_short(job):
    class Idle(Adder):
        def train(self, data, round_number):
            self.weights[0] += np.nan if round_number < 5 else 1
            return {"num_samples": int(round_number != 5)}

    aggregator = job.aggregator(quorum=1, rounds=6)
    started, below = relay(job, "plant", 1)
    finish(aggregator, started, job.worker("a"), below.worker("b", Idle))
    counts = [entry.workers.get("plant") for entry in read_history(job.store, "job")[1:]]
    assert counts == [None, None, None, None, 0, 1]


def test_a_hung_site_delays_a_round_by_one_timeout_although_it_evaluates_too(job):
    release = threading.Event()

    class Hanging(Adder):
        def evaluate(self, data):
            assert release.wait(PATIENCE_SECONDS)

    aggregator = job.aggregator(workers=1, rounds=1)
    started, below = relay(job, "plant", 2, quorum=1, round_timeout=3)
    sites = below.worker("a", valid=rows(1)), below.worker("b", Hanging, valid=rows(1))
    wait_until(lambda: 1 in job.checkpoints.rounds())
    release.set()
    finish(aggregator, started, *sites)
    first = job.checkpoints.load(1)
    assert first.absent == {"plant/b": "no answer by round_timeout"}
    assert first.updates["plant"].seconds < 2 * 3


def test_one_sites_absurd_count_and_metrics_do_not_cost_the_plant_its_round(job):
    class Absurd(Adder):
        def train(self, data):
            return {"num_samples": MAX_SAMPLES} | {f"m{n}": 1 for n in range(MAX_METRICS)}

    aggregator = job.aggregator(workers=1, rounds=1)
    started, below = relay(job, "plant", 3)
    sites = below.worker("a"), below.worker("b"), below.worker("c", Absurd)
    last = finish(aggregator, started, *sites)
    assert (last.workers, last.train_metrics["step"]) == ({"plant": MAX_SAMPLES}, 1)


@pytest.mark.slow
def test_a_relay_that_is_killed_at_the_end_still_gives_the_last_site_its_model(
    job, command, tmp_path
):
    release, below = threading.Event(), Job(job.store)

    class Slow(Adder):
        def set_weights(self, weights):
            assert weights[0][0] < 2 or release.wait(PATIENCE_SECONDS)
            self.weights = weights

    flags = "--job=job", "--name=plant", f"--aggregator={job.address}", f"--listen={below.address}"
    aggregator, process = job.aggregator(workers=1), command("relay", *flags)
    first, last = below.worker("a"), below.worker("b", Slow)
    first.result()
    process.kill()
    process = command("relay", *flags, "--lost-after=10")
    process.wait_for_line("'b' has connected")
    release.set()
    assert finish(last, aggregator).weights[0][0] == 2
    process.wait()


def test_a_relay_follows_an_aggregator_that_starts_again_before_round_0(job, caplog):
    release = threading.Event()

    def slow_to_build():
        assert release.wait(PATIENCE_SECONDS)
        return Adder()

    first = job.aggregator(round_timeout=1, give_up_after=3)
    wait_until(lambda: is_listening(job.address))
    started, below = relay(job, "plant", 1)
    running = (
        started,
        below.worker("a", data=table("a")),
        # The Keras backend would keep every other worker in this process from building meanwhile.
        job.worker("b", slow_to_build, table("b"), settings={"backend": "numpy"}),
    )
    with pytest.raises(JobError, match="gave up"):
        first.result()
    assert "'plant' has joined" in caplog.text
    release.set()
    last = finish(job.aggregator(standardize=True), *running)
    assert (last.workers, len(open_model(last).schema.mean)) == ({"b": 21, "plant": 14}, 2)


def test_sites_hear_through_their_relay_that_the_job_cannot_start(job):
    aggregator = job.aggregator(workers=1, initial_model=[np.zeros(9, np.float32)])
    started, below = relay(job, "plant", 1)
    for each in (below.worker("a"), started, aggregator):
        with pytest.raises((JobError, InputError), match="initial_model fits no worker"):
            each.result()


def test_a_plant_that_cannot_give_a_starting_model_yields_to_the_next_worker(job):
    aggregator = job.aggregator()
    started, below = relay(job, "a-plant", 1)
    broken = below.worker("a", Adder([np.full(3, np.nan, np.float32)]))
    assert finish(aggregator, started, broken, job.worker("b")).workers == {"a-plant": 1, "b": 1}
    assert job.checkpoints.load(0).workers == {"b": 0}


def test_private_sites_plan_for_the_jobs_rounds(job, tmp_path):
    aggregator = job.aggregator(workers=1)
    started, below = relay(job, "plant", 2)
    private = {"delta": 1e-5, "backend": BACKEND}
    sites = [
        below.worker(name, Mean, rows(9), None, private | {"epsilon": e, "ledger": tmp_path / name})
        for name, e in (("a", 1), ("b", 2))
    ]
    finish(aggregator, started, *sites)
    spent = read_history(job.store, job.name)[-1].updates["plant"].privacy
    assert spent.epsilon == pytest.approx(2, abs=0.01)


@pytest.mark.slow
def test_kills_cost_only_time_with_tls_on_both_sides(tmp_path, command):
    expected = run(Job(tmp_path, "calm"), {"east": "abc"}, rounds=60)
    for folder, names in (("top", ["east"]), ("plant", "abc")):
        flags = [f"--worker={name}" for name in names]
        command("certs", "--job=job", "--host=127.0.0.1", f"--folder={folder}", *flags).wait()
    job, below = Job(tmp_path), Job(tmp_path)
    settings = {"standardize": True, "seed": 5, "hyperparameters": {"rate": 1e-2}}
    aggregator = job.aggregator(
        workers=1, rounds=60, tls_dir=tmp_path / "top/aggregator", **settings
    )
    sites = [
        below.worker(n, Drifting, table(n), table(n), {"tls_dir": tmp_path / "plant/workers" / n})
        for n in "abc"
    ]
    flags = "--job=job", "--workers=3", f"--aggregator={job.address}", f"--listen={below.address}"
    flags += "--tls-dir=top/workers/east", "--listen-tls-dir=plant/aggregator"
    for round in (0, 3, 7):
        process = command("relay", *flags)
        wait_until(lambda least=round: max(job.checkpoints.rounds(), default=-1) >= least)
        process.kill()
    assert not aggregator.future.done()
    command("relay", *flags).wait()
    last = finish(aggregator, *sites)
    assert [w.tobytes() for w in last.weights] == [w.tobytes() for w in expected.weights]


def test_a_relayed_site_refuses_a_rare_value_that_a_declared_schema_lacks(job):
    def wards(*texts):
        x = np.array([[0.0]] * 3 + [[len(texts) - 1]])
        return DataSource(x, np.zeros(4), columns=["ward"], categories={"ward": texts})

    schema = Schema(columns=("ward",), categories={"ward": ("icu",)})
    aggregator = job.aggregator(workers=1, rounds=1, schema=schema)
    running, below = relay(job, "east", 1)
    with pytest.raises(InputError, match="holds 'attic'"):
        below.worker("a", data=wards("icu", "attic"), settings={"min_count": None}).result()
    finish(aggregator, running, below.worker("b", data=wards("icu")))
