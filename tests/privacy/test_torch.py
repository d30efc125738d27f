"""DP-SGD with PyTorch."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from sedna_like.backend import TorchBackend
from sedna_like.errors import InputError
from sedna_like.privacy.dpsgd import DpSgd, Plan
from sedna_like.privacy.randomness import SecretRandom, sha256_of
from tests.support.torch_models import Classifier, Line, OwnLoop, blobs, same

pytestmark = pytest.mark.slow


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(layer):
    """Return an estimator with this layer in the middle."""
    model = nn.Sequential(nn.Linear(4, 4), layer, nn.Linear(4, 3))
    return type("Custom", (Classifier,), {"build": lambda _: model})


def private(recipe, data):
    backend = TorchBackend(recipe, use_cuda=False)
    return backend, backend._private_training(data)


class Sums:
    """Stands in for `DpSgd`, to see the sums before their noise."""

    clip = 0.1

    def __init__(self, training, *samples):
        self._samples = [np.array(rows, int) for rows in samples]
        training.train(self, {})

    def run(self, clipped_sum, apply):
        sums = [clipped_sum(rows, rows + 100) for rows in self._samples]
        self.vectors = [np.concatenate([part.ravel() for part in each]) for each in sums]


@pytest.mark.parametrize(
    ("layer", "uses_opacus"),
    [
        (nn.LayerNorm(4), True),
        (nn.Dropout(0.5), True),
        (nn.BatchNorm1d(4).requires_grad_(False), True),
        (Function(lambda x: x - 0.5 * x.mean(0)), False),
        (Function(lambda x: x + 1e-9 * torch.randn_like(x)), False),
        (nn.Sequential(nn.LSTM(4, 4), Function(lambda out: out[0])), False),
    ],
)
def test_a_row_adds_its_own_clipped_gradient_whatever_the_others_hold(layer, uses_opacus, caplog):
    x, y = blobs(8)
    x[6], y[7] = np.nan, -100  # PyTorch leaves that label out of the mean, and of its divisor.
    backend, training = private(around(layer), (x, y))
    before = backend.get_weights()
    together, none, *alone = Sums(training, range(8), [], *zip(range(8))).vectors
    assert together == pytest.approx(sum(alone), abs=1e-6)
    assert np.linalg.norm(alone, axis=1) == pytest.approx([0.1] * 6 + [0, 0], rel=1e-5)
    assert not none.any()
    assert same(backend.get_weights(), before)
    assert ("without Opacus" not in caplog.text) == uses_opacus


def test_a_step_by_hand():
    """The rows' gradients are (-2, -2), and (-8, -8), which is clipped to (-3, -3)."""
    backend, training = private(Line, (np.ones((2, 1)), np.array([1.0, 4.0])))
    plan = Plan(sampling_rate=1, steps_per_round=1, rounds=1, noise_multiplier=0, delta=0.1)
    steps = DpSgd(plan, 2, 2, 18**0.5, SecretRandom(bytes(32)))
    training.train(steps, {"learning_rate": 0.5})
    assert [tensor.item() for tensor in backend.get_weights()] == pytest.approx([1.25, 1.25])
    backend.set_weights([[[0]], [0]])
    training.train(steps, {"learning_rate": 0.5, "class_weight": {1: 0}})
    assert [tensor.item() for tensor in backend.get_weights()] == pytest.approx([0.75, 0.75])


def test_a_row_that_raises_leaves_no_trace_in_the_others():
    def change(labels):
        backend, training = private(recipe, (x[: len(labels)], labels))
        plan = Plan(sampling_rate=1, steps_per_round=2, rounds=1, noise_multiplier=0, delta=0.1)
        backend.set_weights(start)
        training.train(DpSgd(plan, 8, len(labels), 0.1, SecretRandom(bytes(32))), {})
        return np.concatenate([tensor.ravel() for tensor in backend.get_weights()])

    (x, y), recipe = blobs(8), around(nn.Tanh())
    start = TorchBackend(recipe, use_cuda=False).get_weights()
    assert change(np.append(y[:7], 99)) == pytest.approx(change(y[:7]), abs=1e-6)


def test_a_dataset_augments_each_row_by_its_own_seed():
    class Noisy(TensorDataset):
        def __getitem__(self, row):
            x, y = super().__getitem__(row)
            return x + np.random.normal() + torch.randn(4), y

    _, training = private(around(nn.ReLU()), Noisy(*map(torch.tensor, blobs())))
    both, first, second = Sums(training, [0, 1], [0], [1]).vectors
    assert both == pytest.approx(first + second, abs=1e-6)
    assert sha256_of(training.content()) == sha256_of(training.content())


class Remembering(nn.Module):
    total = 0

    def forward(self, x):
        self.total += x.detach().mean()
        return x + self.total


class Largest(nn.Module):
    """Notes what no made-up row shows."""

    def __init__(self):
        super().__init__()
        self.register_buffer("largest", torch.tensor(50.0))

    def forward(self, x):
        if x.abs().max() > self.largest:
            self.largest.copy_(x.detach().abs().max())
        return x


def test_what_could_not_honour_the_guarantee_is_refused():
    loader = DataLoader(TensorDataset(*map(torch.tensor, blobs())))
    for recipe, data, message in (
        (Classifier, blobs(), "changes the layer '1' as it reads rows"),
        (around(Remembering()), blobs(), "changes an attribute"),
        (around(nn.ReLU()), loader, "without its DataLoader"),
        (OwnLoop, blobs(), r"train\(\) of its own"),
    ):
        with pytest.raises(InputError, match=message):
            private(recipe, data)
    _, training = private(around(Largest()), (1e4 * blobs()[0], blobs()[1]))
    with pytest.raises(InputError, match=r"changes 1\.largest"):
        Sums(training, [0, 1])
