"""The guides that use the made-up patients of examples/hospitals.py."""

import re
import runpy

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from sedna_like import Checkpoints
from sedna_like.data import DataSource
from tests.support.documents import run_document
from tests.support.processes import ROOT

pytestmark = pytest.mark.slow

HOSPITALS = runpy.run_path(str(ROOT / "examples/hospitals.py"))


def logged(path):
    """Yield the tag, step and value of each scalar in a TensorBoard file."""
    content = path.read_bytes()
    while content:
        # A record is its length, a checksum, an event and another checksum.
        end = 12 + int.from_bytes(content[:8], "little")
        event, content = Event.FromString(content[12:end]), content[end + 4 :]
        yield from ((each.tag, event.step, each.simple_value) for each in event.summary.value)


@pytest.fixture
def follow(start, tmp_path):
    return lambda guide: run_document(f"docs/guides/{guide}.md", start, tmp_path)


@pytest.fixture
def load(tmp_path):
    return lambda job, round=None: Checkpoints(tmp_path / "checkpoints", job).load(round)


@pytest.mark.parametrize(
    ("guide", "job", "metric", "shown"),
    [
        ("train-a-scikit-learn-model", "linear", "auc", "worst: west"),
        ("train-a-lightning-module", "lightning", "auc", "'auc'"),
        ("migrate-from-flower", "flower", "accuracy", "'accuracy'"),
    ],
)
def test_wrapping_a_model_of_another_library(follow, load, guide, job, metric, shown):
    assert shown in follow(guide)
    assert list(load(job).workers.values()) == [300] * 4
    assert load(job).eval_metrics[metric] > max(0.7, load(job, 0).eval_metrics.get(metric, 0))


def test_validating_at_another_site(follow, load):
    follow("validate-at-another-site")
    model = HOSPITALS["Logistic"]()
    model.set_weights(load("risk").weights)
    expected = float(model.evaluate(DataSource(*HOSPITALS["valid"]["west"]))["auc"])
    assert load("external").site_eval_metrics["west"]["auc"] == pytest.approx(expected)


def test_writing_a_strategy(follow, load):
    follow("write-a-strategy")
    # From zero, each site's one step is 2 * (y - 0.5) @ x / len(y).
    mean = np.mean([2 * (y - 0.5) @ x / len(y) for x, y in HOSPITALS["train"].values()], axis=0)
    np.testing.assert_allclose(load("damped").weights[0], mean / 2, rtol=1e-5)


def test_leaving_one_site_out(follow, load):
    output = follow("leave-one-site-out")
    without_west = load("without-west")
    assert (list(without_west.workers), list(without_west.evaluations)) == (
        ["east", "north", "south"],
        ["west"],
    )
    assert without_west.intervals["auc"][1] < load("without-north").intervals["auc"][0]
    assert len(re.findall(r"^\w+: AUC 0\.\d\d \(0\.\d\d to 0\.\d\d\)$", output, re.MULTILINE)) == 4


def test_logging_to_tensorboard(follow, load, tmp_path):
    follow("log-to-tensorboard")
    (events,) = (tmp_path / "runs" / "tracked").iterdir()
    scalars = {(tag, step): value for tag, step, value in logged(events)}
    for round in 1, 2, 3:
        entry = load("tracked", round)
        assert scalars["auc/all_sites", round] == pytest.approx(entry.eval_metrics["auc"])
        assert scalars["auc/west", round] == pytest.approx(entry.site_eval_metrics["west"]["auc"])


def test_removing_a_withdrawn_site(follow, load):
    follow("remove-a-withdrawn-site")
    assert "west" in load("study", 4).workers
    np.testing.assert_equal(load("study-2", 0).weights, load("study", 3).weights)
    assert list(load("study-2").workers) == ["north", "south"]
