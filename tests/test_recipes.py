import re

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from sedna_like import Checkpoints
from tests.support.documents import run_document


def logged(path):
    """Yield the tag, step and value of each scalar in a TensorBoard file."""
    content = path.read_bytes()
    while content:
        # A record is its length, a checksum, an event and another checksum.
        end = 12 + int.from_bytes(content[:8], "little")
        event, content = Event.FromString(content[12:end]), content[end + 4 :]
        yield from ((each.tag, event.step, each.simple_value) for each in event.summary.value)


@pytest.mark.slow
def test_the_recipes(start, tmp_path):
    output = run_document("docs/recipes.md", start, tmp_path)

    def load(job, round=None):
        return Checkpoints(tmp_path / "checkpoints", job).load(round)

    for job, metric in ("linear", "auc"), ("lightning", "auc"), ("flower", "accuracy"):
        assert list(load(job).workers.values()) == [300] * 4
        assert load(job).eval_metrics[metric] > max(0.7, load(job, 0).eval_metrics.get(metric, 0))
    assert "worst: west" in output

    without_west = load("without-west")
    assert (list(without_west.workers), list(without_west.evaluations)) == (
        ["east", "north", "south"],
        ["west"],
    )
    assert without_west.intervals["auc"][1] < load("without-north").intervals["auc"][0]
    assert len(re.findall(r"^\w+: AUC 0\.\d\d \(0\.\d\d to 0\.\d\d\)$", output, re.MULTILINE)) == 4

    (events,) = (tmp_path / "runs" / "tracked").iterdir()
    scalars = {(tag, step): value for tag, step, value in logged(events)}
    for round in 1, 2, 3:
        entry = load("tracked", round)
        assert scalars["auc/all_sites", round] == pytest.approx(entry.eval_metrics["auc"])
        assert scalars["auc/west", round] == pytest.approx(entry.site_eval_metrics["west"]["auc"])

    assert "west" in load("study", 4).workers
    np.testing.assert_equal(load("study-2", 0).weights, load("study", 3).weights)
    assert list(load("study-2").workers) == ["north", "south"]
