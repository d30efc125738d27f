import pytest

from sedna_like import Checkpoints
from tests.support.documents import run_document


@pytest.mark.slow
def test_the_manual_runs_as_written(start, tmp_path):
    run_document("docs/guides/simulate-a-job.md", start, tmp_path)
    last = Checkpoints(tmp_path / "checkpoints", "clinics").load()
    assert list(last.workers) == ["clinic-1", "clinic-2", "clinic-3", "clinic-4"]
    assert last.eval_metrics["accuracy"] > 0.6
    assert "Report on fedavg, fedyogi, clinics" in (tmp_path / "report.html").read_text()
