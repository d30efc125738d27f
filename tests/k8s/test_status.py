"""Statuses that only a real kubelet or scheduler would report."""

from datetime import UTC, datetime, timedelta

import pytest
from prometheus_client import generate_latest

from sedna_like.federated.cloud.progress import AggregatorMetrics
from sedna_like.k8s.diagnosis import Diagnosis, Workload
from sedna_like.k8s.objects import timestamp
from sedna_like.k8s.progress import Progress
from sedna_like.k8s.resource import FederatedJob
from sedna_like.k8s.status import StatusReport, assess, status_of
from tests.support.resources import resource

NOW = datetime(2030, 1, 1, tzinfo=UTC)
DIAGNOSIS = Diagnosis(lambda kind, name: True, lambda about: about.get("events", []), NOW)
LONG_AGO = timestamp(NOW - timedelta(minutes=5))


def member(*pods, site="a", ended=None):
    conditions = [{"type": ended, "status": "True", "message": "Out of tries"}]
    job = {
        "metadata": {"labels": {"sedna-like.io/site": site} if site else {}},
        "spec": {"backoffLimit": 1, "template": {"spec": {"containers": [], "volumes": []}}},
        "status": {"conditions": conditions} | ({"startTime": LONG_AGO} if pods else {}),
    }
    return Workload(job, list(pods))


def pod(phase, state=None, age=0, deleted=None, **status):
    """With a sidecar, which was cut short."""
    status |= {
        "initContainerStatuses": [{"name": "logs", "state": ended(143)}],
        "containerStatuses": [{"name": "worker", "state": state}] if state else [],
    }
    return {
        "metadata": {"name": "old"} | ({"deletionTimestamp": deleted} if deleted else {}),
        "spec": {
            "nodeName": "box",
            "initContainers": [{"name": "logs", "restartPolicy": "Always"}],
            "containers": [{"name": "worker"}],
        },
        "status": {"phase": phase, "startTime": timestamp(NOW - timedelta(seconds=age)), **status},
    }


def ended(status, **more):
    return {"terminated": {"exitCode": status, **more}}


def event(kind, reason, second):
    moment = timestamp(NOW - timedelta(minutes=1) + timedelta(seconds=second))
    return {"type": kind, "reason": reason, "message": "no such path", "lastTimestamp": moment}


def condition(kind, status, **more):
    return {"conditions": [{"type": kind, "status": status, **more}]}


KILLED = ended(137, reason="OOMKilled", message="one\nlast words\n")
LOST = "Disrupted: Site 'a' has lost a pod, and gets another."
CREATING = pod("Pending", {"waiting": {"reason": "ContainerCreating"}})
NO_NODE = condition("PodScheduled", "False", reason="Unschedulable", message="0/3 nodes")


@pytest.mark.parametrize(
    ("pods", "expected"),
    [
        ([pod("Pending", **NO_NODE)], "Unschedulable: Site 'a' cannot start: 0/3 nodes"),
        (
            [pod("Pending", {"waiting": {"reason": "ImagePullBackOff", "message": "no image"}})],
            "ImagePullBackOff: Site 'a' cannot start: no image",
        ),
        (
            [
                CREATING
                | {"events": [event("Normal", "Scheduled", 0), event("Warning", "FailedMount", 1)]}
            ],
            "FailedMount: Site 'a' cannot start: no such path",
        ),
        (
            [pod("Failed", KILLED), pod("Running", age=10)],
            "WorkerFailed: Site 'a' has failed: OOMKilled, exit status 137. last words",
        ),
        ([pod("Failed", KILLED), pod("Running", age=60)], None),
        (
            [
                CREATING
                | {"events": [event("Warning", "FailedMount", 0), event("Normal", "Pulling", 1)]}
            ],
            None,
        ),
        (
            [
                pod(
                    "Failed",
                    ended(1),
                    **condition("DisruptionTarget", "True", message="Low memory."),
                )
            ],
            f"{LOST} Low memory.",
        ),
        ([pod("Failed", ended(143), message="Too much in /tmp.")], f"{LOST} Too much in /tmp."),
        ([pod("Failed", ended(255))], f"{LOST} It was stopped from outside, with exit status 255."),
        ([pod("Running", deleted=timestamp(NOW))], f"{LOST} It was evicted or deleted."),
        (
            [pod("Failed", ended(1, message='{"error": "Its own."}'))],
            "WorkerFailed: Site 'a' has failed: Its own.",
        ),
        ([CREATING], None),
    ],
)
def test_a_pods_trouble_is_named(pods, expected):
    problem = DIAGNOSIS.problem_of(member(*pods))
    assert (problem and f"{problem.reason}: {problem.message}") == expected


@pytest.mark.parametrize(("optional", "reason"), [(False, "MissingSecret"), (True, None)])
def test_only_what_a_pod_cannot_do_without_is_missing(optional, reason):
    starting = member(CREATING)
    source = {"secretRef": {"name": "keys", "optional": optional}}
    starting.job["spec"]["template"]["spec"]["containers"] = [{"envFrom": [source]}]
    problem = Diagnosis(lambda kind, name: False, lambda about: [], NOW).problem_of(starting)
    assert (problem and problem.reason) == reason


@pytest.mark.parametrize(("below_quorum", "store_failing"), [(True, False), (False, True)])
def test_progress_is_what_the_aggregators_metrics_say(below_quorum, store_failing):
    metrics, awaited = AggregatorMetrics(), {"a": False, "b": True}
    metrics.round.set(4)
    metrics.round_started.set(NOW.timestamp())
    metrics.connected.set(1)
    metrics.show_awaited(awaited)
    metrics.below_quorum.set(below_quorum)
    metrics.store_failing.set(store_failing)
    progress = Progress.parse(generate_latest(metrics.registry).decode())
    assert progress == Progress(4, NOW, 1, awaited, below_quorum, store_failing)


@pytest.mark.parametrize(
    ("settings", "phase"),
    [({}, "Pending"), ({"quorum": 3}, "Failed"), ({"sampleSize": 2}, "Pending")],
)
def test_failed_sites_fail_the_job_only_when_no_quorum_is_left(settings, phase):
    job = FederatedJob.parse(resource("abc", aggregator=settings))
    report = assess(job, [member(site=None), member(ended="Failed")], None, DIAGNOSIS)
    assert (report.phase, report.problem.message) == (phase, "Site 'a' has failed: Out of tries")


@pytest.mark.parametrize(
    ("below_quorum", "store_failing", "reason", "message"),
    [
        (True, False, "BelowQuorum", "1 of 3 sites are connected. Waiting for b. Yet to join: c."),
        (False, True, "StoreFailing", "cannot use the claim 'store'"),
    ],
)
def test_what_only_the_aggregator_knows_is_named(below_quorum, store_failing, reason, message):
    progress = Progress(
        4, NOW - timedelta(minutes=2), 1, {"a": False, "b": True}, below_quorum, store_failing
    )
    report = assess(FederatedJob.parse(resource("abc")), [], progress, DIAGNOSIS)
    assert (report.phase, report.round, report.problem.reason) == ("Running", 4, reason)
    assert message in report.problem.message


def test_a_job_whose_workers_are_still_starting_is_not_degraded():
    progress = Progress(0, NOW - timedelta(seconds=20), 0, {}, True, False)
    assert assess(FederatedJob.parse(resource()), [], progress, DIAGNOSIS).problem is None


def test_kills_for_lack_of_memory_use_up_the_backoff_limit_and_no_others_do():
    starved, killed = pod("Failed", KILLED), pod("Failed", ended(137))
    assert member(starved, starved).has_failed
    assert not member(killed, killed, starved).has_failed
    assert not member(starved, starved, pod("Running")).has_failed


@pytest.mark.parametrize(("end", "phase"), [(None, "Running"), ("Complete", "Succeeded")])
def test_a_site_that_is_stuck_on_an_offline_node_does_not_hide_the_rest(end, phase):
    stuck = member(pod("Running", deleted=LONG_AGO), ended="Failed")
    stuck.job["metadata"]["deletionTimestamp"] = LONG_AGO
    members = [member(pod("Running", age=60), site=None, ended=end), stuck]
    progress = Progress(4, NOW, 1, {"b": True}, False, False)
    report = assess(FederatedJob.parse(resource()), members, progress, DIAGNOSIS)
    assert report.phase == phase
    assert (
        end or "Site 'a' waits for its old pod to stop, on the node 'box'" in report.problem.message
    )


def test_a_job_whose_aggregator_has_just_exited_is_still_running():
    members, job = [member(pod("Succeeded", ended(0)), site=None)], FederatedJob.parse(resource())
    report = assess(job, members, None, DIAGNOSIS, has_run=True)
    assert (report.phase, report.problem) == ("Running", None)


def test_the_status_is_steady_across_a_restart():
    given = resource()
    given["metadata"]["generation"] = 1
    given["status"] = status_of(given, StatusReport("Running", "", round=4), NOW)
    later = NOW + timedelta(hours=1)
    assert status_of(given, StatusReport("Running", "", round=0), later) == given["status"]
