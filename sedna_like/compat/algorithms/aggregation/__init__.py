"""Sedna's aggregation rules."""

from sedna_like.compat.absent import explain_absent_names
from sedna_like.compat.algorithms.aggregation.aggregation import AggClient, BaseAggregation, FedAvg

__all__ = ["AggClient", "BaseAggregation", "FedAvg"]
explain_absent_names(__name__)
