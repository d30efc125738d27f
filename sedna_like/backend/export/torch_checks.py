"""Find the checks that PyTorch makes on a model's inputs, and that its ONNX exporter drops.

An index of -1 raises in an embedding, but counts from the end in ONNX. The exporter also deletes
assertions, and keeps only the branch that the example's sizes took.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.export import Dim

from sedna_like.backend.export.onnx_graph import size_symbol

_ALONG_AN_AXIS = (
    *("gather", "index_select", "index_add", "index_copy"),
    *("scatter", "scatter_add", "scatter_reduce"),
)
_INDEX_AND_LIMIT = {
    **dict.fromkeys(("embedding", "embedding_bag"), lambda table, ids, *_: (ids, table.shape[0])),
    **dict.fromkeys(_ALONG_AN_AXIS, lambda source, axis, index, *_: (index, source.shape[axis])),
    "one_hot": lambda ids, count=-1: (ids, ids.max() + 1 if count == -1 else count),
}
"""The operators that take no negative index. Each maps to a function of its arguments, which
returns the indices and the number that they must stay below."""
_ASSERTIONS = ("_assert_async", "_assert_scalar")


class CheckedProgram(torch.nn.Module):  # type: ignore[misc]
    """A traced module that returns its outputs at the positions `kept`, and then its checks.

    Each check is a boolean tensor, which is false for inputs that PyTorch refuses.
    """

    def __init__(self, program: Any, kept: Sequence[int]) -> None:
        super().__init__()
        self.module, self._kept = program.module(check_guards=False), kept
        self._shapes = _input_shapes(program)
        # Not a list, which the exporter would restore after it has run `forward`.
        self._found = SimpleNamespace(reasons=[])

    @property
    def reasons(self) -> list[str]:
        """What it means that each check fails, once the module has run."""
        return list(self._found.reasons)

    def sizes(self) -> tuple[dict[int, Any], ...]:
        """Return the `dynamic_shapes` that open the axes which tracing has left open."""
        return tuple(
            {axis: Dim.AUTO for axis, size in enumerate(shape) if size.free_symbols}
            for shape in self._shapes
        )

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        checks: dict[str, Any] = {}
        outputs = _CheckingInterpreter(self.module, checks).run(*inputs)
        self._found.reasons = list(checks)
        return (*(outputs[index] for index in self._kept), *checks.values())


class _CheckingInterpreter(torch.fx.Interpreter):  # type: ignore[misc]
    """Runs a traced module, and computes in `checks` whether its indices and assertions hold."""

    def __init__(self, module: Any, checks: dict[str, Any]) -> None:
        super().__init__(module)
        self._checks = checks

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(target, "overloadpacket", target).__name__.rstrip("_")
        if name in _INDEX_AND_LIMIT:
            index, limit = _INDEX_AND_LIMIT[name](*args)  # type: ignore[operator]
            is_outside = (index < 0) | (index >= limit)
            self._require(is_outside.sum() == 0, f"an index of {name} is negative or too large")
        elif name in _ASSERTIONS:
            holds = args[0] if torch.is_tensor(args[0]) else torch.scalar_tensor(args[0])
            self._require(holds.reshape(()).bool(), "an assertion of the model does not hold")
        elif name == "wrap_with_autocast":
            *settings, block = args[:5]
            with torch.autocast(*settings):
                return _CheckingInterpreter(block, self._checks).run(*args[5:])
        elif target is torch.ops.aten.squeeze.default:
            # Only the axes that always have the length 1, so that a single row keeps its own.
            axes = [axis for axis, size in enumerate(args[0].shape) if sympy.sympify(size) == 1]
            return args[0].squeeze(axes) if axes else args[0]
        return super().call_function(target, args, kwargs)

    def _require(self, holds: Any, reason: str) -> None:
        self._checks[reason] = self._checks[reason] & holds if reason in self._checks else holds


def size_conditions(programs: Sequence[Any], tries_one: bool) -> set[Any]:
    """Return the conditions on the inputs' sizes under which `ExportedProgram`s were traced.

    They are SymPy expressions of `size_symbol`s. Those on the number of rows alone are left out,
    since a model that treats a small batch apart does so to give the same answers. With
    `tries_one`, so are those that only rule out a length of 1.
    """
    conditions = set()
    for program in programs:
        shapes = _input_shapes(program)
        sizes = {
            size_symbol((index, axis)): size
            for index, shape in enumerate(shapes)
            for axis, size in enumerate(shape)
            if size.free_symbols
        }
        symbols = {size: symbol for symbol, size in reversed(sizes.items()) if size.is_Symbol}
        conditions |= {sympy.Eq(symbol, size.xreplace(symbols)) for symbol, size in sizes.items()}
        rows = {size_symbol((index, 0)) for index in range(len(shapes))}
        environment = _inputs(program)[0].shape[0].node.shape_env
        for guard in environment.guards:
            condition = environment.replace(guard.expr).xreplace(symbols)
            if not (condition.free_symbols <= rows or (tries_one and _rules_out_one(condition))):
                conditions.add(condition)
    return conditions - {sympy.true}


def _rules_out_one(condition: Any) -> bool:
    """Return whether a condition is one such as `4 * size != 4`, which says that size is not 1."""
    if not isinstance(condition, sympy.Ne) or len(condition.free_symbols) != 1:
        return False
    (size,) = condition.free_symbols
    return bool(sympy.cancel((condition.lhs - condition.rhs) / (size - 1)).is_Number)


def _inputs(program: Any) -> list[Any]:
    names = program.graph_signature.user_inputs
    return [node.meta["val"] for node in program.graph.nodes if node.name in names]


def _input_shapes(program: Any) -> list[list[Any]]:
    return [[sympy.sympify(size) for size in tensor.shape] for tensor in _inputs(program)]
