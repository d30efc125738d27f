"""The kinds of model and data in Keras's guides. Importing this imports TensorFlow."""

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers, ops

random = np.random.default_rng(0)
ROWS = 12
TABLE = random.normal(size=(ROWS, 4)).astype("f4")
SERIES = random.normal(size=(ROWS, 3, 2)).astype("f4")
IMAGES = random.uniform(size=(ROWS, 4, 4, 1)).astype("f4")
TOKENS = random.integers(1, 6, (ROWS, 3), "i4") * (np.arange(3) <= np.arange(ROWS)[:, None] % 3)
TEXTS = np.array(["good day", "bad day", "très bad"] * 4, object)
TARGET = TABLE.sum(axis=1)
CLASS = np.arange(ROWS) % 2

KINDS = {}
"""By its name in docs/reference/keras.md: a function that returns a model, and how to train it."""


def kind(name, rows, data=None, **hyperparameters):
    def register(build):
        KINDS[name] = build, rows, (rows, TARGET) if data is None else data, hyperparameters
        return build

    return register


def compiled(model, loss="mse", optimizer="sgd", **options):
    model.compile(optimizer, loss, **options)
    return model


def chain(shape, *hidden, dtype=None, **options):
    model = keras.Sequential([keras.Input(shape, dtype=dtype), *hidden, layers.Dense(1)])
    return compiled(model, **options)


def line(**options):
    return chain((4,), **options)


@kind("Dropout and batch normalisation", TABLE)
def noisy():
    return chain((4,), layers.BatchNormalization(), layers.Dropout(0.5))


@kind("Sequential without an `Input`", TABLE)
def deferred():
    return compiled(keras.Sequential([layers.Dense(1)]))


@kind("Inputs in a list, with a shared layer", (TABLE, TABLE[::-1]))
def siamese():
    inputs, shared = [keras.Input((4,)), keras.Input((4,))], layers.Dense(1)
    return compiled(keras.Model(inputs, shared(inputs[0]) - 2 * shared(inputs[1])))


NAMED = {"vitals": TABLE, "Past visits": SERIES}


@kind("Inputs and outputs in a dict", NAMED, (NAMED, {"stay": TARGET, "cost": TABLE}))
def named():
    inputs = {name: keras.Input(x.shape[1:], name=name) for name, x in NAMED.items()}
    both = layers.Concatenate()([inputs["vitals"], layers.Flatten()(inputs["Past visits"])])
    outputs = {"stay": layers.Dense(1)(both), "cost": layers.Dense(4)(both)}
    return compiled(keras.Model(inputs, outputs), {"stay": "mse", "cost": "mae"})


@kind("Outputs in a list", TABLE, (TABLE, [CLASS, TARGET]))
def two_heads():
    rows = keras.Input((4,))
    model = keras.Model(rows, [layers.Dense(2, "softmax")(rows), layers.Dense(1)(rows)])
    return compiled(model, ["sparse_categorical_crossentropy", "mse"], loss_weights=[1, 0.5])


@kind("A frozen, nested base", TABLE)
def transfer():
    base = keras.Sequential([keras.Input((4,)), layers.Dense(3), layers.BatchNormalization()])
    base.trainable = False
    return chain((4,), base)


class Net(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.dense = layers.Dense(1)

    def call(self, rows):
        return self.dense(rows)


@kind("A subclass of `Model`", TABLE)
def subclass():
    return compiled(Net())


class Stepping(Net):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=y, y_pred=self(x, training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


@kind("A custom `train_step`", TABLE)
def custom_step():
    return compiled(Stepping())


class Gan(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.generator, self.critic = layers.Dense(4), layers.Dense(1)
        self.seeds = keras.random.SeedGenerator(1)
        self.build((None, 4))

    def build(self, shape):
        self.generator.build(shape)
        self.critic.build(shape)

    def compile(self):
        super().compile()
        self.optimizers = [keras.optimizers.Adam(), keras.optimizers.Adam()]

    def call(self, noise):
        return self.generator(noise)

    def train_step(self, data):
        real = keras.utils.unpack_x_y_sample_weight(data)[0]
        noise = keras.random.normal(ops.shape(real), seed=self.seeds)
        parts = (self.critic, 1), (self.generator, -1)
        for optimizer, (part, sign) in zip(self.optimizers, parts, strict=True):
            with tf.GradientTape() as tape:
                loss = sign * ops.mean(self.critic(self(noise)) - self.critic(real))
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
        return {"loss": loss}


@kind("A GAN with two optimisers", TABLE, (TABLE, None))
def gan():
    model = Gan()
    model.compile()
    return model


class Sampling(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, mean):
        self.add_loss(ops.mean(mean**2))
        return mean + keras.random.normal(ops.shape(mean), seed=self.seeds)


@kind("A VAE that samples in `predict` too", TABLE, (TABLE, TABLE))
def vae():
    hidden = [layers.Dense(2), Sampling(), layers.Dense(4)]
    return compiled(keras.Sequential([keras.Input((4,)), *hidden]))


class Gain(layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape[-1:], "ones")

    def call(self, rows):
        return rows * self.gain


@kind("A custom layer", TABLE)
def custom_layer():
    return chain((4,), Gain())


@kind("A `Lambda` layer", TABLE)
def with_lambda():
    return chain((4,), layers.Lambda(lambda rows: rows / 2))


@kind("A custom loss and metric", TABLE)
def custom_loss():
    def quartic(true, predicted):
        return ops.mean((ops.reshape(true, (-1, 1)) - predicted) ** 4, axis=-1) / 100

    return line(loss=quartic, metrics=[quartic])


@kind("An adapted `Normalization`", TABLE)
def normalizing():
    layer = layers.Normalization()
    layer.adapt(TABLE)
    return chain((4,), layer)


@kind("`TextVectorization`", TEXTS)
def text():
    words = layers.TextVectorization(vocabulary=["good", "bad", "très"], output_mode="multi_hot")
    return chain((), words, dtype="string")


@kind("Convolutions with augmentation", IMAGES)
def augmented():
    random_layers = [layers.RandomFlip(), layers.RandomRotation(0.2)]
    return chain((4, 4, 1), *random_layers, layers.Conv2D(2, 3), layers.Flatten())


@kind("Image masks, with the size left open", IMAGES, (IMAGES, (IMAGES[..., 0] > 0.5) * 1))
def segmenting():
    model = keras.Sequential(
        [keras.Input((None, None, 1)), layers.Conv2D(2, 1, activation="softmax")]
    )
    return compiled(model, "sparse_categorical_crossentropy")


@kind("`LSTM`", SERIES)
def lstm():
    return chain((3, 2), layers.LSTM(2))


@kind("`Embedding` with a mask, and `GRU`", TOKENS)
def masked():
    return chain((3,), layers.Embedding(6, 2, mask_zero=True), layers.GRU(2), dtype="int32")


@kind("A stateful `SimpleRNN`", SERIES[:4], (SERIES, TARGET), batch_size=4, shuffle=False)
def stateful():
    series = keras.Input((3, 2), batch_size=4)
    return compiled(keras.Model(series, layers.SimpleRNN(1, stateful=True)(series)))


@kind("`MultiHeadAttention`, with the length left open", SERIES)
def attention():
    series = keras.Input((None, 2))
    attended = layers.MultiHeadAttention(1, 2)(series, series)
    return compiled(keras.Model(series, layers.Dense(1)(layers.GlobalAveragePooling1D()(attended))))


@kind("`mixed_float16`", IMAGES)
def float16():
    hidden = [layers.Conv2D(2, 3, dtype="mixed_float16"), layers.Flatten(dtype="mixed_float16")]
    return chain(
        (4, 4, 1), *hidden, optimizer=keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
    )


@kind("`mixed_bfloat16`", TABLE)
def bfloat16():
    return chain((4,), layers.Dense(3, dtype="mixed_bfloat16"))


@kind("A schedule, accumulation and EMA", TABLE, batch_size=3)
def counting():
    rate = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    return line(optimizer=keras.optimizers.SGD(rate, gradient_accumulation_steps=2, use_ema=True))


@kind("Class and sample weights", TABLE, (TABLE, CLASS, 1.0 + CLASS), class_weight={0: 1, 1: 3})
def weighted():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1, "sigmoid")])
    return compiled(model, "binary_crossentropy")


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return TABLE[index::2], TARGET[index::2]


FRAME = pd.DataFrame(TABLE, columns=[*"abcd"])
kind("A `tf.data.Dataset`", TABLE, tf.data.Dataset.from_tensor_slices((TABLE, TARGET)).batch(4))(
    line
)
kind("A `PyDataset`", TABLE, Batches())(line)
kind("A DataFrame", FRAME)(line)
