import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sedna_like.data import Schema
from sedna_like.errors import InputError, UnavailableError
from sedna_like.inference import InferenceServer, JointInference, LiveModel
from sedna_like.models import ModelStore
from tests.support.linear_models import Constant
from tests.support.relay import Relay
from tests.support.waiting import free_address, wait_until

ROWS = np.zeros((2, 1))
PETS = Schema(classes=("cat", "dog"))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "models"


@pytest.fixture
def publish(folder):
    def publish(*answer, name="m", schema=PETS):
        return ModelStore(folder).put(name, Constant(*answer), alias="production", schema=schema)

    return publish


@pytest.fixture
def follow(opened, tmp_path):
    def follow(**options):
        defaults = {"estimator": Constant, "poll_every": 3600, "cache_dir": tmp_path / "cache"}
        return opened(LiveModel("m@production", **defaults | options))

    return follow


def test_edge_and_cloud_swap_with_no_failed_request(serve, opened, publish, follow, folder):
    publish(1, 0)
    publish(-1, 0, name="big")
    address = serve(Constant, model="big@production", models=folder, share=["m"], poll_every=0.02)
    live = follow(cloud=address, poll_every=0.02)
    edge = opened(JointInference(live, address, miner=lambda _: [False, True], timeout=60))
    seen, done = set(), threading.Event()

    def ask():
        while not done.is_set():
            result = edge.predict(ROWS)
            assert result.source.tolist() == ["edge", "cloud"]
            seen.add(tuple(result.output[:, 0]))

    with ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(ask) for _ in range(3)]
        try:
            for value in (2, 3, 4):
                publish(value, 0)
                publish(-value, 0, name="big")
                wait_until(lambda: (value, -value) in seen)  # noqa: B023
            ModelStore(folder).rollback("m")
            wait_until(lambda: (3, -4) in seen)
        finally:
            done.set()
    assert [caller.exception() for caller in callers] == [None] * 3


@pytest.mark.parametrize("through_the_cloud", [False, True])
@pytest.mark.parametrize(
    ("answer", "schema", "message"),
    [
        ((2, 0), PETS, "does not match its digest"),
        ((2, 0, 0), PETS, "have the shape (3,), not (2,)"),
        ((np.nan, 0), PETS, "not finite"),
        ((2, 0), Schema(classes=("dog", "cat")), "its classes are"),
    ],
)
def test_a_bad_version_is_refused(
    serve, publish, follow, folder, caplog, through_the_cloud, answer, schema, message
):
    publish(1, 0)
    source = {"cloud": serve(models=folder, share=["m"])} if through_the_cloud else {}
    live = follow(**source or {"models": folder})
    live.predict(ROWS)
    bad = publish(*answer, schema=schema)
    if "digest" in message:
        (folder / "m/files" / bad.file).write_bytes(b"0" * bad.size)
    live.refresh()
    assert message in caplog.text
    assert live.predict(ROWS)[0].tolist() == [1, 0]
    assert follow(cloud=free_address()).version.number == 1
    publish(3, 0)
    live.refresh()
    assert live.predict(ROWS)[0].tolist() == [3, 0]


def test_an_edge_that_restarts_offline_serves_its_cache(publish, follow, folder, tmp_path):
    address = free_address()
    server = InferenceServer(models=folder, share=["m"], listen=address)
    with pytest.raises(UnavailableError, match="refused"):
        follow(cloud=address)
    publish(1, 0)
    with server.running():
        follow(cloud=address).close()
    publish(2, 0)
    restarted = follow(cloud=address, poll_every=0.05)
    assert restarted.predict(ROWS)[0].tolist() == [1, 0]
    with server.running():
        wait_until(lambda: restarted.version.number == 2)
        restarted.refresh()
        [cached] = (tmp_path / "cache").iterdir()
        cached.write_bytes(cached.read_bytes()[:-1])
        assert follow(cloud=address).predict(ROWS)[0].tolist() == [2, 0]


def test_a_download_gets_through_a_link_that_keeps_breaking(serve, opened, follow, folder):
    big = Constant()
    big.weights = [np.random.default_rng(0).random(2**20)]
    ModelStore(folder).put("m", big, alias="production")
    relay = opened(Relay(serve(models=folder, share=["m"]), cut_every=4 * 2**20))
    np.testing.assert_array_equal(follow(cloud=relay.address).predict(ROWS)[0], big.weights[0])
    assert relay.cuts >= 2


def test_only_shared_models_are_handed_out(serve, publish, follow, folder):
    publish(1, 0)
    publish(1, 0, name="public")
    with pytest.raises(InputError, match="--share m"):
        follow(cloud=serve(models=folder, share=["public"]))


def test_bad_input(follow, folder):
    with pytest.raises(InputError, match="Give its class"):
        follow(models=folder, estimator=Constant())
    with pytest.raises(InputError, match="either models or cloud"):
        follow()
    with pytest.raises(InputError, match="no model 'm'"):
        follow(models=folder)
