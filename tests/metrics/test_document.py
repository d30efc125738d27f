import pytest

from sedna_like import Checkpoints
from tests.support.documents import run_document


@pytest.mark.slow
def test_the_page_on_metrics(start, tmp_path):
    output = run_document("docs/guides/evaluate-a-model.md", start, tmp_path)
    models = Checkpoints(tmp_path / "checkpoints", "risk").load().baselines
    assert models["federated"]["village"]["auc"] > models["alone"]["village"]["auc"]
    assert "On 100 rows" in output
    assert '"roc_auc": 0.9' in output


@pytest.mark.slow
def test_the_page_on_masks(start, tmp_path):
    assert run_document("docs/guides/score-masks-and-sequences.md", start, tmp_path) == "1.0\n"
