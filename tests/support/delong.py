"""The reference for an AUC's confidence interval."""

import numpy as np


def exact_delong(labels, scores):
    """Return DeLong's interval as the paper defines it, from all pairs of rows, without bins."""
    wins = (1 + np.sign(scores[labels == 1, None] - scores[labels == 0])) / 2
    variance = sum(np.var(wins.mean(axis), ddof=1) / wins.shape[1 - axis] for axis in (0, 1))
    return np.clip(wins.mean() + np.array([-1.959964, 1.959964]) * np.sqrt(variance), 0, 1)
