"""Compute many rows' gradients at once, from a recording of the operations for a single row.

The model's Python code runs only while it is recorded, on tensors that have no values. So it never
sees a row, and cannot keep one. The recording is a pure function of one row, which
`torch.func.vmap` applies to each row of a batch separately.
"""

import operator
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from sedna_like.backend.torch.clipping import Gradients, dense, lookups, products
from sedna_like.backend.torch.row_draws import RowDraws, draw

aten = torch.ops.aten

_MOST_ROWS_AT_ONCE = 512
_VALUES_AT_ONCE = 2**25
_REACHING_OTHER_ROWS = ("as_strided", "index_fill")
"""The operations by which a row could reach another's values under vmap. For `index_fill`, vmap
joins the rows, so a negative or too large index would write into a neighbour."""


class TracedGradients:
    """The per-row gradients of a module's trainable parameters, for rows of one shape.

    The constructor raises if the code cannot be recorded, as when it branches on a tensor's value.

    Args:
        model: The module. Its tensors are read anew in each call, and never written.
        loss_of: A function that runs `model` on a list of tensors, and returns the loss.
        row: Such a list for a batch of one row. Only the shapes and dtypes are used.
    """

    def __init__(self, model: Any, loss_of: Callable[[Any], Any], row: Sequence[Any]) -> None:
        self._model, self._forms = model, _forms(row)
        self._module = _record(model, loss_of, row)
        graph = self._module.graph
        output = graph.output_node()
        loss, *gradients = output.args[0]
        self._builders, parts = zip(*map(_factored, gradients), strict=True)
        # The loss is kept because computing it checks the labels.
        output.args = ((loss, list(parts)),)
        graph.eliminate_dead_code()
        self.rows_at_once = min(_MOST_ROWS_AT_ONCE, _VALUES_AT_ONCE // _size(graph, len(row)) + 1)
        _adapt_to_vmap(graph)
        self._module.recompile()

    def fits(self, batch: Sequence[Any]) -> bool:
        """Return whether a batch's rows have the shapes and dtypes that were recorded."""
        return _forms(batch) == self._forms

    def __call__(self, batch: Sequence[Any], seeds: Sequence[int]) -> list[Gradients]:
        """Return each parameter's gradients for a batch. `seeds` has one for each row's draws."""
        tensors = [tensor.detach() for tensor in _tensors_of(self._model).values()]
        draws = RowDraws(seeds, tensors[0].device)

        def run(*row: Any) -> Any:
            return self._module.forward(draws, *row, *tensors)[1]

        # For a few operations, vmap loops over the rows, and would say so on stderr in every step.
        torch._C._functorch._set_vmap_fallback_warning_enabled(False)
        with torch.no_grad():
            found = torch.func.vmap(run, randomness="different")(*(p[:, None] for p in batch))
        return [build(*parts) for build, parts in zip(self._builders, found, strict=True)]


class _WithLoss(torch.nn.Module):  # type: ignore[misc]
    """A model with its loss, so that `functional_call` also replaces the weights in the loss."""

    def __init__(self, model: Any, loss_of: Callable[[Any], Any]) -> None:
        super().__init__()
        self.model, self._loss_of = model, loss_of

    def forward(self, row: Sequence[Any]) -> list[Any]:
        generators = _host_generators()
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        with _Recordable():
            loss = self._loss_of(row)
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        if generators != _host_generators():
            raise ValueError("it draws random numbers from Python or NumPy, and not from PyTorch")
        return [loss, *gradients]


class _Recordable(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Intercepts the calls that a recording would leave out, or that vmap could not repeat."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == torch.Tensor.data.__set__:
            raise ValueError("it assigns to a tensor's .data")
        if function is torch.nn.functional.adaptive_avg_pool2d:
            # With the channels last in memory, global pooling would use as_strided.
            args = args[0].contiguous(), *args[1:]
        if function is torch.nn.functional.one_hot:
            function = _one_hot
        return function(*args, **kwargs or {})


def _one_hot(tensor: Any, num_classes: int = -1) -> Any:
    """Encode labels as `one_hot` does, whose recording would not raise for one out of range."""
    return tensor.new_zeros(*tensor.shape, num_classes).scatter(-1, tensor[..., None], 1)


def _record(model: Any, loss_of: Callable[[Any], Any], row: Sequence[Any]) -> Any:
    """Return a graph from a row's and the model's tensors to the loss and the gradients."""
    tensors, whole = _tensors_of(model), _WithLoss(model, loss_of)
    trace = partial(make_fx, tracing_mode="fake", _allow_non_fake_inputs=True)

    def differentiate(*given: Any) -> Any:
        replaced = dict(zip(tensors, given[len(row) :], strict=True))
        return torch.func.functional_call(whole, replaced, (given[: len(row)],))

    # The fused kernels for attention and recurrent layers do not work under vmap.
    with (
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        torch.backends.cudnn.flags(enabled=False),
    ):
        module = trace(differentiate)(*row, *tensors.values())
    memory = {tensor.data_ptr() for tensor in tensors.values() if tensor.numel()}
    for node in module.graph.find_nodes(op="get_attr"):
        constant = operator.attrgetter(node.target)(module)
        if constant.requires_grad or constant.data_ptr() in memory:
            raise ValueError("it uses a parameter or buffer other than as a module's attribute")
    if any(_is_in_place(node.target) for node in module.graph.nodes):
        inputs = [tensor.detach() for tensor in (*row, *tensors.values())]
        module = trace(torch.func.functionalize(module))(*inputs)
        # All that is still done in place is to write the results back into the inputs.
        for node in module.graph.find_nodes(op="call_function", target=aten.copy_.default):
            if node.args[0].op == "placeholder":
                module.graph.erase_node(node)
    return module


def _factored(gradient: Any) -> tuple[Callable[..., Gradients], list[Any]]:
    """Find the nodes from which a gradient is best clipped, and a function that takes their values.

    If the gradient's node is a sum of matrix products, they are the factors of those products.
    """
    if gradient.target is aten.embedding_dense_backward.default and not gradient.args[4]:
        return partial(_lookups, gradient.args[3]), list(gradient.args[:2])
    factors, flips, waiting = [], [], [(gradient, False)]
    while waiting:
        node, is_flipped = waiting.pop()
        if node.target is aten.mm.default:
            factors += node.args
            flips.append(is_flipped)
        elif node.target is aten.t.default:
            waiting.append((node.args[0], not is_flipped))
        elif (
            node.target is aten.add.Tensor
            and not node.kwargs
            and all(isinstance(term, torch.fx.Node) for term in node.args)
            and all(term.meta["val"].shape == node.meta["val"].shape for term in node.args)
        ):
            waiting += [(term, is_flipped) for term in node.args]
        else:
            return dense, [gradient]
    return partial(_products, flips), factors


def _products(flips: Sequence[bool], *factors: Any) -> Gradients:
    terms = zip(flips, factors[::2], factors[1::2], strict=True)
    pairs = [(right, left.mT) if flip else (left.mT, right) for flip, left, right in terms]
    sides = zip(*pairs, strict=True)
    return products(*(torch.cat(side, dim=1) if len(side) > 1 else side[0] for side in sides))


def _lookups(padding_index: int, vectors: Any, indices: Any) -> Gradients:
    indices = indices.reshape(len(indices), -1)
    vectors = vectors.reshape(*indices.shape, -1)
    return lookups(indices, vectors.masked_fill((indices == padding_index)[:, :, None], 0))


def _adapt_to_vmap(graph: Any) -> None:
    """Rewrite a recording to run under vmap, with a `RowDraws` as a new first input.

    Raise if an operation is not PyTorch's own, or if it could write to or read another row.
    """
    row = next(iter(graph.nodes))
    with graph.inserting_before(row):
        draws = graph.placeholder("draws")
    for node in [each for each in graph.nodes if each.op == "call_function"]:
        target = node.target
        is_builtin = getattr(target, "namespace", None) == "aten" or target is operator.getitem
        reaches_others = any(name in str(target) for name in _REACHING_OTHER_ROWS)
        if not is_builtin or _is_in_place(target) or reaches_others:
            raise ValueError(f"it uses the operation {target}")
        if torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()):
            node.target, node.args = draw, (draws, row, target, *node.args)
        else:
            node.target = _REPLACEMENTS.get(target, target)


def _embedding(table: Any, indices: Any, *_: Any) -> Any:
    return table.index_select(0, indices.flatten()).reshape(*indices.shape, table.shape[1])


def _contiguous(tensor: Any, **_: Any) -> Any:
    return tensor.contiguous()


def _group_norm(inputs: Any, *arguments: Any) -> Any:
    return aten.native_group_norm(inputs.contiguous(), *arguments)


def _group_norm_backward(gradient: Any, inputs: Any, *arguments: Any) -> Any:
    return aten.native_group_norm_backward(gradient.contiguous(), inputs.contiguous(), *arguments)


_REPLACEMENTS = {
    # A batch may be laid out differently in memory than the single row was.
    aten.view.default: torch.reshape,
    aten._unsafe_view.default: torch.reshape,
    aten.clone.default: _contiguous,
    aten.native_group_norm.default: _group_norm,
    aten.native_group_norm_backward.default: _group_norm_backward,
    # If each row has a table of its own, vmap joins them, and a bad index would read the next.
    aten.embedding.default: _embedding,
}


def _is_in_place(operation: Any) -> bool:
    return hasattr(operation, "_schema") and bool(operation._schema.is_mutable)


def _size(graph: Any, row_inputs: int) -> int:
    """Estimate how many values a graph computes for each row, given that the row comes first."""
    of_row, size = set(graph.find_nodes(op="placeholder")[:row_inputs]), 1
    for node in graph.nodes:
        if not of_row.isdisjoint(node.all_input_nodes):
            of_row.add(node)
            value = node.meta.get("val")
            if torch.is_tensor(value) and not getattr(node.target, "is_view", False):
                size += value.numel()
    # A result that all rows share, such as an unused layer's gradient, is repeated for each.
    shared = set(graph.output_node().all_input_nodes) - of_row
    return size + sum(int(node.meta["val"].numel()) for node in shared)


def _tensors_of(model: Any) -> dict[str, Any]:
    return dict((*model.named_parameters("model"), *model.named_buffers("model")))


def _forms(batch: Sequence[Any]) -> list[tuple[Any, Any]]:
    return [(part.shape[1:], part.dtype) for part in batch]


def _host_generators() -> object:
    """Return the states of Python's and NumPy's global random generators, for comparing."""
    _, key, *position = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position
