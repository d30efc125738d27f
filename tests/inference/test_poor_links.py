import time
from types import SimpleNamespace

import numpy as np
import pytest

from sedna_like.data import ImageFormat, Schema
from sedna_like.inference import InferenceClient, JointInference, LiveModel
from sedna_like.inference.breaker import UploadBudget
from sedna_like.models import ModelStore
from sedna_like.transport.certificate_folder import CertificateFolder
from tests.support.linear_models import Constant, Echo
from tests.support.relay import UP, Relay
from tests.support.waiting import wait_until


def all_hard(outputs):
    return np.ones(len(outputs), bool)


def of_images(estimator, size, white):
    estimator.schema = Schema(images=ImageFormat((size, size, 3), (0, white)))
    return estimator


def test_a_batch_is_sent_without_waiting_for_any_answer(serve, opened, monkeypatch):
    cloud = Echo()
    client = opened(InferenceClient(serve(cloud)))
    assert client.schema == Schema()
    monkeypatch.delattr(InferenceClient, "_call")
    rows = np.arange(6000.0).reshape(-1, 2)
    assert np.array_equal(client.predict(rows), rows)
    assert max(map(len, cloud.calls)) == 256


def test_frames_travel_as_bytes_at_the_size_of_the_clouds_model(serve, opened):
    def brightest():
        return SimpleNamespace(
            predict=lambda x: np.c_[x.max(axis=(1, 2, 3)), [x.shape[1]] * len(x)]
        )

    relay = opened(Relay(serve(of_images(brightest(), 64, 255))))
    edge = of_images(brightest(), 8, 1)
    joint = opened(
        JointInference(edge, cloud=relay.address, miner=lambda _: [False, True], timeout=60)
    )
    result = joint.predict(np.full((2, 1080, 1920, 3), 51, np.uint8))
    np.testing.assert_allclose(result.output, [[0.2, 8], [51, 64]], 1e-6)
    assert relay.carried[UP] < 64 * 64 * 3 + 2000


@pytest.mark.slow
def test_a_clients_timeout_does_not_end_a_transfer_that_moves(serve, opened):
    relay = opened(Relay(serve(Constant(1)), bytes_per_second=2**19))
    began = time.monotonic()
    client = opened(InferenceClient(relay.address, timeout=3))
    assert client.predict(np.zeros((1, 2**21), np.uint8)).tolist() == [[1]]
    assert time.monotonic() - began > 3


def test_the_pause_begins_at_the_second_miss_and_ends_with_a_success(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 100)
    monkeypatch.setattr("sedna_like.inference.breaker.time", clock)
    budget = UploadBudget(timeout=1)
    budget.note_late(1000)
    assert budget.allowed_bytes() is None
    for pause in (4, 16, 64, 256, 600, 600):
        clock.monotonic = lambda: 100
        budget.note_late(1000)
        budget.note_answered(500)
        clock.monotonic = lambda: 99.9 + pause  # noqa: B023
        assert budget.allowed_bytes() == 500
        clock.monotonic = lambda: 100 + pause  # noqa: B023
        assert budget.allowed_bytes() is None
    budget.note_answered(1000)
    budget.note_late(1000)
    assert budget.allowed_bytes() is None


@pytest.mark.slow
def test_rows_that_cannot_arrive_are_held_back_and_smaller_ones_go(serve, opened, caplog):
    relay = opened(Relay(serve(Constant(1)), bytes_per_second=2**17))
    edge = opened(JointInference(Constant(0), cloud=relay.address, miner=all_hard))
    wait_until(lambda: edge.predict(np.zeros((1, 2**17))) and "held back" in caplog.text)
    wait_until(lambda: edge.predict([[0]]).source[0] == "cloud")


def test_a_poll_reuses_its_connection_and_carries_no_record(serve, opened, tmp_path):
    _, server, device = CertificateFolder(tmp_path).add(
        job="watch", hosts=["127.0.0.1"], workers=["a"], days=90
    )
    schema = Schema(classes=tuple(f"class {number}" for number in range(1000)))
    ModelStore(tmp_path).put("m", Constant(1), schema=schema, alias="production")
    relay = opened(Relay(serve(models=tmp_path, share=["m"], tls_dir=server)))
    options = {"estimator": Constant, "tls_dir": device, "poll_every": 3600}
    live = opened(LiveModel("m@production", cloud=relay.address, **options))
    connections, before = relay.connections, sum(relay.carried.values())
    for _ in range(36):  # six minutes' worth
        live.refresh()
    assert relay.connections == connections
    assert 36 * 50 < sum(relay.carried.values()) - before < 25_000
