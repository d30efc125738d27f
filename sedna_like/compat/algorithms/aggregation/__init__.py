"""Sedna-compatible rules for aggregating the clients' weights, such as `FedAvg`."""

from sedna_like.compat.algorithms.aggregation.aggregation import AggClient, BaseAggregation, FedAvg

__all__ = ["AggClient", "BaseAggregation", "FedAvg"]
