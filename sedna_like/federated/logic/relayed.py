"""The state machine of a relay, the intermediate aggregator for a group of sites.

The job's aggregator decides when a relay's rounds open, and the usual rules close them.
"""

import msgspec

from sedna_like.data import Schema
from sedna_like.data.schema.agreement import merged, mismatch
from sedna_like.data.schema.description import Description
from sedna_like.federated.logic.bootstrap import Bootstrap
from sedna_like.federated.logic.roster import Admission, Applicant, Member
from sedna_like.federated.logic.rounds import (
    ClosedRound,
    Evaluation,
    Release,
    Task,
    TaskKind,
    TrainingRound,
)
from sedna_like.federated.logic.schema_polls import Polls
from sedna_like.federated.logic.state import JobState
from sedna_like.federated.queries import ColumnQuery, DescriptionQuery, Sums, Vote, add_sums
from sedna_like.settings.peers import MAX_ROUNDS, AggregatorSettings
from sedna_like.storage.records import Enrolment
from sedna_like.weights.layout import Layout
from sedna_like.weights.packing import ModelPacking


class JoiningStep(Bootstrap):
    """One step of a job's set-up (round 0) at a relay.

    The step collects one thing from the relay's sites: their answers to a query about their data,
    their models' tensor layouts, or one site's initial weights.
    """

    query: DescriptionQuery | ColumnQuery | None = None
    answer: list[Vote[Description]] | Sums = ()
    """The combined answer of a relay's sites to a data query, once all of them have answered."""
    layouts: list[Vote[Layout]]
    """The layouts of the sites' models, if this step has collected them for the aggregator."""

    def __init__(self, admission: Admission, settings: AggregatorSettings, now: float) -> None:
        super().__init__(admission, None, settings, now)
        self._needs_trainers = False  # The job's sites that train may all be elsewhere.

    def advance(self, now: float) -> bool:
        admission = self._admission
        if admission.schema is None:
            if self.query is None:
                return False  # The relay is waiting for the aggregator, and not for its sites.
            self.is_stuck = not self._poll(now)
            return not self.is_stuck
        # Only the aggregator chooses a layout, since it alone hears from all sites of the job.
        self.layouts = [] if admission.packings else self._layout_votes(now)
        return bool(self.layouts) or super().advance(now)

    def _voters(self, sites: dict[str, Applicant]) -> dict[str, Applicant]:
        # A relay that has said that it only evaluates is queried only by a job with 0 rounds.
        return super()._voters(sites) or (sites if len(sites) >= self._settings.workers else {})

    def _questions(self, sites: dict[str, Applicant]) -> Polls:
        if isinstance(self.query, DescriptionQuery):
            self.answer = _merged_by_form((yield dict.fromkeys(sites, self.query)))
        elif self.query:
            schema = self.query.schema or Schema()
            query = msgspec.structs.replace(self.query, schema=None)
            fitting = [n for n, each in sites.items() if not mismatch(each.description, schema)]
            answers = yield dict.fromkeys(fitting, query)
            self.answer = add_sums([(0,) * query.length, *answers.values()])

    def _start_again(self, now: float) -> None:
        """Do nothing, so that a relay keeps the job's data schema when all its sites disconnect.

        This overrides the aggregator's behaviour, which is to restart the job's set-up.
        """


def _merged_by_form(descriptions: dict[str, Description]) -> list[Vote[Description]]:
    """Merge the data descriptions of sites that differ only in their classes and category values.

    Return one vote for each merged description, with the number of sites behind it.
    """
    groups: dict[tuple[bytes, bool], dict[str, Description]] = {}
    for name, each in descriptions.items():
        form = msgspec.json.encode(each.with_texts()), bool(each.labels)
        groups.setdefault(form, {})[name] = each
    return [Vote(min(group), len(group), merged(group)) for group in groups.values()]


class RelayState(JobState):
    """A relay's state machine for its sites. It opens rounds only for the aggregator's tasks."""

    def __init__(self, settings: AggregatorSettings, now: float) -> None:
        super().__init__(settings, now, None)
        self._started_at = now
        self._unknown: list[str] = []
        """Placeholder names for the sites that a restarted relay expects to reconnect. A relay does
        not store its sites' names, so each site that connects replaces one placeholder."""
        self.gather(None)

    @property
    def has_loaded_model(self) -> bool:
        return any(each.has_loaded_model and each.trains for each in self._roster.members.values())

    @property
    def only_evaluates(self) -> bool:
        """Whether all the sites that the relay waits for have come, and none of them trains."""
        roster, applicants = self._roster, self._admission.applicants
        known = roster.members, roster.departures, applicants
        if any(each.trains for sites in known for each in sites.values()):
            return False
        return len(set().union(*known)) >= self.settings.workers

    @property
    def is_asking_for_weights(self) -> bool:
        return isinstance(self._next, JoiningStep) and self._next.asks_for_weights

    @property
    def stuck_training(self) -> TrainingRound | None:
        """The relay's current training round if it is stuck, or else None.

        A round is stuck if too few of the relay's sites can send updates for it to finish.
        """
        return self._next if isinstance(self._next, TrainingRound) and self._next.is_stuck else None

    def gather(self, query: DescriptionQuery | ColumnQuery | None) -> JoiningStep:
        """Start collecting the answers of a relay's sites to a `query` about their data.

        If `query` is None, collect the tensor layouts of the sites' models instead.
        """
        # All steps share one deadline, so that a missing site is waited for only once.
        self._next = step = JoiningStep(self._admission, self.settings, self._started_at)
        step.query, step.asks_for_weights = query, False
        self._newly_tasked |= self._admission.applicants.keys()
        self.on_change()
        return step

    def admit_sites(self, schema: Schema, layout: Layout | None, now: float) -> JoiningStep:
        """Set the job's data schema at a relay, and ask the waiting sites to build their models.

        `layout` is the tensor layout that those models must have, or None if the job has none yet.
        Without it, no site is admitted: the returned step only collects the sites' layouts, and
        this is called again with the layout that the aggregator has chosen.
        """
        applicants, is_second_call = self._admission.applicants, self.schema is not None
        self._admission.schema = schema
        step = self.gather(None)
        if layout is not None and is_second_call:
            self._admission.packings = ModelPacking(layout)
        elif layout is not None:
            # A restarted aggregator waits `lost_after` for the workers in its stored roster. A
            # relay stores no names, so it waits in the same way for `workers` sites.
            self._unknown = [f"unknown site {n}" for n in range(self.settings.workers, 0, -1)]
            roster = dict.fromkeys(self._unknown, Enrolment(evaluates=True))
            self.resume(schema, ModelPacking(layout), roster, now)
        for name, applicant in list(applicants.items()):
            self.connect(name, applicant)
        return step

    def forget_sites(self, now: float) -> None:
        """Clear a relay's schema, model layout and list of sites. Disconnect the sites first."""
        self._admission.schema = self._admission.packings = None
        self._roster.restore({}, now)

    def connect(self, name: str, applicant: Applicant) -> None:
        roster = self._roster
        is_new = name not in roster.members and name not in roster.departures
        if is_new and self._unknown and (unknown := self._unknown.pop()) in roster.members:
            roster.remove(unknown, "")
            del roster.departures[unknown]
            roster.members[name] = Member(applicant.evaluates, trains=applicant.trains)
            roster.evaluating_places += not applicant.trains
            for round in self._open_rounds():
                round.ask_instead(name, unknown)
        super().connect(name, applicant)

    def open(self, task: Task, now: float, *, is_final: bool) -> None:
        """Open a round in which the relay's sites do the aggregator's `task`.

        `is_final` says whether the task's model is the job's final one.
        """
        arguments = task.round, self._roster, self.settings, now
        if task.kind == TaskKind.INITIALIZE:
            self.gather(None).asks_for_weights = True
            return
        self._stored_round = task.model_round
        self._last_round = task.model_round if is_final else MAX_ROUNDS
        if task.kind == TaskKind.EVALUATE:
            self._evaluation = Evaluation(*arguments)
        elif task.kind == TaskKind.TRAIN:
            self._next = self._round_kind(*arguments)
        else:
            self._release = Release(*arguments)
        self.on_change()

    def abandon_rounds(self) -> None:
        """Discard a relay's unfinished rounds, whose results the aggregator no longer needs."""
        self._next = self._evaluation = self._release = self._stuck_since = None

    def advance(self, now: float) -> ClosedRound | None:
        closed = super().advance(now)
        # The job may go on without a stuck relay's update, and then needs its evaluation first.
        if (
            not closed
            and self.stuck_training
            and self._evaluation
            and self._evaluation.advance(now)
        ):
            return self._close_evaluation(now)
        return closed

    def _give_up_if_stuck_too_long(self, stuck: bool, now: float) -> None:
        # The aggregator is told of a stuck training round, and decides how long the job waits.
        if self.stuck_training:
            self._stuck_since = now
        super()._give_up_if_stuck_too_long(stuck, now)

    def _open_next(self, now: float) -> None:
        """Do nothing: a relay opens its next round only when the aggregator sends it a task."""
