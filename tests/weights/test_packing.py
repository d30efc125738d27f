import numpy as np
import pytest
import safetensors
from hypothesis import given
from hypothesis import strategies as st

from sedna_like.errors import InputError
from sedna_like.storage.round_store import header_of
from sedna_like.weights.layout import DTYPES, Layout, Role, TensorSpec
from sedna_like.weights.packing import ModelPacking, PackedModel, Packing


@st.composite
def models(draw):
    weights, roles = [], []
    for _ in range(draw(st.integers(1, 6))):
        dtype = DTYPES[draw(st.sampled_from(list(DTYPES)))]
        shape = draw(st.lists(st.integers(0, 4), max_size=3))
        values = np.random.default_rng(draw(st.integers(0, 99))).integers(0, 100, shape)
        array = np.asarray(values).astype(dtype)
        weights.append(array.T if draw(st.booleans()) else array)
        roles.append(draw(st.sampled_from(["trainable", "statistic", "frozen"])))
    return weights, Layout.of(weights, roles)


@given(models())
def test_a_model_survives_packing_with_every_tensor_aligned(model):
    weights, layout = model
    unpacked = PackedModel.of(ModelPacking(layout), weights).weights()
    for before, after in zip(weights, unpacked, strict=True):
        np.testing.assert_array_equal(after, before, strict=True)
        assert after.flags.aligned


@given(models())
def test_the_safetensors_library_reads_a_header_and_its_payload(model):
    weights, layout = model
    packing = Packing(layout)
    read = dict(safetensors.deserialize(header_of(packing) + packing.pack(weights).data.tobytes()))
    for position, tensor in enumerate(weights):
        assert bytes(read[f"{position:05d}"]["data"]) == tensor.tobytes()
        assert tuple(read[f"{position:05d}"]["shape"]) == tensor.shape


def test_bytes_are_little_endian_and_wide_dtypes_come_first():
    weights = [np.array([1], np.uint8), np.array([2], ">u2"), np.array([3], "<u2")]
    assert Packing(Layout.of(weights)).pack(weights).data.tobytes() == b"\x02\x00\x03\x00\x01"


def test_small_tensors_merge_into_one_segment():
    packing = Packing(Layout.of([np.zeros(2, np.float32)] * 500))
    assert [segment.count for segment in packing.segments] == [1000]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ((), "0 tensors"),
        ((TensorSpec((1,), "complex64", Role.TRAINABLE),), "dtype complex64"),
        ((TensorSpec((1,), "int32", Role.TRAINABLE),), "role cannot be trainable"),
        ((TensorSpec((2**40,), "float32", Role.TRAINABLE),), "outside the limits"),
        ((TensorSpec((0, 2**63), "float32", Role.TRAINABLE),), "outside the limits"),
        ((TensorSpec((2**35,), "float32", Role.TRAINABLE),), "the limit is"),
        ((TensorSpec((1,), "float32", Role.TRAINABLE),) * 20_001, "20,001 tensors"),
    ],
)
def test_a_layout_past_a_limit_is_refused(tensors, message):
    with pytest.raises(InputError, match=message):
        Layout(tensors)
