"""Drive the round logic with joins, losses, duplicates, delays and restarts."""

from collections import defaultdict

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from sedna_like.data.schema.description import Description
from sedna_like.errors import JobError
from sedna_like.federated.logic.roster import Applicant
from sedna_like.federated.logic.rounds import TaskKind
from sedna_like.federated.logic.state import JobState
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.storage.records import Contribution
from sedna_like.weights.layout import Layout
from sedna_like.weights.packing import ModelPacking

NAMES = "abcd"
LAYOUT, OTHER_LAYOUT = (Layout.of([np.zeros(size)]) for size in (1, 2))
ROUNDS, TIMEOUT, LOST_AFTER = 4, 100, 10
names = st.sampled_from(NAMES)


class Job(RuleBasedStateMachine):
    @initialize(sample_size=st.sampled_from([None, 2]), early=st.sets(names))
    def start(self, sample_size, early):
        self.settings = AggregatorSettings(
            job="job",
            workers=3,
            rounds=ROUNDS,
            sample_size=sample_size,
            round_timeout=TIMEOUT,
            lost_after=LOST_AFTER,
            give_up_after=10**9,
        )
        self.now, self.runs = 0, 0
        self.manifests, self.evaluated = [], set()
        self.restart()
        for name in sorted(early):
            self.join(name)

    @rule()
    def restart(self):
        self.state = JobState(self.settings, self.now, None)
        # The test's own record of who is connected, and of when the others count as lost.
        self.asked, self.told = defaultdict(set), defaultdict(list)
        self.connected, self.lost_at = set(), dict.fromkeys(NAMES, self.now + LOST_AFTER)
        if self.manifests:
            round = len(self.manifests) - 1
            self.state.resume(self.schema, ModelPacking(LAYOUT), self.manifests[-1], self.now)
            self.lost_at |= {
                n: self.now for n, known in self.manifests[-1].items() if known.farewell
            }
            self.state.announce(round, self.now, evaluated=round in self.evaluated)
        self.settle()

    @rule(name=names)
    def join(self, name):
        if name not in self.connected:
            self.connected.add(name)
            self.runs += 1
            self.state.connect(name, Applicant(str(self.runs), name < "c", Description()))
            self.tell(name)
        self.settle()

    @rule(name=names, says_so=st.booleans())
    def vanish(self, name, says_so):
        if name in self.connected:
            self.connected.remove(name)
            self.lost_at[name] = self.now + (0 if says_so else LOST_AFTER)
            self.state.disconnect(name, self.now, "bye" if says_so else None)
        self.settle()

    @rule()
    def an_odd_model_applies(self):
        if self.manifests:
            self.state.connect("odd", Applicant("", False, Description()))
            self.state.offer_layout("odd", OTHER_LAYOUT)
            assert self.state.tasks_for("odd") == []
            self.state.disconnect("odd", self.now)
            assert "odd" not in self.state.enrolments()

    @rule(seconds=st.sampled_from([1, LOST_AFTER, TIMEOUT]))
    def wait(self, seconds):
        # Like the driver, look only when the state says that something may be due.
        due = self.state.next_deadline(self.now)
        self.now += seconds
        if due is None or due > self.now:
            assert self.state.advance(self.now) is None
        self.settle()

    @rule(name=names, outcome=st.sampled_from(["good", "empty", "nan", "raises"]))
    def work(self, name, outcome):
        for task in self.state.tasks_for(name) if name in self.connected else ():
            assert task in self.told[name], "its connection was never woken for this task"
            if task.kind == TaskKind.BUILD:
                self.state.offer_layout(name, LAYOUT)
                self.tell(name)
            elif task.kind == TaskKind.FINISH:
                self.state.confirm_final_model(name, self.now)
            else:
                self.answer(name, task, outcome)
        self.settle()

    @rule()
    def all_work(self):
        for name in NAMES:
            self.work(name, "good")

    def answer(self, name, task, outcome):
        assert self.state.open_task(name, task.round - 1, task.kind) is None, "a stale answer"
        assert self.state.open_task(name, task.round, task.kind) == task
        if outcome in ("good", "empty"):
            self.state.accept(name, task, Contribution(int(outcome == "good")), self.now)
        else:
            self.state.reject(name, task, outcome, retryable=outcome == "raises")
        assert self.state.open_task(name, task.round, task.kind) is None, "a duplicate"

    def settle(self):
        while closed := self.advance():
            assert set(closed.answers).isdisjoint(closed.rejected)
            accounted_for = {*closed.answers, *closed.rejected, *closed.absent}
            if closed.kind == TaskKind.TRAIN:
                assert self.asked[closed.number] <= accounted_for
            for name in closed.absent:
                is_lost = name not in self.connected and self.now >= self.lost_at[name]
                assert is_lost or self.now >= closed.opened_at + TIMEOUT, "closed too early"
            if closed.kind == TaskKind.EVALUATE:
                assert (
                    closed.number == len(self.manifests) - 1 and closed.number not in self.evaluated
                )
                self.evaluated.add(closed.number)
                continue
            assert closed.number == len(self.manifests) <= ROUNDS
            if closed.number:
                counted = sum(answer.samples for answer in closed.answers.values())
                chosen = self.settings.sample_size or 3
                assert 2 * counted > max(0, chosen - (len(closed.answers) - counted)), (
                    "below quorum"
                )
            self.schema = self.state.schema
            self.manifests.append(self.state.enrolments())
            self.state.announce(closed.number, self.now)

    def advance(self):
        try:
            closed = self.state.advance(self.now)
        except JobError:
            assert not self.manifests, "only the lack of initial weights may end this job"
            return self.restart()
        for name in self.state.take_newly_tasked():
            self.tell(name)
        return closed

    def tell(self, name):
        """Like a connection, look at a worker's tasks only when woken."""
        self.told[name] = self.state.tasks_for(name)
        for task in self.told[name]:
            if task.kind == TaskKind.TRAIN:
                self.asked[task.round].add(name)

    @invariant()
    def nothing_is_announced_before_it_is_stored(self):
        last = len(self.manifests) - 1
        for name in self.connected:
            for task in self.state.tasks_for(name):
                if task.kind in (TaskKind.TRAIN, TaskKind.INITIALIZE):
                    assert task.round == last + 1 <= ROUNDS
                elif task.kind == TaskKind.EVALUATE:
                    assert task.round == last
                elif task.kind == TaskKind.FINISH:
                    assert task.round == last == ROUNDS and not self.state.is_evaluating

    def teardown(self):
        """The job ends from the very state that the faults led to, once its workers are well."""
        if hasattr(self, "state"):
            for _ in range(2 * ROUNDS + 6):
                # Its owner restarts a worker that was rejected for good. Nobody restarts the rest.
                for name in NAMES:
                    if self.state.is_stuck:
                        self.vanish(name, says_so=False)
                    self.join(name)
                self.all_work()  # A restarted worker first builds its model, and then trains.
                self.all_work()
            assert self.state.is_over(self.now)
            evaluates = any(known.evaluates for known in self.manifests[ROUNDS].values())
            assert ROUNDS in self.evaluated or not evaluates


TestRoundLogic = Job.TestCase
TestRoundLogic.settings = settings(max_examples=150, stateful_step_count=50)


def bootstrapped(layout):
    state = JobState(AggregatorSettings(job="job", workers=1, lost_after=LOST_AFTER), 0, None)
    apply(state, layout, 0)
    return state


def apply(state, layout, now):
    state.connect("a", Applicant(str(now), False, Description()))
    state.advance(now)
    state.offer_layout("a", layout)
    state.advance(now)


def test_a_bootstrap_whose_workers_are_all_lost_starts_again():
    state = bootstrapped(OTHER_LAYOUT)
    state.disconnect("a", 1)
    assert state.advance(1 + LOST_AFTER) is None
    apply(state, LAYOUT, 50)
    assert (state.packings.layout, state.tasks_for("a")[-1].kind) == (LAYOUT, TaskKind.INITIALIZE)
