"""Smartwatch recordings of ten people's shoulder exercises. See smartwatch.LICENSE for credit."""

from collections.abc import Collection
from importlib.resources import files

import numpy as np

from sedna_like.data import DataSource

__all__ = ["SITES", "UNSEEN_SUBJECTS", "windows"]

SITES = {"clinic-1": (1, 2), "clinic-2": (3, 4), "clinic-3": (5, 6), "clinic-4": (7, 8)}
"""For each of the demo's sites, the ids of the people whose smartwatch recordings it holds."""
UNSEEN_SUBJECTS = (9, 10)
"""The ids of the people whose recordings the demo holds out of training, for evaluation."""

# Four seconds every two seconds, at 10 Hz.
_WINDOW, _STRIDE = 40, 20


def windows(subjects: Collection[int]) -> DataSource:
    """Return the smartwatch recordings of the people with the ids `subjects`, cut into windows.

    A window has 40 time steps of 6 sensor axes. Its label is the exercise performed, from 0 to 6.
    """
    with (files(__package__) / "smartwatch.npz").open("rb") as file:
        data = dict(np.load(file))
    recordings = np.split(data["signal"], np.cumsum(data["length"])[:-1])
    x, y = [], []
    for recording, subject, exercise in zip(
        recordings, data["subject"], data["exercise"], strict=True
    ):
        if subject in subjects:
            for start in range(0, len(recording) - _WINDOW + 1, _STRIDE):
                x.append(recording[start : start + _WINDOW])
                y.append(exercise)
    return DataSource(np.array(x, np.float32), np.array(y, np.int32))
