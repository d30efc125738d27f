"""The folder in which `sedna-like certs` keeps a certificate authority and its certificates.

authority/     ca.crt, ca.key, ca.crl, issued/ with every certificate, and the sites' requests/
aggregator/    ca.crt, tls.crt, tls.key, ca.crl
workers/NAME/  ca.crt, tls.crt, and tls.key unless the site has made its own
admins/NAME/   ca.crt, tls.crt, tls.key, for a federation
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from sedna_like.durable import write_file
from sedna_like.errors import InputError, printable
from sedna_like.settings.peers import CERTIFICATE_DAYS
from sedna_like.transport.certificates import (
    Authority,
    described,
    host_name,
    hosts_of,
    is_admin,
    key_hash_of,
    name_of,
    new_key,
    pem_of_key,
    request_for,
    scope_for,
)
from sedna_like.transport.credentials import load_pem, read_revocations

logger = logging.getLogger(__name__)


class SignedRequest(NamedTuple):
    """The result of signing a site's request for a TLS certificate.

    `folder` holds the new certificate, and is to be sent back to the site. `key_hash` is the hash
    of the certified public key. Compare it with the hash that `sedna-like certs request` printed at
    the site, to confirm that the request came from there.
    """

    folder: Path
    key_hash: str


class CertificateFolder:
    """The certificate authority and TLS certificates of a job or a federation (`sedna-like certs`).

    Give its subfolder `aggregator`, `workers/NAME` or `admins/NAME` to a process as its `tls_dir`
    setting. A hub takes the aggregator's folder, and a site a worker's. Each method validates
    everything before it writes. In the methods' arguments, `hosts` are the DNS names or IP
    addresses at which workers reach the aggregator, and `days` is how long a new certificate is
    valid.
    """

    def __init__(self, folder: str | Path) -> None:
        self._root = Path(folder).expanduser()
        self._home = self._root / "authority"
        self._aggregator = self._root / "aggregator"

    def add(
        self,
        *,
        job: str | None = None,
        federation: str | None = None,
        hosts: Sequence[str] = (),
        workers: Sequence[str] = (),
        admins: Sequence[str] = (),
        days: int = CERTIFICATE_DAYS,
    ) -> list[Path]:
        """Issue the TLS certificates that the aggregator, `workers` and `admins` do not have yet.

        Return the new folders. The first call also creates the certificate authority, and only that
        call needs the name of the `job`, or of the `federation` whose hub runs many jobs.
        """
        folders: dict[Path, Mapping[str, bytes]] = {}
        scope = None if job is None and federation is None else scope_for(job, federation)
        if scope and not self._home.exists():
            authority = Authority.create(job, federation=federation)
            folders[self._home] = {"ca.key": authority.key_pem, "ca.crt": authority.certificate_pem}
        else:
            authority = self._authority()
        if scope not in (None, authority.job):
            raise InputError(
                f"{self._root} holds the authority of {described(authority.job)}. "
                "Give each job or federation its own --folder."
            )
        if not (known := self._hosts()):
            folders[self._aggregator] = authority.issue_aggregator(hosts, days)
        elif new := [host for host in hosts if str(host_name(host).value) not in known]:
            raise InputError(
                f"The aggregator has its certificate already. To add a host to it, run "
                f"`sedna-like certs renew --host {printable(new[0], 80)}`."
            )
        clients = {self._worker(name): authority.issue_worker(name, days) for name in workers}
        clients |= {self._admin(name): authority.issue_admin(name, days) for name in admins}
        folders |= {at: files for at, files in clients.items() if not (at / "tls.crt").exists()}
        return self._save(folders)

    def renew(
        self,
        *,
        hosts: Sequence[str] = (),
        workers: Sequence[str] = (),
        admins: Sequence[str] = (),
        days: int = CERTIFICATE_DAYS,
    ) -> list[Path]:
        """Issue new TLS keys and certificates to `workers` and `admins`, or the aggregator.

        The aggregator's certificate is renewed if `hosts` (further addresses for it) are given, or
        if nobody is named. A site that has generated its own private key keeps that key.
        """
        authority = self._authority()
        self._certificates_of(workers, admins)
        folders = {
            self._worker(name): self._certify(self._request_of(name), days)
            if self._request_of(name).exists()
            else authority.issue_worker(name, days)
            for name in workers
        }
        folders |= {self._admin(name): authority.issue_admin(name, days) for name in admins}
        if hosts or not (workers or admins):
            files = authority.issue_aggregator([*self._hosts(), *hosts], days)
            # The folder is to be whole, also if the last one was moved to the aggregator's machine.
            if revoked := self._revoked(authority):
                files["ca.crl"] = authority.revoke(revoked)
            folders[self._aggregator] = files
        return self._save(folders)

    @staticmethod
    def request(
        tls_dir: str | Path, *, job: str | None = None, federation: str | None = None, name: str
    ) -> str:
        """Write a site's certificate signing request to `tls_dir`, and return its key's hash.

        The site runs this itself. It writes tls.csr, and also a new tls.key if there is none.
        """
        folder = Path(tls_dir).expanduser()
        path = folder / "tls.key"
        if path.exists():
            key = _read_key(path)
            logger.warning("Keeping the key in %s. Delete it unless this site has made it.", path)
        else:
            key = new_key()
        request = request_for(scope_for(job, federation), name, key)
        try:
            if not path.exists():
                _write(path, pem_of_key(key))
            _write(folder / "tls.csr", request.public_bytes(Encoding.PEM))
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
        return key_hash_of(request)

    def sign(self, request: str | Path, *, days: int = CERTIFICATE_DAYS) -> SignedRequest:
        """Issue a TLS certificate for a site's certificate signing request, the file tls.csr.

        Signing the same request again renews the certificate.
        """
        path = Path(request).expanduser()
        files, asked = self._certify(path, days), _read_request(path)
        folder, key_hash = self._worker(name_of(asked)), key_hash_of(asked)
        with self._explained():
            # What is left of a revoked certificate must not overwrite the site's own key.
            if (left := folder / "tls.key").exists() and key_hash_of(_read_key(left)) != key_hash:
                left.unlink()
            _write(self._request_of(name_of(asked)), asked.public_bytes(Encoding.PEM))
        self._save({folder: files})
        return SignedRequest(folder, key_hash)

    def revoke(self, workers: Sequence[str] = (), admins: Sequence[str] = ()) -> Path:
        """Revoke all certificates of these holders, and return the path of the revocation list."""
        if not (workers or admins):
            raise InputError("Give the --worker or the --admin whose certificates to revoke.")
        authority = self._authority()
        numbers = [issued.serial_number for issued in self._certificates_of(workers, admins)]
        files = {"ca.crl": authority.revoke(self._revoked(authority) + numbers)}
        self._save({self._home: files, self._aggregator: files})
        return self._aggregator / "ca.crl"

    def _worker(self, name: str) -> Path:
        return self._root / "workers" / name

    def _admin(self, name: str) -> Path:
        return self._root / "admins" / name

    def _request_of(self, name: str) -> Path:
        return self._home / "requests" / f"{name}.csr"

    def _certify(self, path: Path, days: int) -> dict[str, bytes]:
        """Sign a site's TLS certificate request at `path`, and return the files to send back.

        Raise `InputError` if the key in the request is revoked, belongs to another worker, or was
        generated by the certificate authority and not by the site. Also raise if the worker already
        has a certificate for another key.
        """
        authority, request = self._authority(), _read_request(path)
        files, name = authority.sign_request(request, days), name_of(request)
        revoked = self._revoked(authority)
        revoke = f"run `sedna-like certs revoke --worker {name}`"
        for issued in self._issued():
            has_key = key_hash_of(issued) == key_hash_of(request)
            if issued.serial_number in revoked:
                if has_key:
                    raise InputError(f"The key in {path} is revoked. Have the site make a new one.")
            elif has_key and (name_of(issued) != name or is_admin(issued)):
                raise InputError(
                    f"The key in {path} is that of '{name_of(issued)}'. Have the site make its own."
                )
            elif has_key and not self._request_of(name).exists():
                raise InputError(
                    f"The key in {path} was made here, so it is not the site's secret. Have the "
                    f"site delete its tls.key and make a new request, and {revoke}."
                )
            elif name_of(issued) == name and not (has_key or is_admin(issued)):
                raise InputError(
                    f"Worker '{name}' has a certificate for another key. If {path} is really from "
                    f"that site, first {revoke}."
                )
        return files

    def _authority(self) -> Authority:
        if not self._home.exists():
            raise InputError(
                f"{self._root} holds no authority. Make one with `sedna-like certs --job JOB`, "
                "or give the --folder that has it."
            )
        with self._explained():
            certificate, key = ((self._home / name).read_bytes() for name in ("ca.crt", "ca.key"))
        return Authority.from_pem(certificate, key)

    def _issued(self) -> list[x509.Certificate]:
        paths = sorted(self._home.glob("issued/*.crt"))
        return [load_pem(path, x509.load_pem_x509_certificate) for path in paths]

    def _hosts(self) -> list[str]:
        return sorted({host for issued in self._issued() for host in hosts_of(issued)})

    def _certificates_of(
        self, workers: Sequence[str], admins: Sequence[str]
    ) -> list[x509.Certificate]:
        wanted = {("worker", name) for name in workers} | {("admin", name) for name in admins}
        found = [issued for issued in self._issued() if _holder_of(issued) in wanted]
        if unknown := wanted - set(map(_holder_of, found)):
            role, name = min(unknown)
            raise InputError(
                f"The authority in {self._root} has issued nothing to {role} "
                f"'{printable(name, 80)}'. Check the name against {self._root / role}s."
            )
        return found

    def _revoked(self, authority: Authority) -> list[int]:
        listed = read_revocations(self._home / "ca.crl", [authority.certificate])
        return [entry.serial_number for entry in listed or ()]

    def _save(self, folders: Mapping[Path, Mapping[str, bytes]]) -> list[Path]:
        with self._explained():
            for folder, files in folders.items():
                # Recorded in issued/ first, so that every certificate can be revoked.
                if pem := files.get("tls.crt"):
                    number = x509.load_pem_x509_certificate(pem).serial_number
                    _write(self._home / "issued" / f"{number:x}.crt", pem)
                # tls.crt goes last, because it marks a folder as whole.
                for name in sorted(files, key=lambda name: name == "tls.crt"):
                    _write(folder / name, files[name])
        return list(folders)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"Cannot use {error.filename or self._root}: {error.strerror}. "
                "Give a --folder that is whole, and that this user can write."
            ) from error


def _holder_of(certificate: x509.Certificate) -> tuple[str, str]:
    return "admin" if is_admin(certificate) else "worker", name_of(certificate)


def _read_key(path: Path) -> Any:
    return load_pem(path, lambda pem: load_pem_private_key(pem, None))


def _read_request(path: Path) -> x509.CertificateSigningRequest:
    remedy = "Give the tls.csr that `sedna-like certs request` wrote."
    try:
        request = x509.load_pem_x509_csr(path.read_bytes())
        request.public_key()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {remedy}") from error
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion) as error:
        raise InputError(f"{path} is not a signing request in PEM form. {remedy}") from error
    return request


def _write(path: Path, content: bytes) -> None:
    """Write `path` atomically, as a file that only its owner can read."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_file(path, [content], mode=0o600)
