import pytest

from tests.support.documents import run_document


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("guides/store-models", ["scale@1 [2. 2.]"]),
        ("guides/export-a-model", ["(1, 2)"]),
        ("guides/send-hard-rows-to-the-cloud", ["['edge' 'cloud' 'edge']"]),
        ("guides/serve-a-model", ["['well' 'ill']", "[[42]]"]),
        ("guides/update-devices", ["coin@2"]),
        ("guides/retrain-on-new-data", ["Moved 1 examples"]),
    ],
)
def test_the_page_runs_as_written(start, tmp_path, page, expected):
    output = run_document(f"docs/{page}.md", start, tmp_path)
    assert [line for line in expected if line not in output] == []
