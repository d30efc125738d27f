import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

from sedna_like.errors import JobError
from sedna_like.federated.results import mean_metrics
from sedna_like.strategies import Clipped, FedAvg, FedProx, FedYogi, Median, Strategy
from sedna_like.strategies.strategy import Reduction, fresh_state, needs_each_update
from sedna_like.weights.layout import Layout
from sedna_like.weights.packing import Packing


@dataclass
class Staged:
    samples: int
    data: np.ndarray

    def read(self, block):
        return block.view(self.data)


def reduce(updates, strategy=None):
    """Reduce {name: (samples, array)}."""
    packing = Packing(Layout.of([next(iter(updates.values()))[1]]))
    staged = {name: Staged(n, packing.pack([array]).data) for name, (n, array) in updates.items()}
    strategy, base = strategy or FedAvg(), np.zeros(packing.size, np.uint8)
    reduction = Reduction(packing, base, staged, fresh_state(strategy, packing))
    return packing.views(reduction.apply(strategy, lambda part: None).data)[0]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_floats_take_the_weighted_mean_and_keep_their_dtype(dtype):
    mean = reduce({"a": (1, np.array([0, 8], dtype)), "b": (3, np.array([4, 0], dtype))})
    np.testing.assert_array_equal(mean, np.array([3, 2], dtype), strict=True)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_the_largest_floats_do_not_overflow(dtype):
    largest = np.array([np.finfo(dtype).max])
    assert reduce({"a": (1024, largest), "b": (1024, largest)}) == largest


def test_integers_and_booleans_take_the_maximum_exactly():
    big = 2**62 + 1
    result = reduce({"a": (9, np.array([big, -3])), "b": (1, np.array([5, -2]))})
    assert result.tolist() == [big, -2]
    result = reduce({"a": (9, np.array([True, False])), "b": (1, np.array([False, False]))})
    assert result.tolist() == [True, False]


def test_the_sum_runs_in_name_order_whatever_the_order_of_arrival():
    updates = {"c": (1, np.ones(2)), "a": (1, np.full(2, 1e17)), "b": (1, np.full(2, -1e17))}
    assert reduce(updates).tolist() == [1 / 3, 1 / 3]


def test_a_tensor_of_many_blocks_is_reduced_whole():
    values = np.arange(300_001, dtype=np.float32)
    np.testing.assert_array_equal(reduce({"a": (1, values), "b": (1, 3 * values)}), 2 * values)


def test_a_strategy_that_overrides_combine_gets_every_row():
    class Rows(FedAvg):
        def combine(self, block):
            return np.full(len(block.base), len(block.values))

    assert reduce({"a": (1, np.ones(1)), "b": (1, np.ones(1))}, Rows()).tolist() == [2]
    strategies = FedAvg(), FedProx(), FedYogi(), Rows(), Median(), Clipped(FedAvg(), 1)
    assert list(map(needs_each_update, strategies)) == [False] * 3 + [True] * 3


def test_a_strategy_cannot_store_nan():
    class Broken(Strategy):
        def combine(self, block):
            return block.values[0] * np.nan

    with pytest.raises(JobError, match="NaN or infinity"):
        reduce({"a": (1, np.ones(2))}, Broken())


def test_a_metric_is_the_mean_over_those_who_gave_a_finite_value():
    reports = [(1, {"a": 0, "b": 5}), (3, {"a": 4, "b": math.nan}), (0, {"a": 99, "c": 1})]
    assert mean_metrics(reports) == {"a": 3, "b": 5}
