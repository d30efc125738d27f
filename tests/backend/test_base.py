import numpy as np
import pytest

from sedna_like.backend import BackendBase
from sedna_like.backend.selection import select_backend
from sedna_like.data import Schema
from sedna_like.errors import InputError
from sedna_like.storage.stored_weights import read_weights
from tests.support.jobs import Adder


@pytest.mark.parametrize(
    ("train", "received"),
    [
        (lambda _, data: (data,), ("t",)),
        (lambda _, data, other=None: (data, other), ("t", "v")),
        (lambda _, data, batch_size=8: (data, batch_size), ("t", 8)),
        (lambda _, data, epochs=None: (data, epochs), ("t", 2)),
        (lambda _, a, b, **rest: (a, b, rest), ("t", "v", {"epochs": 2, "seed": 7})),
    ],
)
def test_train_gets_what_its_signature_takes(train, received):
    backend = BackendBase(type("Custom", (), {"train": train}))
    assert backend.train("t", "v", epochs=2, seed=7) == received


@pytest.mark.parametrize("recipe", [Adder, Adder(), lambda: Adder()])
def test_a_class_an_instance_and_a_function_all_serve(recipe):
    backend = select_backend(recipe, None, Schema())
    assert type(backend) is BackendBase
    assert isinstance(backend.estimator, Adder)


def test_an_unknown_backend_lists_the_known():
    with pytest.raises(InputError, match="keras"):
        select_backend(Adder, "torch", Schema())


def test_a_transposed_tensor_is_saved_unscrambled(tmp_path):
    weights = [np.arange(6.0).reshape(2, 3).T, np.array(4)]
    BackendBase(Adder(weights)).save(tmp_path / "model.safetensors")
    for read, saved in zip(read_weights(tmp_path / "model.safetensors"), weights, strict=True):
        np.testing.assert_array_equal(read, saved, strict=True)


def test_takes_counts_only_parameters_that_are_named():
    backend = BackendBase(type("Custom", (), {"train": lambda _, data, epochs=1, **rest: None}))
    assert [backend.takes(name) for name in ("epochs", "proximal_mu", "rest")] == [1, 0, 0]
