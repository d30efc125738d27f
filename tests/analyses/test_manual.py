import pytest

from tests.support.documents import run_document


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("run-an-analysis", ["arm=placebo", "at most 7 distinct queries"]),
        ("train-boosted-trees", ["roc_auc"]),
        ("write-an-analysis", ["from 21 queries for masked sums"]),
    ],
)
def test_the_guide_runs_as_written(start, tmp_path, page, expected):
    output = run_document(f"docs/guides/{page}.md", start, tmp_path)
    assert [line for line in expected if line not in output] == []
