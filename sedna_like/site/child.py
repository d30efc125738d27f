"""The processes that a site's service starts: the worker of one job, or a reader of column names.

python -m sedna_like.site.child FOLDER [JOB]
"""

import gc
import logging
import os
import subprocess
import sys
from pathlib import Path

import msgspec

from sedna_like.durable import write_file
from sedna_like.errors import (
    InputError,
    JobError,
    SednaLikeError,
    UnavailableError,
    printable,
)
from sedna_like.monitoring import TEXT_FORMAT
from sedna_like.privacy.ledger import Ledger, LedgerError
from sedna_like.settings.policy import SitePolicy
from sedna_like.site.config import in_site_terms, read_config
from sedna_like.site.data import offered_columns, read_for, shown_columns
from sedna_like.site.folder import SiteFolder, State, locked
from sedna_like.site.plan import Plan, check_ledger_is_kept, plan_for

logger = logging.getLogger("sedna_like.site")

_WATCHDOG = "import os, signal; os.read(0, 1); os.killpg(0, signal.SIGKILL)"
"""The program that kills a worker, and all that it has forked, once the service's end of their
standard input is closed. It is a process, since the job's code could keep a thread from running."""


def work(folder: SiteFolder, name: str) -> int:
    """Run a job's worker if the job is approved, record how it has ended, and return a status."""
    # A worker that outlives its service does so only for a moment, and this one waits for that.
    with locked(folder.worker_lock(name)):
        decision = folder.decisions()[name]
        if decision.state != State.APPROVED:
            return 1
        told = "The site cannot prepare the job or read its data. Its own log has the cause."
        policy = None
        try:
            plan = plan_for(folder.job(name, decision.digest), read_config(folder.path), folder)
            _open_ledger(plan, folder)
            offered = shown_columns(folder.shown_file(name), plan.data)
            data = read_for(plan.job, plan.data, offered, plan.analysis)
            policy = SitePolicy(plan.worker)
            _run_worker(plan, folder.job_folder(name), *data)
            state, reason, told = State.FINISHED, "", ""
        except Exception as error:
            is_ours = isinstance(error, SednaLikeError)
            logger.error("%s", error, exc_info=error.__cause__ if is_ours else error)
            # The hub is away, or the job has ended there. The service knows whether to try again.
            if isinstance(error, JobError | UnavailableError) and not isinstance(
                error, LedgerError
            ):
                return 1
            state, reason = State.FAILED, printable(str(error), 2000)
            told = policy.text_of(error) if policy else told
        with folder.deciding() as decisions:
            if decisions[name].state == State.APPROVED:
                folder.decide(name, decisions[name], state, reason, told)
                if policy is None:  # The data, or the site's settings, are no longer as shown.
                    decisions[name].was_shown = False
    return 0


def _open_ledger(plan: Plan, folder: SiteFolder) -> None:
    """Check that a job is about to spend from the ledger in which its share is reserved."""
    with folder.deciding() as decisions:
        decision = decisions[plan.job.name]
        if plan.data.ledger != (folder.path / decision.ledger if decision.ledger else None):
            raise InputError("The data set has another ledger than when the job was approved.")
        if plan.data.ledger:
            check_ledger_is_kept(plan.data, decisions)
            with Ledger(plan.data.ledger).held():  # This creates it, before that is noted.
                decision.has_spent = True


def _run_worker(plan: Plan, own: Path, training: object, validation: object) -> None:
    from sedna_like.federated.worker import EdgeWorker

    gc.freeze()
    gc.enable()
    if plan.analysis:
        EdgeWorker(plan.analysis, **vars(plan.worker))._run(training, validation, {}, plan.terms)
        return
    code = plan.job.estimator
    assert code
    # Only now does the job's code become a file that Python could import.
    write_file(own / "code" / "estimator.py", [code.source.encode()], mode=0o600)
    estimator = f"{own / 'code' / 'estimator.py'}:{code.name}"
    worker = EdgeWorker(estimator, **vars(plan.worker), **vars(plan.data.backend))
    worker._run(training, validation, dict(plan.terms.hyperparameters), plan.terms)


def print_columns(folder: SiteFolder) -> int:
    """Print the offered columns of each data set as JSON, or else an error's message."""
    try:
        data = read_config(folder.path).data
        sys.stdout.buffer.write(msgspec.json.encode({n: offered_columns(data[n]) for n in data}))
    except SednaLikeError as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        return error.exit_code
    return 0


class _SiteFormatter(logging.Formatter):
    """Formats a worker's log, with site.toml's keys in place of a plain worker's flags."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return in_site_terms(super().formatMessage(record))


def main(folder: str, job: str = "") -> int:
    os.umask(0o077)
    logging.basicConfig()
    logging.root.handlers[0].setFormatter(_SiteFormatter(TEXT_FORMAT))
    if not job:
        return print_columns(SiteFolder(folder))
    gc.disable()  # Until the worker is imported: collecting would only slow its start.
    subprocess.Popen([sys.executable, "-ISc", _WATCHDOG])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    status = work(SiteFolder(folder), job)
    # Python would wait for each thread that the job's code has left running.
    sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
