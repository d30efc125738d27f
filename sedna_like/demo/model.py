"""The Keras model that `sedna-like demo` trains on smartwatch recordings."""

from typing import Any

import keras

from sedna_like.backend import KerasEstimator


class Exercise(KerasEstimator):
    """The demo's Keras model, which classifies 4 s of smartwatch motion as one of 7 exercises."""

    def build(self) -> Any:
        model = keras.Sequential(
            [
                keras.Input((40, 6)),
                keras.layers.Conv1D(32, 5, activation="relu"),
                keras.layers.MaxPooling1D(),
                keras.layers.Conv1D(32, 5, activation="relu"),
                keras.layers.GlobalAveragePooling1D(),
                keras.layers.Dense(7, activation="softmax"),
            ]
        )
        model.compile(
            keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"]
        )
        return model
