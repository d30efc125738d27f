"""A bad, slow or vanishing worker costs only itself."""

import asyncio
import threading

import numpy as np
import pytest

from sedna_like.errors import DamagedError, EstimatorError, InputError, JobError, UnavailableError
from sedna_like.federated.cloud import staging
from sedna_like.federated.edge.trainer import LocalTrainer
from sedna_like.storage.checkpoints import read_history
from sedna_like.weights.codec import Codec
from sedna_like.weights.layout import Layout
from sedna_like.weights.packing import Packing, Payload
from tests.support.jobs import Adder, finish, rows
from tests.support.waiting import PATIENCE_SECONDS, wait_until


class Held(Adder):
    """Blocks in one round, until it is released."""

    def __init__(self, round):
        super().__init__()
        self._round, self.holding, self.release = round, threading.Event(), threading.Event()

    def train(self, data, round_number):
        if round_number == self._round:
            self.holding.set()
            assert self.release.wait(PATIENCE_SECONDS)
        return super().train(data, round_number=round_number)


@pytest.mark.parametrize(
    ("weights", "result", "reason"),
    [
        (np.array([0, np.nan, 0], np.float32), {}, "tensor 0 holds NaN or infinity"),
        (np.array([0, 0, -np.inf], np.float32), {}, "tensor 0 holds NaN or infinity"),
        (np.zeros(1, np.float32), {}, "has shape (1,), but the job's model has (3,)"),
        (np.zeros(3, np.float64), {}, "has dtype float64"),
        (None, {"num_samples": -1}, "its sample count is -1"),
        (None, {"num_samples": 10**15}, "its sample count is 1000000000000000"),
        (None, {"num_samples": 1.5}, "Return a whole number"),
        (None, KeyError("label"), "The estimator raised KeyError in train: 'label'"),
        (None, DamagedError("The teacher is damaged."), "The teacher is damaged."),
        (None, UnavailableError("The teacher is away."), "The teacher is away."),
    ],
)
def test_a_bad_update_costs_only_its_sender_that_round(any_job, caplog, weights, result, reason):
    class BadOnce(Adder):
        def train(self, data, round_number):
            if round_number == 2:
                return super().train(data)
            if isinstance(result, Exception):
                raise result
            self.weights = self.weights if weights is None else [weights]
            return result

    last = finish(
        any_job.aggregator(workers=3),
        any_job.worker("a"),
        any_job.worker("b"),
        any_job.worker("c", BadOnce, settings={"disclose": ["errors"]}),
    )
    assert (last.weights[0].tolist(), sum(last.workers.values())) == ([2, 2, 2], 3)
    assert reason in any_job.checkpoints.load(1).rejected[any_job.recorded("c")]
    sides = {
        record.name.split(".")[2] for record in caplog.records if reason in record.getMessage()
    }
    assert sides == {"cloud", "edge"}


def test_an_update_that_does_not_match_its_digest_is_asked_for_again(any_job, monkeypatch, caplog):
    train, spoiled = LocalTrainer.train, []

    def spoil_once(self, request):
        update = train(self, request)
        spoiled.append(request.round)
        wrong = Payload(update.payload.data[::-1].copy(), update.payload.digest)
        return update._replace(payload=wrong) if len(spoiled) == 1 else update

    monkeypatch.setattr(LocalTrainer, "train", spoil_once)
    worker = any_job.worker("a")
    assert finish(any_job.aggregator(workers=1), worker).weights[0][0] == 2
    assert "do not match their digest" in caplog.text
    assert (spoiled, worker.result().rounds_trained) == ([1, 1, 2], [1, 2])


def test_a_worker_that_keeps_failing_leaves_and_is_not_waited_for(any_job, caplog):
    class Broken(Adder):
        def train(self, data):
            raise RuntimeError("no disk")

    running = (
        any_job.aggregator(workers=3, rounds=4, lost_after=3600),
        any_job.worker("a"),
        any_job.worker("b"),
    )
    with pytest.raises(EstimatorError, match="leaving after 3 failures") as raised:
        any_job.worker("c", Broken).result()
    assert isinstance(raised.value.__cause__, RuntimeError)
    finish(*running)
    last = read_history(any_job.store, "job")[4]
    assert (sum(last.workers.values()), last.rejected) == (2, {})
    assert "'c' has disconnected: Worker 'c' is leaving" in caplog.text
    assert "'c' has missed 3 rounds in a row" in caplog.text


@pytest.mark.slow
def test_a_hung_worker_is_left_behind_at_the_timeout_and_its_update_is_stale(any_job, caplog):
    hung, pacer = Held(1), Held(2)
    running = (
        any_job.aggregator(workers=3, round_timeout=3),
        any_job.worker("a"),
        any_job.worker("b", pacer),
        any_job.worker("c", hung),
    )
    assert pacer.holding.wait(PATIENCE_SECONDS)
    hung.release.set()
    wait_until(lambda: 2 in hung.rounds_trained)
    pacer.release.set()
    assert finish(*running).weights[0][0] == 2
    assert read_history(any_job.store, "job")[1].absent == {
        any_job.recorded("c"): "no answer by round_timeout"
    }
    assert "round 1 has closed without it" in caplog.text


def test_a_newcomer_enters_the_next_round(any_job, caplog):
    held = Held(1)
    running = any_job.aggregator(workers=1, rounds=3), any_job.worker("a", held)
    assert held.holding.wait(PATIENCE_SECONDS)
    late = any_job.worker("late", valid=rows(1))
    wait_until(lambda: "'late' has joined" in caplog.text)
    held.release.set()
    assert sum(finish(*running, late).workers.values()) == 2
    assert 1 not in late.result().rounds_trained


def test_a_second_live_worker_of_one_name_is_refused(any_job):
    held = Held(1)
    running = any_job.aggregator(workers=1), any_job.worker("a", held)
    assert held.holding.wait(PATIENCE_SECONDS)
    with pytest.raises(InputError, match="another worker with this name is connected"):
        any_job.worker("a").result()
    held.release.set()
    assert finish(*running).round == 2


@pytest.mark.slow
def test_below_quorum_the_job_names_the_missing_gives_up_and_resumes(job):
    first = job.aggregator(give_up_after=2)
    good, bad = job.worker("a"), job.worker("b", step=np.nan, settings={"give_up_after": 3})
    with pytest.raises(JobError, match=r"has 1 updates and needs 2. Missing: b \(rejected: tensor"):
        first.result()
    with pytest.raises(JobError, match="'b' has round 0 of the model"):
        bad.result()
    assert finish(job.aggregator(), good, job.worker("b")).weights[0][0] == 2
    assert good.result().rounds_trained == [1, 2]


def test_uploads_past_the_memory_budget_give_the_same_model(any_job, monkeypatch):
    monkeypatch.setattr(staging, "MEMORY_BUDGET_BYTES", 9_000_000)
    start = np.arange(2_100_000, dtype=np.float32)
    workers = [
        any_job.worker(name, Adder([start.copy()]), step=step) for step, name in enumerate("abc")
    ]
    np.testing.assert_array_equal(
        finish(any_job.aggregator(workers=3), *workers).weights[0], start + 2
    )


class Counting(Adder):
    """Carries the number of rounds that it has trained, and adds that."""

    count = 0

    def get_state(self):
        return {"count": self.count}

    def set_state(self, state):
        self.count = int(state["count"])

    def train(self, data):
        self.count += 1
        super().train(data, step=self.count)


def test_nan_does_not_live_on_in_the_carried_state(any_job):
    class Diverging(Counting):
        def set_state(self, state):
            self.count = float(state["count"])

        def train(self, data, round_number):
            self.count += np.nan if round_number == 2 else 0
            super().train(data)

    running = (
        any_job.aggregator(rounds=3, quorum=1),
        any_job.worker("a"),
        any_job.worker("b", Diverging),
    )
    assert finish(*running).train_metrics
    assert [list(any_job.checkpoints.load(r).rejected) for r in (1, 2, 3)] == [
        [],
        [any_job.recorded("b")],
        [],
    ]


@pytest.mark.slow
def test_a_straggler_holds_nobody_up_at_the_end_and_still_gets_the_model(any_job):
    hung = Held(1)
    aggregator = any_job.aggregator(rounds=1, quorum=1, round_timeout=3)
    workers = any_job.worker("a", step=5), any_job.worker("b", hung)
    assert aggregator.result().weights[0][0] == 5
    hung.release.set()
    assert [worker.result().weights[0][0] for worker in workers] == [5, 5]


def test_an_upload_resumes_only_with_the_same_digest():
    area, codec = staging.Staging(), Codec(Packing(Layout.of([np.zeros(4, np.uint8)])))
    asyncio.run(area.open("a", codec, 4, "first").append(b"ab"))
    assert area.open("a", codec, 4, "first").received == 2
    assert area.open("a", codec, 4, "second").received == 0


def test_a_closed_round_frees_its_staging(job, monkeypatch):
    """There is room for one upload, and the workers take turns."""
    monkeypatch.setattr(staging, "MEMORY_BUDGET_BYTES", 12)
    monkeypatch.setattr(staging, "MAX_STAGED_BYTES", 0)
    aggregator = job.aggregator(rounds=8, sample_size=1)
    finish(aggregator, job.worker("a"), job.worker("b"))
    rounds = read_history(job.store, "job")[1:]
    assert {name for entry in rounds for name in entry.workers} == {"a", "b"}
    assert not any(entry.rejected for entry in rounds)
