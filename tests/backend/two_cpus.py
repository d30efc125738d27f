"""Distribution strategies on two logical CPUs. test_devices.py runs this in a new process."""

from contextlib import nullcontext
from itertools import cycle, product

import keras
import numpy as np
import pytest
import tensorflow as tf

from sedna_like.backend import KerasBackend, TFBackend
from tests.support.keras_models import X, Y, estimator_class, noisy, same

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
CPUS = ["/CPU:0", "/CPU:1"]
STRATEGIES = {
    "default": tf.distribute.get_strategy(),
    "one device": tf.distribute.OneDeviceStrategy(CPUS[1]),
    "mirrored": tf.distribute.MirroredStrategy(CPUS),
    "central": tf.distribute.experimental.CentralStorageStrategy(CPUS),
}


def sequential():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05, momentum=0.5), "mse", metrics=["mae"])
    return model


def functional():
    x = keras.Input((4,))
    return keras.Model(x, keras.layers.BatchNormalization()(keras.layers.Dense(2)(x)))


class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.dense = keras.layers.Dense(2)

    def call(self, x):
        return self.dense(x)


class Module(tf.Module):
    def __init__(self):
        self.kernel, self.bias = tf.Variable(tf.ones((4, 2))), tf.Variable(tf.zeros(2))

    def __call__(self, x):
        return x @ self.kernel + self.bias


@pytest.mark.parametrize("recipe", [sequential, functional, Subclassed, Module])
def test_predictions_agree_across_each_pair(recipe, tmp_path):
    savers, loaders = (
        [KerasBackend(recipe, strategy=strategy) for strategy in STRATEGIES.values()]
        for _ in range(2)
    )
    for backend in savers + loaders:
        backend.predict(X)
    names = ["m.ckpt"] if recipe is Module else ["m.keras", "m.weights.h5", "m.h5", "m.ckpt"]
    randomness = np.random.default_rng(0)
    for (inside, saver), name in zip(product((True, False), savers), cycle(names + names[::-1])):
        saver.set_weights([randomness.random(tensor.shape) for tensor in saver.get_weights()])
        expected = saver.predict(X)
        with saver.strategy.scope() if inside else nullcontext():
            saver.save(tmp_path / name)
        for loader in loaders:
            loader.load(tmp_path / name)
            np.testing.assert_allclose(loader.predict(X), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["one device", "mirrored", "central"])
def test_a_round_gives_what_it_gives_on_one_cpu(name):
    plain, spread = KerasBackend(sequential), KerasBackend(sequential, strategy=STRATEGIES[name])
    base = plain.get_weights()
    assert spread.estimator.model.distribute_strategy is STRATEGIES[name]
    for mu in (0.0, 2.0):
        metrics = []
        for backend in (plain, spread):
            backend.set_weights(base)
            metrics.append(backend.train((X, Y), epochs=2, batch_size=10, seed=1, proximal_mu=mu))
        assert metrics[1] == pytest.approx(metrics[0], rel=1e-5)
        for tensor, expected in zip(spread.get_weights(), plain.get_weights(), strict=True):
            np.testing.assert_allclose(tensor, expected, atol=1e-5)
    # The last batch has one row for two devices.
    odd = X[:33], Y[:33]
    assert spread.evaluate(odd) == pytest.approx(plain.evaluate(odd), rel=1e-4)
    assert np.isfinite(spread.train(odd)["loss"])


def test_mirrored_training_with_noise_and_statistics_is_restored_exactly(tmp_path):
    recipe = estimator_class(noisy, keep_optimizer=True)
    first, second = (KerasBackend(recipe, strategy=STRATEGIES["mirrored"]) for _ in range(2))
    first.train((X[:33], Y[:33]))
    second.load(first.save(tmp_path / "m.keras"))
    assert first.train((X, Y)) == second.train((X, Y))
    assert same(first.get_weights(), second.get_weights())


def test_a_graphs_mirrored_variables_are_set_and_saved(tmp_path):
    class Mirrored:
        def __init__(self, sess):
            self.sess, self.kernel = sess, tf.Variable([1.0, 2.0], name="kernel")

        def predict(self, _):
            return self.sess.run(self.kernel.values)

    first, second = (TFBackend(Mirrored, strategy=STRATEGIES["mirrored"]) for _ in range(2))
    first.set_weights([[3, 4]])
    second.load(first.save(tmp_path / "m.ckpt"))
    np.testing.assert_array_equal(second.predict(None), [[3, 4], [3, 4]])
