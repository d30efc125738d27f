"""Aggregation strategies: the rules that combine the workers' updates into a new global model."""

from sedna_like.strategies.robust import Clipped, Median, TrimmedMean
from sedna_like.strategies.server_optimizers import FedAdagrad, FedAdam, FedAvgM, FedYogi
from sedna_like.strategies.strategy import Block, FedAvg, FedProx, Strategy

__all__ = [
    "Block",
    "Clipped",
    "FedAdagrad",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedProx",
    "FedYogi",
    "Median",
    "Strategy",
    "TrimmedMean",
]
