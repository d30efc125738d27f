import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sedna_like.weights.codec import codec_for
from sedna_like.weights.layout import DTYPES, Layout
from sedna_like.weights.packing import Packing, allocate

KINDS = ["int8", "float16"]


def round_trip(new, old, kind, seed=0, roles=None, length=100):
    packing = Packing(Layout.of(new, roles))
    codec, base = codec_for(kind, packing), packing.pack(old).data
    upload = codec.encode(packing.pack(new), base, seed).data
    blocks = (block for segment in packing.segments for block in segment.blocks(length))
    return [codec.decode(lambda place: place.view(upload), base)(b) for b in blocks], upload


@given(
    st.sampled_from(KINDS),
    st.sampled_from(["float16", "bfloat16", "float32", "float64"]),
    st.integers(1, 1000),
    st.integers(1, 600),
    st.sampled_from([0, 1e-30, 1e-3, 1e3]),
)
def test_the_error_is_under_one_step_however_the_blocks_are_cut(kind, dtype, count, length, size):
    randomness = np.random.default_rng(count)
    old, new = (size * randomness.normal(size=(2, count))).astype(DTYPES[dtype])
    blocks, _ = round_trip([new], [old], kind, length=length)
    step = np.abs(new.astype(float) - old.astype(float)).max() / (127 if kind == "int8" else 1024)
    assert np.abs(np.concatenate(blocks).astype(float) - new.astype(float)).max() <= step * 1.001


@pytest.mark.parametrize(("kind", "step"), [("int8", 1 / 127), ("float16", 2**-12)])
def test_rounding_is_unbiased_and_follows_from_the_seed(kind, step):
    new, old = [np.tile([1, 0.3001, -0.3001, 0], 20_000)], [np.zeros(80_000)]
    blocks, upload = round_trip(new, old, kind, length=80_000)
    np.testing.assert_allclose(blocks[0].reshape(-1, 4).mean(axis=0), new[0][:4], atol=step / 60)
    assert np.array_equal(upload, round_trip(new, old, kind, length=80_000)[1])
    assert not np.array_equal(upload, round_trip(new, old, kind, seed=1, length=80_000)[1])


@pytest.mark.parametrize("kind", KINDS)
def test_integers_and_statistics_stay_exact(kind):
    new = [np.array([2**60 + 1]), np.array([0.1234567, 9], np.float32)]
    blocks, _ = round_trip(
        new, [0 * tensor for tensor in new], kind, roles=["integer", "statistic"]
    )
    assert [block.tobytes() for block in blocks] == [tensor.tobytes() for tensor in new]


def test_a_buffer_is_reused_only_once_no_view_of_it_is_left():
    size = 2**17 + 8
    view = allocate(size)[8:].view(np.float32).reshape(2, -1)
    address = view.ctypes.data - 8
    other = allocate(size)
    assert other.ctypes.data != address
    del view
    assert allocate(size).ctypes.data == address
