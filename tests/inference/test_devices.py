import json

import numpy as np
import pytest

from sedna_like.cli.app import run
from sedna_like.data import Schema
from sedna_like.inference import InferenceClient, JointInference, LiveModel
from sedna_like.inference.grpc_service import Devices
from sedna_like.models import ModelStore, export
from sedna_like.transport.certificate_folder import CertificateFolder
from sedna_like.transport.v1 import inference_pb2 as pb
from tests.support.linear_models import Constant


@pytest.fixture
def publish(tmp_path):
    def publish(*answer, classes=("cat", "dog"), name="m"):
        schema = Schema(classes=classes)
        ModelStore(tmp_path).put(name, Constant(*answer), schema=schema, alias="production")

    return publish


@pytest.fixture
def follow(opened):
    return lambda **options: opened(
        LiveModel("m@production", estimator=Constant, poll_every=3600, **options)
    )


def test_each_row_carries_the_version_that_answered_it(serve, opened, publish, follow, tmp_path):
    publish(1, 0)
    for value in (1, 2, 3):
        publish(value, 0, name="big")
    address = serve(Constant, model="big", models=tmp_path)
    options = {"miner": lambda _: [False, True], "timeout": 60}
    edge = opened(JointInference(follow(models=tmp_path), cloud=address, **options))
    assert edge.predict(np.zeros((2, 1))).version.tolist() == [1, 3]
    assert opened(InferenceClient(address))._ask([[0]]).version.tolist() == [3]
    assert JointInference(Constant(1, 0)).predict([[0]]).version.tolist() == [0]


def test_status_lists_versions_and_refusals(serve, opened, publish, follow, tmp_path, capsys):
    def listed():
        assert run(["status", "--server", address, "--tls-dir", str(server), "--json"]) == 0
        return [
            (d["name"], d["version"], d["refusal"][:14])
            for d in json.loads(capsys.readouterr().out)
        ]

    _, server, a, b = CertificateFolder(tmp_path).add(
        job="line", hosts=["127.0.0.1"], workers=["a", "b"], days=90
    )
    publish(1, 0)
    address = serve(Constant(0, 1), models=tmp_path, share=["m"], tls_dir=server)
    early = follow(cloud=address, tls_dir=a)
    publish(1, 0, classes=("ant", "bee"))
    late = follow(cloud=address, tls_dir=b, name="camera-2")
    early.refresh()
    edge = opened(
        JointInference(early, cloud=address, tls_dir=a, miner=lambda _: [True], timeout=60)
    )
    assert edge.predict([[0]]).source.tolist() == ["cloud"]
    assert listed() == [("a", 1, "m@2 is refused"), ("b/camera-2", 2, "")]
    ModelStore(tmp_path).rollback("m")
    early.refresh(), late.refresh()
    assert listed() == [("a", 1, ""), ("b/camera-2", 1, "")]
    assert run(["status", "--server", address, "--tls-dir", str(a)]) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[:2] == ["a", "m@1"]


@pytest.mark.parametrize("through_the_cloud", [False, True])
def test_a_rollback_is_followed_even_if_it_was_missed(
    serve, publish, follow, tmp_path, through_the_cloud
):
    publish(1, 0)
    publish(0, 0, 1, classes=("ant", "bee", "fly"))
    source = {"cloud": serve(models=tmp_path, share=["m"])} if through_the_cloud else {}
    live = follow(**source or {"models": tmp_path})
    live.predict(np.zeros((1, 1)))
    ModelStore(tmp_path).rollback("m")
    for value in (3, 4):
        publish(value, 0)
        live.refresh()
        assert live.predict(np.zeros((1, 1))).tolist() == [[value, 0]]


def test_a_rollback_is_followed_from_a_version_that_was_promoted_twice(publish, follow, tmp_path):
    publish(1, 0)
    publish(2, 0)
    publish(3, 0, classes=("ant", "bee"))
    store = ModelStore(tmp_path)
    store.promote("m@2"), store.promote("m@3")
    live = follow(models=tmp_path)
    store.rollback("m")
    live.refresh()
    assert live.version.number == 2


def test_an_export_passes_on_a_rollback_and_nothing_else(publish, follow, tmp_path):
    def convert():
        options = {"name": "m", "alias": "production", "format": "safetensors", "data": [[0.0]]}
        export(Constant, model="source@production", models=tmp_path, **options)

    publish(1, 0, name="source"), convert()
    early, store = follow(models=tmp_path), ModelStore(tmp_path)
    for value in (2, 3):
        publish(value, 0, classes=("ant", "bee"), name="source"), convert()
    late = follow(models=tmp_path)
    early.refresh()
    assert (early.version.number, late.version.number) == (1, 3)
    store.rollback("source"), store.rollback("source"), convert(), convert()
    early.refresh(), late.refresh()
    assert (early.version.number, late.version.number) == (4, 4)
    assert late.predict(np.zeros((1, 1))).tolist() == [[1, 0]]
    assert store.rollback("m").number == 1


def test_after_a_rollback_a_later_version_must_still_be_finite(publish, follow, tmp_path):
    publish(1, 0)
    publish(2, 0)
    live = follow(models=tmp_path)
    live.predict(np.zeros((1, 1)))
    ModelStore(tmp_path).rollback("m")
    publish(np.nan, 0)
    live.refresh()
    assert live.version.number == 2
    ModelStore(tmp_path).rollback("m")
    live.refresh()
    assert live.version.number == 1


def test_the_list_is_bounded_and_holds_only_plain_text(monkeypatch):
    monkeypatch.setattr("sedna_like.inference.grpc_service.MAX_DEVICES", 2)
    devices = Devices()
    for name in ("a", "b", "a", "c\x1b" + "c" * 1000):
        devices.note(pb.Device(name=name), None)
    assert [each.name[:5] for each in devices.listed().devices] == ["a", r"c\x1b"]
