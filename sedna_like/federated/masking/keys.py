"""The keys of secure aggregation: derive an update's mask keys, and sign and check public keys."""

import hashlib
import logging
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import msgspec
from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID

from sedna_like.errors import SetupError, printable
from sedna_like.federated.results import MAX_SAMPLES
from sedna_like.settings.peers import WorkerSettings
from sedna_like.settings.policy import LARGEST_GROUP
from sedna_like.transport.certificates import federation_of, jobs_of, key_hash_of, name_of
from sedna_like.transport.credentials import Credentials
from sedna_like.transport.v1 import federation_pb2 as pb

logger = logging.getLogger(__name__)

KEY_BYTES = 32
UNSIGNED_WARNING = (
    "Without certificates, the keys of the masks are not signed. They hide an update from an "
    "aggregator that follows the protocol, but not from one that cheats."
)

_PROTOCOL = "sedna-like secure aggregation 1"
_UNREADABLE = (
    *(ValueError, TypeError, UnsupportedAlgorithm),
    *(x509.InvalidVersion, x509.DuplicateExtension, x509.UnsupportedGeneralNameType),
)


def labelled(purpose: str, *parts: object) -> bytes:
    """Serialise `parts` to bytes for hashing or signing, prefixed with the label `purpose`.

    The label keeps a hash or signature that was made for one purpose from being valid for another.
    """
    return msgspec.msgpack.encode((_PROTOCOL, purpose, parts))


def labelled_sha256(purpose: str, *parts: object) -> bytes:
    return hashlib.sha256(labelled(purpose, *parts)).digest()


class UpdateKeys:
    """The secure aggregation keys from which a site generates the masks for one update.

    They are derived from the site's secret and from the update. So a restarted worker masks the
    same update in the same way, and a different update never gets the same masks.
    """

    def __init__(self, site_secret: bytes, context: bytes, update: memoryview) -> None:
        self._secret = derive(site_secret, "update", context, hashlib.sha256(update).digest())
        self._private = X25519PrivateKey.from_private_bytes(derive(self._secret, "agreement"))
        self.public_key = self._private.public_key().public_bytes_raw()

    def self_key(self, members: bytes) -> bytes:
        """Return the key of the random mask that only this site adds to its update.

        `members` is the digest of the site's secure aggregation group.
        """
        return derive(self._secret, "self mask", members)

    def pair_key(self, members: bytes, names: tuple[str, str], public_key: bytes) -> bytes:
        """Derive the key of the random mask that this site shares with one other site, by X25519.

        `public_key` is the other site's key. Raise `ValueError` if it is invalid.
        """
        agreed = self._private.exchange(X25519PublicKey.from_public_bytes(public_key))
        return derive(agreed, "pair mask", members, sorted(names))


def derive(secret: bytes, purpose: str, *parts: object) -> bytes:
    return HKDF(hashes.SHA256(), KEY_BYTES, None, labelled(purpose, *parts)).derive(secret)


class GroupRefusedError(SetupError):
    """A site rejects the secure aggregation group that it was put in. It may accept another."""


class Membership:
    """Signs a site's masking public key with its TLS key, and verifies its group members' keys."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._own = Credentials(settings.tls_dir, serving=False) if settings.tls_dir else None
        if self._own is None:
            logger.warning(UNSIGNED_WARNING)
        elif not _is_only_a_client(self._own.certificate):
            raise SetupError(
                f"{self._own.folder / 'tls.crt'} could also be a server's, so the other sites "
                "would take it for the aggregator's. Have it issued for clientAuth alone."
            )
        elif refusal := self._own.verifier.problem(self._own.chain):
            raise SetupError(
                f"The other sites would refuse {self._own.folder / 'tls.crt'}: {refusal}. Have it "
                "issued anew, by an authority that may vouch for clients."
            )

    def sign(self, statement: pb.Statement) -> None:
        if own := self._credentials():
            # Otherwise the others would refuse the group, and be left out in this site's place.
            if expired := own.expiry_error():
                raise expired
            key: Any = load_pem_private_key(own.key_pem, None, unsafe_skip_rsa_key_validation=True)
            statement.signature = key.sign(_signed(statement), *_scheme_of(key.public_key()))
            statement.certificates = own.chain_pem

    def check(self, members: Sequence[pb.Statement], own: pb.Statement) -> bytes:
        """Verify the signed public keys of a secure aggregation group, and return their digest.

        Raise `GroupRefusedError` if the group's size or any of its members is unacceptable.
        """
        least = self._settings.min_peers + 1
        if not least <= len(members) <= LARGEST_GROUP:
            raise GroupRefusedError(
                f"The group has {len(members)} members, and this site needs from {least} to "
                f"{LARGEST_GROUP}."
            )
        if any(first.name >= second.name for first, second in pairwise(members)):
            raise GroupRefusedError("The group's names are repeated, or out of order.")
        if _signed(own) not in map(_signed, members):
            raise GroupRefusedError("The group lacks this site's own statement.")
        credentials = self._credentials()
        holders = {key_hash_of(credentials.certificate)} if credentials else set()
        for member in members:
            if member.name != own.name and (problem := self._problem(member, own, holders)):
                raise GroupRefusedError(f"The member '{printable(member.name, 80)}' {problem}.")
        # The signatures are left out, as they differ each time that a statement is signed.
        return labelled_sha256("members", [_signed(member) for member in members])

    def _credentials(self) -> Credentials | None:
        self._own = self._own and self._own.renewed()
        return self._own

    def _problem(self, member: pb.Statement, own: pb.Statement, holders: set[str]) -> str | None:
        """Return why another member of a secure aggregation group is unacceptable, or None.

        `holders` collects the hashes of the TLS public keys of the members checked so far, to
        detect two members with the same key. This member's hash is added to it.
        """
        if member.context != own.context:
            return "was given another job, round, model, schema or setting"
        if not 0 < member.samples <= MAX_SAMPLES:
            return f"has {member.samples} samples"
        if self._own is None:
            return None
        try:
            chain = x509.load_pem_x509_certificates(member.certificates)
            certificate = chain[0]
            if refusal := self._own.verifier.problem(chain):
                return f"has a certificate that is not valid under this site's ca.crt: {refusal}"
            key: Any = certificate.public_key()
            scheme = _scheme_of(key)
            key.verify(member.signature, _signed(member), *scheme)
            if not _is_only_a_client(certificate):
                return "has a server's certificate, as the aggregator has"
        except (*_UNREADABLE, InvalidSignature):
            return "has no valid signature on its statement, or no certificate that can be read"
        # A federation's certificate serves all its jobs. The signed context names this one.
        scope = federation_of(self._own.certificate) or self._settings.job
        if name_of(certificate) != member.name or scope not in jobs_of(certificate):
            return "has the certificate of another worker or job"
        if (holder := key_hash_of(certificate)) in holders:
            return "has the key of another member"
        holders.add(holder)
        if self._settings.peers and holder not in self._settings.peers:
            return f"is not among this site's peers: its key is {holder}"
        return None


def _signed(statement: pb.Statement) -> bytes:
    parts = statement.name, statement.samples, statement.public_key, statement.context
    return labelled("statement", *parts, statement.metric_forms)


def _scheme_of(key: object) -> tuple[object, ...]:
    if isinstance(key, rsa.RSAPublicKey):
        pss = padding.PSS(padding.MGF1(hashes.SHA256()), padding.PSS.DIGEST_LENGTH)
        return pss, hashes.SHA256()
    if isinstance(key, ec.EllipticCurvePublicKey):
        return (ec.ECDSA(hashes.SHA256()),)
    raise UnsupportedAlgorithm("gRPC takes only RSA and ECDSA keys.")


def _is_only_a_client(certificate: x509.Certificate) -> bool:
    usages = (e.value for e in certificate.extensions if isinstance(e.value, x509.ExtendedKeyUsage))
    return [list(each) for each in usages] == [[ExtendedKeyUsageOID.CLIENT_AUTH]]
