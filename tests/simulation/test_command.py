import json

import numpy as np
import pytest

from sedna_like.cli.app import run
from sedna_like.storage.checkpoints import read_history

MODEL = """
import numpy as np

class Mean:
    weights = [np.zeros(1)]
    def get_weights(self): return self.weights
    def set_weights(self, weights): self.weights = weights
    def train(self, data, scale=1):
        self.weights = [data.x.mean(axis=0, dtype=float) * scale]
        return {"labels": len(set(data.y))}
    def evaluate(self, data): return {"mean": self.weights[0][0]}
"""
SIMULATE = ["simulate", "--job", "job", "--rounds", "1", "--estimator", "mean.py:Mean"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mean.py").write_text(MODEL)
    (tmp_path / "sites.csv").write_text("value,site,y\n1,7,0\n2,8,1\n6,7,1\n")
    (tmp_path / "wards.csv").write_text("value,ward,y\n1,west,0\n2,east,1\n6,west,1\n")
    (tmp_path / "west.csv").write_text("value,ward,y\n1,west,0\n")
    x = np.arange(100.0)[:, None]
    np.savez("all.npz", x=x, y=np.arange(100) % 4, ward=["east"] * 30 + ["west wing"] * 70)
    np.savez("one.npz", x=x[:1], y=[0])


@pytest.fixture
def last_round(capsys):
    def last_round(line):
        assert run([*SIMULATE, "--json", "--min-count", "1", *line.split()]) == 0
        return json.loads(capsys.readouterr().out)

    return last_round


def test_one_file_is_dealt_to_ten_workers(last_round):
    last = last_round("--train-data all.npz --valid-data one.npz --param scale=2")
    assert list(last["workers"].values()) == [10] * 10
    assert last["eval_metrics"] == {"mean": pytest.approx(99)}


def test_the_aggregators_flags_hold(last_round):
    flags = "--workers 20 --sample-size 12 --strategy trimmed_mean --strategy-param clip_norm=1"
    last = last_round(f"--train-data all.npz --valid-data one.npz {flags}")
    assert len(last["workers"]) == 12
    assert last["eval_metrics"] == {"mean": pytest.approx(1)}


def test_k_labels_each(last_round):
    last = last_round("--train-data all.npz --partition labels:1 --workers 4")
    assert last["train_metrics"] == {"labels": 1}


def test_the_workers_of_a_divided_file_may_each_have_validation_data(last_round):
    last = last_round("--train-data all.npz --workers 2 --valid-data one.npz one.npz")
    assert list(last["site_eval_metrics"]) == ["worker-1", "worker-2"]


def test_dirichlet(last_round):
    sizes = last_round("--train-data all.npz --partition dirichlet:0.5")["workers"].values()
    assert sum(sizes) == 100
    assert len(set(sizes)) > 2


@pytest.mark.parametrize(
    ("line", "workers"),
    [
        ("sites.csv --valid-data sites.csv --label y --partition column:site", {"7": 2, "8": 1}),
        ("wards.csv --label y --partition column:ward", {"east": 1, "west": 2}),
        ("all.npz --partition column:ward", {"east": 30, "west-wing": 70}),
        ("all.npz one.npz --valid-data one.npz all.npz", {"all": 100, "one": 1}),
        ("one.npz one.npz", {"one-1": 1, "one-2": 1}),
    ],
)
def test_workers_are_named_by_a_column_or_by_their_files(last_round, line, workers):
    assert last_round(f"--train-data {line}")["workers"] == workers


@pytest.mark.parametrize(
    ("valid", "evaluators"),
    [
        ("new.npz", {"new": 1}),
        ("one.npz", {"one": 1}),
        ("one.npz all.npz new.npz", {"all": 1, "one": 100, "new": 1}),
        ("one.npz one.npz one.npz", {"all": 1, "one": 1, "one-3": 1}),
    ],
)
def test_a_further_validation_file_is_a_site_of_its_own(last_round, valid, evaluators):
    np.savez("new.npz", x=[[1.0]], y=[0])
    last = last_round(f"--train-data all.npz one.npz --valid-data {valid}")
    assert list(last["workers"]) == ["all", "one"]
    evaluations = read_history("checkpoints", "job")[-1].evaluations
    assert {name: given.samples for name, given in evaluations.items()} == evaluators


def test_the_column_that_names_the_sites_may_hold_ids(last_round, tmp_path):
    (tmp_path / "ids.csv").write_text("value,site id,y\n1,7,0\n2,8,1\n6,7,1\n")
    flags = "--train-data ids.csv --valid-data ids.csv --label y --partition column:site_id"
    assert last_round(flags)["workers"] == {"7": 2, "8": 1}


def test_a_column_of_text_gives_each_site_its_own_rows_of_both_files(last_round, tmp_path):
    files = "--train-data wards.csv --valid-data west.csv --store store"
    last = last_round(f"{files} --label y --partition column:ward")
    assert last["workers"] == {"east": 1, "west": 2}
    assert list(read_history(tmp_path / "store", "job")[-1].evaluations) == ["west"]


@pytest.mark.parametrize(
    ("table", "evaluators"),
    [
        ("value,ward,y\n1,east,0\n2,west,1\n", {"east": 1, "west": 1}),
        ("value,ward,y\n1,north,0\n2,west,1\n", {"north": 1, "west": 1}),
        ("value,y\n1,0\n2,1\n", {"east": 2}),
    ],
    ids=["the same sites", "an unseen site", "no sites"],
)
def test_validation_rows_go_to_their_sites_where_they_can(last_round, tmp_path, table, evaluators):
    (tmp_path / "valid.csv").write_text(table)
    last_round("--train-data wards.csv --valid-data valid.csv --label y --partition column:ward")
    evaluations = read_history("checkpoints", "job")[-1].evaluations
    assert {name: given.samples for name, given in evaluations.items()} == evaluators


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("all.npz --partition dirichlet:much", "dirichlet:ALPHA"),
        ("all.npz --partition column:floor", "no array 'floor'"),
        ("all.npz --workers 0", "number of parts is 0"),
        ("all.npz --sample-size 11", "from 1 to 10"),
        ("all.npz --listen 127.0.0.1:7363", "--listen"),
        ("all.npz one.npz --partition even", "Leave out --partition"),
        ("all.npz one.npz --workers 3", "has 2 parts"),
        ("all.npz --valid-data one.npz one.npz", "one for each"),
    ],
)
def test_bad_input_exits_2(capsys, line, message):
    assert run([*SIMULATE, "--train-data", *line.split()]) == 2
    assert message in capsys.readouterr().err
