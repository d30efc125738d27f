"""Whole jobs with secure aggregation."""

import hashlib
import logging
import re
import shutil

import numpy as np
import pytest
import xxhash

from sedna_like import Checkpoints, EdgeWorker, TorchEstimator, simulate
from sedna_like.errors import InputError
from sedna_like.federated.cloud import service
from sedna_like.federated.masking.worker import Masker
from sedna_like.settings.peers import Feature, are_compatible
from sedna_like.strategies import Clipped, FedAdam, FedAvg
from sedna_like.transport.v1 import federation_pb2 as pb
from tests.support.jobs import Adder, finish, rows
from tests.support.processes import ROOT
from tests.support.tls import Folders

PARTS = {"a": rows(3), "b": rows(70), "c": rows(1100), "empty": rows(0)}


class Walker(Adder):
    def __init__(self, size=1000):
        super().__init__([np.ones(size, "f4"), np.ones(2, "f4"), np.ones(2, int), np.ones(4, "f4")])

    def weight_roles(self):
        return ["trainable", "statistic", "integer", "frozen"]

    def train(self, data, seed):
        dice = np.random.default_rng(seed)
        for tensor, scale in zip(self.weights, (1, 1000, 5), strict=False):
            tensor += (scale * dice.uniform(-1, 1, tensor.shape)).astype(tensor.dtype)
        self.update = self.weights[0].copy()
        return {"loss": dice.random()}


@pytest.fixture
def site(job, tmp_path):
    def site(name, estimator=Adder, data=None, valid=None, settings=(), **parameters):
        settings = {"state_dir": tmp_path / "state", **dict(settings)}
        return job.worker(name, estimator, data, valid, settings, **parameters)

    return site


@pytest.mark.parametrize("strategy", [FedAvg(), Clipped(FedAvg(), 2), FedAdam()], ids=str)
def test_the_masked_mean_is_the_plain_one(tmp_path, strategy, caplog):
    plain, masked = (
        simulate(
            Walker,
            PARTS,
            job=str(on),
            store=tmp_path,
            rounds=1,
            strategy=strategy,
            secure_aggregation=on,
        )
        for on in (False, True)
    )
    # Adam magnifies a small change by its learning rate over its epsilon.
    bounds = 3 * 8 / 2**31 * (100 if strategy.slots else 1), 3 / 2**25
    for exact, found, bound in zip(plain.weights, masked.weights, bounds, strict=False):
        assert (np.abs(found - exact) <= bound + np.spacing(np.abs(exact))).all()
    assert masked.workers == plain.workers
    assert masked.train_metrics == pytest.approx(plain.train_metrics, rel=1e-12)
    assert "keys of the masks are not signed" in caplog.text


def test_no_plain_update_and_no_digest_of_one_reaches_the_aggregator(
    job, site, tmp_path, monkeypatch, caplog
):
    class OneTensor(Adder):
        def train(self, data, seed):
            self.weights[0] += np.random.default_rng(seed).uniform(-1, 1, 50_000).astype("f4")
            updates.append(self.weights[0].tobytes())

    def leaks(**settings):
        del updates[:], wire[:]
        caplog.clear()
        store, certs = tmp_path / str(len(settings)), Folders(tmp_path / "certs")
        aggregator = job.aggregator(workers=3, store=store, tls_dir=certs.aggregator(), **settings)
        model = [np.zeros(50_000, "f4")]
        sites = [
            site(n, OneTensor([w.copy() for w in model]), settings={"tls_dir": certs.worker(n)})
            for n in "abc"
        ]
        finish(aggregator, *sites)
        stored = [path.read_bytes() for path in store.rglob("*") if path.is_file()]
        seen = b"".join([*wire, *stored, caplog.text.encode()])
        digests = [hash(each) for each in updates for hash in (xxhash.xxh3_128, hashlib.sha256)]
        marks = [each[:16] for each in updates] + [each.digest() for each in digests]
        return sum(mark in seen for mark in marks + [each.hexdigest().encode() for each in digests])

    updates, wire, parse = [], [], service.parse
    monkeypatch.setattr(service, "parse", lambda kind, raw: wire.append(raw) or parse(kind, raw))
    caplog.set_level(logging.DEBUG, "sedna_like")
    assert (leaks(), leaks(secure_aggregation=True)) == (12, 0)
    assert len(updates) == 6 and "not signed" not in caplog.text


@pytest.mark.parametrize("stage", [pb.Masking.MASK, pb.Masking.UNMASK], ids=["mask", "unmask"])
def test_a_site_that_drops_out_or_is_started_again_makes_nobody_train_twice(
    job, site, monkeypatch, stage
):
    def answer(self, task, request):
        if (self._settings.name, task.masking.stage) == ("d", stage) and not stopped:
            stopped.append(stage)
            raise KeyboardInterrupt
        return honest(self, task, request)

    stopped, honest = [], Masker.answer
    monkeypatch.setattr(Masker, "answer", answer)
    aggregator = job.aggregator(workers=4, rounds=1, secure_aggregation=True)
    sites = [site(name, step=step) for name, step in {"a": 1, "b": 2, "c": 3}.items()]
    with pytest.raises(KeyboardInterrupt):
        site("d", step=6).result()
    if stage == pb.Masking.UNMASK:
        assert site("d", step=6).result().rounds_trained == []
    assert finish(aggregator, *sites).weights[0][0] == (3 if stage == pb.Masking.UNMASK else 2)
    assert [each.result().rounds_trained for each in sites] == [[1]] * 3


def test_a_change_beyond_the_range_costs_its_site_the_round_and_tells_no_value(job, site):
    sites = [site(name, step=step) for name, step in {"a": 1, "b": 1, "c": 1, "d": 9.25}.items()]
    last = finish(job.aggregator(workers=4, secure_aggregation=True), *sites)
    assert last.weights[0][0] == pytest.approx(2) and "changed by more than 8" in last.rejected["d"]
    assert "9.25" not in last.rejected["d"]


def test_a_corrupted_sum_is_dropped_and_the_job_goes_on(tmp_path, monkeypatch):
    def answer(self, task, request):
        given = honest(self, task, request)
        if (self._settings.name, task.masking.stage, task.round) == ("b", pb.Masking.UNMASK, 1):
            given.masking.self_key = bytes(32)
        return given

    honest = Masker.answer
    monkeypatch.setattr(Masker, "answer", answer)
    simulate(Adder, PARTS, job="job", store=tmp_path, rounds=2, secure_aggregation=True)
    first, second = (Checkpoints(tmp_path, "job").load(round) for round in (1, 2))
    assert first.weights[0][0] == 0 and "corrupted" in first.rejected["a"]
    assert second.weights[0][0] == pytest.approx(1)


def test_a_masked_job_cannot_be_resumed_without_masks(job):
    finish(job.aggregator(workers=3, rounds=1), *map(job.worker, "abc"))
    masked = job.aggregator(workers=3, secure_aggregation=True)
    assert finish(masked, *map(job.worker, "abc")).round == 2
    with pytest.raises(InputError, match="was run with secure_aggregation"):
        job.aggregator(workers=3, rounds=3).result()


@pytest.mark.slow
def test_a_batch_norm_that_averages_by_its_counter_gets_the_plain_jobs_statistics(tmp_path):
    import torch

    class Normalised(TorchEstimator):
        def build(self):
            return torch.nn.Sequential(
                torch.nn.BatchNorm1d(2, momentum=None), torch.nn.Linear(2, 1)
            )

        def loss(self, output, target):
            return (output[:, 0] - target).square().mean()

    x = np.random.default_rng(0).normal(size=(3, 64, 2)).astype("f4")
    parts = [(rows + shift, rows[:, 0]) for shift, rows in enumerate(x)]
    plain, masked = (
        simulate(Normalised, parts, job=str(on), store=tmp_path, rounds=3, secure_aggregation=on)
        for on in (False, True)
    )
    assert masked.weights[masked.names.index("0.num_batches_tracked")] == 6
    for exact, found in zip(plain.weights, masked.weights, strict=True):
        np.testing.assert_allclose(found, exact, atol=1e-5)


def test_a_site_that_has_lost_its_seals_stops_until_it_starts_afresh(job, default_state_dir):
    masked = {"workers": 3, "secure_aggregation": True}
    finish(job.aggregator(**masked), *map(job.worker, "abc"))
    shutil.rmtree(default_state_dir / "job/c.seals")
    running = job.aggregator(rounds=3, **masked), job.worker("a"), job.worker("b")
    with pytest.raises(InputError, match=r"c\.seals is missing"):
        job.worker("c").result()
    assert finish(*running, job.worker("c", settings={"start_afresh": ["state"]})).round == 3


@pytest.mark.slow
def test_sites_whose_tensors_differ_only_in_their_names_are_summed(job):
    import keras

    def named(name):
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, name=name)])
        model.compile("sgd", "mse")
        return model

    aggregator = job.aggregator(workers=3, rounds=1, secure_aggregation=True)
    workers = [job.worker(name, named(f"layer_of_{name}"), rows(4)) for name in "abc"]
    assert finish(aggregator, *workers).workers == dict.fromkeys("abc", 4)


def test_a_simulation_that_is_started_anew_may_have_another_range(tmp_path):
    for limit in (8, 16):
        options = {"job": "job", "store": tmp_path / "store", "secure_range": limit}
        assert simulate(Adder, PARTS, rounds=1, secure_aggregation=True, **options).round == 1
        shutil.rmtree(options["store"])


def test_a_demanding_site_is_refused_by_a_plain_job(job, site):
    aggregator = job.aggregator(workers=1)
    with pytest.raises(InputError, match="requires secure aggregation, which the job does not use"):
        site("a", settings={"require_secure_aggregation": True}).result()
    finish(aggregator, site("a"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy": "median"}, "both secure aggregation and a strategy that needs each update"),
        ({"compression": "int8"}, "both secure aggregation and compression"),
        ({"sample_size": 2}, "needs 3 workers or more"),
        ({"quorum": 2}, "needs 3 workers or more"),
        ({"secure_range": 0}, "secure_range is 0"),
    ],
)
def test_what_masking_cannot_do_is_refused_at_the_start(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        simulate(Adder, PARTS, job="job", store=tmp_path, secure_aggregation=True, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peers": ["clinic-2"], "tls_dir": "tls"}, "64 hexadecimal digits"),
        ({"peers": ["a" * 64]}, "Give --tls-dir"),
        ({"require_secure_aggregation": True, "insecure": True}, "Give --tls-dir"),
        ({"min_peers": 1}, "min_peers is 1"),
    ],
)
def test_a_demand_that_could_not_be_kept_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        EdgeWorker(Adder, job="job", **settings)


def test_the_docs_print_which_features_go_together():
    table = (ROOT / "docs/reference/feature-combinations.md").read_text()
    printed = dict(re.findall(r"^\| (.+?) \| (.+?) \|$", table.lower().replace("`", ""), re.M)[1:])
    assert printed == {
        one: ", ".join(other for other in Feature if are_compatible(one, other)) for one in Feature
    }
