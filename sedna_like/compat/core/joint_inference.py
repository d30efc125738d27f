"""Sedna-compatible joint inference: an edge model that sends uncertain inputs to a cloud model."""

from copy import deepcopy
from typing import Any

import msgspec
import numpy as np

from sedna_like.compat.core.base import JobBase, MiningJob, PostProcess, callback
from sedna_like.compat.environment import address, own_settings, security, variable
from sedna_like.data import Schema
from sedna_like.errors import InputError, SednaLikeError
from sedna_like.inference import InferenceServer
from sedna_like.inference.breaker import CircuitBreaker
from sedna_like.inference.messages import decode_rows, encode_rows
from sedna_like.settings.checks import check_seconds
from sedna_like.settings.peers import ServerSettings
from sedna_like.transport.v1 import inference_pb2 as pb
from sedna_like.weights.layout import DTYPES, Array

__all__ = ["BigModelService", "JointInference"]

TIMEOUT_SECONDS = 10.0
_ARRAY = 1
"""The MessagePack extension type code that marks a NumPy array sent between edge and cloud."""
_MODES = ("inference-then-mining", "mining-then-inference")


class BigModelService(JobBase):
    """The cloud's server in Sedna's joint inference, which serves the large model at MODEL_URL.

    It listens on BIG_MODEL_BIND_IP and BIG_MODEL_BIND_PORT.
    """

    def __init__(self, estimator: Any = None) -> None:
        super().__init__(estimator)

    def start(self) -> None:
        """Serve the large model's predictions to edge devices until the process is interrupted."""
        listen = address("BIG_MODEL_BIND", 5000, "SEDNA_LIKE_LISTEN")
        # A request is one whole call of the script's, so two cannot be joined in a batch.
        settings = own_settings(ServerSettings, listen=listen, max_batch=1)
        self._load_once()
        InferenceServer(_UnpackingEstimator(self), **settings).run()

    def inference(self, data: Any = None, post_process: PostProcess = None, **kw: Any) -> Any:
        """Run the cloud's large model on `data`, and return the result after `post_process`."""
        self._load_once()
        return callback(post_process)(self.estimator.predict(data, **kw))


class _UnpackingEstimator:
    """A wrapper that lets the inference server serve the cloud model of a Sedna script.

    Its `predict` decodes the script's input from MessagePack bytes, runs the model, and encodes the
    result in the same way.
    """

    def __init__(self, service: BigModelService) -> None:
        self._service = service

    def predict(self, rows: Array) -> Array:
        return _pack(self._service.inference(_unpack(rows)))


class JointInference(MiningJob):
    """Predicts with a Sedna script's edge model, and sends uncertain inputs to the cloud's model.

    The cloud's server is at BIG_MODEL_IP and BIG_MODEL_PORT.
    """

    def __init__(
        self, estimator: Any = None, hard_example_mining: dict[str, Any] | None = None
    ) -> None:
        super().__init__(estimator, hard_example_mining)
        timeout = variable("SEDNA_LIKE_TIMEOUT", float, TIMEOUT_SECONDS)
        check_seconds(timeout, "SEDNA_LIKE_TIMEOUT")
        self._cloud = CircuitBreaker(address("BIG_MODEL", 5000), timeout, **security())
        self._load_once()

    def inference(self, data: Any = None, post_process: PostProcess = None, **kw: Any) -> list[Any]:
        """Predict on the edge, or in the cloud if the input is hard (uncertain).

        Return [is_hard, result, edge_result, cloud_result]. Only `result` is post-processed.
        """
        process, is_hard = callback(post_process), self.hard_example_mining_algorithm
        mode = self.get_parameters("MINING_MODE", _MODES[0])
        if mode not in _MODES:
            raise InputError(f"MINING_MODE is {mode!r}. Give {' or '.join(_MODES)}.")
        edge = result = None
        if mode == "inference-then-mining":
            edge = self.estimator.predict(data, **kw)
            result = process(deepcopy(edge))
        hard = bool(is_hard(result if mode == "inference-then-mining" else data))
        cloud = self._ask_cloud(data) if hard else None
        if cloud is not None:
            result = process(deepcopy(cloud))
        elif mode == "mining-then-inference":
            edge = self.estimator.predict(data, **kw)
            result = process(deepcopy(edge))
        return [hard, result, edge, cloud]

    def _ask_cloud(self, data: Any) -> Any:
        try:
            answer = self._cloud.predict(_pack(data), Schema())
            return None if answer is None else _unpack(answer.output)
        except SednaLikeError as error:
            self.log.warning("%s The edge's answer stands.", error)
            return None


def _pack(value: Any) -> Array:
    """Encode a Sedna script's model input or output as MessagePack, to send between edge and cloud.

    Return the bytes as a uint8 array of one row. Pickle is not used.
    """
    return np.frombuffer(msgspec.msgpack.encode(value, enc_hook=_encoded), np.uint8)[None]


def _unpack(rows: Array) -> Any:
    """Decode a Sedna input or result from MessagePack bytes. Arrays become lists, as in Sedna."""
    try:
        return msgspec.msgpack.decode(rows.tobytes(), ext_hook=_decoded)
    except msgspec.DecodeError as error:
        raise InputError(
            "Only one side uses sedna_like.compat. Pair its JointInference with BigModelService."
        ) from error


def _encoded(value: Any) -> Any:
    if not hasattr(value, "__array__"):
        raise InputError(
            f"A {type(value).__name__} cannot travel between edge and cloud. "
            "Use arrays, lists, dicts, numbers and text."
        )
    array = np.asarray(value)
    if array.ndim and array.size and array.dtype.name in DTYPES:
        return msgspec.msgpack.Ext(_ARRAY, encode_rows(array).SerializeToString())
    return array.tolist()


def _decoded(code: int, content: memoryview) -> Any:
    return decode_rows(pb.Rows.FromString(bytes(content))).tolist()
