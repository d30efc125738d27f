"""The API reference's examples. Each cell is shown under the classes that its first line names."""

# %% Estimator
import numpy as np

from sedna_like import Estimator


class Line(Estimator):
    def __init__(self):
        self.slopes = np.zeros(2)

    def get_weights(self):
        return [self.slopes]

    def set_weights(self, weights):
        (self.slopes,) = weights

    def weight_roles(self):
        return ["trainable"]

    def train(self, data, steps=50):
        for _ in range(steps):
            self.slopes -= 0.1 * data.x.T @ (data.x @ self.slopes - data.y) / len(data)

    def predict(self, rows):
        return rows @ self.slopes


# %% DataSource
from sedna_like import DataSource

x = np.random.default_rng(0).normal(size=(100, 2))
data = DataSource(x, x @ [2, -3], columns=["dose", "age"])

# %% CertificateFolder
from sedna_like import CertificateFolder

certs = CertificateFolder("certs")
certs.add(job="line", hosts=["fl.example.com"], workers=["north"])
key_hash = CertificateFolder.request("south", job="line", name="south")  # at the site
assert certs.sign("south/tls.csr").key_hash == key_hash

# %% Aggregator, EdgeWorker
from concurrent.futures import ThreadPoolExecutor

from sedna_like import Aggregator, EdgeWorker

aggregator = Aggregator(job="line", listen="127.0.0.1:7363", rounds=3, workers=1)
with ThreadPoolExecutor() as cloud:  # usually on another machine
    cloud.submit(aggregator.run)
    trained = EdgeWorker(Line, job="line", aggregator="127.0.0.1:7363", name="north").run(data)

# %% Checkpoints, Checkpoint
from sedna_like import Checkpoints

last = Checkpoints("checkpoints", "line").load()
print(last.round, last.workers, last.weights)

# %% KerasEstimator, KerasBackend, BackendBase
import keras

from sedna_like.backend import KerasBackend, KerasEstimator


class KerasLine(KerasEstimator):
    def build(self):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model


backend = KerasBackend(KerasLine, fine_tune=False)
print(backend.train(data, epochs=2), backend.get_weights())

# %% TFBackend
import tensorflow as tf

from sedna_like.backend import TFBackend


class Graph:
    def __init__(self):
        self.slopes = tf.compat.v1.get_variable("slopes", initializer=[2.0, -3.0])


print(TFBackend(Graph, fine_tune=False).get_weights())

# %% TorchEstimator, TorchBackend
import torch

from sedna_like.backend import TorchBackend, TorchEstimator


class TorchLine(TorchEstimator):
    def build(self):
        return torch.nn.Linear(2, 1)

    def loss(self, outputs, targets):
        return ((outputs.flatten() - targets.flatten()) ** 2).mean()


print(TorchBackend(TorchLine, fine_tune=False).train(data, epochs=2))

# %% Schema, ImageFormat
from sedna_like.data import ImageFormat, Schema

schema = Schema(classes=("good", "scratched"), images=ImageFormat((32, 32, 3), (0, 1)))

# %% ModelStore, ModelVersion, Model
from sedna_like.models import ModelStore

store = ModelStore("models")
version = store.put("line", trained, alias="production")
model = store.get("line@production", estimator=Line)
print(version.number, model.predict(x[:2]))

# %% LiveModel
from sedna_like.inference import LiveModel

with LiveModel("line@production", models="models", estimator=Line) as live:
    print(live.version, live.predict(x[:2]))

# %% InferenceServer, InferenceClient
from sedna_like.inference import InferenceClient, InferenceServer

server = InferenceServer(trained, listen="127.0.0.1:0")
with server.running() as address, InferenceClient(address) as client:
    print(client.predict(x[:2]))

# %% ConfidenceMiner, EntropyMiner
from sedna_like.inference import ConfidenceMiner, EntropyMiner

outputs = np.array([[0.99, 0.01], [0.6, 0.4]])
print(ConfidenceMiner(0.8)(outputs), EntropyMiner(0.5)(outputs))  # the second row is hard

# %% JointInference, Prediction, HardExamples
from sedna_like.incremental import HardExamples
from sedna_like.inference import JointInference

with (
    HardExamples("hard.db") as kept,
    JointInference(model, miner=lambda outputs: abs(outputs) < 1, on_hard=kept.add) as joint,
):
    prediction = joint.predict(x)
    print(prediction.hard.sum(), kept.take("hard.npz"))

# %% Outcome
from sedna_like.incremental import retrain

outcome = retrain("line@production", data, models="models", estimator=Line, min_samples=500)
print(outcome.status, outcome.new_samples)  # waiting 100

# %% FedAvg, FedProx, FedAvgM, FedAdam, FedYogi, FedAdagrad
from sedna_like import simulate
from sedna_like.strategies import FedAdam

simulate(Line, [data, data], job="adam", rounds=2, strategy=FedAdam(learning_rate=0.1))

# %% Clipped, Median, TrimmedMean
from sedna_like.strategies import Clipped, Median

simulate(Line, [data] * 3, job="robust", rounds=2, strategy=Clipped(Median(), clip_norm=1))

# %% Strategy, Block
from sedna_like.strategies import Strategy


class Unweighted(Strategy):
    def combine(self, block):
        return block.values.mean(axis=0)


simulate(Line, [data, data], job="unweighted", rounds=2, strategy=Unweighted())

# %% Regression, Describe, Cox, KaplanMeier, BoostedTrees
from sedna_like.analyses import Regression

noisy = DataSource(x, data.y + np.random.default_rng(1).normal(size=100), columns=["dose", "age"])
print(simulate(Regression(), [noisy] * 3, job="slopes").table)

# %% Analysis
from dataclasses import dataclass

import pandas as pd

from sedna_like.analyses import Analysis


@dataclass(frozen=True)
class Above(Analysis):
    """Counts the rows in which each input is above a limit."""

    limit: float = 0.0

    Request = float

    def max_queries(self, schema):
        return 1

    def zeros(self, limit, schema):
        return (np.zeros(len(schema.inputs), np.int64),)

    def sums(self, rows, limit):
        return ((rows.x > limit).sum(axis=0),)

    def steps(self, schema, min_count):
        (counts,) = yield self.limit
        table = pd.DataFrame({"rows": counts}, index=schema.inputs)
        return self.Result(table[counts >= min_count])


print(simulate(Above(), [DataSource(x, columns=["dose", "age"])] * 3, job="above").table)

# %% Hub
from sedna_like.hub import Hub

hub = Hub(store="studies", listen="127.0.0.1:7364", http="127.0.0.1:8080")
# hub.run() then serves until Ctrl-C.

# %% TextClassifier, LanguageModel
from sedna_like.text import TextClassifier


class Sentiment(TextClassifier):
    pretrained = "sentence-transformers/all-MiniLM-L6-v2"
