"""A read-only view of a hub's sites and jobs, with what each waits for and what to do next.

`jobs list`, `jobs show` and the console all print this view, so its wording is written only here.
Text that comes from a site has had its control characters escaped, but is not safe as markup.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal

State = Literal["waiting", "running", "finished", "stopped", "failed"]
"""A job's state. It is "waiting" until enough sites have approved it."""

Decision = Literal[
    "not seen", "pending", "refused", "approved", "running", "finished", "failed", "withdrawn"
]
"""A job's state at one site. It is "not seen" until the site has reported on the job."""

READY: tuple[Decision, ...] = ("approved", "running", "finished")
EXPIRY_NOTICE = timedelta(days=30)
_START_SITE = "sedna-like site run"


@dataclass(frozen=True, kw_only=True)
class DataSet:
    """A data set that a site offers to jobs."""

    name: str
    columns: tuple[str, ...]
    """The columns that a job may use. Empty for data without named columns, such as images."""
    has_budget: bool
    """Whether it has a privacy budget, of which a job must name its share as `epsilon`."""
    only_evaluates: bool


@dataclass(frozen=True, kw_only=True)
class SiteView:
    """A site that has connected to the hub at some time."""

    name: str
    is_online: bool
    version: str
    data: tuple[DataSet, ...]
    certificate_expires_at: datetime | None
    next_step: str
    """What someone must do about this site. Empty if nothing."""


@dataclass(frozen=True, kw_only=True)
class JobFacts:
    """What is known of a job from its submission, which never changes."""

    name: str
    digest: str
    """The SHA-256 of the whole job, which each site approves."""
    data: str
    estimator: str | None
    """The name of the estimator's class, or None for an analysis."""
    analysis: str | None
    sites: tuple[str, ...]
    rounds: int
    submitted_by: str
    """The name in the admin's certificate. Empty without TLS."""
    submitted_at: datetime


@dataclass(frozen=True, kw_only=True)
class Participant:
    """One site's part in a job that has not ended."""

    site: str
    is_online: bool
    state: Decision
    is_awaited: bool
    """Whether the job is waiting for this site now."""
    reason: str
    """Why the job waits for the site, or else what the site is doing."""
    next_step: str


@dataclass(frozen=True, kw_only=True)
class JobView(JobFacts):
    """A job as it stands."""

    state: State
    changed_at: datetime
    """When the job came into this state."""
    round: int | None
    """The last stored round, or None until the starting model or an analysis's result is stored."""
    summary: str
    """How the job stands, in a sentence or two."""
    next_step: str
    """What someone must do, or can do now. Empty while the job goes on by itself."""
    participants: tuple[Participant, ...]
    """Empty once the job has finished or been stopped."""


@dataclass(frozen=True, kw_only=True)
class HubView:
    """A hub's sites, by name, and its jobs, with the newest first."""

    federation: str
    """The federation's name in the hub's certificate. Empty without TLS."""
    version: str
    sites: tuple[SiteView, ...]
    jobs: tuple[JobView, ...]
    next_step: str
    """How to begin, if the hub has no site or no job. Otherwise empty."""


def hub_step(has_sites: bool, has_jobs: bool) -> str:
    if not has_sites:
        return f"No site has connected yet. At each site, run `{_START_SITE}`."
    return "" if has_jobs else "There is no job yet. Run `sedna-like jobs submit study.toml`."


def site_step(name: str, is_online: bool, expires_at: datetime | None) -> str:
    if expires_at and expires_at - datetime.now(UTC) < EXPIRY_NOTICE:
        return f"Renew its certificate with `sedna-like certs renew --worker {name}`."
    return "" if is_online else f"At {name}, start `{_START_SITE}`, and check its log."


def silence(cause: str | None) -> str | None:
    """Turn an aggregator's cause for awaiting a site, such as "disconnected", into a predicate."""
    if cause in ("working", "no answer yet"):
        return "is at work"
    return cause and f"has not answered ({cause})"


def participant(
    job: str, site: str, *, is_online: bool | None, state: Decision, said: str, awaited: str | None
) -> Participant:
    """Return a site's part in a job, in words.

    Args:
        is_online: None if the site has never connected.
        said: The site's own reason for its `state`, or what its worker is doing.
        awaited: Why the job's open round waits for the site, or None if it does not.
    """
    approve = f"`sedna-like site approve {job}`"
    without = "stop the job, and submit it under a new name without this site"
    reason, step = {
        "not seen": ("has not seen the job yet", ""),
        "pending": (
            "has not approved the job yet",
            f"At {site}, run `sedna-like site show {job}`, and then {approve}.",
        ),
        "refused": (
            "cannot run the job",
            f"Have {site} change its site.toml. Or stop the job, and submit a corrected one under "
            "a new name.",
        ),
        "approved": ("has approved the job, and has not started its worker yet", ""),
        "running": (awaited or "takes part in the job", ""),
        "finished": ("has the final model", ""),
        "failed": (
            "has a worker that failed",
            f"At {site}, read the job's log, fix the cause, and run {approve} again.",
        ),
        "withdrawn": ("has withdrawn", f"Ask {site} to run {approve} again. Or {without}."),
    }[state]
    reason += f": {said.rstrip('.')}" if said else ""
    if is_online is None:
        reason = "has never connected"
        step = f"At {site}, start `{_START_SITE}`. If that name is wrong, {without}."
    elif not is_online and state in ("not seen", "pending", "approved", "running"):
        reason, step = "is offline", site_step(site, False, None)
    return Participant(
        site=site,
        is_online=bool(is_online),
        state=state,
        is_awaited=awaited is not None,
        reason=reason,
        next_step=step,
    )


def waiting_summary(participants: Iterable[Participant]) -> str:
    """Return a sentence on the sites that a job waits for, which names at most five of them."""
    awaited = [f"{each.site}, which {each.reason}" for each in participants if each.is_awaited]
    rest = f"; and {len(awaited) - 5:,} more" if len(awaited) > 5 else ""
    return f"Waiting for {'; '.join(awaited[:5]) or 'the sites to start'}{rest}."


def ended_summary(job: JobFacts, state: State, round: int | None, reason: str) -> str:
    where = f" after round {round} of {job.rounds}" if round else ""
    endings: Mapping[State, str] = {
        "finished": f"Finished{where}.",
        "stopped": f"Stopped{reason and f' by {reason}'}{where}.",
        "failed": f"Failed{where}. {reason}",
    }
    return endings[state]


def ended_step(job: JobFacts, state: State, round: int | None, store: str) -> str:
    if state == "failed":
        return (
            "Fix the cause, and submit the same file again: the job resumes, and only a site with "
            "a privacy budget must approve it again. To change the job, stop it, and submit it "
            "under a new name."
        )
    if round is None or (state == "stopped" and not job.rounds):
        return "To run it after all, submit it under a new name."
    place = f"--store {store} --job {job.name}"
    if state == "stopped":
        return (
            f"`sedna-like history {place}` shows its rounds. To train on, submit a job under a new "
            f'name, with initial_model = "{job.name}".'
        )
    if job.analysis:
        return f"At the hub, `sedna-like history {place}` prints its table, also with `--csv`."
    return (
        f"At the hub, `sedna-like report {place}` writes its report. For its model, run "
        f"`sedna-like export {place} --estimator FILE.py:{job.estimator} --output MODEL` where "
        "both the store and the estimator's framework are at hand."
    )
