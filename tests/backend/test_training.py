"""KerasEstimator's own loop: it gives what fit gives, and one call leaves nothing to the next."""

import numpy as np
import pandas as pd
import pytest

from sedna_like import backend as backends
from sedna_like.data import DataSource, Schema
from sedna_like.errors import EstimatorError, InputError, blamed_on, printable
from tests.support.keras_models import (
    X,
    Y,
    estimator_class,
    estimator_for,
    noisy,
    same,
    warnings_in,
)

pytestmark = pytest.mark.slow


def one_weight(keras, optimizer, kind=None, **options):
    """y = w * x from w = 1. On x = 1, y = 0 the squared error's gradient is 2 * w."""
    layers = [keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")]
    model = (kind or keras.Sequential)(layers)
    model.compile(optimizer, "mse", **options)
    return estimator_for(model)


def weight_after(estimator, start=1.0, **hyperparameters):
    estimator.set_weights([np.full((1, 1), start, np.float32)])
    estimator.train((np.ones((2, 1)), np.zeros((2, 1))), batch_size=1, **hyperparameters)
    return estimator.get_weights()[0].item()


@pytest.mark.parametrize("options", [{}, {"use_ema": True, "ema_momentum": 0.5}])
def test_the_result_is_that_of_fit(keras, options):
    def build():
        layers = keras.layers
        model = keras.Sequential(
            [keras.Input((4,)), layers.Dense(8), layers.BatchNormalization(), layers.Dense(1)]
        )
        model.compile(keras.optimizers.Adam(**options), "mse", metrics=["mae"])
        return model

    ours, by_hand = estimator_for(build()), build()
    by_hand.set_weights(ours.get_weights())
    metrics = ours.train((X, Y), epochs=3, batch_size=16, shuffle=False)
    history = by_hand.fit(X, Y, epochs=3, batch_size=16, shuffle=False, verbose=0).history
    for weight, expected in zip(ours.get_weights(), by_hand.get_weights(), strict=True):
        np.testing.assert_array_equal(weight, expected)
    assert metrics == {"loss": history["loss"][-1], "mae": history["mae"][-1], "num_samples": 50}


@pytest.mark.parametrize("kind", ["plain", "loss scaling", "eager"])
def test_the_proximal_term_pulls_towards_the_start_of_the_call(keras, kind):
    optimizer = keras.optimizers.SGD(0.25)
    if kind == "loss scaling":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    estimator = one_weight(keras, optimizer, run_eagerly=kind == "eager")
    # 1 -> 0.5 -> 0.5 - 0.25 * (2 * 0.5 + mu * (0.5 - 1))
    assert weight_after(estimator, proximal_mu=1) == 0.375
    assert weight_after(estimator, proximal_mu=2) == 0.5
    assert weight_after(estimator, start=2, proximal_mu=1) == 0.75
    assert weight_after(estimator, proximal_mu=0) == 0.25


def test_a_custom_step_gets_the_proximal_term_and_is_not_retraced_for_it(keras):
    import tensorflow as tf

    traces = []

    class Custom(keras.Sequential):
        def train_step(self, batch):
            traces.append(1)
            with tf.GradientTape() as tape:
                error = tf.reduce_mean((self(batch[0]) - batch[1]) ** 2)
            self.optimizer.apply(tape.gradient(error, self.trainable_weights))
            return {"error": error}

    estimator = one_weight(keras, keras.optimizers.SGD(0.25), Custom)
    assert weight_after(estimator, proximal_mu=1) == 0.375
    traced = len(traces)
    assert weight_after(estimator, proximal_mu=2) == 0.5
    assert len(traces) == traced
    assert estimator.train((np.ones((1, 1)),) * 2, proximal_mu=1)["error"] == 0.25


@pytest.mark.parametrize("keep_optimizer", [False, True])
def test_a_call_leaves_nothing_to_the_next(keep_optimizer):
    estimator = estimator_for(noisy(), keep_optimizer=keep_optimizer)
    base, state = estimator.get_weights(), estimator.get_state()

    def round_of(rows, **hyperparameters):
        estimator.set_weights(base)
        metrics = estimator.train((X[:rows], Y[:rows]), epochs=2, **hyperparameters)
        return metrics, estimator.get_weights()

    metrics, weights = round_of(50, batch_size=8, seed=1)
    round_of(23, batch_size=5, seed=2, learning_rate=0.5, proximal_mu=3)
    assert float(estimator.model.optimizer.learning_rate) == pytest.approx(0.001)
    if keep_optimizer:
        estimator.set_state(state)
    again = round_of(50, batch_size=8, seed=1, proximal_mu=0.0)
    assert metrics == again[0]
    assert same(weights, again[1])


def test_freezing_or_compiling_again_takes_effect(keras):
    estimator = one_weight(keras, keras.optimizers.SGD(0.25))
    assert weight_after(estimator) == 0.25
    estimator.model.compile(keras.optimizers.SGD(0.5), "mse")
    assert weight_after(estimator) == 0
    estimator.model.layers[0].trainable = False
    with pytest.warns(UserWarning, match="trainable"):
        assert weight_after(estimator) == 1


def test_rows_that_are_read_on_demand_are_never_loaded_whole():
    taken = []

    class Lazy:
        shape, dtype = X.shape, X.dtype

        def __getitem__(self, rows):
            taken.append(len(X[rows]))
            return X[rows]

    estimator = estimator_for(noisy())
    predicted = estimator.predict(DataSource(Lazy()), batch_size=16)
    assert taken == [16, 16, 16, 2]
    np.testing.assert_allclose(predicted, estimator.model(X), atol=1e-5)
    assert estimator.evaluate((Lazy(), Y)) == estimator.evaluate((X, Y))


def test_a_third_array_weighs_the_rows(keras):
    estimator = one_weight(keras, keras.optimizers.SGD(0.25))
    data = np.ones((2, 1)), np.zeros((2, 1)), np.array([0.5, 0.0])
    assert estimator.train(data, batch_size=1)["num_samples"] == 2
    assert estimator.get_weights()[0].item() == 0.75
    with pytest.raises(InputError, match="2, 2, 3 rows"):
        estimator.train((*data[:2], np.ones(3)))


def test_data_that_runs_dry_or_never_ends_is_refused(tf):
    estimator, endless = estimator_for(noisy()), tf.data.Dataset.from_tensors((X, Y)).repeat()
    for method in (estimator.train, estimator.evaluate):
        with pytest.raises(InputError, match="empty after one epoch"):
            method(batch for batch in [(X, Y)])
        with pytest.raises(InputError, match="for ever"):
            method(endless)
    assert estimator.evaluate(endless.take(2))["num_samples"] == 100


@pytest.mark.parametrize("data", [[X, Y], [X.tolist(), Y.tolist()], [[X, X], Y], [X, Y, Y]])
def test_a_pair_in_a_list_is_not_taken_for_two_batches(data):
    backend = backends.KerasBackend(noisy)
    for attempt in (lambda: backend.build(data=data), lambda: backend.evaluate(data)):
        with pytest.raises(InputError, match=r"\(x, y\), not \[x, y\]"):
            attempt()
    assert backend.evaluate([(X, Y), [X[:3], Y[:3]]])["num_samples"] == 53


def test_a_path_is_not_taken_for_data():
    with pytest.raises(InputError, match=r"path site\.csv.*data\.load"):
        backends.KerasBackend(estimator_class(lambda: 1 / 0)).build(data="site.csv")


def test_data_without_labels_is_refused_unless_the_model_needs_none(keras):
    with pytest.raises(InputError, match="--label"):
        backends.KerasBackend(noisy).build(data=DataSource(X))

    class Autoencoder(keras.Sequential):
        def train_step(self, batch):
            return super().train_step((batch[0], batch[0]))

    backend = backends.KerasBackend(one_weight(keras, "sgd", Autoencoder))
    backend.build(data=DataSource(Y))
    assert backend.train(DataSource(Y))["loss"] == 0


def test_sample_weights_may_be_a_list_or_none():
    estimator = estimator_for(noisy())
    loss = estimator.evaluate((X, Y), batch_size=50)["loss"]
    for data, factor in (((X, Y, [2.0] * 50), 2), ((X, Y, None), 1), ([(X, Y, None)], 1)):
        assert estimator.evaluate(data, batch_size=50)["loss"] == pytest.approx(factor * loss)


def test_a_pydataset_may_give_its_length_as_num_batches(keras):
    class Batches(keras.utils.PyDataset):
        num_batches = 3

        def __getitem__(self, index):
            return X[:4], Y[:4]

    estimator = estimator_for(noisy())
    assert estimator.train(Batches())["num_samples"] == 12
    Batches.num_batches = None
    with pytest.raises(InputError, match="for ever"):
        estimator.train(Batches())


def test_a_dataframe_may_have_booleans_beside_numbers():
    frame, estimator = pd.DataFrame(X, columns=[*"abcd"]), estimator_for(noisy())
    frame["d"] = frame["d"] > 0
    numbers = frame.to_numpy(np.float32)
    assert estimator.evaluate((frame, Y)) == estimator.evaluate((numbers, Y))
    assert same(estimator.predict(frame), estimator.predict(numbers))


def test_keras_on_another_framework_is_explained(keras, monkeypatch):
    estimator = estimator_for(noisy())
    monkeypatch.setattr(keras.config, "backend", lambda: "jax")
    with pytest.raises(InputError, match="KERAS_BACKEND=tensorflow"):
        estimator.train((X, Y))


def test_rows_in_nested_lists_are_predicted(keras):
    assert one_weight(keras, "sgd").predict([[2], [0.5]]).tolist() == [[2], [0.5]]


def test_no_rows_change_nothing(keras):
    estimator = one_weight(keras, keras.optimizers.SGD(use_ema=True))
    assert estimator.train((np.ones((0, 1)),) * 2) == {"num_samples": 0}
    assert estimator.get_weights()[0].item() == 1


@pytest.mark.parametrize(
    "wrong", [{"epochs": 0}, {"batch_size": "8"}, {"proximal_mu": -1}, {"learning_rate": 0.1}]
)
def test_a_bad_hyperparameter_is_named(keras, wrong):
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
    with pytest.raises(InputError, match=next(iter(wrong))):
        one_weight(keras, keras.optimizers.SGD(schedule)).train((X[:, :1], Y), **wrong)


def test_ctrl_c_gets_through_in_a_long_epoch(keras):
    import os
    import signal

    import tensorflow as tf

    steps = []

    def count():
        steps.append(1)
        if len(steps) == 100:
            os.kill(os.getpid(), signal.SIGINT)

    class Counter(keras.layers.Layer):
        def call(self, x):
            tf.numpy_function(count, [], [])
            return x

    model = keras.Sequential([keras.Input((1,)), Counter(), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            estimator_for(model).train((np.ones((200_000, 1)),) * 2, batch_size=1)
    finally:
        signal.signal(signal.SIGINT, before)
    assert 100 <= len(steps) < 20_000


@pytest.mark.parametrize("keep_optimizer", [False, True])
def test_a_schedule_goes_on_across_rounds(keras, tf, keep_optimizer):
    rates = keras.optimizers.schedules.PiecewiseConstantDecay([1, 2], [0.0, 0.125, 0.25])
    estimator = one_weight(keras, keras.optimizers.SGD(rates))
    estimator.keep_optimizer = keep_optimizer
    assert weight_after(estimator, round_number=1) == 1
    assert weight_after(estimator, round_number=2) == 0.75 * 0.5
    uncounted = tf.data.Dataset.from_tensors(([[1.0]], [[0.0]])).repeat(2).filter(lambda *_: True)
    estimator.train(uncounted, round_number=3)
    assert estimator.get_weights()[0].item() == 0.375 * 0.25
    assert estimator.model.optimizer._learning_rate is rates


def test_a_round_of_one_batch_takes_its_step_in_float16(keras):
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", dtype="mixed_float16")
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.25)), "mse")
    estimator, ones = estimator_for(model), np.ones((1, 1))
    # At the first scale, the gradient of 128 would overflow.
    estimator.train((ones, 65 * ones))
    assert estimator.get_weights()[0].item() == 33
    estimator.train(([[np.nan], [1.0]], [[0.0], [33.5]]), batch_size=1, shuffle=False)
    assert estimator.get_weights()[0].item() == 33.25


@pytest.mark.parametrize(
    ("options", "keep_optimizer", "weight"),
    [
        # One step with the mean gradient of both batches, which is 2.
        ({"gradient_accumulation_steps": 2}, False, 0.5),
        ({"gradient_accumulation_steps": 3}, False, 0.5),
        ({"gradient_accumulation_steps": 3}, True, 1),
        # The steps give 0.5 and then 0.25. An average that lags far behind is not used.
        ({"use_ema": True}, False, 0.25),
        ({"use_ema": True, "ema_momentum": 0.25}, False, 0.3125),
    ],
)
def test_a_short_round_loses_no_step(keras, options, keep_optimizer, weight):
    estimator = one_weight(keras, keras.optimizers.SGD(0.25, **options))
    estimator.keep_optimizer = keep_optimizer
    assert weight_after(estimator) == weight


def test_leftover_gradients_are_applied_with_the_rounds_rate_and_a_loss_scale(keras):
    inner = keras.optimizers.SGD(1.0, gradient_accumulation_steps=4)
    estimator = one_weight(keras, keras.optimizers.LossScaleOptimizer(inner))
    assert weight_after(estimator, learning_rate=0.25) == 0.5


def test_class_weights_are_those_of_fit(keras):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy")
    estimator, labels = estimator_for(model), np.arange(50) % 3
    estimator.schema = Schema(classes=("cat", "dog", "eel"))
    history = model.fit(X, labels, batch_size=50, class_weight={1: 9, 2: 0}, verbose=0).history

    def loss(data, class_weight):
        return estimator.train(data, batch_size=50, class_weight=class_weight)["loss"]

    expected = pytest.approx(history["loss"][0])
    assert loss((X, labels), {1: 9, 2: 0}) == expected
    assert loss([(X, labels)], {"1": 9, "eel": 0}) == expected
    assert loss((X, labels, labels != 2), {"dog": 9}) == expected
    model.compile(keras.optimizers.SGD(0.0), "categorical_crossentropy")
    assert loss((X, np.eye(3)[labels]), {1: 9, 2: 0}) == expected
    for wrong in ({"fox": 1}, {3: 1}, {0: -1}, [1, 9]):
        with pytest.raises(InputError, match="class_weight"):
            loss((X, labels), wrong)


def test_class_weights_weigh_the_pixels_of_a_mask(keras):
    model = keras.Sequential([keras.Input((2, 2, 1)), keras.layers.Dense(1, use_bias=False)])
    model.compile("sgd", "mae")
    data = np.zeros((1, 2, 2, 1)), np.array([[[0, 1], [1, 1]]])
    assert estimator_for(model).train(data, class_weight={1: 4})["loss"] == 3


@pytest.mark.parametrize("place", ["loss", "metric", "step"])
def test_targets_are_never_broadcast_against_the_outputs(keras, place):
    def error(target, output):
        return keras.ops.mean((keras.ops.cast(target, "float32") - output) ** 2)

    class Loss(keras.Loss):
        call = staticmethod(error)

    class Metric(keras.metrics.Mean):
        def update_state(self, target, output, sample_weight=None):
            super().update_state(error(target, output))

    class Step(keras.Sequential):
        def compute_loss(self, x, y, y_pred, *_, **__):
            return error(y, y_pred)

    model = (Step if place == "step" else keras.Sequential)([keras.layers.Dense(1)])
    metrics = [Metric()] if place == "metric" else None
    model.compile("sgd", Loss() if place == "loss" else error, metrics=metrics)
    with pytest.raises(InputError, match=r"shapes \(None,\) and \(None, 1\)"):
        estimator_for(model).train((X, Y[:, 0]))
    assert estimator_for(model).train((X, Y))["num_samples"] == 50


def test_a_loss_may_compare_every_row_with_every_other(keras):
    class Ranking(keras.Loss):
        def call(self, target, output):
            is_above = keras.ops.sign(target[:, None] - target)
            return keras.ops.mean(keras.ops.softplus(is_above * (output[:, 0] - output)))

    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", Ranking())
    assert estimator_for(model).train((X, Y[:, 0]))["num_samples"] == 50


@pytest.mark.parametrize(
    ("kind", "options", "rows", "others"),
    [
        ("IntegerLookup", {"output_mode": "count"}, [[1], [1], [2]], [[2], [2], [1]]),
        ("TextVectorization", {"output_mode": "tf_idf"}, ["b a a", "b a"], ["b a a", "a"]),
        ("Discretization", {"num_bins": 2}, [[1.0], [2.0], [3.0]], [[5.0], [6.0], [7.0]]),
        ("Normalization", {}, [[1.0], [2.0]], [[1.0], [3.0]]),
    ],
)
def test_an_adapted_layer_has_a_digest_of_what_it_learnt(keras, kind, options, rows, others):
    def methods(rows, **attributes):
        layer = getattr(keras.layers, kind)(**options)
        layer.adapt(np.array(rows))
        inputs = keras.Input((1,), dtype="string" if kind == "TextVectorization" else None)
        model = keras.Sequential([inputs, layer, keras.layers.Dense(1)])
        return backends.KerasBackend(estimator_for(model, **attributes)).methods

    first = methods(rows)
    assert first.adapted_layers() == list(first.layer_digests()) != []
    assert first.layer_digests() == methods(rows).layer_digests() != methods(others).layer_digests()
    if kind == "Normalization":
        assert methods(rows, local_layers=(kind,)).layer_digests() == {}


def test_a_vocabulary_that_was_given_is_compared_but_does_not_count_as_adapted(keras):
    layers = [keras.layers.IntegerLookup(vocabulary=[1]), keras.layers.Normalization()]
    methods = backends.KerasBackend(keras.Sequential([keras.Input((1,)), *layers])).methods
    assert (list(methods.layer_digests()), methods.adapted_layers()) == (["integer_lookup"], [])


@pytest.mark.parametrize("cause", ["tf.random", "shuffles itself"])
def test_what_a_job_cannot_repeat_draws_one_warning(keras, tf, caplog, cause):
    layers, data = keras.layers, (X, Y)
    layer = layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)), (4,))
    if cause == "shuffles itself":
        layer = layers.Identity()
        data = tf.data.Dataset.from_tensor_slices(data).shuffle(9, seed=1).batch(25)
    model = keras.Sequential([keras.Input((4,)), layer, layers.Dense(1)])
    model.compile("sgd", "mse")
    backend = backends.KerasBackend(model)
    backend.build(data=data)
    backend.train(data, epochs=2)
    assert [cause in text for text in warnings_in(caplog)] == [True]


def test_a_sparse_tensor_is_taken_row_by_row(keras, tf):
    estimator = one_weight(keras, "sgd")
    rows = np.array([[0], [2], [3]], np.float32)
    data = tf.sparse.from_dense(rows), rows - 1
    assert estimator.train(data, batch_size=2, learning_rate=0, seed=1)["loss"] == 1


def test_a_shortened_error_of_tensorflow_has_its_cause_and_no_labels(keras):
    model = keras.Sequential([keras.layers.Dense(3, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    with pytest.raises(EstimatorError) as raised, blamed_on("The estimator", "in train"):
        estimator_for(model).train((X, np.arange(50) % 3 + 1))
    assert "label value of 3 which is outside" in printable(str(raised.value), 200)
    assert "Label values" not in str(raised.value)
