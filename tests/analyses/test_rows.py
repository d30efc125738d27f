"""The rows that an analysis gets: a file's own digits, its gaps, and one-hot categories."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest

from sedna_like.analyses import Analysis
from sedna_like.analyses.rows import reading_for, site_rows
from sedna_like.data import Schema, load, partition_by_column
from sedna_like.data.readers.loading import read
from sedna_like.errors import InputError, SetupError
from sedna_like.settings.reading import ReadingSettings

SCHEMA = Schema(columns=("arm", "dose"), categories={"arm": ("a", "b")})


@dataclass(frozen=True)
class Strict(Analysis):
    labels = ("outcome",)
    max_queries = zeros = sums = steps = None


class Lenient(Strict):
    takes_gaps = True


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("dose,arm,site,y\n0.123456789012,a,n,0.1\n,b,s,0.2\n0.3,,n,0.7\n0.4,c,s,1\n")
    return path


def test_a_file_keeps_its_digits_and_gaps_also_when_it_is_divided(file):
    table = read(file, reading_for(Lenient(), ReadingSettings(label="y")))
    north, south = (
        site_rows(Lenient(), part, SCHEMA) for part in partition_by_column(table, "site").values()
    )
    assert table.x.dtype == np.float32
    assert north.x.tolist() == [[1, 0, 0.123456789012], [0, 0, 0.3]]
    assert north.y.tolist() == [[0.1], [0.7]]
    np.testing.assert_array_equal(south.x, [[0, 1, np.nan], [0, 0, 0.4]])


def test_cells_that_were_changed_after_loading_are_not_put_back(file):
    table = load(file, label="y", missing="keep")
    doubled = replace(table, x=table.x * np.float32([2, 1, 1]))
    assert site_rows(Lenient(), doubled, SCHEMA).x[3, 2] == np.float32(0.8)


def test_gaps_are_refused_where_they_cannot_be_used(file):
    with pytest.raises(InputError, match="is empty"):
        read(file, reading_for(Strict(), ReadingSettings(label="y")))
    with pytest.raises(SetupError, match="empty or infinite cells in 'dose'"):
        site_rows(Strict(), load(file, label="y", missing="keep"), SCHEMA)
    with pytest.raises(InputError, match="column 'dose': the cell is empty"):
        load(file, label="dose", missing="keep")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((np.zeros((2, 2)), np.zeros(2)), "named columns"),
        (pd.DataFrame({"arm": ["a"], "dose": [1.0]}), "needs the label OUTCOME"),
        ((pd.DataFrame({"arm": ["a"], "dose": [1.0]}), [np.nan]), "label is empty"),
    ],
)
def test_data_that_is_no_labelled_table_is_refused(data, message):
    with pytest.raises(SetupError, match=message):
        site_rows(Strict(), data, SCHEMA)


def test_labels_that_are_numbers_must_be_those_of_the_classes():
    data = pd.DataFrame({"arm": ["a", "b"], "dose": [1.0, 2.0]}), [1, 2]
    with pytest.raises(SetupError, match="Count 'no', 'yes' from 0"):
        site_rows(Strict(), data, replace(SCHEMA, classes=("no", "yes")))
