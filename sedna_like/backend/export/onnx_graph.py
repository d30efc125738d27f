"""Edit an exported ONNX graph, so that it refuses bad inputs and ONNX Runtime can run it."""

from collections.abc import Collection, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy  # type: ignore[import-untyped]
from onnx_ir.passes.common import NameFixPass

from sedna_like.backend.export.named_tensors import Axis
from sedna_like.backend.runtimes import ONNX_REFUSAL

_OPERATORS = {
    **{name: (name,) for name in ("Add", "Mul", "Max", "Min", "And", "Or", "Not", "Abs", "Pow")},
    **dict.fromkeys(("FloorDiv", "CleanDiv"), ("Div", "Floor")),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), ("Div",)),
    **dict.fromkeys(("TruncToInt", "FloorToInt"), ("Floor",)),
    "CeilToInt": ("Ceil",),
    "ToFloat": ("Identity",),
    "Equality": ("Equal",),
    "Unequality": ("Equal", "Not"),
    "StrictLessThan": ("Less",),
    "LessThan": ("LessOrEqual",),
    "StrictGreaterThan": ("Greater",),
    "GreaterThan": ("GreaterOrEqual",),
}
"""The ONNX operators that compute each SymPy function of sizes, when applied one after another."""


def size_symbol(axis: Axis) -> Any:
    """Return the SymPy symbol that stands for the length of an input's axis."""
    return sympy.Symbol(f"size_{axis[0]}_{axis[1]}", integer=True)


def enforce(graph: Any, reasons: Sequence[str], conditions: Collection[Any]) -> None:
    """Make a graph fail unless its checks and the `conditions` on its inputs' sizes hold.

    The graph's last outputs are boolean checks, one for each of `reasons`, and are removed. ONNX
    has no assertion, so a failed check asks for an impossible Reshape, on which every output
    depends. That node's name gives the reason, since a runtime quotes it in its error.
    """
    nodes = _Appender(graph)
    checks = {reason: graph.outputs.pop() for reason in reversed(reasons)}
    if conditions:
        # A batch without rows has no answers that could be wrong.
        holding = sympy.And(*conditions) | sympy.Eq(size_symbol((0, 0)), 0)
        checks["the model was not exported for these sizes"] = nodes.computed(holding)
    if not checks:
        return
    one, two, passed = nodes.constant([1]), nodes.constant([2]), []
    for reason, holds in checks.items():
        passed.append(nodes.add("Reshape", one, nodes.add("Where", holds, one, two)))
        passed[-1].producer().name = f"{ONNX_REFUSAL}{reason}"
    for index, output in enumerate(graph.outputs):
        shape = nodes.folded("Mul", [nodes.add("Shape", output), *passed])
        checked = nodes.add("Reshape", output, shape, allowzero=1)
        checked.type, checked.shape = output.type, output.shape
        graph.outputs[index] = checked


def cast_around_missing_kernels(graph: Any) -> None:
    """Compute in float32 each operator that ONNX Runtime lacks in float64, such as Conv.

    The graph's inputs, outputs and other operators keep their precision.
    """
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

    double, single, opset = ir.DataType.DOUBLE, ir.DataType.FLOAT, graph.opset_imports[""]
    supported = {
        kernel.op_name
        for kernel in get_all_opkernel_def()
        if (kernel.provider, kernel.domain) == ("CPUExecutionProvider", "")
        and kernel.version_range[0] <= opset <= kernel.version_range[1]
        and any("tensor(double)" in types for types in kernel.type_constraints.values())
    }
    # ONNX Runtime lists these in float64, but then refuses to run them.
    supported -= {"LSTM", "GRU", "RNN"}
    for node in list(graph.all_nodes()):
        doubles = [index for index, each in enumerate(node.inputs) if each and each.dtype == double]
        if node.op_type in supported or not doubles:
            continue
        for index in doubles:
            narrow = ir.node("Cast", [node.inputs[index]], {"to": single})
            node.prepend(narrow)
            node.replace_input_with(index, narrow.outputs[0])
        for output in node.outputs:
            if output.dtype == double:
                wide = ir.node("Cast", [None], {"to": double})
                wide.outputs[0].dtype, wide.outputs[0].shape = double, output.shape
                output.replace_all_uses_with(wide.outputs[0], replace_graph_outputs=True)
                output.type = ir.TensorType(single)
                wide.replace_input_with(0, output)
                node.append(wide)


def finish(model: Any, output_names: Sequence[str]) -> None:
    """Name a model's outputs and its axis of rows, and remove the exporter's notes."""
    nodes = _Appender(model.graph)
    for index, (output, name) in enumerate(zip(model.graph.outputs, output_names, strict=True)):
        # A new value, since an input or another output may be the very same one.
        named = model.graph.outputs[index] = nodes.add("Identity", output)
        named.name, named.type, named.shape = name, output.type, output.shape
    for end in model.graph.inputs:
        end.shape = ir.Shape(["rows", *end.shape[1:]])
    NameFixPass()(model)
    # Each node's notes hold the paths and the source lines of the exporting machine.
    for node in model.graph.all_nodes():
        node.metadata_props.clear()


class _Appender:
    """Appends nodes to an ONNX graph. Each method returns the value that its nodes compute."""

    def __init__(self, graph: Any) -> None:
        self._graph = graph

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> Any:
        node = ir.node(operator, inputs, attributes)
        self._graph.append(node)
        return node.outputs[0]

    def constant(self, values: Any) -> Any:
        return self.add("Constant", value=ir.tensor(np.array(values)))

    def folded(self, operator: str, values: Sequence[Any]) -> Any:
        return reduce(lambda left, right: self.add(operator, left, right), values)

    def computed(self, expression: Any) -> Any:
        """Compute a SymPy expression of `size_symbol`s, in float64, which holds sizes exactly."""
        if expression.is_Number:
            return self.constant([float(expression)])
        if expression.is_Symbol:
            index, axis = map(int, expression.name.split("_")[1:])
            size = self.add("Shape", self._graph.inputs[index], start=axis, end=axis + 1)
            return self.add("Cast", size, to=ir.DataType.DOUBLE)
        kind, parts = type(expression).__name__, [self.computed(each) for each in expression.args]
        if kind in ("Mod", "PythonMod"):
            quotient = self.add("Floor", self.add("Div", *parts))
            return self.add("Sub", parts[0], self.add("Mul", quotient, parts[1]))
        if kind not in _OPERATORS:
            raise NotImplementedError(f"it holds only for sizes that meet {expression}")
        first, *others = _OPERATORS[kind]
        value = self.folded(first, parts) if parts[1:] else self.add(first, *parts)
        for operator in others:
            value = self.add(operator, value)
        return value
