"""A table is read as its author meant it, or a message gives the cause and the remedy."""

import shlex

import numpy as np
import pandas as pd
import pytest

from sedna_like.cli.app import run
from sedna_like.data import Schema, load
from sedna_like.data.readers import header
from sedna_like.data.readers.loading import read as read_location
from sedna_like.errors import InputError
from sedna_like.settings.reading import ReadingSettings


@pytest.fixture
def read(tmp_path):
    def read(content, name="a.csv", label="y", **options):
        (tmp_path / name).write_text(content)
        return load(tmp_path / name, label=label, **options)

    return read


def column_of(cells, name="a"):
    return f"{name};y\n" + "".join(f"{cell};0\n" for cell in cells)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.data", "63.0,.7,1\n41,?,0\n50,2,0\n\n"),
        ("a.txt", "sep=;\n63;0,7;1\n41;;0\n50;2;0\n"),
        ("a.dat", "  63  0.7 1 \n  41   NA 0\n  50  2.0 0\n"),
        ("a", "y,Age,dose\n1,63,0.7\n0,50,2\n"),
    ],
)
def test_a_file_without_a_header_takes_the_names_that_are_given(read, name, content):
    source = read(content, name, column_names=["Age", "dose", "y"], missing="drop")
    assert source.x == pytest.approx(np.array([[63, 0.7], [50, 2]]))
    assert (source.columns, source.y.tolist()) == (("Age", "dose"), [1, 0])


def test_a_sheet_needs_no_header_either(tmp_path):
    pd.DataFrame([[1, "a"], [2, "b"]]).to_excel(tmp_path / "a.xlsx", header=False, index=False)
    x, y = load(tmp_path / "a.xlsx", column_names="p,y", label="y")
    assert (x.tolist(), y.tolist()) == ([[1], [2]], ["a", "b"])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("0.5,7,1\n1.5,9,0\n2.5,4,1\n", {"label": "1"}, "no header.*`column_names`"),
        ("5.1,setosa\n4.9,setosa\n", {"label": "setosa"}, "no header"),
        ("p,x\ne,x\np,b\n", {"label": None}, "no header"),
        ("1,2\n", {"column_names": "a,b,y"}, "has 2 columns, but `column_names` has 3"),
        ("1,2,3\n", {"column_names": "a,y"}, "row 1, column '3': '3' has no column name"),
        ("a,p,q\n1,2,cat\n", {"label": "p,q"}, "'q' holds text"),
        ("a,y\nx,u\nz,v\na,y\nx,u\n", {}, "rows that repeat the header"),
        ("a,y\n1,2\n", {"label": 1}, "Give a column's name"),
        (column_of(["12kg", "13kg"]), {}, "'12kg' is not a number"),
        (column_of(["1", "2", "3A"]), {}, "'3A' is not a number"),
        (column_of(f"{i}.jpg" for i in range(30)), {}, "names images"),
    ],
)
def test_a_doubt_is_an_error_with_a_remedy(read, content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, **options)


def test_numbers_may_still_be_names(read):
    assert read("0,1,2\n0,1,2\n5,1,2\n", label="2").columns == ("0", "1")
    content = "400,450,500\n1,2,3\n"
    with pytest.raises(InputError, match="seems to have no header"):
        read(content, label="500")
    assert len(read(content, label="500", column_names="400,450,500")) == 1


@pytest.mark.parametrize(
    "texts", ["<=50K >50K", "3A 4B", "2WD 4WD", "1.2.3 1.2.4", "18-25 65+", "1_Good 2_Fair", "+ -"]
)
def test_digits_and_signs_do_not_make_a_number(read, texts):
    assert read(column_of(texts.split())).categories == {"a": tuple(texts.split())}


@pytest.mark.parametrize(
    ("name", "cells", "said", "setting"),
    [
        ("a", range(1, 21), "row numbers", "features"),
        ("a", range(5000, 5100), "row numbers", "features"),
        ("PassengerId", [7, 3], "ids", "features"),
        ("MRN", [7, 3], "ids", "features"),
        ("Serial No.", [7, 3], "ids", "features"),
        ("a", [20240501, 20231231], "dates", "features"),
        ("a", ["2024-05", "2024-06"], "dates", "categories"),
        ("a", ["May-24", "Jun-24"], "dates", "categories"),
        ("a", ["Wed, 01 May 2024"], "dates", "categories"),
        ("a", ["2024Q1"], "dates", "categories"),
        ("a", ["01067", "10115"], "'01067' may be a code", "categories"),
        ("a", ["01067", "10115"], "'01067' may be a code", "features"),
        ("a", ["red", "NA"], "'NA' is empty", "categories"),
    ],
)
def test_a_column_with_two_readings_is_refused_until_it_is_named(read, name, cells, said, setting):
    assert read(column_of(cells, name), **{setting: name}).columns == (name,)
    with pytest.raises(InputError, match=f"{said}.*`{setting}`"):
        read(column_of(cells, name))


def test_ordinary_columns_need_no_flag(read, caplog):
    rows = "".join(
        f"{i % 7},{i / 2},{i % 2},May,{1000 + 37 * i},{20 + i % 9},{grade},{kind},0\n"
        for i, (grade, kind) in enumerate([("average", "total"), ("good", "partial")] * 25)
    )
    assert len(read("valid,humid,case,month,price,mass index,grade,knee,y\n" + rows)) == 50
    assert not caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [('1,",0\n2,",1\n', "opens a quote"), ("1,x,2\n2,z,3\n3,Total,5\n", "a row of totals")],
)
def test_naming_a_text_column_lets_no_lost_row_or_total_pass(read, content, message):
    with pytest.raises(InputError, match=message):
        read("a,ward,y\n" + content, categories="ward")
    assert len(read("a,ward,y\n1,x,2\n2,z,3\n7,Total,5\n", categories="ward")) == 3


def test_a_cell_may_span_lines(read):
    content = 'a,note,y\n1,"fell, twice\nat home",0\n2,,1\n'
    assert read(content, ignore="note").x.tolist() == [[1], [2]]


def test_one_refusal_lists_every_doubt_and_its_flags_settle_them(tmp_path, capsys):
    header = "id;Patient's name;born;zip;pieces;ward;note;lab;x;y\n"
    rows = [
        f"{i};Ann {i};1.2.19{50 + i};0106{i % 3};{'980' if i % 2 else '1.250'};icu;;7;1;ill\n"
        for i in range(30)
    ]
    rows[3] = rows[3].replace("icu", "?")
    (path := tmp_path / "a.csv").write_text(header + "".join(rows))
    command = ["inspect", str(path), "--label", "y", "--ignore", "x"]
    assert run(command) == 2
    first, *_, flags = capsys.readouterr().err.splitlines()
    assert first.endswith("has 7 problems:")
    assert shlex.split(flags) == [
        *("--ignore", "x", "--ignore", "id", "--ignore", "Patient's name", "--ignore", "born"),
        *("--ignore", "note", "--categories", "zip", "--decimal", ",", "--missing", "drop"),
    ]
    assert run(command + shlex.split(flags)) == 0
    assert "980 to 1250" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("cell", "keeps_rows", "suggested"),
    [
        ("", False, ["drop such rows", "to mean", "--missing drop"]),
        ("", True, ["a number to fill"]),
        ("3O", False, ["bare numbers"]),
    ],
)
def test_a_models_input_gets_only_the_remedies_that_work(tmp_path, cell, keeps_rows, suggested):
    (path := tmp_path / "a.csv").write_text(column_of([1, 2, cell]))
    with pytest.raises(InputError) as refusal:
        read_location(path, ReadingSettings(), Schema(columns=("a",)), keeps_rows=keeps_rows)
    said = str(refusal.value).removeprefix(str(path))
    useless = ["ignore", "categories", "features", *(["drop", "mean"] if keeps_rows else [])]
    assert all(each in said for each in suggested)
    assert not any(each in said for each in useless)


def test_dropping_a_models_rows_does_not_suggest_ignoring_its_input(tmp_path, caplog):
    (path := tmp_path / "a.csv").write_text(column_of([1, ""]))
    assert len(read_location(path, ReadingSettings(missing="drop"), Schema(columns=("a",)))) == 1
    assert "'a' (1), and `missing` may be a number" in caplog.text


def test_words_that_start_like_a_month_are_no_dates(read):
    texts = ("Decile 1", "Marker 2", "Separator 3")
    assert read(column_of(texts)).categories == {"a": texts}


def test_a_column_that_was_never_measured_has_no_mean(read):
    with pytest.raises(InputError, match=r"Leave the column out(?s:.*)--ignore b$"):
        read("a,b,y\n1,,0\n2,,1\n", missing="mean")


def test_na_among_texts_is_a_gap_where_gaps_are_dropped(read):
    content = "land,y\nDE,no\nNA,no\nDE,NA\n?,yes\n"
    assert len(read(content, missing="drop")) == 1
    assert read(content, missing="drop", categories="land").categories["land"] == ("?", "DE", "NA")


@pytest.mark.parametrize(
    ("cells", "dtype"),
    [
        ([1_700_000_001], np.float64),
        ([50.1234561, 50.1234562], np.float64),
        ([2**30, 5], np.float32),
        ([0.1, 1e6], np.float32),
    ],
)
def test_numbers_keep_their_differences(read, cells, dtype):
    x = read(column_of(cells)).x
    assert (x.dtype, x[:, 0].tolist()) == (dtype, np.array(cells, dtype).tolist())


def test_a_label_may_be_several_columns(read):
    content = 'a,"p, q",r\n1,2,3\n4,5,6.5\n'
    for label in (["r", "p, q"], 'r,"p, q"'):
        source = read(content, label=label)
        assert (source.columns, source.y.tolist()) == (("a",), [[3, 2], [6.5, 5]])
    assert read(content, label=["p, q"]).y.tolist() == [2, 5]


def test_a_gap_in_validation_data_takes_the_training_mean(read, tmp_path):
    training = [read(column_of(cells)) for cells in ([1, 2], [6])]
    (tmp_path / "valid.csv").write_text(column_of([100, ""]))
    settings = ReadingSettings(label="y", missing="mean")
    valid = read_location(tmp_path / "valid.csv", settings, training=training)
    assert valid.x.tolist() == [[100], [3]]


def test_a_table_that_is_too_wide_is_refused(read, monkeypatch):
    monkeypatch.setattr(header, "MAX_COLUMNS", 2)
    with pytest.raises(InputError, match=r"a\.csv has 3 columns, but the limit is 2"):
        read("a,b,y\n1,2,3\n")


def test_one_long_label_does_not_widen_every_row(read):
    y = read("a,y\n" + "1,ok\n" * 270_000 + "1," + "x" * 256).y
    assert (y.nbytes, y[-1]) == (8 * 270_001, "x" * 256)


@pytest.mark.parametrize("damage", [b"(3000, 2(", b"(3000, 0)", b"(2000, 2)"])
def test_a_damaged_array_is_refused(tmp_path, damage):
    np.savez(path := tmp_path / "a.npz", x=np.ones((3000, 2)))
    path.write_bytes(path.read_bytes().replace(b"(3000, 2)", damage))
    with pytest.raises(InputError, match=r"Cannot read .*a\.npz"):
        load(path)


def test_pandas_own_notes_in_a_parquet_file_are_not_read(tmp_path):
    pd.DataFrame({"a": [1.5]}).to_parquet(path := tmp_path / "a.parquet")
    path.write_bytes(path.read_bytes().replace(b'"columns":', b'"columns";'))
    assert load(path).x.tolist() == [[1.5]]
