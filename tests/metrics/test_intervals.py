import json
from dataclasses import replace

import numpy as np
import pytest
from statsmodels.stats.proportion import proportion_confint

from sedna_like import Checkpoints, metrics, simulate
from sedna_like.cli.app import run
from sedna_like.cli.commands.history import _worst
from sedna_like.metrics.intervals import calibration, intervals
from sedna_like.metrics.reporting import worst_sites
from sedna_like.storage.records import Contribution
from tests.support.delong import exact_delong
from tests.support.jobs import Adder


def patients(rows, shift=0.0, strength=1.5, seed=0):
    """Return labels, and the very probabilities with which they were drawn."""
    random = np.random.default_rng(seed)
    risk = 1 / (1 + np.exp(-shift - strength * random.normal(size=rows)))
    return (random.random(rows) < risk).astype(int), risk


def found(rows, by=intervals, **results):
    return by(
        {name: each.statistics for name, each in results.items()}, dict.fromkeys(results, rows)
    )


def wilson(is_right):
    return pytest.approx(proportion_confint(is_right.sum(), len(is_right), method="wilson"))


def delong(labels, scores):
    return pytest.approx(exact_delong(labels, scores), abs=0.005)


@pytest.mark.parametrize(("rows", "strength"), [(12, 1), (300, 1.5), (50, 100)])
def test_proportions_get_wilsons_interval(rows, strength):
    y, risk = patients(rows, strength=strength)
    names = "accuracy", "precision", "recall", "iou", "f_score"
    ends = found(rows, **{name: getattr(metrics, name)(y, risk) for name in names})
    said, is_right = risk > 0.5, (risk > 0.5) == y
    assert ends["accuracy"] == wilson(is_right)
    assert ends["precision"] == wilson(is_right[said])
    assert ends["recall"] == wilson(is_right[y == 1])
    assert ends["iou"] == wilson(is_right[said | (y == 1)])
    assert ends["f_score"] == pytest.approx([2 * end / (1 + end) for end in ends["iou"]])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("rows", "shift", "strength"), [(40, 0, 1), (300, 0, 1.5), (3000, -5.5, 1), (1000, 0, 8)]
)
def test_a_pooled_auc_is_within_half_a_point_of_delongs_interval(rows, shift, strength, seed):
    y, risk = patients(rows, shift, strength, seed)
    sites = zip(np.array_split(y, 4), np.array_split(risk, 4), strict=True)
    auc = metrics.pool(metrics.roc_auc(*site) for site in sites)
    assert found(rows, auc=auc)["auc"] == delong(y, risk)


def test_tied_scores_count_as_half():
    y, risk = patients(200)
    assert found(200, auc=metrics.roc_auc(y, risk.round(1)))["auc"] == delong(y, risk.round(1))


def test_each_class_has_an_interval_and_their_average_has_none():
    random = np.random.default_rng(0)
    y, scores = random.integers(3, size=200), random.dirichlet([1, 1, 1], 200)
    ends = found(200, recall=metrics.recall(y, scores), auc=metrics.roc_auc(y, scores))
    assert ends.keys() == {f"{name}/{index}" for name in ("recall", "auc") for index in range(3)}
    assert ends["recall/2"] == wilson(scores.argmax(1)[y == 2] == 2)
    assert ends["auc/1"] == delong(y == 1, scores[:, 1])


def test_the_two_columns_of_a_softmax_have_one_auc():
    y, risk = patients(200)
    assert found(200, auc=metrics.roc_auc(y, np.c_[1 - risk, risk]))["auc"] == delong(y, risk)


@pytest.mark.parametrize("function", [metrics.accuracy, metrics.recall, metrics.roc_auc])
def test_weights_and_pixels_get_no_interval_and_no_curve(function):
    y, risk = patients(400)
    results = {
        "fractions": function(
            y, risk, sample_weight=np.where(y, 200 / y.sum(), 200 / (1 - y).sum())
        ),
        "whole_weights": function(y, risk, sample_weight=1 + y),
        "mean_of_one": function(y, risk, sample_weight=np.resize([0, 2], 400)),
    }
    images = function(y.reshape(25, 4, 4), risk.reshape(25, 4, 4, 1), class_axis=-1)
    for by in intervals, calibration:
        assert found(400, by, **results) == found(25, by, images=images) == {}


def test_weights_of_0_and_1_only_leave_padding_out():
    y, risk = patients(400)
    is_real, is_right = np.arange(400) < 300, (risk > 0.5) == y
    functions = {"accuracy": metrics.accuracy, "acc": lambda *_, **w: metrics.mean(is_right, **w)}
    for name, function in functions.items():
        padded = function(y, risk, sample_weight=is_real)
        doubled = function(y, risk, sample_weight=2 * is_real)
        assert found(300, **{name: padded}) == {name: wilson(is_right[:300])}
        assert found(600, **{name: doubled}) == {}


def test_what_cannot_be_estimated_gets_no_interval():
    y, risk = patients(100)
    results = {
        "separated": metrics.roc_auc(y, y),
        "nine_positives": metrics.roc_auc(np.arange(100) < 9, risk),
        "no_positives": metrics.recall(0 * y, risk),
        "f2": metrics.f_score(y, risk, beta=2),
        "pr_auc": metrics.pr_auc(y, risk),
        "days": metrics.mean(np.r_[30, np.zeros(99)]),
    }
    assert found(100, **results) == {}


@pytest.mark.parametrize(("rows", "shift", "groups"), [(5000, 0, 10), (5000, -4, 10), (70, 0, 3)])
def test_a_calibration_curve_is_that_of_the_sorted_rows(rows, shift, groups):
    y, risk = patients(rows, shift)
    curve = found(rows, calibration, auc=metrics.roc_auc(y, risk))["auc"]
    ends = np.cumsum([point.rows for point in curve])
    assert (len(curve), ends[-1]) == (groups, rows)
    for point, group in zip(curve, np.split(np.argsort(risk), ends[:-1]), strict=True):
        assert point.predicted == pytest.approx(risk[group].mean(), abs=0.001)
        assert (point.observed, point.interval) == (y[group].mean(), wilson(y[group]))


def test_too_few_rows_give_no_calibration_curve():
    assert found(19, calibration, auc=metrics.roc_auc(*patients(19))) == {}


@pytest.mark.slow
@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_metrics_of_keras_get_intervals_unless_they_are_weighted(is_weighted):
    import keras

    from sedna_like.backend.keras.metrics import with_statistics

    y, risk = patients(400)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    own_thresholds = keras.metrics.AUC(name="coarse", thresholds=[0.1, 0.2])
    listed = ["accuracy", "auc", "precision", "recall", own_thresholds]
    model.compile(loss="mse", **{"weighted_metrics" if is_weighted else "metrics": listed})
    weights = np.resize([0.0, 2.0], 400)
    logs = model.evaluate(risk[:, None], y, sample_weight=weights, return_dict=True, verbose=0)
    results = with_statistics(model, logs, verify=False)
    ends, curves = found(400, **results), found(400, calibration, **results)
    if is_weighted:
        assert ends == curves == {}
        return
    is_right = (risk > 0.5) == y
    assert ends.keys() == results.keys() - {"loss"}
    assert (ends["accuracy"], ends["auc"]) == (wilson(is_right), delong(y, risk))
    assert ends["recall"] == wilson(is_right[y == 1])
    assert ends["precision"] == wilson(is_right[risk > 0.5])
    assert curves.keys() == {"auc"}
    lowest = curves["auc"][0]
    assert lowest.predicted == pytest.approx(np.sort(risk)[: lowest.rows].mean(), abs=0.002)


@pytest.mark.parametrize(
    ("others", "goal", "expected"),
    [
        ([(0.61, 0.8), (0.7, 0.9)], "", "a"),
        ([(0.59, 0.8), (0.7, 0.9)], "", None),
        ([(0.7, 0.9), (0.3, 1.0)], "", None),
        ([(0.7, 0.9), None], "", None),
        ([(0.7, 0.9), (0.5, 0.6)], "min:score", "b"),
        ([], "", None),
    ],
)
def test_a_site_is_the_worst_only_if_its_interval_is_apart_from_all_others(others, goal, expected):
    ends = dict(zip("abc", [(0.4, 0.6), *others], strict=False))
    values = {
        site: {"score": np.mean(each or 0.9), "loss": ord(site)} for site, each in ends.items()
    }
    by_site = {site: {"score": each} if each else {} for site, each in ends.items()}
    assert worst_sites(values, by_site, goal) == ({"score": expected} if expected else {})


class Given(Adder):
    """Its probability is its first column."""

    def train(self, data):
        super().train(data)
        return self.evaluate(data)

    def evaluate(self, data):
        y, risk = data.y, np.asarray(data.x)[:, 0]
        functions = {"auc": metrics.roc_auc, "accuracy": metrics.accuracy, "recall": metrics.recall}
        bare = float(metrics.accuracy(y, risk))
        return {name: function(y, risk) for name, function in functions.items()} | {
            "bare_acc": bare
        }


def hospitals():
    """Return three sites' rows. The last site's labels are inverted."""
    drawn = {name: patients(200, seed=seed) for seed, name in enumerate("abc")}
    return {n: (risk[:, None], 1 - y if n == "c" else y) for n, (y, risk) in drawn.items()}


def evaluated(store, sites=None, **settings):
    sites = sites or hospitals()
    simulate(Given, sites, sites, job="j", store=store, rounds=1, **settings)
    return Checkpoints(store, "j").load()


@pytest.mark.parametrize("is_masked", [False, True])
def test_a_job_has_the_intervals_of_all_rows_and_of_each_unmasked_site(tmp_path, is_masked):
    last = evaluated(tmp_path, secure_aggregation=is_masked)
    risk, y = (np.concatenate(part).ravel() for part in zip(*hospitals().values(), strict=True))
    is_right = (risk > 0.5) == y
    assert last.intervals == {
        "auc": delong(y, risk),
        "accuracy": wilson(is_right),
        "recall": wilson(is_right[y == 1]),
    }
    assert sum(point.rows for point in last.calibration["auc"]) == 600
    assert not any(update.intervals for update in last.updates.values())
    if is_masked:
        assert not any(site.intervals for site in last.evaluations.values())
    else:
        assert last.evaluations["a"].intervals["auc"] == delong(y[:200], risk[:200])
    assert last.worst_sites == dict.fromkeys(() if is_masked else last.intervals, "c")


@pytest.mark.parametrize("is_masked", [False, True])
def test_one_site_with_weights_is_pooled_and_leaves_no_interval(tmp_path, is_masked):
    class Weighted(Given):
        def evaluate(self, data):
            weights = np.resize([0, 2], len(data))
            return {"auc": metrics.roc_auc(data.y, np.ravel(data.x), sample_weight=weights)}

    sites, estimators = hospitals(), {"a": Given, "b": Weighted, "c": Given}
    last = simulate(
        estimators, sites, sites, job="j", store=tmp_path, rounds=1, secure_aggregation=is_masked
    )
    assert last.statistics["auc"].table.sum() == 600
    assert "auc" not in {*last.intervals, *last.calibration, *last.evaluations["b"].intervals}


def test_history_prints_the_worst_site_and_the_calibration(tmp_path, capsys):
    last, arguments = evaluated(tmp_path), ["history", "--job=j", f"--store={tmp_path}"]
    assert run(arguments) == 0
    text = capsys.readouterr().out
    assert f"(worst: c {last.site_eval_metrics['c']['auc']:.4g})" in text
    assert f"{last.calibration['auc'][0].observed:.3f} (" in text.partition("Calibration")[2]
    masked = last.evaluations | {"d": Contribution(200, masked=("auc",))}
    assert _worst(replace(last, evaluations=masked))["auc"].startswith(" (worst disclosed: c ")
    assert run([*arguments, "--json"]) == 0
    entry = json.loads(capsys.readouterr().out)[-1]
    assert entry["intervals"]["auc"] == list(last.intervals["auc"])
    assert entry["calibration"]["auc"][0]["rows"] == last.calibration["auc"][0].rows


@pytest.mark.parametrize("positives", [2, 198])
def test_a_sites_interval_does_not_reveal_a_class_below_its_minimum_count(tmp_path, positives):
    sites = hospitals()
    sites["c"] = sites["c"][0], (np.arange(200) < positives).astype(int)
    last = evaluated(tmp_path, sites)
    assert last.evaluations["c"].intervals.keys() == {"accuracy"}
    assert last.intervals.keys() == {"auc", "accuracy", "recall"}


def test_a_class_whose_value_is_held_back_has_no_interval(tmp_path):
    class ThreeClasses(Adder):
        def evaluate(self, data):
            return {"recall": metrics.recall(data.y, data.x)}

    y = np.r_[2, np.arange(99) % 2]
    sites = {name: (np.eye(3)[y], y) for name in "ab"}
    last = simulate(ThreeClasses, sites, sites, job="j", store=tmp_path, rounds=1)
    assert (
        last.intervals.keys() == last.eval_metrics.keys() - {"recall"} == {"recall/0", "recall/1"}
    )


def test_a_metric_whose_sums_stay_at_the_sites_has_no_interval(tmp_path):
    last = evaluated(tmp_path, worker_settings={"min_count": 10})
    assert {"auc", "accuracy"} <= set(last.eval_means_of_sites)
    assert (last.intervals.keys(), last.calibration) == ({"recall"}, {})
