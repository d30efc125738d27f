"""`BoostedTrees` does not depend on the sites, matches XGBoost, and writes a file that it loads."""

import numpy as np
import pandas as pd
import pytest

from sedna_like.analyses import BoostedTrees
from sedna_like.analyses.base import encode_request
from sedna_like.analyses.forest import Forest
from sedna_like.analyses.ranks import count_below
from sedna_like.analyses.tree_bins import EDGES, find_cuts
from sedna_like.analyses.trees import _precision
from sedna_like.errors import InputError
from tests.analyses.driver import run
from tests.analyses.tables import INPUTS, patients, sites_of

LABELS = ["gaussian", "binomial", "stage"]


def with_gaps(rows=900, seed=0):
    frame = patients(rows, seed)
    frame["stage"] = np.array(["i", "ii", "iii"])[np.digitize(frame.poisson, [4, 8])]
    frame.loc[(frame.index % 3 == 0) & (frame.binomial == 1), "dose"] = np.nan
    return frame


def encoded(frame):
    return pd.get_dummies(frame[INPUTS], dtype=float).to_numpy()


@pytest.mark.parametrize("label", LABELS)
def test_trees_are_the_same_bytes_however_the_rows_are_divided(label):
    frame, trees = with_gaps(), BoostedTrees(trees=4, depth=3)
    results = [
        run(trees, sites_of(frame.assign(site=0), label)),
        run(trees, sites_of(frame.sample(frac=1, random_state=0), label), forgetful=True),
        run(trees, sites_of(frame.assign(site=frame.age // 10 * (frame.index > 0)), label)),
    ]
    assert len({Forest.of(each.tensors).file(INPUTS) for each in results}) == 1
    assert len({each.table.to_numpy().tobytes() for each in results}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("label", LABELS)
def test_plain_xgboost_loads_the_file_and_predicts_the_same(label, tmp_path):
    import xgboost

    forest = Forest.of(run(BoostedTrees(trees=8), sites_of(with_gaps(), label)).tensors)
    x = encoded(with_gaps(seed=1))
    x[::5, 2] = np.nan
    (path := tmp_path / "trees.json").write_bytes(forest.file(list("abcdefg")))
    theirs = xgboost.Booster(model_file=path).predict(xgboost.DMatrix(x))
    np.testing.assert_allclose(forest.predict(x), theirs, rtol=1e-5)
    assert (Forest.parse(path.read_bytes()).predict(x) == forest.predict(x)).all()


def test_a_file_with_a_gap_for_a_threshold_is_refused():
    forest = Forest.of(run(BoostedTrees(trees=1, depth=1), sites_of(with_gaps(), "stage")).tensors)
    forest.values[0] = np.nan
    with pytest.raises(ValueError, match="do not form trees"):
        Forest.parse(forest.file(list("abcdefg")))


@pytest.mark.slow
@pytest.mark.parametrize("label", LABELS)
def test_with_a_bin_for_each_value_the_trees_are_those_of_xgboost(label):
    import xgboost

    frame = with_gaps(3000).assign(
        seen=lambda f: (f.seen - 1.7e9).clip(-4000, 4000) // 1000,
        dose=lambda f: (f.dose * 1e6).round().clip(upper=5),
        age=lambda f: f.age // 10,
        gaussian=lambda f: f.gaussian - 3e6,
    )
    ours = run(BoostedTrees(trees=5, depth=3, min_leaf=1), sites_of(frame, label))
    kind = xgboost.XGBRegressor if label == "gaussian" else xgboost.XGBClassifier
    y = frame[label].factorize(sort=True)[0] if label == "stage" else frame[label]
    model = kind(n_estimators=5, max_depth=3, learning_rate=0.1, n_jobs=1).fit(encoded(frame), y)
    theirs = getattr(model, "predict_proba", model.predict)(encoded(frame))
    theirs = theirs[:, 1] if label == "binomial" else theirs
    np.testing.assert_allclose(Forest.of(ours.tensors).predict(encoded(frame)), theirs, atol=1e-4)
    gains = model.get_booster().get_score(importance_type="total_gain")
    assert ours.table.gain.sum() == pytest.approx(sum(gains.values()), rel=1e-4)


def test_no_leaf_has_fewer_rows_than_min_count():
    frame = with_gaps()
    result = run(BoostedTrees(trees=1, min_leaf=1), sites_of(frame, "gaussian"), min_count=30)
    _, rows = np.unique(Forest.of(result.tensors).predict(encoded(frame)), return_counts=True)
    assert len(rows) > 10 and rows.min() >= 30


def test_gaps_alone_can_decide_a_split():
    frame = patients().assign(age=lambda f: np.where(f.binomial, np.nan, 1.0))
    result = run(BoostedTrees(trees=1, learning_rate=1), sites_of(frame, "binomial", ["age"]))
    assert Forest.of(result.tensors).predict([[np.nan], [1], [1e300]]).round().tolist() == [1, 0, 0]


def test_a_wide_table_fits_the_size_of_a_request():
    columns = np.random.default_rng(0).lognormal(size=(300, 2000)).astype(np.float32)
    steps = find_cuts(np.array([count_below(each, EDGES) for each in columns]), 64, 3)
    total = None
    with pytest.raises(StopIteration) as end:
        while True:
            request = steps.send(total)
            assert len(encode_request(request)) < 2**20
            total = request.sums(columns)
    assert set(map(len, end.value.value)) == {63}


def bins_of(column):
    column = np.float32(column)
    steps, total = find_cuts(count_below(column, EDGES)[None], 64, 3), None
    try:
        while True:
            total = steps.send(total).sums([column])
    except StopIteration as end:
        return np.bincount(np.searchsorted(end.value[0], column, "right"))


def test_skew_outliers_and_a_common_value_leave_the_bins_even():
    normal = np.random.default_rng(0).normal(size=20_000)
    for column in (np.exp(8 * normal), np.r_[normal, 1e30], 1.7e9 + 1e5 * normal, 1e-20 * normal):
        rows = bins_of(column)
        assert len(rows) == 64 and rows.max() < 1.3 * len(column) / 64
    rows = bins_of(np.r_[np.zeros(200_000), abs(normal)])
    assert rows[0] == 200_000 and len(rows) > 40
    assert bins_of(np.arange(6400) % 50).tolist() == [128] * 50


@pytest.mark.parametrize("rows", [40, 2**11, 2**16 - 1, 2**16, 2**19 - 1, 2**19, 2**30])
def test_the_sums_of_all_rows_fit_their_widths(rows):
    unit, widths = _precision("binomial", rows, np.zeros(0))
    assert rows / unit < 2 ** (8 * widths[0] - 1) and rows < 2 ** (8 * widths[1])


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({"min_leaf": 500}, {}, "needs 1,000 rows"),
        ({}, {"binomial": 1}, "label is constant"),
        ({"bins": 1000}, {}, "bins is 1000"),
        ({"learning_rate": 0}, {}, "learning_rate is 0"),
    ],
)
def test_bad_input_is_named(settings, changes, message):
    with pytest.raises(InputError, match=message):
        run(BoostedTrees(**settings), sites_of(patients().assign(**changes), "binomial"))
