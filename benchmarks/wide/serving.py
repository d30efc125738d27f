"""`serve` beside bare FastAPI and MLServer, all on ONNX Runtime, and joint inference beside them.

    make .tools/fastapi/installed .tools/mlserver/installed
    python benchmarks/wide/serving.py [SECONDS]

A figure is the time of a run divided by its answers, so it is the inverse of a rate. Servers take
turns, and each keeps its best of three runs. Callers share the machine with them, over loopback.
"""

import json
import os
import re
import runpy
import selectors
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
from _programs import SCALE

from sedna_like.inference import InferenceClient, JointInference
from sedna_like.models import ModelStore

PEERS = Path(__file__).resolve().parents[1] / "serving_peers.py"
TOOLS = Path(__file__).resolve().parents[2] / ".tools"
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "OTEL_SDK_DISABLED": "true"}
INFER, JSON_SIZE = "/v2/models/m/infer", "Inference-Header-Content-Length"
SHAPES = {"1 row": (1, 20), "10,000 rows": (10_000, 20), "1 image": (1, 3, 224, 224)}
TABLE_CASES = [
    ("1 row", "JSON", 1),
    ("1 row", "JSON", 32),
    ("10,000 rows", "JSON", 1),
    ("10,000 rows", "binary", 1),
    ("1 row", "gRPC", 1),
    ("1 row", "gRPC", 32),
    ("10,000 rows", "gRPC", 1),
]
IMAGE_CASES = [("1 image", form, n) for form in ("JSON", "binary", "gRPC") for n in (1, 32)]

seconds_per_answer = runpy.run_path(PEERS)["seconds_per_answer"]


def onnx_model(takes_images):
    """Return an MLP with two hidden layers of 64, or a CNN with four layers, as an ONNX file."""
    from onnx import TensorProto, helper, numpy_helper

    nodes, weights, random = [], [], np.random.default_rng(0)

    def add(operator, *shapes, **attributes):
        inputs = [nodes[-1].output[0] if nodes else "x"]
        for shape in shapes:
            inputs.append(f"w{len(weights)}")
            values = random.normal(0, 0.1, shape).astype(np.float32)
            weights.append(numpy_helper.from_array(values, inputs[-1]))
        nodes.append(helper.make_node(operator, inputs, [f"v{len(nodes)}"], **attributes))

    if takes_images:
        for channels in ((16, 3), (32, 16), (64, 32), (64, 64)):
            add("Conv", (*channels, 3, 3), strides=[2, 2])
            add("Relu")
        add("GlobalAveragePool")
        add("Flatten")
    else:
        for width in (20, 64):
            add("Gemm", (width, 64), (64,))
            add("Relu")
    add("Gemm", (64, 3), (3,))
    add("Softmax")
    row = SHAPES["1 image" if takes_images else "1 row"][1:]
    given = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", *row])
    output = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, ["rows", 3])
    graph = helper.make_graph(nodes, "m", [given], [output], weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])


def free_ports(count):
    with ExitStack() as stack:
        bound = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in bound]


def peer_command(environment, *arguments):
    return [TOOLS / environment / "bin/python", PEERS, *map(str, arguments)]


def start_servers(stack, folder):
    """Serve `folder`/m.onnx three times. Return each server's HTTP port, and the gRPC ports."""
    ours, our_grpc, fastapi, mlserver, its_grpc = ports = free_ports(5)
    store = ModelStore(folder / "models")
    store.put("m", folder / "m.onnx")
    serve = [sys.executable, "-m", "sedna_like", "serve", "--model=m", f"--models={folder}/models"]
    commands = (
        [*serve, f"--http=127.0.0.1:{ours}", f"--listen=127.0.0.1:{our_grpc}"],
        peer_command("fastapi", "fastapi", folder / "m.onnx", fastapi),
        peer_command("mlserver", "mlserver", folder / "m.onnx", mlserver, its_grpc),
    )
    log, servers = stack.enter_context((folder / "log").open("w")), []
    for command in commands:
        options = {"env": os.environ | NO_TELEMETRY, "stdout": log, "stderr": log}
        cwd = None if command[0] == sys.executable else folder  # MLServer makes folders there.
        servers.append(stack.enter_context(subprocess.Popen(command, cwd=cwd, **options)))
        stack.callback(servers[-1].kill)
    for port in ports:
        while True:
            assert all(each.poll() is None for each in servers), (folder / "log").read_text()
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
    return {"ours": ours, "FastAPI": fastapi, "MLServer": mlserver}, (our_grpc, its_grpc)


def request_for(rows, form):
    tensor = {"name": "x", "shape": rows.shape, "datatype": "FP32"}
    if form == "JSON":
        body = json.dumps({"inputs": [tensor | {"data": rows.ravel().tolist()}]}).encode()
        return {"Content-Type": "application/json", "Content-Length": len(body)}, body
    tensor["parameters"] = {"binary_data_size": rows.nbytes}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    headers = {JSON_SIZE: len(head), "Content-Length": len(head) + rows.nbytes}
    return headers, head + rows.tobytes()


def answer_of(port, headers, body):
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("POST", INFER, body, headers)
    response = connection.getresponse()
    content = response.read()
    connection.close()
    assert response.status == 200, content
    if size := response.getheader(JSON_SIZE):
        return np.frombuffer(content, np.float32, offset=int(size))
    return np.array(json.loads(content)["outputs"][0]["data"])


def http_seconds(port, headers, body, callers, seconds):
    """Send one request again and again on bare sockets, which take little of the machine."""
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    request = f"POST {INFER} HTTP/1.1\r\nHost: x\r\n{lines}\r\n".encode() + body
    length = re.compile(rb"HTTP/1.1 200.*?\ncontent-length: (\d+).*?\r\n\r\n", re.I | re.S)
    answered, missing, began = 0, {}, time.perf_counter()
    with selectors.DefaultSelector() as selector:
        for _ in range(callers):
            link = socket.create_connection(("127.0.0.1", port))
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            selector.register(link, selectors.EVENT_READ)
            link.sendall(request)
        while selector.get_map():
            for key, _ in selector.select():
                link, data = key.fileobj, key.fileobj.recv(2**18)
                assert data, "The server has hung up."
                if link not in missing:
                    found = length.match(data)
                    assert found, data[:300]
                    missing[link] = found.end() + int(found[1])
                missing[link] -= len(data)
                if not missing[link]:
                    del missing[link]
                    answered += 1
                    if time.perf_counter() < began + seconds:
                        link.sendall(request)
                    else:
                        selector.unregister(link)
                        link.close()
    return (time.perf_counter() - began) / answered


def best_of_three(runs):
    """Call each function of the dict `runs` three times, in turns, and keep each one's least."""
    times = [{name: run() for name, run in runs.items()} for _ in range(3)]
    return {name: min(each[name] for each in times) for name in runs}


def over_http(ports, rows, form, callers, seconds):
    request = request_for(rows, form)
    # MLServer has no binary tensors over HTTP.
    ports = {name: port for name, port in ports.items() if form == "JSON" or name != "MLServer"}
    first, *others = (answer_of(port, *request) for port in ports.values())
    for other in others:
        np.testing.assert_allclose(first, other, atol=1e-5)
    return best_of_three(
        {n: partial(http_seconds, port, *request, callers, seconds) for n, port in ports.items()}
    )


def over_grpc(ports, rows, callers, seconds, folder):
    np.save(file := folder / "rows.npy", rows)
    with InferenceClient(f"127.0.0.1:{ports[0]}") as client:
        ours = seconds_per_answer(partial(client.predict, rows), callers, 2 * seconds)
    command = peer_command("mlserver", "ask_mlserver", ports[1], file, callers, 2 * seconds)
    theirs = subprocess.check_output(command, env=os.environ | NO_TELEMETRY, cwd=folder)
    return {"ours": ours, "MLServer": float(theirs)}


def joint_cases(folder, grpc_port, fastapi_port, seconds):
    """Time `JointInference` beside a script that sends its unsure rows to FastAPI as JSON."""
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / "m.onnx", providers=["CPUExecutionProvider"])
    edge, connection = (
        ModelStore(folder / "models").get("m"),
        HTTPConnection("127.0.0.1", fastapi_port),
    )

    def by_hand(rows, is_hard):
        output = session.run(None, {"x": rows})[0]
        if (hard := is_hard(output)).any():
            headers, body = request_for(rows[hard], "JSON")
            connection.request("POST", INFER, body, headers)
            output[hard] = np.reshape(
                json.load(connection.getresponse())["outputs"][0]["data"], (-1, 3)
            )

    for size, count, share in (
        ("1 easy row", 1, 0),
        ("1 hard row", 1, 1),
        ("10,000 rows", 10_000, 0.2),
    ):
        rows = np.random.default_rng(0).normal(size=(count, 20)).astype(np.float32)
        sureness = session.run(None, {"x": rows})[0].max(axis=1)
        threshold = share if share in (0, 1) else np.quantile(sureness, share)

        def is_hard(output, threshold=threshold):
            return output.max(axis=1) < threshold

        with JointInference(
            edge, cloud=f"127.0.0.1:{grpc_port}", miner=is_hard, timeout=30
        ) as joint:
            assert np.mean(joint.predict(rows).source == "cloud") == share
            asks = {"ours": partial(joint.predict, rows), "peer": partial(by_hand, rows, is_hard)}
            times = best_of_three(
                {n: partial(seconds_per_answer, ask, 1, seconds / 2) for n, ask in asks.items()}
            )
        yield "joint inference, beside ONNX Runtime and FastAPI", size, *times.values(), "s"
    connection.close()


def cases(seconds=0.7 * SCALE):
    """Yield (name, size, ours, peer, unit) for each request and peer."""
    for takes_images, requests in ((False, TABLE_CASES), (True, IMAGE_CASES)):
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (folder / "m.onnx").write_bytes(onnx_model(takes_images).SerializeToString())
            ports, grpc_ports = start_servers(stack, folder)
            for size, form, callers in requests:
                rows = np.random.default_rng(0).normal(size=SHAPES[size]).astype(np.float32)
                if form == "gRPC":
                    times = over_grpc(grpc_ports, rows, callers, seconds, folder)
                else:
                    times = over_http(ports, rows, form, callers, seconds)
                ours, load = times.pop("ours"), f"{size}, {callers} caller{'s' * (callers > 1)}"
                for peer, theirs in times.items():
                    yield f"serve, {form}, beside {peer}", load, ours, theirs, "s"
            if not takes_images:
                yield from joint_cases(folder, grpc_ports[0], ports["FastAPI"], seconds)


if __name__ == "__main__":
    for name, size, ours, peer, _ in cases(*map(float, sys.argv[1:])):
        figures = f"{ours * 1e3:7.3f} ms {peer * 1e3:7.3f} ms {ours / peer:5.2f}x"
        print(f"{name:49} {size:22} {figures}", flush=True)
