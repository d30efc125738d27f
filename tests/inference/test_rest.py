import base64
import gzip
import io
import json
import socket
import ssl
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPConnection, HTTPSConnection, IncompleteRead
from ipaddress import IPv4Address
from types import SimpleNamespace
from urllib.request import urlopen

import numpy as np
import pytest
from cryptography import x509
from PIL import Image

from sedna_like.data import ImageFormat, Schema
from sedna_like.errors import InputError
from sedna_like.inference import InferenceClient
from sedna_like.models import ModelStore
from sedna_like.settings.address import Address
from sedna_like.transport.certificate_folder import CertificateFolder
from sedna_like.transport.certificates import pem_of_key
from tests.masking.test_member_certificates import CA, Link
from tests.support.linear_models import Echo, Held, Softmax
from tests.support.tls import write_folder
from tests.support.waiting import free_address, wait_until

JSON_SIZE = "Inference-Header-Content-Length"
INFER = "/v2/models/Echo/infer"


class Server:
    def __init__(self, serve, estimator, **settings):
        self.http, self.metrics = free_address(), free_address()
        self.grpc = serve(estimator, http=self.http, metrics_listen=self.metrics, **settings)

    def send(self, path, body=None, headers=(), tls=None):
        connection = HTTPSConnection(self.http, context=tls) if tls else HTTPConnection(self.http)
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, dict(headers))
        response = connection.getresponse()
        content = response.read()
        connection.close()
        assert response.status == 200 or response.getheader("Content-Type") == "application/json"
        size = int(response.getheader(JSON_SIZE, len(content)))
        return response.status, json.loads(content[:size]), content[size:]

    def open(self, sent):
        caller = socket.create_connection(Address.parse(self.http), timeout=30)
        caller.sendall(sent)
        return caller

    def output(self, *inputs, path=INFER):
        status, reply, _ = self.send(path, {"inputs": inputs})
        assert status == 200, reply
        [output] = reply["outputs"]
        return np.reshape(output["data"], output["shape"]).tolist()

    def shows(self, line):
        return (
            f"sedna_like_server_{line}" in urlopen(f"http://{self.metrics}/metrics").read().decode()
        )


def tensor(data, name="x", datatype="FP32", **fields):
    return {"name": name, "datatype": datatype, "shape": np.shape(data), "data": data} | fields


def echo(**parts):
    model = Echo()
    model.schema = Schema(**parts)
    return model


def test_health_metadata_and_answers_of_a_stored_model(serve, tmp_path):
    schema = Schema(columns=("a", "b"), classes=("cat", "dog"), mean=(10, 0), deviation=(2, 1))
    ModelStore(tmp_path).put("pets", Softmax(), schema=schema)
    server = Server(serve, Softmax, model="pets", models=tmp_path)
    for path in ("", "/", "/health/live", "/health/ready", "/models/pets/versions/1/ready"):
        assert server.send(f"/v2{path}")[0] == 200
    assert server.send("/v2/models/pets")[1] == {
        "name": "pets",
        "versions": ["1"],
        "platform": "safetensors",
        "inputs": [{"name": name, "datatype": "FP64", "shape": [-1]} for name in "ab"],
        "outputs": [{"name": "output", "datatype": "FP64", "shape": [-1, 2]}],
        "parameters": {"classes": ["cat", "dog"]},
    }
    flat = tensor([12, 1], "anything", shape=[1, 2])
    assert server.send("/v2/models/pets/infer", {"id": "7", "inputs": [flat]})[1] == {
        "model_name": "pets",
        "model_version": "1",
        "id": "7",
        "outputs": [{"name": "output", "datatype": "FP64", "shape": [1, 2], "data": [0.5, 0.5]}],
    }
    for path in ("/models/other", "/models/pets/versions/2/ready", "/absent"):
        status, reply, _ = server.send(f"/v2{path}")
        assert (status, list(reply)) == (404, ["error"])


def test_a_tables_columns_may_be_given_by_name(serve):
    parts = {"categories": {"arm": ("left", "right")}, "mean": (20, 0), "deviation": (5, 1)}
    server = Server(serve, echo(columns=("age", "arm"), **parts))
    arm, age = tensor(["right", "left"], "Arm", "BYTES"), tensor([[30], [20]], "age", "INT32")
    note = tensor(["a", "b"], "note", "BYTES")
    assert server.output(arm, note, age) == [[2, 0, 1], [0, 1, 0]]
    assert server.output(tensor([["30", "right"]], datatype="BYTES")) == [[2, 0, 1]]
    assert "lacks the model's columns 'age'" in server.send(INFER, {"inputs": [arm]})[1]["error"]
    assert server.send("/v2/models/Echo")[1]["outputs"][0]["shape"] == [-1, 3]


def test_images_are_pixels_or_files_and_never_paths(serve, tmp_path):
    server = Server(serve, echo(images=ImageFormat((1, 1, 1), (0, 1))))
    file = io.BytesIO()
    Image.new("RGB", (5, 4), "white").save(file, "PNG")
    assert server.output(tensor([base64.b64encode(file.getvalue()).decode()], "x", "BYTES")) == [
        [[[1]]]
    ]
    assert server.output(tensor(np.full((1, 4, 5, 3), 255).tolist(), "x", "UINT8")) == [[[[1]]]]
    (tmp_path / "a.png").write_bytes(file.getvalue())
    assert (
        server.send(INFER, {"inputs": [tensor([str(tmp_path / "a.png")], "x", "BYTES")]})[0] == 400
    )
    with InferenceClient(server.grpc) as client:
        assert client.predict([tmp_path / "a.png"]).tolist() == [[[[1]]]]
        client._schema = Schema()  # as a client that sends the path itself
        with pytest.raises(InputError, match="rows are text"):
            client.predict([str(tmp_path / "a.png")])


@pytest.mark.parametrize(
    ("datatype", "shape", "data"),
    [
        ("FP16", [600, 100], np.arange(60_000, dtype="<f2").tobytes()),
        ("BYTES", [2], b"\2\0\0\0\xc3\xa9\0\0\0\0"),
    ],
    ids=["numbers", "text"],
)
def test_binary_tensors(serve, datatype, shape, data):
    server = Server(serve, SimpleNamespace(predict=np.copy))
    given = {"datatype": datatype, "shape": shape, "parameters": {"binary_data_size": len(data)}}
    request = {"inputs": [given | {"name": "x"}], "parameters": {"binary_data_output": True}}
    head = json.dumps(request).encode()
    headers = {JSON_SIZE: len(head), "Content-Encoding": "gzip"}
    _, reply, binary = server.send(
        "/v2/models/SimpleNamespace/infer", gzip.compress(head + data), headers
    )
    assert (reply["outputs"], binary) == ([given | {"name": "output"}], data)


def test_bad_requests_are_explained_and_counted(serve):
    server = Server(serve, Echo())
    cases = [
        (b"{", "cannot be read"),
        ([], "length >= 1"),
        ([tensor([1], shape=[-1])], ">= 0"),
        ([tensor([1], shape=[2**40, 2**40])], "it has 1 values"),
        ([tensor([[1, 2, 3]], shape=[3, 1])], "otherwise than its shape"),
        ([tensor([1], shape=[3]) | {"data": [[1], [2, 3]]}], "unevenly"),
        ([tensor(["1"])], "not all FP32"),
        ([tensor([1], shape=[1]) | {"data": 1}], "no array"),
        ([tensor([1], shape=[1, 1]) | {"data": [[]]}], "it has 0 values"),
        ([tensor([1e300])], "overflow"),
        ([tensor([1.5], datatype="INT8")], "not INT8"),
        ([tensor([300], datatype="UINT8")], "out of bounds"),
        ([tensor([1], datatype="FLOAT")], "none of BYTES"),
        ([tensor([])], "empty"),
        ([tensor([1]), tensor([1])], "twice"),
        ([tensor([1], "a"), tensor([1, 2], "b")], "same number of rows"),
        ([tensor([-1])], "a negative reading"),
    ]
    for inputs, message in cases:
        status, reply, _ = server.send(INFER, {"inputs": inputs} if inputs != b"{" else inputs)
        assert (status, message in reply["error"]) == (400, True), reply
    assert server.send(INFER, b"", {"Content-Length": 2**24 + 1})[0] == 413
    assert server.send(INFER, gzip.compress(bytes(2**25)), {"Content-Encoding": "gzip"})[0] == 413
    assert server.send(INFER, gzip.compress(b"{}")[:-1], {"Content-Encoding": "gzip"})[0] == 400
    assert server.send(INFER, b"{}", {"Content-Encoding": "br"})[0] == 415
    assert server.shows(f'requests_total{{outcome="failed"}} {len(cases) + 4}.0')


@pytest.mark.parametrize("window", [15, -15], ids=["zlib", "bare"])
def test_a_body_may_be_deflated(serve, window):
    body = zlib.compress(json.dumps({"inputs": [tensor([1])]}).encode(), wbits=window)
    assert Server(serve, Echo()).send(INFER, body, {"Content-Encoding": "deflate"})[0] == 200


def test_a_failure_of_the_server_is_a_5xx_and_none_leaves_a_traceback(serve, caplog):
    class Fragile:
        def predict(self, rows):
            if rows.shape[1] != 1 or rows[0, 0] == 1:
                raise RuntimeError("it broke")
            return rows[: int(rows[0, 0] == 0)]

    server, path = Server(serve, Fragile()), "/v2/models/Fragile/infer"
    rows = [[0]], [[1]], [[2]], [[0, 0]]  # sound, raising, unanswered, and of another shape
    assert [server.send(path, {"inputs": [tensor(x)]})[0] for x in rows] == [200, 500, 500, 400]
    assert b" 400 " in server.open(b"GET /v2 HTTP/1.1\r\nno header\r\n\r\n").recv(16)
    assert "it broke" in caplog.text
    assert not any(record.exc_info for record in caplog.records)


def test_gaps_and_infinities_survive_json(serve):
    server, path = Server(serve, SimpleNamespace(predict=np.copy)), "/v2/models/SimpleNamespace"
    data = [None, np.nan, np.inf, -np.inf, "-Infinity", 0.5] * 10_000  # several slices
    request = {"id": 'a "NaN" \\', "inputs": [tensor([data])]}
    reply = server.send(f"{path}/infer", request)[1]
    assert reply["id"] == request["id"]
    expected = [None, None, "Infinity", "-Infinity", "-Infinity", 0.5] * 10_000
    assert reply["outputs"][0]["data"] == expected
    assert server.output(tensor([2**53 + 1], datatype="INT64"), path=f"{path}/infer") == [2**53 + 1]


def test_a_long_array_is_read_and_checked_wherever_it_stands(serve):
    server, data = Server(serve, Echo()), (np.arange(50_000) / 2).tolist()
    for other in ({}, {"parameters": {"data": [0] * len(data)}}, {"id": '"data": ['}):
        reply = server.send(INFER, other | {"inputs": [tensor(data)]})[1]
        assert reply["outputs"][0]["data"] == data
    body = json.dumps({"inputs": [tensor(data)]}).encode()
    for old, new in ((b"24000.5", b"24.0.5"), (b"24000.5,", b""), (b"]}]", b"]0}]")):
        assert server.send(INFER, body.replace(old, new))[0] == 400


def test_a_gap_matters_only_in_a_column_that_the_model_uses(serve):
    server = Server(serve, echo(columns=("age",)))
    unused = [tensor([None], kind, kind) for kind in ("FP64", "INT64", "BOOL", "BYTES")]
    assert server.output(*unused, tensor([30], "age")) == [[30]]
    status, reply, _ = server.send(INFER, {"inputs": [tensor([None], "age")]})
    assert (status, "column 'age': the cell is empty" in reply["error"]) == (400, True)


def test_the_top_classes_are_given_as_triton_gives_them(serve):
    outputs = [{"name": "output", "parameters": {"classification": 2}}]
    request = {"inputs": [tensor([[0.1, 0.7, 0.2]])], "outputs": outputs}
    [output] = Server(serve, echo(classes=("a", "b", "c"))).send(INFER, request)[1]["outputs"]
    assert (output["shape"], output["data"]) == ([1, 2], ["0.7:1:b", "0.2:2:c"])


def test_uploads_hold_no_room_for_what_has_not_arrived(serve):
    server = Server(serve, Echo(), max_queue=1)
    body = json.dumps({"inputs": [tensor([1])]}).encode()
    head = f"POST {INFER} HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
    slow = [server.open(head + b"%x\r\n%b\r\n" % (len(body), body)) for _ in range(8)]
    assert server.output(tensor([2] * 50_000)) == [2] * 50_000
    for caller in slow:
        caller.sendall(b"0\r\n\r\n")
        assert b" 200 " in caller.recv(16)


def test_callers_that_read_nothing_lose_their_answers_to_one_that_does(serve, monkeypatch):
    monkeypatch.setattr("sedna_like.inference.room.STALL_SECONDS", 0)
    masks = SimpleNamespace(predict=lambda rows: np.zeros((len(rows), 2**24), np.uint8))
    server, path = Server(serve, masks, max_queue=9), "/v2/models/SimpleNamespace/infer"
    request = {"inputs": [tensor([1])], "parameters": {"binary_data_output": True}}
    stalled = []
    for _ in range(2):
        connection = HTTPConnection(server.http)
        connection.request("POST", path, json.dumps(request))
        stalled.append(connection.getresponse())
    assert len(server.send(path, request)[2]) == 2**24
    with pytest.raises((IncompleteRead, ConnectionError)):
        stalled[0].read()
    assert len(stalled[1].read()) > 2**24


def test_a_stalled_upload_is_a_408(serve, monkeypatch):
    monkeypatch.setattr("sedna_like.inference.rest.SILENCE_SECONDS", 0.01)
    assert Server(serve, Echo()).send(INFER, b"{", {"Content-Length": 9})[0] == 408


def is_closed(caller):
    with suppress(ConnectionError):
        while caller.recv(2**20):
            pass
    return True


@pytest.mark.parametrize("uses_tls", [False, True])
def test_the_connection_that_is_silent_for_longest_makes_way(
    serve, monkeypatch, tmp_path, uses_tls
):
    monkeypatch.setattr("sedna_like.transport.http_server.MAX_CONNECTIONS", 16)
    _, own, site = CertificateFolder(tmp_path).add(
        job="watch", hosts=["127.0.0.1"], workers=["a"], days=90
    )
    server = Server(serve, Echo(), max_queue=1, tls_dir=own if uses_tls else None)
    silent = [server.open(b"") for _ in range(16)]
    assert server.send("/v2", tls=as_site(own, site) if uses_tls else None)[0] == 200
    assert is_closed(silent[0])


def test_a_connection_that_waits_for_the_model_outlasts_later_silent_ones(serve, monkeypatch):
    monkeypatch.setattr("sedna_like.transport.http_server.MAX_CONNECTIONS", 16)
    server = Server(serve, model := Held(), max_queue=1)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(server.output, tensor([[1]]), path="/v2/models/Held/infer")
        wait_until(model.entered.is_set)
        silent = [server.open(b"") for _ in range(17)]
        assert is_closed(silent[0])
        model.released.set()
        assert waiting.result() == [[1]]


def test_a_compressed_body_is_unpacked_no_further_than_the_limit(serve, monkeypatch):
    monkeypatch.setattr("sedna_like.inference.rest.MAX_JSON_BYTES", 2**20)
    server, body = Server(serve, Echo()), gzip.compress(bytes(2**25), 1)
    tracemalloc.start()
    try:
        assert server.send(INFER, body, {"Content-Encoding": "gzip"})[0] == 413
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_millions_of_empty_arrays_are_refused_before_they_are_decoded(serve):
    given = tensor([""], datatype="BYTES") | {"data": [[]] * 2**21}
    status, reply, _ = Server(serve, Echo()).send(INFER, {"inputs": [given]})
    assert status == 400 and "would take up more than" in reply["error"]


def test_endless_headers_end_the_connection(serve):
    caller = Server(serve, Echo()).open(b"GET /v2 HTTP/1.1\r\n")
    with suppress(ConnectionError):
        caller.sendall(b"Name: %b\r\n" % (b"x" * 8000) * 120)
    assert is_closed(caller)


def test_http_and_grpc_share_one_queue_and_one_batch(serve, opened):
    model, path = Held(), "/v2/models/Held/infer"
    server = Server(serve, model, max_queue=2)
    client = opened(InferenceClient(server.grpc))
    with ThreadPoolExecutor(3) as pool:
        pool.submit(client.predict, [[0.0]])
        wait_until(model.entered.is_set)
        first = pool.submit(client.predict, [[1.0]])
        second = pool.submit(server.output, tensor([[2]], datatype="FP64"), path=path)
        wait_until(lambda: server.shows("queued_requests 2.0"))
        status = server.send(path, {"inputs": [tensor([[3]])]})[0]
        model.released.set()
    assert (status, first.result().tolist(), second.result()) == (503, [[1]], [[2]])
    assert list(map(len, model.calls)) == [1, 2]


def as_site(own, folder):
    context = ssl.create_default_context(cafile=own / "ca.crt")
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if folder:
        context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    return context


def test_an_intermediate_authority_in_ca_crt_is_trusted_as_by_grpc(serve, tmp_path):
    issuer = CA.issue("issuer", CA.issue("root"))
    leaf = Link(x509.SubjectAlternativeName([x509.IPAddress(IPv4Address("127.0.0.1"))]))
    own = leaf.issue("both", issuer)
    files = {"ca.crt": issuer.pem, "tls.crt": own.pem, "tls.key": pem_of_key(own.key)}
    folder = write_folder(tmp_path, files)
    assert Server(serve, Echo(), tls_dir=folder).send("/v2", tls=as_site(folder, folder))[0] == 200


def test_the_rules_of_tls_hold(serve, tmp_path):
    certificates = CertificateFolder(tmp_path)
    _, own, good, bad = certificates.add(
        job="watch", hosts=["127.0.0.1"], workers=["good", "revoked"], days=90
    )
    (own / "ca.crl").write_bytes(certificates.revoke(["revoked"]).read_bytes())
    server = Server(serve, Echo(), tls_dir=own, job="watch")
    assert [server.send("/v2", tls=as_site(own, x))[0] for x in (good, bad)] == [200, 403]
    assert Server(serve, Echo(), tls_dir=own, job="x").send("/v2", tls=as_site(own, good))[0] == 403
    for tls in (None, as_site(own, None)):
        with pytest.raises(OSError):
            server.send("/v2", tls=tls)
    with pytest.raises(InputError, match="plaintext is refused"):
        serve(Echo(), http="0.0.0.0:0")
    with pytest.raises(InputError, match="another --http"):
        serve(Echo(), http=server.http)
