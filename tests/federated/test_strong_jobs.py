"""Jobs with `compression="strong"`: few bytes both ways, and every site holds the stored model."""

import tracemalloc

import numpy as np
import pytest
import zstandard

from sedna_like import Aggregator
from sedna_like.errors import InputError
from sedna_like.federated.cloud.connection import Publisher
from sedna_like.weights import strong
from sedna_like.weights.layout import DTYPES
from sedna_like.weights.packing import Payload
from tests.support.jobs import Adder, Job, finish
from tests.support.relay import DOWN, UP, Relay

COUNT = 50_000
MODEL_BYTES = 4 * COUNT


class Wanderer(Adder):
    """Takes a random step, and notes each model that it is given."""

    def __init__(self, count=COUNT):
        super().__init__([np.zeros(count, np.float32), np.ones(2, np.float32), np.array(0)])
        self.bases = {}

    def weight_roles(self):
        return ["trainable", "statistic", "integer"]

    def train(self, data, seed, round_number):
        self.bases[round_number - 1] = [tensor.tobytes() for tensor in self.weights]
        self.weights[0] += np.random.default_rng(seed).normal(size=len(self.weights[0]))
        self.weights[1] *= np.float32(0.9)
        self.weights[2] += 1


def stored(job, round):
    return [tensor.tobytes() for tensor in job.checkpoints.load(round).weights]


def run(job, sites, address=None, **settings):
    aggregator = job.aggregator(workers=len(sites), compression="strong", **settings)
    dial = {"aggregator": address or job.address}
    last = finish(aggregator, *(job.worker(n, site, settings=dial) for n, site in sites.items()))
    for site in sites.values():
        assert site.bases == {round: stored(job, round) for round in site.bases}
        assert [tensor.tobytes() for tensor in site.weights] == stored(job, last.round)
    return last


@pytest.mark.parametrize(("step", "fewer_by"), [(1, 12), (8, 35)])
def test_only_changes_travel_and_the_starting_model_does_not_come_back(job, step, fewer_by):
    with Relay(job.address) as relay:
        last = run(job, {"a": Wanderer()}, relay.address, rounds=6, compression_step=step)
    assert relay.carried[DOWN] < 6 * MODEL_BYTES / fewer_by
    assert relay.carried[UP] < MODEL_BYTES + 6 * MODEL_BYTES / fewer_by
    assert last.weights[1][0] == pytest.approx(0.9**6) and last.weights[2] == 6


def test_a_site_that_sits_rounds_out_catches_up_by_their_changes(job):
    sites = {name: Wanderer() for name in "abc"}
    with Relay(job.address) as relay:
        run(job, sites, relay.address, rounds=9, sample_size=1)
    assert relay.carried[DOWN] < 3 * MODEL_BYTES + 3 * 9 * MODEL_BYTES / 12


@pytest.mark.parametrize("strategy", ["fedadam", "median"])
def test_a_resumed_job_ends_with_the_same_bytes(job, tmp_path, strategy):
    calm = Job(tmp_path / "calm")
    for each, rounds in ((calm, 4), (job, 2), (job, 4)):
        run(each, {name: Wanderer() for name in "ab"}, rounds=rounds, strategy=strategy)
    assert stored(job, 4) == stored(calm, 4)


@pytest.mark.slow
def test_a_large_change_resumes_after_a_cut(job):
    with Relay(job.address, cut_every=400_000) as relay:
        run(job, {"a": Wanderer(2_000_000)}, relay.address, rounds=2)
    assert relay.carried[DOWN] < 4_000_000 and relay.cuts > 20


@pytest.mark.parametrize("spoil", [lambda data: data[:3], lambda data: data[::-1], np.zeros_like])
def test_a_change_that_is_of_no_use_is_replaced_by_the_whole_model(job, monkeypatch, caplog, spoil):
    add = Publisher._add_change

    def add_spoiled(self, latest):
        if latest.change:
            latest = latest._replace(change=Payload.of(spoil(latest.change.data).copy()))
        add(self, latest)

    monkeypatch.setattr(Publisher, "_add_change", add_spoiled)
    run(job, {"a": Wanderer()})
    assert "Fetching the whole model" in caplog.text


def test_a_model_too_large_to_round_is_stored_as_it_is(job):
    aggregator = job.aggregator(workers=1, compression="strong", compression_step=2, rounds=3)
    last = finish(aggregator, job.worker("a", step=np.float32(1e38)))
    assert np.isfinite(last.weights[0]).all()


@pytest.mark.parametrize(
    ("page", "reason"),
    [
        (lambda: b"noise" * 99, "cannot be decoded"),
        (lambda: zstandard.compress(bytes(2**28)), "declares a size"),
        (lambda: bytes(2 * MODEL_BYTES), "but the job's model has"),
    ],
    ids=["damaged", "bomb", "oversized"],
)
def test_a_bad_stream_costs_only_its_sender_and_little_memory(job, monkeypatch, page, reason):
    compress, page = strong._compress, page()
    # Only the site that stands still has nothing but zeros.
    monkeypatch.setattr(strong, "_compress", lambda c, z: compress(c, z) if c.any() else page)
    still = Wanderer()
    still.train = lambda data: None
    aggregator = job.aggregator(workers=3, rounds=1, compression="strong")
    tracemalloc.start()
    try:
        workers = job.worker("a", Wanderer), job.worker("b", Wanderer), job.worker("c", still)
        last = finish(aggregator, *workers)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert list(last.workers) == ["a", "b"] and reason in last.rejected["c"]
    assert peak < 2**26


@pytest.mark.parametrize(
    "settings",
    [{"compression": "strong", "compression_step": step} for step in (0, np.nan, "2", 1e9)]
    + [{"compression": "int8", "compression_step": 2}],
)
def test_a_step_that_cannot_be_meant_is_refused(settings):
    with pytest.raises(InputError, match="compression_step"):
        Aggregator(job="job", **settings)


@pytest.mark.parametrize(("dtype", "unit"), [("bfloat16", 2.0**-7), ("float16", 2.0**-10)])
def test_changes_of_one_unit_in_the_last_place_keep_their_mean(any_job, dtype, unit):
    moves = np.arange(COUNT) % 100 < 60
    aggregator = any_job.aggregator(rounds=4, compression="strong")
    step = (unit * moves).astype(DTYPES[dtype])
    sites = [any_job.worker(name, Adder([np.ones(COUNT, step.dtype)]), step=step) for name in "ab"]
    (weights,) = finish(aggregator, *sites).weights
    assert (weights[moves].astype(float).mean() - 1) / unit == pytest.approx(4, rel=0.02)
    assert (weights[~moves] == 1).all()
    assert all(site.result().weights[0].tobytes() == weights.tobytes() for site in sites)
