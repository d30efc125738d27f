import json
import logging
import re
import sys
import threading
from dataclasses import dataclass
from datetime import date
from functools import partial

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from sedna_like import Aggregator, Checkpoints, simulate
from sedna_like.data import DataSource, load
from sedna_like.errors import InputError, JobError
from sedna_like.simulation.fingerprint import fingerprint
from sedna_like.simulation.workers import workers_of
from tests.support.jobs import Adder, rows
from tests.support.processes import ROOT

logger = logging.getLogger(__name__)
RATE = 1


class Stepping(Adder):
    def __init__(self, step=1):
        super().__init__()
        self.step = step

    def train(self, data, factor=1):
        logger.debug("Training.")
        self.weights[0] += self.step * factor * RATE


@pytest.fixture
def run(tmp_path):
    given = {"estimator": Stepping, "train_data": [rows(3), rows(4)], "rounds": 2}
    return partial(simulate, job="job", store=tmp_path / "store", **given)


def digests(estimator=Adder, data=None):
    return fingerprint(Aggregator(job="job"), workers_of(estimator, [data], None, None), {})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"train_data": [rows(3), rows(4, 0.5)]}, "the training data"),
        ({"train_data": {"a": rows(3), "b": rows(4)}}, "the training data"),
        ({"valid_data": rows(3)}, "the validation data"),
        ({"estimator": Adder}, "the estimator"),
        ({"estimator": partial(Stepping, 2)}, "the estimator"),
        ({"hyperparameters": {"factor": 2}}, "hyperparameters"),
        ({"seed": 1}, "seed"),
        ({"sample_size": 1, "rounds": 3}, "sample_size"),
        ({"worker_settings": {"min_count": 2}}, "min_count"),
    ],
)
def test_a_used_name_is_refused_for_other_inputs(run, change, named):
    run()
    with pytest.raises(InputError, match=f"differs from this one in: {named}. Give another job"):
        run(**change)
    assert run(rounds=3, keep_last=1, after_round=print).weights[0].tolist() == [3] * 3


def test_a_later_round_is_not_returned_for_fewer_rounds(run):
    run()
    with pytest.raises(InputError, match="trained 2 rounds already, but rounds is 1"):
        run(rounds=1)


def test_a_job_that_trained_nothing_starts_afresh(run, tmp_path):
    with pytest.raises(JobError):
        run(estimator=partial(Stepping, "a mistake"))
    assert Checkpoints(tmp_path / "store", "job").rounds() == [0]
    assert run(estimator=partial(Adder, [np.full(2, 5.0)])).weights[0].tolist() == [7, 7]


def test_a_job_without_a_fingerprint_resumes_but_never_passes_for_new(run, tmp_path, caplog):
    run()
    for file in (tmp_path / "store/job/rounds").iterdir():
        manifest = json.loads(file.read_text())
        del manifest["simulation_inputs"]
        file.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"no record of its data and estimator\. It is finished"):
        run()
    assert run(rounds=3).weights[0].tolist() == [3] * 3
    assert "It goes on from its round 2" in caplog.text


def test_code_counts_with_its_globals_closures_and_attributes(monkeypatch):
    def closing_over(step):
        return lambda: Stepping(step)

    estimators = [Stepping, Stepping(1), Stepping(2), closing_over(1), closing_over(2)]
    before = [digests(each)["the estimator"] for each in estimators]
    assert len(set(before)) == len(before)
    assert digests(Stepping(1)) == digests(Stepping(1))
    monkeypatch.setitem(globals(), "RATE", 2)
    assert digests(Stepping)["the estimator"] != before[0]
    monkeypatch.undo()
    monkeypatch.setattr(Adder, "get_weights", lambda self: [])
    assert digests(Stepping)["the estimator"] != before[0]


@dataclass(slots=True)
class Slotted:
    step: int


def holding(decorator, step):
    return type("Model", (Adder,), {"step": decorator(lambda *_: step)})


@pytest.mark.parametrize(
    "make",
    [
        lambda n: Stepping((np.sin, np.tanh)[n]),
        lambda n: Stepping(re.compile("a" * n)),
        lambda n: Stepping(Slotted(n)),
        lambda n: Stepping([n, threading.Lock(), logger]),
        partial(holding, staticmethod),
        partial(holding, classmethod),
        partial(holding, property),
    ],
)
def test_whatever_an_estimator_holds_counts(make):
    assert digests(make(0)) == digests(make(0)) != digests(make(1))


def drawing(seed):
    estimator = Stepping()
    estimator.random = np.random.default_rng(seed)
    return estimator


def test_a_job_that_stopped_early_counts_as_finished(run):
    early = partial(run, valid_data=rows(3), rounds=9, best_metric="min:level", patience=1)
    assert early(estimator=drawing(1)).round < 9
    with pytest.raises(InputError, match="It is finished"):
        early(estimator=drawing(2))


def test_another_random_generator_may_extend_a_job_but_not_take_its_result(run):
    run(estimator=drawing(1))
    assert run(estimator=drawing(1)).round == 2
    with pytest.raises(InputError, match="random generators"):
        run(estimator=drawing(2))
    assert run(estimator=drawing(None), rounds=3).round == 3


def test_a_file_counts_with_its_neighbours_but_not_its_comments(tmp_path):
    def after_writing(name, text):
        (tmp_path / name).write_text(text)
        return digests(f"{tmp_path}/model.py:Model")

    after_writing("layers.py", "WIDTH = 8")
    first = after_writing("model.py", "import not_installed, layers")
    assert after_writing("model.py", "import not_installed, layers  # a comment") == first
    assert after_writing("layers.py", "WIDTH = 9") != first
    (tmp_path / "nets").mkdir()
    after_writing("nets/small.py", "from . import sizes")
    after_writing("model.py", "from nets import small")
    assert after_writing("nets/sizes.py", "WIDTH = 8") != after_writing(
        "nets/sizes.py", "WIDTH = 9"
    )


@pytest.mark.parametrize(
    "data",
    [
        lambda n: (np.full((3, 2), n, "f4").T, None),
        lambda n: (pd.DataFrame({"arm": ["left", str(n)]}), pd.Series([0, 1])),
        lambda n: (pd.DataFrame({"age": [1, 2]}), pd.Series([0, n])),
        lambda n: DataSource(np.zeros((1, 1)), columns=("arm",), categories={"arm": (str(n),)}),
        lambda n: [{"text": "a" * n}],
        lambda n: [date(2020, 1, n)],
    ],
)
def test_data_counts_by_its_content(data):
    assert digests(data=data(1)) == digests(data=data(1)) != digests(data=data(2))


def test_data_that_cannot_be_read_twice_never_counts_as_the_same():
    assert digests(data=iter([1])) != digests(data=iter([2]))

    class Unreadable(dict):
        def items(self):
            raise OSError("the connection is closed")

    assert digests(data=Unreadable()) != digests(data=Unreadable())


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"strategy": "fedavg"}, {"strategy": "median"}),
        ({"initial_model": [np.zeros(3, "f4")]}, {"initial_model": [np.ones(3, "f4")]}),
    ],
)
def test_a_finished_job_is_not_returned_for_another_strategy_or_start(run, first, second):
    run(**first)
    with pytest.raises(InputError, match=r"not Median|another model than initial_model"):
        run(**second)


def test_files_count_by_their_content(tmp_path):
    (tmp_path / "cats").mkdir()
    found = []
    for shade in (1, 1, 2):
        Image.new("L", (2, 2), shade).save(file := tmp_path / "cats/a.png")
        found.append(
            (
                digests(data=load(tmp_path, image_size=(2, 2))),
                *(digests(data=x) for x in (file, tmp_path)),
            )
        )
    for first, same, other in zip(*found, strict=True):
        assert first == same != other


IN_A_NEW_PROCESS = """
import keras, numpy as np, tensorflow as tf, torch
from tests.simulation.test_fingerprint import Stepping, digests

class Holder(Stepping):
    def __init__(self, model): self.model = model

def dense(width):
    inputs = keras.Input((2,))
    model = keras.Model(inputs, keras.layers.Dense(width)(inputs))
    model.compile("sgd", "mse")
    return Holder(model)

def batches(value):
    return tf.data.Dataset.from_tensor_slices(np.full((4, 2), value)).shuffle(4).batch(2)

def mapped(value):
    return batches(1).map(lambda rows: rows * value).prefetch(1)

def loader(value):
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.full((4, 2), value)))

def linear(width):
    return Holder(torch.nn.Linear(2, width))

for make in (dense, linear, lambda width: dense(width).model, lambda width: linear(width).model):
    first, again, wider = (digests(make(width)) for width in (3, 3, 4))
    assert first["the estimator"] == again["the estimator"] != wider["the estimator"]
    assert first != again
    print("digest", first["the estimator"])
for make in (batches, mapped, loader):
    assert digests(data=make(1)) == digests(data=make(1)) != digests(data=make(2)), make
    print("digest", digests(data=make(1)))
"""


@pytest.mark.slow
def test_models_and_data_sets_of_the_frameworks_give_the_same_digests_in_each_process(start):
    def printed():
        process = start(sys.executable, "-c", IN_A_NEW_PROCESS, env={"PYTHONPATH": str(ROOT)})
        return [line for line in process.wait().splitlines() if line.startswith("digest")]

    first = printed()
    assert (len(first), printed()) == (7, first)
