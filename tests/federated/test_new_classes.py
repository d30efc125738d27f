"""A job that starts from a stored model, and has a class more."""

import numpy as np
import pytest

from sedna_like import Checkpoints, Estimator, simulate
from sedna_like.catalog.references import open_model
from sedna_like.data import DataSource, Schema
from sedna_like.errors import InputError
from sedna_like.models import ModelStore, export

EVERY_ROW = {"worker_settings": {"min_count": 1}}


class Head(Estimator):
    """A layer with an output for each class. Training changes nothing."""

    def get_weights(self):
        count = len(self.schema.classes)
        return getattr(self, "weights", None) or [np.ones((3, count)), np.ones(count), np.ones(2)]

    def set_weights(self, weights):
        self.weights = weights

    def train(self, data):
        return {"highest_label": data.y.max()}

    def predict(self, rows):
        return rows @ self.weights[0] + self.weights[1]


def labelled(*labels):
    return DataSource(np.eye(3)[: len(labels)], np.array(labels))


def test_old_classes_keep_their_numbers_and_weights(tmp_path):
    old = Head()
    old.set_weights([np.arange(6.0).reshape(3, 2), np.array([7.0, 8]), np.array([9.0, 9])])
    schema = Schema(classes=("dent", "ok"))
    ModelStore(tmp_path / "models").put("line", old, schema=schema, alias="production")
    options = {**EVERY_ROW, "store": tmp_path, "initial_model": tmp_path / "models/line@production"}
    sites = [labelled("ok", "burr"), labelled("dent")]
    for rounds in (1, 2):  # The second resumes it.
        last = simulate(Head, sites, job="more", rounds=rounds, **options)
    assert open_model(last).schema.classes == ("dent", "ok", "burr")
    assert [w.tolist() for w in last.weights] == [
        [[0, 1, 0], [2, 3, 0], [4, 5, 0]],
        [7, 8, 0],
        [9, 9],
    ]
    with pytest.raises(InputError, match="initial_model fits no worker's model"):
        simulate(Head, sites, job="reordered", classes=["burr", "dent", "ok"], **options)
    with pytest.raises(InputError, match="There is no line@staging"):
        simulate(
            Head, sites, job="typo", initial_model=tmp_path / "models/line@staging", **EVERY_ROW
        )


@pytest.mark.slow
def test_a_keras_file_goes_on_with_a_new_class(tmp_path):
    import keras

    from sedna_like import KerasEstimator

    class Network(KerasEstimator):
        def build(self):
            layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.1)]
            head = keras.layers.Dense(len(self.schema.classes), "softmax")
            model = keras.Sequential([keras.Input((3,)), *layers, head])
            model.compile("adam", "sparse_categorical_crossentropy")
            return model

    old = simulate(
        Network, [labelled("ok", "dent")], job="line", store=tmp_path, rounds=1, **EVERY_ROW
    )
    export(Network, job="line", store=tmp_path, models=tmp_path / "models")
    options = {
        **EVERY_ROW,
        "store": tmp_path,
        "rounds": 1,
        "initial_model": tmp_path / "models/line",
    }
    simulate(Network, [labelled("ok", "dent", "burr")], job="more", **options)
    start = Checkpoints(tmp_path, "more").load(0)
    assert open_model(start).schema.classes == ("dent", "ok", "burr")
    for before, after in zip(old.weights, start.weights, strict=True):
        assert (after[..., : before.shape[-1]] == before).all()
