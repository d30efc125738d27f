"""An aggregator on loopback that sends whatever a test tells it to."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import msgspec
import numpy as np

from sedna_like.data import Schema
from sedna_like.transport.chunks import describe
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.layout import Layout
from sedna_like.weights.packing import ModelPacking, PackedModel
from tests.support.waiting import PATIENCE_SECONDS, wait_until


class ScriptedAggregator:
    """Its model is one float32 tensor, small enough to travel inside each message."""

    def __init__(self, tls_dir, size, handlers=()):
        self.size, self._streams = size, {}
        self.packings = ModelPacking(Layout.of([np.zeros(size, "f4")]))
        join = grpc.stream_stream_rpc_method_handler(
            self._join, pb.WorkerMessage.FromString, pb.AggregatorMessage.SerializeToString
        )
        handler = grpc.method_handlers_generic_handler("sedna_like.v1.Federation", {"Join": join})
        self._server = grpc.server(ThreadPoolExecutor(16), [handler, *handlers])
        ca, key, chain = (
            (tls_dir / name).read_bytes() for name in ("ca.crt", "tls.key", "tls.crt")
        )
        credentials = grpc.ssl_server_credentials([(key, chain)], ca, require_client_auth=True)
        self.address = f"127.0.0.1:{self._server.add_secure_port('127.0.0.1:0', credentials)}"
        self._server.start()

    def close(self):
        for name in list(self._streams):
            self.dismiss(name)
        self._server.stop(1).wait()

    def dismiss(self, name):
        _, outbox = self._streams.pop(name)
        outbox.put(pb.AggregatorMessage(refusal=pb.Refusal(reason="dismissed")))

    def exchange(self, name, **message):
        """Send a message, and return the body of the worker's answer."""
        inbox, outbox = wait_until(lambda: self._streams.get(name))
        outbox.put(pb.AggregatorMessage(**message))
        answer = inbox.get(timeout=PATIENCE_SECONDS)
        if answer.HasField("offer"):
            outbox.put(pb.AggregatorMessage(verdict=pb.Verdict()))
        return getattr(answer, answer.WhichOneof("kind"))

    def welcome(self, name, is_masked=True):
        schema = msgspec.json.encode(Schema())
        welcome = pb.Welcome(schema=schema, is_masked=is_masked)
        return self.exchange(name, welcome=welcome)

    def ask(self, name, kind, members=(), *, stage=None, base=0.0, limit=8, clip_norm=0, **fields):
        masking = pb.Masking(stage=stage, range=limit, clip_norm=clip_norm, members=members)
        task = pb.Task(kind=kind, **{"round": 1, "job_id": "id", "masking": masking} | fields)
        model = PackedModel.of(self.packings, [np.full(self.size, base)])
        describe(model.changing, task.changing, 2**16)
        describe(model.frozen, task.frozen, 2**16)
        return self.exchange(name, task=task)

    def _join(self, requests, _):
        inbox, outbox = queue.SimpleQueue(), queue.SimpleQueue()
        self._streams[next(requests).hello.name] = inbox, outbox

        def read():
            try:
                for message in requests:
                    if not message.HasField("progress"):
                        inbox.put(message)
                    if message.HasField("goodbye"):
                        break
            except grpc.RpcError:
                pass
            outbox.put(None)

        threading.Thread(target=read, daemon=True).start()
        yield from iter(outbox.get, None)
