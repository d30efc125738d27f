"""Issue the TLS keys and certificates of a job on Kubernetes, reusing those still usable."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from ipaddress import ip_address

from cryptography import x509

from sedna_like.errors import InputError
from sedna_like.k8s.names import (
    aggregator_host,
    aggregator_name,
    authority_name,
    tls_name,
    worker_name,
)
from sedna_like.k8s.resource import FederatedJob
from sedna_like.settings.address import Address
from sedna_like.transport.certificates import Authority

Files = dict[str, bytes]
Keys = dict[str, Files]
"""A job's TLS keys and certificates: the files of each Kubernetes Secret, by the Secret's name."""


def issue_keys(
    job: FederatedJob, existing: Callable[[str], Files] = lambda _: {}, removed: Sequence[str] = ()
) -> Keys:
    """Return the TLS keys and certificates for each of a job's Secrets, issuing any it lacks.

    `existing` maps a Secret's name to the files that it holds now, which are reused if still
    usable. The certificates of the sites named in `removed` are revoked.
    """
    kept = existing(authority_name(job.name))
    authority, revoked = _authority(job, kept), _revoked_by(kept)

    def is_current(files: Files) -> bool:
        return files.get("ca.crt") == authority.certificate_pem and _serial(files) not in revoked

    former = (existing(tls_name(worker_name(job.name, site))) for site in removed)
    if newly := {_serial(files) for files in former if is_current(files)}:
        kept = {"ca.crl": authority.revoke(revoked | newly)}
    revocations = {"ca.crl": kept["ca.crl"]} if "ca.crl" in kept else {}
    own = {"tls.crt": authority.certificate_pem, "tls.key": authority.key_pem}
    keys = {authority_name(job.name): own | revocations}
    hosts = _hosts(job)
    files = existing(name := tls_name(aggregator_name(job.name)))
    fits = is_current(files) and _covers(files["tls.crt"], hosts)
    keys[name] = (files if fits else authority.issue_aggregator(hosts)) | revocations
    for site in job.spec.sites:
        files = existing(name := tls_name(worker_name(job.name, site.name)))
        keys[name] = files if is_current(files) else authority.issue_worker(site.name)
    return keys


def _authority(job: FederatedJob, files: Files) -> Authority:
    if not files:
        return Authority.create(job.name)
    try:
        return Authority.from_pem(files.get("tls.crt", b""), files.get("tls.key", b""))
    except InputError as error:
        raise InputError(
            f"The Secret '{authority_name(job.name)}' does not hold the job's authority. "
            "Delete it, and every certificate is issued anew."
        ) from error


def _serial(files: Files) -> int:
    return x509.load_pem_x509_certificate(files["tls.crt"]).serial_number


def _revoked_by(authority: Files) -> set[int]:
    listed = x509.load_pem_x509_crl(authority["ca.crl"]) if "ca.crl" in authority else ()
    return {entry.serial_number for entry in listed}


def _hosts(job: FederatedJob) -> list[str]:
    """Return the host names that the aggregator's certificate must cover, in normalised form."""
    hosts = [aggregator_name(job.name), aggregator_host(job)]
    if job.spec.outside:
        host = Address.parse(job.spec.outside.address).host.lower()
        with suppress(ValueError):
            host = str(ip_address(host))
        hosts.append(host)
    return hosts


def _covers(certificate_pem: bytes, hosts: list[str]) -> bool:
    extensions = x509.load_pem_x509_certificate(certificate_pem).extensions
    names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    return set(hosts) <= {str(name.value) for name in names}
