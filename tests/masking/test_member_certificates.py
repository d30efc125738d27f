"""A site judges another member's certificate chain as gRPC's TLS does, but for listed cases."""

import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, padding, rsa
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID as Purpose

from sedna_like.errors import InputError
from sedna_like.federated.masking import keys
from sedna_like.settings.peers import WorkerSettings
from sedna_like.transport.certificates import new_key, pem_of_key
from sedna_like.transport.chains import ChainVerifier
from sedna_like.transport.v1 import federation_pb2 as pb
from tests.support.tls import Folders, write_folder
from tests.support.waiting import PATIENCE_SECONDS, wait_until

AUTHORITY = x509.BasicConstraints(ca=True, path_length=None)
CLIENT = x509.ExtendedKeyUsage([Purpose.CLIENT_AUTH])
SERVER = x509.ExtendedKeyUsage([Purpose.SERVER_AUTH])
ANY = x509.ExtendedKeyUsage([Purpose.ANY_EXTENDED_KEY_USAGE])
PRIVATE_OID = x509.ObjectIdentifier("1.3.6.1.4.1.32473.1")  # reserved for examples, by RFC 5612
POLICIES = x509.CertificatePolicies([x509.PolicyInformation(PRIVATE_OID, None)])
NEEDS_POLICY = x509.PolicyConstraints(require_explicit_policy=0, inhibit_policy_mapping=None)
UNKNOWN = x509.UnrecognizedExtension(PRIVATE_OID, b"\x05\x00")
ONLY_EXAMPLE_ORG = x509.NameConstraints([x509.DNSName("example.org")], None)


def usage(*allowed):
    names = "digital_signature content_commitment key_encipherment data_encipherment "
    names += "key_agreement key_cert_sign crl_sign encipher_only decipher_only"
    return x509.KeyUsage(**{name: name in allowed for name in names.split()})


def hosts(*names):
    return x509.SubjectAlternativeName(map(x509.DNSName, names))


def rsa_key(bits=2048):
    return rsa.generate_private_key(65537, bits)


class Link:
    """How to issue one certificate of a chain. All its extensions are critical."""

    def __init__(self, *extensions, key=new_key, days=(-1, 90), scheme=None):
        self.extensions, self.key, self.days, self.scheme = extensions, key, days, scheme

    def issue(self, name, issuer=None):
        key, subject = self.key(), x509.Name.from_rfc4514_string(f"CN={name},O=job")
        signer, parent = (issuer.key, issuer.certificate.subject) if issuer else (key, subject)
        times = (datetime.now(UTC) + timedelta(days) for days in self.days)
        number = x509.random_serial_number()
        builder = x509.CertificateBuilder(parent, subject, key.public_key(), number, *times)
        for extension in self.extensions:
            builder = builder.add_extension(extension, critical=True)
        is_edwards = isinstance(signer, ed25519.Ed25519PrivateKey | ed448.Ed448PrivateKey)
        digest = None if is_edwards else hashes.SHA256()
        return Issued(builder.sign(signer, digest, rsa_padding=self.scheme), key)


class Issued(NamedTuple):
    certificate: x509.Certificate
    key: Any

    @property
    def pem(self):
        return self.certificate.public_bytes(Encoding.PEM)


CA, MEMBER = Link(AUTHORITY), Link(CLIENT)
PSS = padding.PSS(padding.MGF1(hashes.SHA256()), padding.PSS.DIGEST_LENGTH)

# Each chain starts at its root.
ACCEPTED = {
    "no intermediate": [CA, MEMBER],
    "two intermediates": [CA, CA, Link(AUTHORITY, usage("key_cert_sign")), MEMBER],
    "an issuer for clientAuth": [CA, Link(AUTHORITY, CLIENT), MEMBER],
    "an Ed25519 root": [Link(AUTHORITY, key=ed25519.Ed25519PrivateKey.generate), MEMBER],
    "a P-521 root": [Link(AUTHORITY, key=lambda: ec.generate_private_key(ec.SECP521R1())), MEMBER],
    "RSA keys": [Link(AUTHORITY, key=rsa_key), Link(CLIENT, key=rsa_key)],
    "RSA-PSS": [Link(AUTHORITY, key=rsa_key), Link(CLIENT, scheme=PSS)],
    "critical policies": [CA, Link(AUTHORITY, POLICIES), Link(CLIENT, POLICIES)],
    "a required policy": [CA, Link(AUTHORITY, POLICIES, NEEDS_POLICY), Link(CLIENT, POLICIES)],
    "a permitted name": [CA, Link(AUTHORITY, ONLY_EXAMPLE_ORG), Link(CLIENT, hosts("example.org"))],
    "over one TLS record": [CA, Link(CLIENT, hosts(*[f"{n}.example.org" for n in range(1100)]))],
}
REFUSED = {
    "an issuer without keyCertSign": ([CA, Link(AUTHORITY, usage("crl_sign")), MEMBER], "CA|usage"),
    "a root without keyCertSign": ([Link(AUTHORITY, usage("crl_sign")), MEMBER], "CA|usage"),
    "an issuer for serverAuth": ([CA, Link(AUTHORITY, SERVER), MEMBER], "purpose"),
    "an issuer for any purpose": ([CA, Link(AUTHORITY, ANY), MEMBER], "purpose"),
    "a member for serverAuth": ([CA, Link(SERVER)], "purpose"),
    "a member that may not sign": ([CA, Link(CLIENT, usage("key_encipherment"))], "purpose"),
    "a key for agreement alone": ([CA, Link(CLIENT, usage("key_agreement"))], "digitalSignature"),
    "an issuer that is no CA": ([CA, Link(x509.BasicConstraints(False, None)), MEMBER], "CA"),
    "no basic constraints": ([CA, Link(usage("key_cert_sign")), MEMBER], "CA"),
    "too long a path": ([CA, Link(x509.BasicConstraints(True, 0)), CA, MEMBER], "path length"),
    "an expired member": ([CA, Link(CLIENT, days=(-9, -1))], "expired"),
    "an expired issuer": ([CA, Link(AUTHORITY, days=(-9, -1)), MEMBER], "expired"),
    "an expired root": ([Link(AUTHORITY, days=(-9, -1)), MEMBER], "expired"),
    "a member from tomorrow": ([CA, Link(CLIENT, days=(1, 9))], "not yet valid"),
    "an unknown critical extension": ([CA, Link(AUTHORITY, UNKNOWN), MEMBER], "critical"),
    "a forbidden name": (
        [CA, Link(AUTHORITY, ONLY_EXAMPLE_ORG), Link(CLIENT, hosts("example.com"))],
        "subtree",
    ),
}
# gRPC accepts weak keys, and ignores most limits that a root states for itself.
REFUSED_BY_SITES_ALONE = {
    "a weak root": ([Link(AUTHORITY, key=lambda: rsa_key(1024)), MEMBER], "too weak"),
    "a weak member": ([CA, Link(CLIENT, key=lambda: rsa_key(1024))], "too weak"),
    "a root for serverAuth": ([Link(AUTHORITY, SERVER), MEMBER], "purpose"),
    "a root that is no CA": ([Link(), MEMBER], "CA"),
    "too long a path": ([Link(x509.BasicConstraints(True, 0)), CA, MEMBER], "path length"),
}
# The site's authority has issued these, but gRPC cannot connect with them.
REFUSED_BY_GRPC_ALONE = {
    "an Ed448 root": [Link(AUTHORITY, key=ed448.Ed448PrivateKey.generate), MEMBER],
    "a required policy is missing": [CA, Link(AUTHORITY, NEEDS_POLICY), MEMBER],
}


def issued(links):
    """Issue a chain from its root down, and return it with the member's certificate first."""
    chain = []
    for depth, link in enumerate(links):
        name = "x" if depth == len(links) - 1 else f"authority {depth}"
        chain.insert(0, link.issue(name, chain[0] if chain else None))
    return chain


class Judges:
    """A gRPC server and a site, which both trust `root`, and are shown the chain `presented`."""

    def __init__(self, folder, root, *presented):
        self._folders, self._key = Folders(folder), presented[0].key
        self._chain = b"".join(link.pem for link in presented)
        self._own_root = self._folders.authority.certificate_pem
        self._roots = self._own_root + root.pem

    def tls_accepts(self):
        own = self._folders.authority.issue_aggregator()
        echo = {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, _: request)}
        server = grpc.server(
            ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("T", echo)]
        )
        serving = grpc.ssl_server_credentials([(own["tls.key"], own["tls.crt"])], self._roots, True)
        port = server.add_secure_port("127.0.0.1:0", serving)
        server.start()
        dialling = grpc.ssl_channel_credentials(self._own_root, pem_of_key(self._key), self._chain)
        direct = [("grpc.enable_http_proxy", 0)]
        try:
            with grpc.secure_channel(f"127.0.0.1:{port}", dialling, direct) as channel:
                return channel.unary_unary("/T/Echo")(b"hi", timeout=PATIENCE_SECONDS) == b"hi"
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.UNAVAILABLE
            return False
        finally:
            server.stop(None).wait()

    def site_refusal(self):
        """Return why a site refuses a group with this member, or None."""
        a, b, x = (pb.Statement(name=name, samples=1) for name in "abx")
        for statement in (b, a):
            folder = write_folder(self._folders.worker(statement.name), {"ca.crt": self._roots})
            site = keys.Membership(WorkerSettings(job="job", tls_dir=folder))
            site.sign(statement)
        x.signature = self._key.sign(keys._signed(x), *keys._scheme_of(self._key.public_key()))
        x.certificates = self._chain
        try:
            site.check([a, b, x], a)
        except keys.GroupRefusedError as error:
            return str(error)
        return None

    def assert_both_refuse(self, reason):
        assert not self.tls_accepts()
        assert re.search(
            f"'x' has a certificate that is not valid .*({reason})", self.site_refusal()
        )


@pytest.mark.parametrize("kind", ACCEPTED)
def test_a_chain_that_tls_accepts_is_a_members(kind, tmp_path):
    *presented, root = issued(ACCEPTED[kind])
    judges = Judges(tmp_path, root, *presented)
    assert (judges.tls_accepts(), judges.site_refusal()) == (True, None)


@pytest.mark.parametrize("kind", REFUSED)
def test_a_chain_that_tls_refuses_is_refused_with_the_reason(kind, tmp_path):
    links, reason = REFUSED[kind]
    *presented, root = issued(links)
    Judges(tmp_path, root, *presented).assert_both_refuse(reason)


def test_a_chain_must_lead_to_a_root_in_ca_crt(tmp_path):
    member, issuer, root = issued([CA, CA, MEMBER])
    _, namesake = issued([CA, MEMBER])
    Judges(tmp_path, root, member).assert_both_refuse("issuer")
    Judges(tmp_path, namesake, member, issuer).assert_both_refuse("signature")
    Judges(tmp_path, CA.issue("other"), member, issuer, root).assert_both_refuse("self.signed")
    Judges(tmp_path, root, MEMBER.issue("x")).assert_both_refuse("self.signed")


def test_intermediates_may_come_in_any_order(tmp_path):
    member, lower, upper, root = issued([CA, CA, CA, MEMBER])
    judges = Judges(tmp_path, root, member, root, upper, lower)
    assert (judges.tls_accepts(), judges.site_refusal()) == (True, None)


def test_an_intermediate_in_ca_crt_serves_as_a_root(tmp_path):
    member, issuer, _ = issued([CA, CA, MEMBER])
    judges = Judges(tmp_path, issuer, member)
    assert (judges.tls_accepts(), judges.site_refusal()) == (True, None)


@pytest.mark.parametrize("kind", REFUSED_BY_SITES_ALONE)
def test_where_sites_are_stricter_than_grpc_the_certificates_owner_is_told(kind, tmp_path):
    links, reason = REFUSED_BY_SITES_ALONE[kind]
    *presented, root = issued(links)
    judges = Judges(tmp_path, root, *presented)
    assert judges.tls_accepts() and reason in judges.site_refusal()
    chain, key = b"".join(link.pem for link in presented), pem_of_key(presented[0].key)
    folder = write_folder(tmp_path / "x", {"ca.crt": root.pem, "tls.crt": chain, "tls.key": key})
    with pytest.raises(InputError, match=f"other sites would refuse .*{reason}"):
        keys.Membership(WorkerSettings(job="job", tls_dir=folder))


@pytest.mark.parametrize("kind", REFUSED_BY_GRPC_ALONE)
def test_where_grpc_is_stricter_than_sites(kind, tmp_path):
    *presented, root = issued(REFUSED_BY_GRPC_ALONE[kind])
    judges = Judges(tmp_path, root, *presented)
    assert (judges.tls_accepts(), judges.site_refusal()) == (False, None)


def test_a_chain_that_has_passed_is_refused_as_soon_as_it_expires():
    root, *_, member = next(iter(ACCEPTED.values()))
    brief = Link(*member.extensions, days=(-1, 3 / 86400))
    presented, root = issued([root, brief])
    verifier, certificate = ChainVerifier(root.pem), presented.certificate
    assert verifier.problem([certificate]) is None
    wait_until(lambda: datetime.now(UTC) > certificate.not_valid_after_utc + timedelta(seconds=1))
    assert "expired" in verifier.problem([certificate])
