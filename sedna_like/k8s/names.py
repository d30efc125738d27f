"""The names and labels of a job's Kubernetes objects."""

import hashlib

from sedna_like.k8s.resource import GROUP, FederatedJob

JOB_LABEL = f"{GROUP}/job"
SITE_LABEL = f"{GROUP}/site"
COMPONENT_LABEL = "app.kubernetes.io/component"

_LONGEST = 63


def aggregator_name(job: str) -> str:
    return f"{job}-aggregator"


def aggregator_host(job: FederatedJob) -> str:
    """Return the DNS name of the aggregator's Service.

    It ends in .svc, which clusters usually list in NO_PROXY.
    """
    name = aggregator_name(job.name)
    return f"{name}.{job.namespace}.svc" if job.namespace else name


def worker_name(job: str, site: str) -> str:
    name = f"{job}-worker-{site}"
    if len(name) <= _LONGEST:
        return name
    return f"{name[: _LONGEST - 9]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def authority_name(job: str) -> str:
    return f"{job}-authority"


def tls_name(holder: str) -> str:
    """Return the name of the TLS Secret of the aggregator or worker that is called `holder`."""
    return f"{holder}-tls"


def labels_of(job: str, component: str | None = None, site: str | None = None) -> dict[str, str]:
    labels = {JOB_LABEL: job, COMPONENT_LABEL: component, SITE_LABEL: site}
    return {key: value for key, value in labels.items() if value}
