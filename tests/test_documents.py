import re
import sys

import pytest

from scripts.generate_reference import EXAMPLES
from sedna_like import Checkpoints
from sedna_like.demo.smartwatch import windows
from tests.support.documents import run_document
from tests.support.waiting import free_address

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
    output = run_document("docs/tutorials/first-job.md", start, tmp_path)
    last = Checkpoints(tmp_path / "checkpoints", "watch").load()
    assert list(last.workers) == ["north", "south"]
    assert last.eval_metrics["accuracy"] > 0.7
    predicted = re.findall(r"^\d+ +([A-Z]+) +\[", output, re.MULTILINE)
    assert len(predicted) == len(windows([10]))
    assert set(predicted) == {"PEN", "ABD", "FEL", "IR", "ER", "TRAP", "ROW"}


def test_the_job_in_python(start, tmp_path):
    assert "[ 2. -3.]" in run_document("docs/tutorials/python.md", start, tmp_path)


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("guides/limit-what-leaves-a-site", "without its text"),
        ("guides/train-with-differential-privacy", "each row of clinic-1  7.99"),
        ("guides/train-a-keras-model", "['days', 'ill']"),
        ("guides/speed-up-slow-links", "4 2\n"),
        ("guides/share-an-uplink-with-a-relay", "Round 2"),
    ],
)
def test_a_page_runs_as_written(start, tmp_path, page, expected):
    assert expected in run_document(f"docs/{page}.md", start, tmp_path)


def test_the_examples_of_the_api_reference(start, tmp_path):
    code = EXAMPLES.read_text().replace("127.0.0.1:7363", free_address())
    start(sys.executable, "-c", code, cwd=tmp_path).wait(timeout=400)
    assert Checkpoints(tmp_path / "checkpoints", "line").rounds() == [0, 1, 2, 3]
