"""Collect what a job's sites say about their code and settings, for the job's record."""

import logging
from collections.abc import Iterable

from sedna_like.errors import printable
from sedna_like.storage.job_record import SiteRecord, code_of

logger = logging.getLogger(__name__)


class Recorder:
    """Keeps each site's latest record, and those that are yet to be stored or passed on."""

    def __init__(self) -> None:
        self._latest: dict[str, SiteRecord] = {}
        self._news: list[tuple[str, SiteRecord]] = []
        self._first_to_run: dict[str, str] = {}
        """The name of the first site that has run each estimator, by "SHA256:NAME"."""

    def note(self, name: str, site: SiteRecord) -> None:
        """Note an admitted site's record, and warn if no site has run its code before."""
        if self._latest.get(name) == site:
            return
        code, known = code_of(site), self._first_to_run
        if code and known and code not in known:
            first, other = next(iter(known.items()))
            logger.warning(
                "The sites' code differs: '%s' runs %s, but '%s' joined with %s. The job's record "
                "shows this. If it is not meant, give every site the same estimator file.",
                *(name, printable(code), other, printable(first)),
            )
        self.restore([(name, site)])
        self._news.append((name, site))

    def restore(self, stored: Iterable[tuple[str, SiteRecord]]) -> None:
        """Take in sites' records that are stored already, oldest first."""
        for name, site in stored:
            self._latest[name] = site
            if code := code_of(site):
                self._first_to_run.setdefault(code, name)

    def take_news(self) -> tuple[tuple[str, SiteRecord], ...]:
        """Return the records that have been noted since the last call, oldest first."""
        news, self._news = tuple(self._news), []
        return news

    def repeat(self) -> None:
        """Make each site's latest record news again, for an aggregator that may have lost it."""
        self._news += self._latest.items()
