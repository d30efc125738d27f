"""A job gets through links that are cut, dead, slow, noisy or behind a proxy."""

import logging
import re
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
    wait_until(lambda: not read_status(job.address).connected, "the aggregator")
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


@pytest.mark.slow
def test_long_transfers_show_their_progress_and_are_never_hung_up_on(
    job, relay, monkeypatch, caplog
):
    monkeypatch.setattr(endpoints, "KEEPALIVE_SECONDS", 1)
    relay.bytes_per_second, held = 0.5 * MB, Held()
    held.weights = [np.zeros(MB // 2, np.float32)]
    aggregator = job.aggregator(workers=1, rounds=1, initial_model=[model_of(2 * MB)])
    wait_until(lambda: is_listening(job.address))
    worker = job.worker("a", held, settings={"aggregator": relay.address})

    def status_shows(pattern):
        return re.fullmatch(pattern, read_status(job.address).activities.get("a", ""))

    rate = r"[\d.]+ of 2.00 MB at [\d.]+ Mbit/s"
    wait_until(lambda: status_shows(f"downloading: {rate}"))
    wait_until(lambda: status_shows("training"))
    held.go.set()
    wait_until(lambda: status_shows(f"uploading: {rate}"))
    wait_until(lambda: re.search(f"downloading: {rate}.*uploading: {rate}", caplog.text, re.DOTALL))
    assert relay.connections == 1
    relay.bytes_per_second = None
    finish(aggregator, worker)


@pytest.mark.slow
def test_round_timeout_ends_neither_the_first_model_s_upload_nor_the_last_one_s_download(
    job, relay, monkeypatch
):
    monkeypatch.setattr(endpoints, "KEEPALIVE_SECONDS", 2)
    relay.bytes_per_second, site = 0.8 * MB, Adder([model_of(2 * MB)])
    aggregator = job.aggregator(workers=1, rounds=1, round_timeout=1)
    wait_until(lambda: is_listening(job.address))
    last = finish(aggregator, job.worker("a", site, settings={"aggregator": relay.address}))
    assert np.array_equal(last.weights[0], model_of(2 * MB) + 1)
    assert relay.connections == 1 and relay.carried[DOWN] < 2.1 * MB


@pytest.mark.slow
def test_a_dial_may_take_longer_than_a_keepalive_period(job, relay, monkeypatch, tmp_path):
    monkeypatch.setattr(endpoints, "KEEPALIVE_SECONDS", 1)
    folders, relay.delay = Folders(tmp_path / "certs"), 0.35
    aggregator = job.aggregator(workers=1, rounds=1, tls_dir=folders.aggregator())
    settings = {"aggregator": relay.address, "tls_dir": folders.worker("a"), "give_up_after": 20}
    wait_until(lambda: is_listening(job.address))
    assert finish(aggregator, job.worker("a", settings=settings)).round == 1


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
