import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from PIL import Image

from sedna_like.cli.app import run
from sedna_like.data import Schema
from sedna_like.data.images import ImageFormat
from sedna_like.errors import InputError, UnavailableError
from sedna_like.inference import InferenceClient, InferenceServer
from sedna_like.inference.messages import OverloadError
from sedna_like.inference.room import Claim, Room
from sedna_like.models import ModelStore
from sedna_like.transport.certificate_folder import CertificateFolder
from sedna_like.transport.v1 import inference_pb2 as pb
from tests.support import linear_models
from tests.support.linear_models import Constant, Echo, Held, Softmax
from tests.support.waiting import free_address, wait_until

PETS = ("cat", "dog")


@pytest.fixture
def predict(capsys):
    def predict(*arguments):
        assert run(["predict", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return predict


def with_schema(estimator, **parts):
    estimator.schema = Schema(**parts)
    return estimator


def test_a_table_is_encoded_and_scaled_as_the_served_model_needs(serve, opened):
    parts = {"columns": ("age", "arm"), "categories": {"arm": ("left", "right")}}
    client = opened(
        InferenceClient(serve(with_schema(Echo(), **parts, mean=(20, 0), deviation=(5, 1))))
    )
    table = {"note": ["a"] * 600, "arm": ["right", "left"] * 300, "age": [30, 20] * 300}
    assert client.predict(table).tolist() == [[2, 0, 1], [0, 1, 0]] * 300
    assert client.schema == Schema(**parts)


def test_it_raises_while_the_server_is_away_and_recovers_at_once(opened):
    address = free_address()
    client = opened(InferenceClient(address))
    for _ in range(2):
        with pytest.raises(UnavailableError):
            client.predict([[1]])
        with InferenceServer(Echo(), listen=address).running():
            assert client.predict([[1]]).tolist() == [[1]]
            with pytest.raises(InputError, match="a negative reading"):
                client.predict([[-1]])
    client.close()
    with pytest.raises(InputError, match="after close"):
        client.predict([[1]])


def test_a_slow_or_full_server_is_unavailable(serve, opened):
    model = Held()
    address = serve(model, max_queue=1)
    client = opened(InferenceClient(address))
    with ThreadPoolExecutor(3) as pool:
        pool.submit(client.predict, [[1]])
        wait_until(model.entered.is_set)
        calls = [pool.submit(client.predict, [[2]]) for _ in range(2)]
        [refused] = wait_until(lambda: [call for call in calls if call.done()])
        model.released.set()
    assert isinstance(refused.exception(), UnavailableError)
    assert "overloaded" in str(refused.exception())
    model.released.clear()
    with pytest.raises(UnavailableError, match="in time"):
        opened(InferenceClient(address, timeout=0.05)).predict([[1]])
    model.released.set()


def test_a_stream_that_falls_silent_is_late_and_the_next_one_is_answered(serve, opened):
    model = Held()
    client = opened(InferenceClient(serve(model), timeout=1))
    with pytest.raises(UnavailableError, match="in time"):
        client.predict(np.ones((1000, 1)))
    model.released.set()
    assert len(client.predict(np.ones((1000, 1)))) == 1000


def test_a_row_and_its_output_may_be_a_1080p_frame(serve, opened):
    frame = np.arange(1080 * 1920 * 3, dtype=np.float32).reshape(1, 1080, 1920, 3)
    client = opened(InferenceClient(serve(SimpleNamespace(predict=np.negative), max_queue=1)))
    assert np.array_equal(client.predict(frame), -frame)
    with pytest.raises(InputError, match="the limit is 134,216,704"):
        client.predict(np.broadcast_to(np.uint8(0), (1, 2**27)))


def test_an_output_larger_than_a_message_is_an_error_of_the_input(serve, opened, monkeypatch):
    monkeypatch.setattr("sedna_like.inference.client.MAX_PREDICTION_BYTES", 1000)
    with pytest.raises(InputError, match="larger than max"):
        opened(InferenceClient(serve(Constant(*[1] * 1000)))).predict([[1]])


def test_large_requests_that_wait_for_the_model_fill_the_memory_but_leave_room_for_small_ones():
    async def overfill():
        room = Room(12 * 2**20, "bytes")
        with Claim(room) as waiting, Claim(room) as other:
            waiting.hold(2**27)
            waiting.is_working = True
            with pytest.raises(OverloadError, match="hold 9,437,184 of the server's 12,582,912"):
                other.hold(2**22)
            other.hold(2**21)
        assert room.taken == 0

    asyncio.run(overfill())


def test_a_refusal_reaches_a_client_that_is_still_sending(serve, opened):
    client = opened(InferenceClient(serve(Echo())))
    rows = np.full((64, 2**18), -1, np.float32)
    for _ in range(20):
        with pytest.raises(InputError, match="a negative reading"):
            client.predict(rows)


@pytest.mark.parametrize(
    ("metadata", "remedy"),
    [
        ([("sedna-like-protocol", "1")], "version 1, and the server 2. .* on the client"),
        ([("sedna-like-protocol", "3")], "Upgrade sedna_like on the server"),
    ],
)
def test_a_client_of_another_protocol_version_is_refused(serve, opened, metadata, remedy):
    model = Echo()
    channel = opened(grpc.insecure_channel(serve(model)))
    request = pb.PredictRequest(rows=pb.Rows(shape=[1, 1], dtype="uint8", data=b"1"))
    for method in pb.DESCRIPTOR.services_by_name["Inference"].methods_by_name:
        call = channel.stream_stream(f"/sedna_like.v1.Inference/{method}")
        data = request.SerializeToString() if "Predict" in method else b""
        with pytest.raises(grpc.RpcError, match=remedy):
            list(call(iter([data]), metadata=metadata))
    assert model.calls == []


def test_a_server_that_states_no_protocol_version_is_refused(opened):
    reply = pb.DescribeReply(schema=b"{}").SerializeToString()
    methods = {"Describe": grpc.unary_unary_rpc_method_handler(lambda *_: reply)}
    service = grpc.method_handlers_generic_handler("sedna_like.v1.Inference", methods)
    server = grpc.server(opened(ThreadPoolExecutor(1)), [service])
    client = opened(InferenceClient(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"))
    server.start()
    with pytest.raises(InputError, match="Upgrade sedna_like on the server"):
        client.predict([[1]])
    server.stop(None)


def test_the_schema_is_only_for_those_who_are_admitted(serve, opened, tmp_path):
    _, server, worker = CertificateFolder(tmp_path).add(
        job="watch", hosts=["127.0.0.1"], workers=["a"], days=90
    )
    client = opened(InferenceClient(serve(Echo(), tls_dir=server, job="watch"), tls_dir=worker))
    assert client.predict([[1]]).tolist() == [[1]]
    with pytest.raises(InputError, match="another job"):
        _ = opened(InferenceClient(serve(Echo(), tls_dir=server, job="x"), tls_dir=worker)).schema


def test_the_command_names_the_same_classes_from_a_store_and_a_server(
    serve, predict, tmp_path, capsys
):
    schema = Schema(columns=("a", "b"), classes=PETS, mean=(100, 0), deviation=(10, 1))
    ModelStore(tmp_path).put("m", Softmax(), schema=schema)
    file = tmp_path / "new.csv"
    file.write_text("id;B;a\n" + "".join(f"p{n};1,5;{110 + n % 2 * 10}\n" for n in range(300)))
    estimator = f"{linear_models.__file__}:Softmax"
    here = predict(file, "--model", "m", "--models", tmp_path, "--estimator", estimator)
    address = serve(Softmax, model="m", models=tmp_path)
    assert here == predict(file, "--server", address)
    assert [answer["class"] for answer in here] == ["dog", "cat"] * 150
    assert run(["predict", str(file), "--server", address]) == 0
    assert capsys.readouterr().out.splitlines()[1].split() == ["1", "dog", "[0.377541", "0.622459]"]


@pytest.mark.parametrize(
    ("outputs", "classes"),
    [
        ([[0.1, 0.9], [np.nan, 0]], ["dog", None]),
        ([[0.4], [0.6], [np.nan]], ["cat", "dog", None]),
        ([1, 0, 2], ["dog", "cat", None]),
        ([0.3, 4.0], ["cat", None]),
        ([[1, 0, 0]], [None]),
    ],
)
def test_a_class_is_named_only_where_the_output_tells_it(
    serve, predict, tmp_path, outputs, classes
):
    np.savez(tmp_path / "new.npz", x=outputs)
    answers = predict(tmp_path / "new.npz", "--server", serve(with_schema(Echo(), classes=PETS)))
    assert [answer["class"] for answer in answers] == classes


def test_images_are_read_in_the_models_format_and_named_by_their_files(serve, predict, tmp_path):
    (tmp_path / "new").mkdir()
    Image.new("L", (4, 4), 200).save(tmp_path / "new/a.png")
    address = serve(with_schema(Echo(), images=ImageFormat((1, 1, 1), (0, 255))))
    [answer] = predict(tmp_path, "--server", address)
    assert answer["row"].endswith("a.png")
    assert answer["output"] == [[[200]]]


def test_the_command_explains_bad_input(serve, capsys, tmp_path):
    (tmp_path / "new.csv").write_text("a,c\n1,2\n")
    address = serve(with_schema(Echo(), columns=("a", "b")))
    for flags, status, message in [
        ("", 2, "either --server or --model"),
        (f"--server {address}", 2, "'b'"),
        (f"--server {address} --missing drop", 2, "line up"),
        (f"--server {free_address()}", 1, "refused"),
    ]:
        assert run(["predict", str(tmp_path / "new.csv"), *flags.split()]) == status
        assert message in capsys.readouterr().err


def test_text_is_not_given_numbers_that_depend_on_the_file(serve, capsys, tmp_path):
    (tmp_path / "new.csv").write_text("arm,age\nright,30\n")
    assert run(["predict", str(tmp_path / "new.csv"), "--server", serve(Echo())]) == 2
    assert "text in 'arm'" in capsys.readouterr().err
