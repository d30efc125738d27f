"""Build the Secrets, NetworkPolicy, Service and Jobs that run a FederatedLearningJob."""

import base64
import hashlib

from sedna_like.errors import InputError
from sedna_like.k8s.images import Images
from sedna_like.k8s.keys import Files, Keys
from sedna_like.k8s.names import aggregator_name, labels_of, tls_name, worker_name
from sedna_like.k8s.objects import Object, overlay, own_containers
from sedna_like.k8s.pods import (
    GRPC_PORT,
    METRICS_PORT,
    STOPPED_STATUS,
    aggregator_pod,
    worker_pod,
)
from sedna_like.k8s.resource import GROUP, FederatedJob
from sedna_like.settings.address import Address

# The exit statuses after SIGKILL, after SIGTERM, and from containerd after a power cut. The
# operator counts the kills that were for lack of memory, which a Job cannot tell from other kills.
DISRUPTED_STATUSES = [137, STOPPED_STATUS, 255]
METRICS_LABEL = {f"{GROUP}/metrics": "allowed"}
"""The label of a namespace, such as that of Prometheus, whose pods may read jobs' metrics."""
_OPERATOR_LABELS = {
    "app.kubernetes.io/name": "sedna-like",
    "app.kubernetes.io/component": "operator",
}


def manifests(
    job: FederatedJob, keys: Keys, images: Images, operator_namespace: str | None = None
) -> list[Object]:
    """Return the Kubernetes objects that run `job`, in the order in which to apply them.

    The same arguments always give the same objects.
    """
    pods = {aggregator_name(job.name): aggregator_pod(job, images)}
    for site in job.spec.sites:
        if not site.external:
            pods[worker_name(job.name, site.name)] = worker_pod(job, site, images)
    return [
        *(_secret(job, name, files) for name, files in keys.items()),
        _network_policy(job, operator_namespace),
        _service(job),
        *(_job(job, name, pod, keys[tls_name(name)]) for name, pod in pods.items()),
    ]


def _object(job: FederatedJob, api_version: str, kind: str, name: str) -> Object:
    namespace = {"namespace": job.namespace} if job.namespace else {}
    metadata = {"name": name, **namespace, "labels": labels_of(job.name)}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata}


def _secret(job: FederatedJob, name: str, files: Files) -> Object:
    data = {file: base64.b64encode(content).decode() for file, content in files.items()}
    return _object(job, "v1", "Secret", name) | {"type": "kubernetes.io/tls", "data": data}


def _network_policy(job: FederatedJob, operator_namespace: str | None) -> Object:
    """Return the NetworkPolicy that limits who may reach a job's gRPC and Prometheus ports.

    The Prometheus metrics show the sites' names and the model's scores without TLS, so only the
    operator and the namespaces that carry `METRICS_LABEL` may read them.
    """
    scrapers: list[Object] = [{"namespaceSelector": {"matchLabels": METRICS_LABEL}}]
    if operator_namespace:
        namespace = {"matchLabels": {"kubernetes.io/metadata.name": operator_namespace}}
        pods = {"matchLabels": _OPERATOR_LABELS}
        scrapers.append({"namespaceSelector": namespace, "podSelector": pods})
    training: Object = {"ports": [{"port": GRPC_PORT}]}
    if job.spec.outside is None:
        training["from"] = [{"podSelector": {"matchLabels": labels_of(job.name, "worker")}}]
    spec = {
        "podSelector": {"matchLabels": labels_of(job.name)},
        "policyTypes": ["Ingress"],
        "ingress": [training, {"ports": [{"port": METRICS_PORT}], "from": scrapers}],
    }
    return _object(job, "networking.k8s.io/v1", "NetworkPolicy", job.name) | {"spec": spec}


def _service(job: FederatedJob) -> Object:
    # Never the metrics port, which has no TLS and would be published along with this one.
    ports: list[Object] = [{"name": "tls", "port": GRPC_PORT, "targetPort": "grpc"}]
    kind = "ClusterIP"
    if outside := job.spec.outside:
        kind, port = outside.service_type, Address.parse(outside.address).port
        if kind == "NodePort":
            ports[0]["nodePort"] = port
        elif kind == "LoadBalancer" and port != GRPC_PORT:
            ports.append({"name": "tls-outside", "port": port, "targetPort": "grpc"})
    spec = {"type": kind, "selector": labels_of(job.name, "aggregator"), "ports": ports}
    return _object(job, "v1", "Service", aggregator_name(job.name)) | {"spec": spec}


def _job(job: FederatedJob, name: str, pod: Object, keys: Files) -> Object:
    # A process reads its certificate once, so a new one must change the template.
    certificate = {f"{GROUP}/certificate": hashlib.sha256(keys["tls.crt"]).hexdigest()[:16]}
    spec = {
        "backoffLimit": job.spec.backoff_limit,
        "podFailurePolicy": {"rules": _failure_rules(own_containers(pod["spec"]))},
        "template": overlay({"metadata": {"annotations": certificate}}, pod),
    }
    labelled = {"metadata": {"labels": pod["metadata"]["labels"]}, "spec": spec}
    return overlay(_object(job, "batch/v1", "Job", name), labelled)


def _failure_rules(containers: list[str]) -> list[Object]:
    """Return the podFailurePolicy rules that decide which pod failures count against a Job.

    Only the program's own failures count towards the Kubernetes Job's backoff limit. A pod that was
    evicted or killed from outside does not. The first matching rule decides.
    """

    def on_exit(action: str, container: str, operator: str, statuses: list[int]) -> Object:
        match = {"containerName": container, "operator": operator, "values": statuses}
        return {"action": action, "onExitCodes": match}

    def ignore(condition: str, *statuses: str) -> Object:
        matches = [{"type": condition, "status": status} for status in statuses]
        return {"action": "Ignore", "onPodConditions": matches}

    return [
        ignore("DisruptionTarget", "True"),
        on_exit("FailJob", containers[-1], "In", [InputError.exit_code]),
        *(on_exit("Count", name, "NotIn", DISRUPTED_STATUSES) for name in containers),
        # All the rest, such as a pod that was deleted before it ran.
        ignore("PodScheduled", "True", "False"),
    ]
