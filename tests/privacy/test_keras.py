"""DP-SGD for Keras: the clipped gradients, the noise in the weights, and what is refused."""

import numpy as np
import pytest

from sedna_like.errors import InputError
from sedna_like.privacy.dpsgd import DpSgd, Plan
from sedna_like.privacy.randomness import SecretRandom

pytestmark = pytest.mark.slow
RANDOM = np.random.default_rng(0)
LABELS = np.arange(12) % 3
FLAT = RANDOM.normal(size=(12, 4)).astype("float32") * np.geomspace(0.1, 9, 12, dtype="f")[:, None]
IMAGES = RANDOM.normal(size=(12, 6, 6, 2)).astype("float32")
TOKENS = RANDOM.integers(9, size=(12, 5))


@pytest.fixture
def keras():
    import keras

    keras.utils.set_random_seed(0)
    return keras


def compiled(keras, x, layers, optimizer=None):
    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), *layers])
    model.add(keras.layers.Dense(3, "softmax"))
    model.compile(optimizer or keras.optimizers.SGD(1.0), "sparse_categorical_crossentropy")
    return model


def private(estimator, data):
    from sedna_like.backend import KerasBackend

    backend = KerasBackend(estimator)
    backend.build(data=data)
    return backend._private_training(data)


def change_of(model, training, clip, noise=0.0, steps=1, key=0, rows=12, **hyperparameters):
    """Return what so many steps on all rows take from the trainable weights, and undo them."""
    plan = Plan(sampling_rate=1, steps_per_round=steps, rounds=1, noise_multiplier=noise, delta=0.1)
    start, before = model.get_weights(), flat(model.trainable_weights)
    dpsgd = DpSgd(plan, rows, training.rows, clip, SecretRandom(bytes([key]) * 32))
    training.train(dpsgd, {"round_number": 1, **hyperparameters})
    after = flat(model.trainable_weights)
    model.set_weights(start)
    return before - after


def flat(tensors):
    return np.concatenate([np.ravel(tensor) for tensor in tensors])


def gradients_by_a_loop(model, x, y):
    import tensorflow as tf

    @tf.function(autograph=False)
    def gradient(x, y):
        with tf.GradientTape() as tape:
            loss = model.compute_loss(x, y, model(x, training=True))
        return [tf.convert_to_tensor(each) for each in tape.gradient(loss, model.trainable_weights)]

    return np.array([flat(gradient(x[i : i + 1], y[i : i + 1])) for i in range(len(x))])


def clipped_mean(gradients, clip):
    norms = np.linalg.norm(gradients, axis=1, keepdims=True)
    return (gradients * clip / np.maximum(norms, clip)).mean(axis=0)


def tied(k):
    twice = k.layers.Dense(4, "tanh")
    inputs = k.Input((4,))
    return [k.Model(inputs, twice(twice(inputs))), k.layers.Dense(4, kernel_regularizer="l2")]


MODELS = {
    "dense": (FLAT, lambda k: [k.layers.Dense(5, "relu"), k.layers.LayerNormalization()]),
    "tied and regularised": (FLAT, tied),
    "convolutional": (
        IMAGES,
        lambda k: [
            k.layers.Conv2D(4, 3, activation="tanh"),
            k.layers.BatchNormalization(trainable=False),
            k.layers.GroupNormalization(2),
            k.layers.MaxPooling2D(),
            k.layers.Flatten(),
        ],
    ),
    "strided, padded and dilated": (
        IMAGES,
        lambda k: [
            k.layers.Conv2D(4, (4, 3), strides=(2, 1), padding="same", kernel_regularizer="l2"),
            k.layers.Conv2D(4, 2, dilation_rate=2, padding="same", activation="tanh"),
            # With under 16 channels, the next layer's gradient crashes oneDNN on some CPUs. The
            # loop that we compare with uses that operation.
            k.layers.Conv2DTranspose(16, 3, strides=2, padding="same"),
            k.layers.Conv2D(4, 1, strides=2),
            k.layers.Conv2D(2, 2, strides=3),
            k.layers.Flatten(),
        ],
    ),
    "one-dimensional": (
        IMAGES[:, 0],
        lambda k: [k.layers.Conv1D(3, 3, padding="causal"), k.layers.Flatten()],
    ),
    "embedding": (
        TOKENS,
        lambda k: [k.layers.Embedding(9, 4), k.layers.Dense(2), k.layers.Flatten()],
    ),
    "recurrent": (IMAGES[:, 0], lambda k: [k.layers.LSTM(3)]),
    "masked": (TOKENS, lambda k: [k.layers.Embedding(9, 4, mask_zero=True), k.layers.GRU(3)]),
}


@pytest.mark.parametrize("name", MODELS)
def test_clipped_gradients_are_those_of_a_loop_over_the_rows(keras, name):
    x, layers = MODELS[name]
    model = compiled(keras, x, layers(keras))
    gradients = gradients_by_a_loop(model, x, LABELS)
    clip = float(np.median(np.linalg.norm(gradients, axis=1)))
    change = change_of(model, private(model, (x, LABELS)), clip)
    assert change == pytest.approx(clipped_mean(gradients, clip), abs=2e-6)


def test_a_row_that_is_not_finite_adds_nothing_and_a_huge_one_no_more_than_the_clip(keras):
    model = compiled(keras, FLAT, [])
    x = FLAT.copy()
    x[0], x[1], x[2] = np.nan, np.inf, 0
    expected = clipped_mean(gradients_by_a_loop(model, x[2:], LABELS[2:]), 1) * 10 / 12
    assert change_of(model, private(model, (x, LABELS)), 1) == pytest.approx(expected, abs=1e-6)
    # The input's square overflows float32, and that of the output's gradient vanishes in it.
    model.set_weights([np.zeros_like(weight) for weight in model.get_weights()])
    row = np.full((1, 4), 1e30, "f"), LABELS[:1], np.full(1, 1e-25, "f")
    assert np.linalg.norm(change_of(model, private(model, row), 1, rows=1)) == pytest.approx(1)


def test_the_noise_in_the_weights_has_the_deviation_of_the_closed_form(keras):
    model = compiled(keras, FLAT, [keras.layers.Dense(4_000)])
    training = private(model, (FLAT, LABELS, np.zeros(12, "f")))  # weights of 0: no gradients
    change = change_of(model, training, clip=0.5, noise=3, steps=16, learning_rate=0.1)
    assert change.std() == pytest.approx(0.1 * 3 * 0.5 * 16**0.5 / 12, rel=0.02)


def test_each_row_has_a_secret_dropout_of_its_own(keras):
    x = np.ones((12, 300), "f")
    model = compiled(keras, x, [keras.layers.Dropout(0.5, seed=1)])
    model.set_weights([np.zeros_like(weight) for weight in model.get_weights()])
    training = private(model, (x, LABELS * 0))
    first, again, other = (change_of(model, training, 1e6, key=key)[:900:3] for key in (1, 1, 2))
    kept_by = np.round(first / (2 * -2 / 3 / 12))
    assert (kept_by.mean(), kept_by.var()) == pytest.approx((6, 3), rel=0.2)
    assert (first == again).all() and (first != other).any()


def test_class_weights_and_fedprox_have_their_effect(keras):
    model = compiled(keras, FLAT, [])
    gradients = gradients_by_a_loop(model, FLAT, LABELS) * np.where(LABELS, 1, 3)[:, None]
    training = private(model, (FLAT, LABELS))
    weighted = change_of(model, training, 2, class_weight={0: 3})
    assert weighted == pytest.approx(clipped_mean(gradients, 2), abs=1e-6)
    # With mu * learning rate = 1, the second step's pull undoes the first step.
    one, two = (change_of(model, training, 2, steps=steps) for steps in (1, 2))
    assert change_of(model, training, 2, steps=2, proximal_mu=1) == pytest.approx(
        two - one, abs=1e-6
    )


def test_what_cannot_honour_it_is_refused_with_the_reason(keras):
    import tensorflow as tf

    from sedna_like.backend import KerasEstimator

    class Counting(keras.layers.Layer):
        seen = tf.Variable(0.0)

        def call(self, x):
            return x + self.seen.assign_add(tf.reduce_sum(x))

    class OwnStep(keras.Sequential):
        def train_step(self, data):
            return super().train_step(data)

    class OwnTrain(KerasEstimator):
        def build(self):
            return compiled(keras, FLAT, [])

        def train(self, data):
            return super().train(data)

    def of(*layers):
        return compiled(keras, FLAT, layers)

    own_step = OwnStep([keras.Input((4,)), keras.layers.Dense(1)])
    own_step.compile("sgd", "mse")
    stateful = keras.Sequential([keras.Input((4,), 1), keras.layers.RepeatVector(1)])
    stateful.add(keras.layers.GRU(1, stateful=True))
    stateful.compile("sgd", "mse")
    noisy = keras.layers.Lambda(lambda x: x + tf.random.normal(()), output_shape=(4,))
    for estimator, reason in [
        (of(keras.layers.BatchNormalization(name="norm")), "changes .*norm/moving_mean"),
        (of(Counting()), "changes a tf.Variable"),
        (stateful, "changes gru"),
        (of(noisy), "tf.random"),
        (own_step, "train_step of its own"),
        (OwnTrain, r"OwnTrain has a train\(\) of its own"),
    ]:
        with pytest.raises(InputError, match=reason):
            private(estimator, (FLAT, LABELS))
    with pytest.raises(InputError, match="in batches"):
        private(of(), [(FLAT, LABELS)])
