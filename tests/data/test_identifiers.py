"""Files and DataFrames refuse the same text columns, and a simulation's site column is exempt."""

import numpy as np
import pandas as pd
import pytest

from sedna_like.data import DataSource, load
from sedna_like.data.schema.description import describe
from sedna_like.errors import InputError


def from_file(frame, path, named):
    frame.to_csv(path, index=False)
    return describe(load(path, categories=named))


def from_frame(frame, path, named):
    return describe(DataSource(frame, categories=dict.fromkeys(named, ())))


@pytest.mark.parametrize("described", [from_file, from_frame])
@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("who", [f"Ann {letter}" for letter in "ABCDEFGHIJKLMNOPQRST"] * 25),
        ("who", ["Ann", "Bob", "Cem", "Dora", "Emil", "Ann"]),
        ("PatientName", ["Ann", "Bob"] * 9),
        ("name_of_doctor", ["Ann", "Bob"] * 9),
        ("Nachname", ["Abel", "Berg"] * 9),
        ("Patient ID", ["P-a", "P-b"] * 9),
        ("born", ["1961-03-17", "1970-01-02"] * 9),
        ("born", pd.to_datetime(["1961-03-17", "1970-01-02"] * 9)),
    ],
)
def test_names_dates_and_notes_leave_only_when_they_are_named(described, tmp_path, name, cells):
    frame = pd.DataFrame({name: cells, "pulse": 60.5})
    with pytest.raises(InputError, match=f"{name}.*categories"):
        described(frame, tmp_path / "a.csv", [])
    assert len(described(frame, tmp_path / "a.csv", [name]).categories[name]) == len(set(cells))


@pytest.mark.parametrize("described", [from_file, from_frame])
@pytest.mark.parametrize("rows", [3, 200])
def test_ordinary_text_columns_need_no_flag(described, tmp_path, rows):
    columns = {
        "sex": ["female", "male"],
        "patient type": ["in", "out", "day"],
        "subject": ["maths", "art"],
        "ward": [f"ward {letter}" for letter in "ABCDEFGHIJKLMNOPQRS"],
    }
    frame = pd.DataFrame({name: np.resize(values, rows) for name, values in columns.items()})
    assert described(frame, tmp_path / "a.csv", []).categories.keys() == columns.keys()


def test_a_frames_column_of_numbers_becomes_categories_once_it_is_named():
    frame = pd.DataFrame({"postcode": [7, 12, None, 7], "arm": [1, 0, 0, 1], "age": [1, 2, 3, 4]})
    named = {"postcode": (), "arm": ("left", "right")}
    categories = describe(DataSource(frame, categories=named)).categories
    assert categories == {"postcode": ("", "12", "7"), "arm": ("left", "right")}
