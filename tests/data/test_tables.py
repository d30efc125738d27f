import csv
import gzip
import io
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sedna_like.data import load
from sedna_like.data.readers.cells import decimal_mark, decimal_mark_in, readings
from sedna_like.errors import InputError

CLEAN = "heart rate,weight,city,kind\n61,1234.5,Köln,cat\n72,0.25,Zürich,dog\n-3,80,Köln,größer\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, name="a.csv", label="y", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(tmp_path / name, label=label, **options)

    return read


def assert_is_clean(source):
    assert source.x.tolist() == [[61, 1234.5, 0], [72, 0.25, 1], [-3, 80, 0]]
    assert source.x.dtype == np.float32
    assert list(source.categories.values()) == [("Köln", "Zürich")]
    assert source.y.tolist() == ["cat", "dog", "größer"]


def quoted(text, separator=","):
    rows = (line.split(separator) for line in text.splitlines())
    return "\n".join(separator.join(f'"{cell}"' for cell in row) for row in rows)


SAVED = {
    "clean": CLEAN,
    "decimal commas": GERMAN,
    "semicolons with points": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs with decimal commas": GERMAN.replace(";", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "sep line": "sep=;\r\n" + GERMAN,
    "quoted sep line": '"sep=,"\n' + CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "cr cr lf": CLEAN.replace("\n", "\r\r\n"),
    "ctrl-z": CLEAN + "\x1a",
    "no last line end": CLEAN.rstrip(),
    "quoted": quoted(CLEAN),
    "quoted decimal commas": quoted(GERMAN, ";").replace(";", ","),
    "title": "Visits, May 2024\n\n" + CLEAN,
    "padded title": "Visits;;;\nExported;1.5.2024;;\n;;;\n" + GERMAN,
    "title that names the label": "Kind\n" + CLEAN,
    "groups above the header": "body,body,place,target\n" + CLEAN,
    "line breaks in the title and header": '"Visits\nin May"\n'
    + CLEAN.replace("heart rate", '"heart\nrate"'),
    "a quote in the title": '5" screens\n' + CLEAN,
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "separator after each row": CLEAN.replace("\n", ",\n").replace("kind,", "kind"),
    "spaces": CLEAN.replace(",", " , ").replace("\n", "\u00a0\n"),
    "other names": CLEAN.replace("heart rate", " Heart_Rate").replace("kind", "KIND "),
    "decomposed accents": CLEAN.replace("ö", "o\u0308", 1),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "thousands points": GERMAN.replace("1234", "1.234"),
    "thousands spaces": GERMAN.replace("1234", "1\u202f234"),
    "exponent and signs": CLEAN.replace("0.25", "+2.5E-01").replace("-3", "\u22123"),
    "row names": pd.read_csv(io.StringIO(CLEAN), na_filter=False).to_csv(),
}


@pytest.mark.parametrize("way", SAVED)
def test_every_way_to_save_a_table_gives_the_same_arrays(read, way):
    assert_is_clean(read(SAVED[way], label="kind"))


def test_excels_unicode_text_is_a_table(read):
    assert_is_clean(read(CLEAN.replace(",", "\t").encode("utf-16"), "a.txt", label="kind"))


@given(
    st.lists(st.floats(-1e9, 1e9, width=32), min_size=1, max_size=5),
    st.sampled_from([",.", ";,", ";.", "\t.", "\t,", ",,"]),
    st.sampled_from(["Köln", 'a "b", c; d', "€ und ß", "Ça va", "½", "£ ±"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_what_was_written_is_read(tmp_path_factory, numbers, style, text, encoding):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", encoding=encoding, newline="") as file:
        rows = [(repr(number).replace(".", style[1]), text) for number in [0.5, *numbers]]
        csv.writer(file, delimiter=style[0]).writerows([("a", "y"), *rows])
    source = load(path, label="y", encoding="cp1252" if encoding == "cp1252" else "utf-8")
    # pandas 2 can miss a float64's last digit, so there the float32 that was written must match.
    x = source.x.astype("float32") if pd.__version__.startswith("2.") else source.x
    assert (x[1:, 0].tolist(), set(source.y)) == (numbers, {text})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,y\n1,0\n,1\n", r"a.csv, row 3, column 'a': the cell is empty .* `missing`"),
        ("Title\n\na,y\n1,0\n\nN/A,1\n", "row 6, column 'a': 'N/A' is empty"),
        ("a,y\n1,0\n2,\n", "row 3, column 'y': the cell is empty"),
        ("a,b,y\n1,2,0\n3,4\n", "row 3, column 'y': the cell is empty"),
        ("a,y\nred,0\n#REF!,1\n", "row 3, column 'a': '#REF!' is empty"),
        ("a,y\n1,0\n2,0\n3O,1\n", "row 4, column 'a': '3O' is not a number"),
        ("a,y\n12 kg,0\n13 kg,1\n", "row 2, column 'a': '12 kg' is not a number"),
        ("a,y\n$5,0\n$6,1\n", "is not a number"),
        ("a,y\n5%,0\n6%,1\n", "is not a number"),
        ("a,y\n1,0\n2,1\na,y\n3,1\n", "row 4, column 'a': 'a' is not a number"),
        ("a,y\n2024-05-01,0\n", "is a date"),
        ("a,y\n1 May 2024,0\n", "is a date"),
        ("a,y\n1.5,0\ninf,0\n", "row 3, column 'a': 'inf' is infinite"),
        ("a,y\n1e39,0\n", "too large"),
        ("a;y\n987;0\n1.234;1\n", "row 3, column 'a': '1.234' could be 1.234 or 1234"),
        ('a,y\n"1,234",0\n', "could be 1.234 or 1234. .* `decimal`"),
        ("a;y\n0,5;0\n0.5;0\n1,234;0\n", "row 4, .* could be"),
        ("a,y\n1,0\n1,5,0\n2,1\n", "row 3, column '3': '0' has no column name"),
        ("a,y\n" + "1,0\n" * 300 + "1,5,0\n", "row 302: there are 3 cells, but 2 columns"),
        ('a,y\n1,0\n2,"cat\n3,0\n', "row 3: a quote is opened"),
        (
            "a,b,y\n1,2,cat\n3,4,dog\n4,6,Total\n",
            "row 4, column 'y': 'Total' looks like a row of totals",
        ),
        ("a,A,y\n1,2,0\n", "'a', 'A' have one name"),
        ("a,y,y\n1,2,0\n", "has 2 columns 'y'"),
        ("a,b\n1,2\n", "no column 'y'. For `label`, choose from 'a', 'b'"),
        ("1,2\n3,4\n", "no header"),
        ("a,b\n1,x\n2,x\n3,y\n", "no column 'y'"),
        ("y\n1\n", "no column to learn from"),
        ("a,y\n", "no rows"),
        ("", "is empty"),
        (b"PK\x03\x04\x00\x00", "is not text"),
        (
            "a,y\n1,Köln\n".encode() + "2,38 °C\n".encode("cp1252"),
            "line 3 is not utf-8.*--encoding",
        ),
        ("a\ty\n35.000\t0\n42.500\t1\n", "could be 35 or 35000"),
        ("a,y\n980,0\n1.250,1\n", "could be 1.25 or 1250"),
        ("a;y\n" + "7;0\n" * 300 + "2.000;1\n", "row 302, .* could be 2 or 2000"),
        ("a,y\n" + "None,0\n" * 50 + "0.5,0\n0.7,1\n", "row 2, column 'a': 'None' is not a number"),
        ("a,y\n1,well\n2,ill\n3,-\n", "row 4, column 'y': '-' is empty"),
        ("a,y\n" + "80331,0\n" * 300 + "01067,1\n", "row 302, column 'a': '01067' may be a code"),
        ("a,y\n" + "7,0\n803,0\n" * 150 + ' "0803",1\n', "row 302, .*'0803' may be a code"),
        ("a;y\n" + "0,5;1\n" * 300 + "0,5;01", "row 302, column 'y': '01' may be a code"),
        ("a,y\n" + "".join(f"00{7 * i},0\n" for i in range(20)), "(?s)be a code.*--ignore a$"),
        ('a,b,y\n1,",0\n2,ok,1\n3,",0\n', "row 2, column 'b': .* a quote, .* next 2 rows"),
        ('a,b,y\n1,ok,0\n2,",1\n3,",0\n', "row 3, column 'b': .* opens a quote"),
        ("w,a,y\nx,1,2\nx,2,4\nx total,3,6\nz,1,1\nz total,1,1\n", "row 4, .*'x total' looks like"),
        ("w,a,y\nTotal,9,9\nx,1,2\nx,2,4\n", "row 2, .*'Total' looks like"),
        ("w,a,y\nx,1,2\nx,2,4\nMean,1.5,3\n", "row 4, .*'Mean' looks like"),
        ("a,y\n" + "".join(f"Ms {i},0\n" for i in range(30)), "30 different texts in 30 rows"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_cannot_be_read_for_certain_is_refused(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_the_decimal_mark_comes_from_other_cells_or_from_the_user(read):
    assert read("a;b;y\n1.234;0,5;0\n").x.tolist() == [[1234, 0.5]]
    assert read("a;b;y\n1.125;0.5;0\n").x.tolist() == [[1.125, 0.5]]
    assert read("a,y\n1.125,0\n70.250,0\n").x.tolist() == [[1.125], [70.25]]
    assert read("a;y\n1.234;0\n", decimal=",").x.tolist() == [[1234]]
    assert read("a;y\n" + "1;0\n" * 300 + "2.5;0\n").x[-1] == 2.5
    with pytest.raises(InputError, match="another decimal mark"):
        read("a;y\n0.5;0\n", decimal=",")


def test_columns_are_picked_by_name_and_keep_the_files_order(read):
    content = "id,b,when,A b,y\nx1,1,2024-01-01,2,0\n"
    for options in ({"features": ["a_b", "b"]}, {"features": "a b,b"}, {"ignore": ["ID", "when"]}):
        source = read(content, **options)
        assert (source.columns, source.x.tolist()) == (("b", "A b"), [[1, 2]])
    with pytest.raises(InputError, match="shown the answer"):
        read(content, features=["b", "y"])


def test_a_misspelt_column_among_many_is_guessed(read):
    names = [f"measurement {index}" for index in range(40)]
    with pytest.raises(InputError, match="Did you mean 'Diagnosis'"):
        read(",".join([*names, "Diagnosis"]) + "\n" + "1," * 40 + "1\n", label="diagnosys")


def test_categories_are_kept_as_they_were_typed(read):
    source = read("zip,deck,y\n01067,1st,1\n10115,2nd,02\n", categories=["zip", "y"])
    assert source.categories == {"zip": ("01067", "10115"), "deck": ("1st", "2nd")}
    assert source.y.tolist() == ["1", "02"]


def test_a_slip_in_spelling_does_not_become_a_class(read, caplog):
    content = "letter,y\nA,Cat\na,cat\nA,cat.\na,\uff43at\na,cat\n"
    source = read(content)
    assert (set(source.y), source.categories) == ({"cat"}, {"letter": ("A", "a")})
    assert "column 'y': read 'Cat', 'cat.'" in caplog.text
    assert len(set(read(content, categories="y").y)) == 4
    assert set(read("a,y\n1,no\n1,No\n1,no\n1,YES\n").y) == {"no", "YES"}


@pytest.mark.parametrize(
    "labels",
    [
        "A+ A- A",
        "C C# C++ c C.",
        "v1.5 v15",
        "AA Aa aa",
        "AABB AaBb aabb",
        "Co CO",
        "mW MW",
        "Maße Masse",
        "area10² area102",
    ],
)
def test_classes_that_only_look_alike_stay_apart(read, labels):
    assert read("a,y\n" + "".join(f"1,{y}\n" for y in labels.split())).y.tolist() == labels.split()


@pytest.mark.parametrize("start", [0, 300])
def test_labels_that_would_merge_as_numbers_are_refused(read, start):
    content = "a,y\n" + "1,1.1\n" * start + "1,1.1\n1,1.2\n"
    assert read(content).y[-2:].tolist() == pytest.approx([1.1, 1.2])
    content += "1,1.10\n"
    with pytest.raises(InputError, match=r"'1\.10' may be another class than '1\.1'"):
        read(content)
    assert set(read(content, categories="y").y) == {"1.1", "1.2", "1.10"}


@pytest.mark.parametrize("code", ["01", "1.10"])
def test_a_text_is_kept_where_pandas_takes_a_piece_of_the_file_for_numbers(read, code):
    source = read("a,y\n" + f"{code},{code}\n" * 270_000 + "cat,cat\n" * 280_000)
    assert (source.y[0], source.categories["a"]) == (code, (code, "cat"))


def test_labels_keep_their_kind(read):
    assert read("a,y\n1,0\n1,2.0\n").y.dtype == np.int64
    assert read("a,y\n1,1.5\n1,15\n").y.tolist() == [1.5, 15]
    assert read("a,y\nTRUE,false\n").x.tolist() == [[1]]
    assert read("a,y\n1,2\n", label=None).y is None


@pytest.mark.parametrize(
    ("missing", "x", "texts", "said"),
    [
        ("drop", [[1, 0]], ("red",), "dropped 2 of 3 rows"),
        ("mean", [[1, 2], [2, 1], [3, 0]], ("", "blue", "red"), "filled 1 empty cells of 'a'"),
        (-1, [[1, 2], [-1, 1], [3, 0]], ("", "blue", "red"), "filled 1 empty cells of 'c'"),
    ],
)
def test_missing_says_what_becomes_of_empty_cells(read, caplog, missing, x, texts, said):
    source = read("a,c,y\n1,red,0\nNA,blue,1\n3,,0\n", missing=missing)
    assert (source.x.tolist(), source.categories["c"]) == (x, texts)
    assert said in caplog.text


def test_dropping_rows_names_the_columns_that_cost_the_most(read, caplog):
    read("a,b,c,y\n1,2,3,0\n?,2,?,1\n1,2,?,0\n", missing="drop")
    assert "The emptiest columns are 'c' (2), 'a' (1), and `ignore`" in caplog.text
    with pytest.raises(InputError, match=r"none would be left.* 'c' \(2\)"):
        read("a,c,y\n1,,0\n2,,1\n,3,1\n", missing="drop")


def test_a_label_is_never_invented(read):
    with pytest.raises(InputError, match="column 'y': the cell is empty"):
        read("a,y\n1,0\n2,\n", missing="mean")


@pytest.mark.parametrize(
    ("encoding", "word"), [("windows-1251", "болен"), ("gbk", "合格"), ("cp850", "größer")]
)
def test_another_encoding_is_read_only_when_it_is_named(read, encoding, word):
    content = f"a,y\n1,{word}\n"
    with pytest.raises(InputError, match="line 2 is not utf-8"):
        read(content.encode(encoding))
    assert read(content.encode(encoding), encoding=encoding).y.tolist() == [word]
    for marked in ("utf-8-sig", "utf-16"):
        assert read(content.encode(marked), encoding=encoding).y.tolist() == [word]


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(content := io.BytesIO(), "w", method) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


def test_a_table_may_be_compressed(read):
    assert_is_clean(read(gzip.compress(GERMAN.encode("utf-16")), "a.CSV.GZ", label="kind"))
    members = {"may/": "", "may/a.csv": CLEAN, "__MACOSX/may/._a.csv": "x"}
    assert_is_clean(read(zipped(members), "a.zip", label="kind"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.zip", zipped({"a.csv": CLEAN, "b.csv": CLEAN}), "holds 'a.csv', 'b.csv', but"),
        ("a.zip", zipped({"a.xlsx": ""}), "one CSV or TSV file"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-9], "Cannot read .* Unpack it"),
        ("a.zip", zipped({"a.csv": CLEAN}, zipfile.ZIP_BZIP2), "not compressed with Deflate"),
        ("a.tar.gz", b"", "Cannot tell from its name"),
    ],
    ids=["two files", "no table", "cut short", "bzip2", "tar"],
)
def test_an_archive_that_is_not_one_whole_table_is_refused(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(content, name)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("padding", [0, 1])
def test_an_accent_may_come_late_in_a_large_file(read, encoding, padding):
    start = "a,y\n" + "1,cat\n" * ((2**20 - 4) // 6 - 1)
    content = start.ljust(2**20 - 3 - padding) + "1,éé\n" + "1,Köln\n" * 9
    assert set(read(content.encode(encoding), encoding=encoding).y) == {"cat", "éé", "Köln"}


def test_a_large_file_that_ends_in_zeros_is_refused(read):
    with pytest.raises(InputError, match="is not text"):
        read("a,y\n1,é\n".encode() + b"1,cat\n" * 200_000 + b"1,\0\0")


@pytest.mark.parametrize("fault", ["oops;1", ";1", "1;2;3"])
def test_a_fault_is_found_far_down_a_file_that_pandas_reads_in_pieces(read, fault):
    rows = "0,5000000000000000000000000000000000;1\r\n" * 150_000
    with pytest.raises(InputError, match=r"row 300004[,:]"):
        read(f"Title\r\na;y\r\n{rows}\r\n{rows}{fault}\r\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"missing": "nan"}, "Give refuse, drop, mean, keep or a number"),
        ({"encoding": "ansi-ish"}, "Give one that Python knows"),
        ({"encoding": "zlib"}, "Give one that Python knows"),
        ({"decimal": ";"}, "Give '.' or ','"),
        ({"image_size": 32}, "a height and a width"),
        ({"pixel_range": (1, 0)}, "black and white"),
        ({"lable": "y"}, "no option 'lable'"),
        ({"name": "a.doc"}, "Give CSV, TSV"),
    ],
)
def test_a_wrong_option_is_explained(read, options, message):
    with pytest.raises(InputError, match=message):
        read("a,y\n1,0\n", **options)


CELLS = st.text("0123.,' \u2019\u2212e|", max_size=9) | st.sampled_from(["1.250 000", "1,250,000"])


@given(st.lists(st.lists(CELLS, max_size=3), max_size=4))
def test_skipping_rows_never_changes_the_decimal_mark(rows):
    assert decimal_mark_in(rows) == decimal_mark(readings(cell) for row in rows for cell in row)


def test_float32_from_parquet_is_filled_and_refused_as_other_numbers_are(tmp_path):
    frame = pd.DataFrame({"a": [0.5, np.nan, 0.25], "b": [0.1, 2, 3], "y": 1}, dtype=np.float32)
    frame.to_parquet(path := tmp_path / "a.parquet")
    source = load(path, label="y", missing=0.1)
    assert source.x.tolist() == np.float32([[0.5, 0.1], [0.1, 2], [0.25, 3]]).tolist()
    assert {name: [*cells] for name, cells in source._unrounded.items()} == {"a": [0.5, 0.1, 0.25]}
    frame.fillna(np.inf).to_parquet(path)
    with pytest.raises(InputError, match=r"row 2, column 'a'.* is infinite"):
        load(path, label="y")


def test_a_table_of_several_labels_needs_no_input(read):
    assert read("time,event\n3,1\n5,0\n", label=["time", "event"]).x.shape == (2, 0)
