import numpy as np
import pytest

from sedna_like.errors import InputError
from sedna_like.inference import ConfidenceMiner, EntropyMiner

MINERS = [ConfidenceMiner, EntropyMiner]


def test_confidence():
    outputs = [[1, 0, 0], [0.6, 0.4, 0], [0.5, 0.3, 0.2], [np.nan] * 3]
    assert ConfidenceMiner(0.6)(outputs).tolist() == [False, False, True, True]


@pytest.mark.parametrize(("classes", "threshold"), [(2, 0.75), (4, 0.625), (10, 0.55)])
def test_the_default_threshold_is_halfway_between_a_guess_and_certainty(classes, threshold):
    tops = threshold + np.array([[-0.01], [0.01]])
    outputs = np.hstack([tops, np.tile((1 - tops) / (classes - 1), classes - 1)])
    assert ConfidenceMiner()(outputs).tolist() == [True, False]


def test_the_default_finds_a_sigmoids_coin_toss_hard():
    assert ConfidenceMiner()([0.1, 0.499, 0.501, 0.9]).tolist() == [False, True, True, False]


def test_entropy():
    # Two equal classes of four have ln 2 / ln 4 = 0.5.
    outputs = [[1, 0, 0, 0], [0.5, 0.5, 0, 0], [0.25] * 4, [np.nan] * 4]
    assert EntropyMiner(0.49)(outputs).tolist() == [False, True, True, True]
    assert EntropyMiner(0.51)(outputs).tolist() == [False, False, True, True]


@pytest.mark.parametrize("miner", [ConfidenceMiner(0.8), EntropyMiner(0.5)])
@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_one_probability_is_that_of_two_classes(miner, shape):
    assert miner(np.reshape([0.02, 0.5, 0.98], shape)).tolist() == [False, True, False]


@pytest.mark.parametrize("kind", MINERS)
@pytest.mark.parametrize(("share", "rows"), [(0, 0), (0.2, 20), (0.29, 29), (0.295, 29)])
def test_a_budget_is_used_up_and_not_passed(kind, share, rows):
    outputs = np.random.default_rng(0).dirichlet(np.ones(5), 100).astype(np.float32)
    assert kind.for_budget(outputs, share=share)(outputs).sum() == rows


@pytest.mark.parametrize("kind", MINERS)
def test_ties_do_not_break_a_budget(kind):
    outputs = [[0.5, 0.5]] + [[0.7, 0.3]] * 9
    assert kind.for_budget(outputs, share=0.5)(outputs).sum() == 1


@pytest.mark.parametrize("kind", MINERS)
def test_bad_input(kind):
    for outputs in ([[3.0, -2.0]], [1, 0], np.zeros((1, 2, 2))):
        with pytest.raises(InputError, match="needs class probabilities"):
            kind()(outputs)
    with pytest.raises(InputError, match="share is 20"):
        kind.for_budget([[0.5, 0.5]], share=20)
    with pytest.raises(InputError, match="empty"):
        kind.for_budget(np.empty((0, 2)), share=0.2)
    with pytest.raises(InputError, match="threshold is"):
        kind("0.5")
