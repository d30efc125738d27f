"""Buffered rounds: slow workers count later, with less weight, and never twice."""

import threading

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from sedna_like import Aggregator
from sedna_like.data import Schema
from sedna_like.data.schema.description import Description
from sedna_like.errors import InputError
from sedna_like.federated.cloud import staging
from sedna_like.federated.logic.roster import Applicant
from sedna_like.federated.logic.rounds import TaskKind
from sedna_like.federated.logic.state import JobState
from sedna_like.report.summary import JobSummary
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.storage.checkpoints import read_history
from sedna_like.storage.records import Contribution, Enrolment
from sedna_like.strategies.strategy import Reduction
from sedna_like.weights.layout import Layout
from sedna_like.weights.packing import ModelPacking
from tests.support.jobs import Adder, Job, finish, rows
from tests.support.relay import UP, Relay
from tests.support.waiting import PATIENCE_SECONDS, wait_until


class Paced(Adder):
    """Each time that it is let go, adds `step` to a weight and a counter, and halves a variance."""

    def __init__(self, step, count=1):
        super().__init__([np.zeros(count), np.ones(1), np.array(0)])
        self.step, self.began, self.turns = step, threading.Event(), threading.Semaphore(0)

    def weight_roles(self):
        return ["trainable", "statistic", "integer"]

    def train(self, data):
        self.began.set()
        assert self.turns.acquire(timeout=PATIENCE_SECONDS)
        weight, variance, counter = self.weights
        self.weights = [weight + self.step, variance / 2, counter + 1]


def let_go(job, site, rounds=1):
    assert site.began.wait(PATIENCE_SECONDS)
    last = job.checkpoints.rounds()[-1] + rounds
    site.turns.release(rounds)
    wait_until(lambda: last in job.checkpoints.rounds())


def start(job, fast, slow, valid=None, address=None, **settings):
    dial = {"aggregator": address or job.address}
    running = (
        job.aggregator(buffer_size=1, **settings),
        job.worker("fast", fast, valid=valid),
        job.worker("slow", slow, valid=valid, settings=dial),
    )
    assert fast.began.wait(PATIENCE_SECONDS) and slow.began.wait(PATIENCE_SECONDS)
    return running


def end(running, *sites):
    for site in sites:
        site.turns.release(100)
    return finish(*running)


def bases(job):
    return [
        {name: update.base for name, update in entry.updates.items()}
        for entry in read_history(job.store, job.name)[1:]
    ]


@pytest.mark.parametrize(("staleness", "weight"), [(1, 0.7071), (3, 0.5), (8, 0.3333)])
def test_a_stale_change_is_damped_and_a_stale_statistic_is_a_value(job, staleness, weight):
    fast, slow = Paced(1), Paced(100)
    running = start(job, fast, slow, rounds=staleness + 1)
    let_go(job, fast, staleness)
    let_go(job, slow)
    trained, variance, counter = end(running, fast, slow).weights
    assert trained[0] == pytest.approx(staleness + 100 * weight, abs=0.01)
    assert (variance[0], counter) == (0.5, staleness)
    assert bases(job) == [*({"fast": base} for base in range(staleness)), {"slow": 0}]
    assert not any(entry.absent for entry in read_history(job.store, job.name))
    assert JobSummary("job", read_history(job.store, job.name)).sites["slow"].staleness == [
        staleness
    ]


@pytest.mark.parametrize("compression", [None, "int8", "strong"])
def test_a_buffer_of_all_workers_is_the_synchronous_rule(job, tmp_path, compression):
    def final(job, **settings):
        aggregator = job.aggregator(
            rounds=4, strategy="fedadam", compression=compression, **settings
        )
        workers = job.worker("a", data=rows(3), step=0.3), job.worker("b", step=-0.7)
        return finish(aggregator, *workers).weights[0].tobytes()

    assert final(job, buffer_size=2) == final(Job(tmp_path / "synchronous"))


def test_an_update_over_max_staleness_is_dropped_and_its_worker_starts_again(job):
    fast, slow = Paced(1), Paced(100)
    running = start(job, fast, slow, rounds=4, max_staleness=1)
    let_go(job, fast, 3)
    slow.turns.release()
    let_go(job, slow)
    end(running, fast, slow)
    assert bases(job)[-1] == {"slow": 2}
    assert "over max_staleness" in read_history(job.store, job.name)[3].absent["slow"]


@pytest.mark.parametrize("compression", [None, "strong"])
def test_an_upload_goes_on_while_rounds_close(job, monkeypatch, compression):
    monkeypatch.setattr(staging, "MEMORY_BUDGET_BYTES", 0)
    fast, slow = Paced(1, 300_000), Paced(np.random.default_rng(0).random(300_000), 300_000)
    with Relay(job.address, bytes_per_second=10**9) as relay:
        running = start(job, fast, slow, address=relay.address, rounds=4, compression=compression)
        relay.bytes_per_second = 4_000
        before = relay.carried[UP]
        slow.turns.release()
        wait_until(lambda: relay.carried[UP] > before + 2_000)
        let_go(job, fast, 3)
        relay.bytes_per_second = None
        wait_until(lambda: 4 in job.checkpoints.rounds())
        last = end(running, fast, slow)
    assert sorted(name for round in bases(job) for name in round) == ["fast"] * 3 + ["slow"]
    if not compression:
        assert np.allclose(last.weights[0], 3 + slow.step / 2)
    assert np.array_equal(slow.weights[0], last.weights[0])


def test_rounds_pass_an_evaluation_which_every_site_still_gives(job):
    fast, slow = Paced(1), Paced(-100)
    running = start(job, fast, slow, rows(1), rounds=6, best_metric="max:level", keep_last=1)
    # The evaluation of round 1 opens while the slow site trains.
    wait_until(lambda: read_history(job.store, job.name)[0].evaluations)
    let_go(job, fast, 5)
    let_go(job, slow)
    end(running, fast, slow)
    history = read_history(job.store, job.name)
    evaluated = {entry.round: sorted(entry.evaluations) for entry in history if entry.evaluations}
    assert evaluated.keys() - {5} == {0, 1, 6}
    assert all(sites == ["fast", "slow"] for sites in evaluated.values())
    best = job.checkpoints.load("best")
    assert best.round == best.weights[0][0] == max(evaluated.keys() - {6})


def test_patience_ends_the_job_with_an_evaluated_round(job):
    aggregator = job.aggregator(buffer_size=1, rounds=10**4, best_metric="min:level", patience=3)
    last = finish(aggregator, *(job.worker(name, valid=rows(1)) for name in "ab"))
    assert 3 <= last.round == job.checkpoints.rounds()[-1] < 10**4
    assert last.eval_metrics and job.checkpoints.load("best").round == 0


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"buffer_size": 3}, "buffer_size is 3"),
        ({"buffer_size": 2, "sample_size": 1}, "buffer_size is 2"),
        ({"buffer_size": 1, "quorum": 2}, "quorum is 2"),
        ({"buffer_size": 1, "max_staleness": -1}, "max_staleness is -1"),
        ({"max_staleness": 3}, "no effect without buffer_size"),
        ({"buffer_size": 1, "strategy": "median"}, "both asynchronous rounds and a strategy"),
    ],
)
def test_settings_that_cannot_work_are_refused(job, given, message):
    with pytest.raises(InputError, match=message):
        Aggregator(job="job", store=job.store, listen=job.address, **given).run()


NAMES = "abcd"
LAYOUT = Layout.of([np.zeros(1)])


class Rounds(RuleBasedStateMachine):
    """Workers answer, fail and vanish in any order, and the aggregator is killed at any point."""

    @initialize(size=st.integers(1, 2), sample_size=st.sampled_from([None, 2]))
    def begin(self, size, sample_size):
        self.settings = AggregatorSettings(
            job="job",
            workers=4,
            rounds=1000,
            buffer_size=size,
            sample_size=sample_size,
            max_staleness=2,
        )
        self.stored, self.counted, self.held = 0, set(), {}
        self.restart()

    @rule()
    def restart(self):
        self.state, self.closed = JobState(self.settings, 0, None), None
        self.state.resume(Schema(), ModelPacking(LAYOUT), dict.fromkeys(NAMES, Enrolment(True)), 0)
        self.state.announce(self.stored, 0)
        self.published = {self.stored}
        for name in NAMES:
            self.reconnect(name, says_goodbye=False)

    @rule(name=st.sampled_from(NAMES), says_goodbye=st.booleans())
    def reconnect(self, name, says_goodbye):
        self.state.disconnect(name, 0, "stopped" if says_goodbye else None)
        self.state.connect(name, Applicant(name, True, Description()))
        self.state.offer_layout(name, LAYOUT)

    @rule(name=st.sampled_from(NAMES), repeats=st.booleans(), fails=st.booleans())
    def answer(self, name, repeats, fails):
        tasks = self.state.tasks_for(name)[1:]
        if tasks and not repeats:
            self.held[name] = tasks[0]
        if (held := self.held.get(name)) and self.state.open_task(name, held.round, held.kind):
            if fails and name == "a":
                self.state.reject(name, held, "on purpose")
            else:
                self.state.accept(name, held, Contribution(1, base=held.model_round), 0)

    @rule()
    def close_or_store(self):
        if self.closed is None:
            self.closed = self.state.advance(0)
            return
        closed, self.closed = self.closed, None
        if closed.kind == TaskKind.TRAIN:
            assert {answer.base for answer in closed.answers.values()} <= self.published
            updates = {(name, answer.base) for name, answer in closed.answers.items()}
            assert closed.number == self.stored + 1 and not updates & self.counted
            assert all(0 <= self.stored - base <= 2 for _, base in updates)
            self.counted, self.stored = self.counted | updates, closed.number
            self.published = self.state.model_rounds() & self.published | {self.stored}
            self.state.announce(self.stored, 0)

    @rule()
    def all_answer_and_a_round_is_stored(self):
        before = self.stored
        for _ in range(12):
            self.close_or_store()
            if self.stored > before:
                return
            for name in NAMES:
                self.answer(name, repeats=False, fails=False)
        raise AssertionError(self.state.status(0).summary)

    @invariant()
    def every_task_s_model_is_at_hand(self):
        for name in NAMES:
            assert all(
                task.model_round in self.published for task in self.state.tasks_for(name)[1:]
            )


TestRounds = Rounds.TestCase
TestRounds.settings = settings(max_examples=40, stateful_step_count=40)


def test_workers_are_told_of_a_task_whose_round_closes_at_once():
    state = JobState(AggregatorSettings(job="job", workers=4, buffer_size=1), 0, None)
    state.resume(Schema(), ModelPacking(LAYOUT), dict.fromkeys(NAMES, Enrolment(False)), 0)
    state.announce(0, 0)
    for name in NAMES:
        state.connect(name, Applicant(name, False, Description()))
        state.offer_layout(name, LAYOUT)
    state.advance(0)
    for name, round in (("a", 1), ("b", 2)):
        state.accept(name, state.tasks_for(name)[1], Contribution(1), 0)
        state.take_newly_tasked()
        if round == 2:  # b has delivered while round 1 was stored.
            state.announce(1, 0)
        assert state.advance(0).number == round
    assert "a" in state.take_newly_tasked() and state.tasks_for("a")[1].model_round == 1


def test_an_update_that_arrives_while_a_round_is_reduced_counts_next(job, caplog, monkeypatch):
    def held(*arguments):
        slow.turns.release()
        wait_until(lambda: "'slow' has trained" in caplog.text)
        return apply(*arguments)

    apply, fast, slow = Reduction.apply, Paced(1), Paced(1)
    monkeypatch.setattr(Reduction, "apply", held)
    running = start(job, fast, slow)
    fast.turns.release()
    wait_until(lambda: 2 in job.checkpoints.rounds() or running[0].future.done())
    end(running, fast, slow)
    assert bases(job) == [{"fast": 0}, {"slow": 0}]


def test_the_hook_gets_every_round_in_order_with_its_evaluation(job):
    fast, slow, seen = Paced(1), Paced(-100), []
    running = start(job, fast, slow, rows(1), rounds=6, keep_last=1, after_round=seen.append)
    wait_until(lambda: seen)
    let_go(job, fast, 5)
    assert [each.round for each in seen] == [0]  # The slow site holds up round 1's evaluation.
    let_go(job, slow)
    end(running, fast, slow)
    history = read_history(job.store, job.name)
    assert [each.eval_metrics for each in seen] == [each.eval_metrics for each in history]
    assert seen[1].eval_metrics and not seen[2].eval_metrics
    assert [each.weights[0][0] for each in seen[:6]] == [0, 1, 2, 3, 4, 5]
