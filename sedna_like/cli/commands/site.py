"""The commands under `site`, which run a site of a standing federation and decide on its jobs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter

from sedna_like.cli.output import print_json, print_table
from sedna_like.errors import SednaLikeError

if TYPE_CHECKING:
    from sedna_like.site.folder import SiteFolder

Folder = Annotated[str, Parameter(help="The site's folder, which holds its site.toml.")]
JobName = Annotated[str, Parameter(help="The job's name, as `site jobs` lists it.")]

site = App(name="site", help="Offer data sets to a hub, and run the jobs that this site approves.")


@contextmanager
def _opened(folder: str) -> Iterator["SiteFolder"]:
    """Yield a site's folder, and have any error name site.toml's keys, and not a worker's flags."""
    from sedna_like.site.config import in_site_terms
    from sedna_like.site.folder import SiteFolder

    try:
        yield SiteFolder(folder)
    except SednaLikeError as error:
        error.args = (in_site_terms(str(error)),)
        raise


@site.command
def run(*, folder: Folder = ".") -> None:
    """Stay connected to the hub, and run a worker for each job that this site has approved."""
    from sedna_like.site.service import SiteService

    # Being stopped is how a service ends well.
    with _opened(folder) as own, suppress(KeyboardInterrupt):
        SiteService(own).run()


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

    with _opened(folder) as own:
        review.show(own, job, partial(print, flush=True))


@site.command
def approve(job: JobName, /, *, folder: Folder = ".") -> None:
    """Let a job run here, exactly as `site show` has printed it. Its code is not sandboxed."""
    from sedna_like.site import review

    with _opened(folder) as own:
        plan = review.approve(own, job)
    reserved = f" Epsilon {plan.share:g} is reserved for it." if plan.share else ""
    print(f"Approved job '{job}', with the digest {plan.job.digest}.{reserved}")
    print(review.next_step(own, job, own.decisions()[job]))


@site.command
def withdraw(job: JobName, /, *, folder: Folder = ".") -> None:
    """Decline a job, or end this site's part in it at once. What has left cannot be recalled."""
    from sedna_like.site import review

    with _opened(folder) as own:
        review.withdraw(own, job)
    print(f"This site has withdrawn from job '{job}', and has no worker in it.")
