"""A job's record says what each site ran, and holds no path or secret of a site's."""

import hashlib
import json
import platform
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from safetensors.numpy import save_file

from sedna_like import Checkpoints, simulate
from sedna_like.backend import BackendBase
from sedna_like.catalog.references import open_model
from sedna_like.cli.commands.history import history
from sedna_like.data import DataSource
from sedna_like.errors import InputError
from sedna_like.federated.edge.site_record import identify
from sedna_like.federated.messages import site_record_from
from sedna_like.models import ModelStore, export
from sedna_like.storage.checkpoints import read_history
from tests.support.jobs import Adder, Job, RelayedJob, finish, rows
from tests.support.linear_models import Softmax

TABLE = DataSource(
    np.eye(2)[[0, 1, 0]], np.array([0, 1, 0]), columns=("a", "b"), label_columns=("ill",)
)
SOURCE = "from tests.support.jobs import Adder\nclass Model(Adder):\n    sign = {}\n"


def estimator_file(folder, sign):
    """Write an estimator's file, and return its reference and its key in the record's `code`."""
    (file := folder / f"model{sign}.py").write_text(SOURCE.format(sign))
    return f"{file}:Model", f"{hashlib.sha256(file.read_bytes()).hexdigest()}:Model"


@pytest.mark.parametrize("kind", [Job, RelayedJob])
def test_a_site_with_other_code_is_shown(kind, tmp_path, caplog, capsys):
    job = kind(tmp_path / "store")
    (right, usual), (inverted, odd) = estimator_file(tmp_path, 1), estimator_file(tmp_path, 2)
    aggregator = job.aggregator(workers=3, hyperparameters={"step": 5, "unknown": 1})
    locked = {"lock_params": True, "min_count": 2, "disclose": ["statistics"]}
    last = finish(
        aggregator,
        job.worker("a", right, TABLE, step=2),
        job.worker("b", right, TABLE, settings=locked, step=3),
        job.worker("c", inverted, TABLE),
    )
    record, (a, b, c) = job.checkpoints.load().record, map(job.recorded, "abc")
    assert record == last.record
    assert (record.status, record.label, record.inputs) == ("finished", ("ill",), ("a", "b"))
    assert list(record.code.items()) == [(usual, (a, b)), (odd, (c,))]
    assert [site.hyperparameters for site in record.sites.values()] == [
        {"step": step} for step in (5, 3, 5)
    ]
    assert record.sites[b].protections == locked | {"withhold": ["errors", "histograms"]}
    assert record.versions["python"] == record.sites[c].versions["python"]
    assert record.versions["python"] == platform.python_version()
    assert any("code differs" in text and f"'{c}'" in text for text in caplog.messages)
    history(job="job", store=str(job.store))
    printed = capsys.readouterr().out
    assert f"{odd} at {c}" in printed and "Label: ill" in printed and "finished" in printed


def test_a_site_that_comes_back_with_other_code_keeps_its_past(job, tmp_path):
    (first, before), (second, after) = estimator_file(tmp_path, 1), estimator_file(tmp_path, 2)
    for rounds, estimator in enumerate((first, second, second), 1):
        finish(job.aggregator(workers=1, rounds=rounds), job.worker("a", estimator))
    assert job.checkpoints.load(1).record.code == {before: ("a",)}
    record = job.checkpoints.load().record
    assert record.code == {before: ("a",), after: ("a",)}
    assert [f"{site.sha256}:Model" for site in record.earlier["a"]] == [before]


def test_a_redone_round_has_the_record_of_its_new_run(job, tmp_path):
    (first, before), (second, after), (odd, _) = (estimator_file(tmp_path, n) for n in (1, 2, 3))
    for rounds, estimator in ((2, first), (3, odd), (4, second)):
        finish(job.aggregator(workers=1, rounds=rounds), job.worker("a", estimator))
    for file in Path(job.store).glob("job/objects/0000000[234]-*"):
        file.write_bytes(b"damaged")
    last = finish(job.aggregator(workers=1, rounds=4), job.worker("a", second))
    assert job.checkpoints.load().record == last.record
    for record in (job.checkpoints.load(2).record, last.record):
        assert (list(record.code), record.status) == ([before, after], "finished")


def test_the_record_names_the_initial_model_without_its_path(tmp_path):
    first = simulate(Softmax, [TABLE], job="first", store=tmp_path, rounds=1)
    models, file = tmp_path / "models", tmp_path / "model.safetensors"
    options = {"job": "first", "store": tmp_path, "format": "safetensors", "data": TABLE}
    version = export(Softmax, models=models, **options)
    save_file({str(place): tensor for place, tensor in enumerate(first.weights)}, file)
    of_file, of_version = (
        {"sha256": hashlib.sha256(content).hexdigest()}
        for content in (file.read_bytes(), ModelStore(models).read(version))
    )
    of_arrays = hashlib.sha256(b"".join(each.tobytes() for each in first.weights)).hexdigest()
    of_round = {"job_id": first._job_id, "round": 1}
    cases = [
        (first, of_round),
        (tmp_path / "first", of_round | {"job": "first"}),
        (models / "first@1", of_version | {"model": "first@1"}),
        (file, of_file),
        (first.weights, {"sha256": of_arrays}),
    ]
    for job, (given, expected) in enumerate(cases):
        simulate(
            Softmax, {}, {"a": TABLE}, job=str(job), store=tmp_path, rounds=0, initial_model=given
        )
        assert Checkpoints(tmp_path, str(job)).load().record.initial_model == expected


class Tunable(Adder):
    def train(self, data, valid=None, rate=0.5, kind: Literal["sgd", "adam"] = "sgd", **more):
        return super().train(data)


class Connection:
    def __repr__(self):
        return "hunter2"


@pytest.mark.parametrize("min_count", [None, 2])
def test_no_path_or_secret_leaves_a_site(min_count, job, tmp_path):
    private = {
        "cache": tmp_path / "hunter2",
        "word": "hunter2",
        "database": Connection(),
        "by_class": {"hunter2": 2},
        "files": ["hunter2"],
        "api_key": 7654321,
        "seed": 7654321,
        "accessToken": 7654321,
        "left_out_ids": [7654321],
        "exclude": [7654321],
        "centres": np.full(2, 7654321),
    }
    public = {"kind": "adam", "class_weight": {0: 1, 1: np.float32(9)}, "epochs": 2}
    log = tmp_path / "hunter2.jsonl"
    settings = {"audit_log": log, "state_dir": tmp_path / "hunter2", "min_count": min_count}
    site = job.worker("a", Tunable, rows(3), settings=settings, **private, **public)
    record = finish(job.aggregator(workers=1), site).record
    expected = {"rate": 0.5, "kind": "adam", "class_weight": {"0": 1, "1": 9}, "epochs": 2}
    hidden = [*private, *(("kind", "class_weight") if min_count else ())]
    assert record.sites["a"].hyperparameters == expected | dict.fromkeys(hidden, "withheld")
    for file in (log, *Path(job.store).rglob("*.json")):
        assert not any(text in file.read_text() for text in ("hunter2", "7654321", str(tmp_path)))


def test_no_path_or_secret_of_the_aggregator_is_in_the_record(tmp_path):
    private = {"cache": str(tmp_path), "api_key": "hunter2", "sizes": {str(tmp_path): 1}}
    public = {"rate": 0.1, "kind": "adam", "max_tokens": 9, "class_weight": {"0": 1, "1": 2.5}}
    nested = {"database": {"password": "hunter2", "files": ["rows.csv"], "port": 1}}
    sent = private | public | nested
    last = simulate(Tunable, [rows(3)], job="job", store=tmp_path, rounds=1, hyperparameters=sent)
    shown = {"database": {"password": "withheld", "files": ["withheld"], "port": 1}}
    shown |= public | dict.fromkeys(private, "withheld")
    assert last.record.sites["worker-1"].hyperparameters == shown


def test_the_hash_is_of_the_file_that_defines_the_estimator():
    digest = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
    for form in (Tunable, Tunable(), partial(Tunable), BackendBase(Tunable), f"{__name__}:Tunable"):
        assert identify(form) == ("Tunable", digest)
    cell = {"__name__": "notebook"}
    exec("class Net: pass\ndef build(): pass", cell)
    bare = type("Sequential", (Tunable,), {"__module__": "keras.src.models"})
    assert [identify(each).sha256 for each in (cell["Net"](), cell["build"], bare())] == [None] * 3


def test_the_record_tells_how_the_job_has_ended(tmp_path):
    def interrupt(checkpoint):
        if checkpoint.round == 3:
            raise RuntimeError

    def status(job):
        record = Checkpoints(tmp_path, job).load(1).record
        return record.status, record.last_round

    run = partial(simulate, Adder, [rows(3)], [rows(3)], store=tmp_path)
    run(job="extended", rounds=2)
    assert status("extended") == ("finished", 2)
    with pytest.raises(Exception, match="after_round"):
        run(job="extended", rounds=5, after_round=interrupt)
    assert status("extended") == ("not finished", 3)
    early = run(job="early", rounds=9, best_metric="min:level", patience=2)
    assert status("early") == (early.record.status, 2) == ("stopped early", 2)


def test_the_sites_facts_are_stored_once(tmp_path):
    simulate(Adder, [rows(1)] * 5, job="job", store=tmp_path, rounds=3, sample_size=2)
    holders = [file.name for file in tmp_path.rglob("*.json") if "Adder" in file.read_text()]
    assert holders == ["00000000.json"]
    assert [len(each.record.sites) for each in read_history(tmp_path, "job")] == [5] * 4


def test_a_released_store_shows_what_it_has(capsys):
    store = Path(__file__).parents[1] / "compatibility/stored/0.1.0/jobs"
    history(job="job", store=str(store), json=True)
    record = json.loads(capsys.readouterr().out)[-1]["record"]
    assert (record["status"], record["last_round"], record["sites"]) == ("finished", 2, {})


def test_a_stored_model_and_its_copies_keep_the_record(tmp_path):
    last = simulate(Softmax, [TABLE], job="job", store=tmp_path, rounds=1)
    models = tmp_path / "models"
    options = {"models": models, "format": "safetensors", "data": TABLE}
    version = export(Softmax, job="job", store=tmp_path, **options)
    copy = ModelStore(models).put("copy", f"{models}/{version}")
    for origin in (version.origin, copy.origin, open_model(f"{models}/copy@1").origin):
        assert origin["record"]["label"] == ["ill"]
        assert list(origin["record"]["code"]) == list(last.record.code) != []


@pytest.mark.parametrize(
    "content",
    [b"[", b'{"sha256": "model.py"}', b'{"hyperparameters": {"a": [[1]]}}', b" " * 2**18 + b"{}"],
    ids=range(4),
)
def test_a_malformed_record_is_refused(content):
    with pytest.raises(InputError):
        site_record_from(content)
