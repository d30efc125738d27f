"""An analysis's model is evaluated, exported, served and asked like any other."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from sedna_like import simulate
from sedna_like.analyses import BoostedTrees, Cox, Describe, Regression
from sedna_like.analyses.fitted import concordance
from sedna_like.analyses.forest import Forest
from sedna_like.cli.app import run
from sedna_like.errors import InputError
from sedna_like.inference import InferenceClient
from sedna_like.models import ModelStore, export
from tests.analyses.tables import INPUTS, patients, sites_of
from tests.analyses.test_trees import with_gaps
from tests.support.processes import COMMAND, Process
from tests.support.waiting import free_address, is_listening, wait_until

pytestmark = pytest.mark.slow
TREES = BoostedTrees(trees=3, depth=3)
JOBS = {
    "linear": (Regression(), "gaussian", "rmse"),
    "logistic": (Regression(family="binomial"), "binomial", "roc_auc"),
    "cox": (Cox(), ["time", "event"], "concordance"),
    "trees": (TREES, "binomial", "roc_auc"),
    "stages": (TREES, "stage", "loss"),
    "table": (Describe(), None, None),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("analyses")


def trained(folder, job):
    """Run the job once, write its rows to JOB.csv, and return them with its result."""
    analysis, label, _ = JOBS[job]
    frame = with_gaps() if analysis is TREES else patients()
    frame.to_csv(folder / f"{job}.csv", index=False)
    sites = sites_of(frame, label)
    valid = sites if analysis.is_model else None
    return frame, simulate(analysis, sites, valid, job=job, store=folder, processes=1)


def printed(capsys, *arguments):
    capsys.readouterr()
    run([*map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("job", list(JOBS)[:-1])
def test_a_round_and_its_export_predict_and_score_as_the_sites_did(folder, job, capsys):
    frame, result = trained(folder, job)
    _, label, metric = JOBS[job]
    file, rows = folder / f"{job}.json", folder / f"{job}.csv"
    version = export(job=job, store=folder, models=folder / "models", output=file, data=frame)
    assert version.metrics == result.eval_metrics
    outputs = ModelStore(folder / "models").get(job).predict(frame)
    for model in (folder / job, file):
        answers = printed(capsys, "predict", rows, "--model", model)
        np.testing.assert_allclose([each["output"] for each in answers], outputs, rtol=1e-6)
    known = version.schema.classes or (("0", "1") if label == "binomial" else [None])
    assert {each["class"] for each in answers} <= set(known)
    label = ",".join(np.atleast_1d(label))
    scores = printed(capsys, "evaluate", rows, "--model", file, "--label", label)["metrics"]
    expected = result.eval_metrics[metric]
    if job == "cox":  # The sites compare rows only among their own, and a file is one site.
        expected = concordance(frame.time.to_numpy(), frame.event.to_numpy() == 1, outputs)
    assert scores[metric] == pytest.approx(expected, rel=1e-6)


def test_a_regression_keeps_all_digits_of_a_unix_time_and_refuses_a_gap(folder):
    frame, result = trained(folder, "linear")
    model = ModelStore(folder / "models").get(
        export(job="linear", store=folder, models=folder / "models")
    )
    x = pd.get_dummies(frame[INPUTS], prefix_sep="=", drop_first=True, dtype=float)
    expected = x.assign(intercept=1) @ result.table.coef
    np.testing.assert_allclose(model.predict(frame), expected, rtol=0, atol=1e-6)
    with pytest.raises(InputError, match=r"Row 0 .* 'age'"):
        model.predict(frame.assign(age=np.nan))


def test_served_trees_take_gaps_in_numbers_and_in_text(folder):
    frame, _ = trained(folder, "trees")
    version = export(job="trees", store=folder, models=folder / "models")
    frame.loc[::4, "arm"] = None
    forest = Forest.parse(ModelStore(folder / "models").read(version))
    expected = forest.predict(pd.get_dummies(frame[INPUTS], dtype=float))
    address = free_address()
    flags = "--model=trees", f"--models={folder / 'models'}", f"--listen={address}"
    server = Process([*COMMAND, "serve", *flags])
    try:
        wait_until(lambda: is_listening(address) or server.popen.poll() is not None)
        with InferenceClient(address) as client:
            assert (client.predict(frame) == expected).all()
    finally:
        server.kill()


def test_no_framework_is_imported(folder):
    trained(folder, "trees")
    program = """
import sys
from sedna_like.cli.app import run
run(["export", "--job=trees", "--store=.", "--models=bare"])
run(["predict", "trees.csv", "--model=trees", "--models=bare"])
assert not {"tensorflow", "keras", "torch", "xgboost", "sklearn", "scipy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], cwd=folder, check=True, capture_output=True)


@pytest.mark.parametrize(
    ("job", "options", "message"),
    [
        ("table", {}, "gives a table and no model"),
        ("trees", {"format": "onnx"}, "only as xgboost"),
        ("cox", {"format": "xgboost"}, "only as linear"),
        ("trees", {"output": "trees.bin"}, r"End the name in \.json"),
    ],
)
def test_an_impossible_export_is_refused(folder, job, options, message):
    trained(folder, job)
    with pytest.raises(InputError, match=message):
        export(job=job, store=folder, models=folder / "refused", **options)
