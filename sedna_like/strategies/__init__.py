"""How the workers' updates become the next global model."""

from sedna_like.strategies.clipping import Clipped
from sedna_like.strategies.fedavg import FedAvg
from sedna_like.strategies.fedprox import FedProx
from sedna_like.strategies.robust import Median, TrimmedMean
from sedna_like.strategies.server_optimizers import FedAdagrad, FedAdam, FedAvgM, FedYogi
from sedna_like.strategies.strategy import Block, Strategy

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
