"""FedAvg: McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized
Data", AISTATS 2017."""

from dataclasses import dataclass

from sedna_like.strategies.strategy import Block, Floats, Strategy


@dataclass(frozen=True)
class FedAvg(Strategy):
    """The mean of the workers' weights, each counted by its samples: sum(n * w) / sum(n)."""

    def combine(self, block: Block) -> Floats:
        return block.mean()
