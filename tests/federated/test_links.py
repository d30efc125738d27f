"""A job gets through links that are cut, dead, slow, noisy or behind a proxy."""

import logging
import time

import numpy as np
import pytest

from sedna_like.federated.status import read_status
from sedna_like.transport import endpoints
from tests.support.held import Held
from tests.support.jobs import Adder, finish
from tests.support.proxy import Proxy
from tests.support.relay import DOWN, UP, Relay
from tests.support.tls import Folders
from tests.support.waiting import PATIENCE_SECONDS, is_listening, wait_until

MB = 10**6
KEEPALIVE_SECONDS = 0.25


def model_of(size):
    return np.random.default_rng(0).random(size // 4, np.float32)


@pytest.fixture
def relay(job):
    with Relay(job.address) as relay:
        yield relay


@pytest.fixture
def quick_keepalive(monkeypatch):
    monkeypatch.setattr(endpoints, "KEEPALIVE_SECONDS", KEEPALIVE_SECONDS)


@pytest.fixture(params=["plaintext", "tls"])
def tls_dirs(request, tmp_path):
    """Of the aggregator and of worker 'a'."""
    folders = Folders(tmp_path / "certs")
    return (folders.aggregator(), folders.worker("a")) if request.param == "tls" else (None, None)


def one_round(job, relay, size, tls_dirs=(None, None)):
    """Check that a model goes down, up, and down again as the final one, and is trained once."""
    start, estimator = model_of(size), Adder([np.zeros(size // 4, np.float32)])
    aggregator = job.aggregator(workers=1, rounds=1, initial_model=[start], tls_dir=tls_dirs[0])
    wait_until(lambda: is_listening(job.address))
    settings = {"aggregator": relay.address, "tls_dir": tls_dirs[1]}
    last = finish(aggregator, job.worker("a", estimator, settings=settings))
    assert np.array_equal(last.weights[0], start + 1)
    assert np.array_equal(estimator.weights[0], start + 1)
    assert estimator.rounds_trained == [1]


@pytest.mark.slow
def test_20_mb_get_through_a_link_that_is_cut_every_6_mb(job, relay, tls_dirs):
    relay.cut_every = 6 * MB
    one_round(job, relay, 20 * MB, tls_dirs)
    assert relay.cuts >= 8


@pytest.mark.parametrize("size", [MB // 2, 3 * MB // 2])
def test_a_link_that_never_lasts_for_a_full_chunk_gets_there(job, relay, size):
    relay.cut_every = 300_000
    one_round(job, relay, size)


@pytest.mark.parametrize("direction", [UP, DOWN])
def test_a_corrupted_byte_costs_a_reconnection_and_not_the_round(job, relay, direction, tls_dirs):
    relay.corrupt(direction, after=5 * MB // 2)
    one_round(job, relay, 4 * MB, tls_dirs)
    assert (relay.corruptions, relay.connections) == (1, 2)


@pytest.mark.slow
def test_a_link_that_is_slower_than_a_chunk_per_keepalive_gets_there(job, relay, monkeypatch):
    # As 35 kB/s would be with the real period.
    monkeypatch.setattr(endpoints, "KEEPALIVE_SECONDS", 0.5)
    relay.bytes_per_second = 1.4 * MB
    one_round(job, relay, 3 * MB // 2)


@pytest.mark.slow
def test_both_sides_notice_a_silently_dead_link(job, relay, quick_keepalive, caplog):
    held = Held()
    aggregator = job.aggregator(workers=1, rounds=1)
    worker = job.worker("a", held, settings={"aggregator": relay.address})
    assert held.began.wait(PATIENCE_SECONDS)
    caplog.clear()
    relay.go_dead()
    wait_until(lambda: "the link is silent" in caplog.text, "the worker to notice")
    wait_until(lambda: not read_status(job.address, None, False).connected, "the aggregator")
    relay.revive()
    held.go.set()
    assert finish(aggregator, worker).weights[0][0] == 1
    assert len(held.rounds_trained) == 1


@pytest.mark.slow
def test_keepalives_hold_a_stream_open_through_an_idle_timeout(job, relay, monkeypatch, caplog):
    monkeypatch.setattr(endpoints, "KEEPALIVE_SECONDS", 0.5)
    relay.idle_timeout, held = 1.5, Held()
    aggregator = job.aggregator(workers=1, rounds=1)
    wait_until(lambda: is_listening(job.address))
    worker = job.worker("a", held, settings={"aggregator": relay.address})
    assert held.began.wait(PATIENCE_SECONDS)
    time.sleep(2.5 * relay.idle_timeout)  # the idleness under test
    held.go.set()
    finish(aggregator, worker)
    assert (relay.connections, relay.cuts) == (1, 0)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_worker_dials_through_a_proxy_and_never_shows_its_password(
    job, tmp_path, monkeypatch, caplog
):
    caplog.set_level("DEBUG")
    folders = Folders(tmp_path / "certs")
    aggregator = job.aggregator(workers=1, tls_dir=folders.aggregator("fl.invalid"))
    with Proxy({"fl.invalid:443": job.address}, password="not yet") as proxy:
        proxy.export(monkeypatch, login="user:hunter2@")
        settings = {"aggregator": "fl.invalid:443", "tls_dir": folders.worker("a")}
        worker = job.worker("a", settings=settings)
        wait_until(lambda: "proxy wants a valid user and password" in caplog.text)
        proxy.password = "hunter2"
        assert finish(aggregator, worker).weights[0][0] == 2
    assert "hunter2" not in caplog.text
