"""The commands under `jobs`, with which an admin submits, watches and stops a hub's jobs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter

from sedna_like.cli.flags import Flags
from sedna_like.cli.output import print_json, print_table
from sedna_like.errors import printable
from sedna_like.settings.address import DEFAULT_ADDRESS

if TYPE_CHECKING:
    from sedna_like.hub.view import JobView

jobs = App(name="jobs", help="Submit, watch and stop the jobs of a hub.")


@dataclass(frozen=True, kw_only=True)
class _HubAccess:
    """How an admin reaches a hub."""

    hub: str = DEFAULT_ADDRESS
    """HOST:PORT of the hub."""
    tls_dir: str | None = None
    """An admin's folder of certificates, such as certs/admins/NAME."""
    insecure: bool = False
    """Allow unencrypted connections to other machines."""


Access = Annotated[_HubAccess, Flags]
Json = Annotated[bool, Parameter(help="Print JSON.")]
JobName = Annotated[str, Parameter(help="The job's name.")]
_LOCAL = _HubAccess()


@jobs.command
def submit(study: Path, /, *, access: Access = _LOCAL, json: Json = False) -> None:
    """Send a job to the hub, for its sites to approve. A failed job resumes if it is sent again.

    Args:
        study: The job's TOML file, with its name, data set, sites, estimator and settings.
    """
    from sedna_like.hub.admin import submit_job

    _print_job(submit_job(study, **vars(access)), json)


@jobs.command(name="list")
def list_all(*, access: Access = _LOCAL, json: Json = False) -> None:
    """Print the hub's jobs, and its sites with the data sets that they offer."""
    from sedna_like.hub.admin import list_jobs

    hub = list_jobs(**vars(access))
    if json:
        print_json(hub)
        return
    if hub.jobs:
        rows = [(x.name, x.state, _progress(x), x.data, x.summary) for x in hub.jobs]
        _print_rows(("Job", "State", "Round", "Data", "Summary"), rows)
    if hub.sites:
        print(end="\n" if hub.jobs else "")
        sites = [
            (
                site.name,
                "yes" if site.is_online else "no",
                site.version,
                ", ".join(data.name for data in site.data),
                f"{site.certificate_expires_at:%Y-%m-%d}" if site.certificate_expires_at else "",
                site.next_step,
            )
            for site in hub.sites
        ]
        _print_rows(("Site", "Online", "Version", "Data sets", "Expires", "Next"), sites)
    if hub.next_step:
        print(printable(hub.next_step))


@jobs.command
def show(job: JobName, /, *, access: Access = _LOCAL, json: Json = False) -> None:
    """Print how a job stands, whom it waits for and why, and what to do next."""
    from sedna_like.hub.admin import show_job

    _print_job(show_job(job, **vars(access)), json)


@jobs.command
def stop(job: JobName, /, *, access: Access = _LOCAL, json: Json = False) -> None:
    """End a job for good, and release its workers. Its stored rounds stay."""
    from sedna_like.hub.admin import stop_job

    _print_job(stop_job(job, **vars(access)), json)


def _print_job(job: "JobView", json: bool) -> None:
    if json:
        print_json(job)
        return
    by = job.submitted_by and f" by {job.submitted_by}"
    lines = [
        f"Job '{job.name}': {job.state}. {job.summary}",
        f"It runs {job.estimator or job.analysis} on '{job.data}', and was submitted{by} on "
        f"{job.submitted_at:%Y-%m-%d at %H:%M} UTC.",
        f"Digest: {job.digest}",
    ]
    print(*(printable(line, 5000) for line in lines), sep="\n")
    if job.participants:
        rows = [
            (x.site, x.state, "yes" if x.is_awaited else "no", x.reason, x.next_step)
            for x in job.participants
        ]
        _print_rows(("Site", "State", "Awaited", "Why", "Next"), rows)
    if job.next_step and all(each.next_step != job.next_step for each in job.participants):
        print(printable(f"Next: {job.next_step}", 5000))


def _progress(job: "JobView") -> str:
    return f"{job.round or 0}/{job.rounds}" if job.rounds else ""


def _print_rows(header: tuple[str, ...], rows: Iterable[Sequence[str]]) -> None:
    print_table(header, ([printable(cell, 5000) for cell in row] for row in rows))
