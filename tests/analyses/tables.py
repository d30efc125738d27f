"""Made-up tables for the tests of the analyses, and ways to divide them among sites."""

import numpy as np
import pandas as pd

from sedna_like.data import DataSource


def patients(rows: int = 900, seed: int = 0) -> pd.DataFrame:
    """Return columns as unlike as Unix times and doses in grams, and a label for each analysis."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "seen": 1.7e9 + random.normal(0, 3600, rows),
            "dose": random.gamma(2, 1e-6, rows),
            "age": random.integers(20, 90, rows).astype(float),
            "smokes": (random.random(rows) < 0.3).astype(float),
            "arm": random.choice(["a", "b", "c"], rows, p=[0.5, 0.3, 0.2]),
        }
    )
    score = (frame.seen - 1.7e9) / 9000 + frame.dose * 2e5 - frame.age / 100
    score += 0.5 * frame.smokes - 0.6 * (frame.arm == "b")
    lifetime, end = random.exponential(30 * np.exp(-score)), random.uniform(5, 120, rows)
    return frame.assign(
        gaussian=3e6 + 50 * (score + random.normal(size=rows)),
        binomial=(random.random(rows) < 1 / (1 + np.exp(-score))).astype(int),
        poisson=random.poisson(5 * np.exp(score)),
        time=np.ceil(np.minimum(lifetime, end)),
        event=(lifetime <= end).astype(int),
        site=random.choice(3, rows, p=[0.6, 0.3, 0.1]),
    )


INPUTS = ["seen", "dose", "age", "smokes", "arm"]


def sites_of(frame: pd.DataFrame, label=None, inputs=INPUTS) -> list[DataSource]:
    parts = (part for _, part in frame.groupby("site"))
    text = {name: () for name in inputs if frame[name].dtype.kind not in "biuf"}
    return [
        DataSource(part[inputs], None if label is None else part[label], categories=text)
        for part in parts
    ]
