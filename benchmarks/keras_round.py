"""A KerasEstimator round against set_weights, fit and get_weights by hand, and its memory.

python benchmarks/keras_round.py
"""

import resource
import statistics
import sys
import time

import keras
import numpy as np

from sedna_like.backend import KerasBackend, KerasEstimator

TIMED_ROUNDS = 20
MEMORY_ROUNDS = 200

randomness = np.random.default_rng(0)
X = randomness.random((600, 28, 28, 1), np.float32)
Y = randomness.integers(10, size=600)


def compiled(*hidden):
    model = keras.Sequential([keras.Input(X.shape[1:]), *hidden, keras.layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


class Mlp(KerasEstimator):
    def build(self):
        return compiled(keras.layers.Flatten(), keras.layers.Dense(128, "relu"))


class Cnn(KerasEstimator):
    def build(self):
        return compiled(
            keras.layers.Conv2D(8, 3, activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Conv2D(16, 3, activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Flatten(),
        )


def compare(recipe):
    backend, model = KerasBackend(recipe), recipe().build()
    model.optimizer.build(model.trainable_variables)
    fresh = [variable.numpy() for variable in model.optimizer.variables]

    def ours(base):
        backend.set_weights(base)
        backend.train((X, Y), shuffle=False)
        return backend.get_weights()

    def by_hand(base):
        model.set_weights(base)
        model.fit(X, Y, shuffle=False, verbose=0)
        return model.get_weights()

    base, seconds, difference = backend.get_weights(), {ours: [], by_hand: []}, 0.0
    for _ in range(1 + TIMED_ROUNDS):
        # Not charged to fit, though the estimator pays for it.
        model.optimizer.set_weights(fresh)
        results = []
        for method, times in seconds.items():
            began = time.perf_counter()
            results.append(method(base))
            times.append(time.perf_counter() - began)
        difference = max(difference, *(abs(a - b).max() for a, b in zip(*results, strict=True)))
        base = results[0]
    fast, slow = (statistics.median(times[1:]) for times in seconds.values())
    print(
        f"{recipe.__name__}, {model.count_params():,} weights: {fast * 1e3:.0f} ms a round, "
        f"{slow * 1e3:.0f} ms by hand, {slow / fast:.1f}x. First round {seconds[ours][0]:.2f} s, "
        f"{seconds[by_hand][0]:.2f} s by hand. Largest difference in a weight: {difference:g}."
    )


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def memory():
    """A whole job in this process, so that the worker's transfers count too."""
    import socket
    import tempfile
    import threading

    from sedna_like import Aggregator, EdgeWorker

    peaks = {}

    class Watched(Mlp):
        def train(self, data, valid_data=None, *, round_number, seed):
            peaks[round_number] = peak_megabytes()
            return super().train(data, seed=seed)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as store:
        cloud = Aggregator(job="flat", store=store, listen=address, rounds=MEMORY_ROUNDS, workers=1)
        thread = threading.Thread(target=cloud.run)
        thread.start()
        EdgeWorker(Watched, job="flat", aggregator=address, name="a").run((X, Y), (X, Y))
        thread.join()
    shown = ", ".join(f"{peaks[n]:.0f} MB at round {n}" for n in (10, 50, 100, 150, MEMORY_ROUNDS))
    print(f"Peak memory: {shown}.")


if __name__ == "__main__":
    # First, while no other model has raised the peak.
    memory()
    compare(Mlp)
    compare(Cnn)
