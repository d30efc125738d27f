"""Each rule against numbers worked out by hand."""

from dataclasses import dataclass

import numpy as np
import pytest

from sedna_like.errors import InputError
from sedna_like.federated.logic.rounds import sample
from sedna_like.strategies import Block, Clipped, FedAvg, Median, TrimmedMean
from sedna_like.strategies.registry import create_strategy, describe_strategy


def block_of(values, samples=None, base=0.0, state=None, trainable=True):
    values = np.array(values, float).reshape(len(values), -1)
    samples = np.array(samples or [1] * len(values), float)
    return Block(values, samples, np.full(values.shape[1], base), trainable, state)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("fedavgm", [0.1, 0.24, 0.341]),
        ("fedadam", [0.0990099, 0.2236146, 0.3117607]),
        ("fedyogi", [0.0990099, 0.2231196, 0.3105168]),
        ("fedadagrad", [0.0999001, 0.1445815, 0.1227787]),
    ],
)
def test_server_optimisers(name, expected):
    strategy = create_strategy(name, {"learning_rate": 0.1})
    weight, state, path = 0.0, np.zeros((strategy.slots, 1)), []
    for change in (1, 0.5, -0.25):
        (weight,) = strategy.combine(block_of([weight + change], base=weight, state=state))
        path.append(weight)
    assert path == pytest.approx(expected, abs=1e-7)


def test_robust_rules_ignore_sample_counts_and_extremes():
    assert Median().combine(block_of([1, 1e308, 3], [1, 10**9, 1])) == 3
    assert Median().combine(block_of([1, 100, 3, 2])) == 2.5
    assert TrimmedMean(fraction=0.2).combine(block_of([-50, 1, 2, 6, 99])) == 3
    assert TrimmedMean(fraction=0.2).combine(block_of([1, 2, 6])) == 2
    assert TrimmedMean(fraction=0).combine(block_of([1, 2, 6])) == 3


def test_clipping_takes_the_norm_over_all_trainable_blocks():
    # The first worker's change is (3, 4), of length 5. The second's is within the bound.
    blocks = [
        block_of([4, 1.5], base=1),
        block_of([5, 1], base=1),
        block_of([100, 0], trainable=False),
    ]
    surveyed = Clipped(FedAvg(), 1).survey(blocks)
    assert [surveyed.combine(block)[0] for block in blocks] == pytest.approx([1.55, 1.4, 50])


@pytest.mark.parametrize(("inner", "outer"), [(1, 2), (2, 1)])
def test_the_inner_strategy_surveys_the_updates_as_clipped(inner, outer):
    blocks = [block_of([3]), block_of([4])]
    surveyed = Clipped(Clipped(FedAvg(), inner), outer).survey(blocks)
    assert [surveyed.combine(block)[0] for block in blocks] == pytest.approx([0.6, 0.8])


def test_clipping_refuses_to_take_one_block_for_the_whole_model():
    with pytest.raises(InputError, match="what its survey"):
        Clipped(FedAvg(), 1).combine(block_of([3]))


@pytest.mark.parametrize("inner", ["fedavg", FedAvg])
def test_only_a_strategy_can_be_clipped(inner):
    with pytest.raises(InputError, match=r"such as FedAvg\(\)"):
        Clipped(inner, 1)


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("adam", {}, "Choose from: fedavg, fedavgm, fedadam"),
        ("fedadam", {"lr": 1}, "no parameter 'lr'. It takes: learning_rate, momentum"),
        ("fedadam", {"momentum": 1}, "momentum is 1. Give a number from 0 and below 1"),
        ("fedprox", {"mu": "x"}, "mu is 'x'"),
        ("median", {"clip_norm": 0}, "clip_norm is 0"),
        ("tests.support.jobs:Adder", {}, "is not a strategy"),
    ],
)
def test_a_wrong_name_or_parameter_lists_the_valid(name, parameters, message):
    with pytest.raises(InputError, match=message):
        create_strategy(name, parameters)


def test_a_sample_is_seeded_fair_and_free_of_the_order_of_joining():
    names = list("abcdefghij")
    drawn = [sample(names, 3, 7, round) for round in range(1000)]
    assert drawn[:9] == [sample(reversed(names), 3, 7, round) for round in range(9)]
    assert drawn[:9] != [sample(names, 3, 8, round) for round in range(9)]
    assert all(250 < sum(name in chosen for chosen in drawn) < 350 for name in names)


@dataclass(frozen=True, slots=True)
class Slotted(FedAvg):
    share: float


@pytest.mark.parametrize(
    ("strategy", "description"),
    [
        (TrimmedMean(fraction=np.float32(0.25)), "TrimmedMean(fraction=0.25)"),
        (Slotted(np.int64(2)), "Slotted(share=2)"),
        (Slotted(0.5), "Slotted(share=0.5)"),
    ],
)
def test_every_numeric_parameter_is_recorded_for_resuming(strategy, description):
    assert describe_strategy(strategy) == description
