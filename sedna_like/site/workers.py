"""Start and end the worker processes of a site's approved jobs, a limited number at a time."""

import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from sedna_like.errors import SednaLikeError
from sedna_like.federated.edge.terms import read_answered
from sedna_like.site.folder import Decision, SiteFolder, State, files_of

logger = logging.getLogger(__name__)

MAX_STARTS = 5
"""How often in a row a worker may end without reaching a later round, before its job fails."""
RESTART_DELAY_SECONDS = 1.0

# With -P, no file in the working folder can take the place of a module.
CHILD = (sys.executable, "-P", "-m", "sedna_like.site.child")


def jobs_to_run(
    order: Sequence[str], decisions: Mapping[str, Decision], running: Sequence[str], most: int
) -> list[str]:
    """Return the jobs whose workers a site should have now, of those that the hub lists in `order`.

    The hub gives all sites one order, and a job gives way to any earlier one, even while it runs.
    So the first job always has all its sites, and no two can each hold a site that the other needs.
    Jobs that spend from one ledger take turns. A job that has finished at the hub needs its worker
    only to fetch the final model, so that neither gives way nor takes another's place.
    """

    def rank(name: str) -> int:
        return 1 if decisions[name].at_hub == "due" else 0 if name in running else 2

    chosen: list[str] = []
    ledgers = set()
    for name in sorted(order, key=rank):
        decision = decisions[name]
        is_wanted = decision.state == State.APPROVED and decision.at_hub in ("due", "finished")
        if is_wanted and len(chosen) < most and decision.ledger not in ledgers:
            chosen.append(name)
            ledgers.add(decision.ledger or None)
    return chosen


class Workers:
    """The worker processes of one site. Each is the leader of a process group of its own."""

    def __init__(self, folder: SiteFolder) -> None:
        self._folder = folder
        self.running: dict[str, subprocess.Popen[bytes]] = {}
        self._not_before: dict[str, float] = {}

    def run_only(self, names: Sequence[str], *, may_start: bool) -> None:
        """End the workers of all jobs but `names`, and start those of `names` that are missing."""
        for name in [name for name in self.running if name not in names]:
            self._end(name)
        for name in names if may_start else ():
            if name not in self.running and time.monotonic() >= self._not_before.get(name, 0):
                self._start(name)

    def reap(self) -> None:
        """Forget the workers that have exited, and end whatever they have left running."""
        for name, process in list(self.running.items()):
            if (status := process.poll()) is not None:
                assert process.stdin
                process.stdin.close()  # Its watchdog then kills the rest of its group.
                del self.running[name]
                self._folder.audit("exited", job=name, status=status)
                if status:
                    logger.warning("The worker of job '%s' has exited with %d.", name, status)
                    self._not_before[name] = time.monotonic() + RESTART_DELAY_SECONDS

    def close(self) -> None:
        for name in list(self.running):
            with suppress(SednaLikeError):  # All must end, even if the disk is full.
                self._end(name)

    def _end(self, name: str) -> None:
        """Kill a job's worker. It has nothing to finish first, since a kill loses no round."""
        process = self.running.pop(name)
        assert process.stdin
        with suppress(ProcessLookupError, PermissionError):  # macOS gives the latter for a zombie.
            os.killpg(process.pid, signal.SIGKILL)
        process.stdin.close()
        process.wait()
        self._folder.audit("ended", job=name)
        with self._folder.deciding() as decisions:
            if decision := decisions.get(name):
                decision.starts = max(0, decision.starts - 1)  # This end was not the job's fault.

    def _start(self, name: str) -> None:
        folder, own = self._folder, self._folder.job_folder(name)
        # The start is counted first, since a job that takes all memory may kill the service too.
        with folder.deciding() as decisions:
            decision = decisions[name]
            if decision.state != State.APPROVED:
                return
            with suppress(SednaLikeError, OSError):  # The worker reports a damaged file.
                answered = read_answered(own / "answered.json")
                if answered and answered.round > decision.round:
                    decision.starts, decision.round = 0, answered.round
            if decision.starts >= MAX_STARTS:
                told = f"Its worker has ended {MAX_STARTS} times without reaching a later round."
                reason = f"{told} See {own / 'worker.log'}."
                folder.decide(name, decision, State.FAILED, reason, told)
                return
            decision.starts += 1
            folder.audit("started", job=name, digest=decision.digest)
        try:
            with files_of(own), open(own / "worker.log", "ab", opener=_FOR_OWNER) as log:
                self.running[name] = subprocess.Popen(
                    [*CHILD, folder.path, name],
                    cwd=own,
                    # A job's pretrained model is one that the site has installed.
                    env={"HF_HUB_OFFLINE": "1", "TF_CPP_MIN_LOG_LEVEL": "3"} | dict(os.environ),
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        except SednaLikeError as error:
            logger.error("Cannot start the worker of job '%s'. %s", name, error)
            self._not_before[name] = time.monotonic() + RESTART_DELAY_SECONDS


_FOR_OWNER = partial(os.open, mode=0o600)
