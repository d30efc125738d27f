"""How the workers' updates become the next global model."""

from sedna_like.strategies.fedavg import FedAvg
from sedna_like.strategies.strategy import Block, Strategy

__all__ = ["Block", "FedAvg", "Strategy"]
