"""FederatedLearningJobs whose workers are cheap: a NumPy estimator, in a ConfigMap."""

import time

import numpy as np
import yaml

from tests.support.waiting import wait_until

MODEL = """
import atexit, pathlib, time
import numpy as np

class Adder:
    weights = [np.zeros(2)]
    def get_weights(self): return self.weights
    def set_weights(self, weights): self.weights = weights
    def evaluate(self, data): return {"loss": self.weights[0][0]}
    def train(self, data, round_number, step=1, held_from=0, gate="", note=None):
        print("note:", repr(note), flush=True)
        while 0 < held_from <= round_number and not pathlib.Path(gate).exists():
            time.sleep(0.1)
        self.weights = [self.weights[0] + step]
        return {"step": step}

class Lingering(Adder):
    def __init__(self): atexit.register(time.sleep, 600)

class Broken(Adder):
    def train(self, data): raise ZeroDivisionError("the estimator's own fault")
"""


def resource(sites=("a", "b"), name="job", **sections):
    """Return a valid resource, with each of `sections` merged into its part of the spec."""
    spec = {
        "store": {"claim": "store"},
        "aggregator": {"rounds": 3},
        "worker": {
            "configMap": "code",
            "estimator": "model.py:Adder",
            "trainData": "/data/rows.npz",
            "dataClaim": "data",
        },
        "sites": [site if isinstance(site, dict) else {"name": site} for site in sites],
    }
    for key, value in sections.items():
        spec[key] = spec[key] | value if key in ("aggregator", "worker") else value
    head = {"apiVersion": "sedna-like.io/v1", "kind": "FederatedLearningJob"}
    return head | {"metadata": {"name": name}, "spec": spec}


def held_from(round_number):
    """Hyperparameters with which a site does not finish this round before `release()`."""
    return {"hyperparameters": {"held_from": round_number, "gate": "/data/open"}}


class Namespace:
    """A new namespace, with the code and the claims that `resource()` refers to."""

    def __init__(self, cluster, kubelet):
        self.cluster, self.kubelet = cluster, kubelet
        self.name = cluster.new_namespace()
        self.create("configmaps", "code", data={"model.py": MODEL})
        size = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
        for claim in ("data", "state", "store"):
            self.create("persistentvolumeclaims", claim, spec=size)
        self.data, self.store = (kubelet.claim_folder(self.name, c) for c in ("data", "store"))
        np.savez(self.data / "rows.npz", x=np.zeros((3, 1)), y=np.zeros(3))

    def release(self):
        (self.data / "open").touch()

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("--namespace", self.name, *arguments, **options)

    def apply(self, *documents, **options):
        return self.kubectl("apply", "-f", "-", stdin=yaml.safe_dump_all(documents), **options)

    def create(self, plural, name, **content):
        body = {"metadata": {"name": name}, **content}
        assert self.cluster.call("POST", self._path(plural), body)

    def get(self, plural, name):
        return self.cluster.call("GET", f"{self._path(plural)}/{name}")

    def find(self, plural):
        items = self.cluster.call("GET", self._path(plural))["items"]
        return {item["metadata"]["name"]: item for item in items}

    def secrets(self):
        """Return the files of each Secret."""
        return {name: secret["data"] for name, secret in self.find("secrets").items()}

    def pods(self, prefix=""):
        return self.kubelet.pods_of(self.name, prefix)

    def status(self, name="job"):
        """Return the status, with each condition that holds under its type."""
        found = self.get("federatedlearningjobs", name)
        status = found.get("status", {})
        if status.get("observedGeneration") != found["metadata"]["generation"]:
            return {}
        return status | {c["type"]: c for c in status["conditions"] if c["status"] == "True"}

    def wait_for(self, name="job", reason=None, **expected):
        """Wait for these values in the status, and for `reason` to be what degrades the job."""

        def reached():
            time.sleep(0.1)  # to leave the cores to the pods
            status = self.status(name)
            has_reason = reason is None or status.get("Degraded", {}).get("reason") == reason
            return has_reason and expected.items() <= status.items() and status

        return wait_until(reached, f"{reason or ''} {expected}")

    def describe(self):
        statuses = [found.get("status") for found in self.find("federatedlearningjobs").values()]
        pods = [*self.kubelet.pods_of("sedna-like"), *self.pods()]
        return yaml.safe_dump(statuses) + "".join(f"--- {p.name}\n{p.log[-2000:]}\n" for p in pods)

    def _path(self, plural):
        root = {
            "federatedlearningjobs": "/apis/sedna-like.io/v1",
            "jobs": "/apis/batch/v1",
            "networkpolicies": "/apis/networking.k8s.io/v1",
        }.get(plural, "/api/v1")
        return f"{root}/namespaces/{self.name}/{plural}"
