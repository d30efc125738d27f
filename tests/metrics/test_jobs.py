import json

import msgspec
import numpy as np
import pytest

from sedna_like import Checkpoints, metrics, simulate
from sedna_like.backend.protocol import read_result
from sedna_like.federated.results import decode_statistics
from sedna_like.metrics.statistics import MAX_SUMS, Statistics
from tests.support.jobs import Adder

# The only column is the model's score. The first site has no positive rows.
SITES = {
    "healthy": (np.array([[0.1], [0.2], [0.8]]), np.array([0, 0, 0])),
    "mixed": (np.array([[0.3], [0.4], [0.9], [0.9]]), np.array([0, 1, 1, 1])),
    "ill": (np.array([[0.7]]), np.array([1])),
}
SETTINGS = {"job": "j", "rounds": 1, "worker_settings": {"min_count": 1}}


class Scored(Adder):
    def train(self, data):
        return self.evaluate(data)

    def evaluate(self, data):
        return {
            "recall": metrics.recall(data.y, data.x),
            "auc": metrics.roc_auc(data.y, data.x),
            "accuracy": metrics.accuracy(data.y, data.x),
            "f1": metrics.f_score(data.y, np.c_[1 - data.x, data.x]),
            "rows": len(data),
        }


class Bare(Scored):
    def evaluate(self, data):
        return {name: float(value) for name, value in super().evaluate(data).items()}


def test_a_job_has_the_pooled_values_and_each_sites_own(tmp_path):
    seen = []
    simulate(Scored, SITES, SITES, store=tmp_path, **SETTINGS, after_round=seen.append)
    for last in seen[-1], Checkpoints(tmp_path, "j").load():
        expected = {"accuracy": 6 / 8, "auc": 14 / 16, "recall": 3 / 4, "rows": 26 / 8}
        expected |= {"f1": 3 / 4, "f1/0": 3 / 4, "f1/1": 3 / 4}
        assert last.eval_metrics == last.train_metrics == pytest.approx(expected)
        assert last.eval_means_of_sites == ("rows",)
        recalls = {site: own.get("recall") for site, own in last.site_eval_metrics.items()}
        assert recalls == {"healthy": None, "ill": 1, "mixed": 2 / 3}
        assert last.site_train_metrics == last.site_eval_metrics
        assert not last.worst_sites  # So few rows show no difference.


def test_the_log_says_which_value_is_a_mean_of_sites(tmp_path, caplog):
    simulate(Scored, SITES, SITES, store=tmp_path, **SETTINGS)
    assert "recall 0.75, rows 3.25 (mean of sites)." in caplog.text


def test_only_the_pooled_statistics_are_stored(tmp_path):
    simulate(Scored, SITES, SITES, store=tmp_path, **SETTINGS)
    for folder in "rounds", "evaluations":
        text = (tmp_path / "j" / folder / "00000001-000.json").read_text()
        assert json.loads(text)["statistics"]["accuracy"]["sums"] == [3, 1, 1, 3]
        assert text.count('"sums"') == 4


def test_one_bare_number_makes_a_mean_of_the_sites_that_have_a_value(tmp_path):
    estimators = {"healthy": Scored, "mixed": Scored, "ill": Bare}
    last = simulate(estimators, SITES, SITES, store=tmp_path, **SETTINGS)
    assert last.eval_metrics["recall"] == pytest.approx((4 * 2 / 3 + 1) / 5)
    assert last.eval_means_of_sites == ("accuracy", "auc", "f1", "recall", "rows")


def test_a_list_from_train_is_by_epoch_unless_it_has_a_value_for_each_row():
    assert read_result({"loss": [0.25, 0.75]}, "train", None, 5, 4)[0] == {"loss": 0.75}
    for rows in ((2, 4), (5, 2)):
        assert read_result({"errors": [0.25, 0.75]}, "train", None, *rows)[0] == {"errors": 0.5}


@pytest.mark.parametrize("method", ["train", "evaluate"])
def test_of_a_bare_array_only_the_mean_counts(method):
    result = {"errors": np.array([0.25, np.nan, 0.75]), "names": np.array(["1", "2"])}
    assert read_result(result, method, None, 50) == ({"errors": 0.5}, {})


def test_statistics_past_the_limit_leave_a_bare_number_and_a_warning(caplog):
    wide = metrics.roc_auc([0, 1], np.eye(1000)[:2])
    values, statistics = read_result({"wide": wide, "loss": metrics.mean([1])}, "evaluate")
    assert (values, list(statistics)) == ({"wide": 1, "loss": 1}, ["loss"])
    assert "wide are past the limit" in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        {"formula": "of a later release"},
        {"option": "of a later release"},
        {"shape": [2, 2, 2]},
        {"shape": [-2, -2, 1]},
        {"shape": [1, 4]},
        {"sums": [1, 2, 3, -4]},
        {"sums": "1234"},
        {"class_weights": [1, 2]},
        {"shape": [2, 2, MAX_SUMS], "sums": [0] * 4 * MAX_SUMS},
    ],
)
def test_statistics_that_cannot_be_used_cost_only_themselves(change):
    good = Statistics.of("recall", np.ones((2, 2, 1)))
    content = msgspec.json.encode({"good": good, "bad": msgspec.to_builtins(good) | change})
    assert decode_statistics(content, {"good": 0.5, "bad": 0.5}) == {"good": good}
    assert decode_statistics(content[:-1], {"good": 0.5}) == {}


def test_a_mean_that_no_site_has_rows_for_is_left_out(tmp_path):
    class Subgroups(Adder):
        def evaluate(self, data):
            nobody, ill = (metrics.mean(data.x, sample_weight=data.y == y) for y in (2, 1))
            return {"nobody": nobody, "ill": ill}

    last = simulate(Subgroups, SITES, SITES, store=tmp_path, **SETTINGS)
    assert last.eval_metrics == pytest.approx({"ill": 2.9 / 4})
    assert not last.eval_means_of_sites


@pytest.mark.parametrize("is_masked", [False, True])
def test_r2_of_labels_far_from_zero_survives_a_job(tmp_path, is_masked):
    class Regressor(Adder):
        def evaluate(self, data):
            return {"r2": metrics.r2(data.y, data.y + 0.5)}

    labels = 1e9 + np.arange(12.0) / 3
    sites = [(np.ones((4, 1)), part) for part in np.split(labels, 3)]
    options = {"job": "j", "rounds": 1, "secure_aggregation": is_masked}
    last = simulate(Regressor, sites, sites, store=tmp_path, **options)
    assert last.eval_metrics["r2"] == pytest.approx(1 - 0.25 / labels.var(), rel=1e-12)
    assert last.statistics["r2"].value() == last.eval_metrics["r2"]
