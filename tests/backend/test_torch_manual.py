"""The page on PyTorch and its example, where TensorFlow cannot be imported."""

import os
import re

import pytest

from tests.support.documents import run_document

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def without_tensorflow(tmp_path, monkeypatch):
    for name in ("tensorflow", "keras"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(f'{__name__} was imported')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


def test_the_page(start, tmp_path):
    output = run_document("docs/guides/train-a-pytorch-model.md", start, tmp_path)
    assert "All keys matched" in output


def test_the_example(start, tmp_path):
    output = run_document("examples/pytorch/README.md", start, tmp_path)
    assert "Published torch@1 (onnx" in output
    assert float(re.search(r"no clinic has seen: ([\d.]+)", output)[1]) > 0.6
