"""The roster follows the living, and who is asked follows from it."""

import pytest

from sedna_like.data.schema.description import Description
from sedna_like.errors import JobError
from sedna_like.federated.logic.bootstrap import InitialModel
from sedna_like.federated.logic.roster import Applicant
from sedna_like.federated.logic.rounds import TaskKind, sample
from sedna_like.federated.logic.state import JobState
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.storage.records import Contribution
from tests.federated.test_round_logic import LAYOUT

TRAIN, EVALUATE = TaskKind.TRAIN, TaskKind.EVALUATE
INITIAL = InitialModel(LAYOUT, ())


def in_drawn_order(names, seed, round):
    return sample(names, len(names), seed, round)


class Job:
    """The rules of a job whose round 0 is stored, on a clock that the test sets."""

    def __init__(self, names, evaluators="", **settings):
        self.settings = AggregatorSettings(job="job", workers=len(names), **settings)
        self.state, self.now, self.runs = JobState(self.settings, 0, INITIAL), 0, 0
        self.evaluators, self.closed, self.seen = evaluators, {}, set(names)
        for name in names:
            self.state.connect(name, Applicant("", name in evaluators, Description()))
        self.settle()
        for name in names:
            self.state.offer_layout(name, LAYOUT)
        self.settle()

    def settle(self, seconds=0):
        self.now += seconds
        while closed := self.state.advance(self.now):
            self.closed[closed.kind, closed.number] = closed
            if closed.kind != EVALUATE:
                self.state.announce(closed.number, self.now)

    def join(self, name):
        self.runs += 1
        self.seen.add(name)
        self.state.connect(name, Applicant(str(self.runs), name in self.evaluators, Description()))
        self.state.offer_layout(name, LAYOUT)
        self.settle()

    def leave(self, name, farewell="bye"):
        self.state.disconnect(name, self.now, farewell)
        self.settle()

    def restart(self):
        old, self.state = self.state, JobState(self.settings, self.now, None)
        self.state.resume(old.schema, old.packings, old.enrolments(), self.now)
        self.state.announce(old.stored_round, self.now)
        self.settle()

    def task(self, name, kind=TRAIN):
        return next((task for task in self.state.tasks_for(name) if task.kind == kind), None)

    def asked(self):
        return {name for name in self.seen if self.task(name)}

    def answer(self, names, kind=TRAIN):
        for name in names:
            self.state.accept(name, self.task(name, kind), Contribution(1), self.now)
        self.settle()


def test_a_goodbye_is_recorded_once_and_the_worker_may_come_back():
    job = Job("abc")
    job.leave("c")
    job.answer("ab")
    assert job.closed[TRAIN, 1].absent == {"c": "left: bye"}
    job.answer("ab")
    assert (job.closed[TRAIN, 2].absent, set(job.state.enrolments())) == ({}, {"a", "b"})
    job.join("c")
    job.answer("ab")
    assert job.asked() == {"a", "b", "c"}


def test_a_silent_worker_is_forgotten_after_forget_after():
    job = Job("abc", lost_after=10, forget_after=100)
    job.leave("c", farewell=None)
    job.settle(99)
    job.answer("ab")
    assert (job.state.next_deadline(99), "c" in job.asked()) == (100, True)
    job.settle(1)
    job.answer("ab")
    assert job.closed[TRAIN, 2].absent == {"c": "left: no connection for 100 s"}
    assert job.asked() == {"a", "b"}


def test_leavers_are_replaced_in_the_order_of_the_draw():
    job, order = Job("abcdef", sample_size=2), in_drawn_order("abcdef", 0, 1)
    assert job.asked() == set(order[:2])
    job.leave(order[2])
    job.leave(order[0])
    assert job.asked() - {order[0]} == {order[1], order[3]}


@pytest.mark.parametrize(("quorum", "replaced"), [(None, True), (2, False)])
def test_a_lost_worker_of_a_sample_is_replaced_unless_the_quorum_is_explicit(quorum, replaced):
    job, order = Job("abcd", sample_size=2, quorum=quorum), in_drawn_order("abcd", 0, 1)
    job.leave(order[0], farewell=None)
    job.settle(60)
    assert (order[2] in job.asked()) == replaced


def test_a_worker_that_joins_while_a_round_is_stored_does_not_change_the_draw():
    job = Job("abc", sample_size=2)
    for name in job.asked():
        job.state.accept(name, job.task(name), Contribution(1), 0)
    assert job.state.advance(0).number == 1
    newcomer = in_drawn_order(["a", "b", "c", *map(str, range(100))], 0, 2)[0]
    assert newcomer.isdigit()
    job.state.connect(newcomer, Applicant("", False, Description()))
    job.state.offer_layout(newcomer, LAYOUT)
    job.state.announce(1, 0)
    job.settle()
    drawn = job.asked()
    job.restart()
    assert drawn == job.asked() == set(in_drawn_order("abc", 0, 2)[:2])


def test_the_replacement_of_a_failed_worker_gets_all_its_attempts():
    job = Job("a")
    for _ in range(2):
        for _ in range(3):
            job.state.reject("a", job.task("a"), "a bug", retryable=True)
            job.settle()
        assert job.task("a") is None
        job.leave("a")
        job.join("a")


@pytest.mark.parametrize("restarts", [False, True])
def test_with_patience_an_evaluation_waits_for_a_worker_that_left_before_it(restarts):
    job = Job("ab", "ab", rounds=1, quorum=2, patience=1, best_metric="min:loss")
    job.answer("ab", EVALUATE)
    job.answer("b")
    job.leave("b")
    job.answer("a")
    if restarts:
        job.restart()
        job.join("a")
    job.answer("a", EVALUATE)
    job.settle(7200)
    assert (EVALUATE, 1) not in job.closed
    assert "b (left: bye)" in job.state.status(job.now).summary
    job.join("b")
    job.answer("b", EVALUATE)
    assert set(job.closed[EVALUATE, 1].answers) == {"a", "b"}


def test_such_an_evaluation_waits_only_for_those_who_evaluate_and_not_for_ever():
    settings = {"rounds": 1, "quorum": 2, "patience": 1, "best_metric": "min:loss"}
    for leaver, closes in (("b", True), ("a", False)):
        job = Job("ab", "a", **settings)
        job.answer("a", EVALUATE)
        job.answer("ab")
        job.leave(leaver)
        job.answer("a" if closes else "", EVALUATE)
        assert ((EVALUATE, 1) in job.closed) == closes
    with pytest.raises(JobError, match=r"gave up.*a \(left: bye\)"):
        job.settle(86_400)
