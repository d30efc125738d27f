"""Run a PyTorch estimator's code, and then undo whatever it has written into the estimator."""

import operator
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from sedna_like.backend.torch.estimator import TorchEstimator

_LIBRARIES = sys.stdlib_module_names | {"numpy", "sedna_like", "torch"}
_UNSET = object()
_SKIPPED = bool | int | float | str | TorchEstimator | None


@contextmanager
def isolated(estimator: Any) -> Iterator[None]:
    """Undo, at the end of a `with` block, all changes to an estimator and to what it holds.

    That covers its module's parameters and buffers, however they are written, and the attributes,
    containers, arrays, random generators and closures that can be reached from it. It does not
    cover global variables, files, or the standard library's other objects, such as a queue. Nothing
    is compared or reported, since under DP-SGD it must stay secret whether a row has changed
    anything.
    """
    with ExitStack() as undo:
        # build() reads no rows. In a simulation, its closure may hold other sites' models.
        seen: dict[int, Any] = {id(getattr(type(estimator), "build", None)): None}
        waiting = [vars(estimator), type(estimator)]
        while waiting:
            value = waiting.pop()
            if not isinstance(value, _SKIPPED) and id(value) not in seen:
                seen[id(value)] = value
                waiting.extend(_protect(value, undo))
        yield


def _protect(value: Any, undo: ExitStack) -> Iterable[Any]:
    """Make `undo` restore one object's present state, and return the objects that it holds."""
    if isinstance(value, dict | set | list | deque):
        undo.callback(_refill, value, _contents(value))
        return value.values() if isinstance(value, dict) else value
    if isinstance(value, tuple):
        return value
    if torch.is_tensor(value):
        if value.is_leaf:
            undo.callback(value.requires_grad_, value.requires_grad)
            undo.callback(setattr, value, "grad", value.grad)
            undo.callback(setattr, value, "_backward_hooks", value._backward_hooks)
        # The block works on a copy, so that no write reaches the real memory, even through `.data`.
        undo.callback(setattr, value, "data", value.data)
        value.data = value.data.clone()
        return vars(value), value._backward_hooks
    if isinstance(value, np.ndarray) and value.flags.writeable:
        undo.callback(np.copyto, value, value.copy())
    elif isinstance(value, torch.Generator | np.random.RandomState):
        undo.callback(value.set_state, value.get_state())
    elif isinstance(value, np.random.Generator):
        undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif type(value) is random.Random:
        undo.callback(value.setstate, value.getstate())
    elif isinstance(value, MethodType):
        return value.__self__, value.__func__
    elif isinstance(value, partial):
        return value.func, value.args, value.keywords
    elif isinstance(value, FunctionType) and _is_users(value):
        return value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
    elif isinstance(value, CellType):
        with suppress(ValueError):  # The variable has no value yet.
            undo.callback(setattr, value, "cell_contents", value.cell_contents)
            return [value.cell_contents]
    elif isinstance(value, type):
        if _is_users(value):
            undo.callback(_reset_class, value, dict(vars(value)))
            return *vars(value).values(), *value.__bases__
    elif isinstance(value, torch.nn.Module | SimpleNamespace) or _is_users(type(value)):
        slots = _slots_of(value)
        undo.callback(_reset_slots, value, slots)
        return getattr(value, "__dict__", None), type(value), *slots.values()
    return ()


def _is_users(definition: Any) -> bool:
    """Return whether a class or function may be part of the user's model.

    A library's own objects, such as loggers and queues, may be in use on other threads.
    """
    return str(definition.__module__).partition(".")[0] not in _LIBRARIES


def _contents(container: Any) -> list[Any]:
    """Return a container's items in order, or a dict's keys followed by its values."""
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _refill(container: Any, contents: list[Any]) -> None:
    """Give a container its earlier `contents` again, without touching it if it still has them."""
    now = _contents(container)
    if len(now) == len(contents) and all(map(operator.is_, now, contents)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents, contents[len(contents) // 2 :], strict=False):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _slots_of(owner: Any) -> dict[Any, Any]:
    """Return the value in each of an object's `__slots__`, by the slot's descriptor."""
    values = {}
    for kind in type(owner).__mro__:
        for slot in vars(kind).values() if "__slots__" in vars(kind) else ():
            if isinstance(slot, MemberDescriptorType):
                values[slot] = _UNSET
                with suppress(AttributeError):
                    values[slot] = slot.__get__(owner)
    return values


def _reset_slots(owner: Any, values: dict[Any, Any]) -> None:
    for slot, value in values.items():
        slot.__set__(owner, value)
        if value is _UNSET:
            slot.__delete__(owner)


def _reset_class(kind: type, attributes: dict[str, Any]) -> None:
    for name in vars(kind).keys() - attributes.keys():
        delattr(kind, name)
    for name, value in attributes.items():
        if name not in vars(kind) or vars(kind)[name] is not value:
            setattr(kind, name, value)
