"""What Amazon's S3 and the gateways before it answer, and MinIO on loopback never does."""

import gzip
import ssl
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import numpy as np
import pytest
import safetensors.numpy
import urllib3

from sedna_like.errors import InputError, UnavailableError
from sedna_like.models import ModelStore
from sedna_like.storage import s3 as s3_module
from sedna_like.storage.s3_access import Server
from sedna_like.storage.store import open_store
from tests.support.proxy import Proxy
from tests.support.tls import Folders

XML = {"Content-Type": "application/xml"}
CUT = None
TOKEN = "session-secret"


def error(status, code):
    return status, f"<Error><Code>{code}</Code><Message>Words.</Message></Error>".encode(), XML


def ok(body=b"", **headers):
    return 200, body, headers


class Scripted(BaseHTTPRequestHandler):
    """Gives the server's `answers` in order, and the last one from then on."""

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.asked.append((self.command, body))
        self.server.checksums.append(self.headers.get("Content-MD5"))
        answers = self.server.answers
        if answer := answers.pop(0) if len(answers) > 1 else answers[0]:
            status, body, headers = answer
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                if value is not None:
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_PUT = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.asked, server.checksums = [], []
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_REGION", "us-east-1")
        for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"):
            monkeypatch.setenv(f"AWS_{name}", TOKEN)
        monkeypatch.setattr(s3_module, "RETRY", s3_module.RETRY.new(backoff_max=0))
        yield server


@pytest.fixture
def answering(server):
    """Return a store whose server gives these answers."""

    def answering(*answers):
        server.answers = list(answers)
        return open_store("s3://bucket/prefix")

    server.answers = []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield answering
    server.shutdown()


@pytest.mark.parametrize(
    "busy",
    [error(409, "ConditionalRequestConflict"), error(503, "SlowDown"), error(500, "InternalError")],
)
def test_a_request_that_s3_asks_for_again_is_repeated_whole(answering, server, busy):
    assert answering(busy, busy, ok()).create("a", b"mine")
    answering(busy, ok()).put("a", [b"mi", b"ne"])
    assert server.asked == [("PUT", b"mine")] * 5
    assert answering(busy, ok(b"x")).read("a").tobytes() == b"x"
    with pytest.raises(UnavailableError, match="Words"):
        answering(busy).create("a", b"mine")


def test_a_stream_that_is_spent_is_not_sent_again(answering, server):
    with pytest.raises(UnavailableError, match="SlowDown"):
        answering(error(503, "SlowDown"), ok()).put("a", iter([b"mine"]), 4)
    assert len(server.asked) == 1


@pytest.mark.parametrize("doubt", [CUT, error(412, "PreconditionFailed")])
def test_a_create_in_doubt_is_settled_by_reading(answering, doubt):
    assert answering(doubt, ok(b"mine")).create("a", b"mine")
    assert not answering(doubt, ok(b"theirs")).create("a", b"mine")
    with pytest.raises(UnavailableError, match="broke off"):
        answering(doubt, error(404, "NoSuchKey")).create("a", b"mine")


@pytest.mark.parametrize(
    ("answer", "kind", "message"),
    [
        (error(400, "AuthorizationQueryParametersError"), InputError, "AWS_REGION"),
        (error(400, "InvalidRegionName"), InputError, "R2, that is auto"),
        (error(400, "ExpiredToken"), InputError, "AWS_SESSION_TOKEN"),
        (error(404, "NoSuchBucket"), InputError, "Create the bucket"),
        (error(501, "NotImplemented"), InputError, "conditional writes"),
        (error(400, "RequestTimeout"), UnavailableError, "RequestTimeout"),
        ((502, b"<html>Bad Gateway</html>", {}), UnavailableError, "502"),
        ((307, b"", {"Location": "/elsewhere"}), UnavailableError, "307"),
        ((403, b"\xff", {}), UnavailableError, "Check AWS_ENDPOINT_URL"),
        (CUT, UnavailableError, "that the server is up"),
    ],
)
def test_each_failure_is_lasting_or_not_and_shows_no_key(answering, caplog, answer, kind, message):
    store = answering(answer)
    for attempt in (
        lambda: store.create("a", b""),
        lambda: store.read("a"),
        lambda: store.keys("a"),
    ):
        with pytest.raises(kind, match=message) as raised:
            attempt()
        assert TOKEN not in "".join(traceback.format_exception(raised.value)) + caplog.text


@pytest.mark.parametrize("answer", [(413, b"<html></html>", {}), error(400, "EntityTooLarge")])
def test_a_size_limit_is_named_and_not_waited_out(answering, answer):
    with pytest.raises(InputError, match="Raise its size limit"):
        answering(answer).put("a", [b"mine"])


def test_a_bucket_with_object_lock_gets_a_checksum_with_every_write(answering, server):
    demand = b"<Error><Code>InvalidRequest</Code><Message>Content-MD5 is required</Message></Error>"
    store = answering(ok(), (400, demand, XML), ok())
    store.create("a", b"abc")
    with pytest.raises(UnavailableError):
        store.put("a", iter([b"abc"]), 3)
    store.put("a", iter([b"a", b"bc"]), 3)
    assert server.checksums == ["kAFQmDzST7DWlj99KOF/cg==", None, "kAFQmDzST7DWlj99KOF/cg=="]


def test_the_endpoint_for_s3_outranks_the_general_one(answering, server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "not a/server")
    assert answering(ok(b"x")).read("a").tobytes() == b"x"


def test_a_model_store_that_lets_writers_overwrite_is_refused(answering, tmp_path):
    answering(ok(b"<ListBucketResult><Name>bucket</Name></ListBucketResult>", **XML), ok())
    safetensors.numpy.save_file({"w": np.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="ignores conditional writes"):
        ModelStore("s3://bucket").put("model", tmp_path / "model.safetensors")


def test_an_object_is_read_as_it_is_stored_or_not_at_all(answering):
    packed = gzip.compress(bytes(1000))
    for headers in ({"Content-Encoding": "gzip"}, {"Content-Length": None}):
        assert answering(ok(packed, **headers)).read("a").tobytes() == packed
    with pytest.raises(UnavailableError):
        answering(ok(b"half", **{"Content-Length": 8})).read("a")


def test_parts_that_are_not_joined_are_no_success_despite_a_200(answering, monkeypatch):
    monkeypatch.setattr(s3_module, "LARGEST_SINGLE_PUT_BYTES", 0)
    begun, part = ok(b"<Begun><UploadId>1</UploadId></Begun>"), ok(ETag="1")
    with pytest.raises(UnavailableError, match="has not joined the parts"):
        answering(begun, part, part, error(200, "InternalError")).put("a", [bytes(6 * 2**20)])


def test_a_private_authority_is_trusted_through_ssl_cert_file(
    request, server, tmp_path, monkeypatch
):
    folder, context = Folders(tmp_path).aggregator(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    server.socket = context.wrap_socket(server.socket, server_side=True)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"127.0.0.1:{server.server_port}")
    answering = request.getfixturevalue("answering")
    with pytest.raises(InputError, match="set SSL_CERT_FILE") as raised:
        answering(ok()).create("a", b"")
    assert TOKEN not in str(raised.value)
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "ca.crt"))
    assert answering(ok()).create("a", b"")


def test_a_server_is_reached_through_https_proxy(request, server, tmp_path, monkeypatch):
    folder = Folders(tmp_path).aggregator("s3.example.test")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    server.socket = context.wrap_socket(server.socket, server_side=True)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "https://s3.example.test")
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "ca.crt"))
    with Proxy({"s3.example.test:443": f"127.0.0.1:{server.server_port}"}, "p@ss") as proxy:
        proxy.export(monkeypatch, "user:p%40ss@")
        assert request.getfixturevalue("answering")(ok()).create("a", b"")


def test_no_proxy_may_name_the_host_that_is_dialled(server, monkeypatch):
    routes = []

    def record(manager, method, url, **_):
        routes.append((urlsplit(url).hostname, isinstance(manager, urllib3.ProxyManager)))
        return urllib3.HTTPResponse(status=200)

    monkeypatch.setattr(urllib3.PoolManager, "urlopen", record)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "https://s3.example.test")
    monkeypatch.setenv("AWS_S3_ADDRESSING_STYLE", "virtual")
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{server.server_port}")
    for exempt in ("other.test", "bucket.s3.example.test", "s3.example.test"):
        monkeypatch.setenv("no_proxy", exempt)
        open_store("s3://bucket").put("a", [b""])
    assert routes == [("bucket.s3.example.test", proxied) for proxied in (True, False, False)]


@pytest.mark.parametrize(
    ("host", "region"),
    [("obs.cn-north-4.myhuaweicloud.com", "cn-north-4"), ("cos.ap-x.myqcloud.com", "ap-x")],
)
def test_a_server_that_refuses_a_bucket_in_the_path_is_known_by_name(monkeypatch, host, region):
    monkeypatch.setenv("AWS_ENDPOINT_URL", host)
    assert Server.from_environment() == (host, True, region, "virtual")
    monkeypatch.setenv("AWS_S3_ADDRESSING_STYLE", "other")
    with pytest.raises(InputError, match="Give auto, virtual or path"):
        Server.from_environment()


@pytest.mark.parametrize(
    "endpoint", ["http://127.0.0.1/bucket", "s3://bucket", "http://[", "http://"]
)
def test_an_endpoint_that_is_no_server_is_refused(server, monkeypatch, endpoint):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    with pytest.raises(InputError, match="AWS_ENDPOINT_URL is not"):
        open_store("s3://bucket")


def test_a_server_without_tls_needs_its_scheme(answering, server, monkeypatch):
    # Or the server might wait for the end of a line in the greeting of TLS.
    monkeypatch.setattr(
        Scripted, "handle", lambda self: self.wfile.write(self.rfile.read1() and b"HTTP/1.1 400")
    )
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"127.0.0.1:{server.server_port}")
    with pytest.raises(UnavailableError, match="begin AWS_ENDPOINT_URL with http://"):
        answering().read("a")


def test_keys_in_a_location_are_refused_without_being_shown():
    with pytest.raises(InputError, match="cannot hold keys") as raised:
        open_store(f"s3://user:{TOKEN}/x@bucket/prefix")
    assert TOKEN not in str(raised.value)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["s3", "seaweed"])
def test_an_object_beyond_a_single_put_goes_in_parts(request, kind, monkeypatch):
    s3 = request.getfixturevalue(kind)
    monkeypatch.setattr(s3_module, "LARGEST_SINGLE_PUT_BYTES", 0)
    content, store = np.random.default_rng(0).bytes(11 * 2**20), open_store(s3)
    store.put("a", iter([content[:7], memoryview(content)[7:]]), len(content))
    assert store.read("a").tobytes() == content


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["s3", "seaweed"])
def test_a_listing_goes_past_a_page_without_a_region_and_with_odd_keys(request, kind, monkeypatch):
    s3 = request.getfixturevalue(kind)
    monkeypatch.delenv("AWS_REGION")
    store, keys = open_store(s3), [f"a/{number:04d} +%20@é" for number in range(1002)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(store.put, keys, [[b""]] * len(keys)))
    assert store.keys("a") == keys
