"""A job's workers: who is admitted, who is connected, and who has answered a round."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import count, product
from typing import NamedTuple

from sedna_like.data import Schema
from sedna_like.data.schema.agreement import mismatch
from sedna_like.data.schema.description import Description
from sedna_like.federated.queries import AnalysisTerms, Poll, Vote
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.settings.policy import LARGEST_GROUP, SMALLEST_GROUP
from sedna_like.storage.job_record import SiteRecord
from sedna_like.storage.records import Contribution, Enrolment
from sedna_like.weights.layout import Layout
from sedna_like.weights.packing import ModelPacking

MAX_ATTEMPTS = 3
# These records are reused, since a large roster is copied in every round.
_PRESENT = {
    (evaluates, trains): Enrolment(evaluates, trains=trains)
    for evaluates, trains in product((False, True), repeat=2)
}


class Sharing(NamedTuple):
    """A site's terms for its metrics and column statistics: what it discloses and withholds, and
    with how many other sites the rest must be summed."""

    disclosed: Container[str] = ()
    withheld: Container[str] = ()
    min_peers: int = 0


@dataclass
class Member:
    """A worker that has been admitted to the job."""

    evaluates: bool
    instance: str = ""
    has_loaded_model: bool = False
    sharing: Sharing = field(default_factory=Sharing)
    trains: bool = True


@dataclass
class Departure:
    """The record of a worker that has recently left the job, with its reason."""

    evaluates: bool
    reason: str
    is_recorded: bool = False
    """Whether a worker's departure has already been written into a round's manifest."""
    trains: bool = True


class Roster:
    """The workers that have been admitted to a job, and whether each is still connected.

    A worker that is disconnected for `lost_after` seconds is lost: no round waits for it. It is
    removed when it says goodbye, or after `forget_after` seconds. It may join again.
    """

    def __init__(self, lost_after: float, forget_after: float) -> None:
        self.members: dict[str, Member] = {}
        self.departures: dict[str, Departure] = {}
        """The workers that have left the job in this round or the one before, by name."""
        self.recorded: dict[str, Enrolment] = {}
        """A snapshot of the job's workers, by name, taken when the last round closed and stored in
        that round's manifest. It includes workers that left during the round."""
        self.state_rounds: dict[str, int] = {}
        """The last round in which each worker saved its local state. Kept after it leaves."""
        self.epsilons: dict[str, float] = {}
        """The privacy budget that each worker has spent. Kept after the worker leaves."""
        self.evaluating_places = 0
        """How many of the job's `workers` are sites that only evaluate. It is fixed when the job
        starts, so that no such site changes the training quorum by coming or going."""
        self._away_since: OrderedDict[str, float] = OrderedDict()
        """The time at which each disconnected worker lost its connection, earliest first."""
        self._transferring_until: dict[str, float] = {}
        self._lost_after = lost_after
        self._forget_after = max(forget_after, lost_after)

    def connect(self, name: str) -> None:
        """Mark a known worker as connected again, although it may still be building its model."""
        self._away_since.pop(name, None)
        if departure := self.departures.pop(name, None):
            self.members[name] = Member(departure.evaluates, trains=departure.trains)

    def disconnect(self, name: str, now: float) -> None:
        if name in self.members:
            self._away_since.setdefault(name, now)

    def remove(self, name: str, reason: str) -> None:
        member = self.members.pop(name)
        self.departures[name] = Departure(member.evaluates, reason, trains=member.trains)
        self._away_since.pop(name, None)
        self._transferring_until.pop(name, None)

    def only_evaluates(self, name: str) -> bool:
        """Return whether a worker, which may have left, is known to have no training data."""
        known = self.members.get(name) or self.departures.get(name)
        return known is not None and not known.trains

    def count_places(self, workers: int) -> None:
        """Set `evaluating_places` from the members. Those that train fill the `workers` first."""
        trainers = sum(member.trains for member in self.members.values())
        self.evaluating_places = max(0, min(len(self.members), workers) - trainers)

    def note_transfer(self, name: str, until: float) -> None:
        if name in self.members:
            self._transferring_until[name] = until

    def is_transferring(self, name: str, now: float) -> bool:
        return now < self._transferring_until.get(name, now)

    def overdue(self, now: float) -> dict[str, str]:
        """Return the workers that have been disconnected long enough to remove, with the reason."""
        names = []
        for name, since in self._away_since.items():
            if now < since + self._forget_after:
                break
            names.append(name)
        return dict.fromkeys(names, f"no connection for {self._forget_after:g} s")

    def record(self) -> None:
        """Take a snapshot of the job's workers in `self.recorded`, to store with a finished round.

        Workers that have left are included. A worker's reason for leaving is stored only with the
        first round after it left.
        """
        self.departures = {n: gone for n, gone in self.departures.items() if not gone.is_recorded}
        self.recorded = {
            n: _PRESENT[each.evaluates, each.trains] for n, each in self.members.items()
        }
        for name, gone in self.departures.items():
            self.recorded[name] = Enrolment(gone.evaluates, gone.reason, trains=gone.trains)
            gone.is_recorded = True
        # Keep these for workers that have left, so that one can detect a lost state or ledger.
        for name in self.state_rounds.keys() | self.epsilons.keys():
            self.recorded[name] = replace(
                self.recorded.get(name, Enrolment(False, "in an earlier round")),
                state_round=self.state_rounds.get(name, 0),
                epsilon=self.epsilons.get(name, 0.0),
            )

    def note_saved(self, name: str, state_round: int, epsilon: float) -> None:
        """Record the last round for which a worker saved its state, and its spent epsilon."""
        if state_round or name in self.state_rounds:
            self.state_rounds[name] = state_round
        if epsilon > self.epsilons.get(name, 0):
            self.epsilons[name] = epsilon

    def restore(self, recorded: Mapping[str, Enrolment], now: float) -> None:
        """Reload the worker list from a stored round, marking every worker as disconnected."""
        self.recorded, self.departures = dict(recorded), {}
        self.members.clear()
        for name, known in recorded.items():
            self.note_saved(name, known.state_round, known.epsilon)
            if known.farewell is None:
                self.members[name] = Member(known.evaluates, trains=known.trains)
            else:
                self.departures[name] = Departure(
                    known.evaluates, known.farewell, is_recorded=True, trains=known.trains
                )
        self._away_since = OrderedDict.fromkeys(self.members, now)

    def absence(self, name: str, now: float) -> str | None:
        """Say why a worker is lost or has left, or None if it can still answer."""
        if name not in self.members:
            return f"left: {self.departures[name].reason}" if name in self.departures else "left"
        if name in self._away_since and now >= self._away_since[name] + self._lost_after:
            return f"lost: no connection for {self._lost_after:g} s"
        return None

    def remaining(self, now: float) -> set[str]:
        """Return the workers that are connected, or disconnected for less than `lost_after`."""
        return {name for name in self.members if not self.absence(name, now)}

    def is_connected(self, name: str) -> bool:
        return name in self.members and name not in self._away_since

    def deadlines(self, now: float) -> list[float]:
        """Return the times of the next two timeouts for disconnected workers.

        The first is when a worker will next count as lost, and the second is when one will next be
        removed from the job. Each is `now` if no worker is due.
        """
        return [
            next((since + wait for since in self._away_since.values() if since + wait > now), now)
            for wait in (self._lost_after, self._forget_after)
        ]


class Responses:
    """Tracks which workers were given one round's task, and which answered or were rejected."""

    def __init__(self, roster: Roster, now: float, timeout: float) -> None:
        self.asked: set[str] = set()
        self.opened_at = now
        self.asked_earlier: dict[str, float] = {}
        """For each worker that is still doing a task from an earlier asynchronous round, the time
        at which it was given that task."""
        self.deadline = now + timeout
        self.answers: dict[str, Contribution] = {}
        self.rejected: dict[str, str] = {}
        self.retries: Counter[str] = Counter()
        """How many times each worker has been asked to retry its task in this round."""
        self.retryable: set[str] = set()
        """The workers whose update was rejected for a failure that a retry might fix."""
        self.provisional: set[str] = set()
        """The names of the relays whose answer in this round was a failure or a report of no
        samples. A relay may still replace such an answer with an update, if its sites deliver
        one."""
        self.rejected_sites: dict[str, str] = {}
        """The sites whose answers their relay rejected, as RELAY/SITE, each with the reason."""
        self.absent_sites: dict[str, str] = {}
        """The sites that did not answer their relay, as RELAY/SITE, each with the reason."""
        self._roster = roster

    def expects(self, name: str) -> bool:
        return name in self.asked and name not in self.answers and name not in self.rejected

    def unanswered(self) -> set[str]:
        return self.asked - self.answers.keys() - self.rejected.keys()

    def awaited(self, now: float) -> list[str]:
        """List the workers whose answers to their tasks the round is still waiting for.

        Workers that have left the job, or been disconnected for `lost_after` seconds, are excluded.
        """
        return [name for name in self.unanswered() if not self._roster.absence(name, now)]

    def is_settled(self, now: float) -> bool:
        """Return whether a round has no more answers to wait for, or its deadline has passed.

        It does not wait for workers that have left or been disconnected for `lost_after` seconds.
        """
        return now >= self.deadline or all(self._roster.absence(n, now) for n in self.unanswered())

    def is_settled_and_quiet(self, now: float) -> bool:
        """Return whether the round can stop waiting for its workers.

        It can once every worker has answered or is lost, or the deadline has passed. But a worker
        that is still sending or receiving weights is waited for past the deadline.
        """
        return self.is_settled(now) and not any(
            self._roster.is_transferring(name, now) for name in self.awaited(now)
        )

    def absent(self, now: float) -> dict[str, str]:
        """Return each worker that has not answered its task, with the reason."""
        return {name: self._why_silent(name, now) for name in sorted(self.unanswered())}

    def asked_at(self, name: str) -> float:
        return self.asked_earlier.get(name, self.opened_at)

    def take_over(self, name: str, earlier: "Responses") -> None:
        """Move a worker's unfinished task from the `earlier` asynchronous round into this round.

        This round then waits for the worker's answer. The task keeps its start time and retry
        count.
        """
        self.asked.add(name)
        self.asked_earlier[name], self.retries[name] = earlier.asked_at(name), earlier.retries[name]

    def accept(self, name: str, answer: Contribution, now: float) -> None:
        self.answers[name] = replace(answer, seconds=round(now - self.asked_at(name), 3))

    def reject(self, name: str, reason: str, *, retryable: bool) -> None:
        self.rejected[name] = reason
        if retryable and self.retries[name] + 1 < MAX_ATTEMPTS:
            self.retryable.add(name)

    def retry(self) -> set[str]:
        """Let workers redo their task if it failed for a reason that may be temporary.

        Return the names of those workers.
        """
        names, self.retryable = self.retryable, set()
        for name in names:
            del self.rejected[name]
            self.retries[name] += 1
        return names

    def forgive(self, name: str) -> None:
        """Forget that a worker's answer in this round was rejected, and reset its retry count.

        The worker can then try its task again, for example after a restart that may have fixed it.
        """
        self.rejected.pop(name, None)
        self.retryable.discard(name)
        del self.retries[name]

    def withdraw(self, relay: str) -> None:
        """Discard a relay's earlier answer that it had no update, so the round waits for it again.

        Do nothing unless that answer was marked as provisional.
        """
        if relay in self.provisional:
            self.provisional.remove(relay)
            self.answers.pop(relay, None)
            self.forgive(relay)

    def _why_silent(self, name: str, now: float) -> str:
        if absence := self._roster.absence(name, now):
            return absence
        if not self._roster.is_connected(name):
            return "disconnected"
        return "no answer by round_timeout" if now >= self.deadline else "working"


@dataclass
class Applicant:
    """A connected worker that is not admitted yet."""

    instance: str
    evaluates: bool
    description: Description
    is_relay: bool = False
    sharing: Sharing = field(default_factory=Sharing)
    is_at_work: bool = False
    """Whether this process has already had a task of the job, as after the aggregator's restart."""
    trains: bool = True
    terms: AnalysisTerms | None = None
    """The analysis that the worker has named, if any."""
    layout: Layout | None = None
    has_loaded_model: bool = False
    """Whether the worker's weights were loaded from a saved model, as with `fine_tune_from`."""
    record: SiteRecord | None = None
    """What the worker has said about its code and settings. A relay has none of its own."""
    description_votes: list[Vote[Description]] = field(default_factory=list)
    """The descriptions of the data at a relay's sites. It is empty for any other worker."""
    layout_votes: list[Vote[Layout]] = field(default_factory=list)
    """The layouts of the models at a relay's sites. It is empty for any other worker."""


class Arrival(Enum):
    """Whether a worker that joins is new, has been restarted, or has only reconnected."""

    NEW = auto()
    RESTARTED = auto()
    RECONNECTED = auto()


class Admission:
    """Admits connecting workers to the job once their data and model match the job's."""

    def __init__(self, roster: Roster, declared: Schema, settings: AggregatorSettings) -> None:
        self.roster = roster
        self._settings = settings
        self.declared = declared
        """The parts of the data schema, such as its classes, that the user has specified in
        advance. The sites are not queried for those parts."""
        self.applicants: dict[str, Applicant] = {}
        self.refusals: dict[str, str] = {}
        self.schema: Schema | None = None
        self.packings: ModelPacking | None = None
        self.poll: Poll | None = None
        """The open queries to joining workers about their data, until the job has a schema."""
        self.poll_numbers = count(1)
        self.on_record: Callable[[str, SiteRecord], None] = lambda name, record: None
        """A callback that gets the name and the record of each site that is admitted."""

    def review(self, name: str) -> Arrival | None:
        """Admit a joining worker if its data and model match the job's, or refuse it if not.

        If it is admitted, return whether it is new, restarted or reconnected. Return None if it is
        refused, or must wait because the job's schema or a model layout is not known yet.
        """
        applicant = self.applicants[name]
        # A relay checks its own sites' data, so that one unfit site does not shut out the rest.
        schema = None if applicant.is_relay else self.schema
        if schema is not None and (difference := mismatch(applicant.description, schema)):
            remedy = "Give every site the same columns and labels"
            if self.declared != Schema():
                remedy += " as the job's schema or initial_model has, or give another --schema"
            self.refuse(name, f"{difference}. {remedy}.")
        elif self.packings is not None and applicant.layout is not None:
            difference = applicant.layout.difference(self.packings.layout, "the job's model")
            if difference is None:
                arrival = self._admit(name)
                if self._settings.secure_aggregation and not applicant.is_at_work:
                    self._refuse_exposed_evaluators(name)
                if name in self.refusals:
                    return None
                if applicant.record:
                    self.on_record(name, applicant.record)
                return arrival
            self.refuse(
                name,
                f"{difference}. Run the same estimator on every site, or start a new job with "
                "another --job or --store.",
            )
        return None

    def connected(self) -> set[str]:
        """Return the names of all connected workers, whether admitted or still waiting to be."""
        members = filter(self.roster.is_connected, self.roster.members)
        return {*members, *self.applicants} - self.refusals.keys()

    def count_connected(self) -> int:
        return len(self.connected()) if self.roster.members else len(self.applicants)

    def _admit(self, name: str) -> Arrival:
        applicant, known = self.applicants.pop(name), self.roster.members.get(name)
        self.roster.members[name] = Member(
            applicant.evaluates,
            applicant.instance,
            applicant.has_loaded_model,
            applicant.sharing,
            applicant.trains,
        )
        if known is None:
            return Arrival.NEW
        # A relay reconnects when it gains its first site that trains, or learns that it has none.
        is_same = (known.instance, known.trains) == (applicant.instance, applicant.trains)
        return Arrival.RECONNECTED if is_same else Arrival.RESTARTED

    def _refuse_exposed_evaluators(self, newcomer: str) -> None:
        """Once a masked job has all its workers, refuse those whose metrics no sum could hide.

        A worker that is already at work stays, if the job loses other evaluating sites later.
        """
        roster = self.roster
        if len(roster.members) < self._settings.workers:
            return
        for name, reason in exposed_evaluators(roster.members).items():
            is_at_work = name in roster.recorded and roster.recorded[name].farewell is None
            has_joined = roster.is_connected(name) and name not in self.applicants
            if name == newcomer or (has_joined and not is_at_work):
                self.refusals[name] = reason
                roster.remove(name, reason)

    def refuse(self, name: str, reason: str) -> None:
        del self.applicants[name]
        self.refusals[name] = reason


def exposed_evaluators(sites: Mapping[str, Member | Applicant]) -> dict[str, str]:
    """Return the sites of a masked job whose metrics no sum could hide, each with its refusal."""
    evaluators, hidden, refusals = 0, [], {}
    for name, site in sites.items():
        if site.evaluates and "metrics" not in site.sharing.withheld:
            evaluators += 1
            hidden += [] if "metrics" in site.sharing.disclosed else [name]
        if evaluators >= LARGEST_GROUP and len(hidden) > 1:
            return {}
    for name in hidden:
        needed = max(SMALLEST_GROUP, sites[name].sharing.min_peers + 1)
        if evaluators < needed:
            cause = f"fewer than {needed} of the job's sites give validation metrics"
        elif len(hidden) == 1:
            cause = "the other sites that evaluate disclose their metrics"
        else:
            continue
        refusals[name] = (
            f"{cause}, so no masked sum can hide this site's metrics. If they may be seen, "
            "give it --disclose metrics, and --disclose histograms for a pooled AUC. "
            "Otherwise leave out its --valid-data, or have more sites evaluate."
        )
    return refusals
