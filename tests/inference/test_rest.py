import base64
import gzip
import io
import json
import ssl
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection, HTTPSConnection
from types import SimpleNamespace
from urllib.request import urlopen

import numpy as np
import pytest
from PIL import Image

from sedna_like.data import ImageFormat, Schema
from sedna_like.errors import InputError
from sedna_like.inference import InferenceClient
from sedna_like.models import ModelStore
from sedna_like.transport.certificate_folder import CertificateFolder
from tests.support.linear_models import Echo, Held, Softmax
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
        size = int(response.getheader(JSON_SIZE, len(content)))
        return response.status, json.loads(content[:size]), content[size:]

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
    for path in ("", "/health/live", "/health/ready", "/models/pets/versions/1/ready"):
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
        ([tensor([[1, 2, 3]], shape=[3, 1])], "nested as [1, 3]"),
        ([tensor([1], shape=[3]) | {"data": [[1], [2, 3]]}], "unevenly"),
        ([tensor([None])], "not all FP32"),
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
    assert server.shows(f'requests_total{{outcome="failed"}} {len(cases) + 2}.0')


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


def test_the_rules_of_tls_hold(serve, tmp_path):
    def as_site(folder):
        context = ssl.create_default_context(cafile=own / "ca.crt")
        if folder:
            context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
        return context

    certificates = CertificateFolder(tmp_path)
    _, own, good, bad = certificates.add(
        job="watch", hosts=["127.0.0.1"], workers=["good", "revoked"], days=90
    )
    (own / "ca.crl").write_bytes(certificates.revoke(["revoked"]).read_bytes())
    server = Server(serve, Echo(), tls_dir=own, job="watch")
    assert [server.send("/v2", tls=as_site(site))[0] for site in (good, bad)] == [200, 403]
    assert Server(serve, Echo(), tls_dir=own, job="x").send("/v2", tls=as_site(good))[0] == 403
    for tls in (None, as_site(None)):
        with pytest.raises(OSError):
            server.send("/v2", tls=tls)
    with pytest.raises(InputError, match="plaintext is refused"):
        serve(Echo(), http="0.0.0.0:0")
    with pytest.raises(InputError, match="another --http"):
        serve(Echo(), http=server.http)
