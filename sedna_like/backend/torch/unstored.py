"""Find state that training changes in a PyTorch estimator, and that a job would not store.

Such state is in a plain attribute or a non-persistent buffer. It is never averaged, and a restart
or an export loses it. A cache is there too, and is told apart by having no effect on any result.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from copy import copy
from typing import Any

import numpy as np
import torch
import xxhash

from sedna_like.backend.torch.batches import Feeder, map_tensors, tensors_in
from sedna_like.backend.torch.devices import seeded
from sedna_like.backend.torch.epochs import Batch, Batches
from sedna_like.backend.torch.isolation import isolated
from sedna_like.backend.torch.trials import agree
from sedna_like.backend.torch.weights import is_weight, plain_key
from sedna_like.backend.torch.wrapper import digest_of
from sedna_like.data.names import listed
from sedna_like.errors import SetupError

_BOOKKEEPING = {*vars(torch.nn.Module()), "_has_learnt"}
_TRIAL_ROWS = 8


class UnstoredState:
    """The values that an estimator has outside its `state_dict` when a job first trains it.

    Args:
        backend: The `TorchBackend` that runs the estimator.
        has_our_loop: Whether `TorchEstimator.train` trains it. A `train` of the user's own may set
            values anew in each round, so then only those that change predictions count.
    """

    def __init__(self, backend: Any, *, has_our_loop: bool) -> None:
        self._backend, self._has_our_loop = backend, has_our_loop
        self._estimator, self._wrapper = backend.estimator, backend.methods.wrapper
        self._names = {(id(owner), name) for _, owner in self._owners() for name in owner}
        self._first = {
            (id(owner), name): _mapped(_copy_of, owner[name]) for _, owner, name in self._values()
        }
        self._digests = {key: repr(_mapped(_digest, each)) for key, each in self._first.items()}

    def check(self, data: Any) -> None:
        """Raise `SetupError` if a restart would change the results for a batch of `data`."""
        changed = [each for each in self._values() if self._has_changed(*each[1:])]
        if not changed or isinstance(data, Iterator):  # Its next batch belongs to the next round.
            return
        is_lost = False
        with suppress(Exception):  # A loop of the user's own may take data in any form.
            with seeded(0, "cpu"):
                batches = Batches(data, _TRIAL_ROWS, self._wrapper.collate)
                batch = next(iter(batches.epoch(shuffle=True)))
            trained = self._results(batch, lambda: None)
            restarted = self._results(batch, lambda: self._restart(changed))
            # A model whose results differ from call to call shows nothing.
            is_lost = not agree(restarted, trained) and agree(
                self._results(batch, lambda: None), trained
            )
        if is_lost:
            names = listed([plain_key(prefix + name) for prefix, _, name in changed])
            raise SetupError(
                f"Training has changed {names} outside the model's state_dict, and the results "
                "depend on that, so a restart or an export would differ from the job. Keep such "
                "state in the model, with register_buffer(name, tensor) and without "
                "persistent=False. Name it in local_layers if it must stay at the site. Then "
                "start a new job."
            )

    def _has_changed(self, owner: dict[str, Any], name: str) -> bool:
        if (first := self._digests.get((id(owner), name))) is None:
            return (id(owner), name) not in self._names
        return first != repr(_mapped(_digest, owner[name]))

    def _restart(self, changed: list[tuple[str, dict[str, Any], str]]) -> None:
        """Give the `changed` values their first state, and then set whatever a job has stored."""
        weights, state = self._backend.get_weights(), self._backend.get_state()
        for _, owner, name in changed:
            if (key := (id(owner), name)) in self._first:
                owner[name] = _mapped(_copy_of, self._first[key])
            else:
                del owner[name]
        self._backend.set_weights(weights)
        self._backend.set_state(state)

    def _results(self, batch: Batch, prepare: Callable[[], None]) -> list[Any]:
        """Return a batch's predictions, and its loss in training, without leaving any trace."""
        module = self._wrapper.module
        touched = self._estimator if self._has_our_loop else module
        with seeded(0, Feeder(module).device.type), isolated(touched):
            prepare()
            batch = Batch(map_tensors(_copy_of, batch.content), batch.rows)
            results = [self._wrapper.predict_batches([batch])[0][0]]
            if self._has_our_loop:
                results.append(self._estimator._training.training_loss(batch))
        parts = (torch.view_as_real(p) if p.is_complex() else p for p in tensors_in(results))
        return [part if part.is_floating_point() else part.double() for part in parts]

    def _owners(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield each dict of attributes or buffers, with the prefix of its names in a message."""
        parts = {"": self._wrapper.module}
        if self._has_our_loop:
            yield "self.", vars(self._estimator)
            parts |= {f"self.{n}": part for n, part in vars(self._estimator).items()}
        seen: set[Any] = set()
        for prefix, part in parts.items():
            is_module = isinstance(part, torch.nn.Module)
            for path, layer in part.named_modules(seen, prefix) if is_module else ():
                for owner in (vars(layer), layer._buffers):
                    if isinstance(owner, dict):  # A scripted module keeps its buffers elsewhere.
                        yield f"{path}." if path else "", owner

    def _values(self) -> list[tuple[str, dict[str, Any], str]]:
        """List the attributes and buffers that hold only numbers, and none that are stored."""
        state = self._wrapper.module.state_dict() | self._wrapper.outside.state_dict()
        stored = {each.untyped_storage().data_ptr() for each in state.values() if is_weight(each)}
        return [
            (prefix, owner, name)
            for prefix, owner in self._owners()
            for name, value in owner.items()
            if name not in _BOOKKEEPING and _is_unstored(value, stored)
        ]


def _is_unstored(value: Any, stored: Collection[int]) -> bool:
    """Return whether `value` holds only numbers, none of them in the memory at `stored`."""
    if type(value) in (list, tuple, deque, dict):
        parts = value.values() if isinstance(value, dict) else value
        return all(_is_unstored(part, stored) for part in parts)
    if torch.is_tensor(value):
        is_dense = is_weight(value) and not torch.nn.parameter.is_lazy(value)
        return is_dense and not value.is_meta and value.untyped_storage().data_ptr() not in stored
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, int | float | None)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Map `function` over the numbers, arrays and tensors in what `_is_unstored` has accepted."""
    if isinstance(value, dict):
        return {key: _mapped(function, part) for key, part in value.items()}
    if isinstance(value, deque):
        return deque((_mapped(function, part) for part in value), value.maxlen)
    if isinstance(value, list | tuple):
        return type(value)(_mapped(function, part) for part in value)
    return function(value)


def _copy_of(part: Any) -> Any:
    return part.detach().clone() if torch.is_tensor(part) else copy(part)


def _digest(part: Any) -> object:
    if isinstance(part, np.ndarray):
        return xxhash.xxh3_128_hexdigest(part.tobytes())
    return digest_of(part)
