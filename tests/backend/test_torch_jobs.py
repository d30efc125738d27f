"""PyTorch sites in jobs."""

import json
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.utils.data import DataLoader, TensorDataset

from sedna_like.backend import TorchBackend
from sedna_like.errors import InputError
from tests.support.jobs import Job, finish
from tests.support.processes import ROOT
from tests.support.torch_models import Classifier, Line, OwnLoop, blobs, network, same

pytestmark = pytest.mark.slow


class Personal(Classifier):
    keep_optimizer = True
    local_layers = ("BatchNorm",)


@pytest.mark.parametrize("recipe", [Personal, OwnLoop])
def test_a_job_that_is_stopped_after_each_round_ends_with_the_same_bytes(recipe, tmp_path):
    def run(name, *stops):
        job, settings = Job(tmp_path / name), {"state_dir": tmp_path / f"{name}-state"}
        # To find its backend, one thread would build a model from the generator of the other.
        settings["backend"] = "torch"
        for rounds in stops:
            aggregator = job.aggregator(rounds=rounds, seed=7)
            sites = [job.worker(f"s{i}", recipe, blobs(seed=i), settings=settings) for i in (1, 2)]
            finish(aggregator, *sites)
        return [
            tensor.numpy(force=True) for tensor in sites[0].result().model.state_dict().values()
        ]

    assert same(run("calm", 3), run("stopped", 1, 2, 3))


def test_the_output_is_a_state_dict_with_the_site_s_local_layers(job, tmp_path):
    x, y = blobs()
    labelled, output = (x, np.array(["a", "b", "c"])[y]), tmp_path / "site.safetensors"
    aggregator = job.aggregator(rounds=8, strategy="fedprox")
    a = job.worker("a", Personal, labelled, labelled, {"output": output}, learning_rate=0.05)
    last = finish(aggregator, a, job.worker("b", Personal, labelled, learning_rate=0.05))
    assert len(last.weights) == 4
    plain = network().eval()
    plain.load_state_dict(safetensors.torch.load_file(output))
    right = plain(torch.tensor(x).float()).argmax(1).numpy() == y
    assert last.eval_metrics["accuracy"] == pytest.approx(right.mean())
    assert right.mean() > 0.7
    assert plain[1].num_batches_tracked == 16
    resumed = TorchBackend(Personal, fine_tune_from=job.store / job.name).get_weights()
    assert same(resumed[:2] + resumed[-2:], last.weights)


@pytest.mark.parametrize("first", ["keras", "torch"])
def test_keras_and_pytorch_never_share_a_job_though_their_shapes_agree(job, first):
    import keras

    def dense():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    founder, stranger = (dense, Line) if first == "keras" else (Line, dense)
    finish(job.aggregator(workers=1, rounds=1), job.worker("a", founder))
    manifest = json.loads(next(job.store.glob("job/rounds/*")).read_text())
    assert manifest["layout"]["framework"] == ("" if first == "keras" else "pytorch")
    aggregator = job.aggregator(workers=1, rounds=2)
    with pytest.raises(InputError, match="never share weights, because PyTorch's kernels are"):
        job.worker("b", stranger).result()
    finish(aggregator, job.worker("a", founder))
    if first == "keras":
        with pytest.raises(InputError, match="never share weights"):
            Line().load(job.store / job.name)


class Noisy(TensorDataset):
    def __getitem__(self, row):
        x, y = super().__getitem__(row)
        return x + np.random.normal() + torch.randn(4), y


def test_a_loader_with_worker_processes_gives_the_same_bytes_each_time(tmp_path):
    options = {"num_workers": 2, "persistent_workers": True, "generator": torch.Generator()}
    loader = DataLoader(Noisy(*map(torch.tensor, blobs())), 8, True, **options)

    def run(name):
        job = Job(tmp_path / name)
        return finish(job.aggregator(workers=1, seed=1), job.worker("a", Classifier, loader))

    first = run("first")
    assert first.workers == {"a": 40}
    assert same(first.weights, run("second").weights)


SEDNA = """
import os, sys
os.environ |= {"BACKEND_TYPE": "TORCH", "MODEL_URL": "models"}
from sedna_like.compat.backend import set_backend
import sedna_like.backend
from sedna_like.backend import TorchEstimator
assert "torch" not in sys.modules
from sedna_like.compat.datasources import BaseDataSource
from tests.support.torch_models import *

torch.manual_seed(4)
expected = network()
torch.manual_seed(4)
backend = set_backend(OwnLoop)
assert isinstance(backend, sedna_like.backend.TorchBackend)
assert same(backend.get_weights(), [tensor.numpy() for tensor in expected.state_dict().values()])
assert backend.weight_roles()[4:7] == ["statistic", "statistic", "integer"]

source = BaseDataSource()
source.x, source.y = blobs()
backend = set_backend(Classifier)
assert backend.train(source, epochs=2)["num_samples"] == 40
print(backend.save())
assert (set_backend(Classifier).predict(source.x) == backend.predict(source.x)).all()
assert not {"tensorflow", "keras"} & sys.modules.keys()
"""


def test_sedna_s_backend_stands_on_ours_and_leaves_the_seeds_to_the_script(start):
    output = start(sys.executable, "-c", SEDNA, env={"PYTHONPATH": str(ROOT)}).wait()
    assert "models/model_finetune_pytorch.safetensors" in output
