"""The command `certs`, which issues, renews and revokes TLS certificates."""

from collections.abc import Sequence
from pathlib import Path

from cyclopts import App

from sedna_like.settings.peers import CERTIFICATE_DAYS

_FOLDER = "certs"

certs = App(name="certs")


@certs.default
def add(
    *,
    job: str | None = None,
    federation: str | None = None,
    host: tuple[str, ...] = (),
    worker: tuple[str, ...] = (),
    admin: tuple[str, ...] = (),
    folder: str = _FOLDER,
    days: int = CERTIFICATE_DAYS,
) -> None:
    """Make certificates for mutual TLS. A later run adds workers or admins, and replaces nothing.

    Args:
        job: The job's name. Needed only the first time.
        federation: In the place of a job, the name of a federation, whose certificates serve a hub
            and its sites for all jobs.
        host: The DNS names and addresses at which workers reach the aggregator.
        worker: The names of workers. Each gets a folder for its --tls-dir.
        admin: The names of a federation's admins, who may submit and stop jobs.
        folder: Where the job's authority and certificates are kept.
        days: How long the new certificates last.
    """
    from sedna_like.transport.certificate_folder import CertificateFolder

    add = CertificateFolder(folder).add
    _report(
        add(job=job, federation=federation, hosts=host, workers=worker, admins=admin, days=days)
    )


@certs.command
def renew(
    *,
    host: tuple[str, ...] = (),
    worker: tuple[str, ...] = (),
    admin: tuple[str, ...] = (),
    folder: str = _FOLDER,
    days: int = CERTIFICATE_DAYS,
) -> None:
    """Issue a new key and certificate to the aggregator, or to the workers and admins named.

    Args:
        host: DNS names and addresses to add to the aggregator's certificate.
        worker: The names of workers.
        admin: The names of a federation's admins.
        folder: Where the job's authority and certificates are kept.
        days: How long the new certificates last.
    """
    from sedna_like.transport.certificate_folder import CertificateFolder

    _report(CertificateFolder(folder).renew(hosts=host, workers=worker, admins=admin, days=days))


@certs.command
def request(
    *, job: str | None = None, federation: str | None = None, name: str, tls_dir: Path
) -> None:
    """At a site, make a private key that stays there, and a certificate signing request for it.

    Args:
        job: The job's name.
        federation: In the place of a job, the name of the hub's federation.
        name: The worker's name.
        tls_dir: The worker's folder. A tls.key that is there already is kept.
    """
    from sedna_like.transport.certificate_folder import CertificateFolder

    key_hash = CertificateFolder.request(tls_dir, job=job, federation=federation, name=name)
    print(f"Send {tls_dir / 'tls.csr'} to the job's owner, for `sedna-like certs sign`.")
    print(f"Tell the owner and the other sites this key's hash yourself: {key_hash}")


@certs.command
def sign(request: Path, *, folder: str = _FOLDER, days: int = CERTIFICATE_DAYS) -> None:
    """Sign a site's certificate request, so that the site's private key never has to leave it.

    Args:
        request: The site's tls.csr, from `sedna-like certs request`.
        folder: Where the job's authority and certificates are kept.
        days: How long the certificate lasts.
    """
    from sedna_like.transport.certificate_folder import CertificateFolder

    written, key_hash = CertificateFolder(folder).sign(request, days=days)
    print(f"Wrote {written}. The site adds its ca.crt and tls.crt to its --tls-dir.")
    print(f"First check with the site that its key's hash is {key_hash}")


@certs.command
def revoke(
    *, worker: tuple[str, ...] = (), admin: tuple[str, ...] = (), folder: str = _FOLDER
) -> None:
    """Revoke workers' or admins' certificates. The aggregator and the other workers keep running.

    Args:
        worker: The names of workers.
        admin: The names of a federation's admins.
        folder: Where the job's authority and certificates are kept.
    """
    from sedna_like.transport.certificate_folder import CertificateFolder

    written = CertificateFolder(folder).revoke(worker, admin)
    print(f"Wrote {written}. It takes effect once it is in the aggregator's --tls-dir.")


def _report(written: Sequence[Path]) -> None:
    for folder in written:
        is_authority = (folder / "ca.key").exists()
        use = "keep it private, as it can sign for anyone" if is_authority else "for --tls-dir"
        print(f"Wrote {folder} ({use}).")
    if not written:
        print("All of these exist. To replace one, see `sedna-like certs renew --help`.")
