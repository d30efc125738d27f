"""Make a user's loss compare each row's output with that row's label, in full precision."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sedna_like.backend.torch.batches import map_tensors, tensors_in
from sedna_like.errors import SetupError

_OUTPUT, _LABEL = 1, 2

_ELEMENTWISE_LOSSES = {
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "kl_div"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "hinge_embedding_loss"),
    *("poisson_nll_loss", "gaussian_nll_loss"),
}
_ELEMENTWISE = _ELEMENTWISE_LOSSES | {
    *("add", "sub", "rsub", "subtract", "mul", "multiply", "div", "divide", "truediv", "rdiv"),
    *("pow", "xlogy", "maximum", "minimum", "max", "min", "where", "broadcast_tensors"),
    *("eq", "ne", "lt", "le", "gt", "ge"),
}


class LabelsByRow(TorchFunctionMode):  # type: ignore[misc]
    """A context for one call of `loss(output, target)`, which keeps the labels from broadcasting.

    A table's label column has the shape (n,), and a layer with one output gives (n, 1). PyTorch
    broadcasts their difference to (n, n), and so silently compares every row with every other. The
    label cannot be reshaped beforehand, since the loss may squeeze the output itself. It is
    therefore reshaped in the operation in which the two meet. A tensor to which the loss has added
    an axis is left alone, as that is how a loss over pairs of rows is written.

    Labels may be more precise than the output. They are rounded only for an operation that takes
    no mixed dtypes.
    """

    def __init__(self, output: Any, target: Any) -> None:
        super().__init__()
        # The tensors are kept, so that their ids are not reused.
        self._origins = {id(part): (_OUTPUT, part) for part in tensors_in(output)}
        self._origins |= {id(part): (_LABEL, part) for part in tensors_in(target)}
        self._classes: list[tuple[Any, int]] = []

    def counted_labels(self, rows: int) -> int:
        """Return the number of labels in the loss's mean, without those that it has ignored.

        That is known only if the loss has called `cross_entropy` or `nll_loss` once, for a mean.
        Otherwise it is taken to be the batch's number of `rows`.
        """
        if len(self._classes) != 1:
            return rows
        labels, ignored = self._classes[0]
        return int(np.count_nonzero(labels.numpy(force=True) != ignored))

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        if name in _ELEMENTWISE:
            args = self._aligned(name, args)
        if name == "huber_loss":  # With mixed dtypes, it fails only in the backward pass.
            args = [args[0].to(torch.result_type(*args[:2])), *args[1:]]
        elif name == "binary_cross_entropy":  # It would fail only after DP-SGD has recorded it.
            args = [args[0], args[1].to(args[0].dtype), *args[2:]]
        if func in (functional.cross_entropy, functional.nll_loss):
            is_mean = kwargs.get("reduction", "mean") == "mean"
            if is_mean and not args[1].is_floating_point():
                self._classes.append((args[1], kwargs.get("ignore_index", -100)))
        try:
            result = func(*args, **kwargs)
        except RuntimeError:
            dtypes = [part.dtype for part in tensors_in((args, kwargs)) if _is_float(part)]
            if len(set(dtypes)) < 2:
                raise
            # An operation that writes into its first argument must not get a copy of that.
            writes = re.fullmatch(r"[^_].*_|__setitem__|__i.*__", func.__name__)
            one = dtypes[0] if writes else min(dtypes, key=lambda dtype: dtype.itemsize)
            args, kwargs = map_tensors(lambda p: p.to(one) if _is_float(p) else p, (args, kwargs))
            result = func(*args, **kwargs)
        self._note(result, [part for part in args if id(part) in self._origins])
        return result

    def _note(self, result: Any, sources: list[Any]) -> None:
        """Record whether an operation's `result` comes from the output, the labels or both."""
        origin = 0
        for source in sources:
            origin |= self._origins[id(source)][0]
        for part in result if isinstance(result, tuple | list) else [result]:
            if torch.is_tensor(part) and any(part.ndim <= source.ndim for source in sources):
                self._origins[id(part)] = origin, part

    def _aligned(self, name: str, args: Sequence[Any]) -> Sequence[Any]:
        """Give the labels among an operation's `args` the shape of the output among them."""
        origins = [self._origins.get(id(part), (0,))[0] for part in args]
        at = next((at for at, origin in enumerate(origins) if origin & _OUTPUT), None)
        if at is None:
            return args
        aligned = list(args)
        for place in (place for place, origin in enumerate(origins) if origin == _LABEL):
            ours, theirs = aligned[at].shape, args[place].shape
            if ours == theirs:
                continue
            if _without_ones(ours) != _without_ones(theirs):
                if name in _ELEMENTWISE_LOSSES and (at, place) == (0, 1):
                    raise SetupError(
                        f"{name} got an output of shape {_shown(ours)} and labels of shape "
                        f"{_shown(theirs)}. Give the model one output for each label, or expand "
                        "the labels in loss()."
                    )
            elif ours[:1] == theirs[:1]:
                aligned[place] = args[place].reshape(ours)
            elif theirs[:1] == (1,):  # squeeze() has removed the axis of a single row.
                aligned[at] = args[at].reshape(theirs)
        return aligned


def _is_float(part: Any) -> bool:
    return torch.is_tensor(part) and bool(part.is_floating_point())


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _shown(shape: Sequence[int]) -> str:
    """Write a shape without its number of rows, since the message may leave the site."""
    return f"({', '.join(['rows', *map(str, shape[1:])])})"
