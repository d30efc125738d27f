"""Build the Kubernetes pod templates of the aggregator and of a worker."""

from sedna_like.errors import InputError
from sedna_like.k8s.images import Images
from sedna_like.k8s.names import aggregator_host, aggregator_name, labels_of, tls_name, worker_name
from sedna_like.k8s.objects import Object, overlay
from sedna_like.k8s.resource import FederatedJob, Pod, Site, settings_in

GRPC_PORT = 7363
METRICS_PORT = 7364

STOPPED_STATUS = 143
"""The exit status of an aggregator or a worker that was asked to stop, such as by SIGTERM.

Its Kubernetes Job does not count this status as a failure.
"""

_USER = {
    "runAsUser": 65532,
    "runAsGroup": 65532,
    "fsGroup": 65532,
    "fsGroupChangePolicy": "OnRootMismatch",
}
_RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
}
_REQUESTS = {"aggregator": ("250m", "512Mi"), "worker": ("500m", "1Gi")}
_OTHER_REQUESTS = ("100m", "128Mi")
# On the metrics port, because the kubelet's gRPC probe cannot speak TLS.
_PROBE = {"httpGet": {"path": "/metrics", "port": "metrics"}, "timeoutSeconds": 5}


def aggregator_pod(job: FederatedJob, images: Images) -> Object:
    section, store = job.spec.aggregator, job.spec.store
    flags = {
        "store": store.url or "/store",
        "listen": _on_own_address(GRPC_PORT),
        "workers": len(job.spec.sites),
        "hyperparameters": section.hyperparameter_schedule,
    }
    variables = {"AWS_ENDPOINT_URL": store.endpoint, "AWS_REGION": store.region}
    container: Object = {
        "name": "aggregator",
        "args": [
            *_arguments(job, "aggregator", flags | settings_in(section)),
            *_pairs("--strategy-param", section.strategy_params),
            *_pairs("--param", section.hyperparameters),
        ],
        "env": [
            {"name": name, "value": _text(value)} for name, value in variables.items() if value
        ],
        "ports": [{"name": "grpc", "containerPort": GRPC_PORT}],
        # The port opens only after initialModel has been read.
        "startupProbe": _PROBE | {"periodSeconds": 2, "failureThreshold": 900},
        "livenessProbe": _PROBE | {"failureThreshold": 12},
    }
    if store.credentials_secret:
        container["envFrom"] = [{"secretRef": {"name": store.credentials_secret}}]
    claims = {"store": store.claim, "state": section.state_claim}
    volumes = {name: _claim(claim) for name, claim in claims.items() if claim}
    ours = _pod(aggregator_name(job.name), section, container, volumes, images)
    ours["metadata"] = {"labels": labels_of(job.name, "aggregator")}
    if store.service_account:
        ours["spec"]["serviceAccountName"] = store.service_account
    # Only Keras can read a .keras file's weights, and a stored version may be one by any name.
    model = settings_in(section).get("initial_model")
    needs_keras = model and not model.endswith(".safetensors")
    image = images.worker_image if needs_keras else images.aggregator_image
    return _finished(ours, section.template, section.image or image)


def worker_pod(job: FederatedJob, site: Site, images: Images) -> Object:
    outside = job.spec.outside if site.use_outside_address else None
    # An analysis's settings are its hyperparameters, and each site must give the aggregator's.
    analysis = job.settings.analysis
    hyperparameters = (
        job.spec.aggregator.hyperparameters if analysis else {}
    ) | site.hyperparameters
    flags = {
        "name": site.name,
        "aggregator": outside.address if outside else f"{aggregator_host(job)}:{GRPC_PORT}",
        "estimator": site.estimator,
        "analysis": analysis,
        "train_data": site.train_data or None,
        "valid_data": site.valid_data,
        "state_dir": "/state",
    }
    # No liveness probe: the user's code may hold the interpreter for as long as it likes.
    container = {
        "name": "worker",
        "args": [
            *_arguments(job, "worker", flags | settings_in(site)),
            *_pairs("--param", hyperparameters),
        ],
    }
    volumes = {"data": _claim(site.data_claim, readOnly=True), "state": _claim(site.state_claim)}
    ours = _pod(worker_name(job.name, site.name), site, container, volumes, images)
    ours["metadata"] = {"labels": labels_of(job.name, "worker", site.name)}
    if "errors" not in settings_in(site).get("disclose", ()):
        # The end of a worker's log can quote rows, and would reach the job's status.
        ours["spec"]["containers"][0]["terminationMessagePolicy"] = "File"
    # A site that is cut off goes on training. Evicted, it would have nowhere else to run.
    ours["spec"]["tolerations"] = [
        {"key": f"node.kubernetes.io/{taint}", "operator": "Exists", "effect": "NoExecute"}
        for taint in ("unreachable", "not-ready")
    ]
    if site.node:
        # Not nodeName, which skips the scheduler, and with it the binding of local volumes.
        ours["spec"]["nodeSelector"] = {"kubernetes.io/hostname": site.node}
    return _finished(ours, site.template, site.image or images.worker_image)


def _pod(
    name: str, section: Pod, container: Object, volumes: dict[str, Object], images: Images
) -> Object:
    """Return the part of a Kubernetes pod template that is common to aggregators and workers.

    `volumes` maps each volume's name to its source. A volume is mounted at "/" plus its name.
    """
    volumes = volumes | {
        "tls": {"secret": {"secretName": tls_name(name), "defaultMode": 0o440}},
        "tmp": {"emptyDir": {}},
    }
    shared: Object = {
        "command": ["sedna-like"],
        "env": [
            {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            {"name": "HOME", "value": "/tmp"},
            {"name": "SEDNA_LIKE_STOPPED_STATUS", "value": str(STOPPED_STATUS)},
        ],
        "ports": [{"name": "metrics", "containerPort": METRICS_PORT}],
        "readinessProbe": _PROBE | {"periodSeconds": 5, "failureThreshold": 6},
        # The log is the fallback for a process that ends without writing its --outcome-file.
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    if section.config_map:
        volumes["code"] = {"configMap": {"name": section.config_map}}
        shared["workingDir"] = "/code"
    shared["volumeMounts"] = [{"name": volume, "mountPath": f"/{volume}"} for volume in volumes]
    return {
        "spec": {
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            # A Service named sedna-like-x would set variables that we read as settings.
            "enableServiceLinks": False,
            "securityContext": {
                "runAsNonRoot": True,
                **({} if images.any_user else _USER),
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "containers": [overlay(shared, container)],
            "volumes": [{"name": volume, **source} for volume, source in volumes.items()],
        }
    }


def _finished(ours: Object, template: Object, image: str) -> Object:
    """Return the final pod template: the user's `template` merged over the generated one, `ours`.

    Each container gets defaults for its image, security context and resource requests.
    """
    pod = overlay(overlay(ours, template), {"metadata": ours["metadata"]})
    spec = pod["spec"]
    main, *others = spec["containers"]
    for other in others:
        if "image" not in other:
            raise InputError(
                f"The container {other['name']!r} in a pod template has no image. "
                f"To change the main container, name it {main['name']!r}."
            )
    if others:
        # An ordinary sidecar would keep the pod, and so the job, from ever ending.
        sidecars = [other | {"restartPolicy": "Always"} for other in others]
        spec["initContainers"] = [*spec.get("initContainers", []), *sidecars]
        spec["containers"] = [main]
    for kind in ("containers", "initContainers"):
        if kind in spec:
            spec[kind] = [_with_defaults(container, image) for container in spec[kind]]
    return pod


def _with_defaults(container: Object, image: str) -> Object:
    empty: Object = {"requests": {}, "limits": {}}
    defaults = {"image": image, "securityContext": _RESTRICTED, "resources": empty}
    container = overlay(defaults, container)
    resources = container["resources"]
    amounts = zip(("cpu", "memory"), _REQUESTS.get(container["name"], _OTHER_REQUESTS), strict=True)
    # Kubernetes takes a lone limit as the request, and would refuse a request above it.
    requests = {kind: resources["limits"].get(kind, amount) for kind, amount in amounts}
    return container | {"resources": overlay({"requests": requests}, resources)}


def _claim(name: str | None, **options: bool) -> Object:
    return {"persistentVolumeClaim": {"claimName": name, **options}} if name else {"emptyDir": {}}


class _Expanded(str):
    """A string that marks a pod's argument as exempt from the escaping of "$".

    Kubernetes then replaces each $(VARIABLE) in it with that environment variable's value.
    """


def _on_own_address(port: int) -> _Expanded:
    # With the brackets, this serves for either family of address.
    return _Expanded(f"[$(POD_IP)]:{port}")


def _text(value: object) -> str:
    """Return `value` as a pod's argument, escaped so that the kubelet expands no $(NAME) in it."""
    return str(value) if isinstance(value, _Expanded) else str(value).replace("$", "$$")


def _arguments(job: FederatedJob, command: str, own: Object) -> list[str]:
    flags = {
        "job": job.name,
        **own,
        "tls_dir": "/tls",
        "metrics_listen": _on_own_address(METRICS_PORT),
        "log_format": job.spec.log_format,
        "outcome_file": "/dev/termination-log",
    }
    given = {name.replace("_", "-"): value for name, value in flags.items() if value is not None}
    return [command, *(token for name, value in given.items() for token in _flag(name, value))]


def _flag(name: str, value: object) -> list[str]:
    if isinstance(value, list):  # of a fixed length, such as a height and a width
        return [f"--{name}", *map(_text, value)]
    return [f"--{name}={_text(each)}" for each in (value if isinstance(value, tuple) else [value])]


def _pairs(flag: str, values: Object) -> list[str]:
    # Sorted, so that the order in which the API server returns them restarts no pod.
    return [f"{flag}={key}={_text(repr(value))}" for key, value in sorted(values.items())]
