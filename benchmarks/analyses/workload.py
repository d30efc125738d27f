"""The made-up table on which the trees' speed is measured."""

import numpy as np

COLUMNS, SITES = 28, 4


def table(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return float32 inputs, half of them skewed, and a label of 0 and 1 that needs deep trees."""
    random = np.random.default_rng(0)
    x = random.standard_normal((rows, COLUMNS), np.float32)
    score = x @ random.normal(0, 0.2, COLUMNS) + (x[:, :6] * x[:, 6:12]).sum(axis=1) / 2
    y = random.logistic(size=rows) < score + np.sin(2 * x[:, 12])
    x[:, ::2] = np.exp(x[:, ::2])
    return x, y.astype(np.int64)
