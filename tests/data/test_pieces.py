"""A table that is read in pieces gives the rows, warnings and errors of one that is read whole."""

import pickle

import numpy as np
import pandas as pd
import pytest

from sedna_like.data import Schema, load, partition_evenly
from sedna_like.data.readers import loading, pieces, table_formats
from sedna_like.errors import InputError
from sedna_like.settings.reading import ReadingSettings

SCHEMA = Schema(
    columns=("b", "arm", "a"),
    categories={"arm": ("", "left", "right", "total")},
    mean=(1, 0, 2),
    deviation=(1, 1, 1),
)
HEADER, ROW = "id,a,arm,b", "p{n},0.{n},left,{n}"
LATE = 700


def table(changes={}, header=HEADER, row=ROW):  # noqa: B006
    return "\n".join([header, *(changes.get(n, row).format(n=n) for n in range(1, 1000))]) + "\n"


def outcome(path, caplog, monkeypatch, piece_bytes, schema=SCHEMA, **options):
    """Return a file's rows and warnings or else its error, and whether it was read whole."""
    whole = []
    monkeypatch.setattr(table_formats, "PIECE_BYTES", piece_bytes)
    monkeypatch.setattr(pieces, "read", lambda *a, **k: whole.append(1) or loading.read(*a, **k))
    caplog.clear()
    try:
        with pieces.table_rows(str(path), ReadingSettings.of(options), schema) as (count, take):
            x = np.concatenate([take(start, start + 77).x for start in range(0, count, 77)])
        return (count, x.dtype, x.tolist(), caplog.messages), bool(whole)
    except InputError as error:
        return str(error), bool(whole)


IN_PIECES = {
    "plain": (table(), {}),
    "Windows": ("\ufeff" + table().replace("\n", "\r\n"), {}),
    "a title": ("Export\n\n" + table(), {}),
    "decimal commas": (table().replace(",", ";").replace(".", ","), {}),
    "empty lines": (table({LATE: "", 202: ",,,"}), {}),
    "a late category": (table({LATE: "p,1,Right,1"}), {}),
    "gaps": (table({3: "p,NA,left,1", LATE: "p,,,1"}), {"missing": "mean"}),
    "line breaks in cells": (table(dict.fromkeys(range(200, 1000), '"p\n\nq",1,left,{n}')), {}),
    "row names": (table(header=",a,arm,b", row="{n},0.{n},left,{n}"), {}),
    "leading zeros": (table({LATE: "007,0.5,left,007"}), {}),
    "an early total that is a value": (table(dict.fromkeys((5, 9, LATE), "p,1,total,3")), {}),
    "late fractions": (table({LATE: "p,0.5,left,1"}, row="p,1,left,{n}"), {}),
    "a label": (table(header="y,a,arm,b", row="1,0.{n},left,{n}"), {"label": "y"}),
}
WHOLE = {
    "a gap": (table({LATE: "p,,left,1", 900: "p,,left,1"}), {}),
    "a word": (table({LATE: "p,high,left,1"}), {}),
    "unknown categories": (table({300: "p,1,z,1", LATE: "p,1,both,1"}), {}),
    "a surplus cell": (table(dict.fromkeys(range(202, 1000), "p,1,left,1,1")), {}),
    "an open quote": (table({LATE: '"p,1,left,1'}), {}),
    "a zero byte": (table({LATE: "p\0,1,left,1"}), {}),
    "a row of totals": (table({999: f"Total of all,0.5,left,{sum(range(999))}"}), {}),
    "a row of means": (table({999: "Average,0.5,left,500"}), {}),
    "a repeated row name": (table({LATE: "1,1,left,1"}, ",a,arm,b", "{n},0.{n},left,{n}"), {}),
    "both decimal marks": (table({5: "p,1.250,left,1", LATE: 'p,"0,5",left,1'}), {}),
    "a mark that shows late": (
        table({300: "p;1.250;left;1", LATE: "p;0,5;left;1"}, "id;a;arm;b", "p;1000;left;1"),
        {},
    ),
    "UTF-16": (table().encode("utf-16"), {}),
}


@pytest.mark.parametrize("case", IN_PIECES | WHOLE)
def test_pieces_of_a_csv_file_give_what_the_whole_gives(tmp_path, caplog, monkeypatch, case):
    content, options = (IN_PIECES | WHOLE)[case]
    path = tmp_path / "rows.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    expected, _ = outcome(path, caplog, monkeypatch, 2**30, **options)
    for piece_bytes in (1, 999):
        actual, is_whole = outcome(path, caplog, monkeypatch, piece_bytes, **options)
        assert (actual, is_whole) == (expected, case in WHOLE)


def test_pieces_of_parquet_keep_the_digits_that_scaling_needs(tmp_path, caplog, monkeypatch):
    a, path = 5000 + np.arange(1000) / 7, tmp_path / "rows.parquet"
    pd.DataFrame({"a": a, "arm": ["right"] * 900 + ["left"] * 100}).to_parquet(path)
    parts = {"categories": {"arm": ("left", "right")}, "mean": (5000, 0), "deviation": (1, 1)}
    schema = Schema(columns=("a", "arm"), **parts)
    expected = 1000, np.float64, np.c_[a, np.arange(1000) < 900].tolist(), []
    assert outcome(path, caplog, monkeypatch, 1, schema) == (expected, False)
    assert outcome(path, caplog, monkeypatch, 2**30, schema) == (expected, True)


def test_a_large_table_reads_its_unrounded_cells_only_when_asked(tmp_path, monkeypatch):
    (path := tmp_path / "rows.csv").write_text("a,y\n0.1,0\n0.2,1\n")
    monkeypatch.setattr(loading, "_KEPT_UNROUNDED_BYTES", 0)
    asked, late = (partition_evenly(load(path, label="y"), 2) for _ in range(2))
    parts = pickle.loads(pickle.dumps(asked))
    assert sorted(part._unrounded["a"].item() for part in parts) == [0.1, 0.2]
    path.write_text("a,y\n0.1,0\n0.3,1\n")
    with pytest.raises(InputError, match="has changed since it was loaded"):
        dict(late[0]._unrounded)
