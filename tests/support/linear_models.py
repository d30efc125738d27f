"""NumPy estimators whose answers show which model gave them."""

import threading

import numpy as np

from sedna_like import Estimator

EASY, HARD = [9.0, 0.0], [0.1, 0.0]


class Softmax(Estimator):
    """Softmax regression from two inputs. It starts as the identity."""

    def __init__(self, weight=None):
        self.weight = np.eye(2) if weight is None else np.asarray(weight, float)

    def predict(self, data):
        scores = np.exp(np.asarray(data) @ self.weight)
        return scores / scores.sum(axis=1, keepdims=True)

    def train(self, train_data, valid_data=None, epochs=30, learning_rate=0.5):
        x, y = train_data
        for _ in range(epochs):
            error = self.predict(x) - np.eye(2)[y]
            self.weight = self.weight - learning_rate * x.T @ error / len(x)

    def evaluate(self, data):
        x, y = data
        right = self.predict(x)[np.arange(len(y)), y]
        return {"accuracy": np.mean(right > 0.5), "loss": -np.mean(np.log(right + 1e-12))}

    def get_weights(self):
        return [self.weight]

    def set_weights(self, weights):
        [self.weight] = weights


class Constant(Estimator):
    """Answers each row with its weights, whatever their number."""

    def __init__(self, *answer):
        self.weights = [np.array(answer, float)] if answer else []

    def predict(self, data):
        return np.tile(self.weights[0], (len(data), 1))

    def get_weights(self):
        return self.weights

    def set_weights(self, weights):
        self.weights = weights


class Echo:
    """Answers with the rows themselves, and notes each call."""

    def __init__(self):
        self.calls = []

    def predict(self, data):
        self.calls.append(data.copy())
        if (data < 0).any():
            raise ValueError("a negative reading")
        return data


class Held(Echo):
    """Stays in its first call until it is let go, so that a queue forms behind it."""

    def __init__(self):
        super().__init__()
        self.entered, self.released = threading.Event(), threading.Event()

    def predict(self, data):
        self.entered.set()
        self.released.wait()
        return super().predict(data)
