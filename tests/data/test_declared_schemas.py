"""A schema that comes from a file or with a model, and spellings that differ between sites."""

import numpy as np
import pandas as pd
import pytest

from sedna_like import simulate
from sedna_like.backend import BackendBase
from sedna_like.data import DataSource, Schema
from sedna_like.data.readers.loading import read
from sedna_like.data.schema import agreement
from sedna_like.data.schema.agreement import agree, mismatch, read_declaration
from sedna_like.data.schema.description import describe
from sedna_like.data.schema.encoding import conform
from sedna_like.errors import EstimatorError, InputError
from sedna_like.inference.messages import as_array
from sedna_like.settings.reading import ReadingSettings
from tests.support.schemas import settled

TINY = {"min_count": 1}
DECLARED = """
columns = ["age", "ward", "pain"]
classes = ["well", "ill"]

[categories]
ward = ["surgery", "icu", "burns"]
pain = [1, 2]

[scaling]
age = { mean = 50, deviation = 10 }
"""


def site(y=None, **columns):
    return DataSource(pd.DataFrame(columns), y)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Simulate a round. `run.seen` is the last data that was trained on."""
    monkeypatch.chdir(tmp_path)

    class Recorder:
        def get_weights(self):
            return [np.zeros(1)]

        def set_weights(self, weights):
            pass

        def train(self, data):
            run.seen = np.asarray(data.x).tolist(), data.y.tolist()

    def run(data, job="job", **settings):
        return simulate(Recorder, [data], job=job, rounds=1, worker_settings=TINY, **settings)

    run.estimator = Recorder
    return run


@pytest.mark.usefixtures("resumes_as_deployed")
def test_a_job_takes_its_schema_from_a_file_and_resumes_with_no_other(run, tmp_path):
    (tmp_path / "schema.toml").write_text(DECLARED)
    data = site(["Ill"], Pain=[2.0], ward=["icu"], age=[70])
    run(data, schema="schema.toml", standardize=True)
    assert run.seen == ([[2, 0, 1, 0, 0, 1]], [1])
    run(data, schema="schema.toml")
    (tmp_path / "schema.toml").write_text(DECLARED.replace("50", "51"))
    with pytest.raises(InputError, match="started with other scaling"):
        run(data, schema="schema.toml")
    with pytest.raises(InputError, match=r"--schema.* holds 'eyes'"):
        run(site(["ill"], pain=[1], ward=["eyes"], age=[70]), "other", schema="schema.toml")


def test_what_is_not_declared_is_agreed():
    data = site(["b", "a"], q=[1, 3], p=[0, 0])
    schema = settled({"a": data}, Schema(columns=("p", "q")), standardize=True)
    assert (schema.columns, schema.mean, schema.classes) == (("p", "q"), (0, 2), ("a", "b"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("classes", "clases", "unknown field `clases`"),
        ('"age", ', "", "`columns` lacks 'age'"),
        ('"age", ', '"age", "Age", ', "have one name"),
        ("[1, 2]", '[1, "1"]', "'pain' needs each of its categories once"),
        ("= 10", "= 0", "a deviation above 0"),
        ('"ill"', '"well"', "repeat a name"),
        ("columns", "format_version = 2\ncolumns", "format_version"),
        ("]", "", "line"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, old, new, message):
    (tmp_path / "s.toml").write_text(DECLARED.replace(old, new, 1))
    with pytest.raises(InputError, match=f"s.toml is not a schema: .*{message}"):
        read_declaration(str(tmp_path / "s.toml"))


@pytest.mark.parametrize("form", ["job", "checkpoint", "file"])
def test_the_schema_comes_with_the_initial_model(run, form):
    first = site(["no", "yes"], age=[20, 40], ward=["icu", "surgery"])
    last = run(first, "one", standardize=True, output="one.safetensors")
    model = {"job": "checkpoints/one@1", "checkpoint": last, "file": "one.safetensors"}[form]
    second = site(["yes"], ward=["surgery"], age=[70])
    run(second, "two", initial_model=model)
    assert run.seen == ([[4, 0, 1]], [1])
    run(second, "afresh", initial_model=model, schema=Schema())
    assert run.seen == ([[1, 70]], [0])


def test_numbers_may_be_classes_that_are_their_own_positions(run):
    run(site(np.array([1]), age=[1]), classes=["0", "1"])
    assert run.seen[1] == [1]
    with pytest.raises(InputError, match="name it in `categories`"):
        run(site(np.array([1]), age=[1]), "other", classes=["1", "2"])


@pytest.mark.parametrize(
    ("sites", "classes"),
    [
        ("Yes No | yes no | yes.", "No Yes"),
        ("Yes | yes | yes", "yes"),
        ("1.0 2.0 | 1 3", "1 2.0 3"),
        ("Co A+ 1.1 | CO A- 1.10", "1.1 1.10 A+ A- CO Co"),
        ("Cat cat | cat", "Cat cat"),
    ],
)
def test_spellings_are_merged_between_sites(sites, classes):
    sources = [site(texts.split(), kind=texts.split()) for texts in sites.split("|")]
    schema = agree({str(name): describe(data) for name, data in enumerate(sources)})
    assert list(schema.classes) == list(schema.categories["kind"]) == classes.split()
    for data in sources:
        assert mismatch(describe(data), schema) is None
        x, y = conform(data, schema)
        assert x.argmax(axis=1).tolist() == y.tolist()
        for given, number in zip(data.y, y, strict=True):
            assert schema.classes[number].lower()[0] == given.lower()[0]


def test_weights_may_go_on_with_other_classes_or_with_arrays_that_are_scaled_already(run):
    run(site(["no", "yes"], age=[20, 40]), "one", standardize=True)
    run(site(["bee", "ant"], age=[50, 30]), "two", initial_model="checkpoints/one")
    assert run.seen == ([[2], [0]], [1, 0])
    run((np.array([[2.0]]), np.array([1])), "three", initial_model="checkpoints/one")
    assert run.seen == ([[2]], [1])


def test_sample_weights_do_not_hide_the_rows():
    data = pd.DataFrame({"q": [1, 3], "p": [5, 5]}), ["b", "a"], np.array([0.5, 2])
    x, y, weights = conform(
        data, settled({"a": data}, Schema(columns=("p", "q")), standardize=True)
    )
    assert (x.tolist(), y.tolist(), weights.tolist()) == ([[0, -1], [0, 1]], [1, 0], [0.5, 2])
    assert describe((["one"], ["another sentence"], [1])).labels == ()


def test_large_numbers_are_scaled_before_they_are_rounded():
    seconds = 1_700_000_000 + np.array([[1], [3]])
    schema = settled({"a": site(t=seconds[:, 0])}, standardize=True)
    for rows in (seconds, seconds.tolist(), as_array({"t": seconds[:, 0]}, schema)):
        assert schema.transform(rows).tolist() == [[-1], [1]]


def test_a_gap_in_a_request_takes_the_training_mean_or_none(tmp_path):
    (file := tmp_path / "new.csv").write_text("p,q\n1,\n1,100\n")
    scaled, reading = (
        Schema(columns=("p", "q"), mean=(0, 7), deviation=(1, 1)),
        ReadingSettings(missing="mean"),
    )
    assert read(file, reading, scaled, training=[]).x[0].tolist() == [1, 7]
    with pytest.raises(InputError, match="mean is not known here"):
        read(file, reading, Schema(columns=("p", "q")), training=[])


def test_scaling_that_would_not_fit_in_a_message_is_refused(monkeypatch):
    monkeypatch.setattr(agreement, "MAX_SCALING_BYTES", 100)
    with pytest.raises(InputError, match=r"50 columns .* the limit is 100\. Leave out standardize"):
        settled({"a": DataSource(np.ones((2, 50)))}, standardize=True)


def test_a_site_fine_tunes_only_with_the_models_own_schema(run):
    run(site(["no", "yes"], age=[20, 40]), "one", standardize=True, output="one.safetensors")
    backend = BackendBase(run.estimator, fine_tune_from="one.safetensors")
    sites = [site(["yes"], age=[70])]
    with pytest.raises(InputError, match=r"other classes and scaling .* as --schema"):
        simulate(backend, sites, job="two", rounds=1, standardize=True, worker_settings=TINY)
    simulate(backend, sites, job="two", rounds=1, schema="one.safetensors")
    assert run.seen == ([[4]], [1])


def test_a_model_that_wants_classes_from_numbers_is_told_of_categories(tmp_path):
    with pytest.raises(EstimatorError, match="name the label in `categories`"):
        simulate(
            lambda schema: schema.classes[0],
            [site(np.array([0]), age=[1])],
            job="a",
            store=tmp_path,
        )
