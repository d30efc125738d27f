import re
import runpy

import pytest

from sedna_like import Checkpoints
from sedna_like.data import load
from tests.support.documents import run_document


@pytest.mark.slow
def test_the_pooled_dice_is_that_of_all_clinics_pixels(start, tmp_path):
    import torch

    output = run_document("examples/segmentation/README.md", start, tmp_path)
    model = runpy.run_path(str(tmp_path / "examples/segmentation/segment.py"))["Lesions"]().model
    weights = Checkpoints(tmp_path / "checkpoints", "lesions").load().weights
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, weights), strict=True)))
    shared = marked = 0
    for folder in tmp_path.glob("data/*/valid"):
        x, y = load(folder, image_size=(32, 32), channels=1, pixel_range=(-1, 1))
        found = model(torch.tensor(x[:])).argmax(1).numpy()
        shared, marked = shared + (found & y).sum(), marked + found.sum() + y.sum()
    printed = float(re.search(r"Pooled Dice: ([\d.]+)", output)[1])
    assert printed == pytest.approx(2 * shared / marked, abs=0.001)
    assert printed > 0.85
