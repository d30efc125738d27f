import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.request import urlopen

import numpy as np
import pandas as pd
import pytest

from sedna_like.data import Schema
from sedna_like.data.images import ImageFormat
from sedna_like.errors import InputError
from sedna_like.inference import ConfidenceMiner, InferenceServer, JointInference
from sedna_like.transport.certificate_folder import CertificateFolder
from tests.support import linear_models
from tests.support.linear_models import EASY, HARD, Constant, Echo, Held, Softmax
from tests.support.relay import Relay
from tests.support.waiting import free_address, wait_until


@pytest.fixture
def joint(opened):
    def joint(cloud, edge=Softmax, **options):
        options = {"miner": ConfidenceMiner(0.9), "timeout": 60} | options
        return opened(JointInference(edge, cloud=cloud, **options))

    return joint


def source_of_hard_row(edge):
    return edge.predict([HARD]).source[0]


def test_only_hard_rows_leave_and_all_come_back_in_order(serve, joint):
    cloud, kept, metrics = Echo(), [], free_address()
    edge = joint(serve(cloud), on_hard=lambda *both: kept.append(both), metrics_listen=metrics)
    assert edge.predict([EASY]).source.tolist() == ["edge"]
    result = edge.predict([[0.2, 0], EASY, [0.3, 0]])
    assert result.source.tolist() == ["cloud", "edge", "cloud"]
    assert result.output.tolist() == [[0.2, 0], Softmax().predict([EASY])[0].tolist(), [0.3, 0]]
    assert np.concatenate(cloud.calls).tolist() == [[0.2, 0], [0.3, 0]]
    np.testing.assert_array_equal(kept, [[np.concatenate(cloud.calls)] * 2])
    assert len(edge.predict(np.empty((0, 2))).source) == 0
    page = urlopen(f"http://{metrics}/metrics").read().decode()
    for source in ("edge", "cloud"):
        assert f'sedna_like_edge_rows_total{{source="{source}"}} 2.0' in page


def test_each_side_scales_a_table_in_its_own_way(serve, joint):
    def scaling(mean, deviation, arms):
        model = Echo()
        model.schema = Schema(
            columns=("age", "arm"),
            categories={"arm": arms},
            mean=(mean, 0),
            deviation=(deviation, 1),
        )
        return model

    cloud = serve(scaling(20, 5, ("right", "left")))
    edge = joint(cloud, scaling(30, 10, ("left", "right")), miner=lambda _: [False, True])
    table = {"note": ["a", "b"], "arm": ["left", "left"], "age": [40.5, 40.5]}
    for batch in (table, pd.DataFrame(table), [[40.5, "left"]] * 2):
        np.testing.assert_allclose(edge.predict(batch).output, [[1.05, 1, 0], [4.1, 0, 1]], 1e-6)


def test_a_model_that_scales_in_place_does_not_change_what_the_cloud_gets(serve, joint):
    class InPlace(Softmax):
        def predict(self, data):
            data /= 255
            return super().predict(data)

    kept, batch = [], np.array([[3.0, 4.0]])
    edge = joint(serve(Echo()), InPlace, on_hard=lambda rows, _: kept.extend(rows.tolist()))
    assert edge.predict(batch).output.tolist() == kept == batch.tolist() == [[3, 4]]


def test_outputs_larger_than_a_message(serve, joint):
    edge = joint(serve(Constant(*[1] * 2**16)), Constant(*[0] * 2**16))
    assert edge.predict(np.zeros((10, 1))).output.all()


def test_outputs_that_change_their_shape_within_a_batch(serve, joint, caplog):
    cloud = SimpleNamespace(predict=lambda rows: np.zeros((len(rows), len(rows))))
    assert set(joint(serve(cloud)).predict([HARD] * 300).source) == {"edge"}
    assert "shape varies" in caplog.text


def test_a_closed_edge_leaves_the_cloud_alone(serve, joint, opened):
    cloud = Held()
    relay = opened(Relay(serve(cloud)))
    edge = joint(relay.address)
    with ThreadPoolExecutor(1) as pool:
        under_way = pool.submit(source_of_hard_row, edge)
        wait_until(cloud.entered.is_set)
        edge.close()
        cloud.released.set()
        under_way.result()
    assert source_of_hard_row(edge) == "edge"
    assert (edge._cloud._recovery, relay.connections) == (None, 1)


def test_a_batch_larger_than_a_message(serve, joint):
    rows = np.random.default_rng(0).random((3, 300_000))
    edge = joint(serve(Echo()), Echo(), miner=lambda outputs: np.ones(len(outputs), bool))
    result = edge.predict(rows.astype(">f8"))
    assert set(result.source) == {"cloud"}
    np.testing.assert_array_equal(result.output, rows)


def test_a_row_that_cannot_travel_keeps_the_edges_answer(serve, joint, caplog, monkeypatch):
    monkeypatch.setattr("sedna_like.inference.messages.MAX_ROW_BYTES", 100)
    kept = []
    edge = joint(serve(Echo()), Constant(0.5, 0.5), on_hard=lambda rows, _: kept.extend(rows))
    for rows in (np.zeros((1, 101), np.uint8), np.array([[None]]), np.zeros((1, 0))):
        assert edge.predict(rows).output.tolist() == [[0.5, 0.5]]
    assert len(kept) == 3
    assert "A row has 101 bytes" in caplog.text


def test_only_the_rows_that_the_cloud_spoils_fall_back(serve, joint):
    cloud = SimpleNamespace(predict=lambda rows: np.where(rows > 0.15, np.nan, rows))
    assert joint(serve(cloud)).predict([[0.2, 0], HARD]).source.tolist() == ["edge", "cloud"]


def test_a_cloud_for_other_classes_shows_on_both_sides(serve, joint):
    here, there = free_address(), free_address()
    cloud = serve(with_schema(Echo(), classes=("dog", "cat")), metrics_listen=there)
    assert source_of_hard_row(joint(cloud, with_schema(Softmax()), metrics_listen=here)) == "edge"
    assert b"edge_cloud_up 0.0" in urlopen(f"http://{here}/metrics").read()
    assert b'outcome="failed"} 0.0' not in urlopen(f"http://{there}/metrics").read()


def test_the_clouds_answer_is_not_rounded_to_the_edges_dtype(serve, joint):
    counting = SimpleNamespace(predict=lambda rows: rows.astype(int))
    edge = joint(serve(Echo()), counting, miner=lambda _: [False, True])
    assert edge.predict([[1.5], [2.5]]).output.tolist() == [[1], [2.5]]


def test_rows_that_the_cloud_refuses_cost_the_next_nothing(serve, joint):
    edge = joint(serve(Echo()))
    sources = [edge.predict([row]).source[0] for row in [[-0.1, 0], HARD] * 5]
    assert sources == ["edge", "cloud"] * 5


@pytest.mark.slow
def test_the_timeout_is_for_the_whole_batch(serve, joint):
    cloud = SimpleNamespace(predict=lambda rows: time.sleep(0.1) or rows)
    assert set(joint(serve(cloud), timeout=0.5).predict([HARD] * 2560).source) == {"edge"}


def test_a_cloud_that_starts_late_and_restarts(joint, caplog):
    address = free_address()
    edge = joint(address)
    for _ in range(2):
        result = edge.predict([HARD])
        assert (result.source[0], result.hard[0]) == ("edge", True)
        np.testing.assert_array_equal(result.output, Softmax().predict([HARD]))
        with InferenceServer(Echo(), listen=address).running():
            wait_until(lambda: source_of_hard_row(edge) == "cloud")
    assert "connection was refused" in caplog.text


def test_a_hung_model_is_asked_nothing_more_until_it_wakes(serve, joint):
    cloud = Held()
    edge = joint(serve(cloud), timeout=0.5)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: source_of_hard_row(edge), range(400))) == {"edge"}
    cloud.released.set()
    wait_until(lambda: source_of_hard_row(edge) == "cloud")
    assert sum(map(len, cloud.calls)) < 10


def test_a_link_that_dies_silently_is_replaced(serve, joint, opened, monkeypatch):
    monkeypatch.setattr("sedna_like.inference.breaker.PROBE_SECONDS", 0.5)
    relay = opened(Relay(serve(Echo())))
    edge = joint(relay.address, timeout=0.5)
    wait_until(lambda: source_of_hard_row(edge) == "cloud")
    relay.go_dead()
    assert source_of_hard_row(edge) == "edge"
    wait_until(lambda: relay.connections > 1)
    relay.revive()
    wait_until(lambda: source_of_hard_row(edge) == "cloud")


@pytest.mark.slow
def test_a_stopped_cloud_costs_one_timeout(command, joint):
    address = free_address()
    server = command("serve", "--estimator", f"{linear_models.__file__}:Echo", "--listen", address)
    server.wait_for_line("Serving on")
    edge = joint(address, timeout=1)
    wait_until(lambda: source_of_hard_row(edge) == "cloud")
    server.popen.send_signal(signal.SIGSTOP)
    began = time.monotonic()
    assert [source_of_hard_row(edge) for _ in range(30)] == ["edge"] * 30
    assert time.monotonic() - began < 8
    server.popen.send_signal(signal.SIGCONT)
    began = time.monotonic()
    wait_until(lambda: source_of_hard_row(edge) == "cloud")
    assert time.monotonic() - began < 30
    server.popen.terminate()
    server.wait(0)


def with_schema(estimator, classes=("cat", "dog"), white=1):
    estimator.schema = Schema(classes=classes, images=ImageFormat((2, 2, 1), (0, white)))
    return estimator


@pytest.mark.parametrize(
    ("cloud", "row", "message"),
    [
        (Echo(), [-0.1, 0], "a negative reading"),
        (SimpleNamespace(predict=sys.exit), HARD, "SystemExit"),
        (Constant(np.nan, 0), HARD, "not finite"),
        (Constant(1, 0, 0), HARD, "float64 of shape (1, 3)"),
        (SimpleNamespace(predict=lambda rows: rows.astype(str)), HARD, "outputs are <U"),
        (with_schema(Echo(), classes=("dog", "cat")), HARD, "differ in classes"),
        (with_schema(Echo(), white=255), HARD, "differ in pixel_range"),
    ],
)
def test_the_edges_answer_stands_when_the_clouds_is_useless(
    serve, joint, caplog, cloud, row, message
):
    result = joint(serve(cloud), with_schema(Softmax())).predict([row])
    assert result.source.tolist() == ["edge"]
    assert message in caplog.text


def test_mutual_tls_and_revocation(serve, joint, tmp_path, caplog):
    certificates = CertificateFolder(tmp_path)
    _, server, good, bad = certificates.add(
        job="watch", hosts=["127.0.0.1"], workers=["good", "revoked"], days=90
    )
    revocations = certificates.revoke(["revoked"])
    (server / "ca.crl").write_bytes(revocations.read_bytes())
    address = serve(Echo(), tls_dir=server, job="watch")
    assert source_of_hard_row(joint(address, tls_dir=good)) == "cloud"
    assert source_of_hard_row(joint(address)) == "edge"
    assert source_of_hard_row(joint(address, tls_dir=bad)) == "edge"
    assert source_of_hard_row(joint(serve(Echo(), tls_dir=server, job="x"), tls_dir=good)) == "edge"
    wait_until(lambda: "has been revoked" in caplog.text and "another job" in caplog.text)


def test_a_failing_keeper_costs_no_answer(joint, caplog):
    edge = joint(None, on_hard=lambda rows, outputs: 1 / 0)
    assert edge.predict([HARD]).hard.all()
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cloud": "nowhere"}, "HOST:PORT"),
        ({"timeout": 0}, "timeout is 0"),
        ({"miner": ConfidenceMiner}, "an instance"),
        ({"miner": lambda outputs: outputs.max(axis=1)}, "one boolean a row"),
        ({"miner": lambda outputs: True}, "one boolean a row"),
        ({"edge": object()}, r"has no predict\(\)"),
    ],
)
def test_bad_input(joint, options, message):
    with pytest.raises(InputError, match=message):
        joint(**{"cloud": None} | options).predict([HARD])
