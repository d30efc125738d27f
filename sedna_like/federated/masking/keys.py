"""The keys that mask one update, all of which follow from its secret."""

import hashlib

import msgspec
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

KEY_BYTES = 32

_PROTOCOL = "sedna-like secure aggregation 1"


def labelled(purpose: str, *parts: object) -> bytes:
    """Encode values so that no other values, and no other purpose, give the same bytes."""
    return msgspec.msgpack.encode((_PROTOCOL, purpose, parts))


def labelled_sha256(purpose: str, *parts: object) -> bytes:
    return hashlib.sha256(labelled(purpose, *parts)).digest()


class UpdateKeys:
    """A site's keys for one update.

    The update's secret follows from the site's own and from the update. So a restarted worker masks
    the same update alike, and a different update never gets the same masks.
    """

    def __init__(self, site_secret: bytes, context: bytes, update: memoryview) -> None:
        self._secret = _derive(site_secret, "update", context, hashlib.sha256(update).digest())
        self._private = X25519PrivateKey.from_private_bytes(_derive(self._secret, "agreement"))
        self.public_key = self._private.public_key().public_bytes_raw()

    def self_key(self, members: bytes) -> bytes:
        """Return the key of the site's own mask. `members` is the digest of its group's list."""
        return _derive(self._secret, "self mask", members)

    def pair_key(self, members: bytes, names: tuple[str, str], public_key: bytes) -> bytes:
        """Return the key that two members share. Raises `ValueError` for an unusable key."""
        agreed = self._private.exchange(X25519PublicKey.from_public_bytes(public_key))
        return _derive(agreed, "pair mask", members, sorted(names))


def _derive(secret: bytes, purpose: str, *parts: object) -> bytes:
    return HKDF(hashes.SHA256(), KEY_BYTES, None, labelled(purpose, *parts)).derive(secret)
