import json
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace
from urllib.request import urlopen

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from sedna_like.backend.runtimes import OnnxModel
from sedna_like.cli.app import run
from sedna_like.data import Schema
from sedna_like.errors import InputError
from sedna_like.inference import InferenceClient
from sedna_like.inference.messages import as_array, decode_rows, encode_rows
from sedna_like.models import ModelStore
from sedna_like.settings.address import Address
from sedna_like.transport.v1 import inference_pb2 as pb
from tests.support.linear_models import Constant, Held
from tests.support.waiting import free_address, wait_until


class Busy:
    """A server whose model is held, and a bare gRPC client."""

    def __init__(self, serve, opened, kind=Held, **settings):
        self.model, self._metrics = kind(), free_address()
        address = serve(self.model, metrics_listen=self._metrics, **settings)
        self.channel = opened(grpc.insecure_channel(address))
        self.predict = self.channel.unary_unary(
            "/sedna_like.v1.Inference/Predict",
            pb.PredictRequest.SerializeToString,
            pb.PredictReply.FromString,
        )
        self._first = self.ask([[0.0]])
        wait_until(self.model.entered.is_set)

    def ask(self, rows):
        return self.predict.future(pb.PredictRequest(rows=encode_rows(np.array(rows))))

    def wait_for_queue(self, length):
        line = f"sedna_like_server_queued_requests {length}.0".encode()
        wait_until(lambda: line in urlopen(f"http://{self._metrics}/metrics").read(), line)

    def queue(self, requests):
        calls = [self.ask(rows) for rows in requests]
        self.wait_for_queue(len(calls))
        return calls

    def answers(self, calls):
        self.model.released.set()
        return [
            call.code() if call.exception() else decode_rows(call.result().output).tolist()
            for call in calls
        ]


@pytest.mark.parametrize(("max_batch", "sizes"), [(8, [8, 8, 4]), (1, [2] * 10)])
def test_waiting_requests_run_together(serve, opened, max_batch, sizes):
    server = Busy(serve, opened, max_batch=max_batch)
    requests = [[[float(n)], [n + 0.5]] for n in range(10)]
    assert server.answers(server.queue(requests)) == requests
    assert [len(call) for call in server.model.calls[1:]] == sizes


def test_a_bad_request_fails_alone(serve, opened):
    server = Busy(serve, opened)
    requests = [[[1.0]], [[2.0, 2.0]], [[-1.0]], [[3]], [[4.0]]]
    calls = server.queue(requests)
    requests[2] = grpc.StatusCode.INVALID_ARGUMENT
    assert server.answers(calls) == requests
    assert "a negative reading" in calls[2].details()


def test_requests_of_other_dtypes_do_not_run_together(serve, opened):
    server = Busy(serve, opened)
    requests = [[[0.5]], [[2**53 + 1]]]
    assert server.answers(server.queue(requests)) == requests


def test_a_model_may_reuse_its_buffer(serve, opened):
    class Reusing(Held):
        buffer = np.zeros((8, 1))

        def predict(self, data):
            self.buffer[: len(data)] = super().predict(data)
            return self.buffer[: len(data)]

    server = Busy(serve, opened, Reusing)
    # The bad request splits the batch, whose answers are then sent together.
    answers = server.answers(server.queue([[[1.0]], [[-1.0]], [[2.0]]]))
    assert answers == [[[1]], grpc.StatusCode.INVALID_ARGUMENT, [[2]]]


def test_a_model_that_drops_a_row_gives_nobody_anothers_answer(serve, opened):
    class Dropping(Held):
        def predict(self, data):
            return super().predict(data)[data[:, 0] != 1]

    server = Busy(serve, opened, Dropping)
    answers = server.answers(server.queue([[[1.0]], [[2.0]]]))
    assert answers == [grpc.StatusCode.INVALID_ARGUMENT, [[2]]]


def test_overload_is_refused_while_the_model_is_still_busy(serve, opened):
    server = Busy(serve, opened, max_queue=2)
    impatient, patient = server.queue([[[1.0]], [[2.0]]])
    assert server.ask([[3.0]]).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    impatient.cancel()
    server.wait_for_queue(1)
    assert server.answers([patient]) == [[[2.0]]]
    assert np.concatenate(server.model.calls).tolist() == [[0], [2]]


def test_texts_of_any_lengths_run_together(serve, opened):
    class Counting(Held):
        def predict(self, data):
            return super().predict(np.char.str_len(data) if data.dtype.kind == "U" else data)

    server = Busy(serve, opened, Counting)
    assert server.answers(server.queue([["a"], ["longer"]])) == [[1], [6]]
    assert len(server.model.calls) == 2


def upload(channel, size, sent):
    """Begin a stream with `sent` MiB of a row of `size` MiB. Return it, and a way to end it."""
    stream = channel.stream_stream(
        "/sedna_like.v1.Inference/PredictStream", pb.PredictRequest.SerializeToString
    )
    pieces = SimpleQueue()
    call = stream(iter(pieces.get, None))
    first = pb.Rows(shape=[1, size * 2**20], dtype="uint8", data=b"1")
    for piece in (first, *[pb.Rows(data=bytes(2**20))] * sent):
        pieces.put(pb.PredictRequest(rows=piece))
        next(call)
    return call, lambda: pieces.put(None)


def test_an_upload_holds_only_what_has_arrived_and_yields_to_a_smaller_one(serve, opened):
    address = serve(Constant(1), max_queue=2)
    channel, client = opened(grpc.insecure_channel(address)), opened(InferenceClient(address))
    (promising, end), (large, end_large) = upload(channel, 100, 0), upload(channel, 100, 5)
    assert client.predict(np.zeros((1, 4 * 2**20), np.uint8)).tolist() == [[1]]
    assert large.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    end(), end_large()
    assert promising.code() == grpc.StatusCode.CANCELLED


def test_the_call_that_has_been_idle_for_longest_makes_way(serve, opened, monkeypatch):
    monkeypatch.setattr("sedna_like.inference.grpc_service.FEWEST_CALLS", 2)
    address = serve(Constant(1), max_queue=1)
    channel = opened(grpc.insecure_channel(address))
    (older, end_older), (newer, end) = upload(channel, 1, 0), upload(channel, 1, 0)
    assert opened(InferenceClient(address)).predict([[0]]).tolist() == [[1]]
    assert older.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    end(), end_older()
    assert newer.code() == grpc.StatusCode.CANCELLED


@pytest.mark.skipif(sys.platform == "win32", reason="A gRPC connection cannot be closed there.")
@pytest.mark.parametrize(
    ("method", "count", "window"),
    [("PredictStream", 12, 2**18), ("PredictStream", 2, 2**10), ("Predict", 1, 2**18)],
)
def test_a_client_that_reads_nothing_is_hung_up_on_when_its_room_is_needed(
    serve, opened, monkeypatch, caplog, method, count, window
):
    monkeypatch.setattr("sedna_like.inference.grpc_service.FEWEST_CALLS", 4)
    monkeypatch.setattr("sedna_like.inference.room.STALL_SECONDS", 0)
    seen = []
    masks = SimpleNamespace(predict=lambda rows: seen.append(1) or np.zeros((1, 2**21), np.uint8))
    address = serve(masks, max_queue=1)
    request = pb.PredictRequest(rows=encode_rows(np.zeros((1, 1)))).SerializeToString()
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", window)]
    prompt, deaf = (opened(grpc.insecure_channel(address, each)) for each in ([], options))
    calls = []
    for number in range(count):
        calls.append(deaf.stream_stream(f"/sedna_like.v1.Inference/{method}")(iter([request]), 60))
        wait_until(lambda: len(seen) > number or calls[-1].done())  # noqa: B023
    calls[0].initial_metadata()
    assert len(prompt.unary_unary("/sedna_like.v1.Inference/Predict")(request)) > 2**21
    with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        list(calls[0])
    assert len(prompt.unary_unary("/sedna_like.v1.Inference/Predict")(request)) > 2**21
    assert not any(record.exc_info for record in caplog.records)


def test_a_connection_beyond_the_limit_is_closed(serve, opened, monkeypatch):
    monkeypatch.setattr("sedna_like.inference.server.MAX_CLIENTS", 1)
    address = serve(Constant(1))
    assert opened(InferenceClient(address)).predict([[0]]).tolist() == [[1]]
    assert opened(socket.create_connection(Address.parse(address), 60)).recv(1) == b""


def test_a_message_that_is_malformed_or_too_large_is_refused_quietly(serve, opened, caplog):
    channel = opened(grpc.insecure_channel(serve(Constant(1))))
    for method in ("sedna_like.v1.Inference/Predict", "grpc.health.v1.Health/Check"):
        ask = channel.unary_unary(f"/{method}").future
        assert ask(b"\xff" * 9).code() == grpc.StatusCode.INVALID_ARGUMENT
        assert "larger than max" in ask(bytes(2**22 + 1)).details()
    assert not any(record.exc_info for record in caplog.records)


def test_large_outputs_are_computed_in_parts_and_refused_early(serve, opened):
    calls = []
    masks = SimpleNamespace(
        predict=lambda rows: calls.append(len(rows)) or np.zeros((len(rows), 2**23), np.uint8)
    )
    predict = opened(grpc.insecure_channel(serve(masks))).unary_unary(
        "/sedna_like.v1.Inference/Predict", pb.PredictRequest.SerializeToString
    )
    for _ in range(2):
        call = predict.future(pb.PredictRequest(rows=encode_rows(np.zeros((256, 1)))))
        assert "Send fewer rows" in call.details()
    assert calls == [16, 8]


def test_downloads_that_are_not_read_share_one_copy_of_each_file(
    serve, opened, tmp_path, monkeypatch
):
    store, reads, read = ModelStore(tmp_path), [], ModelStore.read
    for number in (1, 2):
        store.put("m", Constant(*np.full(2**18, number)))
    address = serve(models=tmp_path, share=["m"])
    monkeypatch.setattr(ModelStore, "read", lambda *both: reads.append(both[1]) or read(*both))
    channel = opened(grpc.insecure_channel(address, [("grpc.http2.bdp_probe", 0)]))
    fetch = channel.unary_stream(
        "/sedna_like.v1.Inference/FetchModel", pb.FetchModelRequest.SerializeToString
    )
    calls = []
    for number in (1, 2, 1, 2):
        calls.append(fetch(pb.FetchModelRequest(reference=f"m@{number}")))
        next(calls[-1])
    assert [version.number for version in reads] == [1, 2]


class Exported(OnnxModel):
    """Notes whether each call runs on the event loop, and takes as long as its first number."""

    def __init__(self):
        self.on_the_loop = []

    def predict(self, rows):
        self.on_the_loop.append(threading.current_thread().name == "sedna-like")
        rows = rows["ids"] if isinstance(rows, dict) or rows.dtype.names else rows
        time.sleep(float(rows[0, 0]))
        return rows


@pytest.mark.parametrize(("seconds", "on_the_loop"), [(60, True), (0, False)])
def test_an_exported_model_leaves_its_thread_only_for_quick_calls(
    serve, opened, monkeypatch, seconds, on_the_loop
):
    monkeypatch.setattr("sedna_like.inference.batching.QUICK_SECONDS", seconds)
    client = opened(InferenceClient(serve(model := Exported())))
    for rows in ([[0]], [[0]], [[0, 2]]):  # A shape is timed on the thread first.
        assert client.predict(rows).tolist() == rows
    for length in (1, 1, 2):  # So is each shape of several inputs.
        client.predict({"ids": np.zeros((1, length)), "mask": np.ones((1, length))})
    assert model.on_the_loop == [False, on_the_loop, False] * 2


def test_a_model_that_has_held_up_the_event_loop_returns_to_its_thread(serve, opened, monkeypatch):
    monkeypatch.setattr("sedna_like.inference.batching.QUICK_SECONDS", 0.05)
    client = opened(InferenceClient(serve(model := Exported())))
    wait_until(lambda: client.predict([[0.0]]).size and model.on_the_loop[-1])
    for seconds in (0.6, 0, 0):
        client.predict([[float(seconds)]])
    assert model.on_the_loop[-2:] == [False, False]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It caps and reads memory as Linux does.")
def test_a_server_under_a_memory_cap_answers_among_misbehaving_callers():
    script = Path(__file__).parents[2] / "benchmarks/serving_stress.py"
    ended = subprocess.run([sys.executable, script, "6", "72"], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout.split()[-1:]) == (0, ["PASSED"]), ended


def test_reflection_describes_the_service(serve, opened):
    database = ProtoReflectionDescriptorDatabase(opened(grpc.insecure_channel(serve(Held()))))
    assert "sedna_like.v1.Inference" in database.get_services()
    service = DescriptorPool(database).FindServiceByName("sedna_like.v1.Inference")
    assert service.methods_by_name["Predict"].input_type.name == "PredictRequest"


def test_malformed_rows_are_refused_before_the_queue(serve, opened):
    server = Busy(serve, opened)
    for rows in (
        pb.Rows(shape=[1], dtype="object", data=b"12345678"),
        pb.Rows(shape=[2**40, 2**40], dtype="uint8", data=b"1"),
        pb.Rows(shape=[2**40, 0], dtype="uint8"),
        pb.Rows(dtype="uint8", data=b"1"),
        pb.Rows(shape=[1, 1], dtype='[["a","uint8",[]]]', data=b"1"),
        *(
            pb.Rows(shape=[1], dtype=json.dumps([(n, "uint8", s) for n, s in fields]), data=b"1")
            for fields in (
                [("a", [2**31 - 1]), ("b", [2**31 - 1]), ("c", [3])],  # 1 byte, modulo 2**32
                [("a", [0, 2**30, 2**30]), ("b", [])],
                [("a", [1] * 64)],
                [("", [])],
            )
        ),
    ):
        call = server.predict.future(pb.PredictRequest(rows=rows))
        assert call.code() == grpc.StatusCode.INVALID_ARGUMENT
    health = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING
    server.model.released.set()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "nothing to serve"),
        ("--model absent@production", "no model 'absent'"),
        ("--share absent", "no model 'absent'"),
        ("--estimator absent.py:Big", "no file"),
        ("--max-batch 0", "max_batch is 0"),
        ("--listen 0.0.0.0:0", "--tls-dir"),
    ],
)
def test_the_command_explains_bad_flags(flags, message, capsys, tmp_path):
    assert run(["serve", "--models", str(tmp_path), *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("mask", [np.ones((1, 2)), np.ones((2, 2)), 1])
def test_an_input_with_too_few_rows_is_not_repeated(mask):
    with pytest.raises(InputError, match="same number of rows"):
        as_array({"ids": np.ones((3, 2)), "mask": mask}, Schema())
