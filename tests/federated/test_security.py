"""Only the job's own workers get in, each as itself."""

import hashlib
import json
import ssl

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from sedna_like.cli.app import run
from sedna_like.errors import InputError, JobError
from sedna_like.federated.cloud import service
from sedna_like.federated.status import read_status
from sedna_like.transport import credentials
from sedna_like.transport.certificate_folder import CertificateFolder
from tests.support.held import Held
from tests.support.jobs import finish
from tests.support.tls import Folders, write_folder
from tests.support.waiting import PATIENCE_SECONDS, free_address, is_listening, wait_until


@pytest.fixture
def folders(tmp_path):
    return Folders(tmp_path / "certs")


def test_a_job_runs_over_mutual_tls_and_records_who_took_part(job, folders, caplog):
    caplog.set_level("DEBUG")
    own = {name: folders.worker(name) for name in "ab"}
    workers = [job.worker(name, settings={"tls_dir": own[name]}) for name in own]
    assert finish(job.aggregator(tls_dir=folders.aggregator()), *workers).weights[0][0] == 2

    records = [path.read_text() for path in sorted(job.store.rglob("*.json"))]
    participants = json.loads(records[-1])["participants"]
    for name, folder in own.items():
        der = ssl.PEM_cert_to_DER_cert((folder / "tls.crt").read_text())
        assert participants[name]["identity"] == hashlib.sha256(der).hexdigest()
    for key in folders.root.rglob("tls.key"):
        assert key.read_text().splitlines()[1] not in caplog.text + "".join(records)


def test_a_worker_without_a_name_takes_that_of_its_certificate(job, folders):
    aggregator = job.aggregator(workers=1, tls_dir=folders.aggregator())
    worker = job.worker(None, settings={"tls_dir": folders.worker("north")})
    assert finish(aggregator, worker).workers == {"north": 1}


def test_an_aggregator_warns_of_another_jobs_certificate(job, tmp_path, caplog):
    home = Folders(tmp_path / "certs", job="other").aggregator()
    with pytest.raises(JobError):
        job.aggregator(tls_dir=home, give_up_after=0.01).result()
    assert "is for job 'other', whose workers cannot join 'job'" in caplog.text


def test_a_worker_cannot_act_as_another(job, folders):
    home = folders.aggregator()
    aggregator = job.aggregator(workers=1, tls_dir=home)
    with pytest.raises(InputError, match=r"'a' cannot join.*certificate is that of 'b'"):
        job.worker("a", settings={"tls_dir": folders.worker("b")}).result()
    with pytest.raises(InputError, match=r"the aggregator's certificate.*certs/workers/NAME"):
        job.worker("aggregator", settings={"tls_dir": home}).result()
    finish(aggregator, job.worker("a", settings={"tls_dir": folders.worker("a")}))


def test_an_authority_that_is_trusted_for_another_job_lets_nobody_in(job, folders, tmp_path):
    other = Folders(tmp_path / "other", job="other").authority
    both = {"ca.crt": folders.authority.certificate_pem + other.certificate_pem}
    aggregator = job.aggregator(workers=1, tls_dir=write_folder(folders.aggregator(), both))
    stranger = write_folder(tmp_path / "stranger", other.issue_worker("a") | both)
    with pytest.raises(InputError, match="certificate is for job 'other'"):
        job.worker("a", settings={"tls_dir": stranger}).result()
    with pytest.raises(InputError, match="certificate is for job 'other'"):
        read_status(job.address, tls_dir=stranger)
    finish(aggregator, job.worker("a", settings={"tls_dir": folders.worker("a")}))


def test_a_worker_with_another_authority_ends_instead_of_retrying(job, folders, tmp_path):
    aggregator = job.aggregator(workers=1, tls_dir=folders.aggregator())
    with pytest.raises(InputError, match="from another authority"):
        job.worker("a", settings={"tls_dir": Folders(tmp_path / "other").worker("a")}).result()
    finish(aggregator, job.worker("a", settings={"tls_dir": folders.worker("a")}))


def test_a_worker_is_shut_out_in_mid_round_and_can_be_let_back_in(job, tmp_path, monkeypatch):
    for module in (credentials, service):
        monkeypatch.setattr(module, "REVOCATION_CHECK_SECONDS", 0.02)
    certs = CertificateFolder(tmp_path)
    _, home, *own = certs.add(job="job", workers=["a", "b"], days=90)
    a, b = ({"tls_dir": folder} for folder in own)
    aggregator = job.aggregator(tls_dir=home, rounds=1)
    held = Held()
    staying, leaving = job.worker("a", settings=a), job.worker("b", held, settings=b)
    assert held.began.wait(PATIENCE_SECONDS)

    certs.revoke(["b"])
    wait_until(lambda: "revoked" in read_status(job.address, tls_dir=home).waiting_for["b"])
    held.go.set()
    with pytest.raises(InputError, match=r"'b' cannot join.*certificate has been revoked"):
        leaving.result()
    with pytest.raises(InputError, match="revoked"):
        read_status(job.address, tls_dir=b["tls_dir"])

    certs.renew(workers=["b"], days=90)
    last = finish(aggregator, staying, job.worker("b", settings=b, step=5))
    assert last.weights[0][0] == (1 + 5) / 2


@pytest.mark.parametrize("side", ["aggregator", "worker", "status"])
def test_plaintext_beyond_loopback_exits_2_before_any_socket(side, tmp_path, monkeypatch, capsys):
    for endpoint in ("Listener", "Dialer"):
        monkeypatch.delattr(f"sedna_like.transport.endpoints.{endpoint}.open")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "site.csv").write_text("x,y\n1,0\n")
    arguments = {
        "aggregator": "--job job --listen 0.0.0.0:7363",
        "worker": "--job job --aggregator fl.invalid:7363 --name a --train-data site.csv --label y "
        "--estimator tests.support.jobs:Adder",
        "status": "--aggregator fl.invalid:7363",
    }
    assert run([side, *arguments[side].split()]) == 2
    assert "Give --tls-dir, or --insecure" in capsys.readouterr().err


def test_status_names_the_round_and_whom_it_waits_for(job, folders, capsys):
    home, held = folders.aggregator(), Held()
    running = (
        job.aggregator(tls_dir=home),
        job.worker("quick", settings={"tls_dir": folders.worker("quick")}),
        job.worker("slow", held, settings={"tls_dir": folders.worker("slow")}),
    )
    assert held.began.wait(PATIENCE_SECONDS)
    wait_until(lambda: "quick" not in read_status(job.address, tls_dir=home).waiting_for)
    status = ["status", "--aggregator", job.address, "--tls-dir", str(home)]

    assert run(status) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0] == "Job 'job' is training, in round 1 of 2."
    assert lines[-2] == "quick yes"
    assert lines[-1].startswith("slow yes ")
    assert run([*status, "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert (shown["round"], shown["connected"]) == (1, ["quick", "slow"])
    assert list(shown["waiting_for"]) == ["slow"]
    held.go.set()
    finish(*running)


def test_status_without_an_aggregator_exits_1(capsys):
    assert run(["status", "--aggregator", free_address()]) == 1
    assert "the connection was refused" in capsys.readouterr().err


def test_the_standard_health_service_answers(job):
    aggregator = job.aggregator(workers=1)
    wait_until(lambda: is_listening(job.address))
    with grpc.insecure_channel(job.address, [("grpc.enable_http_proxy", 0)]) as channel:
        for name in ("", "sedna_like.v1.Federation"):
            request = health_pb2.HealthCheckRequest(service=name)
            answer = health_pb2_grpc.HealthStub(channel).Check(request, wait_for_ready=True)
            assert answer.status == answer.SERVING
    finish(aggregator, job.worker("a"))
