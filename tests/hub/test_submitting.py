"""A job is checked data: in its file, in its record, and against what the hub and sites offer."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

from sedna_like.cli.app import run
from sedna_like.errors import InputError
from sedna_like.hub import submit_job
from sedna_like.hub.job import ALLOWED, MAX_JOB_BYTES, Job
from sedna_like.hub.study import read_study
from tests.support.jobs import Adder, finish
from tests.support.jobs import Job as PlainJob
from tests.support.processes import ROOT
from tests.support.waiting import wait_until

STUDY = """
job = "risk"
data = "heart"
sites = ["north", "south"]
estimator = "model.py:Risk"
label = "ill"
features = "age"
min_count = 10
rounds = 20

[param]
epochs = 2
"""


@pytest.fixture
def study(unstarted):
    (path := unstarted.folder / "study.toml").write_text(STUDY)
    return path


def test_a_studys_file_becomes_a_job_without_paths(study):
    job, model = read_study(study)
    assert json.loads(job.encode()) == {
        "format_version": 1,
        "name": "risk",
        "data": "heart",
        "sites": ["north", "south"],
        "estimator": {"name": "Risk", "source": "class Risk:\n    pass\n"},
        "reading": {"label": "ill", "features": ["age"]},
        "policy": {"min_count": 10},
        "settings": {"rounds": 20},
        "param": {"epochs": 2},
    }
    assert Job.decode(job.encode()) == job and model == b""


def test_a_file_saved_on_windows_gives_the_same_job(study):
    digest = read_study(study)[0].digest
    for path in study, study.with_name("model.py"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_study(study)[0].digest == digest


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        *(
            ({name: "x"}, f"cannot set '{name}'")
            for name in (
                *("store", "listen", "tls_dir", "privacy_key", "after_round", "hyperparameters"),
                *("train_data", "ledger", "audit_log", "disclose", "output", "backend"),
            )
        ),
        ({"strategy": "evil.py:Mine"}, "only a built-in one"),
        ({"analysis": "os:system"}, "only a built-in one"),
        ({"estimator": "package.module:Risk"}, "Write file.py:Name"),
        ({"analysis": "cox", "rounds": 3}, "takes no rounds"),
        ({"analysis": "cox", "epsilon": 1}, "takes no epsilon"),
        ({"estimator": None}, "either an estimator"),
        ({"job": "../risk"}, "cannot be the name of a job"),
        ({"sites": "north"}, "Expected `array`"),
        ({"sites": ["north", "north"]}, "names a site twice"),
        ({"initial_model": "one@../../x"}, "no .*one@"),
        ({"initial_model": "one@first"}, "round's number"),
        ({"round": 3}, "Did you mean rounds"),
        ({"standardize": "no"}, "Expected `bool`"),
        ({"workers": 3}, "from 1 to 2"),
        ({"quorum": 3}, "from 1 to 2"),
        ({"epsilon": -1}, "above 0"),
        ({"param": {"rate": float("nan")}}, "finite number"),
        ({"param": {"weights": {0: 1}}}, "param has weights"),
        ({"param": {"epochs": 2, "min_count": 10}}, r"move its line above \[param\]"),
    ],
)
def test_a_wrong_study_is_refused_before_any_connection(unstarted, keys, message):
    with pytest.raises(InputError, match=message):
        unstarted.submit(**keys)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class Risk(:\n", "is not Python"),
        ("class Other: pass\n", "does not define Risk"),
        ("from helpers import Risk\n", "imports helpers.py from its own folder"),
        ("class Risk: pass  # \x1b[2K\n", "could hide code"),
        ("class Risk: pass  # \u202e\n", "could hide code"),
        ("# coding: utf-7\nclass Risk: pass\n", "declares the encoding"),
        (f"class Risk: pass\n#{'x' * MAX_JOB_BYTES}", "the limit is 1,048,576"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_estimator_is_refused_before_any_connection(unstarted, source, message):
    (unstarted.folder / "helpers.py").touch()
    (unstarted.folder / "model.py").write_text(source, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        unstarted.submit()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"format_version":1', b'"format_version":2', "Upgrade sedna_like"),
        (b'{"data"', b'{"data":"other","data"', "not in the form"),
        (b'{"data"', b'{"output":"/etc/x","data"', "unknown field"),
        (b'"rounds":20', b'"store":"/etc"', "cannot set 'store'"),
        (b'{"data"', b'{"initial_model":"/store/job","data"', "cannot be the name"),
        (b'"epochs":2', b'"epochs":' + b"[" * 9999 + b"]" * 9999, "malformed"),
        (b"Risk", b"\xff", "malformed"),
    ],
    ids=lambda value: value[:20],
)
def test_a_record_is_decoded_strictly(study, old, new, message):
    with pytest.raises(InputError, match=message):
        Job.decode(read_study(study)[0].encode().replace(old, new))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data": "lungs"}, "does not offer the data set 'lungs'. It offers: 'heart'"),
        ({"label": "il"}, "column 'il' in 'heart'. Did you mean 'ill'"),
        ({"features": ["age,id"]}, "column 'id'"),
        ({"sites": ["south"]}, "has a privacy budget"),
        ({"sites": ["north", "wset"]}, "No site 'wset' has ever connected. Did you mean 'west'"),
        ({"sites": ["west"]}, "No site of the job has training data"),
        ({"strategy": "best"}, "no strategy 'best'"),
        ({"strategy_param": {"nu": 1}}, "no parameter 'nu'"),
        ({"strategy": "trimmed_mean"}, "needs 3 updates"),
        ({"require_secure_aggregation": True}, "Set secure_aggregation too"),
        ({"analysis": "anova"}, "no analysis 'anova'"),
        ({"analysis": "regression", "param": {"famly": "x"}}, "no setting 'famly'"),
        ({"analysis": "regression", "sites": ["south"]}, "An analysis cannot keep one"),
        ({"initial_model": "absent"}, "neither a file nor a job"),
    ],
)
def test_the_hub_refuses_a_job_that_cannot_run_and_stores_nothing(net, keys, message):
    net.site("north")
    net.site("south", has_budget=True)
    net.site("west", only_evaluates=True)
    with pytest.raises(InputError, match=message):
        net.submit(**{"sites": ["north"]} | keys)
    assert not list(net.store.glob("_hub/jobs/*")) and not net.list().jobs
    assert net.submit(sites=["north"], features=["heart_rate"]).state == "waiting"


def test_an_evaluation_needs_no_share_of_a_budget(net):
    net.site("north", has_budget=True)
    safetensors.numpy.save_file({"0": np.zeros(1, "f4")}, model := net.folder / "start.safetensors")
    assert net.submit(sites=["north"], rounds=0, initial_model=model).state == "waiting"


def test_a_job_never_changes_under_its_name(net):
    first = net.submit()
    assert net.submit() == first
    for name, rounds in ("risk", 3), ("RISK", 2):
        with pytest.raises(InputError, match="already has a job 'risk'"):
            net.submit(name, rounds=rounds)


def test_a_job_does_not_take_over_another_aggregators_rounds(net):
    plain = PlainJob(net.store, "risk")
    finish(plain.aggregator(workers=1), plain.worker("a", Adder))
    with pytest.raises(InputError, match="that the hub did not run"):
        net.submit()


def test_the_hub_limits_its_open_jobs_and_refuses_before_it_takes_the_weights(unstarted):
    net, model = unstarted.start(max_jobs=2), unstarted.folder / "start.safetensors"
    safetensors.numpy.save_file({"0": np.zeros(5_000_000, np.float32)}, model)
    net.submit("a")
    net.submit("b")
    with pytest.raises(InputError, match="limit of 2 jobs"):
        net.submit("c", initial_model=model)
    assert not list(net.store.glob("_hub/models/*"))
    net.stop("a")
    assert net.submit("c").state == "waiting"


def test_the_hub_has_its_own_limit_on_a_jobs_size(net, monkeypatch):
    (net.folder / "model.py").write_text(f"class Risk: pass\n#{'x' * 2000}")
    read = read_study(net.study())
    content = read[0].encode().replace(b"x" * 2000, b"x" * MAX_JOB_BYTES)
    oversized = type("Oversized", (), {"encode": lambda self: content})()
    monkeypatch.setattr("sedna_like.hub.admin.read_study", lambda _: (oversized, b""))
    with pytest.raises(InputError, match="the limit is 1,048,576"):
        net.submit()


def test_the_contents_of_a_schema_travel_and_no_code_runs(net):
    marker, schema = net.folder / "marker", net.folder / "schema.toml"
    (net.folder / "model.py").write_text(f"open({str(marker)!r}, 'w')\nclass Risk: pass\n")
    schema.write_text('columns = ["age"]\nclasses = ["no", "yes"]\n')
    net.open(schema=schema)
    job = Job.decode(net.site("north").fetch("risk"))
    assert (job.schema["columns"], job.schema["classes"]) == (["age"], ["no", "yes"])
    assert not marker.exists() and str(schema) not in job.encode().decode()


def test_the_commands(net, study, capsys):
    def jobs(*arguments, status=0):
        access = "--hub", net.address, "--tls-dir", str(net.admin["tls_dir"])
        assert run(["jobs", *map(str, arguments), *access]) == status
        return capsys.readouterr().out

    assert "No site has connected yet" in jobs("list")
    net.site("north")
    assert "south, which has never connected" in jobs("submit", study)
    net.site("north").decide("risk", "refused", "no [red]room\x1b[2K")
    wait_until(lambda: net.show().participants[0].state == "refused")
    assert r"cannot run the job: no [red]room\x1b[2K" in jobs("show", "risk")
    assert "0/20" in (listing := jobs("list")) and "1.2.3" in listing
    assert json.loads(jobs("list", "--json"))["sites"][0]["data"][0]["columns"][0] == "age"
    assert json.loads(jobs("stop", "risk", "--json"))["state"] == "stopped"
    jobs("show", "absent", status=2)


@pytest.mark.slow
def test_a_keras_file_reaches_the_hub_as_safetensors(net):
    import keras

    keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]).save(net.folder / "start.keras")
    submit_job(net.study(initial_model=net.folder / "start.keras"), **net.admin)
    [stored] = net.store.glob("_hub/models/*")
    assert sorted(x.shape for x in safetensors.numpy.load_file(stored).values()) == [(1,), (2, 1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "absent"),
    [("job", {"numpy", "pandas", "grpc"}), ("server", {"torch", "tensorflow", "keras"})],
)
def test_what_is_not_imported(module, absent):
    code = f"import sys, sedna_like.hub.{module}; print(*sys.modules)"
    assert not absent & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )


def test_the_manuals_study_and_program(net, monkeypatch, capsys):
    guide = (ROOT / "docs/guides/submit-a-study.md").read_text()
    page = guide.replace("fl.example.org:7363", net.address)
    blocks = dict(
        re.findall(r"^```(toml|python)\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)[::-1]
    )
    (net.folder / "study.toml").write_text(blocks["toml"])
    monkeypatch.chdir(net.folder)
    exec(blocks["python"], {})
    assert capsys.readouterr().out.endswith("west has never connected\nStopped by lead.\n")
    reference = (ROOT / "docs/reference/hub.md").read_text()
    assert all(f"`{name}`" in reference for part in ALLOWED.values() for name in part)
