import math
from datetime import UTC, datetime

import pytest

from sedna_like import Checkpoints, simulate
from sedna_like.catalog.references import open_model
from sedna_like.report import summary
from sedna_like.storage.best import BestRound
from sedna_like.storage.records import Contribution, EvaluationRecord
from sedna_like.storage.round_store import RoundStore
from tests.support.jobs import Adder, rows

AWAY, NAN, NEW = "is absent", "answers without the metric", "has not joined"


def judged(easy, hard, every=1, relayed=False, **fields):
    """Return the best round, and the patience that is used up at the end."""
    best = BestRound("max:score")
    for index, values in enumerate(zip(easy, hard, strict=True)):
        round = index * every
        sites = dict(zip(("easy", "hard"), values, strict=True))
        scores = {name: value for name, value in sites.items() if not isinstance(value, str)}
        answers = {name: Contribution(1, {"score": value}) for name, value in scores.items()}
        answers |= {"hard": Contribution(1)} if sites["hard"] == NAN else {}
        absent = {name: value for name, value in sites.items() if value == AWAY}
        if relayed and answers:
            answers = {"plant": Contribution(len(answers), sites=answers)}
            absent = {f"plant/{name}": why for name, why in absent.items()}
        elif relayed:
            absent = {"plant": AWAY}
        record = EvaluationRecord(
            round=round,
            closed_at=datetime.now(UTC),
            participants=answers,
            rejected={},
            absent=absent,
            metrics={"score": sum(scores.values()) / len(scores)} if scores else {},
            **{"statistics": {}} | fields,
        )
        best.consider(record)
    return best.round, best.rounds_without_gain(round)


@pytest.mark.parametrize(
    ("easy", "hard", "expected"),
    [
        pytest.param([1, 3, 3], [1, 1, 1], (1, 1), id="of equals the earliest wins"),
        pytest.param([8, 8, 9], [1, 2, AWAY], (1, 0), id="a missed round does not win"),
        pytest.param([8, 7, 7, 7], [1, AWAY, AWAY, 1], (0, 1), id="or use up patience"),
        pytest.param([8, AWAY, 8], [1, AWAY, 1], (0, 1), id="nor does one without any value"),
        pytest.param([9, 8], [AWAY, 1], (1, 0), id="a first round without the site yields"),
        pytest.param([8, 9, 9, 9, 9], [1, NAN, NAN, NAN, NAN], (0, 0), id="NaN is never excused"),
        pytest.param([7, 8, 8, 8, 9], [1] + [AWAY] * 4, (4, 0), id="a site that has gone is"),
        pytest.param([9, 8, 8, 8, 8], [1] + [AWAY] * 4, (0, 2), id="but its going wins nothing"),
        pytest.param([7, 7, 7, 8, 7], [1, AWAY, AWAY, AWAY, 5], (4, 0), id="and it keeps its vote"),
        pytest.param([7, 8], [NEW, 1], (1, 0), id="a newcomer does not hide a gain"),
        pytest.param([8, 7], [NEW, 20], (0, 1), id="or make one"),
    ],
)
@pytest.mark.parametrize("relayed", [False, True])
def test_rounds_are_compared_on_the_same_sites(easy, hard, expected, relayed):
    assert judged(easy, hard, relayed=relayed) == expected


def test_records_of_the_first_release_keep_their_best_round():
    assert judged([8, 8, 8], [1, AWAY, 2], statistics=None) == (1, 1)


def test_a_job_and_its_store_agree_on_the_best_round_after_pruning(tmp_path):
    class Peaking(Adder):
        def evaluate(self, data):
            round, is_hard = int(self.weights[0][0]), data.x[0, 0] == 1
            return {
                "loss": math.nan if is_hard and round in (1, 4) else abs(round - 3) + 9 * is_hard
            }

    parts = [rows(2), rows(2, 1.0)]
    settings = {"store": tmp_path, "job": "j", "best_metric": "min:loss", "keep_last": 1}
    settings["worker_settings"] = {"min_count": 1}
    simulate(Peaking, parts, parts, rounds=4, patience=2, **settings)
    assert simulate(Peaking, parts, parts, rounds=9, patience=2, **settings).round == 6
    assert Checkpoints(tmp_path, "j").load("best").round == 3


def test_rounds_that_nobody_has_evaluated_use_up_no_patience():
    assert judged([1, 3, 2, 2], [1, 1, 1, 1], every=40) == (40, 2)


@pytest.mark.parametrize("label", ["best", "last"])
def test_a_reader_catches_up_with_a_job_that_prunes(tmp_path, monkeypatch, label):
    def run_to(rounds):
        settings = {"job": "j", "best_metric": "max:level", "keep_last": 1}
        simulate(Adder, [rows(3)], [rows(3)], store=tmp_path, rounds=rounds, **settings)

    def pruning_first(store, manifest):
        """Let the job go on between the reader's choice of a round and its read of the weights."""
        if len(costs) < 2:
            with monkeypatch.context() as patch:
                patch.setattr(RoundStore, "model", read_model)
                patch.setattr(RoundStore, "manifest", read_manifest)
                run_to(manifest.round + 3)
        costs.append(len(reads))
        reads.clear()
        return read_model(store, manifest)

    run_to(20)
    read_model, read_manifest, reads, costs = RoundStore.model, RoundStore.manifest, [], []
    monkeypatch.setattr(RoundStore, "model", pruning_first)
    monkeypatch.setattr(RoundStore, "manifest", lambda *a: reads.append(a) or read_manifest(*a))
    stored = open_model(f"{tmp_path}/j@{label}")
    assert len(costs) == 3 and max(costs[1:]) < 10  # Only the new rounds are read.
    monkeypatch.setattr(RoundStore, "model", read_model)
    run_to(30)
    assert stored.checkpoint.round == stored.weights().arrays[0][0] == 26


def test_a_report_names_the_best_of_its_rounds_while_the_job_prunes(tmp_path, monkeypatch):
    def run_to(rounds):
        settings = {"job": "j", "best_metric": "max:level", "keep_last": 1}
        simulate(Adder, [rows(3)], [rows(3)], store=tmp_path, rounds=rounds, **settings)

    def read_and_go_on(*arguments):
        history = read_history(*arguments)
        run_to(6)
        return history

    run_to(3)
    read_history = summary.read_history
    monkeypatch.setattr(summary, "read_history", read_and_go_on)
    assert summary.JobSummary.read(tmp_path, "j").best.round == 3


def test_a_reader_sees_an_evaluation_that_is_stored_just_after_it_has_looked(tmp_path, monkeypatch):
    def late(store, manifest):
        looks.append(manifest.round)
        return None if looks == [0] else read(store, manifest)

    settings = {"job": "j", "rounds": 2, "best_metric": "min:level"}
    simulate(Adder, [rows(3)], [rows(3)], store=tmp_path, **settings)
    read, looks = RoundStore.evaluation, []
    monkeypatch.setattr(RoundStore, "evaluation", late)
    assert Checkpoints(tmp_path, "j").load("best").round == 0
