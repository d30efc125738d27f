"""Whole analyses over real connections: who may join, what is stored, and restarts."""

import io
import json
import shutil
from dataclasses import dataclass

import msgspec
import numpy as np
import pandas as pd
import pytest

from sedna_like import Aggregator, Checkpoints, simulate
from sedna_like.analyses import BoostedTrees
from sedna_like.data import Schema, load
from sedna_like.errors import EstimatorError, InputError, JobError
from sedna_like.federated.status import read_status
from sedna_like.settings.reading import ReadingSettings
from sedna_like.simulation.files import load_parts
from sedna_like.storage.analysis_record import StoredTable, stored_table
from tests.analyses.driver import run
from tests.support.analyses import MEANS, SITES, Ladder, Mean, table
from tests.support.jobs import Adder, RelayedJob, finish
from tests.support.processes import ROOT
from tests.support.relay import UP, Relay
from tests.support.tls import Folders
from tests.support.waiting import free_address, is_listening, wait_until

LADDER = Ladder()
LABELLED = {name: (frame, frame["age"].rename("outcome")) for name, frame in SITES.items()}


def centre(job, analysis=LADDER, **settings):
    return job.aggregator(**{"analysis": analysis, "rounds": 0, "workers": 3} | settings)


def site(job, name, analysis=LADDER, data=None, valid=None, **settings):
    return job.worker(name, analysis, SITES[name] if data is None else data, valid, settings)


@pytest.fixture
def simulated(tmp_path):
    return lambda *given, **settings: simulate(*given, job="job", store=tmp_path / "s", **settings)


@pytest.mark.parametrize(("sites", "is_masked"), [(1, False), (2, False), (3, True), (40, True)])
def test_the_result_is_that_of_the_pooled_rows(simulated, sites, is_masked):
    parts = [table(*ages) for ages in np.array_split(np.tile([11, 12, 13], 40), sites)]
    last = simulated(Ladder(width=40_000 if sites == 3 else 1), parts)
    assert last.table["mean"].tolist() == MEANS
    assert last.settings["secure_aggregation"] is last._analysis.is_masked is is_masked


def test_an_answer_may_be_larger_than_a_message(simulated):
    assert simulated(Ladder(1, width=1_200_000), SITES).table["mean"].tolist() == MEANS[:1]


def test_signed_sites_log_each_query_and_only_the_result_is_stored(job, tmp_path):
    folders, log = Folders(tmp_path / "certs"), tmp_path / "audit.jsonl"
    tls = {name: {"tls_dir": folders.worker(name)} for name in "abc"}
    last = finish(
        centre(job, tls_dir=folders.aggregator("127.0.0.1")),
        site(job, "a", audit_log=log, **tls["a"]),
        site(job, "b", min_count=25, **tls["b"]),
        site(job, "c", **tls["c"]),
    )
    assert (last.table["mean"].tolist(), last.notes) == (MEANS, {"min_count": 25})
    assert last.record.status == "finished"
    assert list(last.record.sites) == ["a", "b", "c"]
    pd.testing.assert_frame_equal(job.checkpoints.load().table, last.table)
    entries = [json.loads(line) for line in log.read_text().splitlines()]
    asked = [e["received"]["query"]["request"] for e in entries if "query" in e.get("received", {})]
    # Two queries agree on the keys, and then each exchange takes one.
    assert [each.get("requests") for each in asked] == [None, None, [1], [6], [5]]
    stored = {path.parent.name: path for path in job.store.rglob("*") if path.is_file()}
    assert stored.keys() == {"objects", "record", "rounds"}
    assert "130" not in json.dumps(json.loads(stored["rounds"].read_text())["analysis"])


@pytest.mark.parametrize("evaluators", ["a", "abc", "abd"])
def test_a_model_is_stored_and_evaluated_on_all_validation_rows(simulated, evaluators):
    valid = {name: LABELLED.get(name, LABELLED["c"]) for name in evaluators}
    last = simulated(Mean(), LABELLED, valid)
    errors = np.concatenate([labels for _, labels in valid.values()]) - 12
    assert (last.names, last.weights) == (["mean"], [12])
    assert last.eval_metrics["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert bool(last.site_eval_metrics["a"]) is (evaluators == "a")


def test_two_sites_with_rows_and_one_that_only_evaluates(simulated):
    last = simulated(Mean(), {n: LABELLED[n] for n in "ac"}, {"b": LABELLED["b"]})
    assert last._analysis.sites == ("a", "c")
    assert last.weights == [20 / 6]


def test_a_finished_simulation_gives_its_result_again_and_is_never_replaced(simulated):
    first = simulated(LADDER, SITES)
    assert simulated(LADDER, SITES).closed_at == first.closed_at
    with pytest.raises(InputError, match="differs from this one"):
        simulated(Ladder(rungs=2), SITES)


def test_a_stored_result_is_not_given_for_rows_that_differ_only_beyond_float32(simulated, tmp_path):
    def run_on(age):
        (tmp_path / "rows.csv").write_text(f"age\n1.1\n2.1\n{age}")
        return simulated(LADDER, [load(tmp_path / "rows.csv")])

    assert run_on("3.1").closed_at == run_on("3.1").closed_at
    with pytest.raises(InputError, match="differs from this one in: the training data"):
        run_on("3.10000001")


@pytest.mark.parametrize("valid", ["x,y,z,site\n1,2,0,a", "x,y\n1,2"])
def test_the_column_of_sites_need_not_be_among_the_features(tmp_path, valid):
    (tmp_path / "train.csv").write_text("x,y,z,site\n1,2,0,a\n3,4,0,b\n5,6,0,b")
    (tmp_path / "valid.csv").write_text(valid)
    files = [f"{tmp_path}/train.csv"], [f"{tmp_path}/valid.csv"]
    reading = ReadingSettings(label="y", features=("x",))
    sites, _ = load_parts(*files, reading=reading, partition="column:site", workers=None, seed=0)
    found = {name: (each.columns, len(each)) for name, each in sites.items()}
    assert found == {"a": (("x",), 1), "b": (("x",), 2)}


def test_a_stored_job_resumes_only_as_what_it_is(job):
    finish(centre(job), *(site(job, name) for name in "abc"))
    for other in (centre(job, Ladder(rungs=2), listen=free_address()), job.aggregator(workers=3)):
        with pytest.raises(InputError, match=r"holds the analysis Ladder\(rungs=3"):
            other.result()


def test_a_result_whose_evaluation_was_lost_is_evaluated_and_not_computed_again(job, tmp_path):
    def run_job(**settings):
        sites = [site(job, n, Mean(), LABELLED[n], LABELLED[n], **settings) for n in "abc"]
        return finish(centre(job, Mean()), *sites)

    first, log = run_job(), tmp_path / "audit.jsonl"
    shutil.rmtree(job.store / "job" / "evaluations")
    second = run_job(audit_log=log)
    assert (second.closed_at, second.eval_metrics) == (first.closed_at, first.eval_metrics)
    assert "rmse" in second.eval_metrics
    assert '"query"' not in log.read_text()


def test_workers_that_cannot_take_part_are_refused_and_the_job_waits_for_others(job):
    running = centre(job)
    with pytest.raises(InputError, match=r"names Ladder\(rungs=2.*the job is Ladder\(rungs=3"):
        site(job, "a", Ladder(rungs=2)).result()
    with pytest.raises(InputError, match="names no analysis"):
        job.worker("a", Adder).result()
    sites = [site(job, "a"), site(job, "b")]
    with pytest.raises(InputError, match="lacks the job's columns 'age'"):
        site(job, "c", data=pd.DataFrame({"years": [1.0]})).result()
    wait_until(lambda: "lacks the job's columns" in read_status(job.address).summary)
    assert finish(running, *sites, site(job, "c")).table["mean"].tolist() == MEANS


def test_an_analysis_does_not_join_a_training_job(job):
    running = job.aggregator(workers=1)
    with pytest.raises(InputError, match="names an analysis, but the job trains"):
        site(job, "a").result()
    finish(running, job.worker("a"))


def test_a_relay_is_refused(tmp_path):
    job = RelayedJob(tmp_path / "store")
    running = super(RelayedJob, job).aggregator(analysis=LADDER, rounds=0, workers=3)
    with pytest.raises(InputError, match="it is a relay"):
        job.relay().result()
    job.workers_address = job.address
    finish(running, *(site(job, name) for name in "abc"))


def test_each_of_two_sites_must_disclose_its_sums(job):
    running, shown = centre(job, workers=2), {"disclose": ["statistics"]}
    with pytest.raises(InputError, match=r"no mask can hide.*--disclose statistics"):
        site(job, "a").result()
    finish(running, site(job, "a", **shown), site(job, "b", **shown))


def test_a_site_whose_metrics_no_mask_could_hide_is_refused_before_any_sum(job, default_state_dir):
    running = centre(job, Mean())
    sites = [site(job, name, Mean(), LABELLED[name]) for name in "bc"]
    with pytest.raises(InputError, match="no masked sum can hide this site's metrics"):
        site(job, "a", Mean(), LABELLED["a"], LABELLED["a"]).result()
    assert not any(path.read_bytes() for path in default_state_dir.glob("_analyses/*/queries"))
    finish(running, *sites, site(job, "a", Mean(), LABELLED["a"]))


def test_no_timeout_lets_an_analysis_go_on_without_a_site(job):
    running = centre(job, workers=4, round_timeout=0.05, give_up_after=1)
    sites = [site(job, name, give_up_after=0.5) for name in "abc"]
    for each in (running, *sites):
        with pytest.raises(JobError):
            each.result()
    assert "Waiting for 4 workers" in str(running.future.exception())
    assert job.checkpoints.rounds() == []


@dataclass(frozen=True)
class Faulty(Ladder):
    fault: str = ""

    def sums(self, rows, request):
        return super().sums(rows, request) if self.fault != "site" else 1 / 0

    def steps(self, schema, min_count):
        for _ in range(4 if self.fault == "endless" else 1):
            yield 1
        if self.fault == "data":
            raise InputError("The classes are separated.")
        return {"centre": lambda: 1 / 0, "table": lambda: self.Result([1])}.get(self.fault, list)()


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("site", EstimatorError, "ZeroDivisionError at a site"),
        ("centre", EstimatorError, "ZeroDivisionError at the aggregator"),
        ("data", InputError, "The classes are separated"),
        ("endless", InputError, "more queries than its max_queries"),
        ("table", InputError, "must be a DataFrame"),
        ("result", InputError, "must end with"),
    ],
)
def test_a_faulty_analysis_is_named_and_stores_nothing(simulated, tmp_path, fault, error, message):
    with pytest.raises(error, match=message):
        simulated(Faulty(fault=fault), SITES)
    assert Checkpoints(tmp_path / "s", "job").rounds() == []


@pytest.mark.parametrize(
    "setting",
    [
        {"rounds": 5},
        {"quorum": 3},
        {"sample_size": 3},
        {"buffer_size": 3},
        {"standardize": True},
        {"strategy": "fedadam"},
        {"compression": "int8"},
        {"initial_model": [np.zeros(2)]},
        {"site_epsilon": 1},
        {"best_metric": "min:loss"},
    ],
)
def test_a_setting_of_training_is_refused_by_name(setting):
    with pytest.raises(InputError, match=f"takes no {min(setting)}"):
        Aggregator(job="job", analysis="describe", workers=3, **setting)


def test_a_scaling_is_refused_since_a_model_would_not_have_it(simulated):
    with pytest.raises(InputError, match="schema has a scaling"):
        simulated(LADDER, SITES, schema=Schema(columns=("age",), mean=(1.0,), deviation=(2.0,)))


def test_a_table_is_stored_with_its_types_gaps_and_index():
    index = pd.MultiIndex.from_tuples([("007", 0.5), ("all", np.inf)], names=["ward", None])
    frame = pd.DataFrame(
        {"n": [2**60 + 1, 0], "p": [np.nan, -np.inf], "some": pd.array([None, 3], "Int64")}, index
    ).assign(text=["inf", "NA"], third=1 / 3)
    content = msgspec.json.encode(stored_table(frame))
    restored = msgspec.json.decode(content, type=StoredTable).frame()
    pd.testing.assert_frame_equal(restored, frame, check_exact=True)


@pytest.mark.slow
def test_trees_are_the_same_bytes_over_a_link_that_breaks_and_corrupts(job):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(900, 6)), columns=list("uvwxyz"))
    labels = (frame["u"] * frame["v"] + random.normal(size=900) > 0).astype(int)
    parts = {name: (frame[at::3], labels[at::3]) for at, name in enumerate("abc")}
    trees = BoostedTrees(trees=12, depth=4)
    with Relay(job.address, cut_every=300_000) as link:
        link.corrupt(UP, after=150_000)
        last = finish(
            centre(job, trees),
            site(job, "a", trees, parts["a"], aggregator=link.address),
            *(site(job, name, trees, parts[name]) for name in "bc"),
        )
    assert link.cuts >= 1 and link.corruptions == 1
    calm = run(trees, list(parts.values())).tensors
    assert [each.tobytes() for each in last.weights] == [each.tobytes() for each in calm.values()]


@pytest.mark.slow
@pytest.mark.parametrize("width", [200_000, 300_000], ids=["in one message", "in chunks"])
def test_a_slow_answer_outlasts_the_keep_alive(job, monkeypatch, width):
    monkeypatch.setattr("sedna_like.transport.endpoints.KEEPALIVE_SECONDS", 1.0)
    ladder = Ladder(1, width)
    with Relay(job.address, bytes_per_second=300_000) as link:
        running = centre(job, ladder, workers=1)
        wait_until(lambda: is_listening(job.address))
        finish(running, site(job, "a", ladder, aggregator=link.address, disclose=["statistics"]))
    assert link.connections == 1


@pytest.mark.slow
def test_killed_processes_resume_to_the_same_table(command, tmp_path):
    address, hold = free_address(), tmp_path / "hold"
    named = ["--job", "job", "--analysis", f"{ROOT}/tests/support/analyses.py:Ladder"]
    for name, frame in (SITES | {"other": table(7, 8, 9)}).items():
        frame.to_csv(tmp_path / f"{name}.csv", index=False)

    def aggregator():
        return command(
            "aggregator", *named, "--workers=3", "--listen", address, env={"HOLD": str(hold)}
        )

    def worker(name, data=None):
        flags = "--name", name, "--train-data", f"{data or name}.csv", "--aggregator", address
        return command("worker", *named, *flags)

    def hold_at(rung):
        hold.write_text(str(rung))
        wait_until(hold.with_suffix(".reached").exists)

    hold.write_text("1")
    first, workers = aggregator(), {name: worker(name) for name in "abc"}
    hold_at(1)
    first.kill()
    hold.with_suffix(".reached").unlink()
    second = aggregator()
    hold_at(1)
    workers["b"].kill()
    hold.unlink()
    wait_until(lambda: read_status(address).waiting_for == {"b": "disconnected"})
    assert "begun with other sites" in worker("other").wait(2)
    assert "have changed since the analysis began" in worker("b", "other").wait(2)
    workers["b"] = worker("b")
    assert "Stored the result, after 3 queries" in second.wait()
    for each in workers.values():
        each.wait()
    assert Checkpoints(tmp_path / "checkpoints", "job").load().table["mean"].tolist() == MEANS


@pytest.mark.slow
def test_the_commands_print_the_table_and_keep_text_as_text(command, tmp_path):
    names = ["007", "=1+1", "a\x1b[31m,b"]
    pd.DataFrame({name: [0.5, 1.5, 2.5] * 3 for name in names}).to_csv(
        tmp_path / "rows.csv", index=False
    )
    flags = "--job=k", "--analysis", f"{ROOT}/examples/kmeans/kmeans.py:KMeans"
    more = "--param=clusters=1", "--train-data=rows.csv", "--workers=3", "--processes=2"
    assert "1.5" in command("simulate", *flags, *more).wait()
    shown = command("history", "--job=k").wait()
    assert "KMeans(clusters=1, iterations=20), from 21 queries for masked sums" in shown
    assert "\x1b" not in shown
    text = command("history", "--job=k", "--csv").wait()
    assert text.startswith('"cluster","007","\'=1+1",')
    assert pd.read_csv(io.StringIO(text)).to_numpy().tolist() == [[0, 1.5, 1.5, 1.5, 9]]
    (entry,) = json.loads(command("history", "--job=k", "--json").wait())
    assert entry["table"][0]["=1+1"] == 1.5
    assert entry["analysis"]["settings"] == {"clusters": 1, "iterations": 20}
