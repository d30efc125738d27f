"""Round 0, in which the first workers settle the job's schema, layout and initial weights."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import islice

from sedna_like.data.names import listed
from sedna_like.errors import InputError, JobError
from sedna_like.federated.logic.roster import Admission, Applicant, Member, Responses
from sedna_like.federated.logic.rounds import (
    ClosedRound,
    Phase,
    Round,
    TaskKind,
    format_reasons,
    min_updates,
    quorum_of,
)
from sedna_like.federated.logic.schema_polls import Averages, Polls, settle_schema
from sedna_like.federated.queries import (
    Poll,
    Vote,
)
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.weights.layout import PYTORCH, Layout, difference, framework_difference, other_base
from sedna_like.weights.packing import ModelPacking


@dataclass(frozen=True)
class InitialModel:
    """The layout and the classes of a job's `initial_model`, which each worker's model must fit."""

    layout: Layout
    classes: tuple[str, ...]
    is_framework_known: bool = False
    is_ordered: bool = True
    """Whether the initial model's tensors can be matched by position. It is false for a PyTorch
    state_dict, whose tensors are matched by name."""
    digests: tuple[str, ...] = ()
    """The digest of each of its tensors, to compare with those that the sites keep frozen."""

    def covered(self, offered: Layout) -> Layout:
        """Return the part of a worker's layout that the initial model stands for.

        Weights may come without the frozen tensors that the sites have for themselves.
        """
        lacks_them = len(self.layout.tensors) == len(offered.stored.tensors)
        if not self.is_ordered:
            frozen = set(offered.names) - set(offered.stored.names)
            lacks_them = frozen.isdisjoint(self.layout.names)
        return offered.stored if lacks_them and not self.layout.digests else offered

    def positions(self, offered: Layout) -> list[int]:
        """Match a worker's tensors to the tensors of the job's initial model, by name or by order.

        Return their indices in the initial model, in the order of the worker's layout `offered`.
        When matching by name, a tensor that the initial model lacks is skipped.
        """
        names = self.layout.names
        has_same_keys = self.layout.framework == PYTORCH and set(names) == set(offered.names)
        if self.is_ordered and not has_same_keys:
            return list(range(len(names)))
        position_of = {name: position for position, name in enumerate(names)}
        return [position_of[name] for name in offered.names if name in position_of]

    def difference(self, offered: Layout, classes: tuple[str, ...]) -> str | None:
        """Return why a worker's model cannot load the initial model's weights, or None if it can.

        If the job's `classes` extend the initial model's, a tensor's axis that has one entry per
        class may be longer in the worker's model.
        """
        if self.is_framework_known and offered.framework != self.layout.framework:
            return framework_difference(offered.framework, self.layout.framework, "initial_model")
        offered = self.covered(offered)
        if not self.is_ordered and (missing := set(offered.names) - set(self.layout.names)):
            return f"it has {listed(sorted(missing))}, which initial_model lacks"
        tensors = [self.layout.tensors[position] for position in self.positions(offered)]
        old = len(self.classes)
        if old and classes[:old] == self.classes:
            for index, (own, other) in enumerate(zip(tensors, offered.tensors, strict=False)):
                sizes = zip(own.shape, other.shape, strict=False)
                grown = {(before, after) for before, after in sizes if before != after}
                if len(own.shape) == len(other.shape) and grown == {(old, len(classes))}:
                    tensors[index] = replace(own, shape=other.shape)
        problem = difference(offered.tensors, tensors, "initial_model")
        return problem or self.frozen_difference(offered)

    def frozen_difference(self, offered: Layout) -> str | None:
        """Compare the frozen tensors that a worker or the initial model knows only by digest."""
        offered = self.covered(offered)
        for position, own in enumerate(self.positions(offered)):
            digest, label = offered.digests.get(position), offered.label(position)
            if digest and digest != self.digests[own]:
                return other_base(label, "initial_model")
            if not digest and own in self.layout.digests:
                return (
                    f"{label} must be sent, but initial_model is from a job with upload_frozen = "
                    "False, which has not stored it. An export of that job has all tensors"
                )
        return None


class Bootstrap(Round):
    """The job's round 0, in which workers join and the starting model is chosen.

    It agrees on the data schema and the model's tensor layout. Then, unless the job has an
    `initial` model, it asks one worker at a time for its weights, until one supplies them.

    Workers that only evaluate are waited for, but have no say in any of this. The job is therefore
    the same with and without them.
    """

    kind, phase = TaskKind.INITIALIZE, Phase.JOINING

    def __init__(
        self,
        admission: Admission,
        initial: InitialModel | None,
        settings: AggregatorSettings,
        now: float,
    ) -> None:
        super().__init__(0, admission.roster, settings, now)
        self._admission = admission
        self._initial = initial
        self.asks_for_weights = initial is None
        self._needs_trainers = not settings._only_validates
        self._quorum_suffices_at = now + settings.round_timeout
        self._failed: dict[str, str] = {}
        """The workers that could not give initial weights, and why."""
        self._polled: dict[str, Applicant] = {}
        """The joining workers that are being queried about their data, to agree on the schema."""
        self._polls: Polls | None = None
        self._unmasked: Averages = {}
        """A cache of the column means and variances computed from securely aggregated sums. They
        are never requested twice: if a site left in between, the difference between the two totals
        would reveal that site's own sums."""

    def advance(self, now: float) -> bool:
        admission, quorum = self._admission, quorum_of(self._settings)
        late, members = now >= self._quorum_suffices_at, self._roster.members
        if admission.schema is not None and not (
            admission.applicants or self._roster.remaining(now)
        ):
            self._start_again(now)
        while self._agree(now):
            self.newly_tasked |= admission.applicants.keys()
            for name in list(admission.applicants):
                admission.review(name)
        # Check the cheap count first, since this runs each time that a worker joins.
        may_suffice = self._suffice(members.values(), now)
        enough = bool(self.responses.asked) or (
            may_suffice and self._suffice([members[n] for n in self._roster.remaining(now)], now)
        )
        if enough and not self.asks_for_weights:
            self._ask_only(None, now)
            return True
        if self.responses.answers:
            self.responses.rejected = self._failed
            return True
        if enough and self.responses.is_settled_and_quiet(now):
            self._ask_next(now)
        self.is_stuck = not self.responses.asked and (
            enough or late or admission.count_connected() < quorum
        )
        return False

    def deadlines(self) -> list[float]:
        poll = self._admission.poll
        return [self._quorum_suffices_at, poll.deadline if poll else self.responses.deadline]

    def summary(self, missing: dict[str, str]) -> str:
        if self.responses.asked:
            return f"Waiting for the starting model{format_reasons(missing)}."
        if poll := self._admission.poll:
            silent = {name: "no answer yet" for name in poll.queries if poll.query_for(name)}
            return f"Waiting for the first workers to describe their data{format_reasons(silent)}."
        known = self._roster.members | self._admission.applicants
        joined = {
            name: "connected" if known[name].trains else "only evaluates"
            for name in self._admission.connected()
        }
        trainers = ""
        if self._needs_trainers and "only evaluates" in joined.values():
            trainers = f", with training data at {self._fewest_trainers()} or more"
        return (
            f"Waiting for {self._settings.workers} workers to join{trainers}: "
            f"{len(joined)} so far{format_reasons(joined)}."
        )

    def close(self, now: float) -> ClosedRound:
        self._roster.count_places(self._settings.workers)
        return super().close(now)

    def _suffice(self, workers: Collection[Applicant | Member], now: float) -> bool:
        """Return whether these workers are enough: all at first, and a quorum after the timeout."""
        settings, is_late = self._settings, now >= self._quorum_suffices_at
        if not is_late and len(workers) < settings.workers:
            return False
        if not self._needs_trainers:
            return len(workers) >= quorum_of(settings) or not is_late
        trainers = sum(each.trains for each in workers)
        places = max(0, min(len(workers), settings.workers) - trainers)
        return trainers >= (quorum_of(settings, 0, places) if is_late else self._fewest_trainers())

    def _fewest_trainers(self) -> int:
        return self._settings.quorum or min_updates(self._settings)

    def _voters(self, sites: dict[str, Applicant]) -> dict[str, Applicant]:
        """Return the sites whose data decides the schema: those that train, if the job does."""
        everyone = self._settings._only_validates
        return {name: each for name, each in sites.items() if each.trains or everyone}

    def _questions(self, sites: dict[str, Applicant]) -> Polls:
        """Return a generator that works out the job's data schema by querying the joining `sites`.

        It yields each batch of queries about the sites' data, and is sent their answers.
        """
        known = self._unmasked if self._settings.secure_aggregation else {}
        return settle_schema(self._admission, sites, self._settings, known)

    def _poll(self, now: float) -> bool:
        """Advance the queries to the joining sites about their data. Return whether all are done.

        The queries restart if a site leaves, or does not answer in time while enough others can.
        """
        admission, sites = self._admission, dict(self._admission.applicants)
        poll = admission.poll
        if poll and now >= poll.deadline:
            silent = [name for name in sites if poll.query_for(name)]
            others = [each for name, each in sites.items() if not poll.query_for(name)]
            for name in silent if self._suffice(others, now) else ():
                del sites[name]
                if poll.is_for_masked_sums:
                    # Late sums would complete a second total, and the difference would reveal them.
                    admission.refuse(name, "its masked sums came too late. Start it again.")
        gone = {name for name, each in self._polled.items() if sites.get(name) is not each}
        if poll and poll.is_for_masked_sums:
            gone -= poll.answers.keys()  # The total can still be completed, so it must be kept.
        if gone:
            self._polled, self._polls = {}, None
        if self._polls is None:
            admission.poll = None
            if not self._suffice(sites.values(), now):
                return False
            self._polled = self._voters(sites)
            self._polls = self._questions(self._polled)
        while not (poll := admission.poll) or len(poll.answers) == len(poll.queries):
            try:
                queries = self._polls.send(poll.answers) if poll else next(self._polls)
            except StopIteration:
                self.newly_tasked |= self._polled.keys()
                self._polled, self._polls, admission.poll = {}, None, None
                return True
            deadline = now + self._settings.round_timeout
            admission.poll = Poll(next(admission.poll_numbers), queries, deadline)
            self.newly_tasked |= queries.keys()
        return False

    def _start_again(self, now: float) -> None:
        """Restart the job's set-up after all workers are lost, discarding its schema and layout."""
        self._admission.schema = self._admission.packings = None
        self._roster.restore({}, now)
        self._failed.clear()
        self._unmasked.clear()
        self._ask_only(None, now)

    def _agree(self, now: float) -> bool:
        """Take the next step in choosing the job's data schema, and then its model's tensor layout.

        Both are chosen from what the joining workers report, once enough of them are there to
        report it. Return whether this call has fixed the schema or the layout.
        """
        admission = self._admission
        applicants = admission.applicants
        if admission.schema is None:
            may_ask = bool(self._polls) or self._suffice(applicants.values(), now)
            return may_ask and self._poll(now)
        if admission.packings is None and (votes := self._layout_votes(now)):
            admission.packings = ModelPacking(self._choose_layout(votes))
            return True
        return False

    def _layout_votes(self, now: float) -> list[Vote[Layout]]:
        """Return each distinct layout of the joining sites' models, in the order of their names.

        The list is empty until enough workers have reported their layouts.
        """
        applicants, is_late = self._admission.applicants.items(), now >= self._quorum_suffices_at
        # This runs whenever a worker reports, so stop as soon as too many are seen to be missing.
        missing = (
            name for name, each in reversed(applicants) if not (each.layout or each.layout_votes)
        )
        spare = max(0, len(applicants) - self._settings.workers)
        if not is_late and next(islice(missing, spare, None), None):
            return []
        offers = {name: each for name, each in applicants if each.layout or each.layout_votes}
        if not self._suffice(offers.values(), now):
            return []
        offers = self._voters(offers) or offers  # A relay may have no site that trains.
        votes = [Vote(name, 1, each.layout) for name, each in offers.items() if each.layout]
        votes += [vote for name in sorted(offers) for vote in offers[name].layout_votes]
        totals: dict[Layout, Vote[Layout]] = {}
        for vote in sorted(votes, key=lambda vote: vote.first_site):
            total = totals.get(vote.choice, vote._replace(sites=0))
            totals[vote.choice] = total._replace(sites=total.sites + vote.sites)
        return list(totals.values())

    def _ask_next(self, now: float) -> None:
        """Ask the next worker to upload its weights as the job's initial model.

        Workers are tried in name order, skipping those that are lost or have failed. If some
        workers have loaded a stored model, only they are asked.
        """
        roster, absent = self._roster, self.responses.absent(now)
        self._failed |= self.responses.rejected
        self._failed |= {name: why for name, why in absent.items() if not roster.absence(name, now)}
        candidates = {*roster.members, *roster.departures} - self._failed.keys()
        candidates = {name for name in candidates if not roster.only_evaluates(name)}
        loaded = {n for n, each in roster.members.items() if each.has_loaded_model and each.trains}
        if loaded and not (candidates := candidates & loaded):
            raise InputError(
                f"No worker that has loaded a stored model could give it as the starting model"
                f"{format_reasons(self._failed)}. A site with masks or epsilon never does. Give "
                "that model to the aggregator, as initial_model."
            )
        if not candidates:
            raise JobError(
                f"No worker could give a starting model{format_reasons(self._failed)}. "
                "Fix the estimator's first weights, or give initial_model."
            )
        self._ask_only(min(candidates & roster.remaining(now), default=None), now)

    def _ask_only(self, name: str | None, now: float) -> None:
        self.responses = Responses(self._roster, now, self._settings.round_timeout)
        self._ask([name] if name else [])

    def _choose_layout(self, votes: list[Vote[Layout]]) -> Layout:
        """Choose the job's tensor layout: the one that most sites' models have.

        Layouts that cannot load the job's initial model are ignored. In a tie, the layout of the
        site whose name sorts first wins.
        """
        fitting = [vote for vote in votes if not self._mismatch(vote.choice)]
        if not fitting:
            first, _, layout = votes[0]
            raise InputError(
                f"initial_model fits no worker's model. On '{first}', "
                f"{self._mismatch(layout)}. Give weights of the workers' model."
            )
        return max(fitting, key=lambda vote: vote.sites).choice

    def _mismatch(self, layout: Layout) -> str | None:
        if self._initial is None:
            return None
        assert self._admission.schema is not None
        return self._initial.difference(layout, self._admission.schema.classes)
