"""Stand in for a person who labels examples, by looking them up: `label.py TAKEN LABELLED`."""

import sys
from pathlib import Path

import numpy as np

with np.load("data/left.npz") as recordings:
    exercise_in = dict(zip(map(np.ndarray.tobytes, recordings["x"]), recordings["y"], strict=True))

x = np.load(sys.argv[1])["x"]
Path(sys.argv[2]).parent.mkdir(exist_ok=True)
np.savez(sys.argv[2], x=x, y=[exercise_in[window.tobytes()] for window in x])
