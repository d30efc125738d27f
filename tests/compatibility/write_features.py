"""Write a job for each feature that has stored formats of its own into stored_features/."""

import sys
from pathlib import Path
from unittest.mock import patch

import keras
import numpy as np

from sedna_like import simulate
from sedna_like.strategies import Clipped, FedAvg
from tests.compatibility.write_stores import EveryRole

STORED_FEATURES = Path(__file__).parent / "stored_features"


class Local(EveryRole):
    def weight_roles(self):
        return ["trainable", "local", "integer", "frozen"]


class OwnBase(EveryRole):
    upload_frozen = False


def linear():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def settings_of(feature, folder):
    ledger = {"epsilon": 8, "delta": 1e-5, "ledger": f"{folder}/{{site}}.ledger"}
    budget = {"site_epsilon": 8, "site_delta": 1e-5, "privacy_key": folder / "key"}
    private = {"estimator": linear, "worker_settings": ledger, "hyperparameters": {"batch_size": 2}}
    return {
        "masked": {"secure_aggregation": True},
        "strong": {"compression": "strong"},
        "buffered": {"buffer_size": 3},
        "local": {"estimator": Local},
        "frozen-base": {"estimator": OwnBase},
        "recorded-state": {"estimator": Local, "secure_aggregation": True},
        "roster": {"sites": 110, "sample_size": 2},
        "site-level": {"strategy": Clipped(FedAvg(), 3), **budget},
        "record-level": private,
        "recorded-budget": private,
        "pinned-schema": private,
        "job-record": {
            "valid_data": {"validator": (np.zeros((4, 3), "f4"), np.ones(4, "f4"))},
            "initial_model": EveryRole().get_weights(),
        },
    }[feature]


def run_job(feature, folder):
    """Run or resume two rounds. Return the last."""
    settings = {"hyperparameters": {"step": 1}, **settings_of(feature, folder)}
    estimator, sites = settings.pop("estimator", EveryRole), settings.pop("sites", 3)
    parts = [(np.full((4, 3), site / sites, "f4"), np.ones(4, "f4")) for site in range(sites)]
    where = {"store": folder / "jobs", "state_dir": folder / "state"}
    return simulate(estimator, parts, job="job", rounds=2, **where, **settings)


if __name__ == "__main__":
    for feature in sys.argv[1:]:
        (STORED_FEATURES / feature).mkdir(parents=True)
        # Like a deployed job, it records no hash of its code, which later releases may edit.
        with patch("sedna_like.simulation.job.fingerprint", return_value={}):
            run_job(feature, STORED_FEATURES / feature)
