"""The report draws each analysis's result."""

import numpy as np
import pytest

from sedna_like import simulate
from sedna_like.analyses import BoostedTrees, Cox, Describe, KaplanMeier, Regression
from sedna_like.report.page import render
from sedna_like.report.summary import JobSummary
from tests.analyses.tables import patients, sites_of
from tests.report.test_page import MARKUP, Page

pytestmark = pytest.mark.slow
SURVIVAL = ["time", "event"]


def page_of(store, analysis, label, frame=None):
    frame = patients().replace({"arm": {"c": MARKUP}}) if frame is None else frame
    sites = sites_of(frame, label)
    valid = sites if analysis.is_model else None
    result = simulate(analysis, sites, valid, job="j", store=store, processes=1)
    page = Page(render([JobSummary.read(store, "j")]))
    assert "script" not in page.tags and "validates" not in page.text
    return page, result


@pytest.mark.parametrize("by", [None, "arm"])
def test_table_one_has_a_column_for_each_group_and_marks_hidden_cells(tmp_path, by):
    frame = patients()
    frame.loc[0, "dose"] = np.nan
    page, _ = page_of(tmp_path, Describe(by=by), None, frame)
    assert page.rows[0] == ["", *["arm=a", "arm=b", "arm=c"] * bool(by), "All rows"]
    ends = [(row[0], row[-1]) for row in page.rows]
    assert ("Median [Q1, Q3]", "53 [37, 72]") in ends
    assert ("dose, n", "hidden") in ends and ("Missing", "hidden") in ends
    assert (("b", "273 (30.3%)") in ends) == (by is None)


@pytest.mark.parametrize(
    ("analysis", "label", "title"),
    [
        (Regression(), "gaussian", "Coefficient"),
        (Regression(family="binomial"), "binomial", "Odds ratio"),
        (Cox(), SURVIVAL, "Hazard ratio"),
    ],
)
def test_a_forest_plot_shows_ratios_where_the_model_has_them(tmp_path, analysis, label, title):
    page, result = page_of(tmp_path, analysis, label)
    assert page.captions[0] == f"{title} (95% interval)"
    ends = result.table.loc["smokes", ["coef", "low", "high"]]
    ends = ends if title == "Coefficient" else np.exp(ends)
    row = next(row for row in page.rows if row[0] == "smokes")
    assert row[3] == "{:.3g} ({:.3g} to {:.3g})".format(*ends)
    assert "Results on the validation rows" in page.text


@pytest.mark.parametrize("by", [None, "arm"])
def test_survival_curves_come_with_their_test(tmp_path, by):
    page, _ = page_of(tmp_path, KaplanMeier(by=by), SURVIVAL)
    assert page.captions == ["Survival, with 95% bands"]
    assert ("Log-rank test: p < 0.001" in page.text) == bool(by)


def test_trees_show_their_gains(tmp_path):
    page, _ = page_of(tmp_path, BoostedTrees(trees=2, depth=2), "gaussian")
    assert page.captions == ["Each input's share of the gain"]
