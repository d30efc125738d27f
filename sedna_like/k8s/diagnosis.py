"""Find out why the pod of an aggregator or a worker does not run, from its status and events."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

import msgspec

from sedna_like.k8s.manifests import DISRUPTED_STATUSES
from sedna_like.k8s.names import SITE_LABEL
from sedna_like.k8s.objects import Object, condition_of, is_terminating, own_containers
from sedna_like.monitoring import ExitRecord

# Longer than an aggregator waits for its store, so that a crash loop does not look like health.
RECOVERY = timedelta(seconds=30)
# Longer than a pod takes to stop, on a node that can be reached.
TERMINATION = timedelta(minutes=1)

_CHOWN = "The stateClaim's folder must belong to the pod's user: `chown 65532` it on its node."
_STARTING = ("ContainerCreating", "PodInitializing")


@dataclass(frozen=True)
class Problem:
    """Why a job or its pod does not run, as the reason and message of a Kubernetes condition."""

    reason: str
    message: str


@dataclass(frozen=True)
class Workload:
    """The Kubernetes Job of the aggregator or of one worker, with its pods, oldest first."""

    job: Object
    pods: list[Object]

    @property
    def name(self) -> str:
        return str(self.job["metadata"]["name"])

    @property
    def site(self) -> str | None:
        return self.job["metadata"]["labels"].get(SITE_LABEL)  # type: ignore[no-any-return]

    @property
    def title(self) -> str:
        return f"Site '{self.site}'" if self.site else "The aggregator"

    @property
    def has_succeeded(self) -> bool:
        return condition_of(self.job, "Complete") is not None

    @property
    def has_failed(self) -> bool:
        # The Job ignores every kill, so those for lack of memory are counted here.
        starved = [_is_out_of_memory(pod) for pod in self.pods]
        is_spent = any(starved[-1:]) and sum(starved) > self.job["spec"]["backoffLimit"]
        return is_spent or condition_of(self.job, "Failed") is not None

    def newest(self, phase: str) -> Object | None:
        return next((pod for pod in reversed(self.pods) if pod["status"]["phase"] == phase), None)

    @property
    def final_round(self) -> int | None:
        ends = _ends(pod) if (pod := self.newest("Succeeded")) else []
        return next((o.round for end in ends if (o := _outcome(end)) and o.round is not None), None)


@dataclass(frozen=True)
class Diagnosis:
    """Finds out why an aggregator's or a worker's pod does not run, from its status and events."""

    exists: Callable[[str, str], bool]
    """A function that takes a Kubernetes kind and name, and returns whether that object exists."""
    events: Callable[[Object], list[Object]]
    """A function that returns the Kubernetes events about an object."""
    now: datetime

    def problem_of(self, member: Workload) -> Problem | None:
        if is_terminating(member.job):
            return self._stuck(member)
        if member.has_succeeded or member.newest("Succeeded"):
            return None
        if member.has_failed:
            return _failure(member) or _failed(member, _message(condition_of(member.job, "Failed")))
        if (running := member.newest("Running")) and not is_terminating(running):
            is_new = self.now - datetime.fromisoformat(running["status"]["startTime"]) < RECOVERY
            return _failure(member) if is_new else None
        return (
            self._stuck(member)
            or self._missing(member)
            or self._held_back(member)
            or _failure(member)
            or _deletion(member)
        )

    def _stuck(self, member: Workload) -> Problem | None:
        for pod in filter(is_terminating, member.pods):
            metadata, node = pod["metadata"], pod["spec"].get("nodeName")
            if self.now - datetime.fromisoformat(metadata["deletionTimestamp"]) > TERMINATION:
                return Problem(
                    "Terminating",
                    f"{member.title} waits for its old pod to stop, on the node '{node}', which "
                    "may be offline. If the node is gone for good, run "
                    f"`kubectl delete pod {metadata['name']} --force`.",
                )
        return None

    def _warning(self, about: Object) -> Object | None:
        """Return the latest event about an object if it is a warning, or else None.

        A warning that is followed by an ordinary Kubernetes event counts as resolved.
        """
        latest = max(self.events(about), key=_order_of, default=None)
        return latest if latest and latest["type"] == "Warning" else None

    def _missing(self, member: Workload) -> Problem | None:
        # Asked of the API server, because no kubelet reports on a pod that is not scheduled.
        for kind, name in _references(member.job["spec"]["template"]["spec"]):
            if not self.exists(kind, name):
                needs = f"needs the {kind} '{name}', which does not exist in this namespace"
                return Problem(f"Missing{kind}", f"{member.title} {needs}. Create it.")
        return None

    def _held_back(self, member: Workload) -> Problem | None:
        pod = member.newest("Pending")
        cause: Object | None
        if pod is None:
            # A quota, or Pod Security, refuses the pod itself.
            cause = self._warning(member.job)
        else:
            waiting = [each["state"].get("waiting") for each in _containers(pod)]
            cause = (
                condition_of(pod, "PodScheduled", "False")
                or next((w for w in waiting if w and w.get("reason") not in _STARTING), None)
                or self._warning(pod)
            )
        if cause is None:
            return None
        reason = cause.get("reason") or "Pending"
        return Problem(reason, f"{member.title} cannot start: {_message(cause) or reason}")


def _order_of(event: Object) -> tuple[str, bool]:
    """Return a key that sorts Kubernetes events by time, to the second.

    Within one second, warnings sort before normal events, so a warning is taken as resolved by a
    normal event of the same second. If the problem persists, Kubernetes repeats the warning later.
    """
    repeated = event.get("series", {}).get("lastObservedTime")
    moment = repeated or event.get("lastTimestamp") or event.get("eventTime") or ""
    return moment[:19], event["type"] != "Warning"


def _failure(member: Workload) -> Problem | None:
    if (pod := member.newest("Failed")) is None:
        return None
    end = next((end for end in _ends(pod) if end["exitCode"]), None)
    cause = _message(condition_of(pod, "DisruptionTarget"))
    if (
        end is None
        or cause
        or (end["exitCode"] in DISRUPTED_STATUSES and not _is_out_of_memory(pod))
    ):
        killed = f"It was stopped from outside, with exit status {end['exitCode']}." if end else ""
        return _disrupted(member, cause or _message(pod["status"]) or killed)
    if (outcome := _outcome(end)) and outcome.error:
        is_claim = outcome.error.startswith("--state-dir cannot be written")
        return _failed(member, f"{outcome.error} {_CHOWN}" if is_claim else outcome.error)
    last_line = _message(end).rpartition("\n")[2]
    return _failed(member, f"{end.get('reason')}, exit status {end['exitCode']}. {last_line}")


def _deletion(member: Workload) -> Problem | None:
    """Return a `Problem` if a Kubernetes Job's pod was evicted or deleted, or else None.

    A deleted pod leaves no status to read, so this is inferred from a Job that has started, but has
    no pod that is not being deleted.
    """
    has_started = "startTime" in member.job["status"] and not member.job["spec"].get("suspend")
    if has_started and all(map(is_terminating, member.pods)):
        causes = (_message(condition_of(pod, "DisruptionTarget")) for pod in member.pods)
        return _disrupted(member, next(filter(None, causes), "It was evicted or deleted."))
    return None


def _disrupted(member: Workload, cause: str) -> Problem:
    return Problem("Disrupted", f"{member.title} has lost a pod, and gets another. {cause}".strip())


def _failed(member: Workload, cause: str) -> Problem:
    reason = "WorkerFailed" if member.site else "AggregatorFailed"
    return Problem(reason, f"{member.title} has failed: {cause}".strip())


def _message(item: Object | None) -> str:
    return str((item or {}).get("message", "")).strip()


def _containers(pod: Object) -> list[Object]:
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]


def _ends(pod: Object) -> list[Object]:
    """Return the termination states of the pod's containers, leaving out its sidecars."""
    own = (each for each in _containers(pod) if each["name"] in own_containers(pod["spec"]))
    return [end for each in own if (end := each["state"].get("terminated"))]


def _is_out_of_memory(pod: Object) -> bool:
    return any(end["exitCode"] and end.get("reason") == "OOMKilled" for end in _ends(pod))


def _outcome(end: Object) -> ExitRecord | None:
    try:
        return msgspec.json.decode(_message(end), type=ExitRecord)
    except msgspec.DecodeError:
        return None


def _references(pod: Object) -> Iterator[tuple[str, str]]:
    """Yield (kind, name) for each ConfigMap, Secret and volume claim that a pod spec requires."""
    containers = [*pod.get("initContainers", []), *pod["containers"]]
    sources = [
        *pod["volumes"],
        *(source for each in containers for source in each.get("envFrom", [])),
        *(variable.get("valueFrom", {}) for each in containers for variable in each.get("env", [])),
    ]
    for source in sources:
        for key, (kind, name_key) in _REFERENCES.items():
            if key in source and not source[key].get("optional"):
                yield kind, source[key][name_key]


_REFERENCES = {
    "configMap": ("ConfigMap", "name"),
    "configMapKeyRef": ("ConfigMap", "name"),
    "configMapRef": ("ConfigMap", "name"),
    "persistentVolumeClaim": ("PersistentVolumeClaim", "claimName"),
    "secret": ("Secret", "secretName"),
    "secretKeyRef": ("Secret", "name"),
    "secretRef": ("Secret", "name"),
}
