"""Packed sums add up exactly, and masks cancel in them."""

import os
from fractions import Fraction

import numpy as np
import pytest

from sedna_like.analyses.packed_sums import PackedSums
from sedna_like.errors import SetupError
from sedna_like.federated.queries import pack_sums


def test_floats_are_summed_without_rounding():
    sites = np.array([[1e80, -3.5, 1e-70, 0.1], [1.25, 1.0, 2e-70, 0.2], [-1e80, 0.0, 0.0, -0.3]])
    packing = PackedSums(np.zeros(4))
    total = packing.unpack(packing.add(map(packing.pack, sites)))
    assert total.tolist() == [float(sum(map(Fraction, column))) for column in sites.T]
    assert total[0] == 1.25


def test_a_float_is_the_wide_integer_of_other_queries():
    numbers = np.array([0.1, -7e30, 0.0, -(2.0**-300)])
    wide = tuple(round(Fraction(number) * 2**300) for number in numbers)
    assert PackedSums(np.zeros(4)).pack(numbers)[:-8] == pack_sums(wide)


def test_masks_cancel_only_in_the_whole_total():
    packing = PackedSums((np.zeros(3, np.int16), np.zeros((1, 2)), np.zeros(0, np.uint8)))
    sums = np.array([-5, 0, 16_000]), np.array([[-0.5, 1e9]]), np.zeros(0)
    mask = os.urandom(packing.size)
    first = packing.add([packing.pack(sums), mask])
    second = packing.add([packing.pack(sums)], [mask])
    assert packing.size == 6 + 160 + 8
    assert packing.unpack(first) is None
    whole, floats, _ = packing.unpack(packing.add([first, second]))
    assert (whole.dtype, whole.tolist()) == (np.int16, [-10, 0, 32_000])
    assert floats.tolist() == [[-1.0, 2e9]]


@pytest.mark.parametrize(
    ("dtype", "sums", "message"),
    [
        (np.int8, [128], "fit int8"),
        (np.uint64, [-1], "fit uint64"),
        (np.int32, [0.5], "whole numbers"),
        (np.float64, [np.nan], "not finite"),
        (np.float64, [1e97], "above 1e96"),
        (np.float64, [1.0, 2.0], "other shapes"),
    ],
)
def test_sums_that_do_not_fit_the_zeros_are_refused(dtype, sums, message):
    with pytest.raises(SetupError, match=message):
        PackedSums(np.zeros(1, dtype)).pack(np.array(sums))
