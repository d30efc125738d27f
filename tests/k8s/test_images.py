"""Every setting of the resource works in pods that have only their images' packages."""

import re
import tempfile
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import pytest
from cryptography import x509
from PIL import Image

from sedna_like.k8s.images import Images
from sedna_like.k8s.keys import issue_keys
from sedna_like.k8s.manifests import manifests
from sedna_like.k8s.resource import Aggregator, FederatedJob, Site
from sedna_like.storage.checkpoints import read_history
from sedna_like.transport.certificates import key_hash_of
from tests.support import images
from tests.support.resources import MODEL, resource
from tests.support.tls import write_folder
from tests.support.waiting import free_address, wait_until

PLACEMENT = {"image", "template", "node", "useOutsideAddress", "name", "external"}
"""The fields that say where a pod runs, and so need nothing of its image."""
PEERS = "the other sites' keys"
CODE = {
    "model.py": MODEL,
    "hooks.py": "def schedule(round): return {'step': 2}\ndef after(checkpoint): print(checkpoint)",
    "schema.toml": 'classes = ["no", "yes"]',
    "by_keras.py": """
import keras
from sedna_like import KerasEstimator

class Pixels(KerasEstimator):
    def build(self):
        model = keras.Sequential([keras.Input((4, 4, 1)), keras.layers.Dense(2, "softmax")])
        model.compile("sgd", "sparse_categorical_crossentropy")
        return model
""",
    "by_torch.py": """
import torch
from sedna_like import TorchEstimator

class Linear(TorchEstimator):
    def build(self): return torch.nn.Linear(1, 2)
    def loss(self, output, target): return torch.nn.functional.cross_entropy(output, target)
""",
}
TABLE = {"trainData": "/data/rows.csv", "label": "label", "features": ["size"]}
JOBS = {
    "masked-tables": resource(
        [
            {"name": "a", "trainData": "/data/rows.xlsx", "sheet": "rows"},
            {"name": "b", "trainData": "/data/rows.parquet"},
            {"name": "c", "trainData": "/data/bare.csv", "decimal": ",", "encoding": "cp1252"}
            | {"columnNames": ["size", "ward", "note", "label"]},
        ],
        aggregator={"rounds": 2, "quorum": 3, "roundTimeout": 300, "lostAfter": 100}
        | {"forgetAfter": 1000, "giveUpAfter": 300, "seed": 1, "strategy": "fedavg"}
        | {"secureAggregation": True, "secureRange": 10, "standardize": True}
        | {"classes": ["no", "yes"], "configMap": "code", "afterRound": "hooks.py:after"}
        | {"hyperparameters": {"step": 2}},
        worker={"label": "label", "categories": ["ward"], "ignore": ["note"], "missing": "drop"}
        | {"stateClaim": "state-{site}", "requireSecureAggregation": True, "minPeers": 2}
        | {"peers": PEERS, "minCount": 2, "withhold": ["histograms"], "disclose": ["errors"]}
        | {"lockParams": True, "hyperparameters": {"step": 2}, "auditLog": "/state/audit.jsonl"}
        | {"giveUpAfter": 300, "startAfresh": ["state"]},
    ),
    "buffered-text": resource(
        ["a"],
        aggregator={"rounds": 2, "bufferSize": 1, "maxStaleness": 2, "sampleSize": 1}
        | {"compression": "strong", "compressionStep": 2, "keepLast": 1, "patience": 5}
        | {"bestMetric": "max:loss", "configMap": "code", "schema": "schema.toml"}
        | {"hyperparameterSchedule": "hooks.py:schedule"},
        worker={"trainData": "/data/rows.csv", "validData": "/data/rows.csv", "label": "label"}
        | {"text": ["note"], "ignore": ["ward", "size"], "backend": "numpy"},
    ),
    "site-privacy": resource(
        aggregator={"rounds": 1, "siteEpsilon": 8, "siteDelta": 1e-5, "stateClaim": "key"}
        | {"privacyKey": "/state/privacy.key", "strategyParams": {"clip_norm": 1}}
        | {"classes": ["no", "yes"]},
        worker=TABLE,
    ),
    "private-torch": resource(
        ["a"],
        aggregator={"rounds": 1, "classes": ["no", "yes"]},
        worker=TABLE
        | {"estimator": "by_torch.py:Linear", "backend": "torch", "stateClaim": "state"}
        | {"epsilon": 8, "delta": 1e-5, "ledger": "/state/ledger", "gradientClip": 2}
        | {"output": "/state/model.safetensors"},
    ),
    "analysis": resource(
        ["a", "b", "c"],
        aggregator={"rounds": None, "analysis": "regression"},
        worker={"estimator": None, "trainData": "/data/rows.csv", "label": "ward"}
        | {"features": ["size"], "stateClaim": "state-{site}"},
    ),
    "keras-masks": resource(
        ["a"],
        aggregator={"rounds": 1, "configMap": "code", "initialModel": "start.keras"},
        worker={"estimator": "by_keras.py:Pixels", "backend": "keras", "trainData": "/data/scans"}
        | {"imageSize": [4, 4], "channels": 1, "pixelRange": [-1, 1], "maskValues": ["0", "200"]}
        | {"fineTuneFrom": "start.keras"},
    ),
}


def test_each_setting_of_the_resource_is_in_a_job_that_is_run():
    specs = [job["spec"] for job in JOBS.values()]
    given = {
        Aggregator: [spec["aggregator"] for spec in specs],
        Site: [section for spec in specs for section in (spec["worker"], *spec["sites"])],
    }
    for kind, sections in given.items():
        fields = {field.encode_name for field in msgspec.structs.fields(kind)}
        assert not fields.difference(PLACEMENT, *sections), "Add these to a job in JOBS."


def test_the_images_have_the_extras_that_their_commands_need():
    assert set(images.WORKER_EXTRAS) == images.PROJECT["optional-dependencies"].keys() - {
        "dev",
        "k8s",
    }
    assert images.of_extras(["http", "k8s", "privacy"]) <= images.installed_by("aggregator")
    assert not images.needed_by(images.installed_by("aggregator")) & {"tensorflow", "torch"}


@pytest.fixture(scope="module")
def pythons(tmp_path_factory):
    """The Python of each image, by the image's name in a pod."""
    return {
        getattr(Images(), f"{name}_image"): images.environment(
            tmp_path_factory.mktemp(name), images.installed_by(name)
        )
        for name in ("aggregator", "worker")
    }


@pytest.fixture
def volumes(tmp_path):
    """A folder that holds the ConfigMap `code` and the claim `data`."""
    write_folder(tmp_path / "code", {name: text.encode() for name, text in CODE.items()})
    (data := tmp_path / "data").mkdir()
    table = pd.DataFrame({"size": np.arange(40) / 8, "ward": 1, "note": "seen", "label": "no"})
    table.loc[20:, ["ward", "label"]] = 2, "yes"
    table.to_csv(data / "rows.csv", index=False)
    table.to_csv(data / "bare.csv", index=False, header=False, sep=";", decimal=",")
    table.to_excel(data / "rows.xlsx", index=False, sheet_name="rows")
    table.to_parquet(data / "rows.parquet")
    for folder in ("images", "masks"):
        (data / "scans" / folder).mkdir(parents=True)
        for number in range(4):
            pixels = np.eye(8, dtype=np.uint8) * 200
            Image.fromarray(pixels).save(data / "scans" / folder / f"{number}.png")
    return tmp_path


def pods_of(given):
    """Return the pods of a resource, and the files of its Secrets."""
    worker = given["spec"]["worker"]
    plain = {key: value for key, value in worker.items() if value != PEERS}
    keys = issue_keys(FederatedJob.parse(given | {"spec": given["spec"] | {"worker": plain}}))
    if "peers" in worker:
        certificates = (x509.load_pem_x509_certificate(each["tls.crt"]) for each in keys.values())
        plain["peers"] = list(map(key_hash_of, certificates))
    job = FederatedJob.parse(given | {"spec": given["spec"] | {"worker": plain}})
    jobs = (each for each in manifests(job, keys, Images()) if each["kind"] == "Job")
    return [each["spec"]["template"]["spec"] for each in jobs], keys


def folder_of(volume, root):
    """Return the folder that stands for a pod's volume: the one of its source's name, if any."""
    [source] = (value for key, value in volume.items() if key != "name")
    name = source.get("claimName") or source.get("secretName") or source.get("name")
    return root / name if name else Path(tempfile.mkdtemp(dir=root))


@pytest.mark.slow
@pytest.mark.xdist_group("images")
@pytest.mark.parametrize("name", JOBS)
def test_a_job_runs_on_its_images_packages(name, pythons, volumes, start):
    pods, keys = pods_of(JOBS[name])
    for secret, files in keys.items():
        write_folder(volumes / secret, files)
    if "initialModel" in JOBS[name]["spec"]["aggregator"]:
        save = "import by_keras; by_keras.Pixels().build().save('start.keras')"
        start(pythons[Images().worker_image], "-c", save, cwd=volumes / "code").wait()
    address, running = free_address(), []
    for pod in pods:
        [container] = pod["containers"]
        mounts = {each["name"]: folder_of(each, volumes) for each in pod["volumes"]}
        own = {"listen": address, "aggregator": address, "metrics-listen": free_address()}
        own["outcome-file"] = mounts["tmp"] / "outcome"
        arguments = []
        for argument in container["args"]:
            flag = argument.removeprefix("--").partition("=")[0]
            mounted = re.sub(r"=/(\w+)", lambda m: f"={mounts.get(m[1])}", argument)  # noqa: B023
            arguments.append(
                f"--{flag}={own[flag]}" if "=" in argument and flag in own else mounted
            )
        command = pythons[container["image"]], "-m", "sedna_like", *arguments
        home = f"HOME={mounts['tmp']}"
        running.append(start("env", "-i", home, *command, cwd=mounts.get("code", mounts["tmp"])))
    wait_until(lambda: any(each.popen.poll() is not None for each in running))
    for process in sorted(running, key=lambda each: each.popen.poll() is None):
        process.wait()
    history = read_history(volumes / "store", "job")
    assert history[-1].record.status == "finished"
    assert len(history[-1].record.sites) == len(pods) - 1


@pytest.mark.slow
@pytest.mark.xdist_group("images")
def test_the_aggregators_image_can_run_the_operator_and_nothing_of_a_framework(pythons, start):
    python = ["env", "-i", pythons[Images().aggregator_image], "-c"]
    start(*python, "import sedna_like.k8s.operator, aiohttp, jinja2").wait()
    assert "No module named 'keras'" in start(*python, "import keras").wait(1)
