"""Estimators as Sedna's users write them."""

import os

import numpy as np

os.environ.setdefault("BACKEND_TYPE", "KERAS")


class Classifier:
    def __init__(self, **kwargs):
        import keras

        self.model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, "sigmoid")])

    def train(self, train_data, valid_data=None, epochs=1, learning_rate=0.01):
        import keras

        self.model.compile(keras.optimizers.SGD(learning_rate), "bce", metrics=["accuracy"])
        x, y = np.asarray(train_data.x), np.asarray(train_data.y)
        return self.model.fit(x, y, epochs=epochs, verbose=0).history

    def evaluate(self, test_data, **kwargs):
        pass

    def predict(self, x, **kwargs):
        return self.model(np.asarray(x)).numpy()

    def get_weights(self):
        return self.model.get_weights()

    def set_weights(self, weights):
        self.model.set_weights(weights)

    def save(self, model_path):
        self.model.save(model_path)

    def load_weights(self, model):
        self.model.load_weights(model)


class Detector:
    """Finds a box for each number that it is given, with a score that its model file holds."""

    def __init__(self):
        self.score = 0.0

    def load(self, model_url=""):
        self.score = float(np.loadtxt(model_url))

    def save(self, model_path):
        np.savetxt(model_path, [self.score])

    def train(self, train_data, valid_data=None, **kwargs):
        self.score += len(train_data) * kwargs["step"]
        return {"score": self.score}

    def evaluate(self, data, **kwargs):
        return {"precision": self.score, "rows": len(data)}

    def predict(self, image, **kwargs):
        return [[0, 0, 1, 1, self.score * pixel, "helmet"] for pixel in np.ravel(image)]
