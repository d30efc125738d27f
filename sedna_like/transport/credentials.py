"""Load and validate the TLS certificates and key in a `tls_dir`.

gRPC closes a connection with no reason when it rejects a client's certificate, which looks just
like a cut link. So each side checks its own certificate here.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID

from sedna_like.errors import InputError, SetupError
from sedna_like.transport.certificates import AGGREGATOR_NAME, name_of, pem_of_key
from sedna_like.transport.chains import ChainVerifier

logger = logging.getLogger(__name__)
T = TypeVar("T")

EXPIRY_WARNING = timedelta(days=30)
REVOCATION_CHECK_SECONDS = 2.0

_CURVES = ("secp256r1", "secp384r1")
_REMEDY = "Give --tls-dir one party's folder, such as certs/aggregator or certs/workers/NAME."


class Credentials:
    """The validated ca.crt, tls.crt and tls.key of one server or client."""

    def __init__(self, tls_dir: str | Path, *, serving: bool) -> None:
        self.folder = folder = Path(tls_dir).expanduser().absolute()
        self._serving, self._fingerprint = serving, _hash_of_files(folder)
        roots = load_pem(folder / "ca.crt", x509.load_pem_x509_certificates)
        chain = load_pem(folder / "tls.crt", x509.load_pem_x509_certificates)
        key = load_pem(folder / "tls.key", lambda pem: load_pem_private_key(pem, None))
        _check_kind(key, folder / "tls.key")
        # Written anew, because gRPC fails without a reason on a byte-order mark or an indent.
        self.ca_pem = b"".join(root.public_bytes(Encoding.PEM) for root in roots)
        self.chain_pem = b"".join(link.public_bytes(Encoding.PEM) for link in chain)
        self.key_pem = pem_of_key(key)
        self.chain, self.certificate = chain, chain[0]
        self.authorities = roots + chain[1:]
        if key.public_key() != self.certificate.public_key():
            raise SetupError(f"{folder / 'tls.key'} is not the key of tls.crt. {_REMEDY}")
        issuers = [root for root in roots if any(_has_signed(root, link) for link in chain)]
        if not issuers:
            raise SetupError(
                f"{folder / 'tls.crt'} is from another authority than ca.crt. {_REMEDY}"
            )
        self.trusts_others = any(root not in issuers for root in roots)
        """Whether the file ca.crt lists a certificate authority besides the one that issued this
        process's own TLS certificate. If it does, a trusted peer may belong to that other
        authority, and so reject this process's certificate."""
        self._check_purpose(serving)
        self.expires_at = min(
            *(link.not_valid_after_utc for link in chain),
            max(issuer.not_valid_after_utc for issuer in issuers),
        )
        if error := self.expiry_error():
            raise error
        if self.expires_at - datetime.now(UTC) < EXPIRY_WARNING:
            logger.warning("The certificate in %s expires on %s.", folder, self.expires_at.date())

    @cached_property
    def verifier(self) -> ChainVerifier:
        """The judge of other clients' certificates, under the authorities in ca.crt."""
        return ChainVerifier(self.ca_pem)

    def renewed(self) -> "Credentials":
        """Return new `Credentials` if the TLS certificate files have changed, or else `self`.

        While the changed files are invalid or only half copied, it also returns `self`, so the last
        good certificate stays in use.
        """
        if (fingerprint := _hash_of_files(self.folder)) == self._fingerprint:
            return self
        self._fingerprint = fingerprint
        try:
            renewed = Credentials(self.folder, serving=self._serving)
        except InputError as error:
            logger.warning("%s The last good certificate stays in use.", error)
            return self
        logger.info("Using the renewed certificate in %s.", self.folder)
        return renewed

    def expiry_error(self) -> InputError | None:
        if datetime.now(UTC) < self.expires_at:
            return None
        return SetupError(
            f"The certificate in {self.folder} expired on {self.expires_at:%Y-%m-%d}. "
            "Renew it (see `sedna-like certs renew --help`), or correct this machine's clock."
        )

    def _check_purpose(self, serving: bool) -> None:
        needed = ExtendedKeyUsageOID.SERVER_AUTH if serving else ExtendedKeyUsageOID.CLIENT_AUTH
        with suppress(x509.ExtensionNotFound):
            usages = self.certificate.extensions.get_extension_for_class(x509.ExtendedKeyUsage)
            if needed not in usages.value:
                side, owner = ("server", "the aggregator") if serving else ("client", "a worker")
                raise SetupError(
                    f"{self.folder / 'tls.crt'} is not a {side}'s certificate. "
                    f"Give --tls-dir the folder of {owner}."
                )


class Revocations:
    """The revoked certificates in a server's ca.crl, which is read again every few seconds.

    gRPC could apply the list itself, but would not tell a worker why it is turned away.
    """

    def __init__(self, credentials: Credentials) -> None:
        self._path = credentials.folder / "ca.crl"
        self.authorities = credentials.authorities
        self._revoked: set[tuple[x509.Name, int]] = set()
        self._complaint = ""
        self._read_at = time.monotonic()
        self._read()

    def __contains__(self, certificate: x509.Certificate) -> bool:
        if time.monotonic() - self._read_at >= REVOCATION_CHECK_SECONDS:
            self._read_at = time.monotonic()
            try:
                self._read()
            except InputError as error:
                if str(error) != self._complaint:
                    logger.warning("%s The last good list stays in force.", error)
                self._complaint = str(error)
        return (certificate.issuer, certificate.serial_number) in self._revoked

    def _read(self) -> None:
        # Entries are only added, so that a file that is being replaced lets nobody back in.
        if listed := read_revocations(self._path, self.authorities):
            self._revoked |= {(listed.issuer, entry.serial_number) for entry in listed}
        self._complaint = ""


def worker_name_in(tls_dir: str | Path) -> str:
    """Return the worker's name that is written in the TLS certificate in `tls_dir`."""
    path = Path(tls_dir).expanduser() / "tls.crt"
    name = name_of(load_pem(path, x509.load_pem_x509_certificate))
    if name == AGGREGATOR_NAME:
        raise SetupError(
            f"{path} is the aggregator's certificate. "
            "Give --tls-dir this worker's own folder, such as certs/workers/NAME."
        )
    return name


def read_revocations(
    path: Path, authorities: list[x509.Certificate]
) -> x509.CertificateRevocationList | None:
    remedy = "Put back the ca.crl that `sedna-like certs revoke` wrote."
    try:
        listed = x509.load_pem_x509_crl(path.read_bytes())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}. {remedy}") from error
    except (ValueError, x509.InvalidVersion) as error:
        raise SetupError(f"{path} is not a revocation list in PEM form. {remedy}") from error
    keys = (each.public_key() for each in authorities if each.subject == listed.issuer)
    if not any(listed.is_signature_valid(key) for key in keys):  # type: ignore[arg-type]
        raise SetupError(f"{path} is from another authority than ca.crt. {remedy}")
    return listed


def load_pem(path: Path, parse: Callable[[bytes], T]) -> T:
    try:
        return parse(path.read_bytes())
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}. {_REMEDY}") from error
    except (ValueError, TypeError, UnsupportedAlgorithm, x509.InvalidVersion):
        # Without its cause, which may quote a part of the key.
        kind = "a private key without a password" if path.suffix == ".key" else "a certificate"
        raise SetupError(f"{path} is not {kind} in PEM form. {_REMEDY}") from None


def _hash_of_files(folder: Path) -> int | None:
    with suppress(OSError):
        return hash(
            tuple((folder / name).read_bytes() for name in ("ca.crt", "tls.crt", "tls.key"))
        )
    return None


def _check_kind(key: PrivateKeyTypes, path: Path) -> None:
    """Raise unless the key is RSA, P-256 or P-384.

    With any other kind, gRPC breaks off each handshake and gives no reason.
    """
    is_curve = isinstance(key, ec.EllipticCurvePrivateKey) and key.curve.name in _CURVES
    if not (is_curve or isinstance(key, rsa.RSAPrivateKey)):
        raise SetupError(
            f"{path} is a kind of key that gRPC cannot use. "
            "Have the certificate issued for a P-256, P-384 or RSA key."
        )


def _has_signed(issuer: x509.Certificate, certificate: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
        return False
    return True
