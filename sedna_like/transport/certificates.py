"""Create a certificate authority, and issue and revoke its TLS certificates, in memory.

A certificate names its holder as the common name (CN), and its scope as the organisation (O). The
scope is a job's name, "federation NAME" for a hub and its sites, or "admins of NAME" for the hub's
admins. No job's name has a space, so none of the three can stand in for another.
"""

import hashlib
import ipaddress
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import (
    CertificatePublicKeyTypes,
    PrivateKeyTypes,
)
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from sedna_like.errors import InputError, printable
from sedna_like.settings.checks import check_count, check_name
from sedna_like.settings.peers import CERTIFICATE_DAYS

AUTHORITY_DAYS = 3650
# The clocks of edge devices drift, and some are set to local time.
_BACKDATING = timedelta(days=1)
# With spaces, so that no worker can have this name.
AGGREGATOR_NAME = "aggregator of the job"
_FEDERATION, _ADMINS = "federation ", "admins of "
_MAX_FEDERATION_NAME = 64 - len(_FEDERATION)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_DNS_NAME = re.compile(r"(?=.{1,253}$)(\*\.)?[\w-]{1,63}(\.[\w-]{1,63})*", re.ASCII)
_CLIENT = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])

_Named = x509.Certificate | x509.CertificateSigningRequest


@dataclass(frozen=True)
class Authority:
    """The certificate authority of one job, or of one federation.

    `issue_aggregator` and `issue_worker` return ca.crt, tls.crt and tls.key by name, which are
    the files of a `tls_dir` and the keys of a Kubernetes TLS Secret.
    """

    certificate: x509.Certificate
    _key: ec.EllipticCurvePrivateKey = field(repr=False)

    @classmethod
    def create(cls, job: str | None = None, *, federation: str | None = None) -> "Authority":
        key = new_key()
        # TLS finds an issuer by name, so two authorities of one job must not share theirs.
        subject = _subject(
            scope_for(job, federation), f"sedna-like authority {secrets.token_hex(4)}"
        )
        builder = _builder(subject, key.public_key(), AUTHORITY_DAYS, is_authority=True)
        return cls(builder.issuer_name(subject).sign(key, hashes.SHA256()), key)

    @classmethod
    def from_pem(cls, certificate_pem: bytes, key_pem: bytes) -> "Authority":
        remedy = "Give the ca.crt and ca.key that `sedna-like certs` made together."
        try:
            certificate = x509.load_pem_x509_certificate(certificate_pem)
            key = serialization.load_pem_private_key(key_pem, password=None)
        except (ValueError, TypeError, UnsupportedAlgorithm, x509.InvalidVersion) as error:
            raise InputError(f"The authority's certificate or key is damaged. {remedy}") from error
        if (
            not isinstance(key, ec.EllipticCurvePrivateKey)
            or key.public_key() != certificate.public_key()
            or not jobs_of(certificate)
        ):
            raise InputError(f"The certificate and the key are not a job's authority. {remedy}")
        return cls(certificate, key)

    @property
    def job(self) -> str:
        """The authority's scope: its job's name, or "federation NAME"."""
        return jobs_of(self.certificate)[0]

    @property
    def certificate_pem(self) -> bytes:
        return self.certificate.public_bytes(Encoding.PEM)

    @property
    def key_pem(self) -> bytes:
        return pem_of_key(self._key)

    def issue_aggregator(
        self, hosts: Sequence[str] = (), days: int = CERTIFICATE_DAYS
    ) -> dict[str, bytes]:
        """Issue a new key and certificate for the aggregator, as a dict of file name to bytes.

        `hosts` are the DNS names and addresses that workers dial. Loopback is always added.
        """
        names = dict.fromkeys(host_name(host) for host in (*hosts, *_LOOPBACK))
        # A client too, so that the aggregator's folder serves for `sedna-like status`.
        usages = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        return self._issue(
            AGGREGATOR_NAME, days, x509.ExtendedKeyUsage(usages), x509.SubjectAlternativeName(names)
        )

    def issue_worker(self, name: str, days: int = CERTIFICATE_DAYS) -> dict[str, bytes]:
        check_name(name, "worker")
        return self._issue(name, days, _CLIENT)

    def issue_admin(self, name: str, days: int = CERTIFICATE_DAYS) -> dict[str, bytes]:
        check_name(name, "hub's admin")
        if not is_federation(self.job):
            raise InputError(
                f"These certificates are for {described(self.job)}, and only a hub has admins. "
                "Run `sedna-like certs --federation NAME` with another --folder."
            )
        return self._issue(name, days, _CLIENT, scope=admins_of(self.job))

    def sign_request(self, request: x509.CertificateSigningRequest, days: int) -> dict[str, bytes]:
        """Sign a worker's certificate request, and return its ca.crt and tls.crt.

        Only the name and the public key are taken from the request.
        """
        name = name_of(request)
        check_name(name, "worker")
        if not request.is_signature_valid or jobs_of(request) != [self.job]:
            flag = f"--{self.job}" if is_federation(self.job) else f"--job {self.job}"
            raise InputError(
                f"The request of '{name}' is damaged, or is not for {described(self.job)}. Have "
                f"the site run `sedna-like certs request {flag}` again."
            )
        return self._certify(_subject(self.job, name), request.public_key(), days, _CLIENT)

    def revoke(self, serial_numbers: Iterable[int]) -> bytes:
        """Return a revocation list (ca.crl) of the certificates with these serial numbers."""
        now = datetime.now(UTC)
        builder = x509.CertificateRevocationListBuilder(
            issuer_name=self.certificate.subject,
            last_update=now,
            next_update=now + timedelta(AUTHORITY_DAYS),
            revoked_certificates=[
                x509.RevokedCertificateBuilder(number, now).build()
                for number in sorted(set(serial_numbers))
            ],
        )
        return builder.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM)

    def _issue(
        self, name: str, days: int, *extensions: x509.ExtensionType, scope: str = ""
    ) -> dict[str, bytes]:
        key = new_key()
        files = self._certify(
            _subject(scope or self.job, name), key.public_key(), days, *extensions
        )
        return files | {"tls.key": pem_of_key(key)}

    def _certify(
        self,
        subject: x509.Name,
        key: CertificatePublicKeyTypes,
        days: int,
        *extensions: x509.ExtensionType,
    ) -> dict[str, bytes]:
        check_count(days, "days", 1, AUTHORITY_DAYS)
        builder = _builder(subject, key, days, is_authority=False)
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        for extension in (issuer, *extensions):
            builder = builder.add_extension(extension, critical=False)
        certificate = builder.issuer_name(self.certificate.subject).sign(self._key, hashes.SHA256())
        return {"ca.crt": self.certificate_pem, "tls.crt": certificate.public_bytes(Encoding.PEM)}


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def request_for(scope: str, name: str, key: Any) -> x509.CertificateSigningRequest:
    check_name(name, "worker")
    return x509.CertificateSigningRequestBuilder(_subject(scope, name)).sign(key, hashes.SHA256())


def scope_for(job: str | None, federation: str | None) -> str:
    """Return the scope of the certificates of a job, or of a federation's hub and sites."""
    if job is not None and federation is None:
        check_name(job, "job")
        return job
    if federation is None or job is not None:
        raise InputError("Give either --job, or --federation for a hub and all its jobs.")
    check_name(federation, "federation")
    if len(federation) > _MAX_FEDERATION_NAME:
        raise InputError(f"Give the federation a name of up to {_MAX_FEDERATION_NAME} characters.")
    return _FEDERATION + federation


def is_federation(scope: str) -> bool:
    return scope.startswith(_FEDERATION)


def federation_of(certificate: _Named) -> str | None:
    """Return the scope of a hub's or a site's certificate, or None for any other certificate."""
    scopes = jobs_of(certificate)
    return scopes[0] if len(scopes) == 1 and is_federation(scopes[0]) else None


def admins_of(federation: str) -> str:
    """Return the scope of the admins' certificates, given that of the hub and its sites."""
    return _ADMINS + federation.removeprefix(_FEDERATION)


def is_admin(certificate: _Named) -> bool:
    return any(scope.startswith(_ADMINS) for scope in jobs_of(certificate))


def described(scope: str) -> str:
    """Return a scope in words for a message, such as "job 'watch'" or "federation 'net'"."""
    kind = next((each for each in (_FEDERATION, _ADMINS) if scope.startswith(each)), "")
    return f"{kind or 'job '}'{printable(scope.removeprefix(kind), 80)}'"


def key_hash_of(certificate: _Named) -> str:
    """Return the SHA-256 of a certificate's public key. Sites pin their peers by this hash."""
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    return hashlib.sha256(certificate.public_key().public_bytes(Encoding.DER, form)).hexdigest()


def jobs_of(certificate: _Named) -> list[str]:
    return _attributes(certificate, NameOID.ORGANIZATION_NAME)


def name_of(certificate: _Named) -> str:
    return ", ".join(_attributes(certificate, NameOID.COMMON_NAME))


def hosts_of(certificate: x509.Certificate) -> list[str]:
    return [
        str(name.value)
        for extension in certificate.extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for name in extension.value
    ]


def host_name(host: str) -> x509.IPAddress | x509.DNSName:
    """Convert a DNS name or an IP address to an entry of a certificate's alternative names."""
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if _DNS_NAME.fullmatch(host):
            return x509.DNSName(host.lower())
    raise InputError(
        f"'{printable(host, 80)}' is no DNS name or IP address. Give the host that workers dial, "
        "in ASCII and without a port, such as fl.example.com or 192.0.2.7."
    )


def fingerprint_of(certificate: x509.Certificate) -> str:
    return certificate.fingerprint(hashes.SHA256()).hex()


def pem_of_key(key: PrivateKeyTypes) -> bytes:
    return key.private_bytes(
        Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _attributes(certificate: _Named, kind: x509.ObjectIdentifier) -> list[str]:
    return [str(attribute.value) for attribute in certificate.subject.get_attributes_for_oid(kind)]


def _subject(scope: str, name: str) -> x509.Name:
    return x509.Name(
        [
            x509.NameAttribute(NameOID.ORGANIZATION_NAME, scope),
            x509.NameAttribute(NameOID.COMMON_NAME, name),
        ]
    )


def _builder(
    subject: x509.Name, key: CertificatePublicKeyTypes, days: int, *, is_authority: bool
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _BACKDATING)
        .not_valid_after(now + timedelta(days))
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )
