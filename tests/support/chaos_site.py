"""What the processes of a chaos run execute: estimators, and the command with quick keep-alives."""

import time

import numpy as np

from sedna_like.cli import main
from sedna_like.transport import endpoints


class Noisy:
    """Any lost, repeated or misplaced round changes its bytes. It is large enough for chunks."""

    def __init__(self):
        self.weights = [np.zeros(400_000, np.float32), np.array(0)]
        self.carried = np.zeros(1)

    def get_weights(self):
        return self.weights

    def set_weights(self, weights):
        self.weights = weights

    def weight_roles(self):
        return ["trainable", "integer"]

    def train(self, data, seed, pause=0):
        time.sleep(pause)  # stands for training, so that faults land in it too
        noise = np.random.default_rng(seed).random(400_000, np.float32)
        self.weights[0] += noise + np.float32(self.carried[0]) - self.weights[0] / 10
        self.weights[1] += 1
        return {"noise": noise[0]}

    def evaluate(self, data):
        return {"level": self.weights[0][0]}


class Carrying(Noisy):
    def get_state(self):
        return {"carried": self.carried}

    def set_state(self, state):
        self.carried = state["carried"]

    def train(self, data, seed, pause=0):
        self.carried = (self.carried + seed / 2**31) % 1
        return super().train(data, seed, pause)


class Bad(Noisy):
    def train(self, data, fault):
        if fault == "exception":
            raise RuntimeError("on purpose")
        self.weights[0] = {
            "NaN": self.weights[0] * np.nan,
            "infinity": self.weights[0] + np.inf,
            "shape": self.weights[0][:1],
            "dtype": self.weights[0].astype(float),
        }.get(fault, self.weights[0] + 99)
        return {"num_samples": {"negative": -1, "absurd": 10**15, "none": 0}.get(fault, 1)}


def normalised():
    import keras

    model = keras.Sequential(
        [
            keras.Input((4,)),
            keras.layers.Dense(16),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.3),
            keras.layers.Dense(1),
        ]
    )
    model.compile("adam", "mse")
    return model


def keras_estimator():
    from sedna_like import KerasEstimator

    class Normalised(KerasEstimator):
        keep_optimizer = True

        def build(self):
            return normalised()

        def train(self, data, seed, pause=0):
            time.sleep(pause)
            return super().train(data, batch_size=8, seed=seed)

    return Normalised()


if __name__ == "__main__":
    endpoints.KEEPALIVE_SECONDS, endpoints.SLOW_LINK_PATIENCE = 1.0, 2
    main()
