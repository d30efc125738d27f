"""Sedna's aggregation rules."""

from sedna_like.compat.algorithms.aggregation.aggregation import AggClient, BaseAggregation, FedAvg

__all__ = ["AggClient", "BaseAggregation", "FedAvg"]
