"""Write one of everything that users store into stored/VERSION, with the installed release."""

import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pandas as pd

from sedna_like import Estimator
from sedna_like.incremental import HardExamples, retrain
from sedna_like.inference import LiveModel
from sedna_like.models import ModelStore, export
from sedna_like.strategies import Clipped, FedAdam
from tests.support.jobs import Job, finish
from tests.support.linear_models import Softmax

STORED = Path(__file__).parent / "stored"

TABLES = {
    "a": (pd.DataFrame({"age": [20.0, 40.0], "arm": ["left", "right"]}), ["cat", "dog"]),
    "b": (pd.DataFrame({"arm": ["left"] * 2, "age": [20.0, 40.0]}), ["cow", "cat"]),
}
_ROWS = np.linspace(-1, 1, 200)
DRIFTED = np.stack([_ROWS, -_ROWS], axis=1), (_ROWS > 0).astype(int)


class EveryRole(Estimator):
    """Has a tensor of each role, carries a count, and depends on its seed and its data."""

    def __init__(self):
        self.weights = [
            np.zeros(3, np.float32),
            np.zeros(1, np.float64),
            np.zeros((), np.int64),
            np.array([[0.5, -2]], ml_dtypes.bfloat16),
        ]
        self.count = 0
        self.rounds_trained = []

    def weight_roles(self):
        return ["trainable", "statistic", "integer", "frozen"]

    def get_weights(self):
        return self.weights

    def set_weights(self, weights):
        self.weights = weights

    def get_state(self):
        return {"count": self.count}

    def set_state(self, state):
        self.count = int(state["count"])

    def train(self, data, round_number, seed, step):
        self.count += 1
        self.rounds_trained.append(round_number)
        self.weights[0] += data.x[0] + seed % 5
        self.weights[1] += step
        self.weights[2] += self.count
        return {"step": step}

    def evaluate(self, data):
        return {"gap": abs(self.weights[1][0] - 4)}

    def predict(self, data):
        return np.asarray(data)


def run_job(folder, rounds):
    """Run or resume the job. Return its last round, and the estimator of its first worker."""
    job = Job(folder / "jobs")
    aggregator = job.aggregator(
        rounds=rounds,
        strategy=Clipped(FedAdam(learning_rate=0.5), 3),
        standardize=True,
        best_metric="min:gap",
        hyperparameters={"step": 3},
    )
    workers = [
        job.worker(name, EveryRole, table, table, settings={"state_dir": folder / "state"})
        for name, table in TABLES.items()
    ]
    return finish(aggregator, *workers), workers[0].result()


def scaled_linear():
    """Return a Keras model that has named tensors, an adapted layer and a local layer."""
    import keras

    from sedna_like import KerasEstimator

    class ScaledLinear(KerasEstimator):
        local_layers = ("head",)

        def build(self):
            scaling = keras.layers.Normalization(name="scaling")
            scaling.adapt(np.float32([[0, 2], [4, 6]]))
            layers = keras.layers.Dense(2, name="body"), keras.layers.Dense(1, name="head")
            model = keras.Sequential([keras.Input((2,)), scaling, *layers])
            model.compile("sgd", "mse", metrics=["mae"])
            return model

    return ScaledLinear


def run_keras_job(folder, rounds):
    """Run or resume a job of one site with `scaled_linear`, and return its last round."""
    job, data = Job(folder / "jobs", "keras"), (DRIFTED[0].astype("f4"), DRIFTED[1].astype("f4"))
    aggregator = job.aggregator(workers=1, rounds=rounds)
    settings = {"state_dir": folder / "state"}
    return finish(aggregator, job.worker("a", scaled_linear(), data, data, settings=settings))


def write(folder):
    import keras

    folder.mkdir(parents=True)
    run_job(folder, rounds=2)
    run_keras_job(folder, rounds=1)
    models = folder / "models"
    store = ModelStore(models)
    where = {"models": models, "alias": "production"}
    file = folder / "job.safetensors"
    export(EveryRole, job="job", store=folder / "jobs", data=TABLES["a"][0], output=file, **where)

    store.put("softmax", Softmax(), metrics={"accuracy": 0.25}, alias="production")
    retrain("softmax@production", DRIFTED, models=models, estimator=Softmax)
    store.promote("softmax@2", alias="canary")
    LiveModel(
        "softmax@canary", models=models, estimator=Softmax, cache_dir=folder / "cache"
    ).close()

    doubling = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(2))
    store.put("keras", keras.Sequential([keras.Input((2,)), doubling]), alias="production")
    for format in ("saved_model", "litert"):
        export(model="keras@1", name=format, format=format, **where)

    examples = HardExamples(folder / "hard.sqlite")
    examples.add(np.float32([[1, 2], [3, 4]]), np.float32([[0.5], [0.25]]))
    examples.close()


if __name__ == "__main__":
    write(STORED / sys.argv[1])
