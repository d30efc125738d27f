"""The limits and the handling of text, as a peer with a bare gRPC client meets them."""

import json
import queue
import tracemalloc
import urllib.request
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
import xxhash
from prometheus_client.parser import text_string_to_metric_families

from sedna_like.cli.app import run
from sedna_like.errors import JobError
from sedna_like.federated.cloud import service, staging
from sedna_like.federated.results import MAX_METRIC_NAME, MAX_METRICS, MAX_SAMPLES
from sedna_like.federated.status import read_status
from sedna_like.transport import PROTOCOL_VERSION
from sedna_like.transport.chunks import serialize
from sedna_like.transport.endpoints import MAX_MESSAGE_BYTES
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.layout import MAX_DIMENSIONS, MAX_MODEL_BYTES, MAX_TENSORS
from tests.support.jobs import finish
from tests.support.waiting import PATIENCE_SECONDS, free_address, wait_until

MODEL = [np.zeros(3, np.float32)]
NASTY = '\x1b[2J\x9b\r\nERROR forged\u202e [bold]%s{0}"\\'


def tensor(*shape, dtype="float32", role="trainable"):
    return pb.Tensor(shape=shape, dtype=dtype, role=role)


class Peer:
    def __init__(self, channel, name, **hello):
        self._outbox = queue.SimpleQueue()
        join = channel.stream_stream(
            "/sedna_like.v1.Federation/Join", serialize, pb.AggregatorMessage.FromString
        )
        requests = iter(self._outbox.get, None)
        self.call = join(requests, wait_for_ready=True, timeout=PATIENCE_SECONDS)
        defaults = {"protocol_version": PROTOCOL_VERSION, "job": "job", "name": name}
        self.send(hello=defaults | hello)

    def send(self, raw=None, **kind):
        self._outbox.put(raw or pb.WorkerMessage(**kind))

    def receive(self, kind):
        return next(getattr(message, kind) for message in self.call if message.HasField(kind))

    def enrol(self, layout=None):
        self.receive("welcome")
        self.send(ready={"layout": layout or [tensor(3)]})
        return self

    def offer(self, **changes):
        data = MODEL[0].tobytes()
        payload = {"size": len(data), "digest": xxhash.xxh3_128_hexdigest(data), "data": data}
        offer = {"round": self.receive("task").round, "samples": 1, "payload": payload}
        self.send(offer=offer | changes)
        return self.receive("verdict").rejection

    def leave(self, reason=""):
        self.send(goodbye={"reason": reason})
        list(self.call)

    def close(self):
        self._outbox.put(None)
        self.call.cancel()


@pytest.fixture
def peer(job):
    with ExitStack() as stack:
        options = [("grpc.enable_http_proxy", 0), ("grpc.initial_reconnect_backoff_ms", 100)]
        channel = stack.enter_context(grpc.insecure_channel(job.address, options))

        def peer(name="peer", **hello):
            stack.callback((opened := Peer(channel, name, **hello)).close)
            return opened

        yield peer


@pytest.fixture
def survivor(job):
    """An aggregator that must still finish its job, whatever the test has sent it."""
    aggregator = job.aggregator(workers=1, rounds=1, initial_model=MODEL, lost_after=0.1)
    yield
    assert finish(aggregator, job.worker("honest")).workers == {"honest": 1}


def described(**description):
    return json.dumps(description).encode()


@pytest.mark.parametrize(
    ("hello", "reason"),
    [
        ({"name": "x" * 64}, "1 to 63 ASCII"),
        ({"name": "x" * 2**21}, "1 to 63 ASCII"),
        ({"job": "x" * 2**21}, "it asks for job 'xxx"),
        ({"instance": "x" * 65}, "longer than 64"),
        ({"data_description": described(labels=["x" * 2**20])}, "the limit is 1,048,576"),
        ({"data_description": b'{"x":' + b"[" * 10**5}, "malformed"),
        ({"data_description": b'{"labels": ["\\ud800"]}'}, "malformed"),
    ],
)
def test_a_greeting_past_a_limit_is_refused_briefly(survivor, peer, hello, reason):
    refusal = peer(**hello).receive("refusal").reason
    assert reason in refusal
    assert len(refusal) < 500


def test_labels_that_together_outgrow_the_schema_cost_only_the_largest_site(job, peer):
    aggregator = job.aggregator()
    first, second = (peer(n, data_description=described(text_labels=True)) for n in "xy")
    for each, label in ((first, "a" * 599_999), (second, "b" * 600_000)):
        number = each.receive("query").number
        each.send(answer={"number": number, "data_description": described(labels=[label])})
    assert "the job's schema would take 1,200," in second.receive("refusal").reason
    first.leave("done")
    finish(aggregator, job.worker("a"), job.worker("b"))


@pytest.mark.parametrize(
    ("layout", "reason"),
    [
        ([tensor(1)] * (MAX_TENSORS + 1), "20,001 tensors"),
        ([tensor(*[1] * (MAX_DIMENSIONS + 1))], "17 dimensions"),
        ([tensor(MAX_MODEL_BYTES // 4), tensor(1)], "the limit is 68,719,476,736"),
        ([tensor(2**63, 2**63, 0)], "outside the limits"),
        ([tensor(3, dtype="object")], "has dtype object"),
    ],
    ids=["tensors", "dimensions", "bytes", "overflow", "dtype"],
)
def test_a_model_past_a_limit_is_refused(survivor, peer, layout, reason):
    assert reason in peer().enrol(layout).receive("refusal").reason


@pytest.mark.parametrize(
    ("offer", "reason"),
    [
        ({"payload": {"size": 2**34}}, "has 17179869184 bytes"),
        ({"samples": MAX_SAMPLES + 1}, "sample count"),
        ({"metrics": {str(i): 1 for i in range(MAX_METRICS + 1)}}, "101 metrics"),
        ({"metrics": {"x" * (MAX_METRIC_NAME + 1): 1}}, "longer than 100"),
    ],
)
def test_an_update_past_a_limit_is_rejected_with_nothing_allocated(survivor, peer, offer, reason):
    sender = peer().enrol()
    tracemalloc.start()
    try:
        assert reason in sender.offer(**offer)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_an_upload_past_the_staging_limit_is_rejected_before_its_first_byte(job, peer, monkeypatch):
    size = 2 * staging.MEMORY_BUDGET_BYTES
    monkeypatch.setattr(staging, "MAX_STAGED_BYTES", size - 1)
    aggregator = job.aggregator(workers=1)
    sender = peer().enrol([tensor(size // 4)])
    sender.send(offer={"round": sender.receive("task").round, "payload": {"size": size}})
    with pytest.raises(JobError, match=f"peer .*may stage {size - 1:,} bytes"):
        aggregator.result()


def test_a_message_past_the_limit_ends_only_its_stream(survivor, peer):
    sender = peer()
    sender.send(chunk={"data": bytes(MAX_MESSAGE_BYTES)})
    with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
        list(sender.call)


def test_a_malformed_message_ends_only_its_stream(survivor, peer, caplog):
    # Many times, since the message races with the aggregator's first write.
    for _ in range(100):
        sender = peer()
        sender.send(b"\x0a\xff")
        assert not any(message.HasField("refusal") for message in sender.call)
    assert "malformed" in caplog.text
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize("first", [b"\x0a\xff", pb.WorkerMessage(chunk={"data": b"x"})])
def test_a_stream_that_opens_with_no_greeting_is_closed(survivor, job, caplog, first):
    with grpc.insecure_channel(job.address, [("grpc.enable_http_proxy", 0)]) as channel:
        join = channel.stream_stream("/sedna_like.v1.Federation/Join", serialize)
        assert list(join(iter([first]), wait_for_ready=True)) == []
    assert "malformed message" in caplog.text


def test_a_worker_past_the_limit_is_refused_but_a_known_one_returns(job, peer, monkeypatch):
    monkeypatch.setattr(service, "MAX_WORKERS", 2)
    aggregator = job.aggregator(initial_model=MODEL)
    for member in [peer("a"), peer("b")]:
        member.enrol()
    wait_until(lambda: read_status(job.address).round == 1)
    assert "limit of 2 workers" in peer("c").receive("refusal").reason
    peer("a").enrol().leave("restarting")
    peer("b").enrol().leave("restarting")
    finish(aggregator, job.worker("a"), job.worker("b"))


def test_a_worker_s_text_stays_text(job, peer, caplog, capsys):
    caplog.set_level("INFO")
    metrics_address = free_address()
    aggregator = job.aggregator(
        initial_model=MODEL, quorum=1, rounds=3, metrics_listen=metrics_address
    )
    for hello in ({"name": NASTY}, {"job": NASTY}):
        peer(**hello).receive("refusal")
    good, bad = peer("good"), peer("bad")
    good.enrol(), bad.enrol()
    peer("labels", data_description=described(labels=[NASTY])).receive("refusal")
    for field in ("dtype", "role"):
        peer(field).enrol([tensor(3, **{field: NASTY})]).receive("refusal")
    for round in (1, 2):
        assert bad.receive("task").round == round
        bad.send(failure={"kind": pb.Task.TRAIN, "round": round, "reason": NASTY})
        assert good.offer(metrics={f"{NASTY}{round}.{i}": i for i in range(MAX_METRICS)}) == ""
    wait_until(lambda: read_status(job.address).round == 3)
    bad.receive("task")
    bad.leave(NASTY)

    page = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    exposition = page.open(f"http://{metrics_address}/metrics").read().decode()
    [family] = (f for f in text_string_to_metric_families(exposition) if "model_metric" in f.name)
    labels = [sample.labels["name"] for sample in family.samples]
    assert len(labels) == MAX_METRICS
    shown = {"log": "".join(caplog.messages), "labels": "".join(labels)}
    status = ["status", "--aggregator", job.address]
    history = ["history", "--job", "job", "--store", str(job.store)]
    for arguments in (status, history, [*status, "--json"], [*history, "--json"]):
        assert run(arguments) == 0
        output = capsys.readouterr().out
        assert "\nERROR" not in output
        shown[" ".join(arguments)] = output.replace("\n", " ")
    for place, text in shown.items():
        assert "forged" in text and "[bold]%s{0}" in text, place
        assert text.isprintable(), place

    good.offer()
    good.receive("task")
    good.leave()
    aggregator.result()


def test_huge_metrics_cannot_damage_a_round(job, peer):
    aggregator = job.aggregator(workers=2, rounds=1, initial_model=MODEL)
    peers = [peer("a"), peer("b")]
    for each in peers:
        each.enrol()
    for each in peers:
        assert each.offer(samples=MAX_SAMPLES, metrics={"loss": 1.7e308}) == ""
    for each in peers:
        each.receive("task")
        each.leave()
    aggregator.result()
    assert job.checkpoints.load(1).train_metrics == {"loss": pytest.approx(1.7e308)}
