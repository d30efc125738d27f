"""The rules of masked training and evaluation, under dropouts and restarts at every step."""

import random

import pytest

from sedna_like.federated.logic.roster import Arrival, Member, Roster
from sedna_like.federated.logic.rounds import StepReply
from sedna_like.federated.masking.rounds import MaskedEvaluation, MaskedRound, Stage
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.storage.records import Contribution

LOST_AFTER, TIMEOUT = 10, 100


class Job:
    """One round, and honest workers that remember their seals."""

    def __init__(self, count, kind=MaskedRound, **settings):
        self.kind, self.disclosed = kind, {}
        self.names = [f"w{index:03}" for index in range(count)]
        settings |= {"lost_after": LOST_AFTER, "round_timeout": TIMEOUT, "secure_aggregation": True}
        self.settings = AggregatorSettings(job="job", workers=count, **settings)
        self.now, self.seals, self.away, self.uploads = 0, {}, set(), {}
        self.restart()

    def restart(self):
        self.roster = Roster(LOST_AFTER, 10**9)
        self.roster.members = {name: Member(True) for name in self.names}
        self.roster.record()
        for name in self.away:
            self.roster.disconnect(name, self.now)
        self.round = self.kind(1, self.roster, self.settings, self.now)
        self.uploads.clear()
        self.wait(0)

    def wait(self, seconds):
        self.now += seconds
        self.may_close = self.round.advance(self.now)

    def vanish(self, name):
        self.away.add(name)
        self.roster.disconnect(name, self.now)
        self.wait(0)

    def come_back(self, name, arrival=Arrival.RECONNECTED):
        self.away.discard(name)
        self.roster.connect(name)
        self.round.admit(name, arrival)
        self.wait(0)

    def answer(self, name, up_to=Stage.UNMASK):
        task = None if name in self.away else self.round.task_for(name)
        if task is None or task.step.stage > up_to:
            return False
        stage, members = task.step.stage, tuple(m.decode() for m in task.step.members)
        assert not members or self.seals.get(name, members) == members, "the worker would refuse"
        if stage == Stage.MASK:
            self.uploads[name] = members
        if stage == Stage.UNMASK:
            assert all(self.uploads[member] == members for member in members)
            self.seals[name] = members
        reply = StepReply(name.encode(), self.seals.get(name, ()))
        self.round.accept(name, Contribution(1, self.disclosed.get(name, {})), self.now, reply)
        self.wait(0)
        return True

    def run(self, up_to=Stage.UNMASK):
        while sum(self.answer(name, up_to) for name in self.names):
            pass

    def suffer(self, seed, waits):
        """Mix answers with random faults, and then bring every worker back."""
        dice = random.Random(seed)
        for _ in range(dice.randrange(120)):
            if self.may_close:
                return
            name, luck = dice.choice(self.names), dice.random()
            if luck < 0.02:
                self.restart()
            elif luck < 0.05:
                self.vanish(name)
            elif luck < 0.15:
                self.come_back(name, dice.choice([Arrival.RECONNECTED, Arrival.RESTARTED]))
            elif luck < 0.17:
                self.wait(dice.choice(waits))
            else:
                self.answer(name)
        for name in self.names:
            if not self.may_close:
                self.come_back(name)
        while not self.may_close and any(map(self.answer, self.names)):
            pass

    def groups(self):
        assert self.may_close
        closed = self.round.close(self.now)
        groups = sorted(sorted(keys) for keys in closed.groups)
        assert sorted(closed.answers) == sorted(name for group in groups for name in group)
        return groups


def test_sites_that_refuse_a_small_group_are_asked_again_when_the_missing_one_is_back():
    job = Job(4)
    job.vanish("w003")
    job.wait(LOST_AFTER)
    job.run(up_to=Stage.SIGN)
    while job.round.task_for("w000"):
        job.round.responses.reject("w000", "this site needs 4", retryable=True)
        job.wait(0)
        job.run(up_to=Stage.SIGN)
    assert job.round.is_stuck
    job.come_back("w003")
    job.run()
    assert job.groups() == [job.names]


@pytest.mark.parametrize(
    ("count", "sizes"), [(3, [3]), (32, [32]), (33, [17, 16]), (65, [22, 22, 21])]
)
def test_workers_are_split_evenly_by_name(count, sizes):
    job = Job(count)
    job.run()
    assert [len(group) for group in job.groups()] == sizes
    assert [name for group in job.groups() for name in group] == job.names


@pytest.mark.parametrize("stage", [Stage.SIGN, Stage.MASK])
def test_a_member_that_is_lost_before_the_keys_costs_only_itself(stage):
    job = Job(40)
    job.run(stage)
    job.vanish("w000")
    job.run()
    assert not job.seals
    job.wait(LOST_AFTER)
    assert job.round.task_for("w039") is None  # the other group does not mask again
    job.run()
    assert job.groups() == [job.names[1:20], job.names[20:]]


def test_a_silent_member_is_left_out_at_the_timeout():
    job = Job(4)
    job.run(Stage.SIGN)
    job.away.add("w000")
    job.run()
    assert job.round.missing(job.now) == {"w000": "masking"}
    job.wait(TIMEOUT)
    job.run()
    assert job.groups() == [job.names[1:]]


def lose_one_during_the_keys(job):
    job.run(Stage.CONFIRM)
    job.vanish("w000")
    job.run()
    job.wait(LOST_AFTER)
    job.run()


def test_a_member_that_is_lost_during_the_keys_costs_its_group():
    job = Job(65)
    lose_one_during_the_keys(job)
    assert job.groups() == [job.names[22:44], job.names[44:]]


@pytest.mark.parametrize("restarts", [False, True])
def test_below_the_quorum_the_round_is_then_forfeited_at_its_timeout(restarts):
    job = Job(4)
    lose_one_during_the_keys(job)
    if restarts:
        job.restart()
        job.run()
        job.wait(LOST_AFTER)
    assert job.round.is_stuck and "w001 (its group is incomplete)" in job.round.summary({})
    job.wait(TIMEOUT)
    assert job.groups() == []


def test_a_quorum_of_all_waits_for_that_member():
    job = Job(4, quorum=4)
    lose_one_during_the_keys(job)
    job.wait(10 * TIMEOUT)
    assert not job.may_close
    job.come_back("w000")
    job.run()
    assert job.groups() == [job.names]


def test_a_restarted_aggregator_rebuilds_a_sealed_group_without_the_one_that_is_back():
    job = Job(4)
    job.vanish("w003")
    job.wait(LOST_AFTER)
    job.run(Stage.CONFIRM)
    job.answer("w000")
    job.come_back("w003")
    job.restart()
    job.run()
    assert job.groups() == [job.names[:3]]


@pytest.mark.parametrize("settings", [{}, {"quorum": 5}, {"sample_size": 4, "quorum": 4}])
def test_at_random_no_seal_is_contradicted_and_the_round_closes_once_all_are_back(settings):
    calm = Job(5, **settings)
    calm.run()
    for seed in range(150):
        job = Job(5, **settings)
        job.suffer(seed, [1] if "sample_size" in settings else [LOST_AFTER, LOST_AFTER, TIMEOUT])
        groups = job.groups()
        assert all(job.seals[name] == tuple(group) for group in groups for name in group)
        assert not settings or groups == calm.groups()


@pytest.mark.parametrize("count", [2, 3, 5])
@pytest.mark.parametrize("waits_for_all", [False, True])
def test_at_random_an_evaluation_closes_and_accounts_for_each_site_once(count, waits_for_all):
    # A masked job needs three workers, but fewer may evaluate.
    size, outcomes = max(count, 3), set()
    patient = {"patience": 1, "best_metric": "min:loss", "quorum": size} if waits_for_all else {}
    for seed in range(150):
        job = Job(size, MaskedEvaluation, **patient)
        del job.names[count:]
        job.restart()
        job.suffer(seed, [LOST_AFTER, LOST_AFTER, TIMEOUT])
        groups, closed = job.groups(), job.round.close(job.now)
        assert all(job.seals[name] == tuple(group) for group in groups for name in group)
        assert sorted([*closed.answers, *closed.absent]) == job.names
        assert job.round.is_complete() or not groups
        outcomes.add(len(closed.answers))
    everyone = count if count >= 3 else 0
    assert outcomes == ({everyone} if waits_for_all else {0, *range(3, count + 1)})


def test_a_site_that_restarts_before_the_groups_are_formed_evaluates_again():
    # Its keys follow from its metrics, which may not come out the same a second time.
    job = Job(3, MaskedEvaluation)
    job.answer("w000")
    job.come_back("w000")
    assert job.round.task_for("w000") is None
    job.come_back("w000", Arrival.RESTARTED)
    assert job.round.task_for("w000").step.stage == Stage.SIGN
    job.run()
    assert job.groups() == [job.names]


def test_a_member_that_restarts_without_validation_data_is_asked_for_nothing_more():
    job = Job(4, MaskedEvaluation)
    job.run(Stage.SIGN)
    job.roster.members["w000"] = Member(False)
    job.round.admit("w000", Arrival.RESTARTED)
    assert job.round.task_for("w000") is None
    job.run()
    assert job.groups() == [job.names[1:]]


def test_what_a_site_has_disclosed_counts_although_it_refuses_its_group():
    job = Job(4, MaskedEvaluation)
    job.disclosed["w000"] = {"loss": 0.5}
    job.run(Stage.SIGN)
    job.round.responses.reject("w000", "this site needs 5", retryable=False)
    job.run()
    closed = job.round.close(job.now)
    assert job.may_close and [sorted(group) for group in closed.groups] == [job.names[1:]]
    assert closed.answers["w000"].metrics == {"loss": 0.5} and not closed.rejected
