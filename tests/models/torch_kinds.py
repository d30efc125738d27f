"""PyTorch modules that strain an export, each with rows that it takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.integers(0, 10, (12, 8))
SERIES = RANDOM.normal(size=(12, 8, 4)).astype("f4")
PICTURES = RANDOM.normal(size=(12, 2, 8, 8)).astype("f4")


class Calling(nn.Module):
    """A module whose `forward` is a function of its layers and then of its inputs."""

    def __init__(self, function: Callable[..., Any], *layers: nn.Module) -> None:
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs, **keywords):
        return self.function(*self.layers, *inputs, **keywords)


@dataclass
class Result:
    logits: Any
    loss: Any = None
    hidden: Any = None


def recurrent(kind):
    return Calling(lambda layer, x: layer(x)[0][:, -1], kind(4, 3, batch_first=True))


def encoder():
    """Return a transformer that takes up to 12 tokens and their mask, by keyword."""

    def run(words, places, layer, head, input_ids=None, **others):
        x = words(input_ids) + places.weight[: input_ids.shape[1]]
        return Result(head(layer(x, src_key_padding_mask=others["mask"] == 0)[:, 0]))

    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return Calling(run, nn.Embedding(10, 4), nn.Embedding(12, 4), layer, nn.Linear(4, 2))


def u_net():
    """Return a network that takes pictures of any even height and width."""

    def run(down, up, x):
        return torch.cat([up(functional.max_pool2d(down(x), 2)), x], 1)

    return Calling(run, nn.Conv2d(2, 3, 3, padding=1), nn.ConvTranspose2d(3, 1, 2, 2))


def pooled(*layers):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def branching():
    return Calling(
        lambda layer, x: layer(x.sum(1) if x.shape[1] > 40 else x.mean(1)), nn.Linear(4, 2)
    )
