"""A small model for the watch, and a large one for the cloud."""

import keras
from keras.layers import Conv1D, Dense, GlobalAveragePooling1D, MaxPooling1D

from sedna_like import KerasEstimator


class Small(KerasEstimator):
    def build(self) -> keras.Model:
        return classifier([Conv1D(4, 5, activation="relu")], learning_rate=0.01)


class Big(KerasEstimator):
    def build(self) -> keras.Model:
        layers = [
            Conv1D(64, 5, activation="relu"),
            Conv1D(64, 5, activation="relu"),
            MaxPooling1D(),
            Conv1D(128, 3, activation="relu"),
        ]
        return classifier(layers, learning_rate=0.003)


def classifier(layers: list[keras.Layer], learning_rate: float) -> keras.Model:
    window = keras.Input((40, 6))  # four seconds of six axes
    model = keras.Sequential([window, *layers, GlobalAveragePooling1D(), Dense(7, "softmax")])
    model.compile(
        keras.optimizers.Adam(learning_rate),
        "sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    return model
