import datetime
import gzip
import io
import json
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from sedna_like.cli.app import run
from sedna_like.data import DataSource, load
from sedna_like.data.readers import files
from sedna_like.errors import InputError
from sedna_like.storage.store import open_store
from tests.support.documents import run_document

ROWS = [["b", "city", "a", "y"], [1, "Köln", 2.5, "cat"], [3, "Bonn", 1234, "dog"]]


def assert_is_rows(source):
    assert source.columns == ("b", "city", "a")
    assert source.x.tolist() == [[1, 1, 2.5], [3, 0, 1234]]
    assert (source.categories, source.y.tolist()) == ({"city": ("Bonn", "Köln")}, ["cat", "dog"])


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize(
    "sheets",
    [
        {"data": ROWS},
        {"notes": [["Read me"], ["a", "b"]], "data": ROWS},
        {"data": [["Visits"], [], *ROWS[:2], [" "], ROWS[2], []]},
        {"data": [[None, None, *row] for row in ROWS]},
        {"data": [ROWS[0], ["1", " Köln", "2,5", "cat"], [3, "Bonn", "1.234", "dog "]]},
        {"data": [ROWS[0], ["1,0", "Köln", 2.5, "cat"], [3, "Bonn", "1.234", "dog"]]},
    ],
    ids=["plain", "notes first", "title and gaps", "indented", "numbers as text", "another's mark"],
)
def test_a_workbook_is_read_like_a_csv(tmp_path, sheets):
    assert_is_rows(load(workbook(tmp_path / "a.xlsx", **sheets), label="y"))


def test_of_two_sheets_with_data_the_user_chooses(tmp_path):
    path = workbook(tmp_path / "a.xlsx", May=ROWS[:2], June=ROWS)
    with pytest.raises(InputError, match=r"'May', 'June'. Choose one with `sheet`"):
        load(path, label="y")
    assert_is_rows(load(path, label="y", sheet="june"))


@pytest.mark.parametrize(
    ("cell", "problem"),
    [
        ("#DIV/0!", "is empty"),
        ("=A2*2", "is empty"),
        (datetime.date(2024, 5, 1), "is a date"),
        ("1.234", "could be 1.234 or 1234"),
    ],
)
def test_a_bad_cell_is_named_by_sheet_row_and_column(tmp_path, cell, problem):
    path = workbook(tmp_path / "a.xlsx", data=[["Title"], *ROWS, [5, "Bonn", cell, "cat"]])
    with pytest.raises(InputError, match=f"sheet 'data', row 5, column 'a': .*{problem}"):
        load(path, label="y")


def test_a_hidden_column_is_read_only_when_it_is_named(tmp_path):
    book = openpyxl.load_workbook(path := workbook(tmp_path / "a.xlsx", data=ROWS))
    book["data"].column_dimensions.group("A", "B", hidden=True)
    book.save(path)
    with pytest.raises(InputError, match=r"hidden in Excel(?s:.*)--ignore b --ignore city$"):
        load(path, label="y")
    assert_is_rows(load(path, label="y", features=["a", "b", "city"]))


def test_a_cell_in_the_far_corner_is_refused(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1000000"] = "y", 1
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="spans more than"):
        load(tmp_path / "a.xlsx", label="y")


def test_parquet(tmp_path):
    frame = pd.DataFrame(ROWS[1:], columns=ROWS[0], index=[7, 2])
    frame.astype({"b": "Int64", "y": "category"}).to_parquet(tmp_path / "a.parquet")
    assert_is_rows(load(tmp_path / "a.parquet", label="y"))
    frame.assign(a=[1, None], deep=[[1], [2]]).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(InputError, match="'deep' hold lists"):
        load(tmp_path / "a.parquet", label="y")
    with pytest.raises(InputError, match="row 2, column 'a': the cell is empty"):
        load(tmp_path / "a.parquet", label="y", ignore="deep")


def test_an_npz_gives_x_and_y(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.eye(2), y=[3, 4], kind=["a", "b"])
    x, y = load(tmp_path / "a.npz")
    assert (x.tolist(), y.tolist()) == ([[1, 0], [0, 1]], [3, 4])
    assert load(tmp_path / "a.npz", label="kind").y.tolist() == ["a", "b"]
    assert load(tmp_path / "a.npz", column_names="age,pulse").columns == ("age", "pulse")


def test_an_npz_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([{}], object))
    with pytest.raises(InputError, match="Object arrays cannot be loaded"):
        load(tmp_path / "a.npz")


@pytest.mark.parametrize("name", ["a.npz", "a.xlsx", "a.parquet", "a.zip", "a.csv.gz"])
def test_a_file_that_expands_enormously_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "EXPANSION_ALLOWED_BYTES", 2**20)
    if name == "a.parquet":
        pd.DataFrame({"a": np.zeros(10**6, np.int8)}).to_parquet(tmp_path / name)
    elif name == "a.csv.gz":
        (tmp_path / name).write_bytes(gzip.compress(bytes(2**21)))
    else:
        with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("x.npy", bytes(2**21))
    with pytest.raises(InputError, match="the limit is 100 times its size"):
        load(tmp_path / name)


def test_an_array_that_claims_to_be_enormous_is_refused(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f8", "fortran_order": False, "shape": (2**50,)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(InputError, match="does not fit in the memory"):
        load(tmp_path / "a.npz")


@pytest.mark.parametrize("name", ["a.npz", "a.xlsx", "a.parquet"])
def test_a_damaged_or_absent_file_is_explained(tmp_path, name):
    with pytest.raises(InputError, match="There is no data file"):
        load(tmp_path / name)
    (tmp_path / name).write_text("a,y\n1,0\n")
    with pytest.raises(InputError, match=f"Cannot read .*{name}: .* Save it"):
        load(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "module", "extra"), [("a.xlsx", "openpyxl", "excel"), ("a.pq", "pyarrow", "parquet")]
)
def test_a_missing_reader_names_its_install_command(tmp_path, monkeypatch, name, module, extra):
    (tmp_path / name).touch()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"pip install 'sedna-like\[{extra}\]'"):
        load(tmp_path / name)


def test_a_table_comes_from_any_store(location):
    text = "\n".join(",".join(map(str, row)) for row in ROWS)
    open_store(location).put("site/a.csv", [text.encode()])
    assert_is_rows(load(f"{location}/site/a.csv", label="y"))
    with pytest.raises(InputError, match="There is no data file"):
        load(f"{location}/site/b.csv", label="y")


def test_inputs_targets_and_names_must_pair_up():
    with pytest.raises(InputError, match="3, 2 rows"):
        DataSource(np.zeros(3), np.zeros(2))
    with pytest.raises(InputError, match="2 columns, but 1 are named"):
        DataSource(np.zeros((3, 2)), columns=("a",))


def test_inspect_shows_rows_columns_types_and_label_counts(tmp_path, capsys):
    path = str(workbook(tmp_path / "a.xlsx", data=[*ROWS, ROWS[2]]))
    assert run(["inspect", path, "--label", "y", "--ignore", "b"]) == 0
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "3 rows",
        "Column Role Type Values",
        "city input text 2: 'Bonn', 'Köln'",
        "a input number 2.5 to 1234, mean 823.5",
        "y label text 2: 'cat', 'dog'",
        "Label Rows",
        "cat 1",
        "dog 2",
    ]
    assert run(["inspect", path, "--label", "b", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["label_counts"] == {"1": 1, "3": 2}
    assert run(["inspect", path, "--label", "z"]) == 2


def test_inspect_describes_each_of_several_labels(tmp_path, capsys):
    path = str(workbook(tmp_path / "a.xlsx", data=ROWS))
    assert run(["inspect", path, "--label", "a,b", "--json"]) == 0
    labels = json.loads(capsys.readouterr().out)["label"]
    assert [(each["name"], each["values"]) for each in labels] == [
        ("a", "2.5 to 1234, mean 618.25"),
        ("b", "1 to 3, mean 2"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("load-a-table", "[95.   82.25  1.  ] squat"),
        (
            "fix-a-refused-table",
            "--ignore MRN --ignore 'Patient name' --categories Postcode --missing drop",
        ),
        ("declare-a-schema", "[[40.  0.  1.]]"),
    ],
)
def test_the_manual(start, tmp_path, page, expected):
    assert expected in run_document(f"docs/guides/{page}.md", start, tmp_path)
