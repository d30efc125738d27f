"""A site's folder: its copy of each job, its decisions about them, and its audit log.

    site.toml               written by the site's administrator
    decisions.json          each job's digest and state
    audit.jsonl             what the hub has asked, what the site has decided, and what it has told
    ledgers/DATA.ledger     the privacy budget that all jobs have spent of a data set
    jobs/NAME/              the job as it was received, and all that its worker writes

The service, its workers and the commands are separate processes, which share only these files.
"""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from sedna_like.durable import write_file
from sedna_like.errors import DamagedError, InputError, UnavailableError, printable
from sedna_like.federated.edge.audit import AuditLog
from sedna_like.hub.job import Job
from sedna_like.settings.checks import check_name
from sedna_like.site.config import in_site_terms
from sedna_like.storage import records

if sys.platform != "win32":
    import fcntl

AUDIT_FORMAT_VERSION = 1


class State(StrEnum):
    """How a job stands at a site. Only an approved job's worker may run."""

    PENDING = "pending"
    REFUSED = "refused"
    APPROVED = "approved"
    FINISHED = "finished"
    FAILED = "failed"
    WITHDRAWN = "withdrawn"
    STOPPED = "stopped"


@dataclass(kw_only=True)
class Decision:
    """What a site has recorded about one job."""

    digest: str
    """The digest under which the job's name was first offered. It never changes."""
    data: str = ""
    state: State = State.PENDING
    reason: str = ""
    """Why the job is in that state, for the site's administrator."""
    told: str = ""
    """As much of the reason as may leave the site."""
    was_shown: bool = False
    at_hub: str = "waiting"
    """The job's state at the hub, when the site last heard of it."""
    share: float = 0.0
    """The epsilon that the job may spend of its data set's budget. It is reserved, as far as it is
    unspent, while the job is approved."""
    ledger: str = ""
    """The ledger that `share` is reserved in, from the site's folder if it is inside that."""
    has_spent: bool = False
    """Whether the job's worker has opened that ledger, whose loss must then be noticed."""
    starts: int = 0
    """How often in a row the job's worker was started without getting to a later round."""
    round: int = -1
    """The round of the model that the worker had reached when it was last started."""

    @property
    def is_unseen(self) -> bool:
        """Whether nobody at the site has read the job or decided on it."""
        return not self.was_shown and self.state in (State.PENDING, State.REFUSED)

    @property
    def is_over(self) -> bool:
        """Whether neither the hub nor the site has anything more to do for the job."""
        return self.at_hub in ("finished", "stopped") and self.state != State.APPROVED


@dataclass(frozen=True, kw_only=True)
class _Decisions:
    """The contents of decisions.json."""

    format_version: int = 1
    jobs: dict[str, Decision] = field(default_factory=dict)


class SiteFolder:
    """The files of one site. Only their owner can read those that are written here."""

    def __init__(self, path: str | Path) -> None:
        if sys.platform == "win32":
            raise InputError("A site's service needs Linux or macOS. Run it in a container or WSL.")
        self.path = Path(path).expanduser().resolve()
        self._decisions = self.path / "decisions.json"
        with files_of(self.path):
            if not (self.path / "site.toml").is_file():
                raise InputError(
                    f"There is no site.toml in {self.path}. Give the site's folder as --folder."
                )
            # A file that root had written would lock the service out.
            if self._decisions.exists() and self._decisions.stat().st_uid != os.geteuid():
                raise InputError(
                    f"{self._decisions} belongs to another user. Run this as the user who runs the "
                    "site's service, as with sudo -u."
                )

    def job_folder(self, name: str) -> Path:
        """Return a job's own folder. Every path that depends on a job's name is made here."""
        check_name(name, "job")
        return self.path / "jobs" / name

    def keep(self, job: Job) -> None:
        with files_of(self.path):
            write_file(self.job_folder(job.name) / "job.json", [job.encode()], mode=0o600)

    def job(self, name: str, digest: str) -> Job:
        """Return the site's copy of a job. Raise unless it has this name and this digest."""
        path = self.job_folder(name) / "job.json"
        with files_of(self.path):
            content = path.read_bytes()
        if (
            hashlib.sha256(content).hexdigest() != digest
            or (job := Job.decode(content)).name != name
        ):
            raise DamagedError(
                f"{path} has changed since the site received it, so it is neither shown nor run. "
                "Restore it, or have the job submitted under a new name."
            )
        return job

    def version(self) -> tuple[int, int] | None:
        """Return a value that changes whenever the decisions do, without reading them."""
        with suppress(FileNotFoundError):
            status = self._decisions.stat()
            return status.st_ino, status.st_mtime_ns
        return None

    def decisions(self) -> dict[str, Decision]:
        with files_of(self.path), suppress(FileNotFoundError):
            content = self._decisions.read_bytes()
            try:
                return records.decode(content, _Decisions, str(self._decisions)).jobs
            except DamagedError as error:
                raise DamagedError(
                    f"{error} Restore it, or move it away and approve each open job again."
                ) from error
        return {}

    @contextmanager
    def deciding(self) -> Iterator[dict[str, Decision]]:
        """Yield the decisions for one process at a time to change, and then store them."""
        with locked(self.path / "decisions.lock"):
            record = _Decisions(jobs=self.decisions())
            before = records.encode(record)
            yield record.jobs
            if (after := records.encode(record)) != before:
                with files_of(self.path):
                    write_file(self._decisions, [after], mode=0o600)

    def decide(
        self,
        name: str,
        decision: Decision,
        state: State,
        reason: str = "",
        told: str = "",
        **facts: Any,
    ) -> None:
        """Record a job's new state in the audit log, and then set it. Call it while `deciding`."""
        reason = in_site_terms(reason)
        self.audit(state, job=name, digest=decision.digest, reason=reason, **facts)
        decision.state, decision.reason, decision.told = state, reason, printable(told)

    def audit(self, event: str, **facts: Any) -> None:
        given = {key: value for key, value in facts.items() if value != ""}
        log = AuditLog(self.path / "audit.jsonl")
        log.record(format_version=AUDIT_FORMAT_VERSION, event=event, **given)

    def shown_file(self, name: str) -> Path:
        """Return the file with the columns that were on offer when a job was shown."""
        return self.job_folder(name) / "shown.json"

    def worker_lock(self, name: str) -> Path:
        """Return the file that a job's worker keeps locked for as long as it lives."""
        return self.job_folder(name) / "worker.lock"

    @property
    def service_lock(self) -> Path:
        return self.path / "service.lock"


@contextmanager
def files_of(folder: Path) -> Iterator[None]:
    """Turn a failure to read or write a site's files into an error that has a remedy."""
    try:
        yield
    except OSError as error:
        raise UnavailableError(
            f"Cannot use {printable(str(error.filename or folder))}: {error.strerror}. The site's "
            "folder must have room, and the user who runs its service must be able to write it."
        ) from error


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for the lock on `path`, and hold it. The system frees it if the process is killed."""
    with files_of(path.parent):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False
