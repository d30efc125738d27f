"""DP-SGD with PyTorch."""

import shutil
import sys
from collections import deque
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset

from sedna_like import simulate
from sedna_like.backend import TorchBackend
from sedna_like.backend.torch.clipping import add_clipped, dense, products
from sedna_like.errors import InputError
from sedna_like.privacy.dpsgd import DpSgd, DryRun, Plan
from sedna_like.privacy.ledger import Ledger, read_ledger
from sedna_like.privacy.randomness import SecretRandom, sha256_of
from sedna_like.strategies import Clipped, FedAvg
from tests.support.jobs import Job, finish
from tests.support.torch_models import (
    Classifier,
    Line,
    OwnLoop,
    Sums,
    Wired,
    blobs,
    private,
    same,
)

pytestmark = pytest.mark.slow


def function(call):
    return Wired(lambda _, x: call(x))


def around(layer, **members):
    """Return an estimator with this layer in the middle."""
    model = nn.Sequential(nn.Linear(4, 4), layer, nn.Linear(4, 3))
    return type("Custom", (Classifier,), {"build": lambda _: model, **members})


def with_loss(loss):
    return around(nn.Tanh(), loss=lambda _, output, target: loss(output, target))


def one_step(rows, usable_rows=None, key=0):
    plan = Plan(sampling_rate=1, steps_per_round=1, rounds=1, noise_multiplier=0, delta=0.1)
    usable_rows = rows if usable_rows is None else usable_rows
    return DpSgd(plan, rows, usable_rows, 0.1, SecretRandom(bytes([key]) * 32))


def catching(x):
    """Change course for the whole batch if a kernel refuses one large value."""
    try:
        return x + torch.zeros(20)[x.abs().nan_to_num().long()]
    except (IndexError, RuntimeError):
        return -x


@pytest.mark.parametrize(
    ("layer", "is_recorded"),
    [
        (nn.LayerNorm(4), True),
        (nn.Dropout(0.5), True),
        (nn.BatchNorm1d(4).requires_grad_(False), True),
        (function(lambda x: x - (x - 20).relu().mean(0) / 2), True),
        (function(lambda x: x / x.abs().max().clamp(min=20)), True),
        (function(lambda x: x + torch.randn_like(x)), True),
        (
            Wired(lambda m, x: m.lstm(x[:, None])[0][:, 0], lstm=nn.LSTM(4, 4, batch_first=True)),
            True,
        ),
        (function(lambda x: x / max(20, x.abs().max().item() if x.sum() > 0 else 1)), False),
        (function(lambda x: x * np.random.uniform(1, 2)), False),
    ],
)
def test_a_row_adds_its_own_clipped_gradient_whatever_the_others_hold(layer, is_recorded, caplog):
    x, y = blobs(8)
    x[0] *= 1000
    x[6], y[7] = np.nan, -100  # PyTorch leaves that label out of the mean, and of its divisor.
    torch.manual_seed(0)
    backend, training = private(around(layer), (x, y))
    before = backend.get_weights()
    together, none, *alone = Sums(training, range(8), [], *zip(range(8))).vectors
    assert together == pytest.approx(sum(alone), abs=1e-6)
    assert np.linalg.norm(alone[1:], axis=1) == pytest.approx([0.1] * 5 + [0, 0], rel=1e-5)
    assert not none.any()
    assert same(backend.get_weights(), before)
    assert ("one at a time" not in caplog.text) == is_recorded


def test_rounding_does_not_carry_a_gradient_past_the_clip():
    torch.manual_seed(0)
    huge, other = 1e7 * torch.randn(1, 1, 64), torch.randn(1, 1, 64)
    cancelling = products(torch.cat([huge, huge], 1), torch.cat([other, 1e-7 - other], 1))
    for gradients, shape in ((dense(torch.full((1, 2**22), 0.1)), [2**22]), (cancelling, [64, 64])):
        total = torch.zeros(shape)
        add_clipped([total], [gradients], 1.0)
        assert 0 < total.double().norm() <= 1 + 1e-5


@pytest.mark.parametrize("size", np.geomspace(1e17, 1e27, 21))
def test_a_huge_gradient_is_not_carried_past_the_clip_by_the_rounding_of_its_scale(size):
    total, left = torch.zeros(1, 1), torch.full((1, 1, 1), 1.4e19)
    left_out = add_clipped([total], [products(left, torch.full((1, 1, 1), size))], 1.0)
    assert total.item() == pytest.approx(1 - left_out)
    assert size > 1e18 or not left_out


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_several_inputs_sample_weights_and_a_penalty_are_recorded(dtype, caplog):
    class Two(nn.Linear):
        def forward(self, left, right):
            return super().forward(left + right)

    class Penalised(Line):
        def build(self):
            model = Two(1, 1, bias=False, dtype=dtype)
            nn.init.ones_(model.weight)
            return model

        def loss(self, output, target):
            return super().loss(output, target) + 5 * self.model.weight.sum()

    inputs = {"right": np.array([[1.0], [0.0]]), "left": np.array([[2.0], [1.0]])}
    _, training = private(Penalised, (inputs, np.array([1.0, 0.0]), np.array([2.0, 3.0])))
    assert Sums(training, [0, 1], clip=100).vectors[0] == 2 * (12 + 5) + 3 * (2 + 5)
    assert "one at a time" not in caplog.text


def test_a_step_by_hand(caplog):
    """The rows' gradients are (-2, -2), and (-8, -8), which is clipped to (-3, -3)."""
    backend, training = private(Line, (np.ones((2, 1)), np.array([1.0, 4.0])))
    plan = Plan(sampling_rate=1, steps_per_round=1, rounds=1, noise_multiplier=0, delta=0.1)
    steps = DpSgd(plan, 2, 2, 18**0.5, SecretRandom(bytes(32)))
    training.train(steps, {"learning_rate": 0.5})
    assert [tensor.item() for tensor in backend.get_weights()] == pytest.approx([1.25, 1.25])
    backend.set_weights([[[0]], [0]])
    training.train(steps, {"learning_rate": 0.5, "class_weight": {1: 0}})
    assert [tensor.item() for tensor in backend.get_weights()] == pytest.approx([0.75, 0.75])
    assert "one at a time" not in caplog.text


def raising(action):
    return function(lambda x: action() if x.abs().max() > 100 else x)


def refuse():
    raise InputError("too large")


@pytest.mark.parametrize(
    ("layer", "value", "label"),
    [
        (nn.Tanh(), 1, 99),
        (function(catching), 1e6, 0),
        (raising(refuse), 1e6, 0),
        (raising(sys.exit), 1e6, 0),
    ],
)
def test_a_row_that_raises_leaves_no_trace_in_the_others(layer, value, label):
    def change(rows):
        backend, training = private(recipe, (x[:rows], y[:rows]))
        backend.set_weights(start)
        for _ in range(2):
            training.train(one_step(8, rows), {})
        return np.concatenate([tensor.ravel() for tensor in backend.get_weights()])

    (x, y), recipe = blobs(8), around(layer)
    x[7], y[7] = value, label
    start = TorchBackend(recipe, use_cuda=False).get_weights()
    assert change(8) == pytest.approx(change(7), abs=1e-6)


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, at: x.index_fill(0, at, 9),
        lambda x, at: x.index_add(0, at, x[:1]),
        lambda x, at: x.index_put((at,), x[:1]),
        lambda x, at: x.scatter(0, at, x[:1]),
        lambda x, at: x * x.index_select(0, at),
        lambda x, at: x * x[at],
        lambda x, at: x * F.embedding(at, x[:, None])[0],
    ],
)
def test_an_index_beyond_a_rows_own_values_does_not_reach_its_neighbours(pick):
    class Picking(nn.Linear):
        def forward(self, x, at):
            return torch.stack([*map(pick, super().forward(x), at)])

    (x, y), places = blobs(5), np.array([[5], [2], [1], [-1], [0]])
    members = {"build": lambda _: Picking(4, 4), "build_optimizer": Line.build_optimizer}
    backend, training = private(type("Picked", (Classifier,), members), ((x, places), y))

    def change(*rows):
        plan = Plan(sampling_rate=1, steps_per_round=1, rounds=1, noise_multiplier=0, delta=0.1)
        sample = SimpleNamespace(
            sample=lambda *_: np.array(rows), seeds=lambda n: np.zeros(n, int), normal=np.zeros
        )
        backend.set_weights(start)
        training.train(DpSgd(plan, 1, 5, 0.1, sample), {})
        return backend.get_weights()[0] - start[0]

    start = backend.get_weights()
    for rows in ((0, 1), (2, 3, 4)):
        assert change(*rows) == pytest.approx(sum(map(change, rows)), abs=1e-6)
    assert change(1).any()


@pytest.mark.parametrize("layer", [nn.Dropout(), function(lambda x: x * np.random.rand())])
def test_random_layers_repeat_with_the_secret_alone(layer):
    def trained(key, public_seed):
        backend, training = private(recipe, blobs())
        backend.set_weights(start)
        torch.manual_seed(public_seed), np.random.seed(public_seed)
        training.train(one_step(40, key=key), {"seed": public_seed})
        return backend.get_weights()

    recipe = around(layer)
    start = TorchBackend(recipe, use_cuda=False).get_weights()
    assert same(trained(1, public_seed=1), trained(1, public_seed=2))
    assert not same(trained(1, public_seed=1), trained(2, public_seed=1))


def test_what_an_optimiser_draws_does_not_depend_on_the_sample():
    def build_optimizer(_, parameters):
        optimizer = torch.optim.SGD(parameters)
        optimizer.register_step_post_hook(lambda *_: draws.append(torch.rand(1).item()))
        return optimizer

    draws, noisy = [], function(lambda x: x + torch.randn_like(x))
    _, training = private(around(noisy, build_optimizer=build_optimizer), blobs())
    for rows in (0, 1, 2):
        training.train(one_step(40, rows), {})
    assert draws == [draws[0]] * 3


def test_each_row_and_each_dropout_layer_has_a_mask_of_its_own():
    model = nn.Sequential(nn.Dropout(0.2), nn.Dropout(0.5), nn.Linear(20_000, 1, bias=False))
    recipe = type("Wide", (Line,), {"build": lambda _: model, "loss": lambda _, o, t: o.sum()})
    _, training = private(recipe, (np.ones((2, 20_000)), np.ones(2)))
    first, second = Sums(training, [0], [1], clip=1e6).vectors
    assert set(first) == {0, 1 / 0.4}
    assert (first > 0).mean() == pytest.approx(0.4, abs=0.02)
    assert (first * second > 0).mean() == pytest.approx(0.4**2, abs=0.02)


def test_a_dataset_augments_each_row_by_its_own_seed():
    class Noisy(TensorDataset):
        def __getitem__(self, row):
            x, y = super().__getitem__(row)
            return x + np.random.normal() + torch.randn(4), y

    _, training = private(around(nn.ReLU()), Noisy(*map(torch.tensor, blobs())))
    both, first, second = Sums(training, [0, 1], [0], [1]).vectors
    assert both == pytest.approx(first + second, abs=1e-6)
    assert sha256_of(training.content()) == sha256_of(training.content())


def test_a_field_that_is_no_tensor_is_refused_and_not_dropped():
    items = [({"input": torch.ones(4), "ward": "east"}, 0)] * 4
    with pytest.raises(InputError, match="the rows hold a str"):
        private(around(nn.ReLU()), Subset(items, range(4)))


def test_a_datasets_item_of_another_form_changes_no_other_row():
    def item(values, dtype=torch.uint8, order=1):
        inputs = {"x": torch.tensor(values, dtype=dtype), "factor": torch.ones(1, dtype=dtype)}
        return dict([*inputs.items()][::order]), 0

    class Negating(nn.Linear):
        def forward(self, x, factor):
            return super().forward((-x[:, :2] * factor).float())  # An unsigned byte wraps around.

    items = [item([9, 2]), item([1, 1], torch.float32), item([9, 2], order=-1), item([9, 2, 5])]
    members = {"build": lambda _: Negating(2, 1), "loss": lambda _, output, target: output.sum()}
    _, training = private(type("Bytes", (Classifier,), members), Subset(items, range(4)))
    together, *alone = Sums(training, range(4), *zip(range(4))).vectors
    assert together == pytest.approx(sum(alone), abs=1e-6) and alone[0].all()
    assert alone[0] == pytest.approx(alone[2]) and alone[0] == pytest.approx(alone[3])
    assert len([*training.content()]) == 4 * 3


class Remembering(nn.Module):
    total = 0

    def forward(self, x):
        self.total += x.detach().mean()
        return x + self.total


@dataclass(slots=True)
class Slotted:
    largest: float


class Keeping(nn.Module):
    """Keeps the largest value above 50 that it has seen, which no made-up row shows."""

    shared: ClassVar = deque([50.0])

    def __init__(self, write, read):
        super().__init__()
        self.write, self.read = write, read
        self.register_buffer("buffer", torch.tensor(50.0))
        self.register_buffer("unsaved", torch.tensor(50.0), persistent=False)
        self.frozen = nn.Parameter(torch.tensor(50.0), requires_grad=False)
        self.trained = nn.Parameter(torch.tensor(60.0))
        self.notes = SimpleNamespace(array=np.array(50.0), seen={"largest": 50.0})
        self.slotted, self.bound = Slotted(50.0), partial(max, [50.0])

    def forward(self, x):
        self.write(self, x.detach().abs().max().clamp(min=50))
        return x * self.read(self) / 50


def through_data(name):
    return (
        lambda m, value: getattr(m, name).data.copy_(torch.maximum(getattr(m, name).data, value)),
        lambda m: getattr(m, name).clone(),
    )


def if_large(write, read):
    return lambda m, value: value > 50 and write(m, value), read


def in_a_closure():
    largest = 50.0

    def write(_, value):
        nonlocal largest
        largest = value

    return write, lambda _: largest


@pytest.mark.parametrize(
    ("write", "read"),
    [
        *map(through_data, ("buffer", "unsaved", "frozen", "trained")),
        *(if_large(*through_data(name)) for name in ("buffer", "unsaved", "frozen", "trained")),
        (lambda m, value: setattr(m, "buffer", m.buffer.maximum(value)), lambda m: m.buffer),
        if_large(lambda m, value: setattr(m.buffer, "data", value), lambda m: m.buffer),
        if_large(lambda m, value: m.buffer.numpy().fill(value), lambda m: m.buffer),
        if_large(lambda m, value: setattr(m, "new", value), lambda m: getattr(m, "new", 50)),
        if_large(lambda m, value: m.notes.array.fill(value), lambda m: float(m.notes.array)),
        if_large(lambda m, v: m.notes.seen.update(largest=v), lambda m: m.notes.seen["largest"]),
        if_large(lambda m, value: m.shared.append(value), lambda m: m.shared[-1]),
        if_large(lambda m, v: setattr(Keeping, "new", v), lambda m: getattr(m, "new", 50)),
        if_large(lambda m, v: m.trained.register_hook(lambda g: g * v), lambda m: m.trained),
        if_large(*in_a_closure()),
        if_large(lambda m, v: setattr(m.slotted, "largest", v), lambda m: m.slotted.largest),
        if_large(lambda m, value: m.bound.args[0].append(value), lambda m: m.bound()),
    ],
)
def test_what_a_row_writes_reaches_neither_another_row_nor_the_weights(write, read):
    x, y = blobs(3)
    x[1] *= 1e4
    backend, training = private(around(Keeping(write, read)), (x, y))
    before = backend.get_weights()
    first, large, last, together, again = Sums(training, [0], [1], [2], [0, 1, 2], [0]).vectors
    assert first.any() and first.tobytes() == again.tobytes()
    assert together == pytest.approx(first + large + last, abs=1e-6)
    assert same(backend.get_weights(), before)


def test_a_lazy_model_is_built_without_a_real_row():
    model = nn.Sequential(Keeping(*through_data("buffer")), nn.LazyLinear(3))
    estimator = type("Lazy", (Classifier,), {"build": lambda _: model})()
    estimator._build_for((np.full((2, 4), 99.0), np.zeros(2, int)))
    assert model[1].weight.shape == (3, 4) and model[0].buffer == 50


def test_a_job_stores_a_buffer_as_it_was_built(tmp_path):
    settings = {"epsilon": 1, "delta": 1e-5, "ledger": tmp_path / "ledger"}
    recipe, (x, y) = around(Keeping(*through_data("buffer"))), blobs()
    store = tmp_path / "store"
    last = simulate(recipe, [(1e4 * x, y)], job="job", store=store, worker_settings=settings)
    assert dict(zip(last.names, last.weights, strict=True))["1.buffer"] == 50


def cox(output, times):
    risks = output[times.argsort(descending=True), 0]
    return (risks.logcumsumexp(0) - risks).mean()


def ranking(output, target):
    gaps = output[target == 1, 0][:, None] - output[target == 0, 0]
    return F.softplus(-gaps).mean()


def weighted(*weights, **options):
    return lambda o, t: F.cross_entropy(o, t, weight=torch.tensor(weights), **options)


@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        (cox, float),
        (ranking, float),
        (ranking, int),
        (lambda o, t: F.mse_loss(o[:, 0], t).sqrt(), float),
        (lambda o, t: F.cross_entropy(o @ o.T, torch.arange(len(o))), int),
        (lambda o, t: F.cross_entropy(o, t) + o.mean(0).square().sum(), int),
        (weighted(1.0, 9.0, 1.0), int),
        (weighted(1.0, 1.0, 1.2), int),
    ],
)
def test_a_loss_that_needs_the_other_rows_is_refused(loss, labels):
    x, y = blobs()
    for rows in (40, 0):
        with pytest.raises(InputError, match=r'other rows of its batch.*reduction="none"'):
            private(with_loss(loss), (x[:rows], y[:rows].astype(labels)))


@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        (weighted(1.0, 1.0, 9.0, reduction="none"), blobs()[1]),
        (weighted(1.0, 1.0, 9.0, reduction="sum"), blobs()[1]),
        (weighted(2.0, 2.0, 2.0), blobs()[1]),
        (nn.CrossEntropyLoss(ignore_index=0, label_smoothing=0.1), blobs()[1]),
        (nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, 2, 3])), np.eye(3)[blobs()[1]]),
        (lambda o, t: F.binary_cross_entropy(o[:, 0].sigmoid(), t), np.ones(40)),
        (lambda o, t: F.mse_loss(o[:, 0] + torch.randn(len(o)), t), np.ones(40)),
        (
            lambda o, t: F.cross_entropy(o[:, :, None].expand(-1, -1, 5), t, ignore_index=0),
            np.ones((40, 5), int),
        ),
    ],
)
def test_a_loss_of_single_rows_is_accepted(loss, labels, caplog):
    _, training = private(with_loss(loss), (blobs()[0], labels))
    assert Sums(training, range(40)).vectors[0].any()
    assert "one at a time" not in caplog.text


@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        (lambda o, t: -torch.distributions.Bernoulli(logits=o[:, 0]).log_prob(t), np.ones(40)),
        (lambda o, t: F.cross_entropy(o, t - 1), blobs()[1] + 1),
    ],
)
def test_a_loss_that_rejects_some_made_up_rows_is_accepted(loss, labels):
    _, training = private(with_loss(loss), (blobs()[0], labels))
    training.train(DryRun(40, 1), {})
    assert Sums(training, range(40)).vectors[0].any()


def test_a_label_that_one_hot_rejects_fails_as_in_a_plain_loop():
    x, y = blobs()
    y[5] = 3
    _, training = private(with_loss(lambda o, t: (o * F.one_hot(t, num_classes=3)).sum(1)), (x, y))
    with pytest.raises(InputError, match="fails on row 5"):
        training.train(DryRun(40, 1), {})


def test_rows_without_a_finite_gradient_are_counted(caplog):
    x, y = blobs()
    x[3:, 0] = np.nan
    private(around(nn.Tanh()), (x, y))[1].train(DryRun(40, 1), {})
    assert "37 gradients of single rows are not finite" in caplog.text
    with pytest.raises(InputError, match="no row has a finite gradient"):
        private(around(nn.Tanh()), (x[3:], y[3:]))[1].train(DryRun(37, 1), {})


def test_class_weights_that_the_loss_cannot_take_fail_without_any_row():
    x, y = blobs()
    _, training = private(around(nn.Tanh()), (x[:0], y[:0]))
    for _ in range(2):
        with pytest.raises(InputError, match='reduction="none"'):
            training.train(one_step(40, 0), {"class_weight": {1: 2}})
    training.train(one_step(40, 0), {})


@pytest.mark.parametrize(("use_cuda", "device"), [(None, "cpu"), (True, "cuda")])
def test_a_gpu_is_used_only_if_it_is_asked_for(use_cuda, device, monkeypatch):
    backend, moves = TorchBackend(Line, use_cuda=use_cuda), ["cuda"]
    monkeypatch.setattr(backend.estimator.model, "to", moves.append)
    backend.device = "cuda"
    backend._private_training((np.ones((2, 1)), np.ones(2)))
    assert backend.device == moves[-1] == device


def test_what_could_not_honour_the_guarantee_is_refused():
    def squeezed(_, output, target):
        return F.cross_entropy(output[:, :3], target)

    centred = function(lambda x: x - x.mean(0))
    loader = DataLoader(TensorDataset(*map(torch.tensor, blobs())))
    for recipe, data, message in (
        (Classifier, blobs(), "changes the layer '1' as it reads rows"),
        (around(Remembering()), blobs(), "changes an attribute"),
        (around(nn.utils.spectral_norm(nn.Linear(4, 4))), blobs(), r"changes 1\.weight_u"),
        (around(function(torch.squeeze), loss=squeezed), blobs(), "a batch of one made-up row"),
        (around(nn.Sequential(nn.Dropout(), centred)), blobs(), "output for a row depends"),
        (around(Wired(lambda m, x: m.a(x)[0], a=nn.GRU(4, 4))), blobs(), "batch_first=True"),
        (around(nn.ReLU()), loader, "without its DataLoader"),
        (OwnLoop, blobs(), r"train\(\) of its own"),
    ):
        with pytest.raises(InputError, match=message):
            private(recipe, data)


def test_site_level_noise_leaves_constant_buffers_alone(tmp_path, caplog):
    def count(module, x):
        module.total += 1e6
        return x

    def build(_):
        model = nn.Sequential(nn.Linear(4, 3), Wired(count), nn.BatchNorm1d(3))
        model[1].register_buffer("mask", torch.ones(3, 3).tril())
        model[1].register_buffer("total", torch.zeros(()))
        return model

    recipe = type("Masked", (Classifier,), {"build": build})
    settings = {"job": "job", "store": tmp_path / "store", "strategy": Clipped(FedAvg(), 1)}
    settings |= {"site_epsilon": 1e5, "site_delta": 1e-5, "privacy_key": tmp_path / "key"}
    last = simulate(recipe, [(blobs()[0] + 5, blobs()[1])] * 2, rounds=2, **settings)
    tensors = dict(zip(last.names, last.weights, strict=True))
    assert (tensors["1.mask"] == np.tri(3)).all()
    assert tensors["1.total"] == 0 and "A site has changed tensor '1.total'" in caplog.text
    # The buffer that is held has not used up the clip, or the statistics could not have moved.
    assert np.abs(tensors["2.running_mean"]).max() > 0.5


KILLED_IN_ROUND_TWO = """
import os
from pathlib import Path

import torch
from torch import nn

from sedna_like import TorchEstimator


class Model(TorchEstimator):
    keep_optimizer = True

    def build(self):
        return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 3))

    def loss(self, output, target):
        return nn.functional.cross_entropy(output, target, reduction="none")

    def build_optimizer(self, parameters):
        optimizer = torch.optim.Adam(parameters)
        optimizer.register_step_post_hook(die_once)
        return optimizer


def die_once(optimizer, *_):
    if next(iter(optimizer.state.values()))["step"] == 6 and Path("armed").exists():
        Path("armed").unlink()
        os._exit(9)
"""


def test_a_worker_that_is_killed_within_a_round_repeats_it_for_free(tmp_path, command):
    def worker(job, name):
        return command(
            *("worker", "--job", "job", "--aggregator", job.address, "--name", "a"),
            *("--estimator", "model.py:Model", "--train-data", "data.npz", "--state-dir", name),
            *("--epsilon", 3, "--delta", 1e-5, "--ledger", f"{name}.ledger"),
        )

    def trained(name):
        job, sent = Job(tmp_path / f"{name}-store"), {"batch_size": 10, "class_weight": {1: 2}}
        aggregator = job.aggregator(workers=1, rounds=3, hyperparameters=sent)
        if (tmp_path / "armed").exists():
            worker(job, name).wait(9)
            charges = read_ledger(tmp_path / f"{name}.ledger").accounts[0].charges
            assert [bool(charge.outputs) for charge in charges] == [True, False]
        worker(job, name).wait()
        return finish(aggregator).weights, (tmp_path / f"{name}.ledger").read_bytes()

    x, y = blobs()
    np.savez(tmp_path / "data.npz", x=x, y=y)
    (tmp_path / "model.py").write_text(KILLED_IN_ROUND_TWO)
    with Ledger(tmp_path / "calm.ledger").held():
        shutil.copy(tmp_path / "calm.ledger", tmp_path / "killed.ledger")
    calm_weights, calm_ledger = trained("calm")
    (tmp_path / "armed").touch()
    weights, ledger = trained("killed")
    assert same(weights, calm_weights) and ledger == calm_ledger
