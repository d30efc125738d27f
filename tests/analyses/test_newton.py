"""`Regression` and `Cox` equal the pooled fit, and name the cause when there is none."""

import numpy as np
import pandas as pd
import pytest

from sedna_like import metrics
from sedna_like.analyses import Cox, Regression, newton
from sedna_like.analyses.distributions import chi_squared_tail, t_95, t_tails
from sedna_like.analyses.fitted import LinearModel, concordance
from sedna_like.data import Schema
from sedna_like.errors import InputError
from tests.analyses.driver import run
from tests.analyses.tables import INPUTS, patients, sites_of

SURVIVAL = ["time", "event"]
LOGISTIC = Regression(family="binomial")


def standardised(frame):
    """Return inputs that statsmodels can fit to full precision, with their means and deviations."""
    x = pd.get_dummies(frame[INPUTS], prefix_sep="=", drop_first=True, dtype=float)
    return (x - x.mean()) / x.std(ddof=0), x.mean(), x.std(ddof=0)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_regression_equals_statsmodels(family):
    import statsmodels.api as sm

    frame = patients()
    z, means, scales = standardised(frame)
    design = sm.add_constant(z)
    model = sm.GLM(frame[family], design, getattr(sm.families, family.capitalize())())
    fit = model.fit(method="newton", tol=1e-13) if family != "gaussian" else model.fit(use_t=True)
    result = run(Regression(family=family), sites_of(frame, family))
    table = result.table
    assert list(table.index) == ["intercept", *z.columns]
    contrasts = np.diag(np.r_[1, 1 / scales])
    contrasts[0, 1:] = -means / scales
    test = fit.t_test(contrasts)
    expected = np.c_[test.effect, test.sd, test.conf_int(), test.pvalue]
    np.testing.assert_allclose(table[["coef", "se", "low", "high", "p"]], expected, rtol=1e-7)
    x = pd.get_dummies(frame[INPUTS], dtype=float)
    np.testing.assert_allclose(LinearModel.of(result.tensors).predict(x), fit.predict(), rtol=1e-8)


def test_cox_equals_statsmodels_stratified_with_ties():
    from statsmodels.duration.hazard_regression import PHReg

    frame = patients()
    frame.loc[frame.site == 2, "event"] = 0  # A site need not have an event.
    z, _, scales = standardised(frame)
    fit = PHReg(frame.time, z, frame.event, strata=frame.site, ties="efron").fit(tol=1e-13)
    table = run(Cox(), sites_of(frame, SURVIVAL)).table
    expected = np.c_[fit.params / scales, fit.bse / scales, fit.pvalues]
    np.testing.assert_allclose(table[["coef", "se", "p"]], expected, rtol=1e-7)


def test_a_ridge_is_on_the_standardised_inputs_and_the_mean_likelihood():
    from sklearn.linear_model import LogisticRegression

    frame = patients()
    z, _, scales = standardised(frame)
    fit = LogisticRegression(C=1 / (0.1 * len(frame)), solver="newton-cholesky", tol=1e-13)
    table = run(Regression(family="binomial", ridge=0.1), sites_of(frame, "binomial")).table
    np.testing.assert_allclose(table.coef[1:], fit.fit(z, frame.binomial).coef_[0] / scales, 1e-7)


def test_a_step_that_overshoots_is_halved():
    x = np.r_[np.zeros(995), np.ones(5)]
    frame = pd.DataFrame({"x": x, "y": np.where(x, 1e6, np.arange(1000) % 2), "site": 0})
    coef = run(Regression(family="poisson"), sites_of(frame, "y", ["x"])).table.coef
    np.testing.assert_allclose(np.exp(coef.cumsum()), [497 / 995, 1e6])


@pytest.mark.parametrize(
    ("analysis", "label", "changes", "message"),
    [
        (LOGISTIC, "binomial", {"binomial": lambda f: 1 * (f.age > 50)}, "separation: 'age'"),
        (LOGISTIC, "binomial", {"binomial": lambda f: 1 * (f.dose > 2e-6)}, "separation: 'dose'"),
        (
            LOGISTIC,
            "binomial",
            {"binomial": lambda f: f.binomial * (f.arm != "c")},
            "tion: 'arm=c' p",
        ),
        (
            Regression(family="poisson"),
            "poisson",
            {"poisson": lambda f: f.poisson * f.smokes},
            "separation: 'smokes' p",
        ),
        (Cox(), SURVIVAL, {"event": lambda f: f.event * (f.arm != "c")}, "separation: 'arm=c' p"),
        (Cox(), SURVIVAL, {"age": lambda f: f.time}, "separation: 'age' p"),
        (
            LOGISTIC,
            "binomial",
            {"age": lambda f: f.seen / 86400 + f.smokes},
            "'seen', 'age', 'smokes' are collinear.* Leave out 'smokes' with",
        ),
        (LOGISTIC, "binomial", {"dose": 0.1}, "'dose' is constant"),
        (LOGISTIC, "binomial", {"arm": "a"}, "'arm' is constant"),
        (Cox(), SURVIVAL, {"age": lambda f: f.site * 0.1}, "'age' are constant within each site"),
        (Cox(), SURVIVAL, {"event": 0}, "no events"),
        (LOGISTIC, "binomial", {"binomial": 0}, "no events"),
        (Regression(), "gaussian", {"gaussian": 0.3}, "label is constant"),
        (LOGISTIC, "poisson", {}, "label of 0 and 1"),
        (Regression(family="poisson"), "poisson", {"poisson": -1}, "below 0"),
        (Regression(), "gaussian", {"gaussian": lambda f: f.arm}, "has the classes"),
        (Cox(), ["event", "time"], {}, "in that order"),
    ],
)
def test_bad_input_is_named(analysis, label, changes, message):
    with pytest.raises(InputError, match=message):
        run(analysis, sites_of(patients().assign(**changes), label))


def test_too_many_parameters_are_refused():
    with pytest.raises(InputError, match=r"7 parameters.*third of the 20 rows"):
        run(Regression(), sites_of(patients(20), "gaussian"))


def test_a_fit_that_runs_out_of_steps_gives_no_table(monkeypatch):
    monkeypatch.setattr(newton, "MAX_STEPS", 2)
    with pytest.raises(InputError, match="not converged"):
        run(LOGISTIC, sites_of(patients(), "binomial"))


def test_an_outlier_or_a_perfect_line_is_no_separation():
    frame = patients().assign(gaussian=lambda f: 2 * f.age + 1)
    assert run(Regression(), sites_of(frame, "gaussian")).table.coef["age"] == pytest.approx(2)
    usual = run(LOGISTIC, sites_of(frame.iloc[1:], "binomial")).table.coef["age"]
    frame.loc[0, ["age", "binomial"]] = 1e6, 0
    assert run(LOGISTIC, sites_of(frame, "binomial")).table.coef["age"] == pytest.approx(usual)


def test_cox_takes_a_row_whose_hazard_overflows():
    frame = patients()
    usual = run(Cox(), sites_of(frame.iloc[1:], SURVIVAL)).table
    frame.loc[0, ["age", *SURVIVAL]] = -2e5, 0.5, 1
    np.testing.assert_allclose(run(Cox(), sites_of(frame, SURVIVAL)).table, usual, rtol=1e-5)


def test_a_ridge_fits_what_separates():
    frame = patients().assign(binomial=lambda f: 1 * (f.age > 50), dose=lambda f: f.age)
    table = run(Regression(family="binomial", ridge=0.01), sites_of(frame, "binomial")).table
    assert table.coef["age"] == pytest.approx(table.coef["dose"])


@pytest.mark.parametrize(("column", "rare"), [("arm", "0"), ("arm", "z"), ("smokes", 1.0)])
def test_an_input_of_few_rows_is_refused_and_never_dropped_from_the_model(column, rare):
    frame = patients().assign(smokes=0.0)
    frame.loc[:3, column] = rare
    sites = sites_of(frame, "gaussian", ["age", column])
    assert run(Regression(), sites, min_count=4).table.notna().all(axis=None)
    with pytest.raises(InputError, match=f"min_count, 5, are set apart by '{column}"):
        run(Regression(ridge=0.1), sites, min_count=5)


def test_rows_of_a_value_that_the_schema_lacks_do_not_join_the_reference():
    sites = sites_of(patients(), "gaussian", ["arm"])

    def fit(*values):
        return run(Regression(), sites, Schema(columns=("arm",), categories={"arm": values}))

    with pytest.raises(InputError, match="a value of 'arm' that the job's schema lacks"):
        fit("a", "b")
    wider = fit("0", "a", "b", "c")  # A value that no row has changes nothing.
    pd.testing.assert_frame_equal(wider.table.dropna(), fit("a", "b", "c").table)
    assert (wider.notes["reference"], wider.notes["left_out"]) == ("arm=a", "arm=0")


@pytest.mark.parametrize(("analysis", "label"), [(LOGISTIC, "event"), (Cox(), SURVIVAL)])
def test_too_few_events_give_no_result(analysis, label):
    frame = patients().assign(event=lambda f: 1 * (f.index < 4))
    with pytest.raises(InputError, match="min_count, 5"):
        run(analysis, sites_of(frame, label), min_count=5)


def test_concordance_pools_the_pairs_within_sites():
    parts, agreeing, pairs = [], 0, 0
    for _, site in patients(300).groupby("site"):
        time, event, risk = site.time.to_numpy(), site.event.to_numpy() == 1, site.age.to_numpy()
        is_pair = event[:, None] & ((time[:, None] < time) | ((time[:, None] == time) & ~event))
        agreeing += ((1 + np.sign(risk[:, None] - risk)) / 2)[is_pair].sum()
        pairs += is_pair.sum()
        parts.append(concordance(time, event, risk))
    assert metrics.pool(parts) == agreeing / pairs


@pytest.mark.parametrize("freedom", [1, 2, 7, 100, 10**4, 10**7])
def test_tails_equal_scipy(freedom):
    from scipy import stats

    for t in (0, 0.01, 1, 1.7, 1.8, 3, 30):
        assert t_tails(t, freedom) == pytest.approx(2 * stats.t.sf(t, freedom), rel=1e-7, abs=0)
        if freedom <= 100:
            assert chi_squared_tail(t * t, freedom) == pytest.approx(stats.chi2.sf(t * t, freedom))
    assert t_95(freedom) == pytest.approx(stats.t.isf(0.025, freedom), rel=1e-7)
