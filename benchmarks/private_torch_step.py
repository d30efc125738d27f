"""What a PyTorch step of DP-SGD costs, as a multiple of Opacus's step with ghost clipping.

    OMP_NUM_THREADS=1 python benchmarks/private_torch_step.py

Both sides sample their rows from tensors in memory, clip, add noise and take a step of SGD. Ours
runs as a worker runs it, with secret noise. Opacus has its ordinary noise, which is faster than its
secure one, and is spared its DataLoader. Their rounds alternate, so that load affects both alike.
"""

import logging
import time
import warnings

import numpy as np
import torch
from opacus import PrivacyEngine
from opacus.validators import ModuleValidator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from sedna_like import TorchEstimator
from sedna_like.backend import TorchBackend
from sedna_like.privacy.dpsgd import DpSgd, Plan
from sedna_like.privacy.randomness import SecretRandom

BATCH_SIZE, ROWS, REPEATS = 256, 10_240, 7


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def cnn():
    """That of Opacus's example for MNIST."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, 2, padding=3), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 10)),
    )


class Transformer(nn.Module):
    """Two encoder layers with their default dropout, which read an image as 28 lines."""

    def __init__(self):
        super().__init__()
        layers = (nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(2))
        self.body, self.head = nn.Sequential(nn.Linear(28, 64), *layers), nn.Linear(64, 10)

    def forward(self, images):
        return self.head(self.body(images[:, 0]).mean(1))


def our_round(build, x, y, steps):
    class Estimator(TorchEstimator):
        def build(self):
            return build()

        def loss(self, output, target):
            return nn.functional.cross_entropy(output, target)

        def build_optimizer(self, parameters):
            return torch.optim.SGD(parameters, 0.1)

    training = TorchBackend(Estimator, use_cuda=False)._private_training((x.numpy(), y.numpy()))
    rate = BATCH_SIZE / ROWS
    plan = Plan(sampling_rate=rate, steps_per_round=steps, rounds=1, noise_multiplier=1, delta=1e-5)
    dpsgd = DpSgd(plan, ROWS, ROWS, 1.0, SecretRandom(bytes(32)))
    return lambda: training.train(dpsgd, {"round_number": 1})


def opacus_round(build, x, y, steps, mode):
    model = ModuleValidator.fix(build())
    model, optimizer, *rest = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        criterion=nn.CrossEntropyLoss(),
        data_loader=DataLoader(TensorDataset(x, y), BATCH_SIZE),
        noise_multiplier=1,
        max_grad_norm=1,
        grad_sample_mode=mode,
    )
    loss = rest[0] if mode == "ghost" else nn.CrossEntropyLoss()

    def run():
        for _ in range(steps):
            rows = (torch.rand(ROWS) < BATCH_SIZE / ROWS).nonzero()[:, 0]
            loss(model(x.index_select(0, rows)), y[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()

    return run


def milliseconds_of(function):
    """Return a call's time on the clock and on the CPUs."""
    clock, cpu = time.perf_counter(), time.process_time()
    function()
    return np.array([time.perf_counter() - clock, time.process_time() - cpu]) * 1000


def compare(name, build, steps):
    x, y = torch.rand(ROWS, 1, 28, 28), torch.randint(10, (ROWS,))
    rounds = [our_round(build, x, y, steps)]
    rounds += [opacus_round(build, x, y, steps, mode) for mode in ("ghost", "hooks")]
    times = np.array([[milliseconds_of(each) for each in rounds] for _ in range(1 + REPEATS)])[1:]
    clock = " | ".join(f"{each / steps:.1f} ms" for each in np.median(times[:, :, 0], axis=0))
    on_clock, on_cpus = np.median(times[:, 0] / times[:, 1], axis=0)
    weights = sum(weight.numel() for weight in build().parameters())
    print(f"| {name}, {weights:,} weights | {clock} | {on_clock:.2f}x | {on_cpus:.2f}x |")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Secure RNG turned off|Full backward hook is firing")
    logging.getLogger("opacus").setLevel(logging.ERROR)
    torch.manual_seed(0)
    print(f"PyTorch {torch.__version__}, threads: {torch.get_num_threads()}\n")
    print(
        "| Model | Ours | Opacus, ghost | Opacus, default | Ours / ghost | The same, in CPU time |"
    )
    print("|---|---|---|---|---|---|")
    compare("MLP", mlp, steps=20)
    compare("CNN", cnn, steps=10)
    compare("`nn.TransformerEncoderLayer`", Transformer, steps=4)
