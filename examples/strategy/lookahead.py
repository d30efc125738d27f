"""A strategy of one's own: --strategy examples/strategy/lookahead.py:Lookahead

It takes the mean, and goes on for a fraction of the change that the round before made.
"""

from dataclasses import dataclass

import numpy as np

from sedna_like.strategies import Block, Strategy


@dataclass(frozen=True)
class Lookahead(Strategy):
    fraction: float = 0.5  # --strategy-param fraction=0.3
    slots = 1  # one number is remembered for each weight, and stored with each round

    def combine(self, block: Block) -> np.ndarray:
        mean = block.mean()
        if not block.trainable:
            return mean
        (last_change,) = block.state
        result = mean + self.fraction * last_change
        last_change[:] = mean - block.base
        return result
