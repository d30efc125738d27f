import numpy as np
import pytest

from sedna_like.backend.selection import select_backend
from sedna_like.data import Schema
from sedna_like.errors import InputError
from tests.support.jobs import finish
from tests.support.keras_models import X, Y, same

pytestmark = pytest.mark.slow


def estimator_of(layers, optimizer="adam", **attributes):
    import keras

    from sedna_like import KerasEstimator

    def build(self):
        model = keras.Sequential([keras.Input((4,)), *layers()])
        model.compile(optimizer, "mse")
        return model

    return type("Custom", (KerasEstimator,), {"build": build, **attributes})


@pytest.fixture
def noisy(keras):
    layers = keras.layers
    return lambda: [
        layers.Dense(8),
        layers.BatchNormalization(),
        layers.Dropout(0.5),
        layers.Dense(1),
    ]


def trained(estimator, base, seed):
    estimator.set_weights(base)
    estimator.train((X, Y), epochs=2, batch_size=16, seed=seed)
    return estimator.get_weights()


def test_full_batch_federation_equals_training_on_the_pooled_data(job, keras):
    recipe = estimator_of(lambda: [keras.layers.Dense(5, "tanh"), keras.layers.Dense(1)], "sgd")
    last = finish(
        job.aggregator(rounds=5),
        job.worker("a", recipe, (X[:13], Y[:13]), batch_size=50),
        job.worker("b", recipe, (X[13:], Y[13:]), batch_size=50),
    )
    pooled = recipe().model
    pooled.set_weights(job.checkpoints.load(0).weights)
    pooled.fit(X, Y, batch_size=50, epochs=5, verbose=0)
    assert not same(last.weights, job.checkpoints.load(0).weights)
    for federated, expected in zip(last.weights, pooled.get_weights(), strict=True):
        np.testing.assert_allclose(federated, expected, atol=1e-6)


def test_batched_datasets_are_weighted_by_rows(job, keras, tmp_path):
    import tensorflow as tf

    recipe = estimator_of(lambda: [keras.layers.Dense(1)])
    small = tf.data.Dataset.from_tensor_slices((X[:13], Y[:13])).batch(2)
    large = tf.data.Dataset.from_tensor_slices((X[13:], Y[13:])).batch(20)
    output = tmp_path / "final.keras"
    last = finish(
        job.aggregator(rounds=1),
        job.worker("a", recipe, small, small, settings={"output": output}),
        job.worker("b", recipe, large, large),
    )
    assert last.workers == {"a": 13, "b": 37}
    saved = keras.models.load_model(output)
    assert same(saved.get_weights(), last.weights)
    assert last.eval_metrics["loss"] == pytest.approx(saved.evaluate(X, Y, verbose=0), rel=1e-5)


def test_a_round_depends_only_on_the_base_the_data_and_the_seed(noisy):
    used, fresh = estimator_of(noisy)(), estimator_of(noisy)()
    base = used.get_weights()
    other_seed = trained(used, base, seed=1)
    assert same(trained(used, base, seed=2), trained(fresh, base, seed=2))
    assert not same(other_seed, fresh.get_weights())


def test_keep_optimizer_carries_it_over(noisy):
    estimator = estimator_of(noisy, keep_optimizer=True)()
    for _ in range(2):
        trained(estimator, estimator.get_weights(), seed=1)
    assert int(estimator.model.optimizer.iterations) == 16


def test_every_epoch_is_reshuffled_and_nothing_is_retraced(keras):
    import tensorflow as tf

    seen, traces = [], []

    class Spy(keras.layers.Layer):
        def call(self, x, training=False):
            if training:
                traces.append(1)
                tf.numpy_function(lambda batch: seen.extend(batch[:, 0]), [x], [])
            return x

    estimator = estimator_of(lambda: [Spy(), keras.layers.Dense(1)])()
    estimator.train((X, Y), epochs=2, batch_size=16, seed=1)
    traced = len(traces)
    estimator.train((X[:47], Y[:47]), batch_size=9, seed=2)
    assert len(traces) == traced
    assert sorted(seen[:50]) == sorted(seen[50:100]) == sorted(X[:, 0])
    assert seen[:50] != seen[50:100]


def test_roles_come_from_the_model(noisy):
    estimator = estimator_of(noisy)()
    estimator.model.layers[0].trainable = False
    kinds = ["frozen", "trainable", "statistic", "trainable"]
    assert estimator.weight_roles() == [kind for kind in kinds for _ in range(2)]
    estimator.model.layers[1].trainable = False
    assert estimator.weight_roles() == ["frozen"] * 6 + ["trainable"] * 2


def test_a_layer_that_always_samples_is_evaluated_alike_every_time(keras):
    class AlwaysDropping(keras.layers.Dropout):
        def call(self, x):
            return super().call(x, training=True)

    estimator = estimator_of(lambda: [AlwaysDropping(0.5), keras.layers.Dense(1)])()
    assert estimator.evaluate((X, Y)) == estimator.evaluate((X, Y))


def test_a_compiled_model_without_an_input_shape_is_an_estimator(job, keras):
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    last = finish(job.aggregator(workers=1), job.worker("a", model, (X, Y)))
    assert same(model.get_weights(), last.weights)


def test_the_first_weights_follow_from_the_seed(noisy):
    def first_weights(seed):
        backend = select_backend(estimator_of(noisy), None, Schema())
        backend.build(seed=seed)
        return backend.get_weights()

    assert same(first_weights(1), first_weights(1))
    assert not same(first_weights(1), first_weights(2))


def test_an_uncompiled_model_is_explained(keras):
    with pytest.raises(InputError, match=r"model\.compile"):
        select_backend(keras.Sequential([keras.layers.Dense(1)]), None, Schema()).build(data=(X, Y))
