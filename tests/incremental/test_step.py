import io
import json
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

from sedna_like.cli.app import run
from sedna_like.data import Schema
from sedna_like.data.images import ImageFormat
from sedna_like.errors import EstimatorError, InputError
from sedna_like.incremental import HardExamples, retrain
from sedna_like.inference import JointInference
from sedna_like.models import ModelStore
from sedna_like.storage.store import open_store
from tests.support import linear_models
from tests.support.linear_models import Softmax
from tests.support.processes import ROOT


def drifted(count, seed=0):
    """Rows that the identity gets all wrong."""
    x = np.random.default_rng(seed).normal(size=(count, 2))
    return x, x.argmin(axis=1)


class Loop:
    def __init__(self, location):
        self.location = location
        self.store = ModelStore(location)
        self.store.put("m", Softmax(), alias="production")

    def step(self, data, **options):
        options = {"model": "m@production", "estimator": Softmax} | options
        return retrain(new_data=data, models=self.location, **options)

    @property
    def state(self):
        return self.store.resolve("m@production").number, len(self.store.versions("m"))


@pytest.fixture
def loop(tmp_path):
    return Loop(tmp_path / "models")


def test_it_waits_promotes_and_waits_again(location):
    loop, (x, y) = Loop(location), drifted(200)
    assert loop.step((x[:99], y[:99])).status == "waiting"
    outcome = loop.step((x[:100], y[:100]))
    assert (outcome.status, outcome.base, outcome.candidate) == ("promoted", 1, 2)
    assert outcome.base_metrics["accuracy"] == 0
    assert outcome.candidate_metrics == loop.store.resolve("m@2").metrics
    assert (
        loop.store.get("m@production", estimator=Softmax).estimator.evaluate((x, y))["accuracy"]
        > 0.9
    )
    reordered = loop.step((x[149::-1].astype(np.float32), y[149::-1]))
    assert (reordered.status, reordered.new_samples, loop.state) == ("waiting", 50, (2, 2))
    assert loop.step((x, y), metric="min:loss").status == "promoted"
    assert loop.state == (3, 3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"hyperparameters": {"learning_rate": -0.5}, "metric": "min:loss"},
        {"hyperparameters": {"learning_rate": 0}},
        {"hyperparameters": {"learning_rate": np.inf}, "metric": "min:loss"},
        {"min_gain": 1},
    ],
    ids=["worse", "equal", "diverged", "too little"],
)
def test_a_candidate_that_is_not_better_is_kept_but_not_promoted(loop, options):
    assert loop.step(drifted(100), **options).status == "rejected"
    assert loop.step(drifted(100), **options).status == "waiting"
    assert loop.state == (1, 2)


def test_old_rows_are_mixed_in_and_held_out_rows_are_not(loop):
    seen = {"train": set(), "evaluate": set()}

    class Watched(Softmax):
        def train(self, train_data, valid_data=None):
            seen["train"] |= set(train_data.x[:, 0])

        def evaluate(self, data):
            seen["evaluate"] |= set(data.x[:, 0])
            return super().evaluate(data)

    new, old = drifted(100), drifted(30, seed=1)
    loop.step(new, old_data=old, estimator=Watched)
    assert 10 < len(seen["evaluate"]) < 30
    assert seen["evaluate"] < set(new[0][:, 0])
    assert seen["train"] == {*new[0][:, 0], *old[0][:, 0]} - seen["evaluate"]


def test_old_rows_do_not_come_last(loop):
    order = []

    class Watched(Softmax):
        def train(self, train_data, valid_data=None):
            order.extend(train_data.x[:, 0])

    old = drifted(30, seed=1)
    loop.step(drifted(100), old_data=old, estimator=Watched)
    assert set(order[:50]) & set(old[0][:, 0])


def test_what_is_judged_is_what_was_stored(loop):
    class Forgetful(Softmax):
        def get_weights(self):
            return [np.eye(2)]

    assert loop.step(drifted(100), estimator=Forgetful).status == "rejected"


def test_each_alias_counts_its_own_rows(loop):
    loop.store.promote("m@1", alias="canary")
    assert loop.step(drifted(100), model="m@canary").status == "promoted"
    outcome = loop.step(drifted(100))
    assert (outcome.status, outcome.candidate) == ("promoted", 3)


def test_held_out_rows_are_not_trained_on_as_old_ones(loop):
    trained = set()

    class Watched(Softmax):
        def train(self, train_data, valid_data=None):
            trained.update(train_data.x[:, 0])

    loop.step(drifted(100), old_data=drifted(100), estimator=Watched)
    assert 70 < len(trained) < 90


def test_validation_rows_are_not_trained_on_wherever_they_are_filed(loop):
    trained = []

    class Watched(Softmax):
        def train(self, train_data, valid_data=None):
            trained.extend(map(tuple, train_data.x))

    new, old = drifted(100), drifted(30, seed=1)
    valid = [
        np.concatenate([ours[:20], theirs[:10]]) for ours, theirs in zip(new, old, strict=True)
    ]
    loop.step(new, old_data=old, valid_data=tuple(valid), estimator=Watched)
    assert set(trained) == set(map(tuple, [*new[0][20:], *old[0][10:]]))


def test_a_plain_name_skips_a_rejected_candidate(loop):
    x, y = drifted(100)
    assert loop.step((x, y), valid_data=(2 * x, 1 - y)).status == "rejected"
    assert [loop.store.resolve(name).number for name in ("m", "m@latest")] == [1, 2]
    assert loop.step((x, y), min_samples=0).status == "promoted"
    assert loop.store.resolve("m").number == 3


@pytest.mark.parametrize("fault", ["weights", "loss"])
def test_a_diverged_candidate_is_not_promoted_for_its_accuracy(loop, fault):
    class Diverging(Softmax):
        def train(self, train_data, valid_data=None):
            self.weight = np.full((2, 2), np.nan if fault == "weights" else 0.0)

        def evaluate(self, data):
            accuracy = np.mean(self.predict(data.x).argmax(axis=1) == data.y)
            return {"accuracy": accuracy, "loss": 1 if self.weight.any() else np.inf}

    outcome = loop.step(drifted(100), estimator=Diverging)
    assert outcome.candidate_metrics["accuracy"] > outcome.base_metrics["accuracy"]
    assert outcome.status == "rejected"


@pytest.mark.slow
def test_a_step_that_is_killed_anywhere_ends_the_same_when_repeated(start, tmp_path):
    calm = Loop(tmp_path / "calm")
    shutil.copytree(calm.location, tmp_path / "models")
    calm.step(drifted(100))
    np.savez(tmp_path / "new.npz", **dict(zip("xy", drifted(100), strict=True)))
    start(sys.executable, "-m", "tests.incremental.killed_steps", tmp_path, cwd=ROOT).wait()
    states = set()
    for folder in tmp_path.glob("killed-*"):
        store = ModelStore(folder)
        states.add((store.aliases("m")["production"], len(store.versions("m"))))
        retrain("m@production", drifted(100), models=folder, estimator=Softmax)
        assert store.resolve("m@production").digest == calm.store.resolve("m@2").digest
        assert len(store.versions("m")) == 2
    # Before the commit, between it and the promotion, and after both.
    assert states == {(1, 1), (1, 2), (2, 2)}


def test_a_step_of_a_newer_release_is_not_guessed_at(loop):
    loop.store.put("m", Softmax(), origin={"retrained_for": "production", "format_version": 2})
    with pytest.raises(InputError, match="Upgrade"):
        loop.step(drifted(100))


def test_a_person_who_moves_the_alias_has_the_last_word(loop):
    loop.step(drifted(100))
    loop.store.rollback("m")
    assert (loop.step(drifted(100)).status, loop.state) == ("waiting", (1, 2))

    class Interrupted(Softmax):
        def train(self, train_data, valid_data=None):
            loop.store.put("m", Softmax(2 * np.eye(2)), alias="production")
            super().train(train_data)

    assert loop.step(drifted(200), estimator=Interrupted).status == "overtaken"
    assert (loop.step(drifted(200)).status, loop.state) == ("waiting", (3, 4))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"model": "m@1"}, InputError, "Write NAME@ALIAS"),
        ({"model": "m@canary"}, InputError, "no m@canary"),
        ({"metric": "accuracy"}, InputError, "and its direction"),
        ({"metric": "max:f1"}, InputError, "only: accuracy, loss"),
        ({"hyperparameters": {"epoch": 2}}, InputError, "does not take epoch"),
        ({"hyperparameters": {"epochs": "two"}}, EstimatorError, "TypeError in train"),
        ({"valid_data": drifted(100)}, InputError, "is the new data"),
        ({"old_data": (np.zeros((5, 3)), np.zeros(5))}, InputError, "one shape"),
        ({"old_data": (np.zeros((5, 2)), None)}, InputError, "no labels"),
        ({"old_data": "absent.npz"}, InputError, "absent.npz"),
    ],
)
def test_bad_input_uses_up_no_samples(loop, options, kind, message):
    with pytest.raises(kind, match=message):
        loop.step(drifted(100), **options)
    assert loop.step(drifted(100)).candidate == 2


def test_a_table_is_read_as_in_the_job_that_made_the_model(loop, tmp_path):
    schema = Schema(columns=("a", "b"), classes=("no", "yes"), mean=(100, 0), deviation=(10, 1))
    loop.store.put("m", Softmax(), schema=schema, alias="production")
    x, y = drifted(100)
    rows = [f"{b},{schema.classes[c]},{100 + 10 * a}\n" for (a, b), c in zip(x, y, strict=True)]
    (tmp_path / "new.csv").write_text("b,answer,a\n" + "".join(rows))
    assert loop.step(tmp_path / "new.csv", reading={"label": "answer"}).status == "promoted"
    model = loop.store.get("m@production", estimator=Softmax)
    assert np.mean(model.predict(x * [10, 1] + [100, 0]).argmax(axis=1) == y) > 0.9


def test_an_id_is_left_out_and_text_that_looks_like_numbers_stays_text(loop, tmp_path):
    schema = Schema(columns=("zip",), classes=("1", "2"), categories={"zip": ("007", "010")})
    loop.store.put("m", Softmax(), schema=schema, alias="production")
    rows = [f"p{n},{('007,2', '010,1')[n % 2]}\n" for n in range(100)]
    (tmp_path / "new.csv").write_text("patient,zip,stage\n" + "".join(rows))
    held_out = np.array([["007"], ["010"]]), ["2", "1"]
    outcome = loop.step(tmp_path / "new.csv", valid_data=held_out, reading={"label": "stage"})
    assert (outcome.base_metrics["accuracy"], outcome.candidate_metrics["accuracy"]) == (0, 1)


def test_text_is_not_given_numbers_that_depend_on_the_file(loop, tmp_path):
    rows = [f"{('left', 'right')[n % 2]},{n % 60},{n % 2}\n" for n in range(100)]
    (tmp_path / "new.csv").write_text("arm,age,y\n" + "".join(rows))
    with pytest.raises(InputError, match="text in 'arm'"):
        loop.step(tmp_path / "new.csv", reading={"label": "y"})


@pytest.mark.parametrize("other", ["old_data", "valid_data"])
def test_without_a_schema_all_tables_need_one_order_of_columns(loop, tmp_path, other):
    rows = "".join(f"{a},{b},{int(a > b)}\n" for a, b in drifted(100)[0])
    (tmp_path / "new.csv").write_text("a,b,y\n" + rows)
    (tmp_path / "other.csv").write_text("b,a,y\n" + rows)
    with pytest.raises(InputError, match="columns 'a', 'b', and another 'b', 'a'"):
        loop.step(tmp_path / "new.csv", reading={"label": "y"}, **{other: tmp_path / "other.csv"})


def test_hard_rows_of_a_table_with_text_come_back_as_training_data(loop, tmp_path):
    schema = Schema(columns=("arm",), classes=("no", "yes"), categories={"arm": ("left", "right")})
    loop.store.put("m", Softmax(), schema=schema, alias="production")
    with HardExamples(tmp_path / "hard.db") as kept:
        model = loop.store.get("m@production", estimator=Softmax)
        edge = JointInference(model, miner=lambda outputs: outputs[:, 0] < 1, on_hard=kept.add)
        edge.predict({"arm": ["left", "right"] * 50})
        kept.take(tmp_path / "hard.npz")
    x = np.load(tmp_path / "hard.npz")["x"]
    np.savez(tmp_path / "new.npz", x=x, y=np.where(x[:, 0] == "left", "yes", "no"))
    outcome = loop.step(tmp_path / "new.npz", valid_data=(x[:2], ["yes", "no"]))
    assert (outcome.base_metrics["accuracy"], outcome.candidate_metrics["accuracy"]) == (0, 1)


def test_folders_of_images_are_read_in_the_models_size_and_range(loop, location):
    seen = []

    class Watched(Softmax):
        def train(self, train_data, valid_data=None):
            seen.extend(train_data.x.tolist())

        def evaluate(self, data):
            return {"accuracy": 0}

        def predict(self, data):
            return np.full((len(data), 2), 0.5)

    schema = Schema(classes=("dark", "light"), images=ImageFormat((1, 2, 1), (0, 255)))
    loop.store.put("m", Softmax(), schema=schema, alias="production")
    for key, grey in {"new/dark/a.png": 10, "valid/light/b.png": 200}.items():
        Image.new("L", (4, 4), grey).save(image := io.BytesIO(), "PNG")
        open_store(location).put(key, [image.getvalue()])
    loop.step(f"{location}/new", valid_data=f"{location}/valid", estimator=Watched, min_samples=1)
    assert seen == [[[[10], [10]]]]


def test_data_that_would_be_passed_over_is_refused(loop, tmp_path):
    for name in ("new/2031", "old"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("new/a.npz", "new/2031/b.npz"):
        np.savez(tmp_path / name, **dict(zip("xy", drifted(100), strict=True)))
    with pytest.raises(InputError, match="the folder '2031', which would not be read"):
        loop.step(tmp_path / "new")
    (tmp_path / "new/2031").rename(tmp_path / "new/.2031")
    with pytest.raises(InputError, match="old data has no rows"):
        loop.step(tmp_path / "new", old_data=tmp_path / "old")
    assert loop.step(tmp_path / "new").new_samples == 100


def test_the_command_watches_a_folder(loop, tmp_path, capsys):
    folder = tmp_path / "labelled"
    folder.mkdir()
    (folder / ".being-copied.npz").write_bytes(b"PK")
    flags = f"--model m@production --models {loop.location} --new-data {folder} --param epochs=40"
    step = ["incremental", *flags.split(), "--estimator", f"{linear_models.__file__}:Softmax"]
    for seed in range(2):
        assert run(step) == 0
        said = capsys.readouterr().out
        assert f"there are {60 * seed} new samples, of the 100" in said
        assert "--min-samples 0" in said
        x, y = drifted(60, seed)
        np.savez(folder / f"{seed}.npz", x=x, y=y)
    assert run([*step, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["status"] == "promoted"
