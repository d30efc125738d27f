"""`Describe` equals the pooled statistics, and hides small cells against subtraction."""

import numpy as np
import pandas as pd
import pytest

from sedna_like.analyses import Describe
from sedna_like.analyses.groups import hidden_cells
from sedna_like.errors import InputError
from tests.analyses.driver import run
from tests.analyses.tables import INPUTS, patients, sites_of


@pytest.mark.parametrize("rows", [14, 900])
def test_each_group_equals_pandas(rows):
    frame = patients(rows).assign(same=0.1, empty=np.nan)
    frame.loc[::7, "dose"] = np.nan
    numbers = [*INPUTS[:-1], "same", "empty"]
    table = run(Describe(by="arm"), sites_of(frame, inputs=[*numbers, "arm"])).table
    for name, part in [*frame.groupby("arm"), ("all", frame)]:
        ours, theirs = table.loc[name].loc[numbers], part[numbers].describe().T
        assert ours["count"].tolist() == theirs["count"].tolist()
        assert ours.missing.tolist() == part[numbers].isna().sum().tolist()
        theirs.loc["same", "std"] = theirs.loc["same", "std"].round(12)
        np.testing.assert_allclose(ours[["mean", "std"]], theirs[["mean", "std"]], rtol=1e-9)
        errors = abs(ours.iloc[:, -3:].to_numpy() - theirs[["25%", "50%", "75%"]].to_numpy())
        assert (errors[:-1] <= theirs["std"].fillna(0).to_numpy()[:-1, None] / 32 + 1e-15).all()
        assert table["count"][name, "arm=b"] == (part.arm == "b").sum()


def test_an_outlier_leaves_the_quartiles_exact():
    frame = patients()
    frame.loc[0, "age"] = 999_999
    table = run(Describe(), sites_of(frame), min_count=3).table
    assert table.loc["age"].iloc[-3:].tolist() == frame.age.quantile([0.25, 0.5, 0.75]).tolist()
    assert table["mean"]["arm=b"] == (frame.arm == "b").mean()


def test_the_quartiles_of_decimals_are_those_decimals():
    frame = patients().assign(dose=lambda f: np.resize([-0.7, -0.7, 0.6, 1.1, 1.1], len(f)))
    table = run(Describe(), sites_of(frame), min_count=3).table
    assert table.loc["dose"].iloc[-3:].tolist() == [-0.7, 0.6, 1.1]


def test_no_request_shows_the_sites_a_mean_that_the_table_hides():
    requests = []

    class Overheard(Describe):
        def sums(self, rows, request):
            requests.append(request)
            return super().sums(rows, request)

    frame = patients().assign(seen=np.nan)
    frame.loc[frame.arm == "c", "age"] = np.nan
    frame.loc[frame.index[frame.arm == "c"][0], ["age", "seen"]] = 101.0, 1234.0
    run(Overheard(by="arm"), sites_of(frame), min_count=3)
    sent = [x for each in requests for x in getattr(each, "centres", [])]
    means = frame.groupby("arm").age.mean()
    is_sent = [np.isclose(sent, x, rtol=1e-12).any() for x in (*means, 1234)]
    assert is_sent == [True, False, False, False]


def test_small_cells_are_hidden_with_those_that_would_reveal_them():
    frame = patients().assign(stage=lambda f: np.resize(["i", "ii", "iii"], len(f)))
    in_c = frame.index[frame.arm == "c"]
    frame.loc[in_c, "stage"] = ["iii"] * 2 + [*np.resize(["i", "ii"], len(in_c) - 2)]
    frame.loc[in_c[2:], ["dose", "smokes"]] = np.nan, 0
    frame.loc[in_c[:2], "smokes"] = 1
    table = run(Describe(by="arm"), sites_of(frame, inputs=[*INPUTS, "stage"]), min_count=5).table
    stages = table["count"].unstack()[["stage=i", "stage=ii", "stage=iii"]].isna()
    assert stages["stage=iii"]["c"]
    assert stages.sum(axis=1).to_dict() == {"a": 0, "all": 0, "b": 2, "c": 2} or (
        stages.sum(axis=1).to_dict() == {"a": 2, "all": 0, "b": 0, "c": 2}
    )
    assert table.loc["c", "dose"].isna().all()
    for column in ("dose", "smokes"):  # A mean times a count is a total, which subtracts too.
        assert table["mean"][:, column].isna().sum() == 2
    assert table.xs("age", level=1).notna().all(axis=None)


def test_a_small_group_is_hidden_with_the_next_smallest():
    frame = patients()
    frame.loc[:1, "arm"] = None
    table = run(Describe(by="arm"), sites_of(frame), min_count=3).table
    assert table.loc["c"].isna().all(axis=None)
    assert np.isnan(table["count"]["all", "arm=c"]) and np.isnan(table["count"]["all", "arm"])
    assert table["count"]["all", "age"] == len(frame)


def test_no_small_sum_of_hidden_cells_follows_from_the_table():
    random, least = np.random.default_rng(0), 5
    for _ in range(400):
        cells = random.choice([0, 0, 1, 2, 4, 5, 9, 30, 30], random.integers(1, 4, 2) + 1)
        if cells.sum() < least:
            continue
        # The last row is in no group. Each shown number is a sum of cells.
        places = np.eye(cells.size).reshape(*cells.shape, -1)
        is_hidden = hidden_cells(np.vstack([cells[:-1], cells.sum(axis=0)]), least)
        totals = np.r_[cells[:-1].sum(axis=1), cells.sum()][:, None]
        shown = np.vstack(
            [
                np.vstack([places[:-1], places.sum(axis=0)[None]])[~is_hidden],
                np.vstack([places[:-1].sum(axis=1), np.ones(cells.size)])[
                    ~hidden_cells(totals, least)[:, 0]
                ],
            ]
        )
        subsets = (np.arange(2**cells.size)[:, None] >> np.arange(cells.size)) % 2
        small = subsets[np.isin(subsets @ cells.ravel(), range(1, least))]
        unexplained = small - small @ np.linalg.pinv(shown) @ shown
        assert (abs(unexplained).max(axis=1) > 1e-6).all(), cells


def test_by_must_name_a_text_column():
    with pytest.raises(InputError, match="name it in `categories`"):
        run(Describe(by="smokes"), sites_of(patients()))


def test_too_few_rows_give_no_table():
    with pytest.raises(InputError, match="min_count, 3"):
        run(Describe(), sites_of(pd.DataFrame({"x": [1, 2], "site": 0}), None, ["x"]), min_count=3)
