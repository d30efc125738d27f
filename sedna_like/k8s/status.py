"""Compute a FederatedLearningJob's status from what has been observed in the cluster."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

from sedna_like.errors import printable
from sedna_like.federated.logic.rounds import quorum_of
from sedna_like.k8s.diagnosis import Diagnosis, Problem, Workload
from sedna_like.k8s.objects import Object, condition_of, is_terminating, timestamp
from sedna_like.k8s.progress import Progress
from sedna_like.k8s.resource import FederatedJob

Phase = Literal["Pending", "Running", "Succeeded", "Failed"]

MAX_MESSAGE_CHARACTERS = 1_000
GATHERING = timedelta(minutes=1)
"""How long a round may lack its quorum of workers before the job's status reports a problem.

The delay gives the workers' pods time to start.
"""
_NAMES_SHOWN = 10


@dataclass(frozen=True)
class StatusReport:
    """The phase, summary, problem and progress to write to a FederatedLearningJob's status."""

    phase: Phase
    summary: str
    problem: Problem | None = None
    round: int | None = None
    """The job's current round, or None if it cannot be known now."""
    connected: int = 0


def assess(
    job: FederatedJob,
    members: list[Workload],
    progress: Progress | None,
    diagnosis: Diagnosis,
    *,
    has_run: bool = False,
) -> StatusReport:
    """Work out the status to report for a job, from its pods and its aggregator's progress.

    `has_run` says that the job has already reached the phase Running with its current spec. The
    phase then stays Running while the aggregator restarts, instead of going back to Pending.
    """
    members = sorted(members, key=lambda member: (member.site is not None, member.site))
    staying = [member for member in members if not is_terminating(member.job)]
    aggregator = next((member for member in staying if member.site is None), None)
    if aggregator and aggregator.has_succeeded:
        summary = f"The model is in {_store(job)}."
        return StatusReport("Succeeded", summary, round=aggregator.final_round)
    failed = [member for member in staying if member.has_failed]
    if aggregator in failed or len(job.spec.sites) - len(failed) < quorum_of(job.settings):
        return StatusReport("Failed", "The job cannot go on.", _first_problem(failed, diagnosis))
    problem = _first_problem(members, diagnosis)
    if progress is None:
        if aggregator and condition_of(aggregator.newest("Running") or {}, "Ready"):
            return StatusReport(
                "Running", "The operator cannot read the aggregator's metrics.", problem
            )
        if has_run:
            return StatusReport("Running", "The aggregator is ending or being replaced.", problem)
        return StatusReport("Pending", "Waiting for the aggregator to start.", problem)
    summary = f"{progress.connected} of {len(job.spec.sites)} sites are connected."
    if awaited := sorted(name for name, is_awaited in progress.awaited.items() if is_awaited):
        summary += f" Waiting for {_listed(awaited)}."
    absent = [site.name for site in job.spec.sites if site.name not in progress.awaited]
    if absent and progress.awaited:
        summary += f" Yet to join: {_listed(absent)}."
    if progress.store_failing:
        message = f"The aggregator cannot use {_store(job)}. Its log says why."
        problem = problem or Problem("StoreFailing", message)
    if progress.below_quorum and diagnosis.now - progress.round_started > GATHERING:
        problem = problem or Problem("BelowQuorum", f"The round lacks its quorum. {summary}")
    return StatusReport("Running", summary, problem, progress.round, progress.connected)


def status_of(resource: Object, report: StatusReport, now: datetime) -> Object:
    generation = resource["metadata"]["generation"]
    before = resource.get("status", {})
    known = before.get("round", 0) if before.get("observedGeneration") == generation else 0
    usual = Problem(report.phase, report.summary)

    def condition(kind: str, holds: bool, cause: Problem) -> Object:
        unchanged = condition_of(resource, kind, str(holds)) or {}
        return {
            "type": kind,
            "status": str(holds),
            "reason": cause.reason,
            "message": printable(cause.message, MAX_MESSAGE_CHARACTERS),
            "lastTransitionTime": unchanged.get("lastTransitionTime", timestamp(now)),
            "observedGeneration": generation,
        }

    has_failed, nothing = report.phase == "Failed", Problem("AsExpected", "")
    return {
        "observedGeneration": generation,
        "phase": report.phase,
        # An aggregator that has restarted reports round 0 until it has read its store.
        "round": max(known, report.round or 0),
        "workers": f"{report.connected}/{len(resource['spec']['sites'])}",
        "conditions": [
            condition("Succeeded", report.phase == "Succeeded", usual),
            condition("Failed", has_failed, (report.problem or usual) if has_failed else nothing),
            condition("Degraded", report.problem is not None, report.problem or nothing),
        ],
    }


def _first_problem(members: list[Workload], diagnosis: Diagnosis) -> Problem | None:
    """Return why an aggregator's or a worker's pod does not run, or None if none has a problem.

    Only the first problem found in `members` is returned. Pods often fail for the same cause, and
    any other problem is reported once the first is fixed.
    """
    return next(filter(None, map(diagnosis.problem_of, members)), None)


def _store(job: FederatedJob) -> str:
    store = job.spec.store
    return f"{store.url.rstrip('/')}/{job.name}" if store.url else f"the claim '{store.claim}'"


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
