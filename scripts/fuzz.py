"""Fuzz the parsers of messages and of stored files. Any error but our own is a finding.

    pip install atheris
    python scripts/fuzz.py messages CORPUS_FOLDER -max_total_time=300
    python scripts/fuzz.py records CORPUS_FOLDER -max_total_time=300

Further flags go to libFuzzer. The corpus is kept, so a second run goes on from the first.
"""

import json
import random
import socket
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["sedna_like"]):
    from sedna_like import Aggregator, EdgeWorker
    from sedna_like.data import Schema
    from sedna_like.data.schema.agreement import agree, mismatch
    from sedna_like.data.schema.description import Description
    from sedna_like.errors import SednaLikeError
    from sedna_like.federated import messages, results
    from sedna_like.storage import records, round_store
    from sedna_like.transport import chunks
    from sedna_like.transport.v1 import federation_pb2 as pb
    from sedna_like.weights.layout import Layout
    from sedna_like.weights.packing import ModelPacking, Payload

WEIGHTS = [np.ones((2, 3), np.float32), np.arange(2), np.ones(1, np.float16)]
LAYOUT = Layout.of(WEIGHTS)
PAYLOAD = Payload.of(np.arange(LAYOUT.nbytes, dtype=np.uint8))
DESCRIPTION = b'{"columns": ["a", "b"], "labels": ["cat"], "classes": ["cat"]}'
ODD_NUMBERS = (-1, 0, 2**31, 2**63, 10**400, 1e308, 0.5)
ODD_TEXTS = ("", "\ud800", "../x", "bool", "bfloat16", "frozen", "0001-01-01T00:00:00+23:59")
ODD_VALUES = (*ODD_NUMBERS, *ODD_TEXTS, None, True, {}, [], [0, 2**63], [2**18] * 2, [1] * 17)


def parse_message(data: bytes) -> None:
    for envelope in (pb.WorkerMessage, pb.AggregatorMessage):
        with suppress(SednaLikeError):
            message = chunks.parse(envelope, data)
            if isinstance(message, chunks.Chunk):
                # Our own reading of a chunk must agree with protobuf's.
                theirs = envelope.FromString(data).chunk
                assert message == (theirs.offset, theirs.checksum, theirs.data)
                _use(message)
            elif kind := message.WhichOneof("kind"):
                _use(getattr(message, kind))


def _use(part: object) -> None:
    match part:
        case chunks.Chunk():
            assert 0 < len(chunks.checked_data(part, 0, LAYOUT.nbytes)) <= LAYOUT.nbytes
        case pb.Ready():
            layout = messages.layout_from(part)
            layout.difference(LAYOUT, "the job's model")
            round_store.header_of(ModelPacking(layout).whole)
        case pb.Hello():
            description = messages.from_json(part.data_description, Description)
            assert mismatch(description, agree({"site": description})) is None
        case pb.Welcome():
            messages.from_json(part.schema, Schema)
        case pb.Offer() | pb.Evaluation():
            if not results.result_problem(part.samples, part.metrics):
                assert all(name.isprintable() for name in results.finite_metrics(part.metrics))


def message_seeds() -> list[bytes]:
    seeds = [
        *chunks.frames(PAYLOAD.data, 0),
        pb.WorkerMessage(ready=messages.layout_message(LAYOUT)),
        pb.WorkerMessage(hello=pb.Hello(job="job", name="a", data_description=DESCRIPTION)),
        pb.WorkerMessage(offer=pb.Offer(round=1, samples=5, metrics={"loss": 0.5})),
        pb.AggregatorMessage(welcome=pb.Welcome(schema=DESCRIPTION)),
    ]
    return [chunks.serialize(seed) for seed in seeds]


def parse_record(data: bytes) -> None:
    content = np.frombuffer(data, np.uint8)
    with suppress(SednaLikeError):
        payload = round_store.payload_of(content, ModelPacking(LAYOUT).whole, PAYLOAD.digest, "url")
        assert np.array_equal(payload.data, PAYLOAD.data)
    with suppress(SednaLikeError):
        records.decode(data, records.EvaluationRecord, "url")
    with suppress(SednaLikeError):
        manifest = records.decode(data, records.Manifest, "url")
        assert all(stored.key.count("/") == 1 for stored in manifest.objects)
        packing = ModelPacking(manifest.layout).changing
        round_store.payload_of(content, packing, manifest.changing.digest, "url")


def mutate_record(data: bytes, max_size: int, seed: int) -> bytes:
    """Often replace one JSON value, since most changes to single bytes only break the syntax."""
    choose = random.Random(seed).choice
    with suppress(ValueError, RecursionError):
        holder = root = [json.loads(data)]
        key = 0
        while isinstance(inner := holder[key], list | dict) and inner and choose(range(8)):
            keys = list(inner) if isinstance(inner, dict) else range(len(inner))
            holder, key = inner, choose(keys)
        if holder is not root and choose((True, False)):
            holder[key] = choose(ODD_VALUES)
            return json.dumps(root[0]).encode()[:max_size]
    return atheris.Mutate(data, max_size)


class _Idle:
    def get_weights(self) -> list[np.ndarray]:
        return WEIGHTS

    def set_weights(self, weights: list[np.ndarray]) -> None:
        pass

    def train(self, data: object) -> dict[str, float]:
        return {"loss": 0.5}

    evaluate = train


def record_seeds() -> list[bytes]:
    """Return the records of a real job, so that the seeds follow the format as it changes."""
    address, data = free_address(), (np.ones((2, 1)), np.ones(2))
    worker = EdgeWorker(_Idle, job="job", name="a", aggregator=address)
    threading.Thread(target=worker.run, args=(data, data), daemon=True).start()
    with tempfile.TemporaryDirectory() as store:
        Aggregator(job="job", store=store, listen=address, rounds=1, workers=1).run()
        stored = [path.read_bytes() for path in Path(store).rglob("*.json")]
    return [*stored, round_store.header_of(ModelPacking(LAYOUT).whole) + PAYLOAD.data.tobytes()]


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def main() -> None:
    targets = {"messages": (parse_message, message_seeds), "records": (parse_record, record_seeds)}
    if len(sys.argv) < 3 or sys.argv[1] not in targets:
        sys.exit(__doc__)
    (parse, seeds), corpus = targets[sys.argv[1]], Path(sys.argv[2])
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    flags = [sys.argv[0], f"-artifact_prefix={corpus}/", *sys.argv[2:]]
    mutators = {"custom_mutator": mutate_record} if parse is parse_record else {}
    atheris.Setup(flags, parse, **mutators)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
