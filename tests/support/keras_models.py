"""Small Keras models and data. Keras is imported only when one is made."""

import numpy as np

X = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
Y = X.sum(axis=1, keepdims=True)


def noisy(optimizer="adam"):
    """A compiled model with statistics and a random layer."""
    import keras

    layers = keras.layers
    hidden = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.5)]
    model = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(1)])
    model.compile(optimizer, "mse")
    return model


def estimator_class(build, **attributes):
    from sedna_like import KerasEstimator

    return type("Custom", (KerasEstimator,), {"build": lambda _: build(), **attributes})


def estimator_for(model, **attributes):
    return estimator_class(lambda: model, **attributes)()


def same(first, second):
    return all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))


def loss_of(backend):
    return backend.evaluate((X, Y))["loss"]


def warnings_in(caplog):
    return [r.message for r in caplog.records if r.name.startswith("sedna_like") and r.levelno > 20]
