"""Draw each row's random numbers from that row's own seed, inside `torch.func.vmap`.

vmap would draw them all from one generator, so that a row's dropout depended on the other rows.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

_MASK, _MASK_IN_PLACE = torch.ops.aten.bernoulli.p, torch.ops.aten.bernoulli_.float


class RowDraws:
    """The random generators of a batch's rows, on any device."""

    def __init__(self, seeds: Sequence[int], device: Any) -> None:
        self._seeds, self._device = seeds, device

    def for_each_row(self, operation: Any, arguments: Any, options: Any, axes: Any) -> Any:
        """Run a random operation once for each row, and stack the results.

        `axes` holds, for each argument, the axis that counts the rows, or None if they share it.
        """
        columns = [
            argument.unbind(axis) if isinstance(axis, int) else [argument] * len(self._seeds)
            for argument, axis in zip(arguments, axes, strict=True)
        ]
        if operation is _MASK:
            return self.masks(columns[0][0], arguments[1])
        owner = torch if self._device.type == "cpu" else getattr(torch, self._device.type)
        results, before = [], owner.get_rng_state()
        try:
            for row, own in enumerate(zip(*columns, strict=True)):
                owner.set_rng_state(self._states[row])
                results.append(operation(*own, **options))
                self._states[row] = owner.get_rng_state()
        finally:
            # Otherwise an optimiser that draws random numbers would show which rows were sampled.
            owner.set_rng_state(before)
        if torch.is_tensor(results[0]):
            return torch.stack(results)
        return tuple(map(torch.stack, zip(*results, strict=True)))

    def masks(self, like: Any, rate: float = 0.5) -> Any:
        """Return a dropout mask for each row, shaped as `like`, with ones at the given `rate`."""
        # NumPy's generator is several times as fast as PyTorch's.
        draws = np.empty((len(self._seeds), like.numel()), np.float32)
        for generator, row in zip(self._mask_generators, draws, strict=True):
            generator.random(dtype=np.float32, out=row)
        return torch.from_numpy(draws).lt_(rate).view(len(draws), *like.shape).to(like)

    @cached_property
    def _mask_generators(self) -> list[np.random.Generator]:
        return [np.random.default_rng(seed) for seed in self._seeds]

    @cached_property
    def _states(self) -> list[Any]:
        generator = torch.Generator(self._device)
        return [generator.manual_seed(seed).get_state() for seed in self._seeds]


class SameMasks(TorchDispatchMode):  # type: ignore[misc]
    """Gives ordinary PyTorch code, in a `with` block, the dropout masks of the row with `seed`.

    That allows its gradients to be compared with those from vmap.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._draws = RowDraws([seed], torch.device("cpu"))

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation not in (_MASK, _MASK_IN_PLACE):
            return operation(*args, **kwargs or {})
        mask = self._draws.masks(*args)[0]
        return mask if operation is _MASK else args[0].copy_(mask)


class _OutsideVmap(torch.autograd.Function):  # type: ignore[misc]
    """Hands a random operation, with the whole batch's arguments, to `RowDraws`."""

    @staticmethod
    def setup_context(*_: Any) -> None:
        """Save nothing: vmap requires this method, but the result is never differentiated."""

    @staticmethod
    def vmap(_: Any, axes: Any, run: Any, row: Any, *arguments: Any) -> Any:
        return run(arguments, axes[2:]), 0


def draw(draws: RowDraws, row: Any, operation: Any, /, *arguments: Any, **options: Any) -> Any:
    """Run one of PyTorch's random operations inside vmap, with each row's own generator.

    `row` is any tensor that vmap maps over. Without one, all rows would share a single result.
    """

    def run(batched: Any, axes: Any) -> Any:
        return draws.for_each_row(operation, batched, options, axes)

    return _OutsideVmap.apply(run, row, *arguments)
