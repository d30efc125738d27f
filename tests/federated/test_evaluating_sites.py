"""A site with validation data alone scores the job's model, and changes nothing else in the job."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

from sedna_like import Checkpoints, EdgeWorker, simulate
from sedna_like.data import Schema, load
from sedna_like.data.schema.description import Description
from sedna_like.errors import InputError, JobError, SetupError
from sedna_like.federated.edge.outbound_table import field_names, outbound_table
from sedna_like.federated.edge.trainer import LocalTrainer
from sedna_like.federated.logic.relayed import RelayState
from sedna_like.federated.logic.roster import Applicant
from sedna_like.federated.logic.rounds import Task, TaskKind
from sedna_like.federated.logic.state import JobState
from sedna_like.settings.peers import AggregatorSettings, WorkerSettings
from sedna_like.settings.reading import ReadingSettings
from sedna_like.simulation.files import load_parts
from sedna_like.storage.checkpoints import read_history
from sedna_like.storage.records import Contribution, Enrolment
from sedna_like.strategies import Clipped, FedAvg
from sedna_like.weights.layout import Layout
from sedna_like.weights.packing import ModelPacking
from tests.support.jobs import Adder, Job, RelayedJob, Running, finish, rows
from tests.support.processes import COMMAND, ROOT

TRAINERS = {"b": rows(3, 1), "c": rows(3, 2), "d": rows(3, 3)}
LAYOUT = Layout.of(Adder().weights)


def table(ages, labels=("ill", "well"), ward="east"):
    frame = pd.DataFrame({"age": np.repeat(ages, 3), "ward": ward})
    return frame, pd.Series(np.repeat(labels, 3), name="outcome")


def evaluator(job, name="a", data=None, estimator=Adder, **settings):
    worker = EdgeWorker(
        estimator, job=job.name, aggregator=job.workers_address, name=name, **settings
    )
    return Running(worker.run, valid_data=data or rows(3, 100))


class FirstColumn(Adder):
    def evaluate(self, data):
        return {"first": float(np.asarray(data.x)[:, 0].mean()), "level": self.weights[0][0]}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sample_size": 2},
        {"buffer_size": 3},
        {"standardize": True},
        {"strategy": "fedprox"},
        {"secure_aggregation": True, "standardize": True},
        {"site_epsilon": 8, "site_delta": 1e-5, "strategy": Clipped(FedAvg(), 9)},
    ],
    ids=lambda options: " ".join(options),
)
def test_the_job_is_the_same_with_and_without_it(options, tmp_path):
    class Proximal(Adder):
        def train(self, data, proximal_mu=0):
            return super().train(data, step=float(data.x.mean()) + 1)

    if "site_epsilon" in options:
        options = options | {"privacy_key": tmp_path / "key"}
        options["worker_settings"] = {"disclose": ["metrics"]}
    run = partial(simulate, Proximal, TRAINERS, store=tmp_path / "store", rounds=3, **options)
    alone, last = run(job="alone"), run({"a": rows(3, 100)}, job="job")
    np.testing.assert_array_equal(last.weights, alone.weights)
    assert last._schema == alone._schema
    histories = [read_history(tmp_path / "store", job) for job in ("alone", "job")]
    assert [each.workers for each in histories[0]] == [each.workers for each in histories[1]]
    assert list(last.evaluations) == ["a"] and last.eval_metrics["level"] > 50
    assert [site.trains for site in last.record.sites.values()] == [False, True, True, True]


@pytest.mark.parametrize("kind", [Job, RelayedJob])
def test_one_site_trains_although_two_others_only_evaluate(kind, tmp_path):
    job = kind(tmp_path)
    aggregator = job.aggregator(workers=3, standardize=True)
    sites = [evaluator(job, name, table([50, 70]), FirstColumn) for name in "ab"]
    last = finish(aggregator, job.worker("c", FirstColumn, table([10, 30])), *sites)
    assert (sum(last.workers.values()), last.eval_metrics) == (6, {"first": 4, "level": 2})
    assert sites[0].result().rounds_trained == []
    assert not last.record.sites[job.recorded("a")].trains


def beside_a_relay(store):
    """Return one job twice: for the sites that join directly, and for those behind its relay."""
    direct, job = Job(store), RelayedJob(store)
    direct.address = direct.workers_address = job.address
    return direct, job


@pytest.mark.parametrize("options", [{"sample_size": 1}, {}], ids=str)
def test_a_relay_whose_sites_all_only_evaluate_has_no_say(options, tmp_path):
    direct, job = beside_a_relay(tmp_path)
    aggregator = direct.aggregator(standardize=True, rounds=6, **options)
    relay = job.relay(workers=2)
    sites = [evaluator(job, name, table([50, 70], ["ill"] * 2), FirstColumn) for name in "ab"]
    last = finish(aggregator, direct.worker("z", FirstColumn, table([10, 30])), relay, *sites)
    assert last.eval_metrics == {"first": 4, "level": 6}
    assert [each.workers for each in read_history(tmp_path, "job")[1:]] == [{"z": 6}] * 6


def test_sites_that_only_evaluate_behind_a_relay_outvote_no_model(tmp_path):
    direct, job = beside_a_relay(tmp_path)
    running = direct.aggregator(), job.relay(workers=2), direct.worker("z")
    wide = partial(Adder, [np.zeros(9, np.float32)])
    for site in [evaluator(job, name, estimator=wide) for name in "ab"]:
        with pytest.raises(InputError, match="the same estimator"):
            site.result()
    last = finish(*running, *[evaluator(job, name) for name in "ab"])
    assert (last.weights[0].shape, last.eval_metrics) == ((3,), {"level": 102})


def test_a_relay_trains_once_it_has_a_site_that_does(tmp_path):
    direct, job = beside_a_relay(tmp_path)
    late = []

    def add_site(checkpoint):
        if checkpoint.round == 1:
            late.append(job.worker("b"))
        elif "plant" in checkpoint.workers:
            raise RuntimeError("The relay has trained.")

    aggregator = direct.aggregator(rounds=10_000, after_round=add_site)
    running = job.relay(workers=1), evaluator(job), direct.worker("z")
    with pytest.raises(Exception, match="The relay has trained"):
        aggregator.result()
    last = finish(direct.aggregator(rounds=direct.checkpoints.rounds()[-1] + 1), *running, *late)
    assert last.workers == {"plant": 1, "z": 1}


def test_0_rounds_behind_a_relay_take_a_missing_schema_from_its_sites(tmp_path):
    job = RelayedJob(tmp_path)
    aggregator = job.aggregator(workers=1, rounds=0, initial_model=Adder().weights)
    last = finish(aggregator, evaluator(job, "a", table([50, 70]), FirstColumn))
    assert (last.eval_metrics["first"], last.record.label) == (60, ("outcome",))


@pytest.mark.parametrize(("trainers", "rounds"), [(TRAINERS, 2), ({}, 0)])
def test_its_score_is_hidden_in_a_masked_sum(trainers, rounds, tmp_path):
    options = {"rounds": rounds, "initial_model": Adder().weights, "secure_aggregation": True}
    valid = TRAINERS | {"a": rows(3, 10)}
    last = simulate(Adder, trainers, valid, job="job", store=tmp_path, **options)
    assert last.eval_metrics == pytest.approx({"level": rounds + 4})
    assert (last.evaluations["a"].masked, last.evaluations["a"].metrics) == (("level",), {})


def test_it_adds_no_class_or_category_to_the_job(tmp_path):
    for job, odd in enumerate((table([1, 2], ["ill", "dead"]), table([1, 2], ward="west"))):
        with pytest.raises(InputError, match="values that the job's schema lacks"):
            simulate(Adder, [table([1, 2])], {"a": odd}, job=str(job), store=tmp_path)


def ages_file(path, ages):
    path.write_text("age,outcome\n" + "".join(f"{age},1\n" for age in ages))
    return str(path)


def test_its_gaps_do_not_take_its_own_means(tmp_path):
    ages = {"b": [10] * 3, "c": [30] * 3, "a": [50, 60, 70, ""]}
    files = [ages_file(tmp_path / f"{name}.csv", each) for name, each in ages.items()]
    reading = ReadingSettings(label="outcome", missing="mean")
    train, valid = load_parts(
        files[:2], files[2:], reading=reading, partition=None, workers=None, seed=0
    )
    assert valid["a"].x[:, 0].tolist() == [50, 60, 70, 20]
    run = partial(simulate, FirstColumn, train, store=tmp_path, rounds=1)
    own = {"a": load(files[2], label="outcome", missing="mean")}
    with pytest.raises(InputError, match="set `missing` to a number"):
        run(own, job="unscaled")
    # The cell that holds 60 equals the site's mean, but is no gap.
    last = run(own, job="scaled", standardize=True, baselines=True)
    assert last.eval_metrics["first"] == (3 + 4 + 5 + 0) / 4
    assert last.baselines["pooled"]["b"]["first"] == 3


def state_with(enrolled, places=None, **settings):
    state = JobState(AggregatorSettings(job="job", **settings), 0, None)
    state.resume(Schema(), ModelPacking(LAYOUT), enrolled, 0, places)
    state.announce(0, 0, evaluated=True)
    state.advance(0)
    return state


@pytest.mark.parametrize(("evaluators", "workers", "places"), [("", 5, 2), ("xyz", 3, 0)])
def test_its_coming_or_going_leaves_the_quorum_as_it_is(evaluators, workers, places):
    enrolled = dict.fromkeys("abc", Enrolment(False))
    enrolled |= dict.fromkeys(evaluators, Enrolment(True, trains=False))
    state = state_with(enrolled, places, workers=workers)
    assert "needs 2." in state.status(0).summary
    assert set(state.status(0).waiting_for) == set("abc")


def test_a_site_that_comes_back_only_to_evaluate_is_not_waited_for():
    state = state_with(dict.fromkeys("abc", Enrolment(False)), workers=3)
    for name in "ab":
        state.accept(name, state.open_task(name, 1, TaskKind.TRAIN), Contribution(1), 0)
    state.connect("c", Applicant("again", True, Description(), trains=False))
    state.offer_layout("c", LAYOUT)
    assert list(state.advance(1).answers) == ["a", "b"]


def test_a_restarted_relay_needs_no_update_from_it():
    state = RelayState(AggregatorSettings(job="job", workers=2), 0)
    state.admit_sites(Schema(), LAYOUT, 0)
    state.open(Task(TaskKind.TRAIN, 1), 0, is_final=False)
    for name in "ab":
        state.connect(name, Applicant(name, True, Description(), trains=name == "b"))
        state.offer_layout(name, LAYOUT)
    assert state.open_task("a", 1, TaskKind.TRAIN) is None
    state.accept("b", state.open_task("b", 1, TaskKind.TRAIN), Contribution(1), 0)
    assert list(state.advance(1).answers) == ["b"]


def test_a_job_does_not_start_without_enough_sites_that_train(tmp_path):
    state = JobState(AggregatorSettings(job="job", quorum=2), 0, None)
    for name in "ab":
        state.connect(name, Applicant(name, True, Description(), trains=name == "a"))
    assert state.advance(0) is state.schema is None
    assert "training data at 2 or more" in state.status(0).summary
    with pytest.raises(InputError, match=r"1 have training data.*quorum is 2"):
        simulate(Adder, [rows(3)], {"a": rows(3)}, job="job", store=tmp_path, quorum=2)


def test_the_site_itself_sends_no_weights():
    site = LocalTrainer(Adder, WorkerSettings(job="job", name="a"), None, rows(3), {})
    site.build(Schema(), 0)
    for ask in (site.initial_weights, partial(site.train, None)):
        with pytest.raises(SetupError, match="only evaluates"):
            ask()
    rows_of_table = outbound_table(site.policy, site.data, evaluates=True)
    leaving = field_names(row for row in rows_of_table if row.leaves)
    assert not leaving & {"Offer.payload", "Chunk.data", "Answer.sums"}


class WithHead(Adder):
    def __init__(self):
        super().__init__([np.zeros(1), np.zeros(1)])

    def weight_roles(self):
        return ["trainable", "local"]


def test_a_score_that_would_mean_nothing_is_refused(job, tmp_path):
    with pytest.raises(SetupError, match="withholds its metrics"):
        evaluator(job, withhold=["metrics"]).result()
    with pytest.raises(InputError, match="local tensors"):
        simulate(WithHead, TRAINERS, {"a": rows(3)}, job="first", store=tmp_path)
    options = {"store": tmp_path, "rounds": 0, "initial_model": [np.ones(1)]}
    with pytest.raises(InputError, match="local tensors"):
        simulate(WithHead, TRAINERS, TRAINERS, job="second", **options)


def test_a_site_that_comes_after_the_end_is_told_what_to_do(job):
    finish(job.aggregator(workers=1), job.worker("b"))
    serving = job.aggregator(workers=1, lost_after=2)
    with pytest.raises(InputError, match=r"no score .* --rounds 0"):
        evaluator(job).result()
    assert list(serving.result().record.sites) == ["b"]


@pytest.mark.parametrize("kind", [Job, RelayedJob])
def test_0_rounds_validate_a_finished_model_with_its_own_schema(kind, tmp_path):
    trained = simulate(Adder, [table([10, 30])], job="first", store=tmp_path, standardize=True)
    job = kind(tmp_path)
    aggregator = job.aggregator(workers=1, rounds=0, initial_model=f"{tmp_path}/first")
    last = finish(aggregator, evaluator(job, "new", table([50, 70], ["well"] * 2), FirstColumn))
    assert (last.round, last.eval_metrics) == (0, {"first": 4, "level": 10})
    assert last._schema == trained._schema
    assert (last.record.status, last.record.label) == ("finished", ("outcome",))


def test_a_validation_changes_no_class_and_keeps_its_result(tmp_path):
    trained = simulate(Adder, [table([10, 30])], job="first", store=tmp_path, rounds=1)
    run = partial(simulate, FirstColumn, {}, store=tmp_path, rounds=0, initial_model=trained)
    with pytest.raises(InputError, match="schema lacks"):
        run({"new": table([1, 2], ["ill", "dead"])}, job="odd")
    with pytest.raises(InputError, match="Leave out --standardize"):
        run({"new": table([1, 2])}, job="scaled", standardize=True)
    with pytest.raises(InputError, match="other classes"):
        run({"new": table([1, 2])}, job="swapped", classes=["well", "ill"])
    with pytest.raises(InputError, match="other columns"):
        run({"new": table([1, 2])}, job="raw", schema=Schema(classes=("ill", "well")))
    few = {"min_count": 7, "disclose": ["categories"]}
    with pytest.raises(JobError, match=r"No site has evaluated.*holds them all back"):
        run({"new": table([1, 2])}, job="few", worker_settings=few)
    run({"new": table([1, 3])}, job="job")
    with pytest.raises(InputError, match="the validation data"):
        run({"new": table([5, 7])}, job="job")
    assert Checkpoints(tmp_path, "job").load().site_eval_metrics["new"]["first"] == 2


def test_a_validation_without_a_score_does_not_finish(job):
    class Broken(Adder):
        def evaluate(self, data):
            raise ValueError

    with pytest.raises(InputError, match="initial_model"):
        job.aggregator(rounds=0)
    options = {"workers": 1, "rounds": 0, "initial_model": Adder().weights}
    aggregator = job.aggregator(**options)
    with pytest.raises(InputError, match="Give it --valid-data"):
        job.worker("b").result()
    broken = evaluator(job, estimator=Broken, give_up_after=0.1)
    with pytest.raises(JobError, match="No site has evaluated"):
        aggregator.result()
    broken.result()
    assert job.checkpoints.load().record.status == "not finished"
    assert finish(job.aggregator(**options), evaluator(job)).eval_metrics == {"level": 100}


def test_a_job_that_has_trained_is_not_taken_for_a_validation(job):
    options = {"workers": 1, "initial_model": Adder().weights}
    finish(job.aggregator(**options), job.worker("b"))
    with pytest.raises(InputError, match="cannot be a job with 0 rounds"):
        job.aggregator(rounds=0, **options).result()


@pytest.mark.slow
def test_three_hospitals_train_and_a_fourth_validates_by_commands(job, start, tmp_path):
    def run(line):
        return start(*COMMAND, *line.split(), env={"PYTHONPATH": str(ROOT)})

    def worker(job_name, name, flag):
        site = f"--name {name} {flag} {name}.csv --label outcome"
        model = f"--estimator {__file__}:FirstColumn"
        return run(f"worker --job {job_name} --aggregator {job.address} {site} {model}")

    for name in "abcd":
        frame, labels = table([50, 70] if name == "a" else [10, 30])
        frame.assign(outcome=labels).to_csv(tmp_path / f"{name}.csv", index=False)
    aggregator = f"aggregator --listen {job.address} --job"
    study = [run(f"{aggregator} study --workers 4 --rounds 2 --standardize")]
    study += [worker("study", name, "--train-data") for name in "bcd"]
    for process in (*study, worker("study", "a", "--valid-data")):
        process.wait()
    again = run(f"{aggregator} again --workers 1 --rounds 0 --initial-model checkpoints/study")
    for process in (again, worker("again", "a", "--valid-data")):
        process.wait()
    for name, trainers in (("study", "bcd"), ("again", "")):
        last = Checkpoints(tmp_path / "checkpoints", name).load()
        assert list(last.workers) == list(trainers)
        assert last.site_eval_metrics == {"a": {"first": 4, "level": 2}}
        assert list(last.record.code.values()) == [("a", *trainers)]
