"""Temporary keys, from a mock of the token services and of a bucket that checks them."""

import json
import logging
import re
import threading
import traceback
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
import urllib3

from sedna_like.errors import InputError, UnavailableError
from sedna_like.storage import s3_access
from sedna_like.storage.store import open_store
from tests.support.jobs import Job, finish

SOURCES = ["web identity", "pod identity", "task role", "instance role"]


class Cloud(BaseHTTPRequestHandler):
    """Issues numbered keys for the current token, and serves a bucket to those still valid."""

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        if url.path.startswith("/bucket"):
            status, text = self.bucket(url.path.removeprefix("/bucket/"), parse_qs(url.query), body)
        else:
            self.server.asked.append(self.path)
            status, text = self.server.refusal or self.issue(parse_qs(body.decode()))
        content = text.encode() if isinstance(text, str) else text
        self.send_response(status)
        self.send_header("Content-Type", "application/xml")
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_POST = do_DELETE = answer

    def issue(self, form):
        cloud, token = self.server, self.server.token_file.read_text().strip()
        if self.path == "/latest/api/token":
            return 200, token
        if self.path.endswith("/security-credentials/"):
            return 200, "role"
        if token not in (*form.get("WebIdentityToken", ()), *self.headers.values()):
            return 403, "<Code>AccessDenied</Code>"
        cloud.issued += 1
        cloud.valid.add(key := f"key-{cloud.issued}")
        expiry = f"{datetime.now(UTC) + cloud.life:%Y-%m-%dT%H:%M:%SZ}"
        keys = {"AccessKeyId": key, "SecretAccessKey": "secret", "Expiration": expiry}
        if not form:
            return 200, json.dumps(keys | {"Token": key})
        assert form["RoleArn"] == ["arn:role"]
        fields = "".join(f"<{k}>{v}</{k}>" for k, v in (keys | {"SessionToken": key}).items())
        name = "AssumeRoleWithWebIdentityResult"
        return 200, f"<Response><{name}><Credentials>{fields}</Credentials></{name}></Response>"

    def bucket(self, key, query, body):
        objects = self.server.objects
        [token] = query.get("X-Amz-Security-Token", [self.headers["X-Amz-Security-Token"]])
        if token not in self.server.valid:
            return 400, "<Error><Code>ExpiredToken</Code></Error>"
        if self.command == "PUT":
            if "If-None-Match" in self.headers and key in objects:
                return 412, ""
            objects[key] = body
            return 200, ""
        if self.command == "DELETE":
            objects.pop(key, None)
            return 204, ""
        if "list-type" in query:
            found = (name for name in list(objects) if name.startswith(query["prefix"][0]))
            items = "".join(f"<Contents><Key>{name}</Key></Contents>" for name in found)
            return 200, f"<ListBucketResult><Name>bucket</Name>{items}</ListBucketResult>"
        missing = 404, "<Error><Code>NoSuchKey</Code></Error>"
        return (200, objects[key]) if key in objects else missing

    def log_message(self, *_):
        pass


@pytest.fixture
def cloud(monkeypatch, tmp_path):
    """The mock, which stands in for every address at which keys could be asked for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Cloud) as cloud:
        cloud.url = url = f"http://127.0.0.1:{cloud.server_port}"
        cloud.asked, cloud.objects, cloud.valid, cloud.issued = [], {}, set(), 0
        cloud.life, cloud.refusal, cloud.token_file = timedelta(hours=1), None, tmp_path / "token"
        cloud.token_file.write_text("secret-token-1\n")
        connect = urllib3.util.connection.create_connection

        def connect_to_mock(address, *arguments, **options):
            if address != cloud.server_address:
                pytest.fail(f"{address} is not the mock.")
            return connect(address, *arguments, **options)

        monkeypatch.setattr(urllib3.util.connection, "create_connection", connect_to_mock)
        monkeypatch.setattr(s3_access, "_ECS_AGENT", url)
        monkeypatch.setattr(s3_access, "_INSTANCE_METADATA", url)
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        monkeypatch.setenv("AWS_REGION", "us-east-1")
        variables = {
            "web identity": {"WEB_IDENTITY_TOKEN_FILE": cloud.token_file, "ROLE_ARN": "arn:role"},
            "pod identity": {
                "CONTAINER_CREDENTIALS_FULL_URI": f"{url}/v1/credentials",
                "CONTAINER_AUTHORIZATION_TOKEN_FILE": cloud.token_file,
            },
            "task role": {
                "CONTAINER_CREDENTIALS_RELATIVE_URI": "/v2/credentials",
                "CONTAINER_AUTHORIZATION_TOKEN": "secret-token-1",
            },
            "instance role": {"EC2_METADATA_DISABLED": "false"},
        }

        def use(source):
            for name, value in variables[source].items():
                monkeypatch.setenv(f"AWS_{name}", str(value))
            return open_store("s3://bucket")

        cloud.use = use
        threading.Thread(target=cloud.serve_forever, args=(0.01,), daemon=True).start()
        yield cloud
        cloud.shutdown()


@pytest.fixture
def pass_time(monkeypatch):
    """Return a function that sets how many minutes ahead the store's clock is."""

    def pass_time(minutes):
        class Later(datetime):
            @classmethod
            def now(cls, zone):
                return datetime.now(zone) + timedelta(minutes=minutes)

        monkeypatch.setattr(s3_access, "datetime", Later)

    return pass_time


@pytest.mark.parametrize("source", SOURCES)
def test_a_job_goes_on_when_its_keys_expire(cloud, source):
    def expire(checkpoint):
        if checkpoint.round == 2:
            if source != "task role":
                cloud.token_file.write_text("secret-token-2")
            cloud.valid.clear()

    cloud.use(source)
    job = Job("s3://bucket")
    last = finish(job.aggregator(workers=1, rounds=4, after_round=expire), job.worker("a"))
    assert (last.round, cloud.valid) == (4, {"key-2"})
    assert job.checkpoints.rounds() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("source", SOURCES)
def test_keys_are_renewed_ahead_and_serve_on_while_that_fails(cloud, source, pass_time):
    store = cloud.use(source)
    assert not cloud.asked
    for minutes, refusal, issued in [
        (0, None, 1),
        (54, None, 1),
        (56, (503, ""), 1),
        (59, None, 2),
    ]:
        cloud.refusal = refusal
        pass_time(minutes)
        assert store.create(f"at-{minutes}", b"")
        assert cloud.issued == issued


@pytest.mark.parametrize("disabled", ["", "true", "0"])
def test_the_instances_metadata_is_not_asked_unless_the_user_says_so(cloud, monkeypatch, disabled):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", disabled)
    for name in ("WEB_IDENTITY_TOKEN_FILE", "CONTAINER_CREDENTIALS_FULL_URI"):
        monkeypatch.setenv(f"AWS_{name}", " ")
    with pytest.raises(InputError, match=r"without keys.*AWS_EC2_METADATA_DISABLED=false"):
        open_store("s3://bucket").read("a")
    assert not cloud.asked


@pytest.mark.parametrize("source", SOURCES[:3])
@pytest.mark.parametrize(
    ("refusal", "kind", "message"),
    [
        ((403, "<Code>AccessDenied</Code>secret-token-1"), InputError, "AccessDenied. Check"),
        ((400, "<Code>ExpiredTokenException</Code>"), UnavailableError, "ExpiredToken"),
        ((503, ""), UnavailableError, "HTTP status 503"),
        ((200, "secret-token-1"), UnavailableError, "holds no keys"),
        ((200, "[]"), UnavailableError, "holds no keys"),
    ],
)
def test_a_refusal_shows_no_token_and_tries_no_other_source(
    cloud, caplog, source, refusal, kind, message
):
    caplog.set_level(logging.DEBUG)
    cloud.use("instance role")
    store, cloud.refusal = cloud.use(source), refusal
    with pytest.raises(kind, match=message) as raised:
        store.read("a")
    [path] = cloud.asked
    assert "latest" not in path
    assert "secret-token" not in "".join(traceback.format_exception(raised.value)) + caplog.text


@pytest.mark.parametrize("source", SOURCES[:2])
def test_a_missing_token_file_is_named(cloud, source):
    cloud.token_file.unlink()
    with pytest.raises(InputError, match=re.escape(f"cannot read {cloud.token_file}")):
        cloud.use(source).read("a")


def test_a_token_does_not_cross_the_network_without_tls(cloud, monkeypatch):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"http://0.0.0.0:{cloud.server_port}")
    with pytest.raises(InputError, match="without TLS"):
        open_store("s3://bucket")
