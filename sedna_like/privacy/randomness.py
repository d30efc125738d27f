"""Cryptographic random numbers for privacy noise, which only the holder of a secret can repeat."""

import hashlib
import hmac
from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from sedna_like.loading import import_extra
from sedna_like.weights.layout import Array


def sha256_of(parts: Iterable[object]) -> str:
    """Return one SHA-256 of several values: arrays by their bytes, and others by their `repr`."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray) and not part.dtype.hasobject:
            digest.update(f"{part.dtype.name} {part.shape}\n".encode())
            digest.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            digest.update(f"{part.tolist() if isinstance(part, np.ndarray) else part!a}\n".encode())
    return digest.hexdigest()


def derive_key(secret: bytes, purpose: str) -> bytes:
    """Derive an independent 32-byte key for `purpose` from a secret, by HMAC-SHA256."""
    return hmac.digest(secret, purpose.encode(), "sha256")


class SecretRandom:
    """A cryptographically secure random generator (AES-256-CTR) for differential privacy noise.

    The same `key` always gives the same numbers, so never use one key for two different
    computations.
    """

    def __init__(self, key: bytes) -> None:
        self._stream = Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()
        self._inverse_cdf = import_extra("scipy.special", "privacy").ndtri

    def sample(self, rows: int, rate: float) -> NDArray[np.intp]:
        """Return a Poisson sample: each of the rows is in it with the probability `rate`."""
        # Rounding down can only take a row less often than was accounted for.
        return np.flatnonzero(self._integers(rows, "<u4") < int(rate * 2**32))

    def normal(self, count: int) -> NDArray[np.float64]:
        """Return `count` samples from the standard normal distribution."""
        uniform = ((self._integers(count, "<u8") >> 12) + 0.5) * 2.0**-52
        gaussians: NDArray[np.float64] = self._inverse_cdf(uniform, out=uniform)
        return gaussians

    def seeds(self, count: int) -> NDArray[np.int32]:
        """Return random seeds of 31 bits, which every framework accepts."""
        return (self._integers(count, "<u4") >> 1).astype(np.int32)

    def _integers(self, count: int, dtype: str) -> Array:
        return np.frombuffer(self._stream.update(bytes(count * np.dtype(dtype).itemsize)), dtype)
