"""From the first workers to the job's schema, its layout and its starting model."""

from collections import Counter
from collections.abc import Mapping

from sedna_like.data.schema.agreement import agree
from sedna_like.errors import InputError, JobError
from sedna_like.federated.logic.admission import Admission, Applicant
from sedna_like.federated.logic.polls import Poll, named
from sedna_like.federated.logic.roster import Roster
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.storage.records import Contribution
from sedna_like.weights.layout import Layout


class Founding:
    def __init__(self, initial: Layout | None, settings: AggregatorSettings, now: float) -> None:
        self.deadline = now + settings.round_timeout
        """From then on, a quorum of workers is enough."""
        self._initial = initial
        self._settings = settings
        self._timeout = settings.round_timeout
        self.failed_donors: dict[str, str] = {}

    def asks(self, applicant: Applicant) -> bool:
        """Say whether the schema needs statistics that this applicant has yet to give."""
        return self._settings.standardize and applicant.description.statistics is None

    def decide(self, admission: Admission, needed: int) -> bool:
        """Fix the schema, or else the layout, if `needed` workers have given theirs."""
        applicants = admission.applicants
        if admission.schema is None:
            described = {n: a.description for n, a in applicants.items() if not self.asks(a)}
            if len(described) < needed:
                return False
            classes, standardize = self._settings.classes, self._settings.standardize
            admission.schema = agree(described, classes=classes, standardize=standardize)
            return True
        offers = {name: a.layout for name, a in applicants.items() if a.layout is not None}
        if admission.layout is None and len(offers) >= needed:
            admission.layout = self._choose_layout(offers)
            return True
        return False

    def donation(
        self, poll: Poll[Contribution] | None, roster: Roster, now: float
    ) -> Poll[Contribution] | None:
        """Return the poll for round 0: one donor after another, by name, until one succeeds.

        None means that those who have not failed are lost, and may return.
        """
        if self._initial is not None:
            return Poll(0, (), now, self._timeout)
        if poll is not None:
            if poll.answers:
                poll.rejected = self.failed_donors
            if poll.answers or not poll.is_settled(roster, now):
                return poll
            silent = {
                n: why for n, why in poll.absent(roster, now).items() if not roster.absence(n, now)
            }
            self.failed_donors |= poll.rejected | silent
        donors = roster.members.keys() - self.failed_donors.keys()
        if not donors:
            raise JobError(
                f"No worker could give a starting model{named(self.failed_donors)}. "
                "Fix the estimator's first weights, or give initial_model."
            )
        first = min(donors & roster.remaining(now), default=None)
        return Poll(0, [first], now, self._timeout) if first else None

    def _choose_layout(self, offers: Mapping[str, Layout]) -> Layout:
        """Take the most common layout that fits the initial model. Ties go by name."""
        fitting = [offers[name] for name in sorted(offers) if not self._misfit(offers[name])]
        if not fitting:
            first = min(offers)
            raise InputError(
                f"initial_model fits no worker's model. On '{first}', "
                f"{self._misfit(offers[first])}. Give weights of the model that the workers build."
            )
        return Counter(fitting).most_common(1)[0][0]

    def _misfit(self, layout: Layout) -> str | None:
        if self._initial is None:
            return None
        return layout.difference(self._initial, "initial_model", roles=False)
