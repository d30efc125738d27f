"""A site decides what leaves it."""

import json

import numpy as np
import pandas as pd
import pytest

from sedna_like import EdgeWorker, metrics, simulate
from sedna_like.data import DataSource, Schema, load
from sedna_like.errors import EstimatorError, InputError, JobError, SetupError, blame
from sedna_like.settings.policy import PolicySettings, SitePolicy
from tests.support.jobs import Adder, finish, rows
from tests.support.schemas import settled
from tests.support.waiting import wait_until


def table(folder, name, lines, header="ward,age,y", **options):
    (folder / f"{name}.csv").write_text("\n".join([header, *lines]))
    return load(folder / f"{name}.csv", label="y", **options)


def visits(folder, **options):
    lines = [f"person{i % 30},{i % 7},{'yes' if i % 2 else 'no'}" for i in range(90)]
    return table(folder, "visits", lines, "patient,age,y", **options)


class Looking(Adder):
    """Keeps the rows that it is given."""

    def train(self, data):
        self.data = data
        return {"loss": 0.5}


def test_a_dataframes_column_of_names_or_dates_stops_the_worker_before_it_connects(job):
    names = [f"person{i % 30}" for i in range(90)]
    for cells in (names, pd.to_datetime(["2024-05-01"] * 90)):
        with pytest.raises(InputError, match=r"frame.drop\(columns=\['patient'\]\)"):
            job.worker("a", data=(pd.DataFrame({"patient": cells}), np.zeros(90))).result()


def test_a_column_that_is_named_in_categories_may_leave(tmp_path):
    frame = pd.DataFrame({"patient": [f"person{i % 30}" for i in range(90)]})
    named = DataSource(frame, np.zeros(90), categories={"patient": ()})
    for job, data in {"file": visits(tmp_path, categories="patient"), "frame": named}.items():
        policy = {"min_count": 3}
        last = simulate(Adder, [data], job=job, store=tmp_path, rounds=1, worker_settings=policy)
        assert len(last._schema["categories"]["patient"]) == 30


def test_min_count_holds_back_rare_texts_and_the_site_still_trains(job, tmp_path):
    common = ["east,1,yes"] * 3 + ["west,2,no"] * 3
    ours = table(tmp_path, "a", [*common, "attic,3,yes", "north,4,no", "east,5,rare"])
    theirs = table(tmp_path, "b", common + ["north,4,no"] * 3)
    # The same rows once more, for validation, must not count twice.
    worker = job.worker("a", Looking, ours, ours, settings={"min_count": 2})
    last = finish(job.aggregator(), worker, job.worker("b", data=theirs))
    assert last._schema["categories"] == {"ward": ("east", "north", "west")}
    assert (last._schema["classes"], last.workers) == (("no", "yes"), {"a": 9, "b": 9})
    seen = worker.result().data
    assert len(seen) == 8
    assert seen.x[-2:].tolist() == [[0, 0, 0, 3], [0, 1, 0, 4]]
    assert seen.columns == ("ward=east", "ward=north", "ward=west", "age")


def test_a_site_that_withholds_its_classes_needs_them_from_the_aggregator(tmp_path):
    data, policy = table(tmp_path, "a", ["east,1,yes", "west,2,no"]), {"withhold": ["categories"]}
    options = {"job": "job", "store": tmp_path, "rounds": 1, "worker_settings": policy}
    with pytest.raises(InputError, match="holds back its classes, and the job has none"):
        simulate(Adder, [data], **options)
    with pytest.raises(InputError, match="withholds the values of column 'ward', and the job"):
        simulate(Adder, [data], classes=["no", "yes"], **options)
    wards = {"ward": ("east", "west")}
    schema = Schema(columns=("ward", "age"), categories=wards, classes=("no", "yes"))
    assert simulate(Adder, [data], schema=schema, **options).workers == {"worker-1": 2}


@pytest.mark.parametrize("policy", [{"withhold": ["statistics", "metrics"]}, {"min_count": 3}])
def test_statistics_and_metrics_stay_and_the_job_goes_on_without_them(job, policy):
    small = job.worker("a", data=rows(2, 100), valid=rows(2, 100), settings=policy, step=7)
    large = job.worker("b", data=(np.array([[1.0], [5]]), np.zeros(2)), step=1)
    last = finish(job.aggregator(standardize=True, rounds=1), small, large)
    assert (last._schema["mean"], last._schema["deviation"]) == ((3,), (2,))
    assert (last.train_metrics, last.eval_metrics, last.weights[0][0]) == ({"step": 1}, {}, 4)


def test_a_job_cannot_standardise_if_all_withhold_their_statistics(tmp_path):
    policy = {"withhold": "statistics"}
    with pytest.raises(InputError, match="no site has sent its columns' statistics"):
        simulate(
            Adder, [rows(2)], job="j", store=tmp_path, standardize=True, worker_settings=policy
        )


@pytest.mark.parametrize(
    "policy", [{"withhold": ["categories"]}, {"min_count": 5}, {"disclose": "errors"}]
)
def test_no_marker_in_a_cell_or_an_exception_leaves(job, tmp_path, policy, caplog, monkeypatch):
    from sedna_like.federated.cloud import service

    class Quoting(Adder):
        def train(self, data):
            raise KeyError("MARKER in train")

        def evaluate(self, data):
            raise InputError("MARKER in evaluate")

    wire, parse = [], service.parse
    monkeypatch.setattr(service, "parse", lambda kind, raw: wire.append(raw) or parse(kind, raw))
    common = ["east,1,yes"] * 5 + ["west,2,no"] * 5
    marked = table(tmp_path, "a", [*common, "MARKER cell,3,yes", "east,4,MARKER class"])
    aggregator = job.aggregator(quorum=1, rounds=3)
    worker = job.worker("a", Quoting, marked, marked, settings=policy)
    finish(aggregator, job.worker("b", data=table(tmp_path, "b", common)))
    with pytest.raises(EstimatorError, match="MARKER in train"):
        worker.result()
    stored = b"".join(path.read_bytes() for path in job.store.rglob("*.json"))
    logged = "".join(r.getMessage() for r in caplog.records if ".cloud." in r.name).encode()
    for outside in (b"".join(wire), stored, logged):
        assert b"KeyError" in outside
        assert (b"MARKER" in outside) == ("disclose" in policy)


@pytest.mark.parametrize(("locked", "step", "said"), [(False, 5, "overrides"), (True, 2, "keeps")])
def test_an_overridden_hyperparameter_is_logged_or_forbidden(job, caplog, locked, step, said):
    worker = job.worker("a", settings={"lock_params": locked}, step=2)
    last = finish(job.aggregator(workers=1, hyperparameters={"step": 5}), worker)
    assert last.weights[0][0] == 2 * step
    (message,) = (text for text in caplog.messages if "step=5" in text)
    assert said in message and "step=2" in message


def test_the_audit_log_has_each_message_as_it_left(job, tmp_path, monkeypatch):
    from sedna_like.federated.cloud import service

    log, arrived, parse = tmp_path / "logs/audit.jsonl", [], service.parse

    def sent():
        whole_lines = log.read_text().split("\n")[:-1]
        return [entry for entry in map(json.loads, whole_lines) if "received" not in entry]

    def note(kind, raw):
        arrived.append(len(sent()))
        return parse(kind, raw)

    monkeypatch.setattr(service, "parse", note)
    data = table(tmp_path, "a", ["east,1,yes", "east,2,yes", "attic,3,yes"])
    settings = {"audit_log": log, "min_count": 2}
    worker = job.worker("a", Adder([np.zeros(50_000, "f4")]), data, data, settings)
    finish(job.aggregator(workers=1, rounds=1), worker)
    entries = sent()
    wait_until(lambda: len(arrived) == len(entries))
    assert all(recorded > index for index, recorded in enumerate(arrived))
    assert entries[0]["hello"]["data_description"]["categories"] == {"ward": []}
    assert entries[1]["answer"]["data_description"]["categories"] == {"ward": ["east"]}
    assert log.stat().st_mode & 0o777 == 0o600
    offer = [entry["offer"] for entry in entries if "offer" in entry][-1]
    assert (offer["metrics"], offer["payload"]["data"]) == ({"step": 1}, "200000 bytes")
    assert {"chunk", "evaluation", "goodbye"} <= {key for entry in entries for key in entry}


def test_nothing_leaves_without_the_audit_log(job, tmp_path):
    with pytest.raises(InputError, match="Cannot write the audit log"):
        job.worker("a", settings={"audit_log": tmp_path}).result()


def test_each_simulated_site_gets_the_settings_with_its_name(tmp_path):
    options = {"job": "job", "store": tmp_path, "rounds": 1}
    settings = {"audit_log": tmp_path / "{site}.jsonl"}
    simulate(Adder, {"north": rows(1), "south": rows(1)}, worker_settings=settings, **options)
    assert '"name":"south"' in (tmp_path / "south.jsonl").read_text()
    with pytest.raises(InputError, match="worker_settings has no setting 'name'"):
        simulate(Adder, [rows(1)], worker_settings={"name": "x"}, **options)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"withhold": ["error"]}, "Give a list of some of: categories"),
        ({"withhold": "errors", "disclose": "errors"}, "both name errors"),
        ({"min_count": 0}, "min_count is 0"),
    ],
)
def test_a_wrong_policy_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        EdgeWorker(Adder, job="job", **settings)


@pytest.mark.parametrize(("count", "reported"), [(2, {}), (3, {"val_level": 7})])
def test_training_cannot_report_on_too_few_validation_rows(job, count, reported):
    class Validating(Adder):
        def train(self, data, valid_data):
            return {"val_level": valid_data.x.mean()} if valid_data else {}

    worker = job.worker("a", Validating, rows(9), rows(count, 7), {"min_count": 3})
    assert finish(job.aggregator(workers=1), worker).train_metrics == reported


def test_a_withheld_class_is_found_in_the_jobs_other_spelling(tmp_path):
    data, policy = table(tmp_path, "a", ["1,Cat", "2,Dog"], "age,y"), {"withhold": ["categories"]}
    options = {"job": "job", "store": tmp_path, "rounds": 1, "worker_settings": policy}
    assert simulate(Adder, [data], classes=["cat", "dog"], **options).workers == {"worker-1": 2}


@pytest.fixture
def run(tmp_path):
    """Simulate one round, with no privacy setting unless one is given."""
    jobs = (f"job{number}" for number in range(99))

    def run(estimator, *data, policy=None, **settings):
        options = {"job": next(jobs), "store": tmp_path, "rounds": 1, "worker_settings": policy}
        return simulate(estimator, *data, **options, **settings)

    return run


COMMON = ["east,1,yes"] * 3 + ["west,2,no"] * 3


def test_by_default_a_category_of_two_rows_stays_and_no_row_is_dropped(run, tmp_path):
    data = [table(tmp_path, "a", [*COMMON, "attic,3,yes", "attic,4,no"])]
    last = run(Adder, data)
    assert (last._schema["categories"], last.workers) == (
        {"ward": ("east", "west")},
        {"worker-1": 8},
    )
    assert "attic" in run(Adder, data, policy={"min_count": 1})._schema["categories"]["ward"]


def test_by_default_a_class_that_no_site_may_name_is_refused(run, tmp_path):
    class Counting(Adder):
        def train(self, data):
            return {"rows": len(data)}

    rare = table(tmp_path, "a", [*COMMON, "east,3,rare", "east,3,rare"])
    with pytest.raises(SetupError, match="The class is 'rare'") as refusal:
        run(Counting, [rare])
    assert "`classes`" in refusal.value.shareable and "rare" not in refusal.value.shareable
    assert run(Counting, [rare], classes=["no", "rare", "yes"]).train_metrics == {"rows": 8}
    other = table(tmp_path, "b", COMMON + ["east,3,rare"] * 3)
    assert run(Counting, [rare, other]).workers == {"worker-1": 8, "worker-2": 9}


def test_by_default_a_column_is_not_lost_for_having_only_rare_values(run, tmp_path):
    lines = [f"{ward},1,yes" for ward in ("east", "west") * 2]
    with pytest.raises(InputError, match="withholds the values of column 'ward'"):
        run(Adder, [table(tmp_path, "a", lines, categories="ward")])


@pytest.mark.parametrize("policy", [{"min_count": 3}, {"withhold": "categories"}])
def test_no_count_shows_whether_the_job_has_named_a_held_back_class(run, policy):
    class Counting(Adder):
        def evaluate(self, data):
            return {"num_samples": len(data), "level": metrics.mean(np.ones(len(data)))}

        train = evaluate

    data = [(np.ones((7, 1)), np.array(["flu"] * 6 + ["hiv"]))]
    for guess in ("hiv", "measles"):
        last = run(Counting, data, data, policy=policy, classes=["flu", guess])
        assert (last.workers, last.eval_means_of_sites) == ({"worker-1": 7}, ("level",))


def test_weighted_rows_are_fitted_to_a_schema_that_lacks_their_texts(job):
    class Keeping(Adder):
        def train(self, data):
            self.data = data
            return {"num_samples": 1}

    frame = pd.DataFrame({"ward": ["east"] * 3 + ["attic"] * 2})
    data = frame, np.array(["no"] * 4 + ["rare"]), np.arange(5.0)
    worker = job.worker("a", Keeping, data, settings={"min_count": 3})
    finish(job.aggregator(workers=1), worker)
    x, _, weights = worker.result().data
    assert (x.ravel().tolist(), weights.tolist()) == ([1, 1, 1, 0], [0, 1, 2, 3])


def test_a_mean_rests_on_the_cells_that_were_not_empty(tmp_path):
    def sparse(name, *cells):
        lines = [f"{row},{cell},1" for row, cell in enumerate([*cells, "", "", ""])]
        return table(
            tmp_path, name, lines, "age,troponin,y", missing="mean", features=["age", "troponin"]
        )

    sites = {"a": sparse("a", 400, 500), "b": sparse("b", 1, 2, 6)}
    assert settled(sites, min_count=None, standardize=True).mean == (25 / 11, 3)
    with pytest.raises(InputError, match="statistics for 'troponin'"):
        settled({"a": sites["a"]}, min_count=None, standardize=True)


class Subgroups(Adder):
    def evaluate(self, data):
        scores = data.x[:, 0]
        return {
            "among_ill": metrics.mean(scores[data.y == 1]),
            "weighted": metrics.mean(scores, sample_weight=100 * data.y),
            "recall": metrics.recall(data.y, scores),
            "auc": metrics.roc_auc(data.y, scores),
            "accuracy": metrics.accuracy(data.y, scores),
        }


def patients(*ill):
    return np.array([0.1, 0.2, 0.3, 0.4, *ill])[:, None], np.array([0] * 4 + [1] * len(ill))


def test_a_metric_rests_on_its_own_rows_and_histograms_are_still_pooled(run):
    sites = {"few": patients(0.15, 0.9), "more": patients(0.6, 0.7, 0.8)}
    last = run(Subgroups, sites, sites)
    assert last.site_eval_metrics["few"].keys() == {"auc", "accuracy"}
    assert last.eval_means_of_sites == ()
    expected = {"among_ill": 0.7, "weighted": 0.7, "recall": 0.8, "auc": 34 / 40}
    assert {name: last.eval_metrics[name] for name in expected} == pytest.approx(expected)
    assert len(run(Subgroups, sites, sites, policy={"min_count": 1}).site_eval_metrics["few"]) == 5


def test_a_recall_of_two_rows_leaves_only_as_confusion_cells(run, tmp_path):
    sites, log = [patients(0.15, 0.9)], tmp_path / "audit.jsonl"
    last = run(Subgroups, sites, sites, policy={"audit_log": log})
    entries = [json.loads(line) for line in log.read_text().splitlines()]
    sent = [entry["evaluation"] for entry in entries if "evaluation" in entry][-1]
    assert sent["metrics"]["recall"] is None and sum(sent["statistics"]["recall"]["sums"]) == 6
    assert last.eval_metrics.keys() == {"auc", "accuracy"}


def test_a_rare_value_that_a_declared_schema_lacks_is_refused_and_not_named(run, tmp_path):
    data = [table(tmp_path, "a", [*COMMON, "attic,3,yes"])]
    schema = Schema(columns=("ward", "age"), categories={"ward": ("east", "west")})
    with pytest.raises(SetupError, match="holds 'attic'") as refusal:
        run(Adder, data, schema=schema)
    assert "'ward'" in refusal.value.shareable and "attic" not in refusal.value.shareable
    assert run(Adder, data, schema=schema, policy={"min_count": 3}).workers == {"worker-1": 7}
    assert run(Adder, data, schema=Schema(classes=("no", "yes"))).workers == {"worker-1": 7}


def test_batches_without_column_names_do_not_join_a_job_with_named_columns(run):
    named, batches = (pd.DataFrame({"age": [1.0] * 3}), np.zeros(3)), [(np.ones((3, 1)), [0] * 3)]
    with pytest.raises(SetupError, match="columns have no names"):
        run(Adder, {"a": named, "b": batches})


def test_with_its_own_min_count_a_site_keeps_the_counts_of_a_small_class(run, tmp_path):
    sites, log = [patients(0.15, 0.9)], tmp_path / "audit.jsonl"
    run(Subgroups, sites, sites, policy={"min_count": 3, "audit_log": log})
    entries = [json.loads(line) for line in log.read_text().splitlines()]
    sent = [entry["evaluation"] for entry in entries if "evaluation" in entry][-1]
    assert sent["metrics"].keys() == {"auc", "accuracy"} and "statistics" not in sent


@pytest.mark.parametrize(
    ("settings", "of_estimator", "of_ours"),
    [
        ({}, "The estimator raised KeyError in train, whose text is", "No label."),
        ({"min_count": 10}, "KeyError (its text is", "SetupError (its text is"),
        ({"withhold": "errors"}, "KeyError (its text is", "SetupError (its text is"),
        ({"disclose": "errors"}, "The estimator raised KeyError in train: 'Ann'", "No label. Ann"),
    ],
)
def test_how_much_of_an_error_leaves(settings, of_estimator, of_ours):
    policy, raised = SitePolicy(PolicySettings(**settings)), KeyError("Ann")
    blamed = blame("The estimator", "in train", raised)
    blamed.__cause__ = raised
    errors = blamed, SetupError("No label.", private="Ann"), InputError("Ann")
    texts = [policy.text_of(error) for error in errors]
    assert texts[0].startswith(of_estimator) and texts[1].startswith(of_ours)
    assert {"Ann" in text for text in texts} == {"disclose" in settings}


def test_a_simulation_shows_the_text_of_an_error(run):
    class Failing(Adder):
        def train(self, data):
            raise KeyError("Ann")

    with pytest.raises(JobError, match="KeyError in train: 'Ann'"):
        run(Failing, [rows(3)])
