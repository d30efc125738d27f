"""Kinds of PyTorch model and loop. Each is an estimator, and also says how a plain loop trains it.

The members that start with `plain` use nothing of sedna_like.
"""

import copy
from collections import OrderedDict
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import nn, optim
from torch.nn import functional
from torch.nn.utils import parametrizations, rnn
from torch.optim import lr_scheduler, swa_utils
from torch.utils import data

from sedna_like import TorchEstimator
from tests.support.torch_models import Wired

_random = np.random.default_rng(0)
X = torch.tensor(_random.normal(size=(24, 4)), dtype=torch.float32)
Y = X[:, :3].argmax(1)
SEQUENCES = torch.tensor(_random.normal(size=(24, 5, 4)), dtype=torch.float32)
RAGGED = [(sequence[: 2 + at % 4], Y[at]) for at, sequence in enumerate(SEQUENCES)]
TOKENS = torch.tensor(_random.integers(0, 20, (24, 5)))
BATCH_SIZE = 8


class Kind(TorchEstimator):
    keep_optimizer = True
    x, y = X, Y
    format = "safetensors"
    """The format of its export. ONNX takes seconds, so it is for kinds that differ in `forward`."""
    steps_scheduler_by_batch = False

    def build(self):
        return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))

    def loss(self, output, target):
        return functional.cross_entropy(output, target)

    def build_optimizer(self, parameters):
        return optim.SGD(parameters, 0.1, momentum=0.9)

    def data(self):
        return self.x.numpy(), self.y.numpy()

    def inputs(self):
        return self.x.numpy()

    def plain_batches(self, epoch):
        return zip(self.x.split(BATCH_SIZE), self.y.split(BATCH_SIZE), strict=True)

    def plain_loss(self, model, batch):
        return self.loss(model(batch[0]), batch[1])

    def plain_step(self, model, optimizer, batch):
        optimizer.zero_grad()
        loss = self.plain_loss(model, batch)
        loss.backward()
        optimizer.step()
        return loss.item()

    def plain_epoch_end(self, scheduler, loss):
        if scheduler and not self.steps_scheduler_by_batch:
            scheduler.step()

    def plain_predict(self, model):
        return model(self.x)


class FromLoader:
    def plain_batches(self, epoch):
        return self.data()


class BatchNormAndDropout(Kind):
    format = "onnx"

    def build(self):
        return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 3))

    def build_optimizer(self, parameters):
        return optim.AdamW(parameters, 0.01)


class EpochScheduler(Kind):
    def build_scheduler(self, optimizer):
        return lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)


class SchedulerWithFreshOptimizers(Kind):
    keep_optimizer = False

    def build_optimizer(self, parameters):
        return optim.SGD(parameters, 0.1)

    def build_scheduler(self, optimizer):
        parts = lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.CosineAnnealingLR(optimizer, 4)
        return lr_scheduler.SequentialLR(optimizer, list(parts), [1])


class OneCycle(Kind):
    steps_scheduler_by_batch = True

    def build_optimizer(self, parameters):
        return optim.Adam(parameters)

    def build_scheduler(self, optimizer):
        return lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12)


class WarmUpByStep(Kind):
    scheduler_interval, steps_scheduler_by_batch = "step", True

    def build_scheduler(self, optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 9))


class Plateau(Kind):
    def build_scheduler(self, optimizer):
        return lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, threshold=0.9)

    def plain_epoch_end(self, scheduler, loss):
        scheduler.step(loss)


class Lbfgs(Kind):
    build = BatchNormAndDropout.build

    def build_optimizer(self, parameters):
        return optim.LBFGS(parameters, 0.1, max_iter=3)

    def plain_step(self, model, optimizer, batch):
        def closure():
            optimizer.zero_grad()
            loss = self.plain_loss(model, batch)
            loss.backward()
            return loss

        return optimizer.step(closure).item()


class Sam(optim.SGD):
    """Sharpness-aware minimisation, whose closure looks optional and follows a backward pass."""

    @torch.no_grad()
    def step(self, closure=None):
        moves = [(weight, 0.05 * weight.grad) for weight in self.param_groups[0]["params"]]
        for weight, move in moves:
            weight.add_(move)
        with torch.enable_grad():
            closure()
        for weight, move in moves:
            weight.sub_(move)
        super().step()


class SharpnessAware(Kind):
    def build_optimizer(self, parameters):
        return Sam(parameters, 0.1)

    def plain_step(self, model, optimizer, batch):
        def closure():
            optimizer.zero_grad()
            self.plain_loss(model, batch).backward()

        closure()
        optimizer.step(closure)
        return 0


class ClippedGradients(Kind):
    def build_optimizer(self, parameters):
        def clip(*_):
            nn.utils.clip_grad_norm_(parameters, 0.1)

        optimizer = optim.RMSprop(parameters)
        optimizer.register_step_pre_hook(clip)
        return optimizer


class SparseMomentum(Kind):
    x = TOKENS

    def build(self):
        return nn.EmbeddingBag(20, 3, sparse=True)


class SparseAdam(SparseMomentum):
    def build_optimizer(self, parameters):
        return optim.SparseAdam(parameters, 0.1)


class LossWithParameters(Kind):
    def build(self):
        self.centres = nn.Parameter(torch.eye(3))
        return super().build()

    def build_optimizer(self, parameters):
        return optim.Adam([*parameters, self.centres], 0.05)

    def loss(self, output, target):
        return functional.cross_entropy(output @ self.centres, target)


class EmaCopy(Kind):
    format = "onnx"

    def build(self):
        net = BatchNormAndDropout.build(self)
        ema = copy.deepcopy(net).requires_grad_(False)
        return Wired(lambda m, x: m.net(x) if m.training else m.average(x), net=net, average=ema)

    def build_optimizer(self, parameters):
        def follow(*_):
            ours, theirs = (part.state_dict() for part in (self.model.average, self.model.net))
            for key, tensor in ours.items():
                tensor.copy_(0.75 * tensor + 0.25 * theirs[key])

        optimizer = super().build_optimizer(parameters)
        optimizer.register_step_post_hook(follow)
        return optimizer


class WeightAveraging(Kind):
    def build(self):
        net = super().build()
        average = swa_utils.AveragedModel(net)
        return Wired(lambda m, x: m.net(x) if m.training else m.swa(x), net=net, swa=average)

    def build_optimizer(self, parameters):
        optimizer = super().build_optimizer(parameters)
        optimizer.register_step_post_hook(
            lambda *_: self.model.swa.update_parameters(self.model.net)
        )
        return optimizer

    def build_scheduler(self, optimizer):
        return swa_utils.SWALR(optimizer, 0.01, anneal_epochs=3)


class FrozenBase(Kind):
    def build(self):
        return nn.Sequential(nn.Linear(4, 4).requires_grad_(False), super().build())


class Parametrized(Kind):
    def build(self):
        first, last = nn.Linear(4, 6), nn.Linear(6, 3)
        return nn.Sequential(
            parametrizations.spectral_norm(first), parametrizations.weight_norm(last)
        )


class CausalTransformer(Kind):
    """It has tied weights, a mask of minus infinity, expanded positions and padded labels."""

    x, y, format = TOKENS, TOKENS.roll(-1, 1).masked_fill(TOKENS < 4, -100), "onnx"

    def build(self):
        def forward(m, tokens):
            embedded = m.words(tokens) + m.places(m.positions[0])
            return m.head(m.block(embedded, m.mask)).transpose(1, 2)

        model = Wired(
            forward,
            words=nn.Embedding(20, 4),
            places=nn.Embedding(5, 4),
            block=nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
            head=nn.Linear(4, 20),
            mask=nn.Buffer(nn.Transformer.generate_square_subsequent_mask(5)),
            positions=nn.Buffer(torch.arange(5).expand(2, 5)),
        )
        model.head.weight = model.words.weight
        return model


class Graph(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.edges = nn.Buffer(torch.eye(4).roll(1, 0).to_sparse())
        self.scale = nn.Buffer(torch.tensor(2.0).to(torch.float8_e4m3fn))
        self.unknown = nn.Buffer(torch.tensor(torch.nan))

    def get_extra_state(self):
        return {"version": 2}

    def set_extra_state(self, state):
        assert state == {"version": 2}

    def forward(self, x):
        return super().forward((self.edges @ x.T).T) * self.scale.float()


class SparseAndOtherConstants(Kind):
    def build(self):
        return Graph()


class ComplexWeights(Kind):
    def build(self):
        return Wired(
            lambda m, x: (torch.fft.rfft(x) * m.filter * m.turn).abs(),
            filter=nn.Parameter(torch.randn(3, dtype=torch.complex64)),
            turn=nn.Buffer(torch.polar(torch.ones(3), torch.arange(3.0))),
        )

    def build_optimizer(self, parameters):
        return optim.Adam(parameters, 0.05)


class WeightedSampler(FromLoader, Kind):
    def data(self):
        sampler = data.WeightedRandomSampler(1 + 3 * (Y == 0), 24)
        return data.DataLoader(data.TensorDataset(X, Y), BATCH_SIZE, sampler=sampler)


class SamplerWithEpochs(Kind):
    def data(self):
        rows = data.TensorDataset(X, Y)
        return data.DataLoader(rows, BATCH_SIZE, sampler=data.DistributedSampler(rows, 1, 0))

    def plain_batches(self, epoch):
        loader = self.data()
        loader.sampler.set_epoch(epoch)
        return loader


class Stream(data.IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


class Streamed(Kind):
    def data(self):
        return Stream()


class Masked(nn.Linear):
    def forward(self, values, mask):
        return super().forward(values * mask)


class DictBatches(FromLoader, Kind):
    format = "onnx"
    named: ClassVar = {"values": X, "mask": (X > -1).float()}

    def build(self):
        return Masked(4, 3)

    def data(self):
        rows = data.StackDataset(**self.named, label=Y, id=[f"row {at}" for at in range(24)])
        return data.DataLoader(rows, BATCH_SIZE)

    def inputs(self):
        return {name: part.numpy() for name, part in self.named.items()}

    def plain_loss(self, model, batch):
        return self.loss(model(batch["values"], batch["mask"]), batch["label"])

    def plain_predict(self, model):
        return model(**self.named)


def recurrent():
    return Wired(lambda m, x: m.head(m.gru(x)[1][-1]), gru=nn.GRU(4, 5), head=nn.Linear(5, 3))


class PackedSequences(Kind):
    def build(self):
        return recurrent()

    def collate(self, rows):
        sequences, labels = zip(*rows, strict=True)
        return rnn.pack_sequence(sequences, enforce_sorted=False), torch.stack(labels)

    def data(self):
        return RAGGED

    def inputs(self):
        return SEQUENCES.numpy()

    def plain_batches(self, epoch):
        return data.DataLoader(RAGGED, BATCH_SIZE, collate_fn=self.collate)

    def plain_predict(self, model):
        return model(SEQUENCES.transpose(0, 1))


class TimeFirst(PackedSequences):
    def collate(self, rows):
        sequences, labels = zip(*rows, strict=True)
        return rnn.pad_sequence(sequences), torch.stack(labels)


@dataclass(frozen=True)
class Encoded:
    logits: torch.Tensor
    hidden: torch.Tensor
    attention: None = None


class OutputDataclass(Kind):
    format = "onnx"

    def build(self):
        return Wired(lambda m, x: Encoded(m.net(x), x.tanh()), net=super().build())

    def loss(self, output, target):
        return functional.cross_entropy(output.logits, target)

    def metrics(self, output, target):
        return {"right": (output.logits.numpy().argmax(1) == target.numpy()).mean()}

    def plain_predict(self, model):
        return model(X).logits


class Output(OrderedDict):
    logits = property(lambda self: self["logits"])


class OutputMapping(OutputDataclass):
    format = "safetensors"

    def build(self):
        return Wired(lambda m, x: Output(logits=m.net(x)), net=Kind.build(self))


class SqueezedLastRow(Kind):
    x, y = X[:17], (X[:17, 0] > 0).float()

    def build(self):
        return Wired(lambda m, x: m.line(x).squeeze(), line=nn.Linear(4, 1))

    def loss(self, output, target):
        return functional.binary_cross_entropy_with_logits(output, target)

    def plain_loss(self, model, batch):
        return self.loss(model(batch[0]).reshape(-1), batch[1])


class OneLabelColumn(Kind):
    y = X[:, 0].double() / 3

    def build(self):
        return nn.Linear(4, 1)

    def loss(self, output, target):
        return functional.mse_loss(output, target)

    def plain_loss(self, model, batch):
        return self.loss(model(batch[0]), batch[1][:, None])


class Bfloat16(Kind):
    y = X[:, :3] + 0.001

    def build(self):
        return super().build().bfloat16()

    def loss(self, output, target):
        return functional.mse_loss(output, target)

    def plain_loss(self, model, batch):
        return self.loss(model(batch[0].bfloat16()), batch[1])

    def plain_predict(self, model):
        return model(X.bfloat16()).float()


class Segmentation(Kind):
    x, y, format = SEQUENCES[:, None], (SEQUENCES > 0).byte(), "onnx"

    def build(self):
        return nn.Sequential(nn.LazyConv2d(2, 3, padding=1))

    def plain_loss(self, model, batch):
        return self.loss(model(batch[0]), batch[1].long())


class Variational(Kind):
    y = X

    def build(self):
        def forward(m, x):
            mean = m.encode(x)
            return m.decode(mean + m.training * torch.randn_like(mean)), mean

        return Wired(forward, encode=nn.Linear(4, 2), decode=nn.Linear(2, 4))

    def loss(self, output, target):
        return functional.mse_loss(output[0], target) + output[1].square().mean()

    def plain_predict(self, model):
        return model(X)[0]


class Adversarial:
    """A loop of the user's own, with two optimisers, an EMA copy and a critic outside the model."""

    format = "safetensors"
    x, y, data, inputs = X, Y, Kind.data, Kind.inputs

    def __init__(self):
        net = nn.Linear(4, 4)
        ema = copy.deepcopy(net).requires_grad_(False)
        self.model = Wired(lambda m, x: m.ema(x), net=net, ema=ema)
        self.critic = nn.Linear(4, 1)
        nn.init.ones_(self.critic.weight), nn.init.zeros_(self.critic.bias)
        self.maker = optim.Adam(net.parameters(), 0.05)
        self.judge = optim.Adam(self.critic.parameters(), 0.05, maximize=True)

    def train(self, data, epochs=1, batch_size=BATCH_SIZE, shuffle=False):
        for real in torch.as_tensor(next(iter(data))).repeat(epochs, 1).split(batch_size):
            for optimizer in (self.judge, self.maker):
                optimizer.zero_grad()
                made = self.model.net(torch.randn_like(real))
                (self.critic(real).tanh() - self.critic(made).tanh()).mean().backward()
                optimizer.step()
            self.model.ema.weight.lerp_(self.model.net.weight.detach(), 0.5)

    def plain_predict(self, model):
        return model(X)


KINDS = [
    *(kind for kind in globals().values() if isinstance(kind, type) and Kind in kind.__mro__[1:]),
    Adversarial,
]
