"""Convert a PyTorch module to ONNX."""

import copy
import logging
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.export import Dim, _patches

from sedna_like.backend.export import onnx_graph
from sedna_like.backend.export.named_tensors import Axis, named_inputs, named_outputs
from sedna_like.backend.export.torch_checks import CheckedProgram, size_conditions
from sedna_like.backend.structures import mapped, signature_name
from sedna_like.backend.torch.batches import Feeder
from sedna_like.errors import InputError, cause_of

# The exporter warns about every torchvision operator if torchvision is not installed.
logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)


class _FlatModule(torch.nn.Module):  # type: ignore[misc]
    """A module with its inputs and its outputs each as a flat tuple of tensors.

    The exporter cannot vary the sizes of inputs that arrive through `**kwargs`, nor take apart an
    output of the user's own class.
    """

    def __init__(self, module: Any, keywords: list[str] | None) -> None:
        super().__init__()
        self.module, self._keywords = module, keywords

    def outputs_by_name(self, *inputs: Any) -> dict[str, Any]:
        if self._keywords is None:
            return named_outputs(self.module(*inputs))
        return named_outputs(self.module(**dict(zip(self._keywords, inputs, strict=True))))

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        return tuple(self.outputs_by_name(*inputs).values())


class OnnxConverter:
    """Converts a copy of a PyTorch module to ONNX on the CPU, with `rows` as example inputs."""

    def __init__(self, module: Any, rows: Any) -> None:
        module = copy.deepcopy(getattr(module, "_orig_mod", module)).cpu().eval()
        # ONNX Runtime has few operations for 16 bits on a CPU.
        if any(parameter.element_size() < 4 for parameter in module.parameters()):
            module.float()
        self._module = _FlatModule(module, list(rows) if isinstance(rows, dict) else None)
        # From a single row, the exporter would conclude that there is always one.
        self._example = mapped(lambda part: np.asarray(part)[[0, -1]], rows)

    def run(self, rows: Any) -> dict[str, Any]:
        """Return the module's outputs by name.

        This is the safe way to try bad inputs. On a GPU, a bad index fails all later calls too.
        """
        with torch.no_grad():
            return self._module.outputs_by_name(*self._tensors(rows))

    def convert(
        self, outputs: dict[int, str], open_axes: Collection[Axis], tries_one: bool
    ) -> bytes:
        """Return an ONNX file that takes any number of rows.

        The file fails on the indices that PyTorch refuses, and on the sizes for which the module
        would run other code than it does for the example.

        Args:
            outputs: The names of the outputs to export, by their positions among the module's.
            open_axes: The axes of the inputs whose length may vary.
            tries_one: Let an open axis have the length 1, which tracing often rules out for no
                better reason than a tensor's layout. The caller must then check that length.
        """
        inputs = self._tensors(self._example)
        sizes = tuple(
            {0: Dim.DYNAMIC} | {axis: Dim.AUTO for part, axis in open_axes if part == index}
            for index in range(len(inputs))
        )
        try:
            with _tracing():
                traced = _traced(self._module, inputs, sizes)
                checked = CheckedProgram(traced, list(outputs))
                program = torch.onnx.export(
                    checked,
                    inputs,
                    input_names=[signature_name(name) for name in named_inputs(self._example)],
                    dynamic_shapes=(checked.sizes(),),
                    verbose=False,
                )
            conditions = size_conditions((traced, program.exported_program), tries_one)
            onnx_graph.enforce(program.model.graph, checked.reasons, conditions)
            onnx_graph.cast_around_missing_kernels(program.model.graph)
            onnx_graph.finish(program.model, list(outputs.values()))
            return bytes(program.model_proto.SerializeToString())
        except Exception as error:
            raise InputError(
                f"PyTorch cannot convert the model to ONNX ({cause_of(error.__cause__ or error)}). "
                "Give --format safetensors."
            ) from error

    def _tensors(self, rows: Any) -> tuple[Any, ...]:
        inputs = Feeder(self._module).unpack((mapped(np.copy, rows),))[0]
        return tuple(named_inputs(inputs).values())


def run_as_in_training(module: Any, rows: Any) -> None:
    """Call a module once in training mode, so that it updates whatever it keeps of its batches."""
    modes = {layer: layer.training for layer in module.modules()}
    # In training, a module may need more than its inputs.
    with suppress(Exception), torch.no_grad():
        feeder = Feeder(module.train())
        feeder.call(feeder.unpack((mapped(lambda part: part[[0, -1]], rows),))[0])
    for layer, mode in modes.items():
        layer.training = mode


def rounding_of(module: Any) -> float:
    """Return the machine epsilon of the least precise float dtype among a module's parameters."""
    floats = (each.dtype for each in module.parameters() if each.is_floating_point())
    return max((float(torch.finfo(dtype).eps) for dtype in floats), default=0)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Make a GPU compute in full float32 within the block, as the export does on a CPU."""
    kinds = torch.backends.cudnn.conv, torch.backends.cudnn.rnn, torch.backends.cuda.matmul
    before = [kind.fp32_precision for kind in kinds]
    for kind in kinds:
        kind.fp32_precision = "ieee"
    try:
        yield
    finally:
        for kind, precision in zip(kinds, before, strict=True):
            kind.fp32_precision = precision


def _traced(module: Any, inputs: tuple[Any, ...], sizes: tuple[Any, ...]) -> Any:
    trace = partial(torch.export.export, module, inputs, dynamic_shapes=(sizes,))
    try:
        return trace(strict=False)
    except Exception:
        # Strict tracing reads the bytecode, so it can follow `len(x)` without fixing the size.
        with suppress(Exception):
            return trace(strict=True)
        raise


@contextmanager
def _tracing() -> Iterator[None]:
    """Apply, within the block, the settings with which `torch.onnx.export` traces a module."""
    with (
        warnings.catch_warnings(action="ignore"),
        torch.no_grad(),
        # Without these, a recurrent layer is unrolled for the example's length.
        _patches.register_lstm_while_loop_decomposition(),
        _patches.register_gru_while_loop_decomposition(),
        # Without this, a size is assumed to be at least 2.
        torch.fx.experimental._config.patch(backed_size_oblivious=True),
    ):
        yield
