"""Under DP-SGD, every layer of PyTorch gives the gradients of a plain loop over single rows."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from sedna_like import TorchEstimator
from sedna_like.backend.torch.row_draws import SameMasks
from tests.support.torch_models import Sums, Wired, private

pytestmark = pytest.mark.slow

ROWS = 5
TOKENS = "tokens"


def behind_linear(layer, *shape):
    """Put weights before a layer, so that its gradient for its input counts too."""
    return nn.Sequential(nn.Linear(shape[-1], shape[-1]), layer), shape


def first_output(layer):
    return Wired(lambda m, x: m.layer(x)[0], layer=layer)


def attention(call=lambda layer, x: layer(x, x, x), **options):
    layer = nn.MultiheadAttention(4, 2, batch_first=True, **options)
    return Wired(lambda m, x: call(m.layer, x)[0], layer=layer), (3, 4)


def tied(*shape):
    first, second = nn.Linear(24, 24), nn.Linear(24, 24)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second), shape


def tied_embedding():
    table, head = nn.Embedding(6, 4), nn.Linear(4, 6)
    head.weight = table.weight
    return nn.Sequential(table, head), TOKENS


def half_frozen():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[0].bias.requires_grad_(False), model[1].weight.requires_grad_(False)
    return model, (4,)


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, **options)


def wired(function, *shape):
    return Wired(function, a=nn.Linear(shape[-1], shape[-1])), shape


def write_into_zeros(m, x):
    output = torch.zeros(len(x), 6)
    output[:, 1:5] += m.a(x)
    return output


def clamped(x, in_place):
    if in_place:
        x.data.clamp_(-1, 1)
    else:
        x.data = x.data.clamp(-1, 1)
    return x


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -2 * gradient


CAUSAL = nn.Transformer.generate_square_subsequent_mask(3)
RECORDED = {
    "linear": lambda: (nn.Linear(4, 3), (4,)),
    "linear without bias": lambda: (nn.Linear(4, 3, bias=False), (4,)),
    "wide linear on a sequence": lambda: behind_linear(nn.Linear(24, 30), 3, 24),
    "narrow linear on a sequence": lambda: behind_linear(nn.Linear(4, 3, bias=False), 2, 9, 4),
    "large layer norm": lambda: behind_linear(nn.LayerNorm([40, 30]), 40, 30),
    "bilinear": lambda: (Wired(lambda m, x: m.a(x, x.cos()), a=nn.Bilinear(4, 4, 3)), (4,)),
    "tied weights": lambda: tied(24),
    "tied weights on a sequence": lambda: tied(2, 24),
    "a layer used twice": lambda: wired(lambda m, x: m.a(m.a(x).tanh()), 24),
    "a weight and its transpose": lambda: wired(lambda m, x: m.a(x).tanh() @ m.a.weight, 24),
    "a weight used directly": lambda: wired(lambda m, x: m.a(x) * m.a.weight.sum(0), 4),
    "an unused layer": lambda: (
        Wired(lambda m, x: m.a(x), a=nn.Linear(4, 2), b=nn.GRU(2, 2)),
        (4,),
    ),
    "half frozen": half_frozen,
    "pruned": lambda: (prune.random_unstructured(nn.Linear(4, 3), "weight", 0.5), (4,)),
    "weight norm": lambda: (parametrizations.weight_norm(nn.Linear(4, 3)), (4,)),
    "orthogonal": lambda: (parametrizations.orthogonal(nn.Linear(4, 4)), (4,)),
    "in place": lambda: wired(lambda m, x: m.a(x.mul_(2)).add_(x).relu_(), 4),
    "a write through data": lambda: wired(lambda m, x: clamped(m.a(x), in_place=True), 4),
    "a slice written": lambda: wired(write_into_zeros, 4),
    "a backward of its own": lambda: wired(lambda m, x: Reversed.apply(m.a(x)), 4),
    "checkpointed": lambda: wired(lambda m, x: checkpoint(m.a, x, use_reentrant=False), 4),
    "noise": lambda: wired(lambda m, x: m.a(x + torch.randn_like(x)) * torch.rand(4), 4),
    "noise from the row": lambda: wired(lambda m, x: m.a(torch.bernoulli(x.sigmoid())), 4),
    "gumbel": lambda: wired(lambda m, x: F.gumbel_softmax(m.a(x)), 4),
    **{
        f"conv{axes}d, {mode}": lambda axes=axes, mode=mode: behind_linear(
            getattr(nn, f"Conv{axes}d")(2, 3, 3, padding=1, padding_mode=mode), 2, *[4] * axes
        )
        for axes in (1, 2, 3)
        for mode in ("zeros", "reflect", "replicate", "circular")
    },
    **{
        f"conv2d, {options}": lambda options=options: behind_linear(
            nn.Conv2d(4, 8, (2, 3), **options), 4, 6, 7
        )
        for options in (
            {"groups": 2},
            {"groups": 4, "bias": False},
            {"stride": (2, 3), "padding": (0, 2)},
            {"dilation": 2},
            {"padding": "same"},
        )
    },
    "channels last": lambda: (
        nn.Sequential(
            Wired(lambda _, x: x.permute(0, 3, 1, 2)),
            *(nn.Conv2d(3, 4, 2), nn.GroupNorm(2, 4), nn.Dropout(), nn.MaxPool2d(2)),
            *(nn.Conv2d(4, 4, 2), nn.AdaptiveAvgPool2d(1)),
        ),
        (8, 8, 3),
    ),
    "weights with channels last": lambda: (
        nn.Sequential(nn.Conv2d(3, 4, 2), nn.GroupNorm(2, 4)).to(memory_format=torch.channels_last),
        (3, 4, 4),
    ),
    "transposed conv1d": lambda: behind_linear(nn.ConvTranspose1d(2, 3, 3, dilation=2), 2, 5),
    "transposed conv2d": lambda: behind_linear(nn.ConvTranspose2d(4, 2, 3, 2, 1, 1, 2), 4, 3, 3),
    "one-hot": lambda: (
        Wired(lambda m, x: m.a(F.one_hot(x, 6).float()), a=nn.Linear(6, 2)),
        TOKENS,
    ),
    "embedding": lambda: (nn.Embedding(6, 4), TOKENS),
    "embedding with padding": lambda: (nn.Embedding(6, 4, padding_idx=-4), TOKENS),
    "embedding by frequency": lambda: (nn.Embedding(6, 4, scale_grad_by_freq=True), TOKENS),
    "embedding used twice": lambda: (
        Wired(lambda m, x: m.a(x) * m.a(x.flip(1)), a=nn.Embedding(6, 4, padding_idx=1)),
        TOKENS,
    ),
    "embedding tied to the head": tied_embedding,
    **{
        repr(layer): lambda layer=layer: behind_linear(layer, 4, 4, 4)
        for layer in (
            nn.LayerNorm(4),
            nn.LayerNorm([4, 4], bias=False),
            nn.RMSNorm(4),
            nn.GroupNorm(2, 4),
            nn.InstanceNorm2d(4, affine=True),
            nn.BatchNorm2d(4).requires_grad_(False),
            nn.LocalResponseNorm(2),
            nn.MaxPool2d(3, 2, 1, ceil_mode=True),
            nn.AvgPool2d(3, 1, 1, count_include_pad=False),
            nn.LPPool2d(2, 2),
            nn.AdaptiveAvgPool2d(1),
            nn.AdaptiveAvgPool2d(3),
            nn.AdaptiveMaxPool2d(3),
            nn.FractionalMaxPool2d(2, 2),
            nn.Upsample(scale_factor=2),
            nn.Upsample(scale_factor=1.5, mode="bilinear"),
            nn.PixelShuffle(2),
            nn.Unfold(2),
            nn.ReLU(inplace=True),
            nn.SiLU(inplace=True),
            nn.ELU(inplace=True),
            nn.Hardswish(),
            nn.GELU(),
            nn.GLU(),
            nn.LogSigmoid(),
            nn.Softmax(1),
            nn.PReLU(4),
            nn.RReLU(),
            nn.Dropout(0.3),
            nn.Dropout(0.3, inplace=True),
            nn.Dropout2d(0.3),
            nn.AlphaDropout(0.3),
        )
    },
    **{
        f"{kind.__name__}, {options}": lambda kind=kind, options=options: behind_linear(
            first_output(kind(4, 5, batch_first=True, **options)), 3, 4
        )
        for kind, options in (
            (nn.RNN, {"nonlinearity": "relu", "bias": False}),
            (nn.GRU, {}),
            (nn.GRU, {"num_layers": 2, "bidirectional": True, "dropout": 0.3}),
            (nn.LSTM, {}),
            (nn.LSTM, {"num_layers": 2, "bidirectional": True, "dropout": 0.3}),
            (nn.LSTM, {"proj_size": 2}),
        )
    },
    "time first": lambda: (
        Wired(lambda m, x: m.a(x.transpose(0, 1))[0][-1], a=nn.GRU(4, 3)),
        (3, 4),
    ),
    "lstm cell": lambda: (first_output(nn.LSTMCell(4, 3)), (4,)),
    "gru cell": lambda: (nn.GRUCell(4, 3), (4,)),
    "attention": attention,
    "attention with extras": lambda: attention(add_bias_kv=True, add_zero_attn=True, dropout=0.3),
    "attention across": lambda: attention(
        lambda a, x: a(x, x[..., :2], x[..., 1:]), kdim=2, vdim=3
    ),
    "attention with a mask": lambda: attention(
        lambda a, x: a(x, x, x, attn_mask=CAUSAL, need_weights=False), bias=False
    ),
    "attention with padding": lambda: attention(lambda a, x: a(x, x, x, x[..., 0] > x[:, :1, 0])),
    "encoder layer": lambda: (encoder_layer(), (3, 4)),
    "encoder": lambda: (
        Wired(
            lambda m, x: m.a(x, CAUSAL, is_causal=True),
            a=nn.TransformerEncoder(encoder_layer(dropout=0, activation="gelu"), 2),
        ),
        (3, 4),
    ),
    "decoder layer": lambda: (
        Wired(
            lambda m, x: m.a(x, x.cos()),
            a=nn.TransformerDecoderLayer(4, 2, 8, batch_first=True, norm_first=True),
        ),
        (3, 4),
    ),
}
OTHERS = {
    "a branch on values": lambda: wired(lambda m, x: m.a(x) if x.sum() > 0 else m.a(x).sin(), 4),
    "a list of values": lambda: wired(lambda m, x: m.a(x) * max(1, *x[0].tolist()), 4),
    "a shape from values": lambda: wired(lambda m, x: m.a(x) + x[x > 1].sum(), 4),
    "numpy on a row": lambda: wired(lambda m, x: m.a(torch.tensor(x.numpy().clip(-1, 1))), 4),
    "a rare draw from numpy": lambda: wired(lambda m, x: m.a(x) * (np.random.rand() < 0.9), 4),
    "data assigned": lambda: wired(lambda m, x: m.a(clamped(x, in_place=False)), 4),
    "sparse embedding": lambda: (nn.Embedding(6, 4, sparse=True), TOKENS),
    **{
        f"bag, {mode}": lambda mode=mode: (nn.EmbeddingBag(6, 4, mode=mode, padding_idx=2), TOKENS)
        for mode in ("sum", "mean", "max")
    },
}


class Fitting(TorchEstimator):
    def loss(self, output, target):
        # Each output gets another target, or a normalised output would have no gradient.
        output = output.flatten(1)
        return (output - target * torch.arange(output.shape[1]).cos()).square().mean()


def plain_loop(estimator, x, y):
    weights = [weight for weight in estimator.model.parameters() if weight.requires_grad]
    estimator.model.train()
    for layer in estimator.model.modules():
        layer.training = not isinstance(layer, nn.BatchNorm2d)
    for row in range(ROWS):
        torch.manual_seed(Sums.seed_of(row)), np.random.seed(Sums.seed_of(row))
        with SameMasks(Sums.seed_of(row)):
            loss = estimator.loss(estimator.model(torch.tensor(x[[row]])), torch.tensor(y[[row]]))
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        yield torch.cat([gradient.to_dense().flatten() for gradient in gradients]).numpy()


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:LSTM with projections")
@pytest.mark.parametrize("name", RECORDED | OTHERS)
def test_the_clipped_sum_is_that_of_a_plain_loop(name, caplog, capfd):
    torch.manual_seed(0)
    (model, shape), random = (RECORDED | OTHERS)[name](), np.random.default_rng(0)
    y = random.normal(size=(ROWS + 1, 1)).astype("f4")
    if shape == TOKENS:
        x, y[-1] = random.integers(6, size=(ROWS + 1, 7)), np.nan
    else:
        x = random.normal(size=(ROWS + 1, *shape)).astype("f4")
        x[-1], y[-1] = np.inf if "noise" in name else np.nan, np.nan
    backend, training = private(type("Model", (Fitting,), {"build": lambda _: model}), (x, y))
    rows = np.array([*plain_loop(backend.estimator, x, y)])
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    clip = float(np.median(norms))
    expected = (rows * clip / np.maximum(norms, clip)).sum(0)
    # The last row is not finite. It adds nothing, and must not spill into its neighbours.
    found, first, rest = Sums(training, [0, 1, ROWS, 2, 3, 4], [0], [1, 2, 3, 4], clip=clip).vectors
    assert first + rest == pytest.approx(found, abs=2e-5 * clip)
    assert clip > 0 and found == pytest.approx(expected, abs=2e-5 * clip)
    assert name in OTHERS or "one at a time" not in caplog.text
    assert not capfd.readouterr().err
