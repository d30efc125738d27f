"""`KaplanMeier` equals the pooled curve, and joins steps that would reveal few rows."""

import numpy as np
import pytest

from sedna_like.analyses import KaplanMeier
from sedna_like.errors import InputError
from tests.analyses.driver import run
from tests.analyses.tables import patients, sites_of

LABEL = ["time", "event"]


def test_curves_and_the_log_rank_test_equal_statsmodels():
    from statsmodels.duration.survfunc import SurvfuncRight, survdiff

    frame = patients()
    result = run(KaplanMeier(step=1, by="arm"), sites_of(frame, LABEL))
    for name, part in [*frame.groupby("arm"), ("all", frame)]:
        theirs = SurvfuncRight(part.time, part.event)
        ours = result.table.loc[name].loc[theirs.surv_times]
        assert ours.at_risk.tolist() == theirs.n_risk.tolist()
        assert ours.events.tolist() == theirs.n_events.tolist()
        np.testing.assert_allclose(ours.survival, theirs.surv_prob, rtol=1e-12)
        survival, se = theirs.surv_prob[:-1], theirs.surv_prob_se[:-1]
        reach = 1.959963984540054 * se / (survival * np.log(survival))
        np.testing.assert_allclose(ours.low[:-1], np.exp(np.log(survival) * np.exp(-reach)))
        np.testing.assert_allclose(ours.high[:-1], np.exp(np.log(survival) * np.exp(reach)))
    found = result.notes["log_rank"], result.notes["log_rank_p"]
    assert found == pytest.approx(survdiff(frame.time, frame.event, frame.arm), rel=1e-6)


@pytest.mark.parametrize("censored", [None, 2, 12])
def test_joined_steps_keep_the_survival_and_reveal_no_small_count(censored):
    frame, least = patients(), 10
    if censored:
        frame["event"] = 1 * (frame.index >= censored)
    exact = run(KaplanMeier(step=1, by="arm"), sites_of(frame, LABEL)).table
    table = run(KaplanMeier(step=1, by="arm"), sites_of(frame, LABEL), min_count=least).table
    assert table.survival.tolist() == exact.survival[table.index].tolist()
    assert table.loc["all"][["at_risk", "events"]].isna().all(axis=None)
    for name in "abc":
        curve = table.loc[name]
        before = curve.events.cumsum() - curve.events
        not_censored = [*(curve.at_risk + before).dropna(), curve.events.sum()]
        counts = np.r_[curve.events, curve.at_risk.dropna(), -np.diff(not_censored)]
        assert ((counts == 0) | (counts >= least)).all()
        assert len(curve) >= 4


def test_a_coarse_grid_needs_no_joining_and_keeps_the_counts_of_all():
    frame = patients().assign(time=lambda f: f.time.clip(upper=50))
    table = run(KaplanMeier(step=25, by="arm"), sites_of(frame, LABEL), min_count=3).table
    assert table.events["all"].sum() == frame.event.sum()


def test_a_small_group_has_no_curve():
    frame = patients()
    frame.loc[:1, "arm"] = "d"
    table = run(KaplanMeier(by="arm"), sites_of(frame, LABEL), min_count=3).table
    assert list(table.index.unique("arm")) == ["a", "b", "c", "all"]


def test_times_on_a_decimal_grid_stay_on_it():
    frame = patients().assign(time=lambda f: f.time / 100)
    table = run(KaplanMeier(), sites_of(frame, LABEL)).table
    assert table.index.tolist() == sorted(set(frame.time))


@pytest.mark.parametrize(
    ("step", "changes", "message"),
    [(1, {"event": 0}, "no events"), (1e-6, {}, "Give a step of"), (0, {}, "step is 0")],
)
def test_bad_input_is_named(step, changes, message):
    with pytest.raises(InputError, match=message):
        run(KaplanMeier(step=step), sites_of(patients().assign(**changes), LABEL))


def test_a_curve_needs_no_column_beside_its_label():
    frame = patients()
    table = run(KaplanMeier(), sites_of(frame, LABEL, [])).table
    assert table.events.sum() == frame.event.sum()
