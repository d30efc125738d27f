"""Measure how often an AUC's interval holds the true AUC, and how far it is from DeLong's own."""

from statistics import NormalDist

import numpy as np

from sedna_like import metrics
from sedna_like.metrics.intervals import intervals
from tests.support.delong import exact_delong

TRUE_AUC, NEGATIVES, TRIALS = 0.8, 200, 2000


def main():
    random, gap = np.random.default_rng(0), 2**0.5 * NormalDist().inv_cdf(TRUE_AUC)
    for positives in 10, 20, 30, 100:
        labels, covered, distances = np.arange(NEGATIVES + positives) < positives, [], []
        for _ in range(TRIALS):
            scores = 1 / (1 + np.exp(2 - gap * labels - random.normal(size=len(labels))))
            sums = metrics.roc_auc(labels, scores).statistics
            ends = intervals({"auc": sums}, {"auc": len(labels)})["auc"]
            covered.append(ends[0] <= TRUE_AUC <= ends[1])
            distances.append(np.abs(ends - exact_delong(labels, scores)).max())
        share_beyond = np.mean(np.array(distances) > 0.005)
        print(
            f"{positives} positive rows: {np.mean(covered):.1%} covered, at most "
            f"{max(distances):.4f} from DeLong's, {share_beyond:.1%} over 0.005"
        )


if __name__ == "__main__":
    main()
