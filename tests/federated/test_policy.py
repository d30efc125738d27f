"""A site decides what leaves it."""

import json
import logging

import numpy as np
import pandas as pd
import pytest

from sedna_like import Checkpoints, EdgeWorker, simulate
from sedna_like.data import DataSource, Schema, load
from sedna_like.errors import EstimatorError, InputError
from tests.support.jobs import Adder, finish, rows
from tests.support.waiting import wait_until


def table(folder, name, lines, header="ward,age,y", **options):
    (folder / f"{name}.csv").write_text("\n".join([header, *lines]))
    return load(folder / f"{name}.csv", label="y", **options)


def visits(folder, **options):
    lines = [f"person{i % 30},{i},{'yes' if i % 2 else 'no'}" for i in range(90)]
    return table(folder, "visits", lines, "patient,age,y", **options)


class Looking(Adder):
    """Keeps the rows that it is given."""

    def train(self, data):
        self.data = data
        return {"loss": 0.5}


def test_a_column_of_names_draws_a_warning_and_under_a_protection_stops_the_worker(job, caplog):
    names = visits(job.store.parent)
    frame = pd.DataFrame({"patient": [f"person{i % 30}" for i in range(90)]}), np.zeros(90)
    for data in (names, frame):
        for policy in ({"min_count": 2}, {"withhold": "errors"}):
            with pytest.raises(InputError, match="'patient' looks like an identity"):
                job.worker("a", data=data, settings=policy).result()
    finish(job.aggregator(workers=1), job.worker("a", data=names))
    assert "'patient' looks like an identity" in caplog.text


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
    assert (last._schema["classes"], last.workers) == (("no", "yes"), {"a": 8, "b": 9})
    seen = worker.result().data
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


@pytest.mark.parametrize("policy", [{"withhold": ["categories"]}, {"min_count": 5}, {}])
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
        assert (b"MARKER" in outside) == (not policy)


@pytest.mark.parametrize(("locked", "step", "said"), [(False, 5, "overrides"), (True, 2, "keeps")])
def test_an_overridden_hyperparameter_is_logged_or_forbidden(job, caplog, locked, step, said):
    worker = job.worker("a", settings={"lock_params": locked}, step=2)
    last = finish(job.aggregator(workers=1, hyperparameters={"step": 5}), worker)
    assert last.weights[0][0] == 2 * step
    (message,) = (text for text in caplog.messages if "step=5" in text)
    assert said in message and "step=2" in message


def test_the_audit_log_has_each_message_as_it_left(job, tmp_path, monkeypatch, caplog):
    from sedna_like.federated.cloud import service

    caplog.set_level(logging.INFO)
    log, arrived, parse = tmp_path / "logs/audit.jsonl", [], service.parse

    def note(kind, raw):
        arrived.append(len(log.read_bytes().splitlines()))
        return parse(kind, raw)

    monkeypatch.setattr(service, "parse", note)
    data = table(tmp_path, "a", ["east,1,yes", "east,2,yes", "attic,3,yes"])
    settings = {"audit_log": log, "min_count": 2}
    worker = job.worker("a", Adder([np.zeros(50_000, "f4")]), data, data, settings)
    finish(job.aggregator(workers=1, rounds=1), worker)
    entries = [json.loads(line) for line in log.read_text().splitlines()]
    wait_until(lambda: len(arrived) == len(entries))
    assert all(recorded > index for index, recorded in enumerate(arrived))
    assert entries[0]["hello"]["data_description"]["categories"] == {"ward": ["east"]}
    offer = [entry["offer"] for entry in entries if "offer" in entry][-1]
    assert (offer["metrics"], offer["payload"]["data"]) == ({"step": 1}, "200000 bytes")
    assert {"chunk", "evaluation", "goodbye"} <= {key for entry in entries for key in entry}
    assert "sends: its name, sample counts, 2 column names, 1 classes, 1 categories" in caplog.text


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


@pytest.mark.parametrize(("count", "metrics"), [(2, {}), (3, {"val_level": 7})])
def test_training_cannot_report_on_too_few_validation_rows(job, count, metrics):
    class Validating(Adder):
        def train(self, data, valid_data):
            return {"val_level": valid_data.x.mean()} if valid_data else {}

    worker = job.worker("a", Validating, rows(9), rows(count, 7), {"min_count": 3})
    assert finish(job.aggregator(workers=1), worker).train_metrics == metrics


def test_a_withheld_class_is_found_in_the_jobs_other_spelling(tmp_path):
    data, policy = table(tmp_path, "a", ["1,Cat", "2,Dog"], "age,y"), {"withhold": ["categories"]}
    options = {"job": "job", "store": tmp_path, "rounds": 1, "worker_settings": policy}
    assert simulate(Adder, [data], classes=["cat", "dog"], **options).workers == {"worker-1": 2}
