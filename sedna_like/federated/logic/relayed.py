"""The state of a relay's sites. The tier above decides which round is open."""

from dataclasses import replace

from sedna_like.data import Schema
from sedna_like.data.schema.agreement import agree, merged, mismatch
from sedna_like.data.schema.description import Description
from sedna_like.federated.logic.bootstrap import Bootstrap, Polls
from sedna_like.federated.logic.roster import Admission, Applicant
from sedna_like.federated.logic.rounds import Release, Round
from sedna_like.federated.logic.state import JobState
from sedna_like.federated.queries import ColumnQuery, DescriptionQuery, Sums, add_sums
from sedna_like.settings.peers import AggregatorSettings


class _Gathering(Bootstrap):
    """Round 0 in steps: sites describe their data, then build, and then one may give weights."""

    def __init__(
        self, admission: Admission, settings: AggregatorSettings, now: float, for_weights: bool
    ) -> None:
        super().__init__(admission, None, settings, now)
        self._asks_for_weights = for_weights
        self.query: DescriptionQuery | ColumnQuery | None = None
        """A query from the aggregator, to be put to the sites."""
        self.answer: Description | Sums = ()

    def advance(self, now: float) -> bool:
        if self._admission.schema is not None:
            return super().advance(now)
        self.is_stuck = not self._poll(self._needed(now), now)
        return not self.is_stuck

    def _questions(self, sites: dict[str, Applicant]) -> Polls:
        if isinstance(self.query, DescriptionQuery):
            self.answer = merged((yield dict.fromkeys(sites, self.query)))
        elif self.query:
            schema = agree({name: each.description for name, each in sites.items()})
            fitting = [n for n, each in sites.items() if not mismatch(each.description, schema)]
            self.answer = add_sums((yield dict.fromkeys(fitting, self.query)).values())

    def _start_again(self, now: float) -> None:
        """The schema stays, since it is the job's."""


class RelayState(JobState):
    """Has one open round at most, and opens none by itself."""

    def gather(self, now: float, query: DescriptionQuery | ColumnQuery | None = None) -> None:
        """Wait for enough sites, and for their answers to `query`."""
        self._next = self.gathering = _Gathering(self._admission, self.settings, now, False)
        self.gathering.query = query
        self._newly_tasked |= self._admission.applicants.keys()

    def has_evaluating_applicant(self) -> bool:
        return any(applicant.evaluates for applicant in self._admission.applicants.values())

    def admit(self, schema: Schema, now: float) -> None:
        """Have the sites build their models for the job's schema."""
        self._admission.schema = schema
        self.gather(now)
        for name in list(self._admission.applicants):
            self._admission.review(name)

    def ask_for_weights(self, now: float) -> None:
        self._next = _Gathering(self._admission, self.settings, now, for_weights=True)

    def follow(self, seed: int, rounds: int) -> None:
        """Take the job's own seed and last round, so that sites train as they would without it."""
        self.settings, self._last_round = replace(self.settings, seed=seed, rounds=rounds), rounds

    def open(self, kind: type[Round], number: int, model_round: int, now: float) -> None:
        self._stored_round = model_round
        self._next = kind(number, self._roster, self.settings, now)
        if kind is Release:
            self._last_round = number

    def abandon(self, now: float) -> dict[str, str]:
        """If sites have failed, and so the round cannot close, end it and return their reasons."""
        if not (self._next and self._next.is_hopeless(now) and self._next.responses.rejected):
            return {}
        reasons, self._next = self._next.responses.rejected, None
        return reasons

    def confirm_final_model(self, name: str, now: float) -> None:
        """A site that says goodbye leaves the roster, and so is not waited for."""

    def _open_next(self, now: float) -> None:
        """The tier above does that."""
