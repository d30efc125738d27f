"""The peers of benchmarks/wide/serving.py. Each runs in its own environment, without sedna_like.

python serving_peers.py fastapi MODEL.onnx PORT
python serving_peers.py mlserver MODEL.onnx PORT GRPC_PORT
python serving_peers.py ask_mlserver GRPC_PORT ROWS.npy CALLERS SECONDS
"""

import asyncio
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np


def seconds_per_answer(ask, callers, seconds):
    """Call `ask` from `callers` threads for `seconds`, and return the time divided by the calls."""

    def call(_):
        answered = 0
        while not answered or time.perf_counter() < began + seconds:
            ask()
            answered += 1
        return answered

    ask()
    began = time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        return 1 / sum(pool.map(call, range(callers))) * (time.perf_counter() - began)


def predictor(path):
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda rows: session.run(None, {"x": rows})[0]


def fastapi(path, port):
    """The least that answers these requests: no checks, no limits, and the model on the loop."""
    import orjson
    import uvicorn
    from fastapi import FastAPI, Request, Response

    app = FastAPI(telemetry=dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False))
    predict = predictor(path)

    @app.post("/v2/models/m/infer")
    async def infer(request: Request):
        body, size = await request.body(), request.headers.get("Inference-Header-Content-Length")
        [given] = orjson.loads(body[: int(size)] if size else body)["inputs"]
        rows = (
            np.frombuffer(body, "f4", offset=int(size)) if size else np.array(given["data"], "f4")
        )
        output = predict(rows.reshape(given["shape"]))
        tensor = {"name": "output", "datatype": "FP32", "shape": output.shape}
        if size:
            head = orjson.dumps({"outputs": [tensor]})
            headers = {"Inference-Header-Content-Length": str(len(head))}
            return Response(head + output.tobytes(), headers=headers)
        content = {"outputs": [tensor | {"data": output.ravel()}]}
        return Response(orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY))

    uvicorn.run(app, host="127.0.0.1", port=int(port), access_log=False, log_level="error")


def mlserver(path, port, grpc_port):
    import uvloop
    from mlserver import MLModel, MLServer, ModelSettings, Settings
    from mlserver.codecs import NumpyCodec
    from mlserver.types import InferenceResponse

    global Onnx  # MLServer imports a model's class by its name.
    predict = predictor(path)

    class Onnx(MLModel):
        async def predict(self, payload):
            output = predict(NumpyCodec.decode_input(payload.inputs[0]))
            outputs = [NumpyCodec.encode_output("output", output)]
            return InferenceResponse(model_name="m", outputs=outputs)

    async def serve():
        settings = Settings(
            host="127.0.0.1",
            http_port=port,
            grpc_port=grpc_port,
            grpc_max_message_length=2**26,
            parallel_workers=0,
            metrics_endpoint=None,
            debug=False,
        )
        await MLServer(settings).start([ModelSettings(name="m", implementation=Onnx)])

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(serve())


def ask_mlserver(port, rows_file, callers, seconds):
    import grpc
    from mlserver.grpc import dataplane_pb2, dataplane_pb2_grpc

    rows = np.load(rows_file)
    request = dataplane_pb2.ModelInferRequest(model_name="m")
    tensor = request.inputs.add(name="x", datatype="FP32", shape=rows.shape)
    tensor.contents.fp32_contents.extend(rows.ravel().tolist())
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        infer = dataplane_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        print(seconds_per_answer(lambda: infer(request), int(callers), float(seconds)))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
