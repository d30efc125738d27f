import re

import pytest

from tests.support.documents import run_document


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("models", r"scale@1 \[2. 2.\]"),
        ("joint-inference", r"\['edge' 'cloud' 'edge'\](?s:.*)coin@2 \[\[0.9 0.1\]\]"),
        ("incremental", "Moved 1 examples"),
    ],
)
def test_the_page_runs_as_written(start, tmp_path, page, expected):
    assert re.search(expected, run_document(f"docs/{page}.md", start, tmp_path))
