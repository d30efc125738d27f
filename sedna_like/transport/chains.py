"""Judge a client's certificate chain as a TLS server does, without a connection to that client.

The path validation is OpenSSL's, which the standard library runs only inside a handshake. So a
server in memory is shown the chain, in the message in which a client presents its own. The verifier
of `cryptography` would not do, since it has the rules of the public web, which are not gRPC's.
"""

import ssl
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from sedna_like.errors import SetupError
from sedna_like.transport.certificates import Authority

# From RFC 5246, sections 6.2.1 and 7.4.
_HANDSHAKE_RECORD, _CERTIFICATE_MESSAGE, _RECORD_BYTES = b"\x16\x03\x03", b"\x0b", 2**14
_REMEMBERED_SECONDS = 60


class ChainVerifier:
    """Says whether a TLS server that trusts the authorities in `ca_pem` accepts a client's chain.

    It does not show that anybody holds the certificate's key. A signature must show that.
    """

    def __init__(self, ca_pem: bytes) -> None:
        self._accepted: dict[tuple[x509.Certificate, ...], float] = {}
        """The chains that have passed, each with the time until which that need not be repeated."""
        self._client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._server = server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # In TLS 1.2 a client's chain is not encrypted, so its message can be written here.
        server.maximum_version = ssl.TLSVersion.TLSv1_2
        server.verify_mode = ssl.CERT_REQUIRED
        # As in gRPC, each certificate in ca.crt is trusted, even an intermediate authority's.
        server.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        # Level 2 refuses SHA-1, and RSA under 2048 bits, however this machine is configured.
        server.set_ciphers("ECDHE+AESGCM:@SECLEVEL=2")
        server.load_verify_locations(cadata=ca_pem.decode())
        # The server needs some certificate in a file. Its key is new, and protects nothing.
        stand_in = Authority.create("stand-in")
        try:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "server.pem")
                path.write_bytes(stand_in.certificate_pem + stand_in.key_pem)
                server.load_cert_chain(path)
        except OSError as error:
            raise SetupError(
                "Cannot use the temporary file that checking other sites' certificates needs. "
                "Set TMPDIR to a folder that this worker can write to.",
                private=str(error),
            ) from error

    def problem(self, chain: Sequence[x509.Certificate]) -> str | None:
        """Return the reason for refusing `chain`, or None if it is accepted.

        The chain has the client's own certificate first, and then any intermediate authorities.
        """
        # A handshake for each member at each step would be a third of a masked round's time.
        key, now = tuple(chain), time.time()
        if now < self._accepted.get(key, 0):
            return None
        if (problem := self._handshake_problem(chain)) is None:
            ends = (each.not_valid_after_utc.timestamp() for each in chain)
            self._accepted[key] = min(now + _REMEMBERED_SECONDS, *ends)
        return problem

    def _handshake_problem(self, chain: Sequence[x509.Certificate]) -> str | None:
        to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = self._client.wrap_bio(to_client, to_server)
        server = self._server.wrap_bio(to_server, to_client, server_side=True)
        try:
            _advance(client)
            _advance(server)
            to_server.write(_certificate_records(chain))
            # The server judges the chain as it arrives, and only then waits for proof of the key.
            _advance(server)
        except ssl.SSLCertVerificationError as error:
            return error.verify_message
        except ssl.SSLError as error:
            return str(error.reason).lower().replace("_", " ")
        # TLS would find this out only with the proof of the key, which is a signature.
        usages = (e.value for e in chain[0].extensions if isinstance(e.value, x509.KeyUsage))
        may_sign = all(usage.digital_signature for usage in usages)
        return None if may_sign else "its key usage lacks digitalSignature"


def _advance(side: ssl.SSLObject) -> None:
    """Run one side's handshake until it waits for its peer's next message."""
    with suppress(ssl.SSLWantReadError):
        side.do_handshake()


def _certificate_records(chain: Sequence[x509.Certificate]) -> bytes:
    """Return the TLS 1.2 records in which a client presents this certificate chain."""
    links = b"".join(_sized(link.public_bytes(Encoding.DER), 3) for link in chain)
    message = _CERTIFICATE_MESSAGE + _sized(_sized(links, 3), 3)
    pieces = (message[at : at + _RECORD_BYTES] for at in range(0, len(message), _RECORD_BYTES))
    return b"".join(_HANDSHAKE_RECORD + _sized(piece, 2) for piece in pieces)


def _sized(content: bytes, length_bytes: int) -> bytes:
    return len(content).to_bytes(length_bytes, "big") + content
