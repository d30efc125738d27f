"""PyTorch models in the model store, and their export to ONNX."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from sedna_like import DataSource
from sedna_like.catalog.references import StoredModel
from sedna_like.data import Schema
from sedna_like.errors import InputError
from sedna_like.models import ModelStore, export
from tests.models.torch_kinds import Calling
from tests.support.jobs import Adder, finish
from tests.support.processes import ROOT
from tests.support.torch_models import Classifier, blobs, same

pytestmark = pytest.mark.slow

X, Y = blobs()


def test_a_round_becomes_onnx_that_predicts_alike_with_the_job_s_scaling(job, tmp_path):
    table = DataSource(100 * X, Y, columns=list("abcd"))
    aggregator = job.aggregator(workers=1, standardize=True)
    site = finish(job.worker("a", Classifier, table), aggregator)
    version = export(Classifier, job=job.name, store=job.store, models=tmp_path / "models")
    store = ModelStore(tmp_path / "models")
    model, expected = store.get("job"), site.predict((X - X.mean(0)) / X.std(0))
    assert version.format == "onnx"
    for count in (1, 40):
        assert model.predict(100 * X[:count]) == pytest.approx(expected[:count], abs=1e-4)
    with pytest.raises(InputError, match=r"takes rows of \(4,\)"):
        model.backend.predict(X[0])
    store.download(version, file := tmp_path / "job.onnx")
    assert str(ROOT).encode() not in file.read_bytes()
    assert store.get(store.put("copy", file)).schema == model.schema
    file.write_bytes(file.read_bytes()[:-99])
    (tmp_path / "job.onnx.json").unlink()
    with pytest.raises(InputError, match="damaged"):
        store.put("cut", file)


def test_a_job_with_local_tensors_is_exported_from_a_site_s_output(job, tmp_path):
    recipe, output = (
        type("Own", (Classifier,), {"local_layers": ("4",)}),
        tmp_path / "a.safetensors",
    )
    site = job.worker("a", recipe, (X, Y), settings={"output": output})
    site = finish(site, job.aggregator(workers=1))
    options = {"models": tmp_path / "models", "data": X, "format": "safetensors"}
    with pytest.raises(InputError, match=r"lacks the local tensors.*models put"):
        export(recipe, job=job.name, store=job.store, **options)
    store = ModelStore(tmp_path / "models")
    store.put("site", output), store.put("instance", site)
    export(recipe, model="site", name="again", **options)
    for name in ("site", "instance", "again"):
        assert same(store.get(name, estimator=recipe).backend.get_weights(), site.get_weights())


class Two(nn.Linear):
    def forward(self, left, right):
        return {"sum": super().forward(left + right), "gap": left - right}


def test_several_inputs_and_outputs_in_bfloat16(tmp_path):
    store, module = ModelStore(tmp_path), Two(4, 2).bfloat16()
    store.put("two", module)
    inputs = {"right": -2 * X, "left": X}
    export(module, model="two", name="edge", models=tmp_path, data=inputs)
    assert store.get("edge").predict(inputs)["gap"] == pytest.approx(3 * X, abs=1e-5)


def test_what_onnx_would_lose_is_refused(tmp_path):
    class Clipping(Classifier):
        def predict(self, data):
            return super().predict(np.clip(data, -5, 5))

    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x) if x.sum() > 0 else x

    class Plain(Adder):
        def predict(self, data):
            return data

    for estimator, message in (
        (Clipping(), "does more than run its model"),
        (Branching(4, 4), "cannot convert the model to ONNX.*data-dependent"),
        (Plain(), "holds no PyTorch module"),
    ):
        ModelStore(tmp_path).put("m", estimator)
        with pytest.raises(InputError, match=message):
            export(estimator, model="m", name="edge", models=tmp_path, format="onnx", data=X)


def adding(tensor):
    """Return a model from elsewhere, which adds `tensor` to exactly one row."""
    x, y = (onnx.helper.make_tensor_value_info(name, 1, [1, 2]) for name in "xy")
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Add", ["x", "w"], ["y"])], "add", [x], [y], [tensor]
    )
    model = onnx.helper.make_model(
        graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 18)]
    )
    return StoredModel("onnx", model.SerializeToString(), Schema())


def test_a_file_from_elsewhere_may_take_single_rows_but_reads_no_other_file(tmp_path, monkeypatch):
    store, tensor = ModelStore(tmp_path), onnx.numpy_helper.from_array(np.float32([1, 2]), "w")
    assert store.get(store.put("m", adding(tensor))).predict(np.eye(2)).tolist() == [[2, 2], [1, 3]]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.bin").write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, "rows.bin")
    tensor.ClearField("raw_data")
    with pytest.raises(InputError, match="ONNX Runtime cannot run"):
        store.get(store.put("m", adding(tensor)))


class Projecting(Classifier):
    """Keeps a random projection in a plain attribute, which is not in the `state_dict`."""

    def draw(self):
        return torch.randn(4, 4)

    def build(self):
        projection = self.draw()
        return Calling(lambda head, x: head(x @ projection), nn.Linear(4, 3))


def test_a_random_tensor_outside_the_weights_is_the_job_s_own(job, tmp_path):
    output = tmp_path / "site.safetensors"
    site = job.worker("a", Projecting, (X, Y), settings={"output": output})
    site = finish(site, job.aggregator(workers=1, seed=7))
    options = {"models": tmp_path / "models", "data": X}
    export(Projecting, job=job.name, store=job.store, **options)
    model = ModelStore(tmp_path / "models").get(job.name)
    assert model.predict(X) == pytest.approx(site.predict(X), abs=1e-4)

    class Unseeded(Projecting):
        def draw(self):
            return torch.tensor(np.random.default_rng().normal(size=(4, 4)), dtype=torch.float32)

    for estimator, source in (
        (Unseeded, {"job": job.name, "store": job.store}),
        (Projecting, {"job": job.name, "store": job.store, "format": "safetensors"}),
        (Projecting, {"model": str(output), "name": "site"}),
    ):
        with pytest.raises(InputError, match=r"not in its state_dict.*register_buffer"):
            export(estimator, **source, **options)


def test_a_statistic_outside_the_weights_stops_the_export(job, tmp_path):
    class Centring(nn.Linear):
        mean = 0.0

        def forward(self, x):
            if self.training:
                self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
            return super().forward(x - self.mean)

    recipe = type("Centred", (Classifier,), {"build": lambda _: Centring(4, 3)})
    # A job refuses to train this module, so the round comes from one with the same weights.
    plain = type("Plain", (Classifier,), {"build": lambda _: nn.Linear(4, 3)})
    finish(job.worker("a", plain, (X + 1, Y)), job.aggregator(workers=1))
    with pytest.raises(InputError, match="not in its state_dict"):
        export(recipe, job=job.name, store=job.store, models=tmp_path, data=X + 1)


def test_the_estimator_is_compared_without_tf32(tmp_path):
    class Rounding(nn.Linear):
        """Is as far off as a GPU may be, whenever its convolutions would use TF32."""

        def forward(self, x):
            is_exact = torch.compiler.is_exporting() or convolutions.fp32_precision == "ieee"
            return super().forward(x) * (1 if is_exact else 1.01)

    convolutions, module = torch.backends.cudnn.conv, Rounding(4, 2)
    ModelStore(tmp_path).put("m", module)
    version = export(module, model="m", name="edge", models=tmp_path, data=X)
    assert version.origin["difference"] < 1e-5
    assert convolutions.fp32_precision == "tf32"
