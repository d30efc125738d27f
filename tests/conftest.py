import os
import secrets
import signal

import pytest
from hypothesis import settings

from tests.support.jobs import Job, RelayedJob
from tests.support.minio_server import MinioServer, SeaweedServer
from tests.support.processes import COMMAND, Process

# Run in the background, pytest inherits an ignored SIGINT, and would pass that to its children.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _own_environment(tmp_path_factory):
    """No test may reach a store, a proxy or a job that the developer's shell points at."""
    prefixes = ("AWS_", "SEDNA_LIKE_", "S3_ENDPOINT_URL", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(prefixes):
                patch.delenv(name)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state-home")))
        yield


@pytest.fixture(autouse=True)
def default_state_dir(tmp_path_factory, monkeypatch):
    """The default state folder of each test's workers, which keeps them out of the real home."""
    home = tmp_path_factory.getbasetemp() / "state-homes" / secrets.token_hex(8)
    monkeypatch.setenv("XDG_STATE_HOME", str(home))
    return home / "sedna-like"


@pytest.fixture
def resumes_as_deployed(monkeypatch):
    """Let `simulate` resume with other inputs, to test what a deployed job does with them."""
    monkeypatch.setattr("sedna_like.simulation.job.check_stored_job", lambda *_: None)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    server = MinioServer(tmp_path_factory.mktemp("minio"))
    yield server
    server.process.kill()


@pytest.fixture(scope="session")
def seaweed_server(tmp_path_factory):
    server = SeaweedServer(tmp_path_factory.mktemp("seaweed"))
    yield server
    server.process.kill()


def _empty_place(server, monkeypatch):
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://{server.new_bucket()}/some/prefix"


@pytest.fixture
def s3(minio, monkeypatch):
    """The URL of an empty place in MinIO, with the environment set for it."""
    return _empty_place(minio, monkeypatch)


@pytest.fixture
def seaweed(seaweed_server, monkeypatch):
    """The URL of an empty place in SeaweedFS, with the environment set for it."""
    return _empty_place(seaweed_server, monkeypatch)


@pytest.fixture(
    params=["folder", *(pytest.param(each, marks=pytest.mark.slow) for each in ("s3", "seaweed"))]
)
def location(request, tmp_path):
    """An empty store of each kind."""
    if request.param == "folder":
        return str(tmp_path / "store")
    return request.getfixturevalue(request.param)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path / "store")


@pytest.fixture(params=[Job, RelayedJob], ids=["flat", "relayed"])
def any_job(request, tmp_path):
    """A flat job, and one whose workers are behind a relay. Both must behave alike."""
    return request.param(tmp_path / "store")


@pytest.fixture
def start(tmp_path):
    """Start processes in `tmp_path`, and kill what is left of them afterwards."""
    started = []

    def start(*arguments, env=None, cwd=tmp_path):
        started.append(Process(arguments, cwd, env))
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.fixture
def command(start):
    """Start `sedna-like` with the given arguments."""
    return lambda *arguments, **options: start(*COMMAND, *arguments, **options)
