"""A real service and real workers, against a hub that sends whatever a test tells it to."""

import hashlib
import queue
import threading
from pathlib import Path

import grpc
import msgspec
import pytest

from sedna_like.settings.peers import seed_for
from sedna_like.site.folder import is_locked
from sedna_like.site.service import MAX_UNDECIDED_JOBS
from sedna_like.site.workers import MAX_STARTS
from sedna_like.transport.certificate_folder import CertificateFolder
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.transport.v1 import hub_pb2 as hub_pb
from tests.support.scripted_aggregator import ScriptedAggregator
from tests.support.sites import LINE, SECRET, job_of, marking, write_site
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


class ScriptedHub(ScriptedAggregator):
    def __init__(self, tls_dir):
        self.contents, self.listed, self.reports, self._outboxes = {}, {}, [], []
        attend = grpc.stream_stream_rpc_method_handler(
            self._attend, hub_pb.SiteReport.FromString, hub_pb.JobList.SerializeToString
        )
        get_job = grpc.unary_unary_rpc_method_handler(
            lambda request, _: hub_pb.JobContent(job=self.contents[request.job]),
            hub_pb.JobRequest.FromString,
            hub_pb.JobContent.SerializeToString,
        )
        methods = {"Attend": attend, "GetJob": get_job}
        handler = grpc.method_handlers_generic_handler("sedna_like.v1.Hub", methods)
        super().__init__(tls_dir, 2, [handler])

    def offer(self, name, content, digest=None, state="DUE"):
        self.contents[name] = content
        digest = digest or hashlib.sha256(content).hexdigest()
        self.listed[name] = hub_pb.ListedJob(name=name, digest=digest, state=state)
        for outbox in self._outboxes:
            outbox.put(hub_pb.JobList(jobs=self.listed.values()))

    def reported(self, name, state):
        """Wait until the site reports that a job is in `state`, and return its reason."""

        def found():
            jobs = self.reports[-1].jobs if self.reports else ()
            return [j for j in jobs if j.name == name and j.State.Name(j.state) == state]

        return wait_until(found, f"job '{name}' to be reported as {state}")[0].reason

    def admit(self, columns=("age", "pulse"), **fields):
        schema = msgspec.json.encode({"columns": columns})
        welcome = pb.Welcome(schema=schema, seed=seed_for(0, 0, ""), **fields)
        return self.exchange("north", welcome=welcome)

    def train(self, round=1, **fields):
        honest = {"round": round, "last_round": 2, "seed": seed_for(0, round, "north")}
        return self.ask("north", pb.Task.TRAIN, **honest | {"masking": None} | fields)

    def _attend(self, requests, _):
        outbox = queue.SimpleQueue()
        self._outboxes.append(outbox)
        outbox.put(hub_pb.JobList(jobs=list(self.listed.values())))

        def read():
            try:
                for report in requests:
                    self.reports.append(report)
            except grpc.RpcError:
                pass
            outbox.put(None)

        threading.Thread(target=read, daemon=True).start()
        yield from iter(outbox.get, None)


@pytest.fixture
def hub(tmp_path):
    CertificateFolder(tmp_path / "certs").add(federation="net", workers=["north"])
    hub = ScriptedHub(tmp_path / "certs" / "aggregator")
    yield hub
    hub.close()


@pytest.fixture
def site(tmp_path, hub, command):
    top = f'hub = "{hub.address}"\ntls_dir = "../certs/workers/north"'
    site = write_site(tmp_path / "north", top, "min_count = 10")
    site.start = lambda: command("site", "run", "--folder", site.path)
    site.service = site.start()
    yield site
    site.service.kill()


def is_alive(pid):
    try:
        return Path(f"/proc/{int(pid)}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_no_code_runs_before_approval_and_the_hub_cannot_swap_it(tmp_path, hub, site):
    marker, swapped = tmp_path / "marker", tmp_path / "swapped"
    job, other = job_of(source=marking(marker)), job_of(source=marking(swapped))
    hub.offer("risk", job.encode())
    hub.reported("risk", "PENDING")
    assert site.command("show", "risk") == 0
    assert not marker.exists()
    libraries = Path(f"/proc/{site.service.popen.pid}/maps").read_text()
    assert not [name for name in ("pandas", "torch", "tensorflow") if f"/{name}/" in libraries]

    hub.offer("risk", other.encode())
    site.service.wait_for_line("another digest than at first")
    assert site.command("approve", "risk") == 0
    hub.reported("risk", "APPROVED")
    site.service.kill()
    assert not marker.exists()
    hub.offer("risk", other.encode(), job.digest)
    site.service = site.start()
    hub.admit()
    assert hub.train().samples == 40
    assert marker.exists() and not swapped.exists()

    events = [line["event"] for line in site.audited() if line["event"] != "sent"]
    assert events == ["asked", "pending", "shown", "ignored", "approved", "started"]
    assert [*hub.reports[-1].data[0].columns] == ["age", "pulse", "ill"]
    assert any("offer" in line for line in site.audited("risk"))


def test_a_job_cannot_name_a_file_a_hidden_column_or_a_looser_policy(tmp_path, hub, site):
    def forged(name, **parts):
        return msgspec.json.encode(msgspec.to_builtins(job_of(name)) | parts, order="sorted")

    for name in ("../../outside", str(tmp_path / "outside"), "..", "a/b", "a\x1b[2J"):
        hub.offer(name, forged("any").replace(b'"any"', msgspec.json.encode(name)))
    refusals = {
        "file": ({"reading": {"train_data": "/etc/passwd"}}, "cannot set 'train_data'"),
        "data": ({"data": "../heart.csv"}, "cannot be the name of a data set"),
        "column": ({"reading": {"label": "id"}}, "does not offer 'id'"),
        "policy": ({"policy": {"disclose": ["errors"]}}, "cannot set 'disclose'"),
        "output": ({"settings": {"output": "../outside"}}, "cannot set 'output'"),
        "hook": ({"settings": {"strategy": "evil.py:Evil"}}, "only a built-in one"),
        "huge": ({"param": {"pad": "x" * 2**20}}, "the limit is"),
    }
    for name, (parts, _) in refusals.items():
        hub.offer(name, forged(name, **parts))
    hub.offer("alias", forged("other"))
    hub.offer("digest", forged("digest"), "0" * 64)
    for name, (_, expected) in refusals.items():
        assert expected in hub.reported(name, "REFUSED")
        assert (site.command("show", name), site.command("approve", name)) == (2, 2)
    assert "in its place" in hub.reported("alias", "REFUSED")
    assert "listed digest" in hub.reported("digest", "REFUSED")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["certs", "north"]
    assert [path.name for path in (site.path / "jobs").iterdir()] == ["column"]
    assert "\x1b" not in site.service.output


def test_a_hub_cannot_fill_the_disk_with_jobs(hub, site):
    for number in range(MAX_UNDECIDED_JOBS + 1):
        hub.offer(f"job-{number}", job_of(f"job-{number}").encode())
    site.service.wait_for_line("no more are taken in")
    assert len(site.decisions()) == MAX_UNDECIDED_JOBS
    hub.offer("job-0", hub.contents["job-0"], state="STOPPED")
    hub.reported(f"job-{MAX_UNDECIDED_JOBS}", "PENDING")
    assert len(list((site.path / "jobs").iterdir())) == MAX_UNDECIDED_JOBS


def test_a_running_job_is_held_to_what_was_approved(hub, site):
    def after_joining(cheat):
        return lambda: hub.admit() and cheat()

    cheats = {
        "Task.hyperparameters": after_joining(
            lambda: hub.train(hyperparameters=msgspec.msgpack.encode({"rate": 1e9}))
        ),
        "Task.round": after_joining(lambda: hub.train(3)),
        "a second model": after_joining(lambda: hub.train() and hub.train(base=1.0)),
        "a query": lambda: hub.exchange(
            "north", query=pb.Query(request=b'{"type":"columns","columns":["id"]}')
        ),
        "its text is only in": lambda: hub.admit(columns=("age", "id")),
    }
    hub.offer("risk", job_of(policy={"min_count": 1}).encode())
    for expected, cheat in cheats.items():
        site.accept("risk")
        assert isinstance(cheat(), pb.Goodbye)
        hub.dismiss("north")
        decision = site.wait_for("risk", "failed")
        assert expected in decision.reason + decision.told
        assert decision.told == "SetupError (its text is only in the site's own log)"
    assert SECRET not in str(site.audited("risk")) + str(hub.reports)


def test_masks_cannot_be_dropped(hub, site):
    hub.offer("risk", job_of(settings={"secure_aggregation": True}).encode())
    site.accept("risk")
    assert isinstance(hub.admit(is_masked=False), pb.Goodbye)
    assert "is_masked" in site.wait_for("risk", "failed").reason


STUCK = """\
import os, signal, subprocess
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid, file=open("pids", "a"), flush=True)
sum(range(10**15))  # This holds the interpreter's lock.
"""


def test_a_worker_and_its_children_end_with_the_service_and_with_a_withdrawal(hub, site):
    def pids(count):
        found = file.read_text().split() if file.exists() else []
        return found if len(found) == count else None

    file = site.job_folder("risk") / "pids"
    hub.offer("risk", job_of(source=STUCK).encode())
    site.accept("risk")
    wait_until(lambda: pids(2))
    assert "Another service runs" in site.start().wait(expected=2)
    site.service.kill()
    wait_until(lambda: not any(map(is_alive, pids(2))))
    site.service = site.start()
    wait_until(lambda: pids(4))
    assert site.command("withdraw", "risk") == 0
    assert not is_locked(site.worker_lock("risk"))
    wait_until(lambda: not any(map(is_alive, pids(4))))
    hub.reported("risk", "WITHDRAWN")


def test_a_crashing_job_fails_in_the_end_and_touches_no_other(tmp_path, hub, site):
    marker = tmp_path / "marker"
    hub.offer("crash", job_of("crash", marking(marker) + "os.killpg(0, 9)\n").encode())
    hub.offer("risk", job_of(source=LINE).encode())
    site.accept("crash")
    site.accept("risk")
    hub.admit()
    assert f"ended {MAX_STARTS} times" in hub.reported("crash", "FAILED")
    assert len(marker.read_text().split()) == MAX_STARTS
    assert hub.train().samples == 40
