"""The sampling and the noise of DP-SGD."""

import numpy as np
import pytest

from sedna_like.errors import InputError
from sedna_like.privacy.dpsgd import DpSgd, DryRun, Plan
from sedna_like.privacy.randomness import SecretRandom, sha256_of


def steps_of(rate, rows, steps, size=1, key=bytes(32)):
    """Return each step's rows, and its gradient where each row's own is all ones."""
    plan = Plan(sampling_rate=rate, steps_per_round=steps, rounds=1, noise_multiplier=3, delta=0.1)
    samples, gradients = [], []

    def clipped_sum(taken, seeds):
        assert len(set(seeds)) == len(taken)
        samples.append(taken)
        return [np.full(size, len(taken), np.float32)]

    DpSgd(plan, rows, rows, 0.5, SecretRandom(key)).run(clipped_sum, gradients.extend)
    return samples[1:], np.array(gradients)  # The first call has no rows, and is no step.


def test_each_row_is_taken_on_its_own():
    samples, _ = steps_of(0.1, 200, 2_000)
    sizes = [len(taken) for taken in samples]
    # Batches of a shuffle would have no variance.
    assert np.mean(sizes) == pytest.approx(20, rel=0.02)
    assert np.var(sizes) == pytest.approx(200 * 0.1 * 0.9, rel=0.1)
    assert np.bincount(np.concatenate(samples)).std() == pytest.approx(180**0.5, rel=0.15)
    assert len(steps_of(1, 200, 1)[0][0]) == 200


def test_every_step_is_noised_and_divided_by_the_expected_size_even_if_it_is_empty():
    samples, gradients = steps_of(0.02, 100, 30, size=20_000)
    sizes = np.round(2 * gradients.mean(axis=1))
    assert 0 in sizes and [len(taken) for taken in samples] == sizes[sizes > 0].tolist()
    assert gradients.mean(axis=1) == pytest.approx(sizes / 2, abs=0.03)
    assert gradients.std(axis=1) == pytest.approx(3 * 0.5 / 2, rel=0.03)
    assert abs(np.corrcoef(gradients)[np.triu_indices(30, 1)]).max() < 0.04


def test_the_noise_is_gaussian_into_its_tails():
    noise = SecretRandom(bytes(32)).normal(1_000_000)
    beyond = [np.mean(abs(noise) > deviations) for deviations in (1, 2, 3)]
    assert beyond == pytest.approx([0.3173, 0.0455, 0.0027], rel=0.05)


def test_the_key_alone_decides_the_noise():
    first, again, other = (steps_of(0.5, 9, 3, key=bytes([k]) * 32)[1] for k in (1, 1, 2))
    assert (first == again).all() and (first != other).all()


def test_a_digest_tells_apart_what_has_the_same_bytes():
    zeros = np.zeros(4, np.float32)
    texts = [np.array(["a"] * 2_000 + [last] + ["a"] * 9, object) for last in "bc"]
    cases = [[zeros], [zeros.reshape(2, 2)], [zeros.view(np.int32)], [1, 23], [12, 3], *zip(texts)]
    assert len({sha256_of(parts) for parts in cases}) == len(cases)


@pytest.mark.parametrize("error", [RuntimeError, InputError, SystemExit])
def test_a_row_that_raises_adds_nothing_and_costs_no_other_row(caplog, error):
    def clipped_sum(taken, seeds):
        if {2, 7} & set(taken):
            raise error("a chosen row")
        return [np.bincount(taken, minlength=10).astype(np.float32)]

    plan = Plan(sampling_rate=1, steps_per_round=1, rounds=1, noise_multiplier=0, delta=0.1)
    gradients = []
    DpSgd(plan, 10, 10, 1, SecretRandom(bytes(32))).run(clipped_sum, gradients.extend)
    assert 10 * gradients[0] == pytest.approx([1, 1, 0, 1, 1, 1, 1, 0, 1, 1])
    assert "raised for 2 rows" in caplog.text and "row 2: a chosen row" in caplog.text


def test_the_trial_of_the_rows_passes_on_a_refusal_with_its_remedy():
    def clipped_sum(taken, seeds):
        if 3 in taken:
            raise InputError("Give labels.")
        return [np.zeros(1)]

    with pytest.raises(InputError, match=r"^Give labels\.$"):
        DryRun(9, 1).run(clipped_sum, pytest.fail)
