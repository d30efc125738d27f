"""`sedna-like certs`, and the faults that a `tls_dir` can have."""

import os
import shutil
import ssl
import stat
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from ipaddress import IPv4Address
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.verification import PolicyBuilder, Store

from sedna_like.cli.app import run
from sedna_like.errors import InputError
from sedna_like.transport import credentials
from sedna_like.transport.certificates import Authority, hosts_of, key_hash_of, pem_of_key
from sedna_like.transport.endpoints import Dialer, Listener
from tests.support.documents import run_document
from tests.support.jobs import finish
from tests.support.tls import Folders, clock_moved, write_folder


@pytest.fixture
def certs(tmp_path, monkeypatch):
    """Run the command in a folder that holds a job with the workers a and b."""
    monkeypatch.chdir(tmp_path)

    def certs(arguments):
        return run(["certs", *arguments.split()])

    assert certs("--job job --host fl.invalid 192.0.2.7 --worker a --worker b") == 0
    return certs


def files():
    return {str(path): path.read_bytes() for path in Path("certs").rglob("*") if path.is_file()}


def certificate(folder, name="tls.crt"):
    return x509.load_pem_x509_certificate(Path("certs", folder, name).read_bytes())


def listener():
    return Listener("127.0.0.1:0", "certs/aggregator", False)


def test_each_party_gets_a_folder_that_other_tls_libraries_accept(certs):
    for folder in ("aggregator", "workers/a", "workers/b"):
        assert {path.name for path in Path("certs", folder).iterdir()} == {
            "ca.crt",
            "tls.crt",
            "tls.key",
        }
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_cert_chain(f"certs/{folder}/tls.crt", f"certs/{folder}/tls.key")
    policy = PolicyBuilder().store(Store([certificate("workers/a", "ca.crt")]))
    policy.build_server_verifier(x509.DNSName("fl.invalid")).verify(certificate("aggregator"), [])
    assert hosts_of(certificate("aggregator"))[:2] == ["fl.invalid", "192.0.2.7"]
    assert certificate("workers/a").subject.rfc4514_string() == "CN=a,O=job"


@pytest.mark.skipif(os.name != "posix", reason="Windows has no such modes")
def test_keys_are_readable_only_by_their_owner(certs):
    modes = [stat.S_IMODE(path.stat().st_mode) for path in Path("certs").rglob("*.key")]
    assert modes == [0o600] * 4


def test_a_worker_is_added_later_and_nothing_is_replaced(certs):
    before = files()
    assert certs("--worker b c --host FL.invalid 0:0::1") == 0
    assert before.items() <= files().items()
    certificate("workers/c").verify_directly_issued_by(certificate("aggregator", "ca.crt"))


def test_a_renewed_aggregator_keeps_its_hosts_and_its_revocations(certs):
    assert certs("revoke --worker a") == 0
    shutil.rmtree("certs/aggregator")
    assert certs("renew --host new.invalid") == 0
    assert {"fl.invalid", "192.0.2.7", "new.invalid"} <= set(hosts_of(certificate("aggregator")))
    assert listener().is_revoked(certificate("workers/a"))


def test_revoking_covers_every_certificate_of_a_name_even_if_its_folder_is_gone(certs):
    first, other = certificate("workers/a"), certificate("workers/b")
    assert certs("renew --worker a") == 0
    second = certificate("workers/a")
    shutil.rmtree("certs/workers")
    assert certs("revoke --worker a") == 0
    assert [listener().is_revoked(each) for each in (first, second, other)] == [True, True, False]
    assert certs("revoke --worker b") == 0
    assert all(listener().is_revoked(each) for each in (first, second, other))


def test_a_damaged_revocation_list_lets_nobody_back_in(certs, monkeypatch, caplog):
    monkeypatch.setattr(credentials, "REVOCATION_CHECK_SECONDS", 0)
    certs("revoke --worker a")
    running, path = listener(), Path("certs/aggregator/ca.crl")
    namesake = replace(Authority.create("job"), certificate=certificate("aggregator", "ca.crt"))
    for content, fault in (
        (namesake.revoke([]), "from another authority"),
        (path.read_bytes()[:100], "not a revocation list"),
        (Authority.create("job").revoke([]), "from another authority"),
    ):
        path.write_bytes(content)
        assert running.is_revoked(certificate("workers/a"))
        assert fault in caplog.text
        with pytest.raises(InputError, match=fault):
            listener()
    path.unlink()
    assert running.is_revoked(certificate("workers/a"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--job other", "holds the authority of job 'job'"),
        ("--worker c ../up", "cannot be the name of a worker"),
        ("--worker c --days 0", "days is 0"),
        ("--host new.invalid", "certs renew --host new.invalid"),
        ("renew --host fl.invalid:7363", "without a port"),
        ("renew --worker c", "has issued nothing to worker 'c'"),
        ("revoke --worker a c", "has issued nothing to worker 'c'"),
        ("revoke", "--worker"),
        ("--worker c --folder elsewhere", "holds no authority"),
        ("--job job --folder certs/aggregator/ca.crt", "that this user can write"),
    ],
)
def test_bad_arguments_exit_2_and_change_nothing(certs, capsys, arguments, message):
    before = files()
    assert certs(arguments) == 2
    assert message in capsys.readouterr().err
    assert files() == before


def test_an_authority_survives_as_pem_and_keeps_its_key_out_of_sight():
    made, other = Authority.create("job"), Authority.create("job")
    loaded = Authority.from_pem(made.certificate_pem, made.key_pem)
    issued = x509.load_pem_x509_certificate(loaded.issue_worker("a")["tls.crt"])
    issued.verify_directly_issued_by(made.certificate)
    assert "key" not in repr(loaded).lower()
    for key in (other.key_pem, made.key_pem[:80]):
        with pytest.raises(InputError, match="made together"):
            Authority.from_pem(made.certificate_pem, key)


def test_each_fault_of_a_folder_has_its_own_message(tmp_path):
    folders, other = Folders(tmp_path), Authority.create("job")
    with clock_moved(days=-1000):
        expired = folders.authority.issue_worker("a")
    for changes, message in (
        (expired, "expired on"),
        ({"ca.crt": other.certificate_pem}, r"tls\.crt is from another authority than ca\.crt"),
        ({"tls.key": other.key_pem}, "is not the key of"),
        ({"tls.key": pem_of_key(ed25519.Ed25519PrivateKey.generate())}, "gRPC cannot use"),
        ({"tls.key": pem_of_key(ec.generate_private_key(ec.SECP521R1()))}, "gRPC cannot use"),
        ({"tls.key": b"\xff"}, r"tls\.key is not a private key"),
        ({"tls.crt": other.key_pem}, r"tls\.crt is not a certificate"),
        ({"ca.crt": b""}, r"ca\.crt is not a certificate"),
    ):
        with pytest.raises(InputError, match=message):
            Dialer("127.0.0.1:1", write_folder(folders.worker("a"), changes), False)
    with pytest.raises(InputError, match=r"Cannot read .*ca\.crt: No such file"):
        Dialer("127.0.0.1:1", tmp_path / "nowhere", False)
    with pytest.raises(InputError, match="not a server's certificate"):
        Listener("127.0.0.1:0", folders.worker("a"), False)


def test_a_certificate_that_is_about_to_expire_draws_a_warning(certs, caplog):
    listener()
    assert not caplog.text
    certs("renew --days 5")
    listener()
    assert "expires on" in caplog.text


@pytest.mark.slow
def test_the_commands_in_the_manual(start, tmp_path, monkeypatch):
    run_document("docs/guides/set-up-tls.md", start, tmp_path / "first")
    assert (tmp_path / "first/clinic-9/tls.crt").exists()
    run_document("docs/guides/renew-and-revoke-certificates.md", start, tmp_path)
    monkeypatch.chdir(tmp_path)
    assert {"fl.example.com", "fl.example.org"} <= set(hosts_of(certificate("aggregator")))
    assert not listener().is_revoked(certificate("workers/clinic-2"))
    assert Path("certs/aggregator/ca.crl").exists()


def test_a_chain_from_another_tool_s_intermediate_authority_serves(job, tmp_path):
    def issue(name, issuer=None, *extensions):
        key = rsa.generate_private_key(65537, 2048)
        subject = x509.Name.from_rfc4514_string(name)
        signer, parent = issuer or (key, None)
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            parent.subject if parent else subject,
            subject,
            key.public_key(),
            x509.random_serial_number(),
            now - timedelta(1),
            now + timedelta(90),
        )
        for extension in extensions:
            builder = builder.add_extension(extension, critical=False)
        return key, builder.sign(signer, hashes.SHA256())

    def folder(name, *extensions):
        key, leaf = issue(name, middle, *extensions)
        pem = Encoding.PEM
        contents = {
            "ca.crt": root[1].public_bytes(pem),
            "tls.crt": leaf.public_bytes(pem) + middle[1].public_bytes(pem),
            "tls.key": key.private_bytes(pem, PrivateFormat.TraditionalOpenSSL, NoEncryption()),
        }
        return write_folder(tmp_path / name, contents)

    may_sign = x509.BasicConstraints(ca=True, path_length=None)
    root = issue("CN=root", None, may_sign)
    middle = issue("CN=middle", root, may_sign)
    hosts = x509.SubjectAlternativeName([x509.IPAddress(IPv4Address("127.0.0.1"))])
    aggregator = job.aggregator(workers=1, tls_dir=folder("CN=server", hosts))
    worker = job.worker("a", settings={"tls_dir": folder("CN=a,O=job")})
    assert finish(aggregator, worker).workers == {"a": 1}


def test_a_site_keeps_its_key_and_joins_with_the_signed_request(certs, job, capsys):
    assert certs("request --job job --name c --tls-dir site") == 0
    key = Path("site/tls.key").read_bytes()
    assert stat.S_IMODE(Path("site/tls.key").stat().st_mode) == 0o600
    for _ in range(2):  # again, to renew
        assert certs("request --job job --name c --tls-dir site") == certs("sign site/tls.csr") == 0
    hashes = {line.split()[-1] for line in capsys.readouterr().out.splitlines() if "hash" in line}
    assert hashes == {key_hash_of(certificate("workers/c"))}
    assert Path("site/tls.key").read_bytes() == key and key not in files().values()
    shutil.copytree("certs/workers/c", "site", dirs_exist_ok=True)
    aggregator = job.aggregator(workers=1, tls_dir=Path("certs/aggregator").absolute())
    worker = job.worker(None, settings={"tls_dir": Path("site").absolute()})
    assert finish(aggregator, worker).workers == {"c": 1}


def test_a_request_cannot_take_a_name_that_is_in_use_or_revive_a_revoked_key(certs, capsys):
    def refused(arguments, message):
        before = files()
        assert certs(arguments) == 2 and message in capsys.readouterr().err and files() == before

    certs("request --job other --name c --tls-dir other")
    refused("sign other/tls.csr", "is not for job 'job'")
    refused("sign other/tls.key", "is not a signing request")
    refused("sign missing.csr", "Cannot read missing.csr")
    certs("request --job job --name a --tls-dir site")
    refused("sign site/tls.csr", "has a certificate for another key")
    assert certs("revoke --worker a") == certs("sign site/tls.csr") == 0
    assert not Path("certs/workers/a/tls.key").exists()
    certs("request --job job --name twin --tls-dir site")
    refused("sign site/tls.csr", "is that of 'a'")
    certs("revoke --worker a")
    refused("sign site/tls.csr", "is revoked")
    refused("renew --worker a", "is revoked")
    shutil.copytree("certs/workers/b", "given")
    certs("request --job job --name b --tls-dir given")
    refused("sign given/tls.csr", "was made here, so it is not the site's secret")


def test_renewing_keeps_a_key_that_the_site_has_made(certs):
    assert certs("request --job job --name c --tls-dir site") == certs("sign site/tls.csr") == 0
    first = certificate("workers/c")
    assert certs("renew --worker c") == 0
    renewed = certificate("workers/c")
    assert renewed != first and key_hash_of(renewed) == key_hash_of(first)
    assert not Path("certs/workers/c/tls.key").exists()
