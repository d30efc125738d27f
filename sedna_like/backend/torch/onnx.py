"""Convert a PyTorch module to ONNX."""

import copy
import logging
import warnings
from typing import Any

import numpy as np
import torch

from sedna_like.backend.structures import mapped, numbered, signature_name
from sedna_like.backend.torch.batches import Feeder
from sedna_like.errors import InputError, cause_of

# The exporter warns about every torchvision operator if torchvision is not installed.
logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)


def convert_to_onnx(module: Any, rows: Any) -> bytes:
    """Export a PyTorch module as ONNX bytes, for any batch size, with `rows` as example inputs."""
    module = copy.deepcopy(getattr(module, "_orig_mod", module)).cpu().eval()
    # ONNX Runtime has few operations for 16 bits on a CPU.
    if any(parameter.element_size() < 4 for parameter in module.parameters()):
        module.float()
    # From a single row, the exporter would conclude that there is always one.
    feeder, two_rows = Feeder(module), mapped(lambda part: np.asarray(part)[[0, -1]], rows)
    inputs = feeder.unpack((two_rows,))[0]
    outputs = feeder.call(inputs)
    if torch.is_tensor(inputs):
        inputs = (inputs,)
    is_named, count = isinstance(inputs, dict), torch.export.Dim("rows")
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                () if is_named else inputs,
                kwargs=inputs if is_named else None,
                input_names=[signature_name(name) for name in _names(inputs, "input")],
                output_names=_names(outputs, "output"),
                dynamic_shapes=mapped(lambda _: {0: count}, inputs),
                verbose=False,
            )
        # Each node's notes hold the paths and the source lines of the exporting machine.
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()
        return bytes(program.model_proto.SerializeToString())
    except Exception as error:
        raise InputError(
            f"PyTorch cannot convert the model to ONNX ({cause_of(error.__cause__ or error)}). "
            "Give --format safetensors."
        ) from error


def rounding_of(module: Any) -> float:
    """Return the machine epsilon of the least precise float dtype among a module's parameters."""
    floats = (each.dtype for each in module.parameters() if each.is_floating_point())
    return max((float(torch.finfo(dtype).eps) for dtype in floats), default=0)


def _names(parts: Any, prefix: str) -> list[str]:
    if isinstance(parts, dict):
        return list(parts)
    return [prefix] if torch.is_tensor(parts) or len(parts) == 1 else numbered(prefix, len(parts))
