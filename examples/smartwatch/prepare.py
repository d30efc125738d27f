"""Write each clinic's recordings, and those of two people whom no clinic has seen, to data/."""

from pathlib import Path

import numpy as np

from sedna_like.demo.smartwatch import SITES, UNSEEN_SUBJECTS, windows

Path("data").mkdir(exist_ok=True)
for name, subjects in {**SITES, "unseen": UNSEEN_SUBJECTS}.items():
    x, y = windows(subjects)
    np.savez(f"data/{name}.npz", x=x, y=y)
    print(f"data/{name}.npz: {len(x)} windows")
