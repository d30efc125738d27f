"""Drive the round logic with joins, losses, duplicates, delays and restarts."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from sedna_like.data.schema.description import Description
from sedna_like.errors import JobError
from sedna_like.federated.logic.admission import Applicant
from sedna_like.federated.logic.orders import Duty, Step
from sedna_like.federated.logic.state import JobState
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.storage.records import Contribution
from sedna_like.weights.layout import Layout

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
        self.connected, self.lost_at = set(), dict.fromkeys(NAMES, self.now + LOST_AFTER)
        if self.manifests:
            round = len(self.manifests) - 1
            self.state.resume(self.schema, LAYOUT, self.manifests[-1], self.now)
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
            assert self.state.orders_for("odd") == []
            self.state.disconnect("odd", self.now)
            assert "odd" not in self.state.roster.members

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
        for order in self.state.orders_for(name) if name in self.connected else ():
            if order.duty == Duty.BUILD:
                self.state.offer_layout(name, LAYOUT)
            elif order.duty == Duty.FINISH:
                self.state.release.answers[name] = None
            else:
                self.answer(name, order, outcome)
        self.settle()

    @rule()
    def all_work(self):
        for name in NAMES:
            self.work(name, "good")

    def answer(self, name, order, outcome):
        assert self.state.open_poll(order.duty, order.round - 1, name) is None, "a stale answer"
        poll = self.state.open_poll(order.duty, order.round, name)
        if outcome in ("good", "empty"):
            poll.answers[name] = Contribution(int(outcome == "good"))
        else:
            poll.reject(name, outcome, may_recover=outcome == "raises")
        assert self.state.open_poll(order.duty, order.round, name) is None, "a duplicate"

    def settle(self):
        while closed := self.advance():
            poll = closed.poll
            assert set(poll.answers).isdisjoint(poll.rejected)
            assert poll.chosen <= {*poll.answers, *poll.rejected, *closed.absent}
            for name in closed.absent:
                is_lost = name not in self.connected and self.now >= self.lost_at[name]
                assert is_lost or self.now >= poll.opened_at + TIMEOUT, "closed too early"
            if closed.step == Step.STORE_EVALUATION:
                assert poll.round == len(self.manifests) - 1 and poll.round not in self.evaluated
                self.evaluated.add(poll.round)
                continue
            assert poll.round == len(self.manifests) <= ROUNDS
            if poll.round:
                counted = sum(answer.samples for answer in poll.answers.values())
                chosen = self.settings.sample_size or 3
                assert 2 * counted > max(0, chosen - (len(poll.answers) - counted)), "below quorum"
            self.schema = self.state.schema
            self.manifests.append(self.state.roster.enrolments())
            self.state.announce(poll.round, self.now)

    def advance(self):
        try:
            return self.state.advance(self.now)
        except JobError:
            assert not self.manifests, "only the lack of a donor may end this job"
            self.restart()

    @invariant()
    def nothing_is_announced_before_it_is_stored(self):
        last = len(self.manifests) - 1
        for name in self.connected:
            for order in self.state.orders_for(name):
                if order.duty in (Duty.TRAIN, Duty.DONATE):
                    assert order.round == last + 1 <= ROUNDS
                elif order.duty == Duty.EVALUATE:
                    assert order.round == last
                elif order.duty == Duty.FINISH:
                    assert order.round == last == ROUNDS and self.state.evaluation is None

    def teardown(self):
        """Whatever happened, the job ends once all is well again."""
        if hasattr(self, "state"):
            self.restart()
            for name in NAMES:
                self.join(name)
            for _ in range(2 * ROUNDS + 6):
                self.all_work()
            assert self.state.is_over(self.now)
            evaluates = any(known.evaluates for known in self.manifests[ROUNDS].values())
            assert ROUNDS in self.evaluated or not evaluates


TestRoundLogic = Job.TestCase
TestRoundLogic.settings = settings(max_examples=150, stateful_step_count=50)


def founded(layout):
    state = JobState(AggregatorSettings(job="job", workers=1, lost_after=LOST_AFTER), 0, None)
    apply(state, layout, 0)
    return state


def apply(state, layout, now):
    state.connect("a", Applicant(str(now), False, Description()))
    state.advance(now)
    state.offer_layout("a", layout)
    state.advance(now)


def test_a_founding_whose_workers_are_all_lost_starts_again():
    state = founded(OTHER_LAYOUT)
    state.disconnect("a", 1)
    assert state.advance(1 + LOST_AFTER) is None
    apply(state, LAYOUT, 50)
    assert (state.admission.layout, state.orders_for("a")[-1].duty) == (LAYOUT, Duty.DONATE)
