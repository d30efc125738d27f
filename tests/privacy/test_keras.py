"""DP-SGD for Keras: the clipped gradients, the noise in the weights, and what is refused."""

from unittest.mock import MagicMock

import numpy as np
import pytest

from sedna_like import simulate
from sedna_like.errors import InputError
from sedna_like.privacy.dpsgd import DpSgd, DryRun, Plan
from sedna_like.privacy.randomness import SecretRandom
from sedna_like.strategies import Clipped, FedAvg
from tests.privacy.keras_layers import cases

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


def gradients_by_a_loop(model, *data, seeds=None):
    """Return each row's gradient, as Keras computes it eagerly for a batch of that row alone."""
    import keras
    import tensorflow as tf

    from sedna_like.backend.keras.variables import seed_variables

    gradients, weights = [], [weight.value for weight in model.trainable_weights]
    for row in range(len(keras.tree.flatten(data)[0])):
        x, y, *sample_weight = keras.tree.map_structure(lambda p, r=row: tf.constant(p[[r]]), data)
        for index, state in enumerate(seed_variables(model) if seeds is not None else ()):
            state.assign(np.array([seeds[row], index << 16], state.dtype))
        with tf.GradientTape() as tape:
            loss = model.compute_loss(x, y, model(x, training=True), *sample_weight)
        found = tape.gradient(loss, weights, unconnected_gradients="zero")
        gradients.append(flat([tf.cast(tf.convert_to_tensor(each), "float64") for each in found]))
    return np.array(gradients)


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


def seeds_of(rows):
    """Return the seeds that the rows get in the first step of `change_of`."""
    random = SecretRandom(bytes(32))
    return random.seeds(len(random.sample(rows, 1)))


def assert_as_in_a_loop(model, *data, tolerance=2e-5):
    """Check one step on all rows, of which half are clipped, against a plain loop over them."""
    rows = len(data[1])
    gradients = gradients_by_a_loop(model, *data, seeds=seeds_of(rows))
    clip = float(np.median(np.linalg.norm(gradients, axis=1)))
    expected = clipped_mean(gradients, clip)
    change = change_of(model, private(model, data), clip, rows=rows)
    assert change == pytest.approx(expected, abs=tolerance * abs(expected).max() + 2e-7)
    assert abs(expected).max() > 1e-3


def built(keras, x, steps):
    dtype = "string" if x.dtype.kind == "U" else x.dtype.name
    inputs = outputs = keras.Input(x.shape[1:], dtype=dtype)
    for step in (*steps, keras.layers.Flatten(), keras.layers.Dense(3, "softmax")):
        outputs = step(outputs)
    model = keras.Model(inputs, outputs)
    model.compile(keras.optimizers.SGD(1.0), "sparse_categorical_crossentropy")
    return model


@pytest.mark.parametrize("name", cases(MagicMock()))
def test_each_layer_gives_the_gradients_of_a_loop_over_the_rows(keras, name):
    x, steps = cases(keras)[name]
    tolerance = 0.02 if "precision" in name else 2e-5
    assert_as_in_a_loop(built(keras, x, steps()), x, LABELS[: len(x)], tolerance=tolerance)


def test_rows_that_fail_only_when_they_are_vectorised_are_not_taken_for_failing_rows(keras):
    x, steps = cases(keras)["text"]
    sums = []

    class AllAtOnce(DryRun):
        def run(self, clipped_sum, apply):
            sums.extend(clipped_sum(np.arange(self.rows), seeds_of(self.rows)))

    model = built(keras, x, steps())
    private(model, (x, LABELS[:5])).train(AllAtOnce(5, 1), {})
    expected = clipped_mean(gradients_by_a_loop(model, x, LABELS[:5]), 1)
    assert flat(sums) / 5 == pytest.approx(expected, abs=1e-6)


def predicting(keras, loss, width=3, activation="softmax", x=FLAT):
    """Return a model that starts at zero, as a trial on its first weights would find it."""
    head = keras.layers.Dense(width, activation, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input(x.shape[1:]), head])
    model.compile(keras.optimizers.SGD(1.0), loss)
    return model


ONE_HOT = np.eye(3, dtype="float32")[LABELS]
WEIGHTS = np.linspace(0, 3, 12, dtype="float32")
LOSSES_BY_ROW = {
    "sum": lambda k: (k.losses.SparseCategoricalCrossentropy(reduction="sum"), LABELS),
    "none": lambda k: (k.losses.SparseCategoricalCrossentropy(reduction=None), LABELS),
    "an ignored class": lambda k: (k.losses.SparseCategoricalCrossentropy(ignore_class=0), LABELS),
    "smoothed": lambda k: (k.losses.CategoricalCrossentropy(label_smoothing=0.1), ONE_HOT),
    "focal": lambda k: (k.losses.CategoricalFocalCrossentropy([0.1, 0.2, 0.9]), ONE_HOT),
    "binary": lambda k: (k.losses.BinaryFocalCrossentropy(True), ONE_HOT),
    "Dice by row": lambda k: (k.losses.Dice(axis=1), ONE_HOT),
    "cosine": lambda k: ("cosine_similarity", ONE_HOT),
    "Huber": lambda k: ("huber", ONE_HOT),
    "Poisson": lambda k: ("poisson", ONE_HOT),
    "weights of its own": lambda k: (
        lambda y, p: -k.ops.sum(y * [1, 1, 9] * k.ops.log(p), 1),
        ONE_HOT,
    ),
}


@pytest.mark.parametrize("name", LOSSES_BY_ROW)
def test_a_loss_by_row_trains_as_in_a_loop_with_its_sample_weights(keras, name):
    loss, y = LOSSES_BY_ROW[name](keras)
    assert_as_in_a_loop(predicting(keras, loss), FLAT, y, WEIGHTS)


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "mean_with_sample_weight"])
def test_a_loss_over_padded_steps_trains_as_in_a_loop(keras, reduction):
    layers = [keras.layers.Embedding(9, 4, mask_zero=True), keras.layers.Dropout(0.2)]
    model = compiled(keras, TOKENS, layers)
    loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=0, reduction=reduction)
    model.compile(model.optimizer, loss)
    assert_as_in_a_loop(model, TOKENS, np.roll(TOKENS, 1, 0) % 3)


def test_several_inputs_and_outputs_and_a_sampled_added_loss_train_as_in_a_loop(keras):
    class Sampling(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.seeds = keras.random.SeedGenerator()

        def call(self, mean):
            self.add_loss(keras.ops.sum(mean**2))
            return mean + keras.random.normal(keras.ops.shape(mean), seed=self.seeds)

    inputs = {name: keras.Input((4,), name=name) for name in "ab"}
    code = Sampling()(keras.layers.Dense(2)(inputs["a"] * inputs["b"]))
    outputs = {"again": keras.layers.Dense(4)(code), "ill": keras.layers.Dense(1, "sigmoid")(code)}
    model = keras.Model(inputs, outputs)
    losses = {"again": keras.losses.MeanSquaredError("sum"), "ill": "binary_crossentropy"}
    model.compile(keras.optimizers.SGD(1.0), losses, {"again": 0.1, "ill": 3})
    x, y = {"a": FLAT, "b": FLAT[::-1]}, {"again": FLAT, "ill": ONE_HOT[:, :1]}
    gradients = gradients_by_a_loop(model, x, y, seeds=seeds_of(12))
    change = change_of(model, private(model, (x, y)), 1)
    assert change == pytest.approx(clipped_mean(gradients, 1), abs=2e-6)


def cox(keras):
    ops = keras.ops

    def loss(times, risks):
        at_risk = ops.cast(ops.transpose(times) >= times, "float32")
        return ops.log(at_risk @ ops.exp(risks)) - risks

    return predicting(keras, loss, 1, None), FLAT[:, :1]


def normalised_class_weights(keras):
    def loss(y, scores):
        weights = keras.ops.take([1.0, 1.0, 9.0], keras.ops.cast(keras.ops.ravel(y), "int32"))
        losses = keras.losses.sparse_categorical_crossentropy(y, scores)
        return keras.ops.sum(weights * losses) / keras.ops.sum(weights)

    return predicting(keras, loss), LABELS.astype("float32")


def sparse_activity(keras):
    def penalty(outputs):
        return 100 * keras.ops.sum((keras.ops.mean(outputs, 0) - 0.1) ** 2)

    return compiled(keras, FLAT, [keras.layers.Dense(3, activity_regularizer=penalty)]), LABELS


def of_the_batch(loss):
    return lambda k: (predicting(k, loss(k), activation="sigmoid"), ONE_HOT)


LOSSES_OF_THE_BATCH = {
    "Cox": cox,
    "normalised class weights": normalised_class_weights,
    "an activity's mean": sparse_activity,
    "Dice": of_the_batch(lambda k: "dice"),
    "Tversky": of_the_batch(lambda k: "tversky"),
    "a root": of_the_batch(lambda k: lambda y, p: k.ops.sqrt(k.ops.mean((y - p) ** 2))),
    "MixUp": lambda k: (
        compiled(k, FLAT, [k.layers.Reshape((2, 2, 1)), k.layers.MixUp(), k.layers.Flatten()]),
        LABELS,
    ),
    "circle": lambda k: (predicting(k, k.losses.Circle(), activation=None), LABELS),
}


@pytest.mark.parametrize("name", LOSSES_OF_THE_BATCH)
def test_a_loss_that_is_no_sum_over_rows_is_refused(keras, name):
    model, y = LOSSES_OF_THE_BATCH[name](keras)
    with pytest.raises(InputError, match=r"DP-SGD takes each row alone\. Use a loss"):
        private(model, (FLAT, y))


def test_weights_that_would_cancel_are_refused_before_the_charge(keras):
    loss = keras.losses.SparseCategoricalCrossentropy(reduction="mean_with_sample_weight")
    model = predicting(keras, loss)
    with pytest.raises(InputError, match="other than mean_with_sample_weight"):
        private(model, (FLAT, LABELS, WEIGHTS))
    steps = DpSgd(Plan.without_steps(0.1), 12, 12, 1, SecretRandom(bytes(32)), pytest.fail)
    with pytest.raises(InputError, match="other than mean_with_sample_weight"):
        private(model, (FLAT, LABELS)).train(steps, {"class_weight": {2: 9}})


def test_a_layer_that_mixes_rows_unnoticed_still_sees_one_row_at_a_time(keras):
    def scaled(x):
        return x / keras.ops.maximum(keras.ops.max(keras.ops.abs(x)), 1)

    assert_as_in_a_loop(compiled(keras, FLAT, [keras.layers.Lambda(scaled)]), FLAT, LABELS)


def test_a_segment_id_that_is_too_large_does_not_reach_the_next_row(keras):
    import tensorflow as tf

    def counts(ids):
        return tf.math.unsorted_segment_sum(tf.ones(5), ids[0], 9)[None]

    model = compiled(keras, TOKENS, [keras.layers.Lambda(counts, output_shape=(9,))])
    x = TOKENS.copy()
    x[0] += 9
    expected = clipped_mean(gradients_by_a_loop(model, x[1:], LABELS[1:]), 1) * 11 / 12
    assert change_of(model, private(model, (x, LABELS)), 1) == pytest.approx(expected, abs=1e-6)


def test_only_trainable_weights_change_and_they_keep_their_constraints(keras):
    layers = [
        keras.layers.Dense(4, trainable=False),
        keras.layers.BatchNormalization(trainable=False),
        constrained := keras.layers.Dense(4, kernel_constraint="non_neg"),
    ]
    model = compiled(keras, FLAT, layers)
    before = flat(model.non_trainable_weights)
    plan = Plan(sampling_rate=0.5, steps_per_round=3, rounds=1, noise_multiplier=1, delta=0.1)
    private(model, (FLAT, LABELS)).train(DpSgd(plan, 12, 12, 1, SecretRandom(bytes(32))), {})
    assert (flat(model.non_trainable_weights) == before).all()
    assert constrained.kernel.numpy().min() == 0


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


def test_rows_without_a_finite_gradient_are_counted(keras, caplog):
    x, model = FLAT.copy(), compiled(keras, FLAT, [])
    x[3:, 0] = np.nan
    private(model, (x, LABELS)).train(DryRun(12, 1), {})
    assert "9 gradients of single rows are not finite" in caplog.text
    with pytest.raises(InputError, match="no row has a finite gradient"):
        private(model, (x[3:], LABELS[3:])).train(DryRun(9, 1), {})


def test_a_subclassed_model_is_built_without_a_real_row(keras):
    class Centring(keras.Model):
        centre = None

        def build(self, shape):
            self.head = keras.layers.Dense(3, "softmax")
            self.head.build(shape)

        def call(self, x):
            if self.centre is None:
                self.centre = keras.ops.mean(x, 0)
            return self.head(x - self.centre)

    model = Centring()
    model.compile("sgd", "sparse_categorical_crossentropy")
    private(model, (FLAT, LABELS))
    assert np.asarray(model.centre).tolist() == [1, 1, 1, 1]


def test_site_level_noise_leaves_an_adapted_scaling_alone(keras, tmp_path):
    from sedna_like import KerasEstimator

    class Scaled(KerasEstimator):
        def build(self):
            scaling = keras.layers.Normalization()
            scaling.adapt(np.array([[1.0] * 4, [5.0] * 4]))
            return compiled(keras, FLAT, [scaling, keras.layers.BatchNormalization()])

    settings = {"job": "job", "store": tmp_path / "store", "strategy": Clipped(FedAvg(), 1)}
    settings |= {"site_epsilon": 8, "site_delta": 1e-5, "privacy_key": tmp_path / "key"}
    last = simulate(Scaled, [(FLAT, LABELS)] * 2, rounds=1, **settings)
    tensors = dict(zip(last.names, last.weights, strict=True))
    assert (tensors["normalization/mean"] == 3).all()
    assert (tensors["normalization/variance"] == 4).all()
    assert tensors["batch_normalization/moving_mean"].all()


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
    generator = tf.random.Generator.from_seed(0)
    drawing = keras.layers.Lambda(lambda x: x + generator.normal(()), output_shape=(4,))

    def in_python(x):
        return tf.ensure_shape(tf.numpy_function(np.tanh, [x], x.dtype, stateful=False), x.shape)

    for estimator, reason in [
        (of(drawing), "operation RngReadAndSkip"),
        (of(keras.layers.Lambda(in_python, output_shape=(4,))), "operation PyFunc"),
        (of(keras.layers.SpectralNormalization(keras.layers.Dense(2))), "changes .*kernel"),
        (of(keras.layers.Dense(2, dtype="float8_from_float32")), "changes .*scale"),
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
