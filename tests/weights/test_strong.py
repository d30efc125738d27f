"""The strong codec: its error, its size, and what it makes of a stream that is damaged."""

import tracemalloc

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from sedna_like.weights.layout import DTYPES, Layout
from sedna_like.weights.packing import Packing
from sedna_like.weights.strong import PAGE, StrongCodec


class Coded:
    def __init__(self, new, old=None, step=1, seed=0, roles=None):
        self.packing = Packing(Layout.of(new, roles))
        self.codec = StrongCodec(self.packing, step)
        self.base = self.packing.pack(old or [np.zeros_like(each) for each in new]).data
        self.stream = self.codec.encode(self.packing.pack(new), self.base, seed).data

    def problem(self):
        return self.codec.check(lambda block: block.view(self.stream), len(self.stream))

    def weights(self):
        whole = self.codec.decode_download(self.stream, self.base, np.empty_like(self.base))
        return [view for _, view in sorted(self.packing.views(whole.data).items())]

    def replace_only_page(self, frame):
        head = self.stream[:4].tobytes() + len(frame).to_bytes(4, "little")
        self.stream = np.frombuffer(head + frame, np.uint8)


def normal(count, seed=0):
    return np.random.default_rng(seed).standard_normal(count, np.float32)


@settings(max_examples=30)
@given(
    st.lists(st.sampled_from([0, 1, 5, 1000, PAGE, PAGE + 3]), min_size=1, max_size=4),
    st.sampled_from(["float32", "float64"]),
    st.sampled_from([0.001, 1, 4]),
    st.integers(500, 2 * PAGE),
)
def test_the_error_is_under_each_tensor_s_step_however_blocks_are_cut(counts, dtype, step, length):
    new = [(10.0**-i * normal(count, i)).astype(dtype) for i, count in enumerate(counts)]
    coded = Coded(new, step=step)
    assert coded.problem() is None
    for exact, rounded in zip(new, coded.weights(), strict=True):
        if exact.size:
            assert np.abs(rounded - exact).max() <= 1.001 * step * np.sqrt(np.mean(exact**2))
    decode = coded.codec.decode(lambda block: block.view(coded.stream), coded.base)
    blocks = [decode(b) for each in coded.packing.segments for b in each.blocks(length)]
    assert b"".join(map(bytes, blocks)) == b"".join(map(bytes, coded.weights()))


def test_whole_steps_come_back_exactly_from_a_stream_that_never_changes():
    # The root mean square of this change is 2.
    change = np.array([0, 2, -2, 0, 0, 0, 0, 0, 4, 0, 0, -6, 0, 0, 2, 0], np.float32)
    coded = Coded([change + 1], [np.ones(16, np.float32)])
    assert coded.weights()[0].tolist() == (change + 1).tolist()
    assert coded.stream[:4].view(np.float32) == 2
    content = zstandard.decompress(coded.stream[8:].tobytes())
    assert list(content) == [4, 5, 0, 0, 0b01001001, 0b01010101, 0b11010111, 0b01100101]


def test_rounding_is_unbiased_and_follows_from_the_seed():
    new = [np.tile(np.float32([1, 0.3001, -0.05, 0]), 40_000)]
    coded = Coded(new)
    np.testing.assert_allclose(coded.weights()[0].reshape(-1, 4).mean(0), new[0][:4], atol=0.004)
    assert np.array_equal(coded.stream, Coded(new).stream)
    assert not np.array_equal(coded.stream, Coded(new, seed=1).stream)


@pytest.mark.parametrize(("step", "fewer"), [(1, 13.5), (4, 32)])
def test_a_stream_is_near_the_entropy_of_its_codes(step, fewer):
    assert len(Coded([normal(100_000)], step=step).stream) < 400_000 / fewer


def test_integers_statistics_and_unchanged_tensors_stay_exact():
    new = [np.array([2**60 + 1]), np.float32([0.1234567, 9]), normal(9), np.array([True])]
    new += [normal(9).astype(DTYPES[name]) for name in ("float16", "bfloat16")]
    old = [np.zeros_like(tensor) for tensor in new[:2]] + new[2:]
    coded = Coded(new, old, roles=["integer", "statistic", *["trainable"] * 4])
    assert [each.tobytes() for each in coded.weights()] == [each.tobytes() for each in new]


def test_one_change_among_a_million_weights_survives_the_finest_step():
    new = np.zeros(10**6, np.float32)
    new[7] = -3
    assert np.array_equal(Coded([new], step=0.001).weights()[0], new)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_change_that_is_not_finite_is_found(value):
    assert Coded([np.float32([1, value])]).problem() == "it holds NaN or infinity"


def test_an_absurd_step_gives_finite_weights():
    coded = Coded([normal(100).astype(np.float16)])
    coded.stream[:4].view(np.float32)[:] = 3e38
    assert np.abs(coded.weights()[0]).max() == 65504


def test_any_damage_is_named_or_decodes_to_finite_weights():
    coded, dice = Coded([normal(400)]), np.random.default_rng(0)
    good, problems = coded.stream, set()
    for position in range(len(good)):
        coded.stream = good.copy()
        coded.stream[position] ^= dice.integers(1, 256)
        problems.add(problem := coded.problem())
        assert problem or np.isfinite(coded.weights()[0]).all()
    assert "its pages do not add up to its size" in problems
    assert "its page 0 cannot be decoded: its codes do not match its size" in problems


@pytest.mark.parametrize("declared", [2**28, None, PAGE])
def test_a_page_that_expands_to_256_mb_is_refused_in_little_memory(declared):
    frame = zstandard.ZstdCompressor(level=1).compressobj(2**28 if declared else -1)
    bomb = b"".join([*(frame.compress(bytes(2**20)) for _ in range(256)), frame.flush()])
    if declared == PAGE:
        bomb = bomb.replace((2**28).to_bytes(4, "little"), PAGE.to_bytes(4, "little"), 1)
    coded = Coded([normal(PAGE)])
    coded.replace_only_page(bomb)
    assert coded.codec.allows_size(len(coded.stream))
    tracemalloc.start()
    problem = coded.problem()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "page 0 cannot be decoded" in problem
    assert peak < 10**6
