"""`TorchEstimator` and `TorchBackend`, outside a job."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from sedna_like import DataSource, metrics
from sedna_like.backend import BackendBase, TorchBackend
from sedna_like.backend.selection import build_backend
from sedna_like.backend.torch import training
from sedna_like.data import Schema
from sedna_like.errors import InputError
from tests.support.torch_models import Classifier, Line, OwnLoop, blobs, network, same

pytestmark = pytest.mark.slow

ONE_ROW = np.ones((1, 1)), np.ones(1)


def estimator_of(build, base=Classifier, **members):
    return type("Custom", (base,), {"build": lambda _: build(), **members})


def trained(recipe, data, **hyperparameters):
    backend = TorchBackend(recipe)
    backend.train(data, **{"seed": 1} | hyperparameters)
    return backend.get_weights()


def numbers(weights):
    return [tensor.item() for tensor in weights]


def test_a_round_is_a_bare_loop_with_adam():
    backend, (x, y) = TorchBackend(Classifier, use_cuda=False), blobs()
    model = network()
    model.load_state_dict(backend.estimator.model.state_dict())
    result = backend.train((x, y), batch_size=16, shuffle=False, seed=5)
    torch.manual_seed(5)
    optimizer, total = torch.optim.Adam(model.parameters()), 0
    for rows, labels in zip(torch.tensor(x).split(16), torch.tensor(y).split(16), strict=True):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(rows.float()), labels)
        loss.backward()
        optimizer.step()
        total += loss.item() * len(rows)
    assert same(backend.get_weights(), [t.numpy() for t in model.state_dict().values()])
    assert (result["loss"], result["num_samples"]) == (pytest.approx(total / 40), 40)


def test_the_seed_alone_decides_a_round_and_the_program_s_generators_are_left_alone():
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    assert same(trained(Classifier, blobs()), trained(Classifier, blobs()))
    assert not same(trained(Classifier, blobs()), trained(Classifier, blobs(), seed=2))
    assert torch.equal(before[0], torch.get_rng_state())
    assert np.array_equal(before[1], np.random.get_state()[1])


def test_learning_rate_proximal_term_and_weights_by_hand():
    assert numbers(trained(Line, ONE_ROW)) == [0.5, 0.5]
    assert numbers(trained(Line, ONE_ROW, learning_rate=0.125)) == [0.25, 0.25]
    assert numbers(trained(Line, (*ONE_ROW, np.array([0.5])))) == [0.25, 0.25]
    assert numbers(trained(Line, ONE_ROW, class_weight={0: 9, 1: 0.5})) == [0.25, 0.25]
    both = trained(Line, (*ONE_ROW, np.array([0.5])), class_weight={"1": 4})
    assert numbers(both) == [1, 1]
    # The second step has no error left, so only the pull of 1 * (0.5 - 0) moves it.
    assert numbers(trained(Line, ONE_ROW, epochs=2, proximal_mu=1)) == [0.375, 0.375]
    kept = type("Kept", (Line,), {"local_layers": ("bias",)})
    assert numbers(trained(kept, ONE_ROW, epochs=2, proximal_mu=1)) == [0.375, 0.5]


def test_every_form_of_data_trains_alike():
    import pandas

    x, y = blobs()
    tensors = torch.tensor(x), torch.tensor(y)

    class Stream(IterableDataset):
        def __iter__(self):
            return zip(*tensors, strict=True)

    expected = trained(Classifier, (x, y), shuffle=False)
    frozen = np.asfortranarray(x)
    frozen.flags.writeable = False
    for data in (
        tensors,
        DataSource(pandas.DataFrame(x), y.astype(np.int32)),
        (frozen, y.tolist()),
        TensorDataset(*tensors),
        [(x[:32], y[:32]), (x[32:], y[32:])],
    ):
        assert same(trained(Classifier, data, shuffle=False), expected)
    loaded = trained(Classifier, DataLoader(TensorDataset(*tensors), 32))
    assert same(trained(Classifier, Stream()), loaded)


def test_several_inputs_and_outputs():
    class Two(nn.Linear):
        def forward(self, left, right):
            return {"sum": super().forward(left + right), "left": left}

    loss = {"loss": lambda _, output, target: ((output["sum"] - target) ** 2).mean()}
    recipe, x = estimator_of(lambda: Two(4, 4), **loss), blobs()[0]
    assert same(trained(recipe, ((x, -x), x)), trained(recipe, ({"right": -x, "left": x}, x)))
    assert np.allclose(recipe().predict((x, -x), batch_size=7)["left"], x)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("rows.csv", {}, "sedna_like.data.load"),
        (iter([blobs()]), {}, "empty after one epoch"),
        (list(blobs()), {}, r"\(x, y\), not \[x, y\]"),
        (DataSource(blobs()[0]), {}, "no labels"),
        ((blobs()[0], ["a"] * 40), {}, "holds text"),
        ((*blobs(), np.ones(40)), {}, 'reduction="none"'),
        (blobs(), {"epochs": 0}, "epochs is 0"),
    ],
)
def test_bad_data_is_explained(data, options, message):
    with pytest.raises(InputError, match=message):
        Classifier().train(data, **options)


def test_no_rows_and_a_row_left_over_for_batch_norm():
    estimator = Classifier()
    assert estimator.train(blobs(0)) == {"num_samples": 0}
    assert estimator.predict(blobs(0)[0]).shape == (0, 3)
    assert estimator.train(blobs(33))["num_samples"] == 33


def test_metrics_are_those_of_all_rows_however_they_are_batched(monkeypatch):
    def measure(self, output, target):
        return {"auc": metrics.roc_auc(target, output.softmax(1))}

    monkeypatch.setattr(training, "_MOST_HELD_NUMBERS", 20)
    x, y = blobs()
    estimator = estimator_of(network, metrics=measure)()
    whole = measure(None, torch.tensor(estimator.predict(x)), y)["auc"]
    assert estimator.evaluate((x, y), batch_size=3)["auc"].statistics == whole.statistics
    plain = Classifier()
    right = plain.predict(x).argmax(axis=1) == y
    assert plain.evaluate((x, y), batch_size=3)["accuracy"] == pytest.approx(right.mean())


def test_roles_come_from_the_module_and_a_frozen_base_stays_as_it_is():
    def build():
        return nn.Sequential(network(4).requires_grad_(False), network())

    backend = TorchBackend(estimator_of(build))
    normalized = ["trainable"] * 4 + ["statistic"] * 2 + ["integer"] + ["trainable"] * 2
    assert backend.weight_roles() == ["frozen"] * 9 + normalized
    before = backend.get_weights()
    backend.train(blobs())
    changed = [not same([a], [b]) for a, b in zip(before, backend.get_weights(), strict=True)]
    assert changed == [False] * 9 + [True] * 9


def test_local_layers_are_named_by_path_class_or_tensor():
    def local(*names):
        roles = estimator_of(network, local_layers=names)().weight_roles()
        return [position for position, role in enumerate(roles) if role == "local"]

    assert local("BatchNorm") == local("BatchNorm1d") == local("1") == [2, 3, 4, 5, 6]
    assert local("0", "4.bias") == [0, 1, 8]
    with pytest.raises(InputError, match="local_layers names 'head'"):
        local("head")


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    return model.bfloat16()


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt"])
def test_tied_bfloat16_weights_count_once_and_plain_pytorch_loads_their_file(name, tmp_path):
    backend, path = TorchBackend(estimator_of(tied)), tmp_path / name
    backend.train(blobs())
    assert [tensor.dtype.name for tensor in backend.get_weights()] == ["bfloat16"] * 3
    backend.save(path)
    plain = tied()
    plain.load_state_dict(torch.load(path) if ".pt" in name else safetensors.torch.load_file(path))
    assert torch.equal(plain[1].weight, backend.estimator.model[0].weight.cpu())
    again = TorchBackend(estimator_of(tied), fine_tune_from=path)
    assert same(again.get_weights(), backend.get_weights())
    assert again.predict(blobs()[0]).dtype == np.float32


def test_a_bad_file_is_explained_and_changes_nothing(tmp_path):
    state = network().state_dict()
    files = {
        "whole.pt": (network(), "not a state_dict"),
        "checkpoint.pt": ({"epoch": 3, "model": state}, "not a state_dict"),
        "wider.pt": (network(5).state_dict(), r"'4.weight' has shape \(5, 8\)"),
        "renamed.pt": ({f"module.{k}": v for k, v in state.items()}, "lacks '0.weight'.*module"),
        "more.pt": (state | {"extra": torch.ones(1)}, "has no 'extra'"),
    }
    for name, (content, _) in files.items():
        torch.save(content, tmp_path / name)
    for name in ("cut.pt", "cut.safetensors"):
        Classifier().save(tmp_path / name)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-50])
        files[name] = None, "damaged"
    estimator = Classifier()
    before = estimator.get_weights()
    for name, (_, message) in files.items():
        with pytest.raises(InputError, match=message):
            estimator.load(tmp_path / name)
        assert same(estimator.get_weights(), before)


def test_fine_tuning_leaves_a_local_head_of_another_shape(tmp_path):
    base = network(5)
    torch.save(base.state_dict(), tmp_path / "base.pt")
    recipe = estimator_of(network, local_layers=("4",))
    weights = TorchBackend(recipe, fine_tune_from=tmp_path / "base.pt").get_weights()
    assert same(weights[:1], [base[0].weight.detach().numpy()])
    assert weights[-1].shape == (3,)


def test_a_lazy_layer_gets_its_shape_from_the_data():
    recipe = estimator_of(lambda: nn.LazyLinear(3))
    assert same(trained(recipe, blobs()), trained(recipe, blobs()))
    with pytest.raises(InputError, match="lazy layer"):
        recipe().get_weights()


def test_an_estimator_with_weights_of_its_own_keeps_its_backend():
    class Plumbed(OwnLoop):
        def get_weights(self):
            return [parameter.detach().numpy() for parameter in self.model.parameters()]

    def chosen(recipe):
        return build_backend(recipe, None, Schema(), seed=3)

    assert type(chosen(Plumbed())) is BackendBase
    assert chosen(Plumbed).weight_roles() is None
    for recipe in (Classifier, Classifier(), lambda: Classifier(), OwnLoop, OwnLoop(), network()):
        assert type(chosen(recipe)) is TorchBackend
    assert same(chosen(OwnLoop).get_weights(), chosen(Classifier).get_weights())


def test_the_device_follows_the_settings(monkeypatch, caplog):
    fractions = []
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", fractions.append)
    for cuda, mps, expected in ((True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")):
        monkeypatch.setattr(torch.cuda, "is_available", lambda cuda=cuda: cuda)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda mps=mps: mps)
        assert TorchBackend(Line, memory_fraction=0.5 if cuda else None).device == expected
        assert TorchBackend(Line, use_cuda=False).device == "cpu"
    assert fractions == [0.5]
    assert TorchBackend(Line, use_cuda=True).device == "cpu"
    assert "PyTorch sees no GPU" in caplog.text
