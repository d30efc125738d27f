"""Small PyTorch estimators. Importing this imports PyTorch."""

import numpy as np
import torch
from torch import nn

from sedna_like import TorchEstimator
from sedna_like.backend import TorchBackend


def blobs(count=40, seed=0):
    """Rows of four float64 numbers, of which the largest among the first three is the class."""
    x = np.random.default_rng(seed).normal(size=(count, 4))
    return x, x[:, :3].argmax(axis=1)


def network(classes=3):
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, classes)
    return nn.Sequential(*layers)


class Classifier(TorchEstimator):
    def build(self):
        return network()

    def loss(self, output, target):
        return nn.functional.cross_entropy(output, target)


class Line(TorchEstimator):
    """y = w x + b from w = b = 0, with plain gradient steps that can be done by hand."""

    def build(self):
        model = nn.Linear(1, 1)
        nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
        return model

    def loss(self, output, target):
        return (output[:, 0] - target) ** 2

    def build_optimizer(self, parameters):
        return torch.optim.SGD(parameters, lr=0.25)


class OwnLoop:
    def __init__(self, device="cpu"):
        self.model = network().to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.05)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, gamma=0.5)

    def train(self, data):
        x, y = map(torch.as_tensor, data)
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self.model(x.float()), y)
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        return {"loss": loss.item()}


def same(left, right):
    return [tensor.tobytes() for tensor in left] == [tensor.tobytes() for tensor in right]


class Wired(nn.Module):
    """A module of the named parts, whose forward is `function(module, x)`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def private(recipe, data):
    backend = TorchBackend(recipe, use_cuda=False)
    return backend, backend._private_training(data)


class Sums:
    """Stands in for `DpSgd`, to see the sums of some samples of rows before their noise."""

    non_finite = 0

    def __init__(self, training, *samples, clip=0.1):
        self._samples, self.clip = [np.array(rows, int) for rows in samples], clip
        training.train(self, {})

    @staticmethod
    def seed_of(row):
        return row + 100

    def count_non_finite(self, rows):
        self.non_finite += rows

    def run(self, clipped_sum, apply):
        sums = [clipped_sum(rows, self.seed_of(rows)) for rows in self._samples]
        self.vectors = [np.concatenate([part.ravel() for part in each]) for each in sums]
