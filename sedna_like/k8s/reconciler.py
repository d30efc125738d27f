"""Keep one FederatedLearningJob's Kubernetes objects and status in line with its spec."""

import logging
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from functools import cache

from sedna_like.errors import InputError
from sedna_like.k8s.api import MANAGER, Api, ApiRefusedError
from sedna_like.k8s.children import NameTakenError, apply_children, batch_jobs_of
from sedna_like.k8s.diagnosis import Diagnosis, Problem, Workload
from sedna_like.k8s.images import Images
from sedna_like.k8s.names import JOB_LABEL
from sedna_like.k8s.objects import Object, condition_of, has_ended, is_terminating, timestamp
from sedna_like.k8s.progress import read_progress
from sedna_like.k8s.resource import API_VERSION, KIND, FederatedJob
from sedna_like.k8s.status import StatusReport, assess, status_of

logger = logging.getLogger(__name__)

RESYNC = timedelta(minutes=1)
FAREWELL = timedelta(minutes=5)
"""How long the operator lets workers' pods keep running after the aggregator has succeeded.

They need this time to save the final model and exit. Those that still run are then deleted.
"""


class Reconciler:
    """Keeps one FederatedLearningJob's Kubernetes objects and status in line with its spec.

    Its in-memory state serves only to avoid API requests, so the operator may restart at any time.
    """

    def __init__(self, api: Api, name: str, uid: str, images: Images) -> None:
        self.is_deleted = False
        self._api = api
        self._name = name
        self._uid = uid
        self._images = images
        self._applied: object = None
        self._is_stopping = False
        self._resync_at = datetime.now(UTC)

    def reconcile(self) -> bool:
        """Bring the job's Kubernetes objects in line with its spec, and update its status, once.

        Return True if the job is still active, so that the next call should come soon.
        """
        resource = self._api.get(KIND, self._name)
        # A successor of the same name has its own reconciler, and two would both make keys.
        if resource is None or resource["metadata"]["uid"] != self._uid or is_terminating(resource):
            self.is_deleted = True
            return False
        now = datetime.now(UTC)
        if succeeded := _current(resource, "Succeeded"):
            if now - datetime.fromisoformat(succeeded["lastTransitionTime"]) > FAREWELL:
                self._dismiss_stragglers(resource)
            return False
        try:
            report = self._run(resource, now)
        except NameTakenError as error:
            report = _not_applied("NameTaken", error)
        except InputError as error:
            report = _not_applied("InvalidSpec", error)
        except ApiRefusedError as error:
            report = _not_applied("Refused", error)
        self._publish(resource, report, now)
        # A job that has only now failed still has pods to stop.
        return self._is_stopping or not (report.phase == "Failed" and _current(resource, "Failed"))

    def _run(self, resource: Object, now: datetime) -> StatusReport:
        job = FederatedJob.parse(resource)
        members = self._members(resource)
        # The rest of a failed job would hold its nodes for a day, waiting for what has failed.
        has_failed = _current(resource, "Failed") is not None
        stopped = self._stop(members) if has_failed else set()
        self._is_stopping = has_failed and len(stopped) < len(members)

        def situation() -> object:
            return resource["metadata"]["generation"], stopped, {each.name for each in members}

        if situation() != self._applied or now >= self._resync_at:
            self._applied = None
            outdated = apply_children(self._api, resource, job, self._images, suspended=stopped)
            members = self._members(resource)
            if outdated <= {member.name for member in members}:
                self._applied, self._resync_at = situation(), now + RESYNC
        aggregators = (
            each for each in members if each.site is None and not is_terminating(each.job)
        )
        pod = next((member.newest("Running") for member in aggregators), None)
        progress = read_progress(self._api, pod) if pod else None
        diagnosis = Diagnosis(cache(self._exists), self._events, now)
        status = resource.get("status", {})
        is_current = status.get("observedGeneration") == resource["metadata"]["generation"]
        has_run = is_current and status["phase"] == "Running"
        return assess(job, members, progress, diagnosis, has_run=has_run)

    def _members(self, resource: Object) -> list[Workload]:
        batch_jobs = batch_jobs_of(self._api, resource).values()
        pods = self._api.find("Pod", labelSelector=f"{JOB_LABEL}={self._name}")
        by_owner = defaultdict(list)
        for pod in sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"]):
            for owner in pod["metadata"].get("ownerReferences", []):
                by_owner[owner["uid"]].append(pod)
        return [Workload(job, by_owner[job["metadata"]["uid"]]) for job in batch_jobs]

    def _stop(self, members: list[Workload]) -> set[str]:
        """Stop a failed job's running pods. Return the names of the Jobs with no running pod.

        The pods are stopped by setting `activeDeadlineSeconds`, which keeps them and their logs.
        Only the returned Kubernetes Jobs may be suspended, since suspending deletes running pods.
        """
        running = {member.name: member.newest("Running") for member in members}
        for pod in filter(None, running.values()):
            if pod["spec"].get("activeDeadlineSeconds") != 1:
                subject = {key: pod["metadata"][key] for key in ("name", "uid")}
                head = {"apiVersion": "v1", "kind": "Pod", "metadata": subject}
                self._api.apply(head | {"spec": {"activeDeadlineSeconds": 1}})
        return {name for name, pod in running.items() if pod is None}

    def _exists(self, kind: str, name: str) -> bool:
        return self._api.get(kind, name, metadata_only=True) is not None

    def _events(self, about: Object) -> list[Object]:
        uid = about["metadata"]["uid"]
        return self._api.find("Event", fieldSelector=f"involvedObject.uid={uid}")

    def _dismiss_stragglers(self, resource: Object) -> None:
        """Delete the Kubernetes Jobs of workers that still run after the aggregator has ended."""
        for name, batch_job in batch_jobs_of(self._api, resource).items():
            if not (has_ended(batch_job) or is_terminating(batch_job)):
                self._api.delete("Job", name)

    def _publish(self, resource: Object, report: StatusReport, now: datetime) -> None:
        before, status = resource.get("status", {}), status_of(resource, report, now)
        if status == before:
            return
        subject = {key: resource["metadata"][key] for key in ("name", "namespace", "uid")}
        head = {"apiVersion": API_VERSION, "kind": KIND}
        self._api.apply(head | {"metadata": subject, "status": status}, "status")
        succeeded, _, degraded = status["conditions"]
        known = condition_of(resource, "Degraded") or {}
        if report.problem and degraded["message"] != known.get("message"):
            self._tell(head | subject, "Warning", degraded, now)
        if report.phase != before.get("phase"):
            self._tell(
                head | subject, "Warning" if report.phase == "Failed" else "Normal", succeeded, now
            )

    def _tell(self, subject: Object, kind: str, condition: Object, now: datetime) -> None:
        reason, message = condition["reason"], condition["message"]
        level = logging.WARNING if kind == "Warning" else logging.INFO
        logger.log(level, "%s/%s: %s. %s", subject["namespace"], self._name, reason, message)
        self._api.create(
            {
                "apiVersion": "v1",
                "kind": "Event",
                "metadata": {"generateName": f"{self._name}-"},
                "involvedObject": subject,
                "source": {"component": MANAGER},
                "type": kind,
                "reason": reason,
                "message": message,
                "count": 1,
                "firstTimestamp": timestamp(now),
                "lastTimestamp": timestamp(now),
            }
        )


def _current(resource: Object, kind: str) -> Object | None:
    """Return the FederatedLearningJob's status condition of type `kind`, such as "Failed", or None.

    The condition is returned only if it is true and was written for the latest version of the spec.
    """
    condition = condition_of(resource, kind)
    generation = resource["metadata"]["generation"]
    return condition if condition and condition["observedGeneration"] == generation else None


def _not_applied(reason: str, error: Exception) -> StatusReport:
    return StatusReport("Pending", "The spec cannot be applied.", Problem(reason, str(error)))
