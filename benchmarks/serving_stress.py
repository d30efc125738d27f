"""Whether `serve` keeps within its memory, and keeps answering, while callers misbehave.

    python benchmarks/serving_stress.py [SECONDS [CALLERS]]

It starts a server on loopback, under a cap on its memory, and needs Linux. For a minute, 200
callers stall, trickle, flood and send nonsense, over HTTP and gRPC, and then each begins again.
Beside them, a well-behaved caller sends a row and an image over each protocol, in turns.
"""

import asyncio
import gzip
import json
import multiprocessing
import re
import resource
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cache
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import numpy as np

from sedna_like.errors import SednaLikeError
from sedna_like.inference import InferenceClient
from sedna_like.inference.messages import SERVICE, encode_rows
from sedna_like.transport.v1 import inference_pb2 as pb

MIB = 2**20
MAX_QUEUE = 32
CAP_MIB = 1024
"""How far the server may grow. The callers together offer it several times as much."""
INFER = "/v2/models/Model/infer"
JSON_SIZE = "Inference-Header-Content-Length"
ZEROS = bytes(MIB)
WANTS_MASK = np.ones((1, 3), np.float32)
MODEL = """
import numpy as np

class Model:
    def predict(self, rows):
        if rows.shape[1:] == (3,):
            return np.ones((len(rows), 1024, 1024, 2), np.float32)  # a mask of 8 MiB
        if rows.shape[1:] == (5,):
            raise RuntimeError("out of order")
        return rows.reshape(len(rows), -1).sum(axis=1)
"""


def binary_body(rows):
    """Return the headers and the body of an HTTP request for `rows`, in binary both ways."""
    tensor = {"name": "x", "shape": rows.shape, "datatype": "FP32"}
    tensor["parameters"] = {"binary_data_size": rows.nbytes}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    return {JSON_SIZE: len(head)}, head + rows.tobytes()


def post(headers, body=b""):
    if "Transfer-Encoding" not in headers:
        headers = {"Content-Length": len(body)} | headers
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"POST {INFER} HTTP/1.1\r\nHost: x\r\n{lines}\r\n".encode() + body


@cache
def http_scripts():
    """What each kind of HTTP caller sends. A number is a pause in seconds, and none reads."""
    large, chunked = {JSON_SIZE: 9, "Content-Length": 100 * MIB}, {"Transfer-Encoding": "chunked"}
    bomb = post({"Content-Encoding": "gzip"}, gzip.compress(bytes(200 * MIB), 1))
    lists = b'{"inputs":[{"name":"x","shape":[1],"datatype":"FP32","data":[%b[]]}]}'
    long_head = b"GET /v2 HTTP/1.1\r\n" + b"Name: %b\r\n" % (b"x" * 8000) * 100
    return {
        "silent": [],
        "endless headers": [long_head],
        "pipelined headers": [post(*binary_body(WANTS_MASK)), *[long_head + b"\r\n"] * 30],
        "promises much": [post(large)],
        "stalls in a large body": [post(large), *[ZEROS] * 60],
        "trickles": [post(large), *[ZEROS] * 20, *[0.5, b"0"] * 10],
        "stalls in a chunk": [post(chunked, b'a\r\n{"inputs":\r\n')],
        "endless chunks": [post(chunked), *[b"100000\r\n", ZEROS, b"\r\n"] * 30],
        "sends on when refused": [post({"Content-Length": 2**40}), *[ZEROS] * 30],
        "compression bomb": [bomb],
        "damaged compression": [post({"Content-Encoding": "gzip"}, b"nonsense")],
        "empty lists": [post({}, lists % (b"[]," * MIB))],
        "malformed": [post(chunked, b"nonsense\r\n")],
        "no HTTP": [b"\x16\x03\x01 nonsense"],
        "reads no mask": [post(*binary_body(WANTS_MASK))],
        "breaks the model": [post(*binary_body(np.ones((1, 5), np.float32)))],
    }


def framed(message):
    data = message if isinstance(message, bytes) else message.SerializeToString()
    return b"\0" + len(data).to_bytes(4, "big") + data


@cache
def grpc_scripts():
    """The method that each kind of gRPC caller calls, and what it sends. None reads a reply."""
    mask = framed(pb.PredictRequest(rows=encode_rows(WANTS_MASK)))
    first = pb.PredictRequest(rows=pb.Rows(shape=[1, 100 * MIB], dtype="uint8", data=b"1"))
    piece = framed(pb.PredictRequest(rows=pb.Rows(data=ZEROS)))
    part, huge = (b"\0" + size.to_bytes(4, "big") for size in (4 * MIB, 120 * MIB))
    plain, stream = f"/{SERVICE}/Predict", f"/{SERVICE}/PredictStream"
    return {
        "idle stream": (stream, []),
        "stalls in a message": (plain, [part, *[ZEROS] * 3]),
        "stalls in a health check": ("/grpc.health.v1.Health/Check", [part, *[ZEROS] * 3]),
        "stalls in a huge message": (plain, [huge, *[ZEROS] * 100]),
        "stalls in a row": (stream, [framed(first), *[piece] * 60]),
        "reads no plain mask": (plain, [mask]),
        "reads no streamed masks": (stream, [mask] * 20),
        "no protobuf": (plain, [framed(b"\xff" * 9)]),
    }


async def call_http(reader, writer, script):
    for step in script:
        if isinstance(step, bytes):
            writer.write(step)
            await writer.drain()
        else:
            await asyncio.sleep(step)


async def call_grpc(reader, writer, script):
    """Speak HTTP/2 directly, since gRPC's own client cannot stop within a message."""
    DATA, HEADERS, RESET, SETTINGS, WINDOW_UPDATE = 0, 1, 3, 4, 8

    def send(kind, flags, stream, payload=b""):
        head = len(payload).to_bytes(3, "big") + bytes([kind, flags]) + stream.to_bytes(4, "big")
        writer.write(head + payload)

    path, messages = script
    headers = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "x"}
    headers |= {"content-type": "application/grpc", "te": "trailers"}
    block = "".join(f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in headers.items())
    writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
    send(SETTINGS, 0, 0)
    send(HEADERS, 4, 1, block.encode())
    windows = [65535, 65535]  # the connection's and the call's
    for message in messages:
        for start in range(0, len(message), 2**14):
            while min(windows) < 2**14:
                head = await reader.readexactly(9)
                payload = await reader.readexactly(int.from_bytes(head[:3], "big"))
                if head[3] == RESET:
                    return
                if head[3] == WINDOW_UPDATE:
                    windows[head[8]] += int.from_bytes(payload, "big")
                elif head[3] == SETTINGS and not head[4]:
                    send(SETTINGS, 1, 0)
                    for at in range(0, len(payload), 6):
                        if payload[at : at + 2] == b"\0\4":  # each call's first window
                            windows[1] += int.from_bytes(payload[at + 2 : at + 6], "big") - 65535
            send(DATA, 0, 1, data := message[start : start + 2**14])
            windows = [window - len(data) for window in windows]
            await writer.drain()


async def misbehave(port, call, script, delay, stay):
    await asyncio.sleep(delay)
    while True:
        link = socket.socket()
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        link.setblocking(False)
        await asyncio.get_running_loop().sock_connect(link, ("127.0.0.1", port))
        reader, writer = await asyncio.open_connection(sock=link)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(stay):
                    with suppress(OSError, EOFError):
                        await call(reader, writer, script)
                    await asyncio.sleep(stay)
        finally:
            writer.transport.abort()


def behave(http_port, grpc_port, seconds):
    """Ask in turns for `seconds`, and return each answer's time and the failures."""

    def over_http(rows):
        headers, body = binary_body(rows)
        connection.request("POST", INFER, body, headers)
        response = connection.getresponse()
        content = response.read()
        if response.status != 200:
            raise HTTPException(content)
        return np.frombuffer(content[-4:], np.float32)

    end, waits, failures = time.monotonic() + seconds, [], []
    connection = HTTPConnection("127.0.0.1", http_port, timeout=30)
    with InferenceClient(f"127.0.0.1:{grpc_port}", timeout=30) as client:
        while time.monotonic() < end and len(failures) < 100:
            for ask in (over_http, client.predict):
                for rows in (np.ones((1, 20), np.float32), np.ones((1, 224, 224, 3), np.float32)):
                    began = time.monotonic()
                    try:
                        if ask(rows).tolist() != [rows.size]:
                            failures.append("a wrong answer")
                    except (SednaLikeError, OSError, HTTPException) as error:
                        failures.append(repr(error))
                        connection.close()
                    waits.append(time.monotonic() - began)
            time.sleep(0.05)
    connection.close()
    return waits, failures


async def load(http_port, grpc_port, seconds, callers, pool):
    kinds = [(http_port, call_http, script) for script in http_scripts().values()]
    kinds += [(grpc_port, call_grpc, script) for script in grpc_scripts().values()]
    await asyncio.wrap_future(pool.submit(behave, http_port, grpc_port, 0))  # its imports
    async with asyncio.TaskGroup() as group:
        tasks = [
            group.create_task(
                misbehave(*kinds[n % len(kinds)], n / callers * seconds / 10, seconds / 3)
            )
            for n in range(callers)
        ]
        result = await asyncio.wrap_future(pool.submit(behave, http_port, grpc_port, seconds))
        for task in tasks:
            task.cancel()
    return result


def mebibytes(process, field):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) // 1024


def stress(seconds=60, callers=200, cap_mib=CAP_MIB):
    """Run the server under the load, print the figures, and return what has gone wrong."""
    with tempfile.TemporaryDirectory() as folder:
        model, log = Path(folder, "model.py"), Path(folder, "log")
        model.write_text(MODEL)
        command = [sys.executable, "-m", "sedna_like", "serve", "--estimator", f"{model}:Model"]
        command += ["--listen=127.0.0.1:0", "--http=127.0.0.1:0", f"--max-queue={MAX_QUEUE}"]
        with log.open("w") as output, subprocess.Popen(command, stderr=output) as server:
            try:
                while "Serving on" not in log.read_text():
                    assert server.poll() is None, log.read_text()
                    time.sleep(0.05)
                ports = map(int, re.findall(r"127\.0\.0\.1:(\d+)", log.read_text()))
                cap = (mebibytes(server, "VmData") + cap_mib) * MIB
                resource.prlimit(server.pid, resource.RLIMIT_DATA, (cap, cap))
                before = mebibytes(server, "VmRSS")
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    waits, faults = asyncio.run(load(*ports, seconds, callers, pool))
                assert server.poll() is None, log.read_text()
                grown = mebibytes(server, "VmHWM") - before
            finally:
                server.kill()
        said = log.read_text()
    print(f"{callers} misbehaving callers for {seconds} s, with --max-queue {MAX_QUEUE}")
    print(f"The server grew by {grown} MiB, under a cap of {cap_mib} MiB.")
    print(
        f"The well-behaved caller: {len(waits) - len(faults)} of {len(waits)} answered, "
        f"in a median of {np.median(waits) * 1e3:.0f} ms and at most {max(waits):.1f} s."
    )
    if re.search("Traceback|MemoryError|ERROR", said):
        faults.append(f"The log has an error:\n{said[-3000:]}")
    return sorted(set(faults))


if __name__ == "__main__":
    found = stress(*map(int, sys.argv[1:]))
    print("\n".join(["FAILED", *found]) if found else "PASSED")
    sys.exit(bool(found))
