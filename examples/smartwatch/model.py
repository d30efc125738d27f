"""The estimator that every site runs."""

import keras

from sedna_like import KerasEstimator


class Exercise(KerasEstimator):
    def build(self) -> keras.Model:
        window = keras.Input((40, 6))  # four seconds of six axes
        x = keras.layers.Conv1D(32, 5, activation="relu")(window)
        x = keras.layers.MaxPooling1D()(x)
        x = keras.layers.Conv1D(32, 5, activation="relu")(x)
        x = keras.layers.GlobalAveragePooling1D()(x)
        model = keras.Model(window, keras.layers.Dense(7, activation="softmax")(x))
        model.compile(
            optimizer=keras.optimizers.Adam(0.01),
            loss="sparse_categorical_crossentropy",
            metrics=["accuracy"],
        )
        return model
