"""What the processes of a chaos run execute: estimators, and the command with quick keep-alives."""

import multiprocessing
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from sedna_like.cli import main
from sedna_like.federated.cloud import staging
from sedna_like.federated.masking.worker import Masker
from sedna_like.transport import endpoints
from sedna_like.transport.v1 import federation_pb2 as pb


def take_order(method):
    """Return, once, what the test has told this worker to do in its next call to `method`."""
    if orders := os.environ.get("CHAOS_ORDERS"):
        with suppress(FileNotFoundError):
            order = (path := Path(f"{orders}.{method}")).read_text()
            path.unlink()
            print(f"Ordered to {order} in {method}.", flush=True)
            return order
    return None


def misbehave(order):
    """Return whether to give back nonsense."""
    if order == "hang":
        with suppress(KeyboardInterrupt):
            time.sleep(3600)
    elif order == "fork":
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(abs, range(4))
    elif order == "exit":
        sys.exit()
    elif order == "raise":
        raise BaseException("on purpose")
    return order == "babble"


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
        if misbehave(take_order("train")):
            return "nonsense"
        self.weights[1] += 1
        return {"noise": noise[0]}

    def evaluate(self, data):
        misbehave(take_order("evaluate"))
        return {"level": self.weights[0][0], "carried": self.carried[0]}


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


def answer_when_ordered(masker, task, request, honest=Masker.answer):
    answer = honest(masker, task, request)
    if task.kind == pb.Task.EVALUATE:
        misbehave(take_order(pb.Masking.Stage.Name(task.masking.stage)))
    return answer


if __name__ == "__main__":
    Masker.answer = answer_when_ordered
    endpoints.KEEPALIVE_SECONDS, endpoints.SLOW_LINK_PATIENCE = 1.0, 2
    staging.MEMORY_BUDGET_BYTES = 2_000_000  # so that uploads are staged in TMPDIR too
    main()
