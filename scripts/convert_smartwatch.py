"""Convert seglearn's smartwatch recordings into the demo's smartwatch.npz.

    pip download --no-deps seglearn==1.2.5
    python scripts/convert_smartwatch.py seglearn-1.2.5-py3-none-any.whl

The source is a pickle, so give this script no other wheel. The result holds none.
"""

import sys
import zipfile
from pathlib import Path

import numpy as np

DEMO = Path(__file__).resolve().parent.parent / "sedna_like/demo"
# 50 Hz float32 becomes 10 Hz float16: a tenth of the size, at the same accuracy.
SAMPLES_PER_BLOCK = 5


def downsample(recording: np.ndarray) -> np.ndarray:
    blocks = len(recording) // SAMPLES_PER_BLOCK
    whole = recording[: blocks * SAMPLES_PER_BLOCK]
    return whole.reshape(blocks, SAMPLES_PER_BLOCK, -1).mean(axis=1).astype(np.float16)


def convert(wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as archive, archive.open("seglearn/data/watch_dataset.npy") as file:
        source = np.load(file, allow_pickle=True).item()
    recordings = [downsample(recording) for recording in source["X"]]
    np.savez_compressed(
        DEMO / "smartwatch.npz",
        signal=np.concatenate(recordings),
        length=np.array([len(recording) for recording in recordings], np.int32),
        subject=source["subject"].astype(np.int8),
        side=source["side"].astype(np.int8),
        exercise=source["y"].astype(np.int8),
        exercise_names=np.array(source["y_labels"]),
        axis_names=np.array(source["X_labels"]),
    )


if __name__ == "__main__":
    convert(Path(sys.argv[1]))
