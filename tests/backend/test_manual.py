import pytest

from tests.support.documents import run_document


@pytest.mark.slow
@pytest.mark.parametrize(
    ("guide", "expected"),
    [
        (
            "fine-tune-from-stored-weights",
            ["'num_samples': 100", "frozen frozen trainable trainable"],
        ),
        ("keep-layers-at-the-site", ["trainable trainable local local"]),
        ("add-a-framework", ["Line: 5.0"]),
    ],
)
def test_a_guide_on_backends(start, tmp_path, guide, expected):
    output = run_document(f"docs/guides/{guide}.md", start, tmp_path)
    for text in expected:
        assert text in output
