import itertools
import json

import numpy as np
import pytest

from sedna_like.cli.app import run
from sedna_like.data import Schema
from sedna_like.errors import EstimatorError, InputError
from sedna_like.incremental import retrain
from sedna_like.models import ModelStore
from sedna_like.storage.folder import FolderStore
from tests.support import linear_models
from tests.support.linear_models import Softmax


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


def test_a_step_that_dies_after_any_write_ends_the_same_when_repeated(tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    def dying(write):
        def write_and_die(*arguments):
            written = write(*arguments)
            if next(writes) == last:
                raise Killed
            return written

        return write_and_die

    digests = set()
    for last in itertools.count():  # noqa: B007
        loop, writes = Loop(tmp_path / str(len(list(tmp_path.iterdir())))), itertools.count()
        with monkeypatch.context() as patch:
            for name in ("put", "create"):
                patch.setattr(FolderStore, name, dying(getattr(FolderStore, name)))
            try:
                loop.step(drifted(100))
                break
            except Killed:
                pass
        loop.step(drifted(100))
        assert loop.state == (2, 2)
        digests.add(loop.store.resolve("m@2").digest)
    assert last >= 4
    assert digests == {loop.store.resolve("m@2").digest}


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


def test_the_command_watches_a_folder(loop, tmp_path, capsys):
    folder = tmp_path / "labelled"
    folder.mkdir()
    (folder / ".being-copied.npz").write_bytes(b"PK")
    flags = f"--model m@production --models {loop.location} --new-data {folder} --param epochs=40"
    step = ["incremental", *flags.split(), "--estimator", f"{linear_models.__file__}:Softmax"]
    for seed in range(2):
        assert run(step) == 0
        assert f"there are {60 * seed} new samples, of the 100" in capsys.readouterr().out
        x, y = drifted(60, seed)
        np.savez(folder / f"{seed}.npz", x=x, y=y)
    assert run([*step, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["status"] == "promoted"
