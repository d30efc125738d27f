from functools import partial

import msgspec
import numpy as np
import pandas as pd
import pytest

from sedna_like.data import DataSource, Schema, load
from sedna_like.data.schema.agreement import agree, merged, mismatch
from sedna_like.data.schema.description import Description, describe
from sedna_like.data.schema.encoding import conform, with_classes
from sedna_like.errors import InputError
from sedna_like.federated.messages import from_json
from tests.support.jobs import finish
from tests.support.schemas import settled, site_data


def site(y=None, **columns):
    return DataSource(pd.DataFrame(columns), y)


def schema_of(standardize=False, classes=(), **sites):
    return settled(sites, with_classes(Schema(), tuple(classes)), standardize=standardize)


class Softmax:
    def __init__(self, schema):
        self.schema = schema
        self.weights = np.zeros((*schema.input_shape, len(schema.classes)))

    def get_weights(self):
        return [self.weights]

    def set_weights(self, weights):
        [self.weights] = weights

    def train(self, data):
        x = np.asarray(data.x)
        odds = np.exp(x @ self.weights)
        error = odds / odds.sum(1, keepdims=True) - np.eye(odds.shape[1])[data.y]
        self.weights = self.weights - x.T @ error / len(data)


def test_three_untidy_sites_end_with_the_model_of_three_tidy_ones(job, tmp_path):
    random = np.random.default_rng(0)
    untidy = {
        "a": (["size", "coat", "age", "pet"], ["dog", "fox"], ["long", "short"], {}),
        "b": (["pet", "age", "size", "coat"], ["cat", "dog"], ["short"], {"sep": "\t"}),
        "c": (["coat", "age", "pet", "size"], ["fox"], ["bald"], {"sep": ";", "decimal": ","}),
    }
    sources, tidy = {}, {}
    for name, (order, pets, coats, style) in untidy.items():
        size, age = random.normal(size=(2, 20)).round(2)
        coat, pet = random.choice(coats, 20), random.choice(pets, 20)
        frame = pd.DataFrame({"size": size, "age": age, "coat": coat, "pet": pet})[order]
        frame.rename(columns=str.upper if name == "b" else str).to_csv(
            tmp_path / f"{name}.csv", index=False, **style
        )
        sources[name] = load(tmp_path / f"{name}.csv", label="pet")
        x = np.column_stack([size, coat == "bald", coat == "long", coat == "short", age])
        tidy[name] = x.astype(np.float32), np.searchsorted(["cat", "dog", "fox"], pet)
    workers = [job.worker(name, Softmax, data) for name, data in sources.items()]
    model = finish(job.aggregator(workers=3), *workers)

    by_hand = Schema(columns=tuple("12345"), classes=tuple("123"))
    other = type(job)(tmp_path / "tidy")
    tidy_workers = [other.worker(name, Softmax(by_hand), data) for name, data in tidy.items()]
    expected = finish(other.aggregator(workers=3), *tidy_workers)
    assert model.weights[0].all()
    assert model.weights[0].tobytes() == expected.weights[0].tobytes()
    assert workers[2].result().schema.inputs == (
        ("size", "coat=bald", "coat=long", "coat=short", "age")
    )


def test_a_site_that_cannot_be_matched_is_refused_and_the_job_goes_on(job):
    good = [job.worker(name, Softmax, site(["cat"], age=[1.0])) for name in "bc"]
    odd = job.worker("a", Softmax, site(["cat"], aeg=[1.0]))
    aggregator = job.aggregator(workers=3, quorum=2, round_timeout=2)
    with pytest.raises(
        InputError, match="lacks the job's columns 'age', and has the columns 'aeg'"
    ):
        odd.result()
    assert finish(aggregator, *good).workers.keys() == {"b", "c"}


@pytest.mark.parametrize(
    ("data", "difference"),
    [
        (site(["cat"], A=[1], arm=["left"]), None),
        (
            site(["cow"], a=[1], arm=["left"]),
            "labels 'cow' are not among the job's classes ('cat')",
        ),
        (site([0], a=[1], arm=["left"]), "its labels are numbers, but the job's are text"),
        (site(["cat"], a=[1], arm=["both"]), "'arm' holds 'both', but the job's categories are"),
        (site(["cat"], a=["x"], arm=["left"]), "its columns 'a' hold text"),
        (site(["cat"], a=[1], arm=[1]), "the job's columns 'arm' hold text"),
        (DataSource(np.ones((1, 2)), ["cat"]), "the job's columns 'arm' hold text"),
    ],
)
def test_the_difference_is_spelled_out(data, difference):
    found = mismatch(describe(data), schema_of(a=site(["cat"], a=[1], arm=["left"])))
    assert found is None if difference is None else difference in found


def test_a_site_that_will_be_refused_adds_nothing_to_the_schema():
    good = site(["cat"], p=[1.0], q=[2.0])
    with_odd = schema_of(True, a=site(["cow"], r=[9.0]), b=good, c=good, d=site([1], p=[5], q=[5]))
    assert with_odd == schema_of(True, b=good, c=good)


def test_the_aggregators_classes_give_the_numbering():
    data = site(["cat", "dog"], a=[1, 2])
    schema = schema_of(classes=["dog", "fox", "cat"], a=data)
    assert conform(data, schema).y.tolist() == [2, 0]
    numbered = site(np.array([0, 3]), a=[1, 2])
    assert mismatch(describe(numbered), schema) is None
    with pytest.raises(InputError, match="The label 3 is not the number"):
        conform(numbered, schema)
    assert mismatch(describe(numbered), schema_of(classes=["3", "0"], a=numbered))


def test_sites_scale_as_if_their_rows_were_in_one_place():
    random = np.random.default_rng(0)
    p, q = random.normal([[1e4], [-3]], [[2], [50]], (2, 30)).astype(np.float32)
    first = site(p=p[:5], q=q[:5], same=[0.1] * 5, arm=["left"] * 5)
    second = site(arm=["right"] * 25, same=[0.1] * 25, q=q[5:], p=p[5:])
    schema = schema_of(True, b=second, a=first)
    x = np.vstack([conform(first, schema).x, conform(second, schema).x])
    np.testing.assert_allclose(x.mean(0), [0, 0, 0, 5 / 30, 25 / 30], atol=1e-6)
    np.testing.assert_allclose(x[:, :3].std(0), [1, 1, 0], atol=1e-6)


def test_an_array_is_scaled_along_its_last_axis():
    data = DataSource(np.array([[[0, 10], [2, 30]] * 8]))
    schema = schema_of(True, a=data)
    assert conform(data, schema).x.tolist() == [[[-1, -1], [1, 1]] * 8]
    assert schema.transform(data.x).tolist() == [[[-1, -1], [1, 1]] * 8]


def test_only_finite_columns_of_numbers_are_scaled():
    schema = schema_of(True, a=site(p=[1.0, 3.0], arm=["left", "right"]))
    assert (schema.mean, schema.deviation) == ((2, 0), (1, 1))
    with pytest.raises(InputError, match="Remove NaN"):
        schema_of(True, a=site(p=[np.nan]))
    with pytest.raises(InputError, match="no site's are a table"):
        schema_of(True, a=iter([]))


def test_sites_must_take_the_same_column_as_the_label():
    def labelled(name):
        return site(pd.Series([0], name=name), p=[1])

    schema = schema_of(a=labelled("survived"), b=labelled("Died"), c=labelled("died"))
    assert mismatch(describe(labelled("survived")), schema) == (
        "its label is the column 'survived', but the job's is 'Died'"
    )
    for fitting in (labelled("died"), site(np.zeros(1), p=[1])):
        assert mismatch(describe(fitting), schema) is None


def test_columns_with_and_without_names_never_join():
    named, unnamed = site(p=[1], q=[2]), DataSource(np.ones((1, 2)))
    assert "have no names" in mismatch(describe(unnamed), schema_of(a=unnamed, b=named))
    assert "have none" in mismatch(describe(named), schema_of(a=named, b=unnamed, c=unnamed))
    with pytest.raises(InputError, match="have no names"):
        site_data(DataSource([[1, 2]])).conformed(Schema(columns=("p", "q")))


def test_validation_data_is_matched_too():
    train, valid = site(["cat"], p=[1], arm=["left"]), site(["dog"], Arm=["right"], p=[2])
    x, y = conform(valid, agree({"a": describe(train, valid)}))
    assert (x.tolist(), y.tolist()) == ([[2, 0, 1]], [1])
    with pytest.raises(InputError, match="differ in the columns 'arm'"):
        describe(train, site(["dog"], p=[2]))


def test_a_table_of_numbers_is_put_in_the_jobs_order():
    table = DataSource(np.array([[3, 1, 2]]), columns=("r", "P", "q"))
    assert conform(table, Schema(columns=("p", "q", "r"))).x.tolist() == [[1, 2, 3]]


def test_a_dataframe_of_numbers_stays_one():
    x = conform(site(Q=[2], p=[True]), Schema(columns=("p", "q"))).x
    assert x.to_dict("list") == {"p": [True], "q": [2]}


def test_what_may_be_a_mistake_draws_a_warning(caplog):
    conform(site(["cat"], p=[1]), Schema(columns=("p",), classes=("Cat", "cat")))
    assert "'Cat', 'cat' as different" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        '{"columns": ["a", "A"]}',
        '{"columns": ["a"], "width": 2}',
        '{"columns": ["a"], "categories": {"b": []}}',
        '{"images": {"shape": [0, 1, 3], "pixel_range": [0, 1]}}',
    ],
)
def test_a_senseless_description_does_not_decode(content):
    with pytest.raises(InputError, match="malformed"):
        from_json(content.encode(), Description)


def test_a_stored_schema_prepares_new_data_in_any_form(tmp_path):
    schema = schema_of(True, a=site(age=[10, 30], arm=["left", "right"]))
    schema = msgspec.json.decode(msgspec.json.encode(schema), type=Schema)
    (tmp_path / "new.csv").write_text("id,Arm,age\n7,right,40\n")
    for data in (
        load(tmp_path / "new.csv", features=schema.columns),
        pd.DataFrame({"arm": ["right"], "id": [7], "age": [40]}),
        {"arm": ["right"], "Age": [40]},
        [[40, "right"]],
        {"arm": "right", "age": 40},
        [{"arm": "right", "age": 40, "id": None}],
    ):
        assert schema.transform(data).tolist() == [[2, 0, 1]]
    for data, message in (
        ([[40, "both"]], "'both' is unknown to the model"),
        ({"age": [40]}, "lacks the model's columns 'arm'"),
        ([[40]], "rows of 2 columns"),
        ([["old", "left"]], "'age' must hold numbers"),
    ):
        with pytest.raises(InputError, match=message):
            schema.transform(data)


@pytest.mark.parametrize("scaling", [{}, {"mean": (0, 0), "deviation": (1, 1)}])
@pytest.mark.parametrize("gap", [np.nan, np.inf, None])
def test_a_gap_in_new_rows_or_in_a_sites_is_refused(scaling, gap):
    schema, rows = Schema(columns=("p", "q"), **scaling), [[1, 2], [3, gap]]
    frame = pd.DataFrame(rows, columns=["p", "q"])[["q", "p"]]
    attempts = [partial(conform, DataSource(frame), schema)] + [
        partial(schema.transform, data)
        for data in (rows, np.array(rows, float), frame, [{"p": 1, "q": 2}, {"p": 3}])
    ]
    for attempt in attempts:
        with pytest.raises(InputError, match=r"Row 1 .*column 'q': the cell is empty"):
            attempt()


def test_a_gap_in_a_nullable_column_is_refused():
    frame = pd.DataFrame({"p": [1.5, 2.5], "q": [1, None]}).convert_dtypes()
    schema = Schema(columns=describe(DataSource(frame)).columns)
    for attempt in (partial(conform, DataSource(frame), schema), partial(schema.transform, frame)):
        with pytest.raises(InputError, match=r"Row 1 .*column 'q': the cell is empty"):
            attempt()


@pytest.mark.parametrize("gap", [None, np.nan])
def test_an_empty_text_is_not_the_word_none_or_nan(gap):
    words = ("None", "nan", "some")
    strict, filled = (Schema(columns=("p",), categories={"p": v}) for v in (words, ("", *words)))
    cells = ["None", "nan", gap]
    for data in ({"p": cells}, [{"p": c} for c in cells], [[c] for c in cells], site(p=cells)):
        assert filled.transform(data).argmax(axis=1).tolist() == [1, 2, 0]
        with pytest.raises(InputError, match="the value '' is unknown"):
            strict.transform(data)
    assert filled.transform({"p": gap}).tolist() == [[1, 0, 0, 0]]


def test_without_columns_a_schema_does_not_pass_on_a_file_s_own_numbers_for_text():
    table = DataSource(np.zeros((1, 1)), columns=("arm",), categories={"arm": ("right",)})
    with pytest.raises(InputError, match="text in 'arm'"):
        Schema().transform(table)


@pytest.mark.parametrize(
    "shape",
    [(2, 16), (1, 50), (3, 2), (64, 4), (64, 3), (500, 12), (28, 28), (3, 8, 8), (64, 2, 2)],
)
def test_standardize_refuses_a_shape_whose_channels_may_come_first(shape):
    x = np.arange(shape[-1]) * np.ones((4, *shape))
    with pytest.raises(InputError, match=r"columns=.* numpy\.moveaxis\(x, 1, -1\)"):
        schema_of(standardize=True, a=DataSource(x))
    with pytest.raises(InputError, match="leaves open"):
        agree({"relay": merged({"a": describe(DataSource(x))})}, standardize=True)
    named = DataSource(x, columns=tuple(f"c{number}" for number in range(shape[-1])))
    assert schema_of(standardize=True, a=named).mean == tuple(range(shape[-1]))
    # A scaling that a job has stored, or that a user has declared, still fits.
    stored = Schema(mean=(1.0,) * shape[-1], deviation=(2.0,) * shape[-1])
    assert settled({"a": DataSource(x)}, stored, standardize=True) == stored
    assert (conform(DataSource(x), stored).x == (x - 1) / 2).all()


@pytest.mark.parametrize("shape", [(300,), (16, 2), (50, 1), (8, 8, 1)])
def test_standardize_scales_a_last_axis_that_can_only_be_the_channels(shape):
    x = np.arange(shape[-1]) * np.ones((4, *shape))
    assert schema_of(standardize=True, a=DataSource(x)).mean == tuple(range(shape[-1]))


def test_one_clear_shape_settles_the_channels_behind_a_relay_too():
    sites = {f"s{steps}": describe(DataSource(np.ones((4, steps, 2)))) for steps in (8, 16)}
    assert agree({"relay": merged(sites)}, standardize=True) == agree(sites, standardize=True)
