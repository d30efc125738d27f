"""Metrics that a job computes as if all sites' rows were in one place.

Each function returns a float that also carries the sums from which it was computed. Return that
float unchanged from `train` or `evaluate`, and the aggregator adds up the sites' sums. Doing
arithmetic on it gives an ordinary float, without the sums.
"""

from sedna_like.metrics.classification import (
    accuracy,
    dice,
    f_score,
    iou,
    pr_auc,
    precision,
    recall,
    roc_auc,
)
from sedna_like.metrics.regression import mean, r2, rmse, total
from sedna_like.metrics.statistics import pool

__all__ = [
    "accuracy",
    "dice",
    "f_score",
    "iou",
    "mean",
    "pool",
    "pr_auc",
    "precision",
    "r2",
    "recall",
    "rmse",
    "roc_auc",
    "total",
]
