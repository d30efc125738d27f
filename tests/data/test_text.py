import gzip
import json

import pandas as pd
import pytest

from sedna_like import simulate
from sedna_like.cli.app import run
from sedna_like.data import Schema, load, partition_by_column
from sedna_like.data.readers.loading import read
from sedna_like.errors import InputError
from sedna_like.settings.reading import ReadingSettings
from tests.support.jobs import Adder

NOTES = [
    "  Fell at home,\nthen  walked in. ",
    "NA",
    "007",
    'Said "total"\u2028; | left',
    "é" * 200_000,
]
RECORDS = [
    {"age": 60 + row, "note": note, "ward": "ab"[row % 2], "state": ("ill", "well")[row % 2]}
    for row, note in enumerate(NOTES)
]


def written(path, records=RECORDS):
    frame = pd.DataFrame(records)
    if ".jsonl" in path.name:
        lines = "".join(
            json.dumps(each, ensure_ascii=False) + "\r\n\n" for each in records
        ).encode()
        path.write_bytes(gzip.compress(lines) if path.suffix == ".gz" else lines)
    elif path.suffix == ".parquet":
        frame.to_parquet(path)
    else:
        frame.to_csv(path, index=False)
    return path


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.csv", "a.parquet"])
def test_text_is_read_exactly_as_it_is_written(tmp_path, name):
    source = load(written(tmp_path / name), text="Note", label="state", ignore=["age", "ward"])
    assert source.x.tolist() == NOTES
    assert (source.text, source.columns, source.categories) == (("note",), (), {})
    assert source.y.tolist() == ["ill", "well", "ill", "well", "ill"]


def test_one_column_of_prose_is_not_split_at_its_punctuation(tmp_path):
    notes = ["Warm; dry", "Cold, wet; windy", "Mild; calm"]
    path = written(tmp_path / "a.csv", [{"note": note} for note in notes])
    assert load(path, text="note").x.tolist() == notes


def test_several_columns_come_in_the_order_of_the_setting(tmp_path):
    path = written(tmp_path / "a.jsonl", [{"answer": "No.", "question": "Any pain?"}])
    assert load(path, text="question,answer").x.tolist() == [["Any pain?", "No."]]


def test_json_lines_are_a_table_like_any_other(tmp_path):
    records = [{"a": 1.5, "b": True, "y": 0}, {"y": 1, "b": False}, {"a": None, "b": 1, "y": 1}]
    source = load(written(tmp_path / "a.jsonl", records), label="y", missing=-1)
    assert (source.x.tolist(), source.y.tolist()) == ([[1.5, 1], [-1, 0], [-1, 1]], [0, 1, 1])


def test_json_numbers_that_are_read_as_text_stay_distinct(tmp_path):
    records = [{"note": 1, "id": 2**60}, {"note": True, "id": 2**60 + 1}, {"note": "No id"}]
    path = written(tmp_path / "a.jsonl", records)
    x, y = load(path, text="note", label="id", categories="id", missing="drop")
    assert (x.tolist(), y.tolist()) == (["1", "True"], [str(2**60), str(2**60 + 1)])


def test_blank_text_follows_the_setting_for_empty_cells(tmp_path):
    path = written(tmp_path / "a.jsonl", [{"note": "Fine", "y": 0}, {"note": " ", "y": 1}])
    with pytest.raises(InputError, match="row 3, column 'note': the cell is empty"):
        load(path, text="note", label="y")
    assert load(path, text="note", label="y", missing="drop").x.tolist() == ["Fine"]
    assert load(path, text="note", label="y", missing=0).x.tolist() == ["Fine", ""]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"note": "secret", "y": 1}\n{"note": "secret', "line 2 is not a JSON object"),
        ("a.jsonl", '["secret"]', "line 1 is not a JSON object"),
        ("a.jsonl", "[" * 100_000, "line 1 is not a JSON object"),
        ("a.jsonl", r'{"note": "secret \ud83d", "y": 1}', "half of a surrogate pair"),
        ("a.jsonl", '{"note": ["secret"], "y": 1}', "'note' hold lists or records"),
        ("a.jsonl", "\n", "is empty"),
        ("a.csv", 'note,y\nok,0\n"secret,1\nmore,0\nend",1\n', "the cell opens a quote"),
    ],
    ids=["cut", "list", "deep", "surrogate", "nested", "empty", "stray quote"],
)
def test_a_bad_file_is_refused_without_quoting_its_text(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message) as caught:
        load(tmp_path / name, text="note", label="y")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("setting", ["label", "categories", "ignore"])
def test_a_column_cannot_be_text_and_something_else(tmp_path, setting):
    with pytest.raises(InputError, match=f"both `text` and `{setting}`"):
        load(written(tmp_path / "a.jsonl"), text="note", **{setting: "note"})


def test_the_refusal_of_long_cells_names_the_setting(tmp_path):
    with pytest.raises(InputError, match="name it in `text`"):
        load(written(tmp_path / "a.jsonl"), label="state")


@pytest.mark.parametrize(
    ("others", "flags"),
    [
        ({}, "--text review"),
        ({"id": range(40)}, "--ignore id --text review"),
        ({"stars": [1, 5] * 20}, "--ignore review"),
    ],
)
def test_prose_is_offered_as_text_if_nothing_else_is_left_to_learn_from(tmp_path, others, flags):
    reviews = [f"It broke after only {days} days of use." for days in range(40)]
    table = pd.DataFrame({**others, "review": reviews, "mood": ["good", "bad"] * 20})
    table.to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match=f"these do:\n  {flags}$"):
        load(tmp_path / "a.csv", label="mood")


def test_prose_is_offered_as_text_to_a_model_that_names_no_column(tmp_path):
    schema = Schema(classes=("ill", "well"))
    with pytest.raises(InputError, match=r"these do:\n  --text note$"):
        read(written(tmp_path / "a.jsonl"), ReadingSettings(), schema=schema, keeps_rows=True)


def test_a_job_encodes_the_other_columns_and_passes_the_text_on(tmp_path):
    class Reader(Adder):
        def train(self, data):
            strings, table = data.x
            return {"letters": sum(map(len, strings)), "inputs": table.shape[1]}

    source = load(written(tmp_path / "a.jsonl", RECORDS * 20), text="note", label="state")
    last = simulate(Reader, [source] * 2, job="j", rounds=1, standardize=True, store=tmp_path)
    assert list(last._schema["columns"]) == ["age", "ward"]
    assert last.train_metrics == {"letters": 20 * sum(map(len, NOTES)), "inputs": 3}


def test_sites_are_found_by_a_column_beside_the_text(tmp_path):
    source = load(written(tmp_path / "a.jsonl"), text="note", label="state", ignore="age")
    assert partition_by_column(source, "ward")["b"].x.tolist() == NOTES[1::2]


def test_inspect_shows_no_text(tmp_path, capsys):
    run(["inspect", str(written(tmp_path / "a.jsonl")), "--text", "note", "--label", "state"])
    shown = capsys.readouterr().out
    assert "2 to 200,000 characters" in shown
    assert "Fell" not in shown


def test_the_dry_run_says_that_text_stays(tmp_path, capsys):
    data = [
        "--train-data",
        str(written(tmp_path / "a.jsonl")),
        "--text",
        "note",
        "--label",
        "state",
    ]
    run(["worker", "--job", "j", "--estimator", "model.py:Model", *data, "--dry-run"])
    sent, kept = capsys.readouterr().out.split("It never sends:")
    assert "'age', 'ward'" in sent
    assert "'note'" in kept
    assert "'note'" not in sent
    assert "Fell" not in sent + kept
