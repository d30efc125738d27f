"""Masks cancel, and what is left is the mean."""

import secrets

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sedna_like.federated.masking.keys import UpdateKeys
from sedna_like.federated.masking.ring import Ring
from sedna_like.weights.layout import DTYPES, Layout
from sedna_like.weights.packing import ModelPacking


def packed(*weights, roles):
    packing = ModelPacking(Layout.of(weights, roles)).changing
    return packing, packing.pack(weights).data


def summed(ring, base, updates, samples):
    """Mask each update with a self key, and a key that it shares with the next, and unmask all."""
    own, shared = ([secrets.token_bytes(32) for _ in updates] for _ in range(2))
    uploads = []
    for index, (update, count) in enumerate(zip(updates, samples, strict=True)):
        assert ring.fits(update, base, 1)
        uploads.append(ring.integers(update, base, 1, count / sum(samples)))
        ring.mask(uploads[-1], [own[index], shared[index]], [shared[index - 1]])
    return uploads, own


def unmasked(ring, uploads, keys):
    return ring.unmasked_sum([lambda block, data=data: block.view(data) for data in uploads], keys)


@settings(max_examples=25)
@given(
    samples=st.lists(st.integers(1, 10**12), min_size=3, max_size=32),
    limit=st.sampled_from([0.01, 8, 1000]),
    dtype=st.sampled_from(["float16", "bfloat16", "float32", "float64"]),
    extreme=st.sampled_from([-1, 0, 1]),
)
def test_the_mean_is_within_the_bound_and_cannot_overflow(samples, limit, dtype, extreme):
    dice, roles = np.random.default_rng(len(samples)), ["trainable", "statistic", "integer"]
    limit = float(np.array(limit, DTYPES[dtype]))
    packing, base = packed(np.zeros(50, DTYPES[dtype]), np.ones(3), np.array(5), roles=roles)
    changes = [np.clip(dice.uniform(-1, 1, 50) + 2 * extreme, -1, 1) * limit for _ in samples]
    models = [[c.astype(DTYPES[dtype]), dice.uniform(0, 1e6, 3), np.array(9)] for c in changes]
    ring = Ring(packing, limit)
    total = unmasked(ring, *summed(ring, base, [packing.pack(m).data for m in models], samples))
    means = [ring.mean(total, base, packing.places[position]) for position in range(3)]
    for position, bound in enumerate([len(samples) * limit / 2**31, len(samples) / 2**25 + 1e-9]):
        exact = np.average([m[position].astype(float) for m in models], axis=0, weights=samples)
        assert np.abs(means[position] - exact).max() <= bound
    assert means[2] == 9


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (np.array([2**60, 7]), [[2**60, 8], [2**60, 9], [2**60, 11]], [2**60, 10]),
        (np.array([200], "u1"), [[100], [100], [100]], [100]),
        (np.array([False, True, True]), [[0, 0, 0], [0, 1, 0], [1, 0, 0]], [True, True, False]),
    ],
)
def test_an_integer_tensor_takes_its_mean_rounded_up(before, after, expected):
    packing, base = packed(before, roles=["integer"])
    ring, updates = (
        Ring(packing, 8),
        [packing.pack([np.array(x, before.dtype)]).data for x in after],
    )
    total = unmasked(ring, *summed(ring, base, updates, [1, 1, 1]))
    assert ring.mean(total, base, packing.places[0]).tolist() == expected


def test_the_encoding_by_hand():
    packing, base = packed(np.zeros(2, "f4"), np.zeros(1, "f4"), roles=["trainable", "statistic"])
    update = packing.pack([np.array([8, -1]), np.array([3])]).data
    data = Ring(packing, 8).integers(update, base, 1, 0.5)
    assert data[16:].view("i4").tolist() == [2**29, -(2**26)]
    assert data[:16].view("i8").tolist() == [3 * 2**23, 2**29 - 2**26 + 3 * 2**23]


@pytest.mark.parametrize(("clip_norm", "factor"), [(0, 1), (2, 0.4), (5, 1), (6, 1)])
def test_only_a_trainable_change_longer_than_clip_norm_is_shortened(clip_norm, factor):
    packing, base = packed(np.ones(2), np.zeros(1), roles=["trainable", "statistic"])
    update = packing.pack([np.array([4, -3]), np.array([100])]).data  # a change of length 5
    assert Ring(packing, 8).clip_factor(update, base, clip_norm) == factor


def test_a_mask_is_the_aes_256_stream_from_a_zero_counter():
    packing, _ = packed(np.zeros(2, "f4"), roles=["trainable"])
    data = np.zeros(16, np.uint8)
    Ring(packing, 8).mask(data, [bytes(32)], [])
    assert data.tobytes().hex() == "dc95c078a2408989ad48a21492842087"  # AES-256 of zeros by zeros


def test_a_flipped_bit_or_a_wrong_key_is_noticed_in_any_block():
    packing, base = packed(np.zeros(100_000, "f4"), roles=["trainable"])
    ring = Ring(packing, 8)
    uploads, keys = summed(ring, base, [base] * 3, [1, 2, 3])
    assert not unmasked(ring, uploads, keys).any()
    assert len(np.unique(uploads[0].view("i4"))) > 99_900  # no block's mask repeats
    assert unmasked(ring, uploads, [*keys[:2], bytes(32)]) is None
    for offset in (0, 8, 200_001, len(uploads[0]) - 1):
        uploads[1][offset] ^= 0x80
        assert unmasked(ring, uploads, keys) is None
        uploads[1][offset] ^= 0x80


@pytest.mark.parametrize("bad", [(8.001, 0), (-9, 0), (np.nan, 0), (0, np.inf), (0, 2.0**39)])
def test_a_change_beyond_the_range_does_not_fit(bad):
    packing, base = packed(np.zeros(1), np.zeros(1), roles=["trainable", "statistic"])
    assert not Ring(packing, 8).fits(packing.pack(np.array(bad)[:, None]).data, base, 1)


def test_keys_repeat_only_for_the_same_secret_context_update_and_members():
    def keys(secret=b"s", context=b"c", update=b"u"):
        return UpdateKeys(secret * 32, context, memoryview(update))

    ours, others = keys(), [keys(secret=b"t"), keys(context=b"d"), keys(update=b"v")]
    assert len({each.public_key for each in [ours, keys(), *others]}) == 4
    assert (
        len({k.self_key(members) for k in [ours, keys(), *others] for members in (b"1", b"2")}) == 8
    )
    theirs = others[0]
    shared = ours.pair_key(b"1", ("a", "b"), theirs.public_key)
    assert shared == theirs.pair_key(b"1", ("b", "a"), ours.public_key)
    assert shared != ours.pair_key(b"2", ("a", "b"), theirs.public_key)
