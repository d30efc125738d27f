"""Read and write a hub's own records, beside its jobs' rounds. Only this module knows their keys.

_hub/events/JOB.NUMBER.json       each change of a job's state, created only if absent
_hub/jobs/DIGEST.json             a job as it was submitted
_hub/models/SHA256.safetensors    an initial model that was submitted
_hub/sites/SITE.NUMBER.json       what a site last offered

A job exists exactly when its first event does. No job's name starts with '_'.
"""

import hashlib
import logging
import re
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TypeVar

from sedna_like.errors import DamagedError, InputError, JobError
from sedna_like.hub.job import Job
from sedna_like.hub.view import DataSet, JobFacts, State
from sedna_like.storage.records import encode, read_record
from sedna_like.storage.round_store import RoundStore, unless_damaged
from sedna_like.storage.store import Store, check_conditional_writes

logger = logging.getLogger(__name__)
T = TypeVar("T")

_NUMBERED = re.compile(r"/([^/]+)\.([0-9]{8})\.json$")
_READERS = 32
"""How many records are read at once at the start, which hides the latency of S3."""


@dataclass(frozen=True, kw_only=True)
class JobEvent:
    """One stored change of a job's state. The last one alone is enough to list the job."""

    format_version: int = 1
    number: int
    job: JobFacts
    state: State
    at: datetime
    reason: str = ""
    round: int | None = None
    """The job's last stored round at that time, or None if it had none."""
    writer: str = ""
    """A random id of the hub's process, which tells its own records from another hub's."""


@dataclass(frozen=True, kw_only=True)
class SiteOffer:
    """What a site has said about itself, stored so that the hub knows it while it is offline."""

    format_version: int = 1
    version: str
    data: tuple[DataSet, ...]
    certificate_expires_at: datetime | None


class HubStore:
    """The reader and writer of a hub's records. Its methods block."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._writer = secrets.token_hex(8)
        self._offers: dict[str, int] = {}
        """The number of each site's stored offer."""

    def check_writable(self) -> None:
        check_conditional_writes(self._store, "_hub")

    def rounds(self, job: str) -> RoundStore:
        return RoundStore(self._store, job)

    def last_events(self) -> list[JobEvent]:
        """Return each job's last event. If that cannot be read, the job is returned as failed."""
        return list(self._read_each(self._last_numbers("events"), self._last_event).values())

    def add_event(self, event: JobEvent) -> JobEvent:
        """Store an event, and return it as stored. Raise `JobError` if another hub was first."""
        event = replace(event, writer=self._writer)
        while not self._store.create(
            key := _key("events", event.job.name, event.number), encode(event)
        ):
            # This hub's own event is there if an earlier write only seemed to fail.
            first = read_record(self._store, key, JobEvent)
            if first is None or first.writer != self._writer:
                raise JobError(
                    f"Another hub has stored {self._store.url(key)} first. Run one hub for each "
                    "store, and start this one again to read the other's changes."
                )
            event = replace(event, number=event.number + 1)
        return event

    def put_job(self, job: Job, model: bytes) -> None:
        """Store a job and its model's file, if any. Each is named by its hash."""
        if model:
            self._store.put(f"_hub/models/{hashlib.sha256(model).hexdigest()}.safetensors", [model])
        self._store.put(f"_hub/jobs/{job.digest}.json", [job.encode()])

    def job(self, digest: str) -> Job:
        return Job.decode(self._verified("jobs", digest, "json"))

    def model(self, sha256: str) -> bytes:
        return self._verified("models", sha256, "safetensors")

    def offers(self) -> dict[str, SiteOffer]:
        def read(site: str, number: int) -> SiteOffer | None:
            return unless_damaged(read_record, self._store, _key("sites", site, number), SiteOffer)

        self._offers = self._last_numbers("sites")
        return self._read_each(self._offers, read)

    def put_offer(self, site: str, offer: SiteOffer) -> None:
        """Store a site's offer, and then delete its earlier one."""
        number = self._offers[site] = self._offers.get(site, 0) + 1
        if self._store.create(_key("sites", site, number), encode(offer)):
            self._store.delete(_key("sites", site, number - 1))

    def _last_numbers(self, folder: str) -> dict[str, int]:
        matches = map(_NUMBERED.search, self._store.keys(f"_hub/{folder}"))
        return {match[1]: int(match[2]) for match in matches if match}

    def _read_each(
        self, numbers: dict[str, int], read: Callable[[str, int], T | None]
    ) -> dict[str, T]:
        with ThreadPoolExecutor(_READERS) as pool:
            found = zip(numbers, pool.map(read, numbers, numbers.values()), strict=True)
            return {name: record for name, record in found if record}

    def _last_event(self, job: str, last: int) -> JobEvent | None:
        problem = ""
        for number in range(last, -1, -1):
            try:
                event = read_record(self._store, _key("events", job, number), JobEvent)
            except (DamagedError, InputError) as error:
                logger.warning("%s", error)
                problem = problem or str(error)
                continue
            if event and problem:  # The lost event may have stopped the job, so it must not run.
                return replace(event, number=last, state="failed", reason=problem)
            if event:
                return event
        return None

    def _verified(self, folder: str, digest: str, suffix: str) -> bytes:
        key = f"_hub/{folder}/{digest}.{suffix}"
        content = self._store.read(key) if re.fullmatch("[0-9a-f]{64}", digest) else None
        if content is None or hashlib.sha256(content.data).hexdigest() != digest:
            raise DamagedError(f"{self._store.url(key)} is missing or damaged.")
        return content.tobytes()


def _key(folder: str, name: str, number: int) -> str:
    return f"_hub/{folder}/{name}.{number:08d}.json"
