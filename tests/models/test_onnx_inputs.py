"""What an ONNX export takes and gives: lengths, indices, precision, and several of either."""

import json
from urllib.error import HTTPError
from urllib.request import urlopen

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

from sedna_like import DataSource
from sedna_like.cli.app import run
from sedna_like.errors import InputError
from sedna_like.inference import InferenceClient, InferenceServer, LiveModel
from sedna_like.models import ModelStore, export
from tests.models.torch_kinds import (
    PICTURES,
    RANDOM,
    SERIES,
    TOKENS,
    Calling,
    Result,
    branching,
    encoder,
    pooled,
    recurrent,
    u_net,
)
from tests.support.waiting import free_address

pytestmark = pytest.mark.slow

MASKED = {"input_ids": TOKENS, "mask": (np.arange(8) < RANDOM.integers(1, 9, (12, 1))).astype(int)}


@pytest.fixture
def exported(tmp_path):
    def convert(module, data, **options):
        ModelStore(tmp_path).put("module", module.eval())
        export(module, model="module", name="edge", models=tmp_path, data=data, **options)
        return ModelStore(tmp_path).get("edge")

    return convert


def answer(module, *inputs, **keywords):
    with torch.no_grad():
        keywords = {name: torch.as_tensor(part) for name, part in keywords.items()}
        return module(*map(torch.as_tensor, inputs), **keywords)


def close(tensor, within=1e-5):
    return pytest.approx(tensor.numpy(), abs=within)


def flat(x):
    return x.view(len(x), -1)


@pytest.mark.parametrize(
    ("module", "rows", "declared", "taken", "refused"),
    [
        (recurrent(nn.LSTM), SERIES, (None, 4), [(1, 4), (50, 4)], [(8, 5)]),
        (recurrent(nn.GRU), SERIES, (None, 4), [(1, 4), (50, 4)], []),
        (recurrent(nn.RNN), SERIES, (8, 4), [(8, 4)], [(9, 4)]),
        (u_net(), PICTURES, (2, None, None), [(2, 6, 22)], [(2, 7, 8)]),
        (branching(), SERIES, (None, 4), [(40, 4)], [(41, 4)]),
        (nn.InstanceNorm1d(8, affine=True), SERIES, (8, None), [(8, 30)], [(8, 1)]),
        (Calling(lambda head, x: head(flat(x)), nn.Linear(32, 2)), SERIES, (8, 4), [(8, 4)], []),
    ],
    ids=["LSTM", "GRU", "RNN", "even sides", "if on the length", "not 1", "flattened"],
)
def test_lengths_stay_as_open_as_the_trace_holds(exported, module, rows, declared, taken, refused):
    model = exported(module, rows)
    assert model.estimator.inputs[0].shape == (None, *declared)
    for shape in taken:
        for count in (1, 5):
            x = RANDOM.normal(size=(count, *shape)).astype("f4")
            assert model.predict(x) == close(answer(module, x), 1e-4)
    for shape in refused:
        with pytest.raises(InputError, match=r"refuses the batch|takes rows of"):
            model.predict(np.ones((2, *shape), "f4"))


def test_a_length_that_the_trace_hides_is_fixed(exported, caplog):
    def scaled(x):
        # While it is traced, a size is no int.
        return x.sum(1) / (x.shape[1] if isinstance(x.shape[1], int) else 8)

    model = exported(Calling(lambda head, x: head(scaled(x)), nn.Linear(4, 2)), SERIES)
    assert model.estimator.inputs[0].shape == (None, 8, 4)
    assert "refuse all but those of the data" in caplog.text


def without_autocast(table, ids):
    with torch.autocast("cpu", enabled=False):
        return table(ids)


@pytest.mark.parametrize(
    "module",
    [
        nn.Embedding(10, 2),
        nn.EmbeddingBag(10, 2),
        Calling(without_autocast, nn.Embedding(10, 2)),
        Calling(lambda head, ids: head(functional.one_hot(ids, 10).float()), nn.Linear(10, 2)),
        Calling(lambda t, ids: t.weight.index_select(0, ids[:, -1]), nn.Embedding(10, 2)),
        Calling(lambda t, ids: t.weight.T.expand(len(ids), 10).gather(1, ids), nn.Embedding(10, 1)),
    ],
    ids=["embedding", "bag", "autocast", "one_hot", "index_select", "gather"],
)
def test_an_index_that_pytorch_refuses_is_refused_by_the_file(exported, tmp_path, module):
    model = exported(module, TOKENS)
    assert model.predict([[0, 9.0]]) == close(answer(module, [[0, 9]]))
    with pytest.raises(InputError, match="is negative or too large"):
        model.predict([[0, -1]])
    for token in (10, -11, 9.7, np.nan):
        with pytest.raises(InputError, match=r"refuses the batch|whole numbers"):
            model.predict([[0, token]])
    bare = onnxruntime.InferenceSession(ModelStore(tmp_path).read(model.version))
    with pytest.raises(Exception, match="is negative or too large"):
        bare.run(None, {"input": np.array([[0, -1]])})


def test_an_index_from_the_end_is_taken_where_pytorch_takes_it(exported):
    module = Calling(lambda table, ids: table.weight[ids], nn.Embedding(10, 2))
    assert exported(module, TOKENS).predict([[-1]]) == close(answer(module, [[9]]))


def test_a_refusal_that_the_file_cannot_hold_stops_the_export(exported):
    def checking(table, ids):
        if not torch.compiler.is_exporting() and ids.min() < 0:
            raise ValueError("negative")
        return table.weight[ids]

    with pytest.raises(InputError, match="answers for the number -1, which the model refuses"):
        exported(Calling(checking, nn.Embedding(10, 2)), TOKENS)


def test_the_module_s_assertions_are_kept(exported):
    def asserting(head, x):
        torch._check(x.max().item() < 9)
        torch._assert_async((x > -9).all())
        return head(x)

    model = exported(Calling(asserting, nn.Linear(4, 2)), SERIES)
    for value in (10, -10):
        with pytest.raises(InputError, match="an assertion of the model"):
            model.predict(np.full((1, 8, 4), value))


def test_bytes_do_not_wrap(exported):
    module = Calling(lambda head, x: head(x / 255), nn.Linear(8, 2))
    model = exported(module, TOKENS.astype("u1"))
    assert model.predict([[255] * 8]) == close(answer(module, [[255] * 8]))
    with pytest.raises(InputError, match="as uint8"):
        model.predict([[300] * 8])


def test_float64_is_narrowed_only_where_the_runtime_lacks_it(exported):
    # In float32, nothing of the pictures would be left beside the offset.
    network = pooled(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.GELU(), nn.MaxPool2d(2))
    module = Calling(lambda layers, x: layers(x - 1e10), network).double()
    x = PICTURES.astype("f8") + 1e10
    model = exported(module, x)
    assert model.predict(x).dtype == np.float64
    assert model.predict(x) == close(answer(module, x))
    assert model.predict(x[:0]).shape == (0, 3)
    module = recurrent(nn.LSTM).double()
    assert exported(module, SERIES).predict(SERIES) == close(answer(module, SERIES.astype("f8")))


def test_a_squeezed_output_keeps_a_single_row(exported):
    module = Calling(lambda head, x: head(x[:, 0]).squeeze(), nn.Linear(4, 1))
    assert exported(module, SERIES).predict(SERIES[:1]).shape == (1,)


def test_the_outputs_in_an_object_are_named_and_one_can_be_kept(exported):
    module = Calling(lambda head, x: Result(head(x), hidden=(x, 2 * x)), nn.Linear(4, 2))
    rows = RANDOM.normal(size=(300, 4)).astype("f4")
    outputs = exported(module, rows).predict(rows)
    assert list(outputs) == ["logits", "hidden_0", "hidden_1"]
    assert outputs["logits"] == close(answer(module, rows).logits)
    assert exported(module, rows, keep_output="hidden_1").predict(rows) == pytest.approx(2 * rows)
    with pytest.raises(InputError, match=r"no output 'scores'.*'logits'"):
        exported(module, rows, keep_output="scores")
    with pytest.raises(InputError, match="only for the format onnx"):
        exported(module, rows, keep_output="logits", format="safetensors")


def test_a_nested_tuple_exports_though_the_rows_are_not_its_first_axis(exported):
    module = nn.LSTM(4, 3, batch_first=True)
    outputs = exported(module, np.tile(SERIES, (20, 1, 1))).predict(SERIES)
    assert outputs["output_1_0"] == close(answer(module, SERIES)[1][0])


def test_an_input_keeps_a_name_that_an_output_shares(exported):
    module = Calling(lambda head, x, y: {"x": head(x), "sum": x + y}, nn.Linear(4, 2))
    rows = {"x": SERIES, "y": SERIES}
    assert exported(module, rows).predict(rows)["sum"] == pytest.approx(2 * SERIES)


def test_keyword_inputs_take_any_length_up_to_the_model_s_limit(exported):
    module = encoder()
    model = exported(module, MASKED)
    for length in (1, 12):
        rows = {"input_ids": RANDOM.integers(0, 10, (3, length)), "mask": np.ones((3, length), int)}
        assert model.predict(rows) == close(answer(module, **rows).logits)
    for rows, message in (
        (dict.fromkeys(MASKED, np.ones((3, 13), int)), "refuses the batch"),
        (MASKED | {"mask": MASKED["mask"][:, :1]}, "refuses the batch"),
        (MASKED | {"token_type_ids": TOKENS}, "no input 'token_type_ids'"),
    ):
        with pytest.raises(InputError, match=message):
            model.predict(rows)


def test_the_commands_read_several_inputs_from_a_file(exported, tmp_path, capsys):
    module, file = encoder().eval(), str(tmp_path / "rows.npz")
    logits = answer(module, **MASKED).logits
    x = np.zeros(12, [(name, "i8", 8) for name in MASKED])
    x["input_ids"], x["mask"] = MASKED.values()
    labels = logits.argmax(1).numpy() ^ (np.arange(12) < 3)
    np.savez(file, x=x, y=labels)
    exported(module, file)
    flags = [file, "--model", "edge", "--models", str(tmp_path), "--json"]
    assert run(["predict", *flags]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert np.array([each["output"] for each in printed]) == close(logits)
    assert run(["evaluate", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["metrics"]["accuracy"] == 0.75


def test_several_inputs_are_served_over_http_through_an_update(exported, tmp_path):
    def ask(**inputs):
        tensors = [
            {"name": name, "datatype": "INT64", "shape": part.shape, "data": part.tolist()}
            for name, part in inputs.items()
        ]
        body = json.dumps({"inputs": tensors}).encode()
        with urlopen(f"http://{http}/v2/models/edge/infer", body) as reply:
            (output,) = json.load(reply)["outputs"]
        return np.reshape(output["data"], output["shape"])

    first, second, http = encoder(), encoder(), free_address()
    exported(first, MASKED)
    with (
        LiveModel("edge", models=tmp_path) as live,
        InferenceServer(live, listen=free_address(), http=http).running(),
    ):
        assert ask(**MASKED) == close(answer(first, **MASKED).logits)
        exported(second, MASKED)
        live.refresh()
        assert ask(**MASKED) == close(answer(second, **MASKED).logits)
        with pytest.raises(HTTPError) as refusal:
            ask(**MASKED | {"input_ids": -TOKENS})
        with refusal.value as reply:
            assert "negative or too large" in json.load(reply)["error"]


def test_several_inputs_are_served_over_grpc(exported):
    module = encoder()
    server = InferenceServer(exported(module, MASKED), listen="127.0.0.1:0")
    with server.running() as address, InferenceClient(address) as client:
        assert client.predict(MASKED) == close(answer(module, **MASKED).logits)


def test_a_single_logit_of_several_positional_inputs_is_no_probability(exported):
    module = Calling(lambda head, a, b: head(a - b) - 5, nn.Linear(4, 1))
    model = exported(module, DataSource((SERIES[:, 0], SERIES[:, 1])))
    assert model.version.output_kind == "values"
