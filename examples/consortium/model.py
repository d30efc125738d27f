"""The study's estimator: logistic regression in NumPy. Each site reads this before it approves."""

import numpy as np


class Risk:
    def __init__(self):
        self.slopes, self.intercept = np.zeros(3, np.float32), np.zeros(1, np.float32)

    def get_weights(self):
        return [self.slopes, self.intercept]

    def set_weights(self, weights):
        self.slopes, self.intercept = weights

    def predict(self, x):
        return 1 / (1 + np.exp(-(x @ self.slopes + self.intercept)))

    def train(self, data, learning_rate=0.1, epochs=1):
        for _ in range(epochs):
            errors = self.predict(data.x) - data.y
            self.slopes -= learning_rate * data.x.T @ errors / len(errors)
            self.intercept -= learning_rate * errors.mean()
        return self.evaluate(data)

    def evaluate(self, data):
        risk = self.predict(data.x)
        likelihood = np.where(data.y == 1, risk, 1 - risk)
        return {"loss": -np.log(likelihood).mean(), "accuracy": ((risk > 0.5) == data.y).mean()}
