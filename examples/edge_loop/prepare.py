"""Write the smartwatch recordings to data/, by clinic and by arm."""

from importlib.resources import files
from pathlib import Path

import numpy as np

from sedna_like.demo.smartwatch import SITES, UNSEEN_SUBJECTS, windows

PATIENTS = [subject for subjects in SITES.values() for subject in subjects]
LEFT, RIGHT = 0, 1

with (files("sedna_like.demo") / "smartwatch.npz").open("rb") as file:
    recordings = dict(np.load(file))


def write(name: str, subjects: list[int], arm: int) -> None:
    x, y = windows(subjects)
    chosen = np.isin(recordings["subject"], subjects)
    # A recording gives a window of 40 steps every 20 steps.
    arms = np.repeat(recordings["side"][chosen], recordings["length"][chosen] // 20 - 1)
    path = Path(f"data/{name}.npz")
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, x=x[arms == arm], y=recordings["exercise_names"][y[arms == arm]])


for clinic, subjects in SITES.items():
    write(f"clinics/{clinic}", list(subjects), RIGHT)
write("left", PATIENTS, LEFT)
write("unseen/right", list(UNSEEN_SUBJECTS), RIGHT)
write("unseen/left", list(UNSEEN_SUBJECTS), LEFT)
