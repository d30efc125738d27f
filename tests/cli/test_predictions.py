"""The forms in which `predict` writes its answers, and its progress in a terminal."""

import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from sedna_like import simulate
from sedna_like.analyses import Regression
from sedna_like.cli.app import run
from sedna_like.data import DataSource, Schema
from sedna_like.data.readers import table_formats
from sedna_like.inference import answers
from sedna_like.models import ModelStore
from tests.support import linear_models
from tests.support.linear_models import Softmax

CLASSES = ('=HYPERLINK("x")', "Köln, west")
ROWS = np.random.default_rng(0).normal(size=(700, 2)).round(3)


@pytest.fixture
def predict(tmp_path, monkeypatch):
    """Return a function that runs the command on rows that span several pieces and parts."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(table_formats, "PIECE_BYTES", 1)
    monkeypatch.setattr(answers, "_MOST_BATCHES", 1)
    ModelStore("models").put("m", Softmax(), schema=Schema(columns=("a", "b"), classes=CLASSES))
    pd.DataFrame(ROWS, columns=["a", "b"]).to_csv("rows.csv", index=False)
    model = "--model=m", f"--estimator={linear_models.__file__}:Softmax"
    return lambda *flags: run(["predict", "rows.csv", *model, *flags])


def test_every_form_holds_the_models_answers(predict, capsys):
    outputs = Softmax().predict(ROWS.astype(np.float32))
    classes = [CLASSES[number] for number in outputs.argmax(axis=1)]
    expected = pd.DataFrame({"row": range(1, 701), "class": classes})
    expected[[f"output_{name}" for name in CLASSES]], expected["version"] = outputs, 1
    assert predict("--json") == 0
    assert json.loads(capsys.readouterr().out) == [
        {"row": n + 1, "class": classes[n], "output": outputs[n].tolist(), "version": 1}
        for n in range(700)
    ]
    assert predict() == 0
    header, *lines = capsys.readouterr().out.splitlines()
    assert (header.split(), len(lines)) == (["Row", "Class", "Output"], 700)
    assert lines[-1] == "700  {:15}  [{:.6g} {:.6g}]".format(classes[-1], *outputs[-1])
    assert predict("--output=new/a.parquet") == predict("--output=a.csv") == 0
    pd.testing.assert_frame_equal(pd.read_parquet("new/a.parquet"), expected)
    # A spreadsheet would run the first class as a formula.
    as_text = expected.replace(CLASSES[0], f"'{CLASSES[0]}")
    pd.testing.assert_frame_equal(pd.read_csv("a.csv"), as_text)
    assert capsys.readouterr().err == ""


def test_a_csv_file_keeps_every_digit_of_float32(predict, tmp_path):
    (tmp_path / "thirds.py").write_text(
        "from tests.support import linear_models\n"
        "class Thirds(linear_models.Softmax):\n"
        "    def predict(self, data): return data.astype('float32') / 3"
    )
    flags = ["--model=m", "--estimator=thirds.py:Thirds", "--output=a.csv"]
    assert run(["predict", "rows.csv", *flags]) == 0
    written = pd.read_csv("a.csv").iloc[:, 2:4].to_numpy(np.float32)
    np.testing.assert_array_equal(written, ROWS.astype(np.float32) / 3)


def fitted(family, y):
    """Fit a regression of `y` on the rows, and return the command that predicts them with it."""
    sites = [DataSource(ROWS[n::3], y[n::3], columns=("a", "b")) for n in range(3)]
    simulate(Regression(family=family), sites, job="fit", store="store")
    return ["predict", "rows.csv", "--model=store/fit"]


@pytest.mark.parametrize("unit", [1e-5, 1e5])
def test_a_table_shows_the_digits_of_small_and_large_outputs(predict, capsys, unit):
    y = unit * (ROWS[:, 0] + 9)
    assert run(fitted("gaussian", y)) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    np.testing.assert_allclose([float(output.strip("[]")) for _, output in rows], y, rtol=1e-4)


def test_a_label_of_0_and_1_has_the_classes_0_and_1(predict, capsys):
    y = (ROWS[:, 0] > np.random.default_rng(1).logistic(size=700)).astype(int)
    assert run([*fitted("binomial", y), "--json"]) == 0
    answers = json.loads(capsys.readouterr().out)
    assert {(each["class"], each["output"] > 0.5) for each in answers} == {
        ("0", False),
        ("1", True),
    }


@pytest.mark.slow
def test_a_local_model_predicts_a_table_without_importing_grpc(predict):
    arguments = [
        "predict",
        "rows.csv",
        "--model=m",
        f"--estimator={linear_models.__file__}:Softmax",
    ]
    program = f"""
import sys
from sedna_like.cli.app import run
sys.exit(run({arguments}) or "grpc" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_a_late_failure_leaves_the_earlier_file(predict, tmp_path, capsys, name):
    (tmp_path / name).write_text("earlier")
    (tmp_path / "late.py").write_text(
        "from tests.support import linear_models\n"
        "class Late(linear_models.Softmax):\n"
        "    def predict(self, data): return data[:, 0 if len(data) == 256 else 9]"
    )
    before = set(tmp_path.iterdir())
    assert run(["predict", "rows.csv", "--model=m", "--estimator=late.py:Late", f"--output={name}"])
    assert "IndexError" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "earlier"
    assert set(tmp_path.iterdir()) - {tmp_path / "__pycache__"} == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--output=a.xlsx", "ends in .csv or .parquet"),
        ("--output=s3://bucket/a.csv", "a local file"),
        ("--output=./rows.csv", "would replace the rows"),
        ("--output=rows.csv/a.csv", "Cannot write rows.csv/a.csv"),
        ("--output=a.csv --json", "not both"),
    ],
)
def test_an_output_that_cannot_be_written_is_refused(predict, capsys, flags, message):
    assert predict(*flags.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_the_log_while_a_pipe_keeps_the_result():
    program = """
import logging, sys
from sedna_like.monitoring import progress_bar
logging.basicConfig()
with progress_bar("Outer", 4) as update, progress_bar("Inner") as inner:
    update(advance=1), inner(advance=1)
    logging.warning("a note")
    print("result")
    sys.stdin.read()
"""
    screen, terminal = os.openpty()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": terminal}
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen([sys.executable, "-c", program], env=environment, **pipes) as process:
        os.close(terminal)
        shown = b""
        while not (b"25%" in shown and b"a note" in shown):
            shown += os.read(screen, 4096)
        assert process.communicate()[0] == b"result\n"
    os.close(screen)
    assert b"Outer" in shown and b"Inner" not in shown
