"""The aggregator's state machine, which tracks a job's workers and opens and closes its rounds."""

from collections.abc import Callable, Mapping

from sedna_like.analyses.base import Analysis
from sedna_like.data import Schema
from sedna_like.data.schema.description import Description
from sedna_like.errors import JobError
from sedna_like.federated.logic.analysis import AnalysisRound
from sedna_like.federated.logic.bootstrap import Bootstrap, InitialModel
from sedna_like.federated.logic.buffered import BufferedRound
from sedna_like.federated.logic.roster import Admission, Applicant, Roster
from sedna_like.federated.logic.rounds import (
    ClosedRound,
    Evaluation,
    JobStatus,
    Phase,
    Release,
    Round,
    StepReply,
    Task,
    TaskKind,
    TrainingRound,
)
from sedna_like.federated.queries import Answer, Query, Vote
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.storage.job_record import SiteRecord
from sedna_like.storage.records import Contribution, Enrolment
from sedna_like.weights.layout import Layout
from sedna_like.weights.packing import ModelPacking

WITHHELD = "withheld for site-level privacy"


class JobState:
    """The aggregator's state machine, which tracks a job's workers and open rounds.

    Only its own methods change it. `tasks_for` says what a worker should be doing now, so a worker
    that reconnects needs no replay, and `advance` says what the aggregator should store next.

    Args:
        initial: The job's `initial_model`, if it has one.
        declared: The parts of the data schema that the job's settings fix in advance.
        round_kind: The class that implements a synchronous training round.
        evaluation_kind: The class that implements the evaluation of a stored model.
    """

    def __init__(
        self,
        settings: AggregatorSettings,
        now: float,
        initial: InitialModel | None,
        declared: Schema | None = None,
        round_kind: type[TrainingRound] = TrainingRound,
        evaluation_kind: type[Evaluation] = Evaluation,
    ) -> None:
        self._evaluation_kind = evaluation_kind
        self._round_kind = BufferedRound if settings.buffer_size else round_kind
        self.settings = settings
        self.on_change: Callable[[], None] = lambda: None
        """A callback that wakes the server's main loop whenever a worker's event changes this
        state."""
        self._roster = Roster(settings.lost_after, settings.forget_after)
        self._admission = Admission(self._roster, declared or Schema(), settings)
        self.on_record: Callable[[str, SiteRecord], None] = lambda name, record: None
        """A callback that gets the name and the record of each site that is admitted."""
        self._admission.on_record = lambda name, record: self.on_record(name, record)
        self.declares_categories = bool(settings.schema and self._admission.declared.columns)
        """Whether the user listed the values of the categorical columns in the job's `schema`
        setting. If not, those values come from the initial model or from the sites' data."""
        self._stored_round: int | None = None
        self._last_round = settings.rounds
        analysis: object = settings.analysis
        self.analysis = (
            AnalysisRound(self._admission, analysis, settings, now)
            if isinstance(analysis, Analysis)
            else None
        )
        """The exchanges of the job's analysis, which take the place of choosing a first model."""
        self._next: Round | None = self.analysis or Bootstrap(
            self._admission, initial, settings, now
        )
        """The open round whose result will be the next global model."""
        self._evaluation: Evaluation | None = None
        self._release: Release | None = None
        self._closing: Phase | None = None
        """The phase to report while a closed round is being combined or stored, or else None."""
        self._stuck_since: float | None = None
        self._may_stop = False
        self._is_evaluated = False
        """Whether the workers' evaluation of the last stored model has been started."""
        self._newly_tasked: set[str] = set()

    # Events from workers.

    def connect(self, name: str, applicant: Applicant) -> None:
        self._admission.applicants[name] = applicant
        self._roster.connect(name)
        self._review(name)

    def take_answer(self, name: str, answer: Answer) -> None:
        """Record a worker's answer to the aggregator's pending query about the worker's data.

        The caller must first check with `open_query` that such a query is pending.
        """
        assert self._admission.poll
        self._admission.poll.answers[name] = answer
        if isinstance(answer, Description):
            self._admission.applicants[name].description = answer
        elif isinstance(answer, list):
            self._admission.applicants[name].description_votes = answer
        self.on_change()

    def take_layout_votes(self, relay: str, votes: list[Vote[Layout]]) -> None:
        """Record the layouts of the models at a relay's sites, for the choice of the job's layout.

        This does not admit the relay. It offers the chosen layout once enough of its sites have it.
        """
        if applicant := self._admission.applicants.get(relay):
            applicant.layout_votes = votes
            self.on_change()

    def offer_layout(
        self,
        name: str,
        layout: Layout,
        has_loaded_model: bool = False,
        record: SiteRecord | None = None,
    ) -> None:
        if applicant := self._admission.applicants.get(name):
            applicant.layout, applicant.has_loaded_model = layout, has_loaded_model
            applicant.record = record
            self._review(name)

    def take_relayed_record(self, relay: str, site: str, record: SiteRecord) -> None:
        """Note the record of a site behind a relay, if that relay has been admitted."""
        if relay in self._roster.members:
            self.on_record(f"{relay}/{site}", record)

    def accept(
        self,
        name: str,
        task: Task,
        answer: Contribution,
        now: float,
        reply: StepReply | None = None,
    ) -> None:
        """Record a worker's update or evaluation in the open round that `task` belongs to."""
        self._round_of(task).accept(name, answer, now, reply or StepReply())
        self.on_change()

    def reject(self, name: str, task: Task, reason: str, *, retryable: bool = False) -> None:
        self._round_of(task).responses.reject(name, self._public(reason), retryable=retryable)
        self.on_change()

    def excuse(self, name: str, task: Task) -> None:
        """Stop waiting for a relay's answer to a task that none of its sites can do."""
        self._round_of(task).responses.asked.discard(name)
        self.on_change()

    def note_left_out(
        self, relay: str, task: Task, rejected: Mapping[str, str], absent: Mapping[str, str]
    ) -> None:
        """Record the sites that a relay has left out of its answer, with the reasons."""
        responses = self._round_of(task).responses
        responses.rejected_sites |= {f"{relay}/{site}": why for site, why in rejected.items()}
        responses.absent_sites |= {f"{relay}/{site}": why for site, why in absent.items()}

    def note_provisional(self, relay: str, task: Task) -> None:
        """Mark a relay's answer to `task` as provisional, so that a later update can replace it.

        This is for a relay that has reported a failure or no samples. Its sites may still deliver
        an update before the round closes.
        """
        self._round_of(task).responses.provisional.add(relay)

    def withdraw_provisional(self, relay: str, round: int) -> None:
        """Discard a relay's earlier report that it had too few sites or no samples in `round`.

        This is called when the relay offers an update for that round after all.
        """
        if self._next and self._next.number == round:
            self._next.responses.withdraw(relay)

    def note_saved(self, name: str, state_round: int, epsilon: float) -> None:
        """Record the last round for which a worker saved its state, and its spent DP-SGD epsilon.

        Both values are sent back with the worker's tasks, so that it can detect the loss of its
        state file or privacy ledger.
        """
        self._roster.note_saved(name, state_round, epsilon)

    def note_transfer(self, name: str, until: float) -> None:
        """Record that a worker is uploading or downloading weights.

        A round may wait past its deadline for that transfer, up to the time `until`.
        """
        self._roster.note_transfer(name, until)

    def confirm_final_model(self, name: str, now: float) -> None:
        if self._release:
            self._release.responses.accept(name, Contribution(0), now)

    def disconnect(self, name: str, now: float, farewell: str | None = None) -> None:
        self._admission.applicants.pop(name, None)
        farewell = self._admission.refusals.pop(name, farewell)
        self._roster.disconnect(name, now)
        if farewell is not None and name in self._roster.members:
            self._remove(name, farewell)
        elif farewell is not None and self.analysis:
            self.analysis.farewells[name] = farewell
        self.on_change()

    # Events from the aggregator.

    def resume(
        self,
        schema: Schema,
        packings: ModelPacking,
        enrolled: Mapping[str, Enrolment],
        now: float,
        evaluating_places: int | None = None,
    ) -> None:
        """Restore a stored job's data schema, model layout and workers, skipping the joining round.

        Call `announce` next, with the last stored round. `evaluating_places` is how many of the
        job's `workers` were sites that only evaluate when it started. If it is None, that number is
        counted from the `enrolled` workers.
        """
        self._admission.schema, self._admission.packings, self._next = schema, packings, None
        self._roster.restore(enrolled, now)
        if evaluating_places is None:
            self._roster.count_places(self.settings.workers)
        else:
            self._roster.evaluating_places = evaluating_places

    def advance(self, now: float) -> ClosedRound | None:
        """Bring the job up to time `now`: remove long-absent workers, and open or close rounds.

        Return the round that has just closed, which the caller must store next, or None.
        """
        self._closing = None
        for name, reason in self._roster.overdue(now).items():
            self._remove(name, reason)
        self._open_next(now)
        round, evaluation, holding_up = self._next, self._evaluation, None
        # A buffered round may close while an evaluation is open. Other rounds wait for it.
        is_buffered = isinstance(round, BufferedRound)
        if round and not round.advance(now):
            holding_up = round
        elif evaluation and not is_buffered and not evaluation.advance(now):
            holding_up = evaluation
        self._give_up_if_stuck_too_long(holding_up is not None and holding_up.is_stuck, now)
        if evaluation:
            # While a synchronous round trains, a late evaluation costs nothing to wait for.
            is_due = evaluation.advance(now) if is_buffered else not holding_up
            if is_due or evaluation.is_complete():
                return self._close_evaluation(now)
        if round and not holding_up:
            self._newly_tasked |= round.newly_tasked  # A successor takes their tasks over.
            self._next, self._closing = round.successor(now), Phase.REDUCING
            self._roster.record()
            return round.close(now)
        return None

    def begin_storing(self) -> None:
        """Set the job's phase to STORING, once a closed round's updates have been combined."""
        self._closing = Phase.STORING

    def announce(
        self, round: int, now: float, *, evaluated: bool = False, may_stop: bool = False
    ) -> None:
        """Record that the global model of `round` is stored, which lets the job move on.

        The workers can then evaluate that model, and train the next round. If `may_stop` is true,
        the next round waits for the evaluation, whose result may stop the job early.
        """
        self._stored_round, self._stuck_since, self._may_stop = round, None, may_stop
        self._is_evaluated = evaluated
        self._open_evaluation(now)

    def stop_after(self, round: int) -> None:
        """Stop the job early, after `round` or the last stored round, whichever is later."""
        self._last_round = max(round, self._stored_round or 0)

    def take_newly_tasked(self) -> set[str]:
        """Return the names of the workers whose tasks have changed since the last call."""
        names, self._newly_tasked = self._newly_tasked | self._admission.refusals.keys(), set()
        for round in self._open_rounds():
            names |= round.newly_tasked
            round.newly_tasked = set()
        return names

    # Questions about a worker.

    def tasks_for(self, name: str) -> list[Task]:
        if self.refusal_of(name):
            return []
        applicant = self._admission.applicants.get(name)
        if self.schema is None:
            poll = self._admission.poll
            is_asked = applicant and poll and poll.query_for(name)
            return [Task(TaskKind.QUERY, poll.number)] if poll and is_asked else []
        rounds = [] if applicant else self._open_rounds()
        tasks = [task for round in rounds if (task := round.task_for(name))]
        # A worker would drop a task on seeing one with a later model.
        oldest = min((task.model_round for task in tasks), default=0)
        return [Task(TaskKind.BUILD), *(task for task in tasks if task.model_round == oldest)]

    def wants_update_of(self, name: str) -> bool:
        """Say whether the open round awaits this worker's update, or has counted it."""
        given = self._next.responses if self._next else None
        return given is not None and name in given.asked and name not in given.rejected

    def open_task(self, name: str, round: int, *kinds: TaskKind) -> Task | None:
        """Return a worker's unanswered task in `round` that is of one of `kinds`, or None."""
        tasks = self.tasks_for(name)
        return next((task for task in tasks if task.round == round and task.kind in kinds), None)

    def saved_by(self, name: str) -> tuple[int, float]:
        """Return the last round for which a worker saved its state, and its spent epsilon.

        Both are the values that the worker itself has reported.
        """
        return self._roster.state_rounds.get(name, 0), self._roster.epsilons.get(name, 0.0)

    def open_query(self, name: str, number: int) -> Query | None:
        """Return the query about its data that worker `name` has yet to answer, or None.

        `number` is the id of the batch of queries. An outdated id gives None.
        """
        poll = self._admission.poll
        return (
            poll.query_for(name) if poll and self.open_task(name, number, TaskKind.QUERY) else None
        )

    def refusal_of(self, name: str) -> str | None:
        return self._admission.refusals.get(name)

    def has_room_for(self, name: str, most: int) -> bool:
        """Return whether a worker may join: it is known, or the job has under `most` workers."""
        members, applicants = self._roster.members, self._admission.applicants
        is_known = name in members or name in applicants or name in self._roster.departures
        return is_known or len(members) + len(applicants) < most

    # Questions about the job.

    @property
    def schema(self) -> Schema | None:
        return self._admission.schema

    @property
    def has_layout(self) -> bool:
        return self._admission.packings is not None

    @property
    def packings(self) -> ModelPacking:
        """The positions of the model's tensors in the byte buffers in which it is sent and stored.

        The positions can change until the job's initial model (round 0) is stored.
        """
        assert self._admission.packings is not None
        return self._admission.packings

    @property
    def stored_round(self) -> int | None:
        return self._stored_round

    @property
    def last_round(self) -> int:
        """The round with which the job ends: its `rounds`, or an earlier one if it stops early."""
        return self._last_round

    @property
    def evaluating_places(self) -> int:
        """How many of the job's `workers` were sites that only evaluate, when it started."""
        return self._roster.evaluating_places

    @property
    def has_ended(self) -> bool:
        """Whether the job's last model is stored, and so is its evaluation if it gets one."""
        is_last = self._stored_round is not None and self._stored_round >= self._last_round
        return is_last and self._is_evaluated and self._evaluation is None

    @property
    def phase(self) -> Phase:
        rounds = self._open_rounds()
        return self._closing or (rounds[-1].phase if rounds else Phase.STORING)

    @property
    def round_in_evaluation(self) -> int | None:
        return self._evaluation.number if self._evaluation else None

    @property
    def is_evaluating(self) -> bool:
        """Whether workers are evaluating the last stored model, which the next round waits for."""
        return self._evaluation is not None and not isinstance(self._next, BufferedRound)

    @property
    def is_stuck(self) -> bool:
        return self._stuck_since is not None

    def is_hopeless(self, now: float) -> bool:
        return any(round.is_hopeless(now) for round in self._open_rounds())

    def is_over(self, now: float) -> bool:
        return self._release is not None and self._release.advance(now)

    def model_rounds(self) -> set[int]:
        """Return the numbers of the rounds whose global models unfinished tasks still need."""
        return {number for round in self._open_rounds() for number in round.model_rounds()}

    def enrolments(self) -> dict[str, Enrolment]:
        """Return the job's worker list as of the last closed round, for that round's manifest."""
        return self._roster.recorded

    def next_deadline(self, now: float) -> float | None:
        """Return the time of the job's next timeout, at which `advance` must be called."""
        times = [time for round in self._open_rounds() for time in round.deadlines()]
        times += self._roster.deadlines(now)
        if self._stuck_since is not None:
            times.append(self._stuck_since + self.settings.give_up_after)
        return min((time for time in times if time > now), default=None)

    def status(self, now: float) -> JobStatus:
        rounds = self._open_rounds()
        missing = {name: why for each in rounds for name, why in each.missing(now).items()}
        shown = next((each for each in rounds if each.is_stuck), rounds[-1] if rounds else None)
        following = 0 if self._stored_round is None else self._stored_round + 1
        return JobStatus(
            job=self.settings.job,
            phase=self.phase.value,
            round=min(following, self._last_round),
            rounds=self.settings.rounds,
            connected=sorted(self._admission.connected()),
            waiting_for=missing,
            summary=shown.summary(missing) if shown else "A round is being stored.",
        )

    def _public(self, reason: str) -> str:
        """Return the text to store for a site's error message `reason`.

        Under site-level differential privacy it is a placeholder, since an error could reveal the
        site's data. Otherwise it is the message itself.
        """
        return WITHHELD if reason and self.settings.site_epsilon else reason

    def _open_rounds(self) -> list[Round]:
        """List the open rounds, in the order in which a worker does their tasks."""
        return [round for round in (self._evaluation, self._next, self._release) if round]

    def _round_of(self, task: Task) -> Round:
        return next(round for round in self._open_rounds() if round.kind == task.kind)

    def _review(self, name: str) -> None:
        applicant = self._admission.applicants[name]
        is_known = applicant.is_at_work or name in self._roster.members
        if self._release and not (applicant.trains or is_known):
            self._admission.refuse(
                name,
                "the job has ended, so no score of this site would be stored. To evaluate its "
                "model here, start a new job with --rounds 0, and this one as --initial-model.",
            )
        elif arrival := self._admission.review(name):
            for round in self._open_rounds():
                round.admit(name, arrival)
        self.on_change()

    def _remove(self, name: str, reason: str) -> None:
        self._roster.remove(name, self._public(reason))
        for round in self._open_rounds():
            round.dismiss(name)

    def _open_evaluation(self, now: float) -> None:
        """Open a round in which the workers evaluate the last stored model.

        Do nothing if that model's evaluation was already started, or an earlier one is still open.
        """
        if self._evaluation or self._is_evaluated or self._stored_round is None:
            return
        evaluation = self._evaluation_kind(self._stored_round, self._roster, self.settings, now)
        self._evaluation = evaluation if evaluation.responses.asked else None
        self._is_evaluated = True

    def _close_evaluation(self, now: float) -> ClosedRound:
        assert self._evaluation is not None
        evaluation, self._evaluation, self._closing = self._evaluation, None, Phase.STORING
        self._newly_tasked |= evaluation.responses.unanswered()
        return evaluation.close(now)

    def _open_next(self, now: float) -> None:
        """Open the job's next training round, if one is due.

        After the last training round, open the step in which workers download the final model
        instead.
        """
        if self._release or self._stored_round is None:
            return
        self._open_evaluation(now)
        finished, is_buffered = self._stored_round >= self._last_round, self.settings.buffer_size
        if finished and self._next:
            self._newly_tasked |= self._next.responses.asked
            self._next = None
        if self._next or (self._evaluation and (finished or (self._may_stop and not is_buffered))):
            return
        if finished:
            self._release = Release(self._stored_round, self._roster, self.settings, now)
        else:
            self._next = self._round_kind(self._stored_round + 1, self._roster, self.settings, now)

    def _give_up_if_stuck_too_long(self, stuck: bool, now: float) -> None:
        if not stuck:
            self._stuck_since = None
        elif self._stuck_since is None:
            self._stuck_since = now
        elif now >= self._stuck_since + self.settings.give_up_after:
            raise JobError(
                f"Job '{self.settings.job}' gave up after {self.settings.give_up_after:g} s. "
                f"{self.status(now).summary} Start the same command again to resume."
            )
