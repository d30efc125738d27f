"""The commands under `site`, which run a site of a standing federation and decide on its jobs."""

from functools import partial
from typing import Annotated

from cyclopts import App, Parameter

from sedna_like.cli.output import print_json, print_table

Folder = Annotated[str, Parameter(help="The site's folder, which holds its site.toml.")]
JobName = Annotated[str, Parameter(help="The job's name, as `site jobs` lists it.")]

site = App(name="site", help="Offer data sets to a hub, and run the jobs that this site approves.")


@site.command
def run(*, folder: Folder = ".") -> None:
    """Stay connected to the hub, and run a worker for each job that this site has approved."""
    from sedna_like.site.folder import SiteFolder
    from sedna_like.site.service import SiteService

    SiteService(SiteFolder(folder)).run()


@site.command
def jobs(*, folder: Folder = ".", json: bool = False) -> None:
    """List the jobs that the hub has offered this site, with what each waits for.

    Args:
        json: Print JSON, with each job's digest.
    """
    from sedna_like.site.folder import SiteFolder
    from sedna_like.site.review import next_step, state_of

    own = SiteFolder(folder)
    rows = [
        {
            "job": name,
            "data": decision.data,
            "state": state_of(own, name, decision),
            "next": next_step(own, name, decision),
            "digest": decision.digest,
        }
        for name, decision in own.decisions().items()
    ]
    if json:
        print_json(rows)
    elif rows:
        print_table(("Job", "Data", "State", "Next"), ([*row.values()][:4] for row in rows))
    else:
        print("The hub has offered this site no job yet. Jobs arrive while `site run` is running.")


@site.command
def show(job: JobName, /, *, folder: Folder = ".") -> None:
    """Print a job's settings and code, and all that would leave this site. Nothing of it is run."""
    from sedna_like.site import review
    from sedna_like.site.folder import SiteFolder

    review.show(SiteFolder(folder), job, partial(print, flush=True))


@site.command
def approve(job: JobName, /, *, folder: Folder = ".") -> None:
    """Let a job run here, exactly as `site show` has printed it. Its code is not sandboxed."""
    from sedna_like.site import review
    from sedna_like.site.folder import SiteFolder

    plan = review.approve(own := SiteFolder(folder), job)
    reserved = f" Epsilon {plan.share:g} is reserved for it." if plan.share else ""
    print(f"Approved job '{job}', with the digest {plan.job.digest}.{reserved}")
    print(review.next_step(own, job, own.decisions()[job]))


@site.command
def withdraw(job: JobName, /, *, folder: Folder = ".") -> None:
    """Decline a job, or end this site's part in it at once. What has left cannot be recalled."""
    from sedna_like.site import review
    from sedna_like.site.folder import SiteFolder

    review.withdraw(SiteFolder(folder), job)
    print(f"This site has withdrawn from job '{job}', and has no worker in it.")
