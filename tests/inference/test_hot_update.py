import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sedna_like.data import Schema
from sedna_like.data.images import ImageFormat
from sedna_like.errors import InputError, UnavailableError
from sedna_like.inference import InferenceServer, JointInference, LiveModel
from sedna_like.models import ModelStore
from sedna_like.storage.store import FolderStore
from sedna_like.transport.certificate_folder import CertificateFolder
from tests.support.linear_models import Constant, Softmax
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
    edge = opened(JointInference(live, cloud=address, miner=lambda _: [False, True], timeout=60))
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


@pytest.mark.parametrize(
    ("first", "second"),
    [
        [
            Schema(columns=("arm",), categories={"arm": arms})
            for arms in (("l", "r"), ("left", "right"))
        ],
        [Schema(images=ImageFormat((2, 2, 1), (0, white))) for white in (1, 255)],
    ],
    ids=["categories", "pixels"],
)
def test_a_version_that_reads_its_rows_otherwise_is_refused(publish, follow, folder, first, second):
    publish(1, 0, schema=first)
    live = follow(models=folder)
    publish(2, 0, schema=second)
    live.refresh()
    assert live.version.number == 1


def test_a_refused_version_is_left_alone_and_later_tried_again(
    publish, follow, folder, monkeypatch
):
    publish(1, 0)
    live = follow(models=folder)
    file = folder / "m/files" / publish(2, 0).file
    file.rename(folder / "aside")
    live.refresh()
    (folder / "aside").rename(file)
    live.refresh()
    assert live.version.number == 1
    monkeypatch.setattr("sedna_like.inference.live.REFUSAL_SECONDS", 0)
    live.refresh()
    assert live.version.number == 2


@pytest.mark.parametrize(("schema", "downloads"), [(PETS, 1), (Schema(classes=("a", "b")), 0)])
def test_a_refused_version_is_not_downloaded_again(
    serve, opened, publish, follow, folder, monkeypatch, schema, downloads
):
    monkeypatch.setattr("sedna_like.inference.live.REFUSAL_SECONDS", 0)
    publish(1, 0)
    relay = opened(Relay(serve(models=folder, share=["m"])))
    live = follow(cloud=relay.address)
    live.predict(ROWS)
    size = publish(*range(2**15), schema=schema).size
    for _ in range(3):
        live.refresh()
    assert (live.version.number, sum(relay.carried.values()) // size) == (1, downloads)


def test_a_store_that_was_away_is_asked_again_at_once(publish, follow, folder, monkeypatch):
    def away(*_):
        raise UnavailableError("The store is away.")

    publish(1, 0)
    live = follow(models=folder)
    publish(2, 0)
    with monkeypatch.context() as patch:
        patch.setattr(ModelStore, "read", away)
        live.refresh()
    live.refresh()
    assert live.version.number == 2


def test_a_cache_that_could_not_be_written_catches_up(publish, follow, folder, tmp_path):
    publish(1, 0)
    live, cache = follow(models=folder), tmp_path / "cache"
    cache.rename(tmp_path / "aside")
    cache.touch()
    publish(2, 0)
    live.refresh()
    assert live.version.number == 2
    cache.unlink()
    (tmp_path / "aside").rename(cache)
    live.refresh()
    assert follow(cloud=free_address()).version.number == 2


def test_two_edges_that_start_together_share_a_cache(publish, follow, folder, monkeypatch):
    def put_and_be_overtaken(*arguments):
        monkeypatch.undo()
        FolderStore.put(*arguments)
        follow(models=folder)

    publish(1, 0)
    monkeypatch.setattr(FolderStore, "put", put_and_be_overtaken)
    follow(models=folder)
    assert follow(cloud=free_address()).version.number == 1


def test_a_served_live_model_scales_its_rows_once(serve, opened, follow, folder):
    halving = Schema(mean=(0, 0), deviation=(2, 2))
    ModelStore(folder).put("m", Softmax(), schema=halving, alias="production")
    address = serve(follow(models=folder, estimator=Softmax))
    edge = opened(JointInference(Constant(0, 0), cloud=address, timeout=60))
    np.testing.assert_allclose(edge.predict([[2, 0]]).output, Softmax().predict([[1, 0]]))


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
        cached.write_bytes(cached.read_bytes()[:-1] + b"\x40")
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


def test_a_model_is_handed_only_to_those_who_are_admitted(serve, publish, follow, folder, tmp_path):
    _, server, edge = CertificateFolder(tmp_path).add(
        job="watch", hosts=["127.0.0.1"], workers=["edge"], days=90
    )
    publish(1, 0)
    sharing = {"models": folder, "share": ["m"], "tls_dir": server}
    with pytest.raises(InputError, match="another job"):
        follow(cloud=serve(**sharing, job="other"), tls_dir=edge)
    assert follow(cloud=serve(**sharing, job="watch"), tls_dir=edge).version.number == 1


def test_a_download_must_match_the_record(serve, publish, follow, folder, monkeypatch):
    other = ModelStore(folder).read(publish(2, 0))
    publish(1, 0)
    monkeypatch.setattr(ModelStore, "read", lambda *_: other)
    with pytest.raises(UnavailableError, match="does not match its digest"):
        follow(cloud=serve(models=folder, share=["m"]))


def test_bad_input(follow, folder):
    with pytest.raises(InputError, match="Give its class"):
        follow(models=folder, estimator=Constant())
    with pytest.raises(InputError, match="either models or cloud"):
        follow()
    with pytest.raises(InputError, match="no model 'm'"):
        follow(models=folder)
