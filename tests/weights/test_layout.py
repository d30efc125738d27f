import msgspec
import numpy as np
import pytest

from sedna_like.federated.messages import layout_from, layout_message
from sedna_like.weights.codec import Codec
from sedna_like.weights.layout import PYTORCH, Layout
from sedna_like.weights.packing import Packing

WEIGHTS = [np.zeros(2), np.zeros(2)]
NAMED = Layout.of(WEIGHTS, names=["body.bias", "head.bias"], adapted={"words": "aa"})


@pytest.mark.parametrize(
    "carried",
    [
        layout_from(layout_message(NAMED)),
        msgspec.json.decode(msgspec.json.encode(NAMED), type=Layout),
    ],
)
def test_names_and_adapted_layers_are_sent_and_stored(carried):
    assert carried == NAMED
    assert (carried.names, carried.adapted[0].name) == (["body.bias", "head.bias"], "words")


def test_names_do_not_make_equal_models_differ():
    renamed = Layout.of(WEIGHTS, names=["dense_7/bias", "dense_8/bias"], adapted={"words_1": "aa"})
    unnamed = Layout.of(WEIGHTS, adapted={"words": "aa"})
    assert len({NAMED, renamed, unnamed}) == 1
    assert renamed.difference(NAMED, "ours") is unnamed.difference(NAMED, "ours") is None
    assert unnamed.names == ["0", "1"]


def test_errors_name_the_tensor():
    wider = Layout.of([np.zeros(2), np.zeros(3)], adapted={"words": "aa"})
    assert wider.difference(NAMED, "ours") == "tensor 'head.bias' has shape (3,), but ours has (2,)"
    packing = Packing(NAMED)
    data = packing.pack([np.zeros(2), np.array([0, np.nan])]).data
    problem = Codec(packing).check(lambda block: block.view(data), len(data))
    assert problem == "tensor 'head.bias' holds NaN or infinity"


@pytest.mark.parametrize("adapted", [{"words": "bb"}, {}])
def test_a_layer_that_is_adapted_otherwise_is_named(adapted):
    other = Layout.of(WEIGHTS, adapted=adapted)
    assert "the layer 'words' has been adapted" in other.difference(NAMED, "ours")
    assert "the layer 'words' has been adapted" in NAMED.difference(other, "ours")


def test_a_stored_layout_without_names_or_adapted_layers_still_fits():
    stored = {"tensors": [{"shape": [2], "dtype": "float64", "role": "trainable"}] * 2}
    assert NAMED.difference(msgspec.convert(stored, Layout), "ours") is None


def test_a_module_with_its_tensors_in_another_order_differs():
    one, other = (Layout.of(WEIGHTS, None, PYTORCH, names=list(order)) for order in ("ab", "ba"))
    assert "it has tensor 'b' where ours has tensor 'a'" in other.difference(one, "ours")
