import re

import pytest

from sedna_like import Checkpoints
from sedna_like.demo.smartwatch import windows
from tests.support.documents import run_document

pytestmark = pytest.mark.slow


def test_the_readme(start, tmp_path):
    run_document("README.md", start, tmp_path)
    assert Checkpoints(tmp_path / "checkpoints", "watch").load().round == 5
    assert (tmp_path / "exercise.keras").is_file()


def test_the_smartwatch_example(start, tmp_path):
    output = run_document("examples/smartwatch/README.md", start, tmp_path)
    assert Checkpoints(tmp_path / "checkpoints", "watch").load().eval_metrics["accuracy"] > 0.6
    assert "clinic-1 529, clinic-2 279" in output


def test_the_tutorial(start, tmp_path):
    output = run_document("docs/tutorial.md", start, tmp_path)
    last = Checkpoints(tmp_path / "checkpoints", "watch").load()
    assert list(last.workers) == ["north", "south"]
    assert last.eval_metrics["accuracy"] > 0.7
    predicted = re.findall(r"^\d+ +([A-Z]+) +\[", output, re.MULTILINE)
    assert len(predicted) == len(windows([10]))
    assert set(predicted) == {"PEN", "ABD", "FEL", "IR", "ER", "TRAP", "ROW"}


def test_the_job_in_python(start, tmp_path):
    assert "[ 2. -3.]" in run_document("docs/python.md", start, tmp_path)
