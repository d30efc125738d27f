"""All jobs and sites of a hub: what is submitted, what each site has decided, and what may run."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from sedna_like.errors import InputError, SednaLikeError, UnavailableError, printable
from sedna_like.federated.aggregator import coordinator_for
from sedna_like.federated.edge.site_record import own_versions
from sedna_like.federated.logic.rounds import quorum_of
from sedna_like.hub import view
from sedna_like.hub.hosted import Context, HostedJob, Run, from_store
from sedna_like.hub.job import Job
from sedna_like.hub.store import HubStore, JobEvent, SiteOffer
from sedna_like.hub.submission import aggregator_of, check_fits
from sedna_like.hub.view import READY, Decision, HubView, JobFacts, JobView, SiteView, State
from sedna_like.retry import Backoff
from sedna_like.settings.peers import HubSettings
from sedna_like.storage.store import open_store
from sedna_like.transport.loop import in_background

logger = logging.getLogger(__name__)


class UnknownJobError(InputError):
    """The hub has no job of that name, or none that the caller may see."""


class SiteDecision(NamedTuple):
    """What a site has last reported about one job."""

    digest: str
    state: Decision
    reason: str


@dataclass
class Site:
    """A site that has connected at some time. Its decisions are known since the hub started."""

    offer: SiteOffer
    decisions: dict[str, SiteDecision] = field(default_factory=dict)
    link: asyncio.Event | None = None
    """While the site is online, the event that is set when its list of jobs may have changed."""


class Board:
    """The state of a hub. Use it only on the event loop, and call `load` first."""

    def __init__(self, settings: HubSettings, federation: str, caller: Executor) -> None:
        self.settings = settings
        self.jobs: dict[str, HostedJob] = {}
        self.sites: dict[str, Site] = {}
        self._federation = federation
        self._version = own_versions().get("sedna_like", "")
        store = open_store(settings.store)
        self._store_url, self._store = store.url(), HubStore(store)
        self._context = Context(settings, self._store, caller, self._job_changed)
        self._submitting = asyncio.Lock()
        self._storing_offer: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._reviews: dict[str, asyncio.Task[None]] = {}
        self._news = asyncio.Event()
        """Set and replaced whenever a job, a site or a waiting worker has changed."""

    async def load(self) -> None:
        """Read the jobs and sites from the store. Of a job that has ended, one record is read."""
        await from_store(self._store.check_writable)
        for event in await in_background(self._store.last_events):
            self.jobs[event.job.name] = HostedJob(self._context, event)
        offers = await in_background(self._store.offers)
        self.sites = {name: Site(offer) for name, offer in offers.items()}
        await asyncio.gather(*(job.recover() for job in self.jobs.values() if job.is_open))

    async def close(self) -> None:
        """End every aggregator, and store nothing, so that the next start resumes the jobs."""
        tasks = [*self._reviews.values(), *(job.run.task for job in self.jobs.values() if job.run)]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def job(self, name: str, site: str | None = None) -> HostedJob:
        """Return a job. To a `site`, a job that does not name it looks like none."""
        job = self.jobs.get(name)
        if job is None or (site is not None and site not in job.sites):
            raise UnknownJobError(
                f"The hub has no job '{printable(name, 80)}'"
                + (" that names this site." if site else ". `sedna-like jobs list` shows its jobs.")
            )
        return job

    # What admins do.

    async def submit(self, job: Job, admin: str, model: Callable[[], Awaitable[bytes]]) -> None:
        """Check and store a job. `model` fetches its initial weights, once the quick checks pass.

        Submitting the same job again changes nothing, except that a failed job resumes.
        """
        if not self._needs_storing(job):
            return
        weights = await model()
        aggregator = await in_background(aggregator_of, job, self.settings, weights)
        check_fits(job, {name: site.offer for name, site in self.sites.items()})
        await coordinator_for(aggregator, self._context.caller)
        async with self._submitting:
            if not self._needs_storing(job):
                return
            known = self.jobs.get(job.name)
            stored = await from_store(self._store.rounds(job.name).generations)
            if stored and not known:
                raise InputError(
                    f"The hub's store already has rounds of a job '{job.name}' that the hub did "
                    "not run. Give this job another name."
                )
            await in_background(self._store.put_job, job, weights)
            if known:
                async with known.lock:
                    if known.state == "failed":
                        await known.change("waiting")
                return
            facts = _facts_of(job, aggregator.rounds, admin)
            event = JobEvent(number=0, job=facts, state="waiting", at=facts.submitted_at)
            event = await from_store(self._store.add_event, event)
            self.jobs[job.name] = HostedJob(self._context, event, job)
            logger.info("Job '%s' has been submitted%s.", job.name, admin and f" by {admin}")
            self._job_changed(self.jobs[job.name])

    async def stop(self, name: str, admin: str) -> None:
        job = self.job(name)
        async with job.lock:
            if job.state not in ("finished", "stopped"):
                await job.interrupt("stopped", admin)

    def _needs_storing(self, job: Job) -> bool:
        """Return whether a job is new or has failed. Raise if the hub cannot take it."""
        # On some file systems, names that differ only in case would share a folder.
        known = next((x for name, x in self.jobs.items() if name.lower() == job.name.lower()), None)
        if known and (known.event.job.digest != job.digest or known.state == "stopped"):
            raise InputError(
                f"The hub already has a job '{known.name}', which is {known.state}. A job never "
                "changes under its name, and stays stopped. Give this one another name."
            )
        if known and known.state != "failed":
            return False
        if sum(each.is_open for each in self.jobs.values()) >= self.settings.max_jobs:
            raise InputError(
                f"The hub has its limit of {self.settings.max_jobs:,} jobs that are waiting or "
                "running. Stop one, wait for one to end, or raise the hub's --max-jobs."
            )
        if isinstance(job.initial_model, str):
            earlier = self.jobs.get(name := job.initial_model.partition("@")[0])
            if earlier is None or earlier.state not in ("finished", "stopped"):
                raise InputError(
                    f"initial_model is '{name}', which is "
                    f"{earlier.state if earlier else 'neither a file nor a job of this hub'}. "
                    "Name a job that has finished or been stopped, or a model's file."
                )
        return True

    # What sites do.

    async def take_report(
        self, name: str, link: asyncio.Event, offer: SiteOffer, decisions: dict[str, SiteDecision]
    ) -> None:
        """Note a site's whole state, which has come over the connection that `link` stands for."""
        is_new = name not in self.sites or self.sites[name].offer != offer
        site = self.sites.setdefault(name, Site(offer))
        if site.link is not link:
            logger.info("Site '%s' is online.", name)
            if site.link:
                site.link.set()
        site.offer, site.decisions, site.link = offer, decisions, link
        link.set()
        self._review_jobs_of(name)
        if is_new:
            try:
                async with self._storing_offer[name]:
                    await from_store(self._store.put_offer, name, offer)
            except SednaLikeError as error:
                logger.warning("What site '%s' offers is not stored. %s", name, error)

    def leave(self, name: str, link: asyncio.Event, *, is_revoked: bool) -> None:
        if (site := self.sites.get(name)) and site.link is link:
            logger.info("Site '%s' is offline.", name)
            site.link = None
            if is_revoked:
                site.decisions = {
                    job: SiteDecision(each.digest, "refused", "its certificate has been revoked")
                    for job, each in site.decisions.items()
                }
            self._review_jobs_of(name)

    def jobs_for(self, name: str) -> list[HostedJob]:
        """Return the jobs that a site must know of, with those that may run first.

        These are in the order in which they were let run, which is stored, and the same everywhere.
        """
        reported = self.sites[name].decisions
        jobs = [
            job
            for job in self.jobs.values()
            if name in job.sites and (job.is_open or job.state == "failed" or job.name in reported)
        ]
        return sorted(jobs, key=lambda job: (job.state != "running", job.event.at, job.name))

    async def aggregator_for(self, job: HostedJob, site: str) -> Run | None:
        """Return the aggregator for a site's worker, or None if the job may not be joined now.

        The aggregator starts only once no site is merely busy with other jobs, since its timeouts
        would leave such a site out. A job that has rounds waits so for at most `round_timeout`.
        """
        job.arrivals.append(site)
        self._tell_news()
        try:
            settings = (await job.content()).aggregator_settings()
            with suppress(TimeoutError):
                async with asyncio.timeout(None if job.round is None else settings.round_timeout):
                    while self._is_queued(job, settings.workers):
                        await self._news.wait()
            async with job.lock:
                run = job.start() if job.state in ("running", "finished") else None
            self._tell_news()
            if run:
                await run.started.wait()
            return run
        finally:
            job.arrivals.remove(site)

    def _is_queued(self, job: HostedJob, workers: int) -> bool:
        arrived = set(job.arrivals)
        is_short = job.state == "running" and not job.run and len(arrived) < workers
        return is_short and any(
            self._decision(job, name).state in ("approved", "running") and self.sites[name].link
            for name in job.sites - arrived
        )

    def _decision(self, job: HostedJob, name: str) -> SiteDecision:
        site, digest = self.sites.get(name), job.event.job.digest
        decision = site.decisions.get(job.name) if site else None
        if decision and decision.digest != digest:
            return SiteDecision(digest, "refused", "it has another job under this name")
        return decision or SiteDecision(digest, "not seen", "")

    def _tell_news(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    def _job_changed(self, job: HostedJob) -> None:
        for name in job.sites & self.sites.keys():
            if link := self.sites[name].link:
                link.set()
        self._tell_news()
        self._review(job)

    def _review_jobs_of(self, site: str) -> None:
        self._tell_news()
        for job in self.jobs.values():
            if site in job.sites:
                self._review(job)

    def _review(self, job: HostedJob) -> None:
        if job.is_open and job.name not in self._reviews:
            self._reviews[job.name] = asyncio.create_task(self._follow_decisions(job))

    async def _follow_decisions(self, job: HostedJob) -> None:
        """Let a job run or pause it, until its state is what its sites' decisions call for."""
        backoff = Backoff(float("inf"))
        try:
            while True:
                try:
                    async with job.lock:
                        wanted = job.is_open and self._wanted_state(job, await job.content())
                        if wanted in (False, job.state):
                            return
                        await (
                            job.change("running")
                            if wanted == "running"
                            else job.interrupt("waiting")
                        )
                except UnavailableError as error:
                    await backoff.wait(error)
                except Exception as error:
                    async with job.lock:
                        if job.is_open:
                            await job.fail(error)
        finally:
            del self._reviews[job.name]

    def _wanted_state(self, job: HostedJob, content: Job) -> State:
        """Return "running" if enough sites take part: all `workers` at first, then a quorum."""
        if job.coordinator and job.coordinator.state.has_ended:
            return job.state
        settings, names = content.aggregator_settings(), job.sites
        needed = settings.workers
        if job.round is not None and settings.rounds:
            offers = {name: self.sites[name].offer.data for name in names & self.sites.keys()}
            names -= {
                name
                for name, data in offers.items()
                if any(each.name == content.data and each.only_evaluates for each in data)
            }
            needed = quorum_of(settings, 0, len(job.sites - names))
        # After a restart of the hub, a site that has not reported yet does not pause a job.
        counted = READY if job.state == "waiting" else (*READY, "not seen")
        is_enough = sum(self._decision(job, name).state in counted for name in names) >= needed
        return "running" if is_enough else "waiting"

    # The view.

    def view(self, name: str | None = None) -> HubView:
        """Return the hub's sites and jobs, or only the job of that `name`. It uses no store."""
        jobs = self.jobs.values() if name is None else [self.job(name)]
        newest_first = sorted(jobs, key=lambda job: job.event.job.submitted_at, reverse=True)
        return HubView(
            federation=self._federation,
            version=self._version,
            sites=tuple(_site_view(*each) for each in sorted(self.sites.items())),
            jobs=tuple(map(self._job_view, newest_first)),
            next_step=view.hub_step(bool(self.sites), bool(self.jobs)),
        )

    def _job_view(self, job: HostedJob) -> JobView:
        event, status = job.event, job.coordinator.status() if job.coordinator else None
        participants = []
        for name in event.job.sites if job.is_open or job.state == "failed" else ():
            _, state, said = self._decision(job, name)
            site, awaited = self.sites.get(name), None
            if job.state == "waiting":
                awaited = None if state in READY else ""
            elif status and (name in status.connected or job.round is not None):
                awaited = view.silence(status.waiting_for.get(name))
                said = status.activities.get(name, said)
            elif job.state == "running" and name not in job.arrivals:
                awaited = "is starting its worker"
            is_online = None if site is None else site.link is not None
            participants.append(
                view.participant(
                    job.name, name, is_online=is_online, state=state, said=said, awaited=awaited
                )
            )
        if job.is_open:
            summary = view.waiting_summary(participants)
            if status and (job.round is not None or not any(x.is_awaited for x in participants)):
                summary = printable(status.summary, 2000)
            step = next((x.next_step for x in participants if x.is_awaited and x.next_step), "")
        else:
            summary = view.ended_summary(event.job, job.state, job.round, event.reason)
            step = view.ended_step(event.job, job.state, job.round, self._store_url)
        return JobView(
            **vars(event.job),
            state=job.state,
            changed_at=event.at,
            round=job.round,
            summary=summary,
            next_step=step,
            participants=tuple(participants),
        )


def _site_view(name: str, site: Site) -> SiteView:
    is_online, expires_at = site.link is not None, site.offer.certificate_expires_at
    return SiteView(
        name=name,
        is_online=is_online,
        version=site.offer.version,
        data=site.offer.data,
        certificate_expires_at=expires_at,
        next_step=view.site_step(name, is_online, expires_at),
    )


def _facts_of(job: Job, rounds: int, admin: str) -> JobFacts:
    return JobFacts(
        name=job.name,
        digest=job.digest,
        data=job.data,
        estimator=job.estimator.name if job.estimator else None,
        analysis=job.analysis,
        sites=job.sites,
        rounds=rounds,
        submitted_by=admin,
        submitted_at=datetime.now(UTC),
    )
